//! Backups that the operator asks for itself. They queue, run and report like a user's.

use std::time::Duration;

use api::backup::BackupPolicy;
use api::backup::requests::BackupSpec;
use api::{Explanation, Kind, names};
use jiff::Timestamp;
use protocol::digest;
use serde::{Deserialize, Serialize};

use super::ShardState;
use crate::plan::{Pass, Step, requests};
use crate::render;

const FIRST_RETRY: Duration = Duration::from_secs(60);
const LAST_RETRY: Duration = Duration::from_secs(6 * 3600);
/// How many finished requests are kept.
const HISTORY: usize = 3;

/// Consecutive failures of backups, which delay the next attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backoff {
    pub why: Explanation,
    at: Timestamp,
    count: u32,
}

pub fn note_result(shard: &mut ShardState, failure: Option<&Explanation>) {
    let count = shard.stored.backups.backoff.as_ref().map_or(0, |backoff| backoff.count) + 1;
    shard.stored.backups.backoff = failure.map(|why| Backoff { why: why.clone(), at: shard.now, count });
}

pub fn ask_for_backup_if_due(shard: &mut ShardState, pass: &mut Pass) {
    let Some(policy) = shard.policy() else { return };
    // Without an inventory the store is unreachable, and a backup would only fail.
    if shard.fresh_inventory().is_none() {
        return;
    }
    let Some(cause) = cause_for_backup(shard, pass, policy) else { return };
    let (shard_name, backup_config) = (shard.owner.name(), &shard.record.backups);
    let name = names::run(
        shard_name,
        &format!("{cause}-{}", digest(&(backup_config.revision(), shard.stored.backups.began_at))),
    );
    // A Backup that was refused before it began still has this name.
    if let Some(refused) = pass.related_of_kind(Kind::Backup).find(|request| request.name() == name) {
        return pass.delete(refused);
    }
    let verify = policy.verify || shard.stored.backups.verification_failed;
    let spec = BackupSpec { cluster: None, shard: Some(shard_name.into()), verify, full: false };
    pass.push(Step::Create(render::backup::request(&shard.owner, Kind::Backup, &name, &spec)));
}

/// The word that goes into the backup's name, if one is due.
fn cause_for_backup(shard: &mut ShardState, pass: &mut Pass, policy: &BackupPolicy) -> Option<&'static str> {
    let now = pass.now;
    let last = *shard.stored.backups.began_at.get_or_insert(now);
    let next = policy.schedule_of(shard.owner.name()).ok().and_then(|schedule| schedule.next_after(last));
    if next.is_some_and(|next| next <= now) && shard.is_backed_up() {
        return Some("scheduled");
    }
    next.into_iter().for_each(|next| pass.wake_by(next));
    match &shard.stored.backups.backoff {
        Some(Backoff { at, count, .. }) => {
            let wait = FIRST_RETRY.saturating_mul(2u32.saturating_pow(count.saturating_sub(1))).min(LAST_RETRY);
            pass.elapsed(*at, wait).then_some("retry")
        }
        // Also after a gap in the log, and when the key has changed.
        None if !shard.is_backed_up() => Some("initial"),
        // Another Cluster that starts from the first backup would have the rows of this shard's siblings.
        None => shard.stored.split_history.trimmed_at.is_some_and(|trimmed| last < trimmed).then_some("trimmed"),
    }
}

pub fn prune_own_backups(shard: &ShardState, pass: &mut Pass) {
    let mut finished = requests::all(pass, Kind::Backup);
    finished.retain(|request| request.phase.is_finished() && request.owner().as_ref() == Some(&shard.owner.key));
    for request in finished.iter().rev().skip(HISTORY) {
        pass.delete(request);
    }
}
