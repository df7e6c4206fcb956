//! The Scheduler resource.

use kube::CustomResource;
use protocol::is_default;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::graph::Graph;
use crate::names::{ARCHIVE, INIT_USER, SCHEDULER};
use crate::parts::{PodDefaults, Process, SecretRef, Task};
use crate::status::{Common, Component};
use crate::validate::{Invalid, Path};
use crate::workload::{Placement, Totals};

/// What a Cluster's `scheduler` and a Scheduler's own spec have in common.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Scheduling {
    #[serde(flatten)]
    #[serde_with(skip_apply)]
    pub process: Process,
    /// The parts and jobs that the scheduler process waits for, in place of the default ones.
    #[schemars(length(max = 64))]
    pub depends_on: Option<Vec<String>>,
    /// A Secret with the key `token`; generated if unset.
    pub token: Option<SecretRef>,
    /// The job that registers the token. It runs again whenever the token changes.
    pub init_user: Option<Task>,
    /// The job that creates and migrates the operations archive. It runs again whenever its pod changes.
    pub archive: Option<Task>,
    /// How Workloads are placed on a pool of workers.
    pub placement: Option<Placement>,
}

impl Scheduling {
    /// The jobs that are present, with their component and field names.
    pub fn tasks(&self) -> impl Iterator<Item = (&'static str, &'static str, &Task)> {
        [(INIT_USER, "initUser", &self.init_user), (ARCHIVE, "archive", &self.archive)]
            .into_iter()
            .filter_map(|(name, field, task)| Some((name, field, task.as_ref()?)))
    }

    /// `pools` are the exec pools that the placement may name.
    pub fn validate(&self, path: &Path, pools: &[&str]) -> Result<(), Invalid> {
        self.placement.iter().try_for_each(|placement| placement.validate(&path.field("placement"), pools))?;
        if self.process != Process::default() {
            self.process.validate(path)?;
        }
        self.tasks().try_for_each(|(_, field, task)| task.validate(&path.field(field), self.process.image().is_some()))
    }
}

/// The scheduler process with its jobs, the placement, or both.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "shardwright.io", version = "v1alpha1", kind = "Scheduler", namespaced, status = "SchedulerStatus")]
#[kube(category = "shardwright", shortname = "swsched")]
#[kube(
    doc = "A system's scheduler process with its token, user and operations archive, and the placement of Workloads. Either half is optional."
)]
#[serde(rename_all = "camelCase")]
pub struct SchedulerSpec {
    #[serde(flatten)]
    #[serde_with(skip_apply)]
    pub scheduling: Scheduling,
    /// Settings for every pod and Job.
    pub pod_defaults: PodDefaults,
    /// Any text; changing it restarts the process. A Cluster derives it from `restartOn` and its `restart` annotation.
    pub restart_token: String,
    /// Any text; changing it reruns both jobs. A Cluster changes it when a shard begins again empty.
    pub rerun_token: String,
    /// Scales the process to zero. A Cluster sets it during a `Recreate` update.
    pub stopped: bool,
    /// Stops all changes.
    pub paused: bool,
}

impl SchedulerSpec {
    pub fn validate(&self) -> Result<Graph, Invalid> {
        let (path, parts) = (Path::spec(), &self.scheduling);
        self.pod_defaults.validate(&path.field("podDefaults"))?;
        parts.validate(&path, &[])?;
        let mut graph = Graph::builder();
        if parts.process.template.is_some() {
            graph.add(SCHEDULER, &path, parts.depends_on.as_deref(), []);
        }
        for (name, field, task) in parts.tasks() {
            let before = if name == ARCHIVE && parts.init_user.is_some() { INIT_USER } else { SCHEDULER };
            graph.add(name, &path.field(field), task.depends_on.as_deref(), [before]);
        }
        graph.build()
    }
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SchedulerStatus {
    #[serde(flatten)]
    pub common: Common,
    /// The state machine: token, scheduler, init-user, archive and placement.
    #[serde(default, skip_serializing_if = "is_default")]
    pub components: Vec<Component>,
    /// The totals of the pool and its units.
    #[serde(default, skip_serializing_if = "is_default")]
    pub placement: Option<Totals>,
}
