//! How splits bear on a group's ranges.

use api::cluster::Part;
use api::keys;
use protocol::{KeyRange, SplitStep};

use super::Split;
use crate::plan::Pass;
use crate::plan::cluster::ClusterState;
use crate::plan::shard::{has_taken_over, record_of};

impl<'a> ClusterState<'a, '_> {
    /// The ranges that the spec puts in the place of `range`, if that takes a split.
    fn children_of(&self, group: &str, range: &KeyRange, existing: &[KeyRange]) -> Option<Vec<KeyRange>> {
        self.spec.sharding(group)?;
        let Some(Part::Shards { ranges: desired, .. }) = self.parts.get(group) else { return None };
        // Resharding by hand may have begun before the group had `sharding`.
        let is_alone = || existing.iter().all(|other| other == range || !other.overlaps(range));
        if desired.binary_search(range).is_ok() { None } else { range.subdivision_in(desired).filter(|_| is_alone()) }
    }

    /// The group, the parent's range and the children's ranges of each split that the spec asks for.
    pub fn wanted_splits(&self) -> Vec<(&'a str, KeyRange, Vec<KeyRange>)> {
        let of_group = |(group, _): (&'a str, _)| {
            let ranges = self.ranges(group);
            ranges.iter().filter_map(move |range| Some((group, range.clone(), self.children_of(group, range, ranges)?)))
        };
        self.parts.iter().flat_map(of_group).collect()
    }

    pub fn is_wanted(&self, Split { group, order, .. }: &Split) -> bool {
        let wanted = self.children_of(group, &order.range, self.ranges(group));
        wanted.is_some_and(|wanted| {
            wanted.len() == order.children.len() && order.children.values().all(|it| wanted.contains(it))
        })
    }

    /// The ranges within which only a split may add shards.
    pub fn splitting_ranges(&self, group: &str, existing: &[KeyRange]) -> Vec<KeyRange> {
        let begun = self.record.splits.values().filter(|split| split.group == group).map(|split| &split.order.range);
        let wanted = existing.iter().filter(|range| self.children_of(group, range, existing).is_some());
        begun.chain(wanted).cloned().collect()
    }

    /// The children that have been made, and do not serve yet.
    pub fn pending_ranges(&self, group: &str) -> impl Iterator<Item = &KeyRange> {
        let is_copying = |split: &&Split| matches!(split.order.step, SplitStep::Follow | SplitStep::CutOver);
        let splits = self.record.splits.values().filter(move |split| split.group == group).filter(is_copying);
        splits.flat_map(|split| split.order.children.values())
    }
}

/// Leaves in `ranges` either a parent or its children, as the parent's record has decided.
pub fn take_in_cut_overs(cluster: &mut ClusterState, pass: &mut Pass, group: &str, ranges: &mut Vec<KeyRange>) {
    if !cluster.record.ranges.contains_key(group) {
        recall_splits(cluster, group);
    }
    for (parent, mut split) in cluster.record.splits.clone().into_iter().filter(|(_, split)| split.group == group) {
        if split.order.step != SplitStep::Retire && has_cut_over(cluster, pass, &parent, &split) {
            split.order.serial += 1;
            split.order.step = SplitStep::Retire;
            pass_jobs_on(cluster, pass, &parent, &split);
            cluster.record.splits.insert(parent, split.clone());
        }
        if !ranges.contains(&split.order.range) {
            continue;
        }
        ranges.retain(|range| !split.order.children.values().any(|child| child == range));
        if split.order.step == SplitStep::Retire {
            let mut children: Vec<KeyRange> = split.order.children.into_values().collect();
            children.sort();
            let replace = |range: KeyRange| if range == split.order.range { children.clone() } else { vec![range] };
            *ranges = ranges.drain(..).flat_map(replace).collect();
        }
    }
}

/// Rebuilds the splits of a lost record from the Shards' annotations.
fn recall_splits(cluster: &mut ClusterState, group: &str) {
    for shard in cluster.shards.of_group(group) {
        if let Some(order) = shard.split_order() {
            cluster.record.splits.insert(shard.name().into(), Split { group: group.into(), order, failed_at: None });
        }
    }
}

fn has_cut_over(cluster: &ClusterState, pass: &mut Pass, parent: &str, split: &Split) -> bool {
    let record = record_of(pass, parent);
    if record.is_some_and(|record| record.was_split() && record.data_set().as_ref() == Some(&split.order.data_set)) {
        return true;
    }
    // The parent's record may have been lost since.
    let children = split.order.children.keys().filter_map(|name| cluster.shards.owned_named(name));
    let mut children = children.filter(|child| child.annotation(keys::PARENT) == Some(parent));
    children.any(|child| has_taken_over(pass, child.name(), parent))
}

/// What has run on the parent's data has run on the children's.
fn pass_jobs_on(cluster: &mut ClusterState, pass: &mut Pass, parent: &str, split: &Split) {
    for child in split.order.children.keys() {
        let Some(data_set) = record_of(pass, child).map(|record| record.name_of_data()) else { continue };
        for prepared in cluster.record.prepared.values_mut().filter(|prepared| prepared.contains_key(parent)) {
            prepared.insert(child.clone(), data_set.clone());
        }
        for runs in cluster.record.shard_jobs.values_mut() {
            let Some(completed) = runs.get(parent).map(|run| run.history.completed.clone()) else { continue };
            let run = runs.entry(child.clone()).or_default();
            run.data_set = data_set.clone();
            run.history.restore(completed);
        }
        for missed in cluster.record.missed.values_mut().filter(|missed| missed.contains(parent)) {
            missed.insert(child.clone());
        }
    }
    cluster.record.prepared.values_mut().for_each(|prepared| drop(prepared.remove(parent)));
}
