//! A client's connection up to its first statement: TLS, the host rules and the password.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use api::pooler::rules;
use bytes::{BufMut, BytesMut};
use protocol::router::ADMIN;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::config::Revision;
use super::dial::{Credential, Login, authentication};
use super::error::{Error, Report, Result, sqlstate};
use super::peers::Request;
use super::plan::KEY_SETTING;
use super::scram::{self, Challenge, Verifier};
use super::server::Settings;
use super::wire::{self, Malformed, Message, Put, Reader, opening, reply, request};
use super::{Router, socket_closed};
use crate::socket::Socket;

/// The longest message that is taken from a client who has not logged in.
const MESSAGE_LIMIT: usize = 10_000;
/// The first byte of a TLS connection.
const HANDSHAKE: u8 = 0x16;

/// A connection that has yet to log in.
pub struct Caller {
    pub socket: Socket,
    address: IpAddr,
    has_tls: bool,
    first_message: Vec<u8>,
}

/// A client who has proved who it is.
pub struct Identity {
    pub login: Arc<Login>,
    pub credential: Credential,
    pub settings: Settings,
    pub reads_followers: bool,
}

#[derive(Deserialize)]
struct Role {
    password: Option<String>,
    may_connect: bool,
}

/// Reads no further, so nothing that was sent before a TLS handshake can pass for part of the encrypted stream.
async fn first_message(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = (stream.read_u32().await? as usize).checked_sub(4).filter(|it| (4..MESSAGE_LIMIT).contains(it));
    let mut message = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
    stream.read_exact(&mut message).await.map(|_| message)
}

impl Caller {
    /// Sets TLS up, if the client asks for it.
    pub async fn greet(mut stream: TcpStream, config: &Revision) -> io::Result<Self> {
        let (address, mut first) = (stream.peer_addr()?.ip().to_canonical(), [0]);
        stream.peek(&mut first).await?;
        let mut wants_tls = first == [HANDSHAKE];
        while !wants_tls {
            let first_message = first_message(&mut stream).await?;
            match Reader(&first_message).u32() {
                Ok(opening::TLS) if config.tls.is_some() => wants_tls = true,
                Ok(opening::TLS | opening::GSS) => {}
                _ => return Ok(Self { socket: Socket::new(stream), address, has_tls: false, first_message }),
            }
            stream.write_u8(if wants_tls { b'S' } else { b'N' }).await?;
        }
        let mut stream = config.tls.as_ref().ok_or(io::ErrorKind::InvalidData)?.acceptor.accept(stream).await?;
        let first_message = first_message(&mut stream).await?;
        Ok(Self { socket: Socket::new(stream), address, has_tls: true, first_message })
    }

    pub async fn log_in(&mut self, router: &Router, config: &Revision, reads_followers: bool) -> Result<Identity> {
        let first_message = std::mem::take(&mut self.first_message);
        let mut message = Reader(&first_message);
        let (mut login, settings) = match message.u32()? {
            opening::CANCEL => {
                router.broadcast(Request::Cancel((message.u32()?, message.u32()?))).await;
                return Err(socket_closed());
            }
            opening::PEER => {
                self.socket.output.extend(router.answer_peer(message.0).await.unwrap_or_default().bytes());
                return Err(socket_closed());
            }
            version => self.read_startup(version, message)?,
        };
        // A leader that stands in for its followers refuses writes as they do.
        login.parameters.extend(reads_followers.then(|| ("default_transaction_read_only".into(), "on".into())));
        let (user, database) = (&login.user, &login.database);
        let is_admitted = (self.has_tls || config.given.stage.accepts_plain_clients())
            && rules::admit(&config.given.hba, user, database, self.address, self.has_tls);
        if !is_admitted || user == ADMIN {
            let encryption = if self.has_tls { "SSL encryption" } else { "no encryption" };
            let who = format!("host \"{}\", user \"{user}\", database \"{database}\", {encryption}", self.address);
            return Err(Report::new(sqlstate::INVALID_AUTHORIZATION, format!("no pg_hba.conf entry for {who}")).fatal());
        }
        let role = role(router, &login).await?;
        let stored = role.as_ref().and_then(|role| role.password.as_deref());
        let verifier =
            stored.and_then(|stored| config.verifiers.get(user).cloned().or_else(|| Verifier::parse(stored)));
        let verifier = verifier.unwrap_or_else(|| Verifier::decoy(user, &config.given.peer_token));
        let certificate = config.tls.as_ref().filter(|_| self.has_tls).and_then(|tls| tls.certificate_hash.as_deref());
        let Some(key) = self.challenge(verifier, certificate).await? else {
            let message = format!("password authentication failed for user \"{user}\"");
            return Err(Report::new(sqlstate::INVALID_PASSWORD, message).fatal());
        };
        // A connection in the pool may be from before the right was revoked.
        if !role.is_some_and(|role| role.may_connect) {
            return Err(
                Report::new(sqlstate::NO_PRIVILEGE, format!("permission denied for database \"{database}\"")).fatal()
            );
        }
        self.ask(authentication::OK, &[]);
        Ok(Identity { login: login.into(), credential: Credential::Key(key), settings, reads_followers })
    }

    fn read_startup(&mut self, version: u32, mut message: Reader) -> Result<(Login, Settings)> {
        if version >> 16 != 3 {
            return Err(
                Report::new(sqlstate::NOT_SUPPORTED, "the router speaks only version 3 of the protocol").fatal()
            );
        }
        let mut text = || message.string().map(|text| String::from_utf8_lossy(text).into_owned());
        let (mut login, mut settings, mut extensions) = (
            Login { user: String::new(), database: String::new(), parameters: Vec::new() },
            Settings::default(),
            Vec::new(),
        );
        while let Some(name) = Some(text()?).filter(|name| !name.is_empty()) {
            match (name.as_str(), text()?) {
                ("user", value) => login.user = value,
                ("database", value) => login.database = value,
                ("replication", value) if !["false", "off", "no", "0"].contains(&value.as_str()) => {
                    return Err(
                        Report::refusal("the router takes no replication connections", "Connect to a shard.").fatal()
                    );
                }
                // Each client may have its own, and would then share no connection.
                ("application_name" | KEY_SETTING, value) => _ = Arc::make_mut(&mut settings).insert(name, value),
                ("options", value) => {
                    // The router has to know the key, which may come as `-c name=value` or `--name=value`.
                    let key = value.split_whitespace().find_map(|it| it.split_once(KEY_SETTING)?.1.strip_prefix('='));
                    Arc::make_mut(&mut settings).extend(key.map(|key| (KEY_SETTING.into(), key.into())));
                    login.parameters.push((name, value));
                }
                _ if name.starts_with("_pq_.") => extensions.push(name),
                (_, value) => login.parameters.push((name, value)),
            }
        }
        if login.database.is_empty() {
            login.database = login.user.clone();
        }
        if version != opening::VERSION_3 || !extensions.is_empty() {
            wire::put(&mut self.socket.output, reply::NEGOTIATE_VERSION, |body| {
                body.put_u32(opening::VERSION_3);
                body.put_u32(extensions.len() as u32);
                extensions.iter().for_each(|name| body.put_string(name));
            });
        }
        Ok((login, settings))
    }

    fn ask(&mut self, kind: u32, data: &[u8]) {
        wire::put(&mut self.socket.output, reply::AUTHENTICATION, |body| {
            body.put_u32(kind);
            body.put_slice(data);
        });
    }

    async fn answer(&mut self) -> Result<Message> {
        loop {
            match Message::take(&mut self.socket.input, MESSAGE_LIMIT)? {
                Some(message) if message.tag() == request::PASSWORD => return Ok(message),
                Some(_) => return Err(Malformed::Format.into()),
                None => self.socket.exchange().await?,
            }
        }
    }

    async fn challenge(&mut self, verifier: Verifier, certificate: Option<&[u8]>) -> Result<Option<scram::ClientKey>> {
        let mut mechanisms = BytesMut::new();
        let offered = certificate.map(|_| scram::BOUND_MECHANISM).into_iter().chain([scram::MECHANISM, ""]);
        offered.for_each(|name| mechanisms.put_string(name));
        self.ask(authentication::SASL, &mechanisms);
        let first = self.answer().await?;
        let mut first = first.reader();
        let [mechanism, first] = [first.string()?, first.value()?.unwrap_or_default()].map(String::from_utf8_lossy);
        let challenge = Challenge::new(verifier, &mechanism, &first, certificate).ok_or(Malformed::Format)?;
        self.ask(authentication::SASL_CONTINUE, challenge.server_first.as_bytes());
        let verified = challenge.verify(&String::from_utf8_lossy(self.answer().await?.body()));
        Ok(verified.map(|(key, last)| {
            self.ask(authentication::SASL_FINAL, last.as_bytes());
            key
        }))
    }
}

async fn role(router: &Router, login: &Login) -> Result<Option<Role>> {
    let mut retries = 0..3;
    loop {
        let (layout, values) = (router.layout()?, [login.user.as_str(), &login.database]);
        match router.config.query(layout.any(0), "postgres", include_str!("sql/role.sql"), &values).await {
            Err(Error::Moved | Error::Fatal(_)) if retries.next().is_some() => {}
            outcome => return outcome?.json(),
        }
    }
}
