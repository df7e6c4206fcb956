//! The tablet's volume: `data/` is the engine's, `set-aside/` the last data that was replaced, the rest the agent's.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use super::{During, Error, Result};
use crate::plan::tablet::Disk;

const STATE: &str = "tablet.json";

#[derive(Clone)]
pub struct Volume {
    root: PathBuf,
    _lock: Arc<File>,
}

impl Volume {
    /// Waits until no other agent uses the volume, as the agent of a force-deleted pod still may.
    pub async fn open(root: &Path) -> Result<Self> {
        let lock = File::options().create(true).append(true).open(root.join("lock")).during("opening the volume")?;
        while let Err(error) = lock.try_lock() {
            match error {
                fs::TryLockError::WouldBlock => tracing::warn!("another agent still uses this volume; waiting"),
                fs::TryLockError::Error(error) => return Err(error).during("locking the volume"),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(Self { root: root.into(), _lock: Arc::new(lock) })
    }

    pub fn data(&self) -> PathBuf {
        self.root.join("data")
    }

    pub fn has_data(&self) -> bool {
        fs::read_dir(self.data())
            .map_or_else(|error| error.kind() != ErrorKind::NotFound, |mut entries| entries.next().is_some())
    }

    /// Makes the data directory private again; `fsGroup` opens it up, and engines refuse that.
    pub fn prepare(&self) -> Result {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(self.data()).during("creating the data directory")?;
        fs::set_permissions(self.data(), fs::Permissions::from_mode(0o700)).during("restricting the data directory")
    }

    pub fn read(&self, name: &str) -> Result<Option<String>> {
        match fs::read_to_string(self.root.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some).during(&format!("reading {name}")),
        }
    }

    pub fn load(&self) -> Result<Disk> {
        self.read(STATE)?.map_or(Ok(Disk::default()), |text| {
            serde_json::from_str(&text).during("reading tablet.json; replace this tablet")
        })
    }

    pub async fn save(&self, disk: &Disk) -> Result {
        self.write(STATE, crate::api::json(disk).to_string()).await
    }

    /// Replaces a file so that a crash leaves the old content or the new.
    pub async fn write(&self, name: &'static str, content: String) -> Result {
        self.blocking(move |root| {
            write_atomically(&root.join(name), &content, true)?;
            File::open(root)?.sync_all()
        })
        .await
    }

    pub async fn set_aside(&self) -> Result {
        self.blocking(|root| {
            remove(&root.join("set-aside"))?;
            fs::rename(root.join("data"), root.join("set-aside"))?;
            File::open(root)?.sync_all()
        })
        .await
    }

    pub async fn discard(&self) -> Result {
        self.blocking(|root| remove(&root.join("data"))).await
    }

    /// A slow disk must not keep the agent from answering its peers.
    async fn blocking(&self, work: impl FnOnce(&Path) -> std::io::Result<()> + Send + 'static) -> Result {
        let root = self.root.clone();
        tokio::task::spawn_blocking(move || work(&root))
            .await
            .map_err(|error| Error(error.to_string()))?
            .during("writing to the volume")
    }
}

fn remove(directory: &Path) -> std::io::Result<()> {
    fs::remove_dir_all(directory).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Writes a file that only the engine's user can read, and that is never seen half written.
pub fn write_atomically(path: &Path, content: &str, durably: bool) -> std::io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(content.as_bytes())?;
    if durably {
        file.sync_all()?;
    }
    fs::rename(draft, path)
}
