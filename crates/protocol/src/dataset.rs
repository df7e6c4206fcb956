//! What a shard's data is, and where it comes from.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::key_range::KeyRange;

/// Identifies the data in a backup. Stored in every backup's manifest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Dataset {
    /// As in the Shard's status. It changes when the data is lost or restored, and not in an upgrade.
    pub id: String,
    pub range: KeyRange,
    /// Oldest first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ancestors: Vec<Ancestor>,
}

/// A shard that had the data before a split.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ancestor {
    pub shard: String,
    /// The ancestor's last backup branch.
    pub branch: Option<String>,
    pub range: KeyRange,
    /// When it stopped taking writes.
    pub until: Timestamp,
    /// The earliest moment that its backups could restore at the split. They expire all together.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restorable_from: Option<Timestamp>,
}
