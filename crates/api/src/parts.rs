//! Building blocks of specs: storage, processes, jobs and pod-wide settings.

use std::collections::BTreeMap;

use protocol::{Duration, OBJECT_NAME, is_default};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::quantity::Quantity;
use crate::template::{PodTemplate, check_keys};
use crate::validate::{Invalid, Path};

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.size) || (has(self.ephemeral) && self.ephemeral)", "message": "set size, or ephemeral: true"},
    {"rule": "(has(self.ephemeral) && self.ephemeral) == (has(oldSelf.ephemeral) && oldSelf.ephemeral)",
     "message": "ephemeral is immutable; put it back"},
]))]
pub struct Storage {
    /// The size of each volume. It can grow but not shrink.
    pub size: Option<Quantity>,
    /// For tablets: a pool's volumes grow by half whenever one is 80% full, up to this size.
    pub grow_to: Option<Quantity>,
    /// The StorageClass; the cluster's default if unset. It can change only until a volume is bound.
    #[schemars(length(max = 253))]
    pub class_name: Option<String>,
    /// What becomes of a volume after scale-in or replacement: `Retain` (the default) or `Delete`.
    pub when_retired: Retention,
    /// What becomes of the volumes when their resource is deleted: `Retain` (the default) or `Delete`.
    pub when_deleted: Retention,
    /// Keeps data in an emptyDir, which is lost with its pod. Immutable.
    pub ephemeral: bool,
}

impl Storage {
    pub fn validate(&self, path: &Path) -> Result<(), Invalid> {
        let sized = self.size.as_ref().map_or(self.ephemeral, |size| size.amount() > 0.0);
        path.field("size").require(sized, "set a size above zero, or ephemeral: true")?;
        let Some(limit) = &self.grow_to else { return Ok(()) };
        path.field("growTo").require(!self.ephemeral, "ephemeral storage cannot grow; remove this field")?;
        let is_larger = self.size.as_ref().is_none_or(|size| size.amount() <= limit.amount());
        path.field("growTo").require(is_larger, "is below size; raise it, or remove this field")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Retention {
    #[default]
    Retain,
    Delete,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// What the container is guaranteed.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "crate::quantity::quantities")]
    pub requests: BTreeMap<String, Quantity>,
    /// What the container may not exceed.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "crate::quantity::quantities")]
    pub limits: BTreeMap<String, Quantity>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretRef {
    /// A Secret in the same namespace.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub secret_name: String,
}

/// A ConfigMap or Secret whose content counts toward a part's revision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConfigSource {
    /// `ConfigMap` or `Secret`.
    pub kind: SourceKind,
    /// Its name, in the same namespace.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SourceKind {
    ConfigMap,
    Secret,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodDefaults {
    /// Pull secrets for every pod.
    pub image_pull_secrets: Vec<PullSecret>,
    /// Tolerations for every pod, in addition to its template's.
    pub tolerations: Vec<Toleration>,
    /// A node selector for every pod; a template's entries win.
    pub node_selector: BTreeMap<String, String>,
    /// Labels for every pod and Job; a template's entries win.
    pub labels: BTreeMap<String, String>,
    /// Annotations for every pod and Job; a template's entries win.
    pub annotations: BTreeMap<String, String>,
}

impl PodDefaults {
    pub fn validate(&self, path: &Path) -> Result<(), Invalid> {
        check_keys(self.labels.keys(), &path.field("labels"))?;
        check_keys(self.annotations.keys(), &path.field("annotations"))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PullSecret {
    /// The Secret's name.
    pub name: String,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Toleration {
    /// The taint's key; empty matches all.
    pub key: String,
    /// `Equal` (the default) or `Exists`.
    pub operator: String,
    /// The taint's value.
    pub value: String,
    /// The taint's effect; empty matches all.
    pub effect: String,
    /// How long a `NoExecute` taint is tolerated.
    pub toleration_seconds: Option<i64>,
}

/// A set of long-running pods: an exec pool or the scheduler process.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    /// How many pods. If unset it starts at 1 and is left to an autoscaler.
    #[schemars(range(min = 0, max = 10000))]
    pub replicas: Option<u32>,
    /// An ordinary pod template. Security settings that it leaves out default to the `restricted` level.
    pub template: Option<PodTemplate>,
    /// The Service in front of the pods.
    pub service: Service,
    /// A volume for each pod, named `data` and mounted at `/data` unless the template mounts it elsewhere.
    pub storage: Option<Storage>,
    /// `Rolling` (the default), or `Recreate`: all old pods are gone before a migration or a new pod starts.
    pub update_strategy: UpdateStrategy,
    /// ConfigMaps and Secrets whose content restarts the pods when it changes.
    #[schemars(length(max = 32))]
    pub restart_on: Vec<ConfigSource>,
}

impl Process {
    pub fn image(&self) -> Option<&str> {
        self.template.as_ref()?.image()
    }

    pub fn validate(&self, path: &Path) -> Result<(), Invalid> {
        let template = self.template.as_ref().ok_or_else(|| path.field("template").invalid("add a pod template"))?;
        template.validate_whole(&path.field("template"), false)?;
        let ports: Vec<String> = self.service.ports.iter().map(Port::name).collect();
        path.field("service.ports").require_unique(ports.iter().map(String::as_str))?;
        let grows = self.storage.as_ref().is_some_and(|storage| storage.grow_to.is_some());
        path.field("storage.growTo").require(!grows, "only tablets' volumes grow by themselves; remove this field")?;
        self.storage.iter().try_for_each(|storage| storage.validate(&path.field("storage")))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpdateStrategy {
    #[default]
    Rolling,
    Recreate,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Service {
    /// The Service's ports; the first container's ports if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 32))]
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    /// The port's name; `port-<number>` if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// The port's number.
    #[schemars(range(min = 1))]
    pub port: u16,
    /// The container's port, by number or name; the same number if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "int_or_string")]
    pub target_port: serde_json::Value,
    /// `TCP` (the default), `UDP` or `SCTP`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub protocol: Option<String>,
}

impl Port {
    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| format!("port-{}", self.port))
    }
}

fn int_or_string(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"x-kubernetes-int-or-string": true})
}

/// Work that runs to completion as a Kubernetes Job.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    /// An ordinary pod template. Containers without an image inherit their component's.
    #[serde_with(skip_apply)]
    pub template: PodTemplate,
    /// The parts and jobs to wait for, in place of the default ones.
    #[schemars(length(max = 64))]
    pub depends_on: Option<Vec<String>>,
    /// How long the job may take, retries included; `30m` if unset.
    pub timeout: Option<Duration>,
    /// How often a failed pod is tried again; 3 if unset.
    #[schemars(range(min = 0, max = 100))]
    pub retries: Option<u32>,
    /// Any text; changing it reruns an `OnChange` job or the archive job.
    pub version: Option<String>,
}

impl Task {
    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::seconds(30 * 60))
    }

    pub fn retries(&self) -> u32 {
        self.retries.unwrap_or(3)
    }

    pub fn validate(&self, path: &Path, inherits_image: bool) -> Result<(), Invalid> {
        path.field("timeout").require(self.timeout() >= Duration::seconds(1), "allow at least 1s")?;
        self.template.validate_whole(&path.field("template"), inherits_image)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SwitchoverJobs {
    /// Runs when there is a candidate. If it is the only Job, Shardwright picks one where the request names none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub with_candidate: Option<SwitchoverJob>,
    /// Runs when the request names no candidate. If it is the only Job, a request that names one fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub without_candidate: Option<SwitchoverJob>,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SwitchoverJob {
    /// The image; the leader's if unset.
    pub image: Option<String>,
    /// The program and its arguments. Kubernetes expands `$(VARIABLE)` in them.
    #[schemars(length(min = 1))]
    #[serde_with(skip_apply)]
    pub command: Vec<String>,
    /// Further arguments.
    pub args: Vec<String>,
    /// Variables that win over the leader's.
    pub env: Vec<Variable>,
    /// Volumes of the leader's pod to mount where its engine has them, by name.
    pub script_volumes: Vec<String>,
    /// Requests and limits. If unset, the leader's limits, and its requests up to 100m of CPU and 128Mi.
    pub resources: Option<Resources>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Variable {
    /// The variable's name.
    pub name: String,
    /// Its value. `$(OTHER)` stands for an earlier variable.
    pub value: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Policy {
    #[default]
    Automatic,
    Manual,
}

pub fn config_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "additionalProperties": {"x-kubernetes-preserve-unknown-fields": true}})
}
