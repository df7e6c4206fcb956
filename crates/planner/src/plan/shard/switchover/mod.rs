//! The switchover state machine: moves a shard's leadership on request, one request at a time, oldest first.
//!
//! A switchover only asks the leader to stop, and names a preferred candidate. The election in `leadership` is the
//! same as after a failure.

mod automatic;
mod checks;
mod job;
mod requests;

use std::time::Duration;

use api::switchover::SwitchoverSpec;
use api::{Explanation, Object, Phase, Reason};
use protocol::{Cause, Handover, Leadership, LockHolder};

pub use self::automatic::{ask_for_switchover, leave_cordoned_node};
use self::job::JobStage;
pub use self::requests::{fail_requests, serve_switchovers};
use super::ShardState;
use super::credentials::Credentials;
use super::lock::Ticket;
use crate::observe::{EndpointSlice, Switchover};
use crate::plan::shard::lock;
use crate::plan::{Pass, Step};

/// A busy node can take seconds to stop its engine's replication. Writes wait meanwhile.
const CANDIDATE_TIMEOUT: Duration = Duration::from_secs(10);

pub enum SwitchoverState {
    /// It is queued, or the leader or a candidate is not fit yet. Nothing has been touched.
    Waiting(Explanation),
    /// It has passed its checks, and needs the disruption lock.
    Locking(Handover),
    /// The leader stops writes once the candidate has caught up. A consensus engine skips this.
    HandingOver(Handover),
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
pub struct Outcome {
    phase: Phase,
    why: Explanation,
    ticket: Option<Ticket>,
}

impl ShardState<'_, '_> {
    pub fn cut_transactions(&self, handover: &Handover) -> Option<u32> {
        self.stored.cut.filter(|(term, _)| *term == handover.term).map(|(_, count)| count)
    }

    /// The progress of the switchover that has the lock.
    pub fn handover(&self) -> Option<&Handover> {
        match &self.record.lock.as_ref()?.purpose {
            LockHolder::Switchover(handover) => Some(handover),
            _ => None,
        }
    }

    /// The request's handover, once it has the lock and has passed the freshness check.
    pub fn begun(&self, request: &Switchover) -> Option<Handover> {
        let is_begun = self.record.lock.as_ref()?.begun;
        self.handover().filter(|handover| is_begun && handover.uid == request.uid()).cloned()
    }
}

fn switchover_state(shard: &ShardState, pass: &mut Pass, request: &Request, is_overdue: bool) -> SwitchoverState {
    use SwitchoverState::*;
    let Some(handover) = shard.begun(&request.view) else {
        if is_overdue {
            return Waiting(Reason::TimedOut.because(request.view.message.unwrap_or("it was never begun")));
        }
        return checks::check_request(shard, pass, request).map_or_else(|state| state, Locking);
    };
    let is_demoted = shard.record.term > handover.term;
    if !is_demoted && !shard.is_consensus() {
        return HandingOver(handover);
    }
    match job::job_stage(shard, pass, request, &handover) {
        JobStage::AwaitingFence => return Fencing,
        JobStage::Due(job) => return StartingJob(job),
        JobStage::Running(job) => return RunningJob(job),
        JobStage::Failed(why) => return Failed(why),
        JobStage::Done => {}
    }
    let cut = shard.cut_transactions(&handover).filter(|count| *count > 0);
    let Handover { from, to, .. } = handover;
    let (true, Some(leader)) = (is_demoted, shard.record.leader()) else { return Electing { candidate: to } };
    // The old leader's quorum leaves the record once followers have acknowledged the new leader's writes.
    let has_old_quorum = shard.record.quorums.len() > 1;
    if shard.known_leader().is_none() {
        Promoting(format!("waiting for {leader} to take writes"))
    } else if request.view.candidate.map_or(leader == from, |named| named != leader) {
        Failed(Reason::Superseded.because(format!("{leader} was elected instead of {to}")))
    } else if has_old_quorum {
        Promoting(format!("waiting for followers to acknowledge {leader}'s writes"))
    } else if !service_reaches(pass, leader) {
        MovingService { leader: leader.into() }
    } else {
        let cut = cut.map(|count| {
            format!("; {count} of the pooler's or the router's transactions outlasted drainTimeout, and failed")
        });
        Succeeded(Reason::Switched.because(format!("{leader} leads in place of {from}{}", cut.unwrap_or_default())))
    }
}

pub fn advance_switchover(shard: &mut ShardState, pass: &mut Pass, request: &Request, is_overdue: bool) -> Outcome {
    note_times(shard, &request.view);
    let running = |reason: Reason, message: String| (Phase::Running, reason.because(message));
    let (phase, why) = match switchover_state(shard, pass, request, is_overdue) {
        SwitchoverState::Waiting(why) => (Phase::Pending, why),
        SwitchoverState::Locking(handover) => {
            let parties = [handover.from.clone(), handover.to.clone()];
            let Err(wait) = lock::acquire_lock(shard, LockHolder::Switchover(handover), &parties) else {
                return advance_switchover(shard, pass, request, is_overdue);
            };
            let why = Reason::WaitingForTurn.because(wait.message);
            return Outcome { phase: Phase::Pending, why, ticket: wait.ticket };
        }
        SwitchoverState::HandingOver(handover) => {
            *shard.record.edit().hand_over_to = Some(handover.to.clone());
            running(Reason::HandingOver, describe_handover(shard, &handover))
        }
        SwitchoverState::Fencing => {
            running(Reason::Fencing, "waiting for both tablets to stop before the Job starts".into())
        }
        SwitchoverState::StartingJob(job) => {
            let message = format!("waiting for Job {}", job.name());
            pass.push(Step::Create(job));
            running(Reason::JobRunning, message)
        }
        SwitchoverState::RunningJob(job) => {
            update_handover(shard, |handover| handover.job_seen = true);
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
    let has_begun = shard.begun(&request.view).is_some();
    Outcome { phase, why, ticket: shard.keep_lock(|_| has_begun) }
}

fn describe_handover(shard: &ShardState, Handover { from, to, .. }: &Handover) -> String {
    let refusal = shard.tablet(from).and_then(|leader| leader.status()?.refusal.as_ref());
    match refusal.filter(|refusal| matches!(refusal.cause, Cause::DiskHung | Cause::Busy)) {
        Some(refusal) => format!("{from} cannot hand over yet: {}", refusal.message),
        None => format!("{from} hands over once it has written out its buffers and {to} has caught up"),
    }
}

fn note_times(shard: &mut ShardState, request: &Switchover) {
    if shard.begun(request).is_some_and(|handover| shard.record.term > handover.term) {
        let (now, has_leader) = (shard.now, shard.record.leader().is_some());
        update_handover(shard, |handover| {
            handover.demoted_at.get_or_insert(now);
            if has_leader {
                handover.promoted_at.get_or_insert(now);
            }
        });
    }
}

fn service_reaches(pass: &Pass, leader: &str) -> bool {
    let pods: Vec<&str> = pass.related::<EndpointSlice>().into_iter().flat_map(|slice| slice.pods).collect();
    !pods.is_empty() && pods.iter().all(|pod| *pod == leader)
}

fn update_handover(shard: &mut ShardState, update: impl FnOnce(&mut Handover)) {
    if let Some(LockHolder::Switchover(handover)) = shard.record.edit().lock.as_mut().map(|lock| &mut lock.purpose) {
        update(handover);
    }
}

/// Whether a candidate that the leader has stopped for seems only busy, and is still worth the wait.
fn is_slow_to_answer(shard: &ShardState, pass: &mut Pass, candidate: &str) -> bool {
    let Leadership::Electing { planned: Some(since), .. } = shard.record.leadership else { return false };
    let report = shard.tablet(candidate).filter(|tablet| tablet.fault().is_none()).and_then(|it| it.report.as_ref());
    let is_silent = report
        .is_some_and(|report| !report.terminating && (report.term < shard.record.term || report.position.is_none()));
    is_silent && !pass.elapsed(since, CANDIDATE_TIMEOUT)
}

/// Whom a switchover wants elected in this term. An error says what the election has to wait for.
pub fn preferred_candidate(shard: &ShardState, pass: &mut Pass) -> Result<Option<String>, String> {
    let Some(handover) = shard.handover().filter(|handover| handover.term + 1 == shard.record.term).cloned() else {
        return Ok(None);
    };
    let Some(request) = open_requests(pass).into_iter().find(|request| shard.begun(request).is_some()) else {
        // After a failed request, leadership goes back where it was.
        return Ok(Some(handover.from));
    };
    if is_slow_to_answer(shard, pass, &handover.to) {
        return Err(format!("waiting for {} to answer", handover.to));
    }
    match job::job_outcome(shard, pass, &request, &handover) {
        Some(Ok(())) => Ok(Some(handover.to)),
        Some(Err(_)) => Ok(Some(handover.from)),
        // One of the two tablets has failed, so the Job cannot start, and this has become a failover.
        None if !handover.job_seen && shard.is_abandoned(&handover) => Ok(None),
        None => Err(format!("waiting for the Job of Switchover {}", handover.request)),
    }
}

/// Oldest first.
pub fn open_requests<'w>(pass: &Pass<'w>) -> Vec<Switchover<'w>> {
    let mut open: Vec<Switchover> = pass.related().into_iter().filter(Switchover::is_open).collect();
    open.sort_by_key(|request| request.created());
    open
}
