//! The state machine of a pooler's or a router's pods. They hold no data, so a new one starts before an old one goes.

use api::{Component, Kind, Reason, State, keys};

use crate::observe::{Node, Pod};
use crate::plan::{Pass, Step, pods};
use crate::render::proxy::{Blueprint, Proxy};
use crate::render::{self, Owner, patch};

/// The objects that stay until the last pod has gone.
const SUPPORTING: [Kind; 7] = [
    Kind::PodDisruptionBudget,
    Kind::NetworkPolicy,
    Kind::ServiceAccount,
    Kind::Role,
    Kind::RoleBinding,
    Kind::Secret,
    Kind::ConfigMap,
];

enum PodState {
    /// It has ended, or its node is lost.
    Gone,
    /// Made from an earlier spec. It serves until a successor is ready, so a bad image or template causes no outage.
    Outdated,
    Current,
}

fn pod_state(pass: &mut Pass, pod: &Pod, revision: &str) -> PodState {
    let node = pod.node.and_then(|name| pass.get::<Node>(name));
    if pod.is_finished() || node.is_some_and(|node| !node.is_ready && !pod.is_ready) {
        PodState::Gone
    } else if pod.annotation(keys::REVISION) != Some(revision) {
        PodState::Outdated
    } else {
        PodState::Current
    }
}

/// Changing an annotation makes the kubelet refresh the mounted Secret at once.
pub fn refresh_config(pass: &mut Pass, pods: &[Pod], config_revision: &str) {
    for pod in pods.iter().filter(|pod| !pod.terminating()) {
        pass.patch(pod, patch::annotation(keys::ACCESS, Some(config_revision)));
    }
}

pub fn ensure_pods(pass: &mut Pass, owner: &Owner, blueprint: &Blueprint, pods: &[Pod], config_revision: &str) {
    let (mut current, mut outdated, revision) = (Vec::new(), Vec::new(), blueprint.revision());
    for pod in pods.iter().filter(|pod| !pod.terminating()) {
        match pod_state(pass, pod, &revision) {
            PodState::Outdated if pod.is_ready => outdated.push(pod),
            PodState::Gone | PodState::Outdated => pass.delete(pod),
            PodState::Current => current.push(pod),
        }
    }
    current.sort_by_key(|pod| !pod.is_ready);
    let (ready, replicas) = (current.iter().filter(|pod| pod.is_ready).count(), blueprint.replicas as usize);
    for pod in current.iter().skip(replicas).chain(outdated.iter().skip(replicas.saturating_sub(ready))) {
        pass.delete(pod);
    }

    // During a rollout there is one pod more than asked for.
    let room = (replicas + 1).saturating_sub(current.len() + outdated.len());
    let mut names = (0..).map(|ordinal| blueprint.proxy.pod_name(ordinal));
    for _ in 0..replicas.saturating_sub(current.len()).min(room) {
        let name = names.find(|name| !pass.exists(Kind::Pod, name)).unwrap_or_default();
        let mut pod = blueprint.pod(pass.platform(), owner, &name, &pass.world.agent_image);
        render::annotate(&mut pod, keys::ACCESS, Some(config_revision));
        pass.after(vec![Kind::ServiceAccount.key(blueprint.proxy.name())], |pass| pass.push(Step::Create(pod)));
    }
}

pub fn remove(pass: &mut Pass, proxy: Proxy, pods: &[Pod]) {
    let (supporting, (key, value)) = (if pods.is_empty() { &SUPPORTING[..] } else { &[] }, proxy.label());
    for kind in [Kind::Service, Kind::Pod].iter().chain(supporting) {
        pass.related_of_kind(*kind).filter(|it| it.label(key) == Some(&value)).for_each(|object| pass.delete(object));
    }
}

/// What status says of the pods. `pods` leaves out those that are shutting down.
pub fn component(pass: &mut Pass, name: &str, blueprint: &Blueprint, pods: &[Pod]) -> Component {
    let revision = blueprint.revision();
    let outdated = pods.iter().filter(|pod| pod.annotation(keys::REVISION) != Some(&revision)).count();
    let (ready, replicas) = (pods.iter().filter(|pod| pod.is_ready).count(), blueprint.replicas as usize);
    let progress = format!("{ready} of {replicas} pods are ready");
    let component = if let Some(problem) = pods::worst_problem(pass, pods) {
        Component::explained(name, problem.state(), problem.why)
    } else if outdated > 0 {
        Component::of(name, State::Updating, Reason::RollingOut, format!("{outdated} pods are outdated; {progress}"))
    } else if ready != replicas {
        Component::of(name, State::Pending, Reason::PodsNotReady, progress)
    } else {
        Component::ready(name, format!("{progress}, behind Service {}", blueprint.proxy.name()))
    };
    Component { needs_update: outdated > 0, ..component }
}
