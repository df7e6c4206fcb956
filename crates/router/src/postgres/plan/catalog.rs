//! What the planner knows of a database. It asks by name, and is run again once the names have been looked up.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use pg_query::protobuf::RangeVar;
use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use super::key::KeyType;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Catalog {
    /// In a group of one shard, a plan says only what a statement does to its session.
    pub is_sharded: bool,
    pub defaults: Option<Defaults>,
    /// By the name as a statement spells it, in quotes. That depends on the session's `search_path`.
    pub relations: HashMap<String, Relation>,
    /// All functions of one name count as one.
    pub functions: HashMap<String, Function>,
    /// What runs when a table of this name, in any schema, is written: triggers and defaults, also of the tables that
    /// those write or that a foreign key cascades to.
    pub triggers: HashMap<String, Function>,
    /// Whether `relations` or `functions` has a name that stands for nothing.
    has_unknown: bool,
}

/// The names that a plan needs and the catalog lacks.
#[derive(Debug, Default, PartialEq)]
pub struct Missing {
    pub defaults: bool,
    pub relations: BTreeSet<String>,
    pub functions: BTreeSet<String>,
    pub triggers: BTreeSet<String>,
}

/// A session's settings that bear on plans.
#[derive(Clone, Deserialize)]
pub struct Defaults {
    pub isolation: Isolation,
    /// Whether the server reads statements as the router does: in UTF-8, with standard strings.
    pub is_standard: bool,
    /// Whether rows lose digits when they are turned into text.
    #[serde(default)]
    pub rounds_floats: bool,
    /// `idle_in_transaction_session_timeout`, in milliseconds.
    #[serde(default)]
    pub idle_timeout: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Isolation {
    #[default]
    #[serde(rename = "read committed", alias = "read uncommitted")]
    ReadCommitted,
    #[serde(rename = "repeatable read")]
    RepeatableRead,
    #[serde(rename = "serializable")]
    Serializable,
}

#[derive(Clone, Deserialize)]
pub enum Relation {
    Table(Arc<Table>),
    View(View),
    /// A catalog. Every shard has one, but OIDs differ, and clients see the first shard's.
    System,
    /// A sequence or a foreign table, which is used on the first shard alone.
    Single,
    Temporary,
    Unknown,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct View {
    pub definition: String,
    pub columns: Vec<String>,
    /// Each shard then has the rows that the definition gave there.
    pub is_materialized: bool,
    /// Whether it reads its tables with the rights of the session's role.
    pub reads_as_client: bool,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Table {
    /// As SQL spells it, with its schema. Its OID would differ from shard to shard.
    pub name: String,
    pub columns: Vec<Column>,
    /// The sharding key's column. A table without one is whole on every shard.
    pub key: Option<String>,
    pub primary_key: Vec<String>,
    /// Its foreign keys of one column.
    pub references: Vec<Reference>,
    /// Whether it has a constraint that refuses rows of other ranges.
    pub is_guarded: bool,
    /// The functions of its triggers.
    pub triggers: Vec<String>,
    pub has_rules: bool,
    pub is_partitioned: bool,
    pub has_split_descendants: bool,
    pub has_row_security: bool,
    /// The conditions of the policies that hold for the session's role.
    pub policies: Vec<String>,
    /// Whether that role may not read all of its columns.
    pub is_unreadable: bool,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Column {
    pub name: String,
    /// Without a length, so that a cast to it cuts nothing off. A `numeric` has its scale, which decides its spelling.
    pub sql_type: String,
    pub key_type: Option<KeyType>,
    /// An identity column's is its `nextval`.
    pub default: Option<String>,
    /// Whether the default calls a function, and so may differ between shards.
    pub default_varies: bool,
    pub is_generated: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Reference {
    pub from: String,
    pub table: String,
    pub to: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Function {
    pub exists: bool,
    pub is_aggregate: bool,
    /// Whether all are PostgreSQL's own, or an extension's.
    pub is_built_in: bool,
    pub is_immutable: bool,
    pub is_volatile: bool,
    /// What users wrote, with that of the functions that it calls. It is empty for PostgreSQL's and extensions' own.
    pub source: String,
    /// Whether the source names a table that is split, or a view.
    pub names_split_table: bool,
    /// The same for a table that is whole.
    pub names_whole_table: bool,
}

impl Catalog {
    pub fn new(is_sharded: bool) -> Self {
        Self { is_sharded, ..Self::default() }
    }

    pub fn add_relation(&mut self, name: String, relation: Relation) {
        self.has_unknown |= matches!(relation, Relation::Unknown);
        self.relations.insert(name, relation);
    }

    pub fn add_function(&mut self, name: String, function: Function) {
        self.has_unknown |= !function.exists;
        self.functions.insert(name, function);
    }

    pub fn forget_unknown(&mut self) {
        if std::mem::take(&mut self.has_unknown) {
            self.relations.retain(|_, relation| !matches!(relation, Relation::Unknown));
            self.functions.retain(|_, function| function.exists);
        }
    }
}

impl Table {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn key_column(&self) -> Option<&Column> {
        self.column(self.key.as_ref()?)
    }

    /// The columns that an `INSERT` or a `COPY` fills, if it lists these.
    pub fn filled<'a>(&'a self, listed: Vec<&'a str>) -> Vec<&'a str> {
        if listed.is_empty() { self.columns.iter().map(|column| column.name.as_str()).collect() } else { listed }
    }
}

pub fn quoted(parts: &[&str]) -> String {
    parts.iter().filter(|part| !part.is_empty()).map(|part| escape_identifier(part)).collect::<Vec<_>>().join(".")
}

pub fn name_of(relation: &RangeVar) -> String {
    quoted(&[&relation.schemaname, &relation.relname])
}

/// A planner's access to the catalog.
pub struct Lookup<'a> {
    pub catalog: &'a Catalog,
    pub missing: Missing,
}

impl<'a> Lookup<'a> {
    pub fn relation(&mut self, name: String) -> &'a Relation {
        if !self.catalog.is_sharded {
            return &Relation::System;
        }
        self.catalog.relations.get(&name).unwrap_or_else(|| {
            self.missing.relations.insert(name);
            &Relation::Unknown
        })
    }

    pub fn function(&mut self, name: &str) -> Option<&'a Function> {
        let function = self.catalog.functions.get(name);
        self.missing.functions.extend(function.is_none().then(|| name.into()));
        function
    }

    pub fn triggers(&mut self, table: &str) -> Option<&'a Function> {
        let triggers = self.catalog.triggers.get(table);
        self.missing.triggers.extend(triggers.is_none().then(|| table.into()));
        triggers
    }

    pub fn defaults(&mut self) -> Option<&'a Defaults> {
        self.missing.defaults = self.catalog.is_sharded && self.catalog.defaults.is_none();
        self.catalog.defaults.as_ref()
    }
}
