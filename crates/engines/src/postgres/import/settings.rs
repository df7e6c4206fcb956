//! Which of another server's settings come along, by either method.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::Path;

use agent::{During, Result};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::obstacles::Obstacles;
use super::source::{OldServer, as_json};
use crate::postgres::Postgres;
use crate::postgres::config::quote;
use crate::postgres::sql::Session;

/// The server's settings that change what a statement returns, or whether it succeeds. The rest suit its machine.
const KEPT_OF_SERVER: &str =
    "array_nulls backslash_quote bytea_output check_function_bodies createrole_self_grant datestyle
    default_text_search_config default_transaction_deferrable default_transaction_isolation escape_string_warning
    extra_float_digits gin_fuzzy_search_limit idle_in_transaction_session_timeout idle_session_timeout intervalstyle
    lc_monetary lc_numeric lc_time lo_compat_privileges lock_timeout max_locks_per_transaction max_prepared_transactions
    quote_all_identifiers row_security search_path standard_conforming_strings statement_timeout timezone
    timezone_abbreviations transaction_timeout transform_null_equals xmlbinary xmloption";

/// Role and database settings that are not imported. The first would void `durability: Sync`, and the rest name
/// libraries or tablespaces that this server may lack.
const DROPPED: [&str; 5] = [
    "synchronous_commit",
    "session_preload_libraries",
    "local_preload_libraries",
    "default_tablespace",
    "temp_tablespaces",
];

const ASSIGNMENTS: &str = "SELECT pg_get_userbyid(nullif(setrole, 0)) AS role, setdatabase <> 0 AS in_database,
        split_part(item, '=', 1) AS name, substr(item, strpos(item, '=') + 1) AS value
    FROM (SELECT *, unnest(setconfig) AS item FROM pg_db_role_setting) s
    WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))";
const IN_FORCE: &str = "SELECT name, setting, source FROM pg_catalog.pg_settings";
const SHOWS_FILES: &str = "SELECT bool_or(has_function_privilege(oid, 'EXECUTE')) FROM pg_catalog.pg_proc
    WHERE proname = 'pg_show_all_file_settings'";
const IN_FILES: &str = "SELECT name, setting, 'configuration file'::text AS source
    FROM pg_catalog.pg_show_all_file_settings() WHERE applied";

fn is_kept(name: &str) -> bool {
    KEPT_OF_SERVER.split_whitespace().any(|kept| kept == name) || is_custom(name)
}

/// Applications and extensions make up names with a dot.
fn is_custom(name: &str) -> bool {
    name.contains('.') && name.chars().all(|letter| letter.is_alphanumeric() || "._".contains(letter))
}

fn names_a_locale(name: &str) -> bool {
    name.starts_with("lc_")
}

/// Those of a server's own settings that come along, by their names in lower case.
#[derive(Default)]
pub struct ServerSettings {
    values: BTreeMap<String, String>,
    /// The settings whose server-wide value is hidden by the login's own settings.
    hidden: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Row {
    name: String,
    setting: String,
    source: String,
}

impl ServerSettings {
    /// The database's own settings hide the server's too, but a dump brings nothing outside that database.
    pub async fn seen_in_database(source: &OldServer) -> Result<Self> {
        let mut settings = Self::default();
        for Row { name, setting, source } in source.rows(IN_FORCE).await? {
            match source.as_str() {
                "global" | "database" => {}
                "user" | "database user" | "client" => _ = settings.hidden.insert(name.to_lowercase()),
                // The library's own default is not worth pinning.
                "default" if is_custom(&name) => {}
                _ => settings.note(&name, &setting),
            }
        }
        settings.hidden.retain(|name| is_kept(name));
        settings.read_files(source).await.map(|()| settings)
    }

    /// No settings of a role or a database apply to a connection for replication.
    pub async fn seen_in_replication(source: &OldServer) -> Result<Self> {
        let mut settings = Self::default();
        for line in source.with("replication", "true").text("SHOW ALL").await?.lines() {
            if let [name, value, _] = line.split('\0').collect::<Vec<_>>()[..]
                && !is_custom(name)
            {
                settings.note(name, value);
            }
        }
        // A user that replicates need not be admitted to any database.
        if let Err(error) = settings.read_files(source).await {
            tracing::info!("only the settings files among the data are read: {error}");
        }
        Ok(settings)
    }

    /// Only the files list the settings that applications make up.
    async fn read_files(&mut self, source: &OldServer) -> Result {
        if source.text(SHOWS_FILES).await? == "t" {
            self.hidden.clear();
            source.rows(IN_FILES).await?.iter().for_each(|Row { name, setting, .. }| self.note(name, setting));
        }
        Ok(())
    }

    fn note(&mut self, name: &str, value: &str) {
        let name = name.to_lowercase();
        if is_kept(&name) {
            self.values.insert(name, value.into());
        }
    }
}

/// The lines that set a custom setting, in the files of a physical copy. `ALTER SYSTEM` wins, so its file comes last.
pub fn custom_lines(data: &Path) -> Vec<String> {
    let mut files: Vec<_> = fs::read_dir(data).into_iter().flatten().flatten().map(|file| file.path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "conf"));
    files.sort_by_key(|file| (file.ends_with("postgresql.auto.conf"), file.ends_with("postgresql.conf"), file.clone()));
    let sets_custom = |line: &&str| line.trim_start().split([' ', '\t', '=']).next().is_some_and(is_custom);
    let texts = files.iter().filter_map(|file| fs::read_to_string(file).ok());
    texts.flat_map(|text| text.lines().filter(sets_custom).map(String::from).collect::<Vec<_>>()).collect()
}

impl Postgres {
    /// Whether `config` or `locale` has chosen a value, so that the old server's does not matter.
    fn spec_decides(&self, name: &str) -> bool {
        let is_configured = self.context.inputs.settings.config.keys().any(|key| key.eq_ignore_ascii_case(name));
        is_configured || self.locale_decides(name)
    }

    fn locale_decides(&self, name: &str) -> bool {
        names_a_locale(name) && self.context.driver_inputs.locale.is_some()
    }

    pub(super) async fn check_settings(&self, server: &ServerSettings, own: &[Assignment], obstacles: &mut Obstacles) {
        let hidden = server.hidden.iter().filter(|name| !self.spec_decides(name)).cloned().collect();
        obstacles.add_objects("the URI's user has its own {}, so the server's is unknown: put that in config", hidden);

        let of_server = self.settings_to_keep(server).map(|(name, value)| (name.clone(), value));
        let own = own.iter().map(|own| (own.name.to_lowercase(), &own.value));
        let all: BTreeSet<_> = of_server.chain(own.filter(|(name, _)| !self.locale_decides(name))).collect();
        let mut missing = Vec::new();
        for (name, value) in all.into_iter().filter(|(name, _)| names_a_locale(name) || name.starts_with("timezone")) {
            if self.value_under(&BTreeMap::from([(name.clone(), value.clone())]), &name).await.is_err() {
                missing.push(format!("{name} = {value}"));
            }
        }
        let message =
            "the image lacks what {} names: use one that has it, change it there, or override the server's in config";
        obstacles.add_objects(message, missing);
    }

    /// The imported database's time zone, which the agent's own sessions do not use.
    pub(super) async fn time_zone(&self, assignments: &[Assignment]) -> Result<String> {
        let for_all = assignments.iter().filter(|own| own.role.is_none() && own.name == "TimeZone");
        match for_all.max_by_key(|own| own.in_database) {
            Some(own) => Ok(own.value.clone()),
            None => self.value_under(&self.context.inputs.settings.config, "TimeZone").await,
        }
    }

    fn settings_to_keep<'a>(&self, server: &'a ServerSettings) -> impl Iterator<Item = (&'a String, &'a String)> {
        server.values.iter().filter(|(name, _)| !self.spec_decides(name))
    }

    /// Appends the settings to the data directory's `postgresql.conf`, so every clone has them. `config` still wins.
    pub(super) fn keep_settings(&self, server: &ServerSettings, custom_lines: &[String]) -> Result {
        let lines = self.settings_to_keep(server).map(|(name, value)| format!("{name} = {}", quote(value)));
        let text: String = custom_lines.iter().cloned().chain(lines).map(|line| line + "\n").collect();
        let file =
            fs::File::options().create(true).append(true).open(self.context.volume.data().join("postgresql.conf"));
        file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
            .during("keeping the server's settings")
    }
}

/// What `ALTER ROLE` or `ALTER DATABASE` has set.
#[derive(Deserialize)]
pub struct Assignment {
    /// None for every role.
    pub role: Option<String>,
    in_database: bool,
    name: String,
    value: String,
}

impl Assignment {
    pub async fn read(source: &OldServer) -> Result<Vec<Self>> {
        source.rows(ASSIGNMENTS).await
    }

    pub async fn read_here(session: &Session) -> Result<Vec<Self>> {
        session.json(&as_json(ASSIGNMENTS)).await
    }

    /// A setting that this server refuses, such as a cloud provider's own or an obsolete one, is only logged.
    pub async fn apply(&self, session: &Session, database: &str) {
        let mut target = format!("ROLE {}", self.role.as_deref().map_or("ALL".into(), escape_identifier));
        if self.in_database {
            target += &format!(" IN DATABASE {}", escape_identifier(database));
        }
        let (name, value) = (escape_identifier(&self.name), escape_literal(&self.value));
        let statements = match self.name.as_str() {
            // As a literal, the whole list would be taken for one schema's name.
            "search_path" => {
                format!("SELECT set_config('search_path', {value}, true); ALTER {target} SET {name} FROM CURRENT")
            }
            _ => format!("ALTER {target} SET {name} TO {value}"),
        };
        if let Err(error) = session.row(&statements).await {
            tracing::warn!("{name} of {target} was not imported: {error}");
        }
    }
}

/// Removes the settings that do not come along, and those by which people stop an application's writes.
pub async fn drop_unwanted(server: &Session, application: &str, database: &str) -> Result {
    server.run_generated(include_str!("unwanted_settings.sql"), &[&&DROPPED[..], &application, &database]).await
}
