//! Decides when parts start and when they move on to a changed spec.
//!
//! ```text
//! Held -> Checking -> BeforeUpdate -> Stopping <-> Applying -> AfterUpdate
//! ```
//!
//! Every phase works from the spec as it is now, so the spec may change or be reverted in any of them.

use std::time::Duration;

use super::{
    Planner,
    record::{Pin, Update},
    release, secrets,
};
use crate::{
    api::{
        cluster::{Part, Policy, Run, UpdatePhase, UpdateStatus},
        keys,
        names::{ARCHIVE, SCHEDULER},
        object::{Object, text},
        parts::UpdateStrategy,
        status::{Component, State},
    },
    plan::{process::STOPPED, status},
};

/// A part that has been unhealthy this long is broken, not merely restarting.
const BROKEN_AFTER: Duration = Duration::from_secs(30);

pub struct Progress {
    /// What approval has to name.
    pub revision: String,
    pub status: Option<UpdateStatus>,
}

/// The reason that the `Ready` condition gives during a phase.
pub fn reason(phase: UpdatePhase) -> &'static str {
    match phase {
        UpdatePhase::Held => "UpdateHeld",
        UpdatePhase::Checking => "UpdateNotPossible",
        UpdatePhase::BeforeUpdate | UpdatePhase::Stopping | UpdatePhase::Applying | UpdatePhase::AfterUpdate => {
            "Updating"
        }
    }
}

/// Only a hold that approval lifts ends its message with the revision; the other is `update.only`.
pub fn awaits_approval(cluster: &Object) -> bool {
    let message = text(cluster.at("/status/update/message"));
    cluster.text("/status/update/phase") == Some("Held") && message.ends_with(text(cluster.at("/status/revision")))
}

impl<'a> Planner<'a, '_> {
    fn is_changed(&self, name: &str) -> bool {
        self.record.released.get(name).is_some_and(|release| self.targets.get(name) != Some(release))
    }

    /// The archive goes with the scheduler, whose schema it holds.
    fn in_scope(&self, name: &str) -> bool {
        let only = &self.spec.update.only;
        only.is_empty() || only.iter().any(|part| part == name || (part == SCHEDULER && name == ARCHIVE))
    }

    fn phase(&self) -> Option<UpdatePhase> {
        self.record.update.as_ref().map(|update| update.phase)
    }

    fn set_phase(&mut self, phase: UpdatePhase) {
        self.record.update.get_or_insert_with(|| Update { phase, touched: Default::default() }).phase = phase;
    }

    pub(super) fn mark_pending_change(&self, component: Component) -> Component {
        if !self.is_changed(&component.name) {
            return component;
        }
        match component.state {
            State::Ready => Component::new(&component.name, State::NeedsUpdate, "SpecChanged", "differs from the spec"),
            _ => Component { needs_update: true, ..component },
        }
    }

    /// The component of a `BeforeUpdate` or `AfterUpdate` job outside its phase.
    pub(super) fn idle_hook(&self, name: &str, part: &Part) -> Option<Component> {
        let (phase, when) = match part {
            Part::Job(Run::BeforeUpdate, _) => (UpdatePhase::BeforeUpdate, "before"),
            Part::Job(Run::AfterUpdate, _) => (UpdatePhase::AfterUpdate, "after"),
            _ => return None,
        };
        (self.phase() != Some(phase))
            .then(|| Component::new(name, State::Ready, "Idle", format!("runs {when} each update")))
    }

    /// What keeps a part from starting, updating or running its job.
    pub(super) fn waits_for(&self, name: &str) -> Vec<String> {
        let is_hook = self.parts.get(name).is_some_and(Part::is_hook);
        let (direct, ancestors) = (self.parts.graph.dependencies(name), self.parts.graph.ancestors(name));
        let touched = |name: &str| self.record.update.as_ref().is_some_and(|update| update.touched.contains(name));
        let blocks = |other: &&Component| {
            let name = other.name.as_str();
            let is_direct = direct.iter().any(|direct| direct == name);
            if name.starts_with(secrets::PREFIX) {
                return !other.is_ready() && self.record.update.is_none();
            }
            // A new part may itself be waiting for the update.
            if is_hook && !self.record.released.contains_key(name) {
                return false;
            }
            // Hooks run against parts that are about to change, and excluded parts are not going to.
            let health_suffices = (is_hook && !self.parts.get(name).is_some_and(Part::is_hook))
                || (!self.in_scope(name) && self.is_changed(name));
            match (health_suffices, is_direct) {
                (true, _) => is_direct && !other.healthy,
                (false, true) => !other.is_ready(),
                (false, false) => {
                    let unstarted = !self.record.released.contains_key(name) && !other.is_ready();
                    let passed_through =
                        direct.iter().all(|direct| self.component(direct).is_some_and(Component::is_ready));
                    ancestors.contains(name)
                        && passed_through
                        && (other.needs_update || unstarted || (touched(name) && !other.is_ready()))
                }
            }
        };
        self.components.iter().filter(blocks).map(|other| other.name.clone()).collect()
    }

    fn release(&mut self, name: &str) {
        let Some(target) = self.targets.get(name) else { return };
        let replaced = self.record.released.insert(name.into(), target.clone()).is_some();
        self.record.stopped.remove(name);
        if replaced {
            *self.record.moves.entry(name.into()).or_default() += 1;
            if let Some(update) = &mut self.record.update {
                update.touched.insert(name.into());
            }
        }
    }

    pub(super) fn advance_update(&mut self) -> Progress {
        let names: Vec<&'a str> = self.parts.iter().map(|(name, _)| name).collect();
        let (changed, excluded): (Vec<&str>, Vec<&str>) =
            names.iter().filter(|name| self.is_changed(name)).partition(|name| self.in_scope(name));
        let pin = Pin { revision: release::revision(self.spec, self.parts), inputs: self.target_inputs() };
        let (revision, approved) = self.approval(&pin);
        self.start_parts(&names, &changed);

        let (phase, message) = if !changed.is_empty() && !approved {
            (
                UpdatePhase::Held,
                format!(
                    "{} would change; to go ahead, set spec.update.approvedRevision to {revision}",
                    changed.join(", ")
                ),
            )
        } else if !changed.is_empty() || self.record.update.is_some() {
            self.record.approved = Some(pin).filter(|_| approved).or(self.record.approved.take());
            let message = self.advance_phase(&changed);
            (self.phase().unwrap_or(UpdatePhase::AfterUpdate), message)
        } else if !excluded.is_empty() {
            (UpdatePhase::Held, format!("spec.update.only leaves out {}", excluded.join(", ")))
        } else {
            (self.record.settled, self.record.approved) = (Some(pin), None);
            return Progress { revision, status: None };
        };
        let changing = self.components.iter().filter(|component| component.needs_update);
        let parts = changing.map(|component| component.name.clone()).collect();
        Progress { revision, status: Some(UpdateStatus { phase, parts, message }) }
    }

    /// The revision to approve, and whether it is. An approval covers outside inputs as they stood when it was used.
    fn approval(&self, pin: &Pin) -> (String, bool) {
        let pins = || self.record.approved.iter().chain(&self.record.settled);
        let known = pins().any(|other| other == pin);
        let inputs_moved = !known && pins().any(|other| other.revision == pin.revision);
        let revision = if inputs_moved { format!("{}-{}", pin.revision, pin.inputs) } else { pin.revision.clone() };
        let named = [self.spec.update.approved_revision.as_deref(), self.subject.annotation(keys::APPROVE)]
            .contains(&Some(&revision));
        (revision, self.spec.update.policy == Policy::Automatic || known || named)
    }

    fn start_parts(&mut self, names: &[&str], changed: &[&str]) {
        let applying = self.phase() == Some(UpdatePhase::Applying) && self.still_to_stop(changed).is_empty();
        for name in names {
            // A new job that a changed part depends on, a migration perhaps, belongs to that update.
            let is_job = matches!(self.parts.get(name), Some(Part::Job(..) | Part::SchedulerJob(_)));
            let awaits_update =
                is_job && !applying && changed.iter().any(|other| self.parts.graph.ancestors(other).contains(name));
            let is_hook = self.parts.get(name).is_some_and(Part::is_hook);
            if !self.record.released.contains_key(*name)
                && (is_hook || (!awaits_update && self.waits_for(name).is_empty()))
            {
                self.release(name);
            }
        }
    }

    /// Takes the update one step on, and says what it waits for.
    fn advance_phase(&mut self, changed: &[&str]) -> String {
        match self.phase().unwrap_or(UpdatePhase::Checking) {
            UpdatePhase::Held | UpdatePhase::Checking if changed.is_empty() => {
                // A repair that went ahead is an update all the same, and is seen through.
                if self.record.update.take_if(|update| update.touched.is_empty()).is_none() {
                    self.record.updates += 1;
                    self.set_phase(UpdatePhase::Applying);
                }
                "nothing is left to change".into()
            }
            UpdatePhase::Held | UpdatePhase::Checking => {
                self.set_phase(UpdatePhase::Checking);
                if let Some(obstacle) = self.obstacle(changed) {
                    self.release_repairs(changed);
                    return obstacle;
                }
                self.record.updates += 1;
                self.set_phase(UpdatePhase::BeforeUpdate);
                "the update is possible".into()
            }
            UpdatePhase::BeforeUpdate => match self.unfinished_hook(Run::BeforeUpdate) {
                Some(hook) if hook.reason == "JobRunning" || hook.state == State::Pending => describe(&hook),
                Some(hook) if !changed.is_empty() => {
                    self.release_repairs(changed);
                    describe(&hook)
                }
                _ => {
                    self.set_phase(UpdatePhase::Stopping);
                    "the jobs before the update are over".into()
                }
            },
            UpdatePhase::Stopping | UpdatePhase::Applying => self.apply(changed),
            UpdatePhase::AfterUpdate => match self.unfinished_hook(Run::AfterUpdate) {
                Some(hook) if changed.is_empty() || hook.reason == "JobRunning" => describe(&hook),
                _ => {
                    self.record.update = None;
                    "the update is over".into()
                }
            },
        }
    }

    /// The possibility check: the data that the update changes or leans on has to be healthy.
    fn obstacle(&self, changed: &[&str]) -> Option<String> {
        let needed =
            |name: &str| changed.iter().any(|part| *part == name || self.parts.graph.ancestors(part).contains(name));
        let data = self.parts.iter().filter(|(name, part)| {
            matches!(part, Part::Shards { .. }) && self.record.released.contains_key(*name) && needed(name)
        });
        let ill = data.filter_map(|(name, _)| self.component(name)).find(|component| !component.healthy)?;
        Some(format!("the update waits for {} to be healthy: {}", ill.name, ill.message))
    }

    fn unfinished_hook(&self, run: Run) -> Option<Component> {
        let hooks = self.parts.iter().filter(|(_, part)| matches!(part, Part::Job(when, _) if *when == run));
        let hooks: Vec<Component> = hooks.filter_map(|(name, _)| self.component(name).cloned()).collect();
        hooks.iter().find(|hook| hook.reason == "JobRunning").or(status::root_cause(&hooks)).cloned()
    }

    /// The change may be the cure, so a broken part waits for nobody's health. It still waits for its migrations.
    fn release_repairs(&mut self, changed: &[&str]) {
        for name in changed {
            if self.is_in_order(name) && self.is_broken(name) {
                self.release(name);
            }
        }
    }

    fn is_in_order(&self, name: &str) -> bool {
        let settled = |other: &Component| match self.parts.get(&other.name) {
            Some(Part::Job(..) | Part::SchedulerJob(_) | Part::Skipped) => other.is_ready(),
            _ => !other.needs_update && self.record.released.contains_key(&other.name),
        };
        match self.parts.get(name) {
            Some(Part::Shards { .. }) => true,
            Some(Part::Exec(_) | Part::Scheduler(_)) if !self.record.stopped.contains(name) => {
                self.parts.graph.ancestors(name).iter().filter_map(|other| self.component(other)).all(settled)
            }
            _ => false,
        }
    }

    fn is_broken(&mut self, name: &str) -> bool {
        let Some(component) = self.component(name) else { return false };
        // A follower that lags or clones is no reason to go without the snapshot that a hook would take.
        let skips_hooks = self.phase() != Some(UpdatePhase::Applying)
            && self.parts.iter().any(|(_, part)| matches!(part, Part::Job(Run::BeforeUpdate, _)));
        let ailing = !component.healthy && (!skips_hooks || component.reason.ends_with("NotReady"));
        let before = status::components(self.subject)
            .into_iter()
            .find(|before| before.name == name && !before.healthy && ailing);
        component.state == State::Failed
            || before
                .and_then(|before| before.since.parse().ok())
                .is_some_and(|since| self.pass.elapsed(since, BROKEN_AFTER))
    }

    /// Changed `Recreate` parts that may still have pods.
    fn still_to_stop<'n>(&self, changed: &[&'n str]) -> Vec<&'n str> {
        let recreates = |name: &str| matches!(self.parts.get(name), Some(Part::Exec(process) | Part::Scheduler(process)) if process.update_strategy == UpdateStrategy::Recreate);
        let down = |name: &str| {
            self.record.stopped.contains(name)
                && self.component(name).is_some_and(|component| component.reason == STOPPED)
        };
        changed.iter().copied().filter(|name| recreates(name) && !down(name)).collect()
    }

    fn apply(&mut self, changed: &[&str]) -> String {
        let running = self.still_to_stop(changed);
        if !running.is_empty() {
            self.set_phase(UpdatePhase::Stopping);
            let is_needed = |name: &str| running.iter().any(|other| self.parts.graph.ancestors(other).contains(name));
            for name in running.iter().copied().filter(|name| !is_needed(name)) {
                if self.record.stopped.insert(name.into()) {
                    *self.record.moves.entry(name.into()).or_default() += 1;
                }
            }
            return format!("stopping {}", running.join(", "));
        }
        self.set_phase(UpdatePhase::Applying);
        let touched = |name: &str| self.record.update.as_ref().is_some_and(|update| update.touched.contains(name));
        let due = |name: &str| changed.contains(&name) || self.record.stopped.contains(name);
        let open = self.components.iter().filter(|component| {
            due(&component.name)
                || (touched(&component.name) && !component.is_ready() && !self.is_changed(&component.name))
        });
        let open: Vec<(Component, bool)> = open.map(|component| (component.clone(), due(&component.name))).collect();
        let Some((first, first_is_due)) = open.first() else {
            self.set_phase(UpdatePhase::AfterUpdate);
            return "every part is up to date".into();
        };
        let message = match self.waits_for(&first.name).first().and_then(|other| self.component(other)) {
            Some(other) if *first_is_due => format!("{} waits for {}", first.name, describe(other)),
            _ => describe(first),
        };
        let free: Vec<&Component> = open
            .iter()
            .filter(|(component, due)| *due && self.waits_for(&component.name).is_empty())
            .map(|(component, _)| component)
            .collect();
        free.into_iter().for_each(|component| self.release(&component.name));
        self.release_repairs(changed);
        message
    }
}

fn describe(component: &Component) -> String {
    format!("{}: {}", component.name, component.message)
}
