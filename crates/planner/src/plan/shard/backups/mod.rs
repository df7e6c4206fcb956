//! A shard's backups. The agents do the work; this asks them for it, and reports the results.

mod backup;
mod schedule;
mod status;

use api::backup::{BackupPolicy, RestoredStatus};
use api::{keys, names};
use jiff::Timestamp;
use protocol::backup::{BackupReport, CompletedJobs, Group, Inventory};
use protocol::{Ancestor, Branch, Capability, Completions, Dataset, KeyRange, compact, digest, is_default};
use serde::{Deserialize, Serialize};

use super::tablets::Tablet;
use super::{ShardState, record_of};
use crate::observe::{self, ConfigMap, Node, Pod};
use crate::plan::Pass;

/// The key in `BackupConfig::completed` that holds the pending trim, while the data has rows of other shards.
pub const PENDING_TRIM: &str = "split/trim";
/// The same for the shrink that follows it.
pub const PENDING_SHRINK: &str = "split/shrink";

/// The prefix of a Restore's key in `BackupConfig::completed`. No job's name has a slash.
pub const RESTORE_ENTRY: &str = "restore/";

/// What only the operator needs to remember.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Backups {
    /// The last inventory that a leader has reported for the present branch.
    inventory: Option<Inventory>,
    backup: Option<backup::Progress>,
    /// When the last backup began or, before the first, when backups were turned on.
    began_at: Option<Timestamp>,
    #[serde(rename = "setback")]
    backoff: Option<schedule::Backoff>,
    /// Whether the last backup that was verified proved useless.
    verification_failed: bool,
    /// The UID of the Restore that has passed its check, and what that found.
    pub checked: Option<(String, String)>,
    /// The ancestor whose backups passed that check, if they were not the shard's own.
    pub checked_in: Option<String>,
    /// The moment that the check has reached, or that the Cluster had chosen.
    pub checked_time: Option<protocol::Time>,
    pub spare: Option<super::transfer::Spare>,
    /// The last Restore that went ahead.
    pub replacement: Option<Box<super::Replacement>>,
    pub restored: Option<RestoredStatus>,
    /// While the shard bootstraps: the group's key ranges in the store, if the shard's own is not among them.
    pub stored_ranges: Vec<KeyRange>,
    /// For a while after the shard has started empty: when that was, and the other shards that the store has.
    pub started_empty: Option<(Timestamp, Vec<String>)>,
}

impl Backups {
    pub fn restorable_from(&self) -> Option<Timestamp> {
        self.inventory.as_ref()?.restorable_from
    }
}

/// What a shard that has been split waits for, while its last leader has log that the store lacks.
pub fn wait_for_last_log(pass: &mut Pass, shard: &str) -> Option<String> {
    let leader = record_of(pass, shard)?.last_leader()?.to_owned();
    // The report of an earlier pod counts too, since the next one goes on with the work.
    let report = observe::reports(&*pass.get::<ConfigMap>(&names::reports(shard))?).remove(&leader)?.status.backups;
    let node = pass.get::<Pod>(&leader).and_then(|pod| pass.get::<Node>(pod.node?));
    let why = report.archive_failure.map(|failure| format!(": {failure}")).unwrap_or_default();
    (report.has_unstored_log && node.is_none_or(|node| node.is_ready))
        .then(|| format!("waiting for {leader} to store the end of its log{why}"))
}

impl Tablet<'_> {
    pub fn backup_report(&self) -> Option<&BackupReport> {
        self.status().map(|status| &*status.backups)
    }

    /// A status message: "<tablet> is <doing>", with any progress that the agent reports.
    pub fn progress(&self, doing: &str) -> String {
        let progress = self.backup_report().and_then(|report| report.progress.as_ref());
        format!("{} is {doing}{}", self.name, progress.map(|progress| format!(": {progress}")).unwrap_or_default())
    }

    pub fn takes_requests(&self) -> bool {
        self.can(Capability::BASELINE)
            && self.member.belongs()
            && !self.member.is_upgrade_replica()
            && self.pod.is_some_and(|pod| !pod.terminating())
    }
}

impl<'a> ShardState<'a, '_> {
    pub fn policy(&self) -> Option<&'a BackupPolicy> {
        self.spec.backup.as_deref()
    }

    pub fn fresh_inventory(&self) -> Option<&Inventory> {
        let inventory = self.known_leader()?.backup_report()?.inventory.as_ref()?;
        (inventory.revision == self.record.backups.revision()).then_some(inventory)
    }

    pub fn is_backed_up(&self) -> bool {
        self.stored.backups.inventory.as_ref().is_some_and(|inventory| inventory.last.is_some())
    }
}

/// Tells the agents where the store is, and which jobs have run on the data.
pub fn describe_store(shard: &mut ShardState) {
    point_at_store(shard);
    note_completions(shard);
}

/// `restores` is the number of Restores that are open.
pub fn configure_archiver(shard: &mut ShardState, pass: &mut Pass, restores: usize) {
    let backups = backup::serve_backups(shard, pass);
    let is_taking = shard.record.backups.take.is_some();
    shard.record.edit().backups.image = is_taking.then(|| shard.spec.tablets.image.clone());
    shard.record.edit().backups.dataset = is_taking.then(|| Dataset {
        id: shard.record.name_of_data(),
        range: shard.spec.key_range.clone(),
        ancestors: shard.stored.split_history.ancestors.clone(),
    });
    shard.record.edit().backups.ancestors = ancestors_to_expire(shard);
    // While verifications fail, an old backup may be the last that restores.
    let is_needed = restores + backups > 0 || shard.stored.backups.verification_failed;
    shard.record.edit().backups.in_use = shard.policy().is_some() && is_needed;
    note_inventory(shard);
    if restores + backups == 0 {
        schedule::ask_for_backup_if_due(shard, pass);
    }
    schedule::prune_own_backups(shard, pass);
}

/// Of an ancestor's heirs, the one with its lowest keys removes its backups.
fn ancestors_to_expire(shard: &ShardState) -> Option<(Group, Vec<Ancestor>)> {
    let (range, mut ancestors) = (shard.spec.key_range.clone(), shard.stored.split_history.ancestors.clone());
    ancestors.retain(|ancestor| ancestor.range.ids().start == range.ids().start && shard.policy().is_some());
    let group = Group { cluster: shard.cluster()?.name, name: shard.group().into(), range };
    (!ancestors.is_empty()).then_some((group, ancestors))
}

fn point_at_store(shard: &mut ShardState) {
    let (policy, backup_config) = (shard.policy(), shard.record.edit().backups);
    let location = policy.map(|policy| policy.location.clone());
    if location != backup_config.location {
        // The new location may be the fix, so retry at once.
        shard.stored.backups.backoff = None;
    }
    if location.as_ref().map(|new| &new.url) != backup_config.location.as_ref().map(|old| &old.url) {
        shard.stored.backups.inventory = None;
        shard.stored.backups.verification_failed = false;
    }
    backup_config.location = location;
    backup_config.log_interval = policy.and_then(|policy| policy.log_interval);
    backup_config.keep_days = policy.map_or(0, BackupPolicy::keep_days);
    if policy.is_some() && backup_config.branch.is_none() && !shard.record.is_bootstrapping() {
        begin_branch(shard, Branch::default());
    }
    let until_cut_over = shard.record.backups.branch.as_ref().filter(|branch| branch.before_cut_over);
    if let Some(parent) = until_cut_over.map(|branch| branch.name.clone())
        && shard.subject.annotation(keys::STARTS_EMPTY).is_none()
    {
        begin_branch(shard, Branch { parent: Some(parent), starts_over: true, ..Branch::default() });
    }
}

/// `links` says how the new branch relates to others.
pub fn begin_branch(shard: &mut ShardState, links: Branch) {
    let unique = digest(&(&shard.record.identity, shard.record.serial, shard.subject.uid()));
    let name = format!("{}-{unique}", compact(shard.now));
    let (identity, before_cut_over) =
        (shard.record.identity.clone(), shard.subject.annotation(keys::STARTS_EMPTY).is_some());
    let branch = Branch { name, created_at: shard.now, identity, before_cut_over, ..links };
    shard.record.edit().backups.branch = Some(branch);
    shard.record.edit().backups.ended = 0;
    let state = &mut shard.stored.backups;
    (state.inventory, state.backup, state.backoff, state.verification_failed) = (None, None, None, false);
}

/// The Cluster's annotation is ignored while it still describes the data from before a restore.
fn note_completions(shard: &mut ShardState) {
    if let Some(CompletedJobs { data_set, jobs }) = observe::completed(shard.subject)
        && shard.record.data_set() == Some(data_set)
    {
        set_completed_jobs(shard, jobs);
    }
    let (trim, shrink) = (shard.record.trim.as_ref(), shard.record.shrink.as_ref());
    for (entry, task) in [(PENDING_TRIM, trim.map(protocol::json)), (PENDING_SHRINK, shrink.map(protocol::json))] {
        match task.filter(|_| shard.policy().is_some()) {
            Some(task) => shard.record.edit().backups.completed.insert(entry.into(), task.to_string()),
            None => shard.record.edit().backups.completed.remove(entry),
        };
    }
}

/// Replaces the jobs' entries. The entries of Restores are kept, so that none runs twice.
pub fn set_completed_jobs(shard: &mut ShardState, jobs: Completions) {
    shard.record.edit().backups.completed.retain(|entry, _| entry.starts_with(RESTORE_ENTRY));
    shard.record.edit().backups.completed.extend(jobs);
}

fn note_inventory(shard: &mut ShardState) {
    if let Some(inventory) = shard.fresh_inventory() {
        shard.stored.backups.inventory = Some(Inventory { revision: String::new(), ..inventory.clone() });
    }
}
