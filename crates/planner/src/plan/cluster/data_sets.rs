//! A job's completion holds only for the data that it ran on.

use std::collections::BTreeMap;

use api::{
    cluster::{Part, Run},
    reason::{Explanation, Reason},
};

use super::Planner;

/// Whether the part is a job whose completion belongs to the data. A hook's belongs to an update.
pub fn prepares_data(part: &Part) -> bool {
    matches!(part, Part::Job(Run::Once | Run::OnChange, _) | Part::SchedulerJob(_))
}

impl Planner<'_, '_> {
    /// Has a job run again if a shard that it prepared has begun again empty; a `Once` job only if all of them have.
    pub(super) fn check_data_sets(&mut self, name: &str, part: &Part) {
        if !prepares_data(part) || self.is_per_shard(name) {
            return;
        }
        let Some(current) = self.data_sets(name).filter(|current| !current.is_empty()) else { return };
        if self.take_completion_from_data(name, part, &current) {
            return;
        }
        let Some(before) = self.record.prepared.insert(name.into(), current.clone()) else { return };
        if matches!(part, Part::Job(Run::Once, _)) {
            self.note_missed(name, &before, &current);
        }
        let all_new = before.iter().all(|(shard, data)| current.get(shard) != Some(data));
        let some_lost = before.iter().any(|(shard, data)| current.get(shard).is_some_and(|now| now != data));
        // Pointing a job at other shards loses nothing, as long as one of the old ones still has its data.
        let mut still_has = |(shard, data): (&String, &String)| {
            self.shards.get(self.pass, shard).is_some_and(|shard| shard.data_set() == Some(data))
        };
        let all_lost = all_new && !before.iter().any(&mut still_has);
        match part {
            Part::SchedulerJob(_) if all_lost || some_lost => self.record.data_losses += 1,
            Part::Job(run, _) if all_lost || (some_lost && *run == Run::OnChange) => {
                self.record.jobs.entry(name.into()).or_default().completed = None
            }
            _ => {}
        }
    }

    fn note_missed(&mut self, job: &str, before: &BTreeMap<String, String>, current: &BTreeMap<String, String>) {
        let mut missed = self.record.missed.remove(job).unwrap_or_default();
        missed.extend(current.keys().filter(|shard| !before.contains_key(*shard)).cloned());
        missed.retain(|shard| current.contains_key(shard));
        if !missed.is_empty() && self.record.jobs.get(job).is_some_and(|history| history.completed.is_some()) {
            self.record.missed.insert(job.into(), missed);
        }
    }

    pub(super) fn missed_jobs(&self) -> impl Iterator<Item = Explanation> {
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

    /// The data set of every shard that a job depends on, once all are known.
    fn data_sets(&self, job: &str) -> Option<BTreeMap<String, String>> {
        let mut data_sets = BTreeMap::new();
        for group in self.parts.graph.ancestors(job) {
            if matches!(self.parts.get(group), Some(Part::Shards { .. })) {
                for shard in self.ranges(group).iter().map(|range| self.shard_name(group, range)) {
                    let data_set = self.shards.owned_named(&shard)?.data_set()?;
                    data_sets.insert(shard, data_set.into());
                }
            }
        }
        Some(data_sets)
    }
}
