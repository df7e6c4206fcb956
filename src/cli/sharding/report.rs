//! The leaders' answers as one, for people and as data.

use std::collections::BTreeMap;

use protocol::split_preview::{Blocker, Size, SplitPreview, TablePreview};
use protocol::{KeyRange, bytes};
use serde::Serialize;

use super::copies::Difference;
use crate::cli::output::{plain, table};

#[derive(Serialize)]
pub struct Report {
    group: String,
    /// All that each range would get.
    ranges: BTreeMap<KeyRange, Size>,
    tables: Vec<TablePreview>,
    blockers: Vec<ShardsBlocker>,
    /// `None` if there are no copies of whole tables to compare.
    #[serde(skip_serializing_if = "Option::is_none")]
    differences: Option<Vec<Difference>>,
}

#[derive(Serialize)]
struct ShardsBlocker {
    shards: Vec<String>,
    #[serde(flatten)]
    blocker: Blocker,
}

impl Report {
    /// `previews` has each shard's, with its name.
    pub fn new(group: &str, previews: Vec<(String, SplitPreview)>, differences: Option<Vec<Difference>>) -> Self {
        let (mut ranges, mut tables) = (BTreeMap::<KeyRange, Size>::new(), BTreeMap::<_, TablePreview>::new());
        let mut blockers = Vec::<ShardsBlocker>::new();
        for (shard, preview) in previews {
            for mut table in preview.tables {
                table.sizes.iter().for_each(|(range, size)| *ranges.entry(range.clone()).or_default() += *size);
                let mut sizes = std::mem::take(&mut table.sizes);
                table.checksum = None;
                let id = (table.database.clone(), table.key.is_none(), table.name.clone());
                tables.entry(id).or_insert(table).sizes.append(&mut sizes);
            }
            for blocker in preview.blockers {
                match blockers.iter_mut().find(|known| known.blocker == blocker) {
                    Some(known) => known.shards.push(shard.clone()),
                    None => blockers.push(ShardsBlocker { shards: vec![shard.clone()], blocker }),
                }
            }
        }
        Self { group: group.into(), ranges, tables: tables.into_values().collect(), blockers, differences }
    }

    pub fn text(&self) -> String {
        let mut tables = vec![["DATABASE", "TABLE", "SPLIT BY", "RANGE", "ROWS", "SIZE"].map(String::from)];
        tables.extend(self.tables.iter().flat_map(rows_of));
        let mut ranges = vec![["RANGE", "ROWS", "SIZE"].map(String::from)];
        ranges.extend(self.ranges.iter().map(|(range, it)| [range.to_string(), it.rows.to_string(), bytes(it.bytes)]));
        format!("{}\n{}\n{}{}", table(&tables, false), table(&ranges, false), self.copies(), self.verdict())
    }

    fn copies(&self) -> String {
        match self.differences.as_deref() {
            Some([]) => "The copies of the whole tables agree.\n".into(),
            differences => differences.into_iter().flatten().map(|difference| format!("{difference}\n")).collect(),
        }
    }

    fn verdict(&self) -> String {
        if self.blockers.is_empty() {
            return format!("Nothing would hold a split of {}.\n", self.group);
        }
        let entry = |ShardsBlocker { shards, blocker }: &ShardsBlocker| {
            let lines: Vec<String> = blocker.to_string().lines().map(plain).collect();
            format!("\n- On {}, {}\n", shards.join(" and "), lines.join("\n"))
        };
        let how = "Run any SQL with kubectl shardwright connect SHARD --admin";
        format!("These would hold a split of {}. {how}.\n", self.group)
            + &self.blockers.iter().map(entry).collect::<String>()
    }
}

/// A table that is the same on every shard takes one line.
fn rows_of(table: &TablePreview) -> Vec<[String; 6]> {
    let mut sizes: Vec<(String, Size)> = table.sizes.iter().map(|(range, size)| (range.to_string(), *size)).collect();
    if let (None, [(_, first), rest @ ..]) = (&table.key, &sizes[..])
        && rest.iter().all(|(_, size)| size.rows == first.rows)
    {
        sizes = vec![("each".into(), *first)];
    }
    let key = table.key.as_deref().unwrap_or("(whole)");
    let row = |(range, size): (String, Size)| {
        [table.database.clone(), table.name.clone(), key.into(), range, size.rows.to_string(), bytes(size.bytes)]
    };
    sizes.into_iter().map(row).collect()
}
