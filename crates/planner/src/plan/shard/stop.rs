//! The stop state machine, on a Shard: `spec.stopped` takes the tablets down, and keeps all else.

use api::{
    object::Kind,
    reason::{Explanation, Reason},
};

use super::{Planner, fail_requests};
use crate::{
    observe::{Node, Pod},
    plan::requests::{self, Standing},
};

enum StopState<'w> {
    /// They go first, so that open transactions can end.
    Poolers(Vec<Pod<'w>>),
    /// It goes next, so that its followers receive the end of its log.
    Leader(Pod<'w>),
    Others(Vec<Pod<'w>>),
    Stopped,
}

impl<'w> Planner<'_, 'w> {
    fn stop_state(&mut self) -> StopState<'w> {
        // No kubelet would confirm the end of a pod whose node is lost.
        let mut poolers = self.pooler_pods();
        poolers.retain(|pod| {
            !pod.terminating() || pod.node.and_then(|name| self.pass.get::<Node>(name)).is_none_or(|node| node.is_ready)
        });
        if !poolers.is_empty() {
            return StopState::Poolers(poolers);
        }
        let running = self.tablets.iter().filter_map(|tablet| {
            tablet.pod.filter(|pod| !pod.terminating() || tablet.node.is_none_or(|node| node.is_ready))
        });
        let running: Vec<Pod> = running.collect();
        let leader = self.record.leader().filter(|_| !self.is_consensus());
        match running.iter().find(|pod| Some(pod.name()) == leader) {
            Some(leader) => StopState::Leader(*leader),
            None if running.is_empty() => StopState::Stopped,
            None => StopState::Others(running),
        }
    }

    /// Returns what to say in place of leadership.
    pub fn stop(&mut self) -> Explanation {
        self.stored.was_stopped = true;
        (*self.record.edit().turn, *self.record.edit().hand_over_to) = (None, None);
        // Those verify backups, and are made again.
        for scratch in self.pass.related_of_kind(Kind::Shard).filter(|other| other.name() != self.subject.name()) {
            self.pass.delete(scratch);
        }
        let why = Reason::Stopped.because(format!("{} is stopped", self.subject.key()));
        fail_requests(self.pass, &why);
        requests::answer_all(self.pass, &Standing::pending(why));

        match self.stop_state() {
            StopState::Poolers(pods) => {
                pods.iter().for_each(|pod| self.pass.delete(pod));
                Reason::Stopping.because("stopping the pooler")
            }
            StopState::Leader(pod) => {
                self.pass.delete(&pod);
                Reason::Stopping.because(format!("stopping the leader, {}", pod.name()))
            }
            StopState::Others(pods) => {
                pods.iter().for_each(|pod| self.pass.delete(pod));
                Reason::Stopping.because(format!("stopping; {} tablets remain", pods.len()))
            }
            StopState::Stopped => Reason::Stopped.because("stopped; its volumes are kept"),
        }
    }
}
