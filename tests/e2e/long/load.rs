//! Data that is large and busy.

use crate::harness::*;

const GIGABYTE: &str =
    "CREATE TABLE large WITH (fillfactor = 50) AS SELECT repeat('x', 1000) FROM generate_series(1, 450000)";

fn heavy(shard: &Shard) -> Writer {
    Writer::start(&shard.ns, Shard::NAME, shard.engine, "writer", None, &["--timeout-ms=5000", "--heavy-kib=4000"])
}

#[test]
fn a_follower_that_misses_a_gigabyte_of_log_catches_up_and_a_clone_that_stalls_finishes_once() {
    let shard = Shard::start("large", Engine::Postgres, json!({"failover": {"delay": "20s"}}));
    let (writer, leader, away) = (heavy(&shard), shard.leader(), shard.followers().remove(0));
    let born = shard.volume(&away).born("data/PG_VERSION");
    let frozen = freeze(processes(&shard.pod(&away)).into_iter().skip(1).collect());
    shard.sql(&leader, GIGABYTE);
    crate::shared::slots::move_the_log_on(&shard, 50);
    drop(frozen);
    shard.when("has noticed", |shard| shard.true_condition("Ready").is_none());
    shard.ready();
    assert_eq!(shard.volume(&away).born("data/PG_VERSION"), born);

    shard.change(json!({"replicas": 4}));
    let volume = shard.volume("db-3");
    let copier = || {
        Some(processes(&shard.pod("db-3")))
            .map(|all| all.into_iter().filter(|process| process.command.contains("pg_basebackup")).collect::<Vec<_>>())
    };
    until("the copy has begun", || volume.has("data/base"));
    let stalled = freeze(copier().unwrap());
    shard.when("shows its progress", |shard| text(&component(shard, "db-3")["message"]).contains("MiB copied"));
    crate::shared::slots::move_the_log_on(&shard, 20);
    throughout(12, "the copy stays", || volume.has("data/base"));
    drop(stalled);
    shard.ready();
    let log = shard.log("db-3");
    assert!(log.matches("cloning the data").count() == 1, "{log}");
    writer.lost_nothing();
}

#[test]
fn a_leader_with_a_gigabyte_of_dirty_buffers_shuts_down_cleanly_when_its_pod_is_deleted() {
    let config = json!({"shared_buffers": "1500MB", "max_wal_size": "8GB", "bgwriter_lru_maxpages": 0});
    let shard = Shard::start("dirty", Engine::Postgres, json!({"config": config, "failover": {"delay": "20s"}}));
    let (writer, leader) = (Writer::on(&shard), shard.leader());
    shard.sql(
        &leader,
        &format!("{GIGABYTE} LIMIT 0; INSERT INTO large SELECT repeat('x', 1000) FROM generate_series(1, 450000)"),
    );
    shard.ready();
    // A slow disk: the checkpointer is held up for longer than an idle shutdown is given.
    let checkpointer =
        processes(&shard.pod(&leader)).into_iter().filter(|process| process.command.contains("checkpointer"));
    let slow = freeze(checkpointer.collect());
    let old = shard.pod(&leader);
    shard.ns.delete(Kind::Pod, &leader);
    writer.progresses();
    throughout(5, "it serves while it writes out", || shard.get().text("/status/leader") == Some(&leader));
    drop(slow);
    until("the pod is back", || shard.pod(&leader).uid() != old.uid());
    shard.ready();
    assert!(!shard.log(&leader).contains("was interrupted"), "it crashed");
    writer.lost_nothing();
}

#[test]
fn a_slow_script_costs_valkey_no_leader_and_a_rollout_takes_no_full_copy() {
    let shard = Shard::start("script", Engine::Valkey, json!({}));
    let (writer, leader, term) = (heavy(&shard), shard.leader(), shard.term());
    for part in 0..20 {
        let fill = format!("for i = 1, 100 do redis.call('SET', '{part}:' .. i, string.rep('x', 100000)) end");
        shard.valkey(&leader, &["EVAL", &fill, "0"]);
    }
    let spin =
        "local t = redis.call('TIME')[1] while redis.call('TIME')[1] - t < 16 do for i = 1, 100000 do end end return 1";
    std::thread::scope(|scope| {
        let script = scope.spawn(|| shard.valkey(&leader, &["EVAL", spin, "0"]));
        shard.says("Writable", "False", &["Busy"]);
        assert_eq!(script.join().unwrap(), "1");
    });
    writer.lost_nothing();
    assert_eq!((shard.ready().count("/status/term"), shard.leader()), (term, leader));

    shard.roll(json!({"restartToken": "again"}));
    writer.lost_nothing();
    for tablet in shard.tablets() {
        let stats = shard.valkey(&tablet, &["INFO", "stats"]);
        assert!(
            stats.contains("sync_full:0") && !shard.log(&tablet).contains("Full resync"),
            "{tablet}: {}",
            shard.log(&tablet)
        );
    }
}
