//! The objects in a store, which `docs/backup-format.md` describes. Fields may be added, but never changed.

pub mod journal;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use protocol::{Completions, Dataset, is_default};
use serde::{Deserialize, Serialize};

/// The first component of every path below the store's URL.
pub const VERSION: &str = "v1";
/// Below a branch. An agent of version 0.1.0 would take these backups for full ones, and does not look here.
pub const INCREMENTAL: &str = "incremental";
/// How often an idle leader stores an empty [`PartialSegment`]. No moment after the last one stored can be restored.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);

/// Describes a backup. It is written last, so a backup without one does not exist.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub name: String,
    pub engine: String,
    /// The major and minor version of the engine that wrote it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: Option<[u32; 2]>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dataset: Option<Dataset>,
    pub tablet: String,
    pub started_at: Timestamp,
    pub finished_at: Timestamp,
    #[serde(flatten)]
    pub stream: Stream,
    /// The log that the backup needs to become consistent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub log: Option<NeededLog>,
    /// A snapshot has all of the journal up to here.
    #[serde(default, skip_serializing_if = "is_default")]
    pub journal: Option<journal::Position>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub completed: Completions,
    /// The backup that an incremental one builds on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub base: Option<String>,
    /// Set if the backup has an [`Index`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub size_of_files: Option<u64>,
}

impl Manifest {
    /// Whether the moments after it can be restored too.
    pub fn is_continuous(&self) -> bool {
        self.log.is_some() || self.journal.is_some()
    }

    /// What it takes when it is restored.
    pub fn size(&self) -> u64 {
        self.size_of_files.unwrap_or(self.stream.size)
    }
}

/// All that a data directory had, by path.
pub type Index = BTreeMap<String, Item>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Item {
    Directory,
    Link(String),
    /// What its extents leave out is as in the backup's base.
    File {
        size: u64,
        extents: Vec<Extent>,
    },
}

/// Bytes of a file: their offset in it, their length, the number of the part that has them, and their offset in that.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent(pub u64, pub u64, pub u64, pub u64);

impl Item {
    pub fn size(&self) -> u64 {
        if let Self::File { size, .. } = self { *size } else { 0 }
    }
}

/// What an engine wrote, cut into parts that are each compressed, and perhaps encrypted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stream {
    /// Below the branch's `data/`.
    pub directory: String,
    pub parts: u64,
    pub size: u64,
    pub stored_size: u64,
    /// The checksum of the stored parts, concatenated.
    pub sha256: String,
    /// The age recipient that it is encrypted to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub recipient: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NeededLog {
    /// The stream that was being written when the backup ended.
    #[serde(rename = "run")]
    pub stream: String,
    #[serde(flatten)]
    pub range: Range<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    pub at: Timestamp,
    pub error: Option<String>,
}

/// Describes an unbroken stretch of log that one leader has archived. It is written before any of that log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StreamHeader {
    pub term: u64,
    /// Where it begins, which is at the start of a segment.
    pub from: u64,
    /// The stream that has the log before `from`. `None` for the first stream, or after a gap.
    pub parent: Option<Parent>,
    #[serde(flatten)]
    pub layout: super::wal::Layout,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parent {
    #[serde(rename = "run")]
    pub stream: String,
    /// Where the two histories part, if a change of leader lies between them.
    pub fork: Option<u64>,
}

/// A range of bytes in one WAL segment. All of these fields are encoded in its object's name.
///
/// An empty partial segment is a heartbeat: it says that the log still ended there at `written_at`.
#[derive(Clone, Debug, PartialEq)]
pub struct PartialSegment {
    pub segment: String,
    /// Within the segment.
    pub bytes: Range<u64>,
    /// When the segment had last been written to.
    pub written_at: Timestamp,
}

impl PartialSegment {
    /// Below the stream's directory, without the suffix of its encoding.
    pub fn name(&self) -> String {
        let Range { start, end } = self.bytes;
        format!("{}/{start:010}-{end:010}-{}", self.segment, self.written_at.as_millisecond())
    }

    pub fn parse(segment: &str, file: &str) -> Option<Self> {
        let mut numbers = file.split('.').next()?.split('-').map(str::parse::<u32>);
        let bytes = numbers.next()?.ok()?.into()..numbers.next()?.ok()?.into();
        let millisecond = file.split(['-', '.']).nth(2)?.parse().ok()?;
        let written_at = Timestamp::from_millisecond(millisecond).ok()?;
        (bytes.start <= bytes.end).then(|| Self { segment: segment.into(), bytes, written_at })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_reads_back_from_its_name_and_a_strangers_object_is_none() {
        let written_at = Timestamp::from_millisecond(1_798_000_000_123).unwrap();
        let partial = PartialSegment { segment: "000000010000000000000002".into(), bytes: 0..8192, written_at };
        assert_eq!(partial.name(), "000000010000000000000002/0000000000-0000008192-1798000000123");
        assert_eq!(
            PartialSegment::parse(&partial.segment, "0000000000-0000008192-1798000000123.zst.age"),
            Some(partial)
        );
        for file in ["", "notes.txt", "9-1-1.zst", "0-1.zst", "0-99999999999999999999-1.zst"] {
            assert_eq!(PartialSegment::parse("a", file), None, "{file}");
        }
    }
}
