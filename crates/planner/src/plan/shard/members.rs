//! Which tablets a shard should have.

use std::cmp::Reverse;

use api::engine::Feature;
use api::{Kind, keys, names};
use protocol::{Member, Membership, PoolType};

use super::ShardState;
use super::tablets::Tablet;
use crate::plan::Pass;
use crate::plan::shard::observation;

impl ShardState<'_, '_> {
    fn in_pool(&self, pool: &str, membership: Membership) -> impl Iterator<Item = &Tablet<'_>> {
        let regular = self.tablets.iter().filter(|tablet| !tablet.member.is_upgrade_replica());
        regular.filter(move |tablet| tablet.member.pool == pool && tablet.member.membership == membership)
    }
}

pub fn resize_pools<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) {
    let pools = shard.spec.tablets.all_pools();
    for tablet in shard.tablets.clone().into_iter().filter(|tablet| !tablet.member.is_upgrade_replica()) {
        let membership = match tablet.member.membership {
            Membership::Desired if pools.iter().all(|pool| pool.name != tablet.member.pool) => Membership::Surplus,
            Membership::Desired
                if tablet.annotation(keys::REPLACE).is_some() && shard.engine.has(Feature::Replication) =>
            {
                Membership::Replaced
            }
            membership => membership,
        };
        set_membership(shard, &tablet.name, membership);
    }
    for pool in pools {
        while size_of_pool(shard, pool.name) < pool.replicas {
            match shard.in_pool(pool.name, Membership::Surplus).min_by_key(|tablet| expendability(shard, tablet)) {
                Some(surplus) => set_membership(shard, &surplus.name.clone(), Membership::Desired),
                None => drop(add_tablet(shard, pass, pool.name, pool.kind)),
            }
        }
        while size_of_pool(shard, pool.name) > pool.replicas
            && let Some(extra) =
                shard.in_pool(pool.name, Membership::Desired).max_by_key(|tablet| expendability(shard, tablet))
        {
            set_membership(shard, &extra.name.clone(), Membership::Surplus);
        }
    }
}

fn size_of_pool(shard: &ShardState, pool: &str) -> u32 {
    shard.in_pool(pool, Membership::Desired).count() as u32
}

/// The order of scaling in, greatest first: listed in `retire`, unhealthy, follower, fullest zone and node, newest.
fn expendability(shard: &ShardState, tablet: &Tablet) -> impl Ord + use<> {
    let desired = || shard.tablets.iter().filter(|other| other.is_desired());
    let in_zone = desired().filter(|other| other.zone() == tablet.zone()).count();
    let on_node = desired().filter(|other| other.node_name() == tablet.node_name()).count();
    let leads = shard.record.last_leader() == Some(&tablet.name);
    (
        shard.spec.tablets.retire.contains(&tablet.name),
        !tablet.healthy && !leads,
        Reverse(leads),
        in_zone,
        on_node,
        tablet.name.len(),
        tablet.name.clone(),
    )
}

pub fn set_membership(shard: &mut ShardState, name: &str, membership: Membership) {
    let seen = shard.tablets.iter_mut().filter(|tablet| tablet.name == name).map(|tablet| &mut tablet.member);
    seen.chain(shard.record.edit().tablets.get_mut(name)).for_each(|member| member.membership = membership);
}

pub fn add_tablet<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>, pool: &str, kind: PoolType) -> String {
    let name = next_name(shard, pass, pool);
    insert_tablet(shard, pass, &name, Member { pool: pool.into(), kind, ..Member::default() });
    name
}

pub fn next_name(shard: &mut ShardState, pass: &mut Pass, pool: &str) -> String {
    let mut ordinal = shard.record.ordinals.get(pool).copied().unwrap_or(0);
    let name = loop {
        let name = names::tablet(shard.owner.name(), pool, ordinal);
        ordinal += 1;
        // A volume by that name is a retired one, or somebody else's.
        if !shard.record.tablets.contains_key(&name) && !pass.exists(Kind::PersistentVolumeClaim, &name) {
            break name;
        }
    };
    shard.record.edit().ordinals.insert(pool.into(), ordinal);
    name
}

pub fn insert_tablet<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>, name: &str, member: Member) {
    shard.record.edit().tablets.insert(name.into(), member.clone());
    let tablet = observation::observe_tablet(shard, pass, name, member);
    shard.tablets.insert(shard.tablets.partition_point(|other| other.name.as_str() < name), tablet);
}
