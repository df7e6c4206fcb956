//! The leader's half of a pause: before it stops of its own accord, it has the poolers finish their transactions.
//!
//! Poolers call it directly, so a pause needs neither the operator nor the API server, and cannot outlast them.

use std::collections::BTreeMap;
use std::time::Duration;

use protocol::ShardRecord;
use protocol::pooler::{CALL_TIMEOUT, CALL_WAIT, Call, LeaderStatus};

use super::{Action, AgentState};

/// A pooler that has not called for this long has paused by itself, or is gone.
const SILENT: Duration = CALL_WAIT.saturating_add(CALL_TIMEOUT);
/// Anybody who reaches the agent can call. This leaves room for every pooler during a rollout.
const MAX_CALLERS: usize = 64;
/// If the agent is too busy to act on a drain that has timed out, poolers go on after this long.
const DRAIN_MARGIN: Duration = Duration::from_secs(1);
/// How long a leader goes on giving way to other shards' changes of leader.
const PATIENCE: Duration = Duration::from_secs(30);
/// The least time between two drains, when the first has given way.
const BACK_OFF: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default)]
pub struct Poolers {
    /// Each pooler's last call, and when it came.
    calls: BTreeMap<String, (Call, Duration)>,
    /// When the present drain began. It lasts only while every decision asks for it.
    drain: Option<Duration>,
    /// When the first drain gave way, and when the next may begin.
    gave_way: Option<(Duration, Duration)>,
    is_asked_for: bool,
    /// How many transactions were open when the last drain ended.
    pub cut: Option<u32>,
}

impl Poolers {
    pub fn is_draining(&self) -> bool {
        self.drain.is_some()
    }

    pub fn end_decision(&mut self) {
        if !std::mem::take(&mut self.is_asked_for) {
            (self.drain, self.gave_way) = (None, None);
        }
    }

    /// Returns whether the drain is over. One that waits for a transaction which waits for another shard would time
    /// out and fail that transaction. So it lets the clients go on, and begins again a little later.
    fn drain(&mut self, timeout: Duration, has_time: bool, now: Duration) -> bool {
        self.is_asked_for = true;
        if has_time && self.gave_way.is_some_and(|(_, next)| now < next) {
            return false;
        }
        let began = *self.drain.get_or_insert(now);
        let has_paused = |call: &&Call| call.seen.as_ref().is_some_and(|seen| seen.drain == Some(drain_id(began)));
        let calls = self.calls.values().filter(|(_, at)| now < *at + SILENT);
        let calls: Vec<Option<&Call>> = calls.map(|(call, _)| Some(call).filter(has_paused)).collect();
        let first = self.gave_way.map_or(now, |(first, _)| first);
        if has_time && now < first + PATIENCE && calls.iter().flatten().any(|call| call.is_blocked) {
            // Two leaders that have given way to each other must not begin together again.
            let jitter = Duration::from_millis((now.subsec_micros() % 1000).into());
            (self.drain, self.gave_way) = (None, Some((first, now + BACK_OFF + jitter)));
            return false;
        }
        let open = || calls.iter().map(|call| call.and_then(|call| call.open));
        if has_time && now < began + timeout && open().any(|count| count != Some(0)) {
            return false;
        }
        self.cut = Some(open().flatten().fold(0, u32::saturating_add));
        true
    }
}

fn drain_id(began: Duration) -> u64 {
    began.as_millis() as u64
}

impl AgentState {
    /// Returns whether the call may change a decision.
    pub fn on_pooler_call(&mut self, call: Call, now: Duration) -> bool {
        let calls = &mut self.poolers.calls;
        calls.retain(|_, (_, at)| now < *at + SILENT);
        if calls.len() < MAX_CALLERS || calls.contains_key(&call.pooler) {
            calls.insert(call.pooler.clone(), (call, now));
        }
        self.poolers.is_draining()
    }

    pub fn leader_status(&self, now: Duration) -> LeaderStatus {
        let is_stopping = matches!(self.doing, Some(Action::Demote | Action::Suspend | Action::Stop | Action::Kill));
        let timeout = self.record.as_ref().and_then(|record| record.drain_timeout);
        let drain = self.poolers.drain.zip(timeout).filter(|(began, timeout)| now < *began + timeout.0 + DRAIN_MARGIN);
        LeaderStatus {
            name: self.me.name.clone(),
            identity: self.disk.identity.clone(),
            term: self.disk.term,
            leading: self.is_writable() && !is_stopping && !self.must_stop_writes(now) && !self.is_volume_hung(now),
            drain: drain.map(|(began, _)| drain_id(began)),
        }
    }

    /// Asks the poolers to pause. Returns `stop` once none has a transaction open, or the drain has timed out.
    pub(super) fn after_drain(&mut self, stop: Action, record: &ShardRecord, now: Duration) -> Option<Action> {
        let Some(timeout) = record.drain_timeout.filter(|_| self.is_writable()) else { return Some(stop) };
        let has_time = !self.is_short_of_grace(now);
        self.poolers.drain(timeout.0, has_time, now).then_some(stop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_gives_way_to_a_transaction_that_waits_for_another_shard_but_not_for_ever() {
        let (mut poolers, timeout) = (Poolers::default(), Duration::from_secs(2));
        let (mut now, mut paused) = (Duration::ZERO, Duration::ZERO);
        poolers.calls.insert("router".into(), (Call::default(), now));
        while !poolers.drain(timeout, true, now) {
            let seen = Some(LeaderStatus { drain: poolers.drain.map(drain_id), ..LeaderStatus::default() });
            let call = Call { pooler: "router".into(), seen, open: Some(1), is_blocked: true };
            poolers.calls.insert("router".into(), (call, now));
            let step = Duration::from_millis(10);
            (now, paused) = (now + step, paused + step * u32::from(poolers.is_draining()));
        }
        assert!((PATIENCE..PATIENCE + 2 * timeout).contains(&now) && paused < 2 * timeout, "{now:?} {paused:?}");
    }
}
