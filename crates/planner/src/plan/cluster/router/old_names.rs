//! The Secret and the Services that name a group's whole database. While the group is one shard they are that shard's.
//! From the cut-over on they are the Cluster's, and lead to the router.

use api::cluster::Part;
use api::parts::Retention;
use api::shard::ShardSpec;
use api::{Kind, Object, keys, names};
use protocol::KeyRange;
use protocol::access::TlsMode;

use crate::observe::Secret;
use crate::plan::access::users::PASSWORD;
use crate::plan::cluster::{ClusterState, access};
use crate::plan::{Pass, secrets};
use crate::render::proxy::Proxy;
use crate::render::{self, patch};

impl ClusterState<'_, '_> {
    /// The Secret with the application's account for the whole group. A user's own may have the usual name.
    pub fn group_secret(&self, group: &str) -> String {
        let whole = self.shard_name(group, &KeyRange::default());
        let Some(Part::Shards { tablets, .. }) = self.parts.get(group) else { return names::credentials(&whole) };
        let is_taken = tablets.credentials.as_ref().is_some_and(|own| own.secret_name == names::credentials(&whole));
        if is_taken { names::connection(&whole) } else { names::credentials(&whole) }
    }
}

pub fn ensure_old_names(cluster: &ClusterState, pass: &mut Pass, group: &str, spec: &ShardSpec) {
    let (whole, stem) = (cluster.shard_name(group, &KeyRange::default()), cluster.stem(group));
    let services = [names::leader_service(&whole), names::replicas_service(&whole)];
    let first = cluster.shard_name(group, &cluster.serving_ranges(group).into_iter().min().unwrap_or_default());
    // Until it has data, a recovery may yet find that the store has the group as one shard.
    let first = cluster.shards.owned_named(&first).filter(|shard| shard.data_set().is_some());
    if !cluster.leads_to_router(group) {
        let own = [Kind::Service, Kind::Secret].into_iter().flat_map(|kind| pass.related_of_kind(kind));
        let is_old_name =
            |it: &&Object| it.name() == cluster.group_secret(group) || services.iter().any(|name| name == it.name());
        let own: Vec<&Object> = own.filter(|it| it.label(keys::COMPONENT) == Some(group)).filter(is_old_name).collect();
        return own.into_iter().for_each(|object| pass.delete(object));
    }
    let (Some(first), Some(engine)) = (first, cluster.engine(group)) else { return };
    let (owner, parent) = (cluster.owner.part(group), Some(Kind::Shard.key(&whole)));
    // A parent from before the group had a router keeps them until it is deleted.
    let has_let_go =
        cluster.shards.owned_named(&whole).is_none_or(|it| it.spec().is_some_and(|spec| spec.routed_by.is_some()));
    if !has_let_go {
        return;
    }
    for (name, is_leader) in services.iter().zip([true, false]) {
        let mut service = Proxy::Router(&stem, engine).service_instead_of(&owner, name, is_leader);
        if cluster.group_tls(group) != TlsMode::Off {
            render::shard::add_tls_port(&mut service, engine);
        }
        if is_leader || !spec.tablets.service.leader_only {
            render::shard::expose(&mut service, &spec.tablets.service);
        }
        // Taking a Service over keeps its address.
        match pass.look_up(&service.key()).filter(|it| it.owner() == parent) {
            Some(stored) => pass.patch(stored, patch::service_taken_over(&service, stored)),
            None => _ = pass.ensure(service),
        }
    }
    let Some(account) = pass.get::<Secret>(&names::credentials(first.name())) else { return };
    let Some((username, password)) = account.value("username").zip(account.value(PASSWORD)) else { return };
    let name = cluster.group_secret(group);
    let stored = pass.get::<Secret>(&name);
    let has_timeouts = stored.and_then(|it| it.value("uri")).is_some_and(|uri| uri.contains("connect_timeout="));
    let connection = access::group_connection(cluster, pass, group, engine, &spec.tablets, first.name(), true);
    let data = connection.data(&spec.tablets.database, &username, &password, has_timeouts);
    let secret = render::secret::secret(&owner, &name, Retention::Delete, data);
    match stored.filter(|it| it.owner() == parent) {
        Some(stored) => pass.patch(&stored, patch::taken_over(&secret, &stored)),
        None => _ = secrets::store_connection(pass, secret),
    }
}
