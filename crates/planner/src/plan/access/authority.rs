//! The generated certificate authority. It changes at once here; each shard then moves over in safe steps.

use api::parts::Retention;
use api::{Key, Object, keys, names};
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use crate::observe::Secret;
use crate::plan::Pass;
use crate::render::certificate::{Authority, DAY};
use crate::render::secret::CA_KEY;
use crate::render::{self, Owner};

const KEY: &str = "authority.json";
pub const SEED_BYTES: usize = 32;
/// Days before an authority expires: when its successor enters `ca.crt`, and when the successor starts signing.
const INTRODUCE_DAYS: u32 = 365;
const TAKE_OVER_DAYS: u32 = 180;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Authorities {
    pub signing: Authority,
    next: Option<Authority>,
    /// The last values of the annotations that ask for renewal. Removing an annotation renews nothing.
    renew_authority: Option<String>,
    pub renew_certificates: Option<String>,
}

impl Authorities {
    /// The stored authorities of a Cluster or a Shard.
    pub fn read(pass: &mut Pass, owner: &Key) -> Option<Self> {
        let secret = pass.get::<Secret>(&names::authority(owner.kind.name(), &owner.name))?;
        secret.decode(KEY).filter(|_| secret.owner().as_ref() == Some(owner))
    }

    pub fn trusted(&self) -> Vec<String> {
        [&self.signing].into_iter().chain(&self.next).map(|authority| authority.certificate.clone()).collect()
    }

    fn ends_within(&self, pass: &mut Pass, days: u32) -> bool {
        let due = self.signing.expires_at.saturating_sub(DAY * days).unwrap_or(self.signing.expires_at);
        pass.elapsed(due, std::time::Duration::ZERO)
    }
}

/// Returns what the Secret is to hold. A lost Secret is simply replaced, since no data depends on it.
pub fn ensure(pass: &mut Pass, owner: &Owner, subject: &Object, retention: Retention) -> Option<Authorities> {
    let authorities = advance(pass, &owner.key, subject)?;
    let data = [(KEY, protocol::json(&authorities).to_string()), (CA_KEY, authorities.trusted().concat())];
    let data = data.map(|(key, value)| (key.into(), ByteString(value.into_bytes())));
    let name = names::authority(owner.key.kind.name(), owner.name());
    pass.create_or_patch(render::secret::secret(owner, &name, retention, data.into()));
    Some(authorities)
}

fn advance(pass: &mut Pass, owner: &Key, subject: &Object) -> Option<Authorities> {
    let generate = |pass: &Pass| Authority::new(&(pass.world.random)(SEED_BYTES)?, pass.now);
    let stored = Authorities::read(pass, owner);
    let latest = |key, before: Option<&String>| subject.annotation(key).map(String::from).or(before.cloned());
    let renew_authority = latest(keys::RENEW_AUTHORITY, stored.as_ref().and_then(|it| it.renew_authority.as_ref()));
    let renew_certificates =
        latest(keys::RENEW_CERTIFICATES, stored.as_ref().and_then(|it| it.renew_certificates.as_ref()));

    let (signing, next) = match stored.filter(|stored| stored.renew_authority == renew_authority) {
        None => (generate(pass)?, None),
        Some(stored) if stored.ends_within(pass, TAKE_OVER_DAYS) => (stored.next.or_else(|| generate(pass))?, None),
        Some(stored) if stored.ends_within(pass, INTRODUCE_DAYS) => {
            (stored.signing, stored.next.or_else(|| generate(pass)))
        }
        Some(stored) => (stored.signing, stored.next),
    };
    Some(Authorities { signing, next, renew_authority, renew_certificates })
}
