//! The router's commits across shards, with shards and routers that fail at every step and clocks that differ.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use router::two_phase::{self, Answer, Clock, DECISION_AGE, ORPHAN_AGE, Step};

const SHARDS: usize = 3;

/// It also says which shard coordinates.
type Id = usize;

#[derive(Clone, Copy, Debug)]
enum Record {
    Prepare(Id),
    Finish(Id, bool),
    /// The coordinator's row. One for the transaction is committed with that shard's part of it.
    Decide(Id, bool),
    Forget(Id),
}

#[derive(Default)]
struct Shard {
    skew: Clock,
    log: Vec<(Clock, Record)>,
    /// The transactions that a crash would lose, and whether each has inserted its row.
    open: BTreeMap<Id, bool>,
    prepared: BTreeMap<Id, Clock>,
    decisions: BTreeMap<Id, (bool, Clock)>,
    committed: BTreeSet<Id>,
}

/// A router's session.
struct Session {
    id: Id,
    began: Clock,
    /// The shards that have yet to get the present step, and the answers of the others.
    due: Vec<usize>,
    answers: Vec<Answer>,
    /// `None` while the shards prepare.
    step: Option<Step>,
}

#[derive(Default)]
struct Group {
    now: Clock,
    shards: [Shard; SHARDS],
    sessions: Vec<Session>,
    /// Whether each client was told that its transaction has committed, or that it has not.
    told: BTreeMap<Id, bool>,
}

fn micros(duration: Duration) -> Clock {
    duration.as_micros() as Clock
}

impl Shard {
    fn apply(&mut self, at: Clock, record: Record) {
        self.log.push((at, record));
        match record {
            Record::Prepare(id) => _ = self.prepared.insert(id, at),
            Record::Finish(id, commits) => {
                self.committed.extend(self.prepared.remove(&id).filter(|_| commits).map(|_| id))
            }
            Record::Decide(id, commits) => {
                self.decisions.insert(id, (commits, at));
                self.committed.extend(commits.then_some(id));
            }
            Record::Forget(id) => _ = self.decisions.remove(&id),
        }
    }

    /// PostgreSQL stops before the first commit or rollback that is later than `moment`.
    fn restored_to(&self, moment: Clock) -> Self {
        let mut restored = Self { skew: self.skew, ..Self::default() };
        let log = self.log.iter().take_while(|(at, record)| *at <= moment || matches!(record, Record::Prepare(_)));
        log.for_each(|(at, record)| restored.apply(*at, *record));
        restored
    }
}

impl Group {
    fn clock(&self, shard: usize) -> Clock {
        self.now + self.shards[shard].skew
    }

    /// Returns the shard's clock afterwards.
    fn write(&mut self, shard: usize, record: Record, not_before: Clock) -> Clock {
        self.now += 1 + not_before.saturating_sub(self.clock(shard));
        let at = self.clock(shard);
        self.shards[shard].apply(at, record);
        at
    }

    fn begin(&mut self, id: Id) {
        self.shards.iter_mut().for_each(|shard| _ = shard.open.insert(id, false));
        self.sessions.push(Session {
            id,
            began: self.now,
            due: (0..SHARDS).collect(),
            answers: Vec::new(),
            step: None,
        });
    }

    fn serve(&mut self, shard: usize, id: Id, step: Option<Step>) -> Answer {
        let (is_open, is_decided) =
            (self.shards[shard].open.contains_key(&id), self.shards[shard].decisions.contains_key(&id));
        let (record, not_before) = match step {
            Some(Step::Finish { commits, not_before }) => (Record::Finish(id, commits), not_before),
            _ if !is_open => return Answer::Lost,
            Some(Step::Commit { not_before }) => (Record::Decide(id, true), not_before),
            _ if shard != id % SHARDS => (Record::Prepare(id), 0),
            _ if is_decided => return Answer::Refused,
            _ => {
                self.shards[shard].open.insert(id, true);
                return Answer::Done(self.clock(shard));
            }
        };
        self.shards[shard].open.remove(&id);
        Answer::Done(self.write(shard, record, not_before))
    }

    /// Sends one request of a session. Returns whether the session has more to do.
    fn advance(&mut self, session: &mut Session, rng: &mut Rng) -> bool {
        let (id, shard) = (session.id, session.due.swap_remove(rng.usize(..session.due.len())));
        session.answers.push(match rng.u8(..16) {
            0 => Answer::Refused,
            1 => Answer::Lost,
            2 => (self.serve(shard, id, session.step), Answer::Lost).1,
            _ => self.serve(shard, id, session.step),
        });
        if !session.due.is_empty() {
            return true;
        }
        let (answers, took) = (std::mem::take(&mut session.answers), Duration::from_micros(self.now - session.began));
        let step = match session.step {
            None => two_phase::after_preparing(&answers, took),
            Some(Step::Commit { .. }) => two_phase::after_commit(answers[0]),
            Some(Step::Finish { commits, .. }) => return self.told.insert(id, commits).is_some(),
            Some(Step::LeaveToRecovery) => unreachable!(),
        };
        session.due = (0..SHARDS).filter(|it| (*it == id % SHARDS) == matches!(step, Step::Commit { .. })).collect();
        session.step = Some(step);
        step != Step::LeaveToRecovery
    }

    /// What any router does every second.
    fn recover(&mut self) {
        for shard in 0..SHARDS {
            for (id, since) in self.shards[shard].prepared.clone() {
                let coordinator = &self.shards[id % SHARDS];
                // The unique index makes recovery's row wait for the transaction's own.
                if self.clock(shard) >= since + micros(ORPHAN_AGE) && coordinator.open.get(&id) != Some(&true) {
                    let commits = coordinator.decisions.get(&id).is_some_and(|(commits, _)| *commits);
                    let clock = self.write(id % SHARDS, Record::Decide(id, commits), 0);
                    self.write(shard, Record::Finish(id, commits), clock);
                }
            }
        }
        for shard in 0..SHARDS {
            for (id, (_, since)) in self.shards[shard].decisions.clone() {
                let is_needed = self.shards.iter().any(|shard| shard.prepared.contains_key(&id));
                if !is_needed && self.clock(shard) > since + micros(DECISION_AGE) {
                    self.write(shard, Record::Forget(id), 0);
                }
            }
        }
    }

    /// Ends every session, lets recovery run, and returns the transactions that have committed.
    fn settle(&mut self, when: &str) -> BTreeSet<Id> {
        self.shards.iter_mut().for_each(|shard| shard.open.clear());
        self.now += micros(ORPHAN_AGE);
        self.recover();
        for shard in &self.shards {
            assert!(shard.prepared.is_empty(), "guarantee 13: a transaction stays prepared {when}");
            assert!(shard.committed == self.shards[0].committed, "guarantee 13: a transaction is torn {when}");
        }
        self.shards[0].committed.clone()
    }
}

/// Returns how many transactions have committed.
fn schedule(rng: &mut Rng) -> usize {
    let mut group = Group::default();
    group.shards.iter_mut().for_each(|shard| shard.skew = rng.u64(..50_000));
    for id in 0..120 {
        match rng.u8(..40) {
            0 => group.shards[rng.usize(..SHARDS)].open.clear(),
            // A router dies. Its shards may be slow to notice.
            1 => group.sessions.retain(|_| rng.bool()),
            2 | 3 => {
                group.now += micros([ORPHAN_AGE, DECISION_AGE][rng.usize(..2)]) + 1;
                group.recover();
            }
            _ if group.sessions.len() < 2 => group.begin(id),
            _ => {
                let mut session = group.sessions.swap_remove(rng.usize(..group.sessions.len()));
                if group.advance(&mut session, rng) {
                    group.sessions.push(session);
                }
            }
        }
    }
    let committed = group.settle("by a failure");
    for (id, commits) in &group.told {
        assert!(committed.contains(id) == *commits, "guarantee 13: a client is told the wrong outcome");
    }
    for (moment, _) in group.shards.iter().flat_map(|shard| &shard.log) {
        let shards = group.shards.each_ref().map(|shard| shard.restored_to(*moment));
        Group { now: group.now, shards, ..Group::default() }.settle("by a Restore");
    }
    committed.len()
}

#[test]
fn a_transaction_across_shards_is_whole_or_absent_after_any_failure_and_at_any_moment() {
    let committed: usize = (0..1000).map(|seed| schedule(&mut Rng::with_seed(seed))).sum();
    assert!(committed > 2000, "only {committed} transactions have committed");
}
