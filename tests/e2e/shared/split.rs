use crate::conformance;
use crate::harness::*;

const HALVES: [&str; 2] = ["shop-db-80-x", "shop-db-x-80"];

#[test]
fn a_postgres_shard_is_split_under_writes_once_its_column_is_spelt_right() {
    let mut group = Group::start("split", Engine::Postgres, json!({"replicas": 2}), |_| json!({}));
    group.load(4);
    group.ns.expect("sharding shop --shards 2", 0, &["public.tenants", "(whole)", "80-", "Nothing would hold"]);
    let mut proposed = group.manifest();
    proposed["spec"]["tablets"][0]["sharding"]["tables"] = Value::Null;
    proposed["spec"]["tablets"][0]["shards"] = 16.into();
    let found = yaml(&group.ns.plugin("sharding shop db -f - -o json", &proposed.to_string()).1);
    assert!(text(&found["blockers"][0]["message"]).contains("split in steps"), "{found}");
    assert_eq!(found["ranges"].as_object().unwrap().len(), 16);

    group.change(json!({"shards": 2, "sharding": {"column": "writr"}}));
    group.ns.stalled(Kind::Cluster, "shop", &["sharding.column: no table has a column writr"]);
    group.ns.expect("status shop", 0, &["split/shop-db", "put the ranges back"]);

    group.change(json!({"sharding": {"column": "writer"}}));
    group.becomes(&HALVES, || ());
    group.has_each_write_on_its_own_shard();
    group.has_its_schema_intact(4);
    group.ns.get(Kind::PersistentVolumeClaim, "shop-db-0");

    group.change(json!({"shards": 1}));
    group.ns.stalled(Kind::Cluster, "shop", &["put the ranges back"]);
    assert_eq!(group.shards(), HALVES);
}

#[test]
#[ignore = "make test-all runs it"]
fn valkey_is_split_twice_over_tls() {
    let mut group =
        Group::start("split", Engine::Valkey, json!({"replicas": 2, "tls": {"mode": "Optional"}}), |_| json!({}));
    group.ns.expect("sharding shop --shards 2", 0, &["hash tag or name", "80-", "Nothing would hold"]);
    group.change(json!({"shards": 2}));
    group.becomes(&HALVES, || ());
    group.change(json!({"shards": null, "keyRanges": ["-80", "80-c0", "c0-"]}));
    group.becomes(&["shop-db-80-c0", "shop-db-c0-x", "shop-db-x-80"], || ());
    group.has_each_write_on_its_own_shard();
}

#[test]
#[ignore = "make test-all runs it"]
fn an_engine_with_a_trim_command_is_split() {
    let mut group = Group::start("split", conformance::described(), json!({"replicas": 2}), |_| json!({}));
    group.change(json!({"shards": 2, "sharding": {"column": "writr"}}));
    group.ns.stalled(Kind::Cluster, "shop", &["no table has a column writr"]);
    group.change(json!({"sharding": {"column": "writer"}}));
    group.becomes(&HALVES, || ());
    group.has_each_write_on_its_own_shard();
}

#[test]
#[ignore = "make test-all runs it"]
fn rows_outside_a_shards_own_range_hold_its_split() {
    let halves = json!({"replicas": 1, "shards": 2, "credentials": {"secretName": "login"}});
    let mut group = Group::start("held", Engine::Postgres, halves, |ns| {
        ns.create_secret("login", json!({"username": "app", "password": "the same on each shard"}));
        json!({})
    });
    group.change(json!({"shards": null, "keyRanges": ["-40", "40-80", "80-"]}));
    // The init script has given both shards every tenant.
    group.ns.stalled(Kind::Cluster, "shop", &["public.tenants has rows whose name is outside -80"]);
    group.ns.expect("sharding shop", 0, &["On shop-db-x-80, in database app: public.tenants has rows"]);
    assert_eq!(group.shards(), HALVES);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_revert_leaves_the_parent_as_it_was_and_after_a_split_an_earlier_moment_can_be_restored() {
    let rest = |ns: &Namespace| json!({"backup": ns.store(None), "update": {"policy": "Manual"}});
    let mut group = Group::start("revert", Engine::Postgres, json!({"replicas": 1}), rest);
    let (term, pod) = (group.record(Group::PARENT)["term"].clone(), group.ns.get(Kind::Pod, "shop-db-0"));
    let is_held =
        |cluster: &Object| cluster.text("/status/update/message").is_some_and(|it| it.contains("ready to cut over"));
    group.change(json!({"shards": 2}));
    group.ns.when(Kind::Cluster, "shop", "awaits approval", is_held);
    group.change(json!({"shards": 1}));
    group.becomes(&[Group::PARENT], || ());
    until("the children have left nothing", || !group.ns.kubectl("get pvc,secrets,configmaps -o name").contains("80"));
    assert_eq!((&group.record(Group::PARENT)["term"], group.ns.get(Kind::Pod, "shop-db-0").uid()), (&term, pod.uid()));
    until("its slots are gone", || {
        group.sql(Group::PARENT, "SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '80'").unwrap() == "0"
    });

    group.load(1);
    let before = group.sql(Group::PARENT, "SELECT to_json(clock_timestamp()) #>> '{}'").unwrap();
    group.sql(Group::PARENT, "DELETE FROM \"Bulk\"").unwrap();
    group.change(json!({"shards": 2}));
    group.ns.when(Kind::Cluster, "shop", "awaits approval", is_held);
    let (_, steps) = group.ns.plugin("diff -f -", &group.manifest().to_string());
    assert!(steps.contains("cut over") && steps.contains("trim data"));
    let revision = group.ns.get(Kind::Cluster, "shop").text("/status/revision").unwrap().to_owned();
    group.ns.annotate(Kind::Cluster, "shop", keys::APPROVE, Some(&revision));
    group.becomes(&HALVES, || ());
    group.has_each_write_on_its_own_shard();
    group.ns.when(Kind::Cluster, "shop", "is backed up", |cluster| cluster.true_condition("BackedUp").is_some());

    let cut_over: jiff::Timestamp =
        group.ns.get(Kind::Shard, HALVES[0]).parse("/status/backup/restorableFrom").unwrap();
    let time = cut_over + std::time::Duration::from_secs(3);
    group.ns.succeeds(Kind::Restore, "between", json!({"cluster": "shop", "time": time}));
    group.becomes(&HALVES, || ());
    assert_eq!(HALVES.map(|child| group.sql(child, "SELECT count(*) FROM \"Bulk\"").unwrap()), ["0"; 2]);
    group.ns.when(Kind::Cluster, "shop", "is backed up", |cluster| cluster.true_condition("BackedUp").is_some());

    group.ns.succeeds(Kind::Restore, "before", json!({"cluster": "shop", "time": before}));
    group.becomes(&HALVES, || ());
    group.has_its_schema_intact(1);

    let directory = format!("/{}/", Group::PARENT);
    assert!(!group.ns.stored(&directory).is_empty());
    group.ns.patch(Kind::Cluster, "shop", json!({"spec": {"backup": {"keepDays": 0}}}));
    until("the parent's backups have expired", || group.ns.stored(&directory).is_empty());
}
