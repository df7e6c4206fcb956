//! A logical copy of one database, with its server's roles.

use std::time::Duration;

use agent::{During, Error, Result};
use protocol::digest;
use tokio::time::Instant;

use super::database::Database;
use super::obstacles::{self, Obstacles};
use super::receipt::{Mark, Receipt};
use super::roles;
use super::settings::{Assignment, ServerSettings};
use super::source::OldServer;
use crate::postgres::config::ServerRole;
use crate::postgres::sql::{self, Session};
use crate::postgres::{Postgres, options};

/// A try may read the whole database, on a server that is still in use, before it fails. So the next waits for four
/// times as long as it took, up to this.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub struct Failure {
    /// A digest of the inputs that a user can correct in the spec. When it changes, the import is retried at once.
    inputs: String,
    retry_at: Instant,
    message: String,
}

impl Postgres {
    /// Creates the data, and runs the init scripts on it. If one fails, the whole copy is made again.
    pub(in crate::postgres) async fn import_dump(&mut self) -> Result {
        let (source, context) = (OldServer::of(&self.context)?, &self.context);
        let inputs = &context.inputs;
        let inputs =
            digest(&(&*inputs.access, &context.driver_inputs.locale, &inputs.digest, &inputs.accounts.app.username));
        if let Some(failure) = &self.import.failure
            && failure.inputs == inputs
            && Instant::now() < failure.retry_at
        {
            return Err(Error::Failed(failure.message.clone()));
        }
        let began = Instant::now();
        self.initdb().await?;
        let mut result = self.copy_logically(&source).await.during("importFrom");
        if result.is_ok() {
            result = self.run_init_scripts().await;
        }
        let retry_at = Instant::now() + LONGEST_WAIT.min(4 * began.elapsed());
        self.import.failure = result.as_ref().err().map(|it| Failure { inputs, retry_at, message: it.to_string() });
        result
    }

    async fn copy_logically(&mut self, source: &OldServer) -> Result {
        let (version, mut obstacles) = (source.version().await?, Obstacles::default());
        let settings = ServerSettings::seen_in_database(source).await?;
        let source = source.with_our_settings(version);
        let (database, assignments) = (Database::read(&source).await?, Assignment::read(&source).await?);

        self.check_settings(&settings, &assignments, &mut obstacles).await;
        self.keep_settings(&settings, &[])?;
        self.launch(ServerRole::Private).await?;
        let (inputs, locale) = (self.context.inputs.clone(), self.context.driver_inputs.locale.clone());
        let (admin, name) = (&inputs.accounts.admin, &inputs.settings.database);
        let server = Session::open_database(admin, "template1").await.map_err(sql::explain)?;
        database.create(&server, admin, name, locale.is_some(), &mut obstacles).await?;
        database.check_image(&server, &mut obstacles).await?;
        obstacles::of_dump(&source, version, &inputs, &mut obstacles).await?;
        obstacles.hold()?;

        let receipt = Receipt::new(None, Mark::of_database(&source).await?);
        roles::copy(&source, version, &server, &admin.username).await.during("creating the roles")?;
        database.grant(&server, name).await.during("granting the database")?;
        for assignment in &assignments {
            assignment.apply(&server, name).await;
        }
        drop(server);
        let session = Session::open_database(admin, name).await.map_err(sql::explain)?;
        let encoding = session.row("SHOW server_encoding").await?.concat();
        self.restore_database(&source, &encoding, &self.time_zone(&assignments).await?).await?;
        self.make_copy_our_own(&receipt).await?;
        // A dump has no statistics, and the first queries would be planned without them.
        session.analyze().await
    }

    /// Pipes `pg_dump` into `pg_restore`, so the dump is never on disk.
    async fn restore_database(&self, source: &OldServer, encoding: &str, time_zone: &str) -> Result {
        let (inputs, processes) = (&self.context.inputs, &self.context.processes);
        let mut dump = source.client("pg_dump")?;
        dump.args(["--format=custom", "--compress=0", "--lock-wait-timeout=60s", "--encoding", encoding]);
        let mut restore = options::local_client("pg_restore", &inputs.accounts.admin);
        // An empty `--dbname` makes it use `PGDATABASE`, which cannot be mistaken for a connection string.
        restore.args(["--exit-on-error", "--no-tablespaces", "--dbname="]).env("PGDATABASE", &inputs.settings.database);
        // Materialized views are refreshed, and their dates depend on the time zone.
        restore.env("PGTZ", time_zone);

        let (dump, mut output) = processes.spawn_source(&mut dump)?;
        let (restore, mut input) = processes.spawn_sink(&mut restore)?;
        let _guards = (dump.kill_on_drop(), restore.kill_on_drop());
        let copied = tokio::io::copy(&mut output, &mut input).await;
        drop((output, input));
        // When one program fails, so does the other, and only the first says why.
        let (first, second) = if copied.is_ok() { (&dump, &restore) } else { (&restore, &dump) };
        first.success().await?;
        second.success().await
    }
}
