//! What an agent reports of its tablet.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::access::AccessReport;
use crate::backup::BackupReport;
use crate::import::ReplicationStatus;
use crate::is_default;
use crate::leadership::{Position, TermHistory};
use crate::problem::Problem;
use crate::split::MaintenanceReport;
use crate::upgrade::Conversion;

/// Part of a [`Report`](Report). An agent from before these existed leaves all of it out.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AgentStatus {
    pub capabilities: Vec<Capability>,
    /// Why the leader takes no writes now. A follower of a consensus engine sets it when it has no leader.
    pub refusal: Option<Problem>,
    /// What is wrong with its volume.
    pub fault: Option<Problem>,
    pub warnings: Vec<Problem>,
    /// The settings that only a restart would put in force.
    pub restart_for: Vec<String>,
    /// What would be lost if this follower led, although it is in sync.
    pub unfit: Option<String>,
    /// The leader's: whether anybody has stored anything, if the engine can tell.
    pub written: Option<bool>,
    pub verdict: Option<Verdict>,
    pub backups: Box<BackupReport>,
    pub access: Box<AccessReport>,
    #[serde(rename = "duty")]
    pub maintenance: Option<Box<MaintenanceReport>>,
    #[serde(rename = "reception")]
    pub replication_status: Option<ReplicationStatus>,
    /// A standby's: a number of bytes that its lag behind the server outside is less than.
    pub lag_under: Option<u64>,
    /// A standby's: all that holds the cut-over.
    pub import_held: Option<String>,
    /// The engine's major version, once the agent has checked that it can open the data.
    pub major: Option<u32>,
    pub conversion: Option<Box<Conversion>>,
    /// The size of its file system in bytes, while that is 80% full.
    pub outgrown: Option<u64>,
    /// How many of the poolers' transactions were still open when this leader stopped.
    pub cut: Option<u32>,
}

/// The optional parts of a record that an agent acts on. Released operators ask for each of them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::VariantArray)]
pub enum Capability {
    Trial,
    Source,
    Backups,
    Access,
    Import,
    Split,
    Stream,
    Upgrade,
    Growth,
    Client,
    Pooler,
    /// It checks all that a split could harm, and answers `sharding`.
    SplitPreview,
    PoolerToken,
    BackupKeys,
    #[serde(other)]
    Unknown,
}

impl Capability {
    /// Every agent of version 0.1.0 has this. With an older one, a shard only fails over and rolls out.
    pub const BASELINE: Self = Self::Pooler;

    pub fn all() -> Vec<Self> {
        <Self as strum::VariantArray>::VARIANTS.iter().copied().filter(|it| *it != Self::Unknown).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// Digest of the [`ConfigCheck`].
    #[serde(rename = "trial")]
    pub config_check: String,
    pub error: Option<String>,
}

/// What a tablet has ready for those that would follow it. Followers do without whatever an older leader lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ReplicationInfo {
    /// Whether replication has an account of its own.
    pub account: bool,
    /// Whether other tablets' agents have one.
    #[serde(skip_serializing_if = "is_default")]
    pub agent_account: bool,
    /// Whether, once it has stopped leading, it runs no subscription and answers other tablets' agents.
    #[serde(skip_serializing_if = "is_default")]
    pub isolation: bool,
    /// Each tablet that has a slot, with the position from which log is kept for it, if any is.
    pub slots: BTreeMap<String, Option<u64>>,
    /// Users' slots that have to follow the leader.
    pub failover_slots: Vec<String>,
    /// The position up to which the log is in the store.
    #[serde(skip_serializing_if = "is_default")]
    pub archived: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    #[default]
    None,
    Follower,
    Leader,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Lag {
    InSync,
    Lagging,
    #[default]
    Detached,
}

/// An agent's account of its tablet. It holds nothing that changes while all is well.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    pub pod_uid: String,
    /// New with every start of the agent.
    pub incarnation: String,
    pub address: String,
    /// The highest term that it has recorded durably.
    pub term: u64,
    #[serde(rename = "rollCall")]
    pub freshness_check: u64,
    pub role: Role,
    pub lag: Lag,
    /// Digest of the settings in force.
    pub settings: String,
    /// Whether its volume holds none of the shard's data.
    #[serde(skip_serializing_if = "is_default")]
    pub empty: bool,
    /// Why it gave up the leadership of this term.
    #[serde(skip_serializing_if = "is_default")]
    pub resigned: Option<String>,
    /// Whether its pod is shutting down.
    #[serde(skip_serializing_if = "is_default")]
    pub terminating: bool,
    /// Whether the leader of this term has been silent for the failover delay.
    #[serde(skip_serializing_if = "is_default")]
    pub suspects: bool,
    /// Its answer to the fence.
    #[serde(skip_serializing_if = "is_default")]
    pub position: Option<Position>,
    #[serde(rename = "lineage", skip_serializing_if = "is_default")]
    pub term_history: TermHistory,
    /// Whether any lease that it helped to confirm has run out.
    #[serde(skip_serializing_if = "is_default")]
    pub waited: bool,
    /// The leader's: the newest quorum that holds everything acknowledged under earlier ones.
    #[serde(skip_serializing_if = "is_default")]
    pub quorum: u64,
    /// The leader's: tablets that do not answer it.
    #[serde(skip_serializing_if = "is_default")]
    pub unreachable: Vec<String>,
    /// A consensus leader's: the tablets in the engine's membership.
    #[serde(skip_serializing_if = "is_default")]
    pub members: Vec<String>,
    /// The engine's own name for this member.
    #[serde(skip_serializing_if = "is_default")]
    pub member_id: Option<String>,
    /// Slow work that it is doing.
    #[serde(skip_serializing_if = "is_default")]
    pub activity: Option<String>,
    /// Why the engine does not run or follow.
    #[serde(skip_serializing_if = "is_default")]
    pub problem: Option<String>,
    /// Why the engine, though it runs, refused new settings or passwords.
    #[serde(skip_serializing_if = "is_default")]
    pub rejected: Option<String>,
    #[serde(rename = "vitals", skip_serializing_if = "is_default")]
    pub status: AgentStatus,
}
