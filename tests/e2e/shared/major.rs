use protocol::RECORD_KEY;

use crate::harness::*;

fn major(shard: &Shard) -> String {
    shard.sql(&shard.leader(), "SELECT current_setting('server_version_num')::int / 10000")
}

fn upgrade(shard: &Shard) -> Value {
    let record = shard.ns.get(Kind::ConfigMap, "db.shard-record");
    serde_json::from_str::<Value>(text(&record.body["data"][RECORD_KEY])).unwrap()["upgrade"].take()
}

/// The processes of the tablet that converts the data, once writes have stopped for that.
fn converting(shard: &Shard) -> Vec<Process> {
    let upgrade = eventually("the conversion has begun", || {
        Some(upgrade(shard)).filter(|upgrade| upgrade["stage"]["Converting"].is_object())
    });
    processes(&shard.pod(text(&upgrade["tablet"])))
}

fn retry(shard: &Shard, attempt: &str) {
    shard.ns.annotate(Kind::Shard, Shard::NAME, keys::RETRY, Some(attempt));
}

#[test]
fn a_standby_is_cut_over_upgraded_with_its_quorum_and_recovered_from_the_store() {
    let old = Shard::apply("streamed", Engine::Postgres, json!({"image": "postgres:17", "replicas": 1}));
    let from = json!({"secretName": "old", "method": "Stream"});
    let shard = Shard::backed_up(
        "lifetime",
        Engine::Postgres,
        json!({"image": "postgres:17", "replicas": 2, "importFrom": from}),
    );
    old.ready();
    let password = old.ns.secret("db-admin", "password");
    let uri = format!("postgresql://postgres:{password}@db-leader.{}.svc/app", old.ns.name);
    shard.ns.create_secret("old", json!({"uri": uri, "ca.crt": old.ns.secret("db-credentials", "ca.crt")}));
    shard.says("Ready", "False", &["CaughtUp"]);
    old.sql("db-0", "CREATE TABLE notes AS SELECT 'written last'");
    shard.change(json!({"importFrom": {"cutOver": true}}));
    shard.ready();
    drop(old);

    let writer = Writer::on(&shard);
    shard.change(json!({"image": "postgres:18", "majorVersion": 18, "importFrom": null}));
    let mut awaited = Vec::new();
    let query =
        "SELECT current_setting('synchronous_standby_names') WHERE NOT pg_is_in_recovery() AND version() ~ 'SQL 18'";
    until("it is upgraded", || {
        let now = shard.get();
        awaited.extend(now.text("/status/leader").and_then(|leader| {
            let row = shard.ns.psql(leader, "app", &format!("SELECT to_json(ARRAY({query}))")).ok()?;
            yaml(&row)[0].as_str().map(String::from)
        }));
        now.true_condition("Upgraded").is_some()
    });
    assert!(!awaited.is_empty() && awaited.iter().all(|names| names.contains("db")), "{awaited:?}");
    writer.lost_nothing();

    shard.says("BackedUp", "True", &[]);
    shard.lose_every_volume();
    assert_eq!((major(&shard), shard.sql(&shard.leader(), "TABLE notes")), ("18".into(), "written last".into()));
}

#[test]
#[ignore = "make test-all runs it"]
fn seventeen_serves_on_after_a_failed_rehearsal_and_a_failure_halfway_and_then_becomes_eighteen() {
    let shard = Shard::backed_up(
        "major",
        Engine::Postgres,
        json!({"image": "postgres:17", "config": {"wal_level": "logical"}}),
    );
    shard.ready();
    let rows = "SELECT n, repeat(md5(n::text), 27) FROM generate_series(1, 50000) n";
    shard.sql(
        &shard.leader(),
        &format!("CREATE TABLE bulk AS {rows}; CREATE TABLE odd (f regproc); CREATE EXTENSION pg_trgm"),
    );
    shard.sql(&shard.leader(), "SELECT pg_create_logical_replication_slot('unread', 'pgoutput')");
    let (writer, data_set) = (Writer::on(&shard), shard.get().at("/status/dataSet").clone());

    shard.change(json!({"image": "postgres:18", "majorVersion": 18}));
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["the rehearsal failed", "public.odd.f", "(unread)"]);
    assert_eq!((major(&shard), shard.term()), ("17".into(), 1));

    shard.sql(&shard.leader(), "DROP TABLE odd; SELECT pg_drop_replication_slot('unread')");
    retry(&shard, "second");
    converting(&shard).iter().for_each(|process| process.signal(Signal::KILL));
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["stopped while the data was converted"]);
    writer.lost_nothing();
    assert_eq!(major(&shard), "17");

    retry(&shard, "third");
    let (silent, paused) = (freeze(converting(&shard)), jiff::Timestamp::now());
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["stopped answering while the data was converted"]);
    writer.lost_nothing();
    println!("| The converting tablet goes silent | writes pause for {:.1?} |", writer.pause_around(paused));
    drop(silent);

    // Nothing is written in this database, so the slot has nothing left to deliver.
    let in_postgres = |sql: &str| shard.ns.psql(&shard.leader(), "postgres", sql).unwrap();
    in_postgres("SELECT pg_create_logical_replication_slot('idle', 'pgoutput')");
    retry(&shard, "fourth");
    until("the conversion has begun", || upgrade(&shard)["stage"]["Converting"].is_object());
    let paused = jiff::Timestamp::now();
    shard.says("Upgraded", "True", &["PostgreSQL 18", "converting took"]);
    let status = shard.ready();
    println!("| A major upgrade | writes pause for {:.1?} |", writer.pause_around(paused));
    writer.lost_nothing();
    assert_eq!((major(&shard), status.at("/status/dataSet"), shard.tablets().len()), ("18".into(), &data_set, 3));
    shard.ns.get(Kind::PersistentVolumeClaim, "db-0");
    assert_eq!(in_postgres("SELECT slot_name FROM pg_replication_slots WHERE plugin = 'pgoutput'"), "idle");

    shard.switch_to(&shard.followers()[0]);
    shard.lose_every_volume();
    assert_eq!(shard.sql(&shard.leader(), "SELECT count(*) FROM bulk"), "50000");
}
