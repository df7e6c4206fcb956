//! What may be removed from the store.

use std::collections::BTreeSet;

use jiff::Timestamp;
use protocol::Ancestor;
use protocol::backup::{Target, cutoff};

use super::branches::LAST_WRITES;
use super::{History, StoredBackup, StoredShard, journal};
use crate::format::Manifest;
use crate::format::journal::RunName;

#[derive(Debug, Default, PartialEq)]
pub struct Expired {
    pub backups: Vec<Manifest>,
    /// No backup that stays needs the segments before this position.
    pub log_before: u64,
    pub journal: Vec<RunName>,
    /// Whole branches, oldest first.
    pub branches: Vec<String>,
}

/// `own` is the shard's current branch. Nothing expires until it has a good backup, and a rival branch never does.
pub fn expired(all: &[History], own: &History, keep_days: u16, now: Timestamp) -> Expired {
    let cutoff = cutoff(keep_days, now);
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
    // The moments before a child's first backup take all of its log.
    let starts = if own.needs_inheritance(&Target::Time(cutoff.max(own.branch.created_at))) { &[] } else { &kept[..] };
    let needed_from = starts.iter().filter_map(|backup| Some(backup.manifest.log.as_ref()?.range.start)).min();
    Expired {
        backups: gone.into_iter().map(|backup| backup.manifest.clone()).collect(),
        log_before: needed_from.unwrap_or(0),
        journal: starts.first().map(|oldest| journal::runs_before(&own.journal, &oldest.manifest)).unwrap_or_default(),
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

/// The branches of a shard that was split, once later shards have backups of all of its keys for every kept moment.
/// `shards` are those whose ranges overlap its own.
pub fn expired_with_split(ancestor: &Ancestor, shards: &[StoredShard], keep_days: u16, now: Timestamp) -> Vec<String> {
    let is_restorable = |history: &History| {
        let last = history.inventory(|_| true).last;
        !history.branch.before_cut_over
            && last.is_some_and(|(_, finished_at)| finished_at > ancestor.until)
            && !history.needs_inheritance(&Target::Time(cutoff(keep_days, now)))
    };
    let heirs = shards
        .iter()
        .filter(|it| it.name != ancestor.shard && super::heads(&it.histories).into_iter().any(is_restorable));
    let mut ranges = Vec::from_iter(heirs.map(|shard| shard.range.ids()));
    ranges.sort_by_key(|range| range.start);
    let own = ancestor.range.ids();
    let covered = ranges.iter().fold(own.start, |end, next| if next.start <= end { end.max(next.end) } else { end });
    if ancestor.until >= cutoff(keep_days, now) || covered < own.end {
        return Vec::new();
    }
    // A later shard may have the same name.
    let is_earlier = |history: &&History| {
        history.branch.created_at <= ancestor.until
            && history.last_write().duration_since(ancestor.until) <= LAST_WRITES
    };
    let histories = shards.iter().filter(|shard| shard.name == ancestor.shard).flat_map(|shard| &shard.histories);
    histories.filter(is_earlier).map(|history| history.branch.name.clone()).collect()
}
