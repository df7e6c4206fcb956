//! The first data, and the accounts in it.

use std::{fs, process::Command};

use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};

use super::{Postgres, config::Role};
use crate::{
    agent::{Error, Result, engine::Driver},
    api::protocol::{INIT_SCRIPTS_DIRECTORY, RUN_DIRECTORY},
};

impl Postgres {
    pub(super) async fn create_data(&mut self) -> Result {
        self.guard_version().await?;
        self.context.volume.prepare()?;
        let mut initdb = Command::new("initdb");
        // The C locale sorts alike on every C library, so a new base image cannot corrupt an index.
        initdb.args(["--encoding=UTF8", "--locale=C.UTF-8", "--auth=reject", "--data-checksums", "--no-instructions"]);
        initdb
            .arg("--username")
            .arg(&self.context.inputs.accounts.admin.username)
            .arg("--pgdata")
            .arg(self.context.volume.data());
        self.context.processes.run(&mut initdb, true).await?;

        self.launch(Role::Private).await?;
        self.set_accounts().await?;
        self.run_init_scripts().await?;
        self.stop().await
    }

    pub(super) async fn set_accounts(&mut self) -> Result {
        let (accounts, database) =
            (self.context.inputs.accounts.clone(), self.context.inputs.settings.database.clone());
        let session = self.session().await?;
        for account in [&accounts.admin, &accounts.app] {
            let exists = !session
                .row(&format!("SELECT 1 FROM pg_roles WHERE rolname = {}", escape_literal(&account.username)))
                .await?
                .is_empty();
            // Only the verifier reaches the server.
            let (role, verifier) =
                (escape_identifier(&account.username), escape_literal(&scram_sha_256(account.password.as_bytes())));
            session
                .row(&format!("{} ROLE {role} LOGIN PASSWORD {verifier}", if exists { "ALTER" } else { "CREATE" }))
                .await?;
        }
        let (name, user) = (escape_identifier(&database), escape_identifier(&accounts.app.username));
        let owner = format!(
            "SELECT rolname, rolsuper FROM pg_database JOIN pg_roles r ON r.oid = datdba WHERE datname = {}",
            escape_literal(&database)
        );
        let statement = match &session.row(&owner).await?[..] {
            [] => format!("CREATE DATABASE {name} OWNER {user}"),
            [owner, _] if *owner == accounts.app.username => return Ok(()),
            [_, superuser] if superuser == "t" => format!("ALTER DATABASE {name} OWNER TO {user}"),
            // A new username takes on what the old one owns.
            [owner, ..] => {
                format!("GRANT {} TO {user}; ALTER DATABASE {name} OWNER TO {user}", escape_identifier(owner))
            }
        };
        session.row(&statement).await.map(drop)
    }

    async fn run_init_scripts(&mut self) -> Result {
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
                .map_err(|error| Error(format!("init script {name} (line and SQLSTATE follow): {error}")))?;
        }
        Ok(())
    }
}
