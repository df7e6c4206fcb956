//! A router's metrics.

use std::sync::atomic::Ordering::Relaxed;

use agent::driver::statistics::Statistics;
use runtime::metrics::Labels;

use crate::postgres::{Counters, Router, Shard};

pub fn read(router: &Router, own: Labels) -> Statistics {
    let mut out = Statistics::new(own);
    let (all, waiting) = (router.clients.count() as u64, router.clients.waiting.load(Relaxed) as u64);
    out.gauges(
        "router_clients",
        "Clients' connections",
        "state",
        [("active", all.saturating_sub(waiting)), ("waiting", waiting)],
    );
    let shards = router.topology.layout().map(|layout| layout.shards.clone()).unwrap_or_default();
    let mut of_shards = |name, help, value: fn(&Shard) -> usize| {
        out.gauges(name, help, "shard", shards.iter().map(|shard| (shard.name.as_str(), value(shard) as u64)));
    };
    of_shards("router_paused", "Whether new transactions wait for the shard's leader", |shard| {
        (!shard.gate.is_open()).into()
    });
    of_shards("router_servers_active", "Connections to the shard that are in use", |shard| shard.pool.counts().0);
    of_shards("router_servers_idle", "Connections to the shard that are idle", |shard| shard.pool.counts().1);
    let Counters { transactions, commits_across_shards, refusals, deadlocks, recovered } = &router.counters;
    for (name, help, count) in [
        ("router_transactions", "Transactions that it has passed on", transactions),
        ("router_commits_across_shards", "Transactions that have written several shards", commits_across_shards),
        ("router_refusals", "Statements that have failed with SQLSTATE 0A000", refusals),
        ("router_deadlocks", "Deadlocks across shards that it has ended", deadlocks),
        (
            "router_recovered_transactions",
            "Prepared transactions that it has finished for a router that failed",
            recovered,
        ),
    ] {
        out.counter(name, help, count.load(Relaxed));
    }
    out
}
