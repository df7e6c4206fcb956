//! A connection to a server, on which any number of sessions pipeline their requests.

use std::collections::{HashSet, VecDeque};
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use api::engine::tls::VALKEY_PORT;
use bytes::{BufMut, Bytes};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::resp::{self, Decoder, Request};
use super::scripts::Digest;
use super::{Error, Result, Revision, Shard};
use crate::lock;
use crate::socket::{self, Socket};

const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// What a connection is opened with. Sessions share one only if all of it is equal.
#[derive(Clone, Default, PartialEq)]
pub struct Login {
    pub user: String,
    /// `None` for a user whose password the operator knows, and may change.
    pub password: Option<Bytes>,
    pub database: i64,
    pub is_resp3: bool,
}

/// A connection that has logged in.
pub struct Stream {
    pub socket: Socket,
    pub decoder: Decoder,
    /// The reply to its `HELLO`.
    greeting: Bytes,
    _handle: Arc<std::net::TcpStream>,
}

impl Stream {
    pub async fn dial(config: &Revision, shard: &Shard, mut address: SocketAddr, login: &Login) -> Result<Self> {
        let access = config.access(&shard.name).ok_or(Error::Moved)?;
        let known = access.passwords.get(&login.user).or(config.given.passwords.get(&login.user));
        let password = login.password.as_deref().or(known.map(String::as_bytes)).unwrap_or_default();
        let hello = [&b"HELLO"[..], if login.is_resp3 { b"3" } else { b"2" }, b"AUTH", login.user.as_bytes(), password];
        let dial = async {
            let (watched, tls) = (address, config.tls.as_ref().zip(access.tls_name.clone()));
            address.set_port(if tls.is_some() { VALKEY_PORT } else { address.port() });
            let (stream, handle) = socket::connect(address).await?;
            shard.gate.watch(watched, &handle);
            let socket = match tls {
                Some((tls, name)) => {
                    Socket::new(tls.connector.connect(name.try_into().map_err(io::Error::other)?, stream).await?)
                }
                None => Socket::new(stream),
            };
            let mut stream = Self { socket, decoder: Decoder::default(), greeting: Bytes::new(), _handle: handle };
            stream.greeting = stream.ask(&hello).await?;
            if login.database != 0 {
                stream.ask(&["SELECT", &login.database.to_string()]).await?;
            }
            Ok(stream)
        };
        tokio::time::timeout(DIAL_TIMEOUT, dial).await.map_err(io::Error::from)?
    }

    async fn ask(&mut self, words: &[impl AsRef<[u8]>]) -> Result<Bytes> {
        self.socket.output.put_slice(&Request::of(words).bytes);
        let reply = self.next().await?;
        if resp::is_error(&reply) { Err(Error::Reply(reply)) } else { Ok(reply) }
    }

    pub async fn next(&mut self) -> io::Result<Bytes> {
        loop {
            match self.decoder.reply(&mut self.socket.input) {
                Some(reply) => return Ok(reply),
                None => self.socket.exchange().await?,
            }
        }
    }
}

/// It fails if the connection is lost first.
pub type Reply = oneshot::Receiver<Bytes>;

/// Dropping it closes it.
pub struct Connection {
    pub greeting: Bytes,
    /// The scripts that it has sent to its server.
    pub scripts: Mutex<HashSet<Digest>>,
    queue: Arc<Queue>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct State {
    /// `None` once it has ended.
    stream: Option<Stream>,
    waiting: VecDeque<Waiter>,
    task: Option<Waker>,
}

struct Waiter {
    reply: oneshot::Sender<Bytes>,
    /// How many replies come before its own, as those to the commands that a transaction queues.
    skips: usize,
    first_error: Option<Bytes>,
}

impl Connection {
    /// Its task runs after the sessions that are ready, and so writes all of their requests at once.
    pub fn new(stream: Stream) -> Arc<Self> {
        let (queue, greeting) = (Arc::<Queue>::default(), stream.greeting.clone());
        lock(&queue.state).stream = Some(stream);
        let own = queue.clone();
        let task = tokio::spawn(async move {
            drop(poll_fn(|context| lock(&own.state).poll(context)).await);
            own.is_closed.store(true, Relaxed);
            *lock(&own.state) = State::default();
        });
        Arc::new(Self { greeting, scripts: Mutex::default(), queue, _task: AbortOnDropHandle::new(task) })
    }

    pub fn is_open(&self) -> bool {
        !self.queue.is_closed.load(Relaxed)
    }

    /// Only the last of `skips + 1` replies is given.
    pub fn send(&self, requests: &Bytes, skips: usize) -> Reply {
        let ((reply, receiver), mut state) = (oneshot::channel(), lock(&self.queue.state));
        if let Some(stream) = &mut state.stream {
            stream.socket.put(requests);
            state.waiting.push_back(Waiter { reply, skips, first_error: None });
            state.task.take().into_iter().for_each(Waker::wake);
        }
        receiver
    }

    pub fn ask(&self, words: &[impl AsRef<[u8]>]) -> Reply {
        self.send(&Request::of(words).bytes, 0)
    }
}

impl State {
    /// Ends only with the connection.
    fn poll(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        let Stream { socket, decoder, .. } = self.stream.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let _ = socket.poll_flush(context)?;
        while socket.poll_fill(context)?.is_ready() {
            while let Some(reply) = decoder.reply(&mut socket.input) {
                deliver(&mut self.waiting, reply).ok_or(io::ErrorKind::InvalidData)?;
            }
            socket.lacking = decoder.lacking(&socket.input);
        }
        self.task = Some(context.waker().clone());
        Poll::Pending
    }
}

fn deliver(waiting: &mut VecDeque<Waiter>, mut reply: Bytes) -> Option<()> {
    let waiter = waiting.front_mut()?;
    if waiter.skips > 0 {
        waiter.skips -= 1;
        waiter.first_error = waiter.first_error.take().or(resp::is_error(&reply).then_some(reply));
        return Some(());
    }
    // The router has told the client that its commands were queued.
    if let Some(error) = waiter.first_error.as_ref().filter(|_| reply.starts_with(b"-EXECABORT")) {
        reply = resp::error(format!(
            "EXECABORT Transaction discarded because of: {}",
            String::from_utf8_lossy(resp::text(error))
        ));
    }
    drop(waiting.pop_front()?.reply.send(reply));
    Some(())
}
