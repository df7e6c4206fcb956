//! Looks for whatever a split would lose or break. It changes nothing.

use serde::Deserialize;

use super::tables::{Database, Table};
use crate::{
    agent::{During, Error, Result, inputs::Account},
    api::{key_range::KeyRange, split::Sharding},
};

/// Other types' text depends on a session's settings.
const KEY_TYPES: [&str; 11] =
    ["int2", "int4", "int8", "numeric", "text", "varchar", "bpchar", "citext", "uuid", "bool", "enum"];

const FOREIGN_KEYS: &str = "SELECT coalesce(json_agg(json_build_object('name', conname, 'from', conrelid::int8, 'to', confrelid::int8,
    'join', (SELECT string_agg(format('t.%I OPERATOR(%s.%s) f.%I', t.attname, o.oprnamespace::regnamespace, o.oprname, f.attname), ' AND ')
        FROM unnest(conkey, confkey, conpfeqop) k (own, other, operator) JOIN pg_operator o ON o.oid = k.operator
        JOIN pg_attribute f ON (f.attrelid, f.attnum) = (conrelid, own) JOIN pg_attribute t ON (t.attrelid, t.attnum) = (confrelid, other)))), '[]')
    FROM pg_constraint WHERE contype = 'f' AND conparentid = 0";

/// What every child would go on with, although only one should.
const UNFINISHED: &str = "SELECT format('transaction %L is prepared; commit it or roll it back', gid) FROM pg_prepared_xacts
    UNION ALL SELECT format('every new shard would take the rows of subscription %I; disable it', subname) FROM pg_subscription WHERE subenabled";

#[derive(Deserialize)]
struct ForeignKey {
    name: String,
    from: u32,
    to: u32,
    /// Of the aliases `f` and `t`.
    join: String,
}

pub async fn run(admin: &Account, sharding: &Sharding, range: &KeyRange, children: &[KeyRange]) -> Result {
    let databases = Database::all(admin, sharding).await?;
    check_names(sharding, &databases.iter().flat_map(|database| &database.tables).collect::<Vec<_>>())?;
    for database in &databases {
        database.session.row("SET lock_timeout = '1min'").await?;
        if let Some(unfinished) = database.session.row(UNFINISHED).await?.pop() {
            return Err(Error(unfinished));
        }
        let check = async {
            for table in &database.tables {
                check_table(database, table, range).await?;
            }
            for key in database.session.json::<Vec<ForeignKey>>(FOREIGN_KEYS).await? {
                check_foreign_key(database, &key, children).await?;
            }
            Result::Ok(())
        };
        check.await.during(&format!("in database {}", database.name))?;
    }
    Ok(())
}

fn check_names(sharding: &Sharding, tables: &[&Table]) -> Result {
    for (name, column) in &sharding.tables {
        let named: Vec<&&Table> = tables.iter().filter(|table| table.aliases.contains(name)).collect();
        if named.is_empty() {
            return Err(Error(format!("sharding.tables: there is no table {name}; correct the name")));
        }
        if let Some(table) = named.iter().find(|table| table.key.is_none()) {
            let columns = table.columns.keys().cloned().collect::<Vec<_>>().join(", ");
            return Err(Error(format!(
                "sharding.tables: {} has no column {column}; choose from {columns}",
                table.name
            )));
        }
    }
    match &sharding.column {
        Some(column) if !tables.is_empty() && !tables.iter().any(|table| table.columns.contains_key(column)) => {
            Err(Error(format!("sharding.column: no table has a column {column}; correct the name")))
        }
        _ => Ok(()),
    }
}

async fn first(database: &Database, sql: &str) -> Result<Option<String>> {
    Ok(database.session.row(&format!("{sql} LIMIT 1")).await?.pop())
}

async fn check_table(database: &Database, table: &Table, range: &KeyRange) -> Result {
    let name = &table.name;
    if table.is_unlogged && first(database, &format!("SELECT 1 FROM ONLY {name}")).await?.is_some() {
        return Err(Error(format!("{name} is unlogged, so no copy gets its rows; empty it, or make it logged")));
    }
    let Some((column, kind)) = table.key.as_ref().and_then(|key| table.columns.get_key_value(key)) else {
        return Ok(());
    };
    table.check_deleting_fires_nothing()?;
    if !KEY_TYPES.contains(&kind.as_str()) {
        return Err(Error(format!("{name}.{column} is of type {kind}; choose a key that is a number, text or a UUID")));
    }
    let outside = format!("SELECT 1 FROM ONLY {name} WHERE NOT ({})", table.key_is_in("", range));
    if !range.is_full() && first(database, &outside).await?.is_some() {
        return Err(Error(format!("{name} has rows whose {column} is outside {range}; move them to their shard")));
    }
    Ok(())
}

async fn check_foreign_key(database: &Database, key: &ForeignKey, children: &[KeyRange]) -> Result {
    let table = |oid| database.tables.iter().find(|table| table.oid == oid);
    // Every shard has all of a table that is kept whole.
    let (Some(from), Some(to)) = (table(key.from), table(key.to).filter(|to| to.key.is_some())) else { return Ok(()) };
    let subject = format!("foreign key {} of {}", key.name, from.name);
    if from.key.is_none() {
        return Err(Error(format!(
            "{subject} needs all of {}, which would be split; name the column with its key in sharding.tables",
            to.name
        )));
    }
    let apart =
        children.iter().map(|child| format!("({}) <> ({})", from.key_is_in("f.", child), to.key_is_in("t.", child)));
    let sql = format!(
        "SELECT 1 FROM {} f JOIN {} t ON {} WHERE CASE WHEN {} = {} COLLATE \"C\" THEN false ELSE {} END",
        from.own_rows(),
        to.own_rows(),
        key.join,
        from.key_text("f."),
        to.key_text("t."),
        apart.collect::<Vec<_>>().join(" OR ")
    );
    match first(database, &sql).await? {
        Some(_) => {
            Err(Error(format!("{subject} links rows that would be on different shards; give them one key, or drop it")))
        }
        None => Ok(()),
    }
}
