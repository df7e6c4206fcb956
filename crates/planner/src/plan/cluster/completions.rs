//! Job completions travel with the data: into each shard's backups, and back out of restored data.

use std::collections::BTreeMap;

use api::cluster::{Part, Run};
use api::keys;
use protocol::backup::{CompletedJobs, RestoredJob};
use protocol::{Completions, digest};

use super::ClusterState;
use super::per_shard::ShardJob;
use crate::plan::{Pass, scheduler};
use crate::render::patch;

/// Each shard's data set.
type DataSets = BTreeMap<String, String>;

/// If data that a job depends on has been restored, takes the job's completion from there, and returns true.
pub fn take_completion_from_data(
    cluster: &mut ClusterState,
    pass: &mut Pass,
    job: &str,
    part: &Part,
    current: &DataSets,
) -> bool {
    let before = cluster.record.prepared.get(job);
    let is_new = |shard: &String| before.is_none_or(|before| before.get(shard) != current.get(shard));
    let restored = |shard: &String| cluster.shards.owned_named(shard)?.status.restored.as_ref();
    if !current.keys().any(|shard| is_new(shard) && restored(shard).is_some()) {
        return false;
    }
    let of_new: Vec<Option<String>> = current
        .keys()
        .filter(|shard| is_new(shard))
        .map(|shard| restored(shard)?.completed.get(job).cloned())
        .collect();
    let of_others = (of_new.len() < current.len()).then(|| completion(cluster, pass, job, part));
    let seen: Vec<Option<String>> = of_new.into_iter().chain(of_others).collect();

    // If the shards disagree, the job runs again, unless it is a `Once` job.
    let any = seen.iter().flatten().next().cloned();
    let completed =
        any.filter(|any| matches!(part, Part::Job(Run::Once, _)) || seen.iter().all(|it| it.as_ref() == Some(any)));
    if matches!(part, Part::SchedulerJob(_)) {
        cluster.record.restored_jobs.insert(job.into(), RestoredJob { data_sets: digest(current), completed });
    } else {
        cluster.record.jobs.entry(job.into()).or_default().restore(completed);
    }
    cluster.record.prepared.insert(job.into(), current.clone());
    true
}

fn completion(cluster: &ClusterState, pass: &mut Pass, job: &str, part: &Part) -> Option<String> {
    match part {
        Part::SchedulerJob(_) => {
            scheduler::completion(pass, cluster.owner.name(), job, cluster.record.restored_jobs.get(job))
        }
        _ => cluster.record.jobs.get(job)?.completed.clone(),
    }
}

/// The `perShard` jobs that have run on a shard's present data.
fn completed_on(cluster: &ClusterState, shard: &str, data_set: &str) -> Completions {
    let jobs = cluster
        .record
        .shard_jobs
        .iter()
        .filter(|(job, _)| cluster.is_per_shard(job) && cluster.parts.get(job).is_some_and(prepares_data));
    let completion = |(job, runs): (&String, &BTreeMap<String, ShardJob>)| {
        Some((job.clone(), runs.get(shard).filter(|run| run.data_set == data_set)?.history.completed.clone()?))
    };
    jobs.filter_map(completion).collect()
}

/// Tells each shard that is backed up which jobs have run on its data.
pub fn pass_on_completions(cluster: &ClusterState, pass: &mut Pass) {
    let groups: Vec<String> = cluster.backed_up_groups().map(Into::into).collect();
    for group in groups {
        let jobs = cluster
            .parts
            .iter()
            .filter(|(name, part)| prepares_data(part) && cluster.parts.graph.ancestors(name).contains(group.as_str()));
        let jobs: Vec<(&str, &Part)> = jobs.filter(|(name, _)| !cluster.is_per_shard(name)).collect();
        let completed: Completions = jobs
            .iter()
            .filter_map(|(job, part)| Some((job.to_string(), completion(cluster, pass, job, part)?)))
            .collect();
        for shard in cluster.shards.of_group(&group) {
            let Some(data_set) = shard.data_set() else { continue };
            let holds_here = |job: &str| {
                cluster
                    .record
                    .prepared
                    .get(job)
                    .and_then(|sets| sets.get(shard.name()))
                    .is_some_and(|it| it == data_set)
            };
            if jobs.iter().all(|(job, _)| holds_here(job)) {
                let jobs = completed.clone().into_iter().chain(completed_on(cluster, shard.name(), data_set)).collect();
                let note = protocol::json(&CompletedJobs { data_set: data_set.into(), jobs });
                pass.patch(shard, patch::annotation(keys::COMPLETED, Some(&note.to_string())));
            }
        }
    }
}

/// Whether the part is a job whose completion belongs to the data. A hook's completion belongs to an update.
pub fn prepares_data(part: &Part) -> bool {
    matches!(part, Part::Job(Run::Once | Run::OnChange, _) | Part::SchedulerJob(_))
}
