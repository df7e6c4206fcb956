//! When a leader stores its log or its journal, and how it says that it cannot.

use std::time::Duration;

use protocol::Problem;
use tokio::time::{Instant, timeout};

use super::Worker;
use crate::tablet::AgentState;

/// This interval, plus the time of one write to the store, bounds the data that is lost if every volume is.
const INTERVAL: Duration = Duration::from_secs(2);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// How often the store's Secrets are read again.
pub const SECRETS_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Pace {
    awaited_since: Option<Instant>,
}

fn is_awaited(state: &AgentState) -> bool {
    state.backup_config().is_some_and(|it| it.take.is_some() || it.check.is_some())
}

impl Pace {
    /// A backup and the check before a restore wait for the log, so the pace is quicker while those are young.
    pub async fn rest(&mut self, worker: &Worker, since: Instant) {
        loop {
            let (given, was_awaited) =
                worker.state(|state| (state.backup_config().and_then(|it| it.log_interval), is_awaited(state)));
            self.awaited_since = was_awaited.then(|| self.awaited_since.unwrap_or_else(Instant::now));
            let quicker = self.awaited_since.map(|since| (since.elapsed() / 20).clamp(SHORTEST_INTERVAL, INTERVAL));
            let interval = given.map_or(INTERVAL, |it| it.0).min(quicker.unwrap_or(Duration::MAX));
            let has_changed = worker.until(|state| (is_awaited(state) != was_awaited).then_some(()));
            if timeout(interval.saturating_sub(since.elapsed()), has_changed).await.is_err() {
                return;
            }
        }
    }
}

impl Worker {
    pub fn report_archive(&self, failure: Option<Problem>) {
        if self.state(|state| state.backups.report.archive_failure != failure) {
            failure.iter().for_each(|failure| tracing::warn!("cannot archive the log: {failure}"));
            self.report(|report| report.archive_failure = failure);
        }
    }
}
