//! Major upgrades, as far as the operator decides.

use api::keys;
use protocol::{Conversion, UpgradeStage};

use super::*;
use crate::observe::{Pod, View};
use crate::plan::preview::preview;

const UPGRADE_REPLICA: &str = "shop-db-3";

fn version(major: u32) -> Value {
    json!({"image": format!("postgres:{major}"), "majorVersion": major, "storage": {"whenRetired": "Delete"}})
}

impl Shop {
    fn images(&self) -> Vec<&str> {
        self.store.of_kind(Kind::Pod).filter_map(|pod| Pod::of(pod).engine_image()).collect()
    }

    fn upgrade_until(&mut self, group: Value, is_there: fn(&UpgradeStage) -> bool) {
        let manifest = Self::manifest(group, json!({}));
        self.store.edit(manifest.key(), |body| body["spec"]["tablets"] = manifest.at("/spec/tablets").clone());
        for _ in 0..100 {
            self.wait(1);
            if self.record().upgrade_stage().is_some_and(is_there) {
                return;
            }
            ideal::respond(&mut self.store);
        }
        unreachable!("{}", self.condition("Ready"));
    }

    fn first_leader(&mut self) -> String {
        for _ in 0..100 {
            self.plan();
            if let Some(leader) = self.record().leader() {
                return leader.into();
            }
            ideal::respond(&mut self.store);
        }
        unreachable!("{}", self.condition("Ready"));
    }

    /// Puts a tablet on a node, which is made if need be.
    fn place(&mut self, tablet: &str, node: &str) {
        self.set_node(node, "True");
        self.store.patch(Kind::Pod.key(tablet), &json!({"spec": {"nodeName": node}}));
    }

    fn set_node(&mut self, node: &str, ready: &str) {
        self.store
            .patch(Kind::Node.key(node), &json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}}));
    }

    fn fail_conversion(&mut self) {
        let conversion = Conversion { term: self.record().term, result: Err("no such library".into()) };
        self.report(UPGRADE_REPLICA, |report| report.status.conversion = Some(Box::new(conversion)));
    }
}

#[test]
fn an_upgrade_keeps_the_old_volumes_until_the_new_version_is_healthy_and_runs_no_job_again() {
    let mut shop = Shop::new(version(17), json!({"jobs": [{"name": "seed", "template": pod()}]}));
    let (data_set, jobs) = (shop.record().data_set(), shop.store.of_kind(Kind::Job).count());
    shop.upgrade_until(version(18), |stage| *stage == UpgradeStage::Recloning);
    assert!(!shop.get(Kind::PersistentVolumeClaim, "shop-db-0").terminating());

    shop.see_through();
    shop.says("Ready", &["True"]);
    assert_eq!(shop.images(), ["postgres:18"; 3]);
    assert!(shop.store.get(Kind::PersistentVolumeClaim, "shop-db-0").is_none());
    assert_eq!((shop.record().data_set(), shop.store.of_kind(Kind::Job).count()), (data_set, jobs));

    for revert in [version(17), json!({"image": "postgres:17"})] {
        shop.apply(revert, json!({}));
        shop.says("Stalled", &["majorVersion", "cannot go back"]);
        assert_eq!(shop.images(), ["postgres:18"; 3]);
    }
}

#[test]
fn the_new_versions_first_leader_waits_for_as_many_followers_as_the_old_one_did() {
    for (replicas, durability, acks) in [(3, "Sync", 1), (2, "Sync", 1), (5, "Sync", 2), (3, "Async", 0)] {
        let group = |major| {
            let mut group = version(major);
            merge(&mut group, &json!({"replicas": replicas, "durability": durability}));
            group
        };
        let mut shop = Shop::new(group(17), json!({}));
        shop.upgrade_until(group(18), |stage| *stage == UpgradeStage::Recloning);
        shop.first_leader();
        assert_eq!(shop.record().quorums.last().unwrap().acks, acks, "{replicas} {durability}");
    }
}

#[test]
fn a_follower_starts_the_new_version_if_the_converters_node_is_lost_after_the_commit() {
    let mut shop = Shop::new(version(17), json!({}));
    shop.upgrade_until(version(18), |stage| matches!(stage, UpgradeStage::Converting { .. }));
    let conversion = Conversion { term: shop.record().term, result: Ok(String::new()) };
    for replica in [UPGRADE_REPLICA, "shop-db-4"] {
        let converted = Some(Box::new(conversion.clone()));
        shop.report(replica, |report| (report.position, report.status.conversion) = (None, converted));
    }
    assert_eq!((shop.record().upgrade_stage(), shop.record().leader()), (Some(&UpgradeStage::Recloning), None));
    shop.place(UPGRADE_REPLICA, "node-3");
    shop.set_node("node-3", "Unknown");
    assert_eq!(shop.first_leader(), "shop-db-4");
}

#[test]
fn a_failure_in_the_rehearsal_or_halfway_leaves_the_old_version_serving_until_a_retry() {
    let stages: [fn(&UpgradeStage) -> bool; 2] =
        [|it| *it == UpgradeStage::Rehearsing, |it| matches!(it, UpgradeStage::Converting { .. })];
    for stage in stages {
        let mut shop = Shop::new(version(17), json!({}));
        shop.upgrade_until(version(18), stage);
        shop.fail_conversion();
        shop.see_through();
        shop.says("Stalled", &["UpgradeFailed", "no such library"]);
        shop.says("Writable", &["True"]);
        assert_eq!(shop.images(), ["postgres:17"; 3]);
        assert!(shop.store.get(Kind::PersistentVolumeClaim, UPGRADE_REPLICA).is_none());

        shop.annotate(Kind::Cluster, "shop", keys::RETRY, "now");
        shop.see_through();
        assert_eq!(shop.images(), ["postgres:18"; 3]);
    }
}

#[test]
fn a_revert_during_the_conversion_has_the_old_tablets_elect_a_leader() {
    let mut shop = Shop::new(version(17), json!({}));
    shop.upgrade_until(version(18), |stage| matches!(stage, UpgradeStage::Converting { .. }));
    shop.store.edit(Kind::Cluster.key("shop"), |body| merge(&mut body["spec"]["tablets"][0], &version(17)));
    shop.plan();
    shop.plan();
    shop.see_through();
    shop.says("Ready", &["True"]);
    assert_eq!(shop.images(), ["postgres:17"; 3]);
}

#[test]
fn shards_are_upgraded_one_at_a_time() {
    let two = |major| {
        let mut group = version(major);
        group["shards"] = 2.into();
        group
    };
    let mut shop = Shop::new(two(17), json!({}));
    shop.apply(two(18), json!({}));
    assert_eq!(shop.images().iter().filter(|image| **image == "postgres:18").count(), 2);
    shop.see_through();
    assert_eq!(shop.images(), ["postgres:18"; 6]);
}

#[test]
fn a_preview_tells_an_upgrade_from_an_image_that_would_not_start() {
    let steps = |group| {
        let mut shop = Shop::new(json!({"image": "postgres:17"}), json!({}));
        let preview = preview(&mut shop.store, &[Shop::manifest(group, json!({}))]);
        preview.steps.iter().map(|step| format!("{}: {}\n", step.action, step.detail)).collect::<String>()
    };
    let (upgrade, mistake) = (steps(version(18)), steps(json!({"image": "postgres:18.1-trixie"})));
    assert!(
        upgrade.contains("rehearse upgrade") && upgrade.contains("upgrade data") && !upgrade.contains("restart"),
        "{upgrade}"
    );
    assert!(!upgrade.contains("break tablet"), "{upgrade}");
    assert!(mistake.contains("set majorVersion to 18 as well") && !mistake.contains("restart"), "{mistake}");
}

#[test]
fn the_old_version_serves_again_as_soon_as_the_other_tablets_miss_the_converting_one() {
    let mut shop = Shop::new(version(17), json!({}));
    shop.upgrade_until(version(18), |stage| matches!(stage, UpgradeStage::Converting { .. }));
    shop.place(UPGRADE_REPLICA, "node-3");
    shop.report("shop-db-1", |report| report.unreachable = vec![UPGRADE_REPLICA.into()]);
    assert!(shop.record().is_cutting_over(), "one tablet of three may be cut off itself");
    shop.report("shop-db-2", |report| report.unreachable = vec![UPGRADE_REPLICA.into()]);
    assert!(shop.record().leader().is_some());
    shop.see_through();
    shop.says("Stalled", &["UpgradeFailed", "shop-db-3 on node node-3 stopped answering"]);
    assert_eq!(shop.images(), ["postgres:17"; 3]);
}

#[test]
fn another_tablet_rehearses_if_the_node_of_the_first_is_lost() {
    let mut shop = Shop::new(version(17), json!({}));
    shop.upgrade_until(version(18), |stage| *stage == UpgradeStage::Rehearsing);
    shop.place(UPGRADE_REPLICA, "node-3");
    shop.set_node("node-3", "Unknown");
    shop.plan();
    assert_eq!(shop.record().upgrade.unwrap().tablet, "shop-db-5");
}

#[test]
fn the_new_versions_tablets_are_spread_as_if_the_old_ones_were_gone() {
    let mut shop = Shop::new(version(17), json!({}));
    shop.upgrade_until(version(18), |stage| *stage == UpgradeStage::Recloning);
    shop.settle();
    let pod = shop.get(Kind::Pod, "shop-db-4");
    let not_old = json!({"key": keys::TABLET, "operator": "NotIn", "values": ["shop-db-0", "shop-db-1", "shop-db-2"]});
    for rule in [
        "affinity/podAntiAffinity/preferredDuringSchedulingIgnoredDuringExecution/0/podAffinityTerm",
        "topologySpreadConstraints/0",
        "topologySpreadConstraints/1",
    ] {
        assert!(pod.list(&format!("/spec/{rule}/labelSelector/matchExpressions")).contains(&not_old), "{rule}");
    }
}

#[test]
fn an_image_that_could_not_open_the_data_is_refused_while_every_tablet_runs_on() {
    for (engine, from, to, advice) in [
        ("etcd", "quay.io/coreos/etcd:v3.5.19", "quay.io/coreos/etcd:v3.6.4", "3.5.26"),
        ("etcd", "registry.k8s.io/etcd:3.4.23-0", "registry.k8s.io/etcd:3.6.4-0", "3.5.26"),
        ("valkey", "redis:7.4-alpine", "valkey/valkey:8", "Redis 7.4 or later"),
        ("valkey", "redis:8", "valkey/valkey", "Redis 7.4 or later"),
    ] {
        let mut shop = Shop::new(json!({"engine": engine, "image": from}), json!({}));
        shop.apply(json!({"engine": engine, "image": to}), json!({}));
        shop.see_through();
        shop.says("Stalled", &["image", advice]);
        assert_eq!(shop.images(), [from; 3]);
    }
}

#[test]
fn etcd_reaches_the_next_minor_version_through_the_one_that_the_refusal_names() {
    let etcd = |version| json!({"engine": "etcd", "image": format!("etcd:v{version}")});
    let mut shop = Shop::new(etcd("3.5.19"), json!({}));
    for version in ["3.6.4", "3.5.26", "3.6.4"] {
        shop.apply(etcd(version), json!({}));
        shop.see_through();
    }
    shop.says("Ready", &["True"]);
    assert_eq!(shop.images(), ["etcd:v3.6.4"; 3]);
}

#[test]
fn tablets_that_share_a_node_get_a_warning_once_another_node_could_take_one() {
    let mut shop = Shop::new(json!({"replicas": 2}), json!({}));
    shop.place("shop-db-0", "a");
    shop.place("shop-db-1", "a");
    shop.set_node("b", "False");
    shop.settle();
    assert!(!shop.condition("Warning").contains("SharedNode"));
    shop.set_node("b", "True");
    shop.settle();
    shop.says("Warning", &["SharedNode", "shop-db-0 and shop-db-1 are on node a", "--move-replicas"]);
}
