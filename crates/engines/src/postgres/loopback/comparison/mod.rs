//! Test support: whether two PostgreSQL servers behave alike, as far as an application can tell.

mod describe;
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Deserialize;

/// PostgreSQL logs a sequence this many values ahead, and whoever replays that log goes on from there.
const LOGGED_AHEAD: i128 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// What the superuser reads from tables, views, functions and large objects.
    Rows,
    /// Definitions, owners, grants and comments.
    Catalog,
    /// Whether a role can log in, and what it reads.
    Visibility,
    /// What a role may do.
    Rights,
    /// What a role may do to objects that are made afterwards.
    LaterRights,
    Settings,
    SortOrder,
    TextSearch,
    Sequences,
}

/// All that one database showed at one moment.
#[derive(Clone, Default)]
pub struct Description(BTreeMap<(Kind, String), Fact>);

#[derive(Clone, Debug, PartialEq)]
enum Fact {
    Text(String),
    /// Sorted, and as JSON. A split divides the rows that are `of_tenants`, and copies the others.
    Rows {
        rows: Vec<String>,
        of_tenants: bool,
    },
    Sequence(Sequence),
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Sequence {
    next: i128,
    increment: i128,
    limits: String,
}

pub struct Difference {
    pub kind: Kind,
    /// Such as `table public.people`, or `public.people as analyst`.
    pub subject: String,
    pub detail: String,
}

impl Description {
    /// Every way in which `after` is unlike this.
    pub fn differences(&self, after: &Self) -> Vec<Difference> {
        let keys: BTreeSet<_> = self.0.keys().chain(after.0.keys()).collect();
        let difference = |key @ (kind, subject): &(Kind, String)| {
            let detail = match (self.0.get(key), after.0.get(key)) {
                (Some(before), Some(after)) => before.change_to(after)?,
                (Some(before), None) => format!("is gone, and was {before}"),
                (None, after) => format!("is new: {}", after?),
            };
            Some(Difference { kind: *kind, subject: subject.clone(), detail })
        };
        keys.into_iter().filter_map(difference).collect()
    }

    #[track_caller]
    pub fn assert_same(&self, after: &Self) {
        self.assert_same_except(after, |_| false);
    }

    /// For an operation that is meant to change something.
    #[track_caller]
    pub fn assert_same_except(&self, after: &Self, is_meant: impl Fn(&Difference) -> bool) {
        let differences = self.differences(after);
        let lines: Vec<String> = differences.iter().filter(|found| !is_meant(found)).map(ToString::to_string).collect();
        assert!(lines.is_empty(), "{} differences:\n{}", lines.len(), lines.join("\n"));
    }

    /// The shards as one database. The rows of `tenants`, and of all that has a column `tenant_id`, are added up.
    /// On anything else the shards have to agree, or the sum differs from every description.
    pub fn sum(shards: &[Self]) -> Self {
        let keys: BTreeSet<_> = shards.iter().flat_map(|shard| shard.0.keys()).collect();
        let facts = keys.into_iter().filter_map(|key| {
            let facts = shards.iter().map(|shard| shard.0.get(key).cloned().unwrap_or(Fact::Text("absent".into())));
            Some((key.clone(), facts.reduce(Fact::add)?))
        });
        Self(facts.collect())
    }
}

impl Fact {
    fn add(self, other: Self) -> Self {
        match (self, other) {
            (Self::Rows { mut rows, of_tenants: true }, Self::Rows { rows: more, .. }) => {
                rows.extend(more);
                rows.sort();
                Self::Rows { rows, of_tenants: true }
            }
            (one, other) if one == other => one,
            (one, other) => Self::Text(format!("{one} on one shard, and {other} on another")),
        }
    }

    fn change_to(&self, after: &Self) -> Option<String> {
        match (self, after) {
            _ if self == after => None,
            (Self::Sequence(before), Self::Sequence(after)) if before.goes_on_as(after) => None,
            (Self::Rows { rows: before, .. }, Self::Rows { rows: after, .. }) => Some(format!(
                "lost {}, and gained {}",
                summary(&surplus(before, after)),
                summary(&surplus(after, before))
            )),
            _ => Some(format!("was {self}, and is {after}")),
        }
    }
}

impl Sequence {
    fn goes_on_as(&self, after: &Self) -> bool {
        let is_near = (0..=LOGGED_AHEAD).any(|skipped| after.next == self.next + skipped * self.increment);
        is_near && self.limits == after.limits
    }
}

/// The rows that `others` lacks, or has fewer times. Both are sorted.
fn surplus(rows: &[String], others: &[String]) -> Vec<String> {
    let mut others = others.iter().peekable();
    let is_unmatched = |row: &&String| {
        while others.next_if(|other| other < row).is_some() {}
        others.next_if_eq(row).is_none()
    };
    rows.iter().filter(is_unmatched).cloned().collect()
}

fn summary(rows: &[String]) -> String {
    rows.first().map_or("no rows".into(), |row| format!("{} rows, such as {row:.200}", rows.len()))
}

impl fmt::Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => write!(f, "`{text}`"),
            Self::Rows { rows, .. } => f.write_str(&summary(rows)),
            Self::Sequence(Sequence { next, increment, limits }) => write!(f, "at {next}, by {increment}, {limits}"),
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {} {}", self.kind, self.subject, self.detail)
    }
}
