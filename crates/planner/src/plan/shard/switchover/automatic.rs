//! Switchovers that the operator asks for itself. They queue, run and report like anybody's.

use std::time::Duration;

use api::{engine::Feature, names, object::Kind, status::Phase};

use super::{Planner, requests};
use crate::{observe::Switchover, plan::Step, render};

/// How long after a failed request the next is made.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// How many finished requests are kept.
const HISTORY: usize = 5;

impl<'w> Planner<'_, 'w> {
    /// The operator's own requests, oldest first.
    fn own_requests(&self) -> Vec<Switchover<'w>> {
        let mut own: Vec<Switchover> = self.pass.related();
        own.retain(|request| request.owner().as_ref() == Some(&self.owner.key));
        own.sort_by_key(|request| request.created());
        own
    }

    /// Has leadership moved off the present leader, and says what that waits for. `cause` goes into the request's name.
    pub fn ask_for_switchover(&mut self, cause: &str) -> String {
        if let Some(why) = self.engine.lacks(Feature::Switchover) {
            return why;
        }
        if let Some(request) = requests::open(self.pass).first() {
            let why = request.message.filter(|_| request.is_refused).map(|why| format!(": {why}"));
            return format!("waiting for Switchover {}{}", request.name(), why.unwrap_or_default());
        }
        if self.pass.created_kinds().any(|kind| kind == Kind::Switchover) {
            return "waiting for a switchover".into();
        }
        if self.record.leader().is_none() || self.best_candidate().is_none() {
            return "waiting for a follower that can take over".into();
        }
        if let Some(failed) = self.own_requests().last().filter(|last| last.phase == Phase::Failed)
            && !self.pass.elapsed(failed.finished_at.unwrap_or_default(), RETRY_AFTER)
        {
            return format!(
                "Switchover {} failed and will be tried again: {}",
                failed.name(),
                failed.message.unwrap_or_default()
            );
        }
        let shard = self.owner.name();
        let mut names =
            (1..).map(|step| names::run(shard, &format!("{cause}-{}", u64::from(self.stored.requests) + step)));
        // A user's request, or a restored one, may have the next name.
        let name = names.find(|name| !self.pass.exists(Kind::Switchover, name)).unwrap_or_default();
        self.pass.push(Step::Create(render::resources::switchover(
            &self.owner,
            &name,
            shard,
            self.record.leader(),
            None,
        )));
        format!("waiting for Switchover {name}")
    }

    pub fn leave_cordoned_node(&mut self) {
        let is_cordoned = self.known_leader().is_some_and(|leader| leader.is_cordoned() && leader.healthy);
        if is_cordoned && self.best_candidate().is_some_and(|candidate| !candidate.is_cordoned()) {
            self.ask_for_switchover("cordon");
        }
    }

    /// The counter follows the requests that exist. If every attempt raised it, each refused Switchover would change the
    /// record, which would trigger the next attempt at once.
    pub fn count_own_requests(&mut self) {
        let number = |request: &Switchover| request.name().rsplit('-').next()?.parse().ok();
        self.stored.requests = self.own_requests().iter().filter_map(number).fold(self.stored.requests, u32::max);
    }

    pub fn prune_own_requests(&mut self) {
        let finished = self.own_requests().into_iter().filter(|request| request.phase.is_finished());
        for request in finished.rev().skip(HISTORY) {
            self.pass.delete(&request);
        }
    }
}
