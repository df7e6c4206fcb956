//! The reasons and condition types in status. A variant's name is its name on the wire, which users' tools rely on.

use protocol::{Cause, Problem};
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
pub enum ConditionType {
    Ready,
    Reconciling,
    Stalled,
    Healthy,
    Writable,
    Warning,
    Updating,
    Degraded,
    FaultTolerant,
    FeaturesOff,
    ShardsRetained,
    InitJobsSkipped,
    ArchivePrepared,
    ArchiveMigrated,
    ArchiveRecorded,
    BackedUp,
    AccessApplied,
    CertificateValid,
    Splitting,
    Upgraded,
}

impl ConditionType {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr)]
pub enum Reason {
    // Any resource.
    Ready,
    Checked,
    Paused,
    Refused,
    WriteDelayed,
    InvalidSpec,
    DoubtfulSpec,
    NameCollision,
    RecordUnreadable,
    WaitingForDependency,

    // A Cluster's parts and updates.
    Starting,
    Skipped,
    Idle,
    SpecChanged,
    NotObserved,
    Creating,
    Queued,
    Publishing,
    UpdateHeld,
    WaitingForWindow,
    UpdateNotPossible,
    Updating,
    CutOverHeld,
    RangesUnreachable,
    NotCutOver,
    JobMissedShards,
    NotNecessary,
    NoTablets,

    // Secrets.
    Stored,
    SecretMissing,
    SecretLost,
    SecretUnusable,
    CredentialsLost,
    NoRandomness,

    // TLS, users and databases.
    Applied,
    AccessPending,
    AccessRejected,
    CertificateExpiring,
    CertificateUnusable,

    // Jobs.
    JobRunning,
    JobFailed,
    JobOverdue,
    Completed,

    // Pods and volumes.
    ImagePullFailed,
    CreateContainerConfigError,
    CreateContainerError,
    CrashLooping,
    Unschedulable,
    PodNotStarted,
    VolumeUnbound,
    NodeGone,
    NodeDrained,
    SharedNode,
    CannotGrow,
    CannotShrink,
    Stopping,
    Stopped,
    RollingOut,
    PodsNotReady,
    UnadoptedVolume,

    // Tablets.
    EngineFailing,
    SettingsRejected,
    LivePending,
    RestartPending,
    RecreatePending,
    Draining,
    TurningDown,
    VolumeDeleting,
    NoPod,
    Terminating,
    Scheduling,
    Unreachable,
    CatchingUp,
    NotReady,
    Lagging,
    Detached,

    // What agents find.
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
    EngineRefuses,

    // Leadership.
    Founding,
    Leading,
    NoLeader,
    MajorityLost,
    LeaderSuspected,
    LeaderSilent,
    LeaderUnknown,
    LeaderNotReady,
    Rebuilding,
    NoSafeLeader,
    Electing,
    SyncSetChanging,
    OverrideIgnored,
    Importing,
    ImportIgnored,
    ImportAbandoned,
    ImportHeld,
    ImportOutdated,
    ImportUnchecked,
    Standby,

    // Splits.
    SplitHeld,
    Copying,
    CaughtUp,
    CuttingOver,
    CutOver,
    Withdrawing,
    Trimming,
    TrimFailed,

    // Major upgrades.
    Rehearsing,
    Upgrading,
    UpgradeFailed,
    Upgraded,

    // Poolers and routers.
    PoolerFailing,
    RouterFailing,

    // Fault tolerance.
    Replicated,
    SingleTablet,
    TwoSyncTablets,
    FeatureOff,
    LeftOutOfEngine,

    // Switchovers.
    UnknownShard,
    ShardStalled,
    TimedOut,
    UnknownCandidate,
    IneligibleCandidate,
    CandidateDraining,
    CandidateNotSupported,
    CandidateUnfit,
    CandidateLagging,
    NoCandidate,
    AlreadyLeader,
    AlreadyMoved,
    AlreadyServed,
    PodTerminating,
    WaitingForTurn,
    HandingOver,
    Fencing,
    Promoting,
    MovingService,
    Superseded,
    Switched,

    // Backups and restores.
    StoreUnreachable,
    StoreRefused,
    WrongKey,
    BackupDamaged,
    BackupFailed,
    RestoreFailed,
    VerificationFailed,
    NoBackup,
    OutsideWindow,
    RivalHistories,
    VolumeTooSmall,
    NotConfigured,
    OlderAgent,
    SecretsNotBackedUp,
    FirstBackup,
    BackingUp,
    Verifying,
    Verified,
    Checking,
    Restoring,
    Restored,
    AlreadyRestored,
    CannotUndo,

    // Rebalances.
    UnknownCluster,
    Balancing,
    Undoing,
    StepFailed,
    Planned,
    Balanced,

    // Placement.
    NoScheduler,
    PoolTaken,
    PoolMissing,
    PoolStarting,
    ReplicasContested,
    NoSchedulablePods,
    NoCapacity,
    MaxPodsPerWorkload,
    MaxSkew,
    Delivering,

    /// Written by another version of the operator.
    #[serde(other)]
    Unknown,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    pub fn named(name: &str) -> Self {
        name.parse().unwrap_or(Self::Unknown)
    }

    pub fn because(self, message: impl Into<String>) -> Explanation {
        Explanation { reason: self, message: message.into() }
    }
}

/// A reason for programs, and a message for people.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    pub reason: Reason,
    pub message: String,
}

impl Explanation {
    /// The same, as part of the status of something that `name` belongs to.
    pub fn about(&self, name: &str) -> Self {
        self.reason.because(format!("{name}: {}", self.message))
    }
}

impl From<&Problem> for Explanation {
    fn from(problem: &Problem) -> Self {
        let reason = match problem.cause {
            Cause::DiskFilling => Reason::DiskFilling,
            Cause::DiskFull => Reason::DiskFull,
            Cause::DiskHung => Reason::DiskHung,
            Cause::CopiedData => Reason::CopiedData,
            Cause::Busy => Reason::Busy,
            Cause::MemoryFull => Reason::MemoryFull,
            Cause::QuotaExceeded => Reason::QuotaExceeded,
            Cause::NoQuorum => Reason::NoQuorum,
            Cause::SettingNotInForce => Reason::SettingNotInForce,
            Cause::ReplicationSlot => Reason::ReplicationSlot,
            Cause::StoreUnreachable => Reason::StoreUnreachable,
            Cause::StoreRefused => Reason::StoreRefused,
            Cause::SecretUnusable => Reason::SecretUnusable,
            Cause::WrongKey => Reason::WrongKey,
            Cause::BackupDamaged => Reason::BackupDamaged,
            Cause::BackupFailed => Reason::BackupFailed,
            Cause::RestoreFailed => Reason::RestoreFailed,
            Cause::NoBackup => Reason::NoBackup,
            Cause::OutsideWindow => Reason::OutsideWindow,
            Cause::RivalHistories => Reason::RivalHistories,
            Cause::VolumeTooSmall => Reason::VolumeTooSmall,
            Cause::ImportOutdated => Reason::ImportOutdated,
            Cause::ImportUnchecked => Reason::ImportUnchecked,
            Cause::RecordUnreadable => Reason::RecordUnreadable,
            Cause::EngineRefuses => Reason::EngineRefuses,
        };
        reason.because(&problem.message)
    }
}
