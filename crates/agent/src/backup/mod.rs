//! The agent's part in backups. All but a restore runs beside the supervisor, which never waits for a store.

pub mod driver;
pub mod journal;
#[cfg(any(test, feature = "loopback"))]
pub mod loopback;
pub mod pace;
pub mod peers;
mod ranges;
mod requests;
pub mod restore;
pub mod secrets;
mod stores;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use backup::store::{self, Spool, Store};
use protocol::backup::BackupReport;
use protocol::{Branch, Cause, Location, Problem, bytes};
use runtime::client::Client;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::driver::BackUp;
use self::stores::Stores;
use crate::driver::Context;
use crate::inputs::Inputs;
use crate::process::Processes;
use crate::tablet::AgentState;
use crate::volume::Volume;
use crate::{Error, Options, Shared, pause};

/// How often to poll for state changes that send no notification.
const TICK: Duration = Duration::from_millis(250);
/// Each report is a write to the API server.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
/// How long an agent that exits waits for the end of the log to be stored.
const LAST_LOG: Duration = Duration::from_secs(10);

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Cause::BackupFailed.because(error.to_string())
    }
}

/// The context of the backup tasks, which run beside the supervisor.
#[derive(Clone)]
pub struct Worker {
    pub tablet: Options,
    pub processes: Processes,
    pub volume: Volume,
    /// Cancelled once the engine has stopped for good.
    pub exiting: CancellationToken,
    shared: Arc<Shared>,
    stores: Arc<Stores>,
    spool: Arc<Spool>,
}

/// Where this shard's backups go.
#[derive(Clone, PartialEq)]
pub struct Destination {
    pub location: Location,
    pub branch: Branch,
}

impl Destination {
    pub fn of(state: &AgentState) -> Option<Self> {
        let (location, branch) = state.backup_config()?.destination()?;
        Some(Self { location: location.clone(), branch: branch.clone() })
    }
}

impl Worker {
    pub(super) fn new(context: &Context, shared: &Arc<Shared>, client: &Client) -> Self {
        Self {
            tablet: context.tablet.clone(),
            processes: context.processes.clone(),
            volume: context.volume.clone(),
            exiting: CancellationToken::new(),
            shared: shared.clone(),
            stores: Arc::new(Stores::new(client, &context.tablet.namespace)),
            spool: Arc::new(Spool::new(context.volume.root().join("spool"))),
        }
    }

    /// Returns the archiver, for [`Worker::finish`].
    pub fn spawn<D: BackUp>(&self) -> JoinHandle<()> {
        self.report(|report| report.restored = restore::read_restored(&self.volume));
        tokio::spawn(requests::serve::<D>(self.clone()));
        tokio::spawn(upkeep::run(self.clone()));
        tokio::spawn(D::archive(self.clone()))
    }

    pub async fn finish(&self, archiver: JoinHandle<()>) {
        self.exiting.cancel();
        if tokio::time::timeout(LAST_LOG, archiver).await.is_err() {
            tracing::warn!("the store did not take the end of the log in time");
        }
    }

    pub fn state<T>(&self, access: impl FnOnce(&mut AgentState) -> T) -> T {
        self.shared.with(|state, _| access(state))
    }

    pub fn report(&self, change: impl FnOnce(&mut BackupReport)) {
        self.shared.update(|state, _| change(&mut state.backups.report));
    }

    /// Waits until `find` finds something.
    pub async fn until<T>(&self, find: impl Fn(&AgentState) -> Option<T>) -> T {
        let mut news = self.shared.subscribe();
        loop {
            match self.state(|state| find(state)) {
                Some(found) => return found,
                None => pause(&mut news, TICK).await,
            }
        }
    }

    /// The directory with all of this shard's branches.
    pub async fn shard_store(&self, location: &Location) -> store::Result<Store> {
        Ok(self.stores.open(location).await?.below(&self.tablet.namespace).below(&self.tablet.shard))
    }

    /// Returns a callback that adds up counts of bytes, and reports them.
    pub fn progress(&self, verb: &'static str, total: Option<u64>) -> impl FnMut(u64) + Send + use<> {
        let (began, mut done) = (Instant::now(), 0);
        let mut report = self.reporter(move |done| describe_progress(verb, done, total, began.elapsed()));
        move |more| {
            done += more;
            report(done);
        }
    }

    /// Returns a callback that reports what `describe` makes of its argument, at most once in `PROGRESS_INTERVAL`.
    fn reporter<F: Fn(u64) -> String + Send>(&self, describe: F) -> impl FnMut(u64) + Send + use<F> {
        let (worker, mut last) = (self.clone(), Instant::now());
        move |reached| {
            if last.elapsed() >= PROGRESS_INTERVAL {
                last = Instant::now();
                worker.report(|report| report.progress = Some(describe(reached)));
            }
        }
    }
}

fn describe_progress(verb: &str, done: u64, total: Option<u64>, elapsed: Duration) -> String {
    let Some(total) = total.filter(|total| *total > done) else { return format!("{} {verb}", bytes(done)) };
    let left = (elapsed.as_secs_f64() * (total - done) as f64 / done.max(1) as f64).ceil() as u64;
    let left = protocol::Duration::seconds(if left > 120 { left.next_multiple_of(60) } else { left });
    format!("{} of {} {verb}, about {left} left", bytes(done), bytes(total))
}

/// Engines sometimes quote the passwords that they were given.
fn redacted(problem: Problem) -> Problem {
    match Inputs::read() {
        Ok(inputs) => problem.cause.because(inputs.redact(&problem.message)),
        Err(_) => problem,
    }
}
