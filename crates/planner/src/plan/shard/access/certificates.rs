//! The certificate state machine. Tablets and clients trust an authority before any tablet presents a certificate
//! that it signed, and until no tablet does.

use std::time::Duration;

use api::access::certificate;
use api::engine::Coordination;
use api::{Explanation, Kind, Reason, names};
use jiff::Timestamp;
use protocol::access::Certificates;
use protocol::digest;

use crate::observe::Secret;
use crate::plan::access::authority::{self, Authorities, SEED_BYTES};
use crate::plan::shard::ShardState;
use crate::plan::{Pass, secrets};
use crate::render::certificate::{Authority, DAY};
use crate::render::secret::CA_KEY;
use crate::render::status::stamp;

/// Time for clients to get a new `ca.crt`. A kubelet takes up to a minute and a half to update a mounted Secret.
const CLIENTS_NOTICE: Duration = Duration::from_secs(120);
/// How often `CLIENTS_NOTICE` starts again while the Cluster has not published the new `ca.crt`.
const NOTICE_RENEWAL: Duration = Duration::from_secs(15);
const FIELD: &str = "tls.secretName";
const USERS_KEYS: [&str; 3] = ["tls.crt", "tls.key", CA_KEY];

/// Where the spec has certificates come from.
enum CertificateSource {
    Generated(Box<Authorities>),
    User(Certificates),
}

enum CertificateState {
    /// There are no certificates yet, or the present ones have expired.
    Unused,
    /// The source has an authority that is not trusted yet.
    Untrusted(Vec<String>),
    /// The Cluster, being paused or invalid, has not passed a new authority on to its pods.
    Unpublished,
    /// Tablets or clients may have yet to learn of an authority.
    Introducing,
    /// The certificate is from an earlier source, or a generated one is two thirds through its life.
    Outdated,
    /// Some tablet may still show a certificate of an authority that the source no longer has.
    Retiring,
    Current,
}

/// The certificates that follow `current`. `is_applied` says that every tablet has `current`. Returns `None` while the
/// Cluster has yet to make its authority.
pub fn advance_certificates(
    shard: &mut ShardState,
    pass: &mut Pass,
    current: Option<&Certificates>,
    is_applied: bool,
) -> Result<Option<Certificates>, Explanation> {
    let Some(source) = certificate_source(shard, pass, current)? else { return Ok(None) };
    let authorities = match &source {
        CertificateSource::Generated(generated) => generated.trusted(),
        CertificateSource::User(files) => files.authorities.clone(),
    };
    let state = certificate_state(shard, pass, current, &source, &authorities, is_applied);
    let current = current.cloned().unwrap_or_default();
    Ok(Some(match state {
        CertificateState::Unused => Certificates { authorities, ..certificate_from(shard, pass, source)? },
        CertificateState::Untrusted(new) => {
            Certificates { authorities: [current.authorities, new].concat(), introduced_at: Some(pass.now), ..current }
        }
        CertificateState::Unpublished => Certificates { introduced_at: Some(pass.now), ..current },
        CertificateState::Introducing | CertificateState::Retiring => current,
        CertificateState::Outdated => {
            Certificates { authorities: current.authorities, ..certificate_from(shard, pass, source)? }
        }
        CertificateState::Current => Certificates { authorities, ..current },
    }))
}

fn certificate_state(
    shard: &ShardState,
    pass: &mut Pass,
    current: Option<&Certificates>,
    source: &CertificateSource,
    authorities: &[String],
    is_applied: bool,
) -> CertificateState {
    let Some(current) = current.filter(|current| pass.now < current.expires_at) else {
        return CertificateState::Unused;
    };
    let new: Vec<String> = authorities.iter().filter(|it| !current.authorities.contains(it)).cloned().collect();
    if !new.is_empty() {
        return CertificateState::Untrusted(new);
    }
    if let Some(since) = current.introduced_at {
        if pass.elapsed(since, NOTICE_RENEWAL) && !is_published(shard, pass, authorities) {
            return CertificateState::Unpublished;
        }
        let is_known = pass.elapsed(since, CLIENTS_NOTICE) && is_applied;
        return if is_known { CertificateState::Outdated } else { CertificateState::Introducing };
    }
    let is_outdated = match source {
        CertificateSource::Generated(generated) => {
            current.source != recipe(shard, generated) || pass.elapsed(current.starts_at, lifetime(current) / 3 * 2)
        }
        CertificateSource::User(files) => current.source != files.source,
    };
    if is_outdated {
        CertificateState::Outdated
    } else if current.authorities != authorities && !is_applied {
        CertificateState::Retiring
    } else {
        CertificateState::Current
    }
}

fn is_published(shard: &ShardState, pass: &mut Pass, authorities: &[String]) -> bool {
    let Some(cluster) = shard.cluster() else { return true };
    let secret = pass.get::<Secret>(&names::group_credentials(&cluster.name, shard.group()));
    let bundle = secret.and_then(|secret| secret.value(CA_KEY));
    bundle.is_none_or(|bundle| authorities.iter().all(|authority| bundle.contains(authority)))
}

fn certificate_source(
    shard: &mut ShardState,
    pass: &mut Pass,
    current: Option<&Certificates>,
) -> Result<Option<CertificateSource>, Explanation> {
    let Some(name) = shard.spec.tablets.tls.as_ref().and_then(|tls| tls.secret_name.as_ref()) else {
        return Ok(authorities(shard, pass).map(Box::new).map(CertificateSource::Generated));
    };
    let secret = secrets::user_secret(pass, FIELD, name, USERS_KEYS)?;
    let [chain, key, bundle] = USERS_KEYS.map(|key| secret.value(key).unwrap_or_default());
    let unusable = |fix: String| Reason::CertificateUnusable.because(format!("{FIELD}: in Secret {name}, {fix}"));
    let needed = needed_names(shard);
    let source = digest(&(&chain, &key, &bundle, &needed));
    let files = match current.filter(|current| current.source == source && pass.now < current.expires_at) {
        // These files were validated when they were first adopted.
        Some(current) => {
            Certificates { authorities: certificate::split(&bundle).map_err(unusable)?, ..current.clone() }
        }
        None => certificate::adopt(&chain, &key, &bundle, &needed, pass.now).map_err(unusable)?,
    };
    Ok(Some(CertificateSource::User(Certificates { source, introduced_at: None, ..files })))
}

/// The Cluster's authorities, or else the shard's own. A new shard uses its own before they are stored, to save a pass.
fn authorities(shard: &mut ShardState, pass: &mut Pass) -> Option<Authorities> {
    if let Some(cluster) = shard.cluster() {
        return Authorities::read(pass, &cluster);
    }
    let (stored, retention) = (Authorities::read(pass, &shard.owner.key), shard.retention());
    let next = authority::ensure(pass, &shard.owner, shard.subject, retention);
    if stored.is_some() || shard.access.stored.is_some() {
        return stored;
    }
    shard.access.new_authority = Some(Kind::Secret.key(names::authority(Kind::Shard.name(), shard.owner.name())));
    next
}

fn certificate_from(shard: &ShardState, pass: &Pass, source: CertificateSource) -> Result<Certificates, Explanation> {
    let generated = match source {
        CertificateSource::User(files) => return Ok(files),
        CertificateSource::Generated(generated) => generated,
    };
    let seed = (pass.world.random)(SEED_BYTES).ok_or_else(secrets::no_randomness)?;
    let issued = generated.signing.issue(shard.owner.name(), generated_names(shard), &seed, pass.now);
    let damaged = || Reason::CertificateUnusable.because("the generated authority is damaged; delete its Secret");
    Ok(Certificates { source: recipe(shard, &generated), ..issued.ok_or_else(damaged)? })
}

/// For a shard that has lost its certificates, and needs some only while it turns TLS off.
pub fn stopgap_certificates(shard: &ShardState, pass: &Pass) -> Option<Certificates> {
    let (random, now) = (pass.world.random, pass.now);
    let authority = Authority::new(&random(SEED_BYTES)?, now)?;
    let issued = authority.issue(shard.owner.name(), generated_names(shard), &random(SEED_BYTES)?, now)?;
    Some(Certificates { authorities: vec![authority.certificate], ..issued })
}

/// The pooler gets a generated certificate of its own, so that its key cannot impersonate a tablet. It is reissued
/// whenever the tablets' certificate is, and so follows a change of authority at the same safe moment.
pub fn pooler_certificates(shard: &ShardState, pass: &mut Pass, current: Option<Certificates>) -> Option<Certificates> {
    let tablets = shard.access.next.certificates.clone()?;
    if shard.spec.tablets.tls.as_ref().is_some_and(|tls| tls.secret_name.is_some()) {
        return Some(tablets);
    }
    let source = digest(&tablets.chain);
    let issued = current.clone().filter(|current| current.source == source).or_else(|| {
        let cluster = shard.cluster().unwrap_or_else(|| shard.owner.key.clone());
        let (authorities, name) = (Authorities::read(pass, &cluster)?, names::pooler(shard.owner.name()));
        let names = names::spellings(&name, &shard.owner.namespace).into_iter().chain(further_names(shard)).collect();
        let issued = authorities.signing.issue(&name, names, &(pass.world.random)(SEED_BYTES)?, pass.now)?;
        Some(Certificates { source, ..issued })
    });
    Some(Certificates { authorities: tablets.authorities, ..issued.or(current)? })
}

fn recipe(shard: &ShardState, generated: &Authorities) -> String {
    digest(&(&generated.signing.certificate, &generated.renew_certificates, generated_names(shard)))
}

fn further_names(shard: &ShardState) -> impl Iterator<Item = String> {
    shard.spec.tablets.tls.iter().flat_map(|tls| tls.dns_names.clone())
}

/// The names that a user's certificate needs. Tablets verify the leader Service's name; consensus members, their own.
fn needed_names(shard: &ShardState) -> Vec<String> {
    let (shard_name, namespace) = (shard.owner.name(), &shard.owner.namespace);
    let services = [names::leader_service(shard_name), names::replicas_service(shard_name)]
        .map(|name| names::host(&name, namespace));
    let members =
        (shard.engine.coordination == Coordination::Consensus).then(|| names::tablet_host("*", shard_name, namespace));
    let pooler = shard.spec.tablets.pooler.as_ref().map(|_| names::host(&names::pooler(shard_name), namespace));
    services.into_iter().chain(members).chain(pooler).chain(further_names(shard)).collect()
}

/// The names in a generated certificate: those of the Services and the tablets.
fn generated_names(shard: &ShardState) -> Vec<String> {
    let (shard_name, namespace) = (shard.owner.name(), &shard.owner.namespace);
    let hosts = [
        names::leader_service(shard_name),
        names::replicas_service(shard_name),
        shard_name.into(),
        format!("*.{shard_name}"),
    ];
    let spelt = hosts.iter().flat_map(|host| names::spellings(host, namespace));
    // Some clients refuse a whole certificate for a wildcard that is this short.
    let own = spelt.filter(|name| *name != format!("*.{shard_name}"));
    // In a split, each side verifies the other by its own name.
    let relatives =
        shard.relatives().into_iter().map(|shard_name| names::host(&names::leader_service(&shard_name), namespace));
    own.chain(further_names(shard)).chain(relatives).collect()
}

/// Warns in the last sixth of a certificate's life, and for at most 30 days.
pub fn expiry(pass: &mut Pass, certificates: &Certificates) -> Option<Explanation> {
    let (lifetime, end) = (lifetime(certificates), certificates.expires_at);
    if !pass.elapsed(certificates.starts_at, lifetime - (lifetime / 6).min(DAY * 30)) {
        return None;
    }
    let verb = if pass.elapsed(end, Duration::ZERO) { "expired" } else { "expires" };
    Some(Reason::CertificateExpiring.because(format!("the certificate {verb} at {}; renew it", stamp(end))))
}

fn lifetime(certificates: &Certificates) -> Duration {
    Timestamp::duration_since(certificates.expires_at, certificates.starts_at).unsigned_abs()
}
