//! The objects that a status write and an Event send.

use api::{Component, Condition, Kind, Object, merge};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
pub enum Severity {
    Normal,
    Warning,
}

pub fn stamp(time: Timestamp) -> String {
    format!("{time:.0}")
}

pub fn set_components(status: &mut Value, components: &[Component]) {
    merge(status, &json!({"components": (!components.is_empty()).then_some(components)}));
}

pub fn set_lease(status: &mut Value, lease: &str) {
    merge(status, &json!({"operatorLease": lease}));
}

/// `subject` with this status and these conditions, unless it has them already.
pub fn changed(subject: &Object, mut status: Value, mut conditions: Vec<Condition>, now: Timestamp) -> Option<Object> {
    for condition in &mut conditions {
        let unchanged =
            subject.condition(&condition.r#type).filter(|before| before["status"] == condition.status.as_str());
        let since = unchanged.and_then(|before| before["lastTransitionTime"].as_str());
        condition.last_transition_time = since.map_or_else(|| stamp(now), Into::into);
        condition.observed_generation = subject.generation();
    }
    merge(&mut status, &json!({"observedGeneration": subject.generation(), "conditions": conditions}));
    if status == *subject.at("/status") {
        return None;
    }
    let metadata = ObjectMeta {
        name: Some(subject.name().into()),
        namespace: Some(subject.namespace().into()),
        resource_version: Some(subject.version().into()),
        ..ObjectMeta::default()
    };
    let kind = subject.kind;
    let body = json!({"apiVersion": kind.api_version(), "kind": kind.name(), "metadata": metadata, "status": status});
    Some(Object { kind, body })
}

pub fn event(subject: &Object, severity: Severity, reason: &str, message: &str, now: Timestamp) -> Object {
    let event = Event {
        metadata: ObjectMeta {
            generate_name: Some(format!("{}-", subject.name())),
            namespace: Some(subject.namespace().into()),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some(subject.kind.api_version().into()),
            kind: Some(subject.kind.name().into()),
            name: Some(subject.name().into()),
            namespace: Some(subject.namespace().into()),
            uid: Some(subject.uid().into()),
            ..ObjectReference::default()
        },
        type_: Some(<&str>::from(severity).into()),
        reason: Some(reason.into()),
        message: Some(message.into()),
        source: Some(EventSource { component: Some("shardwright".into()), host: None }),
        first_timestamp: Some(Time(now)),
        last_timestamp: Some(Time(now)),
        count: Some(1),
        ..Event::default()
    };
    Object { kind: Kind::Event, body: protocol::json(&event) }
}
