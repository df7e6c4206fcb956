//! Clusters that refuse things, restore things, or differ from ours.

use api::keys;
use api::tablets::NetworkPolicy;
use protocol::Role;

use super::*;
use crate::plan::Step;
use crate::plan::execute::Failure;

fn workers_and_job() -> Value {
    json!({"exec": [{"name": "workers", "template": pod()}], "jobs": [{"name": "load", "template": pod()}]})
}

impl Shop {
    fn ask_for_switchover(&mut self, metadata: Value) {
        self.store.patch(Kind::Switchover.key("move"), &json!({"metadata": metadata, "spec": {"shard": SHARD}}));
    }

    fn leader(&self) -> String {
        self.record().leader().unwrap().into()
    }
}

#[test]
fn a_switchover_whose_job_would_be_refused_waits_with_the_refusal_and_leaves_the_leader_alone() {
    let resources =
        json!({"requests": {"cpu": "8", "memory": "64Mi"}, "limits": {"memory": "1Gi", "example.com/gpu": 1}});
    let mut shop =
        Shop::new(json!({"resources": resources, "switchover": {"withCandidate": {"command": ["check"]}}}), json!({}));
    let before = shop.record();
    shop.ask_for_switchover(json!({}));
    let rehearsed = crate::plan::plan(&Kind::Shard.key(SHARD), &shop.store.world).rehearsals;
    let pod = rehearsed.iter().find(|object| object.kind == Kind::Pod).unwrap();
    let small = json!({"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"memory": "1Gi"}});
    assert_eq!(*pod.at("/spec/containers/0/resources"), small);

    shop.store.world.refusals.insert(pod.key(), Failure::Refused("exceeded quota".into()));
    shop.settle();
    assert!(
        text(shop.get(Kind::Switchover, "move").at("/status/message")).contains("would be refused: exceeded quota")
    );
    assert_eq!(shop.record(), before);
    shop.store.world.refusals.clear();
    shop.settle();
    assert_ne!(shop.leader(), before.leader().unwrap());
}

#[test]
fn a_switchover_that_is_restored_without_its_status_does_not_run_again() {
    let mut shop = Shop::new(json!({}), json!({}));
    shop.ask_for_switchover(json!({}));
    shop.settle();
    let (leader, annotations) = (shop.leader(), shop.get(Kind::Switchover, "move").at("/metadata/annotations").clone());
    shop.store.remove(&Kind::Switchover.key("move"));
    shop.ask_for_switchover(json!({"annotations": annotations}));
    shop.settle();
    assert_eq!((shop.leader(), shop.get(Kind::Switchover, "move").text("/status/phase")), (leader, Some("Succeeded")));
}

#[test]
fn three_groups_of_128_shards_with_eight_jobs_fit_the_record_and_an_operator_refuses_what_it_has_no_memory_for() {
    let group = |name: &str| json!({"name": name, "engine": "valkey", "image": "a", "shards": 128, "replicas": 1, "storage": {"size": "1Gi"}});
    let jobs: Vec<Value> = (0..8).map(|index| json!({"name": format!("job-{index}"), "template": pod()})).collect();
    let (mut shop, key) = (Shop::empty(), Kind::Cluster.key("shop"));
    shop.store.patch(key.clone(), &json!({"spec": {"tablets": (["a", "b", "c"].map(group)), "jobs": jobs}}));
    // The Cluster alone, with Shards that are ready as soon as they exist.
    for _ in 0..7 {
        shop.store.plan(&key).writes().for_each(|step| _ = shop.store.execute(step));
        let conditions = ["Ready", "Healthy"].map(|kind| json!({"type": kind, "status": "True"}));
        for shard in shop.store.of_kind(Kind::Shard).cloned().collect::<Vec<_>>() {
            let status = json!({"observedGeneration": shard.generation(), "conditions": conditions, "dataSet": protocol::digest(&shard.name())});
            shop.store.patch(shard.key(), &json!({"status": status}));
        }
    }
    assert_eq!(shop.store.of_kind(Kind::Job).count(), 8);
    assert!(shop.store.world.objects.values().flatten().all(|object| object.body.to_string().len() < 1 << 19));

    shop.store.world.platform.memory = Some(128 << 20);
    shop.store.plan(&key).writes().for_each(|step| _ = shop.store.execute(step));
    shop.says("Stalled", &["True", "384 shards", "resources.limits.memory"]);
}

#[test]
fn the_client_port_is_open_without_a_range_and_the_platforms_policy_is_for_groups_that_state_none() {
    let open_ports = |group: Value, policy| {
        let mut shop = Shop::empty();
        shop.store.world.platform.network_policy = policy;
        shop.apply(group, json!({}));
        let rules =
            shop.get(Kind::NetworkPolicy, SHARD).list("/spec/ingress").iter().filter(|rule| rule["from"].is_null());
        let single = rules.flat_map(|rule| api::items(&rule["ports"])).filter(|port| port["endPort"].is_null());
        single.filter_map(|port| port["port"].as_u64()).collect::<Vec<_>>()
    };
    assert_eq!(open_ports(json!({"engine": "valkey", "tls": {}}), NetworkPolicy::Open), [6379, 6380, 9191]);
    assert_eq!(open_ports(json!({}), NetworkPolicy::Closed), [0; 0]);
    assert_eq!(open_ports(json!({"networkPolicy": "Open"}), NetworkPolicy::Closed), [5432, 9191]);
}

#[test]
fn on_a_platform_that_assigns_users_no_pod_names_one_and_tablets_get_the_agents_pull_secret() {
    let mut shop = Shop::empty();
    (shop.store.world.platform.assigns_users, shop.store.world.platform.pull_secrets) = (true, vec!["registry".into()]);
    shop.apply(json!({}), workers_and_job());
    for kind in [Kind::Pod, Kind::StatefulSet, Kind::Job] {
        let object = shop.store.of_kind(kind).next().unwrap().body.to_string();
        assert!(["runAsUser", "runAsGroup", "\"fsGroup\""].iter().all(|field| !object.contains(field)), "{object}");
        assert!(object.contains(r#""runAsNonRoot":true"#));
    }
    assert_eq!(*shop.get(Kind::Pod, "shop-db-0").at("/spec/imagePullSecrets"), json!([{"name": "registry"}]));
}

#[test]
fn only_a_job_whose_end_is_not_recorded_yet_has_a_finalizer() {
    let mut shop = Shop::new(json!({}), json!({}));
    let manifest = Shop::manifest(json!({}), workers_and_job());
    shop.store.patch(manifest.key(), &manifest.body);
    shop.plan();
    let held = |shop: &Shop| -> Vec<Kind> {
        let objects = shop.store.world.objects.values().flatten();
        objects.filter(|object| !object.list("/metadata/finalizers").is_empty()).map(|object| object.kind).collect()
    };
    assert_eq!(held(&shop), [Kind::Job]);
    shop.settle();
    assert_eq!(held(&shop), []);
}

#[test]
fn a_forged_term_or_address_does_no_lasting_harm() {
    for engine in ["postgres", "etcd"] {
        let mut shop = Shop::new(json!({"engine": engine}), json!({}));
        shop.store.patch(Kind::Pod.key("shop-db-1"), &json!({"status": {"podIP": "10.0.0.1"}}));
        shop.report("shop-db-1", |report| report.address = "evil.example.com".into());
        assert_eq!(shop.record().tablets["shop-db-1"].address.as_deref(), Some("10.0.0.1"));
        let term = shop.record().term;
        shop.report("shop-db-1", |report| (report.term, report.role) = (u64::MAX, Role::Leader));
        assert_eq!((shop.record().term, shop.leader().as_str()), (term, "shop-db-0"));
    }

    let mut shop = Shop::new(json!({"engine": "etcd"}), json!({}));
    ["shop-db-0", "shop-db-1", "shop-db-2"].iter().for_each(|tablet| shop.report(tablet, |report| report.term = 2));
    shop.report("shop-db-1", |report| (report.term, report.role) = (1000, Role::Leader));
    shop.report("shop-db-1", |report| (report.term, report.role) = (2, Role::Follower));
    assert_eq!((shop.record().term, shop.leader().as_str()), (2, "shop-db-0"));
}

#[test]
fn a_size_that_only_some_volumes_could_grow_to_can_be_taken_back() {
    let group = |size: &str| json!({"shards": 2, "replicas": 1, "storage": {"size": size}});
    let mut shop = Shop::new(group("1Gi"), json!({}));
    let manifest = Shop::manifest(group("2Gi"), json!({}));
    shop.store.patch(manifest.key(), &manifest.body);
    for subject in [manifest.key(), manifest.key(), Kind::Shard.key("shop-db-x-80")] {
        shop.store.plan(&subject).writes().for_each(|step: &Step| _ = shop.store.execute(step));
    }
    assert_eq!(shop.get(Kind::PersistentVolumeClaim, "shop-db-x-80-0").annotation(keys::REQUESTED_SIZE), Some("2Gi"));
    shop.store.patch(manifest.key(), &Shop::manifest(group("1Gi"), json!({})).body);
    for _ in 0..2 {
        shop.store.plan(&manifest.key()).writes().for_each(|step| _ = shop.store.execute(step));
    }
    shop.settle();
    shop.says("Ready", &["True"]);
}

#[test]
fn an_exec_pool_keeps_the_class_that_a_webhook_gave_it() {
    for class in [Value::Null, "fast".into()] {
        let storage = json!({"size": "1Gi", "className": class, "mountPath": "/data"});
        let mut shop =
            Shop::new(json!({}), json!({"exec": [{"name": "workers", "storage": storage, "template": pod()}]}));
        let set = shop.get(Kind::StatefulSet, "shop-workers").clone();
        shop.store.edit(set.key(), |body| {
            body["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] = "theirs".into()
        });
        shop.settle();
        assert_eq!(shop.get(Kind::StatefulSet, "shop-workers").uid(), set.uid());
        shop.says("Ready", &["True"]);
    }
}

#[test]
fn a_pool_without_pods_fails_for_a_refusal_and_not_for_a_busy_server() {
    let mut shop = Shop::new(json!({}), json!({"exec": [{"name": "workers", "template": pod()}]}));
    shop.store.remove(&Kind::Pod.key("shop-workers-0"));
    shop.store.patch(Kind::StatefulSet.key("shop-workers"), &json!({"status": {"replicas": 0, "readyReplicas": 0}}));
    let busy = Failure::Delayed { message: "too many requests".into(), retry_after: None };
    for (failure, is_stalled) in [(busy, false), (Failure::Refused("exceeded quota".into()), true)] {
        shop.store.world.refusals.insert(Kind::Pod.key("shop-workers-trial"), failure);
        shop.wait(10);
        shop.wait(10);
        assert_eq!(shop.condition("Stalled").contains("True"), is_stalled);
    }
}

#[test]
fn a_switchover_waits_a_while_for_a_candidate_that_is_slow_to_stop() {
    let mut shop = Shop::new(json!({}), json!({}));
    let term = shop.record().term;
    let spec = json!({"shard": SHARD, "candidate": "shop-db-1"});
    shop.store.patch(Kind::Switchover.key("move"), &json!({"spec": spec}));
    for _ in 0..20 {
        if shop.record().term == term {
            shop.plan();
            ideal::respond(&mut shop.store);
        }
    }
    shop.report("shop-db-1", |report| (report.term, report.position) = (term, None));
    shop.report("shop-db-2", |report| report.waited = true);
    shop.wait(8);
    assert_eq!(shop.record().leader(), None);
    shop.wait(3);
    assert!(shop.record().leader().is_some_and(|leader| leader != "shop-db-1"));
}
