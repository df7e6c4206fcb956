use crate::{conformance::strand_a_stale_follower, harness::*};

#[test]
#[ignore = "make test-all runs it"]
fn a_valkey_follower_that_answers_but_does_not_replicate_serves_no_reads_and_cannot_be_switched_to() {
    let shard = Shard::start("broken", Engine::Valkey, json!({}));
    let (writer, first) = (Writer::on(&shard), shard.leader());
    engine_process(&shard.pod(&first)).signal(Signal::KILL);
    shard.when("has failed over", |shard| shard.count("/status/term") > 1 && shard.holds("Ready").is_some());
    let (leader, broken) = (shard.leader(), shard.followers().remove(0));
    for command in ["CONFIG SET masterauth wrong", "CLIENT KILL TYPE master"] {
        shard.ns.kubectl(&format!(
            "exec {broken} -- valkey-cli --pass {} {command}",
            shard.ns.secret("db-admin", "password")
        ));
    }
    shard.when("is degraded", |shard| {
        shard.holds("Degraded").is_some() && component(shard, &broken)["reason"] == "Detached"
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
        shard.holds("Ready").is_some() && shard.list("/status/syncSet").len() == 2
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
fn rejoins_after_diverging(wal_keep_size: &str) -> bool {
    let shard = Shard::start("diverge", Engine::Postgres, json!({"config": {"wal_keep_size": wal_keep_size}}));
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
    shard.when("has its old leader back", |shard| component(shard, &leader)["message"] == "following");
    assert_eq!(shard.sql(&leader, "SELECT to_regclass('diverged') IS NULL"), "t");
    shard.ns.kubectl(&format!("exec {leader} -- ls /var/lib/postgresql")).contains("set-aside")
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

#[test]
#[ignore = "make test-all runs it"]
fn postgres_comes_back_from_a_crash_amid_many_subtransactions() {
    let shard = Shard::start("subxact", Engine::Postgres, json!({"replicas": 1}));
    let nested = "SAVEPOINT s; INSERT INTO t VALUES (1);".repeat(70);
    shard.sql("db-0", "CREATE TABLE t (a int)");
    let crash = format!("BEGIN; {nested} CHECKPOINT; COPY t TO PROGRAM 'kill -9 $(head -1 postmaster.pid); sleep 5'");
    shard.ns.psql("db-0", "app", &crash).unwrap_err();
    shard.when("has recovered", |shard| shard.count("/status/term") > 1 && shard.holds("Ready").is_some());
    assert_eq!(shard.sql("db-0", "SELECT count(*) FROM t"), "0");
}
