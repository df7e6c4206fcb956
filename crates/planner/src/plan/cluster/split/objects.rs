//! Makes a split's children, and removes whichever side is left over.

use api::cluster::Part;
use api::parts::Retention;
use api::shard::ShardSpec;
use api::{Explanation, Kind, Object, Reason, keys, names};
use protocol::{KeyRange, digest};

use super::Split;
use crate::observe::{ConfigMap, PersistentVolumeClaim, Pod, StatefulSet};
use crate::plan::Pass;
use crate::plan::cluster::ClusterState;
use crate::plan::cluster::release::Content;
use crate::plan::shard::{mark_retired, record_of, wait_for_last_log};
use crate::render::{self, patch};

impl ClusterState<'_, '_> {
    pub fn add_split_order(&self, shard: &mut Object) {
        let order = self.record.splits.get(shard.name()).map(|split| protocol::json(&split.order).to_string());
        render::annotate(shard, keys::SPLIT, order.as_deref());
    }
}

/// A Shard that is in none of its group's ranges. `retention` overrides the spec's.
fn render_shard(cluster: &ClusterState, group: &str, range: &KeyRange, retention: Option<Retention>) -> Option<Object> {
    let release = cluster.record.released.get(group)?;
    let Content::Shards(spec) = &release.content else { return None };
    let mut spec = ShardSpec { key_range: range.clone(), restart_token: release.restart.clone(), ..*spec.clone() };
    spec.stopped = cluster.record.halted.contains(group);
    if cluster.record.unstarted.get(group).is_some_and(|ranges| ranges.contains(range)) {
        // Without this, a clone's shard would start empty before it is deleted.
        spec.restore_from = cluster.spec.restore_from_of(group, range);
    }
    if let Some(retention) = retention {
        spec.tablets = spec.tablets.when_deleted(retention);
    }
    let mut shard = render::resources::shard(&cluster.owner.part(group), &cluster.shard_name(group, range), &spec);
    render::annotate(&mut shard, keys::RELEASE, cluster.record.release_count(&[group]).as_deref());
    Some(shard)
}

fn ensure_child(
    cluster: &ClusterState,
    pass: &mut Pass,
    parent: Option<&str>,
    group: &str,
    range: &KeyRange,
    retention: Option<Retention>,
) {
    if let Some(mut child) = render_shard(cluster, group, range, retention) {
        render::annotate(&mut child, keys::PARENT, parent);
        pass.ensure(child);
    }
}

pub fn ensure_children(cluster: &ClusterState, pass: &mut Pass, parent: &str, split: &Split) {
    for range in split.order.children.values() {
        ensure_child(cluster, pass, Some(parent), &split.group, range, None);
    }
}

/// Whether deleting a Shard would do to each of its volumes what `retention` says.
fn volumes_follow(pass: &mut Pass, shard: &str, retention: Retention) -> bool {
    let tablets = record_of(pass, shard).map(|record| record.tablets).unwrap_or_default();
    let mut claims = tablets.keys().filter_map(|name| pass.get::<PersistentVolumeClaim>(name));
    claims.all(|claim| claim.is_retained == (retention == Retention::Retain))
}

/// Deletes the children and their volumes, which hold only copies. Returns what is left to do.
pub fn remove_children(cluster: &ClusterState, pass: &mut Pass, parent: &str, split: &Split) -> Option<Explanation> {
    let children = split.order.children.iter();
    let left: Vec<_> =
        children.filter(|(_, range)| discard_shard(cluster, pass, &split.group, range, Some(parent))).collect();
    left.last().map(|(name, _)| Reason::Withdrawing.because(format!("deleting {name}, which never served")))
}

/// Deletes a shard that never served, with its volumes and its record. Returns whether anything is left of it.
pub fn discard_shard(
    cluster: &ClusterState,
    pass: &mut Pass,
    group: &str,
    range: &KeyRange,
    parent: Option<&str>,
) -> bool {
    let name = cluster.shard_name(group, range);
    // The name may belong to an earlier shard, which must not be deleted.
    if let Some(shard) = cluster.shards.get(pass, &name).filter(|it| it.annotation(keys::PARENT) == parent) {
        let is_doomed = shard.spec().is_some_and(|it| it.tablets.storage.when_deleted == Retention::Delete);
        if is_doomed && shard.observed() && volumes_follow(pass, &name, Retention::Delete) {
            pass.delete(shard);
        } else {
            ensure_child(cluster, pass, parent, group, range, Some(Retention::Delete));
        }
    } else if record_of(pass, &name).is_some_and(|record| record.parent.is_some() == parent.is_some()) {
        let record = pass.get::<ConfigMap>(&names::record(Kind::Shard.name(), &name));
        record.iter().for_each(|record| pass.delete(record));
    } else {
        return false;
    }
    true
}

/// Deletes the parent, and keeps its volumes. Returns what is left to do.
pub fn remove_parent(cluster: &ClusterState, pass: &mut Pass, parent: &str, split: &Split) -> Option<Explanation> {
    let shard = cluster.shards.get(pass, parent)?;
    let is_published = cluster.published.contains_key(&split.group);
    let is_mounted = is_published && refresh_shard_maps(cluster, pass, &split.group);
    let mut children = split.order.children.keys();
    let leaderless = children.find(|name| cluster.shards.owned_named(name).is_none_or(|it| it.status.leader.is_none()));
    let wait = leaderless.map(|child| Reason::CutOver.because(format!("waiting for {child} to take writes")));
    let wait = wait.or_else(|| wait_for_last_log(pass, parent).map(|wait| Reason::CutOver.because(wait)));

    // The parent is about to go, so it ignores changes to the group's spec, except to `backup`: it may still need to
    // reach the store.
    if let Some(spec) = shard.spec() {
        let (tablets, stopped) =
            (spec.tablets.when_deleted(Retention::Retain), cluster.record.halted.contains(&split.group));
        let backup = cluster.spec.backup_of(&split.group);
        let spec = ShardSpec { tablets, stopped, paused: false, backup, ..spec };
        let mut desired = render::resources::shard(&cluster.owner.part(&split.group), parent, &spec);
        cluster.add_split_order(&mut desired);
        let is_kept = pass.ensure(desired).is_some_and(Object::observed);
        if is_kept
            && is_mounted
            && wait.is_none()
            && volumes_follow(pass, parent, Retention::Retain)
            && mark_retired(pass, parent)
        {
            pass.delete(shard);
        }
    }
    wait.or_else(|| Some(Reason::CutOver.because("the new shards serve; deleting the old one, but not its volumes")))
}

/// Annotates pods, so that the kubelet updates their shard map now, not in a minute. Returns whether all are annotated.
fn refresh_shard_maps(cluster: &ClusterState, pass: &mut Pass, group: &str) -> bool {
    let processes = cluster.parts.iter().filter(|(_, part)| matches!(part, Part::Exec(_) | Part::Scheduler(_)));
    let (latest, mut is_done) = (digest(&cluster.published), true);
    for (name, _) in processes.filter(|(name, _)| cluster.parts.graph.ancestors(name).contains(group)) {
        let Some(set) = pass.get::<StatefulSet>(&names::set(cluster.owner.name(), name)) else { continue };
        for ordinal in set.first_ordinal..set.first_ordinal.saturating_add(set.replicas) {
            let Some(pod) = pass.get::<Pod>(&format!("{}-{ordinal}", set.name())) else { continue };
            is_done &= pod.annotation(keys::SHARD_MAP) == Some(&latest);
            pass.patch(&pod, patch::annotation(keys::SHARD_MAP, Some(&latest)));
        }
    }
    is_done
}
