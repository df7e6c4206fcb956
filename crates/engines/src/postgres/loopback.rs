//! Test support: a PostgreSQL tablet, and plain servers beside it, in [a pod on loopback](in_pod).

pub mod comparison;
pub mod databases;
mod pairs;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use agent::Result;
use agent::driver::Driver;
use agent::driver::replicate::Replicate;
pub use agent::loopback::{PASSWORD, eventually};
use protocol::Quorum;
use protocol::access::Access;
use protocol::pod_layout::AGENT_DIRECTORY;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::config::PORT;
use super::{Postgres, sql};

/// A pod that has PostgreSQL's programs.
#[derive(Clone)]
pub struct Pod(agent::loopback::Pod);

impl std::ops::Deref for Pod {
    type Target = agent::loopback::Pod;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

pub fn in_pod(packages: &[&str], test: impl AsyncFnOnce(Pod)) {
    agent::loopback::in_pod(packages, async |pod| test(Pod(pod)).await);
}

impl Pod {
    /// A new shard of one tablet, which leads and has the programs that come first on the `PATH`.
    pub(super) async fn postgres(&self, config: &[(&str, &str)]) -> Postgres {
        self.mount("postgres", config, &Access::default());
        let mut tablet: Postgres = self.driver().await;
        tablet.initialize().await.unwrap();
        tablet.lead().await.unwrap();
        tablet
    }

    /// Starts a new server that has nothing to do with Shardwright. `initdb` has more flags for that program.
    pub(super) async fn server(&self, major: u32, port: u16, initdb: &[&str], config: &[(&str, &str)]) -> Server {
        let server = Server { port };
        let password = server.data().with_extension("password");
        fs::write(&password, PASSWORD).unwrap();
        let mut command = program(major, "initdb");
        command.args(["--no-sync", "--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8"]);
        command.args(["--locale=C.UTF-8"]).args(initdb).arg("--pwfile").arg(password).arg(server.data());
        self.run(&mut command).await.unwrap();
        self.start_server(major, server, config).await;
        server
    }

    /// Starts a plain server on whatever is in its [`Server::data`].
    pub(super) async fn start_server(&self, major: u32, server: Server, config: &[(&str, &str)]) {
        let mut command = program(major, "postgres");
        command.arg("-D").arg(server.data()).args(["-F", "-k", AGENT_DIRECTORY, "-p", &server.port.to_string()]);
        command.args(config.iter().map(|(name, value)| format!("--{name}={value}")));
        let engine = self.processes.spawn(command.env("LOCPATH", server.locales()), true).unwrap();
        eventually(async || {
            assert!(engine.is_running(), "{}", engine.failure().await);
            server.connect("postgres", "postgres").await.ok()
        })
        .await;
    }
}

/// A program of a PostgreSQL version that is installed in the pod.
pub fn program(major: u32, name: &str) -> Command {
    Command::new(format!("/programs/postgresql-{major}/bin/{name}"))
}

impl Postgres {
    /// Starts the engine on the data that it has, and promotes it as a shard's only tablet.
    pub(super) async fn lead(&mut self) -> Result {
        self.start(false).await?;
        self.read_final_position().await?;
        self.promote(1, &Quorum::default(), false).await
    }
}

/// A server on loopback, as its clients see it.
#[derive(Clone, Copy)]
pub struct Server {
    pub port: u16,
}

impl Server {
    pub const TABLET: Self = Self { port: PORT };

    /// Where a plain server has its data.
    pub fn data(self) -> PathBuf {
        format!("{AGENT_DIRECTORY}/server-{}", self.port).into()
    }

    /// Where a plain server finds the locales that the tablet lacks.
    pub fn locales(self) -> PathBuf {
        self.data().with_extension("locales")
    }

    pub fn uri(self, user: &str, database: &str) -> String {
        format!("postgresql://{user}:{PASSWORD}@127.0.0.1:{}/{database}", self.port)
    }

    /// Logs in as an application would, with none of the agent's options.
    pub async fn connect(self, user: &str, database: &str) -> Result<Client> {
        let (client, connection) =
            tokio_postgres::connect(&self.uri(user, database), NoTls).await.map_err(sql::explain)?;
        tokio::spawn(connection);
        Ok(Client(client))
    }

    /// Runs statements as the application, in its database.
    pub async fn app(self, sql: &str) -> String {
        self.connect("app", "app").await.unwrap().query(sql).await
    }

    /// Runs statements as the superuser.
    pub async fn admin(self, database: &str, sql: &str) -> String {
        self.connect("postgres", database).await.unwrap().query(sql).await
    }
}

pub struct Client(pub tokio_postgres::Client);

impl Client {
    /// The rows of all statements, as `psql --no-align --tuples-only` prints them.
    pub async fn try_query(&self, sql: &str) -> Result<String> {
        let messages = self.0.simple_query(sql).await.map_err(sql::explain)?;
        let rows = messages.iter().filter_map(|message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            Some((0..row.len()).map(|index| row.get(index).unwrap_or_default()).collect::<Vec<_>>().join("|"))
        });
        Ok(rows.collect::<Vec<_>>().join("\n"))
    }

    pub async fn query(&self, sql: &str) -> String {
        self.try_query(sql).await.unwrap_or_else(|error| panic!("{error}, in: {sql}"))
    }
}

#[test]
fn the_application_owns_its_database_on_a_new_tablet_and_a_plain_server_runs_beside_it() {
    in_pod(&["postgresql=18", "postgresql=14"], async |pod| {
        let _tablet = pod.postgres(&[("work_mem", "7MB")]).await;
        assert_eq!(Server::TABLET.app("CREATE TABLE t AS SELECT 1 a, 2 b; TABLE t; SHOW work_mem").await, "1|2\n7MB");
        let old = pod.server(14, 5433, &[], &[]).await;
        assert!(old.admin("postgres", "SHOW server_version").await.starts_with("14."));
    });
}
