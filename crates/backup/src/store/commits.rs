//! Finds the commits in PostgreSQL's log, and by them the position where a moment ends.
//!
//! `recovery_target_time` would replay everything up to the first commit after the moment. That includes changes which
//! cannot be rolled back, such as the file removal of a `DROP DATABASE` that commits later.

use jiff::{SignedDuration, Timestamp};

use super::log::Reader;
use super::{Result, Store};
use crate::history::RecoverableRange;
use crate::wal::records::{Record, Scanner, bytes_at};

/// How far a partial segment's time may lie before its last write: the leader takes it before it asks for its position.
const TIME_MARGIN: SignedDuration = SignedDuration::from_secs(60);

const TRANSACTION_MANAGER: u8 = 1;
const OPERATION_MASK: u8 = 0x70;
const COMMIT: u8 = 0x00;
const PREPARE: u8 = 0x10;
const COMMIT_PREPARED: u8 = 0x30;
const ABORT_PREPARED: u8 = 0x40;
/// Within the data of a `PREPARE`.
const PREPARED_AT: usize = 16;

/// The year 2000, from which PostgreSQL counts microseconds.
const EPOCH: i64 = 946_684_800_000_000;

/// The position after the last commit at or before `moment`, or a later one that was also written by then.
pub async fn end_of_moment(branch: &Store, reach: &RecoverableRange, moment: Timestamp) -> Result<u64> {
    let (mut log, layout) = (Reader::new(branch.clone(), reach.clone()), reach.chain.layout());
    let surely_before = log.written_before(moment.checked_sub(TIME_MARGIN).unwrap_or(moment)).await?;
    let mut end = surely_before.max(reach.consistent_at);
    // A record that begins in the segment before may reach beyond `end`.
    let first = layout.segment_start(end).saturating_sub(layout.segment_size).max(reach.range.start);
    let mut scanner = Scanner::default();
    for start in (first..reach.range.end).step_by(layout.segment_size as usize) {
        let mut commits = Vec::new();
        scanner
            .scan(start, &log.segment(start).await?, |it| commits.extend(commit_time(&it).map(|time| (it.end, time))));
        for (position, time) in commits.into_iter().filter(|(position, _)| *position <= reach.range.end) {
            if position > end && time > moment {
                return Ok(end);
            }
            end = end.max(position);
        }
    }
    Ok(end)
}

/// That of a commit, or of a step of a two-phase commit, which is just as durable a promise to the client.
fn commit_time(record: &Record) -> Option<Timestamp> {
    let (TRANSACTION_MANAGER, flags) = record.kind()? else { return None };
    let within_data = match flags & OPERATION_MASK {
        COMMIT | COMMIT_PREPARED | ABORT_PREPARED => 0,
        PREPARE => PREPARED_AT,
        _ => return None,
    };
    // The version matters only for blocks, and it has none.
    let microseconds = i64::from_ne_bytes(bytes_at(record.read(0, |_, _, _| ())?, within_data)?);
    Timestamp::from_microsecond(microseconds.checked_add(EPOCH)?).ok()
}
