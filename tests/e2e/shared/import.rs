use crate::harness::*;

/// What years of use leave in a database: objects of the superuser and of an owner, odd names, and settings.
const LEGACY: &str = r#"
CREATE ROLE "Sales Team"; CREATE ROLE "o'brien" LOGIN PASSWORD 'clover' IN ROLE "Sales Team";
CREATE ROLE dba LOGIN SUPERUSER PASSWORD 'a/b@c' IN ROLE postgres;
CREATE SCHEMA "Shop"; CREATE EXTENSION pg_trgm; CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (a int, b int);
CREATE DOMAIN price AS int CHECK (VALUE > 0);
CREATE TABLE "Shop".customers (id serial PRIMARY KEY, name text);
CREATE TABLE orders (id int GENERATED ALWAYS AS IDENTITY, customer int REFERENCES "Shop".customers, note text) PARTITION BY HASH (id);
CREATE TABLE orders0 PARTITION OF orders FOR VALUES WITH (MODULUS 1, REMAINDER 0);
INSERT INTO "Shop".customers (name) VALUES ('Zoë');
INSERT INTO orders (customer, note) SELECT 1, repeat(md5(n::text), 10) FROM generate_series(1, 100000) n;
CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM orders; SELECT lo_from_bytea(7, 'scan');
CREATE FUNCTION whoami() RETURNS name SECURITY DEFINER LANGUAGE sql AS 'SELECT current_user';
CREATE TABLE notes (); ALTER TABLE notes OWNER TO dba; ALTER DATABASE app OWNER TO dba;
CREATE TABLE leads AS SELECT 1; ALTER TABLE leads OWNER TO "Sales Team"; CREATE VIEW names AS TABLE leads;
CREATE MATERIALIZED VIEW report AS TABLE "Shop".customers; ALTER TABLE report OWNER TO dba;
CREATE ROLE stranger LOGIN PASSWORD 'next-door'; GRANT SELECT, INSERT ON orders TO app;
REVOKE CONNECT ON DATABASE app FROM PUBLIC; GRANT CONNECT ON DATABASE app TO "Sales Team", app;
ALTER ROLE "o'brien" SET role = 'Sales Team'; ALTER DATABASE app SET synchronous_commit = off;
GRANT USAGE ON SCHEMA "Shop" TO "Sales Team"; GRANT SELECT ON "Shop".customers TO "Sales Team";
ALTER ROLE "o'brien" SET search_path = "Shop", public; ALTER DATABASE app SET work_mem = '7MB';
ALTER DATABASE app SET default_transaction_read_only = on"#;
const DIGEST: &str = "SELECT count(*), md5(string_agg(note, '' ORDER BY id)) FROM orders";

/// The values of a Secret that leads to `old`'s database.
fn secret_for(old: &Shard, login: &str) -> Value {
    let uri = format!("postgresql://{login}@db-leader.{}.svc/app?sslmode=require", old.ns.name);
    json!({"uri": uri, "ca.crt": old.ns.secret("db-credentials", "ca.crt")})
}

fn import_from() -> Value {
    json!({"importFrom": {"secretName": "old", "method": "Dump"}, "replicas": 2})
}

#[test]
#[ignore = "make test-all runs it"]
fn a_dump_of_an_older_server_brings_its_rows_and_roles_and_leaves_our_accounts_alone() {
    let old = Shard::start("legacy", Engine::Postgres, json!({"image": "postgres:14", "replicas": 1}));
    old.sql("db-0", LEGACY);
    let new = Shard::apply("import", Engine::Postgres, import_from());
    new.ns.create_secret("old", secret_for(&old, "dba:hunter2"));
    new.ns.stalled(Kind::Shard, Shard::NAME, &["importFrom", "password authentication failed"]);
    new.ns.expect("status shard/db", 0, &["password authentication failed"]);
    assert!(!(new.get().body.to_string() + &new.log("db-0") + &new.log("db-1")).contains("hunter2"));
    new.ns.patch(Kind::Secret, "old", json!({"stringData": secret_for(&old, "dba:a%2Fb@c")}));
    new.ready();

    let (tablet, uri) = (&new.followers()[0], new.ns.secret("db-credentials", "uri"));
    let as_app = |sql: &str| new.ns.psql(tablet, &uri, sql);
    assert_eq!([as_app(DIGEST).unwrap(), new.sql(tablet, DIGEST)], [old.sql("db-0", DIGEST), old.sql("db-0", DIGEST)]);
    assert!(as_app("INSERT INTO orders (customer) VALUES (1) RETURNING id").unwrap().starts_with("100001"));
    assert!(as_app("INSERT INTO orders (customer) VALUES (2)").unwrap_err().contains("foreign key"));
    assert!(as_app("TABLE leads").unwrap_err().contains("permission denied"));
    let settings = "SELECT whoami(), current_setting('work_mem'), current_setting('synchronous_commit')";
    assert_eq!(as_app(settings).unwrap(), "postgres|7MB|on");

    let as_user = |login: &str, sql: &str| new.ns.psql(tablet, &format!("postgresql://{login}@db-leader/app"), sql);
    assert_eq!(as_user("o'brien:clover", "SELECT name, user FROM customers").unwrap(), "Zoë|Sales Team");
    assert!(as_user("stranger:next-door", "SELECT").unwrap_err().contains("permission denied for database"));
    assert!(as_user("o'brien:clover", "TABLE orders").unwrap_err().contains("permission denied"));
    assert_eq!(as_user("dba:a%2Fb%40c", "SELECT encode(lo_get(7), 'escape')").unwrap(), "scan");
    new.ns.psql(tablet, &new.ns.secret("db-admin", "uri"), "CHECKPOINT").unwrap();
    new.switch_to(tablet);

    old.sql("db-0", "BEGIN READ WRITE; DELETE FROM leads; COMMIT");
    new.says("Warning", "True", &["ImportOutdated", "since"]);
}

#[test]
fn without_a_superuser_an_import_takes_all_or_nothing_and_roles_come_without_passwords() {
    let old = Shard::start("managed", Engine::Postgres, json!({"replicas": 1}));
    old.sql("db-0", "CREATE ROLE master LOGIN PASSWORD 'secret'; CREATE TABLE hidden AS SELECT 1");
    old.sql("db-0", "GRANT pg_monitor TO master WITH ADMIN OPTION, INHERIT FALSE");
    let new = Shard::apply("import", Engine::Postgres, import_from());
    new.ns.create_secret("old", secret_for(&old, "master:secret"));
    new.ns.stalled(Kind::Shard, Shard::NAME, &["importFrom", "may not read public.hidden"]);

    old.sql("db-0", "GRANT SELECT ON hidden TO master");
    new.ready();
    let imported = "SELECT (TABLE hidden), rolcanlogin, rolpassword IS NULL FROM pg_authid WHERE rolname = 'master'";
    assert_eq!(new.sql(&new.leader(), imported), "1|t|t");
    let options = "SELECT admin_option, inherit_option FROM pg_auth_members WHERE member = 'master'::regrole";
    assert_eq!(new.sql(&new.leader(), options), "t|f");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_server_that_is_too_old_to_run_here_can_be_imported() {
    let new = Shard::apply("ancient", Engine::Postgres, import_from());
    let script = "cd /tmp && initdb -D old -U postgres && echo 'host all all all trust' >>old/pg_hba.conf \
        && echo 'CREATE TABLE t AS SELECT 13' | postgres --single -D old postgres && exec postgres -D old -h '*' -k /tmp";
    let container = json!({"name": "main", "image": "postgres:13", "command": ["sh", "-c", script], "securityContext": {
        "runAsUser": 999, "runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    }});
    new.ns.create(Kind::Pod, json!({"metadata": {"name": "old"}, "spec": {"containers": [container]}}));
    let old = new.ns.when(Kind::Pod, "old", "has an address", |pod| pod.text("/status/podIP").is_some());
    let uri = format!("postgres://postgres@{}/postgres", old.text("/status/podIP").unwrap());
    until("it answers", || new.ns.psql("old", &uri, "SELECT").is_ok());
    new.ns.create_secret("old", json!({"uri": uri}));
    new.ready();
    assert_eq!(new.ns.psql("old", &new.ns.secret("db-credentials", "uri"), "TABLE t").unwrap(), "13");
}
