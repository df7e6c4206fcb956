//! Splitting Valkey's keys: the check before, and the preview.

use std::collections::BTreeMap;

use agent::driver::work::{Percent, throttled};
use agent::{During, Error, Result};
use protocol::shard_map::KeyFunction;
use protocol::split_preview::{Blocker, Proposal, Size, SplitPreview, TablePreview};
use protocol::{KeyRange, MaintenanceTask};
use redis::aio::MultiplexedConnection;

use super::connect;
use super::trim::Tracking;

const KEYS_AT_ONCE: u64 = 1000;

pub type Key = Vec<u8>;

pub fn is_in(range: &KeyRange, key: &[u8]) -> bool {
    range.contains(KeyFunction::Sha256HashTag.id(key).as_str())
}

fn keys_outside(range: &KeyRange) -> String {
    format!("it has keys outside {range}; move them to their shard")
}

/// `tracking` has begun at the cut-over.
pub async fn work_on(password: String, task: MaintenanceTask, tracking: Option<Tracking>, percent: Percent) -> Result {
    match (task, tracking) {
        (MaintenanceTask::Check { range, .. }, _) if range.is_full() => Ok(()),
        (MaintenanceTask::Check { range, .. }, _) => {
            check(Scan::begin(connect(&password).await?, percent).await?, &range).await
        }
        (MaintenanceTask::Trim(order), Some(tracking)) => tracking.trim(&order, percent).await,
        (MaintenanceTask::Trim(order), None) => {
            Tracking::begin(&password, order.clone()).await?.trim(&order, percent).await
        }
        (MaintenanceTask::Shrink(_) | MaintenanceTask::Analyze, _) => Err(Error::Unsupported),
    }
}

async fn check(mut scan: Scan, range: &KeyRange) -> Result {
    while let Some((_, keys)) = throttled(scan.next()).await? {
        if !keys.iter().all(|key| is_in(range, key)) {
            return Err(Error::Failed(keys_outside(range)));
        }
    }
    Ok(())
}

/// Each of the server's numbered databases counts as a table, and each key as a row.
pub async fn preview(password: &str, Proposal { range, children, .. }: &Proposal) -> Result<SplitPreview> {
    let mut scan = Scan::begin(connect(password).await?, Percent::default()).await?;
    let (mut databases, mut has_strays) = (BTreeMap::<u64, BTreeMap<KeyRange, Size>>::new(), false);
    while let Some((database, keys)) = throttled(scan.next()).await? {
        let mut usage = redis::pipe();
        keys.iter().for_each(|key| _ = usage.cmd("MEMORY").arg("USAGE").arg(key));
        let usage: Vec<Option<u64>> = match keys.is_empty() {
            true => Vec::new(),
            false => usage.query_async(&mut scan.connection).await.during("MEMORY USAGE")?,
        };
        let empty = || children.iter().map(|child| (child.clone(), Size::default())).collect();
        let sizes = databases.entry(database).or_insert_with(empty);
        for (key, bytes) in keys.iter().zip(usage) {
            let id = KeyFunction::Sha256HashTag.id(key);
            match sizes.iter_mut().find(|(child, _)| child.contains(id.as_str())) {
                Some((_, size)) => *size += Size { rows: 1, bytes: bytes.unwrap_or(0) },
                None => has_strays = true,
            }
        }
    }
    let table = |(database, sizes): (u64, _)| TablePreview {
        database: database.to_string(),
        name: "keys".into(),
        key: Some("hash tag or name".into()),
        sizes,
        checksum: None,
    };
    let blockers = Vec::from_iter(has_strays.then(|| Blocker::new(keys_outside(range))));
    Ok(SplitPreview { tables: databases.into_iter().map(table).collect(), blockers, bytes: 0 })
}

/// A walk through the keys of every database.
pub struct Scan {
    /// It has the database of the last batch selected.
    connection: MultiplexedConnection,
    /// The databases that are left, the present one last.
    databases: Vec<u64>,
    cursor: u64,
    percent: Percent,
    seen: u64,
    all: u64,
}

impl Scan {
    pub async fn begin(mut connection: MultiplexedConnection, percent: Percent) -> Result<Self> {
        let info: String = redis::cmd("INFO").arg("keyspace").query_async(&mut connection).await.during("INFO")?;
        let parse = |line: &str| -> Option<(u64, u64)> {
            let (database, rest) = line.strip_prefix("db")?.split_once(":keys=")?;
            Some((database.parse().ok()?, rest.split(',').next()?.parse().ok()?))
        };
        let (databases, counts): (Vec<u64>, Vec<u64>) = info.lines().filter_map(parse).unzip();
        Ok(Self { connection, databases, cursor: 0, percent, seen: 0, all: counts.iter().sum() })
    }

    /// Some more keys, and their database.
    pub async fn next(&mut self) -> Result<Option<(u64, Vec<Key>)>> {
        let Some(&database) = self.databases.last() else { return Ok(None) };
        if self.cursor == 0 {
            redis::cmd("SELECT").arg(database).exec_async(&mut self.connection).await.during("SELECT")?;
        }
        let scan = redis::cmd("SCAN").arg(self.cursor).arg("COUNT").arg(KEYS_AT_ONCE).clone();
        let (cursor, keys): (u64, Vec<Key>) = scan.query_async(&mut self.connection).await.during("SCAN")?;
        (self.cursor, self.seen) = (cursor, self.seen + keys.len() as u64);
        self.percent.set(self.seen, self.all);
        self.databases.pop_if(|_| cursor == 0);
        Ok(Some((database, keys)))
    }
}
