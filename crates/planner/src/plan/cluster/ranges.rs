//! Which key ranges of a group have shards and which serve, and the cut-over from old ranges to new.

use api::cluster::Part;
use api::{Explanation, Kind, Reason, keys, names};
use protocol::KeyRange;

use super::{ClusterState, shard_of};
use crate::observe::Shard;
use crate::plan::Pass;
use crate::plan::cluster::{resharding, split, stored_ranges};
use crate::plan::shard::mark_retired;
use crate::render::patch;

/// Pairs each range with whether it serves. Rows do not move by themselves, so where ranges overlap the oldest serves.
pub fn with_serving(ranges: &[KeyRange]) -> Vec<(KeyRange, bool)> {
    let mut marked: Vec<(KeyRange, bool)> = Vec::with_capacity(ranges.len());
    let is_partition = KeyRange::check_partition(ranges).is_ok();
    for range in ranges {
        let is_shadowed = !is_partition && marked.iter().any(|(older, serves)| *serves && older.overlaps(range));
        marked.push((range.clone(), !is_shadowed));
    }
    marked
}

fn serving(ranges: &[KeyRange]) -> Vec<KeyRange> {
    with_serving(ranges).into_iter().filter_map(|(range, serves)| serves.then_some(range)).collect()
}

pub fn cut_over_wait(held: &[String]) -> Option<Explanation> {
    let shards = held.join(",");
    let message = format!(
        "{shards} may hold data that the new shards were never given; take the range out of retiredKeyRanges until \
         the rows are copied, or go ahead with the annotation {}={shards}",
        keys::CUT_OVER
    );
    (!held.is_empty()).then(|| Reason::CutOverHeld.because(message))
}

impl ClusterState<'_, '_> {
    /// A group's ranges that have shards, oldest first.
    pub fn ranges(&self, group: &str) -> &[KeyRange] {
        self.record.ranges.get(group).map_or(&[], Vec::as_slice)
    }

    pub fn serving_ranges(&self, group: &str) -> Vec<KeyRange> {
        serving(self.ranges(group))
    }

    pub fn shard_name(&self, group: &str, range: &KeyRange) -> String {
        names::shard(self.owner.name(), group, range)
    }

    /// The shards of ranges that the spec no longer asks for, and that are not cut over.
    pub fn superseded_shards(&self) -> Vec<String> {
        let mut shards = Vec::new();
        for (group, part) in
            self.parts.iter().filter(|(name, _)| self.is_started(name) && !self.refused_ranges.contains_key(name))
        {
            let Part::Shards { ranges: desired, .. } = part else { continue };
            let splitting = self.splitting_ranges(group, self.ranges(group));
            let is_old = |range: &&KeyRange| !desired.contains(range) && !splitting.iter().any(|it| it.overlaps(range));
            let old = self.ranges(group).iter().filter(is_old);
            shards.extend(old.map(|range| self.shard_name(group, range)));
        }
        shards
    }
}

/// Adds new ranges beside the old, and drops retired ones once their successors can serve. Returns the Shards whose
/// cut-over waits for confirmation.
pub fn track_ranges(cluster: &mut ClusterState, pass: &mut Pass) -> Vec<String> {
    let mut all_held = Vec::new();
    let mut all_retiring = Vec::new();
    for (group, part) in cluster.parts.iter() {
        let Part::Shards { ranges: desired, retired, .. } = part else { continue };
        let mut ranges = existing_ranges(cluster, pass, group, desired);
        stored_ranges::take_in_stored_ranges(cluster, pass, group, &mut ranges);
        split::take_in_cut_overs(cluster, pass, group, &mut ranges);
        let splitting = cluster.splitting_ranges(group, &ranges);
        let is_new = |range: &&KeyRange| !ranges.contains(range) && !splitting.iter().any(|it| it.overlaps(range));
        let added: Vec<KeyRange> = desired.iter().filter(is_new).cloned().collect();
        match resharding::refusal_of_empty_shards(cluster, pass, group, &ranges, &added) {
            Some(refusal) => drop(cluster.refused_ranges.insert(group, refusal)),
            None => ranges.extend(added),
        }

        let (retiring, remaining): (Vec<_>, Vec<_>) = ranges.iter().cloned().partition(|range| retired.contains(range));
        let held: Vec<&KeyRange> =
            retiring.iter().filter(|old| needs_confirmation(cluster, pass, group, old, &remaining)).collect();
        if !retiring.is_empty() && held.is_empty() && can_serve(cluster, pass, group, &remaining) {
            ranges = remaining;
        }
        cluster.record.ranges.insert(group.into(), ranges);
        all_held.extend(held.into_iter().map(|range| cluster.shard_name(group, range)));
        all_retiring.extend(retiring.iter().map(|range| cluster.shard_name(group, range)));
    }
    cluster.record.retired_early.retain(|shard| all_retiring.contains(shard));
    all_held
}

fn existing_ranges(cluster: &ClusterState, pass: &mut Pass, group: &str, desired: &[KeyRange]) -> Vec<KeyRange> {
    let mut ranges = cluster.ranges(group).to_vec();
    if ranges.is_empty() {
        // Without a record, the Shards themselves show which came first.
        let mut shards: Vec<&Shard> = cluster.shards.of_group(group).filter(|shard| !shard.terminating()).collect();
        shards.sort_by_key(|shard| shard.created());
        ranges.extend(shards.into_iter().filter_map(Shard::key_range));
    }
    if !cluster.is_started(group) {
        // A range that never started has nothing to retain.
        ranges.retain(|range| {
            let record = names::record(Kind::Shard.name(), &cluster.shard_name(group, range));
            desired.contains(range) || pass.exists(Kind::ConfigMap, &record)
        });
    }
    ranges
}

fn can_serve(cluster: &ClusterState, pass: &mut Pass, group: &str, ranges: &[KeyRange]) -> bool {
    let serving = serving(ranges);
    KeyRange::check_partition(&serving).is_ok()
        && serving.iter().all(|range| shard_of(cluster, pass, group, range).is_some_and(|shard| shard.is_healthy))
}

/// Whether `old` may have rows that a successor was not given, and no user has said to retire it anyway.
fn needs_confirmation(
    cluster: &mut ClusterState,
    pass: &mut Pass,
    group: &str,
    old: &KeyRange,
    remaining: &[KeyRange],
) -> bool {
    let Some(shard) = shard_of(cluster, pass, group, old) else { return false };
    let successors = remaining.iter().filter(|range| range.overlaps(old));
    let successors: Vec<Option<&Shard>> = successors.map(|range| shard_of(cluster, pass, group, range)).collect();
    if successors.is_empty() {
        return false;
    }
    // This is recorded, because a migration will soon write to the successors without copying any rows.
    if successors.iter().any(|successor| successor.and_then(Shard::data_set).is_none()) {
        cluster.record.retired_early.insert(shard.name().into());
    }
    // Where the engine cannot tell, the old shard may have rows and its successors may have none.
    let may_have_rows = shard.status.written != Some(false);
    let may_be_uncopied = cluster.record.retired_early.contains(shard.name())
        || cluster.seeds_new_shards(group)
        || successors.into_iter().flatten().any(|successor| successor.status.written != Some(true));
    let mut confirmed = cluster.subject.annotation(keys::CUT_OVER).unwrap_or_default().split([',', ' ']);
    may_have_rows && may_be_uncopied && !confirmed.any(|name| name == shard.name())
}

/// Deletes Shards that are cut over, once no dependent still points at them. Returns those that still exist.
pub fn delete_retired_shards(cluster: &ClusterState, pass: &mut Pass) -> Vec<String> {
    let mut remaining = Vec::new();
    for (group, part) in cluster.parts.iter() {
        let Part::Shards { retired, .. } = part else { continue };
        let is_in_use = cluster.components.iter().filter(|other| !other.is_ready()).any(|other| {
            other.name == group || (other.needs_update && cluster.parts.graph.ancestors(&other.name).contains(group))
        });
        let cut_over = retired.iter().filter(|range| !cluster.ranges(group).contains(range));
        let cut_over: Vec<String> = cut_over.map(|range| cluster.shard_name(group, range)).collect();
        for shard in cluster.shards.owned().filter(|shard| !shard.terminating()) {
            if cut_over.iter().any(|name| name == shard.name()) {
                remaining.push(shard.name().into());
                if !is_in_use && mark_retired(pass, shard.name()) {
                    pass.delete(shard);
                } else {
                    pass.patch(shard, patch::stopped(cluster.record.halted.contains(group)));
                }
            }
        }
    }
    remaining
}
