//! What the operator, a pooler's agent and the tablets' agents tell each other.
//!
//! Agents outlive operator upgrades, so fields may be added but never changed.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::access::{Certificates, TlsStage};
use crate::is_default;

pub const POOLER_CONFIG_KEY: &str = "pooler.json";
pub const PORT: u16 = 5432;
/// The one setting that the configuration always has.
pub const POOL_SIZE: &str = "default_pool_size";
/// Served by a tablet's agent. It takes a [`Call`], and answers with a [`LeaderStatus`].
pub const CALL_PATH: &str = "/pooler";
/// Served by the leader's agent. It answers with [`Verifiers`].
pub const VERIFIERS_PATH: &str = "/pooler/verifiers";
/// How long a tablet holds a [`Call`] open while its status is unchanged.
pub const CALL_WAIT: Duration = Duration::from_millis(500);
/// After this long without an answer, a pooler no longer sends queries to a tablet.
pub const CALL_TIMEOUT: Duration = Duration::from_millis(1500);

/// The hashed passwords of the logins that the spec does not declare, such as imported ones, by username.
pub type Verifiers = BTreeMap<String, String>;

/// The content of Secret `<shard>.pooler`. It has neither the superuser's password nor the tablets' generated TLS key.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PoolerConfig {
    /// Changes whenever another field does.
    pub revision: String,
    pub mode: PoolMode,
    pub config: BTreeMap<String, String>,
    /// The last settings that PgBouncer accepted, for a new pod whose PgBouncer rejects `config`.
    pub fallback: Option<BTreeMap<String, String>>,
    /// By username.
    pub passwords: BTreeMap<String, String>,
    /// The shard's own rules, from which `rules` are made.
    pub hba: Vec<String>,
    /// Lines of PgBouncer's `auth_hba_file`.
    pub rules: Vec<String>,
    pub stage: TlsStage,
    pub certificates: Option<Certificates>,
    /// Authenticates calls to the tablets' agents. Agents that support it also accept TLS from a pooler.
    #[serde(skip_serializing_if = "is_default")]
    pub token: Option<String>,
    /// Each pooler's address, by pod name. A cancel request may reach another pooler than its query did.
    #[serde(skip_serializing_if = "is_default")]
    pub peers: BTreeMap<String, IpAddr>,
    /// How many connections a pooler shares out among its pools, unless the user has sized them.
    #[serde(skip_serializing_if = "is_default")]
    pub connections: Option<u64>,
}

/// A pooler's report, in ConfigMap `<shard>.poolers`. Elections never read it.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PoolerReport {
    #[serde_with(skip_apply)]
    pub pod_uid: String,
    /// The revision of the [`PoolerConfig`] in force.
    #[serde_with(skip_apply)]
    pub revision: String,
    /// Why PgBouncer does not run.
    pub problem: Option<String>,
    /// Why PgBouncer refuses the newest configuration.
    pub rejected: Option<String>,
    /// The recorded leader's name, if the pooler has long failed to confirm that it leads.
    pub misses: Option<String>,
    /// Whether its PgBouncer forwards cancel requests to its peers. An older agent does not say.
    pub forwards_cancels: Option<bool>,
    pub has_token: bool,
}

/// A pooler's long poll of a tablet. The answer comes as soon as the tablet's status differs from `seen`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Call {
    pub pooler: String,
    pub seen: Option<LeaderStatus>,
    /// How many transactions are still open, once the pooler has paused for the drain in `seen`.
    pub open: Option<u32>,
    /// Whether one of them waits for another shard's leader, as a router's may.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub is_blocked: bool,
}

/// Whether a tablet takes queries from poolers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LeaderStatus {
    pub name: String,
    pub identity: String,
    pub term: u64,
    pub leading: bool,
    /// Set while the leader waits for poolers to pause. Each such wait has a different value.
    pub drain: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PoolMode {
    #[default]
    Transaction,
    Session,
}
