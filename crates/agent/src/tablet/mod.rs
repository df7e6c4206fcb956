//! The agent's decisions. It passes every event to an [`AgentState`], and does what [`AgentState::next`] returns.
//!
//! Times are durations since the agent started, on a monotonic clock.

mod action;
mod backups;
mod consensus;
mod health;
mod maintenance;
mod poolers;
mod replication;
mod reporting;
#[cfg(test)]
mod tests;
mod upgrade;

use std::collections::BTreeMap;
use std::time::Duration;

use api::engine::Coordination;
use protocol::{Leadership, ShardRecord, TermHistory};

pub use self::action::{Action, Completion, Contents, Disk, EngineMember, Observation, Outcome, PeerStatus};
pub use self::backups::BackupTask;
pub use self::health::{DriverInputs, HealthCheck, LONGEST_BUSY, Space};

/// An answer older than this says nothing about its sender.
const FRESH: Duration = Duration::from_secs(2);
/// How long a silent engine is given before it is killed. A leader that can be replaced gets only `failover.delay`.
const HUNG: Duration = Duration::from_secs(20);
/// An engine that has run this long is no longer crash-looping.
const STABLE: Duration = Duration::from_secs(5);

/// Who the agent is and what its engine can do.
#[derive(Clone, Debug)]
pub struct Identity {
    pub name: String,
    pub pod_uid: String,
    pub incarnation: String,
    pub address: String,
    pub coordination: Coordination,
    /// Whether the engine's log, and its position in it, survive a crash.
    pub durable: bool,
}

/// A peer's last answer.
#[derive(Clone, Debug)]
struct PeerProbe {
    answer: PeerStatus,
    /// When the probe was sent. The answer is known to be no older than this.
    asked: Duration,
    /// Whether a later probe has gone unanswered.
    missed: bool,
}

/// The state of this agent process as the leader of one term.
#[derive(Clone, Debug, Default)]
struct LeaderState {
    term: u64,
    /// Whether the engine took writes at some point.
    promoted: bool,
    writable: bool,
    /// When and why it gave up.
    resigned: Option<(Duration, String)>,
    /// The epoch of the quorum that the engine uses, and since when.
    epoch: u64,
    epoch_since: Duration,
    /// The leader's position once the engine used that quorum.
    mark: Option<u64>,
    confirmed: u64,
    /// The record's freshness check for which the leader has prepared a handover.
    prepared: Option<u64>,
    /// Whether it has begun to prepare for its pod's shutdown.
    prepared_to_exit: bool,
    /// The record's freshness check for which the leader last stopped to hand over.
    handed_over: Option<u64>,
    /// When it stopped its engine for a handover that the others can complete without it.
    rests_since: Option<Duration>,
    /// The position that a handover's candidate has to reach, and when it was taken.
    target: Option<(u64, Duration)>,
}

/// All that an agent knows of its engine, its volume, its peers and the shard's record.
#[derive(Clone, Debug)]
pub struct AgentState {
    me: Identity,
    disk: Disk,
    has_data: bool,
    running: bool,
    record: Option<ShardRecord>,
    /// When the record or the role last changed; for a while after, everything is polled fast.
    last_changed: Duration,
    /// When the last read of the record that bypassed every cache was sent.
    api_read: Option<Duration>,
    probes: BTreeMap<String, PeerProbe>,
    /// The engine's last answer, and when it was asked.
    seen: Option<(Observation, Duration)>,
    /// When the first of the engine's unanswered observations began, and how many there have been.
    silence: Option<(Duration, u32)>,
    started: Duration,
    /// When the present term was recorded.
    fenced: Duration,
    leader_state: Option<LeaderState>,
    /// The term whose leader the engine receives from.
    following: Option<u64>,
    /// The term in which the end of the log was read, and that position if the engine knows it.
    final_position: Option<(u64, Option<u64>)>,
    /// The term to whose history the data is about to be rewound. Any other suspect data is cloned afresh.
    rewinding: Option<u64>,
    /// What has to be written to the volume now that an action has succeeded.
    to_save: Option<Disk>,
    must_kill: bool,
    terminating: Option<Duration>,
    failures: u32,
    retry_at: Duration,
    last_error: Option<String>,
    /// Since when changes of membership have been failing, and the last error.
    refused: Option<(Duration, String)>,
    doing: Option<Action>,
    watch: reporting::LeaderWatch,
    health: health::Health,
    poolers: poolers::Poolers,
    ended: Option<maintenance::Ended>,
    attempt: Option<upgrade::Attempt>,
    pub backups: backups::Backups,
    /// Digest of the settings in force.
    pub settings: String,
    /// Why the engine refused new settings or passwords.
    pub rejected: Option<String>,
    /// Why the engine did not answer when it was last asked.
    pub unanswered: Option<String>,
}

impl AgentState {
    pub fn new(me: Identity, disk: Disk, has_data: bool) -> Self {
        Self {
            me,
            // The saved record is enough to go on following while the API server is down.
            record: disk.record.clone(),
            disk,
            has_data,
            running: false,
            last_changed: Duration::ZERO,
            api_read: None,
            probes: BTreeMap::new(),
            seen: None,
            silence: None,
            started: Duration::ZERO,
            fenced: Duration::ZERO,
            leader_state: None,
            following: None,
            final_position: None,
            rewinding: None,
            to_save: None,
            must_kill: false,
            terminating: None,
            failures: 0,
            retry_at: Duration::ZERO,
            last_error: None,
            refused: None,
            doing: None,
            watch: reporting::LeaderWatch::default(),
            health: health::Health::default(),
            poolers: poolers::Poolers::default(),
            ended: None,
            attempt: None,
            backups: backups::Backups::default(),
            settings: String::new(),
            rejected: None,
            unanswered: None,
        }
    }

    fn is_consensus(&self) -> bool {
        self.me.coordination == Coordination::Consensus
    }

    /// `read` is when an uncached read was sent. `rebuilt` means that the record was recreated, with new serials.
    pub fn on_record(&mut self, record: ShardRecord, read: Option<Duration>, rebuilt: bool, now: Duration) {
        let record = record.through_parent();
        let known = if rebuilt { None } else { self.record.as_ref() };
        if known.is_some_and(|known| record.serial < known.serial) {
            return;
        }
        if read.is_some() {
            self.api_read = self.api_read.max(read);
            self.watch.reach_api(now);
        }
        if known != Some(&record) {
            if known.is_none_or(|known| known.leadership != record.leadership) {
                self.watch.begin(now);
            }
            (self.record, self.last_changed) = (Some(record), now);
        }
    }

    pub fn on_record_unavailable(&mut self) {
        self.watch.lose_api();
    }

    /// Takes in a peer's answer, or its silence.
    pub fn on_peer_answer(&mut self, name: &str, answer: Option<PeerStatus>, asked: Duration, now: Duration) {
        let Some(record) = &self.record else { return };
        // Addresses get reused, by other tablets and other shards.
        let answer = answer.filter(|answer| answer.name == name && answer.identity == record.identity_of(name));
        if record.leader() == Some(name) {
            let vouches =
                answer.as_ref().filter(|answer| answer.healthy && (self.is_consensus() || answer.term == record.term));
            self.watch.on_leader_answer(vouches.map(|answer| answer.flushed), asked, now);
        }
        match (answer, self.probes.get_mut(name)) {
            (_, Some(probe)) if probe.asked > asked => {}
            (Some(answer), _) => drop(self.probes.insert(name.into(), PeerProbe { answer, asked, missed: false })),
            (None, Some(probe)) => probe.missed = true,
            (None, None) => {}
        }
        self.review_positions();
    }

    /// Takes in the engine's answer, or its silence.
    pub fn observe(&mut self, observation: Option<Observation>, asked: Duration, now: Duration) {
        let Some(observation) = observation else {
            self.silence = Some(self.silence.map_or((asked, 1), |(since, count)| (since, count + 1)));
            return;
        };
        if (observation.writable || observation.streaming) && now >= self.started + STABLE {
            self.failures = 0;
        }
        if observation.writable || observation.streaming {
            if self.failures < 2 || now >= self.started + STABLE / 5 {
                self.last_error = None;
            }
            self.watch.flowing = now;
        }
        if observation.streaming {
            self.watch.received = Some(now);
        }
        if let Some((before, _)) = &self.seen {
            if observation.flushed > before.flushed {
                self.health.flushed_at = now;
            }
            if observation.applied > before.applied {
                self.watch.applied_at = Some(now);
            }
        }
        if self.seen.as_ref().is_none_or(|(seen, _)| seen.writable != observation.writable) {
            self.last_changed = now;
        }
        (self.seen, self.silence) = (Some((observation, asked)), None);
        self.review_positions();
    }

    fn review_positions(&mut self) {
        if let Some((seen, _)) = &self.seen {
            self.watch.on_applied(seen.applied);
        }
        self.confirm_quorum();
        self.place_maintenance();
    }

    /// The engine's process ended although nobody asked it to.
    pub fn engine_exited(&mut self, why: String, now: Duration) {
        self.resign(&format!("its engine exited: {why}"), now);
        self.set_running(false, now);
        self.fail(why, now);
    }

    pub fn terminate(&mut self, now: Duration) {
        self.terminating.get_or_insert(now);
        self.last_changed = now;
    }

    fn resign(&mut self, why: &str, now: Duration) {
        if let Some(leader_state) = &mut self.leader_state {
            leader_state.resigned.get_or_insert((now, why.into()));
        }
    }

    fn set_running(&mut self, running: bool, now: Duration) {
        if running && !self.running {
            self.started = now;
        }
        if !running {
            (self.seen, self.silence, self.following, self.must_kill) = (None, None, None, false);
            if !self.me.durable {
                self.final_position = None;
            }
            self.forget_health_check();
            if let Some(leader_state) = &mut self.leader_state {
                leader_state.writable = false;
                leader_state.promoted &= self.me.durable;
            }
        }
        self.running = running;
    }

    fn fail(&mut self, error: String, now: Duration) {
        // The first retry is at once: a leader's engine that was killed has an election to answer.
        self.retry_at =
            now + (Duration::from_millis(250) * ((1 << self.failures.min(6)) - 1)).min(Duration::from_secs(10));
        self.failures += 1;
        self.last_error = Some(error);
    }

    /// The next thing to do, if any. The agent reports back with [`AgentState::on_completion`].
    pub fn next(&mut self, now: Duration) -> Option<Action> {
        self.doing = self.decide(now);
        self.poolers.end_decision();
        if self.doing.is_some() {
            (self.health.acting_since, self.health.progress) = (now, None);
        }
        if self.doing.is_none() && now >= self.retry_at {
            self.refused = None;
        }
        self.doing.clone()
    }

    fn decide(&mut self, now: Duration) -> Option<Action> {
        if self.running && (self.must_kill || self.is_hung(now)) {
            if !self.must_kill {
                self.resign("its engine hung", now);
                let why = self.unanswered.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
                self.fail(format!("the engine stopped answering and was killed{why}"), now);
            }
            return Some(Action::Kill);
        }
        if self.must_stop_writes(now) {
            return Some(Action::Suspend);
        }
        if let Some(disk) = self.to_save.clone() {
            // A full volume fails every try at once.
            return (self.failures < 3 || now >= self.retry_at).then(|| Action::Save(Box::new(disk)));
        }
        let record = self.record.clone().filter(|record| self.foreign_data(record).is_none());
        if self
            .terminating
            .is_some_and(|since| record.as_ref().is_none_or(|record| !self.is_handing_over(record, since, now)))
        {
            return match &record {
                _ if !self.running => Some(Action::Exit),
                Some(record) => self.after_drain(Action::Stop, record, now),
                None => Some(Action::Stop),
            };
        }
        let record = record.filter(|_| !self.is_spare())?;
        if self.disk.identity != record.identity {
            let contents = if self.is_adopted(&record) { Contents::Consistent } else { Contents::Disposable };
            return self.save(Disk { identity: record.identity.clone(), contents, ..Disk::default() });
        }
        let action = if self.is_consensus() {
            self.decide_consensus(&record, now)
        } else {
            self.decide_replication(&record, now)
        };
        let urgent = |action: &Action| {
            matches!(action, Action::Demote | Action::Kill) || (matches!(action, Action::Save(_)) && self.failures < 3)
        };
        action.filter(|action| now >= self.retry_at || urgent(action))
    }

    fn save(&self, disk: Disk) -> Option<Action> {
        Some(Action::Save(Box::new(Disk { record: self.record.clone(), ..disk })))
    }

    /// Why the volume's data is not this shard's to use, if it is not.
    fn foreign_data(&self, record: &ShardRecord) -> Option<String> {
        if self.is_adopted(record) {
            let usable = self.has_data && (self.disk.identity.is_empty() || self.disk.contents == Contents::Consistent);
            return (!usable)
                .then(|| "the adopted volume has no whole copy of a database in data/; put one there".into());
        }
        let whose = if self.disk.identity.is_empty() { "that Shardwright did not make" } else { "of another shard" };
        (self.has_data && self.disk.identity != record.identity).then(|| {
            format!("its volume holds data {whose}; it is left untouched, so replace the tablet or the volume")
        })
    }

    fn is_adopted(&self, record: &ShardRecord) -> bool {
        record.adopted() == Some(&self.me.name) || self.has_unadopted_conversion(record)
    }

    fn is_consistent(&self) -> bool {
        self.has_data && self.disk.contents == Contents::Consistent
    }

    /// Clears the volume for a new copy. Whatever might hold writes that the leader lacks is set aside.
    fn make_room(&self) -> Option<Action> {
        match (self.running, self.has_data, self.disk.contents) {
            (true, ..) => Some(Action::Kill),
            (false, true, Contents::Disposable) => Some(Action::Discard),
            (false, true, Contents::Consistent | Contents::Suspect) => Some(Action::SetAside),
            (false, false, Contents::Disposable) => None,
            (false, false, _) => self.save(Disk {
                contents: Contents::Disposable,
                term_history: TermHistory::default(),
                member_id: None,
                ..self.disk.clone()
            }),
        }
    }

    fn is_bootstrap_member(&self, record: &ShardRecord) -> bool {
        matches!(&record.leadership, Leadership::Bootstrapping { bootstrap_member: Some(bootstrap_member) } if *bootstrap_member == self.me.name)
    }

    fn fresh_answer(&self, name: &str, now: Duration) -> Option<&PeerStatus> {
        self.probes.get(name).filter(|probe| now < probe.asked + FRESH).map(|probe| &probe.answer)
    }

    fn is_hung(&self, now: Duration) -> bool {
        let Some((record, (since, count))) = self.record.as_ref().zip(self.silence) else { return false };
        let replaceable =
            record.failover.enabled && record.quorums.last().is_some_and(|quorum| !quorum.members.is_empty());
        let delay = record.failover.delay.0;
        let patience = if self.is_writable() && replaceable { delay } else { delay.max(HUNG) };
        let idle_since = self.health.busy_at.unwrap_or(since).clamp(since, since + LONGEST_BUSY);
        // A consensus engine answers nobody until it has first seen a quorum.
        count > 1 && now >= idle_since + patience && (self.seen.is_some() || !self.is_consensus())
    }

    fn is_writable(&self) -> bool {
        self.leader_state.as_ref().is_some_and(|it| it.writable)
    }

    /// Whether the action under way should be dropped because something more pressing has come up.
    pub fn interrupts(&self, now: Duration) -> bool {
        let outdated = self.record.as_ref().is_some_and(|record| record.term > self.disk.term) && !self.is_consensus();
        match &self.doing {
            None => self.must_stop_writes(now),
            Some(
                Action::Save(_)
                | Action::Kill
                | Action::Suspend
                | Action::Stop
                | Action::Exit
                | Action::SetAside
                | Action::Discard,
            ) => false,
            Some(Action::Demote) => self.must_stop_writes(now),
            Some(Action::Promote { .. }) => {
                self.terminating.is_some() || !self.record.as_ref().is_some_and(|record| self.has_lease(record, now))
            }
            Some(Action::Clone { .. } | Action::Rewind { .. } | Action::StartFollowing { .. }) => {
                outdated || self.terminating.is_some()
            }
            Some(Action::Initialize { origin, .. }) => {
                // A correction of the spec must not wait for a restore that cannot succeed.
                self.terminating.is_some()
                    || origin.as_deref() != self.backup_config().and_then(|it| it.origin.as_ref())
            }
            Some(Action::Convert { .. } | Action::Link { .. } | Action::Join { .. } | Action::Rebuild) => {
                self.terminating.is_some()
            }
            Some(Action::Prepare) => {
                let pointless = match self.terminating {
                    Some(since) => now >= since + self.time_to_prepare(),
                    None => self.record.as_ref().is_none_or(|record| record.hand_over_to.is_none()),
                };
                pointless || self.must_stop_writes(now)
            }
            Some(_) => {
                self.must_stop_writes(now) || self.terminating.is_some_and(|since| now >= self.handover_deadline(since))
            }
        }
    }

    pub fn on_completion(&mut self, completion: Completion, now: Duration) {
        let Completion { result, running, has_data } = completion;
        let Some(action) = self.doing.take() else { return };
        if !matches!(action, Action::Save(_)) {
            self.rewinding = None;
        }
        (self.has_data, self.health.progress) = (has_data, None);
        self.set_running(running, now);
        if matches!(action, Action::Convert { .. } | Action::Link { .. }) {
            self.end_conversion(&result);
        }
        match result {
            Ok(outcome) => {
                self.refused = None;
                self.on_success(action, outcome, now)
            }
            // The engine refuses changes of membership until the time is right.
            Err(error) if action.is_advisory() => {
                let since = self.refused.take().map_or(now, |(since, _)| since);
                self.refused =
                    self.is_consensus().then(|| (since, format!("{} keeps failing: {error}", action.describe())));
                self.retry_at = now + Duration::from_millis(300);
            }
            Err(error) => {
                if action.leaves_engine_in_doubt() {
                    self.resign(&format!("it failed at {}", action.describe()), now);
                    self.must_kill = running;
                }
                self.fail(format!("{} failed: {error}", action.describe()), now);
            }
        }
    }

    fn on_success(&mut self, action: Action, outcome: Outcome, now: Duration) {
        let consistent = |term_history: &TermHistory| Disk {
            contents: Contents::Consistent,
            term_history: term_history.clone(),
            record: self.record.clone(),
            source: self.record.as_ref().and_then(|record| record.source.as_ref()).map_or(0, |source| source.serial),
            ..self.disk.clone()
        };
        match (action, outcome) {
            (Action::Save(disk), _) => {
                if disk.term > self.disk.term {
                    self.fenced = now;
                }
                (self.disk, self.to_save) = (*disk, None);
            }
            (action, _) if action.makes_data() => self.to_save = Some(consistent(&TermHistory::default())),
            (Action::Join { id, term_history, .. }, _) => {
                self.to_save = Some(Disk { member_id: Some(id), ..consistent(&term_history) })
            }
            (Action::Clone { term_history, term, .. } | Action::Rewind { term_history, term, .. }, _) => {
                self.to_save = Some(consistent(&term_history));
                if self.running {
                    self.start_following(term, now);
                }
            }
            (Action::Rebuild, _) => {
                self.to_save = Some(Disk { member_id: None, ..consistent(&self.disk.term_history) });
                self.health.copied = false;
            }
            (Action::Start { .. } | Action::StartFollowing { .. }, Outcome::NeedsReclone) => {
                self.to_save = Some(Disk { contents: Contents::Suspect, ..self.disk.clone() })
            }
            (Action::Follow { term, .. } | Action::StartFollowing { term, .. }, _) => self.start_following(term, now),
            (Action::ReadFinalPosition, Outcome::EndOfLog(end)) => {
                (self.final_position, self.following) = (Some((self.disk.term, end)), None)
            }
            // The leader has all of this tablet's data, so discard it to make room for the clone.
            (Action::CheckUpstream { .. }, Outcome::NeedsReclone) => {
                self.to_save = Some(Disk { contents: Contents::Disposable, ..self.disk.clone() })
            }
            (Action::CheckUpstream { .. }, _) => self.watch.flowing = now,
            (Action::SetAside | Action::Discard, _) => (self.final_position, self.health.copied) = (None, false),
            (
                Action::AddMember { .. }
                | Action::PromoteMember { .. }
                | Action::RemoveMember { .. }
                | Action::MoveLeader { .. },
                _,
            ) => {
                // Observe the membership again before the next change.
                self.seen.iter_mut().for_each(|(seen, _)| seen.members.clear());
                self.last_changed = now;
            }
            (action, _) => self.advance_leader_state(&action, now),
        }
    }

    fn start_following(&mut self, term: u64, now: Duration) {
        (self.following, self.final_position, self.seen) = (Some(term), None, None);
        (self.watch.flowing, self.last_changed) = (now, now);
    }
}
