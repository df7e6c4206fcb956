//! Builds a [`Layout`] from live objects.

use std::collections::BTreeMap;

use api::rebalance::RebalanceSpec;
use api::shard::TabletStatus;
use api::{ConditionType, Object, keys};
use jiff::Timestamp;
use protocol::PoolType;

use super::{Layout, Node, Shard, Tablet, schedulable};
use crate::observe::{self, Pod, View};
use crate::plan::Pass;

pub struct Survey {
    pub layout: Layout,
    /// The shards that are left alone, and why.
    pub skipped: BTreeMap<String, String>,
    /// When the first leader that is too young to move will be old enough.
    pub next_change: Option<Timestamp>,
}

/// `pod` finds a tablet's pod, and is asked only if tablets are to move.
pub fn survey<'a>(
    spec: &RebalanceSpec,
    shards: &[&Object],
    nodes: &[&Object],
    mut pod: impl FnMut(&str) -> Option<&'a Object>,
    now: Timestamp,
) -> Survey {
    let shards: Vec<_> = shards.iter().copied().map(observe::Shard::of).collect();
    let nodes: Vec<_> = nodes.iter().copied().map(observe::Node::of).collect();
    survey_views(spec, shards.iter(), &nodes, |name| pod(name).map(Pod::of), now)
}

pub(super) fn survey_in<'s, 'w: 's>(
    pass: &mut Pass,
    spec: &RebalanceSpec,
    shards: impl Iterator<Item = &'s observe::Shard<'w>>,
) -> Survey {
    let (nodes, now) = (pass.all(), pass.now);
    survey_views(spec, shards, &nodes, |name| pass.get(name), now)
}

fn survey_views<'s, 'w: 's, 'p>(
    spec: &RebalanceSpec,
    shards: impl Iterator<Item = &'s observe::Shard<'w>>,
    nodes: &[observe::Node],
    mut pod: impl FnMut(&str) -> Option<Pod<'p>>,
    now: Timestamp,
) -> Survey {
    let describe = |node: &observe::Node| Node {
        name: node.name().into(),
        zone: node.zone.map(Into::into),
        cordoned: node.is_cordoned || !node.is_ready,
        excluded: spec.node_selector.iter().any(|(key, value)| node.label(key) != Some(value)),
    };
    let index: BTreeMap<&str, usize> = nodes.iter().enumerate().map(|(index, node)| (node.name(), index)).collect();
    let mut tablet = |status: &TabletStatus| {
        let barred = if spec.move_replicas { barred_nodes(pod(&status.name), nodes) } else { Vec::new() };
        Some(Tablet {
            node: *index.get(status.node.as_deref()?)?,
            name: status.name.clone(),
            voter: status.r#type == PoolType::Voter,
            read_only: status.r#type == PoolType::ReadOnly,
            eligible: status.eligible,
            barred,
        })
    };
    let mut survey = Survey {
        layout: Layout { nodes: nodes.iter().map(describe).collect(), shards: Vec::new() },
        skipped: BTreeMap::new(),
        next_change: None,
    };

    for shard in shards.filter(|shard| spec.cluster.is_none() || shard.label(keys::CLUSTER) == spec.cluster.as_deref())
    {
        let tablets: Vec<Tablet> = shard.status.tablets.iter().filter_map(&mut tablet).collect();
        let leader = tablets.iter().position(|tablet| shard.status.leader.as_ref() == Some(&tablet.name));
        let cools_at = cool_down_ends(spec, shard).filter(|at| *at > now);
        survey.next_change = survey.next_change.into_iter().chain(cools_at).min();
        let skipped = match why_unfit(shard) {
            Some(why) => Some(why),
            None if spec.cool_down.is_some() && shard.status.leader_chosen_by_user => {
                Some("a user's Switchover chose its leader".into())
            }
            None => cools_at.map(|_| "its leader is younger than the cool-down".into()),
        };
        survey.layout.shards.push(Shard {
            name: shard.name().into(),
            tablets,
            leader,
            preferred_zones: shard.preferred_leader_zones(),
            fixed: skipped.is_some(),
        });
        survey.skipped.extend(skipped.map(|why| (shard.name().into(), why)));
    }
    survey
}

/// The nodes that a pod does not fit: all of them, if there is no pod.
fn barred_nodes(pod: Option<Pod>, nodes: &[observe::Node]) -> Vec<usize> {
    let spec = pod.map(|pod| pod.spec());
    (0..nodes.len()).filter(|node| spec.as_ref().is_none_or(|spec| !schedulable::admits(spec, &nodes[*node]))).collect()
}

fn cool_down_ends(spec: &RebalanceSpec, shard: &observe::Shard) -> Option<Timestamp> {
    let since: Timestamp = shard.status.leader_since.as_ref()?.parse().ok()?;
    since.checked_add(spec.cool_down?.0).ok()
}

/// Why a shard is in no state to be disturbed.
fn why_unfit(shard: &observe::Shard) -> Option<String> {
    if let Some(unhealthy) = shard.condition(ConditionType::Healthy).filter(|healthy| !healthy.is_true) {
        Some(format!("it is not healthy: {}", unhealthy.explanation().message))
    } else if shard.is_paused {
        Some("it is paused".into())
    } else if !shard.observed() || shard.terminating() || shard.is_updating || !shard.status.orphaned_tablets.is_empty()
    {
        Some("it is changing".into())
    } else {
        None
    }
}
