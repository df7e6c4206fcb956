//! Major upgrades, as far as the operator decides.

use super::*;
use crate::{
    api::{
        keys,
        upgrade::{Conversion, Stage},
    },
    observe::{Pod, View},
    plan::preview::preview,
};

const UNDERSTUDY: &str = "shop-db-3";

fn version(major: u32) -> Value {
    json!({"image": format!("postgres:{major}"), "majorVersion": major, "storage": {"whenRetired": "Delete"}})
}

impl Shop {
    fn images(&self) -> Vec<&str> {
        self.store.of_kind(Kind::Pod).filter_map(|pod| Pod::of(pod).engine_image()).collect()
    }

    fn upgrade_until(&mut self, group: Value, is_there: fn(&Stage) -> bool) {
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

    fn fail_conversion(&mut self) {
        let conversion = Conversion { term: self.record().term, result: Err("no such library".into()) };
        self.report(UNDERSTUDY, |report| report.vitals.conversion = Some(Box::new(conversion)));
    }
}

#[test]
fn an_upgrade_keeps_the_old_volumes_until_the_new_version_is_healthy_and_runs_no_job_again() {
    let mut shop = Shop::new(version(17), json!({"jobs": [{"name": "seed", "template": pod()}]}));
    let (data_set, jobs) = (shop.record().data_set(), shop.store.of_kind(Kind::Job).count());
    shop.upgrade_until(version(18), |stage| *stage == Stage::Regrowing);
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
fn a_failure_in_the_rehearsal_or_halfway_leaves_the_old_version_serving_until_a_retry() {
    let stages: [fn(&Stage) -> bool; 2] = [|it| *it == Stage::Rehearsing, |it| matches!(it, Stage::Converting { .. })];
    for stage in stages {
        let mut shop = Shop::new(version(17), json!({}));
        shop.upgrade_until(version(18), stage);
        shop.fail_conversion();
        shop.see_through();
        shop.says("Stalled", &["UpgradeFailed", "no such library"]);
        shop.says("Writable", &["True"]);
        assert_eq!(shop.images(), ["postgres:17"; 3]);
        assert!(shop.store.get(Kind::PersistentVolumeClaim, UNDERSTUDY).is_none());

        shop.annotate(Kind::Cluster, "shop", keys::RETRY, "now");
        shop.see_through();
        assert_eq!(shop.images(), ["postgres:18"; 3]);
    }
}

#[test]
fn a_revert_during_the_conversion_has_the_old_tablets_elect_a_leader() {
    let mut shop = Shop::new(version(17), json!({}));
    shop.upgrade_until(version(18), |stage| matches!(stage, Stage::Converting { .. }));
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
    assert_eq!(shop.images().iter().filter(|image| **image == "postgres:18").count(), 1);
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
    assert!(mistake.contains("set majorVersion to 18 as well") && !mistake.contains("restart"), "{mistake}");
}
