//! SQL sessions.

use tokio_postgres::{Config, NoTls, SimpleQueryMessage};

use super::config::PORT;
use crate::{
    agent::{Error, Result, inputs::Account},
    api::protocol::RUN_DIRECTORY,
};

/// The agent's own work neither waits for followers nor falls under users' limits, and stays out of the log.
const OPTIONS: &str = "-c synchronous_commit=local -c statement_timeout=0 -c default_transaction_read_only=off \
                       -c log_statement=none -c log_min_error_statement=panic -c log_min_duration_statement=-1 -c search_path=pg_catalog";

pub struct Session(tokio_postgres::Client);

impl Session {
    /// Connects to a peer, or to the local socket.
    pub async fn open(address: Option<&str>, admin: &Account) -> std::result::Result<Self, tokio_postgres::Error> {
        let mut config = Config::new();
        config.host(address.unwrap_or(RUN_DIRECTORY)).port(PORT).user(&admin.username).password(&admin.password);
        let (client, connection) =
            config.dbname("postgres").application_name("shardwright").options(OPTIONS).connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(Self(client))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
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

    /// A row of whole numbers.
    pub async fn numbers<const N: usize>(&self, sql: &str) -> Result<[u64; N]> {
        let row: Vec<u64> = self.row(sql).await?.iter().filter_map(|value| value.parse().ok()).collect();
        row.try_into().map_err(|_| Error("PostgreSQL gave an unexpected answer".into()))
    }
}

pub fn explain(error: tokio_postgres::Error) -> Error {
    Error(error.as_db_error().map_or_else(|| error.to_string(), |error| error.message().to_owned()))
}
