//! Problems with tables' sharding keys that the catalog shows.

use protocol::Sharding;
use protocol::split_preview::Blocker;

use super::catalog::{Column, KeyType, Schema, Table, TableKind, before_changing_types};

/// Names in `sharding` that match no table of any database.
pub fn unknown_names(sharding: &Sharding, tables: &[&Table]) -> Vec<Blocker> {
    let is_known = |name: &&String| tables.iter().any(|table| table.spellings(&table.bare_name).contains(name));
    let unknown = sharding.tables.keys().filter(|name| !is_known(name));
    let unknown = unknown.map(|name| format!("sharding.tables: there is no table {name}; correct the name"));
    let is_unused = |column: &&String| !tables.is_empty() && !tables.iter().any(|it| it.columns.contains_key(*column));
    let column = sharding.column.iter().filter(is_unused);
    let column = column.map(|column| format!("sharding.column: no table has a column {column}; correct the name"));
    column.chain(unknown).map(Blocker::new).collect()
}

pub fn blockers(schema: &Schema, sharding: &Sharding) -> Vec<Blocker> {
    let of_tables = schema.tables.values().flat_map(|table| {
        let found = [missing_column(table, sharding), wrong_type(table), stray_descendant(schema, table)];
        found.into_iter().flatten().chain(hooks(table))
    });
    of_tables.chain(several_spellings(schema)).collect()
}

fn missing_column(table: &Table, sharding: &Sharding) -> Option<Blocker> {
    let column = table.spellings(&table.bare_name).iter().find_map(|name| sharding.tables.get(name))?;
    let columns = table.columns.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
    let message = format!("sharding.tables: {} has no column {column}; choose from {columns}", table.name);
    (!table.columns.contains_key(column)).then(|| Blocker::new(message))
}

/// Trimming by a second column would delete rows that the first has already sent here, and that no sibling has.
pub fn changed_keys(schema: &Schema) -> impl Iterator<Item = Blocker> {
    schema.tables.values().filter_map(|table| {
        let before = table.range_constraints.values().find(|column| table.key.as_ref() != Some(column))?;
        let message = format!("{} was split by {before}, and sharding says otherwise now", table.name);
        Some(Blocker::new(format!("{message}; name that column for it in sharding.tables")))
    })
}

fn wrong_type(table: &Table) -> Option<Blocker> {
    let key =
        table.key_column().filter(|key| key.as_key == KeyType::Unsupported && table.kind != TableKind::Foreign)?;
    Some(Blocker::new(format!(
        "{}.{} is of type {}; choose a key that is a whole number, text or a UUID",
        table.name, key.sql_name, key.sql_type
    )))
}

/// A table whose rows a query on a split table returns, and which would not be split with it.
fn stray_descendant(schema: &Schema, table: &Table) -> Option<Blocker> {
    let name = &table.name;
    if table.kind == TableKind::Foreign {
        let parent = schema.parents(table).find(|parent| parent.key.is_some())?;
        let statement = match table.partition_of {
            Some(_) => format!("ALTER TABLE {} DETACH PARTITION {name};", parent.name),
            None => format!("ALTER TABLE {name} NO INHERIT {};", parent.name),
        };
        let message = format!("{name} is a foreign table, so every shard would count its rows in {}", parent.name);
        return Some(Blocker::new(format!("{message}; take it out")).mended_by([statement]));
    }
    let root = schema.tables.get(&table.partition_of?).filter(|root| root.key != table.key)?;
    Some(Blocker::new(format!(
        "sharding.tables: {name} would be split by {}, unlike {}, which it is a partition of; name only that table",
        table.key.as_deref()?,
        root.name
    )))
}

fn hooks(table: &Table) -> impl Iterator<Item = Blocker> {
    table.on_delete.iter().filter(|_| table.key.is_some() && table.kind == TableKind::Plain).map(|hook| {
        let message = format!("{hook} of {} would fire on the rows that a split deletes", table.name);
        Blocker::new(format!("{message}; enable it for ordinary sessions only"))
            .mended_by([format!("ALTER TABLE {} ENABLE {hook};", table.name)])
    })
}

/// Keys that PostgreSQL calls equal although their text differs would hash to different shards.
fn several_spellings(schema: &Schema) -> Option<Blocker> {
    let keys = schema.tables.values().filter(|table| table.kind != TableKind::Foreign);
    let keys = keys.filter_map(|table| Some((table, table.key_column()?)));
    let changes: Vec<_> = keys.filter_map(|(table, key)| Some((table, key, exact_type_for(key)?))).collect();
    let names = changes.iter().map(|(table, key, _)| format!("{}.{} ({})", table.name, key.sql_name, key.sql_type));
    let names = Some(names.collect::<Vec<_>>().join(", ")).filter(|names| !names.is_empty())?;

    // A foreign key would fail while only one of its two columns has changed.
    let changes_in = |table: &Table, column: &String| {
        table.key.as_ref() == Some(column) && table.key_column().and_then(exact_type_for).is_some()
    };
    let references = schema.references().filter(|(key, from, to)| {
        key.pairs.iter().any(|pair| changes_in(from, &pair.from) || changes_in(to, &pair.to))
    });
    let (drops, adds): (String, String) = references
        .map(|(key, from, _)| {
            let alter = |verb| format!("ALTER TABLE {} {verb} CONSTRAINT {}", from.name, key.name);
            (format!("{}; ", alter("DROP")), format!("{} {}; ", alter("ADD"), key.definition))
        })
        .unzip();
    let own = changes.iter().filter(|(_, key, _)| !key.is_inherited);
    let alters = own.map(|(table, key, new)| format!("ALTER TABLE {} ALTER {} TYPE {new}; ", table.name, key.sql_name));
    let blocker = Blocker::new(format!(
        "equal keys can be spelt in several ways in {names}, and each spelling has another shard; choose another key, \
         or have the application use lowercase text or whole numbers, and change the type{}",
        before_changing_types(changes.iter().flat_map(|(_, key, _)| &key.used_by))
    ));
    Some(blocker.mended_by([format!("BEGIN; {drops}{}{adds}COMMIT;", alters.collect::<String>())]))
}

/// A type with one spelling for each value, and the conversion to it, if the key needs one.
fn exact_type_for(key: &Column) -> Option<String> {
    let name = &key.sql_name;
    match key.as_key {
        KeyType::CaseInsensitive => Some(format!("text COLLATE \"default\" USING lower({name}::text)")),
        // Going through text fails on a fraction, where a cast would round it.
        KeyType::Decimal => Some(format!("bigint USING trim_scale({name})::text::bigint")),
        KeyType::Exact | KeyType::Unsupported => None,
    }
}
