//! One process that leads a shard: the connections that sessions share, and the wait for its followers.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout};

use super::commands::Commands;
use super::connection::{Connection, Login, Stream};
use super::plan::Cursor;
use super::resp::{self, field, items, number, text};
use super::{Error, Result, Router, Shard};
use crate::gate::Pass;
use crate::lock;
use crate::topology::{Quorum, key_id};

const ADMIN: &str = "default";
/// Subscribers of every router get this long to reach a new leader, before anything is published there.
const HEAD_START: Duration = Duration::from_millis(100);
/// For this router's own subscribers it is extended, up to this.
const HEAD_START_LIMIT: Duration = Duration::from_secs(1);
/// How long a new leader is given to find the followers without which it refuses writes.
const WRITABLE_LIMIT: Duration = Duration::from_secs(10);
const PROBE_INTERVAL: Duration = Duration::from_millis(5);
/// `WAIT` holds up the router's other commands, so it is repeated. In milliseconds.
const WAIT_STEP: &str = "100";

#[derive(Default)]
pub struct Pool {
    current: Mutex<Option<Arc<Server>>>,
    opening: tokio::sync::Mutex<()>,
}

pub struct Server {
    address: SocketAddr,
    /// While it is open, the process is the one that the other connections lead to.
    admin: Arc<Connection>,
    is_outdated: AtomicBool,
    /// For [`Cursor::server`].
    pub tag: u64,
    shared: tokio::sync::Mutex<Vec<(Arc<Login>, Arc<Connection>)>>,
    /// How often sessions have asked for [`Server::replicate`], and how many of those times are settled.
    asked: AtomicU64,
    replicated: tokio::sync::Mutex<u64>,
}

impl Pool {
    pub async fn server(&self, router: &Router, shard: &Shard, pass: &Pass) -> Result<Arc<Server>> {
        let _opening = self.opening.lock().await;
        if let Some(server) = lock(&self.current).clone().filter(|server| server.serves(pass)) {
            return Ok(server);
        }
        let server = Arc::new(Server::open(router, shard, pass.leader).await?);
        *lock(&self.current) = Some(server.clone());
        Ok(server)
    }

    /// Later commands get new connections.
    pub fn outdate(&self) {
        lock(&self.current).take().into_iter().for_each(|server| server.is_outdated.store(true, Relaxed));
    }
}

impl Server {
    async fn open(router: &Router, shard: &Shard, address: SocketAddr) -> Result<Self> {
        let (config, began) = (router.config.current(), Instant::now());
        let password = config.access(&shard.name).map(|access| access.admin_password.clone().into());
        let login = Login { user: ADMIN.into(), password, ..Login::default() };
        // The client's own login is not at fault, and a new password is on its way.
        let stream = Stream::dial(&config, shard, address, &login).await.map_err(Error::into_lost)?;
        let admin = Connection::new(stream);
        let commands = admin.ask(&["COMMAND"]).await?;
        let info = admin.ask(&["INFO", "server"]).await?;
        let run_id = text(&info).split(|byte| *byte == b'\n').find(|line| line.starts_with(b"run_id:"));
        let tag = key_id(run_id.ok_or_else(|| Error::Reply(info.clone()).into_lost())?) % Cursor::SERVERS;
        *lock(&router.commands) = Commands::read(&commands).into();
        let briefly_while = async |is_due: &(dyn Fn() -> bool + Sync)| {
            while began.elapsed() < HEAD_START_LIMIT && is_due() {
                sleep(PROBE_INTERVAL).await;
            }
        };
        // A subscriber needs every shard, and a split's children do not all begin at once.
        briefly_while(&|| router.topology.layout().is_some_and(|it| it.shards.iter().any(|it| !it.gate.is_open())))
            .await;
        let head_start = sleep(HEAD_START);
        // This passes every check that a write does, and changes nothing.
        let refuses = |reply: Bytes| [&b"-NOREPLICAS"[..], b"-READONLY"].iter().any(|code| reply.starts_with(code));
        while began.elapsed() < WRITABLE_LIMIT
            && refuses(admin.ask(&["SET", "shardwright:no-such-key", "", "XX"]).await?)
        {
            if timeout(PROBE_INTERVAL, shard.gate.paused()).await.is_ok() {
                return Err(io::Error::other("its leader takes no writes").into());
            }
        }
        head_start.await;
        briefly_while(&|| router.subscribing.load(Relaxed) > 0).await;
        let (is_outdated, shared, asked, replicated) = Default::default();
        Ok(Self { address, admin, is_outdated, tag, shared, asked, replicated })
    }

    pub fn serves(&self, pass: &Pass) -> bool {
        self.address == pass.leader && self.admin.is_open() && !self.is_outdated.load(Relaxed)
    }

    pub async fn shared(&self, router: &Router, shard: &Shard, login: &Arc<Login>) -> Result<Arc<Connection>> {
        let mut shared = self.shared.lock().await;
        shared.retain(|(_, connection)| connection.is_open());
        if let Some((_, connection)) = shared.iter().find(|(own, _)| own == login) {
            return Ok(connection.clone());
        }
        Ok(shared.push_mut((login.clone(), self.dial(router, shard, login).await?)).1.clone())
    }

    pub async fn dial(&self, router: &Router, shard: &Shard, login: &Login) -> Result<Arc<Connection>> {
        Stream::dial(&router.config.current(), shard, self.address, login).await.map(Connection::new)
    }

    /// Ends a connection's blocking command as its timeout would.
    pub fn unblock(&self, connection: &Connection) {
        drop(self.admin.ask(&[&b"CLIENT"[..], b"UNBLOCK", text(field(&connection.greeting, "id"))]));
    }

    /// Returns once the shard's quorum has all that this server has answered so far. One `WAIT` serves all who ask meanwhile.
    pub async fn replicate(&self, shard: &Shard) -> Result {
        let ticket = self.asked.fetch_add(1, Relaxed) + 1;
        let mut replicated = self.replicated.lock().await;
        if *replicated < ticket {
            tokio::task::yield_now().await;
            let asked = self.asked.load(Relaxed);
            // `WAIT` is about what its own connection has last sent to followers, and no pattern matches this channel.
            drop(self.admin.ask(&["SPUBLISH", "shardwright:wait", ""]));
            while !self.wait(&shard.quorum()).await? {}
            *replicated = asked;
        }
        Ok(())
    }

    async fn wait(&self, quorum: &Quorum) -> Result<bool> {
        let wait = self.admin.ask(&["WAIT", &quorum.acks.to_string(), WAIT_STEP]);
        // A read-only tablet or a split's child counts for `WAIT`, but no election would ask it.
        let roles = (quorum.outsiders > 0).then(|| self.admin.ask(&["ROLE"]));
        let reply = wait.await?;
        let count = number(text(&reply)).ok_or_else(|| Error::Reply(reply.clone()).into_lost())? as usize;
        let Some(role) = roles.filter(|_| count < quorum.acks + quorum.outsiders) else {
            return Ok(count >= quorum.acks);
        };
        let end = number(items(&role.await?).get(1).map_or(&[], |offset| text(offset))).unwrap_or(i64::MAX);
        for _ in 0..20 {
            drop(self.admin.ask(&["SPUBLISH", "shardwright:wait", ""]));
            drop(self.admin.ask(&["WAIT", &(quorum.acks + quorum.outsiders).to_string(), "1"]));
            if members_at(&self.admin.ask(&["ROLE"]).await?, end, quorum) >= quorum.acks {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// How many of a quorum's members have acknowledged an offset, by the leader's `ROLE`.
fn members_at(role: &[u8], offset: i64, quorum: &Quorum) -> usize {
    let has_it = |follower: &&[u8]| {
        let [address, _, acknowledged] = items(follower)[..] else { return false };
        let address = str::from_utf8(text(address)).ok().and_then(|it| it.parse::<IpAddr>().ok());
        address.is_some_and(|it| quorum.members.contains(&it)) && number(text(acknowledged)) >= Some(offset)
    };
    items(role).get(2).map_or(0, |followers| resp::items(followers).into_iter().filter(has_it).count())
}
