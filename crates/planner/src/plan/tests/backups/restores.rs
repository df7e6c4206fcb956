//! Restores after a split or an upgrade, of one group, of other ranges, and with a node that dies.

use protocol::backup::{BackupReport, RestoreCheck};
use protocol::{KeyRange, Leadership, SplitStage};

use super::*;

fn policy() -> Value {
    json!({"backup": {"url": "s3://backups"}})
}

fn sharded(shards: u32) -> Value {
    json!({"shards": shards, "sharding": {"column": "tenant"}})
}

impl Shop {
    fn shard_record(&self, shard: &str) -> ShardRecord {
        let map = self.get(Kind::ConfigMap, &format!("{shard}.shard-record"));
        serde_json::from_str(text(&map.body["data"][RECORD_KEY])).unwrap()
    }

    /// Answers the check that a shard has ordered.
    fn refuse_check(&mut self, shard: &str, failure: Problem) -> RestoreCheck {
        let check = self.shard_record(shard).backups.check.unwrap();
        self.answer(&check.tablet, &check, failure);
        check
    }

    /// Goes on until a new tablet has been told to restore, and has yet to answer. Returns its name.
    fn begin_restore(&mut self) -> String {
        self.ask(Kind::Restore, "back", json!({"time": MOMENT}));
        self.until(|shop| shop.bootstrap_member().is_some());
        self.bootstrap_member().unwrap()
    }

    fn bootstrap_member(&self) -> Option<String> {
        let Leadership::Bootstrapping { bootstrap_member } = self.record().leadership else { return None };
        bootstrap_member
    }

    /// Its pod stays, and its agent says nothing more.
    fn power_off_node_of(&mut self, tablet: &str) {
        let unready = json!({"conditions": [{"type": "Ready", "status": "False"}]});
        self.store.patch(Kind::Node.key("node-1"), &json!({"status": unready}));
        self.store.patch(Kind::Pod.key(tablet), &json!({"spec": {"nodeName": "node-1"}, "status": unready}));
        self.plan();
    }

    /// Was backed up as one shard, and is two a minute later.
    fn split_with_backups() -> Self {
        let mut shop = Self::new(sharded(1), policy());
        shop.wait(60);
        shop.apply(sharded(2), policy());
        shop.see_through();
        shop
    }

    /// Applies a manifest to an empty namespace, and goes on until `shard` has a tablet that is to make its data.
    fn begin_with(group: Value, rest: Value, shard: &str) -> Self {
        let (mut shop, manifest) = (Self::empty(), Self::manifest(group, rest));
        shop.store.patch(manifest.key(), &manifest.body);
        shop.until(|shop| {
            matches!(shop.shard_record(shard).leadership, Leadership::Bootstrapping { bootstrap_member: Some(_) })
        });
        shop
    }

    fn find_under(&mut self, tablet: &str, stored_ranges: Vec<KeyRange>) {
        let restore_failure = Some(Cause::NoBackup.because("the store has other ranges"));
        let backups = Box::new(BackupReport { restore_failure, stored_ranges, ..BackupReport::default() });
        self.report(tablet, |report| report.status.backups = backups);
    }

    fn shard_names(&self) -> Vec<&str> {
        self.store.of_kind(Kind::Shard).map(Object::name).collect()
    }
}

#[test]
fn a_backup_from_before_a_split_is_restored_by_the_name_of_its_request() {
    let mut shop = Shop::split_with_backups();
    shop.ask(Kind::Restore, "back", json!({"backup": "before-split"}));
    shop.plan();
    for child in ["shop-db-x-80", "shop-db-80-x"] {
        assert_eq!(shop.refuse_check(child, Cause::NoBackup.because("no such backup")).source.shard, child);
    }
    let origin = |shop: &Shop| shop.shard_record("shop-db-x-80").backups.origin;
    shop.until(|shop| origin(shop).is_some());
    assert_eq!(origin(&shop).unwrap().requested.unwrap().shard, SHARD);
    shop.settle();
    shop.ended(Kind::Restore, "back", "Succeeded Restored");
}

#[test]
fn a_refusal_and_a_preview_name_the_moments_from_before_a_split() {
    let mut shop = Shop::split_with_backups();
    let restore = request(Kind::Restore, "back", json!({"time": shop.store.world.now}));
    shop.store.patch(restore.key(), &restore.body);
    shop.plan();
    shop.refuse_check("shop-db-x-80", Cause::OutsideWindow.because("it is too early"));
    shop.settle();
    let earlier = "any moment from 1970-01-01T00:00:00Z to 1970-01-01T00:01:";
    shop.ended(Kind::Restore, "back", earlier);

    let steps = preview(&mut shop.store, &[request(Kind::Restore, "again", json!({"time": MOMENT}))]).steps;
    let detail = &steps.iter().find(|step| step.action == "check store").unwrap().detail;
    assert!(detail.contains(earlier), "{detail}");
}

#[test]
fn a_preview_says_that_valkey_goes_to_the_very_moment() {
    let mut shop = Shop::new(json!({"engine": "valkey"}), policy());
    let steps = preview(&mut shop.store, &[request(Kind::Restore, "back", json!({"time": MOMENT}))]).steps;
    let detail = &steps.iter().find(|step| step.action == "restore data").unwrap().detail;
    assert!(detail.starts_with(&format!("to {MOMENT}")), "{detail}");
}

#[test]
fn upgraded_data_is_kept_from_its_old_image_after_a_restore_too() {
    let version = |major: u32| json!({"image": format!("postgres:{major}"), "majorVersion": major});
    let mut shop = Shop::new(version(17), policy());
    shop.apply(version(18), policy());
    shop.see_through();
    let data_set = shop.record().data_set();
    shop.ask(Kind::Restore, "back", json!({"time": shop.store.world.now}));
    shop.see_through();
    shop.ended(Kind::Restore, "back", "Succeeded Restored");
    assert_ne!(shop.record().data_set(), data_set);

    shop.apply(json!({"image": "postgres:17"}), policy());
    shop.says("Stalled", &["majorVersion", "cannot go back"]);
}

#[test]
fn another_tablet_takes_a_restore_over_from_one_whose_node_has_died() {
    for replicas in [3, 1] {
        let mut shop = Shop::new(json!({"replicas": replicas}), policy());
        let first = shop.begin_restore();
        shop.power_off_node_of(&first);
        shop.says("Ready", &["False", &first, "node-1"]);
        shop.see_through();
        shop.ended(Kind::Restore, "back", "Succeeded Restored");
        shop.says("Writable", &["True"]);
    }
}

#[test]
fn an_undo_does_not_wait_for_the_restore_that_it_undoes() {
    let mut shop = backed_up();
    shop.begin_restore();
    shop.ask(Kind::Restore, "undo", json!({"undo": "back"}));
    // The new tablets never get any further.
    shop.plan();
    shop.plan();
    shop.ended(Kind::Restore, "back", "Failed");
    shop.settle();
    shop.ended(Kind::Restore, "undo", "Succeeded Restored");
    assert_eq!(shop.tablets(), ["shop-db-0", "shop-db-1", "shop-db-2"]);
    shop.says("Ready", &["True"]);
}

#[test]
fn undoing_a_restore_of_etcd_rebuilds_it_from_its_last_leader_which_raises_its_revision() {
    let mut shop = Shop::new(json!({"engine": "etcd"}), policy());
    let leader = shop.record().leader().unwrap().to_owned();
    shop.ask(Kind::Restore, "back", json!({"time": MOMENT}));
    shop.settle();
    shop.ask(Kind::Restore, "undo", json!({"undo": "back"}));
    shop.settle();
    shop.ended(Kind::Restore, "undo", "Succeeded Restored");
    assert_eq!(shop.record().source.map(|source| source.tablet), Some(leader));
}

#[test]
fn a_restore_of_one_group_and_its_undoing_leave_other_groups_and_their_dependents_alone() {
    let pool = |name: &str, group: &str| json!({"name": name, "dependsOn": [group], "template": pod()});
    let mut manifest = Shop::manifest(json!({}), policy());
    let db = manifest.at("/spec/tablets/0").clone();
    let mut cache = db.clone();
    cache["name"] = "cache".into();
    merge(
        &mut manifest.body["spec"],
        &json!({"tablets": [db, cache], "exec": [pool("api", "db"), pool("web", "cache")]}),
    );
    let mut shop = Shop::empty();
    shop.store.patch(manifest.key(), &manifest.body);
    shop.settle();
    let uids = |shop: &Shop| {
        ["shop-cache-0", "shop-web-0", "shop-api-0"]
            .map(|pod| shop.store.get(Kind::Pod, pod).map(|it| it.uid().to_owned()))
    };

    shop.ask(Kind::Restore, "typo", json!({"group": "bd", "time": MOMENT}));
    shop.settle();
    shop.ended(Kind::Restore, "typo", "Failed InvalidSpec: spec.group");
    for (name, spec) in [("back", json!({"group": "db", "time": MOMENT})), ("undo", json!({"undo": "back"}))] {
        let before = uids(&shop);
        shop.ask(Kind::Restore, name, spec);
        shop.see_through();
        shop.ended(Kind::Restore, name, "Succeeded Restored: 1 of 1 shards");
        let after = uids(&shop);
        assert!(after[..2] == before[..2] && after[2] != before[2]);
    }
}

#[test]
fn a_new_group_restores_the_ranges_that_the_store_has_and_then_splits() {
    let clone = json!({"restoreFrom": {"cluster": "orders", "url": "s3://backups"}});
    for (rest, source) in [(policy(), SHARD), (clone, "orders-db")] {
        let mut shop = Shop::begin_with(sharded(2), rest, "shop-db-x-80");
        shop.find_under("shop-db-x-80-0", vec![KeyRange::default()]);
        shop.plan();
        assert_eq!(shop.shard_names(), [SHARD]);
        assert_eq!(shop.record().backups.origin.unwrap().sources().last().unwrap().shard, source);

        shop.see_through();
        shop.says("Ready", &["True"]);
        assert_eq!(shop.shard_names(), ["shop-db-80-x", "shop-db-x-80"]);
        assert!(shop.record().was_split());
    }
}

#[test]
fn without_sharding_the_stored_range_serves_until_its_rows_are_moved() {
    let mut shop = Shop::begin_with(json!({"shards": 2}), policy(), "shop-db-x-80");
    shop.find_under("shop-db-x-80-0", vec![KeyRange::default()]);
    shop.see_through();
    shop.says("ShardsRetained", &["True", "such as shop-db;"]);
    let branch = |shop: &Shop| shop.shard_record("shop-db-x-80").backups.branch.unwrap();
    assert!(branch(&shop).before_cut_over);

    shop.annotate(Kind::Cluster, "shop", keys::CUT_OVER, SHARD);
    shop.apply(json!({"shards": 2, "retiredKeyRanges": ["-"]}), policy());
    assert!(branch(&shop).starts_over && !branch(&shop).before_cut_over);
}

#[test]
fn a_shard_that_starts_empty_names_the_backups_of_others_for_a_while() {
    let mut shop = Shop::begin_with(json!({}), policy(), SHARD);
    ideal::respond(&mut shop.store);
    shop.report("shop-db-0", |report| report.status.backups.other_shards = vec!["prod/shop-db".into()]);
    shop.settle();
    shop.says("Warning", &["shop-db started empty", "prod/shop-db"]);
    shop.wait(3600);
    assert_eq!(shop.condition("Warning"), "");
}

#[test]
fn a_shard_that_was_split_stays_until_the_store_has_the_end_of_its_log() {
    let (mut shop, manifest) = (Shop::new(sharded(1), policy()), Shop::manifest(sharded(2), policy()));
    let leader = shop.record().leader().unwrap().to_owned();
    shop.store.patch(manifest.key(), &manifest.body);
    shop.until(|shop| shop.record().split_stage() == Some(&SplitStage::Done));
    for _ in 0..20 {
        ideal::respond(&mut shop.store);
        shop.report(&leader, |report| {
            report.status.backups.has_unstored_log = true;
            report.status.backups.archive_failure = Some(Cause::StoreUnreachable.because("it is away"));
        });
    }
    shop.says("Writable", &["True"]);
    shop.says("Ready", &["False", "to store the end of its log: it is away"]);
    shop.store.touched.insert(Kind::Shard.key(SHARD));
    shop.see_through();
    assert_eq!(shop.shard_names(), ["shop-db-80-x", "shop-db-x-80"]);
}

#[test]
fn data_that_was_backed_up_in_the_midst_of_a_trim_is_trimmed_in_a_clone_too() {
    let child = "shop-db-x-80";
    let (mut original, manifest) = (Shop::new(sharded(1), policy()), Shop::manifest(sharded(2), policy()));
    original.store.patch(manifest.key(), &manifest.body);
    original.until(|shop| shop.record().was_split() && shop.shard_record(child).trim.is_some());
    let ShardRecord { trim, backups, .. } = original.shard_record(child);
    original.see_through();
    assert_eq!(original.shard_record(child).backups.completed, [].into());

    let mut clone = Shop::begin_with(sharded(2), json!({"restoreFrom": {"cluster": "a", "url": "s3://b"}}), child);
    ideal::respond(&mut clone.store);
    clone.report("shop-db-x-80-0", |it| it.status.backups.restored.as_mut().unwrap().completed = backups.completed);
    assert_eq!(clone.shard_record(child).trim, trim);
}

#[test]
fn the_passwords_of_a_stored_range_come_back_although_the_manifest_has_others() {
    let encrypted = json!({"backup": {"url": "s3://backups", "encryptionSecret": "key"}});
    let original = Shop::new(sharded(1), encrypted.clone());
    let stored = original.get(Kind::Secret, "shop.secret-backup").secret("current").unwrap();
    let password =
        |shop: &Shop, shard: &str| shop.get(Kind::Secret, &format!("{shard}-credentials")).secret("password");

    let (mut shop, manifest) = (Shop::empty(), Shop::manifest(sharded(2), encrypted));
    shop.store.patch(manifest.key(), &manifest.body);
    shop.plan();
    ideal::respond(&mut shop.store);
    let exchange = shop.get(Kind::Secret, "shop.secret-backup");
    let (answer, _) = api::entries(exchange.at("/data")).next().unwrap();
    let stored = stored
        .replace(&text(&original.get(Kind::Secret, "shop-db-credentials").body["data"]["password"]).to_owned(), "b2xk");
    shop.store.patch(exchange.key(), &json!({"data": {answer: crate::render::secret::data(&stored)}}));
    let child = "shop-db-x-80";
    shop.until(|shop| shop.store.get(Kind::Pod, "shop-db-x-80-0").is_some());
    ideal::respond(&mut shop.store);
    shop.plan();
    shop.find_under("shop-db-x-80-0", vec![KeyRange::default()]);
    shop.see_through();
    assert_eq!(password(&shop, child).as_deref(), Some("old"));
}

#[test]
fn a_backup_takes_the_shards_behind_a_router_to_one_moment() {
    let (mut shop, shards) = (Shop::new(sharded(2), policy()), ["shop-db-x-80", "shop-db-80-x"]);
    let second = |second| jiff::Timestamp::from_second(second).unwrap();
    shop.ask(Kind::Restore, "back", json!({"backup": "nightly"}));
    shop.until(|shop| shards.iter().all(|shard| shop.shard_record(shard).backups.check.is_some()));
    for (shard, end) in shards.into_iter().zip([5, 9]) {
        let check = shop.shard_record(shard).backups.check.unwrap();
        let answer =
            RequestResult { order: protocol::digest(&check), result: Ok(String::new()), time: Some(second(end)) };
        shop.report(&check.tablet, |report| report.status.backups.answer = Some(answer));
    }
    let target = |shop: &Shop, shard| Some(shop.shard_record(shard).backups.origin?.requested?.target);
    let mut targets = [None, None];
    while targets.contains(&None) {
        shop.until(|shop| {
            shards.iter().zip(&targets).any(|(shard, seen)| seen.is_none() && target(shop, shard).is_some())
        });
        targets.iter_mut().zip(shards).for_each(|(seen, shard)| *seen = seen.take().or(target(&shop, shard)));
    }
    let moment = protocol::backup::Target::Time(second(9) + std::time::Duration::from_millis(1));
    assert_eq!(targets, [Some(moment.clone()), Some(moment)]);
    shop.settle();
    shop.ended(Kind::Restore, "back", "Succeeded");
}

#[test]
fn the_tablet_that_has_checked_the_backup_restores_it() {
    let mut shop = Shop::new(json!({}), policy());
    shop.ask(Kind::Restore, "back", json!({"time": MOMENT}));
    shop.plan();
    let checker = shop.record().backups.check.unwrap().tablet;
    let pod = shop.get(Kind::Pod, &checker).uid().to_owned();
    assert!(!shop.tablets().contains(&checker));
    shop.until(|shop| shop.bootstrap_member().is_some());
    assert_eq!((shop.get(Kind::Pod, &checker).uid(), shop.bootstrap_member()), (&*pod, Some(checker.clone())));
}

#[test]
fn an_old_tablet_checks_the_backup_if_a_new_one_does_not_start_and_that_leaves_nothing_behind() {
    let mut shop = Shop::new(json!({}), policy());
    shop.ask(Kind::Restore, "back", json!({"time": MOMENT}));
    shop.plan();
    let spare = shop.record().backups.check.unwrap().tablet;
    shop.wait(121);
    assert!(shop.tablets().contains(&shop.record().backups.check.unwrap().tablet));
    shop.settle();
    shop.ended(Kind::Restore, "back", "Succeeded Restored");
    assert!([Kind::Pod, Kind::PersistentVolumeClaim].iter().all(|kind| shop.store.get(*kind, &spare).is_none()));
}
