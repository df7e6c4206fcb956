//! Only `make elsewhere` runs these, in a sandbox with IPv6 alone and the oldest Kubernetes that the chart admits.

use crate::conformance::described;
use crate::harness::*;
use crate::shared::tls;

#[test]
fn the_full_example_comes_up() {
    let oldest = yaml(&std::fs::read_to_string("charts/shardwright/Chart.yaml").unwrap())["kubeVersion"].take();
    let version = yaml(&sh("kubectl version -o json"))["serverVersion"]["gitVersion"].take();
    assert_eq!(text(&version).split('.').nth(1), text(&oldest).split('.').nth(1));
    let ns = Namespace::new("full");
    ns.apply(&example("full"));
    ns.ready(Kind::Cluster, "shop");
    assert!(text(ns.get(Kind::Pod, "shop-master-0").at("/status/podIP")).contains(':'));
}

#[test]
fn every_engine_switches_over_fails_over_and_comes_to_require_tls() {
    for engine in [Engine::Postgres, Engine::Valkey, Engine::Etcd, described()] {
        let shard = Shard::start("v6", engine, json!({"tls": {"mode": "Off"}}));
        let writer = Writer::on(&shard);
        shard.switch_to(&shard.followers()[0]);
        tls::require_tls(&shard);
        tls::served_certificate(&shard);
        shard.switch_to(&shard.followers()[0]);
        writer.lost_nothing();

        let leader = shard.leader();
        let hung = freeze(processes(&shard.pod(&leader)));
        shard.new_leader(&leader);
        drop(hung);
        shard.ready();
        writer.lost_nothing_promised(engine, 1);
    }
}
