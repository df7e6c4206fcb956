//! The status that Cluster, Shard and Scheduler have in common.

use protocol::is_default;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::reason::{ConditionType, Explanation, Reason};

/// Where a part stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum State {
    Blocked,
    #[default]
    Pending,
    Ready,
    NeedsUpdate,
    Updating,
    Failed,
}

/// One part of a resource, and its place in the state machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Component {
    /// The part's name.
    pub name: String,
    /// Blocked, Pending, Ready, NeedsUpdate, Updating or Failed.
    pub state: State,
    /// Whether the part works now, whichever version it runs.
    pub healthy: bool,
    /// Whether the part differs from the spec, however well it works.
    pub needs_update: bool,
    /// The cause of the state, as one word.
    pub reason: String,
    /// The cause of the state, and what to do about it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
    /// The parts that this one waits for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub blocked_on: Vec<String>,
    /// The parts that start and update before this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub depends_on: Vec<String>,
    /// When the state or health last changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub since: String,
}

impl Component {
    pub fn of(name: &str, state: State, reason: Reason, message: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            state,
            healthy: matches!(state, State::Ready | State::NeedsUpdate),
            needs_update: matches!(state, State::NeedsUpdate | State::Updating),
            reason: reason.as_str().into(),
            message: message.into(),
            ..Self::default()
        }
    }

    pub fn explained(name: &str, state: State, why: Explanation) -> Self {
        Self::of(name, state, why.reason, why.message)
    }

    pub fn ready(name: &str, message: impl Into<String>) -> Self {
        Self::of(name, State::Ready, Reason::Ready, message)
    }

    pub fn blocked(name: &str, on: Vec<String>) -> Self {
        let message = format!("waiting for {}", on.join(", "));
        Self { blocked_on: on, ..Self::of(name, State::Blocked, Reason::WaitingForDependency, message) }
    }

    pub fn healthy(self, healthy: bool) -> Self {
        Self { healthy, ..self }
    }

    pub fn is_ready(&self) -> bool {
        self.state == State::Ready
    }

    pub fn explanation(&self) -> Explanation {
        Reason::named(&self.reason).because(&self.message)
    }

    /// When the state or health last changed.
    pub fn changed_at(&self) -> Option<jiff::Timestamp> {
        self.since.parse().ok()
    }
}

/// A standard Kubernetes condition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    pub r#type: String,
    /// `True` or `False`.
    pub status: String,
    /// The cause, as one word.
    pub reason: String,
    /// The cause, for people.
    pub message: String,
    /// The generation of the spec that this describes.
    pub observed_generation: i64,
    /// When the status last changed.
    pub last_transition_time: String,
}

impl Condition {
    pub fn of(kind: ConditionType, is_true: bool, reason: Reason, message: impl Into<String>) -> Self {
        Self {
            r#type: kind.as_str().into(),
            status: if is_true { "True" } else { "False" }.into(),
            reason: reason.as_str().into(),
            message: message.into(),
            ..Self::default()
        }
    }

    pub fn explained(kind: ConditionType, is_true: bool, why: Explanation) -> Self {
        Self::of(kind, is_true, why.reason, why.message)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Common {
    /// The generation of the spec that this status describes; -1 until the operator has seen one.
    #[serde(default = "unseen")]
    pub observed_generation: i64,
    /// `Ready`, `Reconciling` and `Stalled` as kstatus defines them, and others that add detail.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The Lease of the operator that keeps this up to date, as `namespace/name`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub operator_lease: Option<String>,
}

fn unseen() -> i64 {
    -1
}

/// Where a one-off request stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl Phase {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}
