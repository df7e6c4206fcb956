//! What a split would do to a shard's data, as found by the leader's inspection.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::key_range::KeyRange;
use crate::split::Sharding;

/// A status message has at most this many bytes of blockers, and the number of those that are left out.
const SUMMARY_LIMIT: usize = 8000;

/// A split to preview.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub sharding: Sharding,
    pub range: KeyRange,
    /// Sorted.
    pub children: Vec<KeyRange>,
}

impl Proposal {
    pub fn new(sharding: Sharding, range: KeyRange, mut children: Vec<KeyRange>) -> Self {
        children.sort();
        Self { sharding, range, children }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SplitPreview {
    pub tables: Vec<TablePreview>,
    pub blockers: Vec<Blocker>,
    /// The room that the data takes on its volume.
    pub bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TablePreview {
    pub database: String,
    pub name: String,
    /// The table's key column. Without one, every shard has the whole table.
    pub key: Option<String>,
    pub sizes: BTreeMap<KeyRange, Size>,
    /// Of a whole table's rows. Equal copies have the same.
    #[serde(default, skip_serializing_if = "is_default")]
    pub checksum: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub rows: u64,
    pub bytes: u64,
}

impl AddAssign for Size {
    fn add_assign(&mut self, other: Self) {
        *self = Self { rows: self.rows.saturating_add(other.rows), bytes: self.bytes.saturating_add(other.bytes) };
    }
}

/// Something that blocks a split.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocker {
    #[serde(default, skip_serializing_if = "is_default")]
    pub database: Option<String>,
    /// What is wrong, and what to do.
    pub message: String,
    /// The SQL that fixes it, for the superuser to run in `database`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub statements: Vec<String>,
}

impl Blocker {
    pub fn new(message: String) -> Self {
        Self { database: None, message, statements: Vec::new() }
    }

    pub fn mended_by(self, statements: impl IntoIterator<Item = String>) -> Self {
        Self { statements: statements.into_iter().collect(), ..self }
    }

    /// The blockers as a status message, one to a line, or `None` if there are none.
    pub fn summarise(blockers: &[Self]) -> Option<String> {
        let mut length = 0;
        let fits = |line: &String| {
            length += line.len();
            length <= SUMMARY_LIMIT
        };
        let mut lines: Vec<String> = blockers.iter().map(Self::to_string).take_while(fits).collect();
        if lines.len() < blockers.len() {
            let more = blockers.len() - lines.len();
            lines.push(format!("{more} more do not fit here; kubectl shardwright sharding lists them all"));
        }
        (!lines.is_empty()).then(|| lines.join("\n"))
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.database.iter().try_for_each(|database| write!(f, "in database {database}: "))?;
        write!(f, "{}{}", self.message, if self.statements.is_empty() { "." } else { ":" })?;
        self.statements.iter().try_for_each(|statement| write!(f, "\n  {statement}"))
    }
}
