//! Base backups, and bringing one to a moment by replaying the log.

mod commits;
#[cfg(test)]
mod tests;
mod verify;

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use agent::During;
use agent::backup::Worker;
use agent::backup::driver::{BackUp, Data, Dump, Replay};
use agent::driver::Driver;
use agent::driver::version::Version;
use agent::inputs::Inputs;
use agent::volume::remove;
use backup::format::NeededLog;
use backup::store::{Result, Store, catalog, log};
use futures::TryStreamExt;
use protocol::pod_layout::RUN_DIRECTORY;
use protocol::{Cause, Problem};
use rustix::fs::{CWD, Mode, mkfifoat};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::config::{ServerRole, Setting};
use super::sql::{self, Session};
use super::{Postgres, RULES, archive, options};

/// How long the archive may stand still while a backup waits for it.
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(60);
/// The pipes in the run directory through which `restore_command` asks the agent for a file.
const REQUESTS: &str = "log-requests";
const ANSWERS: &str = "log-answers";

/// A backup begins with a checkpoint of its own, or on a follower with the last one, so never before this.
const START: &str = "SELECT redo_lsn - '0/0' FROM pg_control_checkpoint()";
const END: &str =
    "SELECT CASE WHEN pg_is_in_recovery() THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())
    ELSE pg_current_wal_flush_lsn() END - '0/0'";

/// The settings of a server that replays an archived log for as long as the agent serves one.
pub fn recovery_settings(timeline: u32) -> Vec<Setting> {
    let (requests, answers) = (format!("{RUN_DIRECTORY}/{REQUESTS}"), format!("{RUN_DIRECTORY}/{ANSWERS}"));
    vec![
        ("restore_command", format!("echo %f %p >{requests} && read code <{answers} && exit $code")),
        ("recovery_target_timeline", timeline.to_string()),
    ]
}

async fn position(statements: &[&str]) -> agent::Result<u64> {
    let session = Session::open(&Inputs::read()?.accounts.admin).await.map_err(sql::explain)?;
    let mut row = Vec::new();
    for statement in statements {
        row = session.row(statement).await?;
    }
    sql::numbers(row).map(|[position]| position)
}

impl BackUp for Postgres {
    const HAS_LOG: bool = true;

    fn server() -> Option<&'static str> {
        Some(RULES.program)
    }

    fn can_restore([written, _]: Version, [own, _]: Version) -> bool {
        written == own
    }

    async fn inspect(data: Data) -> Result<Option<Version>> {
        let major = read_tar(data, |archive| {
            for entry in archive.entries()? {
                let entry = entry?;
                if entry.path()? == Path::new("PG_VERSION") {
                    return Ok(io::read_to_string(entry)?.trim().parse().ok());
                }
            }
            Ok(None)
        });
        Ok(major.await?.map(|major| [major, 0]))
    }

    async fn dump(worker: &Worker) -> agent::Result<Dump> {
        let mut command = options::local_client("pg_basebackup", &Inputs::read()?.accounts.admin);
        command.args(["--pgdata=-", "--format=tar", "--wal-method=none", "--checkpoint=fast", "--no-manifest"]);
        Dump::of(worker, &mut command)
    }

    async fn with_log<T: Send>(
        worker: &Worker,
        branch: &Store,
        copy: impl Future<Output = Result<T>> + Send,
    ) -> Result<(T, Option<NeededLog>)> {
        // Otherwise the archive might begin after the backup does.
        await_archive(worker, 0).await?;
        let start = position(&["CHECKPOINT", START]).await?;
        let copied = copy.await?;
        let (end, term) = (position(&[END]).await?, worker.state(|state| state.recorded_term()));
        await_archive(worker, end).await?;
        let streams = catalog::streams(branch).await?;
        let stream = streams
            .into_iter()
            .rfind(|stream| stream.header.term == term && stream.extent().is_some_and(|it| it.end >= end));
        let stream = stream
            .ok_or_else(|| Cause::BackupFailed.because("the leader changed before the backup's log was stored"))?;
        Ok((copied, Some(NeededLog { stream: stream.name, range: start..end })))
    }

    async fn archive(worker: Worker) {
        archive::run(worker).await
    }

    async fn restore(&mut self, data: Data, replay: Option<Replay>) -> Result {
        let replay = replay.ok_or_else(|| Cause::BackupDamaged.because("the backup's manifest names no log"))?;
        self.context.guard_version(&RULES).await?;
        let directory = self.context.volume.data();
        read_tar(data, |archive| archive.unpack(directory)).await?;
        self.recover(replay).await?;
        self.set_accounts().await?;
        Ok(self.stop().await?)
    }

    async fn detach_clone(&mut self) -> agent::Result {
        self.disable_subscriptions_and_jobs().await
    }

    async fn verify(&mut self) -> Result {
        self.launch(ServerRole::Private).await?;
        verify::read_every_row(&self.context.inputs.accounts.admin).await?;
        Ok(self.stop().await?)
    }
}

/// Waits until the leader has stored the log up to `end`, for as long as it gets closer.
async fn await_archive(worker: &Worker, end: u64) -> Result {
    let mut archived = None;
    while archived < Some(end) {
        let moved = worker.until(|state| state.archived().filter(|now| Some(*now) != archived));
        let stalled =
            |_| Cause::BackupFailed.because("the leader does not archive its log; see the condition BackedUp");
        archived = Some(timeout(ARCHIVE_TIMEOUT, moved).await.map_err(stalled)?);
    }
    Ok(())
}

/// Runs `read` on a thread of its own, and then reads the rest, so that the checksum counts.
async fn read_tar<T: Send + 'static>(
    mut data: Data,
    read: impl FnOnce(&mut tar::Archive<&mut dyn Read>) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, mut receiver) = mpsc::channel(1);
    let parts = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    let mut reader = SyncIoBridge::new(StreamReader::new(parts));
    let unpacking = tokio::task::spawn_blocking(move || {
        let found = read(&mut tar::Archive::new(&mut reader))?;
        io::copy(&mut reader, &mut io::sink()).map(|_| found)
    });
    let feed = async move {
        while let Some(part) = data.try_next().await? {
            if sender.send(io::Result::Ok(part)).await.is_err() {
                break;
            }
        }
        Result::Ok(())
    };
    let (fed, unpacked) = tokio::join!(feed, unpacking);
    fed?;
    let failed = "unpacking the backup";
    // The tar crate's message names only the file, so add the cause.
    let explain = |error: io::Error| format!("{error}: {}", error.kind());
    Ok(unpacked.during(failed)?.map_err(explain).during(failed)?)
}

impl Postgres {
    /// Leaves the server running on a new timeline, reachable only through its socket.
    async fn recover(&mut self, Replay { branch, mut reach, stop_at }: Replay) -> Result {
        if let Some(moment) = stop_at {
            reach.range.end = commits::end_of_moment(&branch, &reach, moment).await?;
        }
        let (data, timeline) = (self.context.volume.data(), reach.layout().timeline);
        fs::write(data.join("recovery.signal"), "").during("writing recovery.signal")?;
        let (requests, answers) = open_pipes().during("making the pipes for restore_command")?;
        tokio::select! {
            result = self.launch(ServerRole::Recovering { timeline }) => Ok(result?),
            // The server is left waiting, since it would take any answer for the end of the log.
            failure = serve_log(log::Reader::new(branch, reach), &data, requests, answers) => Err(failure),
        }
    }
}

/// Each pipe is opened for reading and writing, so that it stays open between one `restore_command` and the next.
fn open_pipes() -> io::Result<(pipe::Receiver, pipe::Sender)> {
    let [requests, answers] = [REQUESTS, ANSWERS].map(|name| Path::new(RUN_DIRECTORY).join(name));
    for path in [&requests, &answers] {
        remove(path)?;
        mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?;
    }
    let mut options = pipe::OpenOptions::new();
    options.read_write(true);
    Ok((options.open_receiver(requests)?, options.open_sender(answers)?))
}

async fn serve_log(mut log: log::Reader, data: &Path, requests: pipe::Receiver, mut answers: pipe::Sender) -> Problem {
    let mut requests = BufReader::new(requests).lines();
    let mut serve = async || -> Result {
        let request = requests.next_line().await.during("reading a request for log")?.unwrap_or_default();
        let (name, target) = request.split_once(' ').unwrap_or_default();
        let code = match log.file(name).await? {
            Some(content) => {
                tokio::fs::write(data.join(target), content).await.map(|()| "0\n").during("writing log")?
            }
            None => "1\n",
        };
        Ok(answers.write_all(code.as_bytes()).await.during("answering a request for log")?)
    };
    loop {
        if let Err(failure) = serve().await {
            return failure;
        }
    }
}
