//! An event trigger confines the tables and sequences that are made after a split, as [`guard`](super::guard) does with
//! the earlier ones.

use agent::{During, Result};
use postgres_protocol::escape::escape_literal;
use protocol::{KeyRange, Sharding, Trim};

use super::catalog::{Database, constraint_name, key_is_in};

/// Dropping the function's schema drops the trigger too.
const DROP: &str = "DROP SCHEMA IF EXISTS shardwright_range_trigger CASCADE";

pub struct RangeTrigger {
    /// Of its function.
    pub body: String,
}

impl RangeTrigger {
    pub fn new(sharding: &Sharding, keep: &KeyRange) -> Self {
        let ids = keep.ids();
        let body = include_str!("sql/later_objects.sql")
            .replace("{low}", &ids.start.to_string())
            .replace("{high}", &ids.end.to_string())
            .replace("{constraint}", &constraint_name(keep))
            .replace("{condition}", &escape_literal(&key_is_in("%1$I", keep)))
            // The users' own text comes last, so that nothing is replaced in it.
            .replace("{sharding}", &escape_literal(&protocol::json(sharding).to_string()));
        Self { body }
    }

    /// Superusers' commands run the function, so it is made anew, in a schema that nobody else owns.
    pub fn statements(&self) -> String {
        format!(
            "{DROP}; CREATE SCHEMA shardwright_range_trigger;
             CREATE FUNCTION shardwright_range_trigger.confine() RETURNS event_trigger LANGUAGE plpgsql
                 SET search_path = pg_catalog, pg_temp SET jit = off AS {};
             CREATE EVENT TRIGGER shardwright_range_trigger ON ddl_command_end
                 WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE SEQUENCE', 'CREATE SCHEMA', 'ALTER TABLE')
                 EXECUTE FUNCTION shardwright_range_trigger.confine()",
            escape_literal(&self.body)
        )
    }
}

pub async fn confine(database: &Database, Trim { sharding, keep, .. }: &Trim) -> Result {
    database
        .session
        .ddl(&RangeTrigger::new(sharding, keep).statements())
        .await
        .during("creating the event trigger for new tables")
}

pub async fn release(database: &Database) -> Result {
    database.session.ddl(DROP).await
}
