//! Reads each tablet's pod, claim, node and report.

use api::{Explanation, Reason, names};
use protocol::{Lag, Member, Report};

use super::tablets::Tablet;
use super::{ShardState, homes};
use crate::observe::{self, ConfigMap, Pod};
use crate::plan::Pass;
use crate::plan::pods::{self, PodProblem};
use crate::plan::shard::resize;
use crate::plan::shard::transfer::Spare;

/// More elections than any shard will see, and far too few to run out of terms.
const MAX_TERM_STEP: u64 = 1 << 32;

pub fn observe_tablets<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) {
    let reports = pass.get::<ConfigMap>(&names::reports(shard.owner.name()));
    let reports = reports.filter(|map| map.owner().as_ref() == Some(&shard.owner.key));
    let mut reports = reports.map(|map| observe::reports(&map)).unwrap_or_default();
    let is_importing = shard.is_importing() && !shard.record.follows_server();
    for (name, member) in shard.record.tablets.clone() {
        let mut tablet = observe_tablet(shard, pass, &name, member);
        tablet.report = reports.remove(&name).zip(tablet.pod).and_then(|(report, pod)| vet(shard, report, &pod));
        if let (Some(report), Some(member)) = (&tablet.report, shard.record.edit().tablets.get_mut(&name)) {
            member.address = Some(report.address.clone());
            let reason = if is_importing { Reason::ImportHeld } else { Reason::EngineFailing };
            let problem = report.problem.as_ref().map(|problem| reason.because(problem));
            let fault = tablet.fault().map(Explanation::from);
            tablet.failure = tablet.failure.take().or(fault).or(problem);
        }
        shard.tablets.push(tablet);
    }
    shard.spare = shard.stored.backups.spare.as_ref().map(|spare| {
        let tablet = observe_tablet(shard, pass, &spare.name, Spare::member());
        let report = reports.remove(&spare.name).zip(tablet.pod).and_then(|(report, pod)| vet(shard, report, &pod));
        Tablet { report, ..tablet }
    });
    homes::note_homes(shard);
    resize::wake_for_resizes(shard, pass);
    assess_health(shard);
}

/// Any tablet of the shard can write any report, so this rejects or corrects what could do lasting harm.
fn vet(shard: &ShardState, report: Report, pod: &Pod) -> Option<Report> {
    let term = report.term.max(report.term_history.0.iter().map(|fork| fork.term).max().unwrap_or(0));
    let is_plausible = report.pod_uid == pod.uid() && term <= shard.record.term.saturating_add(MAX_TERM_STEP);
    is_plausible.then(|| Report { address: pod.address.map_or(report.address, Into::into), ..report })
}

/// Reads everything about a tablet except its agent's report.
pub fn observe_tablet<'w>(shard: &ShardState, pass: &mut Pass<'w>, name: &str, member: Member) -> Tablet<'w> {
    let pod = pass.owned::<Pod>(name);
    let is_ephemeral = shard.blueprint(&member.pool).pool.storage.ephemeral;
    let claim = if is_ephemeral { None } else { pass.owned(name) };
    let node = pod.and_then(|pod| pass.get(pod.node?));
    let problem = pod.filter(|pod| !pod.terminating()).and_then(|pod| pods::problem(pass, &pod));
    let (failure, delay) = match problem.map(|problem| homes::blame_home(shard, pass, name, problem)) {
        Some(PodProblem { why, is_lasting: true }) => (Some(why), None),
        Some(PodProblem { why, .. }) => (pod.and_then(|pod| pod.unschedulable()).map(|_| why.clone()), Some(why)),
        None => (None, None),
    };
    let ready_since = pod.filter(|pod| pod.is_ready).and_then(|pod| pod.readiness_changed);
    let available = ready_since.is_some_and(|since| pass.elapsed(since, shard.spec.tablets.min_ready()));
    Tablet { name: name.into(), member, pod, claim, node, report: None, failure, delay, healthy: false, available }
}

/// Health depends on who leads, so this runs again after an election. With no known leader, no tablet is healthy.
pub fn assess_health(shard: &mut ShardState) {
    let leader = shard.known_leader().map(|leader| leader.name.clone());
    let is_healthy = |tablet: &Tablet| {
        let (Some(leader), Some(report)) = (&leader, &tablet.report) else { return false };
        let follows = report.lag == Lag::InSync && report.term == shard.record.term && !shard.is_unreachable(tablet);
        tablet.is_ready() && !report.terminating && (tablet.name == *leader || follows)
    };
    let health: Vec<bool> = shard.tablets.iter().map(is_healthy).collect();
    for (tablet, healthy) in shard.tablets.iter_mut().zip(health) {
        tablet.healthy = healthy;
    }
}
