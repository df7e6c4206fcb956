//! Makes a split's children, and removes whichever side is left over.

use api::{
    cluster::Part,
    keys, names,
    object::{Kind, Object},
    parts::Retention,
    reason::{Explanation, Reason},
    shard::ShardSpec,
};
use protocol::{digest, key_range::KeyRange};

use super::Split;
use crate::{
    observe::{ConfigMap, PersistentVolumeClaim, Pod, StatefulSet},
    plan::{
        cluster::{Planner, release::Content},
        shard::{mark_retired, record_of, wait_for_last_log},
    },
    render::{self, patch},
};

impl Planner<'_, '_> {
    pub(in crate::plan::cluster) fn add_split_order(&self, shard: &mut Object) {
        let order = self.record.splits.get(shard.name()).map(|split| protocol::json(&split.order).to_string());
        render::annotate(shard, keys::SPLIT, order.as_deref());
    }

    /// A Shard that is in none of its group's ranges. `retention` overrides the spec's.
    fn render_shard(&self, group: &str, range: &KeyRange, retention: Option<Retention>) -> Option<Object> {
        let release = self.record.released.get(group)?;
        let Content::Shards(spec) = &release.content else { return None };
        let mut spec = ShardSpec { key_range: range.clone(), restart_token: release.restart.clone(), ..*spec.clone() };
        spec.stopped = self.record.halted.contains(group);
        if self.record.unstarted.get(group).is_some_and(|ranges| ranges.contains(range)) {
            // Without this, a clone's shard would start empty before it is deleted.
            spec.restore_from = self.spec.restore_from_of(group, range);
        }
        if let Some(retention) = retention {
            spec.tablets = spec.tablets.when_deleted(retention);
        }
        let mut shard = render::resources::shard(&self.owner.part(group), &self.shard_name(group, range), &spec);
        render::annotate(&mut shard, keys::RELEASE, self.record.release_count(&[group]).as_deref());
        Some(shard)
    }

    fn ensure_child(&mut self, parent: Option<&str>, group: &str, range: &KeyRange, retention: Option<Retention>) {
        if let Some(mut child) = self.render_shard(group, range, retention) {
            render::annotate(&mut child, keys::PARENT, parent);
            self.pass.ensure(child);
        }
    }

    pub(super) fn ensure_children(&mut self, parent: &str, split: &Split) {
        for range in split.order.children.values() {
            self.ensure_child(Some(parent), &split.group, range, None);
        }
    }

    /// Whether deleting a Shard would do to each of its volumes what `retention` says.
    fn volumes_follow(&mut self, shard: &str, retention: Retention) -> bool {
        let tablets = record_of(self.pass, shard).map(|record| record.tablets).unwrap_or_default();
        let mut claims = tablets.keys().filter_map(|name| self.pass.get::<PersistentVolumeClaim>(name));
        claims.all(|claim| claim.is_retained == (retention == Retention::Retain))
    }

    /// Their volumes hold only copies, and go with them. Returns what is left to do.
    pub(super) fn remove_children(&mut self, parent: &str, split: &Split) -> Option<Explanation> {
        let children = split.order.children.iter();
        let left: Vec<_> =
            children.filter(|(_, range)| self.discard_shard(&split.group, range, Some(parent))).collect();
        left.last().map(|(name, _)| Reason::Withdrawing.because(format!("deleting {name}, which never served")))
    }

    /// Deletes a shard that never served, with its volumes and its record. Returns whether anything is left of it.
    pub(in crate::plan::cluster) fn discard_shard(
        &mut self,
        group: &str,
        range: &KeyRange,
        parent: Option<&str>,
    ) -> bool {
        let name = self.shard_name(group, range);
        // The name may be an earlier shard's.
        if let Some(shard) = self.shards.get(self.pass, &name).filter(|it| it.annotation(keys::PARENT) == parent) {
            let is_doomed = shard.spec().is_some_and(|it| it.tablets.storage.when_deleted == Retention::Delete);
            if is_doomed && shard.observed() && self.volumes_follow(&name, Retention::Delete) {
                self.pass.delete(shard);
            } else {
                self.ensure_child(parent, group, range, Some(Retention::Delete));
            }
        } else if record_of(self.pass, &name).is_some_and(|record| record.parent.is_some() == parent.is_some()) {
            let record = self.pass.get::<ConfigMap>(&names::record(Kind::Shard.name(), &name));
            record.iter().for_each(|record| self.pass.delete(record));
        } else {
            return false;
        }
        true
    }

    /// Its volumes are kept. Returns what is left to do.
    pub(super) fn remove_parent(&mut self, parent: &str, split: &Split) -> Option<Explanation> {
        let shard = self.shards.get(self.pass, parent)?;
        let is_published = self.published.contains_key(&split.group);
        let is_mounted = is_published && self.refresh_shard_maps(&split.group);
        let mut children = split.order.children.keys();
        let leaderless =
            children.find(|name| self.shards.owned_named(name).is_none_or(|it| it.status.leader.is_none()));
        let wait = leaderless.map(|child| Reason::CutOver.because(format!("waiting for {child} to take writes")));
        let wait = wait.or_else(|| wait_for_last_log(self.pass, parent).map(|wait| Reason::CutOver.because(wait)));

        // Whatever else the group's spec has come to say is of no concern to a shard that is about to go. It may still
        // need the way to the store.
        if let Some(spec) = shard.spec() {
            let (tablets, stopped) =
                (spec.tablets.when_deleted(Retention::Retain), self.record.halted.contains(&split.group));
            let backup = self.spec.backup_of(&split.group);
            let spec = ShardSpec { tablets, stopped, paused: false, backup, ..spec };
            let mut desired = render::resources::shard(&self.owner.part(&split.group), parent, &spec);
            self.add_split_order(&mut desired);
            let is_kept = self.pass.ensure(desired).is_some_and(Object::observed);
            if is_kept
                && is_mounted
                && wait.is_none()
                && self.volumes_follow(parent, Retention::Retain)
                && mark_retired(self.pass, parent)
            {
                self.pass.delete(shard);
            }
        }
        wait.or_else(|| {
            Some(Reason::CutOver.because("the new shards serve; deleting the old one, but not its volumes"))
        })
    }

    /// A kubelet takes a minute to update a mounted file, unless the pod changes. Returns whether every pod has.
    fn refresh_shard_maps(&mut self, group: &str) -> bool {
        let processes = self.parts.iter().filter(|(_, part)| matches!(part, Part::Exec(_) | Part::Scheduler(_)));
        let (latest, mut is_done) = (digest(&self.published), true);
        for (name, _) in processes.filter(|(name, _)| self.parts.graph.ancestors(name).contains(group)) {
            let Some(set) = self.pass.get::<StatefulSet>(&names::set(self.owner.name(), name)) else { continue };
            for ordinal in set.first_ordinal..set.first_ordinal.saturating_add(set.replicas) {
                let Some(pod) = self.pass.get::<Pod>(&format!("{}-{ordinal}", set.name())) else { continue };
                is_done &= pod.annotation(keys::SHARD_MAP) == Some(&latest);
                self.pass.patch(&pod, patch::annotation(keys::SHARD_MAP, Some(&latest)));
            }
        }
        is_done
    }
}
