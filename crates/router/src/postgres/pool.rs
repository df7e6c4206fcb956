//! Each shard's connections. A transaction leases one, and the next may be another client's.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::dial::{Credential, Destination, Login, dial};
use super::error::{Error, Report, Result, sqlstate};
use super::server::{Server, Settings};
use super::{Config, Shard};
use crate::gate::{Pass, Priority, WAIT_LIMIT};
use crate::lock;

const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const DIAL_INTERVAL: Duration = Duration::from_millis(20);
/// For the router's own queries.
const ADMIN_CONNECTIONS: usize = 3;

pub struct Pool {
    /// The most recently used is last.
    #[expect(clippy::vec_box, reason = "each lease moves a connection, which is large")]
    idle: Mutex<Vec<Box<Connection>>>,
    permits: Arc<Semaphore>,
    /// For transactions that hold a connection to another shard. Without it, two full pools could wait for each other.
    reserve: Arc<Semaphore>,
    admin: Arc<Semaphore>,
    /// How many permits `permits` and `reserve` have been given.
    sizes: Mutex<[usize; 2]>,
}

struct Connection {
    server: Server,
    login: Arc<Login>,
    /// The gate's count of pauses when the connection was opened.
    pauses: u64,
    /// Names its last lease.
    used: u64,
    /// How often [`Pool::tidy`] has found it idle.
    age: u32,
    _handle: Arc<std::net::TcpStream>,
}

/// A connection that is in use. Dropping it closes it.
pub struct Lease {
    connection: Box<Connection>,
    pub shard: Arc<Shard>,
    /// `None` while a session keeps the connection between transactions, which holds up no drain.
    pub pass: Option<Pass>,
    _permit: OwnedSemaphorePermit,
}

pub struct Request<'a> {
    pub login: &'a Arc<Login>,
    /// `None` for the router's own queries.
    pub credential: Option<&'a Credential>,
    pub settings: &'a Settings,
    pub priority: Priority,
    /// An earlier lease, whose connection is wanted again.
    pub same_as: Option<u64>,
}

impl Pool {
    pub fn new(connections: usize) -> Self {
        let [permits, reserve, admin] = [0, 0, ADMIN_CONNECTIONS].map(|size| Arc::new(Semaphore::new(size)));
        let pool = Self { idle: Mutex::default(), permits, reserve, admin, sizes: Mutex::default() };
        pool.resize(connections);
        pool
    }

    /// Permits that are in use cannot be taken back, so shrinking may take several calls.
    pub fn resize(&self, connections: usize) {
        let reserve = connections.div_ceil(8);
        let wanted = [connections.saturating_sub(reserve + ADMIN_CONNECTIONS).max(1), reserve];
        for ((size, wanted), permits) in lock(&self.sizes).iter_mut().zip(wanted).zip([&self.permits, &self.reserve]) {
            permits.add_permits(wanted.saturating_sub(*size));
            *size = wanted.max(*size) - permits.forget_permits(size.saturating_sub(wanted));
        }
    }

    fn free(&self) -> usize {
        [&self.permits, &self.reserve, &self.admin].map(|it| it.available_permits()).iter().sum()
    }

    /// How many connections are in use, and how many are idle.
    pub fn counts(&self) -> (usize, usize) {
        let all = lock(&self.sizes).iter().sum::<usize>() + ADMIN_CONNECTIONS;
        (all.saturating_sub(self.free()), lock(&self.idle).len())
    }

    pub fn close_idle(&self) {
        lock(&self.idle).clear();
    }

    /// Closes the connections that have been idle for this many calls.
    pub fn tidy(&self, age: u32) {
        lock(&self.idle).retain_mut(|connection| {
            connection.age += 1;
            connection.age < age
        });
    }

    async fn permit(&self, request: &Request<'_>) -> Option<OwnedSemaphorePermit> {
        let usual = if request.credential.is_some() { &self.permits } else { &self.admin };
        let may_use_reserve = request.credential.is_some() && request.priority == Priority::Underway;
        tokio::select! {
            biased;
            permit = usual.clone().acquire_owned() => permit.ok(),
            permit = self.reserve.clone().acquire_owned(), if may_use_reserve => permit.ok(),
        }
    }

    fn take_idle(&self, request: &Request, pass: &Pass) -> Option<Box<Connection>> {
        let mut idle = lock(&self.idle);
        loop {
            let fits = |it: &Connection| it.login == *request.login;
            let place = (request.same_as.and_then(|used| idle.iter().position(|it| it.used == used)))
                .or_else(|| idle.iter().rposition(|it| fits(it) && it.server.settings == *request.settings))
                .or_else(|| idle.iter().rposition(|it| fits(it)))?;
            let mut connection = idle.remove(place);
            if (connection.pauses, connection.server.backend.address) == (pass.pauses, pass.leader)
                && !connection.server.is_closed()
            {
                return Some(connection);
            }
        }
    }

    /// Idle connections of other logins make way, so that the server's limit is kept.
    fn make_room(&self) {
        let mut idle = lock(&self.idle);
        let excess = idle.len().saturating_sub(self.free());
        idle.drain(..excess);
    }
}

/// A connection that is there for the taking.
pub fn try_lease(shard: &Arc<Shard>, request: &Request) -> Option<Lease> {
    let permit = shard.pool.permits.clone().try_acquire_owned().ok()?;
    let pass = shard.gate.try_enter(request.priority).ok()??;
    let connection = shard.pool.take_idle(request, &pass)?;
    Some(Lease { connection, shard: shard.clone(), pass: Some(pass), _permit: permit })
}

pub async fn lease(config: &Config, shard: &Arc<Shard>, request: &Request<'_>) -> Result<Lease> {
    let mut obstacle = "all of its connections are in use".to_owned();
    let waited = timeout(WAIT_LIMIT, async {
        // The permit comes first, so that a drain does not wait for transactions that have yet to begin.
        let permit = shard.pool.permit(request).await.ok_or(Error::Moved)?;
        obstacle = "it has no leader".into();
        loop {
            let pass = shard.gate.enter(request.priority).await?;
            let connection = match shard.pool.take_idle(request, &pass) {
                Some(connection) => Ok(connection),
                None => open(config, shard, request, &pass).await,
            };
            match connection {
                Ok(connection) => {
                    return Ok(Lease { connection, shard: shard.clone(), pass: Some(pass), _permit: permit });
                }
                Err(error) if is_transient(&error) => obstacle = error.to_string(),
                Err(error) => return Err(error),
            }
            drop(pass);
            sleep(DIAL_INTERVAL).await;
        }
    });
    waited.await.unwrap_or_else(|_| Err(unavailable(shard, &obstacle)))
}

/// Waits until a connection that a session has kept may be used again.
pub async fn renew(lease: &mut Lease, priority: Priority) -> Result {
    let entered = timeout(WAIT_LIMIT, lease.shard.gate.enter(priority)).await;
    let pass = entered.map_err(|_| unavailable(&lease.shard, "it has no leader"))?;
    let pass = pass.ok().filter(|pass| pass.leader == lease.backend.address);
    lease.pass = Some(pass.ok_or_else(|| super::server::lost(&lease.shard.name))?);
    Ok(())
}

fn unavailable(shard: &Shard, why: &str) -> Error {
    let message = format!("shard {} has not been available for {} s: {why}", shard.name, WAIT_LIMIT.as_secs());
    Report::new(sqlstate::CANNOT_CONNECT_NOW, message).with_hint("See kubectl shardwright status.").into()
}

/// A role's or a database's own limit of connections has the same code, and waiting helps there too.
fn is_transient(error: &Error) -> bool {
    let codes = [sqlstate::CANNOT_CONNECT_NOW, sqlstate::ADMIN_SHUTDOWN, sqlstate::TOO_MANY_CONNECTIONS];
    error.code().is_none_or(|code| codes.contains(&code))
}

async fn open(config: &Config, shard: &Shard, request: &Request<'_>, pass: &Pass) -> Result<Box<Connection>> {
    shard.pool.make_room();
    let (access, config) = (config.access(&shard.name)?, config.current());
    let known = access.passwords.get(&request.login.user).or(config.given.passwords.get(&request.login.user));
    let known = known.map(|password| Credential::Password(password.clone()));
    let admin = Credential::Password(access.admin_password.clone());
    let credential = request.credential.map_or(&admin, |clients| known.as_ref().unwrap_or(clients));
    let tls = config.tls.as_ref().map(|tls| &tls.connector).zip(access.tls_name.as_deref());
    let name = if shard.leader.is_some() { &format!("{}'s follower", shard.name) } else { &shard.name };
    let to = Destination { shard: name, address: pass.leader, tls };
    let dialed = timeout(DIAL_TIMEOUT, Box::pin(dial(&to, request.login, credential))).await;
    let (server, handle) = dialed.map_err(std::io::Error::from)??;
    shard.gate.watch(pass.leader, &handle);
    Ok(Box::new(Connection {
        server,
        login: request.login.clone(),
        pauses: pass.pauses,
        used: 0,
        age: 0,
        _handle: handle,
    }))
}

impl Lease {
    /// What [`Lease::release`] returned when the connection was last used.
    pub fn last_use(&self) -> u64 {
        self.connection.used
    }

    pub fn release(mut self) -> u64 {
        let used = crate::next_id();
        if self.is_idle() && !self.backend.is_cancelled.load(Relaxed) {
            (self.connection.used, self.connection.age) = (used, 0);
            lock(&self.shard.pool.idle).push(self.connection);
        }
        used
    }
}

impl Deref for Lease {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.connection.server
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.connection.server
    }
}
