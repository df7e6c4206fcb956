//! Whether an operator is keeping status up to date.

use std::collections::BTreeSet;
use std::time::Duration;

use api::{Kind, Object};
use jiff::Timestamp;
use runtime::client::Client;

/// A standby takes the Lease over well within this time.
const STALE_AFTER: Duration = Duration::from_secs(15);
/// An active operator renews its Lease within this time.
const SECOND_LOOK: Duration = Duration::from_secs(3);

pub fn lease_of(resource: &Object) -> Option<&str> {
    resource.text("/status/operatorLease")
}

/// Those of the resources' Leases that nobody holds. One that may not be read tells nothing.
pub async fn idle_leases<'a>(client: &Client, resources: &'a [Object]) -> BTreeSet<&'a str> {
    let mut idle = BTreeSet::new();
    for lease in resources.iter().filter_map(lease_of).collect::<BTreeSet<_>>() {
        if is_idle(client, lease).await == Some(true) {
            idle.insert(lease);
        }
    }
    idle
}

async fn is_idle(client: &Client, lease: &str) -> Option<bool> {
    let (namespace, name) = lease.split_once('/')?;
    let key = Kind::Lease.key(name);
    let Some(first) = client.get(namespace, &key).await.ok()? else { return Some(true) };
    let is_recent = first
        .time("/spec/renewTime")
        .is_some_and(|at| Timestamp::now().duration_since(at).unsigned_abs() < STALE_AFTER);
    if is_recent && first.text("/spec/holderIdentity").is_some_and(|holder| !holder.is_empty()) {
        return Some(false);
    }
    // It may be changing hands, or this machine's clock may be wrong.
    tokio::time::sleep(SECOND_LOOK).await;
    Some(client.get(namespace, &key).await.ok()?.is_none_or(|second| second.version() == first.version()))
}
