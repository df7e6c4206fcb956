//! Specs in, Kubernetes objects out. Nothing here reads a clock or the cluster.
//!
//! Objects are built from k8s-openapi's structs. Users' pod templates stay raw JSON where they feed a digest: a typed
//! round trip would respell `cpu: 1`, which would restart pods and rerun migrations.

pub mod account;
pub mod backup;
pub mod certificate;
pub mod connections;
pub mod job;
pub mod patch;
pub mod platform;
pub mod pod;
pub mod process;
pub mod proxy;
pub mod rehearsal;
pub mod resources;
pub mod secret;
pub mod shard;
pub mod sources;
pub mod status;
pub mod tablet;

use std::collections::BTreeMap;

use api::parts::Retention;
use api::{Key, Kind, Object, keys, merge};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Serialize;
use serde_json::Value;

/// The resource on whose behalf objects are made.
#[derive(Clone, Debug)]
pub struct Owner {
    pub key: Key,
    pub namespace: String,
    pub uid: String,
    pub labels: BTreeMap<String, String>,
}

impl Owner {
    pub fn of(subject: &Object) -> Self {
        let mut labels = BTreeMap::from([(keys::MANAGED.to_owned(), "true".to_owned())]);
        for key in [keys::CLUSTER, keys::COMPONENT] {
            labels.extend(subject.label(key).map(|value| (key.into(), value.into())));
        }
        match subject.kind {
            Kind::Cluster => labels.insert(keys::CLUSTER.into(), subject.name().into()),
            Kind::Shard => labels.insert(keys::SHARD.into(), subject.name().into()),
            _ => None,
        };
        Self { key: subject.key(), namespace: subject.namespace().into(), uid: subject.uid().into(), labels }
    }

    pub fn name(&self) -> &str {
        &self.key.name
    }

    /// The same owner, making objects for one of its parts.
    pub fn part(&self, name: &str) -> Self {
        let mut owner = self.clone();
        owner.labels.insert(keys::COMPONENT.into(), name.into());
        owner
    }

    /// The Shard or Scheduler that this owner will make. It has no UID yet, so it can own only retained objects.
    pub fn child(&self, key: Key) -> Self {
        Self { key, uid: String::new(), ..self.clone() }
    }

    /// The labels and annotations that identify an object, or the pods of a template, as this owner's.
    pub fn metadata(&self) -> Value {
        protocol::json(&self.object_meta())
    }

    fn object_meta(&self) -> ObjectMeta {
        ObjectMeta {
            labels: Some(self.labels.clone()),
            annotations: Some(string_map([(keys::OWNER, &self.key.to_string())])),
            ..ObjectMeta::default()
        }
    }

    fn reference(&self) -> OwnerReference {
        OwnerReference {
            api_version: self.key.kind.api_version().into(),
            kind: self.key.kind.name().into(),
            name: self.key.name.clone(),
            uid: self.uid.clone(),
            controller: Some(true),
            block_owner_deletion: None,
        }
    }

    /// An object that is deleted with its owner.
    pub fn object(&self, kind: Kind, name: &str, body: Value) -> Object {
        self.object_with_retention(kind, name, Retention::Delete, body)
    }

    /// An object that outlives its owner if `retention` says so.
    pub fn object_with_retention(&self, kind: Kind, name: &str, retention: Retention, mut body: Value) -> Object {
        let metadata = ObjectMeta {
            name: Some(name.into()),
            namespace: Some(self.namespace.clone()),
            owner_references: (retention == Retention::Delete).then(|| vec![self.reference()]),
            ..self.object_meta()
        };
        body["apiVersion"] = kind.api_version().into();
        body["kind"] = kind.name().into();
        merge(&mut body["metadata"], &protocol::json(&metadata));
        Object { kind, body }
    }

    fn own(&self, kind: Kind, name: &str, typed: &impl Serialize) -> Object {
        self.object(kind, name, protocol::json(typed))
    }
}

fn string_map<const N: usize>(entries: [(&str, &str); N]) -> BTreeMap<String, String> {
    entries.map(|(key, value)| (key.into(), value.into())).into()
}

/// Sets an annotation, unless there is no value.
pub fn annotate(object: &mut Object, key: &str, value: Option<&str>) {
    if let Some(value) = value {
        object.body["metadata"]["annotations"][key] = value.into();
    }
}

fn to_json<T: Serialize>(items: impl IntoIterator<Item = T>) -> Vec<Value> {
    items.into_iter().map(|item| protocol::json(&item)).collect()
}
