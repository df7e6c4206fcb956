//! A shard's network policy. Policies add up, so a rule of ours that admits everybody would void the namespace's own.

use std::collections::BTreeMap;

use api::tablets::NetworkPolicy;
use api::{Kind, keys};

use crate::observe;
use crate::plan::Pass;
use crate::plan::shard::ShardState;
use crate::plan::shard::reports::pooler_pods;
use crate::render::{self, Owner};

type Labels = BTreeMap<String, String>;

pub fn ensure_network_policy(shard: &ShardState, pass: &mut Pass) {
    let stated = shard.spec.tablets.network_policy;
    if stated == NetworkPolicy::None {
        return pass.related_of_kind(Kind::NetworkPolicy).for_each(|policy| pass.delete(policy));
    }
    let (mut clients, mut peers) = (vec![shard.engine.port], Vec::from_iter(shard.engine.peer_port));
    if shard.accepts_tls() {
        clients.push(shard.engine.tls_port());
        peers.extend(shard.engine.tls.peer_port);
    }
    let mode = network_mode(shard, pass);
    let mut policy = render::shard::network_policy_for(&shard.owner, mode, clients, peers, &shard.relatives());
    if shard.spec.tablets.pooler.is_some() || !pooler_pods(shard, pass).is_empty() {
        render::proxy::admit(&mut policy, (keys::POOLER, shard.owner.name().into()), shard.engine);
    }
    if let Some(router) = &shard.spec.routed_by {
        render::proxy::admit(&mut policy, (keys::ROUTER, router.name.clone()), shard.engine);
    }
    if !was_opened_before_auto(shard, pass) {
        render::annotate(&mut policy, keys::NETWORK_POLICY, protocol::json(&stated).as_str());
    }
    pass.ensure(policy);
}

/// Whether poolers need a policy: so that clients cannot bypass the tablets' one, or so that poolers reach each other.
pub fn closes_poolers(shard: &ShardState, pass: &mut Pass, owner: &Owner) -> bool {
    let template = shard.spec.tablets.pooler.as_ref().and_then(|pooler| pooler.template.as_ref());
    let own = template.and_then(|template| template.typed().metadata?.labels).unwrap_or_default();
    let labels = [shard.spec.pod_defaults.labels.clone(), own, owner.labels.clone()].into_iter().flatten().collect();
    let follows_policies =
        shard.spec.tablets.network_policy == NetworkPolicy::Auto && !was_opened_before_auto(shard, pass);
    network_mode(shard, pass) == NetworkPolicy::Closed || (follows_policies && is_any_isolated(pass, &[labels]))
}

/// What `Auto` means now.
fn network_mode(shard: &ShardState, pass: &mut Pass) -> NetworkPolicy {
    let stated = shard.spec.tablets.network_policy;
    match stated {
        NetworkPolicy::Auto if are_tablets_isolated(shard, pass) && !was_opened_before_auto(shard, pass) => {
            NetworkPolicy::Closed
        }
        NetworkPolicy::Auto => NetworkPolicy::Open,
        _ => stated,
    }
}

/// Whether clients may depend on the policy of an operator whose default was `Open`. An upgrade must not cut them off.
fn was_opened_before_auto(shard: &ShardState, pass: &mut Pass) -> bool {
    let ours = pass.owned::<observe::NetworkPolicy>(shard.owner.name());
    shard.spec.tablets.network_policy == NetworkPolicy::Auto
        && ours.is_some_and(|policy| policy.annotation(keys::NETWORK_POLICY).is_none())
        && are_tablets_isolated(shard, pass)
}

/// Pods that are yet to be made count too, in either role.
fn are_tablets_isolated(shard: &ShardState, pass: &mut Pass) -> bool {
    let mut pods = Vec::new();
    for tablet in &shard.tablets {
        let (users, _) = shard.blueprint(&tablet.member.pool).user_labels_and_annotations();
        for role in ["leader", "follower"] {
            let live = [(keys::TABLET, &*tablet.name), (keys::POOL, &tablet.member.pool), (keys::ROLE, role)];
            let live = live.map(|(key, value)| (key.into(), value.into())).into();
            pods.push([users.clone(), shard.owner.labels.clone(), live].into_iter().flatten().collect());
        }
        pods.extend(tablet.pod.map(|pod| pod.labels()));
    }
    is_any_isolated(pass, &pods)
}

pub fn is_any_isolated(pass: &mut Pass, pods: &[Labels]) -> bool {
    let mut users = pass.all::<observe::NetworkPolicy>();
    users.retain(|policy| policy.label(keys::MANAGED).is_none());
    users.iter().any(|policy| pods.iter().any(|labels| policy.isolates(labels)))
}
