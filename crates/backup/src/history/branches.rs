//! Which of a shard's branches is the latest.

use jiff::{SignedDuration, Timestamp};
use protocol::{Branch, Cause, Problem};

use super::History;

/// How long after being replaced a branch may still be written: clocks differ, and a leader stores its log at shutdown.
pub const LAST_WRITES: SignedDuration = SignedDuration::from_secs(60);

/// The branches that could each be the latest. One that was replaced still could if somebody went on writing to it.
pub fn heads(all: &[History]) -> Vec<&History> {
    let is_replaced = |history: &History| {
        let successors = all.iter().filter(|other| other.branch.replaced().any(|name| *name == history.branch.name));
        let last = successors.map(|successor| successor.branch.created_at).max();
        last.is_some_and(|last| history.last_write().duration_since(last) <= LAST_WRITES)
    };
    let has_data = |history: &History| {
        let Branch { parent, inherits, .. } = &history.branch;
        !history.backups.is_empty() || !history.unreadable.is_empty() || parent.is_some() || inherits.is_some()
    };
    let mut heads: Vec<&History> = all.iter().filter(|history| has_data(history) && !is_replaced(history)).collect();
    if heads.iter().any(|head| !head.branch.before_cut_over) {
        heads.retain(|head| !head.branch.before_cut_over);
    }
    heads
}

/// `None` if the store holds nothing to restore. `chosen` are the branches that a user or the shard's record names.
pub fn latest<'h>(all: &'h [History], chosen: &[String]) -> Result<Option<&'h History>, Problem> {
    if let Some(history) = all.iter().find(|history| chosen.contains(&history.branch.name)) {
        return Ok(Some(history));
    }
    let heads = heads(all);
    if heads.len() > 1 {
        let describe = |head: &&History| format!("{} (last written {:.0})", head.branch.name, head.last_write());
        let rivals: Vec<String> = heads.iter().map(describe).collect();
        return Err(Cause::RivalHistories.because(format!(
            "the store holds rival histories: {}; name the one to take in restoreFrom.branches",
            rivals.join(", ")
        )));
    }
    match all.iter().rfind(|history| history.has_parts || !history.streams.is_empty()) {
        Some(traces) if heads.is_empty() => Err(Cause::NoBackup.because(format!(
            "branch {} has data, but no backup's manifest; put that back, or to start empty, set backup.recover to false",
            traces.branch.name
        ))),
        _ => Ok(heads.first().copied()),
    }
}

/// A branch, and then those that the shard wrote to before it.
pub fn ancestry<'h>(all: &'h [History], head: &'h History) -> impl Iterator<Item = &'h History> {
    let parent =
        |history: &&History| all.iter().find(|other| history.branch.parent.as_ref() == Some(&other.branch.name));
    std::iter::successors(Some(head), parent).take(all.len())
}

/// The branch that the shard wrote to at `time`: one in its ancestry, or that of a Restore which was undone since.
pub fn written_at<'h>(all: &'h [History], head: &'h History, time: Timestamp) -> Option<&'h History> {
    let had_begun = |history: &&History| history.branch.created_at <= time;
    let Some(ancestor) = ancestry(all, head).find(had_begun) else {
        // A major upgrade starts over. Only a log shows whether an earlier branch was still written to at that time.
        let first = &ancestry(all, head).last().filter(|first| first.branch.starts_over)?.branch;
        return all.iter().filter(|it| first.supersedes.contains(&it.branch.name) && it.has_log()).rfind(had_begun);
    };
    let is_superseded = |other: &History| all.iter().any(|it| it.branch.supersedes.contains(&other.branch.name));
    let took_over = |other: &&History| {
        let began = other.branch.created_at;
        let is_descendant = ancestry(all, other).skip(1).any(|it| it.branch.name == ancestor.branch.name);
        began <= time && is_descendant && ancestor.last_write().duration_since(began) <= LAST_WRITES
    };
    Some(all.iter().filter(|other| is_superseded(other)).rfind(took_over).unwrap_or(ancestor))
}

/// A new branch as it is to be stored. A shard whose record was rebuilt has forgotten its parent, but not its identity.
pub fn link(new: &Branch, stored: &[Branch]) -> Branch {
    let same_data = stored.iter().rfind(|other| other.identity == new.identity && other.name < new.name);
    let earlier = stored.iter().filter(|_| new.starts_over && !new.before_cut_over).map(|other| &other.name);
    Branch {
        parent: new.parent.clone().or(same_data.map(|other| other.name.clone())),
        supersedes: new.supersedes.iter().chain(earlier).cloned().collect(),
        served: new.served.clone().or(same_data.and_then(|other| other.served.clone())),
        ..new.clone()
    }
}
