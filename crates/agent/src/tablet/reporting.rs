//! A tablet's report to the operator, its answers to peers, and which peers it probes how often.

use std::time::Duration;

use protocol::{LEASE, Lag, Leadership, Position, Report, Role, ShardRecord};

use super::{AgentState, FRESH, PeerStatus};

/// A follower is in sync if it has applied what the leader held this long ago.
const IN_SYNC: Duration = Duration::from_secs(10);
/// A busy machine misses an answer now and then, and that must not show in status. Elections do not wait for these.
const UNREACHABLE: Duration = Duration::from_secs(6);
const MISSED_ANSWERS: u32 = 5;
const RECONNECT: Duration = Duration::from_millis(1500);
/// After this much silence, the agent reads the record from the API server, in case its watch has stalled.
const SUSPICIOUS_SILENCE: Duration = Duration::from_millis(800);
/// The time that a leader gets to act on a lease that has run out.
const LEASE_MARGIN: Duration = Duration::from_millis(500);
/// A consensus engine refuses to promote a learner until it has caught up.
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(120);
const LONG_INTERVAL: Duration = Duration::from_millis(500);
const SHORT_INTERVAL: Duration = Duration::from_millis(200);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(15);
const HURRY: Duration = Duration::from_millis(1500);

/// A follower's watch on its leader.
#[derive(Clone, Debug, Default)]
pub struct LeaderWatch {
    /// When the leader last answered that it was healthy.
    vouched: Duration,
    /// Whether a probe failed at a time when the API server answered, so that the fault is not this tablet's own link.
    doubted: bool,
    /// Since when, in the leader's present silence, the API server has answered.
    api_since: Option<Duration>,
    /// A position of the leader's that has yet to be applied here, and when it was asked for.
    target: Option<(u64, Duration)>,
    pub caught_up: Option<Duration>,
    /// Where the engine was when it was last in sync or first seen, and the leader's latest position.
    behind_from: Option<u64>,
    leaders_position: u64,
    /// When the engine was last seen to apply more.
    pub applied_at: Option<Duration>,
    /// When the engine was last seen to receive.
    pub received: Option<Duration>,
    /// When the engine was last seen to receive, or the wait for that was restarted.
    pub flowing: Duration,
    /// When the present leadership was first heard of.
    pub began: Duration,
}

impl LeaderWatch {
    pub fn begin(&mut self, now: Duration) {
        *self = Self { vouched: now, flowing: now, began: now, ..Self::default() };
    }

    pub fn reach_api(&mut self, now: Duration) {
        self.api_since.get_or_insert(now);
    }

    pub fn lose_api(&mut self) {
        (self.doubted, self.api_since) = (false, None);
    }

    pub fn on_leader_answer(&mut self, position: Option<u64>, asked: Duration, now: Duration) {
        match position {
            Some(position) => {
                (self.vouched, self.doubted, self.api_since) = (now, false, None);
                self.leaders_position = position;
                self.target = self.target.filter(|(_, at)| now < *at + IN_SYNC).or(Some((position, asked)));
            }
            None => self.doubted |= self.api_since.is_some_and(|since| since <= asked),
        }
    }

    pub fn on_applied(&mut self, applied: u64) {
        if let Some((_, at)) = self.target.take_if(|(position, _)| applied >= *position) {
            (self.caught_up, self.behind_from) = (Some(at), None);
        }
        self.behind_from.get_or_insert(applied);
    }
}

impl AgentState {
    pub(super) fn is_leading(&self) -> bool {
        if self.is_consensus() {
            (self.silence.is_none_or(|(_, count)| count < MISSED_ANSWERS) || self.is_busy())
                && self.seen.as_ref().is_some_and(|(seen, _)| seen.writable)
        } else {
            self.is_writable()
        }
    }

    /// Whether the engine answers and holds the shard's data, whatever its role.
    pub fn is_ready(&self) -> bool {
        let responsive = self.silence.is_none() || self.is_busy();
        self.running && self.is_consistent() && responsive && (self.seen.is_some() || !self.is_consensus())
    }

    /// Whether the engine can be asked for more than its state, without delaying a change of leader.
    pub fn is_calm(&self, now: Duration) -> bool {
        self.is_ready() && self.silence.is_none() && self.pace(now) > SHORTEST_INTERVAL
    }

    /// Whether a commit may wait for this tablet. It matters to engines whose leader counts whoever acknowledges.
    pub fn acknowledges(&self) -> bool {
        let quorum = self.record.as_ref().and_then(|record| record.quorums.last());
        quorum.is_some_and(|quorum| quorum.sync && quorum.members.contains(&self.me.name))
    }

    /// How long to wait before asking the engine and the peers again.
    pub fn pace(&self, now: Duration) -> Duration {
        if self.poolers.is_draining() {
            return SHORTEST_INTERVAL;
        }
        if now >= self.last_changed + HURRY {
            return LONG_INTERVAL;
        }
        match &self.record {
            Some(record) if !self.is_consensus() && self.is_awaited(record) => SHORTEST_INTERVAL,
            Some(_) => SHORT_INTERVAL,
            None => LONG_INTERVAL,
        }
    }

    /// How long an answer may take before it counts as missing, so that a short `failover.delay` is kept.
    pub fn answer_patience(&self) -> Option<Duration> {
        self.record.as_ref().map(|record| record.failover.delay.0 / 3)
    }

    /// Notes that a probe is overdue, although its answer may still come.
    pub fn on_overdue_answer(&mut self, name: &str, asked: Duration, now: Duration) {
        if self.record.as_ref().is_some_and(|record| record.leader() == Some(name)) {
            self.watch.on_leader_answer(None, asked, now);
        }
    }

    /// Whether clients' writes may be waiting for this tablet's next step in a change of leader.
    fn is_awaited(&self, record: &ShardRecord) -> bool {
        match record.leader() {
            Some(leader) if leader == self.me.name => !self.is_writable() || record.hand_over_to.is_some(),
            Some(_) => {
                (self.is_consistent() && self.following != Some(record.term))
                    || record.hand_over_to.as_ref() == Some(&self.me.name)
            }
            None => false,
        }
    }

    /// The peers to probe, with their addresses: the leader asks all, the others ask the leader.
    pub fn peers(&self) -> Vec<(String, String)> {
        let Some(record) = &self.record else { return Vec::new() };
        let asks_all = self.is_leading() || record.last_leader() == Some(&self.me.name);
        let watches = |name: &str| asks_all || record.leader() == Some(name) || self.awaits_conversion_by(record, name);
        let peers = record.tablets.iter().filter(|(name, _)| **name != self.me.name && watches(name));
        let targets = record.targets().filter(|_| self.is_leading() && record.is_stopping_for_split());
        let all = peers.map(|(name, peer)| (name, &peer.address)).chain(targets.map(|(name, it)| (name, &it.address)));
        all.filter_map(|(name, address)| Some((name.clone(), address.clone()?))).collect()
    }

    /// Whether to read the record afresh rather than trust the watch, which may have stalled.
    pub fn needs_uncached_read(&self, now: Duration) -> bool {
        let Some(record) = &self.record else { return true };
        let stale = |at: Duration| now >= at.saturating_add(SUSPICIOUS_SILENCE);
        match record.leader() {
            _ if self.is_consensus() => self.unexpected_members(record).next().is_some(),
            _ if record.follows_server() => false,
            _ if self.is_overtaken(record) => true,
            Some(leader) if leader == self.me.name => {
                !self.is_writable() || self.confirmed_by_followers(record).is_none_or(stale)
            }
            _ => stale(self.watch.vouched),
        }
    }

    pub fn answer(&self, now: Duration) -> PeerStatus {
        let seen = self.seen.as_ref().map(|(seen, _)| seen.clone()).unwrap_or_default();
        let about_to_lead = |record: &ShardRecord| {
            self.is_named(record)
                && self.leader_state.as_ref().is_none_or(|leader_state| {
                    leader_state.term < record.term || (!leader_state.promoted && leader_state.resigned.is_none())
                })
        };
        // Until it follows, its positions may belong to another history.
        let placed = self.is_consistent()
            && (self.is_consensus() || self.is_leading() || self.following == Some(self.disk.term));
        PeerStatus {
            name: self.me.name.clone(),
            identity: self.disk.identity.clone(),
            term: self.disk.term,
            // A leader on a hung disk can neither stop cleanly nor store a term, so its followers must replace it.
            healthy: (self.is_leading() || self.record.as_ref().is_some_and(about_to_lead))
                && !self.is_volume_hung(now),
            leading: self.is_leading(),
            terminating: self.terminating.is_some(),
            whole: self.is_consistent(),
            unready: !self.is_ready(),
            history: if placed { self.disk.term_history.last_term() } else { 0 },
            flushed: seen.flushed,
            applied: seen.applied,
            members: seen.members,
            lost_member: self.record.as_ref().and_then(|record| self.lost_member(record, now)),
            in_sync: self.lag(now) == Lag::InSync,
            replication_info: self.replication_info(now),
        }
    }

    /// `None` until the agent has a record.
    pub fn report(&self, now: Duration) -> Option<Report> {
        let record = self.record.as_ref()?;
        let seen = self.seen.as_ref().map(|(seen, _)| seen);
        let leading = self.is_leading();
        let follows = !leading
            && self.is_consistent()
            && if self.is_consensus() { seen.is_some() } else { self.following == Some(record.term) };
        let leader_state = self.leader_state.as_ref().filter(|it| it.term == self.disk.term);
        let position = self.position(record);
        let is_unreachable = |name: &&String| {
            let is_awaited = self.awaits_conversion_by(record, name);
            let heard = self.probes.get(*name).map_or(Duration::ZERO, |probe| probe.asked).max(self.watch.began);
            let patience = record.failover.delay.0.max(if is_awaited { FRESH } else { UNREACHABLE });
            (leading || is_awaited) && now >= heard + patience
        };
        let mut peers = self.peers();
        peers.retain(|(name, _)| record.tablets.contains_key(name));
        Some(Report {
            pod_uid: self.me.pod_uid.clone(),
            incarnation: self.me.incarnation.clone(),
            address: self.me.address.clone(),
            term: if self.is_consensus() { seen.map_or(0, |seen| seen.term) } else { self.disk.term },
            freshness_check: record.freshness_check,
            role: if leading {
                Role::Leader
            } else if follows {
                Role::Follower
            } else {
                Role::None
            },
            lag: if follows { self.lag(now) } else { Lag::Detached },
            settings: self.settings.clone(),
            empty: !self.has_data && self.doing.is_none(),
            // Only once writes have really stopped.
            resigned: leader_state
                .filter(|it| !it.writable)
                .and_then(|it| it.resigned.as_ref())
                .map(|(_, why)| why.clone()),
            terminating: self.terminating.is_some(),
            suspects: self.suspects(record, now),
            term_history: position.map(|_| self.disk.term_history.clone()).unwrap_or_default(),
            waited: position.is_some() && now >= self.fenced + LEASE + LEASE_MARGIN,
            position,
            quorum: leader_state.map_or(0, |leader_state| leader_state.confirmed),
            unreachable: peers.iter().map(|(name, _)| name).filter(is_unreachable).cloned().collect(),
            members: seen.iter().flat_map(|seen| &seen.members).map(|member| member.tablet.clone()).collect(),
            member_id: self.disk.member_id.clone(),
            activity: self.activity(now),
            problem: self
                .foreign_data(record)
                .or_else(|| self.repeated_error())
                .or_else(|| self.long_silence(now))
                .or(self.refused.clone().filter(|(since, _)| now >= *since + MEMBERSHIP_TIMEOUT).map(|(_, why)| why)),
            rejected: self.rejected.clone(),
            status: self.status(record, now),
        })
    }

    /// The last error, unless it was the first or the next try is making progress.
    fn repeated_error(&self) -> Option<String> {
        if self.failures > 1 && self.health.progress.is_none() { self.last_error.clone() } else { None }
    }

    /// A consensus engine that has never answered is not killed, so only this would show that its probe is broken.
    fn long_silence(&self, now: Duration) -> Option<String> {
        let long = !self.is_busy() && self.silence.is_some_and(|(since, _)| now >= since + 2 * super::HUNG);
        let why = self.unanswered.as_ref()?;
        long.then(|| format!("the engine does not answer: {why}"))
    }

    fn suspects(&self, record: &ShardRecord, now: Duration) -> bool {
        let led_by_another =
            record.leader().is_some_and(|leader| leader != self.me.name) && record.term == self.disk.term;
        !self.is_consensus()
            && led_by_another
            && self.watch.doubted
            && now >= self.watch.vouched + record.failover.delay.0
    }

    /// The age of the newest leader position that this follower has applied.
    pub fn staleness(&self, now: Duration) -> Option<Duration> {
        let followed = self.record.as_ref()?.leader()? != self.me.name;
        followed.then(|| now.saturating_sub(self.watch.caught_up.unwrap_or(self.watch.began)))
    }

    /// How much of the leader's log, as last heard of, this follower has yet to apply.
    pub fn distance_to_leader(&self) -> Option<u64> {
        self.record.as_ref()?.leader().filter(|leader| *leader != self.me.name)?;
        Some(self.watch.leaders_position.saturating_sub(self.seen.as_ref()?.0.applied))
    }

    /// How far a follower that is behind, but applies its log, has got; in steps of five percent.
    pub(super) fn catching_up(&self, now: Duration) -> Option<u64> {
        let applying = self.watch.applied_at.is_some_and(|at| now < at + IN_SYNC / 2);
        if !applying || self.staleness(now)? < IN_SYNC {
            return None;
        }
        let (from, applied) = (self.watch.behind_from?, self.seen.as_ref()?.0.applied);
        let twentieths = applied
            .saturating_sub(from)
            .saturating_mul(20)
            .checked_div(self.watch.leaders_position.checked_sub(from)?)?;
        Some(twentieths.min(19) * 5)
    }

    fn lag(&self, now: Duration) -> Lag {
        let streaming = self.seen.as_ref().is_some_and(|(seen, _)| seen.streaming)
            && self.silence.is_none_or(|(_, count)| count < MISSED_ANSWERS);
        // A stopped leader is replaced within this time, and reporting the lost stream would only slow that down.
        let just_lost = self.watch.received.is_some_and(|at| now < at + RECONNECT);
        match self.watch.caught_up {
            Some(at) if now < at + IN_SYNC && (streaming || just_lost) => Lag::InSync,
            _ if streaming => Lag::Lagging,
            _ => Lag::Detached,
        }
    }

    fn position(&self, record: &ShardRecord) -> Option<Position> {
        if self.is_consensus() {
            return (self.is_bootstrap_member(record) && self.is_consistent() && self.is_leading())
                .then(Position::default);
        }
        let asked = matches!(record.leadership, Leadership::Electing { .. }) || self.is_bootstrap_member(record);
        let (_, end) =
            self.final_position.filter(|(term, _)| asked && *term == self.disk.term && self.is_consistent())?;
        Some(end.map_or_else(Position::default, |offset| Position {
            exact: true,
            term: self.disk.term_history.term_at(offset),
            offset,
        }))
    }
}
