//! Test support: the databases in `tests/databases`, to put through operations.

use std::process::Command;

use protocol::pod_layout::AGENT_DIRECTORY;

use super::{PASSWORD, Pod, Server};

/// A file of the awkward database. Every other part needs [`Part::Objects`] first.
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Part {
    Objects,
    Publications,
    Subscription,
    Unlogged,
    SplitObstacles,
    UpgradeObstacles,
    /// Comes last, since its triggers fire on whatever follows.
    EventTriggers,
}

/// The parts that no operation has a reason to refuse or to change.
pub const AWKWARD: &[Part] = &[Part::Objects, Part::EventTriggers];

impl Pod {
    /// Loads parts of the awkward database into database `app`.
    pub async fn load(&self, server: Server, parts: &[Part]) {
        server.create_app().await;
        for part in parts {
            let mut psql = Command::new("psql");
            psql.args(["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--single-transaction", "--file"]);
            psql.arg(format!("tests/databases/awkward/{part}.sql")).arg(server.uri("postgres", "app"));
            self.run(&mut psql).await.unwrap();
        }
    }

    /// Has Django migrate database `app` and add twelve tenants, as role `app`. The pod needs the package `django`.
    pub async fn use_django(&self, server: Server) {
        server.create_app().await;
        let mut python = Command::new("/programs/django/bin/python");
        python.args(["-B", "tests/databases/django/use.py"]).env("PGHOST", "127.0.0.1");
        python.env("PGPORT", server.port.to_string()).env("PGUSER", "app").env("PGPASSWORD", PASSWORD);
        self.run(&mut python).await.unwrap();
    }

    /// Has Airflow migrate database `app` and add a variable, as role `app`. The pod needs the package `airflow`.
    pub async fn use_airflow(&self, server: Server) {
        server.create_app().await;
        let logins = "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager";
        for arguments in [&["db", "migrate"][..], &["variables", "set", "greeting", "grüß dich"]] {
            let mut airflow = Command::new("/programs/airflow/bin/airflow");
            airflow.args(arguments).env("AIRFLOW_HOME", format!("{AGENT_DIRECTORY}/airflow"));
            airflow.env("AIRFLOW__CORE__AUTH_MANAGER", logins);
            self.run(airflow.env("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", server.uri("app", "app"))).await.unwrap();
        }
    }
}

impl Server {
    /// Gives a plain server the role and the database that a tablet begins with.
    pub async fn create_app(self) {
        if self.admin("postgres", "SELECT 1 FROM pg_database WHERE datname = 'app'").await.is_empty() {
            self.admin("postgres", "CREATE ROLE app LOGIN PASSWORD 'secret'").await;
            self.admin("postgres", "CREATE DATABASE app OWNER app").await;
        }
    }
}
