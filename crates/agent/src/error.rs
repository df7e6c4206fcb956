//! The agent's errors.

/// What went wrong, in words for status. It never holds a secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Names the operation in an error.
pub trait During<T> {
    fn during(self, operation: &str) -> Result<T>;
}

impl<T, E: std::fmt::Display> During<T> for std::result::Result<T, E> {
    fn during(self, operation: &str) -> Result<T> {
        self.map_err(|error| Error(format!("{operation}: {error}")))
    }
}
