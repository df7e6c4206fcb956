//! Removes what has expired. A manifest is deleted before its data, so that no listed backup is ever incomplete.

use jiff::{SignedDuration, Timestamp};

use super::{Result, Store};
use crate::history::{Expired, History};

/// Parts that no manifest names are those of a backup that was given up, unless they are younger than this.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_hours(1);

pub async fn prune(shard: &Store, own: &History, expired: &Expired, now: Timestamp) -> Result {
    let branch = shard.below(&own.branch.name);
    for backup in &expired.backups {
        branch.remove(["backups", "verifications"].map(|kind| format!("{kind}/{}.json", backup.name)).into()).await?;
        branch.below("data").below(&backup.stream.directory).remove_where(|_| true).await?;
    }
    prune_log(&branch.below("log"), own, expired.log_before).await?;
    // A damaged manifest may yet be repaired, and nobody knows which parts belong to it.
    if own.unreadable.is_empty() {
        prune_abandoned(&branch.below("data"), own, now).await?;
    }
    for name in &expired.branches {
        shard.below(name).below("backups").remove_where(|_| true).await?;
        shard.below(name).remove_where(|_| true).await?;
        shard.remove(vec![format!("branches/{name}.json")]).await?;
    }
    Ok(())
}

async fn prune_log(log: &Store, own: &History, before: u64) -> Result {
    for stream in &own.streams {
        let layout = &stream.header.layout;
        let kept_from = layout.segment_start(before);
        let Some(extent) = stream.extent().filter(|extent| extent.start < kept_from) else { continue };
        let segment_of = |name: &str| layout.position_of(name.split('/').next()?);
        log.below(&stream.name)
            .remove_where(|entry| segment_of(&entry.name).is_some_and(|start| start < kept_from))
            .await?;
        let is_newest = own.streams.last().is_some_and(|newest| newest.name == stream.name);
        if extent.end <= kept_from && !is_newest {
            log.remove(vec![format!("{}.json", stream.name)]).await?;
        }
    }
    Ok(())
}

async fn prune_abandoned(data: &Store, own: &History, now: Timestamp) -> Result {
    for directory in data.children().await?.0 {
        if own.backups.iter().all(|backup| backup.manifest.stream.directory != directory) {
            data.below(&directory).remove_where(|entry| now.duration_since(entry.modified) > ABANDONED_AFTER).await?;
        }
    }
    Ok(())
}
