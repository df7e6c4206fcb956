//! The Switchover request.

use kube::CustomResource;
use protocol::{Duration, OBJECT_NAME, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::status::{Common, Phase};

/// The leadership to move. Immutable.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "shardwright.io", version = "v1alpha1", kind = "Switchover", namespaced, status = "SwitchoverStatus")]
#[kube(category = "shardwright", shortname = "swo")]
#[kube(doc = "A request to move a shard's leadership to another tablet, once.")]
#[kube(printcolumn(name = "Shard", type_ = "string", json_path = ".spec.shard"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "From", type_ = "string", json_path = ".status.oldLeader"))]
#[kube(printcolumn(name = "To", type_ = "string", json_path = ".status.newLeader"))]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "a request is immutable; create another"}]))]
pub struct SwitchoverSpec {
    /// The Shard, in this namespace.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub shard: String,
    /// The pod that should lead; the best one if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub candidate: Option<String>,
    /// How long after its creation the request fails.
    #[serde(default = "default_timeout")]
    pub timeout: Duration,
}

pub fn default_timeout() -> Duration {
    Duration::seconds(120)
}

/// The progress and result of the request.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SwitchoverStatus {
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
    /// Who led before.
    pub old_leader: Option<String>,
    /// Who leads after a success.
    pub new_leader: Option<String>,
    /// When the request got the disruption lock.
    pub started_at: Option<String>,
    /// When the old leader was seen to have stopped.
    pub demoted_at: Option<String>,
    /// When the new leader was recorded.
    pub promoted_at: Option<String>,
    /// When the request ended.
    pub finished_at: Option<String>,
    /// The time from start to end.
    pub duration: Option<Duration>,
    /// How many of the pooler's or the router's transactions were still open after `drainTimeout`, and so failed.
    pub cut_transactions: Option<u32>,
}
