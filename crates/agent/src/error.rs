//! The agent's errors.

use std::time::Duration;

/// What went wrong. It is shown in status, so it never holds a secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A message for people, who alone can act on it.
    #[error("{0}")]
    Failed(String),
    #[error("{operation}: {cause}")]
    During { operation: String, cause: String },
    /// A server has answered with an error.
    #[error("{request}: {answer}")]
    Refused { request: String, answer: String },
    #[error("connecting: {}", root_cause(.0))]
    Unreachable(hyper_util::client::legacy::Error),
    #[error("{program} exited with code {code}{}", last_words.as_ref().map(|line| format!(": {line}")).unwrap_or_default())]
    Exited { program: String, code: i32, last_words: Option<String> },
    #[error("no result within {0:?}")]
    TimedOut(Duration),
    #[error("no progress for {0:?}")]
    Stalled(Duration),
    #[error("interrupted")]
    Interrupted,
    #[error("this engine cannot do that")]
    Unsupported,
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Names the operation in an error.
pub trait During<T> {
    fn during(self, operation: &str) -> Result<T>;
}

impl<T, E: std::fmt::Display> During<T> for std::result::Result<T, E> {
    fn during(self, operation: &str) -> Result<T> {
        self.map_err(|error| Error::During { operation: operation.into(), cause: error.to_string() })
    }
}
