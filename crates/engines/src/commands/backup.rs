//! An Engine's `backup` writes a stream, and its `restore` reads one.

use std::time::Duration;

use agent::backup::Worker;
use agent::backup::driver::{BackUp, Data, Dump, Source};
use agent::driver::Driver;
use agent::inputs::Inputs;
use agent::{During, Error, Result};
use api::engine::Command;
use backup::store;
use futures::FutureExt;
use tokio::time::timeout;

use super::{Commands, environment};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub(super) fn patience(command: &Command) -> Duration {
    command.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0)
}

pub(super) fn missing(name: &str) -> Error {
    Error::Failed(format!("the Engine that this pod runs has no {name}; let the shard's update go ahead"))
}

impl BackUp for Commands {
    async fn dump(worker: &Worker) -> Result<Dump> {
        let (name, inputs) = ("commands.backup", Inputs::read()?);
        let engine = inputs.settings.definition.as_ref().ok_or_else(|| missing(name))?;
        let declared = engine.commands.backup.as_ref().ok_or_else(|| missing(name))?;
        let values = environment::values_of(&worker.tablet, &worker.volume, &inputs, engine);
        let Dump { bytes, end, journal } =
            Dump::of(worker, &mut environment::command_with(&values, declared, &[])).during(name)?;
        // Spawned now, so that a command which overruns its timeout is killed, and its output ends.
        let end = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(timeout(patience(declared), end)));
        Ok(Dump { bytes, journal, end: async move { end.await.during(name)?.during(name)?.during(name) }.boxed() })
    }

    async fn restore(&mut self, source: Source<'_>) -> store::Result {
        self.fill_from(source.data()).await?;
        Ok(self.found().await?)
    }

    async fn verify(&mut self) -> store::Result {
        if !self.is_consensus() {
            self.start(false).await?;
        }
        Ok(())
    }
}

impl Commands {
    /// Runs `restore` on the empty data directory.
    pub(super) async fn fill_from(&mut self, data: Data) -> store::Result {
        let name = "commands.restore";
        let declared = self.engine.commands.restore.as_ref().ok_or_else(|| missing(name))?;
        self.context.volume.prepare()?;
        environment::write_files(&self.context, &self.engine)?;
        let mut command = environment::command(&self.context, &self.engine, declared, &[]);
        let (child, input) = self.context.processes.spawn_sink(&mut command).during(name)?;
        let _guard = child.kill_on_drop();
        let run = async {
            let poured = agent::backup::driver::copy_into(data, input).await?;
            child.success().await.during(name)?;
            // The command must read everything, since the checksum is verified only at the last byte.
            store::Result::Ok(poured.during("commands.restore did not read all of its input")?)
        };
        timeout(patience(declared), run).await.during(name)??;
        // A temporary server that the command started must not outlive it.
        self.context.processes.kill_all().await;
        Ok(())
    }
}
