//! Tablets whose volume ties them to a place where they cannot or should not run. A clone is the only way to move one.

use api::engine::Feature;
use protocol::{Deadline, Membership};

use super::ShardState;
use super::homes::{Home, home};
use super::tablets::Tablet;
use crate::observe::Node;
use crate::plan::Pass;
use crate::plan::shard::members;

pub fn replace_stranded_tablets(shard: &mut ShardState, pass: &mut Pass) {
    if shard.record.is_bootstrapping() {
        return replace_lost_bootstrap_member(shard);
    }
    if !shard.engine.has(Feature::Replication) {
        return;
    }
    for tablet in shard.tablets.clone().iter().filter(|tablet| tablet.is_desired()) {
        if is_outside_zones(shard, pass, tablet) || has_lost_its_node(shard, pass, tablet) {
            members::set_membership(shard, &tablet.name, Membership::Replaced);
        }
    }
}

/// If every tablet that could make the first data is on a dead node, a new one does. No volume has any data yet.
fn replace_lost_bootstrap_member(shard: &mut ShardState) {
    let record = &shard.record;
    let has_data = record.adopted().is_some() || record.follows_server() || record.parent.is_some();
    let candidates = || shard.tablets.iter().filter(|tablet| tablet.is_desired() && tablet.member.may_lead());
    if let Some(lost) = candidates().next().map(|tablet| tablet.name.clone())
        && !has_data
        && candidates().all(|tablet| tablet.lost_node().is_some())
    {
        members::set_membership(shard, &lost, Membership::Replaced);
    }
}

fn is_outside_zones(shard: &ShardState, pass: &mut Pass, tablet: &Tablet) -> bool {
    let zones = shard.blueprint(&tablet.member.pool).pool.zones;
    // A pod that was made for these zones is where it may be, whatever its node's label says by now.
    if zones.is_empty() || (tablet.node.is_some() && !shard.needs_new_pod(tablet)) {
        return false;
    }
    let Home::Node(Node { zone: Some(zone), .. }) = home(shard, pass, &tablet.name) else { return false };
    !zones.iter().any(|allowed| allowed == zone)
}

/// Only while another tablet leads: otherwise there is nothing to clone, and an election may need this volume.
fn has_lost_its_node(shard: &ShardState, pass: &mut Pass, tablet: &Tablet) -> bool {
    let Some((since, _)) = tablet.pod.and_then(|pod| pod.unschedulable()) else { return false };
    let Deadline::After(wait) = shard.spec.tablets.failover.replace_after() else { return false };
    matches!(home(shard, pass, &tablet.name), Home::Gone(_))
        && pass.elapsed(since, wait.0)
        && shard.known_leader().is_some_and(|leader| leader.name != tablet.name)
}
