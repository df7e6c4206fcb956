use crate::harness::*;

/// Shards that are all led from node 1, each with an audited writer.
fn piled_up(purpose: &str, shards: usize) -> (Namespace, Vec<Writer>) {
    let ns = Namespace::new(purpose);
    let mut group = Engine::Valkey.group("db", 3);
    group["shards"] = shards.into();
    ns.apply(&resource(Kind::Cluster, "shop", json!({"tablets": [group]})));
    ns.ready(Kind::Cluster, "shop");
    let all = ns.list(Kind::Shard, "");
    for shard in &all {
        let tablet = shard.list("/status/tablets").iter().find(|tablet| tablet["node"] == "node1").unwrap();
        ns.create(
            Kind::Switchover,
            resource(Kind::Switchover, shard.name(), json!({"shard": shard.name(), "candidate": tablet["name"]})),
        );
    }
    let writers = all
        .iter()
        .map(|shard| {
            Writer::start(
                &ns,
                shard.name(),
                Engine::Valkey,
                &format!("{}-writer", shard.name()),
                Some("node3"),
                &["--timeout-ms=1500"],
            )
        })
        .collect();
    until("node 1 leads them all", || {
        leaders(&ns)[0] == shards
            && ns.list(Kind::Shard, "").iter().all(|shard| shard.true_condition("Ready").is_some())
    });
    (ns, writers)
}

fn per_node<const N: usize>(ns: &Namespace, labels: &str) -> [usize; N] {
    let pods = ns.list(Kind::Pod, labels);
    std::array::from_fn(|index| {
        pods.iter().filter(|pod| pod.text("/spec/nodeName") == Some(&format!("node{}", index + 1))).count()
    })
}

fn leaders(ns: &Namespace) -> [usize; 3] {
    per_node(ns, &format!("{}=leader", keys::ROLE))
}

fn rebalance(ns: &Namespace, name: &str, spec: Value) -> Object {
    ns.apply(&resource(Kind::Rebalance, name, spec));
    ns.when(Kind::Rebalance, name, "has ended", |request| request.text("/status/finishedAt").is_some())
}

#[test]
#[ignore = "make test-all runs it"]
fn six_shards_led_from_one_node_even_out_in_four_switchovers_and_a_new_node_gets_its_share() {
    let (ns, writers) = piled_up("balance", 6);
    let preview = yaml(&sh(&format!("shardwright plan leaders -n {} -o json", ns.name)));
    let dry = rebalance(&ns, "dry", json!({"cluster": "shop", "dryRun": true}));
    assert_eq!(
        (preview["switchovers"].as_array().unwrap().len(), dry.list("/status/switchovers").len(), leaders(&ns)),
        (4, 4, [6, 0, 0])
    );

    let done = rebalance(&ns, "leaders", json!({"cluster": "shop"}));
    assert_eq!(
        (done.text("/status/phase"), done.text("/status/progress"), leaders(&ns)),
        (Some("Succeeded"), Some("4/4"), [2, 2, 2])
    );
    assert_eq!(
        (
            done.count("/status/before/node1/leaders"),
            done.count("/status/after/node1/leaders"),
            ns.list(Kind::Switchover, "").len()
        ),
        (6, 2, 6 + 4)
    );
    assert_eq!(rebalance(&ns, "again", json!({})).text("/status/progress"), Some("0/0"));
    assert_eq!(rebalance(&ns, "typo", json!({"cluster": "shpo"})).text("/status/phase"), Some("Failed"));

    let _fourth = extra_node();
    let done = rebalance(&ns, "replicas", json!({"moveReplicas": true, "concurrency": 4}));
    assert_eq!(done.text("/status/phase"), Some("Succeeded"), "{}", done.at("/status"));
    let mut tablets = per_node::<4>(&ns, keys::TABLET);
    assert_eq!((tablets[3], done.list("/status/moves").len()), (4, 4));
    tablets.sort();
    assert_eq!(tablets, [4, 4, 5, 5]);
    assert!(per_node::<4>(&ns, &format!("{}=leader", keys::ROLE)).iter().all(|count| (1..=2).contains(count)));
    writers.iter().for_each(Writer::lost_nothing);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_move_that_fails_is_undone_and_an_unhealthy_shard_is_named_and_skipped() {
    let ns = Namespace::new("undo");
    // Only the scheduler knows that these pods may not share a node with the squatter.
    let shunned =
        json!({"labelSelector": {"matchLabels": {keys::COMPONENT: "squatter"}}, "topologyKey": keys::HOSTNAME});
    let mut spec = Engine::Valkey.spec();
    (spec["replicas"], spec["zones"]) = (1.into(), json!(["zone-1", "zone-2"]));
    spec["template"] = json!({"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [shunned]}}}});
    let mut squatter = idle("1");
    squatter["spec"]["nodeSelector"] = json!({keys::HOSTNAME: "node2"});
    ns.apply(&resource(Kind::Cluster, "other", json!({"exec": [{"name": "squatter", "template": squatter}]})));
    ns.ready(Kind::Cluster, "other");
    ["a", "b"].into_iter().for_each(|name| ns.apply(&resource(Kind::Shard, name, spec.clone())));
    spec["credentials"] = json!({"secretName": "missing"});
    ns.apply(&resource(Kind::Shard, "unhealthy", spec));
    ["a", "b"].into_iter().for_each(|name| drop(ns.ready(Kind::Shard, name)));
    let tablets = || ns.list(Kind::Pod, keys::TABLET).iter().map(|pod| pod.uid().to_owned()).collect::<Vec<_>>();
    let before = tablets();

    let done = rebalance(&ns, "move", json!({"moveReplicas": true}));
    assert_eq!(done.text("/status/phase"), Some("Failed"));
    assert!(done.text("/status/message").unwrap().contains("undone: pod"), "{}", done.at("/status"));
    assert!(done.text("/status/skipped/unhealthy").unwrap().contains("not healthy"));
    assert_eq!(tablets(), before);
    ["a", "b"].into_iter().for_each(|name| drop(ns.ready(Kind::Shard, name)));
}

#[test]
fn automatic_balancing_fails_back_to_the_preferred_zone_and_leaves_a_users_choice_alone() {
    let ns = Namespace::new("auto");
    let manifest = |zone: &str| {
        let mut group = Engine::Valkey.group("db", 3);
        group["preferredLeaderZones"] = json!([zone]);
        resource(
            Kind::Cluster,
            "shop",
            json!({"tablets": [group], "balance": {"leaders": "Automatic", "coolDown": "2s"}}),
        )
    };
    for (zone, expected) in [("zone-1", [1, 0, 0]), ("zone-2", [0, 1, 0])] {
        ns.apply(&manifest(zone));
        until("the leader is in the preferred zone", || leaders(&ns) == expected);
    }
    let shard = ns.ready(Kind::Shard, "shop-db");
    let tablet = shard.list("/status/tablets").iter().find(|tablet| tablet["node"] == "node3").unwrap();
    ns.apply(&resource(Kind::Switchover, "mine", json!({"shard": "shop-db", "candidate": tablet["name"]})));
    ns.ready(Kind::Switchover, "mine");
    // The Switchover may be ready a moment before the pods have their new labels.
    until("the user's choice leads", || leaders(&ns) == [0, 0, 1]);
    throughout(8, "the user's leader stays", || leaders(&ns) == [0, 0, 1]);

    ns.delete(Kind::Pod, text(&tablet["name"]));
    until("the leader has failed back", || leaders(&ns) == [0, 1, 0]);
}
