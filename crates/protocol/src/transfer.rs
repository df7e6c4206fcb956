//! Whatever gives a shard its data, or replaces it, is a [`Transfer`]. A shard has one at a time.
//!
//! Each kind stores its progress in fields of its own in the record, which released agents read.
//! [`ShardRecord::transfer`](crate::record::ShardRecord::transfer) puts them in these common terms.

#[derive(Clone, Debug, PartialEq)]
pub struct Transfer {
    pub kind: TransferKind,
    /// Always one so far; a merge of shards would have two.
    pub sources: Vec<Source>,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TransferKind {
    /// A new shard gets its first data.
    Bootstrap,
    Restore,
    Split,
    Upgrade,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Empty,
    /// The shard's own data.
    Own,
    /// The volume of this tablet, as it is.
    Volume(String),
    Backup,
    /// The parent in a split.
    Shard(String),
    /// A logical copy of an external server.
    Dump,
    /// A physical copy of an external server, which then follows that server.
    Stream,
}

/// All that can fail is tried before [`Phase::Committed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Validate,
    Copy,
    CatchUp,
    /// Writes stop at the source. No other disruption may begin.
    Fence,
    /// There is no way back.
    Committed,
    /// The new data serves, and is tidied up.
    Finalize,
    /// Other shards serve the data.
    Retire,
    /// The old data serves on, until somebody has seen to the failure.
    Aborted,
}

/// Whether a transfer may begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Admission {
    /// The new transfer replaces any that is under way.
    Granted,
    Postponed,
    Refused,
}

impl Transfer {
    pub fn new(kind: TransferKind, source: Source, phase: Phase) -> Self {
        Self { kind, sources: vec![source], phase }
    }

    /// Whether a transfer of kind `next` may begin while this one is under way.
    pub fn admits(&self, next: TransferKind) -> Admission {
        use TransferKind::{Bootstrap, Restore, Split, Upgrade};
        match (self.kind, self.phase, next) {
            (_, Phase::Retire, _) => Admission::Refused,
            // A Restore trims its data again, but a split or an upgrade would copy the siblings' rows.
            (Split, Phase::Finalize, Split | Upgrade) => Admission::Postponed,
            // Until it is committed, a split is called off by deleting its children.
            (Split, ..) => Admission::Granted,
            // A Restore that is still being checked may yet be dropped, so it calls no other transfer off.
            (Restore, Phase::Validate, Restore) => Admission::Granted,
            (Restore, Phase::Validate, _) => Admission::Postponed,
            // The children would copy data that is about to be replaced.
            (Bootstrap | Restore | Upgrade, _, Split) => Admission::Refused,
            // A Restore that cannot finish has to give way to another.
            (Restore, Phase::Copy, Restore) => Admission::Granted,
            (Bootstrap | Restore | Upgrade, ..) => Admission::Postponed,
        }
    }
}
