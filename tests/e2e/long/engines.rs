use crate::conformance::*;
use crate::harness::*;

#[test]
fn postgres_survives_losing_the_node_of_its_leader_and_of_the_operator() {
    survives_a_lost_node(Engine::Postgres, true);
}

#[test]
fn asynchronous_postgres_has_one_writer_through_a_partition() {
    has_one_writer_through_a_partition(Engine::Postgres, json!({"durability": "Async"}));
}

#[test]
fn tablets_on_a_node_that_is_gone_for_good_can_be_replaced() {
    let shards = [Engine::Postgres, Engine::Etcd].map(|engine| Shard::start("gone", engine, json!({})));
    let operator = active_operator();
    let lost = ["node1", "node2"].into_iter().find(|node| operator.text("/spec/nodeName") != Some(node)).unwrap();
    let writers = shards.each_ref().map(|shard| {
        Writer::start(&shard.ns, Shard::NAME, shard.engine, "writer", Some("node3"), &["--timeout-ms=1500"])
    });
    let victims =
        shards.each_ref().map(|shard| shard.tablets().into_iter().find(|tablet| shard.node(tablet) == lost).unwrap());
    let _off = power_off(lost);
    until("the node is written off", || {
        api(async |client| client.get("", &Kind::Node.key(lost)).await)
            .unwrap()
            .unwrap()
            .true_condition("Ready")
            .is_none()
    });
    for ((shard, victim), writer) in shards.iter().zip(&victims).zip(&writers) {
        shard.ns.annotate(Kind::Pod, victim, keys::REPLACE, Some("gone"));
        until("it is replaced", || !shard.tablets().contains(victim));
        assert_eq!(shard.ready().text("/status/readyTablets"), Some("3/3"));
        writer.lost_nothing();
    }
}
