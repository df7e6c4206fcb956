//! Opens a connection to a shard, and logs in.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::error::{Error, Report, Result, sqlstate};
use super::plan::KEY_SETTING;
use super::scram::{self, ClientKey};
use super::server::{Backend, Server};
use super::wire::{self, Message, Put, opening, reply, request};
use crate::socket::{self, Socket};

/// The kinds of `AUTHENTICATION` message.
pub mod authentication {
    pub const OK: u32 = 0;
    pub const CLEARTEXT: u32 = 3;
    pub const MD5: u32 = 5;
    pub const SASL: u32 = 10;
    pub const SASL_CONTINUE: u32 = 11;
    pub const SASL_FINAL: u32 = 12;
}

/// What a connection is opened with. Clients share connections only if all of it is equal.
#[derive(PartialEq, Eq, Hash)]
pub struct Login {
    pub user: String,
    pub database: String,
    pub parameters: Vec<(String, String)>,
}

#[derive(Clone)]
pub enum Credential {
    Password(String),
    Key(ClientKey),
}

pub struct Destination<'a> {
    pub shard: &'a str,
    pub address: SocketAddr,
    /// With the name to verify.
    pub tls: Option<(&'a TlsConnector, &'a str)>,
}

enum Scram {
    Password(ScramSha256),
    Key(scram::Response),
}

/// With the connection comes a second handle on its socket, with which it can be cut off.
pub async fn dial(
    to: &Destination<'_>,
    login: &Login,
    credential: &Credential,
) -> Result<(Server, Arc<std::net::TcpStream>)> {
    let (mut stream, handle) = socket::connect(to.address).await?;
    let mut socket = match to.tls {
        None => Socket::new(stream),
        Some((connector, name)) => {
            stream.write_all(&untagged(|body| body.put_u32(opening::TLS))).await?;
            if stream.read_u8().await? != b'S' {
                return Err(io::Error::other("the server does not take TLS").into());
            }
            Socket::new(connector.connect(name.to_owned().try_into().map_err(io::Error::other)?, stream).await?)
        }
    };
    wire::put_untagged(&mut socket.output, |body| {
        body.put_u32(opening::VERSION_3);
        // Defining the key's setting lets `SHOW` read it at any time.
        let own = [("user", &login.user), ("database", &login.database), (KEY_SETTING, &String::new())];
        for (name, value) in own.into_iter().chain(login.parameters.iter().map(|(name, value)| (name.as_str(), value)))
        {
            body.put_string(name);
            body.put_string(value);
        }
        body.put_u8(0);
    });
    let (mut scram, mut parameters, mut key) = (None, Vec::new(), (0, 0));
    loop {
        let Some(message) = Message::take(&mut socket.input, wire::SERVER_LIMIT)? else {
            socket.exchange().await?;
            continue;
        };
        let mut body = message.reader();
        match message.tag() {
            reply::ERROR => return Err(Error::Fatal(message)),
            reply::PARAMETER_STATUS => parameters.push(message.detached()),
            reply::BACKEND_KEY => key = (body.u32()?, body.u32()?),
            reply::AUTHENTICATION => {
                answer(body.u32()?, body.0, login, credential, &mut scram, &mut socket.output)
                    .ok_or_else(|| refused(to, login))?;
            }
            reply::READY => break,
            _ => {}
        }
    }
    let backend =
        Backend { shard: to.shard.into(), address: to.address, pid: key.0, secret: key.1, is_cancelled: false.into() };
    Ok((Server::new(socket, backend, parameters), handle))
}

pub fn untagged(body: impl FnOnce(&mut BytesMut)) -> BytesMut {
    let mut message = BytesMut::new();
    wire::put_untagged(&mut message, body);
    message
}

fn refused(to: &Destination, login: &Login) -> Error {
    let message = format!("the router cannot log in to shard {} as {}", to.shard, login.user);
    Report::new(sqlstate::INVALID_PASSWORD, message)
        .with_hint("Connect again. If that fails, set the role's password through the router, so that every shard has the same.")
        .fatal()
}

fn answer(
    kind: u32,
    data: &[u8],
    login: &Login,
    credential: &Credential,
    scram: &mut Option<Scram>,
    output: &mut BytesMut,
) -> Option<()> {
    let mut send = |body: &dyn Fn(&mut BytesMut)| wire::put(output, request::PASSWORD, body);
    match (kind, credential, scram.as_mut()) {
        // A server that has begun SCRAM has to prove itself first.
        (authentication::OK, _, None) => {}
        (authentication::CLEARTEXT, Credential::Password(password), None) => send(&|body| body.put_string(password)),
        (authentication::MD5, Credential::Password(password), None) => {
            let hash = md5_hash(login.user.as_bytes(), password.as_bytes(), data.try_into().ok()?);
            send(&|body| body.put_string(&hash));
        }
        (authentication::SASL, _, None) => {
            let (first, state) = match credential {
                Credential::Password(password) => {
                    let state = ScramSha256::new(password.as_bytes(), ChannelBinding::unsupported());
                    (state.message().to_vec(), Scram::Password(state))
                }
                Credential::Key(key) => {
                    scram::Response::new(key).map(|state| (state.first().into(), Scram::Key(state)))?
                }
            };
            send(&|body| {
                body.put_string(scram::MECHANISM);
                body.put_value(Some(&first));
            });
            *scram = Some(state);
        }
        (authentication::SASL_CONTINUE, _, Some(state)) => {
            let last = match state {
                Scram::Password(state) => state.update(data).ok().map(|()| state.message().to_vec())?,
                Scram::Key(state) => state.last(str::from_utf8(data).ok()?)?.into(),
            };
            send(&|body| body.put_slice(&last));
        }
        (authentication::SASL_FINAL, _, Some(_)) => match scram.take()? {
            Scram::Password(mut state) => state.finish(data).ok()?,
            Scram::Key(state) => state.accepts(data).then_some(())?,
        },
        _ => return None,
    }
    Some(())
}

/// Returns once the server has acted on the request.
pub async fn cancel(backend: &Backend) -> io::Result<()> {
    let mut stream = TcpStream::connect(backend.address).await?;
    let request =
        untagged(|body| [opening::CANCEL, backend.pid, backend.secret].into_iter().for_each(|it| body.put_u32(it)));
    stream.write_all(&request).await?;
    stream.read(&mut [0]).await.map(drop)
}
