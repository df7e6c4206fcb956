//! The router: one address for a group, whose clients stay connected through changes of leader and through splits.

pub mod gate;
mod link;
mod metrics;
pub mod pod;
pub mod postgres;
mod socket;
mod tls;
pub mod topology;
pub mod two_phase;
pub mod valkey;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use agent::driver::statistics::Statistics;
use protocol::router::RouterConfig;
use tokio::net::TcpListener;

use self::topology::Topology;

/// The part of a router that speaks one engine's protocol.
pub trait Routing: Send + Sync + 'static {
    /// The connections to one shard.
    type Pool: Send + Sync;
    /// The first is the shards' own.
    const PORTS: [u16; 2];

    fn topology(&self) -> &Topology<Self::Pool>;
    /// `split` names the shards whose children have taken over.
    fn configure(&self, given: RouterConfig, split: &BTreeSet<String>) -> Result<(), String>;
    /// There is a listener for each of [`Routing::PORTS`].
    fn serve(self: Arc<Self>, listeners: [TcpListener; 2]) -> impl Future<Output = ()> + Send;
    /// How many clients are connected, and how many of those wait for a shard.
    fn clients(&self) -> (usize, usize);
    /// Disconnects each client as soon as that fails nothing.
    fn stop(&self);
    fn read_statistics(&self, out: &mut Statistics);
}

/// Adds one to a count for as long as it lives.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A panic ends only its own task, so the others go on with what it held.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Higher than every earlier one, and never 0.
fn next_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

/// Runs slow work on another thread. A panic there is the caller's.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Runs `main` on one thread, whose stack has room for the deepest statement. Pages that are not used take no memory.
pub fn block_on<T: Send>(main: impl AsyncFnOnce() -> T + Send) -> std::io::Result<T> {
    let stack_size = postgres::plan::syntax::STACK_SIZE;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().thread_stack_size(stack_size).max_blocking_threads(4).build()?;
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().stack_size(stack_size).spawn_scoped(scope, || runtime.block_on(main()))?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
