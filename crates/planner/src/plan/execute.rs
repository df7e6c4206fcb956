//! Carries a plan out: in which order, and what a failed write means for the rest.
//!
//! It does no I/O itself. The operator, the preview and the simulator each ask an [`Execution`] for the next step, try
//! it on their API server, and report how that went.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use api::{Key, Kind, Object, Reason};
use jiff::Timestamp;

use super::status::{Stall, Summary};
use super::{Dependence, Plan, Step, World, drift};

/// Why a write did not take effect, or may not have.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    /// Its precondition no longer held. The next plan will see why.
    #[error("somebody else was first")]
    Overtaken,
    /// Validation, a policy, a quota or RBAC says no, and will until somebody acts.
    #[error("{0}")]
    Refused(String),
    /// The API server is overloaded, a webhook is down, or a disruption budget says not yet.
    #[error("{message}")]
    Delayed { message: String, retry_after: Option<Duration> },
    #[error("{0}")]
    NoAnswer(String),
}

#[derive(Clone, Copy, PartialEq)]
enum WriteStage {
    /// The record. Nothing else is written unless it is.
    Commit,
    /// The plan's steps. One that fails stops only those that depend on it.
    Steps,
    /// The subject's status, which names a step that failed, and then its Events.
    Status,
}

#[derive(Clone)]
pub struct Execution {
    stage: WriteStage,
    /// What is left of the present stage. The plan's own steps come with their position in it.
    queue: VecDeque<(Option<usize>, Step)>,
    steps: Vec<Step>,
    dependences: Vec<Dependence>,
    /// The objects whose write has failed or was skipped.
    unwritten: BTreeSet<Key>,
    status: Option<(Summary, Object)>,
    now: Timestamp,
    /// Whether some step makes or removes something, which an election may be waiting for.
    has_one_off_steps: bool,
    failures: Vec<(Step, Failure)>,
}

impl Execution {
    pub fn new(subject: &Key, world: &World, plan: Plan) -> Self {
        let subject = world.objects.get(subject).cloned().flatten();
        Self {
            stage: WriteStage::Commit,
            queue: plan.commit.into_iter().map(|step| (None, step)).collect(),
            has_one_off_steps: plan.steps.iter().any(Step::is_one_off),
            steps: plan.steps,
            dependences: plan.dependences,
            unwritten: BTreeSet::new(),
            status: plan.summary.zip(subject),
            now: world.now,
            failures: Vec::new(),
        }
    }

    /// Follow each step with a call of [`Execution::report`].
    pub fn next_step(&mut self) -> Option<Step> {
        loop {
            match (self.queue.pop_front(), self.stage) {
                (Some((Some(position), step)), _) if self.lacks_prerequisite(position) => {
                    _ = self.unwritten.insert(step.key())
                }
                (Some((_, step)), _) => return Some(step),
                (None, WriteStage::Commit) => {
                    self.stage = WriteStage::Steps;
                    self.queue.extend(self.steps.drain(..).enumerate().map(|(position, step)| (Some(position), step)));
                }
                (None, WriteStage::Steps) => {
                    self.stage = WriteStage::Status;
                    self.queue = self.status_steps().into_iter().map(|step| (None, step)).collect();
                }
                (None, WriteStage::Status) => return None,
            }
        }
    }

    fn lacks_prerequisite(&self, position: usize) -> bool {
        let mut dependences = self.dependences.iter().filter(|dependence| dependence.steps.contains(&position));
        dependences.any(|dependence| dependence.on.iter().any(|key| self.unwritten.contains(key)))
    }

    /// A successful `Apply` has to come with the object as the API server stored it.
    pub fn report(&mut self, step: Step, result: Result<Option<Object>, Failure>) {
        match (step, result) {
            (Step::Apply(desired), Ok(Some(stored))) => {
                if let Some(note) = drift::note_admission(desired, &stored) {
                    self.queue.push_front((None, note));
                }
            }
            (_, Ok(_)) => {}
            (step, Err(failure)) => self.fail(step, failure),
        }
    }

    fn fail(&mut self, step: Step, failure: Failure) {
        // An Event is not worth a retry.
        if step.key().kind == Kind::Event {
            return;
        }
        match self.stage {
            WriteStage::Commit => {
                self.steps.clear();
                // The summary describes decisions that were not recorded. Status is written only to name an obstacle.
                self.status = match (self.status.take(), &failure) {
                    (Some((summary, subject)), Failure::Refused(_) | Failure::Delayed { .. }) => {
                        Some((Summary { stall: summary.stall, ..Summary::unchanged(&subject) }, subject))
                    }
                    _ => None,
                };
            }
            WriteStage::Steps => _ = self.unwritten.insert(step.key()),
            WriteStage::Status => self.queue.clear(),
        }
        self.failures.push((step, failure));
    }

    /// Drops the remaining steps if they only update labels and status, so that an election need not wait.
    pub fn skip_routine_steps(&mut self) {
        if self.stage == WriteStage::Steps && !self.has_one_off_steps && !self.queue.is_empty() {
            self.queue.clear();
            self.status = None;
        }
    }

    pub fn has_failed(&self) -> bool {
        !self.failures.is_empty()
    }

    /// The failure that asks for the longest wait, if any step failed.
    pub fn finish(self) -> Result<(), Failure> {
        self.failures.into_iter().map(|(_, failure)| failure).max_by_key(Failure::retry_after).map_or(Ok(()), Err)
    }

    fn status_steps(&mut self) -> Vec<Step> {
        let Some((mut summary, subject)) = self.status.take() else { return Vec::new() };
        let refused = self.failures.iter().find_map(|(step, failure)| match failure {
            Failure::Refused(why) => Some(Stall::refused(step, why)),
            _ => None,
        });
        if let Some((step, why)) = self.failures.iter().find(|(_, failure)| matches!(failure, Failure::Delayed { .. }))
        {
            let message = format!("cannot {} {} yet: {why}", step.verb(), step.key());
            summary = Summary { deferred: false, ..summary }.waiting_for(Some(Reason::WriteDelayed.because(message)));
        }
        summary.publish(&subject, refused, self.now)
    }
}

impl Failure {
    /// How long the API server has asked us to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Delayed { retry_after, .. } => *retry_after,
            Self::Overtaken | Self::Refused(_) | Self::NoAnswer(_) => None,
        }
    }
}
