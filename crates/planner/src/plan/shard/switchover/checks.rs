//! Everything that is checked before the leader is touched.

use std::cmp::Reverse;
use std::time::Duration;

use api::engine::Feature;
use api::{Explanation, Reason, keys};
use protocol::Handover;

use super::SwitchoverState::{self, Failed, Succeeded, Waiting};
use super::{Request, ShardState};
use crate::plan::Pass;
use crate::plan::shard::switchover::job;
use crate::plan::shard::tablets::Tablet;

impl<'w> ShardState<'_, 'w> {
    pub fn best_candidate(&self) -> Option<&Tablet<'w>> {
        let able =
            self.tablets.iter().filter(|tablet| tablet.is_eligible() && self.record.leader() != Some(&tablet.name));
        able.max_by_key(|tablet| (self.fitness(tablet), Reverse(&tablet.name)))
    }
}

/// The handover for a request, or else the state that keeps it from beginning.
#[allow(clippy::result_large_err, reason = "the handover is as large")]
pub fn check_request(shard: &ShardState, pass: &mut Pass, request: &Request) -> Result<Handover, SwitchoverState> {
    let Request { view, spec, ahead, .. } = request;
    if let Some(why) = view.candidate.and_then(|candidate| refuse_candidate(shard, candidate, &spec.shard)) {
        return Err(Failed(why.about("spec.candidate")));
    }
    if let Some(ahead) = ahead {
        return Err(Waiting(Reason::Queued.because(format!("waiting for Switchover {ahead}"))));
    }
    let Some(from) = shard.known_leader().map(|leader| leader.name.clone()) else {
        return Err(Waiting(Reason::LeaderUnknown.because("waiting until it is known who leads")));
    };
    if view.candidate == Some(&from) {
        return Err(Succeeded(Reason::AlreadyLeader.because(format!("{from} already leads"))));
    }
    if let Some(moved) = view.annotation(keys::FROM).filter(|moved| *moved != from) {
        return Err(Succeeded(Reason::AlreadyMoved.because(format!("{moved} no longer leads"))));
    }
    if let Some(why) = shard.engine.lacks(Feature::Switchover) {
        return Err(Failed(Reason::FeatureOff.because(why)));
    }
    if shard.tablets.iter().all(|tablet| tablet.name == from || !tablet.member.may_lead()) {
        return Err(Failed(Reason::NoCandidate.because("no other tablet may lead; raise replicas")));
    }
    let to = fit_candidate(shard, view.candidate).map_err(Waiting)?;
    if let Some(name) = shutting_down(shard, pass) {
        return Err(Waiting(Reason::PodTerminating.because(format!("waiting for {name} to shut down"))));
    }

    let term = shard.record.term;
    let is_same = |old: &&Handover| old.uid == view.uid() && old.from == from && old.to == to && old.term == term;
    let handover = shard.handover().filter(is_same).cloned().unwrap_or_else(|| Handover {
        request: view.name().into(),
        uid: view.uid().into(),
        from,
        to,
        term,
        started_at: pass.now,
        demoted_at: None,
        promoted_at: None,
        job_seen: false,
    });
    job::dry_run_job(shard, pass, request, &handover).map_or(Ok(handover), |why| Err(Waiting(why)))
}

/// Faults of a named candidate that no waiting will mend.
fn refuse_candidate(shard: &ShardState, name: &str, shard_name: &str) -> Option<Explanation> {
    let Some(tablet) = shard.tablet(name) else {
        let tablets = shard.record.tablets.keys().cloned().collect::<Vec<_>>().join(", ");
        return Some(
            Reason::UnknownCandidate.because(format!("{name} is not a tablet of {shard_name}; choose from {tablets}")),
        );
    };
    if shard.record.leader() == Some(name) {
        None
    } else if !tablet.member.may_lead() {
        let kind = tablet.member.kind;
        Some(Reason::IneligibleCandidate.because(format!("{name} is of type {kind:?} or leaving, and may not lead")))
    } else if tablet.is_draining() {
        Some(Reason::CandidateDraining.because(format!("{name} is being drained; choose another")))
    } else if shard.jobs().with_candidate.is_none() && shard.jobs().without_candidate.is_some() {
        Some(Reason::CandidateNotSupported.because("this shard's switchover Job takes no candidate; leave it out"))
    } else {
        None
    }
}

/// The named candidate once it can take over, or else the best.
fn fit_candidate(shard: &ShardState, named: Option<&str>) -> Result<String, Explanation> {
    let Some(name) = named else {
        let none = || Reason::NoCandidate.because("waiting for a follower that is ready, in sync and not draining");
        return shard.best_candidate().map(|tablet| tablet.name.clone()).ok_or_else(none);
    };
    let tablet = shard.tablet(name);
    if let Some(why) = tablet.and_then(Tablet::unfitness) {
        Err(Reason::CandidateUnfit.because(format!("waiting for {name}: {why}")))
    } else if tablet.is_some_and(|tablet| tablet.healthy) {
        Ok(name.into())
    } else {
        Err(Reason::CandidateLagging.because(format!("waiting for {name} to be ready and in sync")))
    }
}

/// A member whose pod is terminating. A pod that outstays its grace period is on a dead node, and is not waited for.
fn shutting_down(shard: &ShardState, pass: &mut Pass) -> Option<String> {
    let mut members = shard.tablets.iter().filter(|tablet| tablet.member.belongs());
    let is_in_grace = |tablet: &&Tablet| {
        tablet.pod.and_then(|pod| pod.deletion_due).is_some_and(|due| !pass.elapsed(due, Duration::ZERO))
    };
    members.find(is_in_grace).map(|tablet| tablet.name.clone())
}
