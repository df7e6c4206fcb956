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
    /// Whether the engine should count it as one of its own.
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
    /// Its pool has too many. Growing the pool again takes it back.
    Surplus,
    /// A fresh clone takes its place.
    Replaced,
    /// It has passed every gate and is leaving the engine's membership; there is no way back.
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
    /// No other tablet of the main pool is read-only.
    pub fn is_upgrade_replica(&self) -> bool {
        self.pool == MAIN_POOL && self.kind == PoolType::ReadOnly
    }
}
