use api::merge;

use crate::harness::*;

fn with_group(overrides: Value) -> Value {
    let mut group = Engine::Valkey.group("db", 1);
    merge(&mut group, &overrides);
    resource(Kind::Cluster, "shop", json!({"tablets": [group]}))
}

#[test]
fn what_a_schema_can_see_is_refused_at_apply() {
    let ns = Namespace::new("schema");
    let mut paused = with_group(json!({}));
    paused["spec"]["paused"] = true.into();
    ns.apply(&paused);
    let mut misnamed = with_group(json!({}));
    misnamed["metadata"]["name"] = "1.shop".into();
    for (manifest, complaint) in [
        (with_group(json!({"replicas": 33})), "spec.tablets[0].replicas"),
        (with_group(json!({"shards": 1025})), "spec.tablets[0].shards"),
        (with_group(json!({"shards": 2, "keyRanges": ["-"]})), "not both"),
        (with_group(json!({"keyRanges": ["-8G"]})), "spec.tablets[0].keyRanges[0]"),
        (with_group(json!({"replicaz": 1})), "replicaz"),
        (with_group(json!({"durability": "Mostly"})), "spec.tablets[0].durability"),
        (with_group(json!({"failover": {"delay": "3"}})), "spec.tablets[0].failover.delay"),
        (with_group(json!({"storage": {"size": "large"}})), "spec.tablets[0].storage.size"),
        (with_group(json!({"storage": {"size": null}})), "set size"),
        (with_group(json!({"engine": "etcd"})), "engine is immutable"),
        (with_group(json!({"database": "other"})), "database is immutable"),
        (misnamed, "metadata.name"),
    ] {
        let error = ns.try_apply(&manifest).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
    ns.apply(&resource(Kind::Switchover, "move", json!({"shard": "a"})));
    assert!(
        ns.try_apply(&resource(Kind::Switchover, "move", json!({"shard": "b"}))).unwrap_err().contains("immutable")
    );
}

#[test]
fn other_mistakes_stall_with_the_field_and_leave_what_runs_alone() {
    let ns = Namespace::new("stall");
    ns.apply(&with_group(json!({})));
    ns.ready(Kind::Cluster, "shop");
    let pod = ns.get(Kind::Pod, "shop-db-0");
    let engine = |fields: Value| json!({"template": {"spec": {"containers": [fields]}}});
    for (overrides, words) in [
        (json!({"dependsOn": ["db"]}), ["spec.tablets[0].dependsOn", "cycle db -> db"]),
        (json!({"dependsOn": ["mastre"]}), ["spec.tablets[0].dependsOn", "mastre"]),
        (json!({"keyRanges": ["-40", "80-"]}), ["spec.tablets[0].keyRanges", "40-80"]),
        (json!({"config": {"replicaof": "x 1"}}), ["spec.tablets[0].config.replicaof", "remove"]),
        (
            engine(json!({"name": "engine", "resorces": {}})),
            ["spec.tablets[0].template.spec.containers[0].resorces", "unknown field"],
        ),
        (
            engine(json!({"name": "engine", "command": ["sh"]})),
            ["spec.tablets[0].template.spec.containers[0].command", "remove"],
        ),
        // Only the API server knows this one, and it is asked before the running pod is touched.
        (engine(json!({"name": "engine", "imagePullPolicy": "Sometimes"})), ["imagePullPolicy", "Sometimes"]),
        (json!({"storage": {"size": "10GB"}}), ["spec.tablets[0].storage.size", "use 10Gi"]),
        (json!({"storage": {"className": "other"}}), ["spec.storage", "className is immutable"]),
        (json!({"storage": {"size": "100Mi"}}), ["storage.size", "cannot shrink"]),
    ] {
        ns.apply(&with_group(overrides));
        ns.stalled(Kind::Cluster, "shop", &words);
        ns.apply(&with_group(json!({})));
        ns.ready(Kind::Cluster, "shop");
    }
    assert_eq!(ns.get(Kind::Pod, "shop-db-0").uid(), pod.uid());
}

#[test]
fn of_two_clusters_whose_names_collide_the_later_stalls_and_adopts_nothing() {
    let ns = Namespace::new("collide");
    let cluster = |name, group| resource(Kind::Cluster, name, json!({"tablets": [Engine::Valkey.group(group, 1)]}));
    ns.apply(&cluster("shop", "db-a"));
    ns.ready(Kind::Cluster, "shop");
    let shard = ns.get(Kind::Shard, "shop-db-a");
    ns.apply(&cluster("shop-db", "a"));
    ns.stalled(Kind::Cluster, "shop-db", &["shop-db-a", "belongs to Cluster/shop"]);
    assert_eq!(ns.get(Kind::Shard, "shop-db-a").at("/metadata/ownerReferences"), shard.at("/metadata/ownerReferences"));

    ns.kubectl("delete cluster shop");
    ns.stalled(Kind::Cluster, "shop-db", &["retained for Cluster shop"]);
}
