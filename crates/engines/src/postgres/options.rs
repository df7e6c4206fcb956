//! The settings with which the agent and its client programs log in.
//!
//! Settings that come with a login win over those of the server, the database and the role, and hold from before the
//! first statement, when libraries are loaded and login triggers fire.

use std::fs;
use std::path::Path;
use std::process::Command;

use agent::inputs::Account;
use protocol::pod_layout::{RUN_DIRECTORY, VOLUME_DIRECTORY};

use super::RULES;
use super::config::PORT;

/// Any role may set these.
const FOR_ANY_ROLE: &[&str] = &[
    // Who acts, and in what kind of transaction.
    "role=none",
    "row_security=off",
    "default_transaction_isolation=read\\ committed",
    "default_transaction_read_only=off",
    "default_transaction_deferrable=off",
    "synchronous_commit=local",
    // What ends a statement or a session early.
    "statement_timeout=0",
    "lock_timeout=0",
    "idle_in_transaction_session_timeout=0",
    "tcp_user_timeout=0",
    "exit_on_error=off",
    "local_preload_libraries=",
    "post_auth_delay=0",
    // What a statement means.
    "search_path=pg_catalog",
    "standard_conforming_strings=on",
    "backslash_quote=safe_encoding",
    "array_nulls=on",
    "transform_null_equals=off",
    "xmloption=content",
    "gin_fuzzy_search_limit=0",
    "default_tablespace=",
    "temp_tablespaces=",
    // How values are written.
    "client_encoding=UTF8",
    "client_min_messages=warning",
    "DateStyle=ISO,MDY",
    "IntervalStyle=postgres",
    "TimeZone=GMT",
    "extra_float_digits=3",
    "bytea_output=hex",
    "quote_all_identifiers=off",
    "lc_monetary=C",
    "lc_numeric=C",
    "lc_time=C",
    // What would make a small query slow.
    "jit=off",
    "max_parallel_workers_per_gather=0",
    "enable_hashjoin=on",
    "enable_indexscan=on",
    "enable_seqscan=on",
    "enable_tidscan=on",
];

const FOR_SUPERUSERS: &[&str] = &[
    "session_preload_libraries=",
    "temp_file_limit=-1",
    // Autovacuum gives way to a statement that has waited for this long.
    "deadlock_timeout=1s",
    // Damage has to show.
    "ignore_checksum_failure=off",
    "zero_damaged_pages=off",
    // Statements hold passwords' verifiers, and come several times a second.
    "log_statement=none",
    "log_duration=off",
    "log_min_error_statement=panic",
    "log_min_duration_statement=-1",
];

/// How much the role that logs in may set.
#[derive(Clone, Copy, PartialEq)]
pub enum Privilege {
    Ordinary,
    Superuser,
}

/// The value of `PGOPTIONS` for a server of this major version, which would refuse a setting that it does not know.
pub fn for_server(major: u32, privilege: Privilege) -> String {
    let is_superuser = privilege == Privilege::Superuser;
    let groups: [(bool, &[&str]); 7] = [
        (true, FOR_ANY_ROLE),
        (major >= 14, &["idle_session_timeout=0"]),
        (major >= 17, &["transaction_timeout=0"]),
        (is_superuser, FOR_SUPERUSERS),
        (is_superuser && major >= 13, &["log_min_duration_sample=-1", "log_transaction_sample_rate=0"]),
        (is_superuser && major >= 17, &["event_triggers=off", "session_replication_role=origin"]),
        // This silences event triggers in their default mode. `Session::ddl` sees to the others.
        (is_superuser && major < 17, &["session_replication_role=replica"]),
    ];
    let settings = groups.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, settings)| settings);
    settings.map(|setting| format!("-c{setting}")).collect::<Vec<_>>().join(" ")
}

/// The major version of this tablet's data, or the oldest that is supported while there is none.
pub fn data_major() -> u32 {
    let version = fs::read_to_string(Path::new(VOLUME_DIRECTORY).join("data/PG_VERSION"));
    version.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(RULES.oldest[0])
}

/// A client program, such as `psql` or `pg_restore`, that logs in to this tablet's server as the agent does.
pub fn local_client(program: &str, admin: &Account) -> Command {
    let mut command = Command::new(program);
    command.env("PGHOST", RUN_DIRECTORY).env("PGPORT", PORT.to_string()).env("PGUSER", &admin.username);
    command.env("PGOPTIONS", for_server(data_major(), Privilege::Superuser)).arg("--no-password");
    command
}

#[cfg(test)]
mod tests {
    use agent::driver::Driver;

    use super::*;
    use crate::postgres::loopback::{Pod, Server, in_pod};
    use crate::postgres::sql::Session;

    /// What a manifest may set for the whole server, and a superuser for a database or a role.
    const AWKWARD: [(&str, &str); 12] = [
        ("default_transaction_isolation", "serializable"),
        ("idle_session_timeout", "100ms"),
        ("idle_in_transaction_session_timeout", "100ms"),
        ("exit_on_error", "on"),
        ("standard_conforming_strings", "off"),
        ("array_nulls", "off"),
        ("quote_all_identifiers", "on"),
        ("DateStyle", "German"),
        ("TimeZone", "Asia/Tokyo"),
        ("client_encoding", "LATIN1"),
        ("temp_file_limit", "0"),
        ("work_mem", "64kB"),
    ];

    const PROBE: &str = r"SELECT concat_ws(' ', current_user, 'a\b', '€', ('{NULL}'::text[])[1] IS NULL, quote_ident('t'),
        to_timestamp(0), (SELECT count(*) FROM (SELECT generate_series(1, 20000) ORDER BY 1 DESC) spilled), pg_sleep(0.15))";
    const UNDISTURBED: &str = r"postgres a\b € t t 1970-01-01 00:00:00+00 20000";

    const REFUSE_DDL: &str = "CREATE TABLE t ();
        CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused'; END $$;
        CREATE EVENT TRIGGER plain ON ddl_command_end EXECUTE FUNCTION refuse();
        CREATE EVENT TRIGGER always ON ddl_command_start EXECUTE FUNCTION refuse();
        CREATE EVENT TRIGGER on_replica ON ddl_command_end EXECUTE FUNCTION refuse();
        ALTER EVENT TRIGGER always ENABLE ALWAYS; ALTER EVENT TRIGGER on_replica ENABLE REPLICA";

    async fn probe(pod: &Pod, admin: &Account) {
        let session = Session::open_database(admin, "app").await.unwrap();
        session.row("SELECT 1 / 0").await.unwrap_err();
        let mut psql = local_client("psql", admin);
        let printed = pod.run(psql.args(["--dbname=app", "--no-align", "--tuples-only", "--command", PROBE])).await;
        assert_eq!(printed.unwrap(), UNDISTURBED);
        assert_eq!(session.row(PROBE).await.unwrap().concat().trim_end(), UNDISTURBED);
    }

    #[test]
    fn no_setting_of_the_server_a_database_or_a_role_reaches_the_agent_or_its_programs() {
        in_pod(&["postgresql=18"], async |pod| {
            // Serializable transactions cannot run on the standby that a tablet starts as.
            let mut tablet = pod.postgres(&AWKWARD).await;
            let settings = "ALTER DATABASE app SET role = app; ALTER DATABASE app SET transaction_timeout = '100ms';
                ALTER DATABASE app SET session_preload_libraries = missing;
                ALTER ROLE postgres SET local_preload_libraries = missing";
            tablet.execute(settings).await.unwrap();
            probe(&pod, &tablet.context.inputs.accounts.admin).await;
            assert!(tablet.observe().await.unwrap().writable);
        });
    }

    async fn no_event_trigger_fires(pod: Pod, more_triggers: &str) {
        let tablet = pod.postgres(&[]).await;
        let user = Server::TABLET.connect("postgres", "app").await.unwrap();
        user.query(&format!("{REFUSE_DDL}; {more_triggers}")).await;
        let modes = "SELECT evtname, evtenabled FROM pg_event_trigger ORDER BY 1";
        let before = user.query(modes).await;

        let session = Session::open_database(&tablet.context.inputs.accounts.admin, "app").await.unwrap();
        session.run_generated("SELECT 'GRANT SELECT ON public.t TO app'", &[]).await.unwrap();
        session.ddl("ALTER TABLE public.t ADD c int").await.unwrap();
        session.ddl("ALTER TABLE public.missing ADD c int").await.unwrap_err();
        assert_eq!(user.query("SELECT has_table_privilege('app', 't', 'SELECT'), count(c) FROM t").await, "t|0");
        assert_eq!(user.query(modes).await, before);
        assert_eq!(user.try_query("DROP TABLE t").await.unwrap_err().to_string(), "refused");
    }

    #[test]
    fn no_event_trigger_fires_for_the_agent_not_even_at_login() {
        let at_login = "CREATE EVENT TRIGGER at_login ON login EXECUTE FUNCTION refuse();
            ALTER EVENT TRIGGER at_login ENABLE ALWAYS";
        in_pod(&["postgresql=18"], async |pod| no_event_trigger_fires(pod, at_login).await);
    }

    #[test]
    fn no_event_trigger_fires_for_the_agent_on_a_version_that_cannot_turn_them_off() {
        in_pod(&["postgresql=14"], async |pod| no_event_trigger_fires(pod, "").await);
    }
}
