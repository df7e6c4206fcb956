//! Unique and exclusion constraints, which each shard can enforce only among its own rows.

use std::collections::{BTreeMap, BTreeSet};

use agent::Result;
use protocol::Sharding;
use protocol::split_preview::Blocker;
use serde::Deserialize;

use super::catalog::{Database, ForeignKey, Oid, Schema, Table};
use super::references::Key;

#[derive(Deserialize)]
pub struct Index {
    oid: Oid,
    name: String,
    table: Oid,
    /// The columns in which two rows have to be equal in order to conflict.
    equal_columns: Vec<String>,
    nulls_are_equal: bool,
}

pub async fn indexes(database: &Database) -> Result<Vec<Index>> {
    database.session.json(include_str!("sql/unique_indexes.sql")).await
}

/// Every way in which `sharding.uniquePerShard` may name one of `indexes`.
pub fn spellings(schema: &Schema, indexes: &[Index]) -> BTreeSet<String> {
    indexes.iter().filter_map(|index| Some(schema.tables.get(&index.table)?.spellings(&index.name))).flatten().collect()
}

pub fn unknown_names(sharding: &Sharding, known: &BTreeSet<String>) -> Vec<Blocker> {
    let unknown = sharding.unique_per_shard.iter().filter(|name| !known.contains(*name));
    let message = |name| format!("sharding.uniquePerShard: there is no constraint or index {name}; correct the name");
    unknown.map(message).map(Blocker::new).collect()
}

/// The constraints that two shards could each satisfy while their rows conflict.
pub fn blockers(schema: &Schema, keys: &BTreeMap<Oid, Key>, indexes: &[Index], sharding: &Sharding) -> Vec<Blocker> {
    let of_split_table = |index: &Index| Some((schema.tables.get(&index.table)?, keys.get(&index.table)?.column));
    let mut open: Vec<_> = indexes.iter().filter_map(|index| Some((index, of_split_table(index)?))).collect();
    let mut references = BTreeMap::<Oid, Vec<&ForeignKey>>::new();
    schema.foreign_keys.iter().for_each(|key| references.entry(key.from).or_default().push(key));

    // Each index that is found to hold across shards may prove others that refer to it.
    let mut global = BTreeSet::new();
    loop {
        let known = global.len();
        open.retain(|(index, (table, key))| {
            let mut references = references.get(&table.oid).into_iter().flatten();
            let holds = index.holds_by_itself(table, key) || references.any(|it| index.follows(it, &global));
            global.extend(holds.then_some(index.oid));
            !holds
        });
        if global.len() == known {
            break;
        }
    }
    open.retain(|(index, (table, _))| {
        !table.spellings(&index.name).iter().any(|it| sharding.unique_per_shard.contains(it))
    });
    open.into_iter().map(|(index, (table, key))| index.blocker(table, key, schema)).collect()
}

impl Index {
    /// Whether rows that conflict have one key, or have a value that no two shards give out.
    fn holds_by_itself(&self, table: &Table, key: &str) -> bool {
        self.equal_columns.iter().any(|name| {
            let is_generated = table.columns.get(name).is_some_and(|it| it.is_random || !it.sequences.is_empty());
            is_generated || name == key
        })
    }

    /// Whether rows that conflict refer to the same row, which only one shard has.
    fn follows(&self, key: &ForeignKey, global: &BTreeSet<Oid>) -> bool {
        let covers = key.pairs.iter().all(|pair| self.equal_columns.contains(&pair.from));
        covers && key.is_valid && !self.nulls_are_equal && global.contains(&key.index)
    }

    fn blocker(&self, table: &Table, key: &str, schema: &Schema) -> Blocker {
        // With a key that is unique itself, the constraint would allow anything. And a foreign key needs it as it is.
        let can_take_key = !table.key_column().is_some_and(|key| key.is_primary)
            && schema.foreign_keys.iter().all(|reference| reference.index != self.oid);
        let otherwise = if can_take_key { format!("add {key} to it, or ") } else { String::new() };
        Blocker::new(format!(
            "constraint {} of {} would hold only within each shard; {otherwise}accept that by listing it in \
             sharding.uniquePerShard",
            self.name, table.name
        ))
    }
}
