//! What a record holds for each job.

use api::{Explanation, Reason};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// The inputs of the last run that succeeded.
    pub completed: Option<String>,
    pub(super) runs: u32,
    /// The run that is under way, or that failed.
    pub(super) attempt: Option<Attempt>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Attempt {
    pub job: String,
    pub inputs: String,
    /// Digest of the Job as rendered: editing a failed job runs it again even where its inputs stay.
    pub shape: String,
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Failure {
    pub reason: Reason,
    pub message: String,
    /// The `retry` annotation at the time; any other value asks for another run.
    retry: Option<String>,
}

impl History {
    /// Gives up the run that is under way. A later clean-up deletes its Job.
    pub fn abandon(&mut self) {
        self.attempt = None;
    }

    /// Makes this the history of restored data.
    pub fn restore(&mut self, completed: Option<String>) {
        self.completed = completed;
        self.abandon();
    }

    /// Whether a run is under way, or has failed.
    pub fn is_busy(&self) -> bool {
        self.attempt.is_some()
    }

    pub fn is_done_with(&self, inputs: &str) -> bool {
        !self.is_busy() && self.completed.as_deref() == Some(inputs)
    }

    /// The Job whose outcome is still to be recorded.
    pub fn running(&self) -> Option<&str> {
        self.running_attempt().map(|attempt| attempt.job.as_str())
    }

    pub(super) fn running_attempt(&self) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|attempt| attempt.failure.is_none())
    }

    pub(super) fn record_outcome(&mut self, outcome: Result<(), Explanation>, retry: Option<&str>) {
        let Some(attempt) = self.attempt.take() else { return };
        match outcome {
            Ok(()) => self.completed = Some(attempt.inputs),
            Err(Explanation { reason, message }) => {
                let failure = Some(Failure { reason, message, retry: retry.map(Into::into) });
                self.attempt = Some(Attempt { failure, ..attempt });
            }
        }
    }
}

impl Attempt {
    pub fn still_applies(&self, inputs: &str, shape: &str, retry: Option<&str>) -> bool {
        let is_retried =
            retry.is_some() && self.failure.as_ref().is_some_and(|failure| failure.retry.as_deref() != retry);
        self.inputs == inputs && self.shape == shape && !is_retried
    }
}
