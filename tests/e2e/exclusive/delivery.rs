use crate::harness::*;

#[test]
fn the_crds_can_be_applied_client_side() {
    sh("kubectl apply --dry-run=server -f crds");
}

#[test]
#[ignore = "make test-all runs it"]
fn one_helm_install_with_no_hooks_starts_database_migration_and_application_in_order() {
    let ns = Namespace::new("helm");
    let chart = format!("{}/{}", sandbox_directory(), ns.name);
    std::fs::create_dir_all(format!("{chart}/templates")).unwrap();
    let migrate = json!({"name": "migrate", "run": "OnChange", "template": script(None, r#"psql "$SHARDWRIGHT_DB_URI" -c 'CREATE TABLE t ()'"#)});
    let app = json!({"name": "app", "dependsOn": ["migrate"], "template": script(Some("postgres:18"), r#"psql "$SHARDWRIGHT_DB_URI" -c 'TABLE t'; exec sleep inf"#)});
    let cluster = resource(
        Kind::Cluster,
        "shop",
        json!({"tablets": [Engine::Postgres.group("db", 1)], "jobs": [migrate], "exec": [app]}),
    );
    std::fs::write(format!("{chart}/Chart.yaml"), "apiVersion: v2\nname: shop\nversion: 1.0.0\n").unwrap();
    std::fs::write(format!("{chart}/templates/cluster.yaml"), serde_json::to_string_pretty(&cluster).unwrap()).unwrap();
    sh(&format!("helm install shop {chart} -n {} --wait", ns.name));
    ns.ready(Kind::Cluster, "shop");
    assert_eq!(ns.get(Kind::Pod, "shop-app-0").count("/status/containerStatuses/0/restartCount"), 0);
}

#[test]
#[ignore = "make test-all runs it"]
fn resources_survive_an_uninstall_and_a_release_for_one_namespace_leaves_the_others_alone() {
    let (mine, other) = (Shard::start("mine", Engine::Valkey, json!({"replicas": 1})), Namespace::new("other"));
    let tag = active_operator().text("/spec/containers/0/image").unwrap().rsplit(':').next().unwrap().to_owned();
    let install = format!(
        "helm upgrade --install shardwright charts/shardwright -n {OPERATOR} --reset-values --set image.tag={tag} --wait"
    );
    let everywhere = install.clone();
    let _restore = Fault::until_dropped(move || drop(sh(&everywhere)));
    let pods = mine.pod_uids();
    sh(&format!("helm uninstall shardwright -n {OPERATOR} --wait"));
    assert_eq!((mine.leader(), mine.pod_uids()), ("db-0".into(), pods));

    sh(&format!("{install} --set watchNamespace={}", mine.ns.name));
    other.apply(&resource(Kind::Shard, "db", Engine::Valkey.spec()));
    mine.change(json!({"replicas": 2}));
    mine.ready();
    assert_eq!(other.get(Kind::Shard, "db").at("/status/observedGeneration"), -1);
    assert!(
        other
            .try_kubectl(
                &["auth", "can-i", "get", "secrets", &format!("--as=system:serviceaccount:{OPERATOR}:shardwright")],
                ""
            )
            .is_err()
    );
}
