//! The clients that are connected, as far as other tasks need to know of them.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use futures::task::AtomicWaker;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::dial;
use super::server::Backend;
use crate::lock;

const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// The process id and the secret that a client was given. Both are random, so routers need not agree on them.
pub type CancelKey = (u32, u32);

#[derive(Default)]
pub struct Clients {
    by_key: Mutex<HashMap<CancelKey, Arc<Client>>>,
    /// How many wait for a leader or for a connection.
    pub waiting: AtomicUsize,
    is_stopping: AtomicBool,
}

#[derive(Default)]
pub struct Client {
    pub activity: Mutex<Activity>,
    /// For a statement that waits in the router.
    pub cancelled: Notify,
    /// Wakes an idle session when the router stops.
    pub waker: AtomicWaker,
}

#[derive(Default)]
pub struct Activity {
    pub backends: Vec<Arc<Backend>>,
    /// When its transaction came to span shards.
    pub spans_since: Option<SystemTime>,
    /// A commit that is cancelled while it waits for followers would look acknowledged.
    pub is_committing: bool,
    /// Whether its statement is being cancelled to end a deadlock.
    pub is_victim: bool,
    /// Whether that would only make the statement begin again.
    pub can_retry: bool,
}

/// A transaction that spans shards. The greatest of a deadlock is its victim.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Spanning {
    pub can_retry: bool,
    pub since: SystemTime,
    /// Each shard, and the process that runs the transaction there.
    pub processes: Vec<(String, u32)>,
}

/// Takes a client off the list when it is dropped.
pub struct Registration {
    clients: Arc<Clients>,
    pub key: CancelKey,
    pub client: Arc<Client>,
}

impl Clients {
    /// `None` if there are `limit` already.
    pub fn register(self: &Arc<Self>, limit: usize) -> Option<Registration> {
        let random = u64::from_be_bytes(runtime::random(8)?.try_into().ok()?);
        let (key, client) = (((random >> 33) as u32, random as u32), Arc::<Client>::default());
        let mut by_key = Some(lock(&self.by_key)).filter(|all| all.len() < limit)?;
        by_key.insert(key, client.clone());
        Some(Registration { clients: self.clone(), key, client })
    }

    pub fn count(&self) -> usize {
        lock(&self.by_key).len()
    }

    pub fn get(&self, key: CancelKey) -> Option<Arc<Client>> {
        lock(&self.by_key).get(&key).cloned()
    }

    pub fn spanning(&self) -> Vec<(Spanning, Arc<Client>)> {
        let describe = |client: &Arc<Client>| {
            let activity = lock(&client.activity);
            let since = activity.spans_since?;
            let processes = activity.backends.iter().map(|it| (it.shard.clone(), it.pid)).collect();
            Some((Spanning { can_retry: activity.can_retry, since, processes }, client.clone()))
        };
        lock(&self.by_key).values().filter_map(describe).collect()
    }

    /// Ends each session once it is outside a transaction.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        lock(&self.by_key).values().for_each(|client| client.waker.wake());
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }
}

impl Client {
    pub async fn cancel(&self, is_meant: impl Fn(&Backend) -> bool) {
        self.cancelled.notify_waiters();
        let backends = {
            let activity = lock(&self.activity);
            let backends = activity.backends.iter().filter(|it| !activity.is_committing && is_meant(it));
            let backends = Vec::from_iter(backends.cloned());
            backends.iter().for_each(|backend| backend.is_cancelled.store(true, Relaxed));
            backends
        };
        drop(tokio::time::timeout(CANCEL_TIMEOUT, join_all(backends.iter().map(|it| dial::cancel(it)))).await);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.clients.by_key).remove(&self.key);
    }
}
