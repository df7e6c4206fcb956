//! How pods learn to reach the parts that they depend on. Secrets travel by reference only.

use api::cluster::MAX_MOUNTED;
use api::names;
use k8s_openapi::api::core::v1::{ConfigMapProjection, EnvVar, SecretKeySelector, VolumeProjection};
use protocol::KeyRange;
use serde_json::Value;

use super::pod::{containers, mount_everywhere, prepend_env};
use super::secret::{CA_KEY, TLS_PORT_KEY, TLS_URI_KEY};
use super::shard::MAP_KEY;
use super::sources::{from_secret, key_file, literal, projected, secret_files, secret_key};
use super::to_json;

pub const TOKEN_VARIABLE: &str = "SHARDWRIGHT_TOKEN";
pub const TOKEN_KEY: &str = "token";
pub const CREDENTIALS_KEY: &str = "credentials.json";
const DIRECTORY: &str = "/var/run/shardwright";
/// A placeholder that [`on_shard`] replaces. No Shard can have this name.
const ANY_SHARD: &str = "{shard}";
const ACCOUNT_KEYS: [&str; 6] = ["host", "port", "database", "username", "password", "uri"];

/// Whether a pod also gets the superuser's credentials. Jobs do; long-running pods do not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Application,
    Admin,
}

#[derive(Default)]
pub struct Connections {
    variables: Vec<EnvVar>,
    files: Vec<VolumeProjection>,
}

fn prefix(part: &str) -> String {
    format!("SHARDWRIGHT_{}", part.to_uppercase().replace('-', "_"))
}

/// Variables for one shard's accounts, such as `<prefix>_URI`. `secret` holds the application's account.
pub fn account_env(prefix: &str, shard: &str, secret: &str, access: Access) -> Vec<EnvVar> {
    let variable = |secret: &str, infix: &str, key: &str| {
        from_secret(&format!("{prefix}_{infix}{}", key.to_uppercase()), secret_key(secret, key))
    };
    let mut variables: Vec<EnvVar> = ACCOUNT_KEYS.iter().map(|key| variable(secret, "", key)).collect();
    if access == Access::Admin {
        variables.extend(["username", "password", "uri"].map(|key| variable(&names::admin(shard), "ADMIN_", key)));
    }
    variables
}

/// Where pods find the authority of a group, or of a Shard outside any Cluster.
pub fn ca_file(group: &str) -> String {
    format!("{DIRECTORY}/{group}/{CA_KEY}")
}

/// The template of a `perShard` job, for one shard. `secret` holds that shard's application account.
pub fn on_shard(template: &Value, shard: &str, range: &KeyRange, secret: &str, user: Option<&String>) -> Value {
    let account = user.map_or_else(|| secret.into(), |user| names::user_on_shard(shard, user));
    let secrets = [(names::credentials(ANY_SHARD), account), (names::admin(ANY_SHARD), names::admin(shard))];
    let mut template = template.clone();
    let variables =
        containers(&mut template).filter_map(|container| container.get_mut("env")?.as_array_mut()).flatten();
    for name in variables.filter_map(|variable| variable.pointer_mut("/valueFrom/secretKeyRef/name")) {
        if let Some((_, own)) = secrets.iter().find(|(any, _)| name == any) {
            *name = own.as_str().into();
        }
    }
    prepend_env(
        &mut template,
        &to_json([literal("SHARDWRIGHT_SHARD", shard), literal("SHARDWRIGHT_KEY_RANGE", range)]),
    );
    template
}

impl Connections {
    /// Variables describe `first`; files hold the shard map and, for jobs, every shard's host, passwords and URIs.
    pub fn shards(&mut self, cluster: &str, part: &str, first: &KeyRange, all: &[KeyRange], access: Access) {
        let first = names::shard(cluster, part, first);
        self.variables.extend(account_env(&prefix(part), &first, &names::credentials(&first), access));
        self.shard_map(cluster, part);
        if access == Access::Application || all.len() > MAX_MOUNTED {
            return;
        }
        for range in all {
            let (shard, directory) = (names::shard(cluster, part, range), format!("{part}/{}", range.slug()));
            let application = ["host", "password", "uri"].map(|key| key_file(key, format!("{directory}/{key}")));
            let admin = ["password", "uri"].map(|key| key_file(key, format!("{directory}/admin-{key}")));
            self.files.push(secret_files(names::credentials(&shard), application));
            self.files.push(secret_files(names::admin(&shard), admin));
        }
    }

    /// In place of [`Connections::shards`], for a `perShard` job. [`on_shard`] fills the shard in.
    pub fn each_shard(&mut self, cluster: &str, part: &str, is_user: bool) {
        let access = if is_user { Access::Application } else { Access::Admin };
        self.variables.extend(account_env(&prefix(part), ANY_SHARD, &names::credentials(ANY_SHARD), access));
        self.shard_map(cluster, part);
    }

    fn shard_map(&mut self, cluster: &str, part: &str) {
        if part != names::MASTER {
            let map = ConfigMapProjection {
                name: names::shard_map(cluster, part),
                items: Some(vec![key_file(MAP_KEY, format!("{part}/{MAP_KEY}"))]),
                optional: None,
            };
            self.files.push(VolumeProjection { config_map: Some(map), ..VolumeProjection::default() });
        }
    }

    /// In place of [`Connections::shards`]: one of the group's users, whose password is the same on every shard.
    pub fn user(&mut self, cluster: &str, part: &str, user: &str) {
        let secret = names::user(&format!("{cluster}-{part}"), user);
        self.variables.extend(account_env(&prefix(part), "", &secret, Access::Application));
        self.shard_map(cluster, part);
        self.files
            .push(secret_files(secret, ["username", "password"].map(|key| key_file(key, format!("{part}/{key}")))));
    }

    /// Switches to the URIs that verify the server, and mounts their `ca.crt`. `self` must hold only this group.
    pub fn verify(&mut self, cluster: &str, part: &str) {
        let variables = self.variables.iter_mut().filter_map(|env| env.value_from.as_mut()?.secret_key_ref.as_mut());
        let files = self.files.iter_mut().filter_map(|source| source.secret.as_mut()?.items.as_mut()).flatten();
        for key in variables.map(|source| &mut source.key).chain(files.map(|file| &mut file.key)) {
            if key == "uri" {
                *key = TLS_URI_KEY.into();
            }
        }
        let account = self.variables.first().and_then(|env| env.value_from.as_ref()?.secret_key_ref.as_ref());
        let port = account.map(|account| secret_key(&account.name, TLS_PORT_KEY));
        self.variables.extend(port.map(|port| from_secret(&format!("{}_TLS_PORT", prefix(part)), port)));
        self.variables.push(literal(&format!("{}_TLS_CA", prefix(part)), ca_file(part)));
        self.authority(&names::group_credentials(cluster, part), part);
    }

    pub fn authority(&mut self, secret: &str, group: &str) {
        self.files.push(secret_files(secret.into(), [key_file(CA_KEY, format!("{group}/{CA_KEY}"))]));
    }

    pub fn extend(&mut self, other: Self) {
        self.variables.extend(other.variables);
        self.files.extend(other.files);
    }

    /// A file with every shard's application account. It follows the shards without a restart.
    pub fn group_credentials(&mut self, cluster: &str, part: &str) {
        let file = key_file(CREDENTIALS_KEY, format!("{part}/{CREDENTIALS_KEY}"));
        self.files.push(secret_files(names::group_credentials(cluster, part), [file]));
    }

    /// Points whatever names one Secret at another.
    pub fn redirect(&mut self, from: &str, to: &str) {
        self.redirect_variables(from, to);
        let files = self.files.iter_mut().filter_map(|source| source.secret.as_mut());
        files.filter(|secret| secret.name == from).for_each(|secret| secret.name = to.into());
    }

    pub fn redirect_variables(&mut self, from: &str, to: &str) {
        let keys = self.variables.iter_mut().filter_map(|env| env.value_from.as_mut()?.secret_key_ref.as_mut());
        keys.filter(|key| key.name == from).for_each(|key| key.name = to.into());
    }

    pub fn process(&mut self, cluster: &str, namespace: &str, part: &str, port: Option<u64>) {
        self.variables
            .push(literal(&format!("{}_HOST", prefix(part)), names::host(&names::set(cluster, part), namespace)));
        self.variables.extend(port.map(|port| literal(&format!("{}_PORT", prefix(part)), port)));
    }

    /// `certain` is false for a pod that may start before the token exists.
    pub fn token(&mut self, scheduler: &str, certain: bool) {
        let optional = if certain { None } else { Some(true) };
        let key = SecretKeySelector { optional, ..secret_key(&names::token(scheduler), TOKEN_KEY) };
        self.variables.push(from_secret(TOKEN_VARIABLE, key));
    }

    pub fn add_to(&self, template: &mut Value) {
        prepend_env(template, &to_json(&self.variables));
        if !self.files.is_empty() {
            let volume = projected(self.files.clone());
            mount_everywhere(template, "cluster-connections", DIRECTORY, Some(protocol::json(&volume)));
        }
    }
}
