//! Decisions about what a store holds of one shard: what can be restored and from what, and what has expired.

mod branches;
mod choose;
pub mod journal;
mod log;
mod ranges;
mod retention;
#[cfg(test)]
mod tests;

use std::time::Duration;

use api::backup::Period;
pub use api::names::range_of;
use jiff::Timestamp;
use protocol::backup::{Inventory, Target};
use protocol::{Branch, Time};

pub use self::branches::{heads, link};
pub use self::choose::{Choice, check_log_covers, choose};
use self::journal::{Replay, Run};
pub use self::log::{Chain, RecoverableRange, WalStream, absorbed, continuation, recoverable_range};
pub use self::ranges::{Misplaced, StoredShard, check_range};
pub use self::retention::{Expired, expired, expired_with_split};
use crate::format::{Manifest, Verification};

/// One branch, with all that is in it.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub branch: Branch,
    /// Oldest first, as are the streams and the runs.
    pub backups: Vec<StoredBackup>,
    pub streams: Vec<WalStream>,
    pub journal: Vec<Run>,
    /// The backups whose manifests are damaged.
    pub unreadable: Vec<String>,
    /// Whether the branch holds any backup data, even without a manifest.
    pub has_parts: bool,
}

#[derive(Clone, Debug, Default)]
pub struct StoredBackup {
    pub manifest: Manifest,
    pub verification: Option<Verification>,
}

impl StoredBackup {
    pub fn has_failed(&self) -> bool {
        self.verification.as_ref().is_some_and(|verification| verification.error.is_some())
    }

    pub fn is_verified(&self) -> bool {
        self.verification.is_some() && !self.has_failed()
    }
}

/// The moments that can be restored from a backup and the log after it.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub from: Timestamp,
    pub until: Timestamp,
    /// Whether it ends with the newest data in the branch.
    pub is_open: bool,
}

impl History {
    pub fn last_write(&self) -> Timestamp {
        let backups = self.backups.iter().map(|backup| backup.manifest.finished_at);
        let log = self.streams.iter().filter_map(WalStream::last_write);
        let journal = self.journal.iter().filter_map(Run::last_write);
        backups.chain(log).chain(journal).fold(self.branch.created_at, Timestamp::max)
    }

    /// Whether `target` is from before the first backup of a split's child, which starts from its parent's.
    pub fn needs_inheritance(&self, target: &Target) -> bool {
        let has_none_by = |time| self.backups.iter().all(|backup| backup.manifest.finished_at > time);
        self.branch.inherits.is_some()
            && match target {
                Target::Latest => self.backups.is_empty() && self.unreadable.is_empty(),
                Target::Time(time) => self.branch.created_at <= *time && has_none_by(*time),
                Target::Backup(_) => false,
            }
    }

    /// The first moment that the log around a backup restores. A split's child has its parent's before its first one.
    fn first_moment(&self, backup: &Manifest) -> Timestamp {
        let is_whole = |stream: &WalStream| {
            stream.header.parent.is_some() && stream.extent().is_none_or(|it| it.start == stream.header.from)
        };
        let continues_parent = match self.journal.first() {
            Some(first) => first.name.fork.is_some() && first.name.began_at <= backup.finished_at,
            None => !self.streams.is_empty() && self.streams.iter().all(is_whole),
        };
        let is_first = self.backups.first().is_some_and(|first| first.manifest == *backup);
        let inherits = self.branch.inherits.is_some() && is_first && continues_parent;
        if inherits { self.branch.created_at.min(backup.finished_at) } else { backup.finished_at }
    }

    fn journal_after(&self, snapshot: &StoredBackup) -> Option<Replay> {
        Replay::of(&self.journal, &snapshot.manifest, Timestamp::MAX)
    }

    /// Whether its backups come with a log, which restores the moments between them.
    pub fn has_log(&self) -> bool {
        self.backups.iter().any(|backup| backup.manifest.log.is_some())
    }

    /// A full backup, and then those that lead from it to this one. `None` if one of them is gone.
    pub fn chain<'h>(&'h self, backup: &'h StoredBackup) -> Option<Vec<&'h StoredBackup>> {
        let mut chain = vec![backup];
        while let Manifest { base: Some(base), finished_at, .. } = &chain[0].manifest {
            let is_base = |it: &&StoredBackup| it.manifest.name == *base && it.manifest.finished_at < *finished_at;
            chain.insert(0, self.backups.iter().find(is_base)?);
        }
        Some(chain)
    }

    /// The chain that a backup may build on, if it is encrypted to `recipient`. `None` calls for a full one.
    pub fn bases(
        &self,
        recipient: Option<&String>,
        full_every: Duration,
        now: Timestamp,
    ) -> Option<Vec<&StoredBackup>> {
        let last = self.backups.last().filter(|last| self.window(last).is_some_and(|window| window.is_open))?;
        let chain = self.chain(last)?;
        let fits = |it: &&StoredBackup| {
            it.manifest.size_of_files.is_some() && it.manifest.stream.recipient.as_ref() == recipient
        };
        // A scheduled backup may begin a little earlier in its minute than the last did.
        let age = now.duration_since(chain[0].manifest.started_at).unsigned_abs();
        (chain.iter().all(fits) && age < full_every.mul_f64(0.99)).then_some(chain)
    }

    /// `None` if the backup or a base of its has failed verification, or if it lacks a base or log that it needs.
    pub fn window(&self, backup: &StoredBackup) -> Option<Window> {
        let from = backup.manifest.finished_at;
        if self.chain(backup)?.into_iter().any(StoredBackup::has_failed) {
            return None;
        }
        if backup.manifest.log.is_none() {
            return Some(Window { from, until: from, is_open: true });
        }
        let range = log::recoverable_range(&self.streams, &backup.manifest)?;
        Some(Window { from, until: range.until, is_open: range.is_open })
    }

    /// The periods in which any moment can be restored, oldest first. There are several after a gap in the log.
    pub fn windows(&self) -> Vec<Window> {
        let continuous = |backup: &StoredBackup| match (self.window(backup)?, self.journal_after(backup)) {
            (window, Some(Replay { until, is_open, .. })) => {
                Some(Window { until: until.max(window.from), is_open, ..window })
            }
            (window, None) => backup.manifest.log.is_some().then_some(window),
        };
        let mut joined: Vec<Window> = Vec::new();
        let extended =
            |backup: &StoredBackup| Some(Window { from: self.first_moment(&backup.manifest), ..continuous(backup)? });
        for window in self.backups.iter().filter_map(extended) {
            match joined.last_mut() {
                Some(last) if last.is_open || last.until >= window.from => {
                    last.until = last.until.max(window.until);
                    last.is_open |= window.is_open;
                }
                _ => joined.push(window),
            }
        }
        joined
    }

    /// The restorable periods, in words.
    pub fn describe_windows(&self) -> Vec<String> {
        let stands_alone = |backup: &&StoredBackup| !backup.manifest.is_continuous() && !backup.has_failed();
        let snapshots = self.backups.iter().find(stands_alone).map(|first| {
            let from = Time(first.manifest.finished_at).rounded_up();
            format!("only snapshots, of which a time gets the last before it, from {from} on")
        });
        let describe = |Window { from, until, .. }| Period { from: Time(from), until: Time(until) }.describe(true);
        snapshots.into_iter().chain(self.windows().into_iter().map(describe)).collect()
    }

    /// `can_read` says whether the key to a backup is at hand.
    pub fn inventory(&self, can_read: impl Fn(&Manifest) -> bool) -> Inventory {
        let is_good =
            |backup: &&StoredBackup| can_read(&backup.manifest) && self.window(backup).is_some_and(|it| it.is_open);
        let mut good: Vec<&StoredBackup> = self.backups.iter().filter(is_good).collect();
        if good.last().is_some_and(|last| last.manifest.journal.is_some()) {
            good.retain(|snapshot| self.journal_after(snapshot).is_some_and(|replay| replay.is_open));
        }
        Inventory {
            revision: String::new(),
            last: good.last().map(|backup| (backup.manifest.name.clone(), backup.manifest.finished_at)),
            verified_at: good.iter().rfind(|backup| backup.is_verified()).map(|backup| backup.manifest.finished_at),
            restorable_from: good.first().map(|backup| self.first_moment(&backup.manifest)),
            continuous: good.last().is_some_and(|backup| backup.manifest.is_continuous()),
        }
    }
}
