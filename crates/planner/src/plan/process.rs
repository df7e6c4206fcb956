//! Keeps the StatefulSet of an exec pool or a scheduler process in line with its spec.

use api::parts::{Process, UpdateStrategy};
use api::{Component, Explanation, Kind, Reason, State, keys, names};
use serde_json::Value;

use super::status::PartStatus;
use super::{Pass, pods, volumes};
use crate::observe::{self, Activity, PersistentVolumeClaim, Pod, Service, StatefulSet, View};
use crate::render::{self, Owner, patch};

#[derive(Clone)]
pub struct Wanted<'a> {
    pub name: &'a str,
    pub process: &'a Process,
    /// The user's template with defaults and connections added.
    pub template: Value,
    pub restart: &'a str,
    /// Whether an update has asked for no pods at all.
    pub stopped: bool,
    /// The [`keys::RELEASE`] annotation.
    pub release_count: Option<&'a str>,
}

impl Wanted<'_> {
    fn revision(&self) -> String {
        render::process::revision(&self.template, self.restart)
    }

    fn pods<'w>(&self, pass: &Pass<'w>, owner: &Owner) -> Vec<Pod<'w>> {
        pass.related_with_label(keys::SET, &names::set(owner.name(), self.name))
    }

    fn outdated<'w>(&self, pods: &[Pod<'w>]) -> Vec<Pod<'w>> {
        let revision = self.revision();
        pods.iter().copied().filter(|pod| pod.annotation(keys::REVISION) != Some(&revision)).collect()
    }

    /// Whether old pods have to go before anything new starts.
    pub fn must_stop(&self, pass: &Pass, owner: &Owner) -> bool {
        self.process.update_strategy == UpdateStrategy::Recreate && !self.outdated(&self.pods(pass, owner)).is_empty()
    }
}

pub fn run(pass: &mut Pass, owner: &Owner, wanted: &Wanted) -> PartStatus {
    let Wanted { name, process, .. } = *wanted;
    let (owner, set) = (owner.part(name), names::set(owner.name(), name));
    let observed = pass.owned::<StatefulSet>(&set);
    let replicas = process.replicas.or(observed.map(|set| set.resume_replicas.unwrap_or(set.replicas))).unwrap_or(1);
    let is_halted = wanted.stopped || wanted.must_stop(pass, &owner);

    let template = render::process::template(&owner, &set, process, wanted.template.clone(), wanted.restart);
    let mut desired =
        render::process::stateful_set(&owner, &set, process, template, if is_halted { 0 } else { replicas });
    render::annotate(&mut desired, keys::RESUME_REPLICAS, is_halted.then(|| replicas.to_string()).as_deref());
    render::annotate(&mut desired, keys::RELEASE, wanted.release_count);
    if let Some(claim) = observed.and_then(|set| set.claim_template) {
        // Kubernetes lets nobody change the template, so the claims themselves are grown.
        render::process::set_claim_template(&mut desired, claim);
    }
    let applied = match observed {
        Some(observed) if replace_unused_claims(pass, &observed, process) => None,
        _ => pass.ensure(pass.platform().fit(desired)).filter(|set| set.observed()).map(StatefulSet::of),
    };
    ensure_services(pass, &owner, &set, process);
    let unfit_volumes = observed.and_then(|set| fit_volumes(pass, &set, process));

    let pods = wanted.pods(pass, &owner);
    let outdated = wanted.outdated(&pods);
    if applied.is_some() {
        // A StatefulSet waits for a broken pod to recover, even when the new template would mend it.
        for pod in outdated.iter().filter(|pod| !pod.is_ready) {
            pass.delete(pod);
        }
    }

    let ready = pods.iter().filter(|pod| pod.is_ready).count();
    let progress = format!("{ready} of {replicas} pods are ready");
    let healthy = ready >= replicas as usize && !is_halted;
    let status = |state, reason, message: String, activity| {
        let component = Component::of(name, state, reason, message);
        let needs_update = is_halted || !outdated.is_empty();
        PartStatus { component: Component { needs_update, healthy, ..component }, activity }
    };
    if let Some(why) = unfit_volumes {
        status(State::Failed, why.reason, why.message, Activity::Other)
    } else if is_halted {
        let message = format!("stopped for an update; {} pods remain", pods.len());
        if pods.is_empty() && applied.is_some_and(|set| set.pods == 0) {
            status(State::Updating, Reason::Stopped, message, Activity::Stopped)
        } else {
            status(State::Updating, Reason::Stopping, message, Activity::Other)
        }
    } else if let Some(problem) = pods::worst_problem(pass, &pods) {
        status(problem.state(), problem.why.reason, problem.why.message, Activity::PodNotReady)
    } else if let Some(why) =
        applied.filter(|_| pods.len() < replicas as usize).and_then(|set| refusal(pass, &set, name))
    {
        status(State::Failed, why.reason, why.message, Activity::PodNotReady)
    } else if !outdated.is_empty() {
        let message = format!("{} pods are outdated; {progress}", outdated.len());
        status(State::Updating, Reason::RollingOut, message, Activity::Other)
    } else if healthy && applied.is_some() {
        status(State::Ready, Reason::Ready, progress, Activity::Other)
    } else {
        status(State::Pending, Reason::PodsNotReady, progress, Activity::PodNotReady)
    }
}

/// Keeps a process from starting or changing while it waits for `blocked_on`. Scaling goes on. If one of those is
/// about to change, as a migration is, a `Recreate` process that will change too is stopped.
pub fn wait(pass: &mut Pass, owner: &Owner, wanted: &Wanted, blocked_on: &[&Component]) -> PartStatus {
    let Wanted { name, process, .. } = *wanted;
    let blocked = Component::blocked(name, blocked_on.iter().map(|other| other.name.clone()).collect());
    let Some(observed) = pass.owned::<StatefulSet>(&names::set(owner.name(), name)) else { return blocked.into() };
    let is_current = observed.revision == Some(&wanted.revision());
    let stops_for_migrations = if is_current {
        observed.resume_replicas.is_some()
    } else {
        process.update_strategy == UpdateStrategy::Recreate
    };
    let stopped = wanted.stopped || (stops_for_migrations && blocked_on.iter().any(|other| other.needs_update));
    if is_current || stopped {
        return run(pass, owner, &Wanted { stopped, ..wanted.clone() });
    }
    if let Some(replicas) = process.replicas {
        pass.patch(&observed, patch::replicas(replicas));
    }
    Component { needs_update: true, healthy: observed.ready_pods >= observed.replicas, ..blocked }.into()
}

/// Removes a process that is no longer in the spec. Its volumes follow the retention that the StatefulSet has.
pub fn remove(pass: &mut Pass, owner: &Owner, name: &str) {
    let set = names::set(owner.name(), name);
    let objects = pass.related_of_kind(Kind::StatefulSet).chain(pass.related_of_kind(Kind::Service));
    for object in objects.filter(|object| object.name() == set || object.name() == names::set_pods(&set)) {
        pass.delete(object);
    }
}

fn ensure_services(pass: &mut Pass, owner: &Owner, set: &str, process: &Process) {
    for desired in render::process::services(owner, set, process) {
        match pass.owned::<Service>(desired.name()) {
            // Gaining a first port or losing the last changes a field that is immutable.
            Some(observed) if observed.is_headless != Service::of(&desired).is_headless => pass.delete(&observed),
            _ => _ = pass.ensure(desired),
        }
    }
}

/// Why the StatefulSet makes no more pods, once the part has been short of them for a while.
fn refusal(pass: &mut Pass, set: &StatefulSet, part: &str) -> Option<Explanation> {
    let subject = pass.look_up(&pass.subject.clone())?;
    let before = observe::components(subject).into_iter().find(|before| before.name == part && !before.healthy)?;
    // Reporting the refusal changes the state to `Failed`, which must not restart the wait.
    let since = if before.state == State::Failed { set.created() } else { before.changed_at()? };
    pods::refusal(pass, set, since)
}

/// A claim template is immutable, and may be why the StatefulSet has no volume. So while no claim is bound, a new
/// class or size recreates the StatefulSet. Returns whether that is under way.
fn replace_unused_claims(pass: &mut Pass, set: &StatefulSet, process: &Process) -> bool {
    let claims = pass.related_with_label::<PersistentVolumeClaim>(keys::SET, set.name());
    if process.storage.as_ref().is_none_or(|storage| set.claims_as(storage))
        || claims.iter().any(|claim| claim.names_data)
    {
        return false;
    }
    pass.delete(set);
    pass.after(vec![set.key()], |pass| claims.iter().for_each(|claim| pass.delete(claim)));
    true
}

/// Grows the volumes. Returns why they cannot have the spec's class or size, if so.
fn fit_volumes(pass: &mut Pass, set: &StatefulSet, process: &Process) -> Option<Explanation> {
    let storage = process.storage.as_ref()?;
    let claims = pass.related_with_label::<PersistentVolumeClaim>(keys::SET, set.name());
    if !set.has_class_of(storage) && claims.iter().any(|claim| claim.names_data) {
        let fix = "volumes of another class are bound; name theirs, and add another pool for the new one";
        return Some(Reason::InvalidSpec.because(format!("storage.className: {fix}")));
    }
    let refusals: Vec<_> = claims.iter().filter_map(|claim| volumes::grow(pass, claim, storage).err()).collect();
    refusals.last().map(|why| why.reason.because(format!("storage.size: {}", why.message)))
}
