//! What a Cluster adds to its shards' access: the authority, each user's Secret, and the conditions.

use std::collections::BTreeSet;

use api::access::certificate;
use api::cluster::Part;
use api::engine::Description;
use api::parts::Retention;
use api::tablets::Tablets;
use api::{Condition, ConditionType, Explanation, keys, names};
use protocol::access::TlsMode;

use super::ClusterState;
use crate::observe::{Secret, Shard};
use crate::plan::Pass;
use crate::plan::access::{self, authority, users};
use crate::render::connections::ca_file;
use crate::render::secret::{CA_KEY, Connection};

impl ClusterState<'_, '_> {
    /// The mode that every shard of a group serves.
    pub fn group_tls(&self, group: &str) -> TlsMode {
        let started = self.shards.of_group(group).filter(|shard| shard.data_set().is_some());
        started
            .map(|shard| shard.status.tls.as_ref().map_or(TlsMode::Off, |tls| tls.mode))
            .min()
            .unwrap_or(TlsMode::Off)
    }

    /// `None` if no shard has the condition. Otherwise the worst reason for which it is false, if any.
    fn of_shards(&self, kind: ConditionType) -> Option<Option<Explanation>> {
        let explain = |shard: &Shard| {
            shard
                .condition(kind)
                .map(|condition| (!condition.is_true).then(|| condition.explanation().about(shard.name())))
        };
        let all: Vec<Option<Explanation>> = self.shards.owned().filter_map(explain).collect();
        (!all.is_empty()).then(|| all.into_iter().flatten().min_by_key(|why| !access::is_failure(why)))
    }

    pub fn access_failure(&self) -> Option<Explanation> {
        let of_shards = || self.of_shards(ConditionType::AccessApplied).flatten().filter(access::is_failure);
        self.user_problems.first().cloned().or_else(of_shards)
    }

    pub fn access_conditions(&self) -> impl Iterator<Item = Condition> {
        let applied = self.of_shards(ConditionType::AccessApplied).map(|obstacle| self.access_failure().or(obstacle));
        let certificates = self.of_shards(ConditionType::CertificateValid);
        applied.map(access::applied).into_iter().chain(certificates.map(access::certificate_valid))
    }
}

pub fn ensure_authority(cluster: &ClusterState, pass: &mut Pass) {
    let generates = |tablets: &Tablets, engine| {
        tablets.tls_when_new(engine) != TlsMode::Off && tablets.tls.as_ref().is_none_or(|tls| tls.secret_name.is_none())
    };
    if cluster
        .parts
        .iter()
        .any(|(_, part)| matches!(part, Part::Shards { tablets, engine, .. } if generates(tablets, engine)))
    {
        authority::ensure(pass, &cluster.owner, cluster.subject, Retention::Retain);
    }
}

/// The CA bundle for a whole group. Its shards change authority one by one, so this is the union of theirs.
pub fn group_authorities(cluster: &ClusterState, pass: &mut Pass, group: &str) -> Option<String> {
    let secrets = cluster.shards.of_group(group).filter_map(|shard| pass.get::<Secret>(&shard.connection_secret()));
    let bundles: BTreeSet<String> = secrets.filter_map(|secret| secret.value(CA_KEY)).collect();
    let all: BTreeSet<String> = bundles.iter().filter_map(|bundle| certificate::split(bundle).ok()).flatten().collect();
    (!all.is_empty()).then(|| all.into_iter().collect())
}

/// How to reach a whole group: through its router if it has several shards and one, and otherwise at `first`.
pub fn group_connection<'a>(
    cluster: &'a ClusterState,
    pass: &mut Pass,
    group: &str,
    engine: &'a Description,
    tablets: &Tablets,
    first: &'a str,
    needs_authorities: bool,
) -> Connection<'a> {
    Connection {
        engine,
        shard: first,
        namespace: cluster.subject.namespace(),
        tls: cluster.group_tls(group),
        authorities: needs_authorities.then(|| group_authorities(cluster, pass, group)).flatten(),
        ca_file: ca_file(group),
        has_pooler: tablets.pooler.is_some(),
        router: cluster.spec.router(group).map(|_| names::router(&cluster.stem(group))),
        routed_replicas: (cluster.leads_to_router(group))
            .then(|| names::replicas_service(&cluster.shard_name(group, &protocol::KeyRange::default()))),
    }
}

/// Makes the Secrets of a group's users. Returns why some have none.
pub fn ensure_users(
    cluster: &ClusterState,
    pass: &mut Pass,
    group: &str,
    engine: &Description,
    tablets: &Tablets,
) -> Vec<Explanation> {
    let first = cluster.shard_name(group, &cluster.serving_ranges(group).into_iter().min().unwrap_or_default());
    let connection = group_connection(cluster, pass, group, engine, tablets, &first, !tablets.users.is_empty());
    let (owner, stem) = (cluster.owner.part(group), cluster.stem(group));
    let problems = users::ensure_secrets(pass, &owner, &stem, tablets, &connection, Retention::Retain);

    let mut copies = BTreeSet::new();
    for user in
        tablets.users.iter().filter(|user| cluster.needs_login_on_each_shard(group, &user.name)).collect::<Vec<_>>()
    {
        for shard in cluster.shards.of_group(group) {
            let connection = Connection { shard: shard.name(), router: None, ..connection.clone() };
            copies.insert(users::ensure_secret_on_shard(pass, &owner, &stem, tablets, user, &connection));
        }
    }
    for secret in pass.related_with_label::<Secret>(keys::USER, users::ON_SHARD) {
        if secret.label(keys::COMPONENT) == Some(group) && !copies.contains(secret.name()) {
            pass.delete(&secret);
        }
    }
    problems.iter().map(|why| why.about(group)).collect()
}
