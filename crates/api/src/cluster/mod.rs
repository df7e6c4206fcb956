//! The Cluster resource.

use std::collections::BTreeMap;

use kube::CustomResource;
use protocol::{KeyRange, OBJECT_NAME, Sharding, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::limits::Size;
pub use self::parts::{Part, Parts};
pub use self::window::Window;
use crate::backup::{BackupPolicy, BackupsStatus, RestoreFrom};
use crate::parts::{PodDefaults, Policy, Process, Task};
use crate::rebalance::Balance;
use crate::scheduler::Scheduling;
use crate::status::{Common, Component};
use crate::tablets::Tablets;
use crate::validate::NAME_PATTERN;

mod backups;
mod limits;
mod parts;
mod window;

pub const MAX_SHARDS: u32 = 1024;
/// A job gets files for each shard of a group only up to this many, since it would soon outgrow the size of an object.
pub const MAX_MOUNTED: usize = 128;

/// The parts of the system and how they are updated.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "shardwright.io", version = "v1alpha1", kind = "Cluster", namespaced, status = "ClusterStatus")]
#[kube(category = "shardwright", shortname = "swc")]
#[kube(doc = "A whole system: a dependency graph of master, tablet groups, exec pools, scheduler, secrets and jobs.")]
#[kube(printcolumn(name = "Parts", type_ = "string", json_path = ".status.readyComponents"))]
#[kube(printcolumn(name = "Update", type_ = "string", json_path = ".status.update.phase"))]
#[serde(rename_all = "camelCase")]
pub struct ClusterSpec {
    /// Secrets to generate once, before anything starts.
    #[schemars(length(max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub secrets: Vec<DeclaredSecret>,
    /// The shard that everything else waits for by default.
    pub master: Option<Master>,
    /// Groups of shards.
    #[schemars(length(max = 32), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub tablets: Vec<Group>,
    /// Pools of workers.
    #[schemars(length(max = 32), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub exec: Vec<ExecPool>,
    /// The scheduler process and its jobs.
    pub scheduler: Option<Scheduling>,
    /// Further jobs.
    #[schemars(length(max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub jobs: Vec<Job>,
    /// When changes that disrupt running parts may go ahead.
    pub update: Update,
    /// Whether leaders are spread over the nodes without being asked.
    pub balance: Balance,
    /// Settings for every pod and Job.
    pub pod_defaults: PodDefaults,
    /// Where and when to back up the data.
    pub backup: Option<Box<BackupPolicy>>,
    /// Backups to start from, in place of empty data. Read only at the first start.
    pub restore_from: Option<Box<RestoreFrom>>,
    /// Stops all changes but failover and requested switchovers.
    pub paused: bool,
    /// Stops every pod, dependents first, and keeps the volumes. Clearing it starts them again.
    pub stopped: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeclaredSecret {
    /// The Secret is named `<cluster>-<name>`.
    #[schemars(length(max = 40), regex(pattern = NAME_PATTERN))]
    pub name: String,
    /// Its keys.
    #[schemars(length(min = 1, max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub keys: Vec<SecretKey>,
    /// A Secret to copy the keys from, instead of generating them.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub secret_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretKey {
    /// The key's name.
    #[schemars(length(max = 253), regex(pattern = "^[-._a-zA-Z0-9]+$"))]
    pub name: String,
    /// How many random bytes; 32 if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1, max = 4096))]
    pub bytes: Option<u16>,
    /// `Base64Url` (the default), `Base64UrlPadded` or `Hex`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub encoding: Encoding,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Encoding {
    #[default]
    Base64Url,
    Base64UrlPadded,
    Hex,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Master {
    #[serde(flatten, deserialize_with = "crate::tablets::typed::tablets")]
    pub tablets: Tablets,
    /// The parts and jobs to wait for; none by default.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub depends_on: Option<Vec<String>>,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "!(has(self.shards) && has(self.keyRanges))", "message": "set shards or keyRanges, not both"}]))]
pub struct Group {
    /// The group's name.
    #[schemars(length(max = 40), regex(pattern = NAME_PATTERN))]
    #[serde_with(skip_apply)]
    pub name: String,
    #[serde(flatten, deserialize_with = "crate::tablets::typed::tablets")]
    #[serde_with(skip_apply)]
    pub tablets: Tablets,
    /// How many equal shards; 1 if unset.
    #[schemars(range(min = 1, max = 1024))]
    pub shards: Option<u32>,
    /// Custom ranges, such as `["-40", "40-"]`, without gaps or overlaps.
    #[schemars(length(min = 1, max = 1024))]
    pub key_ranges: Vec<KeyRange>,
    /// Where rows have their key. With it, ranges that subdivide a shard's have that shard split while it serves.
    pub sharding: Option<Sharding>,
    /// One address for all of the group's shards. A PostgreSQL group with `sharding` has one unless `replicas` is 0.
    pub router: Option<Box<crate::router::Router>>,
    /// The cut-over: old shards that no longer serve and may be turned down.
    #[schemars(length(max = 2048))]
    pub retired_key_ranges: Vec<KeyRange>,
    /// The parts and jobs to wait for, in place of the master.
    #[schemars(length(max = 64))]
    pub depends_on: Option<Vec<String>>,
}

impl Group {
    pub fn ranges(&self) -> Vec<KeyRange> {
        if self.key_ranges.is_empty() {
            return KeyRange::equal_parts(self.shards.unwrap_or(1).clamp(1, MAX_SHARDS));
        }
        let mut ranges = self.key_ranges.clone();
        ranges.sort();
        ranges
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.storage) == has(oldSelf.storage)", "message": "storage cannot be added or removed; add another pool"}]))]
pub struct ExecPool {
    /// The pool's name.
    #[schemars(length(max = 40), regex(pattern = NAME_PATTERN))]
    pub name: String,
    #[serde(flatten)]
    pub process: Process,
    /// For a tablet group or the master, the one of its `users` to log in as. It gets no other account there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub connect_as: BTreeMap<String, String>,
    /// The parts and jobs to wait for, in place of the master.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub depends_on: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Job {
    /// The job's name.
    #[schemars(length(max = 40), regex(pattern = NAME_PATTERN))]
    pub name: String,
    /// `Once` (the default), `OnChange`, `BeforeUpdate` or `AfterUpdate`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub run: Run,
    #[serde(flatten)]
    pub task: Task,
    /// For a tablet group or the master, the one of its `users` to log in as. It gets no other account there.
    #[serde(default, rename = "connectAs", skip_serializing_if = "is_default")]
    pub connect_as: BTreeMap<String, String>,
    /// A tablet group. The job runs on each of its shards, later ones too, with that shard's variables.
    #[serde(default, rename = "perShard", skip_serializing_if = "is_default")]
    #[schemars(length(max = 40))]
    pub per_shard: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Run {
    #[default]
    Once,
    OnChange,
    BeforeUpdate,
    AfterUpdate,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Update {
    /// `Automatic` (the default), or `Manual`, which waits for approval.
    pub policy: Policy,
    /// The revision that may go ahead under `Manual`, as status and `shardwright validate` print it.
    pub approved_revision: Option<String>,
    /// Limits updates to these parts and jobs.
    pub only: Vec<String>,
    /// How many shards of a group may roll out, be split or run a `perShard` job at once; 8 if unset, and 1 for a major upgrade.
    #[schemars(range(min = 1, max = 1024))]
    pub max_shards: Option<u16>,
    /// When updates and the cut-overs of splits may begin. Repairs do not wait for it.
    pub window: Option<Window>,
}

impl Update {
    pub fn max_shards(&self) -> usize {
        self.max_shards.unwrap_or(8).into()
    }
}

/// What the operator last saw.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    #[serde(flatten)]
    #[serde_with(skip_apply)]
    pub common: Common,
    /// The state machine of every part and job, dependencies first.
    pub components: Vec<Component>,
    /// Ready components out of all, such as `5/7`.
    pub ready_components: String,
    /// The revision of the spec, which is what approval names.
    pub revision: String,
    /// The update under way, if any.
    pub update: Option<UpdateStatus>,
    /// Shards that the spec no longer asks for and that keep running.
    pub retained_shards: Vec<String>,
    /// Old shards with data, whose cut-over waits for the annotation `shardwright.io/cut-over`.
    pub held_cut_overs: Vec<String>,
    /// What the store holds.
    pub backup: Option<BackupsStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UpdateStatus {
    /// `Held`, `Checking`, `BeforeUpdate`, `Stopping`, `Applying` or `AfterUpdate`.
    pub phase: UpdatePhase,
    /// The parts and jobs that differ from the spec or are changing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parts: Vec<String>,
    /// What the update waits for.
    pub message: String,
    /// Whether it is held until `status.revision` is approved.
    #[serde(default, rename = "awaitsApproval", skip_serializing_if = "is_default")]
    pub awaits_approval: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpdatePhase {
    Held,
    Checking,
    BeforeUpdate,
    Stopping,
    Applying,
    AfterUpdate,
}
