//! The objects of a journal. Their names say all that it takes to plan a restore.

use std::fmt;
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Below a branch.
pub const DIRECTORY: &str = "journal";
const LATE: &str = "-late";

/// A place in the sequence of an engine's changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Valkey's replication id, or etcd's cluster id, in hex.
    pub history: String,
    /// Valkey's replication offset, or etcd's revision.
    pub offset: u64,
}

/// The name of a run's directory. Names sort by age.
#[derive(Clone, Debug, PartialEq)]
pub struct RunName {
    pub term: u64,
    pub began_at: Timestamp,
    pub history: String,
    /// Where its history has left an earlier one.
    pub fork: Option<Position>,
}

impl fmt::Display for RunName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:010}-{:015}-{}", self.term, self.began_at.as_millisecond(), self.history)?;
        self.fork.iter().try_for_each(|fork| write!(formatter, "-{}-{}", fork.history, fork.offset))
    }
}

fn time(milliseconds: &str) -> Option<Timestamp> {
    Timestamp::from_millisecond(milliseconds.parse().ok()?).ok()
}

impl RunName {
    pub fn parse(name: &str) -> Option<Self> {
        let words: Vec<&str> = name.split('-').collect();
        let [term, began_at, history, fork @ ..] = &words[..] else { return None };
        let fork = match fork {
            [] => None,
            [history, offset] => Some(Position { history: (*history).into(), offset: offset.parse().ok()? }),
            _ => return None,
        };
        Some(Self { term: term.parse().ok()?, began_at: time(began_at)?, history: (*history).into(), fork })
    }
}

/// An object of [`Entry`]s. An empty one is a heartbeat.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub range: Range<u64>,
    /// Every change up to this time lies before its end.
    pub until: Timestamp,
    /// Whether its changes were read some time after they were made, so that their own times are unknown.
    pub is_late: bool,
}

impl Chunk {
    /// Without the suffix of its encoding.
    pub fn name(&self) -> String {
        let (Range { start, end }, late) = (&self.range, if self.is_late { LATE } else { "" });
        format!("{start:020}-{end:020}-{}{late}", self.until.as_millisecond())
    }

    pub fn parse(file: &str) -> Option<Self> {
        let name = file.split('.').next()?;
        let words: Vec<&str> = name.strip_suffix(LATE).unwrap_or(name).split('-').collect();
        let [start, end, until] = words[..] else { return None };
        let range = start.parse().ok()?..end.parse().ok()?;
        (range.start <= range.end).then_some(Self { range, until: time(until)?, is_late: name.ends_with(LATE) })
    }
}

/// Changes that the agent has read at one time: bytes of Valkey's replication stream, or one revision of etcd.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub range: Range<u64>,
    pub time: Timestamp,
    pub content: Bytes,
}

impl Entry {
    pub fn append_to(&self, chunk: &mut Vec<u8>) {
        chunk.put_u64(self.range.end - self.range.start);
        chunk.put_i64(self.time.as_millisecond());
        chunk.put_u64(self.content.len() as u64);
        chunk.put_slice(&self.content);
    }

    /// `None` unless the entries in `chunk` make up exactly `range`.
    pub fn parse_all(mut chunk: Bytes, range: &Range<u64>) -> Option<Vec<Self>> {
        let (mut entries, mut start) = (Vec::new(), range.start);
        while chunk.has_remaining() {
            let end = start.checked_add(chunk.try_get_u64().ok()?)?;
            let time = Timestamp::from_millisecond(chunk.try_get_i64().ok()?).ok()?;
            let length = usize::try_from(chunk.try_get_u64().ok()?).ok().filter(|length| *length <= chunk.len())?;
            entries.push(Self { range: start..end, time, content: chunk.split_to(length) });
            start = end;
        }
        (start == range.end).then_some(entries)
    }

    /// Its part within `range`. Only Valkey's entries span several positions, one for each byte.
    pub fn within(self, range: &Range<u64>) -> Option<Self> {
        let shared = self.range.start.max(range.start)..self.range.end.min(range.end);
        if shared.is_empty() || shared == self.range {
            return (!shared.is_empty()).then_some(self);
        }
        let [from, to] = [shared.start, shared.end].map(|position| (position - self.range.start) as usize);
        let content = self.content.slice_ref(self.content.get(from..to)?);
        Some(Self { range: shared, content, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_and_chunks_read_back_from_their_names_and_a_strangers_object_is_neither() {
        let time = Timestamp::from_millisecond(1_798_000_000_123).unwrap();
        for fork in [None, Some(Position { history: "0a".into(), offset: 7 })] {
            let chunk = Chunk { range: 7..9, until: time, is_late: fork.is_some() };
            let run = RunName { term: 3, began_at: time, history: "1b".into(), fork };
            assert_eq!(RunName::parse(&run.to_string()), Some(run));
            assert_eq!(Chunk::parse(&(chunk.name() + ".zst.age")), Some(chunk));
        }
        for name in ["", "notes.txt", "9-x-1", "1-2-3-4"] {
            assert_eq!((RunName::parse(name), Chunk::parse(name)), (None, None), "{name}");
        }
    }

    #[test]
    fn a_chunk_that_was_cut_short_has_no_entries() {
        let (entry, mut chunk) = (Entry { range: 5..8, time: Timestamp::UNIX_EPOCH, content: "abc".into() }, vec![]);
        entry.append_to(&mut chunk);
        assert!((0..chunk.len()).all(|length| Entry::parse_all(chunk[..length].to_vec().into(), &(5..8)).is_none()));
        assert_eq!(Entry::parse_all(chunk.into(), &(5..8)), Some(vec![entry.clone()]));
        assert_eq!(entry.within(&(6..99)).unwrap().content, "bc");
    }
}
