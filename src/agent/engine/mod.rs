//! Drivers: how each engine does what the agent asks. They decide nothing.

mod commands;
mod etcd;
mod postgres;
mod valkey;

use std::{path::PathBuf, process::Command, time::Duration};

use super::{
    During, Error, Options, Result,
    inputs::Inputs,
    process::{Child, Processes, Signal},
    volume::{Volume, write_atomically},
};
use crate::{
    api::{
        engine::Coordination,
        protocol::{Quorum, RUN_DIRECTORY, Settings},
    },
    plan::tablet::{EngineMember, Observation, Outcome},
};

/// How often a driver looks while it waits for its engine. Every wait on the way to a new leader is a write gap.
const POLL: Duration = Duration::from_millis(5);

pub async fn supervise(context: Context) -> Result {
    match context.inputs.settings.engine.as_str() {
        "postgres" => super::supervise::<postgres::Postgres>(context).await,
        "valkey" => super::supervise::<valkey::Valkey>(context).await,
        "etcd" => super::supervise::<etcd::Etcd>(context).await,
        _ if context.inputs.settings.definition.is_some() => super::supervise::<commands::Commands>(context).await,
        other => Err(Error(format!("this agent has no driver for {other}"))),
    }
}

pub struct Context {
    pub tablet: Options,
    pub processes: Processes,
    pub volume: Volume,
    pub inputs: Inputs,
    /// The engine's process, running or not.
    pub engine: Option<Child>,
    /// Whether the record has this tablet acknowledge commits.
    pub acknowledges: bool,
}

impl Context {
    fn spawn(&mut self, command: &mut Command) -> Result {
        self.volume.prepare()?;
        self.engine = Some(self.processes.spawn(command, true)?);
        Ok(())
    }

    /// Waits a moment, unless the engine has ended.
    async fn while_alive(&self) -> Result {
        match &self.engine {
            Some(engine) if !engine.is_running() => Err(engine.failure().await),
            _ => {
                tokio::time::sleep(POLL).await;
                Ok(())
            }
        }
    }

    async fn signal_and_wait(&self, signal: Signal) {
        if let Some(engine) = &self.engine {
            engine.signal(signal);
            engine.wait().await;
        }
    }

    /// Refuses to start a version that `can_open` says would not read, or would harm, what an earlier one wrote.
    async fn guard_version(&self, program: &str, can_open: fn([u32; 2], [u32; 2]) -> bool) -> Result {
        const FILE: &str = "engine-version";
        let output = self.processes.run(Command::new(program).arg("--version"), false).await?;
        let own = parse_version(&output).ok_or_else(|| Error(format!("{program} --version printed no version")))?;
        let written = self.volume.read(FILE)?.filter(|_| self.volume.has_data()).and_then(|text| parse_version(&text));
        match written {
            Some(written) if written == own => Ok(()),
            Some(written @ [major, minor]) if !can_open(written, own) => Err(Error(format!(
                "{program} {}.{} cannot open data written by {major}.{minor}; set the image back",
                own[0], own[1]
            ))),
            _ => self.volume.write(FILE, format!("{}.{}", own[0], own[1])).await,
        }
    }
}

/// The first `major.minor` in a text.
fn parse_version(text: &str) -> Option<[u32; 2]> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
        let mut numbers = word.split('.').map(str::parse);
        Some([numbers.next()?.ok()?, numbers.next()?.ok()?])
    })
}

/// Writes a generated file. These live off the volume, so a clone or a rewind never carries another tablet's.
fn write_run_file(name: &str, content: &str) -> Result<PathBuf> {
    let path = PathBuf::from(RUN_DIRECTORY).join(name);
    write_atomically(&path, content, false).during(&format!("writing {name}")).map(|()| path)
}

/// For questions within a long action: the agent looks for a hung engine only between actions.
async fn promptly<T>(question: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(Duration::from_secs(5), question).await.during("the engine does not answer")?
}

fn unsupported<T>() -> Result<T> {
    Err(Error("this engine cannot do that".into()))
}

/// The methods match [`Action`](crate::plan::tablet::Action), which documents them. Any may be dropped midway.
pub trait Driver: Sized {
    /// Whether it keeps deadlines of its own, in place of the supervisor's.
    const KEEPS_TIME: bool = false;

    fn new(context: Context) -> Self;
    fn context(&mut self) -> &mut Context;
    fn coordination(&self) -> Coordination;
    /// Whether the log, and the engine's position in it, survive a crash.
    fn is_durable(&self) -> bool;

    async fn initialize(&mut self) -> Result;
    async fn start(&mut self, led: bool) -> Result<Outcome>;
    async fn stop(&mut self) -> Result;
    async fn observe(&mut self) -> Result<Observation>;
    /// Applies the context's settings to the running engine, or fails and leaves those from `before` in force.
    async fn reload(&mut self, before: &Settings) -> Result;
    async fn apply_accounts(&mut self, leading: bool) -> Result;

    /// Takes in a change of [`Context::acknowledges`]. A leader that names whom it waits for needs nothing.
    async fn apply_acknowledging(&mut self) -> Result {
        Ok(())
    }

    async fn start_following(&mut self, address: &str, term: u64) -> Result {
        self.start(false).await?;
        self.follow(address, term).await
    }
    async fn clone_from(&mut self, _address: &str, _term: u64) -> Result {
        unsupported()
    }
    async fn rewind(&mut self, _address: &str, _term: u64) -> Result {
        unsupported()
    }
    async fn follow(&mut self, _address: &str, _term: u64) -> Result {
        unsupported()
    }
    async fn can_catch_up(&mut self, _address: &str) -> Result<bool> {
        Ok(true)
    }
    async fn measure(&mut self) -> Result<Option<u64>> {
        unsupported()
    }
    async fn promote(&mut self, _term: u64, _quorum: &Quorum, _resume: bool) -> Result {
        unsupported()
    }
    async fn set_quorum(&mut self, _term: u64, _quorum: &Quorum) -> Result {
        unsupported()
    }
    async fn prepare(&mut self) -> Result {
        Ok(())
    }
    async fn demote(&mut self) -> Result {
        unsupported()
    }
    async fn suspend(&mut self) -> Result {
        unsupported()
    }

    async fn join(&mut self, _members: &[EngineMember]) -> Result {
        unsupported()
    }
    async fn add_member(&mut self, _tablet: &str) -> Result {
        unsupported()
    }
    async fn promote_member(&mut self, _id: &str) -> Result {
        unsupported()
    }
    async fn remove_member(&mut self, _id: &str) -> Result {
        unsupported()
    }
    async fn move_leader(&mut self, _id: &str) -> Result {
        unsupported()
    }
}
