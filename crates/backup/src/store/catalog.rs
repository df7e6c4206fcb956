//! Reads and writes the objects that describe a shard's backups.

use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::pin;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use protocol::backup::Target;
use protocol::{Branch, Cause};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::stream::blocking;
use super::{Result, Store, journal};
use crate::format::{INCREMENTAL, Index, Manifest, PartialSegment, StreamHeader, Verification};
use crate::history::{self, Chain, History, StoredBackup, WalStream};
use crate::wal::Layout;
use crate::wal::changes::Changes;

const READS_AT_ONCE: usize = 8;
const DATED_LIMIT: usize = 16 << 20;
const INDEX_LIMIT: usize = 1 << 30;

impl Manifest {
    /// The directory that has its `backups/` and `data/`.
    pub fn store(&self, branch: &Store) -> Store {
        if self.base.is_some() { branch.below(INCREMENTAL) } else { branch.clone() }
    }
}

/// The JSON objects in a directory by name; `None` for those that are damaged.
async fn documents<T: DeserializeOwned>(directory: &Store) -> Result<BTreeMap<String, Option<T>>> {
    let (_, files) = directory.children().await?;
    let names = files.into_iter().filter_map(|file| file.strip_suffix(".json").map(String::from));
    let read = |name: String| async move {
        // An object that has expired since the listing is skipped.
        let found = directory.find(&format!("{name}.json")).await?;
        Result::Ok(found.map(|content| (name, serde_json::from_slice(&content).ok())))
    };
    let found: Vec<_> = stream::iter(names).map(read).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(found.into_iter().flatten().collect())
}

/// Oldest first. A branch whose description is lost still counts, so that its shard is not taken for a new one.
async fn branches(shard: &Store) -> Result<Vec<Branch>> {
    let directory = shard.below("branches");
    let mut described = documents::<Branch>(&directory).await?;
    for name in shard.children().await?.0.into_iter().filter(|name| name.starts_with(|c: char| c.is_ascii_digit())) {
        described.entry(name).or_default();
    }
    let branch = |(name, branch): (String, Option<Branch>)| Branch { name, ..branch.unwrap_or_default() };
    Ok(described.into_iter().map(branch).collect())
}

pub async fn add_branch(shard: &Store, branch: &Branch) -> Result {
    let name = format!("branches/{}.json", branch.name);
    if shard.find(&name).await?.is_some() {
        return Ok(());
    }
    shard.create_json(&name, &history::link(branch, &branches(shard).await?)).await
}

pub async fn histories(shard: &Store) -> Result<Vec<History>> {
    let mut all = Vec::new();
    for branch in branches(shard).await? {
        all.push(history(&shard.below(&branch.name), branch).await?);
    }
    Ok(all)
}

/// The same, with the parent's backups and log in a branch that needs them for `target`.
pub async fn histories_for(shard: &Store, target: &Target) -> Result<Vec<History>> {
    let mut all = histories(shard).await?;
    for child in all.iter_mut().filter(|history| history.needs_inheritance(target)) {
        *child = history(&shard.branch(&child.branch), child.branch.clone()).await?;
    }
    Ok(all)
}

pub async fn history(store: &Store, branch: Branch) -> Result<History> {
    // An incremental backup is written after its base, and removed before it.
    let mut manifests = documents::<Manifest>(&store.below(INCREMENTAL).below("backups")).await?;
    manifests.extend(documents(&store.below("backups")).await?);
    let mut verifications = documents::<Verification>(&store.below("verifications")).await?;
    // Read the log after the manifests: a manifest is written only once its log is stored.
    let mut history = History { branch, streams: streams(store).await?, ..History::default() };
    history.journal = journal::runs(store).await?;
    history.has_parts = !manifests.is_empty() || !store.below("data").children().await?.0.is_empty();
    for (name, manifest) in manifests {
        let verification = verifications.remove(&name).flatten();
        match manifest {
            Some(manifest) => {
                history.backups.push(StoredBackup { manifest: Manifest { name, ..manifest }, verification })
            }
            None => history.unreadable.push(name),
        }
    }
    history.backups.sort_by_key(|backup| backup.manifest.finished_at);
    Ok(history)
}

/// Oldest first.
pub async fn streams(branch: &Store) -> Result<Vec<WalStream>> {
    let log = branch.below("log");
    let (directories, _) = log.children().await?;
    let mut headers = documents::<StreamHeader>(&log).await?;
    let mut streams = Vec::new();
    for name in directories {
        // Without its header a stream is of no use, but it still shows that the earlier ones are not the latest.
        let lost = StreamHeader {
            from: u64::MAX,
            layout: Layout { segment_size: 16 << 20, ..Layout::default() },
            ..StreamHeader::default()
        };
        let header = headers.remove(&name).flatten().filter(|header| header.layout.is_valid()).unwrap_or(lost);
        let (mut entries, mut stream) = (pin!(log.below(&name).list()), WalStream::new(name, header));
        while let Some(entry) = entries.try_next().await? {
            if let Some((segment, file)) = entry.name.split_once('/')
                && let Some(PartialSegment { bytes, written_at, .. }) = PartialSegment::parse(segment, file)
                && let Some(start) = stream.header.layout.position_of(segment)
            {
                stream.add(start.saturating_add(bytes.start)..start.saturating_add(bytes.end), written_at);
            }
        }
        streams.push(stream);
    }
    Ok(streams)
}

/// Tablets cannot decrypt, and have to read these. They hold no data, but only the numbers of files and blocks.
async fn add_plain(branch: &Store, name: &str, value: impl Serialize + Send + 'static) -> Result {
    let encode = move || serde_json::to_vec(&value).map_err(|error| Cause::BackupFailed.because(error.to_string()));
    branch.create(name, branch.clone().without_key().encode(blocking(encode).await?).await?).await
}

async fn plain<T: DeserializeOwned + Send + 'static>(branch: &Store, name: String) -> Result<T> {
    let content = branch.decode(&name, branch.get(&name).await?, INDEX_LIMIT).await?;
    let branch = branch.clone();
    blocking(move || serde_json::from_slice(&content).map_err(|it| branch.damaged(&name, &format!("is damaged: {it}"))))
        .await
}

pub(super) fn index_name(directory: &str) -> String {
    format!("indexes/{directory}.json.zst")
}

pub async fn add_index(branch: &Store, directory: &str, index: Index) -> Result {
    add_plain(&branch.patient(), &index_name(directory), index).await
}

pub async fn index(branch: &Store, backup: &Manifest) -> Result<Index> {
    plain(&branch.patient(), index_name(&backup.stream.directory)).await
}

/// Whether the store lists all of a backup's parts.
pub async fn has_parts(branch: &Store, backup: &Manifest) -> Result<bool> {
    let (_, parts) = backup.store(branch).below("data").below(&backup.stream.directory).children().await?;
    Ok(parts.len() as u64 == backup.stream.parts)
}

fn changes_name(stream: &str, segment: &str) -> String {
    format!("changes/{stream}/{segment}.json.zst")
}

pub async fn add_changes(branch: &Store, stream: &str, segment: &str, changes: Changes) -> Result {
    add_plain(branch, &changes_name(stream, segment), changes).await
}

/// Those of the whole segments in `range`.
pub async fn changes(branch: &Store, chain: &Chain, range: Range<u64>) -> Result<Changes> {
    let read = |start| {
        let stream = chain.stream_at(start);
        let name = stream.map(|stream| changes_name(&stream.name, &stream.header.layout.segment_name(start)));
        plain::<Changes>(branch, name.unwrap_or_default())
    };
    let starts = range.step_by(chain.layout().segment_size as usize);
    let (mut all, mut segments) = (Changes::default(), stream::iter(starts).map(read).buffered(READS_AT_ONCE).boxed());
    while let Some(changes) = segments.try_next().await? {
        all.add(changes);
    }
    Ok(all)
}

/// Stores what holds from `time` on, in a directory of such values.
pub async fn add_dated(directory: &Store, time: Timestamp, value: &impl Serialize) -> Result {
    let content = directory.encode(protocol::json(value).to_string().into_bytes()).await?;
    directory.create(&format!("{:015}.json{}", time.as_millisecond(), directory.codec.own_suffix()), content).await
}

/// The value that held at `time`.
pub async fn dated<T: DeserializeOwned>(directory: &Store, time: Timestamp) -> Result<Option<T>> {
    let (_, files) = directory.children().await?;
    let since = |file: &String| file.split('.').next()?.parse::<i64>().ok();
    let Some(file) = files.iter().rfind(|file| since(file).is_some_and(|since| since <= time.as_millisecond())) else {
        return Ok(None);
    };
    let content = directory.decode(file, directory.get(file).await?, DATED_LIMIT).await?;
    // The parser's message could quote a secret.
    serde_json::from_slice(&content)
        .map_err(|_| Cause::BackupDamaged.because(format!("{} is damaged", directory.url(file))))
}
