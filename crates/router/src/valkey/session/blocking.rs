//! Commands that wait for their keys. A drain interrupts them, and they go on waiting at the next leader.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use super::Session;
use crate::valkey::commands::Command;
use crate::valkey::plan;
use crate::valkey::resp::{self, REQUEST_LIMIT, Request, items, text};
use crate::valkey::{Error, Result};

/// The server may not have begun to wait when it is first told to stop.
const UNBLOCK_INTERVAL: Duration = Duration::from_millis(5);

impl Session {
    pub(super) async fn block(&mut self, command: &Command, given: &Request) -> Result {
        let deadline =
            plan::patience(command, given).filter(|it| !it.is_zero()).and_then(|it| Instant::now().checked_add(it));
        let mut request = given.clone();
        loop {
            match self.block_once(command, &mut request, deadline).await {
                Ok(true) => break,
                Ok(false) => self.settle().await,
                Err(Error::Moved) => self.refresh_layout().await,
                Err(error) => return Err(error),
            }
        }
        self.settle().await;
        Ok(())
    }

    /// Returns whether the client has its reply. If not, the command has done nothing.
    async fn block_once(
        &mut self,
        command: &Command,
        request: &mut Request,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        let shard = plan::only_shard(command, request, &self.layout)?.unwrap_or(0);
        let (connection, gate) = (self.connection(shard, true).await?, self.layout.shards[shard].gate.clone());
        let server = self.enter(shard).await?.server.clone();
        if command.name == "xread" {
            let (mut words, streams) = (
                Vec::from_iter(request.words().into_iter().map(Bytes::copy_from_slice)),
                command.keys(request).count(),
            );
            // `$` would mean a later entry at the next leader.
            for place in command.keys(request).filter(|place| request.word(place + streams) == b"$") {
                let last =
                    connection.ask(&[&b"XREVRANGE"[..], request.word(place), b"+", b"-", b"COUNT", b"1"]).await?;
                let id = items(&last).first().and_then(|entry| items(entry).first().copied()).map_or(&b"0-0"[..], text);
                words[place + streams] = if resp::is_error(&last) { "$".into() } else { Bytes::copy_from_slice(id) };
            }
            *request = Request::of(&words);
        }
        let (mut reply, stopping, client) =
            (connection.send(&request.bytes, 0), &self.router.stopping, &mut self.client);
        let interrupt = async {
            tokio::select! {
                () = gate.paused() => {}
                () = stopping.cancelled() => {}
                // The server's own timeout comes first, unless the command has been interrupted before.
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
            }
            loop {
                server.unblock(&connection);
                sleep(UNBLOCK_INTERVAL).await;
            }
        };
        // A client that has gone must take nothing from a queue.
        let has_gone = poll_fn(|context| {
            // A subscriber that has lost a shard looks for it after the command.
            while client.poll_flush(context)?.is_ready()
                && let Poll::Ready(Ok(())) =
                    self.subscriptions.poll(context, &self.layout, &self.login, &mut client.output)
            {}
            while client.input.len() < REQUEST_LIMIT && client.poll_fill(context)?.is_ready() {}
            Poll::<std::io::Result<()>>::Pending
        });
        let answer = tokio::select! {
            biased;
            answer = &mut reply => answer,
            _ = has_gone => return Err(Error::Closed),
            never = interrupt => never,
        };
        let has_time = deadline.is_none_or(|deadline| Instant::now() < deadline);
        let is_empty = answer.as_ref().is_ok_and(|answer| resp::is_null(answer));
        if is_empty && has_time {
            return if self.router.stopping.is_cancelled() { Err(Error::Closed) } else { Ok(false) };
        }
        let (sender, reply) = oneshot::channel();
        drop(answer.map(|answer| sender.send(answer)));
        self.expect(shard, reply, command.writes && !is_empty);
        Ok(true)
    }
}
