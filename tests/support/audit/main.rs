//! A client that writes numbered keys, remembers each acknowledgement, and can later say which of them are missing.

mod routing;
mod session;
mod tls;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use clap::Parser;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::timeout;

use self::routing::ShardMap;
use self::session::{Result, Session};

/// A writer that a crashed test leaves behind stops by itself.
const LIFETIME: Duration = Duration::from_secs(2 * 3600);

#[derive(Parser)]
pub struct Options {
    #[arg(long)]
    engine: String,
    /// Tells this writer's keys from others'
    #[arg(long)]
    writer: String,
    /// Write to this address instead of the leader Service
    #[arg(long)]
    pinned_to: Option<String>,
    /// Spread the keys over tenants, and write each to its shard in this file
    #[arg(long, conflicts_with = "pinned_to")]
    shard_map: Option<String>,
    /// How long a connection or a write may take
    #[arg(long)]
    timeout_ms: u64,
    /// The pause between writes
    #[arg(long, default_value_t = 50)]
    pace_ms: u64,
    /// Heavy mode: a second session overwrites this many KiB a second, so the log grows fast and the data does not
    #[arg(long, conflicts_with = "write")]
    heavy_kib: Option<u64>,
    /// For an engine that is not built in: a script that writes `$key` and prints which server took it
    #[arg(long, requires = "read")]
    write: Option<String>,
    /// And one that prints every key of `$writer`
    #[arg(long)]
    read: Option<String>,
    #[arg(long, env = "database")]
    database: String,
    #[arg(long, env = "host")]
    host: String,
    #[arg(long, env = "username")]
    username: String,
    #[arg(long, env = "password")]
    password: String,
}

/// An acknowledged write; times are milliseconds of the one clock that all sandbox nodes share.
struct Ack {
    key: u64,
    server: String,
    began: u128,
    acked: u128,
}

struct Writer {
    options: Options,
    acks: Mutex<Vec<Ack>>,
    /// The shard map, and when it was first read.
    map: Mutex<Option<(ShardMap, u128)>>,
}

fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis()
}

impl Writer {
    /// The name to write a key under, and the host to write it to.
    async fn route(&self, key: u64) -> Result<(String, String)> {
        let options = &self.options;
        let Some(path) = &options.shard_map else {
            return Ok((options.writer.clone(), options.pinned_to.as_ref().unwrap_or(&options.host).clone()));
        };
        let (map, tenant) = (ShardMap::read(path)?, routing::tenant_of(key));
        let host = map.leader_for(&tenant)?.to_owned();
        let mut known = self.map.lock().await;
        if known.as_ref().is_none_or(|(known, _)| *known != map) {
            *known = Some((map, now()));
        }
        Ok((tenant, host))
    }

    async fn write_until_error(&self, key: &mut u64) -> Result<()> {
        let options = &self.options;
        let limit = Duration::from_millis(options.timeout_ms);
        let mut sessions = HashMap::new();
        loop {
            let (name, host) = self.route(*key + 1).await?;
            let session = match sessions.entry(host.clone()) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(slot) => slot.insert(timeout(limit, Session::open(options, &host)).await??),
            };
            *key += 1;
            let began = now();
            let server = timeout(limit, session.write(&name, *key)).await??;
            self.acks.lock().await.push(Ack { key: *key, server, began, acked: now() });
            tokio::time::sleep(Duration::from_millis(self.options.pace_ms)).await;
        }
    }

    async fn write(&self) {
        let (mut key, mut last) = (0, String::new());
        loop {
            if let Err(error) = self.write_until_error(&mut key).await
                && error.to_string() != last
            {
                last = error.to_string();
                println!("{} {error:?}", now());
            }
            tokio::time::sleep(Duration::from_millis(self.options.pace_ms)).await;
        }
    }

    async fn churn(&self, kib: u64) {
        const ROUNDS: u64 = 5;
        let (mut session, mut pace) = (None, tokio::time::interval(Duration::from_millis(1000 / ROUNDS)));
        pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        for round in 0.. {
            pace.tick().await;
            let write = async {
                let mut open = match session.take() {
                    Some(open) => open,
                    None => Session::open(&self.options, &self.options.host).await?,
                };
                open.overwrite(round, kib.div_ceil(ROUNDS)).await.map(|()| open)
            };
            // The audited session reports whatever is wrong.
            session = timeout(Duration::from_secs(10), write).await.ok().and_then(Result::ok);
        }
    }

    /// Every pause between acknowledgements, and each stretch of them from one server.
    async fn report(&self) -> Value {
        let acks = self.acks.lock().await;
        let gaps = acks
            .windows(2)
            .map(|pair| (pair[0].acked, pair[1].acked - pair[0].acked))
            .filter(|(_, gap)| *gap > 3 * u128::from(self.options.pace_ms));
        let stretches = acks.chunk_by(|a, b| a.server == b.server).filter_map(|stretch| {
            let (first, last) = (stretch.first()?, stretch.last()?);
            Some(json!({"server": first.server, "firstAcked": first.acked, "lastBegan": last.began}))
        });
        let silent_ms = acks.last().map(|last| now().saturating_sub(last.acked));
        let map_since = self.map.lock().await.as_ref().map(|(_, since)| *since);
        json!({"mapSince": map_since, "acked": acks.len(), "silentMs": silent_ms, "gaps": gaps.collect::<Vec<_>>(), "stretches": stretches.collect::<Value>()})
    }

    async fn audit(&self) -> Result<Value> {
        let acked: Vec<u64> = self.acks.lock().await.iter().map(|ack| ack.key).collect();
        let (stored, misplaced) = match &self.options.shard_map {
            Some(path) => self.read_shards(&ShardMap::read(path)?).await?,
            None => (Session::open(&self.options, &self.options.host).await?.read(&self.options.writer).await?, 0),
        };
        let missing: Vec<&u64> = acked.iter().filter(|key| !stored.contains(key)).collect();
        Ok(json!({"acked": acked.len(), "missing": missing, "misplaced": misplaced}))
    }

    /// The keys that are on their own shard, and how many are on another.
    async fn read_shards(&self, map: &ShardMap) -> Result<(BTreeSet<u64>, usize)> {
        let (mut stored, mut misplaced) = (BTreeSet::new(), 0);
        for shard in &map.shards {
            let mut session = Session::open(&self.options, &shard.leader).await?;
            for tenant in routing::tenants() {
                let keys = session.read(&tenant).await?;
                if map.leader_for(&tenant)? == shard.leader {
                    stored.extend(keys);
                } else {
                    misplaced += keys.len();
                }
            }
        }
        Ok((stored, misplaced))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // From an init container, so that it can run where the engine's own client is.
    if let [_, verb, target] = &std::env::args().collect::<Vec<_>>()[..]
        && verb == "install"
    {
        return Ok(std::fs::copy(std::env::current_exe()?, target).map(drop)?);
    }
    let writer = Arc::new(Writer { options: Options::parse(), acks: Mutex::default(), map: Mutex::default() });
    let report = async |State(writer): State<Arc<Writer>>| Json(writer.report().await);
    let audit = async |State(writer): State<Arc<Writer>>| {
        Json(writer.audit().await.unwrap_or_else(|error| json!({"error": error.to_string()})))
    };
    let stored = async |State(writer): State<Arc<Writer>>, Path(name): Path<String>| {
        let read = async { Session::open(&writer.options, &writer.options.host).await?.read(&name).await };
        Json(read.await.ok().map(|keys| keys.len()))
    };
    let routes = Router::new()
        .route("/stored/{writer}", get(stored))
        .route("/report", get(report))
        .route("/audit", get(audit))
        .with_state(writer.clone());
    tokio::spawn(axum::serve(tokio::net::TcpListener::bind("[::]:8000").await?, routes).into_future());
    if let Some(kib) = writer.options.heavy_kib {
        let writer = writer.clone();
        tokio::spawn(async move { writer.churn(kib).await });
    }
    timeout(LIFETIME, writer.write()).await.or(Ok(()))
}
