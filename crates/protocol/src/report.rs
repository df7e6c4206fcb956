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

/// Part of a [`Report`]. The oldest agents leave all of it out.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AgentStatus {
    pub capabilities: Vec<Capability>,
    /// Why the leader takes no writes now. A follower of a consensus engine sets it when it has no leader.
    pub refusal: Option<Problem>,
    /// What is wrong with the tablet's volume.
    pub fault: Option<Problem>,
    pub warnings: Vec<Problem>,
    /// The settings that only a restart would put in force.
    pub restart_for: Vec<String>,
    /// What would be lost if this follower led, although it is in sync.
    pub unfit: Option<String>,
    /// Leader only: whether any data has been written, if the engine can tell.
    pub written: Option<bool>,
    pub verdict: Option<Verdict>,
    pub backups: Box<BackupReport>,
    pub access: Box<AccessReport>,
    #[serde(rename = "duty")]
    pub maintenance: Option<Box<MaintenanceReport>>,
    #[serde(rename = "reception")]
    pub replication_status: Option<ReplicationStatus>,
    /// Standby only: an upper bound, in bytes, on the lag behind the external server.
    pub lag_under: Option<u64>,
    /// Standby only: everything that blocks the cut-over.
    pub import_held: Option<String>,
    /// The engine's major version, once the agent has checked that it can open the data.
    pub major: Option<u32>,
    pub conversion: Option<Box<Conversion>>,
    /// The size of the data's file system in bytes, while it is over 80% full.
    pub outgrown: Option<u64>,
    /// How many of the poolers' transactions were still open when this leader stopped.
    pub cut: Option<u32>,
}

/// The optional features that an agent supports. Released operators check for each, so none can be removed.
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
    /// The agent checks everything that a split could damage, and answers `kubectl shardwright sharding`.
    SplitPreview,
    PoolerToken,
    BackupKeys,
    /// The client that the agent starts can go through a Valkey group's router.
    ValkeyRouter,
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

/// What a tablet has set up for its followers. Followers do without whatever an older leader lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ReplicationInfo {
    /// Whether replication has an account of its own.
    pub account: bool,
    /// Whether there is an account for other tablets' agents.
    #[serde(skip_serializing_if = "is_default")]
    pub agent_account: bool,
    /// Whether the tablet, once it has stopped leading, runs no subscription and still answers other tablets' agents.
    #[serde(skip_serializing_if = "is_default")]
    pub isolation: bool,
    /// Each tablet that has a slot, with the position from which log is kept for it, if any is.
    pub slots: BTreeMap<String, Option<u64>>,
    /// Users' slots that have to follow the leader.
    pub failover_slots: Vec<String>,
    /// The position up to which the log is in the store.
    #[serde(skip_serializing_if = "is_default")]
    pub archived: Option<u64>,
    /// The addresses of the leader's followers that are in sync, which new tablets copy in its place.
    #[serde(skip_serializing_if = "is_default")]
    pub followers: Vec<String>,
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

/// An agent's report on its tablet. It holds nothing that changes while all is well.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    pub pod_uid: String,
    /// New with every start of the agent.
    pub incarnation: String,
    pub address: String,
    /// The highest term that the agent has recorded durably.
    pub term: u64,
    #[serde(rename = "rollCall")]
    pub freshness_check: u64,
    pub role: Role,
    pub lag: Lag,
    /// Digest of the settings in force.
    pub settings: String,
    /// Whether the tablet's volume holds none of the shard's data.
    #[serde(skip_serializing_if = "is_default")]
    pub empty: bool,
    /// Why the tablet gave up the leadership of this term.
    #[serde(skip_serializing_if = "is_default")]
    pub resigned: Option<String>,
    /// Whether its pod is shutting down.
    #[serde(skip_serializing_if = "is_default")]
    pub terminating: bool,
    /// Whether the leader of this term has been silent for the failover delay.
    #[serde(skip_serializing_if = "is_default")]
    pub suspects: bool,
    /// The end of the tablet's log, reported once it is fenced for an election.
    #[serde(skip_serializing_if = "is_default")]
    pub position: Option<Position>,
    #[serde(rename = "lineage", skip_serializing_if = "is_default")]
    pub term_history: TermHistory,
    /// Whether every lease that the tablet confirmed for the old leader has run out.
    #[serde(skip_serializing_if = "is_default")]
    pub waited: bool,
    /// Leader only: the epoch of the newest quorum that holds everything acknowledged under earlier ones.
    #[serde(skip_serializing_if = "is_default")]
    pub quorum: u64,
    /// Leader only: the tablets that do not answer.
    #[serde(skip_serializing_if = "is_default")]
    pub unreachable: Vec<String>,
    /// Consensus leader only: the tablets in the engine's membership.
    #[serde(skip_serializing_if = "is_default")]
    pub members: Vec<String>,
    /// The engine's own name for this member.
    #[serde(skip_serializing_if = "is_default")]
    pub member_id: Option<String>,
    /// Slow work that the agent is doing, described for status.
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
