//! Base backups, and bringing one to a moment by replaying the log.

mod copy;
mod files;
#[cfg(test)]
mod incremental_tests;
#[cfg(test)]
mod tests;
mod verify;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use agent::During;
use agent::backup::Worker;
use agent::backup::driver::{Archive, BackUp, Copied, Order, Source};
use agent::driver::Driver;
use agent::driver::version::Version;
use agent::volume::remove;
use backup::history::RecoverableRange;
use backup::store::unpack::read_tar;
use backup::store::{Result, Store, log};
use backup::wal::records::{Scanner, first_address};
use bytes::Bytes;
use futures::stream::BoxStream;
use jiff::Timestamp;
use protocol::pod_layout::RUN_DIRECTORY;
use protocol::{Cause, Problem};
use rustix::fs::{CWD, Mode, mkfifoat};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;

use super::config::{ServerRole, Setting};
use super::{Postgres, RULES, archive, options};

/// The pipes in the run directory through which `restore_command` asks the agent for a file.
const REQUESTS: &str = "log-requests";
const ANSWERS: &str = "log-answers";

/// The settings of a server that replays an archived log for as long as the agent serves one.
pub fn recovery_settings(timeline: u32) -> Vec<Setting> {
    let (requests, answers) = (format!("{RUN_DIRECTORY}/{REQUESTS}"), format!("{RUN_DIRECTORY}/{ANSWERS}"));
    vec![
        ("restore_command", format!("echo %f %p >{requests} && read code <{answers} && exit $code")),
        ("recovery_target_timeline", timeline.to_string()),
    ]
}

impl BackUp for Postgres {
    const ARCHIVE: Archive = Archive::Log;

    fn server() -> Option<&'static str> {
        Some(RULES.program)
    }

    fn can_restore([written, _]: Version, [own, _]: Version) -> bool {
        written == own
    }

    async fn inspect(data: BoxStream<'_, Result<Bytes>>) -> Result<Option<Version>> {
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

    async fn copy(worker: &Worker, order: Order<'_>) -> Result<Copied> {
        copy::copy(worker, order).await
    }

    async fn archive(worker: Worker) {
        archive::run(worker).await
    }

    async fn restore(&mut self, source: Source<'_>) -> Result {
        let log = source.choice.log.clone();
        let log = log.ok_or_else(|| Cause::BackupDamaged.because("the backup's manifest names no log"))?;
        self.context.guard_version(&RULES).await?;
        source.unpack().await?;
        self.recover(source.branch.clone(), log, source.choice.stop_at).await?;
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

impl Postgres {
    /// Leaves the server running on a new timeline, reachable only through its socket.
    async fn recover(&mut self, branch: Store, mut reach: RecoverableRange, stop_at: Option<Timestamp>) -> Result {
        if let Some(moment) = stop_at {
            reach.range.end = backup::store::commits::end_of_moment(&branch, &reach, moment).await?;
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

/// Replay expects the directory of a new tablespace to be there.
fn make_tablespaces(scanner: &mut Scanner, segment: &[u8]) -> Result {
    let (mut locations, major) = (Vec::new(), options::data_major());
    scanner.scan(first_address(segment), segment, |it| locations.extend(it.new_tablespace(major).map(Vec::from)));
    for location in locations.into_iter().map(|it| PathBuf::from(OsString::from_vec(it))) {
        fs::create_dir_all(&location).during(&format!("making the tablespace {}", location.display()))?;
    }
    Ok(())
}

async fn serve_log(mut log: log::Reader, data: &Path, requests: pipe::Receiver, mut answers: pipe::Sender) -> Problem {
    let (mut requests, mut scanner) = (BufReader::new(requests).lines(), Scanner::default());
    let mut serve = async || -> Result {
        let request = requests.next_line().await.during("reading a request for log")?.unwrap_or_default();
        let (name, target) = request.split_once(' ').unwrap_or_default();
        let code = match log.file(name).await? {
            Some(content) => {
                make_tablespaces(&mut scanner, &content)?;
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
