//! The router for Valkey. Clients share a pipelined connection to each shard, and have one of their own only to block,
//! to watch or to subscribe.

mod commands;
mod config;
mod connection;
mod plan;
mod resp;
mod scripts;
mod server;
mod session;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agent::driver::statistics::Statistics;
use api::engine::tls::VALKEY_PORT;
use bytes::Bytes;
use protocol::router::RouterConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot::error::RecvError;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::commands::Commands;
use self::config::{Config, Revision};
use self::scripts::Scripts;
use self::server::Pool;
use self::session::Session;
use crate::socket::{self, Socket};
use crate::topology::{self, Topology};
use crate::{Counted, Routing, lock};

pub type Shard = topology::Shard<Pool>;
type Layout = topology::Layout<Pool>;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Router {
    config: Config,
    topology: Topology<Pool>,
    /// As the leader that was found last lists them.
    commands: Mutex<Arc<Commands>>,
    scripts: Scripts,
    clients: AtomicUsize,
    waiting: AtomicUsize,
    /// How many sessions have subscriptions that some shard has yet to confirm.
    subscribing: AtomicUsize,
    stopping: CancellationToken,
    requests: AtomicU64,
    refusals: AtomicU64,
}

pub enum Error {
    /// The shard has been split. Nothing was sent, so the request is routed anew.
    Moved,
    /// The request has failed with this reply.
    Reply(Bytes),
    /// A connection to a server has ended, or could not be made.
    Lost(io::Error),
    /// The client's has ended, or is to.
    Closed,
}

type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Error {
    fn into_lost(self) -> Self {
        let Self::Reply(reply) = self else { return self };
        io::Error::other(String::from_utf8_lossy(resp::text(&reply))).into()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Lost(error)
    }
}

impl From<RecvError> for Error {
    fn from(_: RecvError) -> Self {
        Self::Lost(io::ErrorKind::UnexpectedEof.into())
    }
}

impl From<Bytes> for Error {
    fn from(reply: Bytes) -> Self {
        Self::Reply(reply)
    }
}

impl Routing for Router {
    type Pool = Pool;
    const PORTS: [u16; 2] = [6379, VALKEY_PORT];

    fn topology(&self) -> &Topology<Pool> {
        &self.topology
    }

    fn configure(&self, given: RouterConfig, split: &BTreeSet<String>) -> Result<(), String> {
        // A server closes plain connections once TLS is required.
        let changes_tls = given.stage != self.config.current().given.stage;
        self.config.replace(given)?;
        self.topology.update(&self.config.current().given.shards, split, |_| Pool::default());
        self.topology.known().iter().filter(|_| changes_tls).for_each(|shard| shard.pool.outdate());
        Ok(())
    }

    async fn serve(self: Arc<Self>, [plain, with_tls]: [TcpListener; 2]) {
        let accept = async |mut listener: TcpListener, has_tls| loop {
            let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
            tokio::spawn(self.clone().attend(stream, has_tls));
        };
        tokio::join!(accept(plain, false), accept(with_tls, true));
    }

    fn clients(&self) -> (usize, usize) {
        (self.clients.load(Relaxed), self.waiting.load(Relaxed))
    }

    fn stop(&self) {
        self.stopping.cancel();
    }

    fn read_statistics(&self, out: &mut Statistics) {
        out.counter("router_transactions", "Commands that it has been sent", self.requests.load(Relaxed));
        out.counter("router_refusals", "Statements or commands that it has refused", self.refusals.load(Relaxed));
    }
}

impl Router {
    async fn attend(self: Arc<Self>, stream: TcpStream, has_tls: bool) -> Option<()> {
        let (config, _counted) = (self.config.current(), Counted::new(&self.clients));
        socket::tune(&stream).ok()?;
        let port = stream.local_addr().ok()?.port();
        let mut client = match has_tls {
            true => Socket::new(
                Box::pin(timeout(HANDSHAKE_TIMEOUT, config.tls.as_ref()?.acceptor.accept(stream))).await.ok()?.ok()?,
            ),
            false => config.given.stage.accepts_plain_clients().then(|| Socket::new(stream))?,
        };
        if self.clients.load(Relaxed) > config.given.max_clients as usize {
            client.output.extend(resp::error("ERR max number of clients reached; raise router.maxClients"));
            return client.flush().await.ok();
        }
        drop(config);
        Session::new(self.clone(), client, port)?.attend().await;
        Some(())
    }

    fn commands(&self) -> Arc<Commands> {
        lock(&self.commands).clone()
    }
}
