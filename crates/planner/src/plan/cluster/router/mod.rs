//! A group's router: its pods and the objects around them. Routers follow leaders and cut-overs by themselves.

mod config;
mod old_names;

use api::cluster::Part;
use api::engine::Description;
use api::parts::Retention;
use api::pooler::rules;
use api::router::Router;
use api::shard::ShardSpec;
use api::tablets::NetworkPolicy;
use api::{Component, Kind, Reason, State, keys, names};
use k8s_openapi::ByteString;
use protocol::digest;
use protocol::router::{ROUTER_CONFIG_KEY, RouterConfig};

use super::ClusterState;
use super::release::Content;
use crate::observe::{self, Pod, Secret};
use crate::plan::shard::is_any_isolated;
use crate::plan::{Pass, proxy};
use crate::render::proxy::{Blueprint, Proxy};
use crate::render::{self, Owner};

impl ClusterState<'_, '_> {
    /// `<cluster>-<group>`.
    pub fn stem(&self, group: &str) -> String {
        format!("{}-{group}", self.owner.name())
    }

    pub fn engine(&self, group: &str) -> Option<&Description> {
        if let Some(Part::Shards { engine, .. }) = self.parts.get(group) { Some(engine) } else { None }
    }

    /// Whether the names of a group's whole database lead to its router.
    pub fn leads_to_router(&self, group: &str) -> bool {
        self.ranges(group).iter().all(|range| !range.is_full()) && self.spec.router(group).is_some()
    }
}

pub fn ensure_routers(cluster: &ClusterState, pass: &mut Pass) -> Vec<Component> {
    let groups =
        cluster.spec.tablets.iter().filter_map(|group| match &cluster.record.released.get(&group.name)?.content {
            Content::Shards(spec) => ensure_router(cluster, pass, &group.name, spec),
            Content::Pods(_) => None,
        });
    groups.collect()
}

/// `None` for a group without a router, or one that is stopped.
fn ensure_router(cluster: &ClusterState, pass: &mut Pass, group: &str, spec: &ShardSpec) -> Option<Component> {
    let (stem, engine) = (cluster.stem(group), cluster.engine(group)?);
    let (proxy, name) = (Proxy::Router(&stem, engine), names::router_component(group));
    let pods: Vec<Pod> = pass.related_with_label(keys::ROUTER, &proxy.name());
    old_names::ensure_old_names(cluster, pass, group, spec);
    let Some(router) = cluster.spec.router(group) else {
        proxy::remove(pass, proxy, &pods);
        return None;
    };
    let owner = proxy.owner(&cluster.owner.part(group));
    let stored = deliver_config(cluster, pass, &owner, group, spec, &router, &pods);
    let mut service = proxy.service(&owner, false);
    if stored.as_ref().is_some_and(|config| config.stage.accepts_tls()) {
        render::shard::add_tls_port(&mut service, engine);
    }
    // It is made plain and exposed later, so that it exists even if its `service` is refused.
    if pass.exists(Kind::Service, service.name()) {
        render::shard::expose(&mut service, &router.service);
    }
    let records = cluster.shards.of_group(group).map(|shard| shard.name().to_owned());
    let permissions = proxy.permissions(&owner, records.chain([stem.clone()]), router.template.as_ref());
    [service, proxy.budget(&owner, router.replicas())]
        .into_iter()
        .chain(permissions)
        .for_each(|it| _ = pass.ensure(it));
    ensure_network_policy(cluster, pass, proxy, group, spec, &router);
    if cluster.record.halted.contains(group) {
        pods.iter().for_each(|pod| pass.delete(pod));
        return None;
    }
    let Some(stored) = stored else { return Some(Component::blocked(&name, vec![group.into()]).healthy(true)) };

    let blueprint = Blueprint {
        proxy,
        image: None,
        replicas: router.replicas(),
        resources: &router.resources,
        template: router.template.as_ref(),
        defaults: &spec.pod_defaults,
        requires_tls: !stored.stage.accepts_plain_clients(),
    };
    proxy::refresh_config(pass, &pods, &stored.revision);
    proxy::ensure_pods(pass, &owner, &blueprint, &pods, &stored.revision);
    let pods: Vec<Pod> = pods.into_iter().filter(|pod| !pod.terminating()).collect();
    let shut_out = pods
        .iter()
        .find_map(|pod| Some((pod.name(), pod.address.filter(|it| !rules::admit_anybody_from(&stored.hba, it))?)));
    let component = match shut_out {
        Some((pod, address)) => {
            let message = format!("no rule in hba admits {pod} from {address}; add one for the pods' network");
            Component::of(&name, State::Failed, Reason::RouterFailing, message)
        }
        None => proxy::component(pass, &name, &blueprint, &pods),
    };
    // A router is no part of an update, and holds up no repair.
    Some(Component { needs_update: false, ..component.healthy(true) })
}

/// Whether a client of the router would find a pod.
pub fn has_ready_pod(cluster: &ClusterState, pass: &Pass, group: &str) -> bool {
    pass.related_with_label::<Pod>(keys::ROUTER, &names::router(&cluster.stem(group))).iter().any(|pod| pod.is_ready)
}

/// Returns what pods can mount now.
fn deliver_config(
    cluster: &ClusterState,
    pass: &mut Pass,
    owner: &Owner,
    group: &str,
    spec: &ShardSpec,
    router: &Router,
    pods: &[Pod],
) -> Option<RouterConfig> {
    let name = names::router_config(&cluster.stem(group));
    let stored: Option<RouterConfig> = pass.owned::<Secret>(&name).and_then(|secret| secret.decode(ROUTER_CONFIG_KEY));
    let current = stored.clone().unwrap_or_default();
    let mut next = config::next(cluster, pass, group, spec, router, pods, &current).or_else(|| stored.clone())?;
    if next != current {
        // Pods carry the revision, so it is not made from the content, which has passwords.
        next.revision = digest(&(&current.revision, pass.now));
    }
    let data = [(ROUTER_CONFIG_KEY.into(), ByteString(protocol::json(&next).to_string().into_bytes()))];
    pass.create_or_patch(render::secret::secret(owner, &name, Retention::Delete, data.into()));
    stored
}

/// Clients must not get past the tablets' policy through the router, and routers have to reach each other.
fn ensure_network_policy(
    cluster: &ClusterState,
    pass: &mut Pass,
    proxy: Proxy,
    group: &str,
    spec: &ShardSpec,
    router: &Router,
) {
    let owner = &proxy.owner(&cluster.owner.part(group));
    let first = cluster.shard_name(group, &cluster.serving_ranges(group).into_iter().min().unwrap_or_default());
    let are_tablets_closed =
        pass.get::<observe::NetworkPolicy>(&first).is_some_and(|policy| !policy.admits_everybody());
    let own = router.template.as_ref().and_then(|template| template.typed().metadata?.labels).unwrap_or_default();
    let labels = [spec.pod_defaults.labels.clone(), own, owner.labels.clone()].into_iter().flatten().collect();
    let is_closed = match spec.tablets.network_policy {
        NetworkPolicy::Auto => are_tablets_closed || is_any_isolated(pass, &[labels]),
        stated => stated == NetworkPolicy::Closed,
    };
    let policy = proxy.closed_policy(owner, cluster.shards.of_group(group).map(|shard| shard.name()), true);
    if is_closed {
        pass.ensure(policy);
    } else if let Some(policy) = pass.related_of_kind(Kind::NetworkPolicy).find(|it| it.name() == policy.name()) {
        pass.delete(policy);
    }
}
