//! Workloads' statuses.

use std::collections::BTreeMap;

use api::workload::{PodUnits, WorkloadStatus};
use api::{Explanation, Reason, keys};

use super::pool::Pool;
use super::{Demand, Shortage};
use crate::observe::Workload;
use crate::plan::Pass;
use crate::plan::status::{Readiness, publish_plain};

fn selector(workload: &Workload) -> String {
    format!("{}={}", keys::WORKLOAD, workload.uid())
}

pub fn report_unplaced(pass: &mut Pass, why: &Explanation) {
    for workload in pass.related::<Workload>() {
        let status =
            WorkloadStatus { pending: workload.replicas, selector: selector(&workload), ..WorkloadStatus::default() };
        publish_plain(pass, &workload, Readiness::Reconciling, why, &status);
    }
}

/// `shortages` is by the Workload's position in the pool.
pub fn report(pass: &mut Pass, pool: &Pool, shortages: &BTreeMap<usize, Shortage>) {
    for (index, (demand, (workload, data))) in pool.state.workloads.iter().zip(&pool.workloads).enumerate() {
        let replicas = demand.units.len() as u32;
        let pending = demand.wanted.saturating_sub(replicas);
        let shortage = shortages.get(&index);
        let (readiness, why) = if let Err(invalid) = data {
            (Readiness::Stalled, Reason::InvalidSpec.because(invalid.to_string()))
        } else if shortage.is_some() || pending > 0 {
            (Readiness::Reconciling, explain(shortage).about(&format!("{pending} units are pending")))
        } else if !demand.reserved.is_empty() {
            (Readiness::Reconciling, Reason::Delivering.because("writing the workers' files"))
        } else {
            (Readiness::Ready, Reason::Ready.because("every unit is placed"))
        };
        let placements = placements(pool, demand);
        let status =
            WorkloadStatus { replicas, pending, placements, selector: selector(workload), ..WorkloadStatus::default() };
        publish_plain(pass, workload, readiness, &why, &status);
    }
}

fn placements(pool: &Pool, demand: &Demand) -> Vec<PodUnits> {
    let mut by_pod = BTreeMap::<usize, Vec<u32>>::new();
    for (unit, pod) in &demand.units {
        by_pod.entry(*pod).or_default().push(*unit);
    }
    let entry = |(pod, units): (usize, Vec<u32>)| PodUnits {
        pod: pool.state.pods[pod].name.clone(),
        replicas: units.len() as u32,
        units,
    };
    by_pod.into_iter().map(entry).collect()
}

fn explain(shortage: Option<&Shortage>) -> Explanation {
    match shortage {
        Some(Shortage::NoSchedulablePods) => Reason::NoSchedulablePods.because("no pod of the pool is schedulable"),
        Some(Shortage::NoCapacity) => Reason::NoCapacity.because("every schedulable pod is full"),
        Some(Shortage::MaxPods) => {
            Reason::MaxPodsPerWorkload.because("it is on as many pods as it may be, and those take no more")
        }
        Some(Shortage::MaxSkew) => Reason::MaxSkew.because("the pods that have room would break maxSkew"),
        None => Reason::PoolStarting.because("more pods are about to start"),
    }
}
