//! The note in the data that an import is complete.

use agent::Result;
use jiff::Timestamp;
use postgres_protocol::escape::escape_literal;
use serde::{Deserialize, Serialize};

use super::source::OldServer;
use crate::postgres::config::AGENT;
use crate::postgres::sql::Session;

const SNAPSHOT: &str = "SELECT txid_current_snapshot()";
/// Counts changed rows, but not in `pg_statistic`, which autovacuum writes, or in shared catalogs, which change as
/// people lock the application out. A standby keeps no counts, so its snapshot is used instead.
const CHANGED_ROWS: &str = "SELECT CASE WHEN pg_is_in_recovery() OR current_setting('track_counts') = 'off' THEN txid_current_snapshot()::text
    ELSE sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid))::text END
    FROM pg_class WHERE relkind IN ('r', 'm') AND relpersistence <> 't' AND NOT relisshared AND relname !~ '^pg_statistic'";
const DATABASES: &str = "SELECT array_to_json(ARRAY(SELECT datname FROM pg_database
    WHERE datallowconn AND NOT datistemplate AND has_database_privilege(oid, 'CONNECT') ORDER BY 1))";

/// Says that an import is complete. It is the comment on the agent's role, and so reaches every later leader.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Receipt {
    /// The shard that streamed the data, if any. This tells our receipt from one that was copied from the old server.
    pub streamed_by: Option<String>,
    pub at: Timestamp,
    /// The state of the old server at that time.
    pub mark: Mark,
    /// When the old server was first seen to have later writes.
    pub outdated_at: Option<Timestamp>,
}

impl Receipt {
    pub fn new(streamed_by: Option<String>, mark: Mark) -> Self {
        Self { streamed_by, at: Timestamp::now(), mark, outdated_at: None }
    }

    pub async fn read(session: &Session) -> Result<Option<Self>> {
        let comment = format!("SELECT shobj_description(oid, 'pg_authid') FROM pg_roles WHERE rolname = '{AGENT}'");
        Ok(serde_json::from_str(&session.row(&comment).await?.concat()).ok())
    }

    pub async fn write(&self, session: &Session) -> Result {
        let comment = escape_literal(&protocol::json(self).to_string());
        session.row(&format!("COMMENT ON ROLE {AGENT} IS {comment}")).await.map(drop)
    }
}

/// Two signs of a write, which each can mislead: transactions also end in other databases and for autovacuum, and
/// rows are counted some seconds late.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    /// Which transactions have ended.
    snapshot: String,
    /// How many rows have changed in each database. Empty if unknown.
    changed_rows: Vec<String>,
}

impl Mark {
    /// A physical copy has the server's transactions, and not its counts.
    pub async fn of_copy(session: &Session) -> Result<Self> {
        Ok(Self { snapshot: session.row(SNAPSHOT).await?.concat(), changed_rows: Vec::new() })
    }

    pub async fn of_database(source: &OldServer) -> Result<Self> {
        Self::of(source, vec![source.clone()]).await
    }

    pub async fn of_server(source: &OldServer) -> Result<Self> {
        let names: Vec<String> = source.json(DATABASES).await?;
        Self::of(source, names.iter().map(|name| source.with("dbname", name)).collect()).await
    }

    /// The snapshot comes last, so that it has every transaction whose rows were counted.
    async fn of(source: &OldServer, databases: Vec<OldServer>) -> Result<Self> {
        let mut changed_rows = Vec::new();
        for database in databases {
            changed_rows.push(database.text(CHANGED_ROWS).await?);
        }
        Ok(Self { snapshot: source.text(SNAPSHOT).await?, changed_rows })
    }
}

impl Receipt {
    /// Compares the old server's present state with the receipt's. Returns whether the receipt has changed.
    pub fn note(&mut self, mark: Mark, now: Timestamp) -> bool {
        if mark.changed_rows == self.mark.changed_rows {
            return false;
        }
        if mark.snapshot == self.mark.snapshot {
            self.mark = mark;
        } else {
            self.outdated_at = Some(now);
        }
        true
    }
}
