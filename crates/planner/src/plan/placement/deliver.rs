//! Carries a placement out: Workloads' statuses, workers' files, and the pool's size.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use api::workload::{Assignment, Assignments, NO_ASSIGNMENTS, Placement, Strategy, Totals};
use api::{Component, Key, Object, Reason, State, keys};
use serde_json::Value;

use super::pool::{Pool, observe_pool};
use super::report::{report, report_unplaced};
use super::{Autoscaler, Shortage, Worker, place};
use crate::observe::{Pod, PodPhase, Scheduler, Workload};
use crate::plan::{Pass, drift};
use crate::render::patch::{self, Metadata};

pub const NAME: &str = "placement";
/// Placement is sticky, so units are not spread over a pool while more of it is just about to start.
const STARTING: Duration = Duration::from_secs(10);

/// For a Scheduler that does not exist, or places nothing.
pub fn orphan_workloads(pass: &mut Pass, scheduler: &str) {
    let vacated = vacate_all_but(pass, &[]);
    let message = format!("spec.scheduler: there is no Scheduler named {scheduler} with a placement");
    pass.after(vacated, |pass| report_unplaced(pass, &Reason::NoScheduler.because(message)));
}

pub fn plan(
    pass: &mut Pass,
    subject: &Object,
    policy: &Placement,
    autoscaler: &mut Autoscaler,
) -> (Component, Option<Totals>) {
    let on_this_pool = pass.all::<Scheduler>().into_iter().filter(|other| other.pool == policy.stateful_set.as_deref());
    if let Some(first) = on_this_pool.min_by_key(|other| other.created()).filter(|first| first.name() != subject.name())
    {
        let message = format!("spec.placement: Scheduler {} already places on this pool; choose another", first.name());
        let why = Reason::PoolTaken.because(message);
        let vacated = vacate_all_but(pass, &[]);
        pass.after(vacated, |pass| report_unplaced(pass, &why));
        return (Component::explained(NAME, State::Failed, why), None);
    }
    let mut pool = match observe_pool(pass, policy) {
        Ok(pool) => pool,
        Err(message) => {
            // Pods that outlive their StatefulSet keep their files, so a new StatefulSet resumes the placement.
            let why = Reason::PoolMissing.because(message);
            report_unplaced(pass, &why);
            return (Component::explained(NAME, State::Blocked, why), None);
        }
    };
    let vacated = vacate_all_but(pass, &pool.state.pods);

    let size = pool.set.replicas as usize;
    // While an update has the pool stopped, the autoscaler leaves its size alone.
    let range = if pool.set.resume_replicas.is_some() { None } else { policy.autoscale.as_ref() };
    let is_contested = range.is_some() && autoscaler.is_contested(subject, &pool);
    let target = match range {
        Some(range) if !is_contested => autoscaler.target_size(pass, &pool, policy, range),
        _ => size,
    };
    let is_growing = target > size && !autoscaler.was_refused(target);
    let awaits_pods = policy.strategy == Strategy::Spread && (is_growing || has_starting_pods(pass, &pool));
    let shortages = assign(&mut pool, policy, target, awaits_pods);
    let files = files(&mut pool);
    pass.after(vacated, |pass| {
        report(pass, &pool, &shortages);
        deliver(pass, &pool, &files);
    });
    let surplus_is_empty = pool.pods.iter().skip(target).all(|(_, file)| file.workloads.is_empty());
    if target > size || (target < size && surplus_is_empty) {
        autoscaler.resize(pass, &pool, target);
    }

    let totals = Totals { pods: pool.set.replicas, ..pool.state.totals() };
    (component(&pool, &totals, is_contested), Some(totals))
}

fn component(pool: &Pool, totals: &Totals, is_contested: bool) -> Component {
    if is_contested {
        let fix = format!("take replicas out of its manifest, then set the annotation {} to a new value", keys::RETRY);
        let message =
            format!("something else sets the replicas of {}, so autoscaling has stopped; {fix}", pool.set.name());
        return Component::of(NAME, State::Failed, Reason::ReplicasContested, message).healthy(true);
    }
    let Totals { placed, schedulable_pods, pending, .. } = totals;
    Component::ready(NAME, format!("{placed} units are placed on {schedulable_pods} pods, and {pending} pending"))
}

/// Empties the files of pods that hold units and are no longer of the pool, and returns those pods. Until that has
/// worked, no status may forget them and no other pod may get their units.
fn vacate_all_but(pass: &mut Pass, pool: &[Worker]) -> Vec<Key> {
    let in_pool: HashSet<&str> = pool.iter().map(|worker| worker.name.as_str()).collect();
    let named = pass.related::<Workload>().into_iter().flat_map(|workload| workload.pods());
    let former: BTreeSet<&str> = named.filter(|pod| !in_pool.contains(pod)).collect();
    let pods: Vec<Pod> = former.iter().filter_map(|name| pass.get(name)).collect();
    for pod in &pods {
        pass.patch(pod, patch::annotation(keys::ASSIGNMENTS, Some(NO_ASSIGNMENTS)));
    }
    pods.iter().map(|pod| pod.key()).collect()
}

fn has_starting_pods(pass: &mut Pass, pool: &Pool) -> bool {
    pool.pods.iter().take(pool.set.replicas as usize).any(|(pod, _)| match pod {
        Some(pod) => pod.phase == PodPhase::Pending && !pass.elapsed(pod.created(), STARTING),
        None => !pool.set.observed(),
    })
}

/// Places on the first `size` pods. While `awaits_pods`, units are still taken off pods, but none gets a new one.
fn assign(pool: &mut Pool, policy: &Placement, size: usize, awaits_pods: bool) -> BTreeMap<usize, Shortage> {
    let mut shortages = BTreeMap::new();
    for mut change in place(&pool.state, policy, size) {
        let workload = &mut pool.state.workloads[change.workload];
        if awaits_pods && workload.wanted as usize > workload.units.len() {
            change.units.retain(|unit| workload.units.binary_search(unit).is_ok());
        }
        shortages.extend(change.shortage.map(|shortage| (change.workload, shortage)));
        workload.units = change.units;
    }
    shortages
}

/// The file that each pod should have now. A unit enters a file only when no other has it; until then it is reserved.
fn files(pool: &mut Pool) -> Vec<Assignments> {
    let mut shown = BTreeMap::<&str, (Vec<(u32, usize)>, &Value)>::new();
    for (pod, entry) in
        pool.pods.iter().enumerate().flat_map(|(pod, (_, file))| file.workloads.iter().map(move |entry| (pod, entry)))
    {
        shown
            .entry(&entry.name)
            .or_insert((Vec::new(), &entry.data))
            .0
            .extend(entry.units.iter().map(|unit| (*unit, pod)));
    }
    let mut files = vec![Assignments::default(); pool.pods.len()];
    for (workload, (_, data)) in pool.state.workloads.iter_mut().zip(&pool.workloads) {
        let (mut shown, last_data) = shown.remove(workload.name.as_str()).unwrap_or((Vec::new(), &Value::Null));
        shown.sort_unstable();
        let data = Some(data.as_ref().unwrap_or(last_data))
            .filter(|data| !data.is_null())
            .cloned()
            .unwrap_or_else(|| Value::Object(Default::default()));
        workload.reserved.clear();
        for &(unit, pod) in &workload.units {
            let here = shown.binary_search(&(unit, pod)).is_ok();
            workload.reserved.extend((!here).then_some(unit));
            if here || shown.binary_search_by_key(&unit, |(unit, _)| *unit).is_err() {
                match files[pod].workloads.last_mut().filter(|entry| entry.name == workload.name) {
                    Some(entry) => entry.units.push(unit),
                    None => files[pod].workloads.push(Assignment {
                        name: workload.name.clone(),
                        units: vec![unit],
                        data: data.clone(),
                    }),
                }
            }
        }
    }
    files
}

fn deliver(pass: &mut Pass, pool: &Pool, files: &[Assignments]) {
    for ((pod, shown), file) in pool.pods.iter().zip(files) {
        let Some(pod) = pod else { continue };
        let is_managed = pod.label(keys::MANAGED).is_some() && pod.annotation(keys::ASSIGNMENTS).is_some();
        if shown != file || !is_managed {
            let mut metadata = Metadata::default();
            // The label brings the pods of a user's StatefulSet under the operator's watch.
            metadata.label(keys::MANAGED, Some("true"));
            metadata.annotate(keys::ASSIGNMENTS, Some(&protocol::json(file).to_string()));
            pass.push(drift::compare_and_swap(pod, metadata.patch()));
        }
    }
}
