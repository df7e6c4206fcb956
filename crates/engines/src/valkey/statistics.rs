//! Valkey's figures for Prometheus.

use agent::driver::statistics::Statistics;
use agent::{During, Result};

use super::{connect, number, parse_info};

pub async fn read(password: &str, out: &mut Statistics) -> Result {
    let text: String = redis::cmd("INFO").query_async(&mut connect(password).await?).await.during("INFO")?;
    let info = parse_info(&text);
    for (name, help, field) in [
        ("valkey_connections", "Clients' connections", "connected_clients"),
        ("valkey_memory_bytes", "The memory that it has allocated", "used_memory"),
        ("valkey_max_memory_bytes", "maxmemory, or 0 for no limit", "maxmemory"),
    ] {
        out.gauge(name, help, number(&info, field));
    }
    for (name, help, field) in [
        ("valkey_commands", "Commands that it has run", "total_commands_processed"),
        ("valkey_hits", "Reads that found their key", "keyspace_hits"),
        ("valkey_misses", "Reads that did not", "keyspace_misses"),
        ("valkey_evictions", "Keys that it has dropped for want of memory", "evicted_keys"),
    ] {
        out.counter(name, help, number(&info, field));
    }
    Ok(())
}
