//! Replays a journal, one transaction for each revision, so that every key gets the revisions and version that it had.

use std::collections::BTreeMap;
use std::time::Duration;

use agent::{During, Error};
use api::{items, text};
use backup::format::journal::Entry;
use backup::store::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::feed::Revision;
use super::leases::Leases;
use crate::etcd::gateway::{Session, number};

/// One revision may have deleted every key. A replay that is cut short starts over, so it need not reach the disk.
pub const FLAGS: [&str; 4] =
    ["--max-txn-ops=1000000000", "--max-request-bytes=1000000000", "--quota-backend-bytes=-1", "--unsafe-no-fsync"];
const FAILED: &str = "replaying the journal";
/// Of entries between two compactions.
const COMPACTED_BYTES: usize = 8 << 20;
/// etcd takes seconds for a transaction of 100,000 deletions.
const MANY_DELETIONS: usize = 100;
/// Leases are renewed this often while the store is silent.
const TICK: Duration = Duration::from_millis(200);

/// `member` runs alone on the snapshot, with [`FLAGS`].
pub async fn replay(member: &Session, mut entries: BoxStream<'static, Result<Entry>>) -> Result {
    let ((mut leases, mut revision), mut uncompacted) = (Leases::of_snapshot(member).await?, 0);
    for alarm in items(&member.post("maintenance/alarm", &json!({})).await?["alarms"]) {
        let lift = json!({"action": "DEACTIVATE", "memberID": alarm["memberID"], "alarm": "NOSPACE"});
        member.post("maintenance/alarm", &lift).await?;
    }
    loop {
        leases.renew(member).await?;
        let Ok(entry) = timeout(TICK, entries.try_next()).await else { continue };
        let Some(entry) = entry? else { break };
        if entry.range.end <= revision {
            continue;
        }
        revision = commit(member, &serde_json::from_slice(&entry.content).during(FAILED)?, &mut leases).await?;
        if revision != entry.range.end {
            return Err(Error::Failed(format!("{FAILED}: revision {} became {revision}", entry.range.end)).into());
        }
        uncompacted += entry.content.len();
        if uncompacted >= COMPACTED_BYTES {
            member.post("kv/compaction", &json!({"revision": revision})).await?;
            uncompacted = 0;
        }
    }
    // The file has to fit the quota again. etcd refuses to compact a revision twice.
    drop(member.post("kv/compaction", &json!({"revision": revision, "physical": true})).await);
    member.post("maintenance/defragment", &json!({})).await?;
    Ok(())
}

/// Returns the revision that it has made.
async fn commit(member: &Session, revision: &Revision, leases: &mut Leases) -> agent::Result<u64> {
    // A transaction may name a key only once. The original could delete an open range, and put one of its keys.
    let events: BTreeMap<&str, &Value> = revision.events.iter().map(|it| (text(&it["kv"]["key"]), it)).collect();
    let mut operations = Vec::new();
    for (key, event) in events {
        let (value, lease) = (text(&event["kv"]["value"]), event["kv"]["lease"].as_str().unwrap_or("0"));
        match revision.leases.get(lease) {
            Some(ttl) => leases.attach(key, lease, *ttl),
            None => leases.detach(key),
        }
        operations.push(if event["type"] == "DELETE" {
            json!({"request_delete_range": {"key": key}})
        } else {
            json!({"request_put": {"key": key, "value": value, "lease": lease}})
        });
    }
    if let Some(range) = deleted_range(member, &revision.events).await? {
        operations = vec![json!({"request_delete_range": range})];
    }
    leases.renew(member).await?;
    Ok(number(&member.post("kv/txn", &json!({"success": operations})).await?["header"]["revision"]))
}

/// The range that has exactly the keys of `events`, if those are many deletions.
async fn deleted_range(member: &Session, events: &[Value]) -> agent::Result<Option<Value>> {
    if events.len() < MANY_DELETIONS || events.iter().any(|event| event["type"] != "DELETE") {
        return Ok(None);
    }
    let keys = || events.iter().filter_map(|event| STANDARD.decode(text(&event["kv"]["key"])).ok());
    let (first, past) = (keys().min().unwrap_or_default(), [keys().max().unwrap_or_default(), vec![0]].concat());
    let [key, range_end] = [first, past].map(|key| STANDARD.encode(key));
    // etcd takes the agent's own token only for requests that could write.
    let count = json!({"request_range": {"key": key, "range_end": range_end, "count_only": true}});
    let request = json!({"success": [count], "failure": [{"request_put": {"key": key}}]});
    let found = &member.post("kv/txn", &request).await?["responses"][0]["response_range"];
    Ok((number(&found["count"]) == events.len() as u64).then(|| json!({"key": key, "range_end": range_end})))
}
