//! The leader reads its engine's changes as they are made, notes their times, and stores them as a journal.

mod reader;
mod writer;

use std::time::Duration;

use backup::format::journal::{Position, RunName};
use backup::store::{self, catalog, journal};
use bytes::Bytes;
use futures::stream::BoxStream;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep, timeout};

use self::reader::Reader;
use self::writer::Writer;
use super::pace::Pace;
use super::{Destination, Worker, redacted};
use crate::tablet::AgentState;
use crate::{Error, Result};

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// How long a tablet that no longer leads tries to store what it has read.
const LAST_ROUND: Duration = Duration::from_secs(5);
/// A reader that is this close behind the engine has caught up.
const PROMPT: SignedDuration = SignedDuration::from_millis(50);

/// Where an engine's changes end.
pub struct Tail {
    pub end: Position,
    /// Where its history has left an earlier one.
    pub fork: Option<Position>,
}

/// Each item is the position that it leads to, and its content.
pub type Changes = BoxStream<'static, Result<(u64, Bytes)>>;

/// A connection to the tablet's engine.
pub trait Feed: Sized + Send {
    fn connect() -> impl Future<Output = Result<Self>> + Send;

    fn tail(&mut self) -> impl Future<Output = Result<Tail>> + Send;

    /// The changes after `from`, as they are made. `None` if the engine no longer has them.
    fn changes(&mut self, tail: &Tail, from: u64) -> impl Future<Output = Result<Option<Changes>>> + Send;
}

#[derive(Clone, PartialEq)]
struct Leading {
    destination: Destination,
    term: u64,
}

impl Leading {
    fn of(state: &AgentState) -> Option<Self> {
        Some(Self { destination: Destination::of(state)?, term: state.leadership()?.0 })
    }

    fn is_over(&self, worker: &Worker) -> bool {
        worker.exiting.is_cancelled() || worker.state(|state| Self::of(state).as_ref() != Some(self))
    }

    async fn end(&self, worker: &Worker) {
        let has_changed = worker.until(|state| (Self::of(state).as_ref() != Some(self)).then_some(()));
        worker.exiting.run_until_cancelled(has_changed).await;
    }
}

pub async fn archive<F: Feed>(worker: Worker) {
    while let Some(leading) = worker.exiting.run_until_cancelled(worker.until(Leading::of)).await {
        worker.state(|state| state.backups.caught_up_at = Some(Timestamp::now()));
        let attempts = async {
            while !leading.is_over(&worker) {
                if let Err(failure) = keep_up::<F>(&worker, &leading).await {
                    worker.report_archive(Some(redacted(failure)));
                }
                drop(timeout(RETRY, leading.end(&worker)).await);
            }
        };
        tokio::select! {
            () = attempts => {}
            () = async { leading.end(&worker).await; sleep(LAST_ROUND).await } => {}
        }
        worker.state(|state| (state.backups.archived, state.backups.caught_up_at) = (None, None));
        worker.report_archive(None);
    }
}

async fn ask<T>(query: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(QUERY_TIMEOUT, query).await.map_err(|_| Error::TimedOut(QUERY_TIMEOUT))?
}

/// Stores changes until the tablet no longer leads, or the engine ends the connection.
async fn keep_up<F: Feed>(worker: &Worker, leading: &Leading) -> store::Result {
    let Leading { destination, term } = leading;
    let shard = worker.shard_store(&destination.location).await?;
    catalog::add_branch(&shard, &destination.branch).await?;
    let last = journal::last_run(&shard.branch(&destination.branch)).await?;
    // An engine that does not answer is the supervisor's to report.
    let Ok(mut feed) = ask(F::connect()).await else { return Ok(()) };
    let Ok(tail) = ask(feed.tail()).await else { return Ok(()) };
    let stored = last.as_ref().and_then(|run| run.continuation(&tail.end, tail.fork.as_ref()));
    let (from, changes) = resume(&mut feed, &tail, stored).await?;
    if last.is_some() && stored != Some(from) {
        tracing::warn!("changes that never reached the store are gone; the journal has a gap before {from}");
    }

    let mut is_behind = from < tail.end.offset;
    let name = RunName { term: *term, began_at: Timestamp::now(), history: tail.end.history.clone(), fork: tail.fork };
    let (mut reader, mut writer) = (Reader::spawn(changes, from), Writer::new(worker, destination, name, from));
    let mut pace = Pace::default();
    loop {
        let began = Instant::now();
        let end = ask(feed.tail()).await.ok().map(|it| it.end).filter(|end| end.history == tail.end.history);
        let (end, asked_at, is_last) = (end.map(|end| end.offset), Timestamp::now(), leading.is_over(worker));
        let mut read_at = asked_at;
        while let Some(mut entry) = reader.next_before(end).await {
            is_behind |= reader.has_waited();
            read_at = entry.time;
            // The engine had made this change by the time that it was asked.
            if end.is_some_and(|end| entry.range.end <= end) {
                entry.time = entry.time.min(asked_at);
            }
            writer.add(&entry, is_behind).await;
        }
        let is_complete = end.is_some_and(|end| writer.position() >= end);
        // A successor may have taken writes by now.
        writer.flush((is_complete && !is_last).then_some(asked_at)).await;
        if is_last || !is_complete && (end.is_some() || reader.has_ended()) {
            return Ok(());
        }
        is_behind &= !is_complete || read_at.duration_since(asked_at) > PROMPT;
        tokio::select! {
            () = pace.rest(worker, began) => {}
            () = reader.until_filled() => {}
            () = leading.end(worker) => {}
        }
    }
}

/// Reads on from where the store's journal ends, or else from now on.
async fn resume(feed: &mut impl Feed, tail: &Tail, stored: Option<u64>) -> Result<(u64, Changes)> {
    for from in stored.into_iter().chain([tail.end.offset]) {
        if let Some(changes) = ask(feed.changes(tail, from)).await? {
            return Ok((from, changes));
        }
    }
    Err(Error::Failed("the engine does not keep its changes until they can be read".into()))
}
