//! The engines under test.

use std::fs;
use std::path::Path;

use serde::Deserialize;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Postgres,
    Valkey,
    Etcd,
    Described(&'static Profile),
}

/// An Engine, and how to use it.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Profile {
    /// The path of its manifest, from the profile; once loaded, the manifest.
    engine: Value,
    /// Fields of the Shard's spec.
    shard: Value,
    #[serde(default)]
    live_config: Value,
    pub write: String,
    pub read: String,
}

impl Engine {
    pub fn from_profile(path: &str) -> Self {
        let read = |path: &Path| fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let mut profile: Profile = serde_saphyr::from_str(&read(path.as_ref())).unwrap();
        profile.engine = yaml(&read(&Path::new(path).with_file_name(text(&profile.engine))));
        Self::Described(Box::leak(Box::new(profile)))
    }

    pub fn name(self) -> String {
        match self {
            Self::Described(profile) => text(&profile.engine["metadata"]["name"]).into(),
            _ => format!("{self:?}").to_lowercase(),
        }
    }

    pub fn install(self, ns: &Namespace) {
        if let Self::Described(profile) = self {
            ns.apply(&profile.engine);
        }
    }

    pub fn is_consensus(self) -> bool {
        self == Self::Etcd
            || matches!(self, Self::Described(profile) if profile.engine["spec"]["coordination"] == "Consensus")
    }

    /// Whether its failover promises to lose nothing.
    pub fn is_synchronous(self) -> bool {
        match self {
            Self::Described(profile) => self.is_consensus() || profile.engine["spec"]["synchronous"] == true,
            _ => self != Self::Valkey,
        }
    }

    /// Settings that take no restart; null if it has none.
    pub fn live_config(self) -> Value {
        match self {
            Self::Postgres => json!({"work_mem": "7MB"}),
            Self::Valkey => json!({"maxmemory": "77mb"}),
            Self::Etcd => Value::Null,
            Self::Described(profile) => profile.live_config.clone(),
        }
    }

    /// Three tablets that count as available at once.
    pub fn spec(self) -> Value {
        let own = match self {
            Self::Postgres => json!({"image": "postgres:18"}),
            Self::Valkey => json!({"image": "valkey/valkey:9"}),
            Self::Etcd => json!({"image": "quay.io/coreos/etcd:v3.4.23"}),
            Self::Described(profile) => profile.shard.clone(),
        };
        let mut spec = json!({"engine": self.name(), "replicas": 3, "storage": {"size": "1Gi"}, "minReadySeconds": 0});
        api::merge(&mut spec, &own);
        spec
    }

    /// The spec of a tablet group.
    pub fn group(self, name: &str, replicas: u32) -> Value {
        let mut spec = self.spec();
        (spec["name"], spec["replicas"]) = (name.into(), replicas.into());
        spec
    }
}
