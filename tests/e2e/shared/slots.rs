//! Log that is kept for PostgreSQL's followers and consumers.

use crate::harness::*;

/// Writes this many segments of log, and has the leader recycle what it may.
pub fn move_the_log_on(shard: &Shard, segments: usize) {
    let step = "CREATE TABLE IF NOT EXISTS moves (a int); INSERT INTO moves VALUES (1); SELECT pg_switch_wal();";
    shard.sql(&shard.leader(), &step.repeat(segments));
    shard.sql(&shard.leader(), "CHECKPOINT");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_follower_that_is_away_through_a_change_of_leader_catches_up_without_a_fresh_copy() {
    let shard = Shard::start("away", Engine::Postgres, json!({"config": {"wal_keep_size": 0, "min_wal_size": "32MB"}}));
    let [successor, away] = <[String; 2]>::try_from(shard.followers()).unwrap();
    let slots = "SELECT count(restart_lsn) FROM pg_replication_slots";
    until("the next leader keeps log too", || shard.sql(&successor, slots) == "2");
    let born = shard.volume(&away).born("data/PG_VERSION");
    let frozen = freeze(processes(&shard.pod(&away)));
    shard.sql(
        &shard.leader(),
        &format!("SELECT pg_terminate_backend(pid) FROM pg_stat_replication WHERE application_name LIKE '{away}-%'"),
    );
    move_the_log_on(&shard, 4);
    assert_eq!(shard.outcome(&shard.request(json!({"candidate": successor})))["phase"], "Succeeded");
    move_the_log_on(&shard, 4);
    drop(frozen);
    shard.ready();
    until("it has every row", || shard.ns.psql(&away, "app", "SELECT count(*) FROM moves").as_deref() == Ok("8"));
    assert_eq!(shard.volume(&away).born("data/PG_VERSION"), born);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_follower_that_has_yet_to_replay_its_log_keeps_it_even_without_a_slot() {
    let shard = Shard::start(
        "paused",
        Engine::Postgres,
        json!({"config": {"wal_keep_size": "32MB", "max_replication_slots": 0}}),
    );
    let (leader, follower) = (shard.leader(), shard.followers().remove(0));
    let born = shard.volume(&follower).born("data/PG_VERSION");
    shard.sql(&follower, "SELECT pg_wal_replay_pause()");
    for _ in 0..6 {
        move_the_log_on(&shard, 1);
        let behind = "SELECT count(*) FROM pg_stat_replication WHERE flush_lsn < pg_current_wal_flush_lsn()";
        until("the log has arrived", || shard.sql(&leader, behind) == "0");
    }
    shard.sql(&leader, "SELECT pg_terminate_backend(pid) FROM pg_stat_replication");
    throughout(15, "its data stays", || shard.volume(&follower).born("data/PG_VERSION") == born);
    shard.sql(&follower, "SELECT pg_wal_replay_resume()");
    shard.ready();
    assert_eq!(shard.volume(&follower).born("data/PG_VERSION"), born);
    shard.says("Warning", "True", &["no log is kept"]);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_failover_slot_follows_the_leader_and_other_slots_that_are_left_behind_are_reported() {
    let shard = Shard::start(
        "logical",
        Engine::Postgres,
        json!({"image": "postgres:17-alpine", "config": {"wal_level": "logical"}}),
    );
    let (old, new) = (shard.leader(), shard.followers().remove(0));
    shard.sql(&old, "CREATE TABLE t (a int)");
    shard.sql(&old, "SELECT pg_create_logical_replication_slot('follows', 'test_decoding', failover => true)");
    shard.sql(&old, "SELECT pg_create_logical_replication_slot('stays', 'test_decoding')");
    let consume =
        |tablet: &str| shard.sql(tablet, "SELECT data FROM pg_logical_slot_get_changes('follows', null, null)");
    let is_copied = |tablet: &str| {
        shard.sql(tablet, "SELECT synced AND NOT temporary FROM pg_replication_slots WHERE slot_name = 'follows'")
            == "t"
    };
    until("the slot is copied", || {
        shard.sql(&old, "SELECT pg_log_standby_snapshot()");
        consume(&old);
        is_copied(&new)
    });
    shard.sql(&old, "INSERT INTO t VALUES (1)");
    shard.switch_to(&new);
    shard.sql(&new, "INSERT INTO t VALUES (2)");
    let changes = consume(&new);
    assert!(changes.contains("a[integer]:1") && changes.contains("a[integer]:2"), "{changes}");
    shard.says("Warning", "True", &[&format!("{old}: replication slot stays")]);
    until("the old leader's slot has given way to a copy", || {
        shard.sql(&new, "SELECT pg_log_standby_snapshot()");
        consume(&new);
        is_copied(&old)
    });
}
