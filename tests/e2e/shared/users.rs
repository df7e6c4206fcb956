use crate::harness::*;

fn users() -> Value {
    json!([{"name": "billing"}, {"name": "analyst", "access": "ReadOnly"}, {"name": "auditor", "access": "ReadOnly", "databases": ["billing"]}])
}

fn start(engine: Engine, overrides: Value) -> Shard {
    let mut spec = json!({"users": users(), "databases": [{"name": "billing", "owner": "billing"}]});
    api::merge(&mut spec, &overrides);
    Shard::start("users", engine, spec)
}

#[track_caller]
fn assert_refused(result: Result<String, String>, words: &str) {
    assert!(result.as_ref().is_err_and(|error| error.contains(words)), "{result:?}");
}

/// Runs SQL over the network, from one tablet on another.
fn sql_as(shard: &Shard, login: &(String, String), tablet: &str, database: &str, sql: &str) -> Result<String, String> {
    let (user, password) = login;
    let uri = format!("postgresql://{user}:{password}@{}/{database}", text(shard.pod(tablet).at("/status/podIP")));
    shard.ns.psql("db-0", &uri, sql)
}

fn login(shard: &Shard, secret: &str) -> (String, String) {
    (shard.ns.secret(secret, "username"), shard.ns.secret(secret, "password"))
}

fn postgres_users_keep_to_their_rights(image: &str) {
    let databases = json!([{"name": "billing", "owner": "billing", "extensions": ["pgcrypto"]}]);
    let shard = start(Engine::Postgres, json!({"image": image, "replicas": 2, "databases": databases}));
    let (leader, follower) = (shard.leader(), shard.followers().remove(0));
    let [app, billing, analyst, auditor] =
        ["db-credentials", "db-user-billing", "db-user-analyst", "db-user-auditor"].map(|secret| login(&shard, secret));
    let sql = |login, database, sql: &str| sql_as(&shard, login, &leader, database, sql);

    sql(
        &app,
        "app",
        "CREATE SCHEMA shop; CREATE TABLE shop.sales (id serial, total int); INSERT INTO shop.sales VALUES (1, 7)",
    )
    .unwrap();
    sql(&billing, "billing", "CREATE TABLE bills AS SELECT length(digest('a', 'sha256'))").unwrap();
    assert_eq!(sql(&analyst, "app", "SELECT total FROM shop.sales").unwrap(), "7");
    assert_eq!(sql(&auditor, "billing", "TABLE bills").unwrap(), "32");
    for write in [
        "DELETE FROM shop.sales",
        "CREATE TABLE public.mine ()",
        "SELECT nextval('shop.sales_id_seq')",
        "TABLE pg_authid",
    ] {
        assert_refused(sql(&analyst, "app", &format!("BEGIN READ WRITE; {write}; COMMIT")), "permission denied");
    }
    for (login, database) in [(&analyst, "billing"), (&analyst, "postgres"), (&billing, "app")] {
        assert_refused(sql(login, database, "SELECT"), "rejects connection");
        assert_refused(sql_as(&shard, login, &follower, database, "SELECT"), "rejects connection");
    }

    let drift = "ALTER ROLE analyst SUPERUSER PASSWORD 'x'; GRANT pg_write_all_data TO analyst; GRANT ALL ON shop.sales TO analyst;
                 CREATE TABLE late AS SELECT 1";
    shard.sql(&leader, drift);
    until("drift is put back", || {
        let rights = "SELECT has_table_privilege('shop.sales', 'INSERT') FROM late";
        sql(&analyst, "app", rights).is_ok_and(|answer| answer == "f")
    });

    shard.sql(&leader, "ALTER TABLE late OWNER TO analyst");
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["user analyst", "owns table public.late", "REASSIGN OWNED"]);
    shard.sql(&leader, "REASSIGN OWNED BY analyst TO app");

    let users = json!([{"name": "billing"}, {"name": "lost", "inRoles": ["no_such_role"]}, {"name": "monitor", "inRoles": ["pg_monitor"]}]);
    std::thread::scope(|scope| {
        let session = scope.spawn(|| sql_as(&shard, &analyst, &follower, "app", "SELECT pg_sleep(170)"));
        until("the session is open", || {
            !shard.sql(&follower, "SELECT 1 FROM pg_stat_activity WHERE usename = 'analyst'").is_empty()
        });
        shard.change(
            json!({"users": users, "databases": [{"name": "broken", "extensions": ["no_such"]}, databases[0]]}),
        );
        assert_refused(session.join().unwrap(), "terminating connection");
    });
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["user lost", "no_such_role", "database broken", "no_such"]);
    assert_refused(sql(&analyst, "app", "SELECT"), "password authentication failed");
    let monitor = login(&shard, "db-user-monitor");
    assert_eq!(
        sql(&monitor, "app", "INSERT INTO late VALUES (2) RETURNING pg_has_role('pg_monitor', 'USAGE')").unwrap(),
        "t"
    );
    shard.change(json!({"users": null, "databases": null}));
    shard.ready();
    assert_eq!(shard.ns.psql(&leader, "billing", "TABLE bills").unwrap(), "32");
    assert_refused(sql(&billing, "billing", "SELECT"), "password authentication failed");
}

#[test]
fn an_analyst_reads_and_neither_writes_nor_reaches_another_database_and_a_removed_user_is_shut_out() {
    postgres_users_keep_to_their_rights("postgres:18");
}

#[test]
#[ignore = "make test-all runs it"]
fn the_oldest_postgres_keeps_users_to_their_rights_too() {
    postgres_users_keep_to_their_rights("postgres:14");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_bad_rule_is_never_loaded_and_no_rule_locks_out_replication_or_the_agents() {
    let shard = start(Engine::Postgres, json!({"hba": ["host all app,analyst all scram-sha-256"]}));
    let writer = Writer::start(&shard.ns, Shard::NAME, Engine::Postgres, "writer", None, &["--timeout-ms=1500"]);
    let [app, admin, analyst] = ["db-credentials", "db-admin", "db-user-analyst"].map(|secret| login(&shard, secret));
    let sql = |login, tablet: &str, database| sql_as(&shard, login, tablet, database, "SELECT");
    assert_refused(sql(&admin, "db-1", "postgres"), "no pg_hba.conf entry");
    assert_refused(sql(&analyst, "db-1", "postgres"), "rejects connection");

    shard.change(json!({"hba": ["host all all all scram-sha-256", "host all all 10.0.0.0/99 scram-sha-256"]}));
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["hba[1]", "10.0.0.0/99"]);
    let follower = shard.followers().remove(0);
    shard.ns.kubectl(&format!("delete pod {follower}"));
    until("it is back with the rules from before", || {
        shard.pod(&follower).true_condition("Ready").is_some() && sql(&app, &follower, "app").is_ok()
    });
    assert_refused(sql(&admin, &follower, "postgres"), "no pg_hba.conf entry");
    shard.change(json!({"replicas": 4}));
    until("a clone is ready", || {
        shard.ns.find(Kind::Pod, "db-3").is_some_and(|pod| pod.true_condition("Ready").is_some())
    });
    sql(&app, "db-3", "app").unwrap();
    writer.lost_nothing();

    shard.change(json!({"replicas": 5, "hba": ["host all,replication all all reject"]}));
    shard.ready();
    assert_refused(sql(&app, "db-1", "app"), "rejects connection");
    shard.switch_to("db-4");
}

#[test]
fn valkeys_users_keep_to_their_rights_and_keys_on_every_tablet() {
    let shard = start(Engine::Valkey, json!({"replicas": 2}));
    let (leader, follower) = (shard.leader(), shard.followers().remove(0));
    let [billing, analyst, auditor] =
        ["db-user-billing", "db-user-analyst", "db-user-auditor"].map(|secret| login(&shard, secret));
    let on = |tablet: &str, (user, password): &(String, String), line: &str| {
        let cli = ["exec", tablet, "--", "valkey-cli", "-e", "--no-auth-warning", "--user", user, "--pass", password];
        shard.ns.try_kubectl(&cli.into_iter().chain(line.split(' ')).collect::<Vec<_>>(), "")
    };
    shard.valkey(&leader, &["SET", "sales", "7"]);
    on(&leader, &billing, "SET billing:1 8").unwrap();
    until("the follower serves both", || on(&follower, &auditor, "GET billing:1").is_ok_and(|value| value == "8"));
    assert_eq!(on(&follower, &analyst, "GET sales").unwrap(), "7");
    for (login, line) in [
        (&analyst, "SET sales 0"),
        (&analyst, "FLUSHALL"),
        (&billing, "GET sales"),
        (&billing, "FLUSHALL"),
        (&auditor, "SCAN 0"),
    ] {
        assert_refused(on(&leader, login, line), "NOPERM");
    }

    shard.valkey(&leader, &["ACL", "SETUSER", "analyst", "+@all", "~*"]);
    until("drift is put back", || on(&leader, &analyst, "SET other 0").is_err());
    shard.change(json!({"users": [users()[0]]}));
    shard.ready();
    assert_refused(on(&follower, &analyst, "GET sales"), "WRONGPASS");
    shard.delete_pod(&follower);
    assert_eq!(on(&follower, &billing, "GET billing:1").unwrap(), "8");
}

#[test]
#[ignore = "make test-all runs it"]
fn etcds_users_keep_to_their_rights_and_keys() {
    let shard = start(Engine::Etcd, json!({}));
    let [billing, analyst, auditor] =
        ["db-user-billing", "db-user-analyst", "db-user-auditor"].map(|secret| login(&shard, secret));
    let etcdctl = |(user, password): &(String, String), line: &str| {
        let login = format!("--user={user}:{password}");
        shard.ns.try_kubectl(
            &["exec", "db-1", "--", "etcdctl", TIME_TO_LOG_IN, &login]
                .into_iter()
                .chain(line.split(' '))
                .collect::<Vec<_>>(),
            "",
        )
    };
    let root = |line: &str| shard.etcdctl("db-0", &line.split(' ').collect::<Vec<_>>(), "").unwrap();
    root("put sales 7");
    etcdctl(&billing, "put /billing/1 8").unwrap();
    assert_eq!(etcdctl(&auditor, "get /billing/1 --print-value-only").unwrap(), "8");
    assert_eq!(etcdctl(&analyst, "get sales --print-value-only").unwrap(), "7");
    for (login, line) in [(&analyst, "put sales 0"), (&auditor, "get sales"), (&billing, "put billings 0")] {
        assert_refused(etcdctl(login, line), "permission denied");
    }

    root("user grant-role analyst root");
    root("role grant-permission shardwright-user:analyst readwrite other");
    root("user delete auditor");
    until("drift is put back", || {
        etcdctl(&analyst, "put other 0").is_err() && etcdctl(&auditor, "get billing/").is_ok()
    });
    shard.change(json!({"users": [users()[0], {"name": "lost", "inRoles": ["no_such_role"]}]}));
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["user lost: role no_such_role"]);
    assert_refused(etcdctl(&analyst, "get sales"), "authentication failed");
    assert_eq!(etcdctl(&billing, "get /billing/1 --print-value-only").unwrap(), "8");
}
