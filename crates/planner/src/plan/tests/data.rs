//! Data outlives mistakes.

use api::keys;

use super::*;
use crate::plan::preview::preview;

fn split(retired: &[&str], when_deleted: &str) -> Value {
    json!({"shards": 2, "retiredKeyRanges": retired, "storage": {"whenDeleted": when_deleted}})
}

fn with_rows(when_deleted: &str) -> Shop {
    let mut shop = Shop::new(json!({"storage": {"whenDeleted": when_deleted}}), json!({}));
    shop.report("shop-db-0", |report| report.status.written = Some(true));
    shop
}

fn note_children(shop: &mut Shop, written: bool) {
    for child in ["shop-db-x-80-0", "shop-db-80-x-0"] {
        shop.report(child, |report| report.status.written = Some(written));
    }
    shop.settle();
}

#[test]
fn a_cut_over_in_the_edit_that_adds_the_shards_is_held_until_confirmed_whatever_a_migration_writes() {
    let mut shop = with_rows("Delete");
    shop.apply(split(&["-"], "Delete"), json!({}));
    note_children(&mut shop, true);
    shop.says("Ready", &["False CutOverHeld", "shardwright.io/cut-over=shop-db"]);
    assert!(shop.store.get(Kind::Shard, SHARD).is_some());

    shop.annotate(Kind::Cluster, "shop", keys::CUT_OVER, SHARD);
    shop.settle();
    assert!(shop.store.get(Kind::Shard, SHARD).is_none());
    shop.says("Ready", &["True"]);
}

#[test]
fn a_later_cut_over_waits_until_the_new_shards_are_known_to_have_rows() {
    let mut shop = with_rows("Retain");
    shop.apply(split(&[], "Retain"), json!({}));
    shop.apply(split(&["-"], "Retain"), json!({}));
    shop.says("Ready", &["CutOverHeld"]);
    note_children(&mut shop, false);
    shop.says("Ready", &["CutOverHeld"]);
    note_children(&mut shop, true);
    assert!(shop.store.get(Kind::Shard, SHARD).is_none());
}

#[test]
fn diff_says_which_data_a_cut_over_would_delete() {
    for (retention, fate) in
        [("Delete", "ALL DATA IS DELETED on volumes shop-db-0, shop-db-1"), ("Retain", "its data is kept")]
    {
        let mut shop = with_rows(retention);
        let steps = preview(&mut shop.store, &[Shop::manifest(split(&["-"], retention), json!({}))]).steps;
        let last: Vec<_> = steps.iter().rev().take(2).collect();
        assert!(last[1].action == "wait for confirmation" && last[0].detail.starts_with(fate), "{steps:#?}");
    }
}

#[test]
fn a_retired_range_comes_back_from_its_volumes_when_one_is_adopted() {
    let mut shop = with_rows("Retain");
    let data = shop.record().identity;
    shop.annotate(Kind::Cluster, "shop", keys::CUT_OVER, SHARD);
    shop.apply(split(&["-"], "Retain"), json!({}));
    // What the garbage collector does.
    let owned: Vec<_> = shop
        .store
        .world
        .objects
        .values()
        .flatten()
        .filter(|object| object.text("/metadata/ownerReferences/0/name") == Some(SHARD))
        .map(Object::key)
        .collect();
    owned.iter().for_each(|key| shop.store.remove(key));

    shop.annotate(Kind::PersistentVolumeClaim, "shop-db-1", keys::ADOPT, "true");
    shop.apply(json!({}), json!({}));
    assert_eq!((shop.record().identity, shop.record().tablets.into_keys().next().unwrap()), (data, "shop-db-0".into()));
    assert_eq!(shop.get(Kind::ConfigMap, "shop-db.shard-record").annotation(keys::RETIRED), None);
    assert_eq!(shop.get(Kind::PersistentVolumeClaim, "shop-db-1").annotation(keys::ADOPT), None);
}

#[test]
fn an_unbound_claim_is_replaced_only_if_this_shard_made_it_and_it_names_no_data() {
    let restored = json!({"spec": {"dataSource": {"kind": "VolumeSnapshot", "name": "a"}}});
    let recreated = json!({"metadata": {"annotations": {keys::CREATED_FOR: "an earlier Shard"}}});
    for (difference, kept) in [(json!({}), false), (restored, true), (recreated, true)] {
        let mut shop = Shop::empty();
        let manifest = Shop::manifest(json!({"storage": {"className": "ours"}}), json!({}));
        shop.store.patch(manifest.key(), &manifest.body);
        shop.plan();
        let claim = Kind::PersistentVolumeClaim.key("shop-db-0");
        let uid = shop.store.at(&claim).unwrap().uid().to_owned();
        shop.store.patch(claim.clone(), &json!({"spec": {"storageClassName": "another"}}));
        shop.plan();
        assert_eq!(shop.store.at(&claim).unwrap().uid(), uid, "what admission changes is no reason");
        shop.store.patch(claim.clone(), &difference);
        shop.store.patch(
            manifest.key(),
            &Shop::manifest(json!({"storage": {"className": "ours", "size": "2Gi"}}), json!({})).body,
        );
        shop.plan();
        assert_eq!(shop.store.at(&claim).is_some_and(|claim| claim.uid() == uid), kept, "{difference}");
    }
}

#[test]
fn a_claim_from_before_the_cluster_is_named_and_then_adopted_or_left_alone() {
    for (decision, first) in [(keys::ADOPT, "shop-db-0"), (keys::RETIRED, "shop-db-1")] {
        let mut shop = Shop::empty();
        shop.store.patch(Kind::PersistentVolumeClaim.key("shop-db-0"), &json!({"spec": {}}));
        shop.apply(json!({}), json!({}));
        shop.says("Stalled", &["True UnadoptedVolume", "shop-db-0", keys::ADOPT]);
        assert_eq!(shop.store.of_kind(Kind::Pod).count(), 0);

        shop.annotate(Kind::PersistentVolumeClaim, "shop-db-0", decision, "true");
        shop.settle();
        shop.says("Ready", &["True"]);
        assert_eq!(shop.record().leader(), Some(first));
    }
}

#[test]
fn a_copied_record_loses_the_addresses_of_the_originals_pods() {
    let mut shop = Shop::new(json!({}), json!({}));
    shop.report("shop-db-0", |report| report.address = "10.0.0.1".into());
    shop.store.remove(&Kind::ConfigMap.key("shop-db.reports"));
    shop.plan();
    assert!(shop.record().tablets["shop-db-0"].address.is_some());
    shop.store.patch(Kind::ConfigMap.key("shop-db.shard-record"), &json!({"metadata": {"uid": "the copy's"}}));
    shop.plan();
    assert!(shop.record().tablets.values().all(|member| member.address.is_none()));
}

#[test]
fn shards_that_a_once_job_never_ran_on_are_named() {
    let jobs = json!({"jobs": [{"name": "seed", "template": pod()}]});
    let mut shop = Shop::new(json!({}), jobs.clone());
    assert_eq!(shop.condition("Warning"), "");
    shop.apply(json!({"shards": 2}), jobs);
    shop.says("Warning", &["True JobMissedShards", "job seed", "shop-db-80-x", "perShard"]);
}
