//! PgBouncer's admin console. It takes only simple queries, and needs no password from its own user on the socket.

use std::collections::BTreeMap;

use protocol::pod_layout::RUN_DIRECTORY;
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};

use crate::{Error, Result};

/// Keyed by column name, since the columns differ between versions.
pub type Row = BTreeMap<String, String>;

pub struct Console(Client);

impl Console {
    pub async fn open(port: u16) -> Result<Self> {
        let mut config = Config::new();
        config.host(RUN_DIRECTORY).port(port).user("pgbouncer").dbname("pgbouncer");
        let (client, connection) = config.connect(NoTls).await.map_err(explain)?;
        tokio::spawn(connection);
        Ok(Self(client))
    }

    pub async fn run(&self, command: &str) -> Result<Vec<Row>> {
        let messages = self.0.simple_query(command).await.map_err(explain)?;
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        let named = rows.map(|row| {
            let columns = row.columns().iter().enumerate();
            columns
                .filter_map(|(index, column)| Some((column.name().into(), row.try_get(index).ok()??.into())))
                .collect()
        });
        Ok(named.collect())
    }

    /// Returns true once no server connection is in use, or false at once if another `PAUSE` came first.
    pub async fn pause(&self) -> Result<bool> {
        match self.run("PAUSE").await {
            // The console has one code for all its refusals.
            Err(Error::Refused { answer, .. }) if answer.contains("already") => Ok(false),
            paused => paused.map(|_| true),
        }
    }

    /// The rows of a `SHOW` that are about clients' databases, and not the console's own.
    pub async fn show(&self, what: &str) -> Result<Vec<Row>> {
        let mut rows = self.run(&format!("SHOW {what}")).await?;
        rows.retain(|row| row.get("database").is_some_and(|database| database != "pgbouncer"));
        Ok(rows)
    }
}

fn explain(error: tokio_postgres::Error) -> Error {
    let request = "PgBouncer's console".into();
    match error.as_db_error() {
        Some(refusal) => Error::Refused { request, answer: refusal.message().into() },
        None => Error::During { operation: request, cause: error.to_string() },
    }
}
