//! Finding a tenant's shard as the manual tells applications to. It shares no code with the operator.

use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::session::Result;

const TENANTS: u64 = 16;

#[derive(Clone, PartialEq, Deserialize)]
pub struct ShardMap {
    pub shards: Vec<Shard>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Shard {
    key_range: String,
    pub leader: String,
}

pub fn tenant_of(key: u64) -> String {
    format!("w{}", key % TENANTS)
}

pub fn tenants() -> impl Iterator<Item = String> {
    (0..TENANTS).map(tenant_of)
}

impl ShardMap {
    pub fn read(path: &str) -> Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(path)?)?)
    }

    pub fn leader_for(&self, tenant: &str) -> Result<&str> {
        let id = hex::encode(Sha256::digest(tenant));
        let holds = |shard: &&Shard| {
            shard.key_range.split_once('-').is_some_and(|(start, end)| *start <= *id && (end.is_empty() || *id < *end))
        };
        Ok(&self.shards.iter().find(holds).ok_or("no shard has the key")?.leader)
    }
}
