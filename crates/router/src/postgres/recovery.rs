//! Finishes the [commits across shards](crate::two_phase) that a router has left half done.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use postgres_protocol::escape::escape_literal;
use protocol::router::TRANSACTION_PREFIX;
use serde::Deserialize;

use super::error::{Error, Result};
use super::{Layout, Router, Shard};
use crate::gate::Priority;
use crate::lock;
use crate::topology::KeyId;
use crate::two_phase::{Clock, DECISION_AGE, ORPHAN_AGE};

/// A shard's [`Clock`].
pub const READ_CLOCK: &str = "SELECT CAST(EXTRACT(epoch FROM pg_catalog.clock_timestamp()) * 1000000 AS bigint)";
/// A shard that does not answer must not hold up the recovery of the others.
const ROUND_LIMIT: Duration = Duration::from_secs(3);
const UNKNOWN_PREPARED: &str = "42704";

/// A transaction's id. It names the coordinator by a key, since that shard may be split later.
pub struct Gid(pub String);

#[derive(Deserialize)]
struct Prepared {
    gid: String,
    database: String,
    owner: String,
}

impl Gid {
    pub fn new(coordinator: &Shard) -> Option<Self> {
        Some(Self(format!("{TRANSACTION_PREFIX}{:016x}:{}", coordinator.start, hex::encode(runtime::random(16)?))))
    }

    fn coordinator(&self) -> Option<KeyId> {
        KeyId::from_str_radix(self.0.strip_prefix(TRANSACTION_PREFIX)?.split_once(':')?.0, 16).ok()
    }

    pub fn finish(&self, commits: bool) -> String {
        format!("{} PREPARED {}", if commits { "COMMIT" } else { "ROLLBACK" }, escape_literal(&self.0))
    }

    pub fn decide(&self) -> String {
        format!("INSERT INTO shardwright_router.decisions (gid) VALUES ({})", escape_literal(&self.0))
    }
}

pub fn wait_until(clock: Clock) -> String {
    format!("SELECT pg_catalog.pg_sleep({clock} / 1e6 - EXTRACT(epoch FROM pg_catalog.clock_timestamp()))")
}

async fn prepared(router: &Router, shard: &Arc<Shard>, age: Duration) -> Result<Vec<Prepared>> {
    let age = &age.as_secs().to_string();
    router
        .config
        .query_at(Priority::Recovery, shard, "postgres", include_str!("sql/prepared.sql"), &[TRANSACTION_PREFIX, age])
        .await?
        .json()
}

pub async fn finish(
    router: &Router,
    shard: &Arc<Shard>,
    database: &str,
    gid: &Gid,
    (commits, not_before): (bool, Clock),
) -> Result {
    router.config.query_at(Priority::Recovery, shard, database, &wait_until(not_before), &[]).await?;
    match router.config.query_at(Priority::Recovery, shard, database, &gid.finish(commits), &[]).await {
        Err(error) if error.code() != Some(UNKNOWN_PREPARED) => Err(error),
        _ => Ok(()),
    }
}

pub async fn finish_orphans(router: &Router, layout: Arc<Layout>) -> Result {
    let open = layout.shards.iter().filter(|shard| shard.gate.can_recover());
    let rounds = open.map(|shard| tokio::time::timeout(ROUND_LIMIT, finish_orphans_on(router, &layout, shard)));
    join_all(rounds).await.into_iter().flatten().collect()
}

async fn finish_orphans_on(router: &Router, layout: &Layout, shard: &Arc<Shard>) -> Result {
    for Prepared { gid, database, owner } in prepared(router, shard, ORPHAN_AGE).await? {
        let gid = Gid(gid);
        let coordinator = gid.coordinator().map(|key| layout.shard_of(key));
        let Some(coordinator) = coordinator.filter(|it| it.gate.can_recover()) else { continue };
        let decision = router
            .config
            .query_at(Priority::Recovery, coordinator, &database, include_str!("sql/decide.sql"), &[&gid.0, &owner])
            .await;
        let (commits, clock) = match decision {
            // The coordinator's transaction is still open.
            Err(Error::Statement(_)) => continue,
            decision => decision?.json()?,
        };
        finish(router, shard, &database, &gid, (commits, clock)).await?;
        tracing::info!(shard = shard.name, commits, "finished the prepared transaction {}", gid.0);
        router.counters.recovered.fetch_add(1, Relaxed);
    }
    Ok(())
}

/// Deletes the decisions that no shard can need any more.
pub async fn forget_decisions(router: &Router, layout: Arc<Layout>) -> Result {
    let mut open = Vec::new();
    for shard in &layout.shards {
        open.extend(prepared(router, shard, Duration::ZERO).await?.into_iter().map(|it| it.gid));
    }
    let (sql, open) = (include_str!("sql/forget_decisions.sql"), protocol::json(&open).to_string());
    let values = [&DECISION_AGE.as_secs().to_string()[..], &open];
    let databases = std::mem::take(&mut *lock(&router.databases_with_decisions));
    for database in &databases {
        for shard in &layout.shards {
            // After an error the database may have been dropped. If not, its next commit across shards lists it again.
            let has_any = router.config.query_at(Priority::Recovery, shard, database, sql, &values).await;
            if has_any.and_then(|it| it.text()).is_ok_and(|it| it == "t") {
                lock(&router.databases_with_decisions).insert(database.clone());
            }
        }
    }
    Ok(())
}
