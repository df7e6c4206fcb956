//! What a shard looks up about other shards in the store: before it gets its first data, and to expire its ancestors.

use api::names;
use backup::history::{self, Misplaced, StoredShard};
use backup::store::prune::remove_branches;
use backup::store::{Result, Store, catalog};
use jiff::Timestamp;
use protocol::backup::{BackupConfig, Group, Origin, RestorePoint, cutoff};
use protocol::{KeyRange, Location};

use super::Worker;

/// How many other shards a report names, and in how many namespaces it looks for them.
const NAMED: usize = 16;

/// The backups of one tablet group.
struct GroupStore<'a> {
    /// The directory of its namespace.
    directory: Store,
    cluster: &'a str,
    group: &'a Group,
}

impl<'a> GroupStore<'a> {
    /// `source` is a shard of this group, or of the same group in the Cluster that is cloned.
    async fn open(worker: &Worker, origin: &'a Origin, source: &'a RestorePoint) -> Result<Option<Self>> {
        let Some(group) = &origin.group else { return Ok(None) };
        let original = source.shard.strip_suffix(&names::shard("", &group.name, &group.range));
        let mut clusters = original.into_iter().chain([group.cluster.as_str()]);
        let Some(cluster) = clusters.find(|it| names::shard(it, &group.name, &group.range) == source.shard) else {
            return Ok(None);
        };
        let directory = worker.stores.open(&source.location).await?.below(&source.namespace);
        Ok(Some(Self { directory, cluster, group }))
    }

    /// The group's stored shards whose range passes `test`.
    async fn shards(&self, test: impl Fn(&KeyRange) -> bool) -> Result<Vec<StoredShard>> {
        let mut shards = Vec::new();
        for name in self.directory.children().await?.0 {
            if let Some(range) = api::names::range_of(&name, self.cluster, &self.group.name).filter(&test) {
                let histories = catalog::histories(&self.directory.below(&name)).await?;
                shards.push(StoredShard { name, range, histories });
            }
        }
        Ok(shards)
    }

    async fn overlapping_shards(&self) -> Result<Vec<StoredShard>> {
        self.shards(|range| range.overlaps(&self.group.range)).await
    }
}

/// Removes the backups of shards that were split, once they have expired.
pub async fn prune_ancestors(worker: &Worker, location: &Location, config: &BackupConfig) -> Result {
    let Some((group, ancestors)) = &config.ancestors else { return Ok(()) };
    let directory = worker.stores.open(location).await?.below(&worker.tablet.namespace);
    let (store, now) = (GroupStore { directory, cluster: &group.cluster, group }, Timestamp::now());
    for ancestor in ancestors.iter().filter(|ancestor| ancestor.until < cutoff(config.keep_days, now)) {
        let own = store.directory.below(&ancestor.shard);
        if !own.children().await?.0.is_empty() {
            let shards = store.shards(|range| range.overlaps(&ancestor.range)).await?;
            remove_branches(&own, &history::expired_with_split(ancestor, &shards, config.keep_days, now)).await?;
        }
    }
    Ok(())
}

/// Fails if the store has this shard's keys under other ranges, and reports those.
pub async fn check(worker: &Worker, origin: &Origin, source: &RestorePoint) -> Result {
    let Some(store) = GroupStore::open(worker, origin, source).await? else { return Ok(()) };
    let range = &store.group.range;
    // A group may have a thousand shards, and each runs this check, so read only the overlapping ones first.
    let mut result = history::check_range(&store.overlapping_shards().await?, source, range);
    if result.is_err() {
        result = history::check_range(&store.shards(|_| true).await?, source, range);
    }
    let stored_ranges = result.as_ref().err().map(|misplaced| misplaced.stored_ranges.clone());
    worker.report(|report| report.stored_ranges = stored_ranges.unwrap_or_default());
    result.map_err(|Misplaced { problem, .. }| problem)
}

/// Whether a shard that had these keys under another range has already restored from `restoreFrom`. If so, the group's
/// own backups are newer.
pub async fn was_served(worker: &Worker, origin: &Origin) -> Result<bool> {
    let Some((own, requested)) = origin.recovery.as_ref().zip(origin.requested.as_ref()) else { return Ok(false) };
    let stores = GroupStore::open(worker, origin, own).await?.zip(GroupStore::open(worker, origin, requested).await?);
    let Some((own, original)) = stores else { return Ok(false) };
    Ok(own.overlapping_shards().await?.iter().any(|StoredShard { range, histories, .. }| {
        let shard = names::shard(original.cluster, &own.group.name, range);
        let served = Some(RestorePoint { shard, ..requested.clone() }.digest());
        history::heads(histories).iter().any(|head| head.branch.served == served)
    }))
}

/// Some of the store's shards from other Clusters and groups, as `namespace/name`. The list is only a hint for users,
/// so a directory that the credentials cannot list is skipped.
pub async fn other_shards(worker: &Worker, origin: &Origin) -> Vec<String> {
    let Some(own) = &origin.recovery else { return Vec::new() };
    let Ok(store) = worker.stores.open(&own.location).await else { return Vec::new() };
    let is_sibling = |name: &str| {
        name == own.shard || origin.group.iter().any(|it| api::names::range_of(name, &it.cluster, &it.name).is_some())
    };
    let mut namespaces = store.children().await.unwrap_or_default().0;
    namespaces.sort_by_key(|namespace| *namespace != own.namespace);
    let mut others = Vec::new();
    for namespace in namespaces.iter().take(NAMED) {
        // A directory with a dot in its name holds a Cluster's Secrets.
        let is_other = |name: &String| !name.contains('.') && (*namespace != own.namespace || !is_sibling(name));
        let shards = store.below(namespace).children().await.unwrap_or_default().0.into_iter().filter(is_other);
        others.extend(shards.map(|shard| format!("{namespace}/{shard}")));
    }
    others.truncate(NAMED);
    others
}
