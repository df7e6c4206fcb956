//! A router in front of plain servers on loopback, for benchmarks and for clients' own test suites.
//!
//!     loopback PORT SHARDING-AS-JSON SHARD-PORT...
//!
//! The servers need the superuser `shardwright_agent` with the password `secret`. With `CERTIFICATE` and `KEY`, which
//! name files, clients may use TLS. With `valkey` or `valkey-async` for the sharding, the servers are Valkey's, and
//! `default` has that password. Under `valkey` each needs a follower.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::{env, fs};

use protocol::KeyRange;
use protocol::access::Certificates;
use protocol::router::{Protocol, RouterConfig, ShardAccess};
use shardwright_router::topology::Quorum;
use shardwright_router::{Routing, postgres, valkey};
use tokio::net::TcpListener;

type Error = Box<dyn std::error::Error + Send + Sync>;

fn main() -> Result<(), Error> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [own, sharding, ports @ ..] = &arguments[..] else { return Err("see the usage in this file".into()) };
    let protocol = if sharding.starts_with("valkey") { Protocol::Valkey } else { Protocol::Postgres };
    let shard = |(port, range): (&String, KeyRange)| ShardAccess {
        name: port.clone(),
        range,
        admin_password: "secret".into(),
        ..ShardAccess::default()
    };
    let file = |variable| fs::read_to_string(env::var(variable).ok()?).ok();
    let certificates = file("CERTIFICATE").zip(file("KEY"));
    let config = RouterConfig {
        protocol,
        host: "localhost".into(),
        waits_for_followers: sharding == "valkey",
        sharding: serde_json::from_str(if protocol == Protocol::Valkey { "{}" } else { sharding })?,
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
    let own = address(own)?;
    shardwright_router::block_on(async || match protocol {
        Protocol::Postgres => serve(postgres::Router::new(own), config, own).await,
        Protocol::Valkey => serve(Arc::<valkey::Router>::default(), config, own).await,
    })?
}

fn address(port: &str) -> Result<SocketAddr, Error> {
    Ok((Ipv4Addr::LOCALHOST, port.parse()?).into())
}

async fn serve(router: Arc<impl Routing>, config: RouterConfig, own: SocketAddr) -> Result<(), Error> {
    router.configure(config, &BTreeSet::new())?;
    for shard in router.topology().known() {
        shard.gate.resume(address(&shard.name)?);
        shard.set_trimming(false);
        shard.set_quorum(Quorum { acks: 1, ..Quorum::default() });
    }
    router.serve([TcpListener::bind(own).await?, TcpListener::bind(address("0")?).await?]).await;
    Ok(())
}
