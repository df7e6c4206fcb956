//! The stop state machine, on a Shard: `spec.stopped` takes the tablets down, and keeps all else.

use api::{Explanation, Kind, Reason};

use super::{ShardState, fail_requests, transfer};
use crate::observe::{Node, Pod};
use crate::plan::Pass;
use crate::plan::requests::{self, RequestProgress};
use crate::plan::shard::reports::pooler_pods;

enum StopState<'w> {
    /// Poolers stop first, so that open transactions can end.
    Poolers(Vec<Pod<'w>>),
    /// The leader stops next, so that its followers receive the end of its log.
    Leader(Pod<'w>),
    Others(Vec<Pod<'w>>),
    Stopped,
}

fn stop_state<'w>(shard: &ShardState<'_, 'w>, pass: &mut Pass<'w>) -> StopState<'w> {
    // No kubelet would confirm the end of a pod whose node is lost.
    let mut poolers = pooler_pods(shard, pass);
    poolers.retain(|pod| {
        !pod.terminating() || pod.node.and_then(|name| pass.get::<Node>(name)).is_none_or(|node| node.is_ready)
    });
    if !poolers.is_empty() {
        return StopState::Poolers(poolers);
    }
    let running = shard.tablets.iter().filter_map(|tablet| {
        tablet.pod.filter(|pod| !pod.terminating() || tablet.node.is_none_or(|node| node.is_ready))
    });
    let running: Vec<Pod> = running.collect();
    let leader = shard.record.leader().filter(|_| !shard.is_consensus());
    match running.iter().find(|pod| Some(pod.name()) == leader) {
        Some(leader) => StopState::Leader(*leader),
        None if running.is_empty() => StopState::Stopped,
        None => StopState::Others(running),
    }
}

/// Returns the explanation that status shows in place of the leadership component's.
pub fn stop<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) -> Explanation {
    shard.stored.was_stopped = true;
    (*shard.record.edit().lock, *shard.record.edit().hand_over_to) = (None, None);
    // These scratch Shards verify backups, and are made again after the stop.
    for scratch in pass.related_of_kind(Kind::Shard).filter(|other| other.name() != shard.subject.name()) {
        pass.delete(scratch);
    }
    transfer::dismiss_spare(shard, pass);
    let why = Reason::Stopped.because(format!("{} is stopped", shard.subject.key()));
    fail_requests(pass, &why);
    requests::answer_all(pass, &RequestProgress::pending(why));

    match stop_state(shard, pass) {
        StopState::Poolers(pods) => {
            pods.iter().for_each(|pod| pass.delete(pod));
            Reason::Stopping.because("stopping the pooler")
        }
        StopState::Leader(pod) => {
            pass.delete(&pod);
            Reason::Stopping.because(format!("stopping the leader, {}", pod.name()))
        }
        StopState::Others(pods) => {
            pods.iter().for_each(|pod| pass.delete(pod));
            Reason::Stopping.because(format!("stopping; {} tablets remain", pods.len()))
        }
        StopState::Stopped => Reason::Stopped.because("stopped; its volumes are kept"),
    }
}
