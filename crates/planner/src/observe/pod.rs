//! Pods, and pod templates.

use std::collections::BTreeSet;

use api::names::ENGINE_CONTAINER;
use api::{Explanation, Key, Kind, Object, Reason, items};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, ContainerStatus, PodSpec};
use protocol::Problem;
use serde_json::Value;

use super::{condition_named, view};

const OUT_OF_MEMORY: &str = "OOMKilled";

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
pub enum PodPhase {
    Pending,
    Running,
    Succeeded,
    Failed,
    #[default]
    Unknown,
}

#[derive(Clone, Copy)]
pub struct Pod<'w> {
    pub object: &'w Object,
    pub phase: PodPhase,
    pub node: Option<&'w str>,
    pub address: Option<&'w str>,
    /// A terminating pod is never ready.
    pub is_ready: bool,
    pub readiness_changed: Option<Timestamp>,
    /// When a terminating pod's grace period ends.
    pub deletion_due: Option<Timestamp>,
}

view!(Pod);

/// A container that has ended with an error.
pub struct Exit {
    pub container: String,
    pub code: i32,
    pub at: Option<Timestamp>,
    /// Its termination message, or the end of its log.
    pub output: String,
}

impl Exit {
    /// The problem that one of our own containers wrote as its termination message.
    pub fn problem(&self) -> Option<Problem> {
        serde_json::from_str(&self.output).ok()
    }
}

impl<'w> Pod<'w> {
    fn read(object: &'w Object) -> Self {
        let ready = condition_named(object, "Ready");
        Self {
            object,
            phase: object.parse("/status/phase").unwrap_or_default(),
            node: object.text("/spec/nodeName"),
            address: object.text("/status/podIP"),
            is_ready: ready.is_some_and(|ready| ready.is_true) && !object.terminating(),
            readiness_changed: ready.and_then(|ready| ready.since),
            deletion_due: object.time("/metadata/deletionTimestamp"),
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    pub fn spec(&self) -> PodSpec {
        self.object.parse("/spec").unwrap_or_default()
    }

    pub fn is_owned_by(&self, stateful_set: &str) -> bool {
        self.object.list("/metadata/ownerReferences").iter().any(|owner| owner["name"] == stateful_set)
    }

    /// A tablet's main container, as it is stored.
    pub fn engine_container(&self) -> Option<&'w Value> {
        self.object.list("/spec/containers").iter().find(|container| container["name"] == ENGINE_CONTAINER)
    }

    pub fn engine_image(&self) -> Option<&'w str> {
        self.engine_container()?["image"].as_str()
    }

    /// Init containers first.
    fn container_statuses(&self) -> impl Iterator<Item = ContainerStatus> {
        let lists = ["/status/initContainerStatuses", "/status/containerStatuses"];
        lists.into_iter().filter_map(|list| self.object.parse::<Vec<ContainerStatus>>(list)).flatten()
    }

    /// Under cgroup v2 the kernel kills a container whole, so no agent is left to say why.
    pub fn ran_out_of_memory(&self) -> bool {
        self.container_statuses().any(|container| terminations(&container).any(was_out_of_memory))
    }

    pub fn failed_containers(&self) -> Vec<Exit> {
        let ended =
            self.container_statuses().filter_map(|container| Some((container.name, container.state?.terminated?)));
        let failed = ended.filter(|(_, exit)| exit.exit_code != 0).map(|(container, exit)| Exit {
            container,
            code: exit.exit_code,
            at: exit.finished_at.map(|time| time.0),
            output: exit.message.unwrap_or_default(),
        });
        failed.collect()
    }

    /// What keeps a container from running, where waiting is unlikely to help.
    pub fn container_failure(&self) -> Option<Explanation> {
        self.container_statuses().find_map(|container| container_failure(self.name(), &container))
    }

    /// Whether the containers in `own` have succeeded, once they have ended and only others keep the pod running.
    pub fn outlived_by_sidecar(&self, own: &[&str]) -> Option<bool> {
        let all: Vec<ContainerStatus> = self.object.parse("/status/containerStatuses")?;
        let (own, others): (Vec<_>, Vec<_>) = all.iter().partition(|container| own.contains(&container.name.as_str()));
        let code = |container: &&ContainerStatus| Some(container.state.as_ref()?.terminated.as_ref()?.exit_code);
        let codes: Vec<i32> = own.iter().map(code).collect::<Option<_>>()?;
        (!codes.is_empty() && !others.is_empty()).then(|| codes.iter().all(|code| *code == 0))
    }

    /// When the pod was scheduled, if the kubelet has yet to mount its volumes and give it a network.
    pub fn unprepared_since(&self) -> Option<Timestamp> {
        let scheduled = condition_named(self.object, "PodScheduled").filter(|scheduled| scheduled.is_true)?;
        scheduled.since.filter(|_| self.phase == PodPhase::Pending && self.address.is_none())
    }

    /// The ConfigMaps and Secrets without which its volumes cannot be mounted.
    pub fn mounted_objects(&self) -> Vec<Key> {
        let volumes = self.object.list("/spec/volumes").iter();
        let sources = volumes.flat_map(|volume| [volume].into_iter().chain(items(&volume["projected"]["sources"])));
        let objects =
            sources.flat_map(|source| [(Kind::ConfigMap, &source["configMap"]), (Kind::Secret, &source["secret"])]);
        let required = objects.filter(|(_, object)| object["optional"] != true);
        required
            .filter_map(|(kind, object)| Some(kind.key(object["name"].as_str().or(object["secretName"].as_str())?)))
            .collect()
    }

    /// Its claims, if the scheduler waits for one to be bound rather than for a node.
    pub fn awaited_claims(&self) -> Vec<&'w str> {
        let scheduled = condition_named(self.object, "PodScheduled");
        if !scheduled.is_some_and(|scheduled| scheduled.message.contains("unbound immediate")) {
            return Vec::new();
        }
        let volumes = self.object.list("/spec/volumes").iter();
        volumes.filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str()).collect()
    }

    /// Since when the scheduler has found no node for it, and why.
    pub fn unschedulable(&self) -> Option<(Timestamp, Explanation)> {
        let scheduled = condition_named(self.object, "PodScheduled").filter(|scheduled| !scheduled.is_true)?;
        let why = scheduled.message.split(" preemption:").next().unwrap_or_default();
        let message = format!("pod {} fits no node: {why}", self.name());
        Some((scheduled.since.unwrap_or_else(|| self.created()), Reason::Unschedulable.because(message)))
    }
}

/// How the container's current run ended, and then how its previous run did.
fn terminations(container: &ContainerStatus) -> impl Iterator<Item = &ContainerStateTerminated> {
    container.state.iter().chain(&container.last_state).filter_map(|state| state.terminated.as_ref())
}

fn was_out_of_memory(exit: &ContainerStateTerminated) -> bool {
    exit.reason.as_deref() == Some(OUT_OF_MEMORY)
}

fn container_failure(pod: &str, container: &ContainerStatus) -> Option<Explanation> {
    let ContainerState { running, waiting, .. } = container.state.clone().unwrap_or_default();
    let waiting = waiting.unwrap_or_default();
    let kubelets_words = || format!("pod {pod}: {}", waiting.message.as_deref().unwrap_or_default());
    match waiting.reason.as_deref().unwrap_or_default() {
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            let image = &container.image;
            let message = format!("pod {pod} cannot pull {image}; check the image's name and the pull secrets");
            Some(Reason::ImagePullFailed.because(message))
        }
        "CreateContainerConfigError" => Some(Reason::CreateContainerConfigError.because(kubelets_words())),
        "CreateContainerError" => Some(Reason::CreateContainerError.because(kubelets_words())),
        "CrashLoopBackOff" => crash_loop(pod, container),
        // The kubelet alternates between a crash and its back-off, and status should not.
        _ if !container.ready && container.restart_count > 1 && running.is_none() => crash_loop(pod, container),
        _ => None,
    }
}

fn crash_loop(pod: &str, container: &ContainerStatus) -> Option<Explanation> {
    let (name, exit) = (&container.name, terminations(container).next()?);
    let message = if was_out_of_memory(exit) {
        format!("container {name} of {pod} keeps running out of memory; raise its limit")
    } else {
        format!("container {name} keeps exiting with code {}; see kubectl logs {pod} -c {name}", exit.exit_code)
    };
    Some(Reason::CrashLooping.because(message))
}

/// The Secrets that a template's containers read into variables, which they do only at start.
pub fn secrets_in_variables(template: &Value) -> BTreeSet<&str> {
    let sources = items(&template["spec"]["containers"]).iter().flat_map(|container| {
        let single = items(&container["env"]).iter().map(|variable| &variable["valueFrom"]["secretKeyRef"]);
        single.chain(items(&container["envFrom"]).iter().map(|source| &source["secretRef"]))
    });
    sources.filter_map(|source| source["name"].as_str()).collect()
}

/// Whether a projected volume of a template includes a Secret.
pub fn mounts_secret(template: &Value, secret: &str) -> bool {
    let mut sources =
        items(&template["spec"]["volumes"]).iter().flat_map(|volume| items(&volume["projected"]["sources"]));
    sources.any(|source| source["secret"]["name"] == secret)
}
