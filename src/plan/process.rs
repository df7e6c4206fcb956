//! Keeps the StatefulSet of an exec pool or a scheduler process in line with its spec.

use serde_json::{Value, json};

use super::{Pass, pods};
use crate::{
    api::{
        keys, names,
        object::{Kind, Object},
        parts::{Process, Storage, UpdateStrategy},
        status::{Component, State},
        values::amount,
    },
    render::{self, Owner},
};

/// The reason that a stopped process gives once its last pod is gone.
pub const STOPPED: &str = "Stopped";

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
    pub release_mark: Option<&'a str>,
}

impl Wanted<'_> {
    fn revision(&self) -> String {
        render::process::revision(&self.template, self.restart)
    }

    fn members<'w>(&self, pass: &Pass<'w>, owner: &Owner) -> Vec<&'w Object> {
        let set = names::set(owner.name(), self.name);
        pass.related(Kind::Pod).filter(|pod| pod.label(keys::SET) == Some(&set)).collect()
    }

    fn outdated<'w>(&self, pass: &Pass<'w>, owner: &Owner) -> Vec<&'w Object> {
        let revision = self.revision();
        self.members(pass, owner).into_iter().filter(|pod| pod.annotation(keys::REVISION) != Some(&revision)).collect()
    }

    /// Whether old pods have to go before anything new starts.
    pub fn must_stop(&self, pass: &Pass, owner: &Owner) -> bool {
        self.process.update_strategy == UpdateStrategy::Recreate && !self.outdated(pass, owner).is_empty()
    }
}

pub fn run(pass: &mut Pass, owner: &Owner, wanted: &Wanted) -> Component {
    let Wanted { name, process, .. } = *wanted;
    let (owner, set) = (owner.part(name), names::set(owner.name(), name));
    let observed = pass.mine(Kind::StatefulSet, &set);
    let (members, outdated) = (wanted.members(pass, &owner), wanted.outdated(pass, &owner));
    let template = render::process::template(&owner, &set, process, wanted.template.clone(), wanted.restart);

    let resume = observed.and_then(|set| set.annotation(keys::RESUME_REPLICAS)?.parse().ok());
    let replicas = process.replicas.or(resume).or(observed.map(|set| set.count("/spec/replicas"))).unwrap_or(1);
    let halted = wanted.stopped || wanted.must_stop(pass, &owner);
    let mut desired = render::process::stateful_set(&owner, &set, process, template, if halted { 0 } else { replicas });
    if halted {
        desired.body["metadata"]["annotations"][keys::RESUME_REPLICAS] = replicas.to_string().into();
    }
    if let Some(mark) = wanted.release_mark {
        desired.body["metadata"]["annotations"][keys::RELEASE] = mark.into();
    }
    if let Some(claims) = observed.map(|set| set.at("/spec/volumeClaimTemplates")).filter(|claims| !claims.is_null()) {
        // Kubernetes lets nobody change these, so the claims themselves are grown below.
        desired.body["spec"]["volumeClaimTemplates"] =
            json!([{"metadata": claims[0]["metadata"], "spec": claims[0]["spec"]}]);
    }
    let applied = pass.ensure(desired).filter(|set| set.observed());
    ensure_services(pass, &owner, &set, process);
    let claims = pass.related(Kind::PersistentVolumeClaim).filter(|claim| claim.label(keys::SET) == Some(&set));
    let shrinking = claims.filter_map(|claim| grow(pass, claim, process.storage.as_ref()?).err()).last();

    if applied.is_some() {
        // A StatefulSet waits for a broken pod to recover even when its successor would be the cure.
        outdated.iter().filter(|pod| !pods::is_ready(pod)).for_each(|pod| pass.delete(pod));
    }
    let ready = members.iter().filter(|pod| pods::is_ready(pod)).count();
    let progress = format!("{ready} of {replicas} pods are ready");
    let healthy = ready >= replicas as usize && !halted;
    let component = if let Some(message) = shrinking {
        Component::new(name, State::Failed, "CannotShrink", format!("storage.size: {message}"))
    } else if halted {
        let down = members.is_empty() && applied.is_some_and(|set| set.count("/status/replicas") == 0);
        let message = format!("stopped for an update; {} pods remain", members.len());
        Component::new(name, State::Updating, if down { STOPPED } else { "Stopping" }, message)
    } else if let Some((reason, message)) = members.iter().find_map(|pod| pods::trouble(pass, pod)) {
        Component::new(name, State::Failed, &reason, message)
    } else if !outdated.is_empty() {
        Component::new(name, State::Updating, "RollingOut", format!("{} pods are outdated; {progress}", outdated.len()))
    } else if healthy && applied.is_some() {
        Component::ready(name, progress)
    } else {
        Component::new(name, State::Pending, "PodsNotReady", progress)
    };
    Component { needs_update: halted || !outdated.is_empty(), ..component.healthy(healthy) }
}

/// Keeps a process from starting or changing while it waits. Scaling goes on, and a `Recreate` process that is about
/// to change stops for a `migration`.
pub fn hold(pass: &mut Pass, owner: &Owner, wanted: &Wanted, blocked_on: Vec<String>, migration: bool) -> Component {
    let Wanted { name, process, .. } = *wanted;
    let Some(observed) = pass.mine(Kind::StatefulSet, &names::set(owner.name(), name)) else {
        return Component::blocked(name, blocked_on);
    };
    let current = observed.at("/spec/template/metadata/annotations")[keys::REVISION] == wanted.revision();
    let stops = if current {
        observed.annotation(keys::RESUME_REPLICAS).is_some()
    } else {
        process.update_strategy == UpdateStrategy::Recreate
    };
    let stopped = wanted.stopped || (migration && stops);
    if current || stopped {
        return run(pass, owner, &Wanted { stopped, ..wanted.clone() });
    }
    if let Some(replicas) = process.replicas {
        pass.patch(observed, json!({"spec": {"replicas": replicas}}));
    }
    let healthy = observed.count("/status/readyReplicas") >= observed.count("/spec/replicas");
    Component { needs_update: true, healthy, ..Component::blocked(name, blocked_on) }
}

/// Removes a process that is no longer in the spec. Its volumes follow the retention that the StatefulSet has.
pub fn remove(pass: &mut Pass, owner: &Owner, name: &str) {
    let set = names::set(owner.name(), name);
    let objects = pass.related(Kind::StatefulSet).chain(pass.related(Kind::Service));
    for object in objects.filter(|object| object.name() == set || object.name() == names::set_pods(&set)) {
        pass.delete(object);
    }
}

fn ensure_services(pass: &mut Pass, owner: &Owner, set: &str, process: &Process) {
    for service in render::process::services(owner, set, process) {
        let headless = |service: &Object| service.at("/spec/clusterIP") == "None";
        match pass.mine(Kind::Service, service.name()) {
            // Gaining a first port or losing the last changes a field that is immutable.
            Some(observed) if headless(observed) != headless(&service) => pass.delete(observed),
            _ => drop(pass.ensure(service)),
        }
    }
}

/// Raises a claim's request to the size in `storage`. A smaller size is an error.
pub fn grow(pass: &mut Pass, claim: &Object, storage: &Storage) -> Result<(), String> {
    let (Some(size), Some(requested)) = (&storage.size, claim.text("/spec/resources/requests/storage")) else {
        return Ok(());
    };
    let current = amount(requested).unwrap_or_default();
    if size.amount() < current {
        return Err(format!(
            "volume {} has {requested} and cannot shrink to {}; set it back",
            claim.name(),
            size.as_str()
        ));
    }
    if size.amount() > current && claim.text("/status/phase") == Some("Bound") {
        pass.patch(claim, json!({"spec": {"resources": {"requests": {"storage": size}}}}));
    }
    Ok(())
}
