//! SQL sessions.

use serde::de::DeserializeOwned;
use tokio_postgres::{Config, NoTls, SimpleQueryMessage, Socket, config::SslMode, tls::MakeTlsConnect, types::ToSql};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::config::PORT;
use crate::{
    agent::{During, Error, Result, inputs::Account, tls::Tls},
    api::pod_layout::RUN_DIRECTORY,
};

/// The agent's own work neither waits for followers nor falls under users' limits, and stays out of the log.
const OPTIONS: &str = "-c synchronous_commit=local -c statement_timeout=0 -c lock_timeout=1s -c default_transaction_read_only=off \
                       -c log_statement=none -c log_min_error_statement=panic -c log_min_duration_statement=-1 -c search_path=pg_catalog";

type Opened = std::result::Result<Session, tokio_postgres::Error>;

pub struct Session(tokio_postgres::Client);

impl Session {
    /// Connects to the local socket.
    pub async fn open(admin: &Account) -> Opened {
        Self::open_database(admin, "postgres").await
    }

    /// The session in `slot`, opened anew if need be.
    pub async fn reuse<'a>(slot: &'a mut Option<Self>, admin: &Account) -> Result<&'a Self> {
        let session = match slot.take().filter(|session| !session.0.is_closed()) {
            Some(session) => session,
            None => Self::open(admin).await.map_err(explain)?,
        };
        Ok(slot.insert(session))
    }

    pub async fn open_database(admin: &Account, database: &str) -> Opened {
        Self::connect(config(admin, database).host(RUN_DIRECTORY), NoTls).await
    }

    /// With each one's name.
    pub async fn open_each_database(admin: &Account) -> Result<Vec<(String, Self)>> {
        let names = "SELECT json_agg(datname) FROM pg_database WHERE datallowconn AND NOT datistemplate";
        let mut sessions = Vec::new();
        for name in Self::open(admin).await.map_err(explain)?.json::<Vec<String>>(names).await? {
            let session = Self::open_database(admin, &name).await.map_err(explain)?;
            sessions.push((name, session));
        }
        Ok(sessions)
    }

    pub async fn open_peer(address: &str, account: &Account, tls: Option<&Tls>) -> Opened {
        let mut config = config(account, "postgres");
        let Some(tls) = tls else { return Self::connect(config.host(address), NoTls).await };
        match address.parse() {
            Ok(address) => config.hostaddr(address).host(&tls.name),
            Err(_) => config.host(address),
        };
        Self::connect(config.ssl_mode(SslMode::Require), MakeRustlsConnect::new((*tls.client).clone())).await
    }

    async fn connect<T: MakeTlsConnect<Socket, Stream: Send + 'static>>(config: &Config, tls: T) -> Opened {
        let (client, connection) = config.connect(tls).await?;
        tokio::spawn(connection);
        Ok(Self(client))
    }

    /// Runs the statements that a query finds, one to a row. One that fails keeps no other from running.
    pub async fn run_found(&self, query: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result {
        let mut result = Ok(());
        for row in self.0.query(query, parameters).await.map_err(explain)? {
            result = result.and(self.0.batch_execute(row.try_get(0).map_err(explain)?).await.map_err(explain));
        }
        result
    }

    /// The first row as text; empty if there is none, and null as an empty string.
    pub async fn row(&self, sql: &str) -> Result<Vec<String>> {
        let messages = self.0.simple_query(sql).await.map_err(explain)?;
        let row = messages
            .iter()
            .find_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None });
        Ok(row
            .iter()
            .flat_map(|row| {
                (0..row.len()).map(|index| row.try_get(index).ok().flatten().unwrap_or_default().to_owned())
            })
            .collect())
    }

    /// The one value of a query, which is JSON.
    pub async fn json<T: DeserializeOwned>(&self, sql: &str) -> Result<T> {
        serde_json::from_str(&self.row(sql).await?.concat()).during("reading PostgreSQL's answer")
    }

    /// A row of whole numbers.
    pub async fn numbers<const N: usize>(&self, sql: &str) -> Result<[u64; N]> {
        numbers(self.row(sql).await?)
    }
}

fn config(account: &Account, database: &str) -> Config {
    let mut config = Config::new();
    config.port(PORT).user(&account.username).password(&account.password);
    config.dbname(database).application_name("shardwright").options(OPTIONS);
    config
}

pub fn numbers<const N: usize>(row: Vec<String>) -> Result<[u64; N]> {
    let row: Vec<u64> = row.iter().filter_map(|value| value.parse().ok()).collect();
    row.try_into().map_err(|_| Error("PostgreSQL gave an unexpected answer".into()))
}

pub fn explain(error: tokio_postgres::Error) -> Error {
    Error(error.as_db_error().map_or_else(|| error.to_string(), |error| error.message().to_owned()))
}
