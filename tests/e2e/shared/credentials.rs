use crate::harness::*;

const AWKWARD: &str = "it's \"a\" p@ss:/\\word $(x) #1";

/// Whether the application's account works with this password on every tablet.
fn accepts(shard: &Shard, password: &str) -> bool {
    shard.tablets().iter().all(|tablet| {
        let (variable, login) = (format!("PGPASSWORD={password}"), format!("--user=o'neil:{password}"));
        let command: &[&str] = match shard.engine {
            Engine::Postgres => {
                &["env", &variable, "psql", "-h", "127.0.0.1", "-U", "o'neil", "my \"app\"", "-c", "SELECT 1"]
            }
            Engine::Valkey => &["valkey-cli", "-e", "--user", "o'neil", "--pass", password, "DBSIZE"],
            Engine::Etcd => &["etcdctl", TIME_TO_LOG_IN, &login, "get", "a"],
            Engine::Described(_) => panic!("the conformance suite changes the passwords of an Engine"),
        };
        shard
            .ns
            .try_kubectl(&[&["exec", tablet, "--"], command].concat(), "")
            .inspect_err(|why| println!("{tablet} refuses: {why}"))
            .is_ok()
    })
}

fn passwords_change_live(engine: Engine) {
    let shard = Shard { ns: Namespace::new("password"), engine };
    let mut spec = engine.spec();
    (spec["credentials"], spec["database"]) = (json!({"secretName": "mine"}), "my \"app\"".into());
    shard.ns.apply(&resource(Kind::Shard, Shard::NAME, spec));
    shard.when("waits for the Secret", |shard| component(shard, "credentials")["state"] == "Blocked");
    assert!(shard.pod_uids().is_empty());
    shard.ns.create_secret("mine", json!({"username": "o'neil", "password": AWKWARD}));
    shard.ready();
    assert!(accepts(&shard, AWKWARD));
    assert!(!accepts(&shard, "wrong"));

    let pods = shard.pod_uids();
    shard.ns.patch(Kind::Secret, "mine", json!({"stringData": {"password": "second"}}));
    until("the new password works", || accepts(&shard, "second"));
    assert!(!accepts(&shard, AWKWARD));

    shard.ns.delete(Kind::Secret, "db-admin");
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["db-admin", "restore"]);
    assert!(shard.ns.find(Kind::Secret, "db-admin").is_none(), "a password for existing data was generated");
    shard.ns.create_secret("db-admin", json!({"password": AWKWARD}));
    shard.ready();
    assert_eq!(shard.pod_uids(), pods);
    // Both need the superuser's new password to work.
    shard.delete_pod(&shard.followers()[0]);
    shard.switch_to(&shard.followers()[0]);
}

#[test]
#[ignore = "make test-all runs it"]
fn postgres_takes_a_users_passwords_as_data_and_changes_them_live() {
    passwords_change_live(Engine::Postgres);
}

#[test]
#[ignore = "make test-all runs it"]
fn valkey_takes_a_users_passwords_as_data_and_changes_them_live() {
    passwords_change_live(Engine::Valkey);
}

#[test]
#[ignore = "make test-all runs it"]
fn etcd_takes_a_users_passwords_as_data_and_changes_them_live() {
    passwords_change_live(Engine::Etcd);
}

#[test]
#[ignore = "make test-all runs it"]
fn an_init_script_runs_once_and_a_failing_one_is_named_but_not_quoted() {
    let shard = Shard { ns: Namespace::new("init"), engine: Engine::Postgres };
    shard.ns.create_secret("init", json!({"a.sql": "SELECT hunter2;"}));
    let mut spec = Engine::Postgres.spec();
    (spec["initScriptSecret"], spec["replicas"]) = ("init".into(), 1.into());
    shard.ns.apply(&resource(Kind::Shard, Shard::NAME, spec));
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["init script a.sql"]);
    assert!(!(shard.get().body.to_string() + &shard.ns.kubectl("logs db-0")).contains("hunter2"));

    shard.ns.patch(Kind::Secret, "init", json!({"stringData": {"a.sql": "CREATE TABLE t AS SELECT 1;"}}));
    shard.delete_pod("db-0");
    shard.sql("db-0", "INSERT INTO t VALUES (2)");
    shard.delete_pod("db-0");
    assert_eq!(shard.sql("db-0", "SELECT count(*) FROM t"), "2");
}
