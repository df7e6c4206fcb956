//! What the operator and the agents tell each other about backups. Requests go in the record, and hold no secret.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::branch::{Branch, Completions};
use crate::dataset::Dataset;
use crate::key_range::KeyRange;
use crate::location::Location;
use crate::problem::Problem;
use crate::{digest, is_default};

#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BackupConfig {
    /// While this and `branch` are set, the leader archives its log and looks after the store.
    pub location: Option<Location>,
    pub branch: Option<Branch>,
    pub keep_days: u16,
    pub completed: Completions,
    /// Rises when a backup or a verification ends, which has the leader take inventory.
    pub ended: u32,
    /// Whether a Backup or a Restore is under way or verifications fail, so that nothing may be removed from the store.
    pub in_use: bool,
    pub take: Option<BackupRequest>,
    /// The engine's image while `take` is set, which the backup's manifest notes.
    pub image: Option<String>,
    /// Also for the manifest.
    pub dataset: Option<Dataset>,
    pub check: Option<RestoreCheck>,
    /// Only while the shard bootstraps.
    pub origin: Option<Origin>,
}

impl BackupConfig {
    pub fn destination(&self) -> Option<(&Location, &Branch)> {
        self.location.as_ref().zip(self.branch.as_ref())
    }

    /// An [`Inventory`] of another is out of date.
    pub fn revision(&self) -> String {
        // An older agent drops this field, and has to come to the same digest.
        let branch = self.branch.clone().map(|branch| Branch { before_cut_over: false, ..branch });
        digest(&(&self.location, branch, self.keep_days, self.ended, self.in_use))
    }
}

/// Has a tablet take a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupRequest {
    pub tablet: String,
    pub backup: String,
    pub attempt: u32,
}

/// Has a tablet read all that a restore would, while its engine runs on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RestoreCheck {
    pub tablet: String,
    /// The Restore's UID.
    pub request: String,
    pub source: RestorePoint,
}

/// Where the bootstrap member gets the shard's first data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Origin {
    /// The shard's own latest data. It wins if `requested` is unset, or has been served before.
    pub recovery: Option<RestorePoint>,
    pub requested: Option<RestorePoint>,
    pub may_start_empty: bool,
    /// Whether the data is only to be checked, and the result noted in the store.
    pub verifies: bool,
    /// Whether `requested` is a Restore's, whose [`RestoreCheck`] has found that the store has all the log up to its moment.
    #[serde(skip_serializing_if = "is_default")]
    pub is_in_place: bool,
    /// Set for a Cluster's new shard, whose keys the store may have under other ranges.
    #[serde(skip_serializing_if = "is_default")]
    pub group: Option<Group>,
}

/// A shard's place in its Cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub cluster: String,
    pub name: String,
    pub range: KeyRange,
}

impl Origin {
    pub fn sources(&self) -> impl Iterator<Item = &RestorePoint> {
        self.recovery.iter().chain(&self.requested)
    }

    pub fn must_have_data(&self) -> bool {
        self.requested.is_some() || !self.may_start_empty
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RestorePoint {
    pub location: Location,
    pub namespace: String,
    pub shard: String,
    /// If the store has one of these, that one counts as the latest.
    pub branches: Vec<String>,
    pub target: Target,
}

impl RestorePoint {
    pub fn latest(location: &Location, namespace: &str, shard: &str) -> Self {
        Self {
            location: location.clone(),
            namespace: namespace.into(),
            shard: shard.into(),
            branches: Vec::new(),
            target: Target::Latest,
        }
    }

    /// Stays the same when only the way to the store changes.
    pub fn digest(&self) -> String {
        digest(&(&self.namespace, &self.shard, &self.branches, &self.target))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Target {
    Latest,
    Time(Timestamp),
    Backup(String),
}

impl Target {
    pub fn of(time: Option<crate::values::Time>, backup: Option<&String>) -> Self {
        match (time, backup) {
            (Some(time), _) => Self::Time(time.0),
            (None, Some(backup)) => Self::Backup(backup.trim().into()),
            (None, None) => Self::Latest,
        }
    }
}

/// Part of an agent's report.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BackupReport {
    /// The leader's.
    pub inventory: Option<Inventory>,
    /// The leader's: why the log does not reach the store.
    pub archive_failure: Option<Problem>,
    /// The leader's: why it cannot take inventory.
    pub upkeep_failure: Option<Problem>,
    /// The leader's: why it cannot remove what has expired.
    pub prune_failure: Option<Problem>,
    /// How the last [`BackupRequest`] or [`RestoreCheck`] ended.
    pub answer: Option<RequestResult>,
    /// How far a backup, a check or a restore has got.
    pub progress: Option<String>,
    pub restored: Option<Restored>,
    pub restore_failure: Option<Problem>,
    /// With that failure: the ranges under which the store has the group's keys, if this shard's is not among them.
    pub stored_ranges: Vec<KeyRange>,
    /// If the bootstrap member has started empty: some shards that the store does have, each as `namespace/name`.
    pub other_shards: Vec<String>,
    /// From the start of a split's cut-over until the parent's last leader has stored the end of its log.
    pub has_unstored_log: bool,
}

impl BackupReport {
    pub fn answer_to(&self, order: &impl Serialize) -> Option<&Result<String, Problem>> {
        self.answer.as_ref().filter(|answer| answer.order == digest(order)).map(|answer| &answer.result)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestResult {
    /// Digest of the order.
    pub order: String,
    /// A success is described for people.
    pub result: Result<String, Problem>,
}

/// What the shard's branch holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Inventory {
    /// [`BackupConfig::revision`] at the time.
    pub revision: String,
    /// The newest backup from which the latest data can be restored, and when it was finished.
    pub last: Option<(String, Timestamp)>,
    pub verified_at: Option<Timestamp>,
    pub restorable_from: Option<Timestamp>,
    pub continuous: bool,
}

/// What the bootstrap member has restored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Restored {
    pub backup: String,
    pub time: Timestamp,
    pub completed: Completions,
    /// The branch that counted as the latest, and its rivals. Both are unset for another shard's data.
    pub parent: Option<String>,
    pub rivals: Vec<String>,
    /// [`RestorePoint::digest`] of what was requested, if that was served.
    pub served: Option<String>,
}

/// What the Job does that stores or fetches generated Secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SecretsOrder {
    pub namespace: String,
    /// The Secret through which it exchanges a [`Secrets`](api::backup::Secrets) with the operator.
    pub exchange: String,
    pub task: SecretsTask,
}

impl SecretsOrder {
    /// The key of the exchange under which the Job leaves what it has fetched.
    pub fn answer_key(&self) -> String {
        format!("fetched-{}", digest(self))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SecretsTask {
    Store(Box<RestorePoint>),
    Fetch(Box<Origin>),
}

/// The key of [`SecretsOrder::exchange`] with what is to be stored.
pub const CURRENT_KEY: &str = "current";

/// On a Shard, from its Cluster: the jobs that have run on one data set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CompletedJobs {
    pub data_set: String,
    pub jobs: Completions,
}

/// On a Scheduler, from its Cluster: what restored data has seen of one job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RestoredJob {
    /// Tells one restore from the next.
    pub data_sets: String,
    pub completed: Option<String>,
}
