use crate::harness::*;

#[test]
fn djangos_cache_celery_and_bullmq_live_through_two_splits_a_switchover_and_a_rollout() {
    let group = Routed::valkey("queues", json!({}));
    let (ns, router) = (&group.ns, group.routers().remove(0));
    let host =
        |uri: String| uri.replace(&ns.secret(Routed::SECRET, "router-host"), router.text("/status/podIP").unwrap());
    let uri = [("URI", host(ns.secret(Routed::SECRET, "router-uri")))];
    let applications = [("python", "tests/clients/cache_and_queue.py"), ("node", "tests/clients/bullmq.js")]
        .map(|(program, script)| Application::start(program, &[script], &uri));
    let all_go_on = |shards: &[&str]| {
        ns.has_only_shards(shards, || ());
        applications.iter().for_each(Application::goes_on);
    };
    all_go_on(&["shop-db"]);

    group.change(json!({"shards": 2}));
    all_go_on(&Routed::HALVES);
    for shard in Routed::HALVES {
        ns.expect(&format!("switchover {shard}"), 0, &[]);
        all_go_on(&Routed::HALVES);
    }
    group.change(json!({"config": {"databases": 8}}));
    all_go_on(&Routed::HALVES);
    group.change(json!({"shards": 4}));
    all_go_on(&["shop-db-40-80", "shop-db-80-c0", "shop-db-c0-x", "shop-db-x-40"]);
    ns.expect("connect shop -- EXISTS :1:cart:1 :1:cart:2 :1:cart:3 :1:cart:4", 0, &["4"]);
}

#[test]
fn no_acknowledged_write_is_lost_when_the_leader_or_its_node_is_killed_thirty_times() {
    let template = json!({"spec": {"nodeSelector": {keys::HOSTNAME: "node3"}}});
    let group = Routed::valkey("kills", json!({"replicas": 3, "router": {"template": template}}));
    let ns = &group.ns;
    let writers = ["first", "second"].map(|name| group.writer(name, &["--pace-ms=0"]));
    for round in 0..30 {
        let leader = ns.get(Kind::Pod, ns.ready(Kind::Shard, "shop-db").text("/status/leader").unwrap());
        let node = leader.text("/spec/nodeName").filter(|node| *node != "node3");
        let fault = node.filter(|_| round % 5 == 4).map(power_off);
        match round % 2 {
            _ if fault.is_some() => {}
            0 => engine_process(&leader).signal(Signal::KILL),
            _ => processes(&leader).iter().for_each(|process| process.signal(Signal::KILL)),
        }
        ns.when(Kind::Shard, "shop-db", "has another leader", |it| {
            it.text("/status/leader").is_some_and(|name| name != leader.name())
        });
        writers.iter().for_each(Writer::lost_nothing);
    }
    println!("{:?} writes were acknowledged", writers.map(|writer| writer.acked()));
}
