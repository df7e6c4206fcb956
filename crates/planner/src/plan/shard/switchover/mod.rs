//! The switchover state machine: moves a shard's leadership on request. Requests are served one at a time, oldest first.
//!
//! A switchover only asks the leader to stop, and names a preferred candidate. The election in `leadership` is the
//! same as after a failure.

mod automatic;
mod checks;
mod job;
mod requests;

use std::time::Duration;

use api::{
    object::Object,
    reason::{Explanation, Reason},
    status::Phase,
    switchover::SwitchoverSpec,
};
use protocol::{
    leadership::Leadership,
    lock::{LockHolder, Transfer},
    problem::Cause,
};

use self::job::JobStage;
pub use self::requests::fail_requests;
use super::{Planner, credentials::Credentials, lock::Ticket};
use crate::{
    observe::{EndpointSlice, Switchover},
    plan::Step,
};

/// A busy node can take seconds to stop its engine's replication. Writes wait meanwhile.
const CANDIDATE_PATIENCE: Duration = Duration::from_secs(10);

pub enum SwitchoverState {
    /// It is queued, or the leader or a candidate is not fit yet. Nothing has been touched.
    Waiting(Explanation),
    /// It has passed its checks, and needs the disruption lock.
    Locking(Transfer),
    /// The leader stops writes once the candidate has caught up. A consensus engine skips this.
    HandingOver(Transfer),
    /// The shard's switchover Job waits until both tablets have stopped.
    Fencing,
    StartingJob(Object),
    RunningJob(String),
    Electing {
        candidate: String,
    },
    /// The new leader is recorded, and does not take acknowledged writes yet.
    Promoting(String),
    MovingService {
        leader: String,
    },
    Succeeded(Explanation),
    Failed(Explanation),
}

/// A request, with what else serving it depends on.
pub struct Request<'r, 'w> {
    view: Switchover<'w>,
    spec: SwitchoverSpec,
    /// The first open request, if that is another.
    ahead: Option<&'r str>,
    credentials: &'r Credentials,
}

/// Where a request stands after this pass.
struct Outcome {
    phase: Phase,
    why: Explanation,
    ticket: Option<Ticket>,
}

impl<'w> Planner<'_, 'w> {
    fn switchover_state(&mut self, request: &Request, is_overdue: bool) -> SwitchoverState {
        use SwitchoverState::*;
        let Some(transfer) = self.begun(&request.view) else {
            if is_overdue {
                return Waiting(Reason::TimedOut.because(request.view.message.unwrap_or("it was never begun")));
            }
            return self.check_request(request).map_or_else(|state| state, Locking);
        };
        let is_demoted = self.record.term > transfer.term;
        if !is_demoted && !self.is_consensus() {
            return HandingOver(transfer);
        }
        match self.job_stage(request, &transfer) {
            JobStage::AwaitingFence => return Fencing,
            JobStage::Due(job) => return StartingJob(job),
            JobStage::Running(job) => return RunningJob(job),
            JobStage::Failed(why) => return Failed(why),
            JobStage::Done => {}
        }
        let cut = self.cut_transactions(&transfer).filter(|count| *count > 0);
        let Transfer { from, to, .. } = transfer;
        let (true, Some(leader)) = (is_demoted, self.record.leader()) else { return Electing { candidate: to } };
        // The old leader's quorum leaves the record once followers have acknowledged the new leader's writes.
        let has_old_quorum = self.record.quorums.len() > 1;
        if self.known_leader().is_none() {
            Promoting(format!("waiting for {leader} to take writes"))
        } else if request.view.candidate.map_or(leader == from, |named| named != leader) {
            Failed(Reason::Superseded.because(format!("{leader} was elected instead of {to}")))
        } else if has_old_quorum {
            Promoting(format!("waiting for followers to acknowledge {leader}'s writes"))
        } else if !self.service_reaches(leader) {
            MovingService { leader: leader.into() }
        } else {
            let cut =
                cut.map(|count| format!("; {count} of the pooler's transactions outlasted drainTimeout, and failed"));
            Succeeded(Reason::Switched.because(format!("{leader} leads in place of {from}{}", cut.unwrap_or_default())))
        }
    }

    fn advance_switchover(&mut self, request: &Request, is_overdue: bool) -> Outcome {
        self.note_times(&request.view);
        let running = |reason: Reason, message: String| (Phase::Running, reason.because(message));
        let (phase, why) = match self.switchover_state(request, is_overdue) {
            SwitchoverState::Waiting(why) => (Phase::Pending, why),
            SwitchoverState::Locking(transfer) => {
                let parties = [transfer.from.clone(), transfer.to.clone()];
                let Err(wait) = self.acquire_lock(LockHolder::Switchover(transfer), &parties) else {
                    return self.advance_switchover(request, is_overdue);
                };
                let why = Reason::WaitingForTurn.because(wait.message);
                return Outcome { phase: Phase::Pending, why, ticket: wait.ticket };
            }
            SwitchoverState::HandingOver(transfer) => {
                *self.record.edit().hand_over_to = Some(transfer.to.clone());
                running(Reason::HandingOver, self.describe_handover(&transfer))
            }
            SwitchoverState::Fencing => {
                running(Reason::Fencing, "waiting for both tablets to stop before the Job starts".into())
            }
            SwitchoverState::StartingJob(job) => {
                let message = format!("waiting for Job {}", job.name());
                self.pass.push(Step::Create(job));
                running(Reason::JobRunning, message)
            }
            SwitchoverState::RunningJob(job) => {
                self.update_transfer(|transfer| transfer.job_seen = true);
                running(Reason::JobRunning, format!("waiting for Job {job}"))
            }
            SwitchoverState::Electing { candidate } => {
                running(Reason::Electing, format!("waiting for {candidate} to be elected"))
            }
            SwitchoverState::Promoting(message) => running(Reason::Promoting, message),
            SwitchoverState::MovingService { leader } => {
                running(Reason::MovingService, format!("waiting for the leader Service to reach {leader}"))
            }
            SwitchoverState::Succeeded(why) => (Phase::Succeeded, why),
            SwitchoverState::Failed(why) => (Phase::Failed, why),
        };
        // A request that has just ended keeps the lock until its final status has been stored.
        let has_begun = self.begun(&request.view).is_some();
        Outcome { phase, why, ticket: self.keep_lock(|_| has_begun) }
    }

    fn describe_handover(&self, Transfer { from, to, .. }: &Transfer) -> String {
        let refusal = self.tablet(from).and_then(|leader| leader.vitals()?.refusal.as_ref());
        match refusal.filter(|refusal| matches!(refusal.cause, Cause::DiskHung | Cause::Busy)) {
            Some(refusal) => format!("{from} cannot hand over yet: {}", refusal.message),
            None => format!("{from} hands over once it has written out its buffers and {to} has caught up"),
        }
    }

    fn note_times(&mut self, request: &Switchover) {
        if self.begun(request).is_some_and(|transfer| self.record.term > transfer.term) {
            let (now, has_leader) = (self.pass.now, self.record.leader().is_some());
            self.update_transfer(|transfer| {
                transfer.demoted_at.get_or_insert(now);
                if has_leader {
                    transfer.promoted_at.get_or_insert(now);
                }
            });
        }
    }

    fn cut_transactions(&self, transfer: &Transfer) -> Option<u32> {
        self.stored.cut.filter(|(term, _)| *term == transfer.term).map(|(_, count)| count)
    }

    fn service_reaches(&self, leader: &str) -> bool {
        let pods: Vec<&str> = self.pass.related::<EndpointSlice>().into_iter().flat_map(|slice| slice.pods).collect();
        !pods.is_empty() && pods.iter().all(|pod| *pod == leader)
    }

    /// The progress of the switchover that has the lock.
    fn transfer(&self) -> Option<&Transfer> {
        match &self.record.turn.as_ref()?.purpose {
            LockHolder::Switchover(transfer) => Some(transfer),
            _ => None,
        }
    }

    fn update_transfer(&mut self, update: impl FnOnce(&mut Transfer)) {
        if let Some(LockHolder::Switchover(transfer)) = self.record.edit().turn.as_mut().map(|lock| &mut lock.purpose) {
            update(transfer);
        }
    }

    /// The request's transfer, once it has the lock and has passed the freshness check.
    fn begun(&self, request: &Switchover) -> Option<Transfer> {
        let is_begun = self.record.turn.as_ref()?.begun;
        self.transfer().filter(|transfer| is_begun && transfer.uid == request.uid()).cloned()
    }

    /// Whether a candidate that the leader has stopped for seems only busy, and is still worth the wait.
    fn is_slow_to_answer(&mut self, candidate: &str) -> bool {
        let Leadership::Electing { planned: Some(since), .. } = self.record.leadership else { return false };
        let report = self.tablet(candidate).filter(|tablet| tablet.fault().is_none()).and_then(|it| it.report.as_ref());
        let is_silent = report
            .is_some_and(|report| !report.terminating && (report.term < self.record.term || report.position.is_none()));
        is_silent && !self.pass.elapsed(since, CANDIDATE_PATIENCE)
    }

    /// Whom a switchover wants elected in this term. An error says what the election has to wait for.
    pub fn preferred_candidate(&mut self) -> Result<Option<String>, String> {
        let Some(transfer) = self.transfer().filter(|transfer| transfer.term + 1 == self.record.term).cloned() else {
            return Ok(None);
        };
        let Some(request) = requests::open(self.pass).into_iter().find(|request| self.begun(request).is_some()) else {
            // After a failed request, leadership goes back where it was.
            return Ok(Some(transfer.from));
        };
        if self.is_slow_to_answer(&transfer.to) {
            return Err(format!("waiting for {} to answer", transfer.to));
        }
        match self.job_outcome(&request, &transfer) {
            Some(Ok(())) => Ok(Some(transfer.to)),
            Some(Err(_)) => Ok(Some(transfer.from)),
            // One of the two has failed, so the Job cannot start, and this has become a failover.
            None if !transfer.job_seen && self.is_abandoned(&transfer) => Ok(None),
            None => Err(format!("waiting for the Job of Switchover {}", transfer.request)),
        }
    }
}
