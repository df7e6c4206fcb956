//! The part of a split's check that the catalog alone decides, for DDL in a group that has several shards already.

use protocol::Sharding;

use super::catalog::{Oid, Schema, tables_query};
use super::{keys, references, unique};

/// The caller runs the queries, so that they see its transaction.
pub struct SchemaCheck {
    tables: Vec<Oid>,
}

impl SchemaCheck {
    /// `tables` has to include those that any of them refers to.
    pub fn of(tables: Vec<Oid>) -> Self {
        Self { tables }
    }

    pub fn queries(&self) -> [String; 3] {
        let oids = self.tables.iter().map(Oid::to_string).collect::<Vec<_>>().join(",");
        let tables = tables_query(&format!("= ANY ('{{{oids}}}'::oid[])"));
        [tables, include_str!("sql/foreign_keys.sql").into(), include_str!("sql/unique_indexes.sql").into()]
    }

    /// `answers` has the one value of each query.
    pub fn first_blocker(&self, answers: &[String], sharding: &Sharding) -> Option<String> {
        let read = || -> serde_json::Result<_> {
            let answer = |place: usize| answers.get(place).map_or("", String::as_str);
            let schema = Schema::new(serde_json::from_str(answer(0))?, serde_json::from_str(answer(1))?, sharding);
            Ok((schema, serde_json::from_str::<Vec<_>>(answer(2))?))
        };
        let (schema, indexes) = match read() {
            Ok(catalog) => catalog,
            Err(error) => return Some(format!("the catalog cannot be read: {error}")),
        };
        let (keyless, keys) = references::tables_without_the_key(&schema, sharding, false);
        let blockers =
            [keys::blockers(&schema, sharding), keyless, unique::blockers(&schema, &keys, &indexes, sharding)];
        blockers.concat().first().map(ToString::to_string)
    }
}
