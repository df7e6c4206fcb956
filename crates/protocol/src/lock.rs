//! The disruption lock, which allows a shard one voluntary disruption at a time.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DisruptionLock {
    pub purpose: LockHolder,
    /// When the freshness check began.
    pub since: Timestamp,
    /// Whether the check has passed and the disruption has begun.
    pub begun: bool,
}

/// The disruption that has the lock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all_fields = "camelCase")]
pub enum LockHolder {
    Restart { tablet: String, pod_uid: String },
    Drain { tablet: String, pod_uid: String },
    Retire { tablet: String },
    Switchover(Handover),
}

/// A Switchover's progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Handover {
    pub request: String,
    pub uid: String,
    pub from: String,
    pub to: String,
    /// The term in which `from` led.
    pub term: u64,
    pub started_at: Timestamp,
    pub demoted_at: Option<Timestamp>,
    pub promoted_at: Option<Timestamp>,
    /// Set once the switchover Job has been seen, so that a Job that vanishes is not made again.
    pub job_seen: bool,
}
