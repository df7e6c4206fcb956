//! Replays a journal by playing the server's leader. A replica lets no key expire meanwhile, and drops a command or a
//! transaction that is cut short.

use std::collections::BTreeMap;
use std::io;

use agent::{During, Error};
use backup::format::journal::Entry;
use backup::store::Result;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::{TcpListener, TcpStream};

use crate::valkey::{Valkey, is, number};

const FAILED: &str = "replaying the journal";
/// The store may be away for minutes.
const SETTINGS: [(&str, &str); 2] = [("repl-timeout", "3600"), ("tls-replication", "no")];

impl Valkey {
    /// The server has started from the snapshot that was taken at `from`.
    pub(super) async fn replay(&mut self, from: u64, mut entries: BoxStream<'static, Result<Entry>>) -> Result {
        let before = self.set(SETTINGS.map(|(name, value)| (name.into(), value.into())).into()).await?;
        let listener = TcpListener::bind("127.0.0.1:0").await.during(FAILED)?;
        let port = listener.local_addr().during(FAILED)?.port();
        self.command(&["REPLICAOF", "127.0.0.1", &port.to_string()]).await?;
        let (acks, link) = accept(listener, from).await.during(FAILED)?.into_split();
        let acks = tokio::spawn(async { tokio::io::copy(&mut { acks }, &mut tokio::io::sink()).await });

        let (mut link, mut end) = (BufWriter::new(link), from);
        while let Some(entry) = entries.try_next().await? {
            link.write_all(&entry.content).await.during(FAILED)?;
            end = entry.range.end;
        }
        link.flush().await.during(FAILED)?;
        self.wait_until(|info| number(info, "slave_read_repl_offset") >= end || acks.is_finished()).await?;
        if acks.is_finished() {
            return Err(Error::Failed(format!("{FAILED}: the server broke it off; its log says why")).into());
        }
        drop(link);
        self.wait_until(|info| is(info, "master_link_status", "down")).await?;
        self.detach().await?;
        self.set(before).await?;
        Ok(())
    }

    /// Returns the earlier values. Settings that this server lacks are left out.
    async fn set(&mut self, settings: BTreeMap<String, String>) -> agent::Result<BTreeMap<String, String>> {
        let names = settings.keys().map(String::as_str);
        let before: BTreeMap<String, String> =
            self.query(&Vec::from_iter(["CONFIG", "GET"].into_iter().chain(names))).await?;
        for (name, value) in settings.iter().filter(|(name, _)| before.contains_key(*name)) {
            self.command(&["CONFIG", "SET", name, value]).await?;
        }
        Ok(before)
    }
}

/// Answers the replica's handshake, which has to ask for the stream after `from`.
async fn accept(listener: TcpListener, from: u64) -> io::Result<TcpStream> {
    let mut replica = BufReader::new(listener.accept().await?.0);
    loop {
        let count: usize = line(&mut replica).await?.trim_start_matches('*').parse().map_err(io::Error::other)?;
        let mut words = Vec::new();
        for _ in 0..count {
            let _length = line(&mut replica).await?;
            words.push(line(&mut replica).await?);
        }
        match &words[..] {
            [command, _, offset] if command == "PSYNC" && *offset == (from + 1).to_string() => break,
            [command, ..] if command == "PSYNC" => return Err(io::Error::other("it does not fit the snapshot")),
            _ => replica.write_all(b"+OK\r\n").await?,
        }
    }
    replica.write_all(b"+CONTINUE\r\n").await?;
    Ok(replica.into_inner())
}

async fn line(replica: &mut BufReader<TcpStream>) -> io::Result<String> {
    replica.lines().next_line().await?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}
