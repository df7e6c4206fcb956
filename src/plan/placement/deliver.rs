//! Carries a placement out: Workloads' statuses, workers' files, and the pool's size.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Shortage, Worker, compacted,
    observe::{Pool, observe},
    place, pods_needed,
};
use crate::{
    api::{
        self, keys,
        object::{Kind, Object, text},
        status::{Component, State},
        workload::{
            Assignment, Assignments, Autoscale, NO_ASSIGNMENTS, Placement, PodUnits, Strategy, Totals, WorkloadStatus,
        },
    },
    plan::{Pass, Step, status},
};

pub const NAME: &str = "placement";
const DEFAULT_QUIET_PERIOD: Duration = Duration::from_secs(300);
/// Placement is sticky, so units are not spread over a pool while more of it is just about to start.
const STARTING: Duration = Duration::from_secs(10);

/// What the autoscaler remembers.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// Since when the pool has been too large, and the demand when it was last looked at.
    surplus: Option<(Timestamp, u32)>,
    /// The size last asked for, and whether the StatefulSet was seen to have it.
    asked: Option<(u32, bool)>,
    /// What that was for: the StatefulSet's UID, the Scheduler's generation and its `retry` annotation.
    mandate: String,
}

/// For a Scheduler that does not exist, or places nothing.
pub fn orphan_workloads(pass: &mut Pass, scheduler: &str) {
    vacate_all_but(pass, &[]);
    report_unplaced(
        pass,
        "NoScheduler",
        &format!("spec.scheduler: there is no Scheduler named {scheduler} with a placement"),
    );
}

fn report_unplaced(pass: &mut Pass, reason: &str, message: &str) {
    for workload in pass.related(Kind::Workload) {
        let status = WorkloadStatus {
            pending: workload.count("/spec/replicas"),
            selector: selector(workload),
            ..WorkloadStatus::default()
        };
        status::publish_plain(pass, workload, None, Some((reason.into(), message.into())), "", api::json(&status));
    }
}

/// Empties the files of pods that hold units and are no longer of the pool, before the statuses forget them.
fn vacate_all_but(pass: &mut Pass, pool: &[Worker]) {
    let placements = pass.related(Kind::Workload).flat_map(|workload| workload.list("/status/placements"));
    let mut former: BTreeSet<&str> = placements.map(|entry| text(&entry["pod"])).collect();
    pool.iter().for_each(|pod| _ = former.remove(pod.name.as_str()));
    for name in former {
        if let Some(pod) = pass.get(Kind::Pod, name) {
            pass.patch(pod, json!({"metadata": {"annotations": {keys::ASSIGNMENTS: NO_ASSIGNMENTS}}}));
        }
    }
}

fn selector(workload: &Object) -> String {
    format!("{}={}", keys::WORKLOAD, workload.uid())
}

pub fn plan(pass: &mut Pass, subject: &Object, policy: &Placement, memory: &mut Memory) -> (Component, Option<Totals>) {
    let same_pool = |other: &&Object| other.text("/spec/placement/statefulSet") == policy.stateful_set.as_deref();
    let first = pass.all(Kind::Scheduler).into_iter().filter(same_pool).min_by_key(|other| other.created());
    if let Some(rival) = first.filter(|first| first.name() != subject.name()) {
        let message = format!("spec.placement: Scheduler {} already places on this pool; choose another", rival.name());
        vacate_all_but(pass, &[]);
        report_unplaced(pass, "PoolTaken", &message);
        return (Component::new(NAME, State::Failed, "PoolTaken", message), None);
    }
    let mut pool = match observe(pass, policy) {
        Ok(pool) => pool,
        Err(message) => {
            // Pods that outlive their StatefulSet keep their files, from which a successor takes the placement up again.
            report_unplaced(pass, "PoolMissing", &message);
            return (Component::new(NAME, State::Blocked, "PoolMissing", message), None);
        }
    };
    vacate_all_but(pass, &pool.state.pods);
    let size = pool.set.count("/spec/replicas") as usize;
    // An update has stopped the pool, and will give it its size back.
    let range = policy.autoscale.as_ref().filter(|_| pool.set.annotation(keys::RESUME_REPLICAS).is_none());
    let contested = range.is_some() && is_contested(subject, &pool, memory);
    let target = match range.filter(|_| !contested) {
        Some(range) => target_size(pass, &pool, policy, range, memory),
        None => size,
    };

    let young = |(pod, _): &(Option<&Object>, _)| {
        pod.map_or(!pool.set.observed(), |pod| {
            pod.text("/status/phase") == Some("Pending") && !pass.elapsed(pod.created(), STARTING)
        })
    };
    // If the same size was asked for before, it was refused, and nothing is coming.
    let growing = target > size && memory.asked != Some((target as u32, false));
    let waiting = policy.strategy == Strategy::Spread && (growing || pool.pods.iter().take(size).any(young));
    let mut shortages = BTreeMap::new();
    for mut change in place(&pool.state, policy, target) {
        let workload = &mut pool.state.workloads[change.workload];
        // What has to go goes at once; only new homes wait.
        change.units.retain(|unit| {
            !waiting || workload.wanted as usize <= workload.units.len() || workload.units.binary_search(unit).is_ok()
        });
        shortages.extend(change.shortage.map(|shortage| (change.workload, shortage)));
        workload.units = change.units;
    }
    let files = files(&mut pool);
    report(pass, &pool, &shortages);
    deliver(pass, &pool, &files);

    let vacated = pool.pods.iter().skip(target).all(|(_, file)| file.workloads.is_empty());
    if target > size || (target < size && vacated) {
        memory.asked = Some((target as u32, false));
        pass.patch(pool.set, json!({"spec": {"replicas": target}}));
    }
    let totals = Totals { pods: size as u32, ..pool.state.totals() };
    let component = if contested {
        let fix = format!("take replicas out of its manifest, then set the annotation {} to a new value", keys::RETRY);
        Component::new(
            NAME,
            State::Failed,
            "ReplicasContested",
            format!("something else sets the replicas of {}, so autoscaling has stopped; {fix}", pool.set.name()),
        )
        .healthy(true)
    } else {
        Component::ready(
            NAME,
            format!(
                "{} units are placed on {} pods, and {} pending",
                totals.placed, totals.schedulable_pods, totals.pending
            ),
        )
    };
    (component, Some(totals))
}

/// Whether somebody has overwritten the size that the autoscaler gave to a StatefulSet which is not Shardwright's.
fn is_contested(subject: &Object, pool: &Pool, memory: &mut Memory) -> bool {
    let mandate =
        format!("{}/{}/{}", pool.set.uid(), subject.generation(), subject.annotation(keys::RETRY).unwrap_or_default());
    if memory.mandate != mandate {
        *memory = Memory { mandate, ..Memory::default() };
    }
    let Some((asked, seen)) = &mut memory.asked else { return false };
    let kept = pool.set.count("/spec/replicas") == *asked;
    *seen |= kept;
    *seen && !kept && pool.set.owner().is_none()
}

fn target_size(pass: &mut Pass, pool: &Pool, policy: &Placement, range: &Autoscale, memory: &mut Memory) -> usize {
    let (size, needed) =
        (pool.set.count("/spec/replicas") as usize, pods_needed(&pool.state, policy, range, pool.zones));
    if needed >= size {
        memory.surplus = None;
        return needed;
    }
    let demand = pool.state.totals().expected;
    let since = memory.surplus.filter(|(_, before)| demand <= *before).map_or(pass.now, |(since, _)| since);
    memory.surplus = Some((since, demand));
    let quiet = pass.elapsed(since, range.quiet_period.map_or(DEFAULT_QUIET_PERIOD, |period| period.0));
    if quiet { compacted(&pool.state, policy, range, pool.zones, [needed, size]) } else { size }
}

/// The file that each pod should have now. A unit joins one only when no other shows it; until then it is reserved.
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
            .unwrap_or_else(|| json!({}));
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

fn report(pass: &mut Pass, pool: &Pool, shortages: &BTreeMap<usize, Shortage>) {
    for (index, (workload, (object, data))) in pool.state.workloads.iter().zip(&pool.workloads).enumerate() {
        let mut by_pod = BTreeMap::<usize, Vec<u32>>::new();
        workload.units.iter().for_each(|(unit, pod)| by_pod.entry(*pod).or_default().push(*unit));
        let placements = by_pod.into_iter().map(|(pod, units)| PodUnits {
            pod: pool.state.pods[pod].name.clone(),
            replicas: units.len() as u32,
            units,
        });
        let replicas = workload.units.len() as u32;
        let pending = workload.wanted.saturating_sub(replicas);
        let why = match shortages.get(&index) {
            Some(Shortage::NoSchedulablePods) => Some(("NoSchedulablePods", "no pod of the pool is schedulable")),
            Some(Shortage::NoCapacity) => Some(("NoCapacity", "every schedulable pod is full")),
            Some(Shortage::MaxPods) => {
                Some(("MaxPodsPerWorkload", "it is on as many pods as it may be, and those take no more"))
            }
            Some(Shortage::MaxSkew) => Some(("MaxSkew", "the pods that have room would break maxSkew")),
            None => (pending > 0).then_some(("PoolStarting", "more pods are about to start")),
        };
        let busy = why.map(|(reason, why)| (reason.into(), format!("{pending} units are pending: {why}")));
        let busy = busy.or_else(|| {
            (!workload.reserved.is_empty()).then(|| ("Delivering".into(), "writing the workers' files".into()))
        });
        let stuck = data.as_ref().err().map(|invalid| ("InvalidSpec".into(), invalid.to_string()));
        let status = WorkloadStatus {
            replicas,
            pending,
            placements: placements.collect(),
            selector: selector(object),
            ..WorkloadStatus::default()
        };
        status::publish_plain(pass, object, stuck, busy, "every unit is placed", api::json(&status));
    }
}

fn deliver(pass: &mut Pass, pool: &Pool, files: &[Assignments]) {
    for ((pod, shown), file) in pool.pods.iter().zip(files) {
        // The label brings the pods of a user's StatefulSet under the operator's watch.
        let marked = |pod: &Object| pod.label(keys::MANAGED).is_some() && pod.annotation(keys::ASSIGNMENTS).is_some();
        if let Some(pod) = pod.filter(|pod| shown != file || !marked(pod)) {
            let metadata = json!({"resourceVersion": pod.version(), "labels": {keys::MANAGED: "true"}, "annotations": {keys::ASSIGNMENTS: api::json(file).to_string()}});
            pass.push(Step::Patch { key: pod.key(), patch: json!({"metadata": metadata}) });
        }
    }
}
