//! The columns that a sequence's values end up in. The narrowest of them limits what a child may be given.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::{Oid, Schema, Table};

/// A sequence this far along may well outgrow an `integer`, so a guess at a polymorphic column does not confine it.
const BUSY: i128 = 1 << 24;

type ColumnId<'a> = (Oid, &'a str);

#[derive(Clone)]
pub struct Destination {
    pub table: String,
    pub column: String,
    pub largest: Option<i64>,
    pub used_by: Vec<String>,
}

pub struct Destinations<'a> {
    schema: &'a Schema,
    filled: BTreeMap<Oid, Vec<ColumnId<'a>>>,
    referred_to_by: BTreeMap<ColumnId<'a>, Vec<ColumnId<'a>>>,
    guesses: Guesses<'a>,
}

/// `integer` columns that look like ids, and have neither a sequence nor a foreign key to say whose they are.
#[derive(Default)]
struct Guesses<'a> {
    /// A primary key, which an ORM may fill from any sequence that no column names.
    primary: Option<ColumnId<'a>>,
    /// A column that holds ids of any table, such as Django's `object_id`, or Rails' `item_id` beside an `item_type`.
    polymorphic: Option<ColumnId<'a>>,
    /// Columns such as `user_id`, keyed by the names that the table they refer to may have.
    by_table: BTreeMap<String, Vec<ColumnId<'a>>>,
}

impl<'a> Destinations<'a> {
    pub fn of(schema: &'a Schema) -> Self {
        let mut found =
            Self { schema, filled: BTreeMap::new(), referred_to_by: BTreeMap::new(), guesses: Guesses::default() };
        let mut referring = BTreeSet::new();
        for (key, pair) in schema.foreign_keys.iter().flat_map(|key| key.pairs.iter().map(move |pair| (key, pair))) {
            found.referred_to_by.entry((key.to, &pair.to)).or_default().push((key.from, &pair.from));
            referring.insert((key.from, pair.from.as_str()));
        }
        for table in schema.tables.values().filter(|table| !table.is_extensions) {
            for (name, column) in table.columns.iter().filter(|(_, column)| !column.is_inherited) {
                let id = (table.oid, name.as_str());
                column.sequences.iter().for_each(|sequence| found.filled.entry(*sequence).or_default().push(id));
                if column.largest == Some(i32::MAX.into()) && column.sequences.is_empty() && !referring.contains(&id) {
                    found.guesses.add(table, id, column.is_primary);
                }
            }
        }
        found
    }

    /// Without `next`, the sequence's next value, nothing is guessed.
    pub fn find(&self, sequence: Oid, next: Option<i128>) -> Vec<Destination> {
        let mut open = self.filled.get(&sequence).cloned().unwrap_or_default();
        if let Some(next) = next.filter(|next| *next <= i32::MAX.into()) {
            let tables: Vec<&Table> = open.iter().filter_map(|(oid, _)| self.schema.tables.get(oid)).collect();
            open.extend(self.guesses.primary.filter(|_| tables.is_empty()));
            open.extend(self.guesses.polymorphic.filter(|_| next < BUSY));
            open.extend(tables.into_iter().flat_map(|table| self.guesses.named_after(table)));
        }
        let mut reached = BTreeSet::new();
        while let Some(id) = open.pop() {
            if reached.insert(id) {
                open.extend(self.referred_to_by.get(&id).into_iter().flatten());
            }
        }
        reached.into_iter().filter_map(|id| self.describe(id)).collect()
    }

    fn describe(&self, (oid, name): ColumnId) -> Option<Destination> {
        let table = self.schema.tables.get(&oid)?;
        let it = table.columns.get(name).filter(|column| !column.is_inherited)?;
        let (table, column) = (table.name.clone(), it.sql_name.clone());
        Some(Destination { table, column, largest: it.largest, used_by: it.used_by.clone() })
    }
}

impl<'a> Guesses<'a> {
    fn add(&mut self, table: &Table, id @ (_, name): ColumnId<'a>, is_primary: bool) {
        if is_primary {
            self.primary.get_or_insert(id);
        }
        let Some(stem) = name.strip_suffix("_id").or(name.strip_suffix("Id")) else { return };
        if stem == "object" || table.columns.contains_key(&format!("{stem}_type")) {
            self.polymorphic.get_or_insert(id);
        }
        let stem = stem.to_lowercase();
        for name in [format!("{stem}s"), format!("{stem}es"), format!("{}ies", stem.trim_end_matches('y')), stem] {
            self.by_table.entry(name).or_default().push(id);
        }
    }

    /// A table's name may begin with its application's, as `auth_user` does.
    fn named_after(&self, table: &Table) -> Vec<ColumnId<'a>> {
        let name = table.bare_name.to_lowercase();
        let endings = std::iter::successors(Some(name.as_str()), |rest| Some(rest.split_once('_')?.1));
        endings.filter_map(|ending| self.by_table.get(ending)).flatten().copied().collect()
    }
}
