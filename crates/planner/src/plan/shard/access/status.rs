//! What status says of a shard's access.

use api::access::TlsStatus;
use api::{Condition, Explanation, Reason};

use crate::plan::access;
use crate::plan::shard::ShardState;
use crate::render::status::stamp;

impl ShardState<'_, '_> {
    pub fn tls_status(&self) -> Option<TlsStatus> {
        let expires_at = stamp(self.access.next.certificates.as_ref()?.expires_at);
        Some(TlsStatus { mode: self.access.client_mode(self.wanted_tls()), expires_at })
    }

    pub fn access_conditions(&self) -> impl Iterator<Item = Condition> {
        let (problem, expiry) = (&self.access.certificate_problem, &self.access.expiry);
        let obstacle = self.access_failure().or_else(|| self.access_wait());
        let applied = (obstacle.is_some() || self.spec.tablets.states_access()).then(|| access::applied(obstacle));
        let has_certificates = problem.is_some() || self.access.next.certificates.is_some();
        applied
            .into_iter()
            .chain(has_certificates.then(|| access::certificate_valid(problem.clone().or(expiry.clone()))))
    }

    /// Why new tablets may not start: they would run without the TLS that was asked for.
    pub fn missing_certificates(&self) -> Option<Explanation> {
        self.access.certificate_problem.clone().filter(|_| self.access.stored.is_none())
    }

    /// The access settings that will not be in force until somebody acts. The others are applied regardless.
    pub fn access_failure(&self) -> Option<Explanation> {
        let reports = self.members().filter_map(|tablet| Some(&tablet.status()?.access));
        let mut refused: Vec<&str> = reports
            .filter(|report| report.revision == self.access.next.revision)
            .flat_map(|report| report.failures.iter().map(String::as_str))
            .collect();
        refused.sort_unstable();
        refused.dedup();
        let refused = (!refused.is_empty()).then(|| Reason::AccessRejected.because(refused.join("; ")));
        let all = self.access.certificate_problem.iter().chain(&self.access.user_problems).cloned().chain(refused);
        all.reduce(|first, next| first.reason.because(format!("{}. Also {}", first.message, next.message)))
    }

    /// Whether a tablet has the newest host rules in force.
    pub fn has_accepted_rules(&self) -> bool {
        let mut reports = self.members().filter_map(|tablet| Some(&tablet.status()?.access));
        reports.any(|report| report.revision == self.access.next.revision && !report.refuses_host_rules())
    }

    /// What a change waits for. A shard whose spec asks for no access does not wait for its default TLS.
    pub fn access_wait(&self) -> Option<Explanation> {
        let (next, wanted) = (&self.access.next, self.wanted_tls());
        let pending = |message: String| Some(Reason::AccessPending.because(message));
        let mut revisions = self.members().filter_map(|tablet| Some(&tablet.status()?.access.revision));
        let has_earlier = revisions.any(|revision| !revision.is_empty() && *revision != next.revision);
        if !self.spec.tablets.states_access() && next.stage == wanted.into() && !has_earlier {
            return None;
        }
        if let Some(tablet) = self.first_behind(&next.revision) {
            let obstacle = tablet.status().and_then(|status| status.access.obstacle.as_ref());
            let why = obstacle.map(|why| format!(": {why}")).unwrap_or_default();
            return pending(format!("waiting for {} to take in its certificates, users and rules{why}", tablet.name));
        }
        if next.stage != wanted.into() {
            return self.access.certificate_problem.clone().or(pending("waiting for the generated authority".into()));
        }
        if next.certificates.as_ref().is_some_and(|certificates| certificates.introduced_at.is_some()) {
            return pending("clients are given two minutes to read the new ca.crt".into());
        }
        let leader = self.known_leader()?;
        let has_made_them = leader.status().is_some_and(|status| status.access.led);
        if has_made_them || (next.all_users().next().is_none() && next.databases.is_empty()) {
            return None;
        }
        pending(format!("waiting for {} to make the users and databases", leader.name))
    }
}
