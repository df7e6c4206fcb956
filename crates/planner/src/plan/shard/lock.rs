//! The disruption lock: one voluntary disruption of a shard at a time.
//!
//! Taking it begins a freshness check. The agents echo a counter from the record, which proves that their reports are
//! newer than the lock, and only then does the disruption go ahead.

use std::time::Duration;

use api::shard::OrphanReason;
use protocol::{DisruptionLock, LockHolder};

use super::ShardState;
use crate::plan::Pass;

/// A freshness check that took longer than this says little about the present, and is made again.
const CHECK_VALIDITY: Duration = Duration::from_secs(10);
/// A restarted tablet keeps the lock until it is back, but for at most this long.
const RESTART_DEADLINE: Duration = Duration::from_secs(300);
/// How long tablets may take to follow the new leader after a switchover.
const REGROUPING: Duration = Duration::from_secs(30);

/// Shows that the lock's holder still wants it. Unless a pass hands one to [`settle_lock`], the lock is freed.
#[must_use]
pub struct Ticket(());

/// Why a disruption cannot go ahead yet.
pub struct Wait {
    pub reason: OrphanReason,
    pub message: String,
    /// Set if the disruption holds the lock while it waits.
    pub ticket: Option<Ticket>,
}

impl Wait {
    pub fn new(reason: OrphanReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), ticket: None }
    }

    pub fn draining(message: impl Into<String>, ticket: Option<Ticket>) -> Self {
        Self { ticket, ..Self::new(OrphanReason::Draining, message) }
    }
}

impl ShardState<'_, '_> {
    /// A ticket for a holder that has the lock already.
    pub fn keep_lock(&self, is_held: impl FnOnce(&DisruptionLock) -> bool) -> Option<Ticket> {
        self.record.lock.as_ref().is_some_and(is_held).then_some(Ticket(()))
    }
}

/// Takes or keeps the lock. It succeeds once every one of `witnesses` has answered the freshness check.
pub fn acquire_lock(shard: &mut ShardState, holder: LockHolder, witnesses: &[String]) -> Result<Ticket, Wait> {
    if shard.record.is_cutting_over() {
        return Err(Wait::draining("waiting for the cut-over to end", None));
    }
    let Some(lock) = shard.record.lock.clone() else { return Err(begin_freshness_check(shard, holder)) };
    if lock.purpose != holder {
        return Err(Wait::draining(format!("waiting for {} to end", describe(&lock.purpose)), None));
    }
    if !lock.begun {
        if let Some(silent) = witnesses.iter().find(|name| !has_answered(shard, name)) {
            return Err(Wait::draining(format!("waiting for {silent} to confirm that it is well"), Some(Ticket(()))));
        }
        if shard.now.duration_since(lock.since).unsigned_abs() >= CHECK_VALIDITY {
            return Err(begin_freshness_check(shard, holder));
        }
        *shard.record.edit().lock = Some(DisruptionLock { begun: true, ..lock });
    }
    Ok(Ticket(()))
}

fn begin_freshness_check(shard: &mut ShardState, holder: LockHolder) -> Wait {
    *shard.record.edit().freshness_check += 1;
    *shard.record.edit().lock = Some(DisruptionLock { purpose: holder, since: shard.now, begun: false });
    Wait::draining("waiting for the other tablets to answer", Some(Ticket(())))
}

fn has_answered(shard: &ShardState, tablet: &str) -> bool {
    let report = shard.tablet(tablet).and_then(|tablet| tablet.report.as_ref());
    report.is_some_and(|report| report.freshness_check == shard.record.freshness_check)
}

/// Frees a lock for which there is no ticket, unless a pod that it took down is still on its way back.
pub fn settle_lock(shard: &mut ShardState, pass: &mut Pass, ticket: Option<Ticket>) {
    let (None, Some(lock)) = (ticket, shard.record.lock.clone()) else { return };
    if is_switching(shard) {
        shard.stored.switched = Some(pass.now);
    }
    if !awaits_return(shard, &lock) || pass.elapsed(lock.since, RESTART_DEADLINE) {
        *shard.record.edit().lock = None;
        *shard.record.edit().hand_over_to = None;
    }
}

fn awaits_return(shard: &ShardState, lock: &DisruptionLock) -> bool {
    let (LockHolder::Restart { tablet, pod_uid } | LockHolder::Drain { tablet, pod_uid }) = &lock.purpose else {
        return false;
    };
    let Some(tablet) = shard.tablet(tablet) else { return false };
    let has_old_pod = tablet.pod.is_some_and(|pod| pod.uid() == pod_uid && !pod.terminating());
    lock.begun && !has_old_pod && !tablet.healthy && tablet.failure.is_none()
}

fn is_switching(shard: &ShardState) -> bool {
    shard.record.lock.as_ref().is_some_and(|lock| lock.begun && matches!(lock.purpose, LockHolder::Switchover(_)))
}

/// Whether a switchover is under way or just over, so that a tablet can be unready with nothing wrong.
pub fn is_regrouping(shard: &ShardState, pass: &mut Pass) -> bool {
    is_switching(shard) || shard.stored.switched.is_some_and(|ended| !pass.elapsed(ended, REGROUPING))
}

fn describe(holder: &LockHolder) -> String {
    match holder {
        LockHolder::Restart { tablet, .. } => format!("the restart of {tablet}"),
        LockHolder::Drain { tablet, .. } => format!("the drain of {tablet}"),
        LockHolder::Retire { tablet } => format!("the turndown of {tablet}"),
        LockHolder::Switchover(handover) => format!("Switchover {}", handover.request),
    }
}
