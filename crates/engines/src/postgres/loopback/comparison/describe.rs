//! Asks a server for its [`Description`].

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_postgres::types::ToSql;

use super::{Description, Fact, Kind};
use crate::postgres::loopback::{Client, Server};

/// Prints values in one way, so that a changed setting is one difference and not one for each row.
const PLAIN_OUTPUT: &str = "SET timezone = 'UTC'; SET datestyle = ISO; SET intervalstyle = postgres;
    SET extra_float_digits = 1; SET bytea_output = hex; SET lc_monetary = 'C'; SET jit = off";
const INSPECTING: &str = "SET search_path = pg_catalog; SET default_transaction_read_only = off";

const LOGINS: &str =
    "SELECT rolname::text, '' FROM pg_roles WHERE rolcanlogin AND rolname !~ '^(shardwright_|postgres$)'";
/// `pg_settings` leaves out the settings that applications make up.
const CUSTOM_SETTINGS: &str = "SELECT name, '' FROM (
    SELECT name FROM pg_file_settings UNION SELECT split_part(unnest(setconfig), '=', 1) FROM pg_db_role_setting) s
    WHERE name LIKE '%.%' AND name NOT IN (SELECT name FROM pg_settings)";
const LARGE_OBJECTS: &str = "(SELECT oid, md5(lo_get(oid)) FROM pg_largeobject_metadata)";
const TEXT_SEARCH: &str = "SELECT to_tsvector('The foxes were running, über die Häuser')";
const DISABLE_EVENT_TRIGGERS: &str =
    "SELECT format('ALTER EVENT TRIGGER %I DISABLE', evtname), '' FROM pg_event_trigger";
const ENCODING: &str = "SELECT 'encoding', current_setting('server_encoding')";

impl Server {
    /// Describes a database of a server that takes writes, and leaves it as it was. Each role that can log in does
    /// so, with the tests' password.
    pub async fn describe(self, database: &str) -> Description {
        let admin = self.connect("postgres", database).await.unwrap();
        let reader = self.connect("postgres", database).await.unwrap();
        admin.query(&format!("{PLAIN_OUTPUT}; {INSPECTING}")).await;
        let queries = admin.pairs(include_str!("queries.sql"), &[]).await;
        let custom: Vec<String> = admin.pairs(CUSTOM_SETTINGS, &[]).await.into_iter().map(|(name, _)| name).collect();

        let mut description = Description::default();
        description.note(Kind::Catalog, admin.pairs(include_str!("catalog.sql"), &[]).await);
        description.note(Kind::Rights, admin.pairs(include_str!("rights.sql"), &[]).await);
        description.note(Kind::LaterRights, admin.later_rights().await);
        description.note(Kind::SortOrder, admin.pairs(include_str!("sorting.sql"), &[]).await);
        description.note(Kind::Settings, admin.pairs(ENCODING, &[]).await);
        for (name, state) in admin.pairs(include_str!("sequences.sql"), &[]).await {
            description.0.insert((Kind::Sequences, name), Fact::Sequence(serde_json::from_str(&state).unwrap()));
        }
        description.0.insert((Kind::Rows, "large objects".into()), admin.read(LARGE_OBJECTS, false).await);
        description.read_all(&reader, Kind::Rows, "", &queries).await;

        for (role, _) in admin.pairs(LOGINS, &[]).await {
            let suffix = format!(" as {role}");
            match self.connect(&utf8_percent_encode(&role, NON_ALPHANUMERIC).to_string(), database).await {
                Ok(client) => {
                    let settings = client.pairs(include_str!("settings.sql"), &[&custom]).await;
                    description.note(Kind::Settings, settings.into_iter().map(|(name, value)| (name + &suffix, value)));
                    description.note(Kind::TextSearch, [(format!("words{suffix}"), client.query(TEXT_SEARCH).await)]);
                    description.read_all(&client, Kind::Visibility, &suffix, &queries).await;
                }
                Err(refusal) => description.note(Kind::Visibility, [(format!("login{suffix}"), refusal.to_string())]),
            }
        }
        description
    }
}

impl Description {
    fn note(&mut self, kind: Kind, facts: impl IntoIterator<Item = (String, String)>) {
        self.0.extend(facts.into_iter().map(|(subject, text)| ((kind, subject), Fact::Text(text))));
    }

    async fn read_all(&mut self, client: &Client, kind: Kind, suffix: &str, queries: &[(String, String)]) {
        client.query(PLAIN_OUTPUT).await;
        for (source, of_tenants) in queries {
            self.0.insert((kind, format!("{source}{suffix}")), client.read(source, of_tenants == "true").await);
        }
    }
}

impl Client {
    async fn pairs(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Vec<(String, String)> {
        let rows = self.0.query(sql, parameters).await.unwrap_or_else(|error| panic!("{error:?}, in: {sql}"));
        rows.iter().map(|row| (row.get(0), row.get(1))).collect()
    }

    /// The rows, or the SQLSTATE of the refusal.
    async fn read(&self, source: &str, of_tenants: bool) -> Fact {
        match self.0.query(&format!("SELECT to_jsonb(whole_row)::text FROM {source} whole_row"), &[]).await {
            Ok(rows) => {
                let mut rows: Vec<String> =
                    rows.iter().map(|row| row.get::<_, Option<_>>(0).unwrap_or_default()).collect();
                rows.sort();
                Fact::Rows { rows, of_tenants }
            }
            Err(error) => Fact::Text(format!("error {}", error.code().expect("the server answers").code())),
        }
    }

    /// Event triggers are kept from firing, since no rollback returns what they draw from a sequence.
    async fn later_rights(&self) -> Vec<(String, String)> {
        self.query("BEGIN").await;
        for (disable, _) in self.pairs(DISABLE_EVENT_TRIGGERS, &[]).await {
            self.query(&disable).await;
        }
        self.query(include_str!("migrations.sql")).await;
        let mut rights = self.pairs(include_str!("rights.sql"), &[]).await;
        self.query("ROLLBACK").await;
        rights.retain(|(subject, _)| subject.contains("later by "));
        rights
    }
}
