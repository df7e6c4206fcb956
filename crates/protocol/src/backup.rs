//! What the operator and the agents tell each other about backups. Requests go in the record, and hold no secret.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::branch::{Branch, Completions};
use crate::dataset::{Ancestor, Dataset};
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
    pub log_interval: Option<crate::Duration>,
    pub completed: Completions,
    /// Incremented when a backup or a verification ends, so that the leader takes a new inventory.
    pub ended: u32,
    /// Whether nothing may be removed from the store: a Backup or a Restore is under way, or verifications fail.
    pub in_use: bool,
    pub take: Option<BackupRequest>,
    /// While `take` is set: how old a full backup may be for this one to build on it. An older agent would drop it there.
    pub full_every: Option<crate::Duration>,
    /// The engine's image while `take` is set, which the backup's manifest notes.
    pub image: Option<String>,
    /// Recorded in the backup's manifest, like `image`.
    pub dataset: Option<Dataset>,
    pub check: Option<RestoreCheck>,
    /// The shards from before a split whose backups this one removes once they have expired, and the group of them all.
    pub ancestors: Option<(Group, Vec<Ancestor>)>,
    /// Only while the shard bootstraps.
    pub origin: Option<Origin>,
}

impl BackupConfig {
    pub fn destination(&self) -> Option<(&Location, &Branch)> {
        self.location.as_ref().zip(self.branch.as_ref())
    }

    /// A digest of this configuration. An [`Inventory`] with another revision is out of date.
    pub fn revision(&self) -> String {
        // An older agent drops these fields, and must compute the same digest.
        let branch = self.branch.clone().map(|branch| Branch { before_cut_over: false, inherits: None, ..branch });
        digest(&(&self.location, branch, self.keep_days, self.ended, self.in_use))
    }
}

/// The earliest moment that has to stay restorable.
pub fn cutoff(keep_days: u16, now: Timestamp) -> Timestamp {
    now.checked_sub(jiff::SignedDuration::from_hours(24 * i64::from(keep_days))).unwrap_or(Timestamp::MIN)
}

/// Asks a tablet to take a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupRequest {
    pub tablet: String,
    pub backup: String,
    pub attempt: u32,
}

/// Asks a tablet to read everything that a restore would, while its engine keeps running.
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
    /// The shard's own latest backup. It is used if `requested` is unset, or was already restored once.
    pub recovery: Option<RestorePoint>,
    pub requested: Option<RestorePoint>,
    pub may_start_empty: bool,
    /// Whether the data is only to be checked, and the result noted in the store.
    pub verifies: bool,
    /// Whether `requested` comes from a Restore, whose [`RestoreCheck`] found all the log up to the target time.
    #[serde(skip_serializing_if = "is_default")]
    pub is_in_place: bool,
    /// Set for a Cluster's new shard, whose data the store may hold under other key ranges.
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
    /// If the store has one of these branches, that branch counts as the latest.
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

    /// Leaves out `location`, so that a new endpoint or new credentials do not change the digest.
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
    /// Only the leader reports this and the next three fields.
    pub inventory: Option<Inventory>,
    /// Why the log does not reach the store.
    pub archive_failure: Option<Problem>,
    /// Why the leader cannot take inventory.
    pub upkeep_failure: Option<Problem>,
    /// Why the leader cannot remove what has expired.
    pub prune_failure: Option<Problem>,
    /// How the last [`BackupRequest`] or [`RestoreCheck`] ended.
    pub answer: Option<RequestResult>,
    /// How far a backup, a check or a restore has got.
    pub progress: Option<String>,
    pub restored: Option<Restored>,
    pub restore_failure: Option<Problem>,
    /// With `restore_failure`: the group's key ranges in the store, if this shard's range is not among them.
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
    /// Digest of the [`BackupRequest`] or [`RestoreCheck`] that this answers.
    pub order: String,
    /// `Ok` holds a message for status.
    pub result: Result<String, Problem>,
    /// The moment that a restore would reach.
    #[serde(default, skip_serializing_if = "is_default")]
    pub time: Option<Timestamp>,
}

/// What the shard's branch holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Inventory {
    /// The [`BackupConfig::revision`] for which the inventory was taken.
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
    /// The branch that counted as the latest; unset for another shard's data. The new branch supersedes `rivals`.
    pub parent: Option<String>,
    pub rivals: Vec<String>,
    /// [`RestorePoint::digest`] of [`Origin::requested`], or else the `served` of the branch that was restored.
    pub served: Option<String>,
}

/// The input of the Job that stores or fetches generated Secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SecretsRequest {
    pub namespace: String,
    /// The Secret through which the Job and the operator exchange an `api::backup::Secrets`.
    pub exchange: String,
    pub task: SecretsTask,
}

impl SecretsRequest {
    /// The key of the `exchange` Secret under which the Job leaves what it has fetched.
    pub fn answer_key(&self) -> String {
        format!("fetched-{}", digest(self))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SecretsTask {
    Store(Box<RestorePoint>),
    Fetch(Box<Origin>),
}

/// The key of [`SecretsRequest::exchange`] that holds the Secrets to store.
pub const CURRENT_KEY: &str = "current";

/// A Cluster's annotation on a Shard: the jobs that have run on one data set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CompletedJobs {
    pub data_set: String,
    pub jobs: Completions,
}

/// A Cluster's annotation on a Scheduler: the run of one job that the restored data includes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RestoredJob {
    /// Digest of the shards' data sets, which differs for each restore.
    pub data_sets: String,
    pub completed: Option<String>,
}
