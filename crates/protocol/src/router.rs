//! What the operator hands a group's routers, in Secret `<cluster>-<group>.router`.
//!
//! Routers outlive operator upgrades, so fields may be added but never changed.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::access::{Certificates, TlsStage};
use crate::{KeyRange, Sharding};

pub const ROUTER_CONFIG_KEY: &str = "router.json";
/// The superuser that agents and routers log in as, so that the user's rules can confine the usual one.
pub const ADMIN: &str = "shardwright_agent";
/// How the ids of the routers' prepared transactions begin.
pub const TRANSACTION_PREFIX: &str = "shardwright:";
/// Where a router takes the clients that read from followers.
pub const FOLLOWERS_PORT: u16 = 5433;
pub const USUAL_GATHER_LIMIT: u64 = 64 << 20;

/// What a router's clients and shards speak.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Protocol {
    #[default]
    Postgres,
    Valkey,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RouterConfig {
    /// Changes whenever another field does.
    pub revision: String,
    pub protocol: Protocol,
    /// The name of the routers' Service.
    pub host: String,
    pub sharding: Sharding,
    /// Those that serve, and the children of those that are being split.
    pub shards: Vec<ShardAccess>,
    /// What clients log in with, by username. Other roles' passwords are checked against the shards'.
    pub passwords: BTreeMap<String, String>,
    pub hba: Vec<String>,
    pub stage: TlsStage,
    pub certificates: Option<Certificates>,
    /// All of the group's routers.
    pub peers: Vec<SocketAddr>,
    /// Authenticates them to each other.
    pub peer_token: String,
    /// For each router.
    pub max_clients: u32,
    /// How many connections a router may have to each shard.
    pub connections: u32,
    /// How many bytes of the shards' rows one statement may bring together.
    pub gather_limit: u64,
    /// Whether a router holds the reply to a write until followers have it. PostgreSQL does that by itself.
    pub waits_for_followers: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ShardAccess {
    pub name: String,
    pub range: KeyRange,
    /// The shard from which it is being split off.
    pub parent: Option<String>,
    /// The name in its certificate, if it is to be called with TLS.
    pub tls_name: Option<String>,
    /// For calls to its tablets' agents, as a pooler makes them.
    pub token: Option<String>,
    /// Of [`ADMIN`], or of Valkey's `default`.
    pub admin_password: String,
    /// These take the place of the group's. Shards that were not split off have application passwords of their own.
    pub passwords: BTreeMap<String, String>,
}

/// The password of an account that the agents make for themselves, from the superuser's.
pub fn derived_password(username: &str, admin_password: &str) -> String {
    use sha2::{Digest, Sha256};
    hex::encode(Sha256::digest(format!("{username}:{admin_password}")))
}
