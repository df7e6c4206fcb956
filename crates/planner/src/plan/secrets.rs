//! The secret state machine, for declared secrets, a shard's passwords and a scheduler's token.
//!
//! A value is generated only while nothing can depend on an earlier one.

use api::cluster::Encoding;
use api::{Component, Explanation, Object, Reason, State};
use k8s_openapi::ByteString;

use super::Pass;
use crate::observe::{Secret, SecretData};
use crate::render;

/// Where the values of a Secret come from.
pub enum SecretSource<'a> {
    /// A Secret of the user's, which the spec names at `field`.
    User { field: &'a str, name: &'a str },
    /// What earlier passes generated and stored.
    Generated(SecretData),
}

pub struct WantedKey<'a> {
    pub name: &'a str,
    pub bytes: usize,
    pub encoding: Encoding,
    /// Set once data may depend on the value: what to tell the user if it disappears.
    pub if_lost: Option<Explanation>,
}

enum SecretState {
    /// The user's Secret, or a key of it, does not exist yet.
    AwaitingUser(Explanation),
    /// A value that data may depend on is gone. Only the user can decide what to do.
    Lost(Explanation),
    /// Some values have yet to be generated. These exist already.
    Incomplete(SecretData),
    Complete(SecretData),
}

impl SecretState {
    fn observe(pass: &mut Pass, source: SecretSource, keys: &[WantedKey]) -> Self {
        let mut data = match source {
            SecretSource::Generated(stored) => stored,
            SecretSource::User { field, name } => match user_secret(pass, field, name, keys.iter().map(|key| key.name))
            {
                Ok(secret) => secret.data(),
                Err(missing) => return Self::AwaitingUser(missing),
            },
        };
        data.retain(|name, _| keys.iter().any(|key| key.name == name));
        let mut missing = keys.iter().filter(|key| !data.contains_key(key.name)).peekable();
        if missing.peek().is_none() {
            return Self::Complete(data);
        }
        match missing.find_map(|key| key.if_lost.clone()) {
            Some(lost) => Self::Lost(lost),
            None => Self::Incomplete(data),
        }
    }
}

/// The values that a Secret should have. The caller stores them by create or compare-and-swap, so that of two
/// operators that generate at once, one loses.
pub fn values(pass: &mut Pass, source: SecretSource, keys: &[WantedKey]) -> Result<SecretData, Unavailable> {
    match SecretState::observe(pass, source, keys) {
        SecretState::AwaitingUser(why) => Err(Unavailable::Blocked(why)),
        SecretState::Lost(why) => Err(Unavailable::Failed(why)),
        SecretState::Incomplete(mut data) => {
            for key in keys {
                if !data.contains_key(key.name) {
                    data.insert(key.name.into(), generate(pass, key)?);
                }
            }
            Ok(data)
        }
        SecretState::Complete(data) => Ok(data),
    }
}

fn generate(pass: &Pass, key: &WantedKey) -> Result<ByteString, Unavailable> {
    let random = (pass.world.random)(key.bytes).ok_or_else(|| Unavailable::Failed(no_randomness()))?;
    Ok(ByteString(render::secret::encode(&random, key.encoding).into_bytes()))
}

pub fn no_randomness() -> Explanation {
    Reason::NoRandomness.because("the operating system's random source failed")
}

/// Stores a connection Secret, whose keys for TLS and the pooler come and go. Returns whether it exists already.
pub fn store_connection(pass: &mut Pass, mut desired: Object) -> bool {
    if let Some(stored) = pass.get::<Secret>(desired.name()) {
        render::secret::clear_optional_keys(&mut desired, &stored);
    }
    pass.create_or_patch(desired).is_some()
}

/// The user's Secret that the spec names at `field`, if it has all of `keys`.
pub fn user_secret<'w, 'k>(
    pass: &mut Pass<'w>,
    field: &str,
    name: &str,
    keys: impl IntoIterator<Item = &'k str>,
) -> Result<Secret<'w>, Explanation> {
    let missing = |what: &str| Reason::SecretMissing.because(format!("{field}: Secret {name} {what}"));
    let secret = pass.get::<Secret>(name).ok_or_else(|| missing("does not exist; create it"))?;
    let data = secret.data();
    match keys.into_iter().find(|key| data.get(*key).is_none_or(|value| value.0.is_empty())) {
        Some(key) => Err(missing(&format!("has no value for {key}; add one"))),
        None => Ok(secret),
    }
}

/// Why a Secret's values cannot be had.
pub enum Unavailable {
    Blocked(Explanation),
    Failed(Explanation),
}

/// `stored` says whether the API server has the values already; `location` is the message if all is well.
pub fn component(name: &str, stored: Result<bool, Unavailable>, location: String) -> Component {
    match stored {
        Ok(true) => Component::of(name, State::Ready, Reason::Stored, location),
        Ok(false) => Component::of(name, State::Pending, Reason::Stored, location),
        Err(Unavailable::Blocked(why)) => Component::explained(name, State::Blocked, why),
        Err(Unavailable::Failed(why)) => Component::explained(name, State::Failed, why),
    }
}
