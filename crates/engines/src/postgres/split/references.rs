//! Foreign keys to split tables: each row has to end up on the shard of the row that it refers to.

use std::collections::{BTreeMap, BTreeSet};

use postgres_protocol::escape::{escape_identifier, escape_literal};
use protocol::split_preview::Blocker;
use protocol::{KeyRange, Sharding};

use super::catalog::{Column, ForeignKey, Oid, Schema, Table};

/// The key of a table that has one, or will once the advice is followed.
#[derive(Clone)]
pub struct Key<'a> {
    pub column: &'a str,
    sql_type: &'a str,
}

/// Tables that lack the key and refer to a split table, directly or through one another. They come in the order in
/// which their advice has to be followed. With them comes each table's key as it would be afterwards.
pub fn tables_without_the_key<'a>(
    schema: &'a Schema,
    sharding: &'a Sharding,
    have_rows: bool,
) -> (Vec<Blocker>, BTreeMap<Oid, Key<'a>>) {
    let mut keys: BTreeMap<Oid, Key> = schema.tables.values().filter_map(|it| Some((it.oid, Key::of(it)?))).collect();
    let mut references: Vec<_> = schema.references().filter(|(_, from, _)| from.key.is_none()).collect();
    // Prefer foreign keys that are `NOT NULL`, since they can give every row a key.
    references.sort_by_key(|(key, from, _)| !key.pairs.iter().all(|pair| is_required(from, &pair.from)));
    let (mut blockers, mut functions) = (Vec::new(), BTreeSet::new());
    loop {
        let mut open = references.iter().filter(|(_, from, _)| !keys.contains_key(&from.oid));
        let Some((reference, from, to, key)) =
            open.find_map(|&(it, from, to)| Some((it, from, to, keys.get(&to.oid)?)))
        else {
            return (blockers, keys);
        };
        let (blocker, key) = advise(reference, [from, to], key, sharding, have_rows, &mut functions);
        blockers.push(blocker);
        keys.insert(from.oid, key);
    }
}

impl<'a> Key<'a> {
    fn of(table: &'a Table) -> Option<Self> {
        Some(Self { column: table.key.as_deref()?, sql_type: &table.key_column()?.sql_type })
    }
}

fn is_required(table: &Table, column: &str) -> bool {
    table.columns.get(column).is_some_and(|column| column.is_required)
}

/// The trigger function that fills a row's key from the row that it refers to. It reads the foreign keys as it runs, so
/// that migrations may rename tables and columns. Its arguments are the key's column, and the table that is referred to
/// with the column that it has its key in.
fn create_fill_function(name: &str) -> String {
    let body = include_str!("sql/fill_key.sql").split_whitespace().collect::<Vec<_>>().join(" ");
    format!("CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $body${body}$body$;")
}

/// Copies the key into the rows of `from`. The table's own triggers would take that for a change of every row.
fn fill_rows(reference: &ForeignKey, [from, to]: [&Table; 2], [own, other]: [&str; 2]) -> String {
    format!(
        "BEGIN; SET LOCAL session_replication_role = replica; UPDATE {} f SET {own} = t.{other} FROM {} t WHERE {} AND \
         f.{own} IS NULL; COMMIT;",
        from.name,
        to.name,
        reference.joins("f", "t")
    )
}

/// Advises how `from` can get the key of `to`, and returns the key that it then has. `functions` has the trigger
/// functions that earlier advice has created.
fn advise<'a>(
    reference: &'a ForeignKey,
    [from, to]: [&Table; 2],
    key: &Key<'a>,
    sharding: &'a Sharding,
    has_rows: bool,
    functions: &mut BTreeSet<String>,
) -> (Blocker, Key<'a>) {
    let problem = format!("{} has no key, and its foreign key {} needs all of {}", from.name, reference.name, to.name);
    let entry = |column| format!("sharding.tables: {{{}: {column}}}", from.bare_name);
    if let Some(pair) = reference.pairs.iter().find(|pair| pair.to == key.column) {
        let blocker = Blocker::new(format!("{problem}; add {}", entry(pair.from.as_str())));
        return (blocker, Key { column: &pair.from, ..*key });
    }
    let (column, fix) = match &sharding.column {
        Some(column) => (column.as_str(), "give it the key".to_owned()),
        // Do not reuse the other table's column name, which may well be `id`.
        None => ("shard_key", format!("give it the key, and add {}", entry("shard_key"))),
    };
    let (table, own, other) = (&from.name, escape_identifier(column), escape_identifier(key.column));
    let mut statements = vec![format!("ALTER TABLE {table} ADD {own} {};", key.sql_type)];
    // An ORM does not know of the column, so the database has to fill it.
    // The function is the table's owner's, who can then restore a dump, and give a later table the same.
    let name = from.owner.as_ref().map_or("fill_key".into(), |owner| format!("fill_key_{owner}"));
    let function = format!("{}.{}", escape_identifier(&from.schema), escape_identifier(&name));
    if functions.insert(function.clone()) {
        statements.push(create_fill_function(&function));
        let give = |owner: &String| format!("ALTER FUNCTION {function}() OWNER TO {};", escape_identifier(owner));
        statements.extend(from.owner.as_ref().map(give));
    }
    let arguments = [column, &to.name, key.column].map(escape_literal).join(", ");
    statements.push(format!(
        "CREATE TRIGGER fill_key BEFORE INSERT OR UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION {function}({arguments});"
    ));
    statements.extend(has_rows.then(|| fill_rows(reference, [from, to], [&own, &other])));
    let is_optional = !reference.pairs.iter().all(|pair| is_required(from, &pair.from));
    let fix =
        if is_optional { fix + ", which the application has to set in a row that refers to nothing" } else { fix };
    (Blocker::new(format!("{problem}; {fix}")).mended_by(statements), Key { column, ..*key })
}

/// A foreign key between two split tables that does not itself make their keys equal, so that the rows have to be read.
pub struct Link<'a> {
    reference: &'a ForeignKey,
    pub tables: [&'a Table; 2],
    keys: [&'a Column; 2],
}

pub fn links(schema: &Schema) -> impl Iterator<Item = Link<'_>> {
    schema.references().filter_map(|(reference, from, to)| {
        let keys = [from.key_column()?, to.key_column()?];
        let joins_keys = reference
            .pairs
            .iter()
            .any(|pair| from.key.as_ref() == Some(&pair.from) && to.key.as_ref() == Some(&pair.to));
        let is_proven = joins_keys && keys[0].sql_type == keys[1].sql_type;
        (!is_proven).then_some(Link { reference, tables: [from, to], keys })
    })
}

impl Link<'_> {
    /// A query for a row that `ranges` would separate from the row that it refers to. It returns both keys.
    pub fn parted_rows(&self, ranges: &[KeyRange]) -> String {
        let ([from, to], [own, other]) = (self.tables, self.keys);
        let [own_text, other_text] =
            [("f", own), ("t", other)].map(|(alias, key)| format!("{alias}.{}::text", key.sql_name));
        // Most rows have the same key, and need no hashing.
        format!(
            "SELECT quote_nullable({own_text}), quote_nullable({other_text}) FROM {} f JOIN {} t ON {}
             WHERE CASE WHEN {own_text} = {other_text} COLLATE \"C\" THEN false ELSE {} <> {} END LIMIT 1",
            from.own_rows(),
            to.own_rows(),
            self.reference.joins("f", "t"),
            own.place_among("f.", ranges),
            other.place_among("t.", ranges)
        )
    }

    pub fn parted(&self, own_key: &str, other_key: &str) -> Blocker {
        Blocker::new(format!(
            "{} links rows that would be on different shards, such as one with the key {own_key} to one with \
             {other_key}; give such rows one key, or drop the foreign key",
            self.subject()
        ))
        .mended_by(
            (own_key == "NULL").then(|| fill_rows(self.reference, self.tables, self.keys.map(|it| &*it.sql_name))),
        )
    }

    /// A join runs the functions of both tables in one session, where each would have the other owner's rights.
    pub fn cannot_be_checked(&self) -> Option<Blocker> {
        let [from, to] = self.tables;
        let would_gain = |table: &Table| table.has_users_functions && table.owner.is_some();
        (from.owner != to.owner && (would_gain(from) || would_gain(to))).then(|| {
            Blocker::new(format!(
                "{} cannot be checked without running one owner's functions with another's rights; give both tables \
                 one owner, or add the key to the foreign key",
                self.subject()
            ))
        })
    }

    fn subject(&self) -> String {
        format!("foreign key {} of {}", self.reference.name, self.tables[0].name)
    }
}
