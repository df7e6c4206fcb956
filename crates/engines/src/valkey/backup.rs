//! A backup is a snapshot, such as a replica gets.

#[cfg(test)]
mod tests;
mod transfer;

use agent::Result;
use agent::backup::Worker;
use agent::backup::driver::{BackUp, Dump, Source};
use agent::driver::Driver;
use agent::driver::version::Version;
use agent::inputs::Inputs;
use backup::store;
use futures::FutureExt;
use tokio_util::io::StreamReader;

use super::{Valkey, program, snapshot};

impl BackUp for Valkey {
    fn server() -> Option<&'static str> {
        Some(program())
    }

    fn can_restore([written, _]: Version, [own, _]: Version) -> bool {
        own >= written
    }

    async fn dump(_: &Worker) -> Result<Dump> {
        let snapshot = transfer::snapshot(&Inputs::read()?.accounts.admin.password).await?;
        Ok(Dump { bytes: Box::pin(StreamReader::new(snapshot)), end: async { Ok(()) }.boxed() })
    }

    async fn restore(&mut self, source: Source<'_>) -> store::Result {
        let directory = self.context.volume.data();
        agent::backup::driver::save(source.data(), &directory.join(snapshot::FILE)).await?;
        // Without the mark, the server would ignore the snapshot and start from an empty append-only file.
        snapshot::mark(&directory)?;
        Ok(self.initialize().await?)
    }
}
