//! A major upgrade of PostgreSQL: what the operator and the agents tell each other.
//!
//! One extra tablet, the understudy, has the new image and a copy of the old image's programs. It clones the leader and
//! converts its copy twice: as a rehearsal, and then with writes stopped. No other tablet's data is ever touched.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::is_default;

/// In a shard's record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Upgrade {
    /// The understudy.
    pub tablet: String,
    pub major: u32,
    pub image: String,
    pub stage: Stage,
    /// When the stage began.
    pub since: Timestamp,
    /// What the rehearsal has found.
    #[serde(default, skip_serializing_if = "is_default")]
    pub findings: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    Copying,
    Rehearsing,
    CopyingAgain,
    /// The leader is asked to stop once the understudy has its writes.
    Stopping,
    /// The understudy has every write, and nobody leads. Only this incarnation of its agent can finish.
    Converting {
        incarnation: String,
    },
    /// The understudy's data is the shard's, and new tablets clone it. There is no way back.
    Regrowing,
    /// The old version serves on. `retry` is the annotation as it stood.
    Failed {
        why: String,
        retry: Option<String>,
    },
}

/// How the understudy's conversion has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conversion {
    /// The rehearsal is in an earlier term than the real one.
    pub term: u64,
    /// The findings, or what is wrong.
    pub result: Result<String, String>,
}
