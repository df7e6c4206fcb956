//! Our long-lived resources. Where a child's status says something only in a reason or a message, it is decoded here.

use api::shard::{ShardSpec, ShardStatus};
use api::workload::Placement;
use api::{Component, ConditionType, Object, Reason, keys, names};
use protocol::{KeyRange, SplitOrder};
use serde_json::Value;

use super::{Condition, condition, true_condition, view};

/// What an update needs to know of a part beyond its component's state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    RunningJob,
    /// Stopped, with no pod left.
    Stopped,
    /// A pod does not start or fails its readiness probe, as opposed to lagging or cloning.
    PodNotReady,
    Other,
}

impl Activity {
    /// As a Shard or a Scheduler has reported it.
    pub fn reported(component: &Component) -> Self {
        match Reason::named(&component.reason) {
            Reason::JobRunning => Self::RunningJob,
            Reason::Stopped => Self::Stopped,
            Reason::NotReady
            | Reason::LeaderNotReady
            | Reason::PodsNotReady
            | Reason::PodNotStarted
            | Reason::Unschedulable
            | Reason::VolumeUnbound => Self::PodNotReady,
            _ => Self::Other,
        }
    }
}

/// The components in a resource's status.
pub fn components(object: &Object) -> Vec<Component> {
    object.parse("/status/components").unwrap_or_default()
}

/// Whether a new value of the `retry` annotation would have anything tried again.
pub fn awaits_retry(object: &Object) -> bool {
    let retried =
        [Reason::JobFailed, Reason::JobOverdue, Reason::SecretLost, Reason::ReplicasContested, Reason::UpgradeFailed];
    components(object).iter().any(|part| retried.contains(&Reason::named(&part.reason)))
}

fn ready_reason(object: &Object) -> Option<Reason> {
    condition(object, ConditionType::Ready).map(|ready| ready.explanation().reason)
}

/// Whether a Cluster or a Shard has no pods left, as its present spec asks.
pub fn is_stopped(object: &Object) -> bool {
    object.observed() && object.at("/spec/stopped") == true && ready_reason(object) == Some(Reason::Stopped)
}

/// Whether a Cluster's update, or the cut-over of a split, waits for `update.window`.
pub fn awaits_window(cluster: &Object) -> bool {
    ready_reason(cluster) == Some(Reason::WaitingForWindow)
}

/// Whether a Shard is stopped, is a split's child before the cut-over, or is a standby that has caught up.
pub fn expects_no_leader(object: &Object) -> bool {
    // A split's component has this reason too, but is healthy.
    let is_standby = |part: &Component| Reason::named(&part.reason) == Reason::CaughtUp && !part.healthy;
    object.at("/spec/stopped") == true
        || object.annotation(keys::PARENT).is_some()
        || components(object).iter().any(is_standby)
}

/// Whether a Cluster's update is held for approval, as opposed to by `update.only`.
pub fn awaits_approval(cluster: &Object) -> bool {
    cluster.at("/status/update/awaitsApproval") == true
}

pub struct Cluster<'w> {
    pub object: &'w Object,
}

view!(Cluster);

impl<'w> Cluster<'w> {
    fn read(object: &'w Object) -> Self {
        Self { object }
    }
}

pub struct Shard<'w> {
    pub object: &'w Object,
    pub status: ShardStatus,
    /// The master or tablet group that it belongs to.
    pub group: Option<&'w str>,
    pub is_paused: bool,
    /// Whether it has taken its tablets down, as its present spec asks.
    pub is_stopped: bool,
    pub is_healthy: bool,
    pub is_updating: bool,
    pub has_backup_policy: bool,
    pub has_pooler: bool,
}

view!(Shard);

impl<'w> Shard<'w> {
    fn read(object: &'w Object) -> Self {
        Self {
            object,
            status: object.parse("/status").unwrap_or_default(),
            group: object.label(keys::COMPONENT),
            is_paused: object.at("/spec/paused") == true,
            is_stopped: is_stopped(object),
            is_healthy: true_condition(object, ConditionType::Healthy).is_some(),
            is_updating: true_condition(object, ConditionType::Updating).is_some(),
            has_backup_policy: !object.at("/spec/backup").is_null(),
            has_pooler: !object.at("/spec/pooler").is_null(),
        }
    }

    pub fn spec(&self) -> Option<ShardSpec> {
        self.object.parse("/spec")
    }

    pub fn key_range(&self) -> Option<KeyRange> {
        self.object.parse("/spec/keyRange")
    }

    pub fn preferred_leader_zones(&self) -> Vec<String> {
        self.object.parse("/spec/preferredLeaderZones").unwrap_or_default()
    }

    pub fn condition(&self, kind: ConditionType) -> Option<Condition<'w>> {
        condition(self.object, kind)
    }

    /// The name of its data, once it has any.
    pub fn data_set(&self) -> Option<&str> {
        Some(self.status.data_set.as_str()).filter(|name| !name.is_empty())
    }

    pub fn split_order(&self) -> Option<SplitOrder> {
        serde_json::from_str(self.annotation(keys::SPLIT)?).ok()
    }

    /// Whether a scratch Shard has restored its backup, and found it consistent.
    pub fn has_verified(&self) -> bool {
        self.status.components.iter().any(|part| Reason::named(&part.reason) == Reason::Verified)
    }

    /// The Secret with its connection details.
    pub fn connection_secret(&self) -> String {
        self.status.connection_secret.clone().unwrap_or_else(|| names::credentials(self.name()))
    }

    /// The Secret that `spec.credentials` names.
    pub fn users_secret(&self) -> Option<&'w str> {
        self.object.text("/spec/credentials/secretName")
    }
}

pub struct Scheduler<'w> {
    pub object: &'w Object,
    /// The StatefulSet on whose pods the Scheduler places units.
    pub pool: Option<&'w str>,
}

view!(Scheduler);

impl<'w> Scheduler<'w> {
    fn read(object: &'w Object) -> Self {
        Self { object, pool: object.text("/spec/placement/statefulSet") }
    }

    pub fn placement(&self) -> Option<Placement> {
        self.object.parse("/spec/placement")
    }
}

pub struct Engine<'w> {
    pub object: &'w Object,
    /// Unparsed: the resource that uses the Engine validates it, and reports any error.
    pub spec: &'w Value,
}

view!(Engine);

impl<'w> Engine<'w> {
    fn read(object: &'w Object) -> Self {
        Self { object, spec: object.at("/spec") }
    }
}

/// What a Cluster has noted on a Shard or a Scheduler about its jobs.
pub fn completed<T: serde::de::DeserializeOwned>(child: &Object) -> Option<T> {
    serde_json::from_str(child.annotation(keys::COMPLETED)?).ok()
}
