//! Asks the server for a snapshot, as a replica would.
//!
//! `valkey-cli --rdb` does not say which version it is, so the server sends it the oldest format, and fails on data
//! that this format cannot hold.

use std::io;

use agent::{During, Error, Result};
use bytes::{Bytes, BytesMut};
use futures::{Stream, stream};
use protocol::pod_layout::RUN_DIRECTORY;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::valkey::{connect, parse_info};

const CHUNK: usize = 256 << 10;

struct Connection(BufReader<UnixStream>);

impl Connection {
    /// The answer's line. The inner error is the server's refusal.
    async fn ask(&mut self, words: &[&str]) -> Result<Result<String>> {
        self.0.write_all(&redis::Cmd::new().arg(words).get_packed_command()).await.during(words[0])?;
        let mut line = String::new();
        // The server sends empty lines while it prepares a snapshot.
        while line.trim().is_empty() {
            if self.0.read_line(&mut line).await.during(words[0])? == 0 {
                return Err(Error::Failed(format!("{}: the server closed the connection", words[0])));
            }
        }
        let line = line.trim();
        Ok(line.strip_prefix('-').map_or(Ok(line.into()), |refusal| Err(refusal).during(words[0])))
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

/// The bytes of an RDB file. If they are incomplete, the last item is an error.
pub async fn snapshot(password: &str) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>> {
    let info: String =
        redis::cmd("INFO").arg("server").query_async(&mut connect(password).await?).await.during("INFO")?;
    let socket = UnixStream::connect(format!("{RUN_DIRECTORY}/valkey.sock")).await.during("connecting")?;
    let mut connection = Connection(BufReader::new(socket));
    connection.ask(&["AUTH", password]).await??;
    connection.ask(&["REPLCONF", "capa", "eof", "rdb-only", "1"]).await??;
    if let Some(version) = parse_info(&info).get("valkey_version") {
        // A server that refuses this has only one format.
        drop(connection.ask(&["REPLCONF", "version", version]).await?);
    }
    let header = connection.ask(&["SYNC"]).await??;
    let end = match header.strip_prefix("$EOF:") {
        Some(mark) => End::Mark(mark.into()),
        None => End::After(header.trim_start_matches('$').parse().during("reading the snapshot's length")?),
    };
    Ok(stream::try_unfold(SnapshotStream { connection, end, held: BytesMut::new() }, async |mut transfer| {
        Ok(transfer.next().await?.map(|bytes| (bytes, transfer)))
    }))
}
