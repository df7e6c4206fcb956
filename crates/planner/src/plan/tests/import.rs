//! Importing from a server outside.

use protocol::access::ACCESS_KEY;
use protocol::{Cause, Lag, Role};

use super::*;
use crate::render::secret::data;

fn importing() -> Value {
    json!({"importFrom": {"secretName": "old", "method": "Dump"}})
}

fn set_uri(shop: &mut Shop, uri: &str) {
    shop.store.edit(Kind::Secret.key("old"), |body| body["data"] = json!({"uri": data(uri)}));
    shop.plan();
}

fn access(shop: &Shop) -> String {
    shop.get(Kind::Secret, "shop-db.access").secret(ACCESS_KEY).unwrap()
}

#[test]
fn no_tablet_starts_without_a_usable_uri_and_none_keeps_the_password_once_the_field_is_gone() {
    let mut shop = Shop::new(importing(), json!({}));
    shop.says("Ready", &["False", "importFrom.secretName: Secret old does not exist"]);
    set_uri(&mut shop, "postgres://me:hunter/2@old/shop");
    shop.says("Ready", &["False", "uri in Secret old: percent-encode"]);
    assert_eq!(shop.store.of_kind(Kind::Pod).count(), 0);

    set_uri(&mut shop, "postgres://me:hunter2@old/shop");
    assert!(shop.record().imports && access(&shop).contains("hunter2"));
    shop.settle();
    shop.says("Ready", &["True"]);
    assert!(access(&shop).contains("hunter2") && !shop.condition("Warning").contains("Import"));
    shop.apply(json!({}), json!({}));
    assert!(!access(&shop).contains("hunter2"));
}

#[test]
fn a_shard_stays_ready_and_warns_while_the_old_server_has_later_writes_or_cannot_be_asked() {
    let mut shop = Shop::new(importing(), json!({}));
    set_uri(&mut shop, "postgres://me@old/shop");
    shop.settle();
    shop.report("shop-db-0", |report| report.status.warnings = vec![Cause::ImportOutdated.because("since noon")]);
    shop.says("Warning", &["True ImportOutdated", "since noon"]);
    shop.store.delete(Kind::Secret.key("old"));
    shop.settle();
    shop.says("Warning", &["True ImportUnchecked", "remove importFrom"]);
    shop.says("Ready", &["True"]);
}

#[test]
fn a_locale_reaches_a_new_shard_and_touches_no_pod_of_one_that_has_data() {
    let locale = json!({"locale": "en_US.UTF-8"});
    let mut group = importing();
    merge(&mut group, &locale);
    assert_eq!(Shop::new(group, json!({})).record().locale.as_deref(), Some("en_US.UTF-8"));

    let mut shop = Shop::new(json!({}), json!({}));
    let pods = |shop: &Shop| shop.store.of_kind(Kind::Pod).map(|pod| pod.uid().to_owned()).collect::<Vec<_>>();
    let before = (pods(&shop), shop.record());
    shop.apply(locale, json!({}));
    shop.says("Ready", &["True"]);
    assert_eq!((pods(&shop), shop.record()), before);
}

#[test]
fn a_locale_that_could_have_no_effect_is_refused() {
    for (mut group, why) in [(streaming(false), "Stream keeps"), (json!({"engine": "valkey"}), "valkey has no locale")]
    {
        group["locale"] = "C".into();
        Shop::new(group, json!({})).says("Stalled", &["True", "spec.tablets[0].locale", why]);
    }
}

#[test]
fn an_import_into_a_shard_with_data_is_said_to_do_nothing() {
    let mut shop = Shop::new(json!({}), json!({}));
    shop.apply(importing(), json!({}));
    shop.says("Warning", &["True", "ImportIgnored"]);
    assert!(!shop.record().imports);
}

#[test]
fn only_a_lone_postgres_shard_can_import() {
    for (change, fix) in
        [(json!({"shards": 2}), "every shard would get every row"), (json!({"engine": "valkey"}), "valkey")]
    {
        let mut group = importing();
        merge(&mut group, &change);
        Shop::new(group, json!({})).says("Stalled", &["True", "spec.tablets[0].importFrom", fix]);
    }
}

#[test]
fn the_volumes_of_an_earlier_import_are_not_passed_off_as_a_new_one() {
    let mut shop = Shop::new(importing(), json!({}));
    set_uri(&mut shop, "postgres://me@old/shop");
    shop.settle();
    shop.store.delete(Kind::Cluster.key("shop"));
    shop.store.delete(Kind::Shard.key(SHARD));
    shop.settle();
    shop.apply(importing(), json!({}));
    shop.says("Warning", &["True", "ImportIgnored", "earlier data"]);
}

fn streaming(cut_over: bool) -> Value {
    json!({"importFrom": {"secretName": "old", "method": "Stream", "cutOver": cut_over}})
}

fn standby() -> Shop {
    let mut shop = Shop::new(streaming(false), json!({}));
    set_uri(&mut shop, "postgres://me:secret@old/shop");
    shop.settle();
    shop
}

#[test]
fn a_standby_says_when_it_has_caught_up_and_takes_writes_only_once_the_server_is_quiet() {
    let mut shop = standby();
    shop.says("Ready", &["False CaughtUp", "set importFrom.cutOver"]);
    shop.store.edit(Kind::Cluster.key("shop"), |body| merge(&mut body["spec"]["tablets"][0], &streaming(true)));
    shop.plan();
    shop.says("Ready", &["False CuttingOver", "stop its writers"]);
    shop.says("Writable", &["False"]);
    shop.settle();
    shop.says("Ready", &["True"]);
}

#[test]
fn a_standby_that_has_caught_up_says_how_far_behind_it_is_and_has_no_lagging_tablet() {
    let mut shop = standby();
    shop.report("shop-db-1", |report| {
        (report.role, report.lag, report.status.lag_under) = (Role::Follower, Lag::Lagging, Some(4 << 20));
    });
    shop.says("Ready", &["False CaughtUp", "less than 4", "behind"]);
    let status = shop.get(Kind::Shard, SHARD).at("/status").to_string();
    assert!(status.contains("InSync") && !status.contains("Lagging"), "{status}");
}

#[test]
fn a_standby_names_what_holds_its_cut_over_before_that_is_asked_for() {
    let mut shop = standby();
    shop.report("shop-db-1", |report| report.status.import_held = Some("public.carts are unlogged".into()));
    shop.says("Stalled", &["True ImportHeld", "public.carts"]);
}

#[test]
fn a_standby_that_loses_its_field_never_takes_writes() {
    let mut shop = standby();
    shop.apply(json!({}), json!({}));
    shop.says("Stalled", &["ImportAbandoned", "put the field back"]);
    shop.apply(streaming(true), json!({}));
    shop.says("Ready", &["True"]);
}
