//! The agent: process 1 of a tablet's pod. It supervises the engine and carries out what [`AgentState`] decides.

mod activity;
pub mod backup;
pub mod catalog;
mod disk_monitor;
pub mod driver;
mod error;
pub mod exchange;
pub mod http;
pub mod inputs;
mod links;
mod listener;
#[cfg(any(test, feature = "loopback"))]
pub mod loopback;
mod maintenance;
pub mod memory;
pub mod metrics;
pub mod pooler;
pub mod process;
pub mod setup;
mod supervisor;
pub mod tablet;
pub mod tls;
pub mod volume;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use api::engine::Coordination;
use api::names;
use runtime::client::Client;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::Instant;

use self::backup::Worker;
use self::backup::driver::BackUp;
pub use self::error::{During, Error, Result};
use self::tablet::{AgentState, Identity};

/// Short, since a leader's lease may be waiting on the answer.
pub const API_TIMEOUT: Duration = Duration::from_millis(1500);

/// Set by the pod that the operator generates.
#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    #[arg(long, env = "SHARDWRIGHT_POD_NAME")]
    pub name: String,
    #[arg(long, env = "SHARDWRIGHT_POD_UID")]
    pub pod_uid: String,
    #[arg(long, env = "SHARDWRIGHT_POD_IP")]
    pub address: String,
    #[arg(long, env = "SHARDWRIGHT_NAMESPACE")]
    pub namespace: String,
    #[arg(long, env = "SHARDWRIGHT_SHARD")]
    pub shard: String,
    /// The pod's, in seconds
    #[arg(long, env = "SHARDWRIGHT_GRACE_PERIOD", default_value_t = 30)]
    pub grace_period: u32,
}

impl Options {
    pub fn host(&self, tablet: &str) -> String {
        names::tablet_host(tablet, &self.shard, &self.namespace)
    }

    /// The wildcard address of the pod's IP family.
    pub fn any_address(&self) -> IpAddr {
        if self.address.contains(':') { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
    }

    /// The name by which tablets verify each other's certificate.
    pub fn tls_name(&self) -> String {
        names::host(&names::leader_service(&self.shard), &self.namespace)
    }
}

/// What the agent's tasks share.
pub struct Shared<S = AgentState> {
    state: Mutex<S>,
    epoch: Instant,
    changed: watch::Sender<()>,
}

impl<S> Shared<S> {
    pub fn new(state: S) -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(state), epoch: Instant::now(), changed: watch::Sender::new(()) })
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// Gives access to the state, without waking anybody.
    pub fn with<T>(&self, access: impl FnOnce(&mut S, Duration) -> T) -> T {
        access(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner), self.now())
    }

    /// Changes the agent's state and wakes whoever waits on it.
    pub fn update(&self, change: impl FnOnce(&mut S, Duration)) {
        self.with(change);
        self.changed.send_replace(());
    }
}

/// Waits for the state to change, or for `limit`, since time alone can change a decision.
pub async fn pause(news: &mut watch::Receiver<()>, limit: Duration) {
    drop(tokio::time::timeout(limit, news.changed()).await);
}

fn on_shutdown<S: Send + 'static>(shared: &Arc<Shared<S>>, terminate: fn(&mut S, Duration)) -> Result {
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, shared) = (signal(kind).during("listening for signals")?, shared.clone());
        tokio::spawn(async move {
            signals.recv().await;
            tracing::info!("asked to shut down");
            shared.update(terminate);
        });
    }
    Ok(())
}

/// Supervises the engine until the pod shuts down.
pub async fn supervise<D: BackUp>(context: driver::Context) -> Result {
    let tablet = context.tablet.clone();
    let incarnation = hex::encode(runtime::random(8).ok_or_else(|| Error::Failed("the random source failed".into()))?);
    let (disk, has_data) = (context.volume.load()?, context.volume.has_data());
    let volume = context.volume.clone();
    let mut driver = D::new(context);
    let copied = has_data
        && driver.coordination() == Coordination::Consensus
        && match volume.read(volume::HOST)? {
            Some(host) => host != tablet.host(&tablet.name),
            None => driver.lists_other_members()?,
        };
    let (name, pod_uid, address) = (tablet.name.clone(), tablet.pod_uid.clone(), tablet.address.clone());
    let me = Identity {
        name,
        pod_uid,
        incarnation,
        address,
        coordination: driver.coordination(),
        durable: driver.is_durable(),
    };
    let mut state = AgentState::new(me, disk, has_data);
    state.note_pod(Duration::from_secs(tablet.grace_period.into()), copied);
    state.on_volume(disk_monitor::space(volume.root()), Duration::ZERO);
    let shared = Shared::new(state);

    let client = Client::infer(API_TIMEOUT).await.during("connecting to the API server")?;
    disk_monitor::spawn(volume.root().into(), shared.clone());
    let worker = Worker::new(driver.context(), &shared, &client);
    let archiver = worker.spawn::<D>();
    let data_routes = backup::peers::routes::<D>(worker.clone()).merge(catalog::routes(shared.clone(), volume.data()));
    links::spawn::<D>(&shared, tablet, driver.context().tls.clone(), data_routes).await?;
    on_shutdown(&shared, AgentState::terminate)?;
    supervisor::run(driver, shared, worker.clone()).await;
    worker.finish(archiver).await;
    Ok(())
}

/// Copies this program to `target`, from where it runs inside the engine's image.
pub fn install(target: &std::path::Path) -> Result {
    let own = std::env::current_exe().during("finding the agent")?;
    std::fs::copy(own, target).during(&format!("copying the agent to {}", target.display())).map(drop)
}
