//! Keeps on the volume what the check before a restore has read, so that the restore need not read it from the store.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use object_store::path::Path;

/// Its files are never synced, so they count only in the process that wrote them.
pub struct Spool {
    directory: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each object's file and size.
    files: HashMap<Path, (PathBuf, u64)>,
    count: u64,
    room: u64,
}

impl Spool {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn size(&self) -> u64 {
        self.state().files.values().map(|(_, size)| size).sum()
    }

    pub async fn clear(&self) {
        *self.state() = State::default();
        drop(tokio::fs::remove_dir_all(&self.directory).await);
    }

    /// From now on, it keeps the objects that are read, until they take `room` bytes.
    pub fn fill(&self, room: u64) {
        self.state().room = room;
    }

    /// An object that cannot be kept is read from the store again.
    pub(super) async fn keep(&self, object: &Path, content: &Bytes) -> Option<()> {
        let (file, size) = {
            let mut state = self.state();
            (state.room, state.count) = (state.room.checked_sub(content.len() as u64)?, state.count + 1);
            (self.directory.join(state.count.to_string()), content.len() as u64)
        };
        tokio::fs::create_dir_all(&self.directory).await.ok()?;
        tokio::fs::write(&file, content).await.ok()?;
        self.state().files.insert(object.clone(), (file, size));
        Some(())
    }

    /// Its file is removed, which makes room for what it holds.
    pub(super) async fn take(&self, object: &Path) -> Option<Bytes> {
        let (file, _) = self.state().files.remove(object)?;
        let content = tokio::fs::read(&file).await;
        drop(tokio::fs::remove_file(&file).await);
        content.ok().map(Into::into)
    }
}
