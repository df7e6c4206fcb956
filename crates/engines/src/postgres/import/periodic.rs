//! A query that is too slow for a health check, and so runs periodically in a task of its own.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

#[derive(Default)]
pub struct Periodic<T> {
    running: Option<AbortOnDropHandle<T>>,
    last: Option<(T, Instant)>,
}

impl<T: Send + 'static> Periodic<T> {
    /// The last answer. `question` runs only if that is older than `pace`, and no earlier one is still running.
    pub async fn poll(&mut self, pace: Duration, question: impl Future<Output = T> + Send + 'static) -> Option<&T> {
        if let Some(task) = self.running.take_if(|task| task.is_finished()) {
            self.last = task.await.ok().map(|answer| (answer, Instant::now()));
        }
        if self.running.is_none() && self.last.as_ref().is_none_or(|(_, at)| at.elapsed() >= pace) {
            self.running = Some(AbortOnDropHandle::new(tokio::spawn(question)));
        }
        self.last.as_ref().map(|(answer, _)| answer)
    }
}
