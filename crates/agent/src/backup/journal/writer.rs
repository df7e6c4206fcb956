//! Stores entries in chunks, and merges small ones.

use backup::format::HEARTBEAT_INTERVAL;
use backup::format::journal::{Chunk, Entry, RunName};
use backup::history::absorbed;
use backup::store::{Result, Store, journal};
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep};

use super::RETRY;
use crate::backup::pace::SECRETS_INTERVAL;
use crate::backup::{Destination, Worker};

pub const CHUNK_SIZE: usize = 4 << 20;
/// A new leader lists the last run, and runs expire whole.
const LONGEST_RUN: SignedDuration = SignedDuration::from_hours(1);

pub struct Writer<'w> {
    worker: &'w Worker,
    destination: &'w Destination,
    /// The branch, and when the store's Secrets were read.
    opened: Option<(Store, Instant)>,
    run: RunName,
    /// The entries that are not stored yet.
    pending: Chunk,
    /// The entries of `small`, and then those of `pending`.
    content: Vec<u8>,
    small: Vec<SmallChunk>,
    /// The time in the name of the last object, if there is one.
    stored_until: Option<Timestamp>,
    heartbeat: Option<String>,
}

/// A stored chunk that a later one may absorb.
struct SmallChunk {
    start: u64,
    size: usize,
    level: u8,
    object: String,
}

impl<'w> Writer<'w> {
    pub fn new(worker: &'w Worker, destination: &'w Destination, run: RunName, from: u64) -> Self {
        let pending = Chunk { range: from..from, until: Timestamp::UNIX_EPOCH, is_late: false };
        let (opened, content, small, stored_until, heartbeat) = Default::default();
        Self { worker, destination, opened, run, pending, content, small, stored_until, heartbeat }
    }

    pub fn position(&self) -> u64 {
        self.pending.range.end
    }

    pub async fn add(&mut self, entry: &Entry, is_late: bool) {
        if self.content.len() >= CHUNK_SIZE {
            self.flush(None).await;
        }
        entry.append_to(&mut self.content);
        self.pending.range.end = entry.range.end;
        self.pending.is_late |= is_late;
        if !self.pending.is_late {
            self.pending.until = self.pending.until.max(entry.time);
        }
    }

    /// Tries until the store has every entry. `complete_at` is a time by which the engine had made no other change.
    pub async fn flush(&mut self, complete_at: Option<Timestamp>) {
        self.pending.until = complete_at.map_or(self.pending.until, |time| time.max(self.pending.until));
        let silence = self.stored_until.map(|last| self.pending.until.duration_since(last).unsigned_abs());
        let is_awaited = self.worker.state(|state| state.is_checking_a_restore());
        let needs_heartbeat = is_awaited || silence.is_none_or(|silence| silence >= HEARTBEAT_INTERVAL);
        if !self.pending.range.is_empty() || complete_at.is_some() && needs_heartbeat {
            while let Err(failure) = self.store().await {
                self.opened = None;
                self.worker.report_archive(Some(failure));
                sleep(RETRY).await;
            }
            self.worker.report_archive(None);
        }
        self.worker.state(|state| state.backups.caught_up_at = complete_at.or(state.backups.caught_up_at));
    }

    async fn directory(&mut self) -> Result<Store> {
        let Destination { location, branch } = self.destination;
        let opened = match self.opened.take().filter(|(_, since)| since.elapsed() < SECRETS_INTERVAL) {
            Some(opened) => opened,
            None => (self.worker.shard_store(location).await?.below(&branch.name), Instant::now()),
        };
        Ok(journal::directory(&self.opened.insert(opened).0, &self.run))
    }

    async fn store(&mut self) -> Result {
        let (directory, Chunk { range, until, is_late }) = (self.directory().await?, self.pending.clone());
        let (levels, is_full) =
            (Vec::from_iter(self.small.iter().map(|it| it.level)), self.content.len() >= CHUNK_SIZE);
        let (count, level) = if range.is_empty() || is_late { (0, 0) } else { absorbed(&levels, is_full) };
        let kept = self.small.len() - count;
        let start = self.small.get(kept).map_or(range.start, |first| first.start);
        let content = self.content[self.small[..kept].iter().map(|it| it.size).sum()..].to_vec();
        let (size, chunk) = (content.len(), Chunk { range: start..range.end, until, is_late });
        let object = chunk.name() + directory.codec.own_suffix();
        directory.create(&object, directory.encode(content).await?).await?;

        let mut replaced: Vec<String> = self.small.drain(kept..).map(|it| it.object).collect();
        replaced.extend(self.heartbeat.take().filter(|last| *last != object && !is_late));
        if range.is_empty() {
            self.heartbeat = Some(object);
        } else {
            self.small.push(SmallChunk { start, size, level, object });
        }
        let is_over = until.duration_since(self.run.began_at) >= LONGEST_RUN;
        if is_over {
            (self.run.began_at, self.heartbeat) = (until, None);
        }
        if is_full || is_late || is_over {
            (self.small, self.content) = Default::default();
        }
        self.pending = Chunk { range: range.end..range.end, until, is_late: false };
        let is_first = self.stored_until.replace(until).is_none();
        self.worker.state(|state| {
            state.backups.archived = Some(range.end);
            state.backups.streams += u32::from(is_first);
        });
        // Such objects only waste space, and a store that forbids deletion must not stop the journal.
        if !replaced.is_empty() && directory.remove(replaced).await.is_err() {
            tracing::debug!("cannot remove chunks that were merged");
        }
        Ok(())
    }
}
