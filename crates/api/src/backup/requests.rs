//! The Backup and Restore requests.

use kube::CustomResource;
use protocol::{OBJECT_NAME, Time, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::status::{Common, Phase};
use crate::validate::{Invalid, Path};

const ONE_SUBJECT: &str = "set either cluster or shard";
const GROUP_OF_CLUSTER: &str = "group needs cluster";
const ONE_TARGET: &str = "set one of time, backup and undo";

/// What to back up. Immutable.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "shardwright.io", version = "v1alpha1", kind = "Backup", namespaced, status = "RequestStatus")]
#[kube(category = "shardwright", shortname = "swbackup")]
#[kube(doc = "A request to take a backup, once. Deleting it removes nothing from the store.")]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Backup", type_ = "string", json_path = ".status.backup"))]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self == oldSelf", "message": "a request is immutable; create another"},
    {"rule": "has(self.cluster) != has(self.shard)", "message": ONE_SUBJECT},
]))]
pub struct BackupSpec {
    /// The Cluster, in this namespace.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub cluster: Option<String>,
    /// A Shard, in place of a Cluster.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub shard: Option<String>,
    /// Restores the backup into a scratch tablet, and checks it.
    pub verify: bool,
    /// Takes a full backup, where the schedule would take an incremental one.
    pub full: bool,
}

impl BackupSpec {
    pub fn validate(&self) -> Result<(), Invalid> {
        Path::spec().require(self.cluster.is_some() != self.shard.is_some(), ONE_SUBJECT)
    }
}

/// What to restore, and to when. Immutable.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "shardwright.io", version = "v1alpha1", kind = "Restore", namespaced, status = "RequestStatus")]
#[kube(category = "shardwright", shortname = "swrestore")]
#[kube(doc = "A request to restore data in place, once. The volumes that it replaces are kept.")]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self == oldSelf", "message": "a request is immutable; create another"},
    {"rule": "has(self.cluster) != has(self.shard)", "message": ONE_SUBJECT},
    {"rule": "[has(self.time), has(self.backup), has(self.undo)].exists_one(set, set)", "message": ONE_TARGET},
    {"rule": "has(self.cluster) || !has(self.group)", "message": GROUP_OF_CLUSTER},
]))]
pub struct RestoreSpec {
    /// The Cluster, in this namespace.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub cluster: Option<String>,
    /// A Shard, in place of a Cluster.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub shard: Option<String>,
    /// One tablet group of the Cluster, or `master`; all that are backed up if unset.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub group: Option<String>,
    /// The moment, such as `2026-12-26T09:30:00Z`. An engine without a log gets its last backup before then.
    pub time: Option<Time>,
    /// A backup, by its name in the store or that of the Backup which took it.
    #[schemars(length(max = 300))]
    pub backup: Option<String>,
    /// The last Restore, by name, in order to go back to the volumes that it replaced.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub undo: Option<String>,
}

impl RestoreSpec {
    pub fn validate(&self) -> Result<(), Invalid> {
        Path::spec().require(self.cluster.is_some() != self.shard.is_some(), ONE_SUBJECT)?;
        Path::spec().require(self.cluster.is_some() || self.group.is_none(), GROUP_OF_CLUSTER)?;
        let targets = [self.time.is_some(), self.backup.is_some(), self.undo.is_some()];
        Path::spec().require(targets.into_iter().filter(|is_set| *is_set).count() == 1, ONE_TARGET)
    }
}

/// The progress and result of the request.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RequestStatus {
    #[serde(flatten)]
    #[serde_with(skip_apply)]
    pub common: Common,
    /// `Pending`, `Running`, `Succeeded` or `Failed`.
    #[serde(default)]
    #[serde_with(skip_apply)]
    pub phase: Phase,
    /// The cause of the phase, as one word.
    pub reason: String,
    /// The cause of the phase, for people.
    pub message: String,
    /// A Backup's name in the store.
    pub backup: Option<String>,
    /// Whether a shard's Restore is known to be possible.
    pub checked: bool,
    /// The moment that a shard's Restore of a `backup` goes to.
    pub time: Option<Time>,
    /// When the request ended.
    pub finished_at: Option<String>,
}
