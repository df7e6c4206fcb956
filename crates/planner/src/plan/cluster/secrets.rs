//! Declared secrets.

use api::cluster::DeclaredSecret;
use api::parts::Retention;
use api::{Reason, keys, names};

use super::ClusterState;
use crate::observe::{Secret, View};
use crate::plan::Pass;
use crate::plan::secrets::{self, SecretSource, Unavailable, WantedKey};
use crate::render;

/// Starts the component names of declared secrets. No part's name has a slash.
pub const PREFIX: &str = "secret/";
const DEFAULT_BYTES: u16 = 32;

pub fn ensure_secrets(cluster: &mut ClusterState, pass: &mut Pass) {
    for (index, declared) in cluster.spec.secrets.iter().enumerate() {
        let name = names::secret(cluster.owner.name(), &declared.name);
        let stored = ensure_secret(cluster, pass, &name, declared, &format!("spec.secrets[{index}].secretName"));
        let component = format!("{PREFIX}{}", declared.name);
        cluster.components.push(secrets::component(&component, stored, format!("kept in Secret {name}")));
    }
}

/// Whether the Secret exists with all of its keys.
fn ensure_secret(
    cluster: &mut ClusterState,
    pass: &mut Pass,
    name: &str,
    declared: &DeclaredSecret,
    field: &str,
) -> Result<bool, Unavailable> {
    let wanted = wanted_keys(cluster, name, declared);
    let data = match &declared.secret_name {
        Some(users) => {
            let data = secrets::values(pass, SecretSource::User { field, name: users }, &wanted)?;
            if users == name {
                return Ok(true);
            }
            note_in_use(cluster, declared, |_| true);
            data
        }
        None => {
            let stored = pass.owned::<Secret>(name).map(|secret| secret.data()).unwrap_or_default();
            note_in_use(cluster, declared, |key| stored.contains_key(key));
            secrets::values(pass, SecretSource::Generated(stored), &wanted)?
        }
    };
    let stored = pass.create_or_patch(render::secret::secret(&cluster.owner, name, Retention::Retain, data.clone()));
    let stored = stored.map(|secret| Secret::of(secret).data());
    Ok(stored.is_some_and(|stored| data.iter().all(|(key, value)| stored.get(key) == Some(value))))
}

/// Data may be encrypted with a value that has existed, so another is generated only on a new `retry` annotation.
fn wanted_keys<'d>(cluster: &ClusterState, name: &str, declared: &'d DeclaredSecret) -> Vec<WantedKey<'d>> {
    let retry = cluster.subject.annotation(keys::RETRY);
    let fix = format!("restore it, or set the annotation {} to a new value to generate another", keys::RETRY);
    let wanted = declared.keys.iter().map(|key| {
        let retry_then = cluster.record.secrets.get(&record_entry(declared, &key.name));
        let is_in_use = retry_then.is_some_and(|then| retry.is_none() || then.as_deref() == retry);
        let lost = || Reason::SecretLost.because(format!("key {} of Secret {name} is gone; {fix}", key.name));
        WantedKey {
            name: &key.name,
            bytes: key.bytes.unwrap_or(DEFAULT_BYTES).into(),
            encoding: key.encoding,
            if_lost: is_in_use.then(lost),
        }
    });
    wanted.collect()
}

fn note_in_use(cluster: &mut ClusterState, declared: &DeclaredSecret, exists: impl Fn(&str) -> bool) {
    let retry = cluster.subject.annotation(keys::RETRY);
    for key in declared.keys.iter().filter(|key| exists(&key.name)) {
        cluster.record.secrets.insert(record_entry(declared, &key.name), retry.map(Into::into));
    }
}

fn record_entry(declared: &DeclaredSecret, key: &str) -> String {
    format!("{}/{key}", declared.name)
}
