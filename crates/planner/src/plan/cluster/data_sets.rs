//! A job's completion holds only for the data that it ran on.

use std::collections::BTreeMap;

use api::cluster::{Part, Run};
use api::{Explanation, Reason};

use super::ClusterState;
use super::completions::prepares_data;
use crate::plan::Pass;
use crate::plan::cluster::completions;

impl ClusterState<'_, '_> {
    pub fn missed_jobs(&self) -> impl Iterator<Item = Explanation> {
        let missed =
            self.record.missed.iter().filter(|(job, _)| matches!(self.parts.get(job), Some(Part::Job(Run::Once, _))));
        missed.filter(|(job, _)| !self.is_per_shard(job)).map(|(job, shards)| {
            Reason::JobMissedShards.because(format!(
                "job {job} ran once, before {} of its shards existed, such as {}; set perShard to run it on \
                 every shard, the earlier ones too",
                shards.len(),
                shards.first().map_or("", String::as_str)
            ))
        })
    }
}

/// Reruns a job if a shard that it prepared has lost its data; a `Once` job only if all of its shards have.
pub fn check_data_sets(cluster: &mut ClusterState, pass: &mut Pass, name: &str, part: &Part) {
    if !prepares_data(part) || cluster.is_per_shard(name) {
        return;
    }
    let Some(current) = data_sets(cluster, name).filter(|current| !current.is_empty()) else { return };
    if completions::take_completion_from_data(cluster, pass, name, part, &current) {
        return;
    }
    let Some(before) = cluster.record.prepared.insert(name.into(), current.clone()) else { return };
    if matches!(part, Part::Job(Run::Once, _)) {
        note_missed(cluster, name, &before, &current);
    }
    let all_new = before.iter().all(|(shard, data)| current.get(shard) != Some(data));
    let some_lost = before.iter().any(|(shard, data)| current.get(shard).is_some_and(|now| now != data));
    // Pointing a job at other shards loses nothing, as long as one of the old ones still has its data.
    let mut still_has = |(shard, data): (&String, &String)| {
        cluster.shards.get(pass, shard).is_some_and(|shard| shard.data_set() == Some(data))
    };
    let all_lost = all_new && !before.iter().any(&mut still_has);
    match part {
        Part::SchedulerJob(_) if all_lost || some_lost => cluster.record.data_losses += 1,
        Part::Job(run, _) if all_lost || (some_lost && *run == Run::OnChange) => {
            cluster.record.jobs.entry(name.into()).or_default().completed = None
        }
        _ => {}
    }
}

fn note_missed(
    cluster: &mut ClusterState,
    job: &str,
    before: &BTreeMap<String, String>,
    current: &BTreeMap<String, String>,
) {
    let mut missed = cluster.record.missed.remove(job).unwrap_or_default();
    missed.extend(current.keys().filter(|shard| !before.contains_key(*shard)).cloned());
    missed.retain(|shard| current.contains_key(shard));
    if !missed.is_empty() && cluster.record.jobs.get(job).is_some_and(|history| history.completed.is_some()) {
        cluster.record.missed.insert(job.into(), missed);
    }
}

/// The data set of every shard that a job depends on, once all are known.
fn data_sets(cluster: &ClusterState, job: &str) -> Option<BTreeMap<String, String>> {
    let mut data_sets = BTreeMap::new();
    for group in cluster.parts.graph.ancestors(job) {
        if matches!(cluster.parts.get(group), Some(Part::Shards { .. })) {
            for shard in cluster.ranges(group).iter().map(|range| cluster.shard_name(group, range)) {
                let data_set = cluster.shards.owned_named(&shard)?.data_set()?;
                data_sets.insert(shard, data_set.into());
            }
        }
    }
    Some(data_sets)
}
