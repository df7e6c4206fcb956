//! The stop state machine, on a Cluster: `spec.stopped` halts the parts, dependents first and data last.
//!
//! They start again as they do after a Restore, each once what it depends on works.

use std::time::Duration;

use api::{
    cluster::Part,
    reason::{Explanation, Reason},
    status::State,
};

use super::Planner;
use crate::observe::Activity;

/// Time for new nodes, image pulls and crash recovery. A part that is not healthy by then counts as broken.
const START_PATIENCE: Duration = Duration::from_secs(600);

enum StopState<'a> {
    /// A Restore or a job has begun, and is seen through.
    Finishing(String),
    /// These parts may still have pods.
    Stopping(Vec<&'a str>),
    Stopped,
}

impl<'a> Planner<'a, '_> {
    fn stop_state(&self) -> StopState<'a> {
        if self.record.restore.is_some() {
            return StopState::Finishing("the Restore".into());
        }
        if let Some(job) = self.running_job() {
            return StopState::Finishing(format!("job {job}"));
        }
        let (mut processes, mut groups) = (Vec::new(), Vec::new());
        for (name, part) in self.parts.iter().filter(|(name, _)| self.is_started(name)) {
            let is_halted = self.record.halted.contains(name);
            match part {
                Part::Exec(_) | Part::Scheduler(_) if !is_halted || self.activity(name) != Activity::Stopped => {
                    processes.push(name)
                }
                Part::Shards { .. } if !is_halted || !self.shards.of_group(name).all(|shard| shard.is_stopped) => {
                    groups.push(name)
                }
                _ => {}
            }
        }
        [processes, groups].into_iter().find(|parts| !parts.is_empty()).map_or(StopState::Stopped, StopState::Stopping)
    }

    /// Returns how it stands, while the spec asks for a stop.
    pub(super) fn advance_stop(&mut self) -> Option<Explanation> {
        if !self.spec.stopped {
            return None;
        }
        Some(match self.stop_state() {
            StopState::Finishing(work) => Reason::Stopping.because(format!("waiting for {work} to end")),
            StopState::Stopping(running) => {
                self.halt(&running);
                Reason::Stopping.because(format!("stopping {}", running.join(", ")))
            }
            StopState::Stopped => Reason::Stopped.because("spec.stopped is set; no pod runs, and the volumes are kept"),
        })
    }

    /// Halts those of `running` that no other of them depends on.
    pub(super) fn halt(&mut self, running: &[&str]) {
        for name in self.next_to_stop(running) {
            if self.record.halted.insert(name.into()) {
                self.record.count_release(name);
            }
        }
    }

    /// A part starts again once all that it depends on works, and any job that the data has not seen has run.
    pub(super) fn resume_halted_parts(&mut self) {
        for (name, since) in self.record.starting.clone() {
            if self.component(&name).is_none_or(|part| part.healthy) || self.pass.elapsed(since, START_PATIENCE) {
                self.record.starting.remove(&name);
            }
        }
        if self.spec.stopped || self.record.restore.is_some() {
            return;
        }
        for name in self.record.halted.clone() {
            // One that has yet to start belongs to an update, and the part ran without it.
            let works = |other: &&str| {
                let state = self.component(other).filter(|_| self.is_started(other)).map(|other| other.state);
                state.is_none_or(|state| matches!(state, State::Ready | State::NeedsUpdate))
            };
            if self.parts.graph.ancestors(&name).iter().all(works) {
                self.record.halted.remove(&name);
                self.record.count_release(&name);
                self.record.starting.insert(name, self.pass.now);
            }
        }
    }

    /// Whether a part is down because it is halted, or has only just ceased to be.
    pub(super) fn is_resting(&self, name: &str) -> bool {
        self.record.halted.contains(name) || self.record.starting.contains_key(name)
    }

    /// Why a part has no pods, if it is halted.
    pub(super) fn reason_for_halt(&self, name: &str) -> Option<&'static str> {
        self.record.halted.contains(name).then_some(if self.spec.stopped {
            "stopped by spec.stopped"
        } else if self.record.restore.is_some() {
            "stopped until the Restore is over"
        } else {
            "stopped until what it depends on works"
        })
    }
}
