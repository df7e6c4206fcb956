//! Backups are taken when due, and a Restore does things in order or not at all.

mod restores;

use api::keys;
use protocol::backup::RequestResult;
use protocol::{Cause, Problem};

use super::*;
use crate::plan::preview::preview;

const MOMENT: &str = "1970-01-01T00:00:00Z";

/// `web` depends on `api`, which depends on the job `seed` and so on the data. `other` depends on nothing.
fn spec(policy: Value) -> Value {
    let mut backup = json!({"url": "s3://backups", "schedule": "0 * * * *"});
    merge(&mut backup, &policy);
    let pool = |name: &str, on: &[&str]| json!({"name": name, "dependsOn": on, "template": pod()});
    let exec = [pool("api", &["seed"]), pool("web", &["api"]), pool("other", &[])];
    json!({"backup": backup, "exec": exec, "jobs": [{"name": "seed", "template": pod()}]})
}

fn backed_up() -> Shop {
    Shop::new(json!({}), spec(json!({})))
}

fn request(kind: Kind, name: &str, mut spec: Value) -> Object {
    spec["cluster"] = "shop".into();
    Object { kind, body: json!({"metadata": {"name": name}, "spec": spec}) }
}

impl Shop {
    fn ask(&mut self, kind: Kind, name: &str, spec: Value) {
        self.store.patch(kind.key(name), &request(kind, name, spec).body);
    }

    /// A request's status as `phase reason: message`.
    #[track_caller]
    fn ended(&self, kind: Kind, name: &str, words: &str) {
        let status = self.get(kind, name).at("/status");
        let said = format!("{} {}: {}", text(&status["phase"]), text(&status["reason"]), text(&status["message"]));
        assert!(said.contains(words), "{said}");
    }

    /// Stops before the agents have answered the plan that makes `holds` true.
    #[track_caller]
    fn until(&mut self, holds: impl Fn(&Self) -> bool) {
        for _ in 0..100 {
            self.plan();
            if holds(self) {
                return;
            }
            ideal::respond(&mut self.store);
        }
        unreachable!("it never happens");
    }

    fn answer(&mut self, tablet: &str, order: &impl serde::Serialize, failure: Problem) {
        let answer = RequestResult { order: protocol::digest(order), result: Err(failure), time: None };
        self.report(tablet, |report| report.status.backups.answer = Some(answer));
    }

    fn pod_uids(&self) -> Vec<String> {
        self.store.of_kind(Kind::Pod).map(|pod| pod.uid().into()).collect()
    }

    fn tablets(&self) -> Vec<String> {
        self.record().tablets.into_keys().collect()
    }

    fn retired_claims(&self) -> Vec<&str> {
        let claims = self.store.of_kind(Kind::PersistentVolumeClaim);
        claims.filter(|claim| claim.annotation(keys::RETIRED).is_some()).map(Object::name).collect()
    }
}

#[test]
fn the_first_backup_is_taken_at_once_on_a_follower_and_later_ones_by_the_schedule() {
    let mut shop = Shop::new(json!({}), json!({}));
    let (pods, manifest) = (shop.pod_uids(), Shop::manifest(json!({}), json!({"backup": spec(json!({}))["backup"]})));
    shop.store.patch(manifest.key(), &manifest.body);
    shop.until(|shop| shop.record().backups.take.is_some());
    assert_ne!(Some(&*shop.record().backups.take.unwrap().tablet), shop.record().leader());
    shop.says("Ready", &["False FirstBackup"]);
    shop.settle();
    shop.says("Ready", &["True"]);
    assert_eq!(shop.pod_uids(), pods, "adding backups restarts nothing");

    for (seconds, taken) in [(3599, 1), (1, 2), (5 * 3600, 3), (3600, 4), (3600, 5)] {
        shop.wait(seconds);
        shop.settle();
        assert_eq!(shop.record().backups.ended, taken, "hours that were missed make one backup");
    }
    assert_eq!(shop.store.of_kind(Kind::Backup).count(), 3);
}

#[test]
fn a_backup_that_fails_is_tried_on_each_tablet_and_again_later_and_never_hidden() {
    let mut shop = backed_up();
    shop.ask(Kind::Backup, "now", json!({}));
    let mut tried = Vec::new();
    for _ in 0..3 {
        shop.until(|shop| shop.record().backups.take.is_some());
        let order = shop.record().backups.take.unwrap();
        shop.answer(&order.tablet, &order, Cause::StoreRefused.because("no such bucket"));
        tried.push(order.tablet);
    }
    assert_eq!(tried, ["shop-db-1", "shop-db-2", "shop-db-0"]);
    shop.settle();
    shop.ended(Kind::Backup, "now", "Failed StoreRefused");
    shop.says("Ready", &["False StoreRefused", "shop-db: no such bucket"]);
    shop.says("Writable", &["True"]);

    shop.wait(60);
    shop.settle();
    shop.says("Ready", &["True"]);
}

#[test]
fn a_verified_backup_leaves_no_scratch_shard_behind_and_one_that_does_not_restore_is_named() {
    let mut shop = backed_up();
    shop.ask(Kind::Backup, "good", json!({"verify": true}));
    shop.settle();
    shop.ended(Kind::Backup, "good", "Succeeded Verified");
    assert_eq!(shop.store.of_kind(Kind::Shard).count(), 1);

    shop.ask(Kind::Backup, "bad", json!({"verify": true}));
    let bootstrap_member = |shop: &Shop| {
        let scratch = shop.store.of_kind(Kind::Shard).find(|shard| shard.name() != SHARD)?;
        let is_at_work = scratch.condition("Ready")?["reason"] == "Restoring";
        is_at_work.then(|| format!("{}-0", scratch.name()))
    };
    shop.until(|shop| bootstrap_member(shop).is_some());
    let damage = Cause::BackupDamaged.because("a part is missing");
    shop.report(&bootstrap_member(&shop).unwrap(), |report| report.status.backups.restore_failure = Some(damage));
    shop.settle();
    shop.says("BackedUp", &["False VerificationFailed", "a part is missing"]);
    assert_eq!(shop.get(Kind::Cluster, "shop").at("/status/backup/verificationFailed"), true);
}

#[test]
fn a_restore_stops_dependents_in_reverse_and_starts_them_when_the_data_is_back() {
    let mut shop = backed_up();
    let steps = preview(&mut shop.store, &[request(Kind::Restore, "back", json!({"time": MOMENT}))]).steps;
    let mut steps: Vec<String> = steps.iter().map(|step| format!("{} {}", step.action, step.object)).collect();
    steps.retain(|step| !step.starts_with("retire volume") && !step.starts_with("take backup"));
    let expected = [
        "add tablet shop-db-3",
        "check store shop-db",
        "stop pods shop-web",
        "stop pods shop-api",
        "stop tablet shop-db-0",
        "stop tablet shop-db-1",
        "stop tablet shop-db-2",
        "add tablet shop-db-4",
        "add tablet shop-db-5",
        "restore data shop-db",
        "start pods shop-api",
        "start pods shop-web",
    ];
    assert_eq!(steps, expected);
    shop.says("Ready", &["True"]);
}

#[test]
fn a_restore_that_one_shard_cannot_serve_stops_nothing_anywhere() {
    let mut shop = Shop::new(json!({"shards": 2}), spec(json!({})));
    let pods = shop.pod_uids();
    shop.ask(Kind::Restore, "back", json!({"time": MOMENT}));
    shop.plan();
    let record = shop.get(Kind::ConfigMap, "shop-db-x-80.shard-record");
    let check = serde_json::from_str::<ShardRecord>(text(&record.body["data"][RECORD_KEY])).unwrap().backups.check;
    let check = check.unwrap();
    shop.answer(&check.tablet, &check, Cause::OutsideWindow.because("too early"));
    shop.settle();
    shop.ended(Kind::Restore, "back", "Failed OutsideWindow: shop-db-x-80: too early; nothing was changed");
    assert_eq!(shop.pod_uids(), pods);
    assert!(shop.store.of_kind(Kind::Restore).all(|request| request.at("/status/phase") == "Failed"));
}

#[test]
fn a_restore_can_be_undone_and_does_not_run_again_when_it_is_created_again() {
    let mut shop = backed_up();
    let (before, first_branch) = (shop.record().identity, shop.record().backups.branch.unwrap().name);
    shop.ask(Kind::Restore, "back", json!({"time": MOMENT}));
    shop.settle();
    assert_eq!(shop.retired_claims(), ["shop-db-0", "shop-db-1", "shop-db-2"]);
    let second_branch = shop.record().backups.branch.unwrap().name;

    shop.ask(Kind::Restore, "wrong", json!({"undo": "another"}));
    shop.settle();
    shop.ended(Kind::Restore, "wrong", "Failed CannotUndo");
    shop.ask(Kind::Restore, "undo", json!({"undo": "back"}));
    shop.settle();
    shop.ended(Kind::Restore, "undo", "Succeeded Restored");
    assert_eq!((shop.record().identity, shop.retired_claims()), (before, vec!["shop-db-3", "shop-db-4", "shop-db-5"]));
    let branch = shop.record().backups.branch.unwrap();
    assert_eq!((branch.parent, branch.supersedes), (Some(first_branch), vec![second_branch]));

    let pods = shop.pod_uids();
    shop.store.remove(&Kind::Restore.key("back"));
    shop.ask(Kind::Restore, "back", json!({"time": MOMENT}));
    shop.settle();
    shop.ended(Kind::Restore, "back", "Succeeded AlreadyRestored");
    assert_eq!(shop.pod_uids(), pods);
}

#[test]
fn a_restore_that_fails_half_way_is_never_ready_and_can_be_undone() {
    let mut shop = backed_up();
    shop.ask(Kind::Restore, "back", json!({"time": MOMENT}));
    shop.until(|shop| {
        shop.record().leadership == protocol::Leadership::Bootstrapping { bootstrap_member: Some("shop-db-3".into()) }
    });
    let failure = Cause::VolumeTooSmall.because("the volume filled up");
    shop.report("shop-db-3", |report| report.status.backups.restore_failure = Some(failure));
    shop.ended(Kind::Restore, "back", "Failed VolumeTooSmall");
    shop.says("Ready", &["False VolumeTooSmall"]);
    assert_eq!(shop.get(Kind::StatefulSet, "shop-api").count("/spec/replicas"), 0);

    shop.ask(Kind::Restore, "undo", json!({"undo": "back"}));
    shop.plan();
    shop.settle();
    assert_eq!(shop.tablets(), ["shop-db-0", "shop-db-1", "shop-db-2"]);
    shop.says("Ready", &["True"]);
}

#[test]
fn a_job_runs_again_only_if_the_restored_data_has_not_seen_it() {
    for (has_seen, runs) in [(true, 1), (false, 2)] {
        let mut shop = backed_up();
        assert_eq!(shop.record().backups.completed["seed"], "once");
        shop.ask(Kind::Restore, "back", json!({"time": MOMENT}));
        shop.until(|shop| {
            shop.record().leadership
                == protocol::Leadership::Bootstrapping { bootstrap_member: Some("shop-db-3".into()) }
        });
        ideal::respond(&mut shop.store);
        shop.report("shop-db-3", |report| {
            report.status.backups.restored.as_mut().unwrap().completed.retain(|_, _| has_seen)
        });
        shop.settle();
        shop.says("Ready", &["True"]);
        assert_eq!(shop.store.of_kind(Kind::Job).count(), runs);
    }
}

#[test]
fn a_restore_and_its_undoing_happen_once_wherever_the_operator_dies() {
    for pattern in 0..4 {
        let mut shop = backed_up();
        // How many writes of each plan are made. The patterns are out of step with one another.
        let mut lives = [1, 2, 3, 1, 4, 2, usize::MAX].into_iter().cycle().skip(pattern * 2);
        let stages = [("back", json!({"time": MOMENT}), "shop-db-3"), ("undo", json!({"undo": "back"}), "shop-db-0")];
        for (name, spec, first_tablet) in stages {
            shop.ask(Kind::Restore, name, spec);
            for _ in 0..500 {
                for subject in [Kind::Cluster.key("shop"), Kind::Shard.key(SHARD)] {
                    let plan = shop.store.plan(&subject);
                    plan.writes().take(lives.next().unwrap()).for_each(|step| _ = shop.store.execute(step));
                }
                ideal::respond(&mut shop.store);
                if shop.get(Kind::Restore, name).text("/status/finishedAt").is_some() {
                    break;
                }
            }
            shop.ended(Kind::Restore, name, "Succeeded Restored");
            shop.settle();
            shop.says("Ready", &["True"]);
            assert_eq!(shop.tablets()[0], first_tablet, "in pattern {pattern}");
        }
        assert_eq!(shop.store.of_kind(Kind::Job).count(), 1, "in pattern {pattern}");
    }
}

#[test]
fn generated_secrets_are_stored_only_if_encrypted_and_nothing_starts_before_they_are_back() {
    let with = |policy| {
        let mut spec = spec(policy);
        spec["secrets"] = json!([{"name": "signing", "keys": [{"name": "key"}]}]);
        spec
    };
    let plain = Shop::new(json!({}), with(json!({})));
    plain.says("Warning", &["True SecretsNotBackedUp", "shop-signing", "encryptionSecret"]);
    assert!(plain.store.get(Kind::Secret, "shop.secret-backup").is_none());

    let (mut shop, manifest) = (Shop::empty(), Shop::manifest(json!({}), with(json!({"encryptionSecret": "key"}))));
    shop.store.patch(manifest.key(), &manifest.body);
    shop.plan();
    assert_eq!(shop.store.of_kind(Kind::Shard).chain(shop.store.of_kind(Kind::StatefulSet)).count(), 0);
    assert!(shop.store.get(Kind::Secret, "shop-signing").is_none());
    shop.settle();
    shop.says("Ready", &["True"]);
    let stored = shop.get(Kind::Secret, "shop.secret-backup").secret("current").unwrap();
    assert!(["signing", "shop-db-admin", "shop-db-credentials"].iter().all(|name| stored.contains(name)), "{stored}");
}

#[test]
fn shards_from_a_later_split_are_not_looked_for_among_the_originals_backups() {
    let clone = json!({"restoreFrom": {"cluster": "orders", "url": "s3://backups"}});
    let mut shop = Shop::new(json!({}), clone.clone());
    assert_eq!(shop.get(Kind::Shard, SHARD).text("/spec/restoreFrom/shard"), Some("orders-db"));
    shop.apply(json!({"shards": 2}), clone);
    assert!(shop.get(Kind::Shard, "shop-db-x-80").at("/spec/restoreFrom").is_null());
}

#[test]
fn a_shard_that_resharding_adds_never_recovers_what_an_earlier_one_of_its_name_left() {
    let (mut shop, manifest) = (backed_up(), Shop::manifest(json!({"shards": 2}), spec(json!({}))));
    shop.store.patch(manifest.key(), &manifest.body);
    let backup_config = |shop: &Shop| {
        let record = &shop.get(Kind::ConfigMap, "shop-db-x-80.shard-record").body["data"][RECORD_KEY];
        serde_json::from_str::<ShardRecord>(text(record)).unwrap().backups
    };
    shop.plan();
    assert_eq!(backup_config(&shop).origin, None);
    shop.settle();
    assert!(backup_config(&shop).branch.unwrap().starts_over);
}

#[test]
fn a_choice_between_rivals_that_stays_in_the_manifest_has_no_say_in_a_later_recovery() {
    let mut spec = spec(json!({}));
    spec["restoreFrom"] = json!({"cluster": "shop", "branches": ["chosen-once"]});
    let (mut shop, manifest) = (Shop::empty(), Shop::manifest(json!({}), spec));
    shop.store.patch(manifest.key(), &manifest.body);
    shop.plan();
    let origin = shop.record().backups.origin.unwrap();
    assert_eq!(
        (origin.requested.unwrap().branches, origin.recovery.unwrap().branches),
        (vec!["chosen-once".into()], vec![])
    );
}
