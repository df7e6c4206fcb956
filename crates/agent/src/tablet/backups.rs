//! What a tablet owes the backup store, and what it reports of that.

use std::time::Duration;

use jiff::Timestamp;
use protocol::backup::{BackupConfig, BackupReport, BackupRequest, RestoreCheck};
use protocol::{Leadership, ShardRecord, TermHistory};

use super::AgentState;

/// Kept by the tasks that work beside the supervisor.
#[derive(Clone, Debug, Default)]
pub struct Backups {
    pub report: BackupReport,
    /// The position up to which this tablet, as leader, has stored the log.
    pub archived: Option<u64>,
    /// When the store last had all of that log, or else when archiving began.
    pub caught_up_at: Option<Timestamp>,
    /// How many streams of archived log it has begun. Each may change what can be restored.
    pub streams: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum BackupTask {
    Take(BackupRequest),
    Check(Box<RestoreCheck>),
}

impl AgentState {
    pub fn backup_config(&self) -> Option<&BackupConfig> {
        self.record.as_ref().map(|record| &*record.backups)
    }

    /// The term and the history that this tablet writes, while the record agrees that it leads.
    pub fn leadership(&self) -> Option<(u64, &TermHistory)> {
        let record = self.record.as_ref()?;
        (self.is_leading() && record.leader() == Some(&self.me.name)).then_some((record.term, &record.term_history))
    }

    /// If this tablet was the last leader of a shard that has been split: its history, and when it stopped.
    pub fn leadership_before_split(&self) -> Option<(&TermHistory, Timestamp)> {
        let record = self.record.as_ref().filter(|record| record.was_split())?;
        let Leadership::Electing { previous, planned, .. } = &record.leadership else { return None };
        let has_replayed_all = self.running && self.final_position.is_some_and(|(term, _)| term == record.term);
        (has_replayed_all && previous.as_ref() == Some(&self.me.name)).then_some((&record.term_history, (*planned)?))
    }

    pub fn recorded_term(&self) -> u64 {
        self.disk.term
    }

    pub fn backup_task(&self) -> Option<BackupTask> {
        let config = self.backup_config()?;
        let check =
            config.check.clone().filter(|check| check.tablet == self.me.name).map(Box::new).map(BackupTask::Check);
        check.or_else(|| config.take.clone().filter(|take| take.tablet == self.me.name).map(BackupTask::Take))
    }

    /// Whether this tablet has been started ahead of a Restore, and is not in the record yet.
    pub fn is_spare(&self) -> bool {
        !self.has_data && self.record.as_ref().is_some_and(|record| !record.tablets.contains_key(&self.me.name))
    }

    /// Whether any tablet of the shard is checking that a restore could succeed.
    pub fn is_checking_a_restore(&self) -> bool {
        self.backup_config().is_some_and(|it| it.check.is_some())
    }

    /// Whether the engine holds all that was written before `time`.
    pub fn is_current_as_of(&self, time: Duration) -> bool {
        self.is_ready() && (self.is_leading() || self.watch.caught_up.is_some_and(|at| at >= time))
    }

    /// The position up to which the leader, whoever that is, has stored the log.
    pub fn archived(&self) -> Option<u64> {
        let leader = self.record.as_ref()?.leader()?;
        if leader == self.me.name {
            return self.backups.archived;
        }
        self.probes.get(leader)?.answer.replication_info.as_ref()?.archived
    }

    /// The leader's flushed position, as this tablet last heard it.
    pub fn end_of_leaders_log(&self, now: Duration) -> Option<u64> {
        let leader = self.record.as_ref()?.leader()?;
        if leader == self.me.name {
            return Some(self.answer(now).flushed);
        }
        Some(self.probes.get(leader)?.answer.flushed)
    }

    /// Leaves out what no longer concerns anybody, so that a shard without backups reports nothing.
    pub(super) fn backup_report(&self, record: &ShardRecord) -> BackupReport {
        let all = self.backups.report.clone();
        let mut report = BackupReport { progress: all.progress, ..BackupReport::default() };
        if self.is_leading() && record.backups.destination().is_some() {
            report.inventory = all.inventory;
            report.archive_failure = all.archive_failure;
            report.upkeep_failure = all.upkeep_failure;
            report.prune_failure = all.prune_failure;
        }
        let is_splitting = record.is_stopping_for_split() || record.was_split();
        if is_splitting && record.last_leader() == Some(&self.me.name) && record.backups.destination().is_some() {
            report.has_unstored_log = all.has_unstored_log;
            report.archive_failure = self.backups.report.archive_failure.clone();
        }
        if self.backup_task().is_some() {
            report.answer = all.answer;
        }
        if self.is_bootstrap_member(record) {
            report.restored = all.restored.filter(|_| self.is_consistent());
            report.restore_failure = all.restore_failure;
            (report.stored_ranges, report.other_shards) = (all.stored_ranges, all.other_shards);
        }
        report
    }
}
