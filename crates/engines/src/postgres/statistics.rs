//! PostgreSQL's figures for Prometheus, summed over its databases.

use std::collections::BTreeMap;

use agent::Result;
use agent::driver::statistics::Statistics;
use agent::inputs::Account;
use serde::Deserialize;

use super::sql::{self, Session};

const FIGURES: &str = "WITH clients AS (SELECT * FROM pg_stat_activity WHERE backend_type = 'client backend')
    SELECT json_build_object(
    'active', (SELECT count(*) FROM clients WHERE state = 'active'),
    'idle', (SELECT count(*) FROM clients WHERE state = 'idle'),
    'idle_in_transaction', (SELECT count(*) FROM clients WHERE state LIKE 'idle in transaction%'),
    'max_connections', current_setting('max_connections')::int,
    'longest_transaction', (SELECT greatest(0, extract(epoch FROM now() - min(xact_start))::int8) FROM clients),
    'commits', (SELECT sum(xact_commit) FROM pg_stat_database),
    'rollbacks', (SELECT sum(xact_rollback) FROM pg_stat_database),
    'deadlocks', (SELECT sum(deadlocks) FROM pg_stat_database),
    'size', (SELECT sum(pg_database_size(oid)) FROM pg_database),
    'age', (SELECT max(age(datfrozenxid)) FROM pg_database),
    'slots', (SELECT coalesce(json_object_agg(slot_name, json_build_array(active, greatest(0,
        CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END - restart_lsn))), '{}')
        FROM pg_replication_slots WHERE NOT temporary))";

#[derive(Deserialize)]
struct Figures {
    active: u64,
    idle: u64,
    idle_in_transaction: u64,
    max_connections: u64,
    longest_transaction: u64,
    commits: u64,
    rollbacks: u64,
    deadlocks: u64,
    size: u64,
    age: u64,
    /// Whether each slot is in use, and how much log it keeps. A slot's name has only letters, digits and `_`.
    slots: BTreeMap<String, (bool, u64)>,
}

pub async fn read(admin: &Account, out: &mut Statistics) -> Result {
    let session = Session::open(admin).await.map_err(sql::explain)?;
    // A scrape that gives up must not leave its query running.
    session.row("SET statement_timeout = '5s'").await?;
    let figures: Figures = session.json(FIGURES).await?;

    let states =
        [("active", figures.active), ("idle", figures.idle), ("idle_in_transaction", figures.idle_in_transaction)];
    out.gauges("postgres_connections", "Clients' sessions", "state", states);
    out.gauge("postgres_max_connections", "The most sessions that it takes", figures.max_connections);
    out.gauge("postgres_longest_transaction_seconds", "The age of the oldest open one", figures.longest_transaction);
    out.counter("postgres_commits", "Transactions that have committed", figures.commits);
    out.counter("postgres_rollbacks", "Transactions that have rolled back", figures.rollbacks);
    out.counter("postgres_deadlocks", "Deadlocks that it has broken", figures.deadlocks);
    out.gauge("postgres_size_bytes", "The size of its databases, without the log", figures.size);
    out.gauge("postgres_transaction_id_age", "Ids since the oldest unfrozen one; writes stop near 2^31", figures.age);
    let slots = || figures.slots.iter().map(|(name, slot)| (name.as_str(), *slot));
    let active = slots().map(|(name, (is_active, _))| (name, is_active.into()));
    out.gauges("postgres_slot_active", "Whether a replication slot is in use", "slot", active);
    let kept = slots().map(|(name, (_, bytes))| (name, bytes));
    out.gauges("postgres_slot_kept_bytes", "The log that a replication slot holds back", "slot", kept);
    Ok(())
}
