//! The old server, which is reached through PostgreSQL's own programs, so that its URI means what libpq documents.

use std::process::Command;

use agent::driver::{Context, write_run_file};
use agent::process::Processes;
use agent::{During, Error, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use protocol::Upstream;
use protocol::pod_layout::RUN_DIRECTORY;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;

const AUTHORITY: &str = "import-ca.crt";
/// Options that every version knows. `money` values can be read back only under the locale that wrote them.
const OPTIONS: &str = r"-cstatement_timeout=0 -clc_monetary=C -cdefault_transaction_isolation=read\ committed";

#[derive(Clone)]
pub struct OldServer {
    pub upstream: Upstream,
    processes: Processes,
    options: String,
}

impl OldServer {
    pub fn of(context: &Context) -> Result<Self> {
        let upstream = context.inputs.access.import_from.clone();
        let upstream =
            upstream.ok_or_else(|| Error::Failed("importFrom: its Secret has not reached this pod".into()))?;
        Ok(Self { upstream, processes: context.processes.clone(), options: String::new() })
    }

    /// Keeps the server's settings from disturbing our work, and thereby hides some of their values.
    pub fn with_our_settings(&self, version: u32) -> Self {
        let idle = if version >= 140_000 { " -cidle_session_timeout=0" } else { "" };
        Self { options: format!("{OPTIONS}{idle}"), ..self.clone() }
    }

    /// With one more of libpq's parameters, which wins over the URI's own.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut source = self.clone();
        source.upstream.uri += &format!("&{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
        source
    }

    pub fn uri(&self) -> String {
        match self.upstream.authority {
            Some(_) => format!("{}&sslmode=verify-full&sslrootcert={RUN_DIRECTORY}/{AUTHORITY}", self.upstream.uri),
            None => self.upstream.uri.clone(),
        }
    }

    pub fn write_authority(&self) -> Result {
        self.upstream.authority.iter().try_for_each(|authority| write_run_file(AUTHORITY, authority).map(drop))
    }

    pub fn client(&self, program: &str) -> Result<Command> {
        self.write_authority()?;
        let mut command = Command::new(program);
        command.args(["--no-password", "--dbname", &self.uri()]);
        command.env("PGPASSWORD", &self.upstream.password).env("PGOPTIONS", &self.options);
        Ok(command)
    }

    /// One row to a line, with a zero byte between its fields.
    pub async fn text(&self, query: &str) -> Result<String> {
        let mut psql = self.client("psql")?;
        psql.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--field-separator-zero"]);
        if !self.options.is_empty() {
            // Not set at login, since a login trigger may need the usual search path.
            psql.args(["--command", "SET search_path = pg_catalog"]);
        }
        psql.args(["--command", query]);
        let (psql, mut output) = self.processes.spawn_source(psql.env("PGCLIENTENCODING", "UTF8"))?;
        let (_guard, mut answer) = (psql.kill_on_drop(), String::new());
        output.read_to_string(&mut answer).await.during("reading the server's answer")?;
        psql.success().await.map(|()| answer.trim_end().into())
    }

    pub async fn json<T: DeserializeOwned>(&self, query: &str) -> Result<T> {
        serde_json::from_str(&self.text(query).await?).during("reading the server's answer")
    }

    pub async fn rows<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<T>> {
        self.json(&as_json(query)).await
    }

    /// As in `server_version_num`.
    pub async fn version(&self) -> Result<u32> {
        self.json("SHOW server_version_num").await
    }
}

/// Makes one JSON array of a query's rows, with the functions of version 9.2, the oldest that `pg_dump` reads.
pub fn as_json(query: &str) -> String {
    format!("SELECT array_to_json(ARRAY(SELECT found FROM ({query}) found))")
}
