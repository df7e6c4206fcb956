//! TLS, users, databases and host rules: hands them to the agents in one Secret, a safe step at a time.

mod backup_keys;
mod certificates;
mod logins;
mod network_policy;
mod pooler_token;
mod status;

use api::{Explanation, Key, Kind, keys, names};
use k8s_openapi::ByteString;
use protocol::access::{ACCESS_KEY, Access, Certificates, TlsMode, TlsStage};
use protocol::{Capability, digest};
use serde::{Deserialize, Serialize};

pub use self::certificates::pooler_certificates;
pub use self::network_policy::{closes_poolers, ensure_network_policy, is_any_isolated};
use super::ShardState;
use super::tablets::Tablet;
use crate::observe::Secret;
use crate::plan::Pass;
use crate::plan::shard::transfer;
use crate::render::connections::ca_file;
use crate::render::secret::Connection;
use crate::render::{self};

/// The TLS state that the record keeps, since the data can outlive the access Secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TlsRecord {
    /// Whether the shard was created by an operator that turns TLS on by default.
    pub is_default: bool,
    stage: TlsStage,
}

/// The state of the shard's access Secret in this pass.
#[derive(Default)]
pub struct Delivery {
    /// What the Secret has, if it exists.
    stored: Option<Access>,
    /// What it is to have after this pass.
    next: Access,
    /// The Secret of an authority that has signed in this pass, and has yet to be stored.
    new_authority: Option<Key>,
    /// Why there are no new certificates.
    certificate_problem: Option<Explanation>,
    expiry: Option<Explanation>,
    /// Why some users have no password, or the pooler not its settings.
    user_problems: Vec<Explanation>,
}

impl Delivery {
    /// Reports a problem that stalls the resource. The old configuration stays in force.
    pub fn refuse(&mut self, why: Explanation) {
        self.user_problems.push(why);
    }

    /// The mode that clients are told. They move to TLS once every tablet accepts it, and off it once none insists.
    pub fn client_mode(&self, wanted: TlsMode) -> TlsMode {
        if !self.next.stage.dials_tls() {
            TlsMode::Off
        } else if wanted == TlsMode::Required || self.next.settled == TlsStage::Required {
            TlsMode::Required
        } else {
            TlsMode::Optional
        }
    }

    /// What the tablets' Secret is to have, once there is one.
    pub fn next(&self) -> Option<&Access> {
        self.stored.as_ref().and(Some(&self.next))
    }

    /// The revision that pods can mount.
    pub fn stored_revision(&self) -> Option<&str> {
        self.stored.as_ref().map(|stored| stored.revision.as_str())
    }
}

impl<'a, 'w: 'a> ShardState<'a, 'w> {
    pub fn cluster(&self) -> Option<Key> {
        self.subject.owner().filter(|owner| owner.kind == Kind::Cluster)
    }

    /// The tablet group, or the Shard itself outside any Cluster.
    pub fn group(&self) -> &'w str {
        self.cluster().and(self.subject.label(keys::COMPONENT)).unwrap_or(self.subject.name())
    }

    pub fn wanted_tls(&self) -> TlsMode {
        if self.stored.tls.is_default {
            self.spec.tablets.tls_when_new(self.engine)
        } else {
            self.spec.tablets.stated_tls()
        }
    }

    pub fn accepts_tls(&self) -> bool {
        self.stored.tls.stage.accepts_tls()
    }

    pub fn connection(&self) -> Connection<'a> {
        Connection {
            engine: self.engine,
            shard: self.subject.name(),
            namespace: self.subject.namespace(),
            tls: self.access.client_mode(self.wanted_tls()),
            authorities: self.access.next.certificates.as_ref().map(Certificates::bundle),
            ca_file: ca_file(self.group()),
            has_pooler: self.spec.tablets.pooler.is_some(),
            router: self.spec.routed_by.as_ref().filter(|_| self.spec.key_range.is_full()).map(|it| it.name.clone()),
            routed_replicas: None,
        }
    }

    /// Whether the shard was the group's only one and has been split, so that its names now lead to the router.
    pub fn has_given_up_its_names(&self) -> bool {
        self.record.was_split() && self.spec.key_range.is_full() && self.spec.routed_by.is_some()
    }

    pub fn has_yet_to_start(&self) -> bool {
        self.record.is_bootstrapping() && self.tablets.iter().all(|tablet| tablet.pod.is_none())
    }

    pub fn members(&self) -> impl Iterator<Item = &Tablet<'w>> {
        self.tablets.iter().filter(|tablet| tablet.member.belongs())
    }

    /// The first tablet that has not said that a revision is in force.
    pub fn first_behind(&self, revision: &str) -> Option<&Tablet<'w>> {
        self.members().find(|tablet| tablet.status().map_or("", |status| &status.access.revision) != revision)
    }
}

pub fn ensure_access(shard: &mut ShardState, pass: &mut Pass) {
    let name = names::access(shard.owner.name());
    shard.access.stored = pass.owned::<Secret>(&name).and_then(|secret| secret.decode(ACCESS_KEY));
    let stage = shard.stored.tls.stage;
    let current = shard.access.stored.clone().unwrap_or(Access { stage, settled: stage, ..Access::default() });
    if !advance_tls(shard, pass, &current) {
        return;
    }
    shard.stored.tls.stage = shard.access.next.stage;
    (shard.access.next.users, shard.access.next.users_without_databases) = logins::logins(shard, pass, &current);
    shard.access.next.databases = shard.spec.tablets.databases.clone();
    shard.access.next.pooler_token = pooler_token::pooler_token(shard, pass, current.pooler_token.clone());
    shard.access.next.backup_keys = backup_keys::backup_keys(shard, pass);
    // `ensure_credentials` reports any problem with the `importFrom` Secret.
    shard.access.next.import_from = transfer::upstream(shard, pass).unwrap_or_default();
    // An older agent replicates as the superuser, whom a rule could lock out.
    if shard.older_agent(Capability::BASELINE).is_none() {
        shard.access.next.hba = shard.spec.tablets.hba.iter().map(|rule| rule.trim().into()).collect();
    }

    shard.access.next.revision = revision(&shard.access.next, current, pass.now);
    let data = [(ACCESS_KEY.into(), ByteString(protocol::json(&shard.access.next).to_string().into_bytes()))];
    let secret = render::secret::secret(&shard.owner, &name, shard.retention(), data.into());
    pass.after(Vec::from_iter(shard.access.new_authority.clone()), |pass| _ = pass.create_or_patch(secret));
}

/// Sets the next stage and certificates. Returns false if tablets would need certificates that cannot be had.
fn advance_tls(shard: &mut ShardState, pass: &mut Pass, current: &Access) -> bool {
    let wanted = shard.wanted_tls();
    let is_applied = shard.access.stored.is_some() && is_in_force(shard, current);
    let mut certificates = current.certificates.clone();
    if wanted != TlsMode::Off {
        match certificates::advance_certificates(shard, pass, certificates.as_ref(), is_applied) {
            Ok(next) => certificates = next.or(certificates),
            Err(why) => shard.access.certificate_problem = Some(why),
        }
    } else if certificates.is_none() && current.stage.accepts_tls() {
        certificates = certificates::stopgap_certificates(shard, pass);
    }
    let (stage, settled) = if shard.has_yet_to_start() {
        (wanted.into(), wanted.into())
    } else if certificates.is_none() && current.stage == TlsStage::Off {
        (TlsStage::Off, TlsStage::Off)
    } else if is_applied {
        (current.stage.towards(wanted), current.stage)
    } else if current.settled.towards(wanted) == current.stage {
        (current.stage, current.settled)
    } else {
        // The step under way is no longer wanted, and may be one that a tablet cannot take.
        (current.settled, current.settled)
    };
    certificates = certificates.filter(|_| stage.accepts_tls());
    shard.access.expiry = certificates.as_ref().and_then(|certificates| certificates::expiry(pass, certificates));
    shard.access.next = Access { stage, settled, certificates, ..Access::default() };
    shard.access.next.certificates.is_some() == stage.accepts_tls()
}

fn is_in_force(shard: &ShardState, access: &Access) -> bool {
    // At these stages a consensus engine's leader changes the addresses in its membership.
    let needs_leader = shard.is_consensus() && matches!(access.stage, TlsStage::Accepting | TlsStage::Dialing);
    let was_led = shard.members().any(|tablet| tablet.status().is_some_and(|status| status.access.led));
    shard.first_behind(&access.revision).is_none() && (was_led || !needs_leader)
}

/// Names a version of the Secret. Pods carry it, so it is not made from the content, which has passwords.
fn revision(next: &Access, current: Access, now: jiff::Timestamp) -> String {
    // Agents ignore `settled`, so a change to it needs no new revision.
    let is_like = |other: &Access| *next == Access { revision: String::new(), settled: next.settled, ..other.clone() };
    if is_like(&current) {
        current.revision
    } else if is_like(&Access::default()) {
        String::new()
    } else {
        digest(&(current.revision, now))
    }
}
