//! The queue of a shard's Switchovers, their timeouts and their status.

use api::{
    keys,
    reason::{Explanation, Reason},
    status::Phase,
    switchover::SwitchoverStatus,
};
use jiff::Timestamp;
use protocol::values::Duration;

use super::{Outcome, Planner, Request};
use crate::{
    observe::{self, Switchover},
    plan::{
        Pass, requests,
        shard::{credentials::Credentials, lock::Ticket},
        status,
    },
};

/// Oldest first.
pub fn open<'w>(pass: &Pass<'w>) -> Vec<Switchover<'w>> {
    let mut open: Vec<Switchover> = pass.related().into_iter().filter(Switchover::is_open).collect();
    open.sort_by_key(|request| request.created());
    open
}

/// For a shard that does not exist, or cannot be planned for.
pub fn fail_requests(pass: &mut Pass, why: &Explanation) {
    for request in open(pass) {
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

impl Planner<'_, '_> {
    pub fn serve_switchovers(&mut self, credentials: &Credentials) -> Option<Ticket> {
        let mut queue = open(self.pass);
        // The one that has the lock comes first.
        queue.sort_by_key(|request| self.transfer().is_none_or(|transfer| transfer.uid != request.uid()));
        let (mut ahead, mut ticket) = (None, None);
        for view in queue {
            let outcome = match observe::spec(&view) {
                Ok(spec) => self.serve(&Request { view, spec, ahead, credentials }),
                Err(invalid) => Outcome {
                    phase: Phase::Failed,
                    why: Reason::InvalidSpec.because(invalid.to_string()),
                    ticket: None,
                },
            };
            self.note_users_choice(&view, outcome.phase);
            let status = self.switchover_status(&view, outcome.phase);
            publish(self.pass, &view, outcome.phase, &outcome.why, status);
            ticket = ticket.or(outcome.ticket);
            ahead = ahead.or(Some(view.object.name()));
        }
        self.count_own_requests();
        for request in &self.pass.related::<Switchover>() {
            requests::remember_end(self.pass, request, request.phase);
        }
        self.prune_own_requests();
        self.clean_up_switchover_jobs();
        ticket
    }

    fn serve(&mut self, request: &Request) -> Outcome {
        let timeout = request.spec.timeout;
        let is_overdue = self.pass.elapsed(request.view.created(), timeout.0);
        let outcome = self.advance_switchover(request, is_overdue);
        if is_overdue && !outcome.phase.is_finished() {
            let why = Reason::TimedOut.because(format!("not done within {timeout}: {}", outcome.why.message));
            return Outcome { phase: Phase::Failed, why, ..outcome };
        }
        outcome
    }

    /// Automatic balancing leaves a leader alone that a user's request has put in place.
    fn note_users_choice(&mut self, request: &Switchover, phase: Phase) {
        let has_moved =
            phase == Phase::Succeeded || self.begun(request).is_some_and(|transfer| self.record.term > transfer.term);
        if has_moved && self.record.leader().is_some() && request.annotation(keys::FROM).is_none() {
            self.stored.chosen = Some(self.record.term);
        }
    }

    fn switchover_status(&self, request: &Switchover, phase: Phase) -> SwitchoverStatus {
        let transfer = self.begun(request);
        let transfer = transfer.as_ref();
        let new_leader = if phase == Phase::Succeeded { self.record.leader() } else { None };
        let old_leader =
            transfer.map(|transfer| transfer.from.as_str()).or(request.annotation(keys::FROM)).or(new_leader);
        SwitchoverStatus {
            old_leader: old_leader.map(Into::into),
            new_leader: new_leader.map(Into::into),
            started_at: transfer.map(|transfer| precise(transfer.started_at)),
            demoted_at: transfer.and_then(|transfer| transfer.demoted_at).map(precise),
            promoted_at: transfer.and_then(|transfer| transfer.promoted_at).map(precise),
            cut_transactions: transfer.and_then(|transfer| self.cut_transactions(transfer)),
            ..SwitchoverStatus::default()
        }
    }
}
