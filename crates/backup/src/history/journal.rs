//! The journal: the changes that Valkey or etcd has made since a snapshot, as its leaders have stored them.

use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;

use super::branches::LAST_WRITES;
use crate::format::Manifest;
use crate::format::journal::{Chunk, Position, RunName};

/// What one leader has stored over one connection to its engine.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub name: RunName,
    /// By their starts, and the longest first. Merged chunks overlap those that they replace.
    chunks: Vec<Chunk>,
}

impl Run {
    pub fn new(name: RunName, mut chunks: Vec<Chunk>) -> Self {
        chunks.sort_by_key(|chunk| (chunk.range.start, std::cmp::Reverse(chunk.range.end), chunk.until));
        Self { name, chunks }
    }

    fn end(&self) -> Option<u64> {
        self.chunks.iter().map(|chunk| chunk.range.end).max()
    }

    pub fn last_write(&self) -> Option<Timestamp> {
        self.chunks.iter().filter(|chunk| !chunk.range.is_empty()).map(|chunk| chunk.until).max()
    }

    /// The chunk that has all of `range`.
    pub fn covering(&self, range: &Range<u64>) -> Option<&Chunk> {
        self.chunks.iter().find(|chunk| chunk.range.start <= range.start && range.end <= chunk.range.end)
    }

    /// Where a leader whose engine is at `end`, and has left another history at `fork`, continues this run.
    pub fn continuation(&self, end: &Position, fork: Option<&Position>) -> Option<u64> {
        let shared = [Some(end), fork].into_iter().flatten().find(|it| it.history == self.name.history)?;
        Some(self.end()?.min(shared.offset))
    }
}

/// The part of a chunk that a restore reads.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub run: RunName,
    pub chunk: Chunk,
    pub range: Range<u64>,
}

/// The journal that can be replayed on top of a snapshot, up to a moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Replay {
    pub from: u64,
    pub steps: Vec<Step>,
    /// Later changes are left out.
    pub stop_at: Timestamp,
    /// The last moment, up to `stop_at`, for which it is sure to have every change.
    pub until: Timestamp,
    /// Whether nothing lies between it and what the leader stores next.
    pub is_open: bool,
}

impl Replay {
    /// `None` for a snapshot that does not say where it was taken. `runs` are oldest first.
    pub fn of(runs: &[Run], snapshot: &Manifest, stop_at: Timestamp) -> Option<Self> {
        let start = snapshot.journal.as_ref()?;
        // A failover may have given up some of what the snapshot has.
        let leads_on = |ends: &BTreeMap<&str, u64>| ends.get(&*start.history).is_some_and(|end| start.offset <= *end);
        let ends = runs.iter().rev().map(|last| ancestry(runs, last)).find(leads_on).unwrap_or_default();
        let (mut steps, mut position, mut until) = (Vec::new(), start.offset, snapshot.started_at);
        let mut reached = None;
        'runs: for run in runs {
            let Some(limit) = ends.get(&*run.name.history) else { continue };
            for chunk in &run.chunks {
                let end = chunk.range.end.min(*limit);
                if !(chunk.range.start..=end).contains(&position) {
                    continue;
                }
                let is_needed = position < end;
                if is_needed {
                    steps.push(Step { run: run.name.clone(), chunk: chunk.clone(), range: position..end });
                }
                (position, reached) = (end, Some(run));
                match (end == chunk.range.end, chunk.until > stop_at) {
                    (false, _) => {}
                    (true, false) => until = until.max(chunk.until),
                    (true, true) => {
                        until = if chunk.is_late && is_needed { until } else { stop_at };
                        break 'runs;
                    }
                }
            }
        }
        let is_open = runs.last().is_none_or(|newest| {
            let is_older = newest.chunks.iter().all(|chunk| chunk.until < snapshot.started_at);
            is_older || (reached == Some(newest) && newest.end() == Some(position))
        });
        Some(Self { from: start.offset, steps, stop_at, until, is_open })
    }
}

/// The histories that lead to `last`, each with the position at which the next has left it.
fn ancestry<'r>(runs: &'r [Run], last: &'r Run) -> BTreeMap<&'r str, u64> {
    let (mut ends, mut history, mut end) = (BTreeMap::new(), Some(&*last.name.history), u64::MAX);
    while let Some(name) = history.filter(|name| !ends.contains_key(name)) {
        ends.insert(name, end);
        let fork = runs.iter().filter(|run| run.name.history == name).find_map(|run| run.name.fork.as_ref());
        (history, end) = (fork.map(|fork| &*fork.history), fork.map_or(end, |fork| end.min(fork.offset)));
    }
    ends
}

/// The runs that had ended before `oldest` began.
pub fn runs_before(runs: &[Run], oldest: &Manifest) -> Vec<RunName> {
    let has_ended = |pair: &&[Run]| oldest.started_at.duration_since(pair[1].name.began_at) > LAST_WRITES;
    runs.windows(2).filter(has_ended).map(|pair| pair[0].name.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn position(history: &str, offset: u64) -> Position {
        Position { history: history.into(), offset }
    }

    /// A negative time marks a late chunk.
    fn run(history: &str, fork: Option<(&str, u64)>, chunks: &[(Range<u64>, i64)]) -> Run {
        let chunk = |(range, time): &(Range<u64>, i64)| Chunk {
            range: range.clone(),
            until: second(time.abs()),
            is_late: *time < 0,
        };
        let (began_at, fork) = (second(chunks[0].1.abs()), fork.map(|(history, offset)| position(history, offset)));
        Run::new(RunName { term: 1, began_at, history: history.into(), fork }, chunks.iter().map(chunk).collect())
    }

    fn snapshot(history: &str, offset: u64, time: i64) -> Manifest {
        Manifest { started_at: second(time), journal: Some(position(history, offset)), ..Manifest::default() }
    }

    /// The positions that are read, the second that is reached, and whether the journal goes on from there.
    fn replay(runs: &[Run], snapshot: &Manifest, stop_at: i64) -> (Vec<(u64, u64)>, i64, bool) {
        let Replay { steps, until, is_open, .. } = Replay::of(runs, snapshot, second(stop_at)).unwrap();
        (steps.iter().map(|step| (step.range.start, step.range.end)).collect(), until.as_second(), is_open)
    }

    #[test]
    fn writes_that_a_failover_gave_up_are_not_replayed() {
        let runs = [run("a", None, &[(0..10, 2), (10..20, 4)]), run("b", Some(("a", 15)), &[(15..30, 8)])];
        assert_eq!(replay(&runs, &snapshot("a", 5, 1), 99), (vec![(5, 10), (10, 15), (15, 30)], 8, true));
        // That snapshot has some of them, so only its own leader's journal fits it.
        assert_eq!(replay(&runs, &snapshot("a", 17, 3), 99), (vec![(17, 20)], 4, false));
    }

    #[test]
    fn a_moment_among_changes_that_were_read_late_is_not_claimed() {
        let runs = [run("a", None, &[(0..10, 2)]), run("b", Some(("a", 15)), &[(10..20, -8), (20..30, 10)])];
        let reached = [5, 8, 9].map(|moment| replay(&runs, &snapshot("a", 0, 1), moment).1);
        assert_eq!(reached, [2, 8, 9]);
    }

    #[test]
    fn the_times_of_the_leader_that_saw_a_change_count_before_its_successors() {
        let runs = [run("a", None, &[(0..10, 2), (10..20, 6)]), run("b", Some(("a", 20)), &[(10..20, -8)])];
        assert_eq!([5, 7].map(|moment| replay(&runs, &snapshot("a", 0, 1), moment).1), [5, 7]);
    }

    #[test]
    fn replay_ends_at_a_gap_which_calls_for_another_snapshot() {
        for later in [run("a", None, &[(20..30, 8)]), run("restarted", None, &[(10..30, 8)])] {
            let runs = [run("a", None, &[(0..10, 2), (10..10, 4)]), later];
            assert_eq!(replay(&runs, &snapshot("a", 0, 1), 99), (vec![(0, 10)], 4, false));
            assert_eq!(replay(&runs, &snapshot(&runs[1].name.history, 25, 7), 99), (vec![(25, 30)], 8, true));
        }
    }

    #[test]
    fn a_snapshot_that_is_ahead_of_the_journal_stands_alone_until_that_catches_up() {
        assert_eq!(replay(&[run("a", None, &[(0..10, 2)])], &snapshot("a", 15, 3), 99), (vec![], 3, true));
    }

    #[test]
    fn a_leader_continues_where_its_own_history_and_the_stored_one_part() {
        let stored = run("a", None, &[(0..20, 2)]);
        let after = |fork| stored.continuation(&position("b", 40), Some(&fork));
        assert_eq!([position("a", 15), position("a", 30), position("c", 30)].map(after), [Some(15), Some(20), None]);
    }

    #[test]
    fn a_run_expires_once_the_next_began_before_the_oldest_snapshot() {
        let runs = [100, 200, 300].map(|began| run("a", None, &[(0..0, began)]));
        let expired = [250, 270, 999].map(|time| runs_before(&runs, &snapshot("a", 0, time)).len());
        assert_eq!(expired, [0, 1, 2]);
    }
}
