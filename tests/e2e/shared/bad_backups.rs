//! Bad stores, keys, objects and moments are named, stop nothing that runs, and never give empty data.

use crate::harness::*;

#[test]
fn a_bad_store_is_named_keeps_a_new_shard_from_starting_empty_and_stops_no_running_one() {
    let shard =
        Shard::backed_up("bad-store", Engine::Valkey, json!({"replicas": 1, "backup": {"endpoint": DEAD_STORE}}));
    let ns = &shard.ns;
    let stalled = shard.says("Stalled", "True", &["StoreUnreachable", "check endpoint"]);
    assert_eq!(stalled.text("/status/dataSet"), None);
    shard.change(json!({"backup": {"endpoint": STORE}}));
    let (good, pods) = (shard.ready().at("/spec/backup").clone(), shard.pod_uids());

    ns.create_secret("wrong", json!({"AWS_ACCESS_KEY_ID": "sandbox", "AWS_SECRET_ACCESS_KEY": "wrong"}));
    for (mistake, words) in [
        (json!({"url": "s3://no-such-bucket"}), ["StoreRefused", "NoSuchBucket"]),
        (json!({"credentialsSecret": "wrong"}), ["StoreRefused", "credentialsSecret"]),
        (json!({"credentialsSecret": "absent"}), ["SecretUnusable", "Secret absent does not exist"]),
        (json!({"encryptionSecret": "wrong"}), ["SecretUnusable", "has no value for key"]),
    ] {
        let mut policy = good.clone();
        api::merge(&mut policy, &mistake);
        shard.change(json!({"backup": policy}));
        let status = shard.says("BackedUp", "False", &words);
        assert!(status.true_condition("Ready").is_none() && status.true_condition("Writable").is_some());
    }
    shard.change(json!({"backup": good}));
    shard.ready();

    let refused = |name: &str, time: &str| ns.request(Kind::Restore, name, json!({"shard": "db", "time": time}));
    for status in [refused("early", "2020-01-01 00:00+00"), refused("late", "2999-01-01T00:00:00Z")] {
        assert_eq!([&status["phase"], &status["reason"]], ["Failed", "OutsideWindow"]);
    }
    let part = ns.stored("/data/").pop().unwrap();
    for (name, damage) in [("damaged", &["-X", "PUT", "--data-binary", "noise"][..]), ("missing", &["-X", "DELETE"])] {
        s3(&part, damage);
        let status = refused(name, &jiff::Timestamp::now().to_string());
        assert!(status["reason"] == "BackupDamaged" && text(&status["message"]).contains(&part), "{status}");
    }
    until("only the pods that served are left", || shard.pod_uids() == pods);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_clone_with_the_wrong_key_or_too_small_a_volume_says_so_and_comes_up_once_that_is_mended() {
    let shard = Shard::backed_up("bad-clone", Engine::Postgres, json!({"replicas": 1}));
    let (ns, policy) = (&shard.ns, shard.ready().at("/spec/backup").clone());
    shard.sql("db-0", "CREATE TABLE filler AS SELECT repeat('x', 1000) FROM generate_series(1, 400000)");
    ns.succeeds(Kind::Backup, "full", json!({"shard": "db"}));

    ns.create_secret("other-key", json!({"key": new_key()}));
    let mut spec = Engine::Postgres.spec();
    api::merge(&mut spec, &json!({"replicas": 1, "storage": sized("400Mi"), "restoreFrom": policy}));
    (spec["restoreFrom"]["shard"], spec["restoreFrom"]["encryptionSecret"]) = ("typo".into(), "other-key".into());
    ns.apply(&resource(Kind::Shard, "clone", spec));
    for (words, fix) in [
        ("holds no backup", json!({"restoreFrom": {"shard": "db"}})),
        ("raise storage.size", json!({"storage": {"size": "1Gi"}})),
        ("no key opens it", json!({"restoreFrom": {"encryptionSecret": "backup-key"}})),
    ] {
        ns.stalled(Kind::Shard, "clone", &[words]);
        assert_eq!(ns.get(Kind::Shard, "clone").text("/status/dataSet"), None);
        ns.patch(Kind::Shard, "clone", json!({"spec": fix}));
    }
    ns.ready(Kind::Shard, "clone");
    assert_eq!(ns.psql("clone-0", "app", "SELECT count(*) FROM filler").unwrap(), "400000");
}
