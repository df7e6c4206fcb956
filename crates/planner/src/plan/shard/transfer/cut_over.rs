//! The cut-over of a split or an upgrade: a handover whose election is not held. If a successor lacks a write, the
//! election is held after all, and the shard keeps serving.

use std::time::Duration;

use jiff::Timestamp;
use protocol::{Leadership, Position};

use crate::plan::Pass;
use crate::plan::shard::ShardState;

/// How long writes wait for the successors' answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Fence {
    /// When the leader was asked to stop.
    pub since: Timestamp,
    /// How long the leader may take to flush its buffers and let its successors catch up. It serves meanwhile.
    pub preparation: Duration,
    /// The lowest position of any successor in the fenced term, once all have answered.
    pub successors_position: Option<Position>,
}

#[derive(PartialEq)]
pub enum CutOver {
    Waiting,
    /// No leader can add a write, and every successor has all that were acknowledged.
    Complete,
    Aborted,
}

impl ShardState<'_, '_> {
    /// Whether the leader may be asked to stop.
    pub fn may_cut_over(&self) -> bool {
        self.record.lock.is_none() && !self.spec.paused
    }
}

pub fn cut_over_state(shard: &ShardState, pass: &mut Pass, fence: &Fence) -> CutOver {
    let (previous, stopped) = match &shard.record.leadership {
        Leadership::Led { .. }
            if shard.record.hand_over_to.is_some() && !pass.elapsed(fence.since, fence.preparation) =>
        {
            return CutOver::Waiting;
        }
        Leadership::Electing { previous, planned: Some(stopped), .. } => (previous, *stopped),
        // The leader is too slow, or has failed.
        _ => return CutOver::Aborted,
    };
    match shard.last_write(previous.as_deref()).zip(fence.successors_position) {
        Some((last, least)) if least >= last => CutOver::Complete,
        // The successors lack a write and have stopped following, so waiting would not help.
        Some(_) => CutOver::Aborted,
        None if pass.elapsed(stopped, ANSWER_TIMEOUT) => CutOver::Aborted,
        None => CutOver::Waiting,
    }
}

/// Asks the leader to stop, or takes that back, if a change of stage calls for it.
pub fn update_handover(shard: &mut ShardState, was_stopping: bool) {
    match (was_stopping, shard.record.is_stopping_for_cut_over()) {
        (false, true) => {
            *shard.record.edit().freshness_check += 1;
            *shard.record.edit().hand_over_to = shard.record.successors().first().map(ToString::to_string);
        }
        (true, false) => *shard.record.edit().hand_over_to = None,
        _ => {}
    }
}
