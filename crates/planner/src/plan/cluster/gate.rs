//! The dependency gate state machine: when a part may start.
//!
//! The same [`ClusterState::blockers`] also keep a started part from updating, and a job from running.

use api::cluster::Part;
use api::{Component, Reason, State};

use super::release::release;
use super::{ClusterState, secrets};

enum GateState {
    /// Something that it depends on does not meet its [`Requirement`].
    Blocked,
    /// A new job that a changed part depends on, a migration perhaps. It belongs to that update, and waits for it.
    AwaitingUpdate,
    /// Nothing is in the way.
    Open,
    /// The record has a release for it. A dependency that fails later does not stop it.
    Started,
}

/// What one part needs of another before it goes ahead.
enum Requirement {
    Nothing,
    /// It works, whichever version it runs.
    Healthy,
    /// It works, and runs what the spec says.
    Ready,
    /// It has started, and no update is pending or unfinished there. Its health is not checked.
    Settled,
}

impl ClusterState<'_, '_> {
    pub fn is_started(&self, name: &str) -> bool {
        self.record.released.contains_key(name)
    }

    /// The component of a part that has not started.
    pub fn unstarted(&self, name: &str) -> Component {
        let blockers = self.blockers(name);
        if !blockers.is_empty() {
            Component::blocked(name, blockers)
        } else if belongs_to_update(self, name) {
            Component::of(name, State::Pending, Reason::Starting, "runs when the update applies its changes")
        } else {
            Component::of(name, State::Pending, Reason::Starting, "about to start")
        }
    }

    /// The parts and secrets that keep a part from starting, updating or running its job.
    pub fn blockers(&self, name: &str) -> Vec<String> {
        let blocks = |other: &&Component| match self.requirement(name, &other.name) {
            Requirement::Nothing => false,
            Requirement::Healthy => !other.healthy,
            Requirement::Ready => !other.is_ready(),
            Requirement::Settled => {
                let is_changing = !self.is_started(&other.name) || self.is_touched(&other.name);
                other.needs_update || (is_changing && !other.is_ready())
            }
        };
        self.components.iter().filter(blocks).map(|other| other.name.clone()).collect()
    }

    fn requirement(&self, name: &str, other: &str) -> Requirement {
        if other.starts_with(secrets::PREFIX) {
            // Secrets do not block an update that is under way, which may have to restart parts that it has stopped.
            return if self.record.update.is_none() { Requirement::Ready } else { Requirement::Nothing };
        }
        let is_hook = |name| self.parts.get(name).is_some_and(Part::is_hook);
        // A new part may itself be waiting for the update that the hook belongs to.
        if is_hook(name) && !self.is_started(other) {
            return Requirement::Nothing;
        }
        // A dependency may be outdated if `name` is a hook, which runs around the change, or `update.only` excludes it.
        let may_be_outdated =
            (is_hook(name) && !is_hook(other)) || (!self.is_in_scope(other) && self.is_changed(other));
        let direct = self.parts.graph.dependencies(name);
        if direct.iter().any(|direct| direct == other) {
            return if may_be_outdated { Requirement::Healthy } else { Requirement::Ready };
        }
        // While a direct dependency is not ready, naming that one is enough.
        let direct_are_ready = direct.iter().all(|direct| self.component(direct).is_some_and(Component::is_ready));
        if !may_be_outdated && direct_are_ready && self.parts.graph.ancestors(name).contains(other) {
            Requirement::Settled
        } else {
            Requirement::Nothing
        }
    }
}

fn gate_state(cluster: &ClusterState, name: &str, part: &Part, is_applying: bool) -> GateState {
    if cluster.is_started(name) {
        GateState::Started
    } else if part.is_hook() {
        // A hook runs only in its phase of an update, and waits for its dependencies then.
        GateState::Open
    } else if !is_applying && belongs_to_update(cluster, name) {
        GateState::AwaitingUpdate
    } else if cluster.blockers(name).is_empty() {
        GateState::Open
    } else {
        GateState::Blocked
    }
}

/// Records a release for each part that may start. The next pass makes its objects.
pub fn start_parts(cluster: &mut ClusterState, changed: &[&str]) {
    let is_applying = cluster.is_applying(changed);
    for (name, part) in cluster.parts.iter() {
        match gate_state(cluster, name, part, is_applying) {
            GateState::Open => release(cluster, name),
            GateState::Blocked | GateState::AwaitingUpdate | GateState::Started => {}
        }
    }
}

fn belongs_to_update(cluster: &ClusterState, name: &str) -> bool {
    let mut changed = cluster.parts.iter().filter(|(other, _)| cluster.is_changed(other) && cluster.is_in_scope(other));
    matches!(cluster.parts.get(name), Some(Part::Job(..) | Part::SchedulerJob(_)))
        && changed.any(|(other, _)| cluster.parts.graph.ancestors(other).contains(name))
}
