//! The router: one address for a group, whose clients stay connected through changes of leader and through splits.

pub mod gate;
mod link;
mod metrics;
pub mod pod;
pub mod postgres;
mod socket;
pub mod topology;
pub mod two_phase;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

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
