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

#[derive(Clone, Debug, Default)]
pub struct Poolers {
    /// Each pooler's last call, and when it came.
    calls: BTreeMap<String, (Call, Duration)>,
    /// When the present drain began. It lasts only while every decision asks for it.
    drain: Option<Duration>,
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
            self.drain = None;
        }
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
        let poolers = &mut self.poolers;
        poolers.is_asked_for = true;
        let began = *poolers.drain.get_or_insert(now);
        let open = |(call, _): &(Call, Duration)| {
            call.open.filter(|_| call.seen.as_ref().is_some_and(|seen| seen.drain == Some(drain_id(began))))
        };
        let open: Vec<Option<u32>> = poolers.calls.values().filter(|(_, at)| now < *at + SILENT).map(open).collect();
        if has_time && now < began + timeout.0 && open.iter().any(|count| *count != Some(0)) {
            return None;
        }
        poolers.cut = Some(open.into_iter().flatten().fold(0, u32::saturating_add));
        Some(stop)
    }
}
