//! What may be removed from the store.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::{History, StoredBackup};
use crate::format::Manifest;

#[derive(Debug, Default, PartialEq)]
pub struct Expired {
    pub backups: Vec<Manifest>,
    /// No backup that stays needs the segments before this position.
    pub log_before: u64,
    /// Whole branches, oldest first.
    pub branches: Vec<String>,
}

/// `own` is the shard's current branch. Nothing expires until it has a good backup, and a rival branch never does.
pub fn expired(all: &[History], own: &History, keep_days: u16, now: Timestamp) -> Expired {
    let cutoff = now.checked_sub(SignedDuration::from_hours(24 * i64::from(keep_days))).unwrap_or(Timestamp::MIN);
    let is_usable = |backup: &&StoredBackup| own.window(backup).is_some();
    let is_current = |backup: &&StoredBackup| own.window(backup).is_some_and(|window| window.is_open);
    let Some(newest_good) = own.backups.iter().rfind(is_current) else { return Expired::default() };
    let is_old = |backup: &&StoredBackup| backup.manifest.finished_at < cutoff;
    // Restoring the window's first moment takes the last backup before it.
    let at_cutoff = own.backups.iter().filter(is_usable).rfind(is_old);
    // While verifications fail, the last backup that passed one stays.
    let is_doubtful =
        own.backups.iter().rfind(|backup| backup.verification.is_some()).is_some_and(StoredBackup::has_failed);
    let last_verified = own.backups.iter().rfind(|backup| is_doubtful && backup.is_verified());
    let protected = [Some(newest_good), at_cutoff, last_verified];

    let wanted = own.backups.iter().filter(|backup| !is_old(backup)).chain(protected.into_iter().flatten());
    let needed: BTreeSet<&String> =
        wanted.flat_map(|it| own.chain(it).unwrap_or_else(|| vec![it])).map(|it| &it.manifest.name).collect();
    let (kept, gone): (Vec<&StoredBackup>, Vec<&StoredBackup>) =
        own.backups.iter().partition(|backup| needed.contains(&backup.manifest.name));
    let needed_from = kept.iter().filter_map(|backup| Some(backup.manifest.log.as_ref()?.range.start)).min();
    Expired {
        backups: gone.into_iter().map(|backup| backup.manifest.clone()).collect(),
        log_before: needed_from.unwrap_or(0),
        branches: expired_branches(all, own, cutoff),
    }
}

fn expired_branches(all: &[History], own: &History, cutoff: Timestamp) -> Vec<String> {
    let (mut successors, mut expired) = (vec![own], Vec::new());
    let rivals = super::heads(all);
    for history in all.iter().rev() {
        let name = &history.branch.name;
        if rivals.iter().any(|rival| rival.branch.name == *name) {
            continue;
        }
        let Some(successor) = successors.iter().find(|it| it.branch.replaced().any(|other| other == name)) else {
            continue;
        };
        if successor.branch.created_at.max(history.last_write()) < cutoff {
            expired.insert(0, name.clone());
        }
        successors.push(history);
    }
    expired
}
