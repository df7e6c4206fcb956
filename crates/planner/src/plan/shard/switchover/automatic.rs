//! Switchovers that the operator asks for itself. They queue, run and report like a user's.

use std::time::Duration;

use api::engine::Feature;
use api::{Kind, Phase, names};

use super::{ShardState, open_requests};
use crate::observe::Switchover;
use crate::plan::{Pass, Step};
use crate::render;

/// How long after a failed request the next is made.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// How many finished requests are kept.
const HISTORY: usize = 5;

/// The operator's own requests, oldest first.
fn own_requests<'w>(shard: &ShardState, pass: &Pass<'w>) -> Vec<Switchover<'w>> {
    let mut own: Vec<Switchover> = pass.related();
    own.retain(|request| request.owner().as_ref() == Some(&shard.owner.key));
    own.sort_by_key(|request| request.created());
    own
}

/// Asks for a Switchover away from the leader, and returns what it waits for. `cause` goes into the request's name.
pub fn ask_for_switchover(shard: &ShardState, pass: &mut Pass, cause: &str) -> String {
    if let Some(why) = shard.engine.lacks(Feature::Switchover) {
        return why;
    }
    if let Some(request) = open_requests(pass).first() {
        let why = request.message.filter(|_| request.is_refused).map(|why| format!(": {why}"));
        return format!("waiting for Switchover {}{}", request.name(), why.unwrap_or_default());
    }
    if pass.created_kinds().any(|kind| kind == Kind::Switchover) {
        return "waiting for a switchover".into();
    }
    if shard.record.leader().is_none() || shard.best_candidate().is_none() {
        return "waiting for a follower that can take over".into();
    }
    if let Some(failed) = own_requests(shard, pass).last().filter(|last| last.phase == Phase::Failed)
        && !pass.elapsed(failed.finished_at.unwrap_or_default(), RETRY_AFTER)
    {
        return format!(
            "Switchover {} failed and will be tried again: {}",
            failed.name(),
            failed.message.unwrap_or_default()
        );
    }
    let shard_name = shard.owner.name();
    let mut names =
        (1..).map(|step| names::run(shard_name, &format!("{cause}-{}", u64::from(shard.stored.requests) + step)));
    // A user's request, or a restored one, may have the next name.
    let name = names.find(|name| !pass.exists(Kind::Switchover, name)).unwrap_or_default();
    pass.push(Step::Create(render::resources::switchover(
        &shard.owner,
        &name,
        shard_name,
        shard.record.leader(),
        None,
    )));
    format!("waiting for Switchover {name}")
}

pub fn leave_cordoned_node(shard: &ShardState, pass: &mut Pass) {
    let is_cordoned = shard.known_leader().is_some_and(|leader| leader.is_cordoned() && leader.healthy);
    if is_cordoned && shard.best_candidate().is_some_and(|candidate| !candidate.is_cordoned()) {
        ask_for_switchover(shard, pass, "cordon");
    }
}

/// The counter follows the requests that exist. If every attempt raised it, each refused Switchover would change the
/// record, which would trigger the next attempt at once.
pub fn count_own_requests(shard: &mut ShardState, pass: &Pass) {
    let number = |request: &Switchover| request.name().rsplit('-').next()?.parse().ok();
    shard.stored.requests = own_requests(shard, pass).iter().filter_map(number).fold(shard.stored.requests, u32::max);
}

pub fn prune_own_requests(shard: &ShardState, pass: &mut Pass) {
    let finished = own_requests(shard, pass).into_iter().filter(|request| request.phase.is_finished());
    for request in finished.rev().skip(HISTORY) {
        pass.delete(&request);
    }
}
