//! Keeps long-running pods able to log in: to every shard, and after a password has changed.

use std::collections::{BTreeMap, BTreeSet};

use api::cluster::Part;
use api::parts::Retention;
use api::{Kind, keys, names};
use k8s_openapi::ByteString;
use protocol::access::TlsMode;
use protocol::{KeyRange, digest};
use serde_json::Value;

use super::record::Login;
use super::release::Content;
use super::{ClusterState, shard_of};
use crate::observe::{Secret, Shard, mounts_secret, secrets_in_variables};
use crate::plan::Pass;
use crate::plan::cluster::access;
use crate::render::connections::CREDENTIALS_KEY;
use crate::render::secret::{CA_KEY, TLS_URI_KEY};
use crate::render::{self};

impl ClusterState<'_, '_> {
    fn running_template(&self, name: &str) -> Option<&Value> {
        match (self.parts.get(name)?, &self.record.released.get(name)?.content) {
            (Part::Exec(_) | Part::Scheduler(_), Content::Pods(template)) => Some(template),
            _ => None,
        }
    }

    fn running_templates(&self) -> impl Iterator<Item = &Value> {
        self.parts.iter().filter_map(|(name, _)| self.running_template(name))
    }

    /// A restart token that changes with each password that a part's pods hold. Empty until a password has changed.
    pub fn login_changes(&self, name: &str) -> String {
        let secrets = self.running_template(name).map(secrets_in_variables).unwrap_or_default();
        let changes: u32 =
            secrets.into_iter().filter_map(|secret| self.record.logins.get(secret)).map(|login| login.changes).sum();
        if changes == 0 { String::new() } else { format!("-login-{changes}") }
    }
}

/// Counts the changes of each password that a pod holds. The first value that is seen is not a change.
pub fn note_logins(cluster: &mut ClusterState, pass: &mut Pass) {
    let held: BTreeSet<String> = cluster.running_templates().flat_map(secrets_in_variables).map(Into::into).collect();
    cluster.record.logins.retain(|name, _| held.contains(name));
    let of_shard = |shard: &Shard| {
        [shard.connection_secret(), names::admin(shard.name())].into_iter().chain(shard.users_secret().map(Into::into))
    };
    let of_users = pass.related_with_label::<Secret>(keys::USER, "true").into_iter().map(|it| it.name().into());
    let of_groups = cluster.spec.tablets.iter().map(|group| cluster.group_secret(&group.name));
    let secrets: BTreeSet<String> = cluster
        .shards
        .owned()
        .flat_map(of_shard)
        .chain(of_users)
        .chain(of_groups)
        .filter(|name| held.contains(name))
        .collect();
    for name in secrets {
        let secret = pass.get::<Secret>(&name);
        let Some(login) = secret.and_then(|secret| secret.value("username").zip(secret.value("password"))) else {
            continue;
        };
        let digest = digest(&(login, cluster.subject.uid()));
        let known = cluster.record.logins.entry(name).or_insert_with(|| Login { digest: digest.clone(), changes: 0 });
        if known.digest != digest {
            *known = Login { digest, changes: known.changes + 1 };
        }
    }
}

/// One Secret for all of a group's shards, since a pod cannot mount a thousand.
pub fn ensure_group_credentials(
    cluster: &ClusterState,
    pass: &mut Pass,
    group: &str,
    ranges: &[KeyRange],
    tls: TlsMode,
) {
    let name = names::group_credentials(cluster.owner.name(), group);
    if tls == TlsMode::Off && !cluster.running_templates().any(|template| mounts_secret(template, &name)) {
        return;
    }
    let mut accounts = BTreeMap::new();
    // A split's children are included, so that pods have their logins before the shard map names them.
    let pending: Vec<KeyRange> = cluster.pending_ranges(group).cloned().collect();
    for range in ranges.iter().chain(&pending) {
        let Some(shard) = shard_of(cluster, pass, group, range) else { continue };
        let inherits = cluster.spec.sharding(group).is_some() && pass.exists(Kind::Secret, &shard.connection_secret());
        if shard.data_set().is_none() && !inherits {
            continue;
        }
        // A Secret that is lost for now must not take a password away from pods that still use it.
        let Some(secret) = pass.get::<Secret>(&shard.connection_secret()) else { return };
        let mut account = BTreeMap::from(["username", "password", "uri"].map(|key| (key, secret.value(key))));
        if tls != TlsMode::Off {
            account.insert(TLS_URI_KEY, secret.value(TLS_URI_KEY));
        }
        accounts.insert(shard.name(), account);
    }
    let authorities = if tls == TlsMode::Off { None } else { access::group_authorities(cluster, pass, group) };
    let files = [(CREDENTIALS_KEY, protocol::json(&accounts).to_string())]
        .into_iter()
        .chain(authorities.map(|it| (CA_KEY, it)));
    let data = files.map(|(key, text)| (key.into(), ByteString(text.into_bytes()))).collect();
    pass.create_or_patch(render::secret::secret(&cluster.owner.part(group), &name, Retention::Delete, data));
}
