//! Which of a group's shards in a store hold its keys. Each split or resharding leaves the backups of several.

use protocol::backup::{RestorePoint, Target};
use protocol::{Cause, KeyRange, Problem};

use super::choose::is_named;
use super::{History, branches};

/// A shard's directory in a store.
pub struct StoredShard {
    pub name: String,
    pub range: KeyRange,
    pub histories: Vec<History>,
}

/// Why a shard may neither restore its own backups nor start empty.
#[derive(Debug)]
pub struct Misplaced {
    pub problem: Problem,
    /// The ranges to recover in place of the group's, if they are beyond doubt.
    pub stored_ranges: Vec<KeyRange>,
}

/// A shard, and the branch of it that holds a restore's target.
struct Holder<'s> {
    shard: &'s StoredShard,
    history: &'s History,
}

impl<'s> Holder<'s> {
    fn of(shard: &'s StoredShard, target: &Target) -> Option<Self> {
        let mut all = shard.histories.iter().filter(|history| !history.branch.before_cut_over);
        let history = match target {
            Target::Latest => branches::heads(&shard.histories).pop().filter(|it| !it.branch.before_cut_over),
            Target::Time(time) => all
                .rfind(|it| it.branch.created_at <= *time && (!it.backups.is_empty() || it.branch.inherits.is_some())),
            Target::Backup(name) => {
                all.rfind(|it| it.backups.iter().any(|backup| is_named(&backup.manifest.name, name)))
            }
        };
        Some(Self { shard, history: history? })
    }

    /// Whether `other` took over some of this shard's keys: it began later, and this shard has not written since.
    fn gave_way_to(&self, other: &Self) -> bool {
        let began = other.history.branch.created_at;
        other.shard.range.overlaps(&self.shard.range)
            && began > self.history.branch.created_at
            && self.history.last_write().duration_since(began) <= branches::LAST_WRITES
    }
}

/// Whether the shard that `source` names is where the store has the keys of `range`, if it has them at all.
pub fn check_range(shards: &[StoredShard], source: &RestorePoint, range: &KeyRange) -> Result<(), Misplaced> {
    let holders: Vec<Holder> = shards.iter().filter_map(|shard| Holder::of(shard, &source.target)).collect();
    let is_current = |holder: &&Holder| !holders.iter().any(|other| holder.gave_way_to(other));
    let overlapping = || holders.iter().filter(|holder| holder.shard.range.overlaps(range));
    let list = |holders: Vec<&Holder>| {
        let describe = |it: &Holder| format!("{} (last written {:.0})", it.shard.name, it.history.last_write());
        holders.into_iter().map(describe).collect::<Vec<_>>().join(", ")
    };
    let misplaced =
        |message, stored_ranges| Err(Misplaced { problem: Cause::NoBackup.because(message), stored_ranges });

    if let Some(own) = holders.iter().find(|holder| holder.shard.name == source.shard) {
        let is_chosen = own.shard.histories.iter().any(|history| source.branches.contains(&history.branch.name));
        if is_chosen || is_current(&own) {
            return Ok(());
        }
        let message = format!(
            "the store has later data for the keys of {}, in {}; give the group those key ranges, or to take the older \
             data, name {} in restoreFrom.branches",
            source.shard,
            list(overlapping().filter(|other| own.gave_way_to(other)).collect()),
            own.history.branch.name
        );
        return misplaced(message, Vec::new());
    }
    if overlapping().next().is_none() {
        return Ok(());
    }
    let found = format!("the store has the keys of {} in {}", source.shard, list(overlapping().collect()));
    let mut current: Vec<KeyRange> = holders.iter().filter(is_current).map(|it| it.shard.range.clone()).collect();
    current.sort();
    if KeyRange::check_partition(&current).is_ok() {
        return misplaced(format!("{found}; the Cluster restores those ranges first"), current);
    }
    let fix = "its backups are from the midst of a change of ranges; destroy the Cluster without --backups, and apply it \
               again with a restoreFrom.time from before that";
    misplaced(format!("{found}, and {fix}"), Vec::new())
}
