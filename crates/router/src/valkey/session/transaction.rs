//! `MULTI` and `WATCH`. The router queues the commands itself, since only the last says which shard they all need.

use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::{SHARED_LIMIT, Session};
use crate::valkey::commands::{Command, Kind};
use crate::valkey::connection::Connection;
use crate::valkey::resp::{self, OK, REQUEST_LIMIT, Request};
use crate::valkey::{Error, Result, plan};

#[derive(Default)]
pub struct Transaction {
    /// `None` outside `MULTI`.
    queued: Option<Vec<Request>>,
    size: usize,
    has_failed: bool,
    watch: Option<Watch>,
}

struct Watch {
    keys: Vec<Bytes>,
    /// If the session has another by now, the shard's leader has changed, and so may the keys have.
    connection: Weak<Connection>,
}

impl Transaction {
    pub fn is_open(&self) -> bool {
        self.queued.is_some() || self.watch.is_some()
    }

    pub fn queues(&self, command: &Command) -> bool {
        self.queued.is_some()
            && !["multi", "exec", "discard", "watch", "quit", "reset"].contains(&command.name.as_str())
    }

    pub fn note_error(&mut self) {
        self.has_failed |= self.queued.is_some();
    }

    /// Makes the server forget the watched keys too.
    pub fn discard(&mut self) {
        let watch = std::mem::take(self).watch.and_then(|watch| watch.connection.upgrade());
        watch.into_iter().for_each(|connection| drop(connection.ask(&["UNWATCH"])));
    }
}

impl Session {
    pub(super) fn queue(&mut self, command: &Command, request: &Request) -> Result {
        match command.kind {
            Kind::Refused(why) => return Err(plan::refusal(command, why).into()),
            Kind::Session | Kind::Subscribe | Kind::Unsubscribe if command.name != "ping" => {
                return Err(plan::refusal(command, "it is about the connection; run it outside MULTI").into());
            }
            _ => self.transaction.size += request.bytes.len() + 16 * request.len() + 64,
        }
        if self.transaction.size > REQUEST_LIMIT {
            return Err(plan::refusal(command, "the transaction has over 512 MiB; divide it").into());
        }
        self.transaction.queued.get_or_insert_default().push(request.clone());
        self.reply(Bytes::from_static(b"+QUEUED\r\n"));
        Ok(())
    }

    pub(super) async fn control(&mut self, command: &Command, request: &Request) -> Result {
        match (command.name.as_str(), self.transaction.queued.is_some()) {
            ("multi", false) => {
                self.check_multi().await?;
                self.transaction.queued = Some(Vec::new());
            }
            ("watch", false) => return self.watch(command, request).await,
            ("exec", true) => {
                let executed = self.execute().await;
                if !matches!(executed, Err(Error::Moved)) {
                    self.transaction.discard();
                }
                return executed;
            }
            ("discard", true) | ("unwatch", _) => self.transaction.discard(),
            (name, true) => {
                return Err(resp::error(format!("ERR Command '{name}' not allowed inside a transaction")).into());
            }
            (name, false) => return Err(resp::error(format!("ERR {} without MULTI", name.to_uppercase())).into()),
        }
        self.reply(OK);
        Ok(())
    }

    /// A server that refuses `MULTI` runs the commands that follow one by one. The operator's users may all run it.
    async fn check_multi(&mut self) -> Result {
        if self.login.password.is_none() {
            return Ok(());
        }
        let connection = self.connection(self.any_shard(), false).await?;
        let (reply, _) = (connection.ask(&["MULTI"]), connection.ask(&["EXEC"]));
        Some(reply.await?).filter(|reply| resp::is_error(reply)).map_or(Ok(()), |error| Err(error.into()))
    }

    fn watched_shards(&self) -> impl Iterator<Item = usize> {
        self.transaction.watch.iter().flat_map(|watch| &watch.keys).map(|key| plan::shard_of(key, &self.layout))
    }

    async fn watch(&mut self, command: &Command, request: &Request) -> Result {
        let keys = || command.keys(request).map(|place| request.word(place));
        let shard = plan::same_shard(self.watched_shards().chain(keys().map(|key| plan::shard_of(key, &self.layout))));
        // A client that overlooks the error must not write unguarded.
        self.transaction.has_failed |= shard.is_err();
        let shard = shard?.unwrap_or(0);
        let connection = self.connection(shard, true).await?;
        let watch = self
            .transaction
            .watch
            .get_or_insert_with(|| Watch { keys: Vec::new(), connection: Arc::downgrade(&connection) });
        watch.keys.extend(keys().map(Bytes::copy_from_slice));
        watch.keys.sort_unstable();
        watch.keys.dedup();
        self.expect(shard, connection.send(&request.bytes, 0), false);
        self.settle().await;
        Ok(())
    }

    async fn execute(&mut self) -> Result {
        if self.transaction.has_failed {
            return Err(resp::error("EXECABORT Transaction discarded because of previous errors.").into());
        }
        let (commands, requests) = (self.commands.clone(), self.transaction.queued.clone().unwrap_or_default());
        let queued =
            requests.iter().map(|request| Ok((commands.find(request)?, request))).collect::<Result<Vec<_>, Bytes>>()?;
        let mut shards = Vec::from_iter(self.watched_shards());
        for (command, request) in
            queued.iter().filter(|(command, _)| ![Kind::Session, Kind::Transaction].contains(&command.kind))
        {
            shards.extend(plan::only_shard(command, request, &self.layout)?);
        }
        let shard = plan::same_shard(shards.into_iter())?.unwrap_or(0);
        let is_own = self.transaction.watch.is_some() || self.transaction.size > SHARED_LIMIT;
        let connection = self.connection(shard, is_own).await?;
        if self.transaction.watch.as_ref().is_some_and(|watch| watch.connection.as_ptr() != Arc::as_ptr(&connection)) {
            self.reply(Bytes::from_static(if self.login.is_resp3 { b"_\r\n" } else { b"*-1\r\n" }));
            return Ok(());
        }
        let mut block = Vec::from(Request::of(&["MULTI"]).bytes);
        queued.iter().for_each(|(command, request)| {
            block.extend(&self.router.scripts.prepare(command, request, &connection).bytes)
        });
        block.extend(Request::of(&["EXEC"]).bytes);
        self.expect(
            shard,
            connection.send(&block.into(), queued.len() + 1),
            queued.iter().any(|(command, _)| command.writes),
        );
        if is_own {
            self.settle().await;
        }
        Ok(())
    }
}
