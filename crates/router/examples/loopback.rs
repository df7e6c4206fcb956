//! A router in front of plain servers on loopback, for benchmarks and for clients' own test suites.
//!
//!     loopback PORT SHARDING-AS-JSON SHARD-PORT...
//!
//! The servers need the superuser `shardwright_agent` with the password `secret`. With `CERTIFICATE` and `KEY`, which
//! name files, clients may use TLS.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::{env, fs};

use protocol::KeyRange;
use protocol::access::Certificates;
use protocol::router::{RouterConfig, ShardAccess};
use shardwright_router::postgres::Router;
use tokio::net::TcpListener;

type Error = Box<dyn std::error::Error + Send + Sync>;

fn main() -> Result<(), Error> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [own, sharding, ports @ ..] = &arguments[..] else { return Err("see the usage in this file".into()) };
    let address = |port: &String| port.parse().map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let shard = |(port, range): (&String, KeyRange)| ShardAccess {
        name: port.clone(),
        range,
        admin_password: "secret".into(),
        ..ShardAccess::default()
    };
    let file = |variable| fs::read_to_string(env::var(variable).ok()?).ok();
    let certificates = file("CERTIFICATE").zip(file("KEY"));
    let config = RouterConfig {
        sharding: serde_json::from_str(sharding)?,
        shards: ports.iter().zip(KeyRange::equal_parts(ports.len().try_into()?)).map(shard).collect(),
        certificates: certificates.map(|(chain, key)| Certificates {
            authorities: vec![chain.clone()],
            chain,
            key,
            ..Default::default()
        }),
        max_clients: 20_000,
        gather_limit: protocol::router::USUAL_GATHER_LIMIT,
        connections: env::var("CONNECTIONS").map_or(Ok(80), |count| count.parse())?,
        ..RouterConfig::default()
    };
    shardwright_router::block_on(async || {
        let router = Router::new(address(own)?);
        router.configure(config, &BTreeSet::new())?;
        for shard in router.topology.known() {
            shard.gate.resume(address(&shard.name)?);
            shard.set_trimming(false);
        }
        let for_followers = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        router.serve(TcpListener::bind(address(own)?).await?, for_followers).await;
        Ok(())
    })?
}
