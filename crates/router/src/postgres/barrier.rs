//! Keeps a read of several shards from seeing half of a commit.
//!
//! A transaction takes a shared advisory lock on each shard on which it prepares, and has it until it has committed
//! there. While a reader has the exclusive lock on all of its shards, each such transaction is either not yet committed
//! anywhere, or committed on all of them. The same holds for followers, once they have replayed what their leaders have.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep, timeout};

use super::config::Config;
use super::error::{Report, Result, sqlstate};
use super::pool::Lease;
use super::{Shard, followers};
use crate::gate::Priority;

pub const JOIN: &str = "SELECT pg_catalog.pg_advisory_xact_lock_shared(1398231636, 1)";
/// Returns once the commits that are under way on a shard have ended.
pub const AWAIT_COMMITS: &str = "SELECT CASE WHEN pg_catalog.pg_advisory_lock(1398231636, 1) IS NOT NULL \
    THEN pg_catalog.pg_advisory_unlock(1398231636, 1) END";
const LOCK: &str = "BEGIN; SELECT true FROM pg_advisory_xact_lock(1398231636, 1)";
const TRY_LOCK: &str = "BEGIN; SELECT pg_try_advisory_xact_lock(1398231636, 1)";
const POSITION: &str = "SELECT pg_current_wal_flush_lsn()";
/// How long commits are held up for a follower at a time. They then get four times as long.
const REPLAY_PATIENCE: Duration = Duration::from_millis(50);
const REPLAY_LIMIT: Duration = Duration::from_secs(30);

/// It is held on the router's own connections, so it falls whatever becomes of the reader's.
#[derive(Default)]
pub struct Barrier(Vec<Lease>);

impl Barrier {
    /// `shards` are in the layout's order, in which committers take their locks too.
    pub async fn raise(config: &Config, database: &str, shards: &[Arc<Shard>]) -> Result<Self> {
        let (mut barrier, deadline) = (Self::default(), Instant::now() + REPLAY_LIMIT);
        while Instant::now() < deadline {
            barrier.lock(config, database, shards).await?;
            let followed = barrier.0.iter_mut().zip(shards).filter(|(_, shard)| shard.leader.is_some());
            let read = |(lease, follower)| async move { position(lease).await.map(|it| (follower, it)) };
            let positions = try_join_all(followed.map(read)).await?;
            let replayed =
                || try_join_all(positions.iter().map(|(follower, it)| followers::replay(config, follower, it)));
            if let Ok(replayed) = timeout(REPLAY_PATIENCE, replayed()).await {
                return replayed.map(|_| barrier);
            }
            barrier.lower().await;
            sleep(4 * REPLAY_PATIENCE).await;
            tokio::time::timeout_at(deadline, replayed()).await.ok().transpose()?;
        }
        let message = "a follower is too far behind for a read of several shards";
        Err(Report::new(sqlstate::SERIALIZATION_FAILURE, message)
            .with_hint("Try again, or read from the leaders.")
            .into())
    }

    /// Waiting for a lock out of order could deadlock with a commit, so the later ones are only tried, all at once.
    async fn lock(&mut self, config: &Config, database: &str, shards: &[Arc<Shard>]) -> Result {
        while self.0.len() < shards.len() {
            let next = self.0.len();
            self.connect(config, database, &shards[next..=next]).await?;
            match self.0[next].script(LOCK).await {
                // A prepared transaction awaits its recovery. Commits on the other shards need not wait with it.
                Err(error) if error.code() == Some(sqlstate::LOCK_NOT_AVAILABLE) => self.lower().await,
                locked => {
                    locked?;
                    self.connect(config, database, &shards[next + 1..]).await?;
                    let tried = try_join_all(self.0[next + 1..].iter_mut().map(|lease| lease.script(TRY_LOCK))).await?;
                    let taken = tried.iter().take_while(|it| it.text().is_ok_and(|it| it == "t")).count();
                    Self(self.0.split_off(next + 1 + taken)).lower().await;
                }
            }
        }
        Ok(())
    }

    async fn connect(&mut self, config: &Config, database: &str, shards: &[Arc<Shard>]) -> Result {
        for shard in shards {
            self.0.push(config.admin(shard.leader.as_ref().unwrap_or(shard), database, Priority::Underway).await?);
        }
        Ok(())
    }

    pub async fn lower(&mut self) {
        join_all(self.0.iter_mut().map(|lease| lease.script("ROLLBACK"))).await;
        self.0.drain(..).for_each(|lease| _ = lease.release());
    }
}

/// How far a leader's log goes. A coordinator takes no lock, so this tells something only once all shards are locked.
async fn position(leader: &mut Lease) -> Result<String> {
    leader.script(POSITION).await?.text()
}
