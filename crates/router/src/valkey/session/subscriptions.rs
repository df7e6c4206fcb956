//! A subscriber listens on every shard, since scripts, transactions and keys' events publish where they run.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{BufMut, Bytes, BytesMut};

use super::Session;
use super::shards::with_leader;
use crate::Counted;
use crate::gate::{Pass, Priority};
use crate::socket::CHUNK;
use crate::valkey::commands::{Command, Kind};
use crate::valkey::connection::{Login, Stream};
use crate::valkey::resp::{self, Request, items, text};
use crate::valkey::{Error, Layout, Result, Shard, plan};

#[derive(Default)]
pub struct Subscriptions {
    /// Each channel or pattern, after the command that subscribes to it.
    names: BTreeSet<[Bytes; 2]>,
    listeners: Vec<Listener>,
}

/// It speaks RESP3, in which a message cannot pass for a reply.
struct Listener {
    shard: Arc<Shard>,
    leader: SocketAddr,
    stream: Stream,
    is_lost: bool,
}

/// Whether a message is an event of a key that the shard has only from before its split.
fn is_of_sibling(message: &[&[u8]], shard: &Shard, layout: &Layout) -> bool {
    let [.., channel, payload] = message else { return false };
    let key = match (text(channel).strip_prefix(b"__keyspace@"), text(channel).starts_with(b"__keyevent@")) {
        (Some(rest), _) => rest.splitn(2, |byte| *byte == b':').nth(1),
        (_, is_event) => is_event.then(|| text(payload)),
    };
    key.is_some_and(|key| layout.shards[plan::shard_of(key, layout)].id != shard.id)
}

impl Listener {
    fn pass_on(&self, push: &[u8], layout: &Layout, login: &Login, output: &mut BytesMut) {
        let parts = items(push);
        if !(text(parts[0]).ends_with(b"message") && is_of_sibling(&parts, &self.shard, layout)) {
            let old = |part| if resp::is_null(part) { &b"$-1\r\n"[..] } else { part };
            output.put_slice(&if login.is_resp3 {
                Bytes::copy_from_slice(push)
            } else {
                resp::aggregate('*', &Vec::from_iter(parts.into_iter().map(old)))
            });
        }
    }

    /// Passes on the messages that come meanwhile. Returns the server's confirmations, or its error.
    async fn ask(
        &mut self,
        requests: &[u8],
        layout: &Layout,
        login: &Login,
        output: &mut BytesMut,
    ) -> io::Result<Vec<Bytes>> {
        // Any user may run `HELLO`, whose reply marks the end.
        self.stream.socket.output.extend([requests, &Request::of(&["HELLO"]).bytes].concat());
        let mut answers = Vec::new();
        loop {
            let frame = self.stream.next().await.inspect_err(|_| self.is_lost = true)?;
            match items(&frame).first() {
                _ if frame.starts_with(b"%") => return Ok(answers),
                Some(kind) if text(kind).ends_with(b"message") => self.pass_on(&frame, layout, login, output),
                _ => answers.push(frame),
            }
        }
    }
}

impl Subscriptions {
    /// Returns whether there are none. Until then the connections stay, since a client that subscribes often does not
    /// wait for the confirmation before it has a message sent.
    pub fn close_if_unused(&mut self) -> bool {
        self.listeners.retain(|_| !self.names.is_empty());
        self.names.is_empty()
    }

    /// Whether the client may do little but subscribe.
    pub fn confines(&self, login: &Login) -> bool {
        !self.names.is_empty() && !login.is_resp3
    }

    pub fn admit(&self, Command { kind, name, .. }: &Command, login: &Login) -> Result<(), Bytes> {
        if !self.confines(login)
            || [Kind::Subscribe, Kind::Unsubscribe].contains(kind)
            || ["ping", "quit", "reset"].contains(&name.as_str())
        {
            return Ok(());
        }
        let allowed = "(P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET";
        Err(resp::error(format!("ERR Can't execute '{name}': only {allowed} are allowed in this context")))
    }

    /// Is ready when it has passed messages on, or has lost a shard.
    pub fn poll(
        &mut self,
        context: &mut Context,
        layout: &Layout,
        login: &Login,
        output: &mut BytesMut,
    ) -> Poll<io::Result<()>> {
        for listener in &mut self.listeners {
            while output.len() < CHUNK {
                match listener.stream.decoder.reply(&mut listener.stream.socket.input) {
                    Some(push) if items(&push).is_empty() => {}
                    Some(push) => listener.pass_on(&push, layout, login, output),
                    None if listener
                        .stream
                        .socket
                        .poll_fill(context)
                        .map_err(|error| (listener.is_lost = true, error).1)?
                        .is_pending() =>
                    {
                        break;
                    }
                    None => {}
                }
            }
        }
        if output.is_empty() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

impl Session {
    pub(super) async fn subscribe(&mut self, command: &Command, request: &Request) -> Result {
        self.settle().await;
        let router = self.router.clone();
        let _subscribing = Counted::new(&router.subscribing);
        let answers = 'asked: loop {
            self.resubscribe().await?;
            let (mut answers, listeners) = (Vec::new(), &mut self.subscriptions.listeners);
            // No message may come before the confirmation of its channel, or after that of its end.
            let mut messages = BytesMut::new();
            let output = if command.kind == Kind::Subscribe { &mut messages } else { &mut self.client.output };
            for listener in listeners {
                let Ok(own) = listener.ask(&request.bytes, &self.layout, &self.login, output).await else {
                    self.client.output.put_slice(&messages);
                    continue 'asked;
                };
                answers = own;
            }
            break (answers, messages);
        };
        let subscribes = Bytes::from(command.name.replace("unsub", "sub"));
        for answer in answers.0 {
            let (Some(name), Some(listener)) =
                (items(&answer).get(1).map(|it| text(it)), self.subscriptions.listeners.first())
            else {
                self.client.output.put_slice(&answer);
                continue;
            };
            listener.pass_on(&answer, &self.layout, &self.login, &mut self.client.output);
            let (entry, names) = ([subscribes.clone(), Bytes::copy_from_slice(name)], &mut self.subscriptions.names);
            _ = if command.kind == Kind::Subscribe { names.insert(entry) } else { names.remove(&entry) };
        }
        self.client.output.put_slice(&answers.1);
        Ok(())
    }

    /// Listens on the shards on which the session does not. If a leader has ended its connection unannounced, messages
    /// may be lost, and the client is told as that server would tell it.
    pub(super) async fn resubscribe(&mut self) -> Result {
        let router = self.router.clone();
        let _subscribing = Counted::new(&router.subscribing);
        for lost in self.subscriptions.listeners.extract_if(.., |listener| listener.is_lost) {
            if lost
                .shard
                .gate
                .try_enter(Priority::New)
                .is_ok_and(|pass| pass.is_some_and(|pass| pass.leader == lost.leader))
            {
                return Err(Error::Closed);
            }
        }
        loop {
            let (layout, listeners) = (self.layout.clone(), &mut self.subscriptions.listeners);
            listeners.retain(|listener| layout.shards.iter().any(|shard| shard.id == listener.shard.id));
            let Some(shard) = layout.shards.iter().find(|shard| listeners.iter().all(|it| it.shard.id != shard.id))
            else {
                return Ok(());
            };
            let (router, login) = (&self.router, &Login { is_resp3: true, database: 0, ..(*self.login).clone() });
            let dial = |pass: Pass| async move {
                Ok((pass.leader, Stream::dial(&router.config.current(), shard, pass.leader, login).await?))
            };
            let (leader, stream) = match with_leader(router, shard, dial).await {
                Err(Error::Moved) => {
                    self.refresh_layout().await;
                    continue;
                }
                dialed => dialed?,
            };
            let mut listener = Listener { shard: shard.clone(), leader, stream, is_lost: false };
            let requests: Vec<u8> =
                self.subscriptions.names.iter().flat_map(|words| Request::of(words).bytes).collect();
            listener.ask(&requests, &layout, &self.login, &mut self.client.output).await.map_err(|_| Error::Closed)?;
            self.subscriptions.listeners.push(listener);
        }
    }
}
