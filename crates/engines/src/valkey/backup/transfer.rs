//! Asks the server for a snapshot, as a replica would.
//!
//! `valkey-cli --rdb` does not say which version it is, so the server sends it the oldest format, and fails on data
//! that this format cannot hold.

use std::io;

use agent::{During, Error, Result};
use backup::format::journal::Position;
use bytes::{Bytes, BytesMut};
use futures::{Stream, stream};
use protocol::pod_layout::RUN_DIRECTORY;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::valkey::{connect, parse_info};

const CHUNK: usize = 256 << 10;

pub struct Connection(pub BufReader<UnixStream>);

impl Connection {
    pub async fn open(password: &str) -> Result<Self> {
        let socket = UnixStream::connect(format!("{RUN_DIRECTORY}/valkey.sock")).await.during("connecting")?;
        let mut connection = Self(BufReader::with_capacity(CHUNK, socket));
        connection.ask(&["AUTH", password]).await??;
        Ok(connection)
    }

    pub async fn send(&mut self, words: &[&str]) -> Result {
        self.0.write_all(&redis::Cmd::new().arg(words).get_packed_command()).await.during(words[0])
    }

    /// The answer's line. The inner error is the server's refusal.
    pub async fn ask(&mut self, words: &[&str]) -> Result<Result<String>> {
        self.send(words).await?;
        self.line(words[0]).await
    }

    async fn line(&mut self, command: &str) -> Result<Result<String>> {
        let mut line = String::new();
        // The server sends empty lines while it prepares a snapshot.
        while line.trim().is_empty() {
            if self.0.read_line(&mut line).await.during(command)? == 0 {
                return Err(Error::Failed(format!("{command}: the server closed the connection")));
            }
        }
        let line = line.trim();
        Ok(line.strip_prefix('-').map_or(Ok(line.into()), |refusal| Err(refusal).during(command)))
    }
}

/// How the snapshot's end is known.
enum End {
    /// It comes from a file, of which this much is left.
    After(usize),
    /// It is sent as it is made, and followed by these bytes.
    Mark(Vec<u8>),
}

struct SnapshotStream {
    connection: Connection,
    end: End,
    /// What has been read and not passed on, since it may begin the mark.
    held: BytesMut,
}

impl SnapshotStream {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        match &self.end {
            End::After(0) => return Ok(None),
            End::Mark(mark) if self.held == mark[..] => return Ok(None),
            End::After(_) | End::Mark(_) => {}
        }
        self.held.reserve(CHUNK);
        if self.connection.0.read_buf(&mut self.held).await? == 0 {
            return Err(io::Error::other("the server broke the snapshot off; its log says why"));
        }
        let length = match &mut self.end {
            End::After(left) => {
                let length = self.held.len().min(*left);
                *left -= length;
                length
            }
            End::Mark(mark) => self.held.len().saturating_sub(mark.len()),
        };
        Ok(Some(self.held.split_to(length).freeze()))
    }
}

#[derive(PartialEq)]
pub enum Contents {
    Everything,
    Nothing,
}

/// An RDB file's place in the replication stream, and its bytes. If those are incomplete, the last item is an error.
pub async fn snapshot(
    password: &str,
    contents: Contents,
) -> Result<(Position, impl Stream<Item = io::Result<Bytes>> + use<>)> {
    let info: String =
        redis::cmd("INFO").arg("server").query_async(&mut connect(password).await?).await.during("INFO")?;
    let mut connection = Connection::open(password).await?;
    connection.ask(&["REPLCONF", "capa", "eof", "rdb-only", "1"]).await??;
    if contents == Contents::Nothing {
        connection.ask(&["REPLCONF", "rdb-filter-only", ""]).await??;
    }
    if let Some(version) = parse_info(&info).get("valkey_version") {
        // A server that refuses this has only one format.
        drop(connection.ask(&["REPLCONF", "version", version]).await?);
    }
    let answer = connection.ask(&["PSYNC", "?", "-1"]).await??;
    let (history, offset) = answer.trim_start_matches("+FULLRESYNC ").split_once(' ').unwrap_or_default();
    let position =
        Position { history: history.into(), offset: offset.parse().during("reading the snapshot's offset")? };
    let header = connection.line("PSYNC").await??;
    let end = match header.strip_prefix("$EOF:") {
        Some(mark) => End::Mark(mark.into()),
        None => End::After(header.trim_start_matches('$').parse().during("reading the snapshot's length")?),
    };
    let bytes = stream::try_unfold(SnapshotStream { connection, end, held: BytesMut::new() }, async |mut transfer| {
        Ok(transfer.next().await?.map(|bytes| (bytes, transfer)))
    });
    Ok((position, bytes))
}
