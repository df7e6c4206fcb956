//! One client's connection. The requests that it has sent are passed on together, and their replies are returned in order.

mod blocking;
mod greeting;
mod shards;
mod subscriptions;
mod transaction;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;

use self::shards::{Due, Lease};
use self::subscriptions::Subscriptions;
use self::transaction::Transaction;
use super::commands::{Command, Commands, Kind};
use super::connection::Login;
use super::plan::{self, Combine, Cursor};
use super::resp::{self, Decoder, INLINE_LIMIT, REQUEST_LIMIT, Request};
use super::{Error, Layout, Result, Router};
use crate::socket::{CHUNK, Socket};

/// How many requests are passed on before their replies are awaited.
const BATCH_LIMIT: usize = 256;
/// A server may be set to close a connection for a longer request, so that gets one of its own.
const SHARED_LIMIT: usize = 1 << 20;
const FAREWELL: Duration = Duration::from_secs(5);

pub struct Session {
    router: Arc<Router>,
    client: Socket,
    decoder: Decoder,
    id: u64,
    /// The router's, as the client has connected to it.
    port: u16,
    name: Bytes,
    /// Its user is empty until the client has logged in.
    login: Arc<Login>,
    layout: Arc<Layout>,
    commands: Arc<Commands>,
    /// By their shard's place in the layout.
    leases: Vec<Option<Lease>>,
    due: Vec<Due>,
    transaction: Transaction,
    subscriptions: Subscriptions,
}

impl Session {
    pub fn new(router: Arc<Router>, client: Socket, port: u16) -> Option<Box<Self>> {
        let (layout, commands, id) = (router.topology.layout()?, router.commands(), crate::next_id());
        let (decoder, name, login, leases, due, transaction, subscriptions) = Default::default();
        Some(Box::new(Self {
            router,
            client,
            decoder,
            id,
            port,
            name,
            login,
            layout,
            commands,
            leases,
            due,
            transaction,
            subscriptions,
        }))
    }

    pub async fn attend(&mut self) {
        let mut stopping = pin!(self.router.stopping.clone().cancelled_owned());
        while self.serve_buffered().await.is_ok() && self.wait(stopping.as_mut()).await.is_ok() {}
        self.settle().await;
        drop(tokio::time::timeout(FAREWELL, self.client.flush()).await);
    }

    /// Writes the replies, and waits for more to do. A client may send all of a pipeline before it reads.
    async fn wait(&mut self, mut stopping: Pin<&mut impl Future<Output = ()>>) -> Result {
        let mut has_more = self.client.unwritten() > CHUNK;
        let has_lost_shard = poll_fn(|context| {
            loop {
                let is_flushed = self.client.poll_flush(context).map_err(|_| Error::Closed)?.is_ready();
                if self.client.input.len() <= REQUEST_LIMIT + 2
                    && self.client.poll_fill(context).map_err(|_| Error::Closed)?.is_ready()
                {
                    has_more = true;
                    if !is_flushed {
                        continue;
                    }
                }
                if !is_flushed || has_more {
                    return if is_flushed { Poll::Ready(Ok(false)) } else { Poll::Pending };
                }
                match self.subscriptions.poll(context, &self.layout, &self.login, &mut self.client.output) {
                    Poll::Ready(Err(_)) => return Poll::Ready(Ok(true)),
                    Poll::Ready(Ok(())) => continue,
                    Poll::Pending => {}
                }
                if !self.transaction.is_open()
                    && self.client.input.is_empty()
                    && stopping.as_mut().poll(context).is_ready()
                {
                    return Poll::Ready(Err(Error::Closed));
                }
                return Poll::Pending;
            }
        });
        if has_lost_shard.await? && !self.subscriptions.close_if_unused() {
            Box::pin(self.resubscribe()).await
        } else {
            Ok(())
        }
    }

    async fn serve_buffered(&mut self) -> Result {
        let mut served = 0;
        while self.client.unwritten() <= CHUNK {
            let limit = if self.login.user.is_empty() { INLINE_LIMIT } else { REQUEST_LIMIT };
            let request = match self.decoder.request(&mut self.client.input, limit) {
                Ok(Some(request)) => request,
                Ok(None) => break,
                Err(malformed) => {
                    self.reply(resp::error(format!("ERR {malformed}")));
                    return Err(Error::Closed);
                }
            };
            served += 1;
            while let Err(error) = self.serve(&request).await {
                let reply = match error {
                    Error::Moved => {
                        self.refresh_layout().await;
                        continue;
                    }
                    Error::Closed => return Err(error),
                    Error::Lost(error) => resp::error(format!("TRYAGAIN the router cannot reach a shard: {error}")),
                    Error::Reply(reply) => reply,
                };
                self.fail(reply);
                break;
            }
            if self.due.len() >= BATCH_LIMIT {
                self.settle().await;
            }
        }
        self.client.lacking = self.decoder.lacking(&self.client.input);
        self.router.requests.fetch_add(served, Relaxed);
        self.settle().await;
        Ok(())
    }

    fn reply(&mut self, reply: Bytes) {
        if self.due.is_empty() { self.client.put(&reply) } else { self.due.push(Due::Ready(reply)) }
    }

    fn fail(&mut self, reply: Bytes) {
        let is_refusal = reply.starts_with(b"-CROSSSLOT") || reply.starts_with(b"-ERR the router");
        self.router.refusals.fetch_add(is_refusal.into(), Relaxed);
        self.transaction.note_error();
        self.reply(reply);
    }

    /// After [`Error::Moved`], this is called again with the same request.
    async fn serve(&mut self, request: &Request) -> Result {
        if self.layout.is_outdated() {
            return Err(Error::Moved);
        }
        if self.login.user.is_empty() {
            return Box::pin(self.greet(request)).await;
        }
        let commands = self.commands.clone();
        let command = commands.find(request)?;
        self.subscriptions.admit(command, &self.login)?;
        if self.transaction.queues(command) {
            return self.queue(command, request);
        }
        match command.kind {
            Kind::Session => Box::pin(self.answer(command, request)).await,
            Kind::Transaction => Box::pin(self.control(command, request)).await,
            Kind::Subscribe | Kind::Unsubscribe => Box::pin(self.subscribe(command, request)).await,
            Kind::Blocking if plan::patience(command, request).is_some() => {
                Box::pin(self.block(command, request)).await
            }
            Kind::Scan => Box::pin(self.scan(command, request)).await,
            Kind::Everywhere(merge) if self.layout.is_sharded() => {
                let parts = (0..self.layout.shards.len()).map(|shard| (shard, request.clone())).collect();
                Box::pin(self.spread(command, parts, Combine::Merge(merge))).await
            }
            Kind::Get | Kind::Count if self.layout.is_sharded() && request.len() > 2 => {
                let (owners, mut parts) = plan::divide(request, &self.layout);
                // A key that the user may not touch has to stop every shard. Only a trimming one has others' keys.
                if command.writes && !self.layout.shards.iter().any(|shard| shard.is_trimming()) {
                    parts.iter_mut().for_each(|(_, part)| *part = request.clone());
                }
                Box::pin(self.spread(
                    command,
                    parts,
                    if command.kind == Kind::Get { Combine::Values(owners) } else { Combine::Sum },
                ))
                .await
            }
            _ => self.pass_on(command, request).await,
        }
    }

    async fn pass_on(&mut self, command: &Command, request: &Request) -> Result {
        let shard = match plan::only_shard(command, request, &self.layout)? {
            Some(shard) => shard,
            // A message often says that a key has been written.
            None if command.kind == Kind::Channels => {
                if self.leases.iter().skip(1).flatten().any(|lease| lease.wrote) {
                    self.settle().await;
                }
                0
            }
            None => self.any_shard(),
        };
        let connection = self.connection(shard, request.bytes.len() > SHARED_LIMIT).await?;
        let reply = connection.send(&self.router.scripts.prepare(command, request, &connection).bytes, 0);
        self.expect(shard, reply, command.writes);
        if request.bytes.len() > SHARED_LIMIT {
            self.settle().await;
        }
        Ok(())
    }

    async fn scan(&mut self, command: &Command, request: &Request) -> Result {
        let mut cursor = Cursor::read(request.word(1)).ok_or_else(|| resp::error("ERR invalid cursor"))?;
        cursor.shard = cursor.shard.min(self.layout.shards.len() - 1);
        if self.enter(cursor.shard).await?.server.tag != cursor.server && cursor.position > 0 {
            (cursor.shard, cursor.position) = (0, 0);
        }
        let (server, position) = (self.enter(cursor.shard).await?.server.tag, cursor.position.to_string());
        let own = Request::of(&[&[request.word(0), position.as_bytes()], &request.words()[2..]].concat());
        self.spread(command, vec![(cursor.shard, own)], Combine::Scan(server)).await
    }
}
