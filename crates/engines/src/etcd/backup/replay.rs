//! Replays a journal, one transaction for each revision, so that every key gets the revisions and version that it had.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use agent::{During, Error};
use api::{items, text};
use backup::format::journal::Entry;
use backup::store::Result;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::feed::{ANY_KEY, Revision};
use crate::etcd::Etcd;
use crate::etcd::gateway::number;

/// One revision may have deleted every key. A replay that is cut short starts over, so it need not reach the disk.
pub const FLAGS: [&str; 3] = ["--max-txn-ops=1000000000", "--max-request-bytes=1000000000", "--unsafe-no-fsync"];
const FAILED: &str = "replaying the journal";
const COMPACTION_STEP: u64 = 1000;
const PAGE: usize = 5000;
/// Leases are renewed this often while the store is silent.
const TICK: Duration = Duration::from_millis(200);

/// The leases that have keys. One that expired by itself would make a revision that the original never had.
#[derive(Default)]
struct Leases {
    of_key: HashMap<String, String>,
    /// Each one's time to live and count of keys.
    held: HashMap<String, (u64, usize)>,
    renewals: BTreeSet<(Instant, String)>,
}

impl Leases {
    /// Returns whether this is the lease's only key.
    fn attach(&mut self, key: &str, lease: &str, ttl: u64) -> bool {
        let (_, keys) = self.held.entry(lease.into()).or_insert((ttl, 0));
        *keys += 1;
        let is_first = *keys == 1;
        self.detach(key);
        self.of_key.insert(key.into(), lease.into());
        is_first
    }

    fn detach(&mut self, key: &str) {
        if let Some((_, keys)) = self.of_key.remove(key).and_then(|lease| self.held.get_mut(&lease)) {
            *keys -= 1;
        }
    }

    /// The next lease to renew, with its time to live.
    fn due(&mut self) -> Option<(String, u64)> {
        while self.renewals.first()?.0 <= Instant::now() {
            let (_, lease) = self.renewals.pop_first()?;
            match self.held.get(&lease) {
                Some((ttl, 1..)) => return Some((lease, *ttl)),
                _ => drop(self.held.remove(&lease)),
            }
        }
        None
    }
}

impl Etcd {
    /// The member runs alone on the snapshot, with [`FLAGS`].
    pub(super) async fn replay(&mut self, mut entries: BoxStream<'static, Result<Entry>>) -> Result {
        let (mut leases, mut revision) = self.leases_of_snapshot().await?;
        loop {
            while let Some((lease, ttl)) = leases.due() {
                self.renew(&lease, ttl).await?;
                leases.renewals.insert((Instant::now() + Duration::from_secs(ttl) / 3, lease));
            }
            let Ok(entry) = timeout(TICK, entries.try_next()).await else { continue };
            let Some(entry) = entry? else { return Ok(()) };
            if entry.range.end <= revision {
                continue;
            }
            revision = self.commit(&serde_json::from_slice(&entry.content).during(FAILED)?, &mut leases).await?;
            if revision != entry.range.end {
                return Err(Error::Failed(format!("{FAILED}: revision {} became {revision}", entry.range.end)).into());
            }
            if revision % COMPACTION_STEP == 0 {
                self.call("kv/compaction", json!({"revision": revision})).await?;
            }
        }
    }

    /// Also returns the snapshot's revision.
    async fn leases_of_snapshot(&mut self) -> agent::Result<(Leases, u64)> {
        let (mut leases, mut from) = (Leases::default(), ANY_KEY.to_owned());
        loop {
            let range = json!({"key": from, "range_end": ANY_KEY, "keys_only": true, "limit": PAGE});
            let page = self.call("kv/range", range).await?;
            for (key, lease) in
                items(&page["kvs"]).iter().filter_map(|it| Some((text(&it["key"]), it["lease"].as_str()?)))
            {
                if !leases.held.contains_key(lease) {
                    let ttl = number(&self.call("lease/timetolive", json!({"ID": lease})).await?["grantedTTL"]);
                    leases.held.insert(lease.into(), (ttl, 0));
                    leases.renewals.insert((Instant::now(), lease.into()));
                }
                leases.attach(key, lease, 0);
            }
            match items(&page["kvs"]).last().filter(|_| page["more"] == true) {
                Some(last) => from = text(&last["key"]).into(),
                None => return Ok((leases, number(&page["header"]["revision"]))),
            }
        }
    }

    async fn renew(&mut self, lease: &str, ttl: u64) -> agent::Result {
        if number(&self.call("lease/keepalive", json!({"ID": lease})).await?["result"]["TTL"]) == 0 {
            self.call("lease/grant", json!({"ID": lease, "TTL": ttl})).await?;
        }
        Ok(())
    }

    /// Returns the revision that it has made.
    async fn commit(&mut self, revision: &Revision, leases: &mut Leases) -> agent::Result<u64> {
        let mut operations = Vec::new();
        for event in &revision.events {
            let (key, value, lease) = (&event["kv"]["key"], &event["kv"]["value"], &event["kv"]["lease"]);
            match revision.leases.get_key_value(text(lease)) {
                Some((lease, ttl)) => {
                    if !leases.held.contains_key(lease) {
                        leases.renewals.insert((Instant::now() + Duration::from_secs(*ttl) / 3, lease.clone()));
                    }
                    if leases.attach(text(key), lease, *ttl) {
                        self.renew(lease, *ttl).await?;
                    }
                }
                None => leases.detach(text(key)),
            }
            operations.push(if event["type"] == "DELETE" {
                json!({"request_delete_range": {"key": key}})
            } else {
                json!({"request_put": {"key": key, "value": text(value), "lease": lease.as_str().unwrap_or("0")}})
            });
        }
        let answer: Value = self.call("kv/txn", json!({"success": operations})).await?;
        Ok(number(&answer["header"]["revision"]))
    }
}
