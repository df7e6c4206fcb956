//! Splitting PostgreSQL's rows by key: the check before, the guard at the first write, and the trim after.

pub mod check;
mod tables;

use self::tables::{Database, Table};
use super::{
    Postgres,
    config::{AGENT, REPLICATOR},
};
use crate::{
    agent::{
        During, Result,
        duty::{Percent, throttled},
        inputs::Account,
    },
    api::split::Trim,
};

/// Begins the name of the constraint with which a table refuses rows of other ranges.
const GUARD: &str = "shardwright_range_";
/// 2 MiB.
const PAGES_AT_ONCE: u64 = 256;

impl Postgres {
    /// No client may write between the promotion and the guard.
    pub(super) async fn shut_clients_out(&mut self) -> Result {
        self.is_unguarded = true;
        if self.context.engine.as_ref().is_none_or(|engine| !engine.is_running()) {
            return Ok(());
        }
        self.reload_and_wait().await?;
        let clients = format!("client_addr IS NOT NULL AND usename NOT IN ('{AGENT}', '{REPLICATOR}')");
        self.execute(&format!("SELECT count(pg_terminate_backend(pid, 1000)) FROM pg_stat_activity WHERE {clients}"))
            .await
    }

    /// Every promotion does this until the trim is over, since an earlier one's may not have reached this tablet.
    pub(super) async fn guard(&mut self, trim: &Trim) -> Result {
        let name = format!("{GUARD}{}", trim.keep.slug().replace('-', "_"));
        for database in Database::all(&self.context.inputs.accounts.admin, &trim.sharding).await? {
            // The first commit of any client makes all of this durable. Autovacuum gives way after a second.
            database.session.row("SET synchronous_commit = off; SET lock_timeout = '10s'").await?;
            for table in database.tables.iter().filter(|table| table.has_rows_to_split()) {
                let guards = table.constraints.iter().filter(|constraint| constraint.starts_with(GUARD));
                if guards.clone().any(|guard| *guard == name) {
                    continue;
                }
                let drops: String =
                    guards.map(|old| format!("DROP CONSTRAINT {}, ", tables::identifier(old))).collect();
                let condition = table.key_is_in("", &trim.keep);
                let sql = format!(
                    "ALTER TABLE ONLY {} {drops}ADD CONSTRAINT {name} CHECK ({condition}) NO INHERIT NOT VALID",
                    table.name
                );
                database.session.row(&sql).await.during(&format!("guarding {}", table.name))?;
            }
        }
        self.is_unguarded = false;
        self.refresh()
    }
}

/// Goes over the tables until it finds nothing, since one that is rewritten meanwhile moves rows to pages already seen.
pub async fn trim(admin: &Account, order: &Trim, percent: &Percent) -> Result {
    let mut percent = percent.clone();
    while trim_once(admin, order, &percent).await? > 0 {
        // Status stays at the end of the first pass.
        percent = Percent::default();
    }
    Ok(())
}

/// Returns how many rows it has deleted.
async fn trim_once(admin: &Account, order: &Trim, percent: &Percent) -> Result<u64> {
    let mut databases = Database::all(admin, &order.sharding).await?;
    databases.iter_mut().for_each(|database| database.tables.retain(Table::has_rows_to_split));
    let all = databases.iter().flat_map(|database| &database.tables).map(|table| table.pages).sum();
    let (mut done, mut deleted) = (0, 0);
    for Database { session, tables, .. } in &databases {
        // No trigger fires and no foreign key cascades. Waiting for followers keeps them from falling behind.
        session
            .row("SET session_replication_role = replica; SET synchronous_commit = on; SET lock_timeout = '1min'")
            .await?;
        for table in tables {
            table.check_deleting_fires_nothing()?;
            for first in (0..table.pages).step_by(PAGES_AT_ONCE as usize) {
                let [count] = throttled(session.numbers(&deletion(table, first, order))).await.during(&table.name)?;
                deleted += count;
                percent.set(done + first, all);
            }
            done += table.pages;
        }
    }
    Ok(deleted)
}

fn deletion(table: &Table, first_page: u64, order: &Trim) -> String {
    format!(
        "WITH gone AS (DELETE FROM ONLY {} WHERE ctid >= '({first_page},0)' AND ctid < '({},0)' AND NOT ({}) AND {} RETURNING 1)
         SELECT count(*) FROM gone",
        table.name,
        first_page + PAGES_AT_ONCE,
        table.key_is_in("", &order.keep),
        table.key_is_in("", &order.within)
    )
}
