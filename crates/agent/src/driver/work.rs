//! Slow work that a driver does beside the supervisor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::Instant;

use crate::Result;

pub type Work = BoxFuture<'static, Result>;

/// How far a maintenance task has got.
#[derive(Clone, Default)]
pub struct Percent(Arc<AtomicU64>);

impl Percent {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn set(&self, done: u64, all: u64) {
        self.0.store((done.saturating_mul(100) / all.max(1)).min(99), Ordering::Relaxed);
    }
}

/// Follows a batch with a pause of its own length, which leaves the engine to its clients half of the time.
pub async fn throttled<T>(batch: impl Future<Output = T>) -> T {
    let began = Instant::now();
    let result = batch.await;
    tokio::time::sleep(began.elapsed().min(Duration::from_secs(1))).await;
    result
}
