//! The first data, dumped from another server. [`stream`] has the other way.

mod roles;
mod settings;
mod stream;

use std::{process::Command, time::Duration};

use serde::de::DeserializeOwned;
use tokio::{io::AsyncReadExt, time::Instant};

pub use self::stream::Lull;
use self::{roles::Roles, settings::Setting};
use super::{
    Postgres,
    sql::{self, Session},
};
use crate::{
    agent::{During, Error, Result, engine::write_run_file},
    api::{import::Upstream, pod_layout::RUN_DIRECTORY},
};

const AUTHORITY: &str = "import-ca.crt";
/// A try may read the whole database, on a server that is still in use, before it fails.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// Gives `$1` what the other server's `postgres` owned, which has come to our superuser. Parts of an extension, of a
/// table or of a type follow the whole.
const HAND_OVER: &str = "
WITH me AS (SELECT oid FROM pg_roles WHERE rolname = current_user),
owned (class, object) AS (
    SELECT tableoid, oid FROM pg_namespace WHERE nspowner = (TABLE me) AND nspname !~ '^pg_' AND nspname <> 'information_schema'
    UNION ALL SELECT tableoid, oid FROM pg_class WHERE relowner = (TABLE me) AND oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f', 'S')
    UNION ALL SELECT tableoid, oid FROM pg_type WHERE typowner = (TABLE me) AND oid >= 16384
    UNION ALL SELECT tableoid, oid FROM pg_proc WHERE proowner = (TABLE me) AND oid >= 16384
    UNION ALL SELECT 'pg_largeobject'::regclass::oid, oid FROM pg_largeobject_metadata WHERE lomowner = (TABLE me))
SELECT format('ALTER %s %s OWNER TO %I', CASE class WHEN 'pg_proc'::regclass THEN 'ROUTINE' ELSE type END, identity, $1::text)
FROM owned, pg_identify_object(class, object, 0)
WHERE NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = object AND objsubid = 0
    AND (deptype IN ('e', 'i') OR (deptype = 'a' AND type = 'sequence')))";

pub struct FailedImport {
    upstream: Upstream,
    at: Instant,
    message: String,
}

impl Postgres {
    /// The server to import from, if the record orders an import and it is time for another try.
    pub(super) fn upstream_to_import(&self) -> Result<Option<Upstream>> {
        if !self.context.situation.imports {
            return Ok(None);
        }
        let Some(upstream) = &self.context.inputs.access.import_from else {
            return Err(Error("importFrom: its Secret has not reached this pod".into()));
        };
        match &self.failed_import {
            Some(failed) if failed.upstream == *upstream && failed.at.elapsed() < RETRY_AFTER => {
                Err(Error(failed.message.clone()))
            }
            _ => Ok(Some(upstream.clone())),
        }
    }

    /// Runs the init scripts too.
    pub(super) async fn import(&mut self, upstream: Upstream) -> Result {
        let mut result = self.copy_server(&upstream).await.during("importFrom");
        if result.is_ok() {
            // If one fails, the whole copy is made again.
            result = self.run_init_scripts().await;
        }
        self.failed_import =
            result.as_ref().err().map(|error| FailedImport { upstream, at: Instant::now(), message: error.0.clone() });
        result
    }

    async fn copy_server(&self, upstream: &Upstream) -> Result {
        let mut roles: Roles = self.ask_upstream(upstream, roles::ROLES).await?;
        if roles.shows_passwords {
            roles.passwords = self.ask_upstream(upstream, roles::PASSWORDS).await?;
        }
        let settings: Vec<Setting> = self.ask_upstream(upstream, settings::SETTINGS).await?;
        let (accounts, database) = (&self.context.inputs.accounts, &self.context.inputs.settings.database);
        let session = Session::open_database(&accounts.admin, database).await.map_err(sql::explain)?;
        // Autovacuum gives way only after a second.
        session.row("SET lock_timeout = 0").await?;

        roles.create(&session, accounts).await.during("creating the roles")?;
        self.copy_database(upstream).await?;
        session.run_found(HAND_OVER, &[&accounts.app.username]).await.during("handing the objects over")?;
        roles.demote_superusers(&session, accounts).await.during("demoting the superusers")?;
        roles.grant_database(&session, database).await.during("granting the database")?;
        for setting in settings {
            setting.apply(&session, accounts, database).await;
        }
        // A dump has no statistics, and the first queries would be planned without them.
        session.row("ANALYZE").await.map(drop)
    }

    async fn ask_upstream<T: DeserializeOwned>(&self, upstream: &Upstream, query: &str) -> Result<T> {
        let mut psql = client("psql", upstream)?;
        psql.args(["--no-psqlrc", "--no-align", "--tuples-only", "--command", query]).env("PGCLIENTENCODING", "UTF8");
        let (psql, mut output) = self.context.processes.spawn_source(&mut psql)?;
        let (_guard, mut answer) = (psql.kill_on_drop(), Vec::new());
        output.read_to_end(&mut answer).await.during("reading the server's answer")?;
        psql.success().await?;
        serde_json::from_slice(&answer).during("reading the server's answer")
    }

    /// The dump is never on disk.
    async fn copy_database(&self, upstream: &Upstream) -> Result {
        let (inputs, processes) = (&self.context.inputs, &self.context.processes);
        let mut dump = client("pg_dump", upstream)?;
        dump.args(["--format=custom", "--compress=0", "--lock-wait-timeout=60s"]);
        let mut restore = Command::new("pg_restore");
        // An empty name has it connect, to the database of the variable, which cannot be taken for a connection string.
        restore.args(["--exit-on-error", "--no-tablespaces", "--no-subscriptions", "--dbname="]);
        restore.env("PGHOST", RUN_DIRECTORY).env("PGUSER", &inputs.accounts.admin.username);
        restore.env("PGDATABASE", &inputs.settings.database);

        let (dump, mut output) = processes.spawn_source(&mut dump)?;
        let (restore, mut input) = processes.spawn_sink(&mut restore)?;
        let _guards = (dump.kill_on_drop(), restore.kill_on_drop());
        let copied = tokio::io::copy(&mut output, &mut input).await;
        drop((output, input));
        // When one fails, so does the other, and only the first says why.
        let (first, second) = if copied.is_ok() { (&dump, &restore) } else { (&restore, &dump) };
        first.success().await?;
        second.success().await
    }
}

fn write_authority(upstream: &Upstream) -> Result {
    upstream.authority.iter().try_for_each(|authority| write_run_file(AUTHORITY, authority).map(drop))
}

fn uri(upstream: &Upstream) -> String {
    match upstream.authority {
        Some(_) => format!("{}&sslmode=verify-full&sslrootcert={RUN_DIRECTORY}/{AUTHORITY}", upstream.uri),
        None => upstream.uri.clone(),
    }
}

fn client(program: &str, upstream: &Upstream) -> Result<Command> {
    write_authority(upstream)?;
    let mut command = Command::new(program);
    command.args(["--no-password", "--dbname", &uri(upstream)]).env("PGPASSWORD", &upstream.password);
    Ok(command)
}
