//! What a group's routers tell each other, on the clients' port.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::BufMut;
use futures::future::join_all;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Router;
use super::clients::{CancelKey, Spanning};
use super::dial::untagged;
use super::wire::opening;

/// A peer that takes longer is taken to be gone.
const TIMEOUT: Duration = Duration::from_secs(1);
const ANSWER_LIMIT: u64 = 8 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Request {
    /// A cancel request may reach another router than its client's connection did.
    Cancel(CancelKey),
    SchemaChanged,
    CloseIdle,
    ListTransactions,
}

impl Router {
    /// Has every router of the group act on a request, this one included.
    pub(super) async fn broadcast(&self, request: Request) -> Vec<Spanning> {
        let config = self.config.current();
        let body = protocol::json(&(&config.given.peer_token, request)).to_string();
        let others = config.given.peers.iter().filter(|peer| **peer != self.address);
        let answers = join_all(others.map(|peer| tokio::time::timeout(TIMEOUT, ask(*peer, &body))));
        let (own, answers) = tokio::join!(self.act_on(request), answers);
        own.into_iter().chain(answers.into_iter().flatten().flatten().flatten()).collect()
    }

    /// The answer to a peer's message. `None` for one without the group's token.
    pub(super) async fn answer_peer(&self, message: &[u8]) -> Option<String> {
        let (token, request): (String, Request) = serde_json::from_slice(message).ok()?;
        // Comparing digests keeps the time from showing how much of the token is right.
        let [given, own] = [&token, &self.config.current().given.peer_token].map(|it| digest(&SHA256, it.as_bytes()));
        (given.as_ref() == own.as_ref() && !token.is_empty()).then_some(())?;
        Some(protocol::json(&self.act_on(request).await).to_string())
    }

    async fn act_on(&self, request: Request) -> Vec<Spanning> {
        match request {
            Request::Cancel(key) => {
                _ = join_all(self.clients.get(key).iter().map(|client| client.cancel(|_| true))).await
            }
            Request::SchemaChanged => self.schemas.note_change(),
            Request::CloseIdle => self.servers().for_each(|shard| shard.pool.close_idle()),
            Request::ListTransactions => return self.clients.spanning().into_iter().map(|(it, _)| it).collect(),
        }
        Vec::new()
    }
}

async fn ask(peer: SocketAddr, request: &str) -> io::Result<Vec<Spanning>> {
    let (mut stream, mut answer) = (TcpStream::connect(peer).await?, Vec::new());
    let message = untagged(|body| {
        body.put_u32(opening::PEER);
        body.put_slice(request.as_bytes());
    });
    stream.write_all(&message).await?;
    stream.take(ANSWER_LIMIT).read_to_end(&mut answer).await?;
    Ok(serde_json::from_slice(&answer)?)
}
