//! Which tablets a shard should have.

use std::cmp::Reverse;

use api::{engine::Feature, keys, names, object::Kind};
use protocol::member::{Member, Membership, PoolType};

use super::{Planner, tablets::Tablet};

impl Planner<'_, '_> {
    pub fn resize_pools(&mut self) {
        let pools = self.spec.tablets.all_pools();
        for tablet in self.tablets.clone().into_iter().filter(|tablet| !tablet.member.is_understudy()) {
            let standing = match tablet.member.standing {
                Membership::Desired if pools.iter().all(|pool| pool.name != tablet.member.pool) => Membership::Surplus,
                Membership::Desired
                    if tablet.annotation(keys::REPLACE).is_some() && self.engine.has(Feature::Replication) =>
                {
                    Membership::Replaced
                }
                standing => standing,
            };
            self.set_membership(&tablet.name, standing);
        }
        for pool in pools {
            while self.size_of_pool(pool.name) < pool.replicas {
                match self.in_pool(pool.name, Membership::Surplus).min_by_key(|tablet| self.expendability(tablet)) {
                    Some(surplus) => self.set_membership(&surplus.name.clone(), Membership::Desired),
                    None => drop(self.add_tablet(pool.name, pool.kind)),
                }
            }
            while self.size_of_pool(pool.name) > pool.replicas
                && let Some(extra) =
                    self.in_pool(pool.name, Membership::Desired).max_by_key(|tablet| self.expendability(tablet))
            {
                self.set_membership(&extra.name.clone(), Membership::Surplus);
            }
        }
    }

    fn size_of_pool(&self, pool: &str) -> u32 {
        self.in_pool(pool, Membership::Desired).count() as u32
    }

    fn in_pool(&self, pool: &str, standing: Membership) -> impl Iterator<Item = &Tablet<'_>> {
        let regular = self.tablets.iter().filter(|tablet| !tablet.member.is_understudy());
        regular.filter(move |tablet| tablet.member.pool == pool && tablet.member.standing == standing)
    }

    /// The greatest goes first: named in the spec, unhealthy, a follower, from the fullest zone and node, the newest.
    fn expendability(&self, tablet: &Tablet) -> impl Ord + use<> {
        let desired = || self.tablets.iter().filter(|other| other.is_desired());
        let in_zone = desired().filter(|other| other.zone() == tablet.zone()).count();
        let on_node = desired().filter(|other| other.node_name() == tablet.node_name()).count();
        let leads = self.record.last_leader() == Some(&tablet.name);
        (
            self.spec.tablets.retire.contains(&tablet.name),
            !tablet.healthy && !leads,
            Reverse(leads),
            in_zone,
            on_node,
            tablet.name.len(),
            tablet.name.clone(),
        )
    }

    pub fn set_membership(&mut self, name: &str, standing: Membership) {
        let seen = self.tablets.iter_mut().filter(|tablet| tablet.name == name).map(|tablet| &mut tablet.member);
        seen.chain(self.record.edit().tablets.get_mut(name)).for_each(|member| member.standing = standing);
    }

    pub fn add_tablet(&mut self, pool: &str, kind: PoolType) -> String {
        let mut ordinal = self.record.ordinals.get(pool).copied().unwrap_or(0);
        let name = loop {
            let name = names::tablet(self.owner.name(), pool, ordinal);
            ordinal += 1;
            // A volume by that name is a retired one, or somebody else's.
            if !self.record.tablets.contains_key(&name) && !self.pass.exists(Kind::PersistentVolumeClaim, &name) {
                break name;
            }
        };
        self.record.edit().ordinals.insert(pool.into(), ordinal);
        self.insert_tablet(&name, Member { pool: pool.into(), kind, ..Member::default() });
        name
    }

    pub fn insert_tablet(&mut self, name: &str, member: Member) {
        self.record.edit().tablets.insert(name.into(), member.clone());
        let tablet = self.observe_tablet(name, member);
        self.tablets.insert(self.tablets.partition_point(|other| other.name.as_str() < name), tablet);
    }
}
