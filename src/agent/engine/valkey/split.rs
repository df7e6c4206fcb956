//! Splitting Valkey's keys: the check before, and the trim after.

use std::collections::BTreeMap;

use redis::aio::MultiplexedConnection;

use super::connect;
use crate::{
    agent::{
        During, Error, Result,
        duty::{Percent, throttled},
        engine::unsupported,
    },
    api::{key_range::KeyRange, shard_map::KeyFunction, split::Duty},
};

const KEYS_AT_ONCE: u64 = 1000;

fn is_in(range: &KeyRange, key: &[u8]) -> bool {
    range.contains(KeyFunction::Sha256HashTag.id(key).as_str())
}

pub async fn work_on(password: String, duty: Duty, percent: Percent) -> Result {
    if matches!(&duty, Duty::Check { range, .. } if range.is_full()) {
        return Ok(());
    }
    let mut connection = connect(&password).await?;
    let databases = databases(&mut connection).await?;
    let (all, mut seen) = (databases.values().sum(), 0);
    for database in databases.into_keys() {
        redis::cmd("SELECT").arg(database).exec_async(&mut connection).await.during("SELECT")?;
        let mut cursor = 0;
        loop {
            let batch = async {
                let scan = redis::cmd("SCAN").arg(cursor).arg("COUNT").arg(KEYS_AT_ONCE).clone();
                let (next, keys): (u64, Vec<Vec<u8>>) = scan.query_async(&mut connection).await.during("SCAN")?;
                seen += keys.len() as u64;
                handle(&duty, keys, &mut connection).await.map(|()| next)
            };
            cursor = throttled(batch).await?;
            percent.set(seen, all);
            if cursor == 0 {
                break;
            }
        }
    }
    Ok(())
}

/// Those that have keys, and how many each has.
async fn databases(connection: &mut MultiplexedConnection) -> Result<BTreeMap<u64, u64>> {
    let info: String = redis::cmd("INFO").arg("keyspace").query_async(connection).await.during("INFO")?;
    let parse = |line: &str| {
        let (database, rest) = line.strip_prefix("db")?.split_once(":keys=")?;
        Some((database.parse().ok()?, rest.split(',').next()?.parse().ok()?))
    };
    Ok(info.lines().filter_map(parse).collect())
}

async fn handle(duty: &Duty, mut keys: Vec<Vec<u8>>, connection: &mut MultiplexedConnection) -> Result {
    match duty {
        Duty::Check { range, .. } if keys.iter().all(|key| is_in(range, key)) => Ok(()),
        Duty::Check { range, .. } => Err(Error(format!("it has keys outside {range}; move them to their shard"))),
        Duty::Analyze => unsupported(),
        Duty::Trim(trim) => {
            keys.retain(|key| !is_in(&trim.keep, key) && is_in(&trim.within, key));
            if keys.is_empty() {
                return Ok(());
            }
            redis::cmd("UNLINK").arg(keys).exec_async(connection).await.during("UNLINK")
        }
    }
}
