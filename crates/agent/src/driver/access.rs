//! What drivers share in applying TLS, users and databases.

use std::sync::Arc;
use std::time::Duration;

use protocol::access::Access;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::{During, Result};

/// How often users and databases are compared with the spec.
const INTERVAL: Duration = Duration::from_secs(5);
/// Creating an extension can take minutes.
const TIMEOUT: Duration = Duration::from_secs(600);
/// Most runs end in this time, and need not wait for the next health check.
const WAIT: Duration = Duration::from_millis(100);

/// One line for each user, database or rule that the engine has refused.
pub type Failures = Vec<String>;

pub enum Progress {
    InForce(Failures),
    Underway,
    NeedsRestart,
}

/// Creates and updates users and databases on the leader, from where the engine replicates them.
pub trait Converge: Send + 'static {
    /// It changes only what differs. An error means that the engine could not be asked.
    fn converge(&mut self, access: &Access) -> impl Future<Output = Result<Failures>> + Send;
}

/// Runs a [`Converge`] beside the supervisor: at once for a new revision, and then periodically.
pub struct ConvergeTask<C> {
    worker: Arc<Mutex<C>>,
    running: Option<(String, AbortOnDropHandle<Result<Failures>>)>,
    last: Option<(String, Failures, Instant)>,
}

impl<C: Converge> ConvergeTask<C> {
    pub fn new(worker: C) -> Self {
        Self { worker: Arc::new(Mutex::new(worker)), running: None, last: None }
    }

    pub async fn poll(&mut self, access: &Arc<Access>) -> Result<Progress> {
        if self.running.is_none() && self.is_due(access) {
            let task = tokio::spawn(run(self.worker.clone(), access.clone()));
            self.running = Some((access.revision.clone(), AbortOnDropHandle::new(task)));
        }
        if let Some((revision, task)) = &mut self.running
            && let Ok(result) = tokio::time::timeout(WAIT, task).await
        {
            let revision = std::mem::take(revision);
            self.running = None;
            self.last = Some((revision, result.during("making users")??, Instant::now()));
        }
        Ok(match &self.last {
            Some((revision, failures, _)) if *revision == access.revision => Progress::InForce(failures.clone()),
            _ => Progress::Underway,
        })
    }

    fn is_due(&self, access: &Access) -> bool {
        let Some((revision, failures, at)) = &self.last else { return true };
        let can_drift = !(access.all_users().next().is_none() && access.databases.is_empty() && failures.is_empty());
        *revision != access.revision || (can_drift && at.elapsed() >= INTERVAL)
    }
}

async fn run(worker: Arc<Mutex<impl Converge>>, access: Arc<Access>) -> Result<Failures> {
    let mut worker = worker.lock().await;
    let twice = async {
        let failures = worker.converge(&access).await?;
        // A statement can fail on another session's change to the same object, so only a repeated failure counts.
        if failures.is_empty() { Ok(failures) } else { worker.converge(&access).await }
    };
    tokio::time::timeout(TIMEOUT, twice).await.during("making users")?
}

/// Notes what went wrong with one user or database, so that the others go ahead.
pub fn note(failures: &mut Failures, kind: &str, name: &str, result: Result) {
    if let Err(error) = result {
        failures.push(format!("{kind} {name}: {}", error.to_string().chars().take(300).collect::<String>()));
    }
}
