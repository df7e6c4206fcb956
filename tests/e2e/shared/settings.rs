//! Settings that the engine will not take, or not take live.

use crate::conformance::described;
use crate::harness::*;

fn is_refused_before_anything_stops(engine: Engine, good: Value, bad: &[(&str, &str)]) {
    let shard = Shard::start("check", engine, json!({"replicas": 1, "config": good}));
    let (pods, term) = (shard.pod_uids(), shard.term());
    for (setting, value) in bad {
        shard.change(json!({"config": {*setting: value}}));
        shard.says("Stalled", "True", &["SettingsRejected", setting]);
        shard.change(json!({"config": {*setting: null}}));
        shard.ready();
    }
    assert_eq!((shard.pod_uids(), shard.term()), (pods, term));
}

#[test]
fn postgres_takes_unquoted_settings_and_checks_those_that_take_a_restart_before_it_stops() {
    let good = yaml("{max_connections: 200, random_page_cost: 1.1, jit: false, hot_standby: true}");
    is_refused_before_anything_stops(
        Engine::Postgres,
        good,
        &[("shared_buffers", "64mb"), ("shared_preload_libraries", "none")],
    );
}

#[test]
#[ignore = "make test-all runs it"]
fn the_other_engines_check_settings_that_take_a_restart_before_they_stop() {
    is_refused_before_anything_stops(Engine::Valkey, json!({"activedefrag": false}), &[("databases", "many")]);
    is_refused_before_anything_stops(Engine::Etcd, json!({}), &[("snapshot-count", "many")]);
    is_refused_before_anything_stops(described(), json!({}), &[("innodb_bufer_size", "1")]);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_follower_that_pins_less_than_its_leader_has_goes_on_replaying_and_status_says_what_is_in_force() {
    let pool = json!({"name": "reports", "type": "ReadOnly", "replicas": 1, "config": {"max_connections": 100}});
    let shard = Shard::start(
        "pinned",
        Engine::Postgres,
        json!({"replicas": 1, "pools": [pool], "resources": {"requests": {"cpu": 0.01}}}),
    );
    shard.change(json!({"config": {"max_connections": 150}}));
    shard.says("Warning", "True", &["db-reports-0: max_connections is 150"]);
    shard.ready();
    shard.sql("db-0", "CREATE TABLE later ()");
    until("it replays", || shard.ns.psql("db-reports-0", "app", "TABLE later").is_ok());

    shard.change(json!({"config": null}));
    shard.when("has every setting in force", |shard| {
        shard.true_condition("Ready").is_some() && shard.true_condition("Warning").is_none()
    });
    assert_eq!(["db-0", "db-reports-0"].map(|tablet| shard.sql(tablet, "SHOW max_connections")), ["100"; 2]);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_setting_that_turns_out_to_take_a_restart_gets_one() {
    let shard = Shard::start("immutable", Engine::Valkey, json!({"replicas": 1}));
    shard.roll(json!({"config": {"socket-mark-id": 0, "server_cpulist": "0"}}));
    assert!(shard.valkey("db-0", &["CONFIG", "GET", "server_cpulist"]).ends_with('0'));
}
