//! A session's use of the shards: passing their gates, and collecting the replies that are due.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::Session;
use crate::Counted;
use crate::gate::{Pass, Priority, WAIT_LIMIT};
use crate::valkey::commands::Command;
use crate::valkey::connection::{Connection, Reply};
use crate::valkey::plan::{self, Combine};
use crate::valkey::resp::{self, Request};
use crate::valkey::server::Server;
use crate::valkey::{Error, Result, Router, Shard};

const DIAL_INTERVAL: Duration = Duration::from_millis(10);
/// How long a write's reply is held for followers.
const REPLICATION_LIMIT: Duration = Duration::from_secs(60);

/// The connections with which a session last used a shard.
pub struct Lease {
    pub server: Arc<Server>,
    pub shared: Arc<Connection>,
    own: Option<Arc<Connection>>,
    /// Held until the replies are in, so that a drain waits for them.
    pub pass: Option<Pass>,
    pub wrote: bool,
}

pub enum Due {
    Ready(Bytes),
    One { shard: usize, reply: Reply, writes: bool },
    Several { replies: Vec<(usize, Reply)>, combine: Combine, writes: bool },
}

fn lost(shard: &Shard) -> Bytes {
    resp::error(format!(
        "ERR the router has lost its connection to shard {}; the command may or may not have run",
        shard.name
    ))
}

/// Waits for a shard's leader, and tries `connect` until that answers.
pub async fn with_leader<T, F: Future<Output = Result<T>>>(
    router: &Router,
    shard: &Shard,
    connect: impl Fn(Pass) -> F,
) -> Result<T> {
    let (_waiting, mut obstacle) = (Counted::new(&router.waiting), "it has no leader".to_owned());
    let connected = timeout(WAIT_LIMIT, async {
        loop {
            match connect(shard.gate.enter(Priority::New).await.map_err(|_| Error::Moved)?).await {
                Err(Error::Lost(error)) => obstacle = error.to_string(),
                connected => return connected,
            }
            sleep(DIAL_INTERVAL).await;
        }
    });
    connected.await.unwrap_or_else(|_| {
        Err(resp::error(format!(
            "TRYAGAIN shard {} has not been available for {} s: {obstacle}",
            shard.name,
            WAIT_LIMIT.as_secs()
        ))
        .into())
    })
}

impl Session {
    pub(super) fn any_shard(&self) -> usize {
        self.layout.place_of(self.layout.any(self.id).start)
    }

    pub(super) async fn refresh_layout(&mut self) {
        self.settle().await;
        self.leases.clear();
        self.layout = self.router.topology.layout().unwrap_or(self.layout.clone());
    }

    fn try_enter(&mut self, shard: usize) -> bool {
        let Some(Some(lease)) = self.leases.get_mut(shard) else { return false };
        if lease.pass.is_none() {
            let pass = self.layout.shards[shard].gate.try_enter(Priority::New).ok().flatten();
            lease.pass = pass.filter(|pass| lease.server.serves(pass) && lease.shared.is_open());
        }
        lease.pass.is_some()
    }

    /// It waits for one shard only after it has let go of all others, so two drains never wait for each other.
    async fn enter_all(&mut self, shards: &[usize]) -> Result {
        while let Some(shard) = shards.iter().copied().find(|shard| !self.try_enter(*shard)) {
            Box::pin(self.renew(shard)).await?;
        }
        Ok(())
    }

    pub(super) async fn enter(&mut self, shard: usize) -> Result<&mut Lease> {
        self.enter_all(&[shard]).await?;
        self.leases[shard].as_mut().ok_or(Error::Moved)
    }

    async fn renew(&mut self, place: usize) -> Result {
        self.settle().await;
        let (router, shard, login) = (&*self.router, &*self.layout.shards[place], &self.login);
        let connect = |pass| async move {
            let server = shard.pool.server(router, shard, &pass).await?;
            Ok((server.shared(router, shard, login).await?, server))
        };
        let (shared, server) = with_leader(router, shard, connect).await?;
        self.leases.resize_with(self.layout.shards.len(), || None);
        let own = self.leases[place].take().filter(|it| Arc::ptr_eq(&it.server, &server)).and_then(|it| it.own);
        self.leases[place] = Some(Lease { server, shared, own, pass: None, wrote: false });
        self.commands = self.router.commands();
        Ok(())
    }

    /// Nothing orders two connections, so a session that asks for its own settles before, and has to afterwards.
    pub(super) async fn connection(&mut self, shard: usize, is_own: bool) -> Result<Arc<Connection>> {
        if is_own { Box::pin(self.own_connection(shard)).await } else { Ok(self.enter(shard).await?.shared.clone()) }
    }

    async fn own_connection(&mut self, place: usize) -> Result<Arc<Connection>> {
        self.settle().await;
        let (router, shard, login) = (self.router.clone(), self.layout.shards[place].clone(), self.login.clone());
        let lease = self.enter(place).await?;
        let own = match lease.own.take().filter(|own| own.is_open()) {
            Some(own) => own,
            None => lease.server.dial(&router, &shard, &login).await?,
        };
        Ok(lease.own.insert(own).clone())
    }

    fn note(&mut self, shard: usize, writes: bool) {
        self.leases[shard].iter_mut().for_each(|lease| lease.wrote |= writes);
    }

    pub(super) fn expect(&mut self, shard: usize, reply: Reply, writes: bool) {
        self.note(shard, writes);
        self.due.push(Due::One { shard, reply, writes });
    }

    /// Sends each shard its part of a request.
    pub(super) async fn spread(&mut self, command: &Command, parts: Vec<(usize, Request)>, combine: Combine) -> Result {
        self.enter_all(&Vec::from_iter(parts.iter().map(|(shard, _)| *shard))).await?;
        let mut replies = Vec::new();
        for (shard, part) in parts {
            let connection = self.enter(shard).await?.shared.clone();
            replies.push((shard, connection.send(&self.router.scripts.prepare(command, &part, &connection).bytes, 0)));
            self.note(shard, command.writes);
        }
        self.due.push(Due::Several { replies, combine, writes: command.writes });
        Ok(())
    }

    /// Gives the client the replies that are due, once followers have the writes among them, and leaves the shards.
    pub(super) async fn settle(&mut self) {
        let holds_writes = self.leases.iter().flatten().any(|lease| lease.wrote)
            && self.router.config.current().given.waits_for_followers;
        // Each with the shards that it has written.
        let mut held: Vec<(Bytes, std::ops::Range<usize>)> = Vec::new();
        for due in self.due.drain(..) {
            let (reply, written) = match due {
                Due::Ready(reply) => (reply, 0..0),
                Due::One { shard, reply, writes } => (
                    reply.await.unwrap_or_else(|_| lost(&self.layout.shards[shard])),
                    shard..shard + usize::from(writes),
                ),
                Due::Several { replies, combine, writes } => {
                    let mut parts = Vec::new();
                    for (shard, reply) in replies {
                        parts.push((shard, reply.await.unwrap_or_else(|_| lost(&self.layout.shards[shard]))));
                    }
                    (plan::combine(&combine, &parts, &self.layout), 0..if writes { self.leases.len() } else { 0 })
                }
            };
            if holds_writes { held.push((reply, written)) } else { self.client.put(&reply) }
        }
        let failures = if holds_writes { self.replicate().await } else { Vec::new() };
        for (reply, written) in &held {
            let failure = failures.iter().find(|(shard, _)| written.contains(shard) && !resp::is_error(reply));
            self.client.put(failure.map_or(reply, |(_, error)| error));
        }
        self.leases.iter_mut().flatten().for_each(|lease| (lease.pass, lease.wrote) = (None, false));
    }

    /// The shards whose followers may lack the session's writes, each with the error for those.
    async fn replicate(&self) -> Vec<(usize, Bytes)> {
        let written = self.leases.iter().zip(&self.layout.shards).enumerate().filter_map(|(place, (lease, shard))| {
            let server = &lease.as_ref().filter(|lease| lease.wrote && shard.quorum().acks > 0)?.server;
            Some(async move {
                let too_few =
                    || format!("NOREPLICAS the command has run on shard {}, but too few followers have it", shard.name);
                match timeout(REPLICATION_LIMIT, server.replicate(shard)).await {
                    Ok(replicated) => replicated.err().map(|_| (place, lost(shard))),
                    Err(_) => Some((place, resp::error(too_few()))),
                }
            })
        });
        join_all(written).await.into_iter().flatten().collect()
    }
}
