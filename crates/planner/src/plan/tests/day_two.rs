//! Stopping, update windows, and volumes that grow.

use super::*;
use crate::plan::preview::preview;

fn with_workers(mut rest: Value) -> Value {
    let master =
        json!({"engine": "etcd", "image": "e", "replicas": 1, "storage": {"size": "1Gi"}, "minReadySeconds": 0});
    let web = json!({"name": "web", "template": pod(), "dependsOn": ["db"]});
    merge(&mut rest, &json!({"master": master, "exec": [web], "jobs": [{"name": "seed", "template": pod()}]}));
    rest
}

impl Shop {
    pub(super) fn steps_of(&mut self, group: Value, rest: Value) -> Vec<String> {
        let preview = preview(&mut self.store, &[Self::manifest(group, rest)]);
        preview.steps.iter().map(|step| format!("{} {}", step.action, step.object)).collect()
    }

    fn volume_sizes(&self) -> Vec<&str> {
        let claims = self.store.of_kind(Kind::PersistentVolumeClaim);
        claims.map(|claim| text(claim.at("/spec/resources/requests/storage"))).collect()
    }

    fn image_of(&self, tablet: &str) -> &str {
        text(self.get(Kind::Pod, tablet).at("/spec/containers/0/image"))
    }
}

#[test]
fn a_stop_goes_against_the_order_of_starting_and_a_start_reruns_nothing() {
    let mut shop = Shop::new(json!({}), with_workers(json!({})));
    let (volumes, data) = (shop.volume_sizes().len(), shop.record().data_set());
    let stops = ["pods shop-web", "tablet shop-db-0", "tablet shop-db-1", "tablet shop-db-2", "tablet shop-master-0"];
    assert_eq!(shop.steps_of(json!({}), with_workers(json!({"stopped": true}))), stops.map(|it| format!("stop {it}")));
    shop.says("Ready", &["False Stopped"]);
    assert_eq!((shop.store.of_kind(Kind::Pod).count(), shop.volume_sizes().len()), (0, volumes));

    let starts = ["tablet shop-master-0", "tablet shop-db-0", "tablet shop-db-1", "tablet shop-db-2", "pods shop-web"];
    assert_eq!(shop.steps_of(json!({}), with_workers(json!({}))), starts.map(|it| format!("start {it}")));
    shop.says("Ready", &["True"]);
    assert_eq!(shop.record().data_set(), data);
    assert!(shop.get(Kind::Shard, SHARD).at("/status/lastFailover").is_null());
}

#[test]
fn a_change_that_is_made_while_stopped_waits_for_the_start_and_for_its_hooks() {
    let rest =
        |stopped| json!({"stopped": stopped, "jobs": [{"name": "safe", "run": "BeforeUpdate", "template": pod()}]});
    let mut shop = Shop::new(json!({}), rest(false));
    shop.apply(json!({}), rest(true));
    shop.apply(json!({"image": "b"}), rest(true));
    shop.wait(86400);
    let steps = shop.steps_of(json!({"image": "b"}), rest(false));
    assert_eq!(steps[2..5], ["start tablet shop-db-2", "run job safe", "restart tablet shop-db-1"]);
}

#[test]
fn a_cluster_that_is_created_stopped_starts_nothing() {
    let shop = Shop::new(json!({}), with_workers(json!({"stopped": true})));
    shop.says("Ready", &["False Stopped"]);
    assert_eq!(shop.store.of_kind(Kind::Pod).count(), 0);
}

#[test]
fn a_stop_in_the_midst_of_a_split_stops_the_children_too_and_the_split_ends_after_the_start() {
    let group = |shards| json!({"shards": shards, "sharding": {"column": "tenant"}});
    let mut shop = Shop::new(group(1), json!({}));
    shop.apply(group(2), json!({"update": {"policy": "Manual"}}));
    shop.apply(group(2), json!({"update": {"policy": "Manual"}, "stopped": true}));
    shop.says("Ready", &["False Stopped"]);
    assert_eq!((shop.store.of_kind(Kind::Shard).count(), shop.store.of_kind(Kind::Pod).count()), (3, 0));
    shop.apply(group(2), json!({}));
    shop.see_through();
    shop.says("Ready", &["True"]);
    assert_eq!(shop.store.of_kind(Kind::Shard).count(), 2);
}

/// The tests begin on a Thursday, 1 January 1970.
fn on_sundays() -> Value {
    json!({"update": {"window": {"schedule": "0 2 * * sun", "duration": "4h"}}})
}

#[test]
fn a_restart_waits_for_the_window_and_says_what_will_change_while_scaling_goes_ahead() {
    let mut shop = Shop::new(json!({}), on_sundays());
    shop.apply(json!({"image": "b", "replicas": 4}), on_sundays());
    shop.says("Ready", &["WaitingForWindow", "db (image: a -> b)", "1970-01-04T02:00:00Z"]);
    assert_eq!(shop.image_of("shop-db-3"), "a");
    shop.wait(3 * 86400 + 7100);
    shop.says("Ready", &["WaitingForWindow"]);
    shop.wait(100);
    shop.see_through();
    assert_eq!(shop.image_of("shop-db-0"), "b");
}

#[test]
fn a_slow_start_is_no_reason_to_leave_the_window_and_workers_do_not_wait_for_a_held_migration() {
    let rest = |stopped: bool, job: &str| {
        let mut rest = json!({"stopped": stopped, "jobs": [{"name": job, "template": pod(), "dependsOn": ["db"]}]});
        rest["exec"] = json!([{"name": "web", "template": pod(), "dependsOn": [job]}]);
        rest["exec"][0]["template"]["spec"]["containers"][0]["image"] = job.into();
        merge(&mut rest, &on_sundays());
        rest
    };
    let mut shop = Shop::new(json!({}), rest(false, "first"));
    shop.apply(json!({"image": "b"}), rest(true, "second"));
    shop.wait(3600);
    shop.store.edit(Kind::Cluster.key("shop"), |body| body["spec"]["stopped"] = false.into());
    shop.plan();
    shop.wait(120);
    shop.see_through();
    shop.says("Ready", &["WaitingForWindow"]);
    assert_eq!(shop.image_of("shop-db-0"), "a");
    assert_eq!(shop.get(Kind::StatefulSet, "shop-web").count("/spec/replicas"), 1);
}

#[test]
fn a_stop_in_the_midst_of_a_rollout_keeps_the_other_shards_queued() {
    let (group, rest) = (|image| json!({"shards": 4, "image": image}), json!({"update": {"maxShards": 1}}));
    let mut shop = Shop::new(group("a"), rest.clone());
    shop.store.edit(Kind::Cluster.key("shop"), |body| body["spec"]["tablets"][0]["image"] = "b".into());
    (0..3).for_each(|_| shop.plan());
    shop.apply(group("b"), json!({"update": {"maxShards": 1}, "stopped": true}));
    let changed =
        |shop: &Shop| shop.store.of_kind(Kind::Shard).filter(|it| it.text("/spec/image") == Some("b")).count();
    assert_eq!(changed(&shop), 1);
    shop.apply(group("b"), rest);
    shop.see_through();
    assert_eq!(changed(&shop), 4);
}

#[test]
fn a_repair_does_not_wait_for_the_window() {
    let mut shop = Shop::new(json!({}), on_sundays());
    shop.report("shop-db-1", |report| report.rejected = Some("no such setting".into()));
    shop.store.edit(Kind::Cluster.key("shop"), |body| body["spec"]["tablets"][0]["image"] = "b".into());
    shop.plan();
    shop.see_through();
    assert_eq!(shop.image_of("shop-db-1"), "b");
}

#[test]
fn a_preview_shows_the_wait_for_the_window_and_the_steps_after_it() {
    let mut shop = Shop::new(json!({"sharding": {"column": "tenant"}}), on_sundays());
    let steps = shop.steps_of(json!({"sharding": {"column": "tenant"}, "shards": 2}), on_sundays());
    assert!(steps.windows(2).any(|pair| pair == ["wait for window shop", "cut over shop-db"]), "{steps:?}");
}

#[test]
fn a_bad_window_is_named() {
    let shop = Shop::new(json!({}), json!({"update": {"window": {"schedule": "Sunday", "duration": "4h"}}}));
    shop.says("Stalled", &["spec.update.window.schedule", "crontab"]);
}

#[test]
fn a_pool_grows_once_for_each_size_that_fills_up_to_its_limit_and_a_new_tablet_starts_large() {
    let storage = json!({"size": "10Gi", "growTo": "20Gi"});
    let mut shop = Shop::new(json!({"storage": storage}), json!({}));
    shop.report("shop-db-1", |report| report.status.outgrown = Some(10 << 30));
    shop.wait(600);
    assert_eq!(shop.volume_sizes(), ["15Gi"; 3]);
    shop.apply(json!({"storage": storage, "replicas": 4}), json!({}));
    shop.says("Ready", &["True"]);
    assert_eq!(shop.volume_sizes(), ["15Gi"; 4]);
    shop.report("shop-db-0", |report| report.status.outgrown = Some(15 << 30));
    assert_eq!(shop.volume_sizes(), ["20Gi"; 4]);
}

#[test]
fn a_splits_children_start_with_volumes_as_large_as_their_parents_have_grown() {
    let group = |shards| json!({"shards": shards, "sharding": {"column": "tenant"}, "storage": {"growTo": "9Gi"}});
    let mut shop = Shop::new(group(1), json!({}));
    shop.report("shop-db-1", |report| report.status.outgrown = Some(1 << 30));
    shop.apply(group(2), json!({}));
    assert_eq!(shop.volume_sizes(), ["2Gi"; 9]);
}
