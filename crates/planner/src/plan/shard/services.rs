//! A shard's Services.

use std::cmp::Reverse;

use api::access::Exposure;
use api::{Kind, Object, names};

use super::ShardState;
use super::tablets::Tablet;
use crate::observe::Service;
use crate::plan::Pass;
use crate::render::shard::NOBODY;
use crate::render::{self, patch};

impl ShardState<'_, '_> {
    /// For a shard whose data comes from elsewhere: the tablet that its first election will choose, if nothing changes.
    fn candidate(&self) -> Option<&str> {
        let record = &self.record;
        if record.upgrade.is_some() {
            return record.adopted();
        }
        let inherits = record.parent.is_some() || record.trim.is_some() || record.follows_server();
        let able = self.tablets.iter().filter(|tablet| inherits && tablet.member.may_lead());
        // A standby may serve reads for a long time, so prefer a tablet that is ready.
        let rank =
            |it: &&Tablet| (record.follows_server() && it.is_ready(), self.fitness(it), Reverse(it.name.clone()));
        able.max_by_key(rank).map(|tablet| tablet.name.as_str())
    }
}

/// During an election the Service stays where it was, so that moving it takes one write.
pub fn point_leader_service(shard: &ShardState, pass: &mut Pass) {
    if shard.has_given_up_its_names() {
        return;
    }
    let leader = &shard.record.last_leader().or(shard.candidate()).unwrap_or(NOBODY).to_owned();
    let desired = render::shard::leader_service(&shard.owner, shard.engine, leader);
    let is_exposed = shard.spec.tablets.service != Exposure::default();
    match pass.owned::<Service>(desired.name()) {
        // A quota or a policy may refuse what `service` asks for, and that must not keep clients from the leader.
        Some(service) if is_exposed && service.tablet != Some(leader.as_str()) => {
            pass.patch(&service, patch::selected_tablet(leader))
        }
        service => ensure_service(shard, pass, desired, service.is_some()),
    }
}

pub fn ensure_other_services(shard: &ShardState, pass: &mut Pass) {
    let [replicas, tablets] = render::shard::other_services(&shard.owner, shard.engine);
    let exists = pass.exists(Kind::Service, &names::replicas_service(shard.owner.name()));
    if !shard.has_given_up_its_names() {
        ensure_service(shard, pass, replicas, exists && !shard.spec.tablets.service.leader_only);
    }
    ensure_service(shard, pass, tablets, false);
}

/// A Service is made plain and exposed later, so that it exists even if its `service` is refused.
fn ensure_service(shard: &ShardState, pass: &mut Pass, mut service: Object, is_exposed: bool) {
    if shard.accepts_tls() {
        render::shard::add_tls_port(&mut service, shard.engine);
    }
    if is_exposed {
        render::shard::expose(&mut service, &shard.spec.tablets.service);
    }
    pass.ensure(service);
}
