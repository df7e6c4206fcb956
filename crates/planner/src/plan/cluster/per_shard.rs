//! Jobs that run on each shard of a group. Each shard has a history of its own, which holds for its present data.

use std::collections::BTreeMap;

use api::{Component, Reason, State};
use protocol::KeyRange;
use serde::{Deserialize, Serialize};

use super::ClusterState;
use crate::observe::{Activity, Shard};
use crate::plan::Pass;
use crate::plan::jobs::{History, JobState, Wanted};
use crate::plan::status::{PartStatus, root_cause};
use crate::render::connections;

/// Status names at most this many of the shards that are done.
const NAMED: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ShardJob {
    pub data_set: String,
    pub history: History,
}

impl ShardJob {
    /// Data that was restored brings its own history, and data that has begun again empty has none.
    fn follow_data(&mut self, job: &str, shard: &Shard) {
        if let Some(data_set) = shard.data_set().filter(|data_set| *data_set != self.data_set) {
            self.data_set = data_set.into();
            self.history.restore(shard.status.restored.as_ref().and_then(|it| it.completed.get(job).cloned()));
        }
    }
}

impl ClusterState<'_, '_> {
    /// Whether a job is to log in as `user` on each shard of a group.
    pub fn needs_login_on_each_shard(&self, group: &str, user: &str) -> bool {
        let mut jobs = self.spec.jobs.iter().filter(|job| job.per_shard.as_deref() == Some(group));
        jobs.any(|job| job.connect_as.get(group).is_some_and(|other| other == user))
    }
}

/// At most `update.maxShards` run or have failed at a time, so a bad migration does not reach every shard.
pub fn run_on_each_shard(cluster: &mut ClusterState, pass: &mut Pass, group: &str, wanted: &Wanted) -> PartStatus {
    let mut before = cluster.record.shard_jobs.remove(wanted.name).unwrap_or_default();
    let ranges = cluster.ranges(group).iter();
    let shards: Vec<(String, KeyRange)> =
        ranges.map(|range| (cluster.shard_name(group, range), range.clone())).collect();
    let is_busy = |name: &String| before.get(name).is_some_and(|run| run.history.is_busy());
    let mut busy = shards.iter().filter(|(name, _)| is_busy(name)).count();

    let (mut runs, mut parts) = (BTreeMap::new(), Vec::new());
    for (name, range) in shards {
        let (mut run, shard) = (before.remove(&name).unwrap_or_default(), cluster.shards.owned_named(&name));
        busy -= usize::from(run.history.is_busy());
        shard.into_iter().for_each(|shard| run.follow_data(wanted.name, shard));
        let has_room = busy < cluster.spec.update.max_shards();
        let part = match shard {
            _ if run.history.is_done_with(&wanted.inputs) => Component::ready(&name, "").into(),
            Some(shard) => run_on_shard(cluster, pass, group, (shard, &range), &mut run.history, wanted, has_room),
            None => Component::blocked(&name, vec![group.into()]).into(),
        };
        busy += usize::from(run.history.is_busy());
        parts.push(PartStatus { component: Component { name: name.clone(), ..part.component }, ..part });
        runs.insert(name, run);
    }
    cluster.record.shard_jobs.insert(wanted.name.into(), runs);
    summarise(wanted.name, parts)
}

fn run_on_shard(
    cluster: &ClusterState,
    pass: &mut Pass,
    group: &str,
    (shard, range): (&Shard, &KeyRange),
    history: &mut History,
    wanted: &Wanted,
    has_room: bool,
) -> PartStatus {
    let user = cluster.spec.connect_as(wanted.name).and_then(|users| users.get(group));
    let template = &connections::on_shard(wanted.template, shard.name(), range, &shard.connection_secret(), user);
    let wanted = Wanted { template, ..wanted.clone() };
    match JobState::observe(pass, cluster.subject, history, &wanted) {
        JobState::Due if !history.is_busy() && !has_room => {
            Component::of(shard.name(), State::Blocked, Reason::Queued, "waiting for other shards").into()
        }
        state => state.act(pass, cluster.subject, history, wanted),
    }
}

fn summarise(job: &str, parts: Vec<PartStatus>) -> PartStatus {
    let is_running = parts.iter().any(|part| part.activity == Activity::RunningJob);
    let shards: Vec<Component> = parts.into_iter().map(|part| part.component).collect();
    let done: Vec<&str> = shards.iter().filter(|shard| shard.is_ready()).map(|shard| shard.name.as_str()).collect();
    let count = format!("done on {} of {} shards", done.len(), shards.len());
    let Some(cause) = root_cause(&shards) else {
        return Component::of(job, State::Ready, Reason::Completed, count).into();
    };
    let names = match done.len() {
        0 => String::new(),
        1..=NAMED => format!(" ({})", done.join(", ")),
        _ => format!(" ({}, …)", done[..NAMED].join(", ")),
    };
    let component = Component {
        name: job.into(),
        message: format!("{count}{names}; on {}: {}", cause.name, cause.message),
        needs_update: shards.iter().any(|shard| shard.needs_update),
        healthy: shards.iter().all(|shard| shard.healthy),
        ..cause.clone()
    };
    PartStatus { component, activity: if is_running { Activity::RunningJob } else { Activity::Other } }
}
