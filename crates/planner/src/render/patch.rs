//! Merge patches. In one, `None` removes.

use std::collections::BTreeMap;

use api::quantity::Quantity;
use api::{Object, keys, merge, text};
use serde::Serialize;
use serde_json::{Value, json};

use super::Owner;

/// Labels and annotations to set or remove.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Metadata {
    pub labels: BTreeMap<String, Option<String>>,
    pub annotations: BTreeMap<String, Option<String>>,
}

impl Metadata {
    pub fn label(&mut self, key: &str, value: Option<&str>) {
        self.labels.insert(key.into(), value.map(Into::into));
    }

    pub fn annotate(&mut self, key: &str, value: Option<&str>) {
        self.annotations.insert(key.into(), value.map(Into::into));
    }

    pub fn apply_to(&self, new: &mut Object) {
        merge(&mut new.body, &self.patch());
    }

    pub fn patch(&self) -> Value {
        json!({"metadata": self})
    }

    /// The patch that also makes `observed` the owner's.
    pub fn with_ownership(mut self, owner: &Owner, observed: &Object) -> Value {
        for (key, value) in &owner.labels {
            self.label(key, Some(value));
        }
        self.annotate(keys::OWNER, Some(&owner.key.to_string()));
        let mut patch = self.patch();
        patch["metadata"]["ownerReferences"] = references(&[json!(owner.reference())], observed);
        patch
    }
}

pub fn annotation(key: &str, value: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

pub fn without_annotations(keys: &[&str]) -> Value {
    json!({"metadata": {"annotations": removals(keys)}})
}

pub fn finalizers(finalizers: &[String]) -> Value {
    json!({"metadata": {"finalizers": finalizers}})
}

/// Has the kubelet stop a pod's containers, and keep the pod.
pub fn past_deadline() -> Value {
    json!({"spec": {"activeDeadlineSeconds": 1}})
}

pub fn selected_tablet(tablet: &str) -> Value {
    json!({"spec": {"selector": {keys::TABLET: tablet}}})
}

pub fn paused(paused: bool) -> Value {
    json!({"spec": {"paused": paused}})
}

pub fn stopped(stopped: bool) -> Value {
    json!({"spec": {"stopped": stopped.then_some(true)}})
}

pub fn replicas(replicas: u32) -> Value {
    json!({"spec": {"replicas": replicas}})
}

/// `wanted` is the spec's size, from which the claim's `request` may have to differ.
pub fn volume_size(wanted: &Quantity, request: &Quantity) -> Value {
    json!({"metadata": {"annotations": {keys::REQUESTED_SIZE: wanted}}, "spec": {"resources": {"requests": {"storage": request}}}})
}

/// Sets one key of a Secret or a ConfigMap.
pub fn data(key: &str, value: impl Serialize) -> Value {
    json!({"data": {key: value}})
}

pub fn without_data(keys: &[&str]) -> Value {
    json!({"data": removals(keys)})
}

fn removals(keys: &[&str]) -> Value {
    keys.iter().map(|key| (*key, Value::Null)).collect()
}

/// Makes an object the owner's, without tying its life to the owner's.
pub fn adoption(owner: &Owner) -> Value {
    json!({"metadata": owner.metadata()})
}

/// [`adoption`], with the data of `desired`.
pub fn adoption_with_data(owner: &Owner, desired: &Object) -> Value {
    json!({"metadata": owner.metadata(), "data": desired.at("/data")})
}

/// Gives `observed` the owner references of `desired`.
pub fn owner_references(desired: &Object, observed: &Object) -> Value {
    json!({"metadata": {"ownerReferences": references(desired.list("/metadata/ownerReferences"), observed)}})
}

/// Gives `observed` the labels, annotations, owner references and any data of `desired`.
pub fn ownership_and_data(desired: &Object, observed: &Object) -> Value {
    let mut patch = owner_references(desired, observed);
    for field in ["labels", "annotations"] {
        patch["metadata"][field] = desired.body["metadata"][field].clone();
    }
    if let Some(data) = desired.body.get("data") {
        patch["data"] = data.clone();
    }
    patch
}

/// Makes a shard's object its Cluster's, as `desired` has it.
pub fn taken_over(desired: &Object, observed: &Object) -> Value {
    let mut patch = ownership_and_data(desired, observed);
    for label in [keys::SHARD, keys::LEADER_OF] {
        patch["metadata"]["labels"][label] = Value::Null;
    }
    patch
}

/// The same for a Service, which then leads to other pods.
pub fn service_taken_over(desired: &Object, observed: &Object) -> Value {
    let mut patch = taken_over(desired, observed);
    patch["spec"] = json!({"selector": desired.at("/spec/selector"), "publishNotReadyAddresses": null});
    // The list is replaced as a whole, and a node port has to stay.
    let mut ports = observed.list("/spec/ports").to_vec();
    for (port, wanted) in ports.iter_mut().zip(desired.list("/spec/ports")) {
        port["targetPort"] = wanted["targetPort"].clone();
    }
    patch["spec"]["ports"] = ports.into();
    for label in [keys::TABLET, keys::SHARD, keys::SERVING] {
        patch["spec"]["selector"][label] = Value::Null;
    }
    patch
}

/// `ours`, after the references that others have put on `observed`.
fn references(ours: &[Value], observed: &Object) -> Value {
    let is_foreign = |owner: &&Value| !text(&owner["apiVersion"]).starts_with(keys::PREFIX);
    let all: Vec<&Value> = observed.list("/metadata/ownerReferences").iter().filter(is_foreign).chain(ours).collect();
    if all.is_empty() { Value::Null } else { json!(all) }
}
