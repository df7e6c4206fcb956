use crate::conformance::strand_a_stale_follower;
use crate::harness::*;

#[test]
#[ignore = "make test-all runs it"]
fn a_valkey_follower_that_answers_but_does_not_replicate_serves_no_reads_and_cannot_be_switched_to() {
    let shard = Shard::start("broken", Engine::Valkey, json!({}));
    let (writer, first) = (Writer::on(&shard), shard.leader());
    engine_process(&shard.pod(&first)).signal(Signal::KILL);
    shard.when("has failed over", |shard| shard.count("/status/term") > 1 && shard.true_condition("Ready").is_some());
    let (leader, broken) = (shard.leader(), shard.followers().remove(0));
    for command in ["CONFIG SET masterauth wrong", "CLIENT KILL TYPE master"] {
        shard.ns.kubectl(&format!(
            "exec {broken} -- valkey-cli --pass {} {command}",
            shard.ns.secret("db-admin", "password")
        ));
    }
    shard.when("is degraded", |shard| {
        shard.true_condition("Degraded").is_some() && component(shard, &broken)["reason"] == "Detached"
    });
    until("it serves no reads", || shard.pod(&broken).label(keys::SERVING).is_none());
    assert_eq!(shard.outcome(&shard.request(json!({"candidate": broken, "timeout": "3s"})))["reason"], "TimedOut");
    assert_eq!(shard.leader(), leader);
    writer.lost_nothing_promised(Engine::Valkey, 1);
}

#[test]
#[ignore = "make test-all runs it"]
fn the_lossy_override_promotes_the_named_tablet_for_one_term_only() {
    let shard = Shard::start("force", Engine::Postgres, json!({}));
    let (leader, writer) = (shard.leader(), Writer::on(&shard));
    let (stale, leader_down, other_down) = strand_a_stale_follower(&shard, &writer);
    shard.ns.annotate(Kind::Shard, Shard::NAME, keys::FORCE_LEADER, Some(&stale));
    assert_eq!(shard.new_leader(&leader), stale);
    writer.progresses();
    drop((leader_down, other_down));
    shard.when("has every tablet back", |shard| {
        shard.true_condition("Ready").is_some() && shard.list("/status/syncSet").len() == 2
    });
    shard.switch_to(&leader);
    throughout(2, "the spent override does nothing", || shard.get().text("/status/leader") == Some(&leader));
}

#[test]
#[ignore = "make test-all runs it"]
fn with_failover_off_the_shard_waits_for_its_own_leader() {
    let shard = Shard::start("manual", Engine::Postgres, json!({"failover": {"enabled": false, "delay": "1s"}}));
    let (leader, writer) = (shard.leader(), Writer::on(&shard));
    let down = freeze(processes(&shard.pod(&leader)));
    shard.when("says that failover is off", |shard| {
        text(&component(shard, "leadership")["message"]).contains("turned off")
    });
    drop(down);
    shard.delete_pod(&leader);
    assert_eq!(shard.leader(), leader);
    writer.lost_nothing();
}

/// Has the leader write what no follower gets, and fail. Returns whether it had to set its data aside to rejoin.
fn rejoins_after_diverging(kept_log: &str) -> bool {
    let shard = Shard::start("diverge", Engine::Postgres, json!({"config": keeping(kept_log)}));
    let leader = diverge(&shard);
    shard.when("has its old leader back", |shard| component(shard, &leader)["message"] == "following");
    assert_eq!(shard.sql(&leader, "SELECT to_regclass('diverged') IS NULL"), "t");
    shard.ns.kubectl(&format!("exec {leader} -- ls /var/lib/postgresql")).contains("set-aside")
}

fn keeping(log: &str) -> Value {
    // Slots would keep log too. With a bound of zero, a checkpoint would wait for the senders that the tests freeze.
    json!({"wal_keep_size": log, "max_replication_slots": if log == "0" { 0 } else { 10 }})
}

/// Returns the old leader.
fn diverge(shard: &Shard) -> String {
    let leader = shard.leader();
    let mut senders = processes(&shard.pod(&leader));
    senders.retain(|process| process.command.contains("walsender"));
    let _unsent = freeze(senders);
    let diverge = [
        "SET synchronous_commit = off",
        "CREATE TABLE diverged ()",
        "SELECT pg_switch_wal()",
        "CHECKPOINT",
        "SELECT pg_switch_wal()",
        "CHECKPOINT",
    ];
    let statements: Vec<&str> = diverge.into_iter().flat_map(|sql| ["-c", sql]).collect();
    shard.ns.try_kubectl(&[&["exec", &leader, "--", "psql", "app"], &statements[..]].concat(), "").unwrap();
    let down = freeze(processes(&shard.pod(&leader)));
    shard.new_leader(&leader);
    assert_eq!(shard.pod(&leader).count("/status/containerStatuses/0/restartCount"), 0, "the kubelet noticed first");
    drop(down);
    leader
}

#[test]
#[ignore = "make test-all runs it"]
fn a_diverged_tablet_without_room_for_a_second_copy_says_what_to_free_and_then_heals() {
    let shard = Shard::start("cramped", Engine::Postgres, json!({"config": keeping("0"), "storage": sized("600Mi")}));
    let leader = shard.leader();
    // Loading or vacuuming it all at once would fill the disk with log.
    for part in 0..11 {
        shard.sql(
            &leader,
            &format!("CREATE TABLE large{part} AS SELECT repeat('x', 1000) FROM generate_series(1, 20000)"),
        );
        shard.sql(&leader, &format!("VACUUM (FREEZE, ANALYZE) large{part}"));
        shard.sql(&leader, "CHECKPOINT");
    }
    shard.ready();
    let old = diverge(&shard);
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["no room for a copy", "/.shardwright/volume/set-aside; delete that"]);
    shard.ns.kubectl(&format!("exec {old} -- rm -r /.shardwright/volume/set-aside"));
    shard.ready();
    assert_eq!(shard.sql(&old, "SELECT count(*) FROM large10"), "20000");
}

#[test]
fn a_diverged_leader_is_rewound() {
    assert!(!rejoins_after_diverging("256MB"));
}

#[test]
#[ignore = "make test-all runs it"]
fn a_diverged_leader_without_the_log_to_rewind_is_cloned_and_its_data_set_aside() {
    assert!(rejoins_after_diverging("0"));
}

pub fn comes_back_from_a_crash_amid_many_subtransactions(mut spec: Value) {
    // With failover off, nothing goes on until the crashed leader has opened its own log.
    spec["failover"] = json!({"enabled": false});
    let shard = Shard::start("subxact", Engine::Postgres, spec);
    let (leader, nested) = (shard.leader(), "SAVEPOINT s; INSERT INTO t VALUES (1);".repeat(80));
    shard.sql(&leader, "CREATE TABLE t (a int)");
    let crash = format!("BEGIN; {nested} CHECKPOINT; COPY t TO PROGRAM 'kill -9 $(head -1 postmaster.pid); sleep 5'");
    shard.ns.psql(&leader, "app", &crash).unwrap_err();
    shard.when("has recovered", |shard| shard.count("/status/term") > 1 && shard.true_condition("Ready").is_some());
    assert_eq!(shard.sql(&leader, "SELECT count(*) FROM t"), "0");
}

#[test]
#[ignore = "make test-all runs it"]
fn postgres_comes_back_from_a_crash_amid_many_subtransactions_wherever_it_logs() {
    comes_back_from_a_crash_amid_many_subtransactions(json!({"replicas": 1}));
    comes_back_from_a_crash_amid_many_subtransactions(json!({"replicas": 2, "config": {"logging_collector": true}}));
}

#[test]
#[ignore = "make test-all runs it"]
fn a_lone_tablet_keeps_its_unlogged_tables_through_a_restart() {
    let shard = Shard::start("unlogged", Engine::Postgres, json!({"replicas": 1}));
    shard.sql("db-0", "CREATE UNLOGGED TABLE t AS SELECT 1");
    shard.delete_pod("db-0");
    assert_eq!(shard.sql("db-0", "INSERT INTO t VALUES (2); SELECT count(*) FROM t"), "2");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_consensus_engine_that_has_lost_most_of_its_volumes_says_so_and_is_rebuilt_from_the_survivor() {
    for engine in [Engine::Etcd, super::engines::raft()] {
        let shard = Shard::start("majority", engine, json!({}));
        let (writer, leader, followers) = (Writer::on(&shard), shard.leader(), shard.followers());
        let (lost, survivor) = ([&leader, &followers[0]], &followers[1]);
        let (acknowledged, frozen) = (writer.acked(), lost.map(|tablet| freeze(processes(&shard.pod(tablet)))));
        for tablet in lost {
            shard.ns.delete(Kind::PersistentVolumeClaim, tablet);
            processes(&shard.pod(tablet)).iter().for_each(|process| process.signal(Signal::KILL));
            shard.ns.kubectl(&format!("delete pod {tablet} --force --wait=false"));
        }
        drop(frozen);
        shard.says("Stalled", "True", &["MajorityLost", &format!("force-leader={survivor}")]);
        shard.ns.annotate(Kind::Shard, Shard::NAME, keys::FORCE_LEADER, Some(&leader));
        shard.says("Warning", "True", &["does nothing", "has no data"]);
        shard.ns.annotate(Kind::Shard, Shard::NAME, keys::FORCE_LEADER, Some(survivor));
        shard.ready();
        writer.progresses();
        assert!(writer.missing().iter().all(|key| *key > acknowledged), "more than the last moment is missing");
    }
}
