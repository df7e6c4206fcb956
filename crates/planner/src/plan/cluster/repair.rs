//! If a part is broken, a change to it skips the health check, so that a fix can always be applied.

use std::time::Duration;

use api::cluster::{Part, Run, UpdatePhase};
use api::names::POOLER;
use api::{Component, ConditionType, State};

use super::ClusterState;
use super::approval::window_opens_at;
use super::release::release;
use crate::observe::{self, Activity, Shard};
use crate::plan::Pass;
use crate::plan::status::root_cause;

/// A part that has been unhealthy this long is broken, not merely restarting.
const BROKEN_AFTER: Duration = Duration::from_secs(30);

pub fn release_repairs(cluster: &mut ClusterState, pass: &mut Pass, changed: &[&str]) {
    for name in changed {
        if is_repair(cluster, pass, name) {
            release(cluster, name);
        }
    }
}

pub fn is_repair(cluster: &ClusterState, pass: &mut Pass, name: &str) -> bool {
    may_go_early(cluster, name) && is_broken(cluster, pass, name)
}

/// Even a repair comes after the migrations and the updates of the parts that it depends on.
fn may_go_early(cluster: &ClusterState, name: &str) -> bool {
    let is_done = |other: &Component| match cluster.parts.get(&other.name) {
        Some(Part::Job(..) | Part::SchedulerJob(_) | Part::Skipped) => other.is_ready(),
        _ => !other.needs_update && cluster.is_started(&other.name),
    };
    match cluster.parts.get(name) {
        Some(Part::Shards { .. }) => true,
        Some(Part::Exec(_) | Part::Scheduler(_)) if !cluster.record.stopped.contains(name) => {
            cluster.parts.graph.ancestors(name).iter().filter_map(|other| cluster.component(other)).all(is_done)
        }
        _ => false,
    }
}

/// A failing pooler's old pods and settings keep serving, so it is no reason to restart tablets early.
fn only_poolers_fail(cluster: &ClusterState, group: &str) -> bool {
    let is_stalled = |shard: &&Shard| observe::true_condition(shard, ConditionType::Stalled).is_some();
    let blames_pooler = |shard: &Shard| root_cause(&observe::components(shard)).is_some_and(|it| it.name == POOLER);
    let stalled: Vec<&Shard> = cluster.shards.of_group(group).filter(is_stalled).collect();
    !stalled.is_empty() && stalled.into_iter().all(blames_pooler)
}

fn is_broken(cluster: &ClusterState, pass: &mut Pass, name: &str) -> bool {
    let Some(component) = cluster.component(name) else { return false };
    if component.state == State::Failed && !only_poolers_fail(cluster, name) {
        return true;
    }
    if component.healthy || cluster.is_resting(name) {
        return false;
    }
    // A follower that lags or clones is no reason to update outside the window, or to skip a `BeforeUpdate` job.
    let has_hooks = cluster.parts.iter().any(|(_, part)| matches!(part, Part::Job(Run::BeforeUpdate, _)));
    let would_skip =
        cluster.phase() != Some(UpdatePhase::Applying) && (has_hooks || window_opens_at(cluster, pass).is_some());
    if would_skip && cluster.activity(name) != Activity::PodNotReady {
        return false;
    }
    let is_down = |before: &Component| before.name == name && !before.healthy;
    let before = observe::components(cluster.subject).into_iter().find(is_down);
    before.and_then(|before| before.changed_at()).is_some_and(|since| pass.elapsed(since, BROKEN_AFTER))
}
