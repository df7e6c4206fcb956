//! The Rebalance request.

use std::collections::BTreeMap;

use kube::CustomResource;
use protocol::{Duration, OBJECT_NAME, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::parts::Policy;
use crate::status::{Common, Phase};

/// What to even out. Immutable.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "shardwright.io", version = "v1alpha1", kind = "Rebalance", namespaced, status = "RebalanceStatus")]
#[kube(category = "shardwright", shortname = "swr")]
#[kube(doc = "A request to even out leaders, and perhaps tablets, over the nodes, once.")]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Steps", type_ = "string", json_path = ".status.progress"))]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "a request is immutable; create another"}]))]
#[serde(rename_all = "camelCase")]
pub struct RebalanceSpec {
    /// The Cluster whose shards to balance; every Shard in the namespace if unset.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub cluster: Option<String>,
    /// Moves tablets between nodes before it moves leaders.
    pub move_replicas: bool,
    /// Only plans.
    pub dry_run: bool,
    /// Considers only nodes with these labels; tablets and leaders on others stay where they are.
    #[schemars(extend("maxProperties" = 32))]
    pub node_selector: BTreeMap<String, String>,
    /// How many shards may change at once; 2 if unset.
    #[schemars(range(min = 1, max = 256))]
    pub concurrency: Option<u16>,
    /// Leaves alone a leader that a user's Switchover chose, or that is younger than this.
    pub cool_down: Option<Duration>,
    /// How long after its creation the request fails; `1h` if unset.
    pub timeout: Option<Duration>,
}

/// The plan, and how far it has got.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RebalanceStatus {
    #[serde(flatten)]
    #[serde_with(skip_apply)]
    pub common: Common,
    /// `Pending`, `Running`, `Succeeded` or `Failed`.
    #[serde(default)]
    #[serde_with(skip_apply)]
    pub phase: Phase,
    /// What it is doing, or how it ended.
    pub message: String,
    /// Steps that have ended out of all, such as `2/4`.
    pub progress: String,
    /// The tablets that have moved, are moving, or are to move.
    pub moves: Vec<BalanceStep>,
    /// The same for leaders.
    pub switchovers: Vec<BalanceStep>,
    /// The shards that are left alone, and why.
    pub skipped: BTreeMap<String, String>,
    /// What each node held at the start.
    pub before: BTreeMap<String, NodeCounts>,
    /// What each node will hold, or holds now that the request has ended.
    pub after: BTreeMap<String, NodeCounts>,
    /// When the request ended.
    pub finished_at: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BalanceStep {
    /// The Shard.
    pub shard: String,
    /// The tablet that moves, or that is to lead.
    pub tablet: String,
    /// The node that gives.
    pub from: String,
    /// The node that takes.
    pub to: String,
    /// `Pending`, `Running`, `Succeeded` or `Failed`.
    pub phase: Phase,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeCounts {
    /// Shards that are led from the node.
    pub leaders: u32,
    /// Tablets that serve data, leaders included.
    pub replicas: u32,
    /// Tablets that only vote.
    pub voters: u32,
}

/// What a Cluster keeps balanced without being asked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Balance {
    /// `Manual` (the default), or `Automatic`, which makes a Rebalance whenever leaders could be spread better.
    #[serde(default, skip_serializing_if = "is_default")]
    pub leaders: Option<Policy>,
    /// The least time between two of those, and the least age of a leader that they move; `5m` if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cool_down: Option<Duration>,
}
