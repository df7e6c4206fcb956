//! Where secret values come from.

use super::Pass;
use crate::{
    api::{
        cluster::Encoding,
        object::{Kind, Object},
        status::{Component, State},
    },
    render,
};

/// Why a secret value cannot be had.
pub struct Unavailable {
    state: State,
    reason: &'static str,
    message: String,
}

impl Unavailable {
    pub fn blocked(reason: &'static str, message: String) -> Self {
        Self { state: State::Blocked, reason, message }
    }

    pub fn failed(reason: &'static str, message: String) -> Self {
        Self { state: State::Failed, reason, message }
    }

    pub fn component(self, name: &str) -> Component {
        Component::new(name, self.state, self.reason, self.message)
    }
}

pub fn generate(pass: &Pass, bytes: usize, encoding: Encoding) -> Result<String, Unavailable> {
    let random = (pass.world.random)(bytes).map(|bytes| render::secret::encode(&bytes, encoding));
    random.ok_or_else(|| Unavailable::failed("NoRandomness", "the operating system's random source failed".into()))
}

/// A Secret that the user names in `field`, which must have `keys`.
pub fn named<'w>(pass: &mut Pass<'w>, field: &str, name: &str, keys: &[&str]) -> Result<&'w Object, Unavailable> {
    let missing = |message| Unavailable::blocked("SecretMissing", message);
    let secret = pass
        .get(Kind::Secret, name)
        .ok_or_else(|| missing(format!("{field}: Secret {name} does not exist; create it")))?;
    match keys.iter().find(|key| secret.body["data"][key].as_str().is_none_or(str::is_empty)) {
        Some(key) => Err(missing(format!("{field}: Secret {name} has no value for {key}; add one"))),
        None => Ok(secret),
    }
}
