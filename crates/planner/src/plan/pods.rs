//! What keeps a pod from running, and when that counts as a failure.

use std::time::Duration;

use api::{Explanation, Object, Reason, State};
use jiff::Timestamp;

use super::Pass;
use super::execute::Failure;
use crate::observe::{PersistentVolumeClaim, Pod};
use crate::render::rehearsal;

/// A new pod is briefly unschedulable, or unmounted, while its volume is made.
const GRACE: Duration = Duration::from_secs(15);
/// Time for an autoscaler to add a node, or for a volume to be attached.
const TIMEOUT: Duration = Duration::from_secs(300);
/// Time for Kubernetes to make the pods of a Job or a StatefulSet.
const CREATION_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct PodProblem {
    pub why: Explanation,
    /// Whether waiting is unlikely to mend it.
    pub is_lasting: bool,
}

impl PodProblem {
    pub fn lasting(why: Explanation) -> Self {
        Self { why, is_lasting: true }
    }

    pub fn state(&self) -> State {
        if self.is_lasting { State::Failed } else { State::Pending }
    }
}

pub fn problem(pass: &mut Pass, pod: &Pod) -> Option<PodProblem> {
    pod.container_failure()
        .map(PodProblem::lasting)
        .or_else(|| unscheduled(pass, pod))
        .or_else(|| unprepared(pass, pod))
}

/// The first lasting problem among `pods`, or else the first problem.
pub fn worst_problem(pass: &mut Pass, pods: &[Pod]) -> Option<PodProblem> {
    pods.iter().filter_map(|pod| problem(pass, pod)).min_by_key(|problem| !problem.is_lasting)
}

fn unscheduled(pass: &mut Pass, pod: &Pod) -> Option<PodProblem> {
    let (since, why) = pod.unschedulable().filter(|(since, _)| pass.elapsed(*since, GRACE))?;
    let is_overdue = pass.elapsed(since, TIMEOUT);
    let mut claims = pod.awaited_claims().into_iter().filter_map(|name| pass.get::<PersistentVolumeClaim>(name));
    let Some(claim) = claims.find(|claim| !claim.is_bound) else {
        return Some(PodProblem { why, is_lasting: is_overdue });
    };
    let cause = match claim.class {
        Some(class) if claim.has_provisioner => format!("StorageClass {class} has made none yet"),
        Some(class) => format!("StorageClass {class} does not exist, or makes none; correct storage.className"),
        None => "there is no default StorageClass; set storage.className".into(),
    };
    let why = Reason::VolumeUnbound.because(format!("claim {} has no volume: {cause}", claim.name()));
    Some(PodProblem { why, is_lasting: is_overdue || !claim.has_provisioner })
}

fn unprepared(pass: &mut Pass, pod: &Pod) -> Option<PodProblem> {
    let since = pod.unprepared_since().filter(|since| pass.elapsed(*since, GRACE))?;
    let name = pod.name();
    if let Some(missing) = pod.mounted_objects().into_iter().find(|key| pass.look_up(key).is_none()) {
        let message = format!("pod {name} mounts {missing}, which does not exist; create it, or correct the template");
        return Some(PodProblem::lasting(Reason::PodNotStarted.because(message)));
    }
    let message = format!("pod {name} waits for its volumes or its network; see kubectl describe pod {name}");
    Some(PodProblem { why: Reason::PodNotStarted.because(message), is_lasting: pass.elapsed(since, TIMEOUT) })
}

/// Why the API server refuses the pods of a Job or a StatefulSet that has lacked one for a while. This takes a dry run,
/// since Kubernetes reports the refusal only in Events, which expire.
pub fn refusal(pass: &mut Pass, workload: &Object, lacking_since: Timestamp) -> Option<Explanation> {
    if !pass.elapsed(lacking_since, CREATION_GRACE) {
        return None;
    }
    let Failure::Refused(why) = pass.dry_run(rehearsal::children(workload))? else { return None };
    Some(Reason::Refused.because(format!("{} cannot make its pods: {why}", workload.key())))
}
