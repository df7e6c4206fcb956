//! Materialized views of split tables. Rows cannot be deleted from one, so it is refreshed after the trim.

use agent::{During, Result};
use postgres_protocol::escape::escape_literal;
use protocol::split_preview::Blocker;
use serde::Deserialize;

use super::catalog::Database;

#[derive(Deserialize)]
pub struct View {
    name: String,
    has_unique_index: bool,
    /// A split table whose policies apply to the view's owner.
    filtered_table: Option<String>,
    /// The settings of its owner's sessions that affect a query's result. A later one wins.
    settings: Vec<(String, String)>,
}

pub async fn read(database: &Database) -> Result<Vec<View>> {
    let split = database.schema.tables.values().filter(|table| table.key.is_some());
    let split = split.map(|table| table.oid.to_string()).collect::<Vec<_>>().join(",");
    let query = include_str!("sql/materialized_views.sql").replace("$tables", &format!("'{{{split}}}'"));
    database.session.json(&query).await
}

/// PostgreSQL runs a view's query as the view's owner.
pub async fn refresh(database: &Database) -> Result {
    for View { name, has_unique_index, settings, .. } in read(database).await? {
        let set = |(name, value): &(String, String)| {
            format!("SELECT pg_catalog.set_config({}, {}, true);", escape_literal(name), escape_literal(value))
        };
        let (settings, how) =
            (settings.iter().map(set).collect::<String>(), if has_unique_index { "CONCURRENTLY" } else { "" });
        let refreshed = database.session.ddl(&format!("{settings} REFRESH MATERIALIZED VIEW {how} {name}")).await;
        refreshed.during(&format!("in database {}: refreshing materialized view {name}", database.name))?;
    }
    Ok(())
}

impl View {
    /// Which rows a policy admits depends on what the application sets before it refreshes.
    pub fn blocker(&self) -> Option<Blocker> {
        let (name, table) = (&self.name, self.filtered_table.as_ref()?);
        let blocker = Blocker::new(format!(
            "materialized view {name} reads {table} through its policies, so only the application can refresh it; \
             empty it now, and refresh it on each new shard when the Cluster is ready"
        ));
        Some(blocker.mended_by([format!("REFRESH MATERIALIZED VIEW {name} WITH NO DATA;")]))
    }
}
