//! Kubernetes objects in, small typed views out. Planners see objects only through these.
//!
//! No view fails to load: what is missing or malformed reads as unknown, which planners treat as unsafe. A view
//! dereferences to its [`Object`] for the metadata that every kind has.

mod batch;
mod data;
mod network;
mod node;
mod pod;
mod relations;
mod requests;
mod resources;
mod storage;
#[cfg(test)]
mod tests;

use api::{ConditionType, Explanation, Invalid, Kind, Object, Path, Reason, parse, tablets, text, time};
use jiff::Timestamp;
use serde::de::DeserializeOwned;

pub use self::batch::{Job, JobEnd, StatefulSet};
pub use self::data::{ConfigMap, Secret, SecretData, reports, restart_content};
pub use self::network::{EndpointSlice, NetworkPolicy, Service};
pub use self::node::Node;
pub use self::pod::{Exit, Pod, PodPhase, mounts_secret, secrets_in_variables};
pub use self::relations::{is_urgent, subjects};
pub use self::requests::{Rebalance, Request, Switchover, Workload, ended_before};
pub use self::resources::{
    Activity, Cluster, Engine, Scheduler, Shard, awaits_approval, awaits_retry, awaits_window, completed, components,
    expects_no_leader, is_stopped,
};
pub use self::storage::PersistentVolumeClaim;

pub trait View<'w> {
    const KIND: Kind;

    fn of(object: &'w Object) -> Self;
}

/// Makes a view of a struct that is named after its kind, and has a field `object` and a function `read`.
macro_rules! view {
    ($kind:ident) => {
        impl<'w> $crate::observe::View<'w> for $kind<'w> {
            const KIND: api::Kind = api::Kind::$kind;

            fn of(object: &'w api::Object) -> Self {
                Self::read(object)
            }
        }

        impl std::ops::Deref for $kind<'_> {
            type Target = api::Object;

            fn deref(&self) -> &Self::Target {
                self.object
            }
        }
    };
}
use view;

/// The spec of one of our resources. An unknown field is an error.
pub fn spec<T: DeserializeOwned>(resource: &Object) -> Result<T, Invalid> {
    parse(resource.at("/spec"), &Path::spec())
}

/// [`spec`] for a Cluster or a Shard, whose tablet groups get `policy` if they state no network policy.
pub fn spec_with_policy<T: DeserializeOwned>(resource: &Object, policy: tablets::NetworkPolicy) -> Result<T, Invalid> {
    // A Shard that a Cluster owns has already been given its policy.
    if policy == tablets::NetworkPolicy::default() || resource.owner().is_some() {
        return spec(resource);
    }
    let mut spec = resource.at("/spec").clone();
    let groups = (0..resource.list("/spec/tablets").len()).map(|index| format!("/tablets/{index}"));
    let own = if resource.kind == Kind::Shard { "" } else { "/master" };
    for pointer in groups.chain([own.into()]) {
        if let Some(group) = spec.pointer_mut(&pointer).and_then(serde_json::Value::as_object_mut) {
            group.entry("networkPolicy").or_insert(protocol::json(&policy));
        }
    }
    parse(&spec, &Path::spec())
}

#[derive(Clone, Copy)]
pub struct Condition<'w> {
    pub is_true: bool,
    pub since: Option<Timestamp>,
    reason: &'w str,
    message: &'w str,
}

impl Condition<'_> {
    /// For passing on in another status.
    pub fn explanation(self) -> Explanation {
        Reason::named(self.reason).because(self.message)
    }
}

fn condition_named<'w>(object: &'w Object, name: &str) -> Option<Condition<'w>> {
    let condition = object.condition(name)?;
    Some(Condition {
        is_true: condition["status"] == "True",
        since: time(&condition["lastTransitionTime"]),
        reason: text(&condition["reason"]),
        message: text(&condition["message"]),
    })
}

pub fn condition(resource: &Object, kind: ConditionType) -> Option<Condition<'_>> {
    condition_named(resource, kind.as_str())
}

pub fn true_condition(resource: &Object, kind: ConditionType) -> Option<Condition<'_>> {
    condition(resource, kind).filter(|condition| condition.is_true)
}

pub fn conditions(resource: &Object) -> Vec<api::Condition> {
    resource.parse("/status/conditions").unwrap_or_default()
}

/// A resource's status as it is stored.
pub fn raw_status(resource: &Object) -> &serde_json::Value {
    resource.at("/status")
}
