//! Keeps leases alive during a replay. One that expired by itself would make a revision that the original never had.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use agent::Result;
use api::{items, text};
use futures::future::try_join_all;
use serde_json::json;
use tokio::time::Instant;

use crate::etcd::gateway::{Session, number};

const AT_ONCE: usize = 32;

/// The leases that have keys.
#[derive(Default)]
pub struct Leases {
    of_key: HashMap<String, String>,
    /// Each one's time to live and count of keys.
    held: HashMap<String, (u64, usize)>,
    renewals: BTreeSet<(Instant, String)>,
}

impl Leases {
    /// Those of a member that has just started, and the revision at which it has.
    pub async fn of_snapshot(member: &Session) -> Result<(Self, u64)> {
        let (mut leases, listed) = (Self::default(), member.post("lease/leases", &json!({})).await?);
        // etcd lists the one that ends first at the front.
        for batch in items(&listed["leases"]).chunks(AT_ONCE) {
            let ask = async |lease: &serde_json::Value| {
                member.post("lease/timetolive", &json!({"ID": lease["ID"], "keys": true})).await
            };
            for lease in try_join_all(batch.iter().map(ask)).await? {
                for key in items(&lease["keys"]) {
                    leases.attach(text(key), text(&lease["ID"]), number(&lease["grantedTTL"]));
                }
            }
            leases.renew(member).await?;
        }
        Ok((leases, number(&listed["header"]["revision"])))
    }

    /// The next [`Leases::renew`] grants the lease, unless it is held already.
    pub fn attach(&mut self, key: &str, lease: &str, ttl: u64) {
        if !self.held.contains_key(lease) {
            self.renewals.insert((Instant::now(), lease.into()));
        }
        self.held.entry(lease.into()).or_insert((ttl, 0)).1 += 1;
        self.detach(key);
        self.of_key.insert(key.into(), lease.into());
    }

    pub fn detach(&mut self, key: &str) {
        if let Some((_, keys)) = self.of_key.remove(key).and_then(|lease| self.held.get_mut(&lease)) {
            *keys -= 1;
        }
    }

    /// Renews those that are due, and forgets those among them that have no keys left.
    pub async fn renew(&mut self, member: &Session) -> Result {
        let (now, mut due) = (Instant::now(), Vec::new());
        while let Some((_, lease)) = self.renewals.first().filter(|(at, _)| *at <= now).cloned() {
            self.renewals.pop_first();
            match self.held.get(&lease) {
                Some((ttl, 1..)) => due.push((lease, *ttl)),
                _ => drop(self.held.remove(&lease)),
            }
        }
        for batch in due.chunks(AT_ONCE) {
            try_join_all(batch.iter().map(|(lease, ttl)| renew_or_grant(member, lease, *ttl))).await?;
            let next = |(lease, ttl): &(String, u64)| (Instant::now() + Duration::from_secs(*ttl) / 3, lease.clone());
            self.renewals.extend(batch.iter().map(next));
        }
        Ok(())
    }
}

async fn renew_or_grant(member: &Session, lease: &str, ttl: u64) -> Result {
    if number(&member.post("lease/keepalive", &json!({"ID": lease})).await?["result"]["TTL"]) == 0 {
        member.post("lease/grant", &json!({"ID": lease, "TTL": ttl})).await?;
    }
    Ok(())
}
