//! Reads the state of a pool off its StatefulSet, pods, nodes and Workloads.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use api::workload::{Assignments, MAX_UNITS, Placement, WorkloadSpec};
use api::{Invalid, Kind, keys};
use serde_json::Value;

use super::{Demand, State, Worker};
use crate::observe::{self, Node, Pod, PodPhase, Scheduler, StatefulSet, Workload};
use crate::plan::{Pass, World};

const MAX_PODS: u32 = 10_000;
const DEFAULT_UNREADY_AFTER: Duration = Duration::from_secs(60);

pub struct Pool<'w> {
    pub set: StatefulSet<'w>,
    pub state: State,
    /// Parallel to `state.pods`: each pod, and its assignments file.
    pub pods: Vec<(Option<Pod<'w>>, Assignments)>,
    /// Parallel to `state.workloads`: each Workload, and its data or what is wrong with it.
    pub workloads: Vec<(Workload<'w>, Result<Value, Invalid>)>,
    /// How many zones have a node that can take pods.
    pub zones: usize,
}

/// The whole state of a Scheduler's pool, as JSON.
pub fn snapshot(world: &World, scheduler: &str) -> Result<Value, String> {
    let mut pass = Pass::new(world, &Kind::Scheduler.key(scheduler));
    let object = pass.get::<Scheduler>(scheduler).ok_or_else(|| format!("there is no Scheduler named {scheduler}"))?;
    let policy: Placement = object.placement().ok_or_else(|| format!("Scheduler {scheduler} has no placement"))?;
    observe_pool(&mut pass, &policy).map(|pool| pool.state.to_json())
}

pub fn observe_pool<'w>(pass: &mut Pass<'w>, policy: &Placement) -> Result<Pool<'w>, String> {
    let name = policy.stateful_set.as_deref().unwrap_or_default();
    let set =
        pass.get::<StatefulSet>(name).ok_or_else(|| format!("spec.placement: there is no StatefulSet named {name}"))?;
    let (first, size) = (set.first_ordinal, set.replicas);
    let extent = size.max(set.pods);
    if extent > MAX_PODS {
        return Err(format!("spec.placement: StatefulSet {name} has over {MAX_PODS} replicas; lower them"));
    }
    let nodes: BTreeMap<&str, Node> = pass.all::<Node>().into_iter().map(|node| (node.object.name(), node)).collect();
    let zones = nodes
        .values()
        .filter(|node| node_fault(Some(**node)).is_none())
        .filter_map(|node| node.zone)
        .collect::<BTreeSet<_>>()
        .len();
    let mut pool = Pool {
        set,
        state: State { capacity: policy.capacity, ..State::default() },
        pods: Vec::new(),
        workloads: Vec::new(),
        zones,
    };

    // Pods beyond the size are on their way out, and may still hold units.
    for index in 0..extent {
        let pod_name = format!("{name}-{}", u64::from(first) + u64::from(index));
        let pod = pass.get::<Pod>(&pod_name).filter(|pod| pod.is_owned_by(name));
        let node_name = pod.and_then(|pod| pod.node);
        let node = node_name.and_then(|name| nodes.get(name)).copied();
        let lost =
            pod.and_then(|pod| node_name.and_then(|_| node_fault(node)).or_else(|| pod_fault(pass, &pod, policy)));
        let passing = match pod {
            _ if index >= size => Some("beyond the pool's size"),
            Some(pod) if pod.terminating() => Some("terminating"),
            Some(pod) if pod.phase == PodPhase::Running => None,
            _ => Some("pending"),
        };
        let node_index = intern(&mut pool.state.nodes, node_name.unwrap_or_default());
        let zone = intern(&mut pool.state.zones, node.and_then(|node| node.zone).unwrap_or_default());
        pool.state.pods.push(Worker {
            name: pod_name,
            node: node_index,
            zone,
            unschedulable: lost.or(passing),
            lost: lost.is_some(),
        });
        pool.pods.push((
            pod,
            pod.and_then(|pod| serde_json::from_str(pod.annotation(keys::ASSIGNMENTS)?).ok()).unwrap_or_default(),
        ));
    }
    let mut workloads: Vec<Workload> = pass.related();
    workloads.retain(|workload| !workload.terminating());
    workloads.sort_by_cached_key(|workload| workload.created());
    pool.add_workloads(&workloads, policy);
    Ok(pool)
}

fn intern(names: &mut Vec<String>, name: &str) -> usize {
    names.iter().position(|known| known == name).unwrap_or_else(|| {
        names.push(name.into());
        names.len() - 1
    })
}

fn node_fault(node: Option<Node>) -> Option<&'static str> {
    match node {
        None => Some("its node is missing"),
        Some(node) if node.is_cordoned => Some("its node is cordoned"),
        Some(node) => (!node.is_ready).then_some("its node is unreachable"),
    }
}

fn pod_fault(pass: &mut Pass, pod: &Pod, policy: &Placement) -> Option<&'static str> {
    if pod.annotation(keys::UNSCHEDULABLE).is_some_and(|value| value != "false") {
        return Some("annotated");
    }
    if pod.terminating() || pod.is_ready {
        return None;
    }
    let (since, fault) = match pod.phase {
        PodPhase::Running => (pod.readiness_changed?, "unready"),
        _ => (pod.created(), "long pending"),
    };
    pass.elapsed(since, policy.unready_after.map_or(DEFAULT_UNREADY_AFTER, |after| after.0)).then_some(fault)
}

impl<'w> Pool<'w> {
    fn add_workloads(&mut self, workloads: &[Workload<'w>], policy: &Placement) {
        let positions: BTreeMap<&str, usize> =
            self.state.pods.iter().enumerate().map(|(index, pod)| (pod.name.as_str(), index)).collect();
        let mut filed = BTreeMap::<&str, BTreeSet<(u32, usize)>>::new();
        for (pod, (_, file)) in self.pods.iter().enumerate() {
            file.workloads.iter().for_each(|entry| {
                filed.entry(&entry.name).or_default().extend(entry.units.iter().map(|unit| (*unit, pod)))
            });
        }
        let mut demands = Vec::new();
        for workload in workloads {
            let filed = filed.remove(workload.name()).unwrap_or_default();
            let meant = workload.placements();
            let meant = meant
                .iter()
                .filter_map(|entry| Some((entry, *positions.get(entry.pod.as_str())?)))
                .flat_map(|(entry, pod)| entry.units.iter().map(move |unit| (*unit, pod)));
            // A file may be ahead of a status that failed to be written. Where they differ, the status wins.
            let units: Vec<(u32, usize)> =
                filed.iter().copied().chain(meant).collect::<BTreeMap<_, _>>().into_iter().collect();
            let spec = check(workload, policy);
            demands.push(Demand {
                name: workload.name().into(),
                // An invalid Workload keeps the units that it has.
                wanted: spec.as_ref().map_or_else(
                    |_| units.last().map_or(0, |(unit, _)| unit.saturating_add(1).min(MAX_UNITS)),
                    |spec| spec.replicas.min(MAX_UNITS),
                ),
                reserved: units.iter().filter(|unit| !filed.contains(unit)).map(|(unit, _)| *unit).collect(),
                units,
            });
            self.workloads.push((*workload, spec.map(|spec| spec.data)));
        }
        self.state.workloads = demands;
    }
}

fn check(workload: &Workload, policy: &Placement) -> Result<WorkloadSpec, Invalid> {
    let spec: WorkloadSpec = observe::spec(workload)?;
    spec.check_data(policy.data_limit()).map(|()| spec)
}
