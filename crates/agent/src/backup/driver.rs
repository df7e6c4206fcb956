//! The capability to be backed up and restored.

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::process::Command;
use std::time::Duration;

use backup::format::journal::{Entry, Position};
use backup::format::{self, NeededLog};
use backup::history::Choice;
use backup::store::unpack::unpack;
use backup::store::{self, Store, journal, stream};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use jiff::Timestamp;
use protocol::Cause;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::Worker;
use crate::driver::Driver;
use crate::driver::version::{self, Version};
use crate::{During, Error, Result};

/// A consistent copy of a running engine's data, streamed as it is made. Dropping it cancels the dump.
pub struct Dump {
    pub bytes: Pin<Box<dyn AsyncRead + Send>>,
    /// Await this after the last byte, to learn whether the dump is complete.
    pub end: BoxFuture<'static, Result>,
    /// The dump has all of the journal's changes up to this position.
    pub journal: Option<Position>,
}

impl Dump {
    /// What a program writes to its standard output.
    pub fn of(worker: &Worker, command: &mut Command) -> Result<Self> {
        let (child, output) = worker.processes.spawn_source(command)?;
        let guard = child.kill_on_drop();
        let end = async move {
            let _guard = guard;
            child.success().await
        };
        Ok(Self { bytes: Box::pin(output), end: end.boxed(), journal: None })
    }
}

/// A backup's bytes. If they are not those that were stored, the last item is an error.
pub type Data = BoxStream<'static, store::Result<Bytes>>;

/// A backup that is to be taken.
pub struct Order<'a> {
    pub branch: &'a Store,
    pub directory: String,
    /// How old a full backup may be for this one to build on it.
    pub full_every: Duration,
}

/// What an engine gives for a backup's manifest.
#[derive(Default)]
pub struct Copied {
    pub stream: format::Stream,
    /// When the data was read, however long its log then takes to reach the store.
    pub finished_at: Timestamp,
    pub log: Option<NeededLog>,
    pub journal: Option<Position>,
    pub base: Option<String>,
    pub size_of_files: Option<u64>,
}

/// A backup that is to be restored, with the log to replay on it.
pub struct Source<'a> {
    pub worker: &'a Worker,
    pub branch: &'a Store,
    pub choice: &'a Choice,
}

impl Source<'_> {
    /// The bytes of a full backup.
    pub fn data(&self) -> Data {
        let (mut progress, stream) = (self.progress(), &self.choice.backup.stream);
        stream::download(self.branch, stream).inspect_ok(move |part| progress(part.len() as u64)).boxed()
    }

    /// The changes to replay on a snapshot, and the position at which they begin. `None` if there are none.
    pub fn journal(&self) -> Option<(u64, BoxStream<'static, store::Result<Entry>>)> {
        let replay = self.choice.journal.as_ref()?;
        let (from, end) = (replay.from, replay.steps.last()?.range.end);
        let describe = move |position| format!("{}% of the journal replayed", (position - from) * 100 / (end - from));
        let mut report = self.worker.reporter(describe);
        let entries = journal::entries(self.branch, replay).inspect_ok(move |entry| report(entry.range.end));
        Some((from, entries.boxed()))
    }

    /// For an engine whose backups are of its data directory.
    pub async fn unpack(&self) -> store::Result {
        let volume = &self.worker.volume;
        unpack(self.branch, &self.choice.chain, [&volume.data(), volume.root()], self.progress()).await
    }

    fn progress(&self) -> impl FnMut(u64) + Send + use<> {
        self.worker.progress("restored", Some(self.choice.chain.iter().map(|backup| backup.stream.size).sum()))
    }
}

/// What a leader stores between backups.
#[derive(PartialEq)]
pub enum Archive {
    Nothing,
    Log,
    Journal,
}

/// The functions without `self` run beside the supervisor, while the engine serves.
#[expect(async_fn_in_trait, reason = "as for Driver")]
pub trait BackUp: Driver {
    const ARCHIVE: Archive = Archive::Nothing;

    /// The program whose version a backup's manifest notes.
    fn server() -> Option<&'static str> {
        None
    }

    /// Whether version `own` can restore a backup that version `written` took.
    fn can_restore(written: Version, own: Version) -> bool {
        own >= written
    }

    /// Reads a backup to its end. Returns the engine version that wrote it, if the backup records one.
    fn inspect(
        data: BoxStream<'_, store::Result<Bytes>>,
    ) -> impl Future<Output = store::Result<Option<Version>>> + Send {
        data.try_fold(None, async |version, _| Ok(version))
    }

    fn dump(_worker: &Worker) -> impl Future<Output = Result<Dump>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// Stores a backup's bytes. Returns once the log that they need is in the branch too.
    fn copy(worker: &Worker, order: Order<'_>) -> impl Future<Output = store::Result<Copied>> + Send {
        async move {
            let dump = Self::dump(worker).await?;
            let stream =
                stream::upload(order.branch, order.directory, dump.bytes, worker.progress("copied", None)).await?;
            dump.end.await?;
            if stream.size == 0 {
                return Err(Cause::BackupFailed.because("the engine wrote nothing to back up"));
            }
            Ok(Copied { stream, finished_at: Timestamp::now(), journal: dump.journal, ..Copied::default() })
        }
    }

    /// Stores the log or the journal whenever this tablet leads, until the agent exits.
    fn archive(_worker: Worker) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Takes the place of [`Driver::initialize`], and gives the data this shard's accounts.
    async fn restore(&mut self, source: Source<'_>) -> store::Result;

    /// After a restore as a clone: turns off whatever in the data would act on other systems, as the original does.
    async fn detach_clone(&mut self) -> Result {
        Ok(())
    }

    /// After a restore: reads the data that restoring did not. Only damaged data may be reported as `BackupDamaged`.
    async fn verify(&mut self) -> store::Result {
        Ok(())
    }
}

/// The version of the engine in this pod's image.
pub async fn engine_version<D: BackUp>(worker: &Worker) -> Result<Option<Version>> {
    let Some(server) = D::server() else { return Ok(None) };
    Ok(version::parse(&worker.processes.run(Command::new(server).arg("--version"), false).await?))
}

/// Writes `data` to `sink`. The outer error is the store's, and the inner one the sink's.
pub async fn copy_into(mut data: Data, mut sink: impl AsyncWrite + Unpin) -> store::Result<io::Result<()>> {
    while let Some(bytes) = data.try_next().await? {
        if let Err(error) = sink.write_all(&bytes).await {
            return Ok(Err(error));
        }
    }
    Ok(sink.flush().await)
}

pub async fn save(data: Data, path: &Path) -> store::Result {
    let failed = "writing the backup to the volume";
    let mut file = tokio::fs::File::create(path).await.during(failed)?;
    copy_into(data, &mut file).await?.during(failed)?;
    Ok(file.sync_all().await.during(failed)?)
}

/// Wraps bytes from a peer, so that they can be restored like a backup from the store.
pub fn received(bytes: impl futures::Stream<Item = io::Result<Bytes>> + Send + 'static) -> Data {
    bytes.map(|bytes| Ok(bytes.during("copying from the leader")?)).boxed()
}
