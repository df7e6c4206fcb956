//! What a Shard's status says of its backups.

use api::backup::{BackupsStatus, RestoredStatus};
use api::{Condition, Explanation, Reason};
use protocol::{Capability, Time};

use super::ShardState;
use crate::plan::status;

impl ShardState<'_, '_> {
    /// Why the data is not as safe as the spec asks.
    pub fn backup_problem(&self) -> Option<Explanation> {
        self.policy()?;
        let report = self.known_leader().and_then(|leader| leader.backup_report());
        let reported = report.and_then(|report| report.archive_failure.as_ref().or(report.upkeep_failure.as_ref()));
        let state = &self.stored.backups;
        self.older_agent(Capability::BASELINE)
            .or(reported.map(Explanation::from))
            .or(state.backoff.as_ref().map(|backoff| backoff.why.clone()))
            .or_else(|| {
                let message = "the last backup that was verified does not restore; take one with verify";
                state.verification_failed.then(|| Reason::VerificationFailed.because(message))
            })
            .or_else(|| {
                let message = "waiting for a backup that the latest data can be restored from";
                (!self.is_backed_up()).then(|| Reason::FirstBackup.because(message))
            })
    }

    pub fn backed_up(&self) -> Option<Condition> {
        self.policy()?;
        Some(status::backed_up(self.backup_problem()))
    }

    pub fn backups_status(&self) -> Option<BackupsStatus> {
        self.policy()?;
        let inventory = self.stored.backups.inventory.clone().unwrap_or_default();
        let (last_backup, finished_at) = inventory.last.unzip();
        Some(BackupsStatus {
            last_backup,
            last_backup_at: finished_at.map(Time),
            last_verified_at: inventory.verified_at.map(Time),
            verification_failed: self.stored.backups.verification_failed,
            restorable_from: inventory.restorable_from.map(Time),
            continuous: inventory.continuous,
            before_split: self
                .stored
                .split_history
                .restorable(protocol::backup::cutoff(self.record.backups.keep_days, self.now)),
            branch: self.record.backups.branch.as_ref().map(|branch| branch.name.clone()),
        })
    }

    pub fn restored_status(&self) -> Option<RestoredStatus> {
        self.stored.backups.restored.clone().filter(|_| !self.record.is_bootstrapping())
    }
}
