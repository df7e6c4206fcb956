//! If a part is broken, a change to it skips the health check, so that a fix can always be applied.

use std::time::Duration;

use api::{
    cluster::{Part, Run, UpdatePhase},
    names::POOLER,
    reason::ConditionType,
    status::{Component, State},
};

use super::Planner;
use crate::{
    observe::{self, Activity, Shard},
    plan::status::root_cause,
};

/// A part that has been unhealthy this long is broken, not merely restarting.
const BROKEN_AFTER: Duration = Duration::from_secs(30);

impl Planner<'_, '_> {
    pub(super) fn release_repairs(&mut self, changed: &[&str]) {
        for name in changed {
            if self.is_repair(name) {
                self.release(name);
            }
        }
    }

    pub(super) fn is_repair(&mut self, name: &str) -> bool {
        self.may_go_early(name) && self.is_broken(name)
    }

    /// Even a repair comes after the migrations and the updates of the parts that it depends on.
    fn may_go_early(&self, name: &str) -> bool {
        let is_done = |other: &Component| match self.parts.get(&other.name) {
            Some(Part::Job(..) | Part::SchedulerJob(_) | Part::Skipped) => other.is_ready(),
            _ => !other.needs_update && self.is_started(&other.name),
        };
        match self.parts.get(name) {
            Some(Part::Shards { .. }) => true,
            Some(Part::Exec(_) | Part::Scheduler(_)) if !self.record.stopped.contains(name) => {
                self.parts.graph.ancestors(name).iter().filter_map(|other| self.component(other)).all(is_done)
            }
            _ => false,
        }
    }

    /// Their old pods and settings serve on, so that is no reason to restart tablets early.
    fn only_poolers_fail(&self, group: &str) -> bool {
        let is_stalled = |shard: &&Shard| observe::true_condition(shard, ConditionType::Stalled).is_some();
        let blames_pooler = |shard: &Shard| root_cause(&observe::components(shard)).is_some_and(|it| it.name == POOLER);
        let stalled: Vec<&Shard> = self.shards.of_group(group).filter(is_stalled).collect();
        !stalled.is_empty() && stalled.into_iter().all(blames_pooler)
    }

    fn is_broken(&mut self, name: &str) -> bool {
        let Some(component) = self.component(name) else { return false };
        if component.state == State::Failed && !self.only_poolers_fail(name) {
            return true;
        }
        if component.healthy || self.is_resting(name) {
            return false;
        }
        // A follower that lags or clones is no reason to leave the window, or to go without a hook's snapshot.
        let has_hooks = self.parts.iter().any(|(_, part)| matches!(part, Part::Job(Run::BeforeUpdate, _)));
        let would_skip = self.phase() != Some(UpdatePhase::Applying) && (has_hooks || self.window_opens_at().is_some());
        if would_skip && self.activity(name) != Activity::PodNotReady {
            return false;
        }
        let is_down = |before: &Component| before.name == name && !before.healthy;
        let before = observe::components(self.subject).into_iter().find(is_down);
        before.and_then(|before| before.changed_at()).is_some_and(|since| self.pass.elapsed(since, BROKEN_AFTER))
    }
}
