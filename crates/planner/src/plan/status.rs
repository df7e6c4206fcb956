//! Turns components into conditions and Events, and writes nothing when nothing changed.

use std::collections::BTreeMap;

use api::{Component, Condition, ConditionType, Explanation, Invalid, Object, Phase, Reason, State};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::{Pass, Step};
use crate::observe::{self, Activity, components};
use crate::render::status::{self as render, Severity, stamp};

const WARNINGS_SHOWN: usize = 4;

/// A part's component, and what an update needs to know besides.
pub(super) struct PartStatus {
    pub component: Component,
    pub activity: Activity,
}

impl PartStatus {
    /// As a Shard or a Scheduler has reported it.
    pub fn reported(component: Component) -> Self {
        Self { activity: Activity::reported(&component), component }
    }
}

impl From<Component> for PartStatus {
    fn from(component: Component) -> Self {
        Self { component, activity: Activity::Other }
    }
}

/// The condition for what deserves a look although it stops nothing yet.
pub(super) fn warning(all: Vec<Explanation>) -> Option<Condition> {
    let reason = all.first()?.reason;
    let mut shown: Vec<String> = all.iter().take(WARNINGS_SHOWN).map(|warning| warning.message.clone()).collect();
    if all.len() > WARNINGS_SHOWN {
        shown.push(format!("And {} more", all.len() - WARNINGS_SHOWN));
    }
    Some(Condition::of(ConditionType::Warning, true, reason, shown.join(". ")))
}

/// The condition for a resource that has a backup policy.
pub(super) fn backed_up(problem: Option<Explanation>) -> Condition {
    match problem {
        Some(why) => Condition::explained(ConditionType::BackedUp, false, why),
        None => Condition::of(ConditionType::BackedUp, true, Reason::Stored, ""),
    }
}

pub(super) fn paused() -> Explanation {
    Reason::Paused.because("spec.paused is set; nothing changes until it is cleared")
}

/// Why a resource cannot go on until somebody acts.
#[derive(Clone, Debug, PartialEq)]
pub struct Stall {
    pub reason: Reason,
    pub message: String,
}

impl Stall {
    pub fn of(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// The API server would not take a step, and says why.
    pub fn refused(step: &Step, why: &str) -> Self {
        Self::of(Reason::Refused, format!("cannot {} {}: {why}", step.verb(), step.key()))
    }
}

impl From<Invalid> for Stall {
    fn from(invalid: Invalid) -> Self {
        Self::of(Reason::InvalidSpec, invalid.to_string())
    }
}

/// What a planner has to say of its subject. It becomes status once the steps have been tried.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub components: Vec<Component>,
    pub stall: Option<Stall>,
    /// What keeps the subject from being ready although every component may be.
    pub hold: Option<Explanation>,
    /// Conditions beyond the standard ones.
    pub conditions: Vec<Condition>,
    /// Leaves status as it is for now, because another pass is about to follow.
    pub deferred: bool,
    /// The kind's own status fields.
    pub fields: Value,
}

impl Summary {
    pub fn new(components: Vec<Component>, fields: &impl Serialize) -> Self {
        Self { components, fields: protocol::json(fields), ..Self::default() }
    }

    fn as_last_reported(subject: &Object) -> Self {
        Self::new(components(subject), observe::raw_status(subject))
    }

    /// The status as last reported, including the conditions beyond the standard ones.
    pub(super) fn unchanged(subject: &Object) -> Self {
        use ConditionType::{Healthy, Ready, Reconciling, Stalled};
        let mut conditions = observe::conditions(subject);
        conditions.retain(|own| [Ready, Reconciling, Stalled, Healthy].iter().all(|kind| kind.as_str() != own.r#type));
        Self { conditions, ..Self::as_last_reported(subject) }
    }

    /// Keeps what was last reported, since what runs is left alone.
    pub fn stalled(subject: &Object, stall: Stall) -> Self {
        Self { stall: Some(stall), ..Self::as_last_reported(subject) }
    }

    pub fn paused(subject: &Object) -> Self {
        Self::as_last_reported(subject).waiting_for(Some(paused()))
    }

    pub(super) fn waiting_for(self, hold: Option<Explanation>) -> Self {
        Self { hold, ..self }
    }

    /// The status write and the Events that go with it. `refused` is a step that the API server would not take.
    pub fn publish(mut self, subject: &Object, refused: Option<Stall>, now: Timestamp) -> Vec<Step> {
        if self.deferred && refused.is_none() {
            return Vec::new();
        }
        self.stall = self.stall.or(refused);
        let previous = components(subject);
        self.date_components(&previous, now);
        let events = [self.transition_events(subject, &previous, now), self.warning_events(subject, now)].concat();
        let mut conditions = self.standard_conditions();
        conditions.append(&mut self.conditions);
        render::set_components(&mut self.fields, &self.components);
        match render::changed(subject, self.fields, conditions, now) {
            Some(status) => [Step::SetStatus(status)].into_iter().chain(events.into_iter().map(Step::Create)).collect(),
            None => Vec::new(),
        }
    }

    fn date_components(&mut self, previous: &[Component], now: Timestamp) {
        for component in &mut self.components {
            let before = previous.iter().find(|before| before.name == component.name);
            let unchanged =
                before.filter(|before| before.state == component.state && before.healthy == component.healthy);
            component.since = unchanged.map_or_else(|| stamp(now), |before| before.since.clone());
        }
    }

    /// Components that enter a state together share an Event.
    fn transition_events(&self, subject: &Object, previous: &[Component], now: Timestamp) -> Vec<Object> {
        let mut by_reason = BTreeMap::<String, (Severity, Vec<String>)>::new();
        for component in &self.components {
            let before = previous.iter().find(|before| before.name == component.name);
            if before.is_none_or(|before| before.state != component.state) {
                let severity = if component.state == State::Failed { Severity::Warning } else { Severity::Normal };
                let reason = format!("Component{:?}", component.state);
                by_reason.entry(reason).or_insert((severity, Vec::new())).1.push(describe(component));
            }
        }
        let events = by_reason.into_iter();
        events
            .map(|(reason, (severity, lines))| render::event(subject, severity, &reason, &lines.join("; "), now))
            .collect()
    }

    /// An Event for a stall and one for a warning, unless status already has the same message.
    fn warning_events(&self, subject: &Object, now: Timestamp) -> Vec<Object> {
        let event = |kind, reason: &str, message: &str| {
            let before = observe::true_condition(subject, kind).map(observe::Condition::explanation);
            let is_new = before.is_none_or(|before| before.message != message);
            is_new.then(|| render::event(subject, Severity::Warning, reason, message, now))
        };
        let warning = self.conditions.iter().find(|condition| condition.r#type == ConditionType::Warning.as_str());
        let stalled =
            self.stall.as_ref().and_then(|stall| event(ConditionType::Stalled, stall.reason.as_str(), &stall.message));
        let warned = warning.and_then(|warning| event(ConditionType::Warning, &warning.reason, &warning.message));
        stalled.into_iter().chain(warned).collect()
    }

    fn standard_conditions(&self) -> Vec<Condition> {
        let failed = self.components.iter().find(|component| component.state == State::Failed);
        let blame = |component: &Component| (component.reason.clone(), describe(component));
        let (readiness, (reason, message)) = if let Some(stall) = &self.stall {
            (Readiness::Stalled, (stall.reason.as_str().into(), stall.message.clone()))
        } else if let Some(failed) = failed {
            (Readiness::Stalled, blame(failed))
        } else if let Some(Explanation { reason, message }) = &self.hold {
            (Readiness::Reconciling, (reason.as_str().into(), message.clone()))
        } else if let Some(cause) = root_cause(&self.components) {
            (Readiness::Reconciling, blame(cause))
        } else {
            (Readiness::Ready, (Reason::Ready.as_str().into(), "every part is ready".into()))
        };
        let mut conditions = readiness.conditions(&reason, &message);
        conditions.push(match self.components.iter().find(|component| !component.healthy) {
            Some(unhealthy) => blaming(ConditionType::Healthy, false, unhealthy),
            None => Condition::of(ConditionType::Healthy, !self.components.is_empty(), Reason::Checked, ""),
        });
        conditions
    }
}

pub(super) fn describe(component: &Component) -> String {
    format!("{}: {}", component.name, component.message)
}

/// A condition that a component is the cause of.
pub(super) fn blaming(kind: ConditionType, is_true: bool, component: &Component) -> Condition {
    Condition { reason: component.reason.clone(), ..Condition::of(kind, is_true, Reason::Unknown, describe(component)) }
}

/// The component that best explains a wait: a failure, else one that is at work, else one that waits.
pub fn root_cause(components: &[Component]) -> Option<&Component> {
    components.iter().filter(|component| !component.is_ready()).min_by_key(|component| match component.state {
        State::Failed => 0,
        State::Blocked if component.blocked_on.is_empty() => 1,
        State::Pending | State::Updating => 2,
        State::Blocked | State::NeedsUpdate | State::Ready => 3,
    })
}

/// Which one of kstatus's three conditions is true.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Readiness {
    Ready,
    Reconciling,
    Stalled,
}

impl Readiness {
    fn conditions(self, reason: &str, message: &str) -> Vec<Condition> {
        let condition = |kind, is_true| {
            let message = if is_true || kind == ConditionType::Ready { message } else { "" };
            Condition { reason: reason.into(), ..Condition::of(kind, is_true, Reason::Unknown, message) }
        };
        vec![
            condition(ConditionType::Ready, self == Self::Ready),
            condition(ConditionType::Reconciling, self == Self::Reconciling),
            condition(ConditionType::Stalled, self == Self::Stalled),
        ]
    }
}

/// Writes the status of a one-off request, and an Event when it ends.
pub(super) fn publish_request(
    pass: &mut Pass,
    request: &Object,
    phase: Phase,
    why: &Explanation,
    fields: &impl Serialize,
) {
    let (readiness, severity) = match phase {
        Phase::Pending | Phase::Running => (Readiness::Reconciling, None),
        Phase::Succeeded => (Readiness::Ready, Some(Severity::Normal)),
        Phase::Failed => (Readiness::Stalled, Some(Severity::Warning)),
    };
    if publish_plain(pass, request, readiness, why, fields)
        && let Some(severity) = severity
    {
        let event = render::event(request, severity, why.reason.as_str(), &why.message, pass.now);
        pass.after(vec![request.key()], |pass| pass.push(Step::Create(event)));
    }
}

/// Writes the status of a resource that has no components, and says whether it changed.
pub(super) fn publish_plain(
    pass: &mut Pass,
    object: &Object,
    readiness: Readiness,
    why: &Explanation,
    fields: &impl Serialize,
) -> bool {
    let reason = if readiness == Readiness::Ready { Reason::Ready } else { why.reason };
    let conditions = readiness.conditions(reason.as_str(), &why.message);
    let Some(status) = render::changed(object, protocol::json(fields), conditions, pass.now) else { return false };
    pass.push(Step::SetStatus(status));
    true
}
