//! A shard's Services.

use std::cmp::Reverse;

use api::{
    access::Exposure,
    names,
    object::{Kind, Object},
};

use super::{Planner, tablets::Tablet};
use crate::{
    observe::Service,
    render::{self, patch, shard::NOBODY},
};

impl Planner<'_, '_> {
    /// During an election the Service stays where it was, so that moving it takes one write.
    pub fn point_leader_service(&mut self) {
        let leader = &self.record.last_leader().or(self.heir()).unwrap_or(NOBODY).to_owned();
        let desired = render::shard::leader_service(&self.owner, self.engine, leader);
        let is_exposed = self.spec.tablets.service != Exposure::default();
        match self.pass.owned::<Service>(desired.name()) {
            // A quota or a policy may refuse what `service` asks for, and that must not keep clients from the leader.
            Some(service) if is_exposed && service.tablet != Some(leader.as_str()) => {
                self.pass.patch(&service, patch::selected_tablet(leader))
            }
            service => self.ensure_service(desired, service.is_some()),
        }
    }

    /// Of a shard whose data comes from elsewhere: the tablet that its first election will choose, if nothing changes.
    fn heir(&self) -> Option<&str> {
        let record = &self.record;
        if record.upgrade.is_some() {
            return record.adopted();
        }
        let inherits = record.parent.is_some() || record.trim.is_some() || record.follows_server();
        let able = self.tablets.iter().filter(|tablet| inherits && tablet.member.may_lead());
        // A standby serves reads, for as long as the user likes.
        let rank =
            |it: &&Tablet| (record.follows_server() && it.is_ready(), self.fitness(it), Reverse(it.name.clone()));
        able.max_by_key(rank).map(|tablet| tablet.name.as_str())
    }

    pub fn ensure_other_services(&mut self) {
        let [replicas, tablets] = render::shard::other_services(&self.owner, self.engine);
        let exists = self.pass.exists(Kind::Service, &names::replicas_service(self.owner.name()));
        self.ensure_service(replicas, exists && !self.spec.tablets.service.leader_only);
        self.ensure_service(tablets, false);
    }

    /// A Service is made plain and exposed later, so that it exists even if its `service` is refused.
    fn ensure_service(&mut self, mut service: Object, is_exposed: bool) {
        if self.accepts_tls() {
            render::shard::add_tls_port(&mut service, self.engine);
        }
        if is_exposed {
            render::shard::expose(&mut service, &self.spec.tablets.service);
        }
        self.pass.ensure(service);
    }
}
