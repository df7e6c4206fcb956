//! A shard's network policy. Policies add up, so a rule of ours that admits everybody would void the namespace's own.

use std::collections::BTreeMap;

use api::{keys, object::Kind, tablets::NetworkPolicy};

use crate::{
    observe,
    plan::shard::Planner,
    render::{self, Owner},
};

type Labels = BTreeMap<String, String>;

impl Planner<'_, '_> {
    pub fn ensure_network_policy(&mut self) {
        let stated = self.spec.tablets.network_policy;
        if stated == NetworkPolicy::None {
            return self.pass.related_of_kind(Kind::NetworkPolicy).for_each(|policy| self.pass.delete(policy));
        }
        let (mut clients, mut peers) = (vec![self.engine.port], Vec::from_iter(self.engine.peer_port));
        if self.accepts_tls() {
            clients.push(self.engine.tls_port());
            peers.extend(self.engine.tls.peer_port);
        }
        let mode = self.network_mode();
        let mut policy = render::shard::network_policy_for(&self.owner, mode, clients, peers, &self.relatives());
        if self.spec.tablets.pooler.is_some() || !self.pooler_pods().is_empty() {
            render::pooler::admit(&mut policy, self.owner.name());
        }
        if !self.was_opened_before_auto() {
            render::annotate(&mut policy, keys::NETWORK_POLICY, protocol::json(&stated).as_str());
        }
        self.pass.ensure(policy);
    }

    /// Whether the poolers need a policy: so as to be no way around the tablets', or to reach each other under the user's.
    pub fn closes_poolers(&mut self, owner: &Owner) -> bool {
        let template = self.spec.tablets.pooler.as_ref().and_then(|pooler| pooler.template.as_ref());
        let own = template.and_then(|template| template.typed().metadata?.labels).unwrap_or_default();
        let labels = [self.spec.pod_defaults.labels.clone(), own, owner.labels.clone()].into_iter().flatten().collect();
        let follows_policies =
            self.spec.tablets.network_policy == NetworkPolicy::Auto && !self.was_opened_before_auto();
        self.network_mode() == NetworkPolicy::Closed || (follows_policies && self.is_any_isolated(&[labels]))
    }

    /// What `Auto` means now.
    fn network_mode(&mut self) -> NetworkPolicy {
        let stated = self.spec.tablets.network_policy;
        match stated {
            NetworkPolicy::Auto if self.are_tablets_isolated() && !self.was_opened_before_auto() => {
                NetworkPolicy::Closed
            }
            NetworkPolicy::Auto => NetworkPolicy::Open,
            _ => stated,
        }
    }

    /// Whether clients may depend on the policy of an operator whose default was `Open`. An upgrade must not cut them off.
    fn was_opened_before_auto(&mut self) -> bool {
        let ours = self.pass.owned::<observe::NetworkPolicy>(self.owner.name());
        self.spec.tablets.network_policy == NetworkPolicy::Auto
            && ours.is_some_and(|policy| policy.annotation(keys::NETWORK_POLICY).is_none())
            && self.are_tablets_isolated()
    }

    /// Pods that are yet to be made count too, in either role.
    fn are_tablets_isolated(&mut self) -> bool {
        let mut pods = Vec::new();
        for tablet in &self.tablets {
            let (users, _) = self.blueprint(&tablet.member.pool).user_labels_and_annotations();
            for role in ["leader", "follower"] {
                let live = [(keys::TABLET, &*tablet.name), (keys::POOL, &tablet.member.pool), (keys::ROLE, role)];
                let live = live.map(|(key, value)| (key.into(), value.into())).into();
                pods.push([users.clone(), self.owner.labels.clone(), live].into_iter().flatten().collect());
            }
            pods.extend(tablet.pod.map(|pod| pod.labels()));
        }
        self.is_any_isolated(&pods)
    }

    fn is_any_isolated(&mut self, pods: &[Labels]) -> bool {
        let mut users = self.pass.all::<observe::NetworkPolicy>();
        users.retain(|policy| policy.label(keys::MANAGED).is_none());
        users.iter().any(|policy| pods.iter().any(|labels| policy.isolates(labels)))
    }
}
