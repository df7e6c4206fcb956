//! The decisions of a commit across shards.
//!
//! One shard, the coordinator, inserts a row with the transaction's id while the others prepare. It commits, and they
//! follow. Whoever finds a prepared transaction inserts a row that says the opposite, and only one of the two can exist.
//!
//! A Restore takes each shard to one moment by that shard's own clock. So each step waits until its shard's clock has
//! passed the time at which the step before ended, and no moment has a later step without an earlier one.

use std::time::Duration;

/// A transaction that has been prepared for longer is taken to be left behind.
pub const ORPHAN_AGE: Duration = Duration::from_secs(2);
/// How long a decision is kept at least.
pub const DECISION_AGE: Duration = Duration::from_secs(600);
/// A commit that has taken this long to prepare is given up, since a decision against it might be gone again.
const PREPARE_LIMIT: Duration = Duration::from_secs(120);

/// A shard's time, in microseconds since 1970.
pub type Clock = u64;

/// What a shard says to a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Done(Clock),
    Refused,
    /// The step may or may not have been taken.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// On the coordinator.
    Commit { not_before: Clock },
    /// On the shards that have prepared.
    Finish { commits: bool, not_before: Clock },
    /// Only the coordinator's row can tell how the transaction has ended.
    LeaveToRecovery,
}

const ROLL_BACK: Step = Step::Finish { commits: false, not_before: 0 };

/// `answers` are the coordinator's to its row, and the others' to preparing.
pub fn after_preparing(answers: &[Answer], took: Duration) -> Step {
    let clocks = answers.iter().filter_map(|answer| if let Answer::Done(clock) = answer { Some(*clock) } else { None });
    let (is_prepared, is_in_time) = (clocks.clone().count() == answers.len(), took <= PREPARE_LIMIT);
    if is_prepared && is_in_time { Step::Commit { not_before: clocks.max().unwrap_or_default() } } else { ROLL_BACK }
}

pub fn after_commit(answer: Answer) -> Step {
    match answer {
        Answer::Done(clock) => Step::Finish { commits: true, not_before: clock },
        Answer::Refused => ROLL_BACK,
        Answer::Lost => Step::LeaveToRecovery,
    }
}
