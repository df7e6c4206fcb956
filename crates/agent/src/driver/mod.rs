//! Drivers: how each engine does what the agent asks. They decide nothing.

pub mod access;
pub mod join;
pub mod replicate;
pub mod statistics;
pub mod version;
pub mod work;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use api::engine::Coordination;
use api::engine::release::Release;
use api::import::Method;
use api::pod_settings::Settings;
use protocol::MaintenanceTask;
use protocol::pod_layout::RUN_DIRECTORY;
use protocol::pooler::Verifiers;

use self::statistics::Statistics;
use self::work::{Percent, Work};
use crate::activity::Meter;
use crate::inputs::Inputs;
use crate::process::{Child, Processes, Signal};
use crate::tablet::{Action, DriverInputs, HealthCheck, Observation, Outcome};
use crate::volume::{Volume, write_atomically};
use crate::{During, Error, Options, Result, tls};

/// How often a driver polls while it waits for its engine. During a change of leader, every wait delays writes.
pub const POLL: Duration = Duration::from_millis(5);

pub struct Context {
    pub tablet: Options,
    pub processes: Processes,
    pub volume: Volume,
    pub inputs: Inputs,
    pub tls: tls::Current,
    /// The engine's process, running or not.
    pub engine: Option<Child>,
    pub driver_inputs: DriverInputs,
    /// The engine's major and minor version, once it has passed the check against the data's.
    pub version: Option<version::Version>,
    /// The full version, for engines whose upgrade rules depend on more than major and minor.
    release: Option<Release>,
}

impl Context {
    /// Tablets whose names end in successive numbers take different ones.
    pub fn follower_to_copy(&self) -> Option<String> {
        let followers = &self.driver_inputs.leader.as_ref()?.1.as_ref()?.followers;
        let index = self.tablet.name.bytes().map(usize::from).sum::<usize>().checked_rem(followers.len())?;
        followers.get(index).cloned()
    }

    /// Reads the pod's files, and waits until the volume is this agent's alone.
    pub async fn open(tablet: Options, processes: Processes) -> Result<Self> {
        let inputs = Inputs::read()?;
        let volume = Volume::open(inputs.settings.data_path.as_ref(), &tablet.pod_uid).await?;
        let tls = tls::Current::default();
        tls.update(&inputs.access, &tablet.tls_name())?;
        Ok(Self {
            tablet,
            processes,
            volume,
            inputs,
            tls,
            engine: None,
            driver_inputs: DriverInputs::default(),
            version: None,
            release: None,
        })
    }

    /// Measures the engine's activity, without that of the commands that run beside it.
    pub fn meter(&self) -> Meter {
        self.engine.as_ref().map_or_else(|| self.processes.meter(), Child::meter)
    }

    pub fn spawn(&mut self, command: &mut Command) -> Result {
        self.volume.prepare()?;
        tls::Files::write(&self.inputs.access)?;
        self.engine = Some(self.processes.spawn(command, true)?);
        Ok(())
    }

    /// Sleeps for one [`POLL`], or fails if the engine has exited.
    pub async fn while_alive(&self) -> Result {
        match &self.engine {
            Some(engine) if !engine.is_running() => Err(engine.failure().await),
            _ => {
                tokio::time::sleep(POLL).await;
                Ok(())
            }
        }
    }

    pub async fn signal_and_wait(&self, signal: Signal) {
        if let Some(engine) = &self.engine {
            engine.signal(signal);
            engine.wait().await;
        }
    }
}

/// Writes a generated file. These live off the volume, so a clone or a rewind never carries another tablet's.
pub fn write_run_file(name: &str, content: &str) -> Result<PathBuf> {
    let path = PathBuf::from(RUN_DIRECTORY).join(name);
    write_atomically(&path, content, false).during(&format!("writing {name}")).map(|()| path)
}

pub fn is_on_path(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join(program).exists())
}

/// What every engine can do. Each also implements [`BackUp`](crate::backup::driver::BackUp), and
/// [`replicate::Replicate`] or [`join::Join`]. Their methods match [`Action`], which documents them.
/// The supervisor may cancel any of them midway.
#[expect(async_fn_in_trait, reason = "the supervisor runs these on its own thread")]
pub trait Driver: Sized + 'static {
    /// Whether the driver enforces its own timeouts, in place of the supervisor's.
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
    /// Runs after each health check: applies the context's TLS, users, databases and host rules, and reverts drift.
    async fn apply_access(&mut self, leading: bool) -> Result<access::Progress>;
    /// Whether the engine would start with these settings. The running one is not touched.
    async fn check(&mut self, config: &BTreeMap<String, String>) -> Result;
    /// The health check. It runs about once a second, except during a change of leader, and may do small upkeep.
    async fn health_check(&mut self) -> Result<HealthCheck>;

    /// Takes the place of [`Driver::initialize`], with the data of the server in `importFrom`.
    async fn import(&mut self, _: Method) -> Result {
        Err(Error::Unsupported)
    }

    /// Whether a consensus engine's data was made under other host names. Asked if the volume records no host name.
    fn lists_other_members(&self) -> Result<bool> {
        Ok(false)
    }

    /// Applies a change of [`DriverInputs::acknowledges`]. Not needed if the leader lists its synchronous followers.
    async fn apply_acknowledging(&mut self) -> Result {
        Ok(())
    }

    /// Adds the engine's own figures to a scrape. `lag` is how far a follower is behind, in the engine's positions.
    fn read_statistics(_: &Inputs, _lag: Option<u64>, _: &mut Statistics) -> impl Future<Output = Result> + Send {
        async { Ok(()) }
    }

    /// The password verifiers of logins that the spec does not declare, for the poolers.
    fn verifiers() -> impl Future<Output = Result<Verifiers>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// Returns the task as a future that runs without the driver, and may be cancelled and started again.
    fn work_on(&mut self, _: MaintenanceTask, _: Percent) -> Work {
        Box::pin(async { Err(Error::Unsupported) })
    }

    /// Carries out an action that involves other tablets, through [`replicate::perform`] or [`join::perform`].
    async fn coordinate(&mut self, action: &Action) -> Result<Outcome>;
}
