//! Job completions travel with the data: into each shard's backups, and back out of restored data.

use std::collections::BTreeMap;

use api::{
    cluster::{Part, Run},
    keys,
};
use protocol::{
    backup::{CompletedJobs, RestoredJob},
    branch::Completions,
    digest,
};

use super::{Planner, data_sets::prepares_data, per_shard::ShardJob};
use crate::{plan::scheduler, render::patch};

/// Each shard's data set.
type DataSets = BTreeMap<String, String>;

impl Planner<'_, '_> {
    /// If data that a job depends on has been restored, takes the job's completion from there, and returns true.
    pub(super) fn take_completion_from_data(&mut self, job: &str, part: &Part, current: &DataSets) -> bool {
        let before = self.record.prepared.get(job);
        let is_new = |shard: &String| before.is_none_or(|before| before.get(shard) != current.get(shard));
        let restored = |shard: &String| self.shards.owned_named(shard)?.status.restored.as_ref();
        if !current.keys().any(|shard| is_new(shard) && restored(shard).is_some()) {
            return false;
        }
        let of_new: Vec<Option<String>> = current
            .keys()
            .filter(|shard| is_new(shard))
            .map(|shard| restored(shard)?.completed.get(job).cloned())
            .collect();
        let of_others = (of_new.len() < current.len()).then(|| self.completion(job, part));
        let seen: Vec<Option<String>> = of_new.into_iter().chain(of_others).collect();

        // If the shards disagree, the job runs again, unless it is a `Once` job.
        let any = seen.iter().flatten().next().cloned();
        let completed =
            any.filter(|any| matches!(part, Part::Job(Run::Once, _)) || seen.iter().all(|it| it.as_ref() == Some(any)));
        if matches!(part, Part::SchedulerJob(_)) {
            self.record.restored_jobs.insert(job.into(), RestoredJob { data_sets: digest(current), completed });
        } else {
            self.record.jobs.entry(job.into()).or_default().restore(completed);
        }
        self.record.prepared.insert(job.into(), current.clone());
        true
    }

    fn completion(&mut self, job: &str, part: &Part) -> Option<String> {
        match part {
            Part::SchedulerJob(_) => {
                scheduler::completion(self.pass, self.owner.name(), job, self.record.restored_jobs.get(job))
            }
            _ => self.record.jobs.get(job)?.completed.clone(),
        }
    }

    /// The `perShard` jobs that have run on a shard's present data.
    fn completed_on(&self, shard: &str, data_set: &str) -> Completions {
        let jobs = self
            .record
            .shard_jobs
            .iter()
            .filter(|(job, _)| self.is_per_shard(job) && self.parts.get(job).is_some_and(prepares_data));
        let completion = |(job, runs): (&String, &BTreeMap<String, ShardJob>)| {
            Some((job.clone(), runs.get(shard).filter(|run| run.data_set == data_set)?.history.completed.clone()?))
        };
        jobs.filter_map(completion).collect()
    }

    /// Tells each shard that is backed up which jobs have run on its data.
    pub(super) fn pass_on_completions(&mut self) {
        let groups: Vec<String> = self.backed_up_groups().map(Into::into).collect();
        for group in groups {
            let jobs = self.parts.iter().filter(|(name, part)| {
                prepares_data(part) && self.parts.graph.ancestors(name).contains(group.as_str())
            });
            let jobs: Vec<(&str, &Part)> = jobs.filter(|(name, _)| !self.is_per_shard(name)).collect();
            let completed: Completions =
                jobs.iter().filter_map(|(job, part)| Some((job.to_string(), self.completion(job, part)?))).collect();
            for shard in self.shards.of_group(&group) {
                let Some(data_set) = shard.data_set() else { continue };
                let holds_here = |job: &str| {
                    self.record
                        .prepared
                        .get(job)
                        .and_then(|sets| sets.get(shard.name()))
                        .is_some_and(|it| it == data_set)
                };
                if jobs.iter().all(|(job, _)| holds_here(job)) {
                    let jobs = completed.clone().into_iter().chain(self.completed_on(shard.name(), data_set)).collect();
                    let note = protocol::json(&CompletedJobs { data_set: data_set.into(), jobs });
                    self.pass.patch(shard, patch::annotation(keys::COMPLETED, Some(&note.to_string())));
                }
            }
        }
    }
}
