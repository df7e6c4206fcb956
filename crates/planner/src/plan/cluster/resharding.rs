//! Manual resharding: new ranges that no split can produce. Their shards begin empty, and the user moves the rows.

use api::cluster::Part;
use api::{Reason, keys};
use protocol::KeyRange;

use super::{ClusterState, shard_of};
use crate::plan::Pass;
use crate::plan::shard::comes_from_split;
use crate::plan::status::Stall;

impl ClusterState<'_, '_> {
    /// Whether a shard of the group may have rows that came from a job or an init script, and not from the old shards.
    pub fn seeds_new_shards(&self, group: &str) -> bool {
        let has_script =
            matches!(self.parts.get(group), Some(Part::Shards { tablets, .. }) if tablets.init_script_secret.is_some());
        let mut jobs = self.parts.iter().filter(|(_, part)| matches!(part, Part::Job(..) | Part::SchedulerJob(_)));
        has_script || jobs.any(|(job, _)| self.parts.graph.ancestors(job).contains(group))
    }
}

/// Why the ranges in `added` get no shards. A user whose group is split automatically expects the rows to follow the
/// ranges, so empty shards are made there only once an annotation confirms it.
pub fn refusal_of_empty_shards(
    cluster: &ClusterState,
    pass: &mut Pass,
    group: &str,
    existing: &[KeyRange],
    added: &[KeyRange],
) -> Option<Stall> {
    let Some(Part::Shards { ranges: desired, .. }) = cluster.parts.get(group) else { return None };
    let consent = format!("{group}/{}", desired.len());
    if added.is_empty()
        || cluster.subject.annotation(keys::RESHARD).unwrap_or_default().split([',', ' ']).any(|it| it == consent)
    {
        return None;
    }
    let replaced = existing.iter().filter(|old| !desired.contains(old) && added.iter().any(|new| new.overlaps(old)));
    let mut with_data = replaced.filter(|old| {
        // Reverting the commit that split a group may take `sharding` away too.
        let name = cluster.shard_name(group, old);
        let is_split = cluster.spec.sharding(group).is_some() || comes_from_split(pass, &name);
        is_split && shard_of(cluster, pass, group, old).is_none_or(|shard| shard.status.written != Some(false))
    });
    let message = format!(
        "group {group}: {}. Or, to start empty shards and move the rows by hand, annotate the Cluster with {}={consent}",
        api::sharding::unreachable(with_data.next()?),
        keys::RESHARD
    );
    Some(Stall::of(Reason::RangesUnreachable, message))
}
