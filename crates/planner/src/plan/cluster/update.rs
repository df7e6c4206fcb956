//! The Cluster update state machine: when started parts move on to a changed spec.
//!
//! The record holds the phase, `Checking -> BeforeUpdate -> Stopping <-> Applying -> AfterUpdate`. Every phase works
//! from the spec as it is now, so the spec may change or be reverted in any of them.

use api::{
    cluster::{Part, Run, UpdatePhase, UpdateStatus},
    names::{ARCHIVE, SCHEDULER},
    parts::UpdateStrategy,
    reason::{Explanation, Reason},
    status::{Component, State},
};
use jiff::Timestamp;

use super::{Planner, approval::Approval, record::Update};
use crate::{
    observe::Activity,
    plan::status::{describe, root_cause},
};

enum UpdateState<'a> {
    /// Every part runs what the spec says.
    Settled,
    /// `spec.stopped` is set.
    Stopped,
    AwaitingApproval,
    /// It has not begun, and `update.window` opens at this time.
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

impl<'a> Planner<'a, '_> {
    fn update_state(&mut self, changed: &[&'a str], left_out: &[&str], approval: &Approval) -> UpdateState<'a> {
        if self.spec.stopped {
            return UpdateState::Stopped;
        }
        if !changed.is_empty() && !approval.is_given {
            return UpdateState::AwaitingApproval;
        }
        match self.phase() {
            None if changed.is_empty() && left_out.is_empty() => UpdateState::Settled,
            None if changed.is_empty() => UpdateState::LeftOut,
            Some(UpdatePhase::Held | UpdatePhase::Checking) if changed.is_empty() => UpdateState::Reverted,
            None | Some(UpdatePhase::Held | UpdatePhase::Checking) => match self.window_opens_at() {
                Some(time) => UpdateState::AwaitingWindow(time),
                None => self.unhealthy_data(changed).map_or(UpdateState::Possible, UpdateState::Obstructed),
            },
            Some(UpdatePhase::BeforeUpdate) => match self.unfinished_hook(Run::BeforeUpdate) {
                Some(hook) if self.is_running(&hook) || hook.state == State::Pending => UpdateState::AwaitingHook(hook),
                Some(hook) if !changed.is_empty() => UpdateState::HookStuck(hook),
                _ => UpdateState::BeforeHooksDone,
            },
            Some(UpdatePhase::Stopping | UpdatePhase::Applying) => {
                match (self.still_to_stop(changed), self.unapplied(changed)) {
                    (running, _) if !running.is_empty() => UpdateState::Stopping(running),
                    (_, parts) if !parts.is_empty() => UpdateState::Applying(parts),
                    _ => UpdateState::Applied,
                }
            }
            // A failed hook does not hold up the next update, which may be its fix.
            Some(UpdatePhase::AfterUpdate) => match self.unfinished_hook(Run::AfterUpdate) {
                Some(hook) if changed.is_empty() || self.is_running(&hook) => UpdateState::AwaitingHook(hook),
                _ => UpdateState::Finished,
            },
        }
    }

    pub(super) fn advance_update(&mut self) -> UpdateReport {
        let changed = self.parts.iter().map(|(name, _)| name).filter(|name| self.is_changed(name));
        let (changed, left_out): (Vec<&str>, Vec<&str>) = changed.partition(|name| self.is_in_scope(name));
        let approval = self.approval();
        if !self.spec.stopped {
            self.start_parts(&changed);
        }

        let state = self.update_state(&changed, &left_out, &approval);
        let awaits_window = matches!(state, UpdateState::AwaitingWindow(_));
        let awaits_approval = matches!(state, UpdateState::AwaitingApproval);
        let (phase, message) = match state {
            UpdateState::Stopped => return UpdateReport { revision: approval.revision, status: None, awaits_window },
            UpdateState::Settled => {
                self.record.settled = Some(approval.pin);
                self.record.approved = None;
                return UpdateReport { revision: approval.revision, status: None, awaits_window };
            }
            UpdateState::AwaitingApproval => {
                let how = format!("to go ahead, set spec.update.approvedRevision to {}", approval.revision);
                (UpdatePhase::Held, format!("{} would change; {how}", self.describe_changes(&changed)))
            }
            UpdateState::AwaitingWindow(time) => {
                if changed.iter().any(|name| self.is_repair(name)) {
                    self.enter(UpdatePhase::Checking);
                    self.release_repairs(&changed);
                }
                let changes = self.describe_changes(&changed);
                (UpdatePhase::Held, format!("{changes} will change when update.window opens, at {time}"))
            }
            UpdateState::LeftOut => (UpdatePhase::Held, format!("spec.update.only leaves out {}", left_out.join(", "))),
            UpdateState::Reverted => (self.revert(), "nothing is left to change".into()),
            UpdateState::Obstructed(part) => {
                self.enter(UpdatePhase::Checking);
                self.release_repairs(&changed);
                (UpdatePhase::Checking, format!("the update waits for {} to be healthy: {}", part.name, part.message))
            }
            UpdateState::Possible => {
                self.record.updates += 1;
                (self.enter(UpdatePhase::BeforeUpdate), "the update is possible".into())
            }
            UpdateState::AwaitingHook(hook) => (self.phase().unwrap_or(UpdatePhase::AfterUpdate), describe(&hook)),
            UpdateState::HookStuck(hook) => {
                self.release_repairs(&changed);
                (UpdatePhase::BeforeUpdate, describe(&hook))
            }
            UpdateState::BeforeHooksDone => {
                (self.enter(UpdatePhase::Stopping), "the jobs before the update are over".into())
            }
            UpdateState::Stopping(running) => (self.enter(UpdatePhase::Stopping), self.stop(&running)),
            UpdateState::Applying(parts) => (self.enter(UpdatePhase::Applying), self.apply(&parts, &changed)),
            UpdateState::Applied => (self.enter(UpdatePhase::AfterUpdate), "every part is up to date".into()),
            UpdateState::Finished => {
                self.record.update = None;
                (UpdatePhase::AfterUpdate, "the update is over".into())
            }
        };
        if phase != UpdatePhase::Held && approval.is_given {
            self.record.approved = Some(approval.pin);
        }
        let outdated = self.components.iter().filter(|component| component.needs_update);
        let parts = outdated.map(|component| component.name.clone()).collect();
        UpdateReport {
            revision: approval.revision,
            status: Some(UpdateStatus { phase, parts, message, awaits_approval }),
            awaits_window,
        }
    }

    /// Nothing while it is open, or if there is none.
    pub(super) fn window_opens_at(&mut self) -> Option<Timestamp> {
        let time = self.spec.update.window.as_ref()?.closed_until(self.pass.now)?;
        self.pass.wake_by(time);
        Some(time)
    }

    fn enter(&mut self, phase: UpdatePhase) -> UpdatePhase {
        self.record.update.get_or_insert_with(|| Update { phase, touched: Default::default() }).phase = phase;
        phase
    }

    /// Ends the update, unless a repair has gone ahead: that is an update all the same, and is seen through.
    fn revert(&mut self) -> UpdatePhase {
        if self.record.update.as_ref().is_none_or(|update| update.touched.is_empty()) {
            self.record.update = None;
            return UpdatePhase::AfterUpdate;
        }
        self.record.updates += 1;
        self.enter(UpdatePhase::Applying)
    }

    /// Those of `running` that no other of them depends on. Stopping only these makes parts stop in reverse order.
    pub(super) fn next_to_stop<'n>(&self, running: &[&'n str]) -> Vec<&'n str> {
        let is_needed = |name: &str| running.iter().any(|other| self.parts.graph.ancestors(other).contains(name));
        running.iter().copied().filter(|name| !is_needed(name)).collect()
    }

    fn stop(&mut self, running: &[&str]) -> String {
        for name in self.next_to_stop(running) {
            if self.record.stopped.insert(name.into()) {
                self.record.count_release(name);
            }
        }
        format!("stopping {}", running.join(", "))
    }

    /// Releases the change to every part whose dependencies have taken theirs, and describes the first that is left.
    fn apply(&mut self, unapplied: &[Component], changed: &[&str]) -> String {
        let message = unapplied.first().map(|first| {
            match self.blockers(&first.name).first().and_then(|other| self.component(other)) {
                Some(other) if self.is_due(&first.name, changed) => {
                    format!("{} waits for {}", first.name, describe(other))
                }
                _ => describe(first),
            }
        });
        let names = unapplied.iter().map(|part| part.name.as_str());
        let free: Vec<&str> =
            names.filter(|name| self.is_due(name, changed) && self.blockers(name).is_empty()).collect();
        for name in free {
            self.release(name);
        }
        self.release_repairs(changed);
        message.unwrap_or_default()
    }

    /// Has a part run its target from the next pass on.
    pub(super) fn release(&mut self, name: &str) {
        let Some(target) = self.targets.get(name) else { return };
        let was_started = self.record.released.insert(name.into(), target.clone()).is_some();
        self.record.stopped.remove(name);
        self.record.starting.remove(name);
        if was_started {
            self.record.count_release(name);
            if let Some(update) = &mut self.record.update {
                update.touched.insert(name.into());
            }
        }
    }
}

/// What the state is read from.
impl Planner<'_, '_> {
    pub(super) fn phase(&self) -> Option<UpdatePhase> {
        self.record.update.as_ref().map(|update| update.phase)
    }

    pub(super) fn is_applying(&self, changed: &[&str]) -> bool {
        self.phase() == Some(UpdatePhase::Applying) && self.still_to_stop(changed).is_empty()
    }

    pub(super) fn is_changed(&self, name: &str) -> bool {
        self.record.released.get(name).is_some_and(|release| self.targets.get(name) != Some(release))
    }

    /// Whether the present update has changed the part.
    pub(super) fn is_touched(&self, name: &str) -> bool {
        self.record.update.as_ref().is_some_and(|update| update.touched.contains(name))
    }

    /// The archive goes with the scheduler, whose schema it holds.
    pub(super) fn is_in_scope(&self, name: &str) -> bool {
        let only = &self.spec.update.only;
        only.is_empty() || only.iter().any(|part| part == name || (part == SCHEDULER && name == ARCHIVE))
    }

    /// Whether a part needs a new release, if only to be started again.
    fn is_due(&self, name: &str, changed: &[&str]) -> bool {
        changed.contains(&name) || self.record.stopped.contains(name)
    }

    fn is_running(&self, hook: &Component) -> bool {
        self.activity(&hook.name) == Activity::RunningJob
    }

    fn unhealthy_data(&self, changed: &[&str]) -> Option<Component> {
        let is_needed =
            |name: &str| changed.iter().any(|part| *part == name || self.parts.graph.ancestors(part).contains(name));
        let data = self
            .parts
            .iter()
            .filter(|(name, part)| matches!(part, Part::Shards { .. }) && self.is_started(name) && is_needed(name));
        data.filter_map(|(name, _)| self.component(name)).find(|component| !component.healthy).cloned()
    }

    fn unfinished_hook(&self, run: Run) -> Option<Component> {
        let hooks = self.parts.iter().filter(|(_, part)| matches!(part, Part::Job(when, _) if *when == run));
        let hooks: Vec<Component> = hooks.filter_map(|(name, _)| self.component(name).cloned()).collect();
        hooks.iter().find(|hook| self.is_running(hook)).or(root_cause(&hooks)).cloned()
    }

    fn still_to_stop<'n>(&self, changed: &[&'n str]) -> Vec<&'n str> {
        let is_recreated = |name: &str| match self.parts.get(name) {
            Some(Part::Exec(process) | Part::Scheduler(process)) => process.update_strategy == UpdateStrategy::Recreate,
            _ => false,
        };
        let is_down = |name: &str| self.record.stopped.contains(name) && self.activity(name) == Activity::Stopped;
        changed.iter().copied().filter(|name| is_recreated(name) && !is_down(name)).collect()
    }

    fn unapplied(&self, changed: &[&str]) -> Vec<Component> {
        let is_rolling_out =
            |part: &Component| self.is_touched(&part.name) && !part.is_ready() && !self.is_changed(&part.name);
        self.components
            .iter()
            .filter(|part| self.is_due(&part.name, changed) || is_rolling_out(part))
            .cloned()
            .collect()
    }

    /// The component of a `BeforeUpdate` or `AfterUpdate` job outside its phase.
    pub(super) fn idle_hook(&self, name: &str, part: &Part) -> Option<Component> {
        let (phase, when) = match part {
            Part::Job(Run::BeforeUpdate, _) => (UpdatePhase::BeforeUpdate, "before"),
            Part::Job(Run::AfterUpdate, _) => (UpdatePhase::AfterUpdate, "after"),
            _ => return None,
        };
        (self.phase() != Some(phase))
            .then(|| Component::of(name, State::Ready, Reason::Idle, format!("runs {when} each update")))
    }
}
