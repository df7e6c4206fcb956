//! A tablet of a replication engine: it writes only under a lease, and follows only the term that it has recorded.

use std::time::Duration;

use protocol::{Divergence, LEASE, Leadership, Quorum, ShardRecord};

use super::{Action, AgentState, Contents, Disk, LeaderState};

/// How long a leader that is shutting down stays to answer the election.
const HANDOVER_DEADLINE: Duration = Duration::from_secs(8);
/// Deleting a pod changes its Services, and kube-proxy applies one change a second. The leader serves on for this long,
/// so that the move of the leader Service is not held up while writes are stopped.
const PROXY_CALM: Duration = Duration::from_millis(1200);
/// If no election follows a resignation, the operator is away and the leader carries on.
const RESUME_AFTER: Duration = Duration::from_secs(5);
/// An old leader's engine stays stopped this long, since starting and catching up would take CPU from its successor.
const REST: Duration = Duration::from_secs(1);
/// The same while there is no successor: the election or a switchover's Job may be waiting for the old leader.
const REST_WITHOUT_SUCCESSOR: Duration = Duration::from_millis(400);
/// A handover's candidate has to apply the leader's position within this time.
const HANDOVER_LAG: Duration = Duration::from_secs(1);
/// Time for every process of the engine to take in a new quorum.
const SETTLE: Duration = Duration::from_millis(200);
/// How long a starting follower waits to hear from its leader, before it starts the engine anyway.
const LEADER_TIMEOUT: Duration = Duration::from_secs(1);
const STRANDED_AFTER: Duration = Duration::from_secs(10);

impl LeaderState {
    fn use_quorum(&mut self, epoch: u64, since: Duration) {
        self.epoch = epoch;
        self.epoch_since = since;
        self.mark = None;
    }
}

impl AgentState {
    /// Whether the record names this very incarnation as leader.
    pub(super) fn is_named(&self, record: &ShardRecord) -> bool {
        let named = matches!(&record.leadership, Leadership::Led { leader, incarnation } if (leader, incarnation) == (&self.me.name, &self.me.incarnation));
        named && record.term >= self.disk.term
    }

    /// When the term was last confirmed by so many followers that any election would need one of them. `MAX` if no
    /// election can be held without this tablet.
    pub(super) fn confirmed_by_followers(&self, record: &ShardRecord) -> Option<Duration> {
        let quorum = record.quorums.last()?;
        let confirmations = quorum
            .members
            .iter()
            .filter_map(|member| self.probes.get(member))
            .filter(|probe| probe.answer.term <= record.term);
        let mut times: Vec<Duration> = confirmations.map(|probe| probe.asked).collect();
        times.sort();
        quorum.acks.checked_sub(1).map_or(Some(Duration::MAX), |others| times.into_iter().nth_back(others))
    }

    pub(super) fn is_overtaken(&self, record: &ShardRecord) -> bool {
        self.probes.values().any(|probe| probe.answer.term > record.term && probe.answer.identity == record.identity)
    }

    pub(super) fn has_lease(&self, record: &ShardRecord, now: Duration) -> bool {
        let confirmed = self.confirmed_by_followers(record).max(self.api_read);
        self.is_named(record)
            && !self.is_overtaken(record)
            && confirmed.is_some_and(|at| now < at.saturating_add(LEASE))
    }

    pub(super) fn must_stop_writes(&self, now: Duration) -> bool {
        let entitled = |(record, leader_state): (&ShardRecord, &LeaderState)| {
            leader_state.term == record.term && self.has_lease(record, now)
        };
        self.is_writable() && !self.record.as_ref().zip(self.leader_state.as_ref()).is_some_and(entitled)
    }

    /// Whether a tablet that is shutting down still has a part to play in choosing its successor.
    pub(super) fn is_handing_over(&self, record: &ShardRecord, since: Duration, now: Duration) -> bool {
        let staying = |name: &String| self.fresh_answer(name, now).is_some_and(|answer| !answer.terminating);
        let has_successor =
            record.failover.enabled && record.quorums.last().is_some_and(|quorum| quorum.members.iter().any(staying));
        has_successor
            && record.last_leader() == Some(&self.me.name)
            && (self.is_writable() || now < self.handover_deadline(since))
    }

    /// Counts from when writes ended, since stopping them takes as long as there are buffers to flush.
    pub(super) fn handover_deadline(&self, terminating: Duration) -> Duration {
        let resigned = self.leader_state.as_ref().and_then(|it| it.resigned.as_ref()).map(|(at, _)| *at);
        resigned.unwrap_or_default().max(terminating) + HANDOVER_DEADLINE
    }

    pub(super) fn decide_replication(&mut self, record: &ShardRecord, now: Duration) -> Option<Action> {
        if record.term > self.disk.term {
            return self.save(Disk { term: record.term, ..self.disk.clone() });
        }
        if self.is_converting(record) {
            return self.convert(record);
        }
        if let Some(term_history) = self.history_of_conversion(record) {
            return self.save(Disk { term_history, ..self.disk.clone() });
        }
        if self.is_resting(record, now) {
            return None;
        }
        match &record.leadership {
            Leadership::Bootstrapping { .. } if record.follows_server() => self.follow_server(record),
            Leadership::Bootstrapping { .. } if !self.is_bootstrap_member(record) => None,
            Leadership::Bootstrapping { .. } if !self.is_consistent() => {
                self.make_room().or(Some(Action::initialize(record)))
            }
            Leadership::Bootstrapping { .. } => self.read_final_position(),
            // A stale record, or one that was rebuilt and has yet to catch up.
            _ if record.term < self.disk.term => None,
            Leadership::Led { .. } if self.is_named(record) => self.lead(record, now),
            Leadership::Led { leader, .. } if *leader != self.me.name => self.follow(record, leader, now),
            Leadership::Led { .. } | Leadership::Electing { .. } => {
                self.is_consistent().then(|| self.read_final_position()).flatten()
            }
        }
    }

    /// The next action towards a running engine that follows nobody and knows where its log ends.
    pub(super) fn read_final_position(&self) -> Option<Action> {
        if !self.running {
            return Some(self.start());
        }
        self.final_position.is_none_or(|(term, _)| term != self.disk.term).then_some(Action::ReadFinalPosition)
    }

    pub(super) fn start(&self) -> Action {
        let adopted = self.record.as_ref().is_some_and(|record| record.adopted() == Some(&self.me.name));
        Action::Start {
            led: adopted || self.disk.term_history.0.last().is_some_and(|fork| fork.leader == self.me.name),
        }
    }

    fn lead(&mut self, record: &ShardRecord, now: Duration) -> Option<Action> {
        let (term, quorum) = (record.term, record.quorums.last()?.clone());
        if self.leader_state.as_ref().is_none_or(|it| it.term != term) {
            self.leader_state = Some(LeaderState { term, ..LeaderState::default() });
        }
        let leader_state = self.leader_state.clone()?;
        if leader_state.writable {
            if let Some(since) = self.terminating {
                if now < since + PROXY_CALM.min(self.time_to_prepare()) {
                    return None;
                }
                if leader_state.prepared_to_exit || now >= since + self.time_to_prepare() {
                    return self.after_drain(Action::Demote, record, now);
                }
                self.leader_state.as_mut()?.prepared_to_exit = true;
                return Some(Action::Prepare);
            }
            if leader_state.epoch != quorum.epoch {
                return Some(Action::SetQuorum { term, quorum });
            }
            return self.hand_over(record, now);
        }
        // The log that was voted on has to be the one that is promoted.
        if self.terminating.is_some()
            || (!leader_state.promoted && (self.final_position.is_none() || !self.is_consistent()))
        {
            self.resign(if self.terminating.is_some() { "its pod is shutting down" } else { "its engine exited" }, now);
            return None;
        }
        let free = leader_state
            .resigned
            .as_ref()
            .is_none_or(|(since, _)| leader_state.promoted && now >= *since + RESUME_AFTER);
        if !free || !self.has_lease(record, now) {
            return None;
        }
        if self.disk.term_history != record.term_history {
            return self.save(Disk { term_history: record.term_history.clone(), ..self.disk.clone() });
        }
        Some(if self.running || leader_state.promoted {
            Action::Promote { term, quorum, resume: leader_state.promoted }
        } else {
            self.start()
        })
    }

    /// Stops only once every successor has shown that it applies what the leader writes.
    fn hand_over(&mut self, record: &ShardRecord, now: Duration) -> Option<Action> {
        let applied_by = |successor: &String| {
            let answer = self.fresh_answer(successor, now);
            answer.filter(|answer| answer.history == record.term && !answer.terminating).map(|answer| answer.applied)
        };
        // A successor that has not answered makes this `None`.
        let applied = record.successors().into_iter().map(applied_by).min()?;
        let (position, leader_state) = (self.seen.as_ref().map(|(seen, _)| seen.flushed), self.leader_state.as_mut()?);
        // The leader resumed because no election came. Stopping again would only keep the shard down with the operator.
        if leader_state.handed_over == Some(record.freshness_check) {
            return None;
        }
        if leader_state.prepared != Some(record.freshness_check) {
            return Some(Action::Prepare);
        }
        leader_state.target = leader_state
            .target
            .filter(|(_, taken)| now < *taken + HANDOVER_LAG)
            .or(position.map(|position| (position, now)));
        // A drain does not begin while a successor lags, but one that has begun goes on.
        let has_caught_up = applied? >= leader_state.target?.0;
        if has_caught_up || self.poolers.is_draining() { self.after_drain(Action::Demote, record, now) } else { None }
    }

    /// Whether the others can elect a leader among themselves, and acknowledge its commits.
    fn is_dispensable(&self, now: Duration) -> bool {
        let Some(ShardRecord { quorums, term, .. }) = &self.record else { return false };
        let [quorum] = &quorums[..] else { return false };
        let follows = |name: &String| {
            let answer = self.fresh_answer(name, now);
            answer.is_some_and(|answer| answer.history == *term && !answer.unready && !answer.terminating)
        };
        quorum.sync && (1..quorum.members.len()).contains(&quorum.acks) && quorum.members.iter().all(follows)
    }

    fn is_resting(&self, record: &ShardRecord, now: Duration) -> bool {
        let has_successor = record.leader().is_some_and(|leader| leader != self.me.name);
        let rest = if has_successor { REST } else { REST_WITHOUT_SUCCESSOR };
        self.leader_state.as_ref().and_then(|it| it.rests_since).is_some_and(|it| now < it + rest)
    }

    pub(super) fn advance_leader_state(&mut self, action: &Action, now: Duration) {
        let rests = *action == Action::Demote && !self.running && self.is_dispensable(now);
        let (freshness_check, terminating) =
            (self.record.as_ref().map(|record| record.freshness_check), self.terminating.is_some());
        let Some(leader_state) = &mut self.leader_state else { return };
        match action {
            Action::Promote { quorum, .. } => {
                leader_state.promoted = true;
                leader_state.writable = self.running;
                leader_state.resigned = None;
                leader_state.prepared = None;
                leader_state.use_quorum(quorum.epoch, now);
                self.poolers.cut = None;
                self.final_position = None;
                self.seen = None;
                self.last_changed = now;
            }
            Action::SetQuorum { quorum, .. } => leader_state.use_quorum(quorum.epoch, now + SETTLE),
            Action::Prepare => {
                leader_state.prepared = freshness_check;
                leader_state.target = None;
                self.seen = None;
                self.last_changed = now;
            }
            Action::Suspend => {
                leader_state.writable = false;
                self.seen = None;
            }
            Action::Demote => {
                leader_state.writable = false;
                leader_state.handed_over = freshness_check;
                leader_state.rests_since = rests.then_some(now);
                self.seen = None;
                self.last_changed = now;
                self.resign(if terminating { "its pod is shutting down" } else { "it was asked to hand over" }, now);
            }
            _ => {}
        }
    }

    /// The engine's quorum is confirmed once enough of its members hold everything acknowledged before it.
    pub(super) fn confirm_quorum(&mut self) {
        let Some((record, leader_state)) =
            self.record.as_ref().zip(self.leader_state.as_mut().filter(|it| it.writable))
        else {
            return;
        };
        let Some(quorum) = record.quorums.iter().find(|quorum| quorum.epoch == leader_state.epoch) else { return };
        let position =
            self.seen.as_ref().filter(|(_, asked)| *asked >= leader_state.epoch_since).map(|(seen, _)| seen.flushed);
        leader_state.mark = leader_state.mark.or(position);
        let Some(mark) = leader_state.mark else { return };
        let term = leader_state.term;
        if (!quorum.sync || self.holders_of(mark, quorum, term) >= quorum.acks)
            && let Some(leader_state) = &mut self.leader_state
        {
            leader_state.confirmed = leader_state.epoch;
        }
    }

    /// How many of a quorum's members have a term's log up to `position`.
    pub(super) fn holders_of(&self, position: u64, quorum: &Quorum, term: u64) -> usize {
        let answers = quorum.members.iter().filter_map(|member| self.probes.get(member)).map(|probe| &probe.answer);
        answers.filter(|answer| answer.history == term && answer.flushed >= position).count()
    }

    /// Follows the server in `importFrom`. The driver knows its address; it has no agent, and nothing is rewound.
    fn follow_server(&self, record: &ShardRecord) -> Option<Action> {
        let (address, term, term_history) = (String::new(), record.term, record.term_history.clone());
        if !self.is_consistent() {
            self.make_room().or(Some(Action::Clone { address, term, term_history }))
        } else if self.disk.term_history != term_history {
            self.save(Disk { term_history, ..self.disk.clone() })
        } else if !self.running {
            Some(Action::StartFollowing { address, term })
        } else {
            (self.following != Some(term)).then_some(Action::Follow { address, term })
        }
    }

    fn follow(&mut self, record: &ShardRecord, leader: &str, now: Duration) -> Option<Action> {
        let (term, term_history) = (record.term, record.term_history.clone());
        let leading = self.fresh_answer(leader, now).is_some_and(|answer| answer.leading && answer.term == term);
        let address = if leading { record.tablets.get(leader).and_then(|member| member.address.clone()) } else { None };
        let suspect = Disk { contents: Contents::Suspect, ..self.disk.clone() };
        if !self.is_consistent() {
            // No data is discarded until there is a leader to copy it from again.
            let address = address?;
            return match self.rewinding {
                Some(rewinding) if rewinding == term => Some(Action::Rewind { address, term, term_history }),
                _ => self.make_room().or(Some(Action::Clone { address, term, term_history })),
            };
        }
        if self.following == Some(term) {
            if self.seen.as_ref().is_some_and(|(seen, _)| seen.writable) {
                // Somebody promoted it behind the agent's back.
                self.must_kill = true;
                return self.save(suspect);
            }
            let address = address?;
            return (now >= self.watch.flowing + STRANDED_AFTER).then_some(Action::CheckUpstream { address });
        }
        if !self.running
            && self.disk.term_history == term_history
            && (address.is_some() || now < self.watch.began + LEADER_TIMEOUT)
        {
            return address.map(|address| Action::StartFollowing { address, term });
        }
        if let Some(step) = self.read_final_position() {
            return Some(step);
        }
        let address = address?;
        match record.term_history.divergence_of(&self.disk.term_history, self.final_position?.1) {
            Divergence::Prefix if self.disk.term_history == term_history => Some(Action::Follow { address, term }),
            Divergence::Prefix => self.save(Disk { term_history, ..self.disk.clone() }),
            divergence @ (Divergence::Diverged | Divergence::Unrelated) => {
                self.rewinding = (divergence == Divergence::Diverged).then_some(term);
                self.save(suspect)
            }
        }
    }
}
