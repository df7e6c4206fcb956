//! When a leader does the slow work around a split or an upgrade, and when the result counts.

use std::time::Duration;

use protocol::{
    digest,
    record::ShardRecord,
    split::{Duty, DutyReport},
};

use super::AgentState;

/// The least pause before a duty is done again.
const REST: Duration = Duration::from_secs(10);

/// The last duty that has ended.
#[derive(Clone, Debug)]
pub(super) struct Ended {
    duty: Duty,
    term: u64,
    result: Result<u64, String>,
    at: Duration,
    again_at: Duration,
    /// The leader's position afterwards.
    position: Option<u64>,
}

impl AgentState {
    /// What this tablet should be at work on.
    pub fn duty(&self, now: Duration) -> Option<Duty> {
        let record = self.record.as_ref().filter(|_| self.is_writable())?;
        let is_due = self.ended_duty(record).is_none_or(|ended| {
            let is_final = !matches!(ended.duty, Duty::Check { .. }) && ended.result.is_ok();
            !is_final && now >= ended.again_at
        });
        record.duty().filter(|_| is_due)
    }

    pub fn on_duty(&mut self, duty: Duty, result: Result<u64, String>, began: Duration, now: Duration) {
        // A check reads every row, and a split that is held must not keep the leader at it.
        let rest = if matches!(duty, Duty::Check { .. }) { REST.max(now.saturating_sub(began) * 10) } else { REST };
        self.ended = Some(Ended { duty, term: self.disk.term, result, at: now, again_at: now + rest, position: None });
    }

    pub(super) fn place_duty(&mut self) {
        if let Some((ended, (seen, asked))) = self.ended.as_mut().zip(self.seen.as_ref())
            && *asked >= ended.at
        {
            ended.position.get_or_insert(seen.flushed);
        }
    }

    fn ended_duty(&self, record: &ShardRecord) -> Option<&Ended> {
        self.ended.as_ref().filter(|ended| ended.term == record.term && record.duty().as_ref() == Some(&ended.duty))
    }

    /// Rows count as deleted only once no failover could bring them back.
    pub(super) fn duty_report(&self, record: &ShardRecord) -> Option<DutyReport> {
        let ended = self.ended_duty(record)?;
        if matches!(ended.duty, Duty::Trim(_)) && ended.result.is_ok() {
            let (quorum, position) = (record.quorums.last()?, ended.position?);
            if self.holders_of(position, quorum, record.term) < quorum.acks {
                return None;
            }
        }
        Some(DutyReport { duty: digest(&ended.duty), result: ended.result.clone() })
    }
}
