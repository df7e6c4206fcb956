//! The ConfigMaps in which agents report. An agent that may patch one can also make it unusable.

use api::{Object, keys, names};
use protocol::pooler::PoolerReport;

use crate::observe::{ConfigMap, Pod, View};
use crate::plan::Pass;
use crate::plan::shard::ShardState;
use crate::render::patch;

/// Keeps only the reports of `pods`. With `is_ours`, a ConfigMap that names another owner is replaced.
pub fn ensure_reports(shard: &ShardState, pass: &mut Pass, desired: Object, pods: &[String], is_ours: bool) {
    if let Some(map) = pass.get::<ConfigMap>(desired.name()) {
        let is_owned = map.owner().as_ref() == Some(&shard.owner.key);
        let is_spoilt = if is_owned { !map.is_plain() } else { is_ours || map.is_dependent_of(shard.subject) };
        if is_spoilt {
            // Delete the ConfigMap. Agents report again to the one that replaces it.
            if map.has_finalizers() {
                pass.patch(&map, patch::finalizers(&[]));
            } else {
                pass.delete(&map);
            }
            return;
        }
    }
    if let Some(map) = pass.create_or_patch(desired).map(ConfigMap::of) {
        let gone = map.keys().filter(|name| !pods.contains(name));
        pass.patch(&map, patch::without_data(&gone.map(String::as_str).collect::<Vec<_>>()));
    }
}

pub fn pooler_pods<'w>(shard: &ShardState, pass: &Pass<'w>) -> Vec<Pod<'w>> {
    pass.related_with_label(keys::POOLER, shard.owner.name())
}

/// Each pod that is not shutting down, with an empty report if it has made none.
pub fn pooler_reports<'w>(shard: &ShardState, pass: &mut Pass<'w>) -> Vec<(Pod<'w>, PoolerReport)> {
    let stored = pass.get::<ConfigMap>(&names::pooler_reports(shard.owner.name()));
    let with_report = |pod: Pod<'w>| {
        let report: Option<PoolerReport> = stored.and_then(|map| map.decode(pod.name()).ok()?);
        let report = report.filter(|report| report.pod_uid == pod.uid()).unwrap_or_default();
        (pod, report)
    };
    pooler_pods(shard, pass).into_iter().filter(|pod| !pod.terminating()).map(with_report).collect()
}
