//! Compares the shards' copies of whole tables.

use std::collections::BTreeMap;
use std::fmt;

use protocol::split_preview::SplitPreview;
use serde::Serialize;

use crate::cli::output::plain;

/// For each whole table, by its database and name, each shard's checksum.
#[derive(Default)]
pub struct Checksums(BTreeMap<(String, String), BTreeMap<String, u64>>);

/// A whole table whose copies were not seen to agree.
#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Difference {
    database: String,
    table: String,
    /// The shards, with those together that have the same rows. One that lacks the table is left out.
    shards: Vec<Vec<String>>,
    /// The shards are read one after another, so a write in between looks like a difference.
    is_changing: bool,
}

impl Checksums {
    pub fn of(previews: &[(String, SplitPreview)]) -> Self {
        let mut all = Self::default();
        for (shard, preview) in previews {
            for table in &preview.tables {
                let Some(checksum) = table.checksum else { continue };
                all.0.entry((table.database.clone(), table.name.clone())).or_default().insert(shard.clone(), checksum);
            }
        }
        all
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The tables whose copies differ on any of `shards` shards, both here and in the `earlier` reading.
    pub fn differences(&self, earlier: &Self, shards: usize) -> Vec<Difference> {
        let group = |checksums: &BTreeMap<String, u64>| {
            let mut groups = BTreeMap::<u64, Vec<String>>::new();
            checksums.iter().for_each(|(shard, checksum)| groups.entry(*checksum).or_default().push(shard.clone()));
            let mut groups = Vec::from_iter(groups.into_values());
            groups.sort();
            groups
        };
        let agree = |checksums: &BTreeMap<String, u64>| checksums.len() == shards && group(checksums).len() == 1;
        let differing = self.0.iter().filter(|(id, now)| !agree(now) && !earlier.0.get(*id).is_some_and(agree));
        let describe = |(id, now): (&(String, String), _)| Difference {
            database: id.0.clone(),
            table: id.1.clone(),
            shards: group(now),
            is_changing: earlier.0.get(id) != Some(now),
        };
        differing.map(describe).collect()
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let copies = plain(&format!("The copies of {} in database {}", self.table, self.database));
        let groups = Vec::from_iter(self.shards.iter().map(|shards| shards.join(", ")));
        let fix = "Make them equal with kubectl shardwright connect SHARD";
        match &groups[..] {
            _ if self.is_changing => write!(out, "{copies} were being written, and could not be compared."),
            [only] => write!(out, "{copies} differ: the table is only on {only}. {fix}."),
            _ => write!(out, "{copies} differ between {}. {fix}.", groups.join(" and ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(earlier: &[u64], later: &[u64]) -> String {
        let reading = |checksums: &[u64]| {
            let shards = ["a", "b", "c"].map(String::from).into_iter().zip(checksums.iter().copied());
            Checksums([(("app".into(), "plans".into()), shards.collect())].into())
        };
        reading(later).differences(&reading(earlier), 3).iter().map(Difference::to_string).collect()
    }

    #[test]
    fn copies_are_said_to_differ_only_if_no_write_can_explain_it() {
        assert!(verdict(&[1, 2, 1], &[1, 2, 1]).contains("differ between a, c and b."));
        assert!(verdict(&[1, 1], &[1, 1]).contains("only on a, b."));
        assert!(verdict(&[1, 2, 2], &[2, 2, 3]).contains("being written"));
        assert_eq!(verdict(&[1, 2, 2], &[2, 2, 2]) + &verdict(&[1, 1, 1], &[1, 1, 2]), "");
    }
}
