//! The Cluster update state machine: when started parts move on to a changed spec.
//!
//! The record holds the phase, `Checking -> BeforeUpdate -> Stopping <-> Applying -> AfterUpdate`. Every phase works
//! from the spec as it is now, so the spec may change or be reverted in any of them.

use api::cluster::{Part, Run, UpdatePhase, UpdateStatus};
use api::names::{ARCHIVE, SCHEDULER};
use api::parts::UpdateStrategy;
use api::{Component, Explanation, Reason, State};
use jiff::Timestamp;

use super::ClusterState;
use super::approval::{Approval, window_opens_at};
use super::record::Update;
use super::release::release;
use crate::observe::Activity;
use crate::plan::Pass;
use crate::plan::cluster::{gate, repair};
use crate::plan::status::{describe, root_cause};

enum UpdateState<'a> {
    /// Every part runs what the spec says.
    Settled,
    /// `spec.stopped` is set.
    Stopped,
    AwaitingApproval,
    /// The update has not begun, and `update.window` opens at this time.
    AwaitingWindow(Timestamp),
    /// The only changes are to parts that `update.only` leaves out.
    LeftOut,
    /// The spec went back before the check had passed.
    Reverted,
    /// Data that the update changes or relies on is not healthy.
    Obstructed(Component),
    Possible,
    /// A `BeforeUpdate` or `AfterUpdate` job has yet to succeed.
    AwaitingHook(Component),
    /// A `BeforeUpdate` job has failed or cannot start.
    HookStuck(Component),
    BeforeHooksDone,
    /// These changed `Recreate` parts may still have pods.
    Stopping(Vec<&'a str>),
    /// These parts have yet to take their change, or to be ready with it.
    Applying(Vec<Component>),
    Applied,
    Finished,
}

pub struct UpdateReport {
    /// What approval has to name.
    pub revision: String,
    pub status: Option<UpdateStatus>,
    /// Whether a hold ends by itself, when `update.window` opens.
    pub awaits_window: bool,
}

impl UpdateReport {
    /// What the `Ready` condition says during an update.
    pub fn wait(&self) -> Option<Explanation> {
        let status = self.status.as_ref()?;
        let reason = match status.phase {
            UpdatePhase::Held if self.awaits_window => Reason::WaitingForWindow,
            UpdatePhase::Held => Reason::UpdateHeld,
            UpdatePhase::Checking => Reason::UpdateNotPossible,
            UpdatePhase::BeforeUpdate | UpdatePhase::Stopping | UpdatePhase::Applying | UpdatePhase::AfterUpdate => {
                Reason::Updating
            }
        };
        Some(reason.because(&status.message))
    }
}

impl ClusterState<'_, '_> {
    /// The parts in `running` that no other running part depends on. Stopping only these gives reverse order.
    pub fn next_to_stop<'n>(&self, running: &[&'n str]) -> Vec<&'n str> {
        let is_needed = |name: &str| running.iter().any(|other| self.parts.graph.ancestors(other).contains(name));
        running.iter().copied().filter(|name| !is_needed(name)).collect()
    }

    pub fn phase(&self) -> Option<UpdatePhase> {
        self.record.update.as_ref().map(|update| update.phase)
    }

    pub fn is_applying(&self, changed: &[&str]) -> bool {
        self.phase() == Some(UpdatePhase::Applying) && still_to_stop(self, changed).is_empty()
    }

    pub fn is_changed(&self, name: &str) -> bool {
        self.record.released.get(name).is_some_and(|release| self.targets.get(name) != Some(release))
    }

    /// Whether the present update has changed the part.
    pub fn is_touched(&self, name: &str) -> bool {
        self.record.update.as_ref().is_some_and(|update| update.touched.contains(name))
    }

    /// The archive goes with the scheduler, whose schema it holds.
    pub fn is_in_scope(&self, name: &str) -> bool {
        let only = &self.spec.update.only;
        only.is_empty() || only.iter().any(|part| part == name || (part == SCHEDULER && name == ARCHIVE))
    }

    /// The component of a `BeforeUpdate` or `AfterUpdate` job outside its phase.
    pub fn idle_hook(&self, name: &str, part: &Part) -> Option<Component> {
        let (phase, when) = match part {
            Part::Job(Run::BeforeUpdate, _) => (UpdatePhase::BeforeUpdate, "before"),
            Part::Job(Run::AfterUpdate, _) => (UpdatePhase::AfterUpdate, "after"),
            _ => return None,
        };
        (self.phase() != Some(phase))
            .then(|| Component::of(name, State::Ready, Reason::Idle, format!("runs {when} each update")))
    }
}

fn update_state<'a>(
    cluster: &ClusterState<'a, '_>,
    pass: &mut Pass,
    changed: &[&'a str],
    left_out: &[&str],
    approval: &Approval,
) -> UpdateState<'a> {
    if cluster.spec.stopped {
        return UpdateState::Stopped;
    }
    if !changed.is_empty() && !approval.is_given {
        return UpdateState::AwaitingApproval;
    }
    match cluster.phase() {
        None if changed.is_empty() && left_out.is_empty() => UpdateState::Settled,
        None if changed.is_empty() => UpdateState::LeftOut,
        Some(UpdatePhase::Held | UpdatePhase::Checking) if changed.is_empty() => UpdateState::Reverted,
        None | Some(UpdatePhase::Held | UpdatePhase::Checking) => match window_opens_at(cluster, pass) {
            Some(time) => UpdateState::AwaitingWindow(time),
            None => unhealthy_data(cluster, changed).map_or(UpdateState::Possible, UpdateState::Obstructed),
        },
        Some(UpdatePhase::BeforeUpdate) => match unfinished_hook(cluster, Run::BeforeUpdate) {
            Some(hook) if is_running(cluster, &hook) || hook.state == State::Pending => UpdateState::AwaitingHook(hook),
            Some(hook) if !changed.is_empty() => UpdateState::HookStuck(hook),
            _ => UpdateState::BeforeHooksDone,
        },
        Some(UpdatePhase::Stopping | UpdatePhase::Applying) => {
            match (still_to_stop(cluster, changed), unapplied(cluster, changed)) {
                (running, _) if !running.is_empty() => UpdateState::Stopping(running),
                (_, parts) if !parts.is_empty() => UpdateState::Applying(parts),
                _ => UpdateState::Applied,
            }
        }
        // A failed hook does not hold up the next update, which may be its fix.
        Some(UpdatePhase::AfterUpdate) => match unfinished_hook(cluster, Run::AfterUpdate) {
            Some(hook) if changed.is_empty() || is_running(cluster, &hook) => UpdateState::AwaitingHook(hook),
            _ => UpdateState::Finished,
        },
    }
}

pub fn advance_update(cluster: &mut ClusterState, pass: &mut Pass) -> UpdateReport {
    let changed = cluster.parts.iter().map(|(name, _)| name).filter(|name| cluster.is_changed(name));
    let (changed, left_out): (Vec<&str>, Vec<&str>) = changed.partition(|name| cluster.is_in_scope(name));
    let approval = cluster.approval();
    if !cluster.spec.stopped {
        gate::start_parts(cluster, &changed);
    }

    let state = update_state(cluster, pass, &changed, &left_out, &approval);
    let awaits_window = matches!(state, UpdateState::AwaitingWindow(_));
    let awaits_approval = matches!(state, UpdateState::AwaitingApproval);
    let (phase, message) = match state {
        UpdateState::Stopped => return UpdateReport { revision: approval.revision, status: None, awaits_window },
        UpdateState::Settled => {
            cluster.record.settled = Some(approval.pin);
            cluster.record.approved = None;
            return UpdateReport { revision: approval.revision, status: None, awaits_window };
        }
        UpdateState::AwaitingApproval => {
            let how = format!("to go ahead, set spec.update.approvedRevision to {}", approval.revision);
            (UpdatePhase::Held, format!("{} would change; {how}", cluster.describe_changes(&changed)))
        }
        UpdateState::AwaitingWindow(time) => {
            if changed.iter().any(|name| repair::is_repair(cluster, pass, name)) {
                enter(cluster, UpdatePhase::Checking);
                repair::release_repairs(cluster, pass, &changed);
            }
            let changes = cluster.describe_changes(&changed);
            (UpdatePhase::Held, format!("{changes} will change when update.window opens, at {time}"))
        }
        UpdateState::LeftOut => (UpdatePhase::Held, format!("spec.update.only leaves out {}", left_out.join(", "))),
        UpdateState::Reverted => (revert(cluster), "nothing is left to change".into()),
        UpdateState::Obstructed(part) => {
            enter(cluster, UpdatePhase::Checking);
            repair::release_repairs(cluster, pass, &changed);
            (UpdatePhase::Checking, format!("the update waits for {} to be healthy: {}", part.name, part.message))
        }
        UpdateState::Possible => {
            cluster.record.updates += 1;
            (enter(cluster, UpdatePhase::BeforeUpdate), "the update is possible".into())
        }
        UpdateState::AwaitingHook(hook) => (cluster.phase().unwrap_or(UpdatePhase::AfterUpdate), describe(&hook)),
        UpdateState::HookStuck(hook) => {
            repair::release_repairs(cluster, pass, &changed);
            (UpdatePhase::BeforeUpdate, describe(&hook))
        }
        UpdateState::BeforeHooksDone => {
            (enter(cluster, UpdatePhase::Stopping), "the jobs before the update are over".into())
        }
        UpdateState::Stopping(running) => (enter(cluster, UpdatePhase::Stopping), stop(cluster, &running)),
        UpdateState::Applying(parts) => (enter(cluster, UpdatePhase::Applying), apply(cluster, pass, &parts, &changed)),
        UpdateState::Applied => (enter(cluster, UpdatePhase::AfterUpdate), "every part is up to date".into()),
        UpdateState::Finished => {
            cluster.record.update = None;
            (UpdatePhase::AfterUpdate, "the update is over".into())
        }
    };
    if phase != UpdatePhase::Held && approval.is_given {
        cluster.record.approved = Some(approval.pin);
    }
    let outdated = cluster.components.iter().filter(|component| component.needs_update);
    let parts = outdated.map(|component| component.name.clone()).collect();
    UpdateReport {
        revision: approval.revision,
        status: Some(UpdateStatus { phase, parts, message, awaits_approval }),
        awaits_window,
    }
}

fn enter(cluster: &mut ClusterState, phase: UpdatePhase) -> UpdatePhase {
    cluster.record.update.get_or_insert_with(|| Update { phase, touched: Default::default() }).phase = phase;
    phase
}

/// Ends the update, unless a repair has already changed a part: then the update runs to its end.
fn revert(cluster: &mut ClusterState) -> UpdatePhase {
    if cluster.record.update.as_ref().is_none_or(|update| update.touched.is_empty()) {
        cluster.record.update = None;
        return UpdatePhase::AfterUpdate;
    }
    cluster.record.updates += 1;
    enter(cluster, UpdatePhase::Applying)
}

fn stop(cluster: &mut ClusterState, running: &[&str]) -> String {
    for name in cluster.next_to_stop(running) {
        if cluster.record.stopped.insert(name.into()) {
            cluster.record.count_release(name);
        }
    }
    format!("stopping {}", running.join(", "))
}

/// Releases the change to every part whose dependencies have taken theirs, and describes the first that is left.
fn apply(cluster: &mut ClusterState, pass: &mut Pass, unapplied: &[Component], changed: &[&str]) -> String {
    let message = unapplied.first().map(|first| {
        match cluster.blockers(&first.name).first().and_then(|other| cluster.component(other)) {
            Some(other) if is_due(cluster, &first.name, changed) => {
                format!("{} waits for {}", first.name, describe(other))
            }
            _ => describe(first),
        }
    });
    let names = unapplied.iter().map(|part| part.name.as_str());
    let free: Vec<&str> =
        names.filter(|name| is_due(cluster, name, changed) && cluster.blockers(name).is_empty()).collect();
    for name in free {
        release(cluster, name);
    }
    repair::release_repairs(cluster, pass, changed);
    message.unwrap_or_default()
}

/// Whether a part needs a new release, if only to be started again.
fn is_due(cluster: &ClusterState, name: &str, changed: &[&str]) -> bool {
    changed.contains(&name) || cluster.record.stopped.contains(name)
}

fn is_running(cluster: &ClusterState, hook: &Component) -> bool {
    cluster.activity(&hook.name) == Activity::RunningJob
}

fn unhealthy_data(cluster: &ClusterState, changed: &[&str]) -> Option<Component> {
    let is_needed =
        |name: &str| changed.iter().any(|part| *part == name || cluster.parts.graph.ancestors(part).contains(name));
    let data = cluster
        .parts
        .iter()
        .filter(|(name, part)| matches!(part, Part::Shards { .. }) && cluster.is_started(name) && is_needed(name));
    data.filter_map(|(name, _)| cluster.component(name)).find(|component| !component.healthy).cloned()
}

fn unfinished_hook(cluster: &ClusterState, run: Run) -> Option<Component> {
    let hooks = cluster.parts.iter().filter(|(_, part)| matches!(part, Part::Job(when, _) if *when == run));
    let hooks: Vec<Component> = hooks.filter_map(|(name, _)| cluster.component(name).cloned()).collect();
    hooks.iter().find(|hook| is_running(cluster, hook)).or(root_cause(&hooks)).cloned()
}

fn still_to_stop<'n>(cluster: &ClusterState, changed: &[&'n str]) -> Vec<&'n str> {
    let is_recreated = |name: &str| match cluster.parts.get(name) {
        Some(Part::Exec(process) | Part::Scheduler(process)) => process.update_strategy == UpdateStrategy::Recreate,
        _ => false,
    };
    let is_down = |name: &str| cluster.record.stopped.contains(name) && cluster.activity(name) == Activity::Stopped;
    changed.iter().copied().filter(|name| is_recreated(name) && !is_down(name)).collect()
}

fn unapplied(cluster: &ClusterState, changed: &[&str]) -> Vec<Component> {
    let is_rolling_out =
        |part: &Component| cluster.is_touched(&part.name) && !part.is_ready() && !cluster.is_changed(&part.name);
    cluster
        .components
        .iter()
        .filter(|part| is_due(cluster, &part.name, changed) || is_rolling_out(part))
        .cloned()
        .collect()
}
