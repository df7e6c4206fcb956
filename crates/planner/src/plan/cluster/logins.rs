//! Keeps long-running pods able to log in: to every shard, and after a password has changed.

use std::collections::{BTreeMap, BTreeSet};

use api::{cluster::Part, keys, names, object::Kind, parts::Retention};
use k8s_openapi::ByteString;
use protocol::{access::TlsMode, digest, key_range::KeyRange};
use serde_json::Value;

use super::{Planner, record::Login, release::Content};
use crate::{
    observe::{Secret, Shard, mounts_secret, secrets_in_variables},
    render::{
        self,
        connections::CREDENTIALS_KEY,
        secret::{CA_KEY, TLS_URI_KEY},
    },
};

impl Planner<'_, '_> {
    fn running_template(&self, name: &str) -> Option<&Value> {
        match (self.parts.get(name)?, &self.record.released.get(name)?.content) {
            (Part::Exec(_) | Part::Scheduler(_), Content::Pods(template)) => Some(template),
            _ => None,
        }
    }

    fn running_templates(&self) -> impl Iterator<Item = &Value> {
        self.parts.iter().filter_map(|(name, _)| self.running_template(name))
    }

    /// Counts the changes of each shard's password that a pod holds. The first that is seen counts as none.
    pub(super) fn note_logins(&mut self) {
        let held: BTreeSet<String> = self.running_templates().flat_map(secrets_in_variables).map(Into::into).collect();
        self.record.logins.retain(|name, _| held.contains(name));
        let of_shard = |shard: &Shard| {
            [shard.connection_secret(), names::admin(shard.name())]
                .into_iter()
                .chain(shard.users_secret().map(Into::into))
        };
        let of_users =
            self.pass.related_with_label::<Secret>(keys::USER, "true").into_iter().map(|it| it.name().into());
        let secrets: BTreeSet<String> =
            self.shards.owned().flat_map(of_shard).chain(of_users).filter(|name| held.contains(name)).collect();
        for name in secrets {
            let secret = self.pass.get::<Secret>(&name);
            let Some(login) = secret.and_then(|secret| secret.value("username").zip(secret.value("password"))) else {
                continue;
            };
            let digest = digest(&(login, self.subject.uid()));
            let known = self.record.logins.entry(name).or_insert_with(|| Login { digest: digest.clone(), changes: 0 });
            if known.digest != digest {
                *known = Login { digest, changes: known.changes + 1 };
            }
        }
    }

    /// Text that changes with each password that a part's pods hold; empty until one has.
    pub(super) fn login_changes(&self, name: &str) -> String {
        let secrets = self.running_template(name).map(secrets_in_variables).unwrap_or_default();
        let changes: u32 =
            secrets.into_iter().filter_map(|secret| self.record.logins.get(secret)).map(|login| login.changes).sum();
        if changes == 0 { String::new() } else { format!("-login-{changes}") }
    }

    /// One Secret for all of a group's shards, since a pod cannot mount a thousand.
    pub(super) fn ensure_group_credentials(&mut self, group: &str, ranges: &[KeyRange], tls: TlsMode) {
        let name = names::group_credentials(self.owner.name(), group);
        if tls == TlsMode::Off && !self.running_templates().any(|template| mounts_secret(template, &name)) {
            return;
        }
        let mut accounts = BTreeMap::new();
        // A child's login is there before the shard map names it.
        let unborn: Vec<KeyRange> = self.unborn_ranges(group).cloned().collect();
        for range in ranges.iter().chain(&unborn) {
            let Some(shard) = self.shard_of(group, range) else { continue };
            let inherits =
                self.spec.sharding(group).is_some() && self.pass.exists(Kind::Secret, &shard.connection_secret());
            if shard.data_set().is_none() && !inherits {
                continue;
            }
            // A Secret that is lost for now must not take a password away from pods that still use it.
            let Some(secret) = self.pass.get::<Secret>(&shard.connection_secret()) else { return };
            let mut account = BTreeMap::from(["username", "password", "uri"].map(|key| (key, secret.value(key))));
            if tls != TlsMode::Off {
                account.insert(TLS_URI_KEY, secret.value(TLS_URI_KEY));
            }
            accounts.insert(shard.name(), account);
        }
        let authorities = if tls == TlsMode::Off { None } else { self.group_authorities(group) };
        let files = [(CREDENTIALS_KEY, protocol::json(&accounts).to_string())]
            .into_iter()
            .chain(authorities.map(|it| (CA_KEY, it)));
        let data = files.map(|(key, text)| (key.into(), ByteString(text.into_bytes()))).collect();
        self.pass.create_or_patch(render::secret::secret(&self.owner.part(group), &name, Retention::Delete, data));
    }
}
