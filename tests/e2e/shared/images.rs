//! Images that are laid out as the official ones are, and versions other than the newest.

use crate::conformance;
use crate::harness::*;

fn keeps_its_data_when_every_pod_goes(engine: Engine, spec: Value) {
    let shard = Shard::start("image", engine, spec);
    let (writer, pods) = (Writer::on(&shard), shard.pod_uids());
    shard.ns.kubectl(&format!("delete pods --selector={} --wait=false", keys::TABLET));
    until("every pod is new", || shard.pod_uids().iter().all(|uid| !pods.contains(uid)));
    shard.ready();
    writer.lost_nothing();
}

fn as_user(uid: u32) -> Value {
    json!({"spec": {"securityContext": {"runAsUser": uid, "runAsGroup": uid, "fsGroup": uid}}})
}

#[test]
fn data_is_on_the_claim_though_the_image_declares_a_volume_and_knows_no_such_user() {
    keeps_its_data_when_every_pod_goes(Engine::Postgres, json!({"image": "postgres:17-alpine", "replicas": 1}));
}

#[test]
#[ignore = "make test-all runs it"]
fn the_oldest_supported_postgres_keeps_its_data_and_recovers_without_a_word_in_its_log() {
    keeps_its_data_when_every_pod_goes(Engine::Postgres, json!({"image": "postgres:14"}));
    super::failover::comes_back_from_a_crash_amid_many_subtransactions(json!({"image": "postgres:14", "replicas": 2}));
}

#[test]
#[ignore = "make test-all runs it"]
fn every_engine_runs_as_any_user() {
    for engine in [Engine::Postgres, Engine::Valkey, Engine::Etcd, conformance::described()] {
        keeps_its_data_when_every_pod_goes(engine, json!({"replicas": 1, "template": as_user(20417)}));
    }
}

#[test]
#[ignore = "make test-all runs it"]
fn a_data_directory_that_leads_off_the_claim_is_refused() {
    let shard = Shard::start("link", Engine::Valkey, json!({"replicas": 1}));
    shard
        .ns
        .try_kubectl(
            &["exec", "db-0", "--", "sh", "-c", "mv /data/data /dev/shm/ && ln -s /dev/shm/data /data/data"],
            "",
        )
        .unwrap();
    engine_process(&shard.pod("db-0")).signal(Signal::KILL);
    shard.ns.stalled(Kind::Shard, Shard::NAME, &["would not be on the claim"]);
}

#[test]
#[ignore = "make test-all runs it"]
fn versions_that_are_too_old_are_refused_by_name() {
    for (engine, image, words) in
        [(Engine::Postgres, "postgres:13", "postgres 13."), (Engine::Valkey, "redis:6.2", "redis-server 6.2")]
    {
        let shard = Shard::apply("old", engine, json!({"image": image, "replicas": 1}));
        shard.ns.stalled(Kind::Shard, Shard::NAME, &[words, "is not supported"]);
    }
}

#[test]
#[ignore = "make test-all runs it"]
fn redis_loads_several_modules_switches_over_and_upgrades() {
    let modules = ["first", "second"].map(|name| format!("/usr/local/lib/redis/modules/{name}.so"));
    let shard = Shard::start("redis", Engine::Valkey, json!({"image": "redis:7.2", "config": {"loadmodule": modules}}));
    let writer = Writer::on(&shard);
    shard.roll(json!({"image": "redis:8"}));
    writer.lost_nothing();
    let loaded = shard.valkey(&shard.leader(), &["MODULE", "LIST"]);
    assert!(loaded.contains("first") && loaded.contains("second"), "{loaded}");
}

#[test]
#[ignore = "make test-all runs it"]
fn members_join_an_etcd_that_wants_a_login_for_its_status_and_elect_anew() {
    // The stand-in's gateway is plain.
    let spec = json!({"image": "localhost/guarded-etcd:sandbox", "tls": {"mode": "Off"}});
    let shard = Shard::start("guarded", Engine::Etcd, spec);
    let (writer, leader) = (Writer::on(&shard), shard.leader());
    let status =
        http(shard.pod(&leader).text("/status/podIP").unwrap(), 2379, "/v3/maintenance/status", Some(json!({})));
    assert_eq!(status.unwrap()["code"], 3, "the gateway lets everything through");
    shard.delete_pod(&leader);
    shard.switch_to(&leader);
    writer.lost_nothing();
}

#[test]
#[ignore = "make test-all runs it"]
fn an_upgrade_whose_new_version_does_not_start_can_be_reverted() {
    for (engine, program, version) in [(Engine::Etcd, "etcd", "3.5.0"), (Engine::Valkey, "valkey-server", "10.0.0")] {
        let image = if engine == Engine::Etcd {
            "localhost/etcd-with-shell:sandbox".into()
        } else {
            engine.spec()["image"].clone()
        };
        sh("scripts/sandbox images localhost/etcd-with-shell:sandbox");
        let shard = Shard::start("revert", engine, json!({"image": image, "replicas": 1}));
        let writer = Writer::on(&shard);
        let script = json!({program: format!("#!/bin/sh\n[ \"$1\" = --version ] && echo {version}")});
        shard.ns.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "next"}, "data": script}));
        let container = json!({"name": "engine", "volumeMounts": [{"name": "next", "mountPath": "/usr/local/sbin"}]});
        let volume = json!({"name": "next", "configMap": {"name": "next", "defaultMode": 0o755}});
        shard.change(json!({"template": {"spec": {"containers": [container], "volumes": [volume]}}}));
        shard.ns.stalled(Kind::Shard, Shard::NAME, &["exited with code 1"]);
        shard.change(json!({"template": null}));
        shard.ready();
        writer.lost_nothing();
    }
}
