//! The decisions of a pooler's agent: PgBouncer sends queries to the tablet that says it leads, and else holds them.
//!
//! The tablets keep writes safe, and nothing here is needed for that. Times are durations since the agent started.

use std::collections::BTreeMap;
use std::time::Duration;

use protocol::ShardRecord;
use protocol::pooler::{CALL_TIMEOUT, Call, LeaderStatus};

/// Time for Services and load balancers to stop sending new clients to a pod that is shutting down.
const LEAVING: Duration = Duration::from_secs(5);
/// A shutdown ends this long before the pod's grace period does.
const GRACE_MARGIN: Duration = Duration::from_secs(2);
/// If the recorded leader cannot be found for this long, the pooler reports it.
const MISSING: Duration = Duration::from_secs(20);
/// A leader that stops closes its connections. Those that are left this long after a successor took over are dead.
const STRANDED: Duration = Duration::from_millis(200);

/// Where queries should go.
#[derive(Clone, Debug, PartialEq)]
enum Route {
    To(String),
    /// The leader wants to stop. Open transactions go on, and new ones wait.
    Drain(u64),
    /// Nobody is known to lead, and queries wait.
    Hold,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Starts PgBouncer, paused.
    Start,
    Pause,
    /// Points PgBouncer at an address, and lets queries go on.
    Resume(String),
    /// Ends the queries that have waited this long for an earlier leader's answer.
    CutOff(Duration),
    /// Disconnects clients as soon as they wait, so that they go to another pooler.
    TurnAway,
    Exit,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Bouncer {
    #[default]
    Down,
    Paused,
    Serving(String),
}

#[derive(Clone, Debug, Default)]
pub struct PoolerState {
    name: String,
    grace_period: Duration,
    record: Option<ShardRecord>,
    /// Each tablet's last answer, with the address that gave it, and when.
    leader_statuses: BTreeMap<String, (LeaderStatus, String, Duration)>,
    bouncer: Bouncer,
    has_served: bool,
    paused_at: Duration,
    resumed_at: Duration,
    /// The address of each connection that a transaction has or waits for, as counted since the last action.
    busy: Option<Vec<String>>,
    /// Whether one of those transactions waits for another shard's leader.
    pub is_blocked: bool,
    /// Whether connections to an earlier leader may be left.
    has_moved: bool,
    retry_at: Duration,
    terminating: Option<Duration>,
    turns_away: bool,
}

impl PoolerState {
    pub fn new(name: &str, grace_period: Duration) -> Self {
        Self { name: name.into(), grace_period, ..Self::default() }
    }

    /// `rebuilt` means that the record was recreated, with new serials.
    pub fn on_record(&mut self, record: ShardRecord, rebuilt: bool) {
        if rebuilt || self.record.as_ref().is_none_or(|known| known.serial <= record.serial) {
            self.record = Some(record);
        }
    }

    /// Takes in a tablet's answer, or its silence.
    pub fn on_leader_status(
        &mut self,
        tablet: &str,
        address: &str,
        leader_status: Option<LeaderStatus>,
        now: Duration,
    ) {
        // Addresses get reused, by other tablets and other shards.
        match leader_status.filter(|it| it.name == tablet) {
            Some(leader_status) => _ = self.leader_statuses.insert(tablet.into(), (leader_status, address.into(), now)),
            None => _ = self.leader_statuses.remove(tablet),
        }
    }

    pub fn on_count(&mut self, busy: Vec<String>) {
        self.has_moved &= busy.iter().any(|address| self.bouncer != Bouncer::Serving(address.clone()));
        self.busy = Some(busy);
    }

    /// PgBouncer has ended, or was killed because it did not obey.
    pub fn on_exit(&mut self, now: Duration) {
        if self.bouncer == Bouncer::Down {
            self.retry_at = now + Duration::from_secs(2);
        }
        (self.bouncer, self.busy) = (Bouncer::Down, None);
    }

    pub fn on_done(&mut self, action: Action, now: Duration) {
        self.busy = None;
        match action {
            Action::Start | Action::Pause => (self.bouncer, self.paused_at) = (Bouncer::Paused, now),
            Action::Resume(address) => {
                (self.bouncer, self.resumed_at) = (Bouncer::Serving(address), now);
                (self.has_served, self.has_moved) = (true, true);
            }
            Action::CutOff(_) => self.has_moved = false,
            Action::TurnAway => self.turns_away = true,
            Action::Exit => {}
        }
    }

    pub fn terminate(&mut self, now: Duration) {
        self.terminating.get_or_insert(now);
    }

    fn route(&self, now: Duration) -> Route {
        let Some(record) = &self.record else { return Route::Hold };
        let answers = self.leader_statuses.values();
        let answers = answers
            .filter(|(leader_status, _, at)| leader_status.identity == record.identity && now < *at + CALL_TIMEOUT);
        // The record may be stale, so a later term than its own counts too.
        let leaders = answers.filter(|(leader_status, ..)| leader_status.leading && leader_status.term >= record.term);
        match leaders.max_by_key(|(leader_status, ..)| leader_status.term) {
            Some((LeaderStatus { drain: Some(drain), .. }, ..)) => Route::Drain(*drain),
            Some((_, address, _)) => Route::To(address.clone()),
            None => Route::Hold,
        }
    }

    fn has_left_service(&self, now: Duration) -> bool {
        self.terminating.is_some_and(|since| now >= since + LEAVING.min(self.grace_period / 2))
    }

    pub fn next(&self, now: Duration) -> Option<Action> {
        if let Some(since) = self.terminating {
            let is_done = self.has_left_service(now) && self.bouncer == Bouncer::Paused && self.open() == Some(0);
            let is_useless = self.bouncer == Bouncer::Down || self.record.as_ref().is_some_and(ShardRecord::was_split);
            if is_done || is_useless || now + GRACE_MARGIN >= since + self.grace_period {
                return Some(Action::Exit);
            }
        }
        let route = if self.has_left_service(now) { Route::Hold } else { self.route(now) };
        match (&self.bouncer, route) {
            (Bouncer::Down, _) => (now >= self.retry_at).then_some(Action::Start),
            (Bouncer::Paused, _) if self.has_left_service(now) => (!self.turns_away).then_some(Action::TurnAway),
            (Bouncer::Paused, Route::To(address)) => Some(Action::Resume(address)),
            (Bouncer::Paused, Route::Drain(_) | Route::Hold) => None,
            (Bouncer::Serving(present), Route::To(address)) if *present == address => {
                let is_stranded = self.has_moved && self.busy.is_some() && now >= self.resumed_at + STRANDED;
                is_stranded.then(|| Action::CutOff(now - self.paused_at))
            }
            (Bouncer::Serving(_), _) => Some(Action::Pause),
        }
    }

    fn open(&self) -> Option<u32> {
        self.busy.as_ref().map(|busy| busy.len() as u32)
    }

    /// Whether somebody is waiting for a count of PgBouncer's connections.
    pub fn wants_count(&self, now: Duration) -> bool {
        match self.bouncer {
            Bouncer::Down => false,
            // Even an expired answer counts: in a busy drain, the pooler hangs up with a new count before the reply.
            Bouncer::Paused => {
                self.has_left_service(now) || self.leader_statuses.values().any(|(it, ..)| it.drain.is_some())
            }
            Bouncer::Serving(_) => self.has_moved && now >= self.resumed_at + STRANDED,
        }
    }

    /// The tablets that may come to lead, with their addresses.
    pub fn tablets(&self) -> Vec<(String, String)> {
        let members = self.record.iter().flat_map(|record| &record.tablets).filter(|(_, member)| member.may_lead());
        members.filter_map(|(name, member)| Some((name.clone(), member.address.clone()?))).collect()
    }

    pub fn call(&self, tablet: &str) -> Call {
        let seen = self.leader_statuses.get(tablet).map(|(leader_status, ..)| leader_status.clone());
        let open = match self.bouncer {
            _ if seen.as_ref().is_none_or(|seen| seen.drain.is_none()) => None,
            Bouncer::Down => Some(0),
            Bouncer::Paused => self.open(),
            Bouncer::Serving(_) => None,
        };
        Call { pooler: self.name.clone(), seen, open, is_blocked: self.is_blocked && open.is_some() }
    }

    /// The address to which PgBouncer sends queries.
    pub fn leader(&self) -> Option<&str> {
        match &self.bouncer {
            Bouncer::Serving(address) => Some(address),
            Bouncer::Down | Bouncer::Paused => None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.bouncer != Bouncer::Down
    }

    pub fn is_paused(&self) -> bool {
        self.bouncer == Bouncer::Paused
    }

    /// Whether the record's watch may have stalled while clients wait. A split's child or a standby pauses for hours.
    pub fn needs_uncached_read(&self, now: Duration) -> bool {
        self.record.is_none()
            || (self.is_paused() && (CALL_TIMEOUT..MISSING).contains(&now.saturating_sub(self.paused_at)))
    }

    /// A pooler stays ready while nobody leads, so that new clients wait too. A new pooler must find the leader first.
    pub fn is_ready(&self) -> bool {
        let has_no_leader = self.record.as_ref().is_some_and(|record| record.leader().is_none());
        self.is_running() && self.terminating.is_none() && (self.has_served || has_no_leader)
    }

    /// The recorded leader, if clients have long been waiting for it.
    pub fn missed_leader(&self, now: Duration) -> Option<&str> {
        self.record.as_ref()?.leader().filter(|_| self.is_paused() && now >= self.paused_at + MISSING)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_is_counted_to_its_end_although_each_new_count_hangs_up_before_the_leader_answers() {
        let draining = LeaderStatus { name: "db-0".into(), leading: true, drain: Some(1), ..LeaderStatus::default() };
        let mut state = PoolerState::new("db-pooler-0", Duration::from_secs(30));
        state.on_record(ShardRecord::default(), false);
        state.on_done(Action::Start, Duration::ZERO);
        state.on_leader_status("db-0", "10.0.0.1", Some(draining), Duration::ZERO);
        assert!(state.wants_count(2 * CALL_TIMEOUT));

        state.on_leader_status("db-0", "10.0.0.1", None, 3 * CALL_TIMEOUT);
        assert!(!state.wants_count(3 * CALL_TIMEOUT));
    }
}
