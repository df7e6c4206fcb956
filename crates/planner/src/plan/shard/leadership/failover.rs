//! When a leader counts as failed, and the fence that ends its term.

use api::shard::Failure;
use protocol::{Leadership, Report};

use crate::plan::shard::ShardState;
use crate::plan::shard::leadership::quorum;
use crate::plan::shard::tablets::Tablet;

enum LeaderState {
    /// The leader stays. If some followers suspect it, this says why it is not replaced.
    Trusted(Option<String>),
    Failed {
        cause: String,
        is_forced: bool,
    },
}

fn leader_state(shard: &ShardState, leader: &str, incarnation: &str) -> LeaderState {
    let term = shard.record.term;
    let report = shard.tablet(leader).and_then(|tablet| tablet.report.as_ref());
    let suspects = |name: &str| {
        shard
            .tablet(name)
            .and_then(|tablet| tablet.report.as_ref())
            .is_some_and(|report| report.suspects && report.term == term)
    };
    let electable = shard
        .record
        .quorums
        .iter()
        .all(|quorum| quorum.is_met_by(suspects) || quorum.leader.as_deref().is_some_and(suspects));
    let forced = shard.forced().is_some_and(|tablet| suspects(&tablet.name));
    let cause = match report {
        Some(report) if report.incarnation != incarnation => {
            let killed = shard.tablet(leader).and_then(|tablet| tablet.pod).is_some_and(|pod| pod.ran_out_of_memory());
            format!("{leader} restarted{}", if killed { " after running out of memory" } else { "" })
        }
        Some(Report { resigned: Some(why), term: resigned_in, .. }) if *resigned_in == term => {
            format!("{leader} resigned: {why}")
        }
        _ if shard.highest_reported_term() > term => "a tablet has seen a later term than the record".into(),
        _ if forced || (electable && shard.record.failover.enabled) => {
            match shard.tablet(leader).and_then(Tablet::fault) {
                Some(fault) => format!("{leader}: {}", fault.message),
                None => format!("{leader} stopped answering"),
            }
        }
        _ => {
            let doubters = shard.tablets.iter().filter(|tablet| tablet.is_ready() && suspects(&tablet.name));
            let doubters: Vec<&str> = doubters.map(|tablet| tablet.name.as_str()).collect();
            let why =
                if shard.record.failover.enabled { "too few for a safe election" } else { "failover is turned off" };
            let obstacle =
                (!doubters.is_empty()).then(|| format!("{leader} does not answer {}: {why}", doubters.join(", ")));
            return LeaderState::Trusted(obstacle);
        }
    };
    LeaderState::Failed { cause, is_forced: forced }
}

/// Fences a failed leader. Returns why a leader that some followers suspect is not replaced.
pub fn watch_leader(shard: &mut ShardState, leader: &str, incarnation: &str) -> Option<String> {
    let (cause, is_forced) = match leader_state(shard, leader, incarnation) {
        LeaderState::Failed { cause, is_forced } => (cause, is_forced),
        LeaderState::Trusted(obstacle) => {
            quorum::adjust_quorum(shard, leader);
            return obstacle;
        }
    };
    let report = shard.tablet(leader).and_then(|tablet| tablet.report.as_ref());
    let asked_for = shard.record.hand_over_to.is_some() && report.is_some_and(|report| report.resigned.is_some());
    if !asked_for && shard.stored.failover.as_ref().is_none_or(|last| last.duration.is_some()) {
        shard.stored.failover = Some(Failure { at: format!("{:.3}", shard.now), cause: cause.clone(), duration: None });
    }
    fence(shard, Some(leader.into()), cause);
    if is_forced && let Some((_, good_for)) = &mut shard.stored.forced {
        *good_for = shard.record.term;
    }
    None
}

pub fn fence(shard: &mut ShardState, previous: Option<String>, cause: String) {
    let report = previous.as_ref().and_then(|name| shard.tablet(name)?.report.as_ref());
    let willing = report
        .is_some_and(|report| report.resigned.is_some() && (report.terminating || shard.record.hand_over_to.is_some()));
    if let Some(count) = report.and_then(|report| report.status.cut) {
        shard.stored.cut = Some((shard.record.term, count));
    }
    shard.record.0.term = shard.record.term.max(shard.highest_reported_term()) + 1;
    shard.record.0.leadership = Leadership::Electing { previous, cause, planned: willing.then_some(shard.now) };
    shard.record.0.hand_over_to = None;
}

/// Starts an election after a stop. It counts as planned, so that it waits for the tablet with the last write.
pub fn start_again(shard: &mut ShardState) {
    let has_own_leader = !shard.record.is_bootstrapping() && shard.record.parent.is_none() && !shard.is_consensus();
    if std::mem::take(&mut shard.stored.was_stopped) && has_own_leader && !shard.record.was_split() {
        let (previous, cause) = (shard.record.last_leader().map(Into::into), "it starts after a stop".into());
        shard.record.0.term += 1;
        shard.record.0.leadership = Leadership::Electing { previous, cause, planned: Some(shard.now) };
    }
}
