//! Secrets and ConfigMaps.

use std::collections::BTreeMap;

use api::{Kind, Object, entries, names, text};
use k8s_openapi::ByteString;
use protocol::{Report, packing};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::view;

pub type SecretData = BTreeMap<String, ByteString>;

#[derive(Clone, Copy)]
pub struct Secret<'w> {
    pub object: &'w Object,
}

view!(Secret);

impl<'w> Secret<'w> {
    fn read(object: &'w Object) -> Self {
        Self { object }
    }

    pub fn data(&self) -> SecretData {
        self.object.parse("/data").unwrap_or_default()
    }

    /// The JSON under one key, if it can be read.
    pub fn decode<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(&self.value(key)?).ok()
    }

    /// One value, if it is text and not empty.
    pub fn value(&self, key: &str) -> Option<String> {
        self.object.secret(key)
    }
}

#[derive(Clone, Copy)]
pub struct ConfigMap<'w> {
    pub object: &'w Object,
}

view!(ConfigMap);

impl<'w> ConfigMap<'w> {
    fn read(object: &'w Object) -> Self {
        Self { object }
    }

    pub fn keys(&self) -> impl Iterator<Item = &'w String> + use<'w> {
        entries(self.object.at("/data")).map(|(key, _)| key)
    }

    /// Whether the ConfigMap is mutable and has no `binaryData`, which could use up the space or the keys of `data`.
    pub fn is_plain(&self) -> bool {
        self.object.at("/immutable") != true && self.object.at("/binaryData").is_null()
    }

    pub fn has_finalizers(&self) -> bool {
        !self.object.list("/metadata/finalizers").is_empty()
    }

    pub fn is_dependent_of(&self, owner: &Object) -> bool {
        self.object.list("/metadata/ownerReferences").iter().any(|reference| reference["uid"] == owner.uid())
    }

    /// The JSON under one key of a record.
    pub fn decode<T: DeserializeOwned>(&self, key: &str) -> std::io::Result<Option<T>> {
        self.object.at("/data")[key].as_str().map(packing::unpack).transpose()
    }
}

/// The reports in a shard's ConfigMap. Unreadable ones are skipped.
pub fn reports(object: &Object) -> BTreeMap<String, Report> {
    if !object.name().ends_with(&names::reports("")) {
        return BTreeMap::new();
    }
    let data = entries(object.at("/data"));
    data.filter_map(|(name, report)| Some((name.clone(), serde_json::from_str(text(report)).ok()?))).collect()
}

/// The content of a `restartOn` source. `derived` are keys to leave out of a Shard's Secret.
pub fn restart_content<'w>(source: &'w Object, derived: &[&str]) -> impl Serialize + use<'w> {
    let mut data = source.at("/data").clone();
    if source.owner().is_some_and(|owner| owner.kind == Kind::Shard)
        && let Some(keys) = data.as_object_mut()
    {
        keys.retain(|key, _| !derived.contains(&key.as_str()));
    }
    (data, source.at("/binaryData"))
}
