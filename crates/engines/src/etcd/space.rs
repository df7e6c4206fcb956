//! Reclaims compacted space, and clears the alarm that a full quota raised. The leader's agent does it for all members.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use agent::http::Server;
use agent::inputs::Account;
use agent::{During, Error, Result};
use api::items;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::gateway::{self, LOCAL, number};
use super::metrics::Metrics;

const DEFAULT_QUOTA: u64 = 2 << 30;
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
const DEFRAGMENT_TIMEOUT: Duration = Duration::from_secs(600);

pub fn quota(setting: Option<&String>) -> u64 {
    match setting.and_then(|quota| quota.parse::<i64>().ok()) {
        None | Some(0) => DEFAULT_QUOTA,
        // A negative value turns the quota off.
        Some(quota) => quota.try_into().unwrap_or(u64::MAX),
    }
}

/// A member answers nobody while it is defragmented, so that is done only for a real gain.
pub fn is_fragmented(status: &Value, quota: u64) -> bool {
    let (size, unused) =
        (number(&status["dbSize"]), number(&status["dbSize"]).saturating_sub(number(&status["dbSizeInUse"])));
    let wasteful = unused > size / 2 && unused > 64 << 20;
    wasteful || (!has_room(status, quota) && unused > quota / 10)
}

pub fn has_room(status: &Value, quota: u64) -> bool {
    number(&status["dbSize"]) < quota / 10 * 9
}

/// What a compaction frees shows in `dbSizeInUse` only after later writes, and a full member takes none. So compactions
/// are noticed by the count of keys that they removed.
#[derive(Default)]
pub struct Compactions {
    last_seen: AtomicU64,
    reclaimed: AtomicU64,
}

impl Compactions {
    /// The count, if it has risen since the last defragmentation and has stopped rising.
    async fn unreclaimed(&self) -> Result<Option<u64>> {
        let metrics = timeout(STATUS_TIMEOUT, LOCAL.text("/metrics")).await.during(&LOCAL.host)??;
        let count = Metrics(metrics).compacted_keys();
        let is_over = self.last_seen.swap(count, Relaxed) == count;
        Ok((is_over && count != self.reclaimed.load(Relaxed)).then_some(count))
    }
}

async fn status(member: &Server, token: &str) -> Result<Value> {
    timeout(STATUS_TIMEOUT, gateway::post(member, "maintenance/status", &json!({}), Some(token)))
        .await
        .during(&member.host)?
}

/// All members must answer before each defragmentation, so that two never run at once. The leader goes last.
pub async fn reclaim(followers: Vec<Server>, admin: Account, quota: u64, compactions: Arc<Compactions>) -> Result {
    let compacted = compactions.unreclaimed().await?;
    let mut members = Vec::new();
    for member in followers.iter().chain([&LOCAL]) {
        match timeout(STATUS_TIMEOUT, gateway::log_in(member, &admin)).await.during(&member.host).flatten() {
            Ok(token) => members.push((member, token)),
            Err(error) if member.host == LOCAL.host => return Err(error),
            // A member that is down must not keep writes from resuming. If it lacks room, it raises the alarm again.
            Err(_) => {}
        }
    }
    let all_answer = members.len() > followers.len();
    let mut room = true;
    for (member, token) in &members {
        let before = status(member, token).await?;
        if all_answer && (is_fragmented(&before, quota) || (compacted.is_some() && !has_room(&before, quota))) {
            for (other, token) in &members {
                let seen = status(other, token).await?;
                if other.host == LOCAL.host && seen["leader"] != seen["header"]["member_id"] {
                    return Err(Error::Failed("it no longer leads".into()));
                }
            }
            let (host, body) = (&member.host, json!({}));
            tracing::info!("defragmenting {host}");
            timeout(DEFRAGMENT_TIMEOUT, gateway::post(member, "maintenance/defragment", &body, Some(token)))
                .await
                .during(host)??;
            tracing::info!("defragmented {host}");
        }
        room &= has_room(&status(member, token).await?, quota);
    }
    if all_answer && let Some(count) = compacted {
        compactions.reclaimed.store(count, Relaxed);
    }
    let (true, Some((_, token))) = (room, members.last()) else { return Ok(()) };
    let alarms = gateway::post(&LOCAL, "maintenance/alarm", &json!({"action": "GET"}), Some(token)).await?;
    for alarm in items(&alarms["alarms"]).iter().filter(|alarm| alarm["alarm"] == "NOSPACE") {
        let lift = json!({"action": "DEACTIVATE", "alarm": "NOSPACE", "memberID": alarm["memberID"]});
        gateway::post(&LOCAL, "maintenance/alarm", &lift, Some(token)).await?;
    }
    Ok(())
}
