//! A shard's pooler: its configuration, its Service, and its pods. The agents handle pausing among themselves.

mod status;

use std::collections::BTreeMap;
use std::net::IpAddr;

use api::parts::{Resources, Retention};
use api::pooler::{Pooler, rules};
use api::{Component, Kind, Path, keys, names};
use k8s_openapi::ByteString;
use protocol::access::Access;
use protocol::digest;
use protocol::pooler::{POOL_SIZE, POOLER_CONFIG_KEY, PoolerConfig};

pub use self::status::ready_poolers;
use super::ShardState;
use crate::observe::Secret;
use crate::plan::access::users::PASSWORD;
use crate::plan::shard::access;
use crate::plan::shard::reports::{self, pooler_pods, pooler_reports};
use crate::plan::{Pass, proxy};
use crate::render::proxy::{Blueprint, Proxy};
use crate::render::{self, Owner};

pub struct Delivery {
    /// What pods can mount now.
    stored: PoolerConfig,
    /// The revision that they are to have.
    next: String,
}

pub fn ensure_pooler(shard: &mut ShardState, pass: &mut Pass) -> Option<Component> {
    // After a split, clients have to fail in order to look at the shard map again.
    let Some(pooler) = shard.spec.tablets.pooler.as_deref().filter(|_| !shard.record.was_split()) else {
        if !shard.spec.paused || shard.record.was_split() {
            proxy::remove(pass, Proxy::Pooler(shard.subject.name()), &pooler_pods(shard, pass));
        }
        return None;
    };
    let owner = Proxy::Pooler(shard.subject.name()).owner(&shard.owner);
    let delivery = deliver_pooler_config(shard, pass, &owner, pooler);
    ensure_pooler_objects(shard, pass, &owner, pooler, delivery.as_ref().is_some_and(|it| !it.stored.peers.is_empty()));
    if let Some(delivery) = &delivery {
        let (pods, revision) = (pooler_pods(shard, pass), &delivery.stored.revision);
        proxy::refresh_config(pass, &pods, revision);
        if !shard.spec.paused {
            proxy::ensure_pods(pass, &owner, &shard.pooler_blueprint(pooler, &delivery.stored), &pods, revision);
        }
    }
    // Always healthy, so that a failing pooler blocks no update or repair of the tablets.
    Some(status::pooler_component(shard, pass, pooler, delivery.as_ref()).healthy(true))
}

impl<'a, 'w: 'a> ShardState<'a, 'w> {
    fn pooler_blueprint(&self, pooler: &'a Pooler, stored: &PoolerConfig) -> Blueprint<'a> {
        static NO_RESOURCES: Resources = Resources { requests: BTreeMap::new(), limits: BTreeMap::new() };
        Blueprint {
            proxy: Proxy::Pooler(self.subject.name()),
            image: Some(&pooler.image),
            replicas: pooler.replicas(),
            resources: &NO_RESOURCES,
            template: pooler.template.as_ref(),
            defaults: &self.spec.pod_defaults,
            requires_tls: !stored.stage.accepts_plain_clients(),
        }
    }
}

/// `None` until the Secret exists.
fn deliver_pooler_config(shard: &ShardState, pass: &mut Pass, owner: &Owner, pooler: &Pooler) -> Option<Delivery> {
    let name = names::pooler_config(owner.name());
    let stored: Option<PoolerConfig> = pass.owned::<Secret>(&name).and_then(|secret| secret.decode(POOLER_CONFIG_KEY));
    let current = stored.clone().unwrap_or_default();
    let mut next = pooler_config(shard, pass, pooler, &current).or_else(|| stored.clone())?;
    if next != current {
        // Pods carry the revision, so it is not made from the content, which has passwords.
        next.revision = digest(&(&current.revision, pass.now));
    }
    let data = [(POOLER_CONFIG_KEY.into(), ByteString(protocol::json(&next).to_string().into_bytes()))];
    pass.create_or_patch(render::secret::secret(owner, &name, Retention::Delete, data.into()));
    Some(Delivery { stored: stored?, next: next.revision })
}

/// `None` while a password or a certificate is unavailable. Poolers then keep their configuration.
fn pooler_config(shard: &ShardState, pass: &mut Pass, pooler: &Pooler, current: &PoolerConfig) -> Option<PoolerConfig> {
    let Access { stage, users, pooler_token, .. } = shard.access.next()?.clone();
    let certificates = access::pooler_certificates(shard, pass, current.certificates.clone());
    if certificates.is_some() != stage.accepts_tls() {
        return None;
    }
    let application = pass.get::<Secret>(&names::credentials(shard.owner.name()))?;
    let (username, tablets) = (application.value("username")?, &shard.spec.tablets);
    // The server sees only the pooler's address, so rules that it has rejected must not be in force here.
    let hba = if current.revision.is_empty() || shard.has_accepted_rules() { &tablets.hba } else { &current.hba };
    let hba = hba.clone();
    let mut rules = rules::lines(&hba, &username, None);
    let mut passwords = BTreeMap::from([(username, application.value(PASSWORD)?)]);
    for user in users {
        let databases = if user.databases.is_empty() { vec![tablets.database.clone()] } else { user.databases };
        rules.extend(rules::lines(&hba, &user.name, Some(&databases)));
        passwords.insert(user.name, user.password);
    }
    let mut config = pooler.config.clone();
    let present_size = current.config.get(POOL_SIZE).and_then(|size| size.parse().ok());
    let size = once_leader_has_room(shard, tablets.pool_size(pooler, &Path::spec()).ok()?, present_size);
    config.insert(POOL_SIZE.into(), size.to_string());
    let revision = current.revision.clone();
    let was_accepted =
        pooler_reports(shard, pass).iter().any(|(_, it)| it.revision == revision && it.rejected.is_none());
    let fallback = if config != current.config && was_accepted && !revision.is_empty() {
        Some(current.config.clone())
    } else {
        current.fallback.clone()
    };
    let token = pooler_token.map(|token| token.secret);
    let (mut peers, mut connections) = (BTreeMap::new(), None);
    // Older agents do not use these fields, and would reload for nothing.
    if token.is_some() || has_recent_agent(shard, pass) {
        peers = pooler_peers(shard, pass);
        connections = tablets.pooler_connections(pooler).map(|it| once_leader_has_room(shard, it, current.connections));
    }
    let mode = pooler.mode;
    Some(PoolerConfig {
        revision,
        mode,
        config,
        fallback,
        passwords,
        hba,
        rules,
        stage,
        certificates,
        token,
        peers,
        connections,
    })
}

/// Pools do not grow while the leader has a change pending, which may be the `max_connections` that they need.
fn once_leader_has_room(shard: &ShardState, wanted: u64, present: Option<u64>) -> u64 {
    let has_room = shard.known_leader().is_some_and(|leader| shard.pending(leader).is_none());
    present.filter(|_| !has_room).map_or(wanted, |present| wanted.min(present))
}

/// A pod that is shutting down still runs queries, so it counts.
fn pooler_peers(shard: &ShardState, pass: &mut Pass) -> BTreeMap<String, IpAddr> {
    let pods = if cannot_forward_cancels(shard, pass) { Vec::new() } else { pooler_pods(shard, pass) };
    pods.iter().filter_map(|pod| Some((pod.name().into(), pod.address?.parse().ok()?))).collect()
}

/// Whether any pooler's agent supports peers. Poolers from before an upgrade of the operator are left as they are.
fn has_recent_agent(shard: &ShardState, pass: &mut Pass) -> bool {
    pooler_reports(shard, pass).iter().any(|(_, report)| report.forwards_cancels.is_some())
}

fn cannot_forward_cancels(shard: &ShardState, pass: &mut Pass) -> bool {
    pooler_reports(shard, pass).iter().any(|(_, report)| report.forwards_cancels == Some(false))
}

fn ensure_pooler_objects(shard: &ShardState, pass: &mut Pass, owner: &Owner, pooler: &Pooler, has_peers: bool) {
    // Peering alone is not enough: PgBouncer drops a cancel request that arrives while it is forwarding another.
    let proxy = Proxy::Pooler(owner.name());
    let mut service = proxy.service(owner, has_recent_agent(shard, pass));
    // It is made plain and exposed later, so that it exists even if its `service` is refused.
    if pass.exists(Kind::Service, service.name()) {
        render::shard::expose(&mut service, &pooler.service);
    }
    let budget = proxy.budget(owner, pooler.replicas());
    for object in [service, budget].into_iter().chain(proxy.permissions(
        owner,
        [owner.name().into()].into_iter(),
        pooler.template.as_ref(),
    )) {
        pass.ensure(object);
    }
    if access::closes_poolers(shard, pass, owner) {
        pass.ensure(proxy.closed_policy(owner, [owner.name()].into_iter(), has_peers));
    } else {
        let policies = pass.related_of_kind(Kind::NetworkPolicy);
        policies.filter(|it| it.label(keys::POOLER).is_some()).for_each(|policy| pass.delete(policy));
    }
    let pods: Vec<String> = pooler_pods(shard, pass).iter().map(|pod| pod.name().into()).collect();
    // A user may have had a ConfigMap of this name before there was a pooler.
    reports::ensure_reports(shard, pass, render::proxy::pooler_reports(owner), &pods, false);
}
