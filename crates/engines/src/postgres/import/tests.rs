//! Both methods, from real servers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use agent::Result;
use agent::driver::Driver;
use agent::driver::replicate::Replicate;
use api::import::Method;
use protocol::access::Access;
use protocol::{AgentStatus, Cause, Quorum, ReplicationStatus, Standby, Upstream};

use super::Import;
use crate::postgres::Postgres;
use crate::postgres::loopback::databases::{AWKWARD, Part};
use crate::postgres::loopback::{Pod, Server, eventually, in_pod};

pub const OLD: Server = Server { port: 5433 };
const NEW: Server = Server::TABLET;

/// An application would notice the loss of each of these.
const SERVER_SETTINGS: &str = "
    timezone = 'Asia/Tokyo'\ndefault_text_search_config = german\nintervalstyle = iso_8601\nshop.region = 'it''s south'
    default_transaction_isolation = 'repeatable read'\nstatement_timeout = 1h\n";

const WORDS: &str = "SELECT unnest('{ä,z,B,a}'::text[]) ORDER BY 1";

pub async fn old_server(pod: &Pod, major: u32, parts: &[Part]) {
    pod.server(major, OLD.port, &[], &[]).await;
    pod.load(OLD, parts).await;
}

async fn configure_old_server(settings: &str) {
    let file = OLD.data().join("postgresql.conf");
    fs::write(&file, fs::read_to_string(&file).unwrap() + settings).unwrap();
    let before = OLD.admin("postgres", "SELECT pg_conf_load_time(), pg_reload_conf()").await;
    eventually(async || (OLD.admin("postgres", "SELECT pg_conf_load_time(), true").await != before).then_some(()))
        .await;
}

/// A tablet that is to import from `uri`, and has yet to begin.
async fn tablet(pod: &Pod, method: Method, uri: &str, config: &[(&str, &str)]) -> Postgres {
    let import_from = Some(Upstream::parse(uri, None).unwrap());
    pod.mount("postgres", config, &Access { import_from, ..Access::default() });
    let mut tablet: Postgres = pod.driver().await;
    tablet.context.driver_inputs.identity = jiff::Timestamp::now().to_string();
    tablet.context.driver_inputs.standby = (method == Method::Stream).then_some(Standby::Following);
    tablet
}

impl Postgres {
    /// Copies the old server, as the supervisor would. A standby goes on to follow it.
    async fn copy(&mut self) -> Result {
        let result =
            self.import(if self.context.driver_inputs.standby.is_some() { Method::Stream } else { Method::Dump }).await;
        if result.is_err() {
            self.stop().await?;
            self.context.volume.discard().await?;
        } else if self.context.driver_inputs.standby.is_some() {
            self.start_following("", 1).await?;
        }
        result
    }

    async fn status_when(&mut self, test: impl Fn(&AgentStatus) -> bool) -> AgentStatus {
        eventually(async || Some(self.health_check().await.unwrap().status).filter(&test)).await
    }

    async fn promote_standby(&mut self) {
        self.context.driver_inputs.standby = None;
        self.read_final_position().await.unwrap();
        self.promote(2, &Quorum::default(), false).await.unwrap();
    }

    /// Cuts a standby over, and leads.
    async fn take_over_from_old_server(&mut self) {
        if self.context.driver_inputs.standby.is_some() {
            self.context.driver_inputs.standby = Some(Standby::CuttingOver);
            // The server answers at once, where it would otherwise be asked after five seconds.
            OLD.admin("postgres", "ALTER SYSTEM SET wal_sender_timeout = '3s'").await;
            OLD.admin("postgres", "SELECT pg_reload_conf()").await;
            self.status_when(|status| status.replication_status == Some(ReplicationStatus::Complete)).await;
            self.promote_standby().await;
        } else {
            self.lead().await.unwrap();
        }
        self.apply_accounts(true).await.unwrap();
    }
}

pub async fn import(pod: &Pod, method: Method, database: &str) -> Postgres {
    let mut tablet = tablet(pod, method, &OLD.uri("postgres", database), &[]).await;
    tablet.copy().await.unwrap();
    tablet.take_over_from_old_server().await;
    tablet
}

async fn the_awkward_database_arrives_unchanged(pod: Pod, method: Method, major: u32) {
    old_server(
        &pod,
        major,
        &[
            Part::Objects,
            Part::Publications,
            Part::Subscription,
            Part::SplitObstacles,
            Part::UpgradeObstacles,
            Part::EventTriggers,
        ],
    )
    .await;
    configure_old_server(SERVER_SETTINGS).await;
    // As CloudNativePG has it, up to version 16.
    fs::set_permissions(OLD.data().join("postgresql.auto.conf"), fs::Permissions::from_mode(0o400)).unwrap();
    let before = OLD.describe("app").await;
    let mut tablet = tablet(&pod, method, &OLD.uri("postgres", "app"), &[]).await;
    tablet.copy().await.unwrap();
    fs::set_permissions(OLD.data().join("postgresql.auto.conf"), fs::Permissions::from_mode(0o600)).unwrap();
    tablet.take_over_from_old_server().await;
    before.assert_same(&NEW.describe("app").await);
}

#[test]
fn a_dump_brings_the_awkward_database_unchanged() {
    in_pod(&["postgresql=18"], async |pod| the_awkward_database_arrives_unchanged(pod, Method::Dump, 18).await);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_dump_brings_the_awkward_database_unchanged_from_an_older_version() {
    in_pod(&["postgresql=18", "postgresql=14"], async |pod| {
        the_awkward_database_arrives_unchanged(pod, Method::Dump, 14).await;
    });
}

#[test]
fn a_stream_brings_the_awkward_database_unchanged() {
    in_pod(&["postgresql=17"], async |pod| the_awkward_database_arrives_unchanged(pod, Method::Stream, 17).await);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_dump_fires_no_event_trigger_on_a_version_that_cannot_turn_them_off() {
    in_pod(&["postgresql=14"], async |pod| {
        old_server(&pod, 14, AWKWARD).await;
        let _tablet = import(&pod, Method::Dump, "app").await;
        assert_eq!(NEW.admin("app", "TABLE schema_changes").await, "1|COMMENT");
    });
}

/// The application has logged in as `postgres`, and people have stopped its writes with settings.
async fn a_new_account_succeeds_the_superuser(pod: Pod, method: Method) {
    pod.server(18, OLD.port, &[], &[]).await;
    OLD.admin("postgres", "CREATE DATABASE app").await;
    let objects =
        "CREATE ROLE analyst LOGIN PASSWORD 'secret'; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO analyst;
        CREATE TYPE mood AS ENUM (); CREATE TABLE orders (id serial); INSERT INTO orders DEFAULT VALUES;
        CREATE PUBLICATION changes FOR TABLE orders;
        CREATE VIEW latest AS SELECT max(id) FROM orders; ALTER ROLE postgres SET timezone = 'Asia/Tokyo';
        ALTER ROLE analyst SET synchronous_commit = off; ALTER ROLE analyst SET default_transaction_read_only = on;
        ALTER DATABASE app SET synchronous_commit = off; ALTER DATABASE app SET default_transaction_read_only = on;
        ALTER DATABASE app CONNECTION LIMIT 0";
    OLD.admin("app", objects).await;
    let mut tablet = import(&pod, method, "app").await;
    NEW.app("INSERT INTO orders DEFAULT VALUES; ALTER TYPE mood ADD VALUE 'glad'; CREATE TABLE later AS SELECT 7")
        .await;
    NEW.app("ALTER PUBLICATION changes ADD TABLE later").await;
    assert_eq!(NEW.app("SHOW synchronous_commit; SHOW timezone").await, "on\nAsia/Tokyo");
    let analyst = NEW.connect("analyst", "app").await.unwrap();
    let reads = "TABLE latest; TABLE later; SHOW synchronous_commit; SHOW transaction_read_only";
    assert_eq!(analyst.query(reads).await, "2\n7\non\non");

    // What users do afterwards is theirs.
    NEW.admin("app", "CREATE TABLE private (); ALTER ROLE analyst SET synchronous_commit = off").await;
    let before = NEW.describe("app").await;
    tablet.demote().await.unwrap();
    tablet.lead().await.unwrap();
    tablet.apply_accounts(true).await.unwrap();
    before.assert_same(&NEW.describe("app").await);
}

#[test]
#[ignore = "make test-all runs it"]
fn after_a_dump_a_new_account_does_what_the_superuser_did_and_commits_wait() {
    in_pod(&["postgresql=18"], async |pod| a_new_account_succeeds_the_superuser(pod, Method::Dump).await);
}

#[test]
fn after_a_stream_a_new_account_does_what_the_superuser_did_and_commits_wait() {
    in_pod(&["postgresql=18"], async |pod| a_new_account_succeeds_the_superuser(pod, Method::Stream).await);
}

#[test]
fn an_account_that_did_not_own_the_database_does_not_come_to_own_it() {
    in_pod(&["postgresql=18"], async |pod| {
        old_server(&pod, 18, &[]).await;
        let owner = "CREATE ROLE owner; ALTER DATABASE app OWNER TO owner; SET ROLE owner; CREATE TABLE private ()";
        OLD.admin("app", owner).await;
        let mut tablet = import(&pod, Method::Dump, "app").await;
        OLD.describe("app").await.assert_same(&NEW.describe("app").await);

        tablet.context.inputs.accounts.app.username = "renamed".into();
        tablet.apply_accounts(true).await.unwrap();
        let rights =
            "SELECT has_table_privilege('renamed', 'private', 'SELECT'), pg_has_role('renamed', 'app', 'USAGE')";
        assert_eq!(NEW.admin("app", rights).await, "f|t");
    });
}

#[test]
fn a_dump_outlasts_idle_timeouts_on_both_sides() {
    in_pod(&["postgresql=18"], async |pod| {
        old_server(&pod, 18, &[]).await;
        let slow = "CREATE MATERIALIZED VIEW slow AS SELECT 1 FROM pg_sleep(0.6)";
        OLD.app(&format!("{slow}; ALTER DATABASE app SET idle_session_timeout = '300ms'")).await;
        let timeouts = [("idle_session_timeout", "300ms"), ("transaction_timeout", "300ms")];
        let mut tablet = tablet(&pod, Method::Dump, &OLD.uri("postgres", "app"), &timeouts).await;
        // The agent's own sessions are in this database too.
        tablet.context.inputs.settings.database = "postgres".into();
        tablet.copy().await.unwrap();
    });
}

/// Gives the old server the locale `en_US.UTF-8`, which the tablet's image lacks.
async fn compile_english(pod: &Pod) {
    fs::create_dir(OLD.locales()).unwrap();
    let mut localedef = Command::new("localedef");
    pod.run(localedef.args(["--inputfile=en_US", "--charmap=UTF-8"]).arg(OLD.locales().join("en_US.UTF-8")))
        .await
        .unwrap();
}

async fn old_server_in_english(pod: &Pod) {
    compile_english(pod).await;
    old_server(pod, 18, &[]).await;
    OLD.admin("postgres", "CREATE DATABASE shop OWNER app TEMPLATE template0 LOCALE 'en_US.UTF-8'").await;
}

#[test]
fn a_dump_keeps_the_collation_and_is_held_while_the_image_lacks_it() {
    in_pod(&["postgresql=18"], async |pod| {
        old_server_in_english(&pod).await;
        let mut tablet = tablet(&pod, Method::Dump, &OLD.uri("postgres", "shop"), &[]).await;
        let held = tablet.copy().await.unwrap_err().to_string();
        assert!(held.contains("en_US.UTF-8") && held.contains("set locale"), "{held}");
        tablet.context.driver_inputs.locale = Some("sv-SE-x-icu".into());
        tablet.copy().await.unwrap();
        tablet.lead().await.unwrap();
        assert_eq!(NEW.app(WORDS).await, "a\nB\nz\nä");
        tablet.stop().await.unwrap();
        tablet.context.volume.discard().await.unwrap();
        drop(tablet);

        std::os::unix::fs::symlink(OLD.locales(), std::env::var("LOCPATH").unwrap()).unwrap();
        let _tablet = import(&pod, Method::Dump, "shop").await;
        OLD.describe("shop").await.assert_same(&NEW.describe("app").await);
    });
}

#[test]
fn new_data_has_the_locale_of_the_spec_and_a_missing_one_is_named() {
    in_pod(&["postgresql=18"], async |pod| {
        pod.mount("postgres", &[], &Access::default());
        let mut tablet: Postgres = pod.driver().await;
        tablet.context.driver_inputs.locale = Some("xx_XX.UTF-8".into());
        assert!(tablet.initialize().await.unwrap_err().to_string().starts_with("locale: creating data in xx_XX.UTF-8"));
        tablet.context.driver_inputs.locale = Some("sv-SE-x-icu".into());
        tablet.initialize().await.unwrap();
        tablet.lead().await.unwrap();
        assert_eq!(NEW.app(WORDS).await, "a\nB\nz\nä");
    });
}

/// Each of these holds an import by either method, for an application's account that is new.
const OBSTACLES: &str = "CREATE TABLE orders (); CREATE TABLE invoices ();
    ALTER TABLE orders ENABLE ROW LEVEL SECURITY; ALTER TABLE invoices ENABLE ROW LEVEL SECURITY;
    CREATE FUNCTION peek() RETURNS int LANGUAGE sql SECURITY DEFINER RETURN 1;
    CREATE SUBSCRIPTION rates CONNECTION 'host=127.0.0.1 port=5439' PUBLICATION rates WITH (connect = false);
    ALTER SUBSCRIPTION rates ENABLE; SET password_encryption = md5; CREATE ROLE veteran LOGIN PASSWORD 'secret';
    CREATE FOREIGN DATA WRAPPER paper; CREATE SERVER basement FOREIGN DATA WRAPPER paper;
    CREATE USER MAPPING FOR postgres SERVER basement;
    CREATE EXTENSION hstore; UPDATE pg_extension SET extname = 'exotic' WHERE extname = 'hstore'";
const OBSTACLES_NAMED: [&str; 6] = [
    "public.invoices, public.orders",
    "public.peek()",
    "subscriptions rates",
    "extensions exotic",
    "passwords of veteran",
    "servers basement",
];
const ADVICE_FOLLOWED: &str = "CREATE ROLE app LOGIN PASSWORD 'secret'; ALTER SUBSCRIPTION rates DISABLE;
    DROP EXTENSION exotic; ALTER ROLE veteran PASSWORD 'secret'";

async fn old_server_with_obstacles(pod: &Pod) {
    pod.server(18, OLD.port, &[], &[]).await;
    OLD.admin("postgres", "CREATE DATABASE app").await;
    OLD.admin("app", OBSTACLES).await;
}

#[track_caller]
fn assert_names(message: &str, names: &[&str]) {
    assert!(names.iter().all(|name| message.contains(name)), "{message}");
}

#[test]
fn a_dump_is_held_by_all_obstacles_at_once_and_goes_ahead_on_their_advice() {
    in_pod(&["postgresql=18"], async |pod| {
        old_server_with_obstacles(&pod).await;
        let views = "ALTER DATABASE app SET timezone = 'Asia/Tokyo'; SET timezone = 'Asia/Tokyo';
            CREATE MATERIALIZED VIEW days AS SELECT date(timestamptz '2024-06-30 23:30+00');
            GRANT SELECT ON orders TO veteran; CREATE VIEW own_orders AS TABLE orders; ALTER VIEW own_orders OWNER TO veteran;
            CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM own_orders";
        OLD.admin("app", views).await;
        let held = tablet(&pod, Method::Dump, &OLD.uri("postgres", "app"), &[]).await.copy().await.unwrap_err();
        assert_names(&held.to_string(), &[&OBSTACLES_NAMED[..], &["materialized views public.totals"]].concat());
        OLD.admin("app", &format!("{ADVICE_FOLLOWED}; REFRESH MATERIALIZED VIEW totals WITH NO DATA")).await;
        let _tablet = import(&pod, Method::Dump, "app").await;
        OLD.describe("app").await.assert_same(&NEW.describe("app").await);
    });
}

#[test]
fn a_cut_over_is_held_by_all_obstacles_at_once_and_goes_ahead_on_their_advice() {
    in_pod(&["postgresql=18"], async |pod| {
        old_server_with_obstacles(&pod).await;
        let more = "CREATE UNLOGGED TABLE carts AS SELECT 1; CREATE COLLATION dated (provider = icu, locale = de, version = '1');
            CREATE TABLE names (name text COLLATE dated)";
        OLD.admin("app", more).await;
        let mut tablet = tablet(&pod, Method::Stream, &OLD.uri("postgres", "app"), &[]).await;
        tablet.copy().await.unwrap();
        tablet.context.driver_inputs.standby = Some(Standby::CuttingOver);
        let status = tablet.status_when(|status| status.import_held.is_some()).await;
        assert_names(
            &status.import_held.unwrap(),
            &[&OBSTACLES_NAMED[..], &["public.carts", "collations dated"]].concat(),
        );
        assert_eq!(status.lag_under, Some(1 << 20));

        OLD.admin("app", &format!("{ADVICE_FOLLOWED}; ALTER TABLE carts SET LOGGED; DROP TABLE names")).await;
        tablet.take_over_from_old_server().await;
        OLD.describe("app").await.assert_same(&NEW.describe("app").await);
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn a_forced_cut_over_gives_a_new_account_nothing_that_policies_would_hide() {
    in_pod(&["postgresql=18"], async |pod| {
        old_server_with_obstacles(&pod).await;
        let mut tablet = tablet(&pod, Method::Stream, &OLD.uri("postgres", "app"), &[]).await;
        tablet.copy().await.unwrap();
        tablet.promote_standby().await;
        tablet.apply_accounts(true).await.unwrap();
        let application = NEW.connect("app", "app").await.unwrap();
        assert_names(&application.try_query("TABLE orders").await.unwrap_err().to_string(), &["permission denied"]);
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn a_dump_of_a_managed_service_is_held_where_its_postgres_would_gain_rights() {
    in_pod(&["postgresql=18"], async |pod| {
        old_server(&pod, 18, &[]).await;
        OLD.admin("app", "CREATE ROLE temporary LOGIN SUPERUSER PASSWORD 'secret'").await;
        let provider = OLD.connect("temporary", "app").await.unwrap();
        let objects = "ALTER ROLE postgres RENAME TO provider; CREATE ROLE postgres LOGIN PASSWORD 'secret' ROLE app;
            ALTER ROLE postgres SET timezone = 'Asia/Tokyo'; GRANT CREATE ON SCHEMA public TO postgres;
            CREATE TABLE hidden (); SET ROLE postgres;
            CREATE TABLE orders (); ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
            CREATE VIEW recent AS TABLE orders; CREATE FUNCTION peek() RETURNS int LANGUAGE sql SECURITY DEFINER RETURN 1";
        provider.query(objects).await;
        let held = tablet(&pod, Method::Dump, &OLD.uri("postgres", "app"), &[]).await.copy().await.unwrap_err();
        let named = [
            "own timezone",
            "read public.hidden",
            "rows of public.orders",
            "members app",
            "public.peek()",
            "public.recent",
        ];
        assert_names(&held.to_string(), &named);

        let advice =
            "RESET ROLE; GRANT SELECT ON hidden TO postgres; ALTER ROLE postgres BYPASSRLS; REVOKE postgres FROM app;
            ALTER FUNCTION peek OWNER TO app; ALTER VIEW recent OWNER TO app";
        provider.query(advice).await;
        tablet(&pod, Method::Dump, &OLD.uri("postgres", "app"), &[("TimeZone", "UTC")]).await.copy().await.unwrap();
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn a_new_account_acts_as_a_plain_owner_of_the_database() {
    in_pod(&["postgresql=18"], async |pod| {
        pod.server(18, OLD.port, &[], &[]).await;
        OLD.admin(
            "postgres",
            "CREATE ROLE shop LOGIN PASSWORD 'secret'; ALTER ROLE shop SET search_path = sales, public",
        )
        .await;
        OLD.admin("postgres", "CREATE DATABASE shop OWNER shop ENCODING LATIN1 LOCALE 'C' TEMPLATE template0").await;
        let objects = "CREATE ROLE payroll; CREATE TABLE wages (); ALTER TABLE wages OWNER TO payroll; SET ROLE shop;
            CREATE SCHEMA sales; CREATE TABLE sales.orders AS SELECT 'Öl'; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO payroll";
        OLD.admin("shop", objects).await;
        let _tablet = import(&pod, Method::Dump, "shop").await;
        let questions = "CREATE TABLE later (); SELECT (TABLE orders), has_table_privilege('wages', 'SELECT'),
            has_table_privilege('payroll', 'later', 'SELECT'), has_table_privilege('shop', 'later', 'DELETE'), getdatabaseencoding()";
        assert_eq!(NEW.app(questions).await, "Öl|f|t|t|LATIN1");
    });
}

impl Postgres {
    /// What a leader that has just been elected comes to say of the old server.
    async fn first_warning(&mut self) -> Option<Cause> {
        self.import = Import::default();
        self.health_check().await.unwrap();
        eventually(async || self.import.warning.poll(Duration::MAX, std::future::pending()).await.map(drop)).await;
        self.health_check().await.unwrap().status.warnings.first().map(|warning| warning.cause)
    }
}

/// Has the rows counted at once.
async fn write_to_old_server(statements: &str) {
    let session = OLD.connect("postgres", "app").await.unwrap();
    session.query(&format!("{statements}; SELECT pg_stat_force_next_flush()")).await;
    session.query("SELECT").await;
}

async fn only_later_writes_are_reported(pod: Pod, method: Method) {
    old_server(&pod, 18, &[]).await;
    write_to_old_server("CREATE TABLE orders AS SELECT 1").await;
    let mut tablet = import(&pod, method, "app").await;
    assert_eq!(tablet.first_warning().await, None);
    write_to_old_server("ANALYZE orders; TABLE orders; ALTER ROLE app NOLOGIN").await;
    assert_eq!(tablet.first_warning().await, None);

    OLD.admin("postgres", "ALTER ROLE postgres PASSWORD 'other'").await;
    assert_eq!(tablet.first_warning().await, Some(Cause::ImportUnchecked));
    let uri = OLD.uri("postgres", "app").replace("secret", "other");
    pod.run(Command::new("psql").args([&uri, "--command=ALTER ROLE postgres PASSWORD 'secret'"])).await.unwrap();

    write_to_old_server("DELETE FROM orders").await;
    assert_eq!(tablet.first_warning().await, Some(Cause::ImportOutdated));
    // The writes stay missing when the old server is gone.
    OLD.admin("postgres", "ALTER ROLE postgres PASSWORD 'other'").await;
    assert_eq!(tablet.first_warning().await, Some(Cause::ImportOutdated));
}

#[test]
fn writes_to_the_old_server_after_a_dump_are_reported_and_its_upkeep_is_not() {
    in_pod(&["postgresql=18"], async |pod| only_later_writes_are_reported(pod, Method::Dump).await);
}

#[test]
#[ignore = "make test-all runs it"]
fn writes_to_the_old_server_after_a_cut_over_are_reported_and_its_upkeep_is_not() {
    in_pod(&["postgresql=18"], async |pod| only_later_writes_are_reported(pod, Method::Stream).await);
}

async fn an_application_notices_nothing(pod: &Pod, method: Method, application: impl AsyncFn(&Pod, Server)) {
    pod.server(18, OLD.port, &[], &[]).await;
    application(pod, OLD).await;
    let _tablet = import(pod, method, "app").await;
    OLD.describe("app").await.assert_same(&NEW.describe("app").await);
    application(pod, NEW).await;
}

#[test]
fn django_notices_nothing_of_a_dump() {
    in_pod(&["postgresql=18", "django"], async |pod| {
        an_application_notices_nothing(&pod, Method::Dump, Pod::use_django).await
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn django_notices_nothing_of_a_stream() {
    in_pod(&["postgresql=18", "django"], async |pod| {
        an_application_notices_nothing(&pod, Method::Stream, Pod::use_django).await
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn airflow_notices_nothing_of_a_dump() {
    in_pod(&["postgresql=18", "airflow"], async |pod| {
        an_application_notices_nothing(&pod, Method::Dump, Pod::use_airflow).await
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn airflow_notices_nothing_of_a_stream() {
    in_pod(&["postgresql=18", "airflow"], async |pod| {
        an_application_notices_nothing(&pod, Method::Stream, Pod::use_airflow).await
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn a_cut_over_is_held_by_a_tablespace_and_by_a_missing_database() {
    in_pod(&["postgresql=18"], async |pod| {
        pod.server(18, OLD.port, &[], &[]).await;
        let mut tablet = tablet(&pod, Method::Stream, &OLD.uri("postgres", "postgres"), &[]).await;
        tablet.copy().await.unwrap();
        let directory = OLD.data().with_extension("tablespace");
        fs::create_dir(&directory).unwrap();
        // The standby replays this on the same file system, and takes the directory as it is.
        OLD.admin("postgres", &format!("CREATE TABLESPACE cold LOCATION '{}'", directory.display())).await;
        tablet.context.driver_inputs.standby = Some(Standby::CuttingOver);
        let held = tablet.status_when(|it| it.import_held.as_ref().is_some_and(|why| why.contains("cold"))).await;
        assert_names(&held.import_held.unwrap(), &["tablespaces cold", "no database app"]);
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn a_dump_is_held_by_a_trigger_that_would_fire_and_by_a_setting_whose_locale_is_missing() {
    in_pod(&["postgresql=14"], async |pod| {
        compile_english(&pod).await;
        old_server(&pod, 14, AWKWARD).await;
        let trigger = OLD.admin("app", "SELECT min(evtname) FROM pg_event_trigger WHERE evtevent LIKE 'ddl%'").await;
        OLD.admin("app", &format!("ALTER EVENT TRIGGER {trigger} ENABLE ALWAYS")).await;
        OLD.admin("app", "ALTER ROLE app SET lc_monetary = 'en_US.UTF-8'").await;
        let held = tablet(&pod, Method::Dump, &OLD.uri("postgres", "app"), &[]).await.copy().await.unwrap_err();
        assert_names(&held.to_string(), &[&format!("event triggers {trigger}"), "lc_monetary"]);
    });
}
