//! Watches the volume's free space, and whether it still takes writes.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::Shared;
use crate::tablet::Space;

const INTERVAL: Duration = Duration::from_millis(250);
const WRITE_EVERY: u64 = 8;

#[derive(Clone, Copy, Default)]
struct DiskMonitor {
    space: Option<Space>,
    writes: u64,
}

pub fn spawn(root: PathBuf, shared: Arc<Shared>) {
    let (sender, receiver) = watch::channel(DiskMonitor::default());
    let device = fs::metadata(&root).map(|root| root.dev()).ok();
    // A thread of its own, since a hung volume blocks it for ever.
    std::thread::spawn(move || {
        let mut disk_monitor = DiskMonitor::default();
        for round in 0.. {
            disk_monitor.space = space(&root);
            sender.send_replace(disk_monitor);
            disk_monitor.writes += u64::from(round % WRITE_EVERY == 0 && takes_a_write(&root));
            std::thread::sleep(INTERVAL);
        }
    });
    tokio::spawn(async move {
        let (mut last, mut silence) = (None, Duration::ZERO);
        loop {
            tokio::time::sleep(INTERVAL).await;
            let disk_monitor = *receiver.borrow();
            // A disk that completes others' writes is saturated, not hung.
            let signs_of_life = Some((disk_monitor.writes, device.and_then(completed_writes)));
            // Counted in rounds, so that a pause of the whole agent does not look like a hung volume.
            silence = if signs_of_life == last { silence + INTERVAL } else { Duration::ZERO };
            last = signs_of_life;
            shared.with(|state, _| state.on_volume(disk_monitor.space, silence));
        }
    });
}

pub fn space(root: &Path) -> Option<Space> {
    let stat = rustix::fs::statvfs(root).ok()?;
    // Blocks that are kept for root are of no use to the engine.
    let usable = stat.f_blocks.saturating_sub(stat.f_bfree) + stat.f_bavail;
    Some(Space { capacity: usable * stat.f_frsize, free: stat.f_bavail * stat.f_frsize })
}

/// Overwrites one block in place, which needs neither room nor the file system's journal.
fn takes_a_write(root: &Path) -> bool {
    let file = File::options().write(true).create(true).truncate(false).open(root.join("pulse"));
    let written = file.and_then(|file| file.write_all_at(&[0; 4096], 0).and_then(|()| file.sync_data()));
    written.err().is_none_or(|error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

/// The kernel's count of completed writes to a block device.
fn completed_writes(device: u64) -> Option<u64> {
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).ok()?.split_whitespace().nth(4)?.parse().ok()
}
