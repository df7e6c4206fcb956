//! Finds the commits in PostgreSQL's log, and by them the position where a moment ends.
//!
//! `recovery_target_time` would replay everything up to the first commit after the moment. That includes changes which
//! cannot be rolled back, such as the file removal of a `DROP DATABASE` that commits later.

use backup::history::RecoverableRange;
use backup::store::log::Reader;
use backup::store::{Result, Store};
use jiff::{SignedDuration, Timestamp};

/// How far a partial segment's time may lie before its last write: the leader takes it before it asks for its position.
const TIME_MARGIN: SignedDuration = SignedDuration::from_secs(60);

/// `XLogPageHeaderData`, and the longer form that begins a segment.
mod page {
    pub const FLAGS: usize = 2;
    pub const ADDRESS: usize = 8;
    pub const REMAINING_LENGTH: usize = 16;
    pub const SIZE: usize = 36;
    pub const SHORT_HEADER: usize = 24;
    pub const LONG_HEADER: usize = 40;
    pub const CONTINUES_RECORD: u16 = 1;
    pub const HAS_LONG_HEADER: u16 = 2;
}

/// `XLogRecord`, and the headers that follow it.
mod record {
    pub const INFO: usize = 16;
    pub const RESOURCE_MANAGER: usize = 17;
    pub const HEADER: usize = 24;
    pub const ALIGNMENT: usize = 8;
    /// This many leading bytes include the timestamp of any record that has one.
    pub const HEAD: usize = 64;

    pub const TRANSACTION_MANAGER: u8 = 1;
    pub const OPERATION_MASK: u8 = 0x70;
    pub const COMMIT: u8 = 0x00;
    pub const PREPARE: u8 = 0x10;
    pub const COMMIT_PREPARED: u8 = 0x30;
    pub const ABORT_PREPARED: u8 = 0x40;
    /// Within the data of a `PREPARE`.
    pub const PREPARED_AT: usize = 16;

    pub const TOP_LEVEL_XID: u8 = 252;
    pub const ORIGIN: u8 = 253;
    pub const LONG_DATA: u8 = 254;
    pub const SHORT_DATA: u8 = 255;
}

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
        for commit in scanner.commits(start, &log.segment(start).await?) {
            if commit.end <= end || commit.end > reach.range.end {
                continue;
            }
            if commit.time > moment {
                return Ok(end);
            }
            end = commit.end;
        }
    }
    Ok(end)
}

/// A commit, or a step of a two-phase commit, which is just as durable a promise to the client.
struct Commit {
    end: u64,
    time: Timestamp,
}

/// A record as far as it has been read.
struct Record {
    /// Its first bytes. `None` if it began before the first segment that was read.
    head: Option<Vec<u8>>,
    remaining: usize,
}

/// Reads one segment after the other.
#[derive(Default)]
struct Scanner {
    /// The record that goes on in the next page.
    unfinished: Option<Record>,
}

impl Scanner {
    fn commits(&mut self, start: u64, segment: &[u8]) -> Vec<Commit> {
        let mut commits = Vec::new();
        let Some(size) = length_at(segment, page::SIZE).filter(|size| *size > page::LONG_HEADER) else {
            return commits;
        };
        for (address, page) in (start..).step_by(size).zip(segment.chunks(size)) {
            self.read_page(address, page, &mut commits);
        }
        commits
    }

    /// Stops where the page's records do.
    fn read_page(&mut self, address: u64, page: &[u8], commits: &mut Vec<Commit>) -> Option<()> {
        let unfinished = self.unfinished.take();
        bytes_at(page, page::ADDRESS).filter(|bytes| u64::from_ne_bytes(*bytes) == address)?;
        let flags = u16::from_ne_bytes(bytes_at(page, page::FLAGS)?);
        let mut offset = if flags & page::HAS_LONG_HEADER == 0 { page::SHORT_HEADER } else { page::LONG_HEADER };
        // Without this flag, an unfinished record was cut short by a crash, and the log goes on without it.
        if flags & page::CONTINUES_RECORD != 0 {
            let remaining = length_at(page, page::REMAINING_LENGTH)?;
            self.unfinished = Some(Record { head: unfinished.and_then(|record| record.head), remaining });
        }
        while offset < page.len() {
            let new = || length_at(page, offset).filter(|length| *length >= record::HEADER);
            let mut record =
                self.unfinished.take().or_else(|| Some(Record { head: Some(Vec::new()), remaining: new()? }))?;
            let part = &page[offset..page.len().min(offset.saturating_add(record.remaining))];
            if let Some(head) = &mut record.head {
                head.extend(part.iter().take(record::HEAD - head.len()));
            }
            record.remaining -= part.len();
            offset = (offset + part.len()).next_multiple_of(record::ALIGNMENT);
            if record.remaining > 0 {
                self.unfinished = Some(record);
            } else if let Some(time) = record.head.as_deref().and_then(commit_time) {
                commits.push(Commit { end: address + offset as u64, time });
            }
        }
        Some(())
    }
}

fn commit_time(head: &[u8]) -> Option<Timestamp> {
    head.get(record::RESOURCE_MANAGER).filter(|manager| **manager == record::TRANSACTION_MANAGER)?;
    let within_data = match head.get(record::INFO)? & record::OPERATION_MASK {
        record::COMMIT | record::COMMIT_PREPARED | record::ABORT_PREPARED => 0,
        record::PREPARE => record::PREPARED_AT,
        _ => return None,
    };
    // Each further header is an id and a number, and the last gives the length of the data.
    let mut offset = record::HEADER;
    let data = loop {
        match *head.get(offset)? {
            record::ORIGIN => offset += 1 + size_of::<u16>(),
            record::TOP_LEVEL_XID => offset += 1 + size_of::<u32>(),
            record::SHORT_DATA => break offset + 1 + size_of::<u8>(),
            record::LONG_DATA => break offset + 1 + size_of::<u32>(),
            _ => return None,
        }
    };
    let microseconds = i64::from_ne_bytes(bytes_at(head, data + within_data)?);
    Timestamp::from_microsecond(microseconds.checked_add(EPOCH)?).ok()
}

fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn length_at(bytes: &[u8], offset: usize) -> Option<usize> {
    u32::from_ne_bytes(bytes_at(bytes, offset)?).try_into().ok()
}
