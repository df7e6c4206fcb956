//! What an upgrade would lose or fail at. `pg_upgrade` stops at its first finding, and drops some things silently.

use std::collections::BTreeMap;
use std::path::Path;

use agent::{Error, Result};
use serde::Deserialize;

use crate::postgres::sql::Session;

const IN_DATABASE: &str = include_str!("obstacles.sql");
const IN_SERVER: &str = r"SELECT coalesce(json_agg(json_build_array(kind, name) ORDER BY name), '[]') FROM (
    SELECT 'ClosedDatabase', quote_ident(datname) FROM pg_database WHERE (NOT datallowconn OR datconnlimit = -2) AND datname <> 'template0'
    UNION ALL SELECT 'Tablespace', quote_ident(spcname) FROM pg_tablespace WHERE pg_tablespace_location(oid) ^@ '/'
    UNION ALL SELECT 'Origin', quote_literal(roname) FROM pg_replication_origin WHERE roname !~ '^pg_\d+(_\d+)?$') found (kind, name)";
const ENABLED_SUBSCRIPTIONS: &str =
    "SELECT coalesce(json_agg('subscription ' || quote_ident(subname)), '[]') FROM pg_subscription WHERE subenabled";
const LIBRARIES: &str = r"SELECT coalesce(json_agg(DISTINCT substr(probin, 9)), '[]') FROM pg_proc WHERE oid >= 16384 AND probin ^@ '$libdir/'";
/// Of each kind. The message has to fit into status.
const NAMES_SHOWN: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum Obstacle {
    Unlogged,
    Subscription,
    SubscriptionCopying,
    Origin,
    Slot,
    SlotBehind,
    OlderAgent,
    PreparedTransaction,
    ClosedDatabase,
    Tablespace,
    Column,
    Library,
}

impl Obstacle {
    /// What is wrong, and what to do about it.
    fn words(self) -> [&'static str; 2] {
        match self {
            Self::Unlogged => [
                "Unlogged tables and sequences would be emptied",
                "run ALTER TABLE ... SET LOGGED on each, and SET UNLOGGED after the upgrade",
            ],
            Self::Subscription => [
                "Before version 17, subscriptions would lose their position",
                "stop writes on the publisher until each has caught up, drop it, and after the upgrade create it again \
                 WITH (copy_data = false)",
            ],
            Self::SubscriptionCopying => ["Subscriptions are still copying tables", "let them finish"],
            Self::Origin => ["Replication origins would be lost", "drop each with pg_replication_origin_drop"],
            Self::Slot => [
                "Replication slots would be lost, since only valid logical ones go on, and only from version 17",
                "drop each with pg_drop_replication_slot, and create it again after the upgrade",
            ],
            Self::SlotBehind => [
                "Replication slots hold changes that the new version could not deliver",
                "keep their consumers connected and caught up, or drop each with pg_drop_replication_slot",
            ],
            Self::OlderAgent => ["The leader's agent is too old to keep these safe", "restart the tablets"],
            Self::PreparedTransaction => {
                ["Transactions are prepared", "run COMMIT PREPARED or ROLLBACK PREPARED on each"]
            }
            Self::ClosedDatabase => {
                ["Databases take no connections", "drop each, or run ALTER DATABASE ... ALLOW_CONNECTIONS true"]
            }
            Self::Tablespace => ["Tablespaces lie outside the volume", "move their tables, and drop them"],
            Self::Column => [
                "Columns have types whose stored values differ between versions",
                "change each to text, and back after the upgrade",
            ],
            Self::Library => {
                ["The new image lacks libraries", "use an image that has them, or drop the extensions that need them"]
            }
        }
    }
}

#[derive(Default)]
pub struct Obstacles(BTreeMap<Obstacle, Vec<String>>);

impl Obstacles {
    pub fn add(&mut self, kind: Obstacle, name: String) {
        let names = self.0.entry(kind).or_default();
        if !names.contains(&name) {
            names.push(name);
        }
    }

    async fn add_found(&mut self, session: &Session, query: &str) -> Result {
        let found: Vec<(Obstacle, String)> = session.json(query).await?;
        found.into_iter().for_each(|(kind, name)| self.add(kind, name));
        Ok(())
    }

    /// Unless the leader `isolates` itself when it stops, its subscriptions take rows that the converted copy lacks.
    pub async fn look_at_server(&mut self, session: &Session, isolates: bool) -> Result {
        if !isolates {
            let names: Vec<String> = session.json(ENABLED_SUBSCRIPTIONS).await?;
            names.into_iter().for_each(|name| self.add(Obstacle::OlderAgent, name));
        }
        self.add_found(session, IN_SERVER).await
    }

    /// `libraries` is the directory in which the version `major` has them.
    pub async fn look_at_database(&mut self, session: &Session, major: u32, libraries: &Path) -> Result {
        for name in session.json::<Vec<String>>(LIBRARIES).await? {
            let path = libraries.join(&name);
            if !path.is_file() && !path.with_added_extension("so").is_file() {
                self.add(Obstacle::Library, name);
            }
        }
        self.add_found(session, &IN_DATABASE.replace(":new", &major.to_string())).await
    }

    /// Fails with all of them.
    pub fn require_none(&self) -> Result {
        let describe = |(kind, names): (&Obstacle, &Vec<String>)| {
            let ([problem, advice], shown) = (kind.words(), names.len().min(NAMES_SHOWN));
            let more = if shown < names.len() { format!(" and {} more", names.len() - shown) } else { String::new() };
            format!("{problem} ({}{more}); {advice}", names[..shown].join(", "))
        };
        if self.0.is_empty() {
            Ok(())
        } else {
            Err(Error::Failed(self.0.iter().map(describe).collect::<Vec<_>>().join(". ")))
        }
    }
}
