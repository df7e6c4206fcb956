//! What a group's routers are told: the shards, and how to log in to them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use api::cluster::Encoding;
use api::names;
use api::router::Router;
use api::shard::ShardSpec;
use api::tablets::Durability;
use protocol::access::{ACCESS_KEY, Access, Certificates};
use protocol::pooler::PORT;
use protocol::router::{ADMIN, Protocol, RouterConfig, ShardAccess, derived_password};
use protocol::{KeyRange, SplitStep, digest};

use crate::observe::{Pod, Secret};
use crate::plan::Pass;
use crate::plan::access::authority::{Authorities, SEED_BYTES};
use crate::plan::access::users::{PASSWORD, PASSWORD_BYTES};
use crate::plan::cluster::ClusterState;
use crate::render;

/// `None` while a password or a certificate of a serving shard is unavailable. Routers then keep their configuration.
pub fn next(
    cluster: &ClusterState,
    pass: &mut Pass,
    group: &str,
    spec: &ShardSpec,
    router: &Router,
    pods: &[Pod],
    current: &RouterConfig,
) -> Option<RouterConfig> {
    let mut ranges = cluster.serving_ranges(group);
    ranges.sort();
    let serving = ranges.iter().map(|range| shard(cluster, pass, group, range, None)).collect::<Option<Vec<_>>>()?;
    let (mut shards, accesses): (Vec<ShardAccess>, Vec<Access>) = serving.into_iter().unzip();
    for (parent, split) in cluster.record.splits.iter().filter(|(_, it)| it.group == group) {
        let children = split
            .order
            .children
            .values()
            .filter(|_| matches!(split.order.step, SplitStep::Follow | SplitStep::CutOver));
        shards.extend(children.filter_map(|range| Some(shard(cluster, pass, group, range, Some(parent))?.0)));
    }
    let (first, stage) = (accesses.first()?, accesses.iter().map(|access| access.stage).min()?);
    let mut passwords = shards.first()?.passwords.clone();
    passwords.extend(first.users.iter().map(|user| (user.name.clone(), user.password.clone())));
    let new_token = || Some(render::secret::encode(&(pass.world.random)(PASSWORD_BYTES)?, Encoding::Base64Url));
    Some(RouterConfig {
        revision: current.revision.clone(),
        protocol: cluster.engine(group)?.protocol,
        host: names::host(&names::router(&cluster.stem(group)), &cluster.owner.namespace),
        waits_for_followers: spec.tablets.durability != Some(Durability::Async),
        sharding: cluster.spec.sharding(group).cloned().unwrap_or_default(),
        shards,
        passwords,
        hba: first.hba.clone(),
        stage,
        peers: pods.iter().filter_map(|pod| Some(SocketAddr::new(pod.address?.parse().ok()?, PORT))).collect(),
        peer_token: Some(current.peer_token.clone()).filter(|token| !token.is_empty()).or_else(new_token)?,
        max_clients: router.max_clients(),
        gather_limit: router.gather_limit(),
        connections: spec.tablets.connections_for_each(router.replicas()).try_into().unwrap_or(u32::MAX),
        certificates: match stage.accepts_tls() {
            true => Some(certificates(cluster, pass, group, spec, &accesses, current.certificates.clone())?),
            false => None,
        },
    })
}

fn shard(
    cluster: &ClusterState,
    pass: &mut Pass,
    group: &str,
    range: &KeyRange,
    parent: Option<&String>,
) -> Option<(ShardAccess, Access)> {
    let name = cluster.shard_name(group, range);
    let access: Access = pass.get::<Secret>(&names::access(&name))?.decode(ACCESS_KEY)?;
    let application = pass.get::<Secret>(&names::credentials(&name))?;
    let (engine, admin_password) = (cluster.engine(group)?, pass.get::<Secret>(&names::admin(&name))?.value(PASSWORD)?);
    let shard = ShardAccess {
        range: range.clone(),
        parent: parent.cloned(),
        tls_name: access
            .stage
            .dials_tls()
            .then(|| names::host(&names::leader_service(&name), &cluster.owner.namespace)),
        token: access.pooler_token.as_ref().map(|token| token.secret.clone()),
        admin_password: match engine.protocol {
            Protocol::Postgres => derived_password(ADMIN, &admin_password),
            Protocol::Valkey => admin_password.clone(),
        },
        passwords: BTreeMap::from([
            (application.value("username")?, application.value(PASSWORD)?),
            (engine.admin_user.clone(), admin_password),
        ]),
        name,
    };
    Some((shard, access))
}

/// A generated certificate is reissued whenever the first shard's is, and so follows a change of authority at the same
/// safe moment. It has the names that the group's one shard had, which lead to the router once that is split.
fn certificates(
    cluster: &ClusterState,
    pass: &mut Pass,
    group: &str,
    spec: &ShardSpec,
    shards: &[Access],
    current: Option<Certificates>,
) -> Option<Certificates> {
    let (stem, first) = (cluster.stem(group), shards.first()?.certificates.clone()?);
    let authorities: BTreeSet<&String> =
        shards.iter().flat_map(|it| &it.certificates).flat_map(|it| &it.authorities).collect();
    let authorities = authorities.into_iter().cloned().collect();
    let tls = spec.tablets.tls.clone().unwrap_or_default();
    if tls.secret_name.is_some() {
        return Some(Certificates { authorities, ..first });
    }
    let source = digest(&first.chain);
    let issued = current.clone().filter(|current| current.source == source).or_else(|| {
        let shard = cluster.shard_name(group, &KeyRange::default());
        let hosts = [names::router(&stem), names::leader_service(&shard), names::replicas_service(&shard)];
        let names = hosts.iter().flat_map(|host| names::spellings(host, &cluster.owner.namespace)).chain(tls.dns_names);
        let signing = Authorities::read(pass, &cluster.owner.key)?.signing;
        Some(Certificates {
            source,
            ..signing.issue(&hosts[0], names.collect(), &(pass.world.random)(SEED_BYTES)?, pass.now)?
        })
    });
    Some(Certificates { authorities, ..issued.or(current)? })
}
