//! The first data, and the accounts in it.

use std::fs;
use std::process::Command;

use agent::{During, Error, Result};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::password::scram_sha_256;
use protocol::pod_layout::{INIT_SCRIPTS_DIRECTORY, RUN_DIRECTORY};

use super::Postgres;
use super::config::{AGENT, REPLICATOR};

/// The comment that marks the application's role, so that it can be told from users' own once its name changes.
pub const APPLICATION: &str = "'The application''s account, managed by Shardwright'";

/// This locale sorts alike on every C library, so a new base image cannot corrupt an index.
const DEFAULT_LOCALE: &str = "C.UTF-8";

/// PostgreSQL's own names for ICU's collations end in `-x-icu`. Messages stay in English.
fn locale_flags(locale: Option<&str>) -> Vec<String> {
    let locale = locale.unwrap_or(DEFAULT_LOCALE);
    match locale.strip_suffix("-x-icu") {
        Some(icu) => {
            vec![format!("--locale={DEFAULT_LOCALE}"), "--locale-provider=icu".into(), format!("--icu-locale={icu}")]
        }
        None => vec![format!("--locale={locale}"), format!("--lc-messages={DEFAULT_LOCALE}")],
    }
}

impl Postgres {
    pub(super) async fn initdb(&self) -> Result {
        self.context.volume.prepare()?;
        let locale = self.context.driver_inputs.locale.as_deref();
        let mut initdb = Command::new("initdb");
        initdb.args(["--encoding=UTF8", "--auth=reject", "--data-checksums", "--no-instructions"]);
        initdb.args(locale_flags(locale)).arg("--username").arg(&self.context.inputs.accounts.admin.username);
        let created = self.context.processes.run(initdb.arg("--pgdata").arg(self.context.volume.data()), true).await;
        match locale {
            Some(locale) => {
                created.map(drop).during(&format!("locale: creating data in {locale}, which the image has to have"))
            }
            None => created.map(drop),
        }
    }

    pub(super) async fn set_accounts(&mut self) -> Result {
        let (accounts, database) =
            (self.context.inputs.accounts.clone(), self.context.inputs.settings.database.clone());
        let session = self.upkeep().await?;
        let (replicator, agent) = (accounts.derived(REPLICATOR), accounts.derived(AGENT));
        for (account, rights) in [
            (&accounts.admin, "SUPERUSER REPLICATION"),
            (&replicator, "REPLICATION CONNECTION LIMIT -1"),
            (&agent, "SUPERUSER"),
            (&accounts.app, ""),
        ] {
            let exists = !session
                .row(&format!("SELECT 1 FROM pg_roles WHERE rolname = {}", escape_literal(&account.username)))
                .await?
                .is_empty();
            // Only the verifier reaches the server.
            let (role, verifier) =
                (escape_identifier(&account.username), escape_literal(&scram_sha_256(account.password.as_bytes())));
            let verb = if exists { "ALTER" } else { "CREATE" };
            session
                .row(&format!("{verb} ROLE {role} LOGIN {rights} PASSWORD {verifier} VALID UNTIL 'infinity'"))
                .await?;
        }
        self.hand_over_database(&database, &accounts.app.username).await?;
        self.revoke_former_logins(&accounts.app.username).await?;
        self.logins = self.state().await?.logins;
        Ok(())
    }

    async fn revoke_former_logins(&mut self, username: &str) -> Result {
        let session = self.upkeep().await?;
        let former = format!(
            "SELECT coalesce(json_agg(rolname), '[]') FROM pg_roles WHERE shobj_description(oid, 'pg_authid') = {APPLICATION} AND rolname <> {}",
            escape_literal(username)
        );
        for name in session.json::<Vec<String>>(&former).await? {
            let (role, name) = (escape_identifier(&name), escape_literal(&name));
            session.row(&format!("ALTER ROLE {role} NOLOGIN PASSWORD NULL")).await?;
            let sessions = format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = {name}");
            session.row(&format!("{sessions}; COMMENT ON ROLE {role} IS NULL")).await?;
        }
        session.row(&format!("COMMENT ON ROLE {} IS {APPLICATION}", escape_identifier(username))).await.map(drop)
    }

    /// A new username takes the place of the last one, or else of the database's owner. An imported account need not be
    /// that owner.
    async fn hand_over_database(&mut self, database: &str, username: &str) -> Result {
        let session = self.upkeep().await?;
        let (name, user) = (escape_identifier(database), escape_identifier(username));
        let owner = format!("SELECT datdba FROM pg_database WHERE datname = {}", escape_literal(database));
        if session.row(&owner).await?.is_empty() {
            return session.row(&format!("CREATE DATABASE {name} OWNER {user}")).await.map(drop);
        }
        let predecessor = format!(
            "SELECT rolname, rolsuper, oid = ({owner}) FROM pg_roles, shobj_description(oid, 'pg_authid') mark
             WHERE mark = {APPLICATION} OR oid = ({owner}) ORDER BY mark IS DISTINCT FROM {APPLICATION}"
        );
        let [predecessor, is_superuser, is_owner] = &session.row(&predecessor).await?[..] else { return Ok(()) };
        if predecessor == username {
            return Ok(());
        }
        let mut statements = String::new();
        if is_superuser != "t" {
            // A username that is reused was once granted to its successor, and role membership cannot be circular.
            let successors = format!(
                "SELECT string_agg(format('REVOKE %s FROM %s;', roleid::regrole, member::regrole), '') FROM pg_auth_members
                 WHERE pg_get_userbyid(roleid) = {} AND pg_has_role({}, member, 'MEMBER')",
                escape_literal(username),
                escape_literal(predecessor)
            );
            statements += &session.row(&successors).await?.concat();
            statements += &format!("GRANT {} TO {user};", escape_identifier(predecessor));
        }
        if is_owner == "t" {
            statements += &format!("ALTER DATABASE {name} OWNER TO {user}");
        }
        session.row(&statements).await.map(drop)
    }

    pub(super) async fn run_init_scripts(&mut self) -> Result {
        let entries = fs::read_dir(INIT_SCRIPTS_DIRECTORY).into_iter().flatten().flatten();
        let mut scripts: Vec<_> =
            entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"..")).collect();
        scripts.sort_by_key(fs::DirEntry::file_name);
        for script in scripts {
            let inputs = &self.context.inputs;
            let mut psql = Command::new("psql");
            psql.args([
                "--no-psqlrc",
                "--quiet",
                "--set=ON_ERROR_STOP=1",
                "--set=VERBOSITY=sqlstate",
                "--output=/dev/null",
                "--file",
            ])
            .arg(script.path());
            psql.env("PGHOST", RUN_DIRECTORY)
                .env("PGUSER", &inputs.accounts.admin.username)
                .env("PGDATABASE", &inputs.settings.database);
            // The script is a Secret, so neither the server's log nor status may quote it.
            psql.env("PGOPTIONS", "-c log_min_messages=panic -c log_min_error_statement=panic -c log_statement=none");
            let name = script.file_name().to_string_lossy().into_owned();
            self.context
                .processes
                .run(&mut psql, false)
                .await
                .map_err(|error| Error::Failed(format!("init script {name} (line and SQLSTATE follow): {error}")))?;
        }
        Ok(())
    }
}
