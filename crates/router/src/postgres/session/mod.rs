//! One client's connection, from its login to its end.
//!
//! A statement for one shard is passed on as it is, and many may be under way at once. For any other, the session
//! waits for the replies that are due, and then [carries the statement out](execute) itself.

mod across;
mod commit;
mod connections;
mod copy;
mod cursors;
mod everywhere;
mod execute;
mod extended;
mod fetch;
mod gather;
mod layout;
mod planning;
mod relay;
mod state;
mod transaction;
mod whole;

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use bytes::BufMut;
use tokio::time::timeout;

use self::connections::Held;
use self::execute::Call;
use self::extended::Extended;
use self::planning::Planning;
use self::relay::Kept;
use self::transaction::{Block, Transaction};
use super::clients::Registration;
use super::error::{Error, Report, Result, sqlstate};
use super::login::Identity;
use super::server::Settings;
use super::wire::{self, Arguments, Malformed, Message, reply, request};
use super::{Layout, Router, Shard, socket_closed};
use crate::lock;
use crate::socket::{CHUNK, Socket};

/// How many replies may be due before the session reads them, whether or not the client has asked.
const BACKLOG_LIMIT: usize = 1000;
/// How long a client may be silent before the requests that it has left open are sent on.
const PIPELINE_PAUSE: Duration = Duration::from_millis(50);

pub struct Session {
    router: Arc<Router>,
    client: Socket,
    identity: Identity,
    registration: Registration,
    layout: Arc<Layout>,
    /// The settings that the client has changed, as of the end of its last transaction.
    settings: Settings,
    held: Vec<Held>,
    /// The place in `held` of the only connection from which replies may be due.
    current: Option<usize>,
    /// Where the session last drew from a sequence, and that connection's last lease.
    drew: Option<(Arc<Shard>, u64)>,
    /// The shards of the cursors from `DECLARE`.
    cursors: HashMap<Vec<u8>, Vec<Arc<Shard>>>,
    transaction: Transaction,
    planning: Planning,
    extended: Extended,
    /// Set while a statement's rows are kept for a client who fetches them in parts.
    kept: Option<Kept>,
    /// After an error, the client's requests are ignored up to its next `SYNC`.
    is_skipping: bool,
}

impl Session {
    pub fn new(
        router: Arc<Router>,
        client: Socket,
        identity: Identity,
        registration: Registration,
        layout: Arc<Layout>,
    ) -> Box<Self> {
        let settings = identity.settings.clone();
        let (held, current, drew, cursors, transaction, planning, extended, kept, is_skipping) = Default::default();
        Box::new(Self {
            router,
            client,
            identity,
            registration,
            layout,
            settings,
            held,
            current,
            drew,
            cursors,
            transaction,
            planning,
            extended,
            kept,
            is_skipping,
        })
    }

    /// Closes the connections to the shards, which rolls an open transaction back.
    pub fn into_socket(self) -> Socket {
        self.client
    }

    /// The work is boxed, so that an idle client takes little memory.
    pub async fn attend(&mut self) -> Result<Infallible> {
        Box::pin(self.welcome()).await?;
        loop {
            let has_begun =
                self.current.is_some_and(|it| self.held[it].lease.has_run && self.held[it].lease.backlog() > 0);
            match self.transaction.idle_timeout {
                _ if has_begun => Box::pin(self.wait_in_pipeline()).await?,
                None => self.wait().await?,
                Some(limit) => Box::pin(timeout(limit, self.wait())).await.unwrap_or_else(|_| {
                    let message = "terminating connection due to idle-in-transaction timeout";
                    Err(Report::new(sqlstate::IDLE_IN_TRANSACTION, message).fatal())
                })?,
            }
            Box::pin(self.serve_buffered()).await?;
        }
    }

    /// A shard has to admit the client too, and has the parameters that the client is told.
    async fn welcome(&mut self) -> Result {
        self.refresh_layout()?;
        let place = loop {
            match self.enlist(&self.any_shard()).await {
                Err(Error::Moved) => self.follow_move()?,
                place => break place?,
            }
        };
        self.held[place].lease.parameters.iter().for_each(|it| self.client.output.put_slice(it.bytes()));
        let (pid, secret) = self.registration.key;
        wire::put(&mut self.client.output, reply::BACKEND_KEY, |body| {
            [pid, secret].into_iter().for_each(|it| body.put_u32(it))
        });
        self.end_batch().await
    }

    /// Waits for the client to send more. Meanwhile a server may send a notification, or end its session.
    async fn wait(&mut self) -> Result {
        loop {
            self.client.flush().await?;
            let from_client = poll_fn(|context| {
                self.registration.client.waker.register(context.waker());
                if self.router.clients.is_stopping() && self.is_between_transactions() {
                    let message = "terminating connection because the router is shutting down";
                    return Poll::Ready(Err(Report::new(sqlstate::ADMIN_SHUTDOWN, message).fatal()));
                }
                if self.client.poll_fill(context)?.is_ready() {
                    return Poll::Ready(Ok(true));
                }
                for held in self.held.iter_mut().filter(|held| held.lease.backlog() == 0) {
                    if !held.lease.socket.input.is_empty() && held.lease.take_asides()?
                        || held.lease.poll_aside(context)?.is_ready()
                    {
                        return Poll::Ready(Ok(false));
                    }
                }
                self.client.shrink();
                Poll::Pending
            });
            if from_client.await? {
                return Ok(());
            }
            for held in self.held.iter_mut().filter(|held| held.lease.backlog() == 0) {
                held.lease.take_asides()?;
            }
            self.pass_asides_on();
        }
    }

    /// A server runs requests without a `SYNC` too, and reports an error without being asked.
    async fn wait_in_pipeline(&mut self) -> Result {
        match timeout(PIPELINE_PAUSE, self.wait()).await {
            Ok(waited) => waited,
            Err(_) => match self.settle().await {
                Err(error) => self.fail(error).await,
                settled => settled,
            },
        }
    }

    async fn serve_buffered(&mut self) -> Result {
        while let Some(message) = Message::take(&mut self.client.input, wire::CLIENT_LIMIT)? {
            let is_ignored = self.is_skipping && ![request::SYNC, request::TERMINATE].contains(&message.tag());
            if is_ignored {
                continue;
            }
            loop {
                match self.serve(&message).await {
                    Ok(()) => break,
                    Err(Error::Moved) => self.follow_move()?,
                    Err(error) => break Box::pin(self.fail(error)).await?,
                }
            }
            if [request::SYNC, request::QUERY, request::FUNCTION_CALL].contains(&message.tag()) {
                self.end_batch().await?;
            }
            if self.client.output.len() > CHUNK {
                self.client.flush().await?;
            }
        }
        Ok(())
    }

    /// After [`Error::Moved`], this is called again with the same message.
    async fn serve(&mut self, message: &Message) -> Result {
        if self.layout.is_outdated() && (self.layout.is_sharded() || self.is_between_transactions()) {
            self.refresh_layout()?;
        }
        match message.tag() {
            request::QUERY => self.query(message).await?,
            request::PARSE => self.parse(message)?,
            request::BIND => self.bind(message).await?,
            request::DESCRIBE => self.describe(message).await?,
            request::EXECUTE => self.execute_portal(message).await?,
            request::CLOSE => Box::pin(self.close(message)).await?,
            request::SYNC if self.is_skipping => {}
            request::SYNC => self.send_deferred(None).await?,
            request::FLUSH => Box::pin(self.catch_up()).await?,
            request::FUNCTION_CALL => Box::pin(self.call_function(message)).await?,
            // They are left over from a `COPY` that has failed.
            request::COPY_DATA | request::COPY_DONE | request::COPY_FAIL => {}
            request::TERMINATE => return Err(socket_closed()),
            _ => return Err(Malformed::Format.into()),
        }
        let is_behind = |held: &Held| held.lease.backlog() > BACKLOG_LIMIT || held.lease.socket.output.len() > CHUNK;
        let waits_anyway = [request::SYNC, request::BIND].contains(&message.tag());
        if self.extended.has_many_deferred()
            || (!waits_anyway && self.current.is_some_and(|it| is_behind(&self.held[it])))
        {
            Box::pin(self.catch_up()).await?;
        }
        Ok(())
    }

    async fn catch_up(&mut self) -> Result {
        self.send_deferred(None).await?;
        self.settle().await
    }

    fn is_between_transactions(&self) -> bool {
        self.transaction.block == Block::None && self.held.iter().all(|held| held.lease.pass.is_none())
    }

    async fn query(&mut self, message: &Message) -> Result {
        let sql = message.reader().string()?;
        self.send_deferred(None).await?;
        self.extended.forget_unnamed();
        let (planned, arguments) = (self.plan(sql).await?, Arguments::default());
        let call = Call { sql, planned: &planned, types: &[], arguments: &arguments, is_simple: true };
        match self.direct_shard(&call)? {
            Some(shard) => self.query_on(&shard, &call).await,
            None => Box::pin(self.execute(&call)).await,
        }
    }

    /// Only libpq's large objects use this part of the protocol.
    async fn call_function(&mut self, message: &Message) -> Result {
        self.check_not_failed()?;
        let place = self.enlist(&self.layout.first().clone()).await?;
        self.held[place].wrote = true;
        self.held[place].lease.forward(message);
        self.settle().await
    }

    /// Tells the client of a statement's error, and fails its transaction. Any other error ends the session.
    async fn fail(&mut self, error: Error) -> Result {
        let Error::Statement(error) = error else { return Err(error) };
        self.kept = None;
        // A request that came before may fail too, and then this one never ran.
        let earlier = match self.settle().await {
            Err(Error::Statement(earlier)) => Some(earlier),
            settled => settled.map(|()| None)?,
        };
        self.abandon_requests().await?;
        let error = self.explained(earlier.unwrap_or(error));
        self.client.output.put_slice(error.bytes());
        self.extended.on_error(self.held.iter_mut().flat_map(|held| held.lease.unprepared.drain(..)));
        self.transaction.is_failed |= self.transaction.block != Block::None;
        self.is_skipping = true;
        Ok(())
    }

    /// Some errors of the servers' are the router's doing.
    fn explained(&self, error: Message) -> Message {
        let is_victim = std::mem::take(&mut lock(&self.registration.client.activity).is_victim);
        let is_of_range = error.field(b'n').is_some_and(|constraint| constraint.starts_with("shardwright_range_"));
        let error = match error.field(b'C') {
            Some(sqlstate::QUERY_CANCELED) if is_victim => {
                Report::new(sqlstate::DEADLOCK, "deadlock detected").with_hint("The transactions wait on different shards.").error()
            }
            Some(sqlstate::CHECK_VIOLATION) if is_of_range && self.layout.is_sharded() => Report::refusal(
                format!("a row of {} would have a key of another shard", error.field(b't').unwrap_or_default()),
                "To change a row's key, delete the row and insert it again. Under shardwright.key, write only that shard's keys.",
            )
            .error(),
            Some(sqlstate::INVALID_TERMINATION) if self.transaction.block == Block::Implicit => Report::refusal(
                "code that may change whole tables or the schema cannot end its transaction",
                "Have the client commit each batch.",
            )
            .error(),
            _ => error,
        };
        self.router.counters.refusals.fetch_add((error.field(b'C') == Some(sqlstate::NOT_SUPPORTED)).into(), Relaxed);
        error
    }

    /// Ends the transaction that the requests since the last `SYNC` form, if they do, and tells the client.
    async fn end_batch(&mut self) -> Result {
        if let Some(held) = self.current.map(|place| &mut self.held[place]).filter(|held| held.lease.is_unsynced) {
            held.lease.sync();
        }
        if let Err(error) = self.settle().await {
            Box::pin(self.fail(error)).await?;
            return Box::pin(self.end_batch()).await;
        }
        if self.transaction.block == Block::Implicit
            && let Err(error) = Box::pin(self.end_transaction(true)).await
        {
            Box::pin(self.fail(error)).await?;
        }
        self.pass_asides_on();
        let status = match self.transaction.block {
            Block::None => self.current.map_or(b'I', |place| self.held[place].lease.status),
            _ if self.transaction.is_failed => b'E',
            _ => b'T',
        };
        if status == b'I' {
            self.finish().await?;
        }
        self.is_skipping = false;
        wire::put(&mut self.client.output, reply::READY, |body| body.put_u8(status));
        Ok(())
    }
}
