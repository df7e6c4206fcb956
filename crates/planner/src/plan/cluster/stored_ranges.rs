//! A new group whose backups have other key ranges than its spec. It restores the stored ranges, and then proceeds as
//! if its spec had just changed.

use protocol::KeyRange;

use super::ClusterState;
use crate::plan::Pass;
use crate::plan::cluster::split;
use crate::plan::shard::{record_of, stored_ranges};

/// Replaces `ranges` with the store's, once a new shard has reported that its data is stored under other ranges.
pub fn take_in_stored_ranges(cluster: &mut ClusterState, pass: &mut Pass, group: &str, ranges: &mut Vec<KeyRange>) {
    let new = cluster.shards.of_group(group).filter(|shard| shard.data_set().is_none());
    let mut new = new.filter(|shard| shard.key_range().is_some_and(|range| ranges.contains(&range)));
    let Some(stored) = new.find_map(|it| Some(stored_ranges(pass, it.name())).filter(|it| !it.is_empty())) else {
        return;
    };
    let replaced: Vec<KeyRange> = ranges.iter().filter(|range| !stored.contains(range)).cloned().collect();
    let is_taken_in = ranges.starts_with(&stored);
    if is_taken_in
        || KeyRange::check_partition(&stored).is_err()
        || replaced.iter().any(|it| has_data_in(cluster, pass, group, it))
    {
        return;
    }
    if let Some((_, to_restore)) = cluster.record.to_restore.get_mut(group) {
        to_restore.clone_from(&stored);
    }
    cluster.record.unstarted.entry(group.into()).or_default().extend(replaced);
    *ranges = stored;
}

/// Reads the record, since a Shard's status may lag.
fn has_data_in(cluster: &ClusterState, pass: &mut Pass, group: &str, range: &KeyRange) -> bool {
    let shard = cluster.shard_name(group, range);
    record_of(pass, &shard).is_some_and(|record| !record.is_bootstrapping())
}

/// Deletes the shards that the stored ranges replaced, with their empty volumes, so that a split can use their names.
pub fn remove_unstarted_shards(cluster: &mut ClusterState, pass: &mut Pass) {
    for (group, mut ranges) in cluster.record.unstarted.clone() {
        ranges.retain(|range| {
            let is_wanted = cluster.ranges(&group).contains(range) || has_data_in(cluster, pass, &group, range);
            !is_wanted && split::discard_shard(cluster, pass, &group, range, None)
        });
        cluster.record.unstarted.insert(group, ranges);
    }
    cluster.record.unstarted.retain(|_, ranges| !ranges.is_empty());
}
