//! Which replica is active. The Lease only saves duplicate work: what keeps two operators from doing harm is the
//! precondition on every write.
//!
//! Failovers wait for this, so unlike kube-lease-manager it gives each request a deadline and never backs off.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use crate::{
    api::object::{Kind, Object},
    client::{self, Client},
};

/// How long a Lease may stand unchanged before another replica takes it.
const DURATION: Duration = Duration::from_secs(6);
const RENEW_EVERY: Duration = Duration::from_millis(1500);
pub const POLL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Lease {
    client: Client,
    name: String,
    identity: String,
    /// The Lease as last seen, and since when by our own clock, so that no two clocks need agree.
    seen: Option<(Object, Instant)>,
}

impl Lease {
    pub fn new(client: &Client, name: &str, identity: &str) -> Self {
        Self { client: client.with_timeout(TIMEOUT), name: name.into(), identity: identity.into(), seen: None }
    }

    /// Renews the Lease, or takes it if it has lapsed. Returns whether this replica holds it.
    pub async fn tend(&mut self) -> bool {
        if self.held_for().is_none_or(|age| age >= RENEW_EVERY)
            && let Err(error) = self.claim().await
            && error.code() != Some(409)
        {
            tracing::warn!(%error, "cannot reach the Lease");
        }
        self.held_for().is_some_and(|age| age < DURATION)
    }

    /// Spares the standby its wait.
    pub async fn release(&mut self) {
        if self.held_for().is_some() {
            drop(self.write(None).await);
        }
    }

    fn held_for(&self) -> Option<Duration> {
        let (lease, since) = self.seen.as_ref()?;
        (lease.text("/spec/holderIdentity") == Some(&self.identity)).then(|| since.elapsed())
    }

    async fn claim(&mut self) -> client::Result<()> {
        let current = self.client.get(self.client.own_namespace(), &Kind::Lease.key(&self.name)).await?;
        let unchanged =
            self.seen.take().filter(|(last, _)| Some(last.version()) == current.as_ref().map(Object::version));
        self.seen = unchanged.or(current.map(|lease| (lease, Instant::now())));
        let is_anothers = self.seen.as_ref().is_some_and(|(lease, since)| {
            let holder = lease.text("/spec/holderIdentity").unwrap_or_default();
            !holder.is_empty() && holder != self.identity && since.elapsed() < DURATION
        });
        if is_anothers { Ok(()) } else { self.write(Some(self.identity.clone())).await }
    }

    async fn write(&mut self, holder: Option<String>) -> client::Result<()> {
        let (sent, namespace) = (Instant::now(), self.client.own_namespace());
        let version = self.seen.as_ref().map(|(lease, _)| lease.version());
        let body = json!({
            "apiVersion": Kind::Lease.api_version(),
            "kind": Kind::Lease.name(),
            "metadata": {"name": self.name, "namespace": namespace, "resourceVersion": version},
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": format!("{:.6}", Timestamp::now())},
        });
        let written = match version {
            Some(_) => self.client.patch(namespace, &Kind::Lease.key(&self.name), &body).await?,
            None => self.client.create(&Object { kind: Kind::Lease, body }).await?,
        };
        self.seen = Some((written, sent));
        Ok(())
    }
}
