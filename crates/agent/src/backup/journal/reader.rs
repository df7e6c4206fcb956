//! Reads changes in a task of its own, so that their times do not depend on the store's.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use backup::format::journal::Entry;
use futures::StreamExt;
use jiff::Timestamp;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::writer::CHUNK_SIZE;
use super::{Changes, QUERY_TIMEOUT};

/// What is held while the store is slow or away. Beyond that, the engine keeps its changes for a while.
const BUFFER_SIZE: usize = 4 * CHUNK_SIZE;
const ENTRY_OVERHEAD: usize = 128;

pub struct Reader {
    entries: mpsc::UnboundedReceiver<(Entry, OwnedSemaphorePermit)>,
    /// The end of the last entry that was taken.
    position: u64,
    signals: Arc<Signals>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Signals {
    filled: Notify,
    has_waited: AtomicBool,
}

impl Reader {
    pub fn spawn(mut changes: Changes, from: u64) -> Self {
        let ((sender, entries), signals) = (mpsc::unbounded_channel(), Arc::<Signals>::default());
        let (room, shared, mut start) = (Arc::new(Semaphore::new(BUFFER_SIZE)), signals.clone(), from);
        let read = async move {
            while let Some(change) = changes.next().await {
                let (end, content) = change.inspect_err(|error| tracing::info!("reading changes: {error}")).ok()?;
                let size = (content.len() + ENTRY_OVERHEAD).min(BUFFER_SIZE);
                let entry = Entry { range: start..end, time: Timestamp::now(), content };
                if room.available_permits() < BUFFER_SIZE - CHUNK_SIZE + size {
                    shared.filled.notify_one();
                }
                shared.has_waited.fetch_or(room.available_permits() < size, Relaxed);
                sender.send((entry, room.clone().acquire_many_owned(size as u32).await.ok()?)).ok()?;
                start = end;
            }
            Some(())
        };
        let task = tokio::spawn(async { read.await.unwrap_or_default() });
        Self { entries, position: from, signals, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits for the next entry that begins before `end`. Without an end, takes only what has been read.
    pub async fn next_before(&mut self, end: Option<u64>) -> Option<Entry> {
        let (entry, _) = match end {
            Some(end) if self.position >= end => return None,
            Some(_) => timeout(QUERY_TIMEOUT, self.entries.recv()).await.ok()??,
            None => self.entries.try_recv().ok()?,
        };
        self.position = entry.range.end;
        Some(entry)
    }

    /// Whether the buffer has been full since the last call.
    pub fn has_waited(&self) -> bool {
        self.signals.has_waited.swap(false, Relaxed)
    }

    pub fn has_ended(&self) -> bool {
        self.entries.is_closed()
    }

    /// Waits until a chunk's worth has been read.
    pub async fn until_filled(&self) {
        self.signals.filled.notified().await;
    }
}
