//! A shard's histories in a store, and the names of what is in them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::is_default;

/// A time as it begins a name, so that names sort by age.
pub fn compact(time: Timestamp) -> String {
    time.strftime("%Y%m%dT%H%M%SZ").to_string()
}

/// The name in the store of the backup that a request takes.
pub fn backup_name(requested_at: Timestamp, request: &str) -> String {
    format!("{}-{request}", compact(requested_at))
}

/// Stands where a shard's name would, for a Cluster's Secrets. No shard's name has a dot.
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
    /// Whether it supersedes whatever the store had under the shard's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub starts_over: bool,
    /// Whether its shard was added by resharding by hand, and did not serve yet. It then supersedes nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub before_cut_over: bool,
}

impl Branch {
    pub fn replaced(&self) -> impl Iterator<Item = &String> {
        self.parent.iter().chain(&self.supersedes)
    }
}

/// For each job, and each Restore, the inputs of the run that some data has seen.
pub type Completions = BTreeMap<String, String>;
