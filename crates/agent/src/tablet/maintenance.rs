//! When a leader does the slow work around a split or an upgrade, and when the result counts.

use std::time::Duration;

use protocol::{MaintenanceReport, MaintenanceTask, ShardRecord, digest};

use super::AgentState;

/// The shortest pause before a task is repeated.
const REST: Duration = Duration::from_secs(10);

/// The last maintenance task that has ended.
#[derive(Clone, Debug)]
pub(super) struct Ended {
    maintenance: MaintenanceTask,
    term: u64,
    result: Result<u64, String>,
    at: Duration,
    again_at: Duration,
    /// The leader's position afterwards.
    position: Option<u64>,
}

impl AgentState {
    /// The maintenance task that this tablet should be running.
    pub fn maintenance(&self, now: Duration) -> Option<MaintenanceTask> {
        let record = self.record.as_ref().filter(|_| self.is_writable())?;
        let is_due = self.ended_maintenance(record).is_none_or(|ended| {
            let is_final = !matches!(ended.maintenance, MaintenanceTask::Check { .. }) && ended.result.is_ok();
            !is_final && now >= ended.again_at
        });
        record.maintenance().filter(|_| is_due)
    }

    pub fn on_maintenance(
        &mut self,
        maintenance: MaintenanceTask,
        result: Result<u64, String>,
        began: Duration,
        now: Duration,
    ) {
        // A check reads every row, so a blocked split must not keep the leader checking all the time.
        let rest = if matches!(maintenance, MaintenanceTask::Check { .. }) {
            REST.max(now.saturating_sub(began) * 10)
        } else {
            REST
        };
        self.ended =
            Some(Ended { maintenance, term: self.disk.term, result, at: now, again_at: now + rest, position: None });
    }

    pub(super) fn place_maintenance(&mut self) {
        if let Some((ended, (seen, asked))) = self.ended.as_mut().zip(self.seen.as_ref())
            && *asked >= ended.at
        {
            ended.position.get_or_insert(seen.flushed);
        }
    }

    fn ended_maintenance(&self, record: &ShardRecord) -> Option<&Ended> {
        self.ended
            .as_ref()
            .filter(|ended| ended.term == record.term && record.maintenance().as_ref() == Some(&ended.maintenance))
    }

    /// Rows count as deleted only once no failover could bring them back.
    pub(super) fn maintenance_report(&self, record: &ShardRecord) -> Option<MaintenanceReport> {
        let ended = self.ended_maintenance(record)?;
        if matches!(ended.maintenance, MaintenanceTask::Trim(_)) && ended.result.is_ok() {
            let (quorum, position) = (record.quorums.last()?, ended.position?);
            if self.holders_of(position, quorum, record.term) < quorum.acks {
                return None;
            }
        }
        Some(MaintenanceReport { maintenance: digest(&ended.maintenance), result: ended.result.clone() })
    }
}
