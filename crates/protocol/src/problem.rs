//! What an agent finds wrong, in a form that the operator can act on.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub cause: Cause,
    pub message: String,
}

/// Becomes the reason in status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    DiskFilling,
    DiskFull,
    DiskHung,
    CopiedData,
    Busy,
    MemoryFull,
    QuotaExceeded,
    NoQuorum,
    SettingNotInForce,
    ReplicationSlot,
    StoreUnreachable,
    StoreRefused,
    SecretUnusable,
    WrongKey,
    BackupDamaged,
    BackupFailed,
    RestoreFailed,
    NoBackup,
    OutsideWindow,
    RivalHistories,
    VolumeTooSmall,
    RecordUnreadable,
    ImportOutdated,
    ImportUnchecked,
    #[serde(other)]
    EngineRefuses,
}

impl Cause {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { cause: self, message: message.into() }
    }

    /// Whether the problem is transient, so that a retry may succeed with nothing changed.
    pub fn is_transient(self) -> bool {
        self == Self::StoreUnreachable
    }
}
