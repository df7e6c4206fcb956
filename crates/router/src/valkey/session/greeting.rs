//! The commands that are about the client's own connection, which the router answers itself.

use std::sync::Arc;

use bytes::Bytes;
use ring::digest::{SHA256, digest};

use super::Session;
use super::shards::with_leader;
use crate::gate::Pass;
use crate::valkey::commands::{Command, wrong_arity};
use crate::valkey::connection::{Login, Stream};
use crate::valkey::resp::{self, OK, Request, aggregate, bulk, integer, items, number, text};
use crate::valkey::{Error, Result, plan};

/// A cluster client is shown one node, with this id and every slot.
const NODE: &str = "0000000000000000000000000000000000000001";
const LAST_SLOT: i64 = 16383;

impl Session {
    /// For a client who has yet to log in.
    pub(super) async fn greet(&mut self, request: &Request) -> Result {
        let names = ["auth", "hello", "quit", "reset"];
        let name = names
            .into_iter()
            .find(|name| request.is(0, name))
            .ok_or_else(|| resp::error("NOAUTH Authentication required."))?;
        self.answer_named(name, request).await
    }

    pub(super) async fn answer(&mut self, command: &Command, request: &Request) -> Result {
        if self.transaction.is_open() && ["auth", "hello", "select"].contains(&command.name.as_str()) {
            return Err(plan::refusal(command, "keys are being watched; run it before WATCH").into());
        }
        self.answer_named(&command.name, request).await
    }

    async fn answer_named(&mut self, name: &str, request: &Request) -> Result {
        let reply = match (name, &request.words()[1..]) {
            ("auth", [password]) => self.log_in(self.checked(b"default", password).await?).await.map(|_| OK)?,
            ("auth", [user, password]) => self.log_in(self.checked(user, password).await?).await.map(|_| OK)?,
            ("hello", _) => self.hello(request).await?,
            ("select", [database]) => {
                let database =
                    number(database).ok_or_else(|| resp::error("ERR value is not an integer or out of range"))?;
                self.log_in(Login { database, ..(*self.login).clone() }).await.map(|_| OK)?
            }
            ("reset", _) => {
                self.settle().await;
                (self.login, self.name, self.leases, self.transaction, self.subscriptions) = Default::default();
                Bytes::from_static(b"+RESET\r\n")
            }
            ("quit", _) => {
                self.reply(OK);
                return Err(Error::Closed);
            }
            ("ping", [] | [_]) if self.subscriptions.confines(&self.login) => {
                aggregate('*', &[bulk("pong"), bulk(request.word(1))])
            }
            ("ping", []) => Bytes::from_static(b"+PONG\r\n"),
            ("ping", [message]) => bulk(message),
            ("auth" | "ping", _) => return Err(wrong_arity(name).into()),
            ("client|id", _) => integer(self.id as i64),
            ("client|setname", [_, name]) => self.set_name(name).map(|()| OK)?,
            ("client|getname", _) if self.name.is_empty() => {
                Bytes::from_static(if self.login.is_resp3 { b"_\r\n" } else { b"$-1\r\n" })
            }
            ("client|getname", _) => bulk(&self.name),
            ("client|info", _) => self.describe_client(request).await?,
            _ => name.strip_prefix("cluster|").map_or(OK, |what| self.describe_cluster(what)),
        };
        self.reply(reply);
        Ok(())
    }

    /// What a server says of the shared connection, under the client's own id and name.
    async fn describe_client(&mut self, request: &Request) -> Result<Bytes> {
        let reply = self.connection(self.any_shard(), false).await?.send(&request.bytes, 0).await?;
        let (id, name) = (format!("id={}", self.id), [b"name=", &self.name[..]].concat());
        let fields = text(&reply).strip_prefix(b"txt:").unwrap_or(text(&reply)).split(|byte| *byte == b' ');
        let own = fields.map(|field| match field {
            [b'i', b'd', b'=', ..] => id.as_bytes(),
            b"name=" => &name,
            _ => field,
        });
        Ok(if resp::is_error(&reply) { reply.clone() } else { bulk(Vec::from_iter(own).join(&b' ')) })
    }

    fn set_name(&mut self, name: &[u8]) -> Result {
        if name.len() > 1024 || !name.iter().all(u8::is_ascii_graphic) {
            return Err(resp::error("ERR Client names cannot contain spaces, newlines or special characters.").into());
        }
        self.name = Bytes::copy_from_slice(name);
        Ok(())
    }

    async fn hello(&mut self, request: &Request) -> Result<Bytes> {
        let (words, mut login, mut name) = (request.words(), (*self.login).clone(), None);
        let mut options = words.get(2..).unwrap_or_default();
        while let [option, rest @ ..] = options {
            options = match (&option.to_ascii_lowercase()[..], rest) {
                (b"auth", [user, password, rest @ ..]) => {
                    login = self.checked(user, password).await?;
                    rest
                }
                (b"setname", [given, rest @ ..]) => {
                    name = Some(given);
                    rest
                }
                _ => {
                    return Err(
                        resp::error(format!("ERR Syntax error in HELLO option '{}'", option.escape_ascii())).into()
                    );
                }
            };
        }
        login.is_resp3 = match words.get(1).copied() {
            None => login.is_resp3,
            Some(version @ (b"2" | b"3")) => version == b"3",
            Some(_) => return Err(resp::error("NOPROTO unsupported protocol version").into()),
        };
        if login.user.is_empty() {
            return Err(
                resp::error("NOAUTH HELLO must be called with the client already authenticated, or with AUTH").into()
            );
        }
        name.into_iter().try_for_each(|name| self.set_name(name))?;
        let (greeting, id) = (self.log_in(login).await?, integer(self.id as i64));
        let fields = items(&greeting);
        let own = fields
            .as_chunks()
            .0
            .iter()
            .flat_map(|&[name, value]| [name, if text(name) == b"id" { &id } else { value }]);
        Ok(aggregate(greeting[0].into(), &Vec::from_iter(own)))
    }

    /// A shared connection may be from before a password was changed, so it proves nothing.
    async fn checked(&self, user: &[u8], password: &[u8]) -> Result<Login> {
        let (config, user) = (self.router.config.current(), String::from_utf8_lossy(user).into_owned());
        // Comparing digests keeps the time from showing how much of the password is right.
        let is_right =
            |known: &String| digest(&SHA256, known.as_bytes()).as_ref() == digest(&SHA256, password).as_ref();
        let password =
            (!config.given.passwords.get(&user).is_some_and(is_right)).then(|| Bytes::copy_from_slice(password));
        let login = Login { user, password, ..(*self.login).clone() };
        if login.password.is_some() {
            let (shard, config, login) = (self.layout.any(0), &config, &login);
            with_leader(&self.router, shard, |pass: Pass| async move {
                Stream::dial(config, shard, pass.leader, login).await
            })
            .await?;
        }
        Ok(login)
    }

    /// Returns a server's greeting. If that refuses the login, the session stays as it was.
    async fn log_in(&mut self, login: Login) -> Result<Bytes> {
        self.settle().await;
        self.subscriptions.close_if_unused();
        let before = (std::mem::replace(&mut self.login, Arc::new(login)), std::mem::take(&mut self.leases));
        let greeting = self.connection(self.any_shard(), false).await.map(|connection| connection.greeting.clone());
        self.settle().await;
        if greeting.is_err() {
            (self.login, self.leases) = before;
        }
        greeting
    }

    fn describe_cluster(&self, what: &str) -> Bytes {
        let (host, port) = (self.router.config.current().given.host.clone(), self.port);
        let (map, slots) = (if self.login.is_resp3 { '%' } else { '*' }, [integer(0), integer(LAST_SLOT)]);
        match what {
            "myid" => bulk(NODE),
            "nodes" => bulk(format!("{NODE} {host}:{port}@0 myself,master - 0 0 0 connected 0-{LAST_SLOT}\n")),
            "slots" => {
                let node = aggregate('*', &[bulk(host), integer(port.into()), bulk(NODE)]);
                aggregate('*', &[aggregate('*', &[&slots[..], &[node]].concat())])
            }
            "shards" => {
                let texts = ["id", NODE, "endpoint", &host, "ip", &host, "role", "master", "health", "online", "port"];
                let node = aggregate(map, &[&texts.map(bulk)[..], &[integer(port.into())]].concat());
                aggregate(
                    '*',
                    &[aggregate(map, &[bulk("slots"), aggregate('*', &slots), bulk("nodes"), aggregate('*', &[node])])],
                )
            }
            _ => bulk(
                "cluster_state:ok\r\ncluster_slots_assigned:16384\r\ncluster_slots_ok:16384\r\ncluster_known_nodes:1\r\ncluster_size:1\r\n",
            ),
        }
    }
}
