//! A Cluster's conditions beyond the standard ones.

use api::cluster::Part;
use api::names::{self, ARCHIVE};
use api::{Condition, ConditionType, Explanation, Reason};

use super::ClusterState;
use crate::observe;
use crate::plan::scheduler::archive::ArchiveState;
use crate::plan::status;

impl ClusterState<'_, '_> {
    pub fn conditions(&self, retained_shards: &[String]) -> Vec<Condition> {
        let others =
            [self.skipped_jobs(), retained(retained_shards), self.writable(), self.backed_up(), self.warning()];
        self.archive_conditions()
            .into_iter()
            .chain(self.access_conditions())
            .chain(others.into_iter().flatten())
            .collect()
    }

    fn archive_conditions(&self) -> Vec<Condition> {
        let Some(mut archive) = self.component(ARCHIVE).cloned() else { return Vec::new() };
        if matches!(self.parts.get(ARCHIVE), Some(Part::Skipped)) {
            archive.reason = Reason::NotNecessary.as_str().into();
        }
        ArchiveState::reported(&archive, self.activity(ARCHIVE)).conditions(&archive)
    }

    fn skipped_jobs(&self) -> Option<Condition> {
        let skipped: Vec<&str> =
            self.parts.iter().filter(|(_, part)| matches!(part, Part::Skipped)).map(|(name, _)| name).collect();
        let message =
            format!("{} skipped: there are no tablets; set dependsOn to run them anyway", skipped.join(" and "));
        (!skipped.is_empty()).then(|| Condition::of(ConditionType::InitJobsSkipped, true, Reason::NoTablets, message))
    }

    /// Whether every serving shard takes writes; nothing for a Cluster without any.
    fn writable(&self) -> Option<Condition> {
        let mut groups = self.parts.iter().filter(|(_, part)| matches!(part, Part::Shards { .. })).peekable();
        groups.peek()?;
        let cluster = self.owner.name();
        let mut shards = groups.flat_map(|(group, _)| {
            self.serving_ranges(group).into_iter().map(move |range| names::shard(cluster, group, &range))
        });
        Some(match shards.find_map(|shard| self.write_refusal(&shard)) {
            Some(refusal) => Condition::explained(ConditionType::Writable, false, refusal),
            None => Condition::of(ConditionType::Writable, true, Reason::Leading, ""),
        })
    }

    fn write_refusal(&self, shard: &str) -> Option<Explanation> {
        match self.shards.owned_named(shard).and_then(|shard| shard.condition(ConditionType::Writable)) {
            None => Some(Reason::NoLeader.because(format!("{shard} has not started"))),
            Some(writable) if writable.is_true => None,
            Some(writable) => Some(writable.explanation().about(shard)),
        }
    }

    fn warning(&self) -> Option<Condition> {
        let of_shards = self.shards.owned().filter_map(|shard| observe::true_condition(shard, ConditionType::Warning));
        let doubts = self.spec.doubts().into_iter().map(|doubt| Reason::DoubtfulSpec.because(doubt.to_string()));
        let own = doubts.chain(self.missed_jobs()).chain(self.unstored_secrets());
        status::warning(of_shards.map(observe::Condition::explanation).chain(own).collect())
    }
}

fn retained(shards: &[String]) -> Option<Condition> {
    let message = format!(
        "{} shards that the spec no longer asks for keep running, such as {}; list every old key range in \
         retiredKeyRanges to cut over, or delete the Shards of a removed group",
        shards.len(),
        shards.first()?
    );
    Some(Condition::of(ConditionType::ShardsRetained, true, Reason::NotCutOver, message))
}
