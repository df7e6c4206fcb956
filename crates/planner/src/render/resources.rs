//! Our own kinds as children of one another, and the ConfigMaps that hold their records.

use std::collections::BTreeMap;

use api::parts::Retention;
use api::rebalance::RebalanceSpec;
use api::scheduler::SchedulerSpec;
use api::shard::ShardSpec;
use api::{Kind, Object, keys, names};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Serialize;
use serde_json::json;

use super::{Owner, annotate};

pub fn shard(owner: &Owner, name: &str, spec: &ShardSpec) -> Object {
    unpaused(owner, Kind::Shard, name, spec)
}

pub fn scheduler(owner: &Owner, spec: &SchedulerSpec) -> Object {
    unpaused(owner, Kind::Scheduler, owner.name(), spec)
}

/// `paused` is spelt out although it is the default, so that applying the child takes a pause back.
fn unpaused(owner: &Owner, kind: Kind, name: &str, spec: &impl Serialize) -> Object {
    let mut child = owner.object(kind, name, json!({"spec": spec}));
    child.body["spec"]["paused"] = false.into();
    child
}

/// A request that is moot once `leader` no longer leads. Its timeout is left to the schema's default.
pub fn switchover(owner: &Owner, name: &str, shard: &str, leader: Option<&str>, candidate: Option<&str>) -> Object {
    let mut request = owner.object(Kind::Switchover, name, json!({"spec": {"shard": shard}}));
    if let Some(candidate) = candidate {
        request.body["spec"]["candidate"] = candidate.into();
    }
    annotate(&mut request, keys::FROM, leader);
    request
}

pub fn rebalance(owner: &Owner, name: &str, spec: &RebalanceSpec) -> Object {
    owner.object(Kind::Rebalance, name, json!({"spec": spec}))
}

pub fn record(owner: &Owner, retention: Retention, data: BTreeMap<String, String>) -> Object {
    let name = names::record(owner.key.kind.name(), owner.name());
    let map = ConfigMap { data: Some(data), ..ConfigMap::default() };
    owner.object_with_retention(Kind::ConfigMap, &name, retention, protocol::json(&map))
}

/// An empty ConfigMap, into which the agents write their reports.
pub fn reports(owner: &Owner) -> Object {
    owner.own(Kind::ConfigMap, &names::reports(owner.name()), &ConfigMap::default())
}
