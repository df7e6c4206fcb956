//! A backup is a snapshot, such as a replica gets, and the journal is the replication stream.

mod feed;
#[cfg(test)]
mod journal_tests;
mod replay;
#[cfg(test)]
mod tests;
mod transfer;

use agent::Result;
use agent::backup::driver::{Archive, BackUp, Dump, Source};
use agent::backup::{Worker, journal};
use agent::driver::Driver;
use agent::driver::version::Version;
use agent::inputs::Inputs;
use backup::store;
use futures::FutureExt;
use tokio_util::io::StreamReader;

use self::transfer::Contents;
use super::{Valkey, program, snapshot};

impl BackUp for Valkey {
    const ARCHIVE: Archive = Archive::Journal;

    fn server() -> Option<&'static str> {
        Some(program())
    }

    fn can_restore([written, _]: Version, [own, _]: Version) -> bool {
        own >= written
    }

    async fn dump(_: &Worker) -> Result<Dump> {
        let password = Inputs::read()?.accounts.admin.password;
        let (position, snapshot) = transfer::snapshot(&password, Contents::Everything).await?;
        Ok(Dump {
            bytes: Box::pin(StreamReader::new(snapshot)),
            end: async { Ok(()) }.boxed(),
            journal: Some(position),
        })
    }

    async fn archive(worker: Worker) {
        journal::archive::<feed::Replica>(worker).await
    }

    async fn restore(&mut self, source: Source<'_>) -> store::Result {
        let directory = self.context.volume.data();
        agent::backup::driver::save(source.data(), &directory.join(snapshot::FILE)).await?;
        // Without the mark, the server would ignore the snapshot and start from an empty append-only file.
        snapshot::mark(&directory)?;
        self.initialize().await?;
        match source.journal() {
            Some((from, entries)) => self.replay(from, entries).await,
            None => Ok(()),
        }
    }
}
