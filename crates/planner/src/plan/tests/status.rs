//! `Ready` means that it takes writes, and status gives the cause when it does not.

use api::keys;
use protocol::{Cause, Lag, Position, Role, Verdict};

use super::*;

#[test]
fn a_leader_that_refuses_writes_makes_the_cluster_unready_but_leaves_it_open_to_a_cure() {
    let mut shop = Shop::new(json!({}), json!({}));
    shop.says("Writable", &["True"]);
    shop.report("shop-db-0", |report| report.status.refusal = Some(Cause::MemoryFull.because("no room")));
    shop.says("Writable", &["False MemoryFull", "shop-db-0: no room"]);
    shop.says("Ready", &["False MemoryFull"]);
    shop.says("Healthy", &["True"]);
}

#[test]
fn commits_that_wait_for_followers_are_not_writable_whatever_the_leaders_agent_knows() {
    let mut shop = Shop::new(json!({}), json!({}));
    shop.report("shop-db-1", |report| report.lag = Lag::Detached);
    shop.says("Writable", &["True"]);
    shop.report("shop-db-2", |report| report.lag = Lag::Detached);
    shop.says("Writable", &["False NoQuorum"]);
}

#[test]
fn the_lossy_override_is_not_advised_while_a_failover_may_be_under_way() {
    let mut shop = Shop::new(json!({}), json!({}));
    shop.report("shop-db-1", |report| report.suspects = true);
    shop.says("Ready", &["False LeaderSilent"]);
    assert!(!shop.condition("Ready").contains(keys::FORCE_LEADER));
    shop.wait(10);
    shop.says("Ready", &["LeaderSuspected", keys::FORCE_LEADER]);
}

#[test]
fn a_tablet_whose_disk_is_full_is_not_elected_until_it_has_room() {
    let mut shop = Shop::new(json!({}), json!({}));
    shop.report("shop-db-0", |report| report.resigned = Some("its engine exited".into()));
    for tablet in ["shop-db-0", "shop-db-1", "shop-db-2"] {
        shop.report(tablet, |report| {
            (report.term, report.role, report.waited) = (2, Role::None, true);
            (report.position, report.status.fault) =
                (Some(Position { exact: true, term: 1, offset: 1 }), Some(Cause::DiskFull.because("full")));
        });
    }
    shop.wait(60);
    shop.says("Stalled", &["True DiskFull"]);
    assert!(!shop.get(Kind::Shard, SHARD).at("/status").to_string().contains(keys::FORCE_LEADER));
    assert_eq!((shop.record().leader(), shop.record().term), (None, 2));
    shop.report("shop-db-2", |report| report.status.fault = None);
    assert_eq!(shop.record().leader(), Some("shop-db-2"));
}

#[test]
fn an_override_that_does_nothing_says_why() {
    let mut shop = Shop::new(json!({}), json!({}));
    for (tablet, why) in [("shop-db-9", "no such tablet"), ("shop-db-1", "shop-db-0 leads")] {
        shop.annotate(Kind::Shard, SHARD, keys::FORCE_LEADER, tablet);
        shop.plan();
        shop.says("Warning", &["OverrideIgnored", why]);
    }
}

#[test]
fn the_replicas_service_falls_back_on_the_leader_and_is_never_empty_in_between() {
    let mut shop = Shop::new(json!({}), json!({}));
    let serving = |store: &Store| -> Vec<String> {
        store.of_kind(Kind::Pod).filter(|pod| pod.label(keys::SERVING).is_some()).map(|pod| pod.name().into()).collect()
    };
    assert_eq!(serving(&shop.store), ["shop-db-1", "shop-db-2"]);
    for tablet in ["shop-db-1", "shop-db-2"] {
        shop.report(tablet, |report| report.lag = Lag::Lagging);
    }
    assert_eq!(serving(&shop.store), ["shop-db-0"]);

    ideal::respond(&mut shop.store);
    for _ in 0..3 {
        for step in shop.store.plan(&Kind::Shard.key(SHARD)).writes() {
            shop.store.execute(step);
            assert!(!serving(&shop.store).is_empty());
        }
    }
    assert_eq!(serving(&shop.store), ["shop-db-1", "shop-db-2"]);
}

#[test]
fn settings_that_take_a_restart_are_checked_before_the_tablet_is_stopped() {
    let mut shop = Shop::new(json!({"replicas": 1}), json!({}));
    let manifest = Shop::manifest(json!({"replicas": 1, "config": {"shared_buffers": "64mb"}}), json!({}));
    shop.store.patch(manifest.key(), &manifest.body);
    (0..3).for_each(|_| shop.plan());
    let config_check = protocol::digest(&shop.record().config_check.unwrap());
    shop.report("shop-db-0", |report| {
        report.status.verdict = Some(Verdict { config_check: config_check.clone(), error: Some("no such unit".into()) })
    });
    shop.says("Stalled", &["True SettingsRejected", "no such unit"]);
    assert_eq!(shop.record().lock, None);

    shop.report("shop-db-0", |report| report.status.verdict = Some(Verdict { config_check, error: None }));
    assert!(shop.record().lock.is_some());
}

#[test]
fn a_new_migration_says_that_it_waits_for_the_held_update() {
    let workers = |depends_on: &str| json!([{"name": "workers", "dependsOn": [depends_on], "template": pod()}]);
    let mut shop = Shop::new(json!({}), json!({"exec": workers("db")}));
    let mut changed = workers("migrate");
    changed[0]["template"]["spec"]["containers"][0]["image"] = "b".into();
    let jobs = json!([{"name": "migrate", "template": pod()}]);
    shop.apply(json!({}), json!({"exec": changed, "jobs": jobs, "update": {"policy": "Manual"}}));
    let parts = crate::observe::components(shop.get(Kind::Cluster, "shop"));
    let job = parts.iter().find(|part| part.name == "migrate").unwrap();
    assert_eq!(job.message, "runs when the update applies its changes");
}
