//! A tablet's entry in its shard's record.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;

pub const MAIN_POOL: &str = "main";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Member {
    pub pool: String,
    pub kind: PoolType,
    /// The pod's IP. Peers do not use DNS, which needs the control plane and caches old answers.
    #[serde(skip_serializing_if = "is_default")]
    pub address: Option<String>,
    #[serde(rename = "standing", skip_serializing_if = "is_default")]
    pub membership: Membership,
}

impl Member {
    /// Whether the tablet should be in the engine's membership.
    pub fn belongs(&self) -> bool {
        self.membership != Membership::Leaving
    }

    pub fn may_lead(&self) -> bool {
        self.kind == PoolType::Replica && self.belongs()
    }
}

/// Whether a tablet is to stay in its shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Membership {
    #[default]
    Desired,
    /// The tablet's pool has too many. Growing the pool again makes it `Desired`.
    Surplus,
    /// A fresh clone takes its place.
    Replaced,
    /// The tablet has passed every safety check and is leaving the engine's membership; there is no way back.
    Leaving,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PoolType {
    #[default]
    Replica,
    ReadOnly,
    Voter,
}

impl Member {
    /// Upgrade replicas are the only read-only tablets in the main pool.
    pub fn is_upgrade_replica(&self) -> bool {
        self.pool == MAIN_POOL && self.kind == PoolType::ReadOnly
    }
}
