//! An upgrade from the last release, with data.

use crate::harness::*;

fn deploy(chart: &str, tag: &str) {
    sh(&format!("helm upgrade --install shardwright {chart} -n {OPERATOR} --wait --set image.tag={tag}"));
    until("the old operator is gone", || sh(&format!("kubectl -n {OPERATOR} get pods -o name")).lines().count() == 2);
}

/// Installs the release, and returns its directory and what upgrades it again.
fn install_release() -> (String, Fault) {
    let tag = present_tag();
    let upgrade = Fault::until_dropped(move || deploy("charts/shardwright", &tag));
    let release = std::env::var("SHARDWRIGHT_RELEASE").unwrap();
    // The first time, the operator that is leaving puts its CRDs back.
    (0..2).for_each(|_| deploy(&format!("{release}/charts/shardwright"), "released"));
    (release, upgrade)
}

fn present_tag() -> String {
    text(&yaml(&sh(&format!("helm get values shardwright -n {OPERATOR} -o json")))["image"]["tag"]).into()
}

#[test]
fn a_rollback_prunes_no_field_and_the_operator_refuses_the_releases_chart() {
    let tag = present_tag();
    let (release, _upgrade) = install_release();
    sh(&format!("helm upgrade shardwright {release}/charts/shardwright -n {OPERATOR} --set image.tag={tag}"));
    until("the new operator has refused", || {
        let selector = "app.kubernetes.io/name=shardwright";
        run("kubectl", &["-n", OPERATOR, "logs", "--ignore-errors", "-l", selector], "")
            .is_ok_and(|log| log.contains("its chart is of 0.1.0"))
    });
    deploy(&format!("{release}/charts/shardwright"), "released");
    deploy("charts/shardwright", &tag);

    let ns = Namespace::new("rollback");
    let source = json!({"cluster": "other", "url": "s3://backups", "serviceAccountAnnotations": {"new": "field"}});
    let mut db = Engine::Postgres.group("db", 1);
    db["sharding"] = json!({"column": "tenant", "uniquePerShard": ["new_field"]});
    let spec = json!({"tablets": [db], "paused": true, "restoreFrom": source});
    ns.apply(&resource(Kind::Cluster, "shop", spec));
    sh(&format!("helm rollback shardwright -n {OPERATOR} --wait"));
    ns.stalled(Kind::Cluster, "shop", &["uniquePerShard"]);
    ns.annotate(Kind::Cluster, "shop", "example.com/written", Some("again"));
    let cluster = ns.get(Kind::Cluster, "shop");
    assert_eq!([cluster.at("/spec/restoreFrom"), cluster.at("/spec/tablets/0/sharding")], [&source, &db["sharding"]]);
}

#[test]
fn the_releases_system_is_taken_over_with_no_restart_and_fails_over_restores_its_old_backups_and_rolls_out() {
    let (release, upgrade) = install_release();
    let calm = json!({"delay": "8s"});
    let shards = [
        (Engine::Postgres, json!({"failover": calm})),
        (Engine::Valkey, json!({"failover": calm})),
        (Engine::Etcd, json!({})),
        (Engine::from_profile(&format!("{release}/tests/conformance/mariadb.yaml")), json!({"failover": calm})),
    ]
    .map(|(engine, spec)| Shard::backed_up("released", engine, spec));
    let ns = Namespace::new("released");
    let migration = script(None, r#"psql "$SHARDWRIGHT_DB_URI" -c "CREATE TABLE once AS SELECT 'old' AS note""#);
    let spec = json!({
        "tablets": [Engine::Postgres.group("db", 1)],
        "exec": [{"name": "workers", "dependsOn": ["migrate"], "template": idle("1")}],
        "jobs": [{"name": "migrate", "run": "OnChange", "template": migration}],
        "backup": ns.store(Some(&new_key())),
    });
    ns.apply(&resource(Kind::Cluster, "shop", spec));
    shards.iter().for_each(|shard| drop(shard.ready()));
    let writers = shards.each_ref().map(Writer::on);
    let visits = shards.iter().zip(&writers).map(|(shard, writer)| Writer::visit(shard, "before", writer));
    let backed_up: Vec<u64> = visits.collect();
    shards.iter().for_each(|shard| shard.ns.succeeds(Kind::Backup, "old", json!({"shard": Shard::NAME})));
    ns.ready(Kind::Cluster, "shop");
    let moment = jiff::Timestamp::now();
    ns.psql("shop-db-0", "app", "UPDATE once SET note = 'new'").unwrap();

    let namespaces = || shards.iter().map(|shard| &shard.ns).chain([&ns]);
    let pods = || -> Vec<(String, u32)> {
        let pods = namespaces().flat_map(|ns| ns.list(Kind::Pod, keys::MANAGED));
        let running = pods.filter(|pod| pod.text("/status/phase") == Some("Running"));
        running.map(|pod| (pod.uid().into(), pod.count("/status/containerStatuses/0/restartCount"))).collect()
    };
    let (before, uri) = (pods(), ns.secret("shop-db-credentials", "uri"));
    drop(upgrade);
    throughout(20, "nothing restarts", || pods() == before);
    ns.ready(Kind::Cluster, "shop");
    assert_eq!((ns.jobs_created("shop-migrate"), ns.secret("shop-db-credentials", "uri")), (1, uri));

    std::thread::scope(|scope| {
        for ((shard, writer), backed_up) in shards.iter().zip(&writers).zip(backed_up) {
            scope.spawn(move || fail_over_roll_out_and_restore(shard, writer, backed_up));
        }
        // Here the release's agent checks the Restore.
        ns.succeeds(Kind::Restore, "back", json!({"cluster": "shop", "time": moment}));
        ns.ready(Kind::Cluster, "shop");
        let note = ns.psql("shop-db-1", "app", "TABLE once");
        assert_eq!((note, ns.jobs_created("shop-migrate")), (Ok("old".into()), 1));
    });
}

/// The release's backup `old` has `backed_up` rows of the writer `before`.
fn fail_over_roll_out_and_restore(shard: &Shard, writer: &Writer, backed_up: u64) {
    let (leader, term) = (shard.leader(), shard.term());
    let hung = freeze(vec![engine_process(&shard.pod(&leader))]);
    shard
        .when("has failed over", |shard| shard.count("/status/term") > term && shard.true_condition("Ready").is_some());
    drop(hung);
    writer.lost_nothing_promised(shard.engine, 1);
    shard.roll(json!({"restartToken": "upgrade"}));
    writer.lost_nothing_promised(shard.engine, 1);

    Writer::visit(shard, "after", writer);
    shard.ns.succeeds(Kind::Restore, "back", json!({"shard": Shard::NAME, "backup": "old"}));
    shard.ready();
    assert_eq!([writer.stored("before"), writer.stored("after")], [backed_up, 0]);
}

#[test]
fn the_releases_agents_finish_a_split_that_the_release_began() {
    let (_, upgrade) = install_release();
    let manual = |_: &Namespace| json!({"update": {"policy": "Manual"}});
    let mut group = Group::start("released-split", Engine::Postgres, json!({"replicas": 2}), manual);
    group.load(1);
    group.change(json!({"shards": 2}));
    let is_held = |it: &Object| it.text("/status/update/message").is_some_and(|it| it.contains("ready to cut over"));
    group.ns.when(Kind::Cluster, "shop", "awaits approval", is_held);
    let children = || {
        let pods = group.ns.list(Kind::Pod, &format!("{},{}!={}", keys::TABLET, keys::SHARD, Group::PARENT));
        pods.iter().map(|pod| pod.uid().to_owned()).collect::<Vec<_>>()
    };
    let before = children();

    drop(upgrade);
    let cluster = group.ns.when(Kind::Cluster, "shop", "awaits approval", is_held);
    group.ns.annotate(Kind::Cluster, "shop", keys::APPROVE, cluster.text("/status/revision"));
    group.becomes(&["shop-db-80-x", "shop-db-x-80"], || ());
    assert_eq!((children().len(), children()), (4, before));
    group.has_each_write_on_its_own_shard();
    // The release's agents divide no sequences.
    group.has_its_tables_intact(1);
}
