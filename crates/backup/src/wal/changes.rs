//! Which blocks a stretch of PostgreSQL's log has changed, and so what an incremental backup has to copy.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::records::{Record, Relation, Scanner, relation_at, word_at};

/// How much of the next segment may hold the headers of a segment's last record: a page of the largest size.
pub const LOOKAHEAD: u64 = 64 << 10;

const STORAGE_MANAGER: u8 = 2;
const CREATE: u8 = 0x10;
const TRUNCATE: u8 = 0x20;
const DATABASE_MANAGER: u8 = 4;
const COPY_FILES: u8 = 0x00;
const MAIN_FORK: u8 = 0;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    #[serde(serialize_with = "to_pairs", deserialize_with = "from_pairs")]
    relations: BTreeMap<Relation, Blocks>,
    /// Those that were made, moved or dropped, which may be done without logging their blocks.
    databases: BTreeSet<u32>,
    /// The tablespace and the database of each directory that replay copies.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub copied: BTreeSet<[u32; 2]>,
}

/// The keys of a JSON object cannot be lists.
fn to_pairs<S: Serializer>(relations: &BTreeMap<Relation, Blocks>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(relations)
}

fn from_pairs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<Relation, Blocks>, D::Error> {
    Vec::deserialize(deserializer).map(BTreeMap::from_iter)
}

/// Of a relation's main fork.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Blocks {
    changed: BTreeSet<u32>,
    /// The least length that it has had, if it was made or truncated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    from: Option<u32>,
}

impl Blocks {
    fn truncate(&mut self, length: Option<u32>) {
        self.from = self.from.into_iter().chain(length).min();
    }
}

/// One of a relation's files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RelationFile {
    pub relation: Relation,
    pub is_main_fork: bool,
    pub first_block: u32,
}

impl Changes {
    /// Those of the records that begin in `range`, which begins a segment, as `log` does. `None` if `log` ends within
    /// the headers of one, or if one cannot be read.
    pub fn of(log: &[u8], range: Range<u64>, major: u32) -> Option<Self> {
        let (mut changes, mut scanner, mut is_whole) = (Self::default(), Scanner::default(), true);
        scanner.scan(range.start, log, |it| is_whole &= it.start >= range.end || changes.note(&it, major).is_some());
        if let Some(last) = scanner.unfinished().filter(|last| last.start < range.end) {
            is_whole &= last.end > last.start && changes.note(&last, major).is_some();
        }
        is_whole.then_some(changes)
    }

    fn note(&mut self, record: &Record, major: u32) -> Option<()> {
        let data = record.read(major, |relation, fork, block| {
            self.relations.entry(relation).or_default().changed.extend((fork == MAIN_FORK).then_some(block));
        })?;
        match record.kind()? {
            (STORAGE_MANAGER, CREATE) => {
                let length = (word_at(data, 12)? == u32::from(MAIN_FORK)).then_some(0);
                self.relations.entry(relation_at(data, 0)?).or_default().truncate(length);
            }
            (STORAGE_MANAGER, TRUNCATE) => {
                self.relations.entry(relation_at(data, 4)?).or_default().truncate(word_at(data, 0));
            }
            (STORAGE_MANAGER, _) => return None,
            (DATABASE_MANAGER, kind) => {
                self.databases.insert(word_at(data, 0)?);
                if kind == COPY_FILES {
                    self.copied.insert([word_at(data, 12)?, word_at(data, 8)?]);
                }
            }
            _ => {}
        }
        Some(())
    }

    pub fn add(&mut self, other: Self) {
        self.databases.extend(other.databases);
        self.copied.extend(other.copied);
        for (relation, Blocks { changed, from }) in other.relations {
            let own = self.relations.entry(relation).or_default();
            own.changed.extend(changed);
            own.truncate(from);
        }
    }

    /// The blocks of a file that have to be copied, counted from its start. It has `now` of them, and had `before`.
    pub fn blocks_to_copy(&self, file: &RelationFile, before: u32, now: u32) -> Vec<Range<u32>> {
        let (first, own) = (file.first_block, self.relations.get(&file.relation));
        // The log does not name the blocks of the small forks that change with the main one.
        let is_whole = self.databases.contains(&file.relation[1]) || (own.is_some() && !file.is_main_fork);
        let truncated_to = own.and_then(|own| own.from).map_or(u32::MAX, |from| from.saturating_sub(first));
        let kept = if is_whole { 0 } else { before.min(now).min(truncated_to) };
        let changed = own.iter().flat_map(|own| own.changed.range(first..first.saturating_add(kept)));
        let mut ranges: Vec<Range<u32>> = Vec::new();
        for next in changed.map(|block| block - first..block - first + 1).chain((kept < now).then_some(kept..now)) {
            match ranges.last_mut() {
                Some(last) if last.end == next.start => last.end = next.end,
                _ => ranges.push(next),
            }
        }
        ranges
    }
}
