//! Lists and reads a journal.

use std::pin::pin;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};

use super::stream::eagerly;
use super::{Codec, Result, Store};
use crate::format::journal::{Chunk, DIRECTORY, Entry, RunName};
use crate::history::journal::{Replay, Run, Step};

/// One revision of etcd is never divided, and may delete all of its keys.
const CHUNK_LIMIT: usize = 1 << 30;
const READS_AT_ONCE: usize = 6;

pub fn directory(branch: &Store, run: &RunName) -> Store {
    branch.below(DIRECTORY).below(&run.to_string())
}

async fn names(branch: &Store) -> Result<Vec<RunName>> {
    Ok(branch.below(DIRECTORY).children().await?.0.iter().filter_map(|name| RunName::parse(name)).collect())
}

/// `None` if nothing of it is left.
async fn run(branch: &Store, name: RunName) -> Result<Option<Run>> {
    let (mut entries, mut chunks) = (pin!(directory(branch, &name).list()), Vec::new());
    while let Some(entry) = entries.try_next().await? {
        chunks.extend(Chunk::parse(&entry.name));
    }
    Ok((!chunks.is_empty()).then(|| Run::new(name, chunks)))
}

/// Oldest first.
pub async fn runs(branch: &Store) -> Result<Vec<Run>> {
    let listed = stream::iter(names(branch).await?).map(|name| run(branch, name)).buffered(READS_AT_ONCE).boxed();
    listed.try_filter_map(future::ok).try_collect().await
}

pub async fn last_run(branch: &Store) -> Result<Option<Run>> {
    for name in names(branch).await?.into_iter().rev() {
        if let Some(run) = run(branch, name).await? {
            return Ok(Some(run));
        }
    }
    Ok(None)
}

/// In order, and without a hole.
pub fn entries(branch: &Store, replay: &Replay) -> BoxStream<'static, Result<Entry>> {
    let (branch, stop_at) = (branch.patient(), replay.stop_at);
    let chunks = stream::iter(replay.steps.clone()).map(move |step| eagerly(read(branch.clone(), step)));
    let entries = chunks.buffered(READS_AT_ONCE).map_ok(|entries| stream::iter(entries).map(Ok)).try_flatten();
    entries.try_take_while(move |entry| future::ok(entry.time <= stop_at)).boxed()
}

async fn read(branch: Store, Step { run: name, mut chunk, range }: Step) -> Result<Vec<Entry>> {
    let directory = directory(&branch, &name);
    loop {
        // Encryption may have been turned on since.
        for is_encrypted in [branch.codec.recipient().is_some(), branch.codec.recipient().is_none()] {
            let file = chunk.name() + Codec::suffix(is_encrypted);
            if let Some(stored) = directory.find(&file).await? {
                let entries =
                    Entry::parse_all(directory.decode(&file, stored, CHUNK_LIMIT).await?.into(), &chunk.range);
                let entries = entries.ok_or_else(|| directory.damaged(&file, "does not hold what its name says"))?;
                return Ok(entries.into_iter().filter_map(|entry| entry.within(&range)).collect());
            }
        }
        // The leader may have merged it since it was listed.
        let merged = run(&branch, name.clone()).await?.and_then(|run| run.covering(&range).cloned());
        let missing = directory.damaged(&chunk.name(), "is missing");
        chunk = merged.filter(|merged| *merged != chunk).ok_or(missing)?;
    }
}
