//! TLS, users, databases and host rules: hands them to the agents in one Secret, a safe step at a time.

mod backup_keys;
mod certificates;
mod logins;
mod network_policy;
mod pooler_token;
mod status;

use api::{
    keys, names,
    object::{Key, Kind},
    reason::Explanation,
};
use k8s_openapi::ByteString;
use protocol::{
    access::{ACCESS_KEY, Access, Certificates, Stage, TlsMode},
    digest,
    report::Capability,
};
use serde::{Deserialize, Serialize};

use super::{Planner, tablets::Tablet};
use crate::{
    observe::Secret,
    render::{self, connections::ca_file, secret::Connection},
};

/// What the record keeps, since the data outlasts the Secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TlsRecord {
    /// Whether the shard was made when TLS had become its engine's default.
    pub is_default: bool,
    stage: Stage,
}

/// How a shard's access stands in this pass.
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
    /// Stalls the resource, while everything serves on as it was.
    pub fn refuse(&mut self, why: Explanation) {
        self.user_problems.push(why);
    }

    /// The mode that clients are told. They move to TLS once every tablet accepts it, and off it once none insists.
    pub fn client_mode(&self, wanted: TlsMode) -> TlsMode {
        if !self.next.stage.dials_tls() {
            TlsMode::Off
        } else if wanted == TlsMode::Required || self.next.settled == Stage::Required {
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

impl<'a, 'w> Planner<'a, 'w> {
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
        }
    }

    pub fn ensure_access(&mut self) {
        let name = names::access(self.owner.name());
        self.access.stored = self.pass.owned::<Secret>(&name).and_then(|secret| secret.decode(ACCESS_KEY));
        let stage = self.stored.tls.stage;
        let current = self.access.stored.clone().unwrap_or(Access { stage, settled: stage, ..Access::default() });
        if !self.advance_tls(&current) {
            return;
        }
        self.stored.tls.stage = self.access.next.stage;
        (self.access.next.users, self.access.next.users_without_databases) = self.logins(&current);
        self.access.next.databases = self.spec.tablets.databases.clone();
        self.access.next.pooler_token = self.pooler_token(current.pooler_token.clone());
        self.access.next.backup_keys = self.backup_keys();
        // What is wrong with its Secret is told with the credentials.
        self.access.next.import_from = self.upstream().unwrap_or_default();
        // An older agent replicates as the superuser, whom a rule could lock out.
        if self.older_agent(Capability::BASELINE).is_none() {
            self.access.next.hba = self.spec.tablets.hba.iter().map(|rule| rule.trim().into()).collect();
        }

        self.access.next.revision = revision(&self.access.next, current, self.pass.now);
        let data = [(ACCESS_KEY.into(), ByteString(protocol::json(&self.access.next).to_string().into_bytes()))];
        let secret = render::secret::secret(&self.owner, &name, self.retention(), data.into());
        self.pass.after(Vec::from_iter(self.access.new_authority.clone()), |pass| _ = pass.create_or_patch(secret));
    }

    /// Sets the next stage and certificates. Returns false if tablets would need certificates that cannot be had.
    fn advance_tls(&mut self, current: &Access) -> bool {
        let wanted = self.wanted_tls();
        let is_applied = self.access.stored.is_some() && self.is_in_force(current);
        let mut certificates = current.certificates.clone();
        if wanted != TlsMode::Off {
            match self.advance_certificates(certificates.as_ref(), is_applied) {
                Ok(next) => certificates = next.or(certificates),
                Err(why) => self.access.certificate_problem = Some(why),
            }
        } else if certificates.is_none() && current.stage.accepts_tls() {
            certificates = self.stopgap_certificates();
        }
        let (stage, settled) = if self.has_yet_to_start() {
            (wanted.into(), wanted.into())
        } else if certificates.is_none() && current.stage == Stage::Off {
            (Stage::Off, Stage::Off)
        } else if is_applied {
            (current.stage.towards(wanted), current.stage)
        } else if current.settled.towards(wanted) == current.stage {
            (current.stage, current.settled)
        } else {
            // The step under way is no longer wanted, and may be one that a tablet cannot take.
            (current.settled, current.settled)
        };
        certificates = certificates.filter(|_| stage.accepts_tls());
        self.access.expiry = certificates.as_ref().and_then(|certificates| self.expiry(certificates));
        self.access.next = Access { stage, settled, certificates, ..Access::default() };
        self.access.next.certificates.is_some() == stage.accepts_tls()
    }

    fn has_yet_to_start(&self) -> bool {
        self.record.is_bootstrapping() && self.tablets.iter().all(|tablet| tablet.pod.is_none())
    }

    fn members(&self) -> impl Iterator<Item = &Tablet<'w>> {
        self.tablets.iter().filter(|tablet| tablet.member.belongs())
    }

    fn is_in_force(&self, access: &Access) -> bool {
        // At these stages a consensus engine's leader changes the addresses in its membership.
        let needs_leader = self.is_consensus() && matches!(access.stage, Stage::Accepting | Stage::Dialing);
        let was_led = self.members().any(|tablet| tablet.vitals().is_some_and(|vitals| vitals.access.led));
        self.first_behind(&access.revision).is_none() && (was_led || !needs_leader)
    }

    /// The first tablet that has not said that a revision is in force.
    fn first_behind(&self, revision: &str) -> Option<&Tablet<'w>> {
        self.members().find(|tablet| tablet.vitals().map_or("", |vitals| &vitals.access.revision) != revision)
    }
}

/// Names a version of the Secret. Pods carry it, so it is not made from the content, which has passwords.
fn revision(next: &Access, current: Access, now: jiff::Timestamp) -> String {
    // `settled` is only ours, and no reason to ask the agents again.
    let is_like = |other: &Access| *next == Access { revision: String::new(), settled: next.settled, ..other.clone() };
    if is_like(&current) {
        current.revision
    } else if is_like(&Access::default()) {
        String::new()
    } else {
        digest(&(current.revision, now))
    }
}
