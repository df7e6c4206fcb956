//! The leader stores its log as it grows, read straight from `pg_wal`.
//!
//! `archive_command` would see only whole segments, and none that a promoted follower had received. A replication slot
//! keeps the log until it is stored. While nothing is written, heartbeats show that the store has all of it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent::During;
use agent::backup::pace::{Pace, SECRETS_INTERVAL};
use agent::backup::{Destination, Worker};
use agent::inputs::Inputs;
use agent::tablet::AgentState;
use backup::format::{HEARTBEAT_INTERVAL, PartialSegment, StreamHeader};
use backup::history;
use backup::store::resume::{self, Resumption};
use backup::store::{self, Result, Store, catalog};
use backup::wal::Layout;
use backup::wal::changes::{Changes, LOOKAHEAD};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use protocol::{Cause, TermHistory};
use tokio::time::{Instant, timeout};

use super::control::Control;
use super::options;
use super::sql::Session;

/// A bucket that expires objects by age would otherwise remove a stream's header while its log is needed.
const LONGEST_STREAM: Duration = Duration::from_secs(24 * 3600);
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// One partial segment is compressed while the one before is stored.
const PARTIALS_AT_ONCE: usize = 2;

const POSITIONS: &str = "SELECT pg_current_wal_flush_lsn() - '0/0', redo_lsn - '0/0',
    ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint, bytes_per_wal_segment
    FROM pg_control_checkpoint(), pg_control_init()";
/// Like `POSITIONS`, for a server that has stopped leading and may have come back as a standby.
const LAST_POSITIONS: &str =
    "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END - '0/0',
    redo_lsn - '0/0', greatest(timeline_id, min_recovery_end_timeline), bytes_per_wal_segment
    FROM pg_control_checkpoint(), pg_control_recovery(), pg_control_init()";

#[derive(Clone, PartialEq)]
struct ArchiverConfig {
    destination: Destination,
    term: u64,
    term_history: TermHistory,
    /// When the leader stopped for a split. No successor will store the end of its log.
    split_at: Option<Timestamp>,
}

impl ArchiverConfig {
    fn of(state: &AgentState) -> Option<Self> {
        let (term, term_history, split_at) = match state.leadership_before_split() {
            Some((term_history, split_at)) => (term_history.last_term(), term_history, Some(split_at)),
            None => state.leadership().map(|(term, term_history)| (term, term_history, None))?,
        };
        Some(Self { destination: Destination::of(state)?, term, term_history: term_history.clone(), split_at })
    }
}

#[derive(Clone, Copy)]
struct Positions {
    end: u64,
    /// Every commit of the shard up to this time lies before `end`.
    as_of: Timestamp,
    /// The server has its log from here on, whatever else it keeps.
    redo: u64,
    timeline: u32,
    segment_size: u64,
}

/// The stream that is being written.
struct OpenStream {
    config: ArchiverConfig,
    branch: Store,
    began: Instant,
    /// When the store's Secrets were last read.
    opened: Option<Instant>,
    name: String,
    layout: Layout,
    /// Where the next partial segment begins.
    position: u64,
    /// The first segment whose changes have yet to be stored.
    unsummarized: u64,
    /// The stored partial segments of the unfinished segment: each one's start, merge level and object name.
    open_partials: Vec<(u64, u8, String)>,
    has_log: bool,
    /// The latest time that a partial segment or a heartbeat has in its name.
    complete_at: Timestamp,
    /// The object of the last heartbeat.
    heartbeat: Option<String>,
}

struct Archiver {
    worker: Worker,
    session: Option<Session>,
    stream: Option<OpenStream>,
    /// When this tablet last stopped archiving as leader. `None` while it archives.
    led_until: Option<Timestamp>,
}

pub async fn run(worker: Worker) {
    let mut archiver = Archiver { worker: worker.clone(), session: None, stream: None, led_until: None };
    worker.report(|report| report.has_unstored_log = true);
    worker.exiting.run_until_cancelled(archiver.serve()).await;
    if let Err(failure) = archiver.store_the_rest().await {
        tracing::warn!("cannot store the end of the log: {failure}");
    }
}

impl Archiver {
    async fn serve(&mut self) {
        let worker = self.worker.clone();
        loop {
            let config = worker.until(ArchiverConfig::of).await;
            self.led_until = None;
            worker.state(|state| state.backups.caught_up_at = Some(Timestamp::now()));
            tokio::select! {
                () = self.keep_up(&config) => {}
                () = worker.until(|state| (ArchiverConfig::of(state).as_ref() != Some(&config)).then_some(())) => {}
            }
            (self.session, self.led_until) = (None, Some(Timestamp::now()));
            worker.state(|state| (state.backups.archived, state.backups.caught_up_at) = (None, None));
            worker.report(|report| report.archive_failure = None);
        }
    }

    async fn keep_up(&mut self, config: &ArchiverConfig) {
        let mut pace = Pace::default();
        loop {
            let (began, now) = (Instant::now(), Timestamp::now());
            // An engine that does not answer is the supervisor's to report.
            if let Ok(Some(positions)) = timeout(QUERY_TIMEOUT, self.positions(config)).await {
                let failure = self.catch_up(config, positions).await.err();
                match &mut self.stream {
                    Some(stream) if failure.is_some() => stream.opened = None,
                    _ if failure.is_none() => self.worker.state(|state| state.backups.caught_up_at = Some(now)),
                    _ => {}
                }
                if config.split_at.is_some() && failure.is_none() {
                    self.worker.report(|report| report.has_unstored_log = false);
                }
                self.worker.report_archive(failure);
            }
            pace.rest(&self.worker, began).await;
        }
    }

    async fn positions(&mut self, config: &ArchiverConfig) -> Option<Positions> {
        let session = Session::reuse(&mut self.session, &Inputs::read().ok()?.accounts.admin).await.ok()?;
        let (sql, as_of) = config.split_at.map_or_else(|| (POSITIONS, Timestamp::now()), |time| (LAST_POSITIONS, time));
        let [end, redo, timeline, segment_size] = session.numbers(sql).await.ok()?;
        Some(Positions { end, as_of, redo, timeline: timeline.try_into().ok()?, segment_size })
    }

    fn log_directory(&self) -> PathBuf {
        self.worker.volume.data().join("pg_wal")
    }

    async fn catch_up(&mut self, config: &ArchiverConfig, positions: Positions) -> Result {
        let directory = self.log_directory();
        let goes_on = |stream: &OpenStream| {
            let is_kept = stream.position >= positions.end
                || directory.join(stream.layout.segment_name(stream.position)).exists();
            // Do not end a stream at a segment boundary: the next would have no log to attach heartbeats to.
            let is_over = stream.began.elapsed() >= LONGEST_STREAM
                && stream.layout.segment_start(stream.position) != stream.position;
            stream.config == *config && stream.layout.timeline == positions.timeline && is_kept && !is_over
        };
        let stream = match self.stream.take().filter(goes_on) {
            Some(stream) => stream,
            None => self.begin_stream(config, positions).await?,
        };
        let stream = self.stream.insert(stream);
        if stream.opened.is_none_or(|at| at.elapsed() >= SECRETS_INTERVAL) {
            stream.branch =
                self.worker.shard_store(&config.destination.location).await?.below(&config.destination.branch.name);
            stream.opened = Some(Instant::now());
        }
        stream.extend(&self.worker, &directory, positions.end, positions.as_of).await?;
        let is_awaited = config.split_at.is_some() || self.worker.state(|state| state.is_checking_a_restore());
        if is_awaited || positions.as_of.duration_since(stream.complete_at).unsigned_abs() >= HEARTBEAT_INTERVAL {
            stream.store_heartbeat(positions.as_of).await?;
        }
        Ok(())
    }

    async fn begin_stream(&self, config: &ArchiverConfig, positions: Positions) -> Result<OpenStream> {
        let shard = self.worker.shard_store(&config.destination.location).await?;
        catalog::add_branch(&shard, &config.destination.branch).await?;
        let (branch, directory) = (shard.below(&config.destination.branch.name), self.log_directory());
        let history = match positions.timeline {
            1 => String::new(),
            timeline => {
                fs::read_to_string(directory.join(format!("{timeline:08X}.history"))).during("reading a history")?
            }
        };
        let layout = Layout { segment_size: positions.segment_size, timeline: positions.timeline, history };

        let kept = oldest_kept(&directory, &layout, positions.end)..positions.end;
        let first = layout.segment_start(positions.redo);
        let stored = shard.branch(&config.destination.branch);
        let (parent, from) = match resume::find(&stored, &config.term_history, &layout, kept).await? {
            Resumption::After(parent, from) => (Some(parent), from),
            Resumption::First => (None, first),
            Resumption::Gap => {
                let segment = layout.segment_name(first);
                tracing::warn!("log that never reached the store is gone; it has a gap before {segment}");
                (None, first)
            }
        };
        let name = format!("{:010}-{:015}", config.term, Timestamp::now().as_millisecond());
        let header = StreamHeader { term: config.term, from, parent, layout: layout.clone() };
        branch.create_json(&format!("log/{name}.json"), &header).await?;
        let (config, opened) = (config.clone(), Some(Instant::now()));
        Ok(OpenStream {
            config,
            branch,
            began: Instant::now(),
            opened,
            name,
            layout,
            position: from,
            unsummarized: from,
            open_partials: Vec::new(),
            has_log: false,
            complete_at: Timestamp::UNIX_EPOCH,
            heartbeat: None,
        })
    }

    /// A clean shutdown ends in a checkpoint, before which lies every commit.
    async fn store_the_rest(&mut self) -> Result {
        let (directory, stopped_at) = (self.log_directory(), self.led_until.unwrap_or_else(Timestamp::now));
        let Some(stream) = self.stream.as_mut().filter(|stream| stream.config.split_at.is_none()) else {
            return Ok(());
        };
        let control = Control::read(&self.worker.processes, &self.worker.volume).await?;
        // A later term proves nothing: when all tablets stop at once, nobody wins it.
        if control.number("Latest checkpoint's TimeLineID")? != stream.layout.timeline {
            return Ok(());
        }
        stream.extend(&self.worker, &directory, control.last_checkpoint()?, stopped_at).await?;
        if control.is_shut_down() { stream.store_heartbeat(stopped_at).await } else { Ok(()) }
    }
}

/// The start of the oldest segment from which `pg_wal` has every segment up to `end`.
fn oldest_kept(directory: &Path, layout: &Layout, end: u64) -> u64 {
    let earlier = |start: &u64| {
        start.checked_sub(layout.segment_size).filter(|start| directory.join(layout.segment_name(*start)).exists())
    };
    std::iter::successors(Some(layout.segment_start(end)), earlier).last().unwrap_or(end)
}

/// A partial segment that is ready to be stored.
struct Encoded {
    range: Range<u64>,
    level: u8,
    written_at: Timestamp,
    name: String,
    content: Bytes,
}

impl OpenStream {
    /// The partial segments that bring the stream up to `end`, each with its level. The first may absorb earlier ones.
    fn partials_up_to(&self, end: u64) -> Vec<(Range<u64>, u8)> {
        let (mut partials, mut position) = (Vec::new(), self.position);
        while position < end {
            let segment_end = self.layout.segment_start(position) + self.layout.segment_size;
            let earlier = if partials.is_empty() { &self.open_partials[..] } else { &[] };
            let levels: Vec<u8> = earlier.iter().map(|(_, level, _)| *level).collect();
            let (absorbed, level) = history::absorbed(&levels, end >= segment_end);
            let start = earlier.get(earlier.len() - absorbed).map_or(position, |(start, ..)| *start);
            position = segment_end.min(end);
            partials.push((start..position, level));
        }
        partials
    }

    /// Partial segments are stored in order, so that a hole can only mean a lost object.
    async fn extend(&mut self, worker: &Worker, directory: &Path, end: u64, as_of: Timestamp) -> Result {
        let (log, layout, directory) =
            (self.branch.below("log").below(&self.name), self.layout.clone(), directory.to_owned());
        let encode = {
            let (log, directory) = (log.clone(), directory.clone());
            move |(range, level)| {
                store::stream::eagerly(encode(log.clone(), directory.clone(), layout.clone(), range, level, as_of))
            }
        };
        let mut partials = stream::iter(self.partials_up_to(end)).map(encode).buffered(PARTIALS_AT_ONCE).boxed();
        while let Some(Encoded { range, level, written_at, name, content }) = partials.try_next().await? {
            self.summarize(&directory, range.end, end).await?;
            log.create(&name, content).await?;
            let absorbed = self.open_partials.extract_if(.., |(start, ..)| *start >= range.start);
            let absorbed: Vec<String> = absorbed.map(|(.., name)| name).collect();
            (self.position, self.complete_at) = (range.end, self.complete_at.max(written_at));
            if self.layout.segment_start(range.end) == range.end {
                self.open_partials.clear();
            } else {
                self.open_partials.push((range.start, level, name));
            }
            let is_first = !std::mem::replace(&mut self.has_log, true);
            worker.state(|state| {
                state.backups.archived = Some(range.end);
                state.backups.streams += u32::from(is_first);
            });
            // Merged objects only waste space, and a store that forbids deletion must not stop the archive.
            if !absorbed.is_empty() && log.remove(absorbed).await.is_err() {
                tracing::debug!("cannot remove partial segments that were merged");
            }
        }
        worker.state(|state| state.backups.archived = Some(self.position));
        Ok(())
    }

    /// Stores which blocks the whole segments before `position` have changed, while the slot still keeps those.
    async fn summarize(&mut self, directory: &Path, position: u64, end: u64) -> Result {
        while let segment = (self.unsummarized..self.unsummarized + self.layout.segment_size)
            && segment.end <= position
        {
            let name = self.layout.segment_name(segment.start);
            match read_changes(directory.into(), self.layout.clone(), segment.clone(), end).await {
                Ok(Some(changes)) => catalog::add_changes(&self.branch, &self.name, &name, changes).await?,
                Ok(None) if end < segment.end + LOOKAHEAD => break,
                _ => tracing::warn!("cannot tell what segment {name} has changed, so the next backup is a full one"),
            }
            self.unsummarized = segment.end;
        }
        Ok(())
    }

    /// Records that the log had not gone beyond what is stored at `time`, and removes the previous heartbeat.
    async fn store_heartbeat(&mut self, time: Timestamp) -> Result {
        if !self.has_log || time.as_millisecond() <= self.complete_at.as_millisecond() {
            return Ok(());
        }
        // The heartbeat is filed under the segment of the last stored byte, and expires with that segment.
        let (log, last) = (self.branch.below("log").below(&self.name), self.position - 1);
        let end = self.position - self.layout.segment_start(last);
        let partial = PartialSegment { segment: self.layout.segment_name(last), bytes: end..end, written_at: time };
        let name = partial.name() + log.codec.own_suffix();
        log.create(&name, log.encode(Vec::new()).await?).await?;
        self.complete_at = time;
        if let Some(earlier) = self.heartbeat.replace(name)
            && log.remove(vec![earlier]).await.is_err()
        {
            tracing::debug!("cannot remove an earlier heartbeat");
        }
        Ok(())
    }
}

async fn encode(
    log: Store,
    directory: PathBuf,
    layout: Layout,
    range: Range<u64>,
    level: u8,
    as_of: Timestamp,
) -> Result<Encoded> {
    let (segment, offset) = (layout.segment_name(range.start), layout.segment_start(range.start));
    let (path, bytes) = (directory.join(&segment), range.start - offset..range.end - offset);
    let part = bytes.clone();
    let (plain, written_at) = store::stream::blocking(move || {
        read(&path, part).map_err(|error| Cause::BackupFailed.because(format!("reading {}: {error}", path.display())))
    })
    .await?;
    // The server may have written more since the end of the partial segment was chosen.
    let written_at = written_at.min(as_of);
    let name = PartialSegment { segment, bytes, written_at }.name() + log.codec.own_suffix();
    Ok(Encoded { range, level, written_at, name, content: log.encode(plain).await? })
}

/// Those of the records that begin in `range`, which begins a segment. The log in `directory` is written up to `end`.
pub async fn read_changes(directory: PathBuf, layout: Layout, range: Range<u64>, end: u64) -> Result<Option<Changes>> {
    store::stream::blocking(move || {
        let (size, end) = (layout.segment_size, end.min(range.end + LOOKAHEAD));
        let mut pieces = (range.start..end).step_by(size as usize).map(|start| {
            read(&directory.join(layout.segment_name(start)), 0..size.min(end - start)).during("reading the log")
        });
        let mut log = pieces.next().transpose()?.unwrap_or_default().0;
        log.extend(pieces.next().transpose()?.unwrap_or_default().0);
        Ok(Changes::of(&log, range, options::data_major()))
    })
    .await
}

/// The bytes, and when the segment was last written to.
fn read(path: &Path, bytes: Range<u64>) -> io::Result<(Vec<u8>, Timestamp)> {
    let (file, length) = (File::open(path)?, (bytes.end - bytes.start) as usize);
    let mut content = store::buffer(length);
    content.resize(length, 0);
    // Take the time before reading, so that it claims no more than the bytes hold.
    let written_at = Timestamp::try_from(file.metadata()?.modified()?).map_err(io::Error::other)?;
    file.read_exact_at(&mut content, bytes.start)?;
    // The server renames a segment before it recycles it, so the bytes are good if the name still exists.
    if path.exists() { Ok((content, written_at)) } else { Err(ErrorKind::NotFound.into()) }
}
