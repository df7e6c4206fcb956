//! The queue of a shard's Switchovers, their timeouts and their status.

use api::switchover::SwitchoverStatus;
use api::{Explanation, Phase, Reason, keys};
use jiff::Timestamp;
use protocol::Duration;

use super::{Outcome, Request, ShardState, open_requests};
use crate::observe::{self, Switchover};
use crate::plan::shard::credentials::Credentials;
use crate::plan::shard::lock::Ticket;
use crate::plan::shard::switchover::{advance_switchover, automatic, job};
use crate::plan::{Pass, requests, status};

/// For a shard that does not exist, or cannot be planned for.
pub fn fail_requests(pass: &mut Pass, why: &Explanation) {
    for request in open_requests(pass) {
        publish(pass, &request, Phase::Failed, why, SwitchoverStatus::default());
    }
}

fn precise(time: Timestamp) -> String {
    format!("{time:.3}")
}

fn publish(pass: &mut Pass, request: &Switchover, phase: Phase, why: &Explanation, mut status: SwitchoverStatus) {
    if phase.is_finished() {
        let started = status.started_at.as_ref().and_then(|started| started.parse().ok());
        status.duration = started.map(|started| Duration(pass.now.duration_since(started).unsigned_abs()));
        status.finished_at = Some(precise(pass.now));
    }
    let status = SwitchoverStatus { phase, reason: why.reason.as_str().into(), message: why.message.clone(), ..status };
    status::publish_request(pass, request, phase, why, &status);
}

pub fn serve_switchovers(shard: &mut ShardState, pass: &mut Pass, credentials: &Credentials) -> Option<Ticket> {
    let mut queue = open_requests(pass);
    // The request that has the lock comes first.
    queue.sort_by_key(|request| shard.handover().is_none_or(|handover| handover.uid != request.uid()));
    let (mut ahead, mut ticket) = (None, None);
    for view in queue {
        let outcome = match observe::spec(&view) {
            Ok(spec) => serve(shard, pass, &Request { view, spec, ahead, credentials }),
            Err(invalid) => {
                Outcome { phase: Phase::Failed, why: Reason::InvalidSpec.because(invalid.to_string()), ticket: None }
            }
        };
        note_users_choice(shard, &view, outcome.phase);
        let status = switchover_status(shard, &view, outcome.phase);
        publish(pass, &view, outcome.phase, &outcome.why, status);
        ticket = ticket.or(outcome.ticket);
        ahead = ahead.or(Some(view.object.name()));
    }
    automatic::count_own_requests(shard, pass);
    for request in &pass.related::<Switchover>() {
        requests::remember_end(pass, request, request.phase);
    }
    automatic::prune_own_requests(shard, pass);
    job::clean_up_switchover_jobs(pass);
    ticket
}

fn serve(shard: &mut ShardState, pass: &mut Pass, request: &Request) -> Outcome {
    let timeout = request.spec.timeout;
    let is_overdue = pass.elapsed(request.view.created(), timeout.0);
    let outcome = advance_switchover(shard, pass, request, is_overdue);
    if is_overdue && !outcome.phase.is_finished() {
        let why = Reason::TimedOut.because(format!("not done within {timeout}: {}", outcome.why.message));
        return Outcome { phase: Phase::Failed, why, ..outcome };
    }
    outcome
}

/// Automatic balancing leaves a leader alone that a user's request has put in place.
fn note_users_choice(shard: &mut ShardState, request: &Switchover, phase: Phase) {
    let has_moved =
        phase == Phase::Succeeded || shard.begun(request).is_some_and(|handover| shard.record.term > handover.term);
    if has_moved && shard.record.leader().is_some() && request.annotation(keys::FROM).is_none() {
        shard.stored.chosen = Some(shard.record.term);
    }
}

fn switchover_status(shard: &ShardState, request: &Switchover, phase: Phase) -> SwitchoverStatus {
    let handover = shard.begun(request);
    let handover = handover.as_ref();
    let new_leader = if phase == Phase::Succeeded { shard.record.leader() } else { None };
    let old_leader = handover.map(|handover| handover.from.as_str()).or(request.annotation(keys::FROM)).or(new_leader);
    SwitchoverStatus {
        old_leader: old_leader.map(Into::into),
        new_leader: new_leader.map(Into::into),
        started_at: handover.map(|handover| precise(handover.started_at)),
        demoted_at: handover.and_then(|handover| handover.demoted_at).map(precise),
        promoted_at: handover.and_then(|handover| handover.promoted_at).map(precise),
        cut_transactions: handover.and_then(|handover| shard.cut_transactions(handover)),
        ..SwitchoverStatus::default()
    }
}
