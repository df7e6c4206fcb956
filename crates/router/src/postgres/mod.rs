//! The router for PostgreSQL. It decides where statements run, and the servers evaluate everything.

mod barrier;
mod clients;
mod config;
mod deadlocks;
mod dial;
mod error;
mod followers;
mod login;
mod peers;
pub mod plan;
mod pool;
mod recovery;
mod schema;
mod scram;
mod server;
mod session;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agent::driver::statistics::Statistics;
use protocol::pooler::PORT;
use protocol::router::{FOLLOWERS_PORT, RouterConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use self::clients::Clients;
use self::config::Config;
use self::error::{Error, Report, Result, sqlstate};
use self::followers::Followers;
use self::login::Caller;
use self::pool::Pool;
use self::schema::Schemas;
use self::session::Session;
use crate::topology::{self, Topology};
use crate::{Routing, socket};

pub type Shard = topology::Shard<Pool>;
pub type Layout = topology::Layout<Pool>;

/// It includes the wait for a leader.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(150);
/// How long a client who has been told of a fatal error has to read it.
const FAREWELL: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long a change of schema that did not go through a router takes to be noticed.
const SCHEMA_AGE: Duration = Duration::from_secs(10);
/// In multiples of [`SCHEMA_AGE`].
const IDLE_AGE: u32 = 30;
const DECISIONS_INTERVAL: Duration = Duration::from_secs(60);

pub struct Router {
    /// As its peers know it.
    address: SocketAddr,
    config: Config,
    pub topology: Topology<Pool>,
    followers: Followers,
    pub clients: Arc<Clients>,
    pub counters: Counters,
    schemas: Schemas,
    databases_with_decisions: Mutex<BTreeSet<String>>,
}

#[derive(Default)]
pub struct Counters {
    pub transactions: AtomicU64,
    pub commits_across_shards: AtomicU64,
    pub refusals: AtomicU64,
    pub deadlocks: AtomicU64,
    pub recovered: AtomicU64,
}

fn socket_closed() -> Error {
    std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into()
}

impl Routing for Router {
    type Pool = Pool;
    const PORTS: [u16; 2] = [PORT, FOLLOWERS_PORT];

    fn topology(&self) -> &Topology<Pool> {
        &self.topology
    }

    fn configure(&self, given: RouterConfig, split: &BTreeSet<String>) -> std::result::Result<(), String> {
        let before = self.config.current();
        let (shards, connections) = (given.shards.clone(), given.connections as usize);
        // A server checks its host rules only when a connection is opened.
        let closes_idle = (&given.hba, &given.passwords, given.stage)
            != (&before.given.hba, &before.given.passwords, before.given.stage);
        let changes_keys = given.sharding != before.given.sharding;
        self.config.replace(given)?;
        let (earlier, first) = (self.topology.layout(), || self.topology.layout().map(|layout| layout.first().id));
        let first_before = first();
        self.topology.update(&shards, split, |_| Pool::new(connections));
        if changes_keys || first() != first_before {
            self.schemas.forget();
        }
        if let Some(layout) = self.topology.layout().filter(|_| earlier.is_some_and(|it| it.is_outdated())) {
            self.followers.keep_to(&layout);
        }
        self.servers().filter(|_| closes_idle).for_each(|shard| shard.pool.close_idle());
        Ok(())
    }

    /// The clients of the second listener read from followers.
    async fn serve(self: Arc<Self>, [for_leaders, for_followers]: [TcpListener; 2]) {
        let accept = async |mut listener: TcpListener, reads_followers| loop {
            let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
            tokio::spawn(self.clone().attend(stream, reads_followers));
        };
        tokio::join!(
            accept(for_leaders, false),
            accept(for_followers, true),
            self.repeat(2 * CHECK_INTERVAL, |layout| followers::check(&self, layout)),
            self.repeat(CHECK_INTERVAL, |layout| deadlocks::end_deadlocks(&self, layout)),
            self.repeat(2 * CHECK_INTERVAL, |layout| recovery::finish_orphans(&self, layout)),
            self.repeat(DECISIONS_INTERVAL, |layout| recovery::forget_decisions(&self, layout)),
            self.tidy(),
        );
    }

    fn clients(&self) -> (usize, usize) {
        (self.clients.count(), self.clients.waiting.load(Relaxed))
    }

    fn stop(&self) {
        self.clients.stop();
    }

    fn read_statistics(&self, out: &mut Statistics) {
        let shards = self.topology.layout().map(|layout| layout.shards.clone()).unwrap_or_default();
        let counts = || shards.iter().map(|shard| (shard.name.as_str(), shard.pool.counts()));
        let active = counts().map(|(shard, (active, _))| (shard, active as u64));
        out.gauges("router_servers_active", "Connections to the shard that are in use", "shard", active);
        let idle = counts().map(|(shard, (_, idle))| (shard, idle as u64));
        out.gauges("router_servers_idle", "Connections to the shard that are idle", "shard", idle);
        let Counters { transactions, commits_across_shards, refusals, deadlocks, recovered } = &self.counters;
        for (name, help, count) in [
            ("router_transactions", "Transactions that it has passed on", transactions),
            ("router_commits_across_shards", "Transactions that have written several shards", commits_across_shards),
            ("router_refusals", "Statements or commands that it has refused", refusals),
            ("router_deadlocks", "Deadlocks across shards that it has ended", deadlocks),
            ("router_recovered_transactions", "Prepared transactions that it has finished for another", recovered),
        ] {
            out.counter(name, help, count.load(Relaxed));
        }
    }
}

impl Router {
    pub fn new(address: SocketAddr) -> Arc<Self> {
        let (config, topology, followers, clients, counters, schemas, databases_with_decisions) = Default::default();
        Arc::new(Self { address, config, topology, followers, clients, counters, schemas, databases_with_decisions })
    }

    /// All that have a pool.
    fn servers(&self) -> impl Iterator<Item = Arc<Shard>> {
        self.topology.known().into_iter().chain(self.followers.all())
    }

    fn layout(&self) -> Result<Arc<Layout>> {
        self.topology
            .layout()
            .ok_or_else(|| Report::new(sqlstate::CANNOT_CONNECT_NOW, "the router is starting up").fatal())
    }

    /// Runs a task for as long as the group has several shards. A shard that stops answering holds up only one round.
    async fn repeat<F: Future<Output = Result>>(&self, interval: Duration, task: impl Fn(Arc<Layout>) -> F) {
        loop {
            sleep(interval).await;
            if let Some(layout) = self.topology.layout().filter(|layout| layout.is_sharded())
                && let Ok(Err(error)) = timeout(20 * interval, task(layout)).await
            {
                tracing::debug!("{error}");
            }
        }
    }

    async fn tidy(&self) {
        loop {
            sleep(SCHEMA_AGE).await;
            self.schemas.forget();
            for shard in self.servers() {
                shard.pool.resize(self.config.current().given.connections as usize);
                shard.pool.tidy(IDLE_AGE);
            }
        }
    }

    async fn attend(self: Arc<Self>, stream: TcpStream, reads_followers: bool) {
        let Ok(Some(mut session)) = Box::pin(timeout(LOGIN_TIMEOUT, self.admit(stream, reads_followers))).await else {
            return;
        };
        let Err(error) = session.attend().await;
        Box::pin(farewell(session.into_socket(), error)).await;
    }

    async fn admit(self: Arc<Self>, stream: TcpStream, reads_followers: bool) -> Option<Box<Session>> {
        let config = self.config.current();
        socket::tune(&stream).ok()?;
        let mut caller = Caller::greet(stream, &config).await.ok()?;
        let admitted = async {
            let identity = caller.log_in(&self, &config, reads_followers).await?;
            if reads_followers {
                followers::want(&self, self.layout()?).await;
            }
            let is_full = || Report::new(sqlstate::TOO_MANY_CONNECTIONS, "sorry, too many clients already");
            let registration = self.clients.register(config.given.max_clients as usize);
            Ok((
                identity,
                registration.ok_or_else(|| is_full().with_hint("Raise router.maxClients.").fatal())?,
                self.layout()?,
            ))
        };
        match admitted.await {
            Ok((identity, registration, layout)) => {
                Some(Session::new(self, caller.socket, identity, registration, layout))
            }
            Err(error) => {
                farewell(caller.socket, error).await;
                None
            }
        }
    }
}

async fn farewell(mut socket: socket::Socket, error: Error) {
    if let Error::Statement(message) | Error::Fatal(message) = &error {
        tracing::debug!("a connection ends: {error}");
        socket.output.extend_from_slice(message.bytes());
    }
    drop(timeout(FAREWELL, socket.flush()).await);
}
