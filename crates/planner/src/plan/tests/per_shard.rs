//! Jobs that run on each shard.

use api::keys;

use super::*;
use crate::observe::{Job, View};

fn migration(fields: Value) -> Value {
    let mut job = json!({"name": "migrate", "perShard": "db", "template": pod()});
    merge(&mut job, &fields);
    json!({"jobs": [job]})
}

fn shard_of(job: &Object) -> &str {
    let mut variables = job.list("/spec/template/spec/containers/0/env").iter();
    text(&variables.find(|variable| variable["name"] == "SHARDWRIGHT_SHARD").unwrap()["value"])
}

impl Shop {
    /// The shard of each Job that was ever made, in order of name.
    fn runs(&self) -> Vec<&str> {
        let mut shards: Vec<&str> = self.store.of_kind(Kind::Job).map(shard_of).collect();
        shards.sort();
        shards
    }

    fn add_job(&mut self, rest: Value) {
        self.store.patch(Kind::Cluster.key("shop"), &json!({"spec": rest}));
        self.plan();
    }

    fn fail_on(&mut self, shard: &str, outputs: &[&str]) {
        let job = self.store.of_kind(Kind::Job).find(|job| shard_of(job) == shard).unwrap().clone();
        for (index, output) in outputs.iter().enumerate() {
            let exit = json!({"exitCode": 1, "message": output, "finishedAt": format!("1970-01-01T00:00:0{index}Z")});
            let container = json!({"name": "main", "state": {"terminated": exit}});
            let mut pod = json!({"metadata": job.at("/spec/template/metadata"), "status": {"phase": "Failed", "containerStatuses": [container]}});
            pod["metadata"]["labels"]["batch.kubernetes.io/job-name"] = job.name().into();
            self.store.patch(Kind::Pod.key(format!("{}-{}", job.name(), 9 - index)), &pod);
        }
        self.store.patch(job.key(), &json!({"status": {"conditions": [{"type": "Failed", "status": "True"}]}}));
    }
}

#[test]
fn each_shard_gets_a_run_with_its_own_secrets_and_so_does_one_that_comes_later() {
    let mut shop = Shop::new(json!({"shards": 2}), migration(json!({})));
    assert_eq!(shop.runs(), ["shop-db-80-x", "shop-db-x-80"]);
    for job in shop.store.of_kind(Kind::Job) {
        assert!(Job::of(job).secrets().iter().all(|secret| secret.starts_with(shard_of(job))));
    }
    shop.apply(json!({"keyRanges": ["-80", "80-c0", "c0-"]}), migration(json!({})));
    assert_eq!(shop.runs(), ["shop-db-80-c0", "shop-db-80-x", "shop-db-c0-x", "shop-db-x-80"]);
    assert_eq!(shop.condition("Warning"), "");
}

#[test]
fn a_failure_names_the_shards_that_are_done_and_both_errors_and_a_retry_spares_those_shards() {
    let mut shop = Shop::new(json!({"shards": 2}), json!({}));
    shop.add_job(migration(json!({})));
    shop.fail_on("shop-db-80-x", &["disk on fire", "table exists", "table exists"]);
    shop.settle();
    let errors = "exit code 1: table exists; its first try ended with exit code 1: disk on fire";
    shop.says("Stalled", &["True JobFailed", "done on 1 of 2 shards (shop-db-x-80); on shop-db-80-x", errors]);

    shop.annotate(Kind::Cluster, "shop", keys::RETRY, "again");
    shop.settle();
    shop.says("Ready", &["True"]);
    assert_eq!(shop.runs(), ["shop-db-80-x", "shop-db-80-x", "shop-db-x-80"]);
}

#[test]
fn a_bad_migration_stops_at_max_shards() {
    let mut shop = Shop::new(json!({"shards": 4}), json!({"update": {"maxShards": 1}}));
    shop.add_job(migration(json!({})));
    shop.fail_on("shop-db-x-40", &[]);
    shop.settle();
    assert_eq!(shop.runs(), ["shop-db-x-40"]);
}

#[test]
fn a_splits_children_have_their_parents_run_and_the_next_version_runs_on_each() {
    let group = |shards| json!({"shards": shards, "sharding": {"column": "tenant"}});
    let mut shop = Shop::new(group(1), migration(json!({"run": "OnChange"})));
    shop.apply(group(2), migration(json!({"run": "OnChange"})));
    shop.see_through();
    assert_eq!(shop.runs(), [SHARD]);
    shop.apply(group(2), migration(json!({"run": "OnChange", "version": "2"})));
    assert_eq!(shop.runs(), [SHARD, "shop-db-80-x", "shop-db-x-80"]);
}

#[test]
fn a_user_gets_each_shards_address_for_as_long_as_a_job_needs_it() {
    let group = json!({"shards": 2, "users": [{"name": "web"}]});
    let mut shop = Shop::new(group.clone(), migration(json!({"connectAs": {"db": "web"}})));
    for job in shop.store.of_kind(Kind::Job) {
        let secrets = Job::of(job).secrets();
        let uri = shop.get(Kind::Secret, secrets[0]).secret("uri").unwrap();
        assert!(secrets.iter().all(|other| *other == secrets[0]), "{secrets:?}");
        assert!(uri.starts_with("postgresql://web:") && uri.contains(&format!("@{}-leader", shard_of(job))));
    }
    shop.apply(group, json!({}));
    assert!(shop.store.of_kind(Kind::Secret).all(|secret| !secret.name().contains(".job-")));
}

#[test]
fn a_group_that_does_not_exist_is_named() {
    Shop::new(json!({}), migration(json!({"perShard": "bd"})))
        .says("Stalled", &["spec.jobs[0].perShard", "choose from: db"]);
}

#[test]
fn per_shard_waits_for_the_update_that_brings_it() {
    let job = |per_shard: Value| {
        let mut rest = migration(json!({"run": "OnChange", "perShard": per_shard}));
        rest["update"] = json!({"policy": "Manual"});
        rest
    };
    let mut shop = Shop::new(json!({"shards": 2}), job(Value::Null));
    shop.apply(json!({"shards": 2}), job("db".into()));
    shop.says("Ready", &["UpdateHeld"]);
    assert_eq!(shop.store.of_kind(Kind::Job).count(), 1);
}
