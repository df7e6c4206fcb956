//! Where a shard that bootstraps gets its data.

use std::time::Duration;

use api::backup::RestoredStatus;
use api::{Explanation, Kind, Reason, State, keys};
use protocol::backup::{Group, Origin, RestorePoint};
use protocol::{Branch, KeyRange, Leadership, Problem, Time, Trim};

use crate::plan::Pass;
use crate::plan::shard::backups::{self, PENDING_SHRINK, PENDING_TRIM};
use crate::plan::shard::tablets::Tablet;
use crate::plan::shard::transfer::{restore, split};
use crate::plan::shard::{ShardState, state_of};

/// How long a shard that has started empty warns of the other shards in its store, which is often shared on purpose.
const EMPTY_START_WARNING: Duration = Duration::from_secs(3600);

/// The group's key ranges in the store, if a new shard has found that its own range is not among them.
pub fn stored_ranges(pass: &mut Pass, shard: &str) -> Vec<KeyRange> {
    state_of(pass, shard).unwrap_or_default().backups.stored_ranges
}

impl ShardState<'_, '_> {
    pub fn origin(&self) -> Option<Origin> {
        if !self.record.is_bootstrapping() || self.record.adopted().is_some() || self.record.parent.is_some() {
            return None;
        }
        if let Some(source) = self.source_of_restore() {
            return Some(Origin { requested: Some(source), is_in_place: true, ..Origin::default() });
        }
        let from = self.spec.restore_from.as_deref();
        let requested =
            from.and_then(|from| Some(from.source(self.policy(), &self.owner.namespace, from.shard.as_ref()?)));
        let recovery = self.policy().filter(|policy| policy.recovers() && !starts_over(self)).map(|policy| {
            let own = self.record.backups.branch.iter().filter(|_| self.is_backed_up());
            let branches = own.map(|branch| branch.name.clone()).collect();
            RestorePoint {
                branches,
                ..RestorePoint::latest(&policy.location, &self.owner.namespace, self.owner.name())
            }
        });
        let may_start_empty = self.spec.tablets.storage.ephemeral || !self.recovers_by_itself();
        let group = self.cluster().filter(|_| self.record.refounded == 0 && !starts_over(self)).map(|cluster| Group {
            cluster: cluster.name,
            name: self.group().into(),
            range: self.spec.key_range.clone(),
        });
        let verifies = self.is_scratch();
        let origin = Origin { recovery, requested, may_start_empty, verifies, is_in_place: false, group };
        Some(origin).filter(|origin| origin.sources().next().is_some())
    }

    /// Whether the store is known to have the data, should every volume turn out empty.
    pub fn recovers_by_itself(&self) -> bool {
        self.policy().is_some_and(|policy| policy.recovers()) && self.is_backed_up()
    }

    pub fn is_scratch(&self) -> bool {
        self.subject.annotation(keys::VERIFIES).is_some()
    }

    pub fn has_restored(&self, bootstrap_member: &str) -> bool {
        self.tablet(bootstrap_member).and_then(Tablet::backup_report).is_some_and(|report| report.restored.is_some())
    }

    fn bootstrap_member(&self) -> Option<&Tablet<'_>> {
        let Leadership::Bootstrapping { bootstrap_member } = &self.record.leadership else { return None };
        self.tablet(bootstrap_member.as_ref()?)
    }

    pub fn warning_of_empty_start(&self) -> Option<Explanation> {
        let (_, others) = self.stored.backups.started_empty.as_ref()?;
        Some(Reason::NoBackup.because(format!(
            "{} started empty, since the store has no backup under that name; it has some of {}, which restoreFrom can name",
            self.owner.name(),
            others.join(", ")
        )))
    }

    pub fn restore_failure(&self, bootstrap_member: &str) -> Option<&Problem> {
        self.tablet(bootstrap_member)?.backup_report()?.restore_failure.as_ref()
    }

    /// The bootstrap member's progress, if the shard has a store to restore from.
    pub fn describe_origin(&self, bootstrap_member: &str) -> Option<(State, Explanation)> {
        let (origin, tablet) = (self.origin()?, self.tablet(bootstrap_member)?);
        let report = tablet.backup_report()?;
        if let Some(failure) = &report.restore_failure {
            // If the store has other ranges, the Cluster switches to those by itself.
            let state = if report.stored_ranges.is_empty() { State::Failed } else { State::Pending };
            return Some((state, Explanation::from(failure)));
        }
        let why = match &report.restored {
            Some(restored) if origin.verifies => {
                Reason::Verified.because(format!("backup {} is good", restored.backup))
            }
            _ if origin.must_have_data() || report.progress.is_some() => {
                Reason::Restoring.because(tablet.progress("restoring the data"))
            }
            _ => return None,
        };
        Some((State::Pending, why))
    }
}

/// A shard that resharding adds may have a retired shard's name, and must not recover that one's data.
fn starts_over(shard: &ShardState) -> bool {
    shard.record.refounded == 0 && shard.subject.annotation(keys::STARTS_EMPTY).is_some()
}

/// The data that `bootstrap_member` has made or restored begins a branch, which nobody else has written to.
pub fn take_up_data_of(shard: &mut ShardState, pass: &mut Pass, bootstrap_member: &str) {
    let mut restored = shard.tablet(bootstrap_member).and_then(|tablet| tablet.backup_report()?.restored.clone());
    if restored.is_none() && !shard.is_importing() {
        note_empty_start(shard, pass, bootstrap_member);
    }
    *shard.record.edit().imports &= restored.is_none();
    let earlier = shard.record.edit().backups.branch.take();
    let served_before = earlier.as_ref().and_then(|branch| branch.served.clone());
    let is_in_place = shard.source_of_restore().is_some();
    let links = match restored.clone() {
        Some(restored) => Branch {
            // Data from before a split comes from another shard's backups, and this shard's stay restorable.
            parent: restored.parent.or(earlier.map(|branch| branch.name).filter(|_| is_in_place)),
            supersedes: restored.rivals,
            served: if is_in_place { served_before } else { restored.served },
            ..Branch::default()
        },
        // A new major version cannot restore the old one's backups.
        None if starts_over(shard) || shard.is_recloning() => Branch { starts_over: true, ..Branch::default() },
        None => Branch { parent: earlier.map(|branch| branch.name), served: served_before, ..Branch::default() },
    };
    if shard.policy().is_some() || restored.is_some() {
        backups::begin_branch(shard, links);
    }
    if let Some(restored) = &mut restored {
        // A recovered or cloned shard has no record of a split, so the backup says whether a trim was pending.
        let trim = restored.completed.remove(PENDING_TRIM).and_then(|trim| serde_json::from_str::<Trim>(&trim).ok());
        *shard.record.edit().trim = trim.filter(|trim| trim.keep == shard.spec.key_range).map(Box::new);
        let shrink = restored.completed.remove(PENDING_SHRINK);
        *shard.record.edit().shrink = shrink.and_then(|sharding| serde_json::from_str(&sharding).ok());
        split::trim_if_from_before(shard, restored.time);
    }
    if !shard.is_recloning() {
        backups::set_completed_jobs(shard, restored.clone().unwrap_or_default().completed);
    }
    shard.stored.backups.restored = restored.map(|restored| RestoredStatus {
        backup: Some(restored.backup),
        time: Some(Time(restored.time)),
        completed: restored.completed,
    });
    if is_in_place {
        restore::finish_replacement(shard);
    }
}

/// Notes the store's other shards, for a warning. Those that still exist are not what the user meant to recover.
fn note_empty_start(shard: &mut ShardState, pass: &mut Pass, bootstrap_member: &str) {
    let report = shard.tablet(bootstrap_member).and_then(Tablet::backup_report);
    let mut others = report.map(|report| report.other_shards.clone()).unwrap_or_default();
    let here = format!("{}/", shard.owner.namespace);
    others.retain(|other| other.strip_prefix(&here).is_none_or(|name| !pass.exists(Kind::Shard, name)));
    shard.stored.backups.started_empty = (!others.is_empty()).then_some((pass.now, others));
}

pub fn note_other_shards(shard: &mut ShardState, pass: &mut Pass) {
    let report =
        shard.bootstrap_member().and_then(Tablet::backup_report).filter(|report| report.restore_failure.is_some());
    let has_group = shard.origin().is_some_and(|origin| origin.group.is_some());
    let ranges = report.filter(|_| has_group).map(|report| report.stored_ranges.clone());
    shard.stored.backups.stored_ranges = ranges.unwrap_or_default();
    shard.stored.backups.started_empty.take_if(|(since, _)| pass.elapsed(*since, EMPTY_START_WARNING));
}
