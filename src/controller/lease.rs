//! Which replica is active. The Lease only saves duplicate work: what keeps two operators from doing harm is the
//! precondition on every write.
//!
//! Failovers wait for this, so unlike kube-lease-manager it gives each request a deadline and never backs off.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{self as coordination, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, Patch};
use kube::{Api, ResourceExt};
use runtime::client::{self, Client};
use tokio::time::Instant;

/// How long a Lease may stand unchanged before another replica takes it.
const DURATION: Duration = Duration::from_secs(6);
const RENEW_EVERY: Duration = Duration::from_millis(1500);
const POLL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Lease {
    client: Client,
    api: Api<coordination::Lease>,
    name: String,
    identity: String,
    /// The Lease as last seen, and since when by our own clock, so that no two clocks need agree.
    seen: Option<(coordination::Lease, Instant)>,
}

fn holder(lease: &coordination::Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

impl Lease {
    pub fn new(client: &Client, name: &str, identity: &str) -> Self {
        let api = Api::default_namespaced(client.kube());
        Self { client: client.with_timeout(TIMEOUT), api, name: name.into(), identity: identity.into(), seen: None }
    }

    pub async fn acquire(&mut self) {
        while !self.renew_or_take().await {
            tokio::time::sleep(POLL).await;
        }
    }

    /// Returns once the Lease is lost.
    pub async fn hold(&mut self) {
        while self.renew_or_take().await {
            tokio::time::sleep(POLL).await;
        }
    }

    /// Gives the Lease up, so that the standby need not wait for it to expire.
    pub async fn release(&mut self) {
        // A renewal may have been cut short, so the Lease is read again.
        if self.held_for().is_some() && self.read().await.is_ok() && self.held_for().is_some() {
            drop(self.write(String::new()).await);
        }
    }

    /// Returns whether this replica holds the Lease.
    async fn renew_or_take(&mut self) -> bool {
        if self.held_for().is_none_or(|age| age >= RENEW_EVERY)
            && let Err(error) = self.claim().await
            && error.code() != Some(409)
        {
            tracing::warn!(%error, "cannot reach the Lease");
        }
        self.held_for().is_some_and(|age| age < DURATION)
    }

    fn held_for(&self) -> Option<Duration> {
        let (lease, since) = self.seen.as_ref()?;
        (holder(lease) == self.identity).then(|| since.elapsed())
    }

    async fn claim(&mut self) -> client::Result<()> {
        self.read().await?;
        let is_anothers = self.seen.as_ref().is_some_and(|(lease, since)| {
            !holder(lease).is_empty() && holder(lease) != self.identity && since.elapsed() < DURATION
        });
        if is_anothers { Ok(()) } else { self.write(self.identity.clone()).await }
    }

    async fn read(&mut self) -> client::Result<()> {
        let current = self.client.call(self.api.get_opt(&self.name)).await?;
        if self.seen_version() != current.as_ref().and_then(ResourceExt::resource_version) {
            self.seen = current.map(|lease| (lease, Instant::now()));
        }
        Ok(())
    }

    fn seen_version(&self) -> Option<String> {
        self.seen.as_ref()?.0.resource_version()
    }

    async fn write(&mut self, holder: String) -> client::Result<()> {
        let lease = coordination::Lease {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                resource_version: self.seen_version(),
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: Some(holder),
                lease_duration_seconds: DURATION.as_secs().try_into().ok(),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            }),
        };
        let (client, sent) = (&self.client, Instant::now());
        let written = match self.seen {
            Some(_) => client.call(self.api.patch(&self.name, &client.patch_params(), &Patch::Merge(&lease))).await?,
            None => client.call(self.api.create(&client.post_params(), &lease)).await?,
        };
        self.seen = Some((written, sent));
        Ok(())
    }
}
