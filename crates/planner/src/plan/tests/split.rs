//! Splits, as far as the operator decides.

use api::keys;
use protocol::backup::Target;
use protocol::{MaintenanceReport, SplitStage, SplitStep};

use super::*;
use crate::plan::preview::preview;

const CHILDREN: [&str; 2] = ["shop-db-80-x", "shop-db-x-80"];

fn group(shards: u32) -> Value {
    json!({"shards": shards, "sharding": {"column": "tenant"}, "tls": {"mode": "Off"}})
}

fn manual() -> Value {
    json!({"update": {"policy": "Manual"}})
}

impl Shop {
    fn shards(&self) -> Vec<&str> {
        self.store.of_kind(Kind::Shard).map(Object::name).collect()
    }

    fn map(&self) -> Value {
        serde_json::from_str(text(&self.get(Kind::ConfigMap, "shop-db-shards").body["data"]["shards.json"])).unwrap()
    }

    fn serving(&self) -> Vec<String> {
        self.map()["shards"].as_array().unwrap().iter().map(|entry| text(&entry["keyRange"]).into()).collect()
    }

    fn record_of(&self, shard: &str) -> ShardRecord {
        let map = self.get(Kind::ConfigMap, &format!("{shard}.shard-record"));
        serde_json::from_str(text(&map.body["data"][RECORD_KEY])).unwrap()
    }

    /// Changes the spec, and goes on until the parent's leader has been asked to check its data.
    fn begin_split(&mut self, group: Value) {
        let manifest = Self::manifest(group, json!({}));
        self.store.edit(manifest.key(), |body| body["spec"] = manifest.at("/spec").clone());
        self.plan();
    }

    fn answer_check(&mut self, result: Result<u64, String>) {
        let (record, leader) = (self.record(), self.record().leader().unwrap().to_owned());
        let maintenance = protocol::digest(&record.maintenance().unwrap());
        self.report(&leader, |report| {
            report.status.maintenance = Some(Box::new(MaintenanceReport { maintenance, result }))
        });
    }
}

#[test]
fn one_shard_becomes_two_and_then_three_with_its_logins_its_jobs_and_its_volumes_kept() {
    let rest = json!({"exec": [{"name": "web", "template": pod(), "dependsOn": ["db"]}], "jobs": [{"name": "seed", "template": pod()}]});
    let mut group = group(1);
    group["storage"] = json!({"whenDeleted": "Delete"});
    let mut shop = Shop::new(group.clone(), rest.clone());
    let password = |shop: &Shop, name: &str| shop.get(Kind::Secret, name).secret("password");
    let jobs = shop.store.of_kind(Kind::Job).map(|job| job.uid().to_owned()).collect::<Vec<_>>();

    group["shards"] = 2.into();
    shop.apply(group.clone(), rest.clone());
    shop.see_through();
    assert_eq!((shop.shards(), shop.serving()), (CHILDREN.into(), vec!["-80".into(), "80-".into()]));
    assert_eq!(shop.map()["keyFunction"], "sha256");
    assert!(shop.store.of_kind(Kind::Shard).all(|shard| shard.annotation(keys::PARENT).is_none()));
    for (child, secret) in CHILDREN.iter().flat_map(|child| [(child, "admin"), (child, "credentials")]) {
        assert_eq!(password(&shop, &format!("{child}-{secret}")), password(&shop, &format!("{SHARD}-{secret}")));
    }
    assert!(shop.get(Kind::PersistentVolumeClaim, "shop-db-0").list("/metadata/ownerReferences").is_empty());

    merge(&mut group, &json!({"shards": null, "keyRanges": ["-80", "80-c0", "c0-"]}));
    shop.apply(group, rest);
    shop.see_through();
    assert_eq!(shop.serving(), ["-80", "80-c0", "c0-"]);
    shop.says("Ready", &["True"]);
    assert_eq!([shop.condition("Warning"), shop.condition("ShardsRetained")], ["", ""]);
    assert!(shop.store.of_kind(Kind::Job).all(|job| jobs.iter().any(|uid| uid == job.uid())));
}

#[test]
fn what_the_leader_finds_holds_the_split_before_any_child_is_made() {
    let mut shop = Shop::new(group(1), json!({}));
    shop.begin_split(group(2));
    shop.says("Ready", &["Checking"]);
    shop.answer_check(Err("sharding.column: no table has a column tenant".into()));
    shop.says("Stalled", &["True SplitHeld", "split/shop-db", "no table has a column tenant"]);
    shop.answer_check(Ok(900 << 20));
    shop.says("Stalled", &["SplitHeld", "raise storage.size from 1Gi"]);
    shop.says("Writable", &["True"]);
    assert_eq!(shop.shards(), [SHARD]);

    shop.answer_check(Ok(700 << 20));
    shop.says("Ready", &["Copying"]);
    assert_eq!((shop.shards().len(), shop.serving()), (3, vec!["-".into()]));
}

#[test]
fn an_older_agent_too_many_followers_or_an_earlier_shards_name_hold_the_split() {
    let mut shop = Shop::new(group(1), json!({}));
    shop.report("shop-db-1", |report| report.status.capabilities.clear());
    shop.begin_split(group(2));
    shop.says("Stalled", &["SplitHeld", "shop-db-1 has an older agent"]);

    let mut shop = Shop::new(group(1), json!({}));
    shop.apply(group(16), json!({}));
    shop.says("Stalled", &["SplitHeld", "split in steps"]);

    shop.store.patch(Kind::ConfigMap.key("shop-db-x-80.shard-record"), &json!({"data": {}}));
    shop.apply(group(2), json!({}));
    shop.says("Stalled", &["SplitHeld", "an earlier shard had the name shop-db-x-80"]);
    shop.apply(group(1), json!({}));
    shop.says("Ready", &["True"]);
    shop.get(Kind::ConfigMap, "shop-db-x-80.shard-record");
}

#[test]
fn under_a_manual_policy_the_cut_over_waits_and_a_revert_leaves_the_parent_as_it_was() {
    let mut shop = Shop::new(group(1), manual());
    let before = shop.record();
    shop.apply(group(2), manual());
    shop.says("Ready", &["UpdateHeld", "shop-db is ready to cut over"]);
    assert_eq!(shop.serving(), ["-"]);

    shop.apply(group(1), manual());
    shop.says("Ready", &["True"]);
    let after = shop.record();
    assert_eq!((shop.shards(), after.split_stage()), (vec![SHARD], Some(&SplitStage::Withdrawn)));
    assert_eq!((after.term, after.leadership), (before.term, before.leadership));
    assert!(!shop.get(Kind::PersistentVolumeClaim, "shop-db-x-80-0").list("/metadata/ownerReferences").is_empty());
}

#[test]
fn an_approval_by_name_lets_the_cut_over_go_ahead() {
    let mut shop = Shop::new(group(1), manual());
    shop.apply(group(2), manual());
    let revision = shop.get(Kind::Cluster, "shop").text("/status/revision").unwrap().to_owned();
    shop.annotate(Kind::Cluster, "shop", keys::APPROVE, &revision);
    shop.settle();
    assert_eq!(shop.shards(), CHILDREN);
}

#[test]
fn a_lost_record_of_the_cluster_or_of_a_child_lets_no_child_serve_early() {
    let mut shop = Shop::new(group(1), manual());
    shop.apply(group(2), manual());
    for record in ["shop.cluster-record", "shop-db-x-80.shard-record"] {
        shop.store.remove(&Kind::ConfigMap.key(record));
        shop.settle();
        assert_eq!(shop.serving(), ["-"]);
        assert!(shop.record_of("shop-db-x-80").is_bootstrapping());
    }
}

/// Approves a cut-over, and goes on until the parent has taken the order.
fn about_to_cut_over() -> Shop {
    let mut shop = Shop::new(group(1), manual());
    shop.apply(group(2), manual());
    shop.begin_split(group(2));
    assert_eq!(shop.record().split.unwrap().order.step, SplitStep::CutOver);
    shop
}

#[test]
fn a_parent_serves_on_while_its_cluster_could_not_publish_the_cut_over() {
    for (slip, reason) in [(json!({"engine": "postgers"}), "InvalidSpec"), (json!({"name": "other"}), "True")] {
        let (mut shop, mut wrong) = (about_to_cut_over(), group(2));
        merge(&mut wrong, &slip);
        shop.apply(wrong, json!({}));
        shop.see_through();
        shop.says("Ready", &[reason]);
        assert!(shop.record().leader().is_some());

        shop.apply(group(2), json!({}));
        shop.see_through();
        assert_eq!(shop.serving(), ["-80", "80-"]);
    }
}

#[test]
fn children_that_have_taken_over_stay_although_the_parents_record_is_lost() {
    let mut shop = about_to_cut_over();
    for _ in 0..30 {
        ideal::respond(&mut shop.store);
        for shard in [SHARD, CHILDREN[0], CHILDREN[1]] {
            let plan = shop.store.plan(&Kind::Shard.key(shard));
            plan.writes().for_each(|step| _ = shop.store.execute(step));
        }
    }
    assert!(shop.record().was_split());
    shop.store.remove(&Kind::ConfigMap.key("shop-db.shard-record"));
    shop.plan();
    assert_eq!(shop.serving(), ["-80", "80-"]);
}

#[test]
fn a_child_restores_a_moment_before_the_split_from_its_parent_and_trims_again() {
    let rest = json!({"backup": {"url": "s3://bucket"}});
    let mut shop = Shop::new(group(1), rest.clone());
    let before = shop.store.world.now;
    shop.wait(60);
    shop.apply(group(2), rest);
    shop.says("Ready", &["True"]);

    let restore = json!({"spec": {"cluster": "shop", "time": before}});
    shop.store.patch(Kind::Restore.key("back"), &restore);
    shop.plan();
    let source = shop.record_of("shop-db-x-80").backups.check.unwrap().source;
    assert_eq!((source.shard.as_str(), source.target), (SHARD, Target::Time(before)));

    let mut has_trimmed = false;
    for _ in 0..30 {
        ideal::respond(&mut shop.store);
        shop.plan();
        has_trimmed |= shop.record_of("shop-db-x-80").trim.is_some();
    }
    assert!(has_trimmed);
    assert_eq!(shop.get(Kind::Restore, "back").text("/status/phase"), Some("Succeeded"));
}

#[test]
fn a_preview_tells_the_steps_of_a_split() {
    let mut shop = Shop::new(group(1), json!({}));
    let preview = preview(&mut shop.store, &[Shop::manifest(group(2), json!({}))]);
    let of_shards = preview.steps.iter().filter(|step| !["create secret", "add tablet"].contains(&step.action));
    let mut actions: Vec<&str> = of_shards.map(|step| step.action).collect();
    actions.dedup();
    assert_eq!(actions[..2], ["create shard", "cut over"]);
    assert!(actions.contains(&"trim data") && actions.contains(&"delete shard"), "{actions:?}");
    assert!(preview.waiting.is_empty(), "{:?}", preview.waiting);
}

#[test]
fn mistakes_in_sharding_name_their_field() {
    for (change, fix) in [
        (json!({"sharding": {}}), "set column"),
        (json!({"engine": "valkey", "sharding": {"column": "a"}}), "write sharding: {}"),
        (json!({"engine": "etcd", "sharding": {}}), "cannot be split"),
        (json!({"sharding": {"tables": {"a": ""}}}), "a name is empty"),
    ] {
        Shop::new(change, json!({})).says("Stalled", &["spec.tablets[0].sharding", fix]);
    }
}

/// Two shards with rows, which a split has made.
fn halves(rest: &Value) -> Shop {
    let mut shop = Shop::new(group(1), rest.clone());
    shop.apply(group(2), rest.clone());
    shop.see_through();
    CHILDREN.iter().for_each(|child| shop.note_rows(child));
    shop
}

impl Shop {
    fn note_rows(&mut self, shard: &str) {
        let leader = self.record_of(shard).leader().unwrap().to_owned();
        self.report(&leader, |report| report.status.written = Some(true));
    }
}

#[test]
fn ranges_that_no_split_leads_to_stall_a_group_with_data_and_nothing_is_made() {
    let without_sharding = json!({"tls": {"mode": "Off"}});
    let mut retired = group(1);
    retired["retiredKeyRanges"] = json!(["-80", "80-"]);
    for (change, shards) in [(group(1), 1), (group(3), 3), (without_sharding, 1), (retired, 1)] {
        let mut shop = halves(&json!({}));
        let waiting = preview(&mut shop.store.clone(), &[Shop::manifest(change.clone(), json!({}))]).waiting;
        assert!(waiting.values().any(|why| why.contains("put the ranges back")), "{waiting:?}");

        shop.apply(change, json!({}));
        shop.see_through();
        shop.says("Stalled", &["True RangesUnreachable", &format!("shardwright.io/reshard=db/{shards}")]);
        shop.says("Writable", &["True"]);
        assert_eq!((shop.shards(), shop.condition("ShardsRetained")), (CHILDREN.into(), String::new()));
        shop.apply(group(2), json!({}));
        shop.says("Ready", &["True"]);
    }
}

#[test]
fn putting_the_ranges_back_just_after_the_cut_over_makes_no_empty_parent() {
    let mut shop = about_to_cut_over();
    while !shop.record().was_split() {
        ideal::respond(&mut shop.store);
        for shard in [SHARD, CHILDREN[0], CHILDREN[1]] {
            let plan = shop.store.plan(&Kind::Shard.key(shard));
            plan.writes().for_each(|step| _ = shop.store.execute(step));
        }
    }
    shop.apply(group(1), json!({}));
    shop.see_through();
    assert_eq!((shop.shards(), shop.serving()), (CHILDREN.into(), vec!["-80".into(), "80-".into()]));
    shop.says("Stalled", &["True RangesUnreachable"]);
}

#[test]
fn rows_are_moved_by_hand_only_on_request_and_a_jobs_writes_do_not_count_as_moved() {
    let rest = json!({"jobs": [{"name": "migrate", "perShard": "db", "template": pod()}]});
    let (mut shop, mut merged) = (halves(&rest), group(1));
    shop.annotate(Kind::Cluster, "shop", "shardwright.io/reshard", "db/1");
    shop.apply(merged.clone(), rest.clone());
    shop.note_rows(SHARD);

    merged["retiredKeyRanges"] = json!(["-80", "80-"]);
    shop.apply(merged, rest.clone());
    shop.says("Ready", &["CutOverHeld"]);
    shop.annotate(Kind::Cluster, "shop", keys::CUT_OVER, &CHILDREN.join(","));
    shop.settle();
    assert_eq!(shop.shards(), [SHARD]);

    // The old shards' volumes stay, and the advice steps around them.
    shop.apply(group(2), rest.clone());
    shop.says("Stalled", &["SplitHeld", "write 80- as 8000-"]);
    let mut respelt = group(2);
    merge(&mut respelt, &json!({"shards": null, "keyRanges": ["-8000", "8000-"]}));
    shop.apply(respelt, rest);
    shop.see_through();
    assert_eq!(shop.serving(), ["-8000", "8000-"]);
}

#[test]
fn a_trim_that_is_held_takes_in_what_its_advice_has_added_to_sharding() {
    let (mut shop, child) = (Shop::new(group(1), json!({})), CHILDREN[0]);
    shop.begin_split(group(2));
    let trims = |shop: &Shop| {
        let record = shop.store.get(Kind::ConfigMap, &format!("{child}.shard-record")).map(|_| shop.record_of(child));
        record.is_some_and(|record| record.trim.is_some() && record.leader().is_some())
    };
    while !trims(&shop) {
        ideal::respond(&mut shop.store);
        shop.plan();
    }
    let mut listed = group(2);
    listed["sharding"]["uniquePerShard"] = json!(["people_email_key"]);
    shop.store
        .edit(Kind::Cluster.key("shop"), |body| body["spec"] = Shop::manifest(listed, json!({})).at("/spec").clone());
    ideal::respond(&mut shop.store);
    let record = shop.record_of(child);
    let held = MaintenanceReport {
        maintenance: protocol::digest(&record.maintenance().unwrap()),
        result: Err("people_email_key".into()),
    };
    shop.report(record.leader().unwrap(), |report| report.status.maintenance = Some(Box::new(held)));
    assert_eq!(
        protocol::json(&shop.record_of(child).trim.unwrap().sharding)["uniquePerShard"],
        json!(["people_email_key"])
    );
}

#[test]
fn a_cut_over_does_not_wait_for_a_childs_tablet_on_a_lost_node() {
    let mut shop = Shop::new(group(1), manual());
    shop.apply(group(2), manual());
    let lost = "shop-db-x-80-2";
    shop.report(lost, |report| report.lag = Default::default());
    shop.store
        .patch(Kind::Node.key("lost"), &json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}));
    shop.store.patch(Kind::Pod.key(lost), &json!({"spec": {"nodeName": "lost"}, "status": {"conditions": []}}));
    shop.apply(group(2), json!({}));
    shop.see_through();
    assert_eq!(shop.serving(), ["-80", "80-"]);
}
