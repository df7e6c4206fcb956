//! Declared secrets.

use api::{cluster::DeclaredSecret, keys, names, parts::Retention, reason::Reason};

use super::Planner;
use crate::{
    observe::{Secret, View},
    plan::secrets::{self, Source, Unavailable, WantedKey},
    render,
};

/// Starts the component names of declared secrets. No part's name has a slash.
pub const PREFIX: &str = "secret/";
const DEFAULT_BYTES: u16 = 32;

impl Planner<'_, '_> {
    pub(super) fn ensure_secrets(&mut self) {
        for (index, declared) in self.spec.secrets.iter().enumerate() {
            let name = names::secret(self.owner.name(), &declared.name);
            let stored = self.ensure_secret(&name, declared, &format!("spec.secrets[{index}].secretName"));
            let component = format!("{PREFIX}{}", declared.name);
            self.components.push(secrets::component(&component, stored, format!("kept in Secret {name}")));
        }
    }

    /// Whether the Secret exists with all of its keys.
    fn ensure_secret(&mut self, name: &str, declared: &DeclaredSecret, field: &str) -> Result<bool, Unavailable> {
        let wanted = self.wanted_keys(name, declared);
        let data = match &declared.secret_name {
            Some(users) => {
                let data = secrets::values(self.pass, Source::User { field, name: users }, &wanted)?;
                if users == name {
                    return Ok(true);
                }
                self.note_in_use(declared, |_| true);
                data
            }
            None => {
                let stored = self.pass.owned::<Secret>(name).map(|secret| secret.data()).unwrap_or_default();
                self.note_in_use(declared, |key| stored.contains_key(key));
                secrets::values(self.pass, Source::Generated(stored), &wanted)?
            }
        };
        let stored =
            self.pass.create_or_patch(render::secret::secret(&self.owner, name, Retention::Retain, data.clone()));
        let stored = stored.map(|secret| Secret::of(secret).data());
        Ok(stored.is_some_and(|stored| data.iter().all(|(key, value)| stored.get(key) == Some(value))))
    }

    /// Data may be encrypted with a value that has existed, so another is generated only on a new `retry` annotation.
    fn wanted_keys<'d>(&self, name: &str, declared: &'d DeclaredSecret) -> Vec<WantedKey<'d>> {
        let retry = self.subject.annotation(keys::RETRY);
        let fix = format!("restore it, or set the annotation {} to a new value to generate another", keys::RETRY);
        let wanted = declared.keys.iter().map(|key| {
            let retry_then = self.record.secrets.get(&record_entry(declared, &key.name));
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

    fn note_in_use(&mut self, declared: &DeclaredSecret, exists: impl Fn(&str) -> bool) {
        let retry = self.subject.annotation(keys::RETRY);
        for key in declared.keys.iter().filter(|key| exists(&key.name)) {
            self.record.secrets.insert(record_entry(declared, &key.name), retry.map(Into::into));
        }
    }
}

fn record_entry(declared: &DeclaredSecret, key: &str) -> String {
    format!("{}/{key}", declared.name)
}
