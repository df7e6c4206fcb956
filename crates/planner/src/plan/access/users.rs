//! The connection Secrets of a group's named users.

use api::access::{User, is_password_hash};
use api::cluster::Encoding;
use api::engine::Feature;
use api::parts::Retention;
use api::tablets::Tablets;
use api::{Explanation, Reason, keys, names};

use crate::observe::Secret;
use crate::plan::{Pass, secrets};
use crate::render::secret::Connection;
use crate::render::{self, Owner};

pub const PASSWORD: &str = "password";
pub const PASSWORD_BYTES: usize = 24;
/// The value of [`keys::USER`] on a Secret that has one shard's address.
pub const ON_SHARD: &str = "on-shard";
const NOT_TEXT: &str = "the password is not plain text on one line; remove any trailing newline";

/// `group` is the prefix of the Secrets' names. Returns why some users have no Secret.
pub fn ensure_secrets(
    pass: &mut Pass,
    owner: &Owner,
    group: &str,
    tablets: &Tablets,
    connection: &Connection,
    retention: Retention,
) -> Vec<Explanation> {
    let mut failures = Vec::new();
    for user in &tablets.users {
        let name = names::user(group, &user.name);
        let password = match password(pass, &name, user, tablets) {
            Ok(password) => password,
            Err(why) => {
                failures.push(why);
                continue;
            }
        };
        // The user's own Secret may have our name.
        if user.secret_name.as_ref() == Some(&name) {
            continue;
        }
        let mut owner = owner.clone();
        owner.labels.insert(keys::USER.into(), "true".into());
        let data = connection.data(&first_database(tablets, user), &user.name, &password, false);
        secrets::store_connection(pass, render::secret::secret(&owner, &name, retention, data));
    }
    let wanted: Vec<String> = tablets.users.iter().map(|user| names::user(group, &user.name)).collect();
    for secret in pass.related_with_label::<Secret>(keys::USER, "true") {
        let is_of_group = secret.label(keys::COMPONENT) == owner.labels.get(keys::COMPONENT).map(String::as_str);
        if is_of_group && !wanted.iter().any(|name| name == secret.name()) {
            pass.delete(&secret);
        }
    }
    failures
}

/// Copies a user's stored password into a Secret with one shard's address. Returns that Secret's name.
pub fn ensure_secret_on_shard(
    pass: &mut Pass,
    owner: &Owner,
    group: &str,
    tablets: &Tablets,
    user: &User,
    connection: &Connection,
) -> String {
    let name = names::user_on_shard(connection.shard, &user.name);
    let original = user.secret_name.clone().unwrap_or_else(|| names::user(group, &user.name));
    if let Some(password) = pass.get::<Secret>(&original).and_then(|secret| secret.value(PASSWORD)) {
        let mut owner = owner.clone();
        owner.labels.insert(keys::USER.into(), ON_SHARD.into());
        let data = connection.data(&first_database(tablets, user), &user.name, &password, false);
        secrets::store_connection(pass, render::secret::secret(&owner, &name, Retention::Delete, data));
    }
    name
}

fn first_database(tablets: &Tablets, user: &User) -> String {
    tablets.databases_of(user).into_iter().next().unwrap_or_else(|| tablets.database.clone())
}

/// A lost generated password is replaced: the agents log in as the superuser to set the new one.
fn password(pass: &mut Pass, secret: &str, user: &User, tablets: &Tablets) -> Result<String, Explanation> {
    let Some(source) = &user.secret_name else {
        let stored = pass.get::<Secret>(secret).and_then(|secret| secret.value(PASSWORD));
        let generated = || Some(render::secret::encode(&(pass.world.random)(PASSWORD_BYTES)?, Encoding::Base64Url));
        return stored.or_else(generated).ok_or_else(secrets::no_randomness);
    };
    let field = format!("user {}: secretName", user.name);
    let password = secrets::user_secret(pass, &field, source, [PASSWORD])?.value(PASSWORD);
    let fix = password.as_deref().map_or(Some(NOT_TEXT), |password| why_unusable(password, tablets));
    match fix {
        None => Ok(password.unwrap_or_default()),
        Some(fix) => Err(Reason::SecretUnusable.because(format!("{field}: in Secret {source}, {fix}"))),
    }
}

/// What is wrong with a password that a user has chosen.
pub fn why_unusable(password: &str, tablets: &Tablets) -> Option<&'static str> {
    if password.contains(char::is_control) {
        return Some(NOT_TEXT);
    }
    let fix = "the password is a hash, from which no connection details can be made; give the password itself";
    (tablets.engine_has(Feature::PasswordHashes) && is_password_hash(password)).then_some(fix)
}
