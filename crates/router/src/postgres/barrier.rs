//! Keeps a read of several shards from seeing half of a commit.
//!
//! A transaction takes a shared advisory lock on each shard on which it prepares, and has it until it has committed
//! there. While a reader has the exclusive lock on all of its shards, each such transaction is either not yet committed
//! anywhere, or committed on all of them.

use std::sync::Arc;

use super::Shard;
use super::config::Config;
use super::error::{Result, sqlstate};
use super::pool::Lease;
use crate::gate::Priority;

pub const JOIN: &str = "SELECT pg_catalog.pg_advisory_xact_lock_shared(1398231636, 1)";
/// Returns once the commits that are under way on a shard have ended.
pub const AWAIT_COMMITS: &str = "SELECT CASE WHEN pg_catalog.pg_advisory_lock(1398231636, 1) IS NOT NULL \
    THEN pg_catalog.pg_advisory_unlock(1398231636, 1) END";
const RAISE: &str = "BEGIN; SELECT pg_advisory_xact_lock(1398231636, 1)";

/// It is held on the router's own connections, so it falls whatever becomes of the reader's.
pub struct Barrier(Vec<Lease>);

impl Barrier {
    /// `shards` are in the layout's order, in which committers take their locks too.
    pub async fn raise(config: &Config, database: &str, shards: &[Arc<Shard>]) -> Result<Self> {
        let mut barrier = Self(Vec::new());
        while let Some(shard) = shards.get(barrier.0.len()) {
            let mut lease = config.admin(shard, database, Priority::Underway).await?;
            let locked = lease.script(RAISE).await;
            barrier.0.push(lease);
            match locked {
                // A prepared transaction awaits its recovery. Commits on the other shards need not wait with it.
                Err(error) if error.code() == Some(sqlstate::LOCK_NOT_AVAILABLE) => barrier.lower().await,
                locked => _ = locked?,
            }
        }
        Ok(barrier)
    }

    pub async fn lower(&mut self) {
        futures::future::join_all(self.0.iter_mut().map(|lease| lease.script("ROLLBACK"))).await;
        self.0.drain(..).for_each(|lease| _ = lease.release());
    }
}
