//! The users' tables, and where each has its key.

use std::collections::BTreeMap;

pub use postgres_protocol::escape::escape_identifier as identifier;
use serde::Deserialize;

use crate::{
    agent::{Error, Result, engine::postgres::sql::Session, inputs::Account},
    api::{key_range::KeyRange, split::Sharding},
};

/// A partition goes by its own names, and by those of the table that it is a part of.
const TABLES: &str = "SELECT coalesce(json_agg(json_build_object(
    'name', format('%I.%I', n.nspname, c.relname),
    'oid', c.oid::int8,
    'aliases', (SELECT json_agg(alias ORDER BY r.oid <> c.oid, length(alias) DESC)
        FROM pg_class r JOIN pg_namespace rn ON rn.oid = r.relnamespace, unnest(ARRAY[r.relname::text, rn.nspname || '.' || r.relname]) alias
        WHERE r.oid IN (c.oid, pg_partition_root(c.oid))),
    'columns', (SELECT coalesce(json_object_agg(attname, CASE WHEN b.typtype <> 'e' THEN b.typname::text
            WHEN EXISTS (SELECT FROM pg_cast WHERE castsource = b.oid AND casttarget = 'text'::regtype) THEN 'enum with its own cast' ELSE 'enum' END), '{}')
        FROM pg_attribute JOIN pg_type t ON t.oid = atttypid JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    'constraints', (SELECT coalesce(json_agg(conname), '[]') FROM pg_constraint WHERE conrelid = c.oid AND contype = 'c'),
    'on_delete', (SELECT format('trigger %I', tgname) FROM pg_trigger WHERE tgrelid = c.oid AND tgenabled IN ('A', 'R') AND tgtype & 8 > 0
        UNION ALL SELECT format('rule %I', rulename) FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('A', 'R') AND ev_type = '4' LIMIT 1),
    'is_partitioned', c.relkind = 'p',
    'is_unlogged', c.relpersistence = 'u',
    'pages', coalesce(pg_relation_size(c.oid), 0) / current_setting('block_size')::int)), '[]')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't'
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')";

pub struct Database {
    pub name: String,
    pub session: Session,
    pub tables: Vec<Table>,
}

#[derive(Deserialize)]
pub struct Table {
    /// As SQL spells it.
    pub name: String,
    pub oid: u32,
    /// As `sharding.tables` may spell it, the most exact first.
    pub aliases: Vec<String>,
    /// Each with its type.
    pub columns: BTreeMap<String, String>,
    pub constraints: Vec<String>,
    /// A trigger or rule that is enabled `ALWAYS` or for `REPLICA`, which the trim cannot turn off.
    on_delete: Option<String>,
    is_partitioned: bool,
    pub is_unlogged: bool,
    pub pages: u64,
    /// The column with its key. Without one it is kept whole.
    #[serde(skip)]
    pub key: Option<String>,
}

impl Database {
    pub async fn all(admin: &Account, sharding: &Sharding) -> Result<Vec<Self>> {
        let mut databases = Vec::new();
        for (name, session) in Session::open_each_database(admin).await? {
            // Compiling would take longer than most of these queries do.
            session.row("SET jit = off").await?;
            let mut tables: Vec<Table> = session.json(TABLES).await?;
            for table in &mut tables {
                let column =
                    table.aliases.iter().find_map(|alias| sharding.tables.get(alias)).or(sharding.column.as_ref());
                table.key = column.filter(|column| table.columns.contains_key(*column)).cloned();
            }
            databases.push(Self { name, session, tables });
        }
        Ok(databases)
    }
}

impl Table {
    pub fn has_rows_to_split(&self) -> bool {
        self.key.is_some() && !self.is_partitioned
    }

    pub fn check_deleting_fires_nothing(&self) -> Result {
        match &self.on_delete {
            Some(hook) => {
                Err(Error(format!("{hook} of {} would fire on the rows that a split deletes; disable it", self.name)))
            }
            None => Ok(()),
        }
    }

    /// For a `FROM` that is to have the rows which the table's constraints are about.
    pub fn own_rows(&self) -> String {
        if self.is_partitioned { self.name.clone() } else { format!("ONLY {}", self.name) }
    }

    /// `prefix` is an alias with its dot, or nothing.
    pub fn key_text(&self, prefix: &str) -> String {
        format!("{prefix}{}::text", identifier(self.key.as_deref().unwrap_or_default()))
    }

    /// A condition that is never null. A null key has the lowest id.
    pub fn key_is_in(&self, prefix: &str, range: &KeyRange) -> String {
        let id = format!("coalesce(sha256(convert_to({}, 'UTF8')), '')", self.key_text(prefix));
        match range.bounds() {
            (None, None) => "true".into(),
            (Some(start), None) => format!("{id} >= decode('{start}', 'hex')"),
            (None, Some(end)) => format!("{id} < decode('{end}', 'hex')"),
            (Some(start), Some(end)) => format!("{id} >= decode('{start}', 'hex') AND {id} < decode('{end}', 'hex')"),
        }
    }
}
