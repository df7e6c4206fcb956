//! Splitting a shard: what the spec says of keys, and what the Cluster, the Shards and the agents tell each other.
//!
//! The Cluster gives the parent a [`SplitOrder`]. The children clone the parent and follow it. One write to the
//! parent's record, of [`SplitStage::Done`], decides the split: before it the children can be thrown away, and after
//! it the parent never leads again.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::key_range::KeyRange;
use crate::transfer::Phase;

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sharding {
    /// The column that holds a row's key. A table without it is kept whole on every shard.
    #[schemars(length(min = 1, max = 64))]
    pub column: Option<String>,
    /// Tables whose key is in another column, such as `{tenants: id}`.
    pub tables: BTreeMap<String, String>,
    /// Unique and exclusion constraints, or unique indexes, that lack the key and need hold only within each shard.
    pub unique_per_shard: Vec<String>,
}

/// From a Cluster to the shard that is to be split, as an annotation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SplitOrder {
    /// The parent ignores an order whose serial is not above the last that it accepted.
    pub serial: u64,
    pub step: SplitStep,
    /// The parent's data set. A restore changes it, which calls the split off.
    pub data_set: String,
    pub sharding: Sharding,
    pub range: KeyRange,
    /// By the name of their Shard.
    pub children: BTreeMap<String, KeyRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SplitStep {
    /// There are no children yet.
    Check,
    Follow,
    /// Allows one attempt to cut over.
    CutOver,
    /// The shard map names the children.
    Retire,
    Withdraw,
}

/// A split's progress, in the parent's record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Split {
    /// The last order that the parent has accepted.
    pub order: SplitOrder,
    pub stage: SplitStage,
    /// The serial of the order that last had the data checked.
    pub checked_for: u64,
    /// The children's tablets.
    #[serde(rename = "guests", default, skip_serializing_if = "is_default")]
    pub targets: BTreeMap<String, TargetTablet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SplitStage {
    /// The leader looks for whatever a split would damage.
    Checking,
    /// The check has found a blocker, and is repeated from time to time.
    Held(String),
    Copying,
    CaughtUp,
    /// The leader is asked to stop once every target tablet has its writes.
    Stopping(Timestamp),
    /// Every target tablet that may lead has every acknowledged write, in the record's term.
    Done,
    Withdrawn,
}

impl SplitStage {
    pub fn phase(&self) -> Option<Phase> {
        match self {
            Self::Checking | Self::Held(_) => Some(Phase::Validate),
            Self::Copying => Some(Phase::Copy),
            Self::CaughtUp => Some(Phase::CatchUp),
            Self::Stopping(_) => Some(Phase::Fence),
            Self::Done => Some(Phase::Retire),
            Self::Withdrawn => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TargetTablet {
    pub shard: String,
    pub identity: String,
    pub address: Option<String>,
    pub may_lead: bool,
}

/// In a child's record, until the cut-over. The record's term and term history are the parent's meanwhile.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Parent {
    pub shard: String,
    pub identity: String,
    /// The serial of the parent's record, so that a stale copy of that record is ignored.
    pub serial: u64,
    pub leader: Option<String>,
    pub address: Option<String>,
}

/// In a child's record, from the cut-over until the rows of its siblings are gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trim {
    pub sharding: Sharding,
    pub keep: KeyRange,
    /// The parent's range. Rows outside it are on no sibling either, so they are kept.
    pub within: KeyRange,
}

/// Slow work that a leader does beside serving.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum MaintenanceTask {
    Check {
        sharding: Sharding,
        range: KeyRange,
        children: Vec<KeyRange>,
        serial: u64,
    },
    Trim(Trim),
    /// Gives back the disk that a trim has freed.
    Shrink(Sharding),
    /// A major upgrade leaves the query planner without some of its statistics.
    Analyze,
}

/// How a leader's last [`MaintenanceTask`] ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MaintenanceReport {
    /// Digest of the [`MaintenanceTask`].
    #[serde(rename = "duty")]
    pub maintenance: String,
    /// The size of the data in bytes, or what is wrong.
    pub result: Result<u64, String>,
}
