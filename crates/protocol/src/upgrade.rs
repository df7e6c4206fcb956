//! A major upgrade of PostgreSQL: what the operator and the agents tell each other.
//!
//! Extra tablets, the upgrade replicas, have the new image and a copy of the old image's programs. The first clones the
//! leader and converts its copy twice: as a rehearsal, and then with writes stopped. The others then take its new
//! catalog, and keep their own copies of the tables, so that it has a quorum from its first commit. No other tablet's
//! data is ever touched.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::transfer::Phase;

/// In a shard's record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Upgrade {
    /// The upgrade replica that converts the data.
    pub tablet: String,
    /// The other upgrade replicas.
    #[serde(default, skip_serializing_if = "is_default")]
    pub followers: Vec<String>,
    /// Whether `tablet` has converted the data, so that the followers can take its catalog.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_converted: bool,
    pub major: u32,
    pub image: String,
    pub stage: UpgradeStage,
    /// When the stage began.
    pub since: Timestamp,
    /// What the rehearsal has found.
    #[serde(default, skip_serializing_if = "is_default")]
    pub findings: String,
}

impl Upgrade {
    /// Every upgrade replica, starting with the one that converts the data.
    pub fn replicas(&self) -> impl Iterator<Item = &String> {
        [&self.tablet].into_iter().chain(&self.followers)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum UpgradeStage {
    Copying,
    Rehearsing,
    CopyingAgain,
    /// The leader is asked to stop once the upgrade replica has its writes.
    Stopping,
    /// The first replica has every write, and nobody leads. Only this incarnation of its agent can finish.
    Converting {
        incarnation: String,
    },
    /// The upgrade replica's data is the shard's, and new tablets clone it. There is no way back.
    #[serde(rename = "Regrowing")]
    Recloning,
    /// The old version keeps serving. `retry` is a digest of the `retry` annotations at the time of the failure.
    Failed {
        why: String,
        retry: Option<String>,
    },
}

impl UpgradeStage {
    /// `is_bootstrapping` says that the converted data has no leader yet.
    pub fn phase(&self, is_bootstrapping: bool) -> Phase {
        match self {
            Self::Copying | Self::Rehearsing => Phase::Validate,
            Self::CopyingAgain => Phase::Copy,
            Self::Stopping | Self::Converting { .. } => Phase::Fence,
            Self::Recloning if is_bootstrapping => Phase::Committed,
            Self::Recloning => Phase::Finalize,
            Self::Failed { .. } => Phase::Aborted,
        }
    }
}

/// How the upgrade replica's conversion has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conversion {
    /// The term of the conversion, which tells the rehearsal's result from the real one's.
    pub term: u64,
    /// The findings, or what is wrong.
    pub result: Result<String, String>,
}
