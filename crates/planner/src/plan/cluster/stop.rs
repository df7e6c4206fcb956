//! The stop state machine, on a Cluster: `spec.stopped` halts the parts, dependents first and data last.
//!
//! They start again as they do after a Restore, each once what it depends on works.

use std::time::Duration;

use api::cluster::Part;
use api::{Explanation, Reason, State};

use super::ClusterState;
use crate::observe::Activity;
use crate::plan::Pass;

/// Time for new nodes, image pulls and crash recovery. A part that is not healthy by then counts as broken.
const START_TIMEOUT: Duration = Duration::from_secs(600);

enum StopState<'a> {
    /// A Restore or a job is running, and is allowed to finish.
    Finishing(String),
    /// These parts may still have pods.
    Stopping(Vec<&'a str>),
    Stopped,
}

impl ClusterState<'_, '_> {
    /// Whether a part is halted, or is still starting after a halt.
    pub fn is_resting(&self, name: &str) -> bool {
        self.record.halted.contains(name) || self.record.starting.contains_key(name)
    }

    /// Why a part has no pods, if it is halted.
    pub fn reason_for_halt(&self, name: &str) -> Option<&'static str> {
        self.record.halted.contains(name).then_some(if self.spec.stopped {
            "stopped by spec.stopped"
        } else if self.record.restore.is_some() {
            "stopped until the Restore is over"
        } else {
            "stopped until what it depends on works"
        })
    }
}

fn stop_state<'a>(cluster: &ClusterState<'a, '_>) -> StopState<'a> {
    if cluster.record.restore.is_some() {
        return StopState::Finishing("the Restore".into());
    }
    if let Some(job) = cluster.running_job() {
        return StopState::Finishing(format!("job {job}"));
    }
    let (mut processes, mut groups) = (Vec::new(), Vec::new());
    for (name, part) in cluster.parts.iter().filter(|(name, _)| cluster.is_started(name)) {
        let is_halted = cluster.record.halted.contains(name);
        match part {
            Part::Exec(_) | Part::Scheduler(_) if !is_halted || cluster.activity(name) != Activity::Stopped => {
                processes.push(name)
            }
            Part::Shards { .. } if !is_halted || !cluster.shards.of_group(name).all(|shard| shard.is_stopped) => {
                groups.push(name)
            }
            _ => {}
        }
    }
    [processes, groups].into_iter().find(|parts| !parts.is_empty()).map_or(StopState::Stopped, StopState::Stopping)
}

/// Returns the progress of the stop, while the spec asks for one.
pub fn advance_stop(cluster: &mut ClusterState) -> Option<Explanation> {
    if !cluster.spec.stopped {
        return None;
    }
    Some(match stop_state(cluster) {
        StopState::Finishing(work) => Reason::Stopping.because(format!("waiting for {work} to end")),
        StopState::Stopping(running) => {
            halt(cluster, &running);
            Reason::Stopping.because(format!("stopping {}", running.join(", ")))
        }
        StopState::Stopped => Reason::Stopped.because("spec.stopped is set; no pod runs, and the volumes are kept"),
    })
}

/// Halts the parts in `running` that no other running part depends on.
pub fn halt(cluster: &mut ClusterState, running: &[&str]) {
    for name in cluster.next_to_stop(running) {
        if cluster.record.halted.insert(name.into()) {
            cluster.record.count_release(name);
        }
    }
}

/// A part starts again once all its dependencies work, and any job that the restored data lacks has run.
pub fn resume_halted_parts(cluster: &mut ClusterState, pass: &mut Pass) {
    for (name, since) in cluster.record.starting.clone() {
        if cluster.component(&name).is_none_or(|part| part.healthy) || pass.elapsed(since, START_TIMEOUT) {
            cluster.record.starting.remove(&name);
        }
    }
    if cluster.spec.stopped || cluster.record.restore.is_some() {
        return;
    }
    for name in cluster.record.halted.clone() {
        // A dependency that has yet to start is new in an update, and the part ran without it before.
        let works = |other: &&str| {
            let state = cluster.component(other).filter(|_| cluster.is_started(other)).map(|other| other.state);
            state.is_none_or(|state| matches!(state, State::Ready | State::NeedsUpdate))
        };
        if cluster.parts.graph.ancestors(&name).iter().all(works) {
            cluster.record.halted.remove(&name);
            cluster.record.count_release(&name);
            cluster.record.starting.insert(name, pass.now);
        }
    }
}
