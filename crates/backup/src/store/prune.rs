//! Removes what has expired. A manifest is deleted before its data, so that no listed backup is ever incomplete.

use jiff::{SignedDuration, Timestamp};

use super::catalog::index_name;
use super::{Entry, Result, Store, journal};
use crate::format::INCREMENTAL;
use crate::history::{Expired, History};

/// Parts that no manifest names are those of a backup that was given up, unless they are younger than this.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_hours(1);

pub async fn prune(shard: &Store, own: &History, expired: &Expired, now: Timestamp) -> Result {
    let branch = shard.below(&own.branch.name);
    for backup in expired.backups.iter().rev() {
        let (store, name) = (backup.store(&branch), &backup.name);
        store.remove(vec![format!("backups/{name}.json")]).await?;
        branch.remove(vec![format!("verifications/{name}.json"), index_name(&backup.stream.directory)]).await?;
        store.below("data").below(&backup.stream.directory).remove_where(|_| true).await?;
    }
    prune_log(&branch, own, expired.log_before).await?;
    for run in &expired.journal {
        journal::directory(&branch, run).remove_where(|_| true).await?;
    }
    // A damaged manifest may yet be repaired, and nobody knows which parts belong to it.
    if own.unreadable.is_empty() {
        prune_abandoned(&branch, own, now).await?;
    }
    remove_branches(shard, &expired.branches).await
}

pub async fn remove_branches(shard: &Store, names: &[String]) -> Result {
    for name in names {
        for store in [shard.below(name).below(INCREMENTAL), shard.below(name)] {
            store.below("backups").remove_where(|_| true).await?;
        }
        shard.below(name).remove_where(|_| true).await?;
        shard.remove(vec![format!("branches/{name}.json")]).await?;
    }
    Ok(())
}

async fn prune_log(branch: &Store, own: &History, before: u64) -> Result {
    let log = branch.below("log");
    for stream in &own.streams {
        let layout = &stream.header.layout;
        let kept_from = layout.segment_start(before);
        let Some(extent) = stream.extent().filter(|extent| extent.start < kept_from) else { continue };
        let segment_of = |name: &str| layout.position_of(name.split(['/', '.']).next()?);
        for directory in [&branch.below("changes"), &log].map(|it| it.below(&stream.name)) {
            directory.remove_where(|entry| segment_of(&entry.name).is_some_and(|start| start < kept_from)).await?;
        }
        let is_newest = own.streams.last().is_some_and(|newest| newest.name == stream.name);
        if extent.end <= kept_from && !is_newest {
            log.remove(vec![format!("{}.json", stream.name)]).await?;
        }
    }
    Ok(())
}

async fn prune_abandoned(branch: &Store, own: &History, now: Timestamp) -> Result {
    let is_named = |directory: &str| own.backups.iter().any(|backup| backup.manifest.stream.directory == directory);
    let is_old = |entry: &Entry| now.duration_since(entry.modified) > ABANDONED_AFTER;
    for data in [branch, &branch.below(INCREMENTAL)].map(|store| store.below("data")) {
        for directory in data.children().await?.0.iter().filter(|directory| !is_named(directory)) {
            data.below(directory).remove_where(is_old).await?;
        }
    }
    branch.below("indexes").remove_where(|it| is_old(it) && !is_named(it.name.trim_end_matches(".json.zst"))).await
}
