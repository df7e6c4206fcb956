//! The first of a Restore's new tablets starts while the old ones serve. It checks the backup, and keeps on its volume
//! what it has read. Until the old tablets have stopped it is not in the record, so its agent starts no engine.

use std::time::Duration;

use api::names::MAIN_POOL;
use jiff::Timestamp;
use protocol::Member;
use serde::{Deserialize, Serialize};

use crate::plan::Pass;
use crate::plan::shard::tablets::Tablet;
use crate::plan::shard::{ShardState, members};

/// A quota may leave no room for the pod. One of the old tablets checks instead.
const POD_TIMEOUT: Duration = Duration::from_secs(10);
const START_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spare {
    pub name: String,
    since: Timestamp,
    /// Whether its pod and its claim are to be deleted.
    is_dismissed: bool,
}

impl Spare {
    pub fn member() -> Member {
        Member { pool: MAIN_POOL.into(), ..Member::default() }
    }
}

impl<'w> ShardState<'_, 'w> {
    pub fn wanted_spare(&self) -> Option<&Tablet<'w>> {
        self.spare.as_ref().filter(|_| self.stored.backups.spare.as_ref().is_some_and(|spare| !spare.is_dismissed))
    }
}

/// Returns its name, unless the shard has one already.
pub fn add(shard: &mut ShardState, pass: &mut Pass) -> Option<String> {
    if shard.stored.backups.spare.is_some() {
        return None;
    }
    let name = members::next_name(shard, pass, MAIN_POOL);
    shard.stored.backups.spare = Some(Spare { name: name.clone(), since: pass.now, is_dismissed: false });
    Some(name)
}

pub fn dismiss_if_unfit(shard: &mut ShardState, pass: &mut Pass) {
    let Some((tablet, spare)) = shard.spare.as_ref().zip(shard.stored.backups.spare.as_ref()) else { return };
    let patience = if tablet.pod.is_some() { START_TIMEOUT } else { POD_TIMEOUT };
    let is_late = tablet.report.is_none() && pass.elapsed(spare.since, patience);
    let has_failed = tablet.failure.is_some() && pass.elapsed(spare.since, POD_TIMEOUT);
    // A major upgrade would leave it with the old image.
    let is_outdated = shard.record.upgrade.is_some();
    if spare.is_dismissed || is_late || has_failed || is_outdated || tablet.lost_node().is_some() {
        dismiss(shard, pass);
    }
}

pub fn dismiss(shard: &mut ShardState, pass: &mut Pass) {
    let Some(spare) = &mut shard.stored.backups.spare else { return };
    spare.is_dismissed = true;
    let Some(Tablet { pod, claim, .. }) = shard.spare else { return };
    pod.iter().filter(|pod| !pod.terminating()).for_each(|pod| pass.delete(pod));
    claim.iter().filter(|claim| !claim.terminating()).for_each(|claim| pass.delete(claim));
    if pod.is_none() && claim.is_none() {
        (shard.stored.backups.spare, shard.spare) = (None, None);
    }
}

/// Makes it the first tablet of the new record.
pub fn enlist(shard: &mut ShardState) {
    if let Some(spare) = shard.stored.backups.spare.take_if(|spare| !spare.is_dismissed) {
        shard.record.edit().tablets.insert(spare.name, Spare::member());
    }
}
