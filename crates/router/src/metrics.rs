//! A router's metrics.

use agent::driver::statistics::Statistics;
use runtime::metrics::Labels;

use crate::Routing;

pub fn read(router: &impl Routing, own: Labels) -> Statistics {
    let (mut out, (all, waiting)) = (Statistics::new(own), router.clients());
    let clients = [("active", all.saturating_sub(waiting) as u64), ("waiting", waiting as u64)];
    out.gauges("router_clients", "Clients' connections", "state", clients);
    let shards = router.topology().layout().map(|layout| layout.shards.clone()).unwrap_or_default();
    let paused = shards.iter().map(|shard| (shard.name.as_str(), (!shard.gate.is_open()).into()));
    out.gauges("router_paused", "Whether clients wait for the shard's leader", "shard", paused);
    router.read_statistics(&mut out);
    out
}
