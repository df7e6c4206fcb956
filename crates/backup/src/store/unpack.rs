//! Writes a backup's files to a directory, from several parts at once.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use protocol::{Cause, Problem};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::stream::{blocking, download, download_with};
use super::{Result, Store, catalog};
use crate::format::{Extent, Index, Item, Manifest};

fn failed(path: &Path, error: &io::Error) -> Problem {
    Cause::BackupFailed.because(format!("writing {}: {error}", path.display()))
}

/// `backups` are a full one and then those that build on it. `progress` is told how many bytes each part had.
/// A link's target is emptied if it lies within `volume`, where it can only be left from an earlier try.
pub async fn unpack(
    branch: &Store,
    backups: &[Manifest],
    [directory, volume]: [&Path; 2],
    mut progress: impl FnMut(u64) + Send,
) -> Result {
    let Some(last) = backups.last() else { return Ok(()) };
    let (directory, volume) = (directory.to_owned(), volume.to_owned());
    if last.size_of_files.is_none() {
        let data = download(branch, &last.stream).inspect_ok(|part| progress(part.len() as u64));
        return read_tar(data.boxed(), |archive| archive.unpack(directory)).await;
    }
    let files = Arc::new(catalog::index(branch, last).await?);
    let (listed, root) = (files.clone(), directory.clone());
    blocking(move || {
        listed
            .iter()
            .try_for_each(|(name, item)| create(&root, name, item, &volume).map_err(|it| failed(&root.join(name), &it)))
    })
    .await?;
    for backup in backups {
        let places = Arc::new(places(catalog::index(branch, backup).await?, &files, &directory));
        let write = move |number, part: Vec<u8>| {
            let mut of_part = places.get(&number).into_iter().flatten();
            of_part
                .try_for_each(|(path, extents)| write(path, extents, &part).map_err(|error| failed(path, &error)))?;
            Ok(part.len() as u64)
        };
        let mut sizes = download_with(&backup.store(branch), &backup.stream, write).boxed();
        while let Some(size) = sizes.try_next().await? {
            progress(size);
        }
    }
    Ok(())
}

fn create(root: &Path, name: &str, item: &Item, volume: &Path) -> io::Result<()> {
    if !Path::new(name).components().all(|it| matches!(it, Component::Normal(_))) {
        return Err(io::Error::other("the backup's index leads out of the directory"));
    }
    let (path, mut directories) = (root.join(name), DirBuilder::new());
    match item {
        Item::Directory => directories.recursive(true).mode(0o700).create(path),
        Item::File { size, .. } => {
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?.set_len(*size)
        }
        Item::Link(target) => {
            let target = Path::new(target);
            let is_own =
                |real: PathBuf| real.parent().is_some_and(|it| it.starts_with(volume)) && !root.starts_with(real);
            if target.canonicalize().is_ok_and(is_own) && !target.starts_with(root) {
                fs::remove_dir_all(target)?;
            }
            let entries = directories.recursive(true).mode(0o700).create(target).and_then(|()| fs::read_dir(target));
            if !entries.is_ok_and(|mut all| all.all(|it| it.is_ok_and(|it| it.file_name() == "lost+found"))) {
                return Err(io::Error::other(format!(
                    "it leads to {}; put an empty directory there",
                    target.display()
                )));
            }
            symlink(target, path)
        }
    }
}

/// For each part of a backup, where its bytes go. They are left out if the file has gone or shrunk by the last backup.
fn places(index: Index, last: &Index, root: &Path) -> BTreeMap<u64, Vec<(PathBuf, Vec<Extent>)>> {
    let mut places = BTreeMap::<u64, Vec<_>>::new();
    for (name, item) in index {
        let (Item::File { mut extents, .. }, size) = (item, last.get(&name).map_or(0, Item::size)) else { continue };
        extents.iter_mut().for_each(|Extent(offset, length, ..)| *length = size.saturating_sub(*offset).min(*length));
        extents.retain(|Extent(_, length, ..)| *length > 0);
        for of_part in extents.chunk_by(|one, other| one.2 == other.2) {
            places.entry(of_part[0].2).or_default().push((root.join(&name), of_part.to_vec()));
        }
    }
    places
}

fn write(path: &Path, extents: &[Extent], part: &[u8]) -> io::Result<()> {
    let file = OpenOptions::new().write(true).open(path)?;
    extents.iter().try_for_each(|&Extent(offset, length, _, at)| {
        let bytes = part.get(at as usize..).and_then(|rest| rest.get(..length as usize));
        file.write_all_at(bytes.ok_or_else(|| io::Error::other("the backup's index does not fit its parts"))?, offset)
    })
}

/// Runs `read` on a thread of its own, and then reads the rest, so that the checksum counts.
pub async fn read_tar<T: Send + 'static>(
    mut data: BoxStream<'_, Result<Bytes>>,
    read: impl FnOnce(&mut tar::Archive<&mut dyn Read>) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, mut receiver) = mpsc::channel(1);
    let parts = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    let mut reader = SyncIoBridge::new(StreamReader::new(parts));
    let unpacking = blocking(move || {
        let found = read(&mut tar::Archive::new(&mut reader));
        // The tar crate's message names only the file, so add the cause.
        let explain = |it: io::Error| Cause::BackupFailed.because(format!("unpacking the backup: {it}: {}", it.kind()));
        found.and_then(|found| io::copy(&mut reader, &mut io::sink()).map(|_| found)).map_err(explain)
    });
    let feed = async move {
        while let Some(part) = data.try_next().await? {
            if sender.send(io::Result::Ok(part)).await.is_err() {
                break;
            }
        }
        Result::Ok(())
    };
    let (fed, unpacked) = tokio::join!(feed, unpacking);
    fed.and(unpacked)
}
