//! The init job state machine, for a Cluster's `jobs` and a scheduler's `initUser` and `archive`.
//!
//! A job runs exactly when its inputs call for it. The record, not the Job, remembers what has been done.

mod history;
mod outcome;

use api::parts::Task;
use api::{Component, Explanation, Object, Reason, State, keys, names};
use protocol::digest;
use serde_json::Value;

pub use self::history::History;
use self::history::{Attempt, Failure};
pub use self::outcome::outcome;
use super::pods::{self, PodProblem};
use super::status::PartStatus;
use super::{Pass, Step};
use crate::observe::{Activity, Job, Pod, PodPhase};
use crate::render::{self, Owner, patch};

const JOB_LABEL: &str = "batch.kubernetes.io/job-name";

#[derive(Clone)]
pub struct Wanted<'a> {
    pub name: &'a str,
    pub task: &'a Task,
    pub template: &'a Value,
    /// The job is done once a run with these inputs has succeeded.
    pub inputs: String,
    /// What must be ready before a run may start.
    pub blocked_on: Vec<String>,
}

impl Wanted<'_> {
    /// Digest of the Job as it would be rendered.
    fn shape(&self) -> String {
        digest(&(self.template, &self.task.version, self.task.timeout(), self.task.retries()))
    }
}

pub enum JobState<'w> {
    /// It has to run, and something that it depends on is not ready.
    Blocked,
    /// It has to run, and its Job does not exist yet.
    Due,
    /// `is_superseded` says that its pod never started, and the spec has changed since.
    Running {
        job: Job<'w>,
        is_superseded: bool,
        problem: Option<PodProblem>,
    },
    /// The Job was deleted, by a user or because it was superseded. The next run waits until its pods have ended.
    Deleted {
        job: String,
    },
    /// It stays so until the spec or the `retry` annotation changes.
    Failed(Explanation),
    Completed,
}

impl<'w> JobState<'w> {
    /// Also brings `history` up to date with what has happened to the last attempt.
    pub fn observe(pass: &mut Pass<'w>, subject: &Object, history: &mut History, wanted: &Wanted) -> Self {
        let retry = subject.annotation(keys::RETRY);
        if let Some(attempt) = history.running_attempt().cloned() {
            let pods = job_pods(pass, &attempt.job);
            match pass.owned::<Job>(&attempt.job).map(|job| (job, outcome(pass, &job))) {
                Some((_, Some(outcome))) => history.record_outcome(outcome, retry),
                Some((job, None)) => {
                    let has_started =
                        pods.iter().any(|pod| matches!(pod.phase, PodPhase::Running | PodPhase::Succeeded));
                    let is_superseded = !has_started && attempt.shape != wanted.shape();
                    return Self::Running { job, is_superseded, problem: problem(pass, &job) };
                }
                None if pods.iter().all(Pod::is_finished) => {}
                None => return Self::Deleted { job: attempt.job },
            }
        }
        if history.completed.as_ref() == Some(&wanted.inputs) {
            history.abandon();
            return Self::Completed;
        }
        history.attempt.take_if(|attempt| !attempt.still_applies(&wanted.inputs, &wanted.shape(), retry));
        match history.attempt.as_ref().and_then(|attempt| attempt.failure.as_ref()) {
            Some(Failure { reason, message, .. }) => Self::Failed(reason.because(message)),
            None if wanted.blocked_on.is_empty() => Self::Due,
            None => Self::Blocked,
        }
    }

    pub fn act(self, pass: &mut Pass, subject: &Object, history: &mut History, wanted: Wanted) -> PartStatus {
        let (name, is_rerun) = (wanted.name, history.completed.is_some());
        let running = |message: String| {
            let state = if is_rerun { State::Updating } else { State::Pending };
            PartStatus {
                component: Component::of(name, state, Reason::JobRunning, message),
                activity: Activity::RunningJob,
            }
        };
        match self {
            Self::Blocked => {
                Component { needs_update: is_rerun, healthy: is_rerun, ..Component::blocked(name, wanted.blocked_on) }
                    .into()
            }
            Self::Due => running(format!("Job {} is running", start(pass, subject, history, &wanted))),
            Self::Running { job, is_superseded, problem } => {
                if is_superseded {
                    pass.delete(&job);
                }
                match problem {
                    Some(PodProblem { why, is_lasting: true }) => Component::explained(name, State::Failed, why).into(),
                    Some(PodProblem { why, is_lasting: false }) => running(why.message),
                    None => running(format!("Job {} is running", job.name())),
                }
            }
            Self::Deleted { job } => running(format!("waiting for the pods of the deleted Job {job} to end")),
            Self::Failed(Explanation { reason, message }) => {
                let message = format!("{message}; fix the spec, or set the annotation {} to a new value", keys::RETRY);
                Component { needs_update: is_rerun, ..Component::of(name, State::Failed, reason, message) }.into()
            }
            Self::Completed => Component::of(name, State::Ready, Reason::Completed, "completed").into(),
        }
    }
}

pub fn run(pass: &mut Pass, subject: &Object, history: &mut History, wanted: Wanted) -> PartStatus {
    JobState::observe(pass, subject, history, &wanted).act(pass, subject, history, wanted)
}

/// Returns the Job's name, which is recorded before the Job is made, so that a crash in between cannot make two.
fn start(pass: &mut Pass, subject: &Object, history: &mut History, wanted: &Wanted) -> String {
    let Wanted { name, task, template, inputs, .. } = wanted;
    let attempt = history.attempt.get_or_insert_with(|| {
        history.runs += 1;
        let shape = wanted.shape();
        let job = names::run(&format!("{}-{name}", subject.name()), &digest(&(inputs, &shape, history.runs)));
        Attempt { job, inputs: inputs.clone(), shape, failure: None }
    });
    if pass.owned::<Job>(&attempt.job).is_none() {
        let owner = Owner::of(subject).part(name);
        let job = render::job::job(&owner, &attempt.job, template, task.timeout(), task.retries());
        pass.push(Step::Create(pass.platform().fit(job)));
    }
    attempt.job.clone()
}

/// Takes our finalizer off Jobs whose outcome is recorded or no longer matters, and stops those that still run.
pub fn clean_up_except(pass: &mut Pass, is_awaited: impl Fn(&str) -> bool) {
    for job in pass.related::<Job>() {
        // An awaited Job that is deleted unfinished will never have an outcome.
        if is_awaited(job.name()) && (job.end.is_some() || !job.terminating()) {
            continue;
        }
        let mut finalizers = job.finalizers();
        if finalizers.iter().any(|finalizer| finalizer == keys::RECORD_OUTCOME) {
            finalizers.retain(|finalizer| finalizer != keys::RECORD_OUTCOME);
            pass.patch(&job, patch::finalizers(&finalizers));
        } else if job.end.is_none() {
            pass.delete(&job);
        }
    }
}

/// What keeps an unfinished Job from running.
pub fn problem(pass: &mut Pass, job: &Job) -> Option<PodProblem> {
    let pods = job_pods(pass, job.name());
    if pods.iter().all(|pod| pod.phase == PodPhase::Failed) {
        return pods::refusal(pass, job, job.created()).map(PodProblem::lasting);
    }
    pods::worst_problem(pass, &pods)
}

pub fn job_pods<'w>(pass: &Pass<'w>, job: &str) -> Vec<Pod<'w>> {
    pass.related_with_label(JOB_LABEL, job)
}
