//! Routers in front of plain servers, in [a pod on loopback](in_pod).

mod answers;
mod commits;
mod comparison;
mod followers;
mod reads;
mod sessions;
mod tpch;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::Arc;

use agent::loopback::{PASSWORD, Pod, eventually, in_pod};
use protocol::pod_layout::AGENT_DIRECTORY;
use protocol::router::{ADMIN, RouterConfig, ShardAccess};
use protocol::{KeyRange, Sharding};
use tokio::net::TcpListener;
use tokio_postgres::types::{FromSql, ToSql, Type};
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::Router;
use crate::Routing;

/// Two routers of one group listen on these ports.
const ROUTERS: [u16; 2] = [6432, 6433];
/// Each also listens this much higher, for clients that read from followers.
const FOR_FOLLOWERS: u16 = 100;
/// A server with no router, which has the right answers.
const PLAIN: u16 = 5400;
/// The shards listen on the ports from this one on.
const SHARDS: u16 = 5401;
/// With two shards, these keys are on the first and on the second.
const KEYS: [u32; 2] = [1, 2];

const REFUSED: &str = "0A000";
const SCHEMA: &str = include_str!("schema.sql");

fn address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn data(port: u16) -> String {
    format!("{AGENT_DIRECTORY}/{port}")
}

struct Group {
    pod: Pod,
    routers: [Arc<Router>; 2],
    config: RouterConfig,
}

/// Runs a test on a group whose database `app` is empty, with the servers of this major version.
fn with_group(major: u32, shards: u32, test: impl AsyncFnOnce(Group)) {
    in_pod(&[&format!("postgresql={major}")], async |pod| test(Group::start(pod, shards).await).await);
}

impl Group {
    async fn start(pod: Pod, shards: u32) -> Self {
        let (template, password) = (data(0), format!("{AGENT_DIRECTORY}/password"));
        std::fs::write(&password, PASSWORD).unwrap();
        let flags =
            ["--no-sync", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C.UTF-8", "-U", ADMIN, "--pwfile"];
        pod.run(Command::new("initdb").args(flags).args([&password, &template])).await.unwrap();
        let shard = |(range, port): (KeyRange, u16)| ShardAccess {
            name: port.to_string(),
            range,
            admin_password: PASSWORD.into(),
            passwords: [("app".into(), PASSWORD.into())].into(),
            ..ShardAccess::default()
        };
        let tables = [("tenants", "id"), ("orders", "o_orderkey"), ("lineitem", "l_orderkey")];
        let tables = tables.map(|(table, key)| (table.into(), key.into())).into();
        let config = RouterConfig {
            sharding: Sharding { column: Some("tenant_id".into()), tables, ..Sharding::default() },
            shards: KeyRange::equal_parts(shards).into_iter().zip(SHARDS..).map(shard).collect(),
            passwords: [("app".into(), PASSWORD.into())].into(),
            peers: ROUTERS.map(address).into(),
            peer_token: "token".into(),
            max_clients: 100,
            connections: 20,
            gather_limit: protocol::router::USUAL_GATHER_LIMIT,
            ..RouterConfig::default()
        };
        let group = Self { pod, routers: ROUTERS.map(|port| Router::new(address(port))), config };
        for port in (PLAIN..).take(shards as usize + 1) {
            group.pod.run(Command::new("cp").args(["-a", &template, &data(port)])).await.unwrap();
            let admin = group.start_server(port).await;
            admin.query(&format!("CREATE ROLE app LOGIN CREATEDB CREATEROLE PASSWORD '{PASSWORD}'")).await;
            // Each server's objects get other OIDs.
            admin.query(&"CREATE TYPE skipped AS (); DROP TYPE skipped;".repeat((port - PLAIN).into())).await;
            admin.query("CREATE DATABASE app OWNER app").await;
        }
        group.configure(|_| {});
        for (router, port) in group.routers.iter().zip(ROUTERS) {
            let listen = async |port| TcpListener::bind(address(port)).await.unwrap();
            tokio::spawn(router.clone().serve([listen(port).await, listen(port + FOR_FOLLOWERS).await]));
        }
        group
    }

    async fn start_server(&self, port: u16) -> Client {
        let mut server = Command::new("postgres");
        server.args([
            "-D",
            &data(port),
            "-F",
            "-k",
            AGENT_DIRECTORY,
            "-p",
            &port.to_string(),
            "--max_prepared_transactions=100",
        ]);
        self.pod.processes.spawn(&mut server, false).unwrap();
        eventually(async || Client::open(port, &format!("user={ADMIN} dbname=postgres")).await.ok()).await
    }

    /// Runs a client's program as the application.
    async fn run(&self, port: u16, program: &str, arguments: &[&str]) -> String {
        let login =
            [("PGHOST", "127.0.0.1"), ("PGUSER", "app"), ("PGPASSWORD", PASSWORD), ("PGPORT", &port.to_string())];
        self.pod.run(Command::new(program).args(arguments).envs(login)).await.unwrap()
    }

    fn configure(&self, change: impl Fn(&mut RouterConfig)) {
        let mut config = self.config.clone();
        change(&mut config);
        for router in &self.routers {
            router.configure(config.clone(), &BTreeSet::new()).unwrap();
            for shard in router.topology.known().iter().filter(|shard| !shard.gate.is_open()) {
                shard.gate.resume(address(shard.name.parse().unwrap()));
                shard.set_trimming(false);
            }
        }
    }
}

struct Client(tokio_postgres::Client);

/// Lines, or an error's [`code`].
type Answer = Result<Vec<String>, String>;

fn sorted(mut answer: Answer) -> Answer {
    answer.iter_mut().for_each(|lines| lines.sort());
    answer
}

/// A value of any type, with its bytes escaped.
struct Raw(String);

impl FromSql<'_> for Raw {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Self(raw.escape_ascii().to_string()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// An error's SQLSTATE, or what has become of the connection.
fn code(error: tokio_postgres::Error) -> String {
    println!("{:?}", error.as_db_error().map(|it| (it.message(), it.hint())));
    error.code().map_or_else(|| error.to_string(), |code| code.code().into())
}

impl Client {
    async fn open(port: u16, options: &str) -> Result<Self, String> {
        let options = format!("host=127.0.0.1 port={port} user=app dbname=app password={PASSWORD} {options}");
        let (client, connection) = tokio_postgres::connect(&options, NoTls).await.map_err(code)?;
        tokio::spawn(connection);
        Ok(Self(client))
    }

    /// The application's, to a router or a server.
    async fn to(port: u16) -> Self {
        Self::open(port, "").await.unwrap()
    }

    /// Each row, with `|` between its values, and each command's count of rows after `#`.
    async fn replies(&self, sql: &str) -> Answer {
        let messages = self.0.simple_query(sql).await.map_err(code)?;
        let lines = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                Some(Vec::from_iter((0..row.len()).map(|it| row.get(it).unwrap_or("NULL"))).join("|"))
            }
            SimpleQueryMessage::CommandComplete(rows) => Some(format!("#{rows}")),
            _ => None,
        });
        Ok(lines.collect())
    }

    /// Each row with its columns' names and types, in the extended protocol. Values come in binary there.
    async fn prepared(&self, sql: &str, values: &[&(dyn ToSql + Sync)]) -> Answer {
        let rows = self.0.query(sql, values).await.map_err(code)?;
        let line = |row: &tokio_postgres::Row| {
            let values = row.columns().iter().enumerate();
            let values = values
                .map(|(place, it)| (it.name(), it.type_().name(), row.get::<_, Option<Raw>>(place).map(|it| it.0)));
            format!("{:?}", Vec::from_iter(values))
        };
        Ok(rows.iter().map(line).collect())
    }

    async fn query(&self, sql: &str) -> String {
        let replies = self.replies(sql).await.unwrap_or_else(|code| panic!("{code}, in: {sql}"));
        Vec::from_iter(replies.into_iter().filter(|line| !line.starts_with('#'))).join("\n")
    }

    async fn error(&self, sql: &str) -> String {
        self.replies(sql).await.expect_err(sql)
    }
}
