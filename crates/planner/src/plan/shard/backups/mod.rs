//! A shard's backups. The agents do the work; this gives them their orders, and says how things stand.

mod backup;
mod schedule;
mod status;

use api::{
    backup::{BackupPolicy, RestoredStatus},
    keys, names,
};
use jiff::Timestamp;
use protocol::{
    backup::{BackupReport, CompletedJobs, Inventory},
    branch::{Branch, Completions, compact},
    dataset::Dataset,
    digest, is_default,
    key_range::KeyRange,
    report::Capability,
};
use serde::{Deserialize, Serialize};

use super::{Planner, record_of, tablets::Tablet};
use crate::{
    observe::{self, ConfigMap, Node, Pod},
    plan::Pass,
};

/// The entry among the completions that holds the trim, for as long as the data has rows of other shards.
pub const PENDING_TRIM: &str = "split/trim";

/// Begins a Restore's entry among the completions. No job's name has a slash.
pub const RESTORE_ENTRY: &str = "restore/";

/// What only the operator needs to remember.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Backups {
    /// The last that a leader has reported of the present branch.
    #[serde(skip_serializing_if = "is_default")]
    inventory: Option<Inventory>,
    #[serde(skip_serializing_if = "is_default")]
    backup: Option<backup::Progress>,
    /// When the last backup began or, before the first, when backups were turned on.
    #[serde(skip_serializing_if = "is_default")]
    began_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    setback: Option<schedule::Setback>,
    /// Whether the last backup that was verified proved useless.
    #[serde(skip_serializing_if = "is_default")]
    verification_failed: bool,
    /// The UID of the Restore that has passed its check, and what that found.
    #[serde(skip_serializing_if = "is_default")]
    pub checked: Option<(String, String)>,
    /// The shard in whose backups that check has found it, if that is an ancestor.
    #[serde(skip_serializing_if = "is_default")]
    pub checked_in: Option<String>,
    /// The last Restore that went ahead.
    #[serde(skip_serializing_if = "is_default")]
    pub replacement: Option<Box<super::Replacement>>,
    #[serde(skip_serializing_if = "is_default")]
    pub restored: Option<RestoredStatus>,
    /// While the shard bootstraps: the ranges under which the store has its group's keys, if its own is not among them.
    #[serde(skip_serializing_if = "is_default")]
    pub stored_ranges: Vec<KeyRange>,
    /// For a while after the shard has started empty: when that was, and the other shards that the store has.
    #[serde(skip_serializing_if = "is_default")]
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
    let report = observe::reports(&*pass.get::<ConfigMap>(&names::reports(shard))?).remove(&leader)?.vitals.backups;
    let node = pass.get::<Pod>(&leader).and_then(|pod| pass.get::<Node>(pod.node?));
    let why = report.archive_failure.map(|failure| format!(": {failure}")).unwrap_or_default();
    (report.has_unstored_log && node.is_none_or(|node| node.is_ready))
        .then(|| format!("waiting for {leader} to store the end of its log{why}"))
}

impl Tablet<'_> {
    pub fn backup_report(&self) -> Option<&BackupReport> {
        self.vitals().map(|vitals| &*vitals.backups)
    }

    /// `doing`, and how far it has got.
    pub fn progress(&self, doing: &str) -> String {
        let progress = self.backup_report().and_then(|report| report.progress.as_ref());
        format!("{} is {doing}{}", self.name, progress.map(|progress| format!(": {progress}")).unwrap_or_default())
    }

    pub fn takes_orders(&self) -> bool {
        self.can(Capability::BASELINE)
            && self.member.belongs()
            && !self.member.is_understudy()
            && self.pod.is_some_and(|pod| !pod.terminating())
    }
}

impl<'a> Planner<'a, '_> {
    pub fn policy(&self) -> Option<&'a BackupPolicy> {
        self.spec.backup.as_deref()
    }

    /// Tells the agents where the store is, and which jobs the data has seen.
    pub fn describe_store(&mut self) {
        self.point_at_store();
        self.note_completions();
    }

    /// `restores` is the number of Restores that are open.
    pub fn order_backups(&mut self, restores: usize) {
        let backups = self.serve_backups();
        let is_taking = self.record.backups.take.is_some();
        self.record.edit().backups.image = is_taking.then(|| self.spec.tablets.image.clone());
        self.record.edit().backups.dataset = is_taking.then(|| Dataset {
            id: self.record.name_of_data(),
            range: self.spec.key_range.clone(),
            ancestors: self.stored.heritage.ancestors.clone(),
        });
        // While verifications fail, an old backup may be the last that restores.
        let is_needed = restores + backups > 0 || self.stored.backups.verification_failed;
        self.record.edit().backups.in_use = self.policy().is_some() && is_needed;
        self.note_inventory();
        if restores + backups == 0 {
            self.ask_for_backup_if_due();
        }
        self.prune_own_backups();
    }

    fn point_at_store(&mut self) {
        let (policy, orders) = (self.policy(), self.record.edit().backups);
        let location = policy.map(|policy| policy.location.clone());
        if location != orders.location {
            // The change may be the fix.
            self.stored.backups.setback = None;
        }
        if location.as_ref().map(|new| &new.url) != orders.location.as_ref().map(|old| &old.url) {
            self.stored.backups.inventory = None;
            self.stored.backups.verification_failed = false;
        }
        orders.location = location;
        orders.keep_days = policy.map_or(0, BackupPolicy::keep_days);
        if policy.is_some() && orders.branch.is_none() && !self.record.is_bootstrapping() {
            self.begin_branch(Branch::default());
        }
        let until_cut_over = self.record.backups.branch.as_ref().filter(|branch| branch.before_cut_over);
        if let Some(parent) = until_cut_over.map(|branch| branch.name.clone())
            && self.subject.annotation(keys::STARTS_EMPTY).is_none()
        {
            self.begin_branch(Branch { parent: Some(parent), starts_over: true, ..Branch::default() });
        }
    }

    /// `links` says how the new branch relates to others.
    pub fn begin_branch(&mut self, links: Branch) {
        let unique = digest(&(&self.record.identity, self.record.serial, self.subject.uid()));
        let name = format!("{}-{unique}", compact(self.pass.now));
        let (identity, before_cut_over) =
            (self.record.identity.clone(), self.subject.annotation(keys::STARTS_EMPTY).is_some());
        let branch = Branch { name, created_at: self.pass.now, identity, before_cut_over, ..links };
        self.record.edit().backups.branch = Some(branch);
        self.record.edit().backups.ended = 0;
        let state = &mut self.stored.backups;
        (state.inventory, state.backup, state.setback, state.verification_failed) = (None, None, None, false);
    }

    /// The Cluster's note may still be about the data from before a restore, and is ignored until it is not.
    fn note_completions(&mut self) {
        if let Some(CompletedJobs { data_set, jobs }) = observe::completed(self.subject)
            && self.record.data_set() == Some(data_set)
        {
            self.set_completed_jobs(jobs);
        }
        match self.record.trim.as_ref().filter(|_| self.policy().is_some()).map(protocol::json) {
            Some(trim) => self.record.edit().backups.completed.insert(PENDING_TRIM.into(), trim.to_string()),
            None => self.record.edit().backups.completed.remove(PENDING_TRIM),
        };
    }

    /// Restores that have run stay noted, whatever the data has seen.
    pub fn set_completed_jobs(&mut self, jobs: Completions) {
        self.record.edit().backups.completed.retain(|entry, _| entry.starts_with(RESTORE_ENTRY));
        self.record.edit().backups.completed.extend(jobs);
    }

    fn note_inventory(&mut self) {
        if let Some(inventory) = self.fresh_inventory() {
            self.stored.backups.inventory = Some(Inventory { revision: String::new(), ..inventory.clone() });
        }
    }

    fn fresh_inventory(&self) -> Option<&Inventory> {
        let inventory = self.known_leader()?.backup_report()?.inventory.as_ref()?;
        (inventory.revision == self.record.backups.revision()).then_some(inventory)
    }

    pub fn is_backed_up(&self) -> bool {
        self.stored.backups.inventory.as_ref().is_some_and(|inventory| inventory.last.is_some())
    }
}
