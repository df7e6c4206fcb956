//! A pooler's metrics, summed over its users and databases.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use protocol::pooler::{POOL_SIZE, PORT};
use runtime::metrics::{self, Labels, labels};
use tokio::time::timeout;

use super::SharedState;
use super::console::{Console, Row};
use crate::driver::statistics::Statistics;
use crate::{Options, Result, Shared};

const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve(shared: Arc<Shared<SharedState>>, pod: Options) {
    let own = labels([("shard", &pod.shard), ("pooler", &pod.name)]);
    let routes = Router::new().route("/metrics", get(scrape)).with_state((shared, own));
    crate::metrics::listen(pod.any_address(), routes).await;
}

async fn scrape(State((shared, own)): State<(Arc<Shared<SharedState>>, Labels)>) -> impl IntoResponse {
    let mut out = Statistics::new(own);
    let (is_ready, is_paused) = shared.with(|it, _| (it.caller.state.is_ready(), it.caller.state.is_paused()));
    out.gauge("pooler_ready", "Whether it takes clients", is_ready.into());
    out.gauge("pooler_paused", "Whether new queries wait for a leader", is_paused.into());
    // Figures that PgBouncer does not give in time are left out.
    drop(timeout(TIMEOUT, read(&mut out)).await);
    metrics::respond(&[&out.registry])
}

async fn read(out: &mut Statistics) -> Result {
    let console = Console::open(PORT).await?;
    let (pools, totals) = (console.show("POOLS").await?, console.show("STATS").await?);
    let sum = |rows: &[Row], column| numbers(rows, column).sum::<u64>();
    let clients = [("active", sum(&pools, "cl_active")), ("waiting", sum(&pools, "cl_waiting"))];
    out.gauges("pooler_clients", "Clients' connections", "state", clients);
    let idle = sum(&pools, "sv_idle") + sum(&pools, "sv_used");
    out.gauges(
        "pooler_servers",
        "Connections to the leader",
        "state",
        [("active", sum(&pools, "sv_active")), ("idle", idle)],
    );
    let mut settings = console.run("SHOW CONFIG").await?;
    settings.retain(|setting| setting.get("key").is_some_and(|key| key == POOL_SIZE));
    out.gauge("pooler_pool_size", "Connections that each user and database may have", sum(&settings, "value"));
    let longest = numbers(&pools, "maxwait").max().unwrap_or(0);
    out.gauge("pooler_longest_wait_seconds", "How long the first waiting client has waited", longest);
    out.counter("pooler_transactions", "Transactions that it has passed on", sum(&totals, "total_xact_count"));
    Ok(())
}

fn numbers(rows: &[Row], column: &str) -> impl Iterator<Item = u64> {
    rows.iter().filter_map(move |row| row.get(column)?.parse().ok())
}
