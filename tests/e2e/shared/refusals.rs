//! An engine that answers but takes no writes.

use crate::harness::*;

#[test]
fn a_valkey_at_its_memory_limit_is_not_writable_until_it_has_room() {
    let limit = json!({"limits": {"memory": "100Mi"}});
    let shard = Shard::start("memory", Engine::Valkey, json!({"replicas": 1, "resources": limit}));
    assert!(shard.valkey("db-0", &["CONFIG", "GET", "maxmemory"]).ends_with(&(70 << 20).to_string()));
    shard.valkey("db-0", &["SETRANGE", "large", "4000000", "x"]);
    shard.change(json!({"config": {"maxmemory": "3mb"}}));
    assert!(shard.says("Writable", "False", &["MemoryFull", "maxmemory"]).true_condition("Ready").is_none());
    shard.ns.expect("status shard/db", 0, &["MemoryFull", "raise maxmemory"]);
    shard.change(json!({"config": null}));
    assert!(shard.ready().true_condition("Writable").is_some());
}

#[test]
#[ignore = "make test-all runs it"]
fn a_leader_without_followers_is_not_writable() {
    for engine in [Engine::Valkey, Engine::Postgres, Engine::Etcd, crate::conformance::described()] {
        let shard = Shard::start("alone", engine, json!({}));
        let frozen: Vec<Fault> = shard.followers().iter().map(|tablet| freeze(processes(&shard.pod(tablet)))).collect();
        shard.says("Writable", "False", &[if engine == Engine::Etcd { "NoLeader" } else { "NoQuorum" }]);
        drop(frozen);
        assert!(shard.ready().true_condition("Writable").is_some());
    }
}

#[test]
#[ignore = "make test-all runs it"]
fn etcds_alarm_is_named_and_lifted_once_a_larger_quota_or_a_compaction_makes_room() {
    let shard = Shard::start("quota", Engine::Etcd, json!({"config": {"quota-backend-bytes": 8 << 20}}));
    let (writer, value) = (Writer::on(&shard), "x".repeat(1 << 20));
    // The first alarm may be lifted by defragmenting alone.
    let fill = || {
        until("the quota is full for good", || {
            drop(shard.etcdctl(&shard.leader(), &["put", "large"], &value));
            shard.get().condition("Writable").is_some_and(|writable| writable["reason"] == "QuotaExceeded")
        })
    };
    fill();
    assert!(shard.says("Writable", "False", &["QuotaExceeded", "NOSPACE"]).true_condition("Ready").is_none());
    shard.roll(json!({"config": {"quota-backend-bytes": 16 << 20}}));
    writer.lost_nothing();

    fill();
    shard.says("Writable", "False", &["NOSPACE"]);
    let leader = shard.leader();
    let revision =
        yaml(&shard.etcdctl(&leader, &["get", "none", "-wjson"], "").unwrap())["header"]["revision"].to_string();
    shard.etcdctl(&leader, &["compact", &revision], "").unwrap();
    shard.says("Writable", "True", &[]);
    writer.lost_nothing();
    let log = shard.log(&leader);
    let steps: Vec<&str> =
        log.split_whitespace().filter(|word| ["defragmenting", "defragmented"].contains(word)).collect();
    assert!(steps.len() >= 6 && steps.chunks(2).all(|pair| pair == ["defragmenting", "defragmented"]), "{log}");
}

#[test]
#[ignore = "make test-all runs it"]
fn an_engine_that_is_killed_for_its_memory_has_that_given_as_the_cause() {
    let shard =
        Shard::start("oom", Engine::Postgres, json!({"replicas": 1, "resources": {"limits": {"memory": "200Mi"}}}));
    shard
        .ns
        .psql("db-0", "app", "SELECT length(string_agg(repeat('x', 1000000), '')) FROM generate_series(1, 900)")
        .unwrap_err();
    shard.when("gives the cause", |shard| text(shard.at("/status/lastFailover/cause")).contains("out of memory"));
    shard.ready();
}

#[test]
#[ignore = "make test-all runs it"]
fn an_eviction_that_two_budgets_forbid_is_named_and_goes_ahead_once_one_is_gone() {
    let shard = Shard::start("budgets", Engine::Valkey, json!({"replicas": 1}));
    let spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": {keys::SHARD: Shard::NAME}}});
    shard.ns.apply(&resource(Kind::PodDisruptionBudget, "second", spec));
    let before = shard.pod_uids();
    shard.change(json!({"restartToken": "again"}));
    shard.says("Reconciling", "True", &["WriteDelayed", "Pod/db-0", "more than one PodDisruptionBudget"]);
    shard.ns.delete(Kind::PodDisruptionBudget, "second");
    until("its pod is new", || shard.pod_uids() != before);
    shard.ready();
    let events = shard.ns.kubectl("get events.events.k8s.io --field-selector reason=ComponentReady -o json");
    assert!(events.contains("db-0: leading"), "{events}");
}
