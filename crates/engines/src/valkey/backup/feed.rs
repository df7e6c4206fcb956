//! Reads the leader's replication stream, as a replica that keeps no data.

use std::time::Duration;

use agent::backup::journal::{Changes, Feed, Tail};
use agent::inputs::Inputs;
use agent::{During, Error, Result};
use backup::format::journal::Position;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use redis::aio::MultiplexedConnection;
use tokio::io::AsyncBufReadExt;
use tokio::time::{Interval, interval, sleep};

use super::transfer::{self, Connection, Contents};
use crate::valkey::{Info, connect, is, number, parse_info};

/// After a small read, so that a busy server's writes are read in batches.
const PAUSE: Duration = Duration::from_millis(1);
const SMALL: usize = 16 << 10;

#[derive(Clone)]
pub struct Replica {
    password: String,
    server: MultiplexedConnection,
}

impl Replica {
    async fn info(&mut self) -> Result<Info> {
        let text: String = redis::cmd("INFO").arg("replication").query_async(&mut self.server).await.during("INFO")?;
        Ok(parse_info(&text))
    }

    async fn setting(&mut self, name: &str) -> Result<u64> {
        let command = redis::cmd("CONFIG").arg(&["GET", name]).clone();
        let (_, value): (String, u64) = command.query_async(&mut self.server).await.during("CONFIG GET")?;
        Ok(value)
    }

    async fn has_enough_followers(&mut self) -> Result<bool> {
        Ok(number(&self.info().await?, "min_slaves_good_slaves") >= self.setting("min-replicas-to-write").await?)
    }
}

impl Feed for Replica {
    async fn connect() -> Result<Self> {
        let password = Inputs::read()?.accounts.admin.password;
        let mut replica = Self { server: connect(&password).await?, password };
        if !is(&replica.info().await?, "repl_backlog_active", "1") {
            // A server begins its backlog for its first replica.
            let (_, snapshot) = transfer::snapshot(&replica.password, Contents::Nothing).await?;
            snapshot.try_for_each(async |_| Ok(())).await.during("beginning the backlog")?;
        }
        Ok(replica)
    }

    async fn tail(&mut self) -> Result<Tail> {
        let info = self.info().await?;
        let position = |id: &str, offset| Some(Position { history: info.get(id)?.clone(), offset });
        let end = position("master_replid", number(&info, "master_repl_offset"));
        let fork = number(&info, "second_repl_offset").checked_sub(1).and_then(|at| position("master_replid2", at));
        Ok(Tail { end: end.ok_or_else(|| Error::Failed("INFO has no replication id".into()))?, fork })
    }

    async fn changes(&mut self, tail: &Tail, from: u64) -> Result<Option<Changes>> {
        // Asking for what the backlog lacks would make the server fork for a snapshot.
        if number(&self.info().await?, "repl_backlog_first_byte_offset") > from + 1 {
            return Ok(None);
        }
        let mut connection = Connection::open(&self.password).await?;
        let answer = connection.ask(&["PSYNC", &tail.end.history, &(from + 1).to_string()]).await??;
        let acks = interval(Duration::from_secs(self.setting("repl-timeout").await?.max(1)) / 3);
        let link = Link { connection, server: self.clone(), position: from, acks, was_small: false };
        let changes = stream::try_unfold(link, async |mut link| {
            Ok(link.read().await?.map(|bytes| ((link.position, bytes), link)))
        });
        Ok(answer.starts_with("+CONTINUE").then(|| changes.boxed()))
    }
}

struct Link {
    connection: Connection,
    server: Replica,
    position: u64,
    /// The server drops a silent replica after `repl-timeout`.
    acks: Interval,
    was_small: bool,
}

impl Link {
    /// `None` once the server has closed the connection.
    async fn read(&mut self) -> Result<Option<Bytes>> {
        if self.was_small {
            sleep(PAUSE).await;
        }
        loop {
            let read = tokio::select! {
                read = self.connection.0.fill_buf() => read,
                _ = self.acks.tick() => {
                    self.acknowledge().await?;
                    continue;
                }
            };
            let bytes = Bytes::copy_from_slice(read.during("reading the replication stream")?);
            self.connection.0.consume(bytes.len());
            (self.position, self.was_small) = (self.position + bytes.len() as u64, bytes.len() < SMALL);
            return Ok((!bytes.is_empty()).then_some(bytes));
        }
    }

    /// For a few seconds this makes the link count for `min-replicas-to-write`, so the followers have to suffice
    /// without it. It never names a real offset, which `WAIT` would take for a follower's.
    async fn acknowledge(&mut self) -> Result {
        if self.server.has_enough_followers().await.unwrap_or(false) {
            self.connection.send(&["REPLCONF", "ACK", "0"]).await?;
        }
        Ok(())
    }
}
