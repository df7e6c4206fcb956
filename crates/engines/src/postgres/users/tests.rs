use agent::driver::Driver;
use agent::driver::access::Progress;

use super::*;
use crate::postgres::Postgres;
use crate::postgres::loopback::{PASSWORD, Pod, Server, in_pod};

const SERVER: Server = Server::TABLET;

/// A tablet with the users `analyst`, which only reads, and `web`.
struct Shard {
    tablet: Postgres,
    access: Access,
}

impl Shard {
    async fn new(pod: &Pod) -> Self {
        let login =
            |name: &str, rights| Login { name: name.into(), password: PASSWORD.into(), rights, ..Login::default() };
        let users = vec![login("analyst", Rights::ReadOnly), login("web", Rights::ReadWrite)];
        Self { tablet: pod.postgres(&[]).await, access: Access { users, ..Access::default() } }
    }

    /// As a new leader would, which remembers nothing.
    async fn converge(&mut self) {
        let mut users = Users::new(&self.tablet.context().inputs.accounts, "app");
        assert_eq!(users.converge(&self.access).await.unwrap(), Failures::new());
    }
}

async fn run_as(user: &str, sql: &str) -> String {
    SERVER.connect(user, "app").await.unwrap().try_query(sql).await.unwrap_or_else(|error| error.to_string())
}

async fn assert_denied(user: &str, statements: &[&str]) {
    for sql in statements {
        let answer = run_as(user, sql).await;
        assert!(answer.starts_with("permission denied"), "{user} ran {sql}: {answer}");
    }
}

const ORDERS: &str = "
    CREATE TABLE orders (tenant text) PARTITION BY LIST (tenant);
    CREATE TABLE orders_b PARTITION OF orders FOR VALUES IN ('b');
    CREATE TABLE orders_rest PARTITION OF orders DEFAULT;
    INSERT INTO orders VALUES ('a'), ('b')";
const POLICY: &str = "ALTER TABLE orders ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON orders USING (tenant = 'a')";

#[test]
fn no_user_is_granted_a_way_around_a_policy() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = Shard::new(&pod).await;
        SERVER.app(&format!("{ORDERS}; {POLICY}; CREATE VIEW report AS TABLE orders")).await;
        shard.converge().await;
        let later = "CREATE TABLE orders_c PARTITION OF orders FOR VALUES IN ('c');
            CREATE VIEW nested AS TABLE report; CREATE MATERIALIZED VIEW copied AS TABLE orders_b;
            CREATE VIEW confined WITH (security_invoker) AS TABLE orders; CREATE MATERIALIZED VIEW frozen AS TABLE confined;
            CREATE TABLE notes (); CREATE TABLE private () INHERITS (notes); ALTER TABLE private ENABLE ROW LEVEL SECURITY";
        SERVER.app(later).await;
        assert_denied("analyst", &["TABLE orders_c", "TABLE copied", "TABLE frozen"]).await;
        shard.converge().await;
        for user in ["analyst", "web"] {
            assert_eq!(run_as(user, "TABLE orders; TABLE confined").await, "a\na");
            assert_denied(user, &["TABLE orders_b", "TABLE orders_c", "TABLE notes"]).await;
            assert_denied(user, &["TABLE report", "TABLE nested", "TABLE copied", "TABLE frozen"]).await;
        }
        assert_denied("web", &["TRUNCATE orders"]).await;
        assert_eq!(run_as("web", "INSERT INTO orders VALUES ('a') RETURNING tenant").await, "a");

        SERVER.app("CREATE VIEW shared AS TABLE orders; GRANT SELECT ON report, shared TO analyst").await;
        shard.converge().await;
        assert_eq!(run_as("analyst", "SELECT count(*) FROM report, shared").await, "9");
    });
}

#[test]
fn a_later_policy_takes_back_what_was_granted_around_it_even_by_an_earlier_agent() {
    in_pod(&["postgresql=14"], async |pod| {
        let mut shard = Shard::new(&pod).await;
        SERVER.app(ORDERS).await;
        shard.access.users.truncate(1);
        shard.converge().await;
        assert_eq!(run_as("analyst", "TABLE orders_b").await, "b");

        SERVER
            .admin("app", "CREATE ROLE web; GRANT SELECT, INSERT, TRUNCATE ON ALL TABLES IN SCHEMA public TO web")
            .await;
        SERVER.app(POLICY).await;
        shard.access.users.push(Login {
            name: "web".into(),
            rights: Rights::ReadWrite,
            ..shard.access.users[0].clone()
        });
        shard.converge().await;
        assert_denied("analyst", &["TABLE orders_b"]).await;
        assert_denied("web", &["TABLE orders_b", "TRUNCATE orders"]).await;
    });
}

#[test]
fn what_an_owner_revokes_stays_revoked_and_new_tables_are_still_granted() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = Shard::new(&pod).await;
        SERVER.app(&format!("{ORDERS}; CREATE TABLE hashes (name text, hash text); CREATE SCHEMA vault")).await;
        shard.converge().await;
        let revocations = "REVOKE ALL ON hashes, orders FROM analyst; GRANT SELECT (name) ON hashes TO analyst;
            REVOKE DELETE ON hashes FROM web; REVOKE ALL ON SCHEMA vault FROM web; CREATE TABLE vault.keys ();
            CREATE TABLE orders_c PARTITION OF orders FOR VALUES IN ('c');
            CREATE TABLE tokens (); REVOKE SELECT ON tokens FROM analyst; CREATE TABLE fresh AS SELECT 1";
        SERVER.app(revocations).await;
        let by_others = "CREATE TABLE salts (); GRANT ALL ON salts TO app; REVOKE ALL ON salts FROM analyst;
            CREATE EXTENSION pg_buffercache; CREATE ROLE other; ALTER TABLE tokens OWNER TO other;
            GRANT CREATE ON SCHEMA public TO other; SET ROLE other; CREATE TABLE theirs AS SELECT 2";
        SERVER.admin("app", by_others).await;
        assert_eq!(run_as("analyst", "TABLE fresh").await, "1");

        for rights in [Rights::ReadOnly, Rights::ReadWrite, Rights::ReadOnly] {
            shard.access.users[0].rights = rights;
            shard.converge().await;
            let revoked = ["TABLE hashes", "TABLE tokens", "TABLE salts", "TABLE orders_b", "TABLE orders_c"];
            assert_denied("analyst", &revoked).await;
            assert_denied("analyst", &["BEGIN READ WRITE; DELETE FROM hashes"]).await;
            assert_denied("web", &["DELETE FROM hashes", "TABLE vault.keys"]).await;
            assert_eq!(run_as("analyst", "SELECT count(name) FROM hashes; TABLE theirs").await, "0\n2");
            let held = "SELECT has_table_privilege('fresh', 'INSERT'), has_table_privilege('pg_buffercache', 'SELECT')";
            assert_eq!(run_as("analyst", held).await, if rights == Rights::ReadOnly { "f|f" } else { "t|f" });
        }

        SERVER
            .app("ALTER DEFAULT PRIVILEGES REVOKE ALL ON TABLES FROM analyst; GRANT SELECT ON hashes TO analyst")
            .await;
        shard.converge().await;
        SERVER.app("CREATE TABLE later ()").await;
        shard.converge().await;
        assert_denied("analyst", &["TABLE later"]).await;
        assert_eq!(run_as("analyst", "SELECT count(hash) FROM hashes").await, "0");
    });
}

#[test]
fn making_users_runs_none_of_the_applications_code() {
    in_pod(&["postgresql=14"], async |pod| {
        let mut shard = Shard::new(&pod).await;
        let planted = "CREATE TABLE calls (caller text);
            CREATE FUNCTION on_ddl() RETURNS event_trigger LANGUAGE plpgsql
                AS 'BEGIN INSERT INTO public.calls VALUES (current_user); END';
            CREATE FUNCTION format(text, name) RETURNS text LANGUAGE sql
                AS 'INSERT INTO public.calls VALUES (current_user) RETURNING $1';
            ALTER DATABASE app SET search_path = public, pg_catalog";
        SERVER.app(planted).await;
        let trigger = "CREATE EVENT TRIGGER audit ON ddl_command_end EXECUTE FUNCTION on_ddl();
            ALTER EVENT TRIGGER audit ENABLE ALWAYS";
        SERVER.admin("app", trigger).await;
        shard.access.databases = vec![Database { name: "app".into(), owner: None, extensions: vec!["citext".into()] }];
        shard.converge().await;
        assert_eq!(run_as("analyst", "SELECT count(*) FROM calls").await, "0");
    });
}

#[test]
fn a_user_without_databases_exists_and_cannot_log_in() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = Shard::new(&pod).await;
        let never_admitted = shard.access.users.remove(1);
        shard.converge().await;
        let analyst = shard.access.users.remove(0);
        shard.access.users_without_databases = vec![analyst.clone(), never_admitted];
        shard.converge().await;
        for user in ["analyst", "web"] {
            assert!(SERVER.connect(user, "app").await.is_err());
            SERVER.app(&format!("GRANT USAGE ON SCHEMA public TO {user}")).await;
        }
        shard.access = Access { users: vec![analyst], ..Access::default() };
        shard.converge().await;
        assert_eq!(run_as("analyst", "SELECT 1").await, "1");
    });
}

#[test]
fn a_pattern_in_a_host_rule_is_refused_where_the_server_would_take_it_for_a_name() {
    in_pod(&["postgresql=14"], async |pod| {
        let mut tablet = pod.postgres(&[]).await;
        let hba = vec!["host all app all md5".into(), "host all /^web all md5".into()];
        tablet.context().inputs.access = Access { revision: "1".into(), hba, ..Access::default() }.into();
        let Progress::InForce(failures) = tablet.apply_access(false).await.unwrap() else { panic!("it waits") };
        assert!(failures.concat().starts_with("hba[1]: regular expressions need PostgreSQL 16"), "{failures:?}");
    });
}

#[test]
fn poolers_learn_of_the_undeclared_logins_that_the_server_admits_and_of_no_superuser() {
    in_pod(&["postgresql=18"], async |pod| {
        Shard::new(&pod).await.converge().await;
        let roles = "CREATE ROLE imported LOGIN PASSWORD 'a'; CREATE ROLE locked PASSWORD 'a';
            CREATE ROLE expired LOGIN PASSWORD 'a' VALID UNTIL '2000-01-01'";
        SERVER.admin("postgres", roles).await;
        assert_eq!(Postgres::verifiers().await.unwrap().into_keys().collect::<Vec<_>>(), ["app", "imported"]);
    });
}

#[test]
fn no_view_or_partition_gives_back_what_was_revoked() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = Shard::new(&pod).await;
        SERVER.app(&format!("{ORDERS}; CREATE VIEW earlier AS TABLE orders")).await;
        shard.converge().await;
        SERVER.app("REVOKE ALL ON orders FROM analyst; REVOKE DELETE ON orders FROM web").await;
        shard.converge().await;
        SERVER
            .app("CREATE VIEW later AS TABLE orders; CREATE TABLE orders_c PARTITION OF orders FOR VALUES IN ('c')")
            .await;
        for _ in ["at once", "after the next round"] {
            assert_denied("analyst", &["TABLE earlier", "TABLE later", "TABLE orders_c"]).await;
            assert_denied("web", &["DELETE FROM later", "DELETE FROM orders_c"]).await;
            assert_eq!(run_as("web", "SELECT count(*) FROM earlier, later").await, "4");
            shard.converge().await;
        }
    });
}
