use std::collections::BTreeMap;

use crate::harness::*;

/// Waits for the Cluster, and tells when each pod first became ready. A pod itself keeps only the latest time, and on
/// a busy node it can fail its probe for a moment long after its dependants have started.
fn watch_start(ns: &Namespace, cluster: &str) -> BTreeMap<String, jiff::Timestamp> {
    let mut first = BTreeMap::new();
    ns.when(Kind::Cluster, cluster, "is ready", |cluster| {
        for pod in ns.list(Kind::Pod, "") {
            let since = pod.true_condition("Ready").and_then(|ready| api::time(&ready["lastTransitionTime"]));
            if let Some(since) = since {
                first.entry(pod.name().to_owned()).or_insert(since);
            }
        }
        cluster.true_condition("Ready").is_some()
    });
    first
}

#[test]
fn the_full_example_starts_in_order_serves_rows_and_falls_silent() {
    let ns = Namespace::new("full");
    ns.apply(&example("full"));
    ns.when(Kind::Cluster, "shop", "names what db waits for", |cluster| {
        component(cluster, "db")["blockedOn"] == json!(["master"])
    });
    let ready_at = watch_start(&ns, "shop");

    let up = |part: &str| ns.of_part(Kind::Pod, part).iter().map(|pod| ready_at[pod.name()]).max().unwrap();
    let began = |kind: Kind, part: &str| ns.of_part(kind, part).iter().map(Object::created).min().unwrap();
    let done = |job: &str| ns.of_part(Kind::Job, job)[0].time("/status/completionTime").unwrap();
    let token = ns.get(Kind::Secret, "shop-scheduler-token");
    for (what, earlier, later) in [
        ("master, tablets", up("master"), began(Kind::Shard, "db")),
        ("master, workers", up("master"), began(Kind::StatefulSet, "workers")),
        ("workers, token", up("workers"), token.created()),
        ("token, scheduler", token.created(), began(Kind::StatefulSet, "scheduler")),
        ("scheduler, init-user", up("scheduler"), began(Kind::Job, "init-user")),
        ("init-user, archive", done("init-user"), began(Kind::Job, "archive")),
        ("tablets, archive", up("db"), began(Kind::Job, "archive")),
        ("tablets, fixtures", up("db"), began(Kind::Job, "fixtures")),
    ] {
        assert!(earlier <= later, "out of order: {what}");
    }

    let (client, uri) = ("shop-scheduler-0", ns.secret("shop-db-x-80-credentials", "uri"));
    ns.psql(client, &uri, "INSERT INTO products VALUES ('kite')").unwrap();
    let from_replica = || {
        ns.psql(client, &uri.replace("-leader.", "-replicas."), "SELECT count(*), pg_is_in_recovery() FROM products")
    };
    until("a replica has the row", || from_replica().as_deref() == Ok("3|t"));
    let password = ns.secret("shop-db-x-80-credentials", "password");
    assert!(
        ns.psql(client, &uri.replace(&password, "wrong"), "SELECT 1")
            .unwrap_err()
            .contains("password authentication failed")
    );
    let etcdctl = |login: &str| {
        ns.try_kubectl(
            &[
                "exec",
                "shop-master-0",
                "--",
                "etcdctl",
                TIME_TO_LOG_IN,
                "--command-timeout=20s",
                login,
                "put",
                "a",
                "b",
            ],
            "",
        )
    };
    assert!(etcdctl("--user=app:wrong").is_err() && etcdctl("--user=").is_err());
    etcdctl(&format!("--user=app:{}", ns.secret("shop-master-credentials", "password"))).unwrap();
    assert_eq!(ns.psql("shop-db-x-80-reports-0", "app", "SELECT count(*) FROM archive.operations").unwrap(), "0");

    let shard = ns.get(Kind::Shard, "shop-db-x-80");
    assert_eq!(shard.list("/status/syncSet").len(), 2, "the read-only tablet acknowledges nothing");
    assert_eq!(shard.list("/status/zones").len(), 3);
    let map = yaml(text(&ns.get(Kind::ConfigMap, "shop-db-shards").body["data"]["shards.json"]));
    assert_eq!(
        (text(&map["shards"][1]["keyRange"]), text(&map["shards"][1]["leader"])),
        ("80-", &*format!("shop-db-80-x-leader.{}.svc", ns.name))
    );

    let public = ns.kubectl("get shardwright,pods,jobs,statefulsets,configmaps,events -o json")
        + &ns.kubectl("logs --selector=shardwright.io/managed --tail=-1")
        + &sh("kubectl logs -n shardwright-system --selector=app.kubernetes.io/name=shardwright --tail=-1")
        + &ns.list(Kind::Pod, "").iter().flat_map(processes).map(|process| process.command).collect::<String>();
    let secrets = ns.list(Kind::Secret, "");
    let values: Vec<String> = secrets
        .iter()
        .flat_map(|secret| ["password", "token", "key"].map(|key| secret.secret(key)))
        .flatten()
        .collect();
    assert_eq!(values.len(), 8);
    assert!(values.iter().all(|value| !public.contains(value)), "a secret has leaked");
    assert!(public.contains("ComponentBlocked") && public.contains("ComponentReady"));

    let available = |shard: &Object| shard.list("/status/tablets").iter().all(|tablet| tablet["available"] == true);
    until("every tablet is available", || ns.list(Kind::Shard, "").iter().all(available));
    let before = ns.writes().len();
    std::thread::sleep(std::time::Duration::from_secs(30));
    assert_eq!(ns.writes()[before..], [] as [Value; 0], "a converged Cluster caused writes");
}

#[test]
#[ignore = "make test-all runs it"]
fn edited_and_deleted_objects_are_repaired() {
    let ns = Namespace::new("repair");
    let spec = json!({"tablets": [Engine::Valkey.group("db", 1)], "exec": [{"name": "workers", "replicas": 1, "template": idle("1")}]});
    ns.apply(&resource(Kind::Cluster, "shop", spec));
    ns.ready(Kind::Cluster, "shop");

    for (kind, name, pointer, edit) in [
        (Kind::Service, "shop-db-leader", "/spec/selector", json!({"spec": {"selector": {"extra": "x"}}})),
        (Kind::Service, "shop-db", "/metadata/labels", json!({"metadata": {"labels": {keys::MANAGED: null}}})),
        (Kind::StatefulSet, "shop-workers", "/spec/replicas", json!({"spec": {"replicas": 0}})),
        (Kind::Shard, "shop-db", "/spec/minReadySeconds", json!({"spec": {"minReadySeconds": 7}})),
        (Kind::Shard, "shop-db", "/spec/zones", json!({"spec": {"zones": ["zone-1", "zone-2", "zone-3"]}})),
        (Kind::Secret, "shop-db-credentials", "/data", json!({"stringData": {"host": "elsewhere"}})),
        (Kind::Pod, "shop-db-0", "/metadata/labels", json!({"metadata": {"labels": {keys::ROLE: "follower"}}})),
        (Kind::Role, "shop-db-agent", "/rules", json!({"rules": []})),
    ] {
        let before = ns.get(kind, name).at(pointer).clone();
        ns.patch(kind, name, edit);
        until(&format!("{name} is repaired"), || *ns.get(kind, name).at(pointer) == before);
    }
    for (kind, name) in [
        (Kind::Service, "shop-db-leader"),
        (Kind::PodDisruptionBudget, "shop-db"),
        (Kind::ConfigMap, "shop-db-shards"),
        (Kind::ConfigMap, "shop-db.reports"),
        (Kind::ConfigMap, "shop-db.shard-record"),
        (Kind::StatefulSet, "shop-workers"),
    ] {
        let old = ns.get(kind, name);
        ns.delete(kind, name);
        until(&format!("{name} is back"), || ns.get(kind, name).uid() != old.uid());
    }
    ns.when(Kind::Shard, "shop-db", "has elected from its rebuilt record", |shard| {
        shard.count("/status/term") > 1 && shard.true_condition("Ready").is_some()
    });
    ns.ready(Kind::Cluster, "shop");

    let can = |what: &str| {
        let line = format!("auth can-i --as=system:serviceaccount:{}:shop-db-agent {what}", ns.name);
        ns.try_kubectl(&line.split(' ').collect::<Vec<_>>(), "").is_ok()
    };
    assert!(can("patch configmap/shop-db.reports"));
    assert!(
        !["patch configmap/shop-db.shard-record", "patch pods", "patch shards", "get secrets"].into_iter().any(can)
    );
}

#[test]
#[ignore = "make test-all runs it"]
fn a_deleted_cluster_comes_back_with_its_data_and_passwords() {
    let ns = Namespace::new("again");
    let seed = script(None, r#"psql "$SHARDWRIGHT_DB_URI" -c 'CREATE TABLE once ()'"#);
    let spec = json!({"master": Engine::Etcd.spec(), "tablets": [Engine::Postgres.group("db", 3), Engine::Valkey.group("cache", 3)], "jobs": [{"name": "seed", "dependsOn": ["db"], "template": seed}]});
    let manifest = resource(Kind::Cluster, "shop", spec);
    ns.apply(&manifest);
    ns.ready(Kind::Cluster, "shop");
    let parts = [("master", Engine::Etcd), ("db", Engine::Postgres), ("cache", Engine::Valkey)];
    let writers = parts
        .map(|(part, engine)| Writer::start(&ns, &format!("shop-{part}"), engine, part, None, &["--timeout-ms=3000"]));
    let secrets = || ns.list(Kind::Secret, "").iter().map(|secret| secret.at("/data").clone()).collect::<Vec<_>>();
    let before = secrets();

    ns.kubectl("delete cluster shop");
    until("the pods are gone", || ns.list(Kind::Pod, keys::MANAGED).is_empty());
    assert_eq!(ns.list(Kind::PersistentVolumeClaim, "").len(), 9);
    ns.apply(&manifest);
    ns.ready(Kind::Cluster, "shop");
    writers.iter().for_each(Writer::lost_nothing);
    assert_eq!((secrets(), ns.jobs_created("shop-seed")), (before, 1));
}

#[test]
#[ignore = "make test-all runs it"]
fn volumes_that_may_be_deleted_go_with_the_cluster_and_its_jobs_run_for_the_new_data() {
    let ns = Namespace::new("afresh");
    let mut group = Engine::Valkey.group("db", 1);
    group["storage"]["whenDeleted"] = "Delete".into();
    let manifest = resource(
        Kind::Cluster,
        "shop",
        json!({"tablets": [group], "jobs": [{"name": "seed", "template": script(None, "true")}]}),
    );
    for run in 1..=2 {
        ns.apply(&manifest);
        ns.ready(Kind::Cluster, "shop");
        assert_eq!(ns.jobs_created("shop-seed"), run);
        ns.kubectl("delete cluster shop");
        until("the shard's volumes and Secrets are gone, and the Cluster's own Secret stays", || {
            let left = [Kind::PersistentVolumeClaim, Kind::Secret].map(|kind| ns.list(kind, "")).concat();
            left.iter().map(Object::name).eq(["shop.cluster-authority"])
        });
    }
}
