//! A shard's histories in a store, and the names of what is in them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::is_default;

/// Formats a time as the prefix of a name, so that names sort by age.
pub fn compact(time: Timestamp) -> String {
    time.strftime("%Y%m%dT%H%M%SZ").to_string()
}

/// The name in the store of the backup that a request takes.
pub fn backup_name(requested_at: Timestamp, request: &str) -> String {
    format!("{}-{request}", compact(requested_at))
}

/// The store's directory for a Cluster's Secrets. It cannot collide with a shard's, whose name has no dot.
pub fn cluster_directory(cluster: &str) -> String {
    format!("{cluster}.cluster")
}

/// One history of a shard. Every restore begins another, so none ever has two writers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Branch {
    pub name: String,
    pub created_at: Timestamp,
    /// The shard's [`identity`](crate::record::ShardRecord::identity).
    pub identity: String,
    /// The branch that the shard wrote to before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<String>,
    /// Branches besides the parent that no longer count as the latest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub supersedes: Vec<String>,
    /// Digest of the `restoreFrom` that its data came from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub served: Option<String>,
    /// Whether this branch supersedes whatever the store had under the shard's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub starts_over: bool,
    /// Whether the shard was added by manual resharding and did not serve yet. Such a branch supersedes nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub before_cut_over: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub inherits: Option<Box<Inheritance>>,
}

/// The branch of a split's parent. Its backups and log restore the child's moments before the child's first backup.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inheritance {
    pub shard: String,
    pub branch: String,
    /// The child's completions when it took over, with the trim that was then to do.
    pub completed: Completions,
}

impl Branch {
    pub fn replaced(&self) -> impl Iterator<Item = &String> {
        self.parent.iter().chain(&self.supersedes)
    }
}

/// For each job and each Restore, the inputs of its last run on the data.
pub type Completions = BTreeMap<String, String>;
