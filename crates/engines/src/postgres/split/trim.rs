//! Deletes the rows that a child's siblings have.

use agent::driver::work::{Percent, throttled};
use agent::inputs::Account;
use agent::{During, Result};
use protocol::Trim;

use super::catalog::{Column, Database, Table};
use super::owners::{self, Owners};
use super::{check, guard, views};

/// 2 MiB.
const PAGES_AT_ONCE: u64 = 256;

/// Repeats until a pass deletes nothing, since a table that is rewritten meanwhile moves rows to pages already seen.
pub async fn run(admin: &Account, order: &Trim, percent: &Percent) -> Result {
    let mut percent = percent.clone();
    loop {
        let databases = Database::all(admin, &order.sharding).await?;
        super::unless_blocked(&check::before_trim(&databases, order).await?)?;
        let tables = databases.iter().flat_map(|database| database.schema.tables_to_trim());
        let mut pass = Pass { order, percent, all: tables.map(|(table, _)| table.pages).sum(), done: 0, is_last: true };
        for database in &databases {
            guard::constrain_tables(database, order).await?;
            owners::dropping_logins(database, pass.trim(database)).await?;
        }
        if pass.is_last {
            return finish(&databases).await;
        }
        // Only the first pass reports progress.
        percent = Percent::default();
    }
}

async fn finish(databases: &[Database]) -> Result {
    for database in databases {
        views::refresh(database).await?;
    }
    for database in databases {
        guard::forget_progress(database).await?;
    }
    Ok(())
}

struct Pass<'a> {
    order: &'a Trim,
    percent: Percent,
    /// In pages.
    all: u64,
    done: u64,
    is_last: bool,
}

impl Pass<'_> {
    async fn trim(&mut self, database: &Database) -> Result {
        let mut owners = Owners::of(database);
        for (table, key) in database.schema.tables_to_trim() {
            let session = owners.trimming(table).await?;
            for first in (0..table.pages).step_by(PAGES_AT_ONCE as usize) {
                let batch = self.deletion(table, key, first);
                let [deleted, is_watched] = throttled(session.numbers(&batch)).await.during(&table.name)?;
                self.is_last &= deleted == 0 && is_watched == 0;
                if is_watched == 1 {
                    // The next pass's check names the slot.
                    return Ok(());
                }
                self.percent.set(self.done + first, self.all);
            }
            self.done += table.pages;
        }
        Ok(())
    }

    /// Waiting for the followers keeps them from falling behind. A new logical slot waits for every transaction that
    /// has an id, so with one taken first, no slot can come to see this deletion.
    fn deletion(&self, table: &Table, key: &Column, first_page: u64) -> String {
        format!(
            "SET LOCAL synchronous_commit = on;
             WITH slots AS MATERIALIZED (SELECT CASE WHEN pg_current_xact_id() IS NOT NULL
                 THEN EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database()) END),
             gone AS (DELETE FROM ONLY {} WHERE ctid >= '({first_page},0)' AND ctid < '({},0)'
                 AND NOT ({}) AND {} AND NOT (TABLE slots) RETURNING 1)
             SELECT count(*), (TABLE slots)::int FROM gone",
            table.name,
            first_page + PAGES_AT_ONCE,
            key.is_in(&self.order.keep),
            key.is_in(&self.order.within)
        )
    }
}
