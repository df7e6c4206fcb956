//! Switchovers that the operator asks for itself. They queue, run and report like anybody's.

use std::time::Duration;

use serde_json::json;

use super::{Planner, open_requests, phase};
use crate::{
    api::{
        engine::Feature,
        keys, names,
        object::{Kind, Object},
        status::Phase,
    },
    plan::Step,
};

/// How long after a failed request the next is made.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// How many finished requests are kept as history.
const KEPT: usize = 5;

impl<'w> Planner<'_, 'w> {
    /// The operator's own requests, oldest first.
    fn own_requests(&self) -> Vec<&'w Object> {
        let mut own: Vec<_> = self
            .pass
            .related(Kind::Switchover)
            .filter(|request| request.owner().as_ref() == Some(&self.owner.key))
            .collect();
        own.sort_by_key(|request| request.created());
        own
    }

    /// Has leadership moved off the present leader, and says what that waits for.
    pub(in crate::plan::shard) fn ask_for_switchover(&mut self, why: &str) -> String {
        if let Some(why) = self.engine.lacks(Feature::Switchover) {
            return why;
        }
        if let Some(request) = open_requests(self.pass).first() {
            return format!("waiting for Switchover {}", request.name());
        }
        if self.asked {
            return "waiting for a switchover".into();
        }
        let (Some(leader), Some(_)) = (self.record.leader().map(String::from), self.best_candidate()) else {
            return "waiting for a follower that can take over".into();
        };
        if let Some(failed) = self.own_requests().last().filter(|last| phase(last) == Phase::Failed)
            && !self.pass.elapsed(failed.time("/status/finishedAt").unwrap_or_default(), RETRY_AFTER)
        {
            return format!(
                "Switchover {} failed and will be tried again: {}",
                failed.name(),
                failed.text("/status/message").unwrap_or_default()
            );
        }
        self.asked = true;
        self.kept.requests += 1;
        let name = names::run(self.owner.name(), &format!("{why}-{}", self.kept.requests));
        let body = json!({"metadata": {"annotations": {keys::FROM: leader}}, "spec": {"shard": self.owner.name()}});
        self.pass.push(Step::Create(self.owner.object(Kind::Switchover, &name, body)));
        format!("waiting for Switchover {name}")
    }

    pub(in crate::plan::shard) fn leave_cordoned_node(&mut self) {
        let cordoned = self.known_leader().is_some_and(|leader| leader.is_cordoned() && leader.healthy);
        if cordoned && self.best_candidate().is_some_and(|candidate| !candidate.is_cordoned()) {
            self.ask_for_switchover("cordon");
        }
    }

    pub(super) fn clean_up_requests(&mut self) {
        let finished: Vec<_> = self.own_requests().into_iter().filter(|request| phase(request).is_finished()).collect();
        finished.iter().rev().skip(KEPT).for_each(|request| self.pass.delete(request));
        self.clean_up_jobs();
    }
}
