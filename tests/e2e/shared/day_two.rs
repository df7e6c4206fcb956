use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::conformance::described;
use crate::harness::*;

/// The multi-tenant application of the manual.
fn saas() -> Value {
    let page = fs::read_to_string("docs/jobs.md").unwrap();
    let mut manifest = yaml(page.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap());
    manifest["spec"]["tablets"][0]["minReadySeconds"] = 0.into();
    // Other tests can starve a leader for seconds, and an election would cost the migration one of its tries.
    manifest["spec"]["tablets"][0]["failover"] = json!({"delay": "30s"});
    manifest
}

#[track_caller]
fn sql(ns: &Namespace, flags: &str, sql: &str) -> String {
    ns.plugin(&format!("connect {flags} -- -qAt"), sql).1.trim().into()
}

#[test]
#[ignore = "make test-all runs it"]
fn the_manuals_application_is_migrated_on_every_shard_stopped_started_and_destroyed() {
    let (ns, mut manifest) = (Namespace::new("saas"), saas());
    ns.apply(&manifest);
    ns.ready(Kind::Cluster, "saas");
    ns.expect("connect saas", 1, &["give --key, or name one: saas-db-80-x, saas-db-x-80"]);
    ns.expect("connect sass", 1, &["did you mean saas?"]);
    ns.expect("connect saas --key 42 --user nobody", 1, &["choose from app, postgres, web, analyst"]);
    assert_eq!(sql(&ns, "saas --key acme --user web", "INSERT INTO notes VALUES ('acme', NULL)"), "");
    let count = "SELECT count(*), current_user, pg_is_in_recovery() FROM notes";
    until("a follower has the row", || sql(&ns, "saas-db-80-x --replica --user analyst", count) == "1|analyst|t");
    assert!(sql(&ns, "saas-db-80-x --user analyst", "DELETE FROM notes").contains("read-only transaction"));

    let next = "psql $SHARDWRIGHT_DB_URI -v ON_ERROR_STOP=1 -c 'CREATE TABLE tags ()' -c 'ALTER TABLE notes ALTER body SET NOT NULL'";
    manifest["spec"]["jobs"][0]["template"]["spec"]["containers"][0]["args"] = json!([next]);
    manifest["spec"]["jobs"][0]["retries"] = 1.into();
    ns.apply(&manifest);
    ns.stalled(
        Kind::Cluster,
        "saas",
        &["done on 1 of 2 shards (saas-db-x-80)", "already exists", "contains null values"],
    );
    until("status says so", || ns.plugin("status saas", "").1.contains("is Stalled: 2 of 2 shards serving"));
    ns.expect("logs saas migrate --follow=false", 0, &["[saas-migrate-", "contains null values"]);
    assert_eq!(
        sql(&ns, "saas --key acme --user web", "UPDATE notes SET body = 'kept' RETURNING 1; DROP TABLE tags"),
        "1"
    );
    ns.expect("retry saas", 0, &["is ready"]);
    assert_eq!(ns.jobs_created("saas-migrate"), 5);

    ns.expect("stop saas", 0, &["is stopped"]);
    assert_eq!(ns.kubectl("get pods --field-selector=status.phase=Running -o name"), "");
    ns.expect("status saas-db-x-80-0", 0, &["is Stopped"]);
    ns.expect("status", 0, &["is Stopped", "start saas"]);
    ns.expect("connect saas --key 42", 1, &["is stopped"]);
    ns.expect("start saas", 0, &["is ready"]);
    assert_eq!(sql(&ns, "saas --key acme --admin", "SELECT body FROM notes"), "kept");
    assert_eq!(ns.jobs_created("saas-migrate"), 5);

    ns.delete(Kind::Cluster, "saas");
    ns.expect("status", 0, &["saas was deleted, and has left 4 volumes", "destroy cluster/saas"]);
    let (code, listing) = ns.plugin("destroy saas", "no\n");
    assert!(
        code == 1
            && listing.contains("saas-db-x-80-0 (1024 MiB), WITH ITS DATA")
            && listing.contains("nothing was deleted")
    );
    assert_eq!(ns.list(Kind::PersistentVolumeClaim, "").len(), 4);
    assert_eq!(ns.plugin("destroy saas", "saas\n").0, 0);
    ns.has_nothing_left();
}

#[test]
#[ignore = "make test-all runs it"]
fn every_engine_has_a_client_and_loses_no_write_to_a_stop_under_load() {
    for (engine, command, answer) in [
        (Engine::Postgres, "-Atc SELECT(6*7)", "42"),
        (Engine::Valkey, "ACL WHOAMI", "app"),
        (Engine::Etcd, "put a b", "OK"),
        (described(), "-e SELECT(user())", "app@"),
    ] {
        let shard = Shard::start("stop", engine, json!({}));
        let (ns, writer) = (&shard.ns, Writer::on(&shard));
        ns.expect(&format!("connect db -- {command}"), 0, &[answer]);
        ns.expect("stop db", 0, &["is stopped"]);
        assert_eq!(shard.pod_uids(), [""; 0]);
        ns.expect("switchover db", 1, &["is stopped"]);
        ns.expect("start db", 0, &["is ready"]);
        writer.lost_nothing();
    }
}

#[test]
#[ignore = "make test-all runs it"]
fn a_restart_waits_for_its_window_and_logs_follow_the_new_pods() {
    let ns = Namespace::new("window");
    let opening = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(110);
    let window = json!({"schedule": opening.strftime("%M %H * * %a").to_string(), "duration": "1h"});
    let spec = json!({"tablets": [Engine::Valkey.group("db", 3)], "update": {"window": window}});
    ns.apply(&resource(Kind::Cluster, "shop", spec));
    ns.ready(Kind::Cluster, "shop");

    let mut logs = Command::new("timeout");
    logs.args(["240", "kubectl", "shardwright", "logs", "shop", "--tail=0", "-n", &ns.name]).stdout(Stdio::piped());
    let mut logs = logs.spawn().unwrap();
    let mut lines = BufReader::new(logs.stdout.take().unwrap()).lines().map(Result::unwrap);
    let _stop = Fault::until_dropped(move || {
        rustix::process::kill_process(rustix::process::Pid::from_child(&logs), Signal::TERM).ok();
        logs.wait().ok();
    });
    ns.expect("restart shop", 0, &["db (a restart", "will change when update.window opens"]);
    assert!(lines.any(|line| line.starts_with("[shop-db-") && line.contains("Ready to accept connections")));
    ns.expect("status shop", 0, &["of 1 shards serving, 1 updating"]);
    ns.ready(Kind::Cluster, "shop");
    let minute = opening.as_second() / 60 * 60;
    assert!(ns.list(Kind::Pod, keys::TABLET).iter().all(|pod| pod.created().as_second() >= minute));
}

#[test]
#[ignore = "make test-all runs it"]
fn disks_grow_by_themselves_under_writes_and_no_further_than_their_limit() {
    let mut storage = sized("400Mi");
    storage["growTo"] = "600Mi".into();
    let shard = Shard::start("grow", Engine::Postgres, json!({"storage": storage}));
    let writer = Writer::on(&shard);
    let are_at_limit = |field: &str| {
        shard.ns.kubectl(&format!("get pvc -o jsonpath={{.items[*].{field}.storage}}")) == "600Mi 600Mi 600Mi"
    };
    shard.sql(&shard.leader(), "CREATE TABLE filler (x text)");
    until("every claim asks for the limit", || {
        // The sandbox's volumes grow only while their pod is away, so the leader changes.
        let rows = "INSERT INTO filler SELECT repeat('x', 1000) FROM generate_series(1, 8000)";
        if let Err(error) = shard.ns.psql(&shard.leader(), "app", rows) {
            assert!(!error.contains("No space"), "{error}");
        }
        are_at_limit("spec.resources.requests")
    });
    until("every volume has grown", || are_at_limit("status.capacity"));
    shard.ready();
    writer.lost_nothing();
    assert_eq!(text(shard.get().at("/spec/storage/size")), "400Mi");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_dropped_table_comes_back_from_a_clone_and_destroying_that_spares_the_original() {
    let (ns, mut manifest) = (Namespace::new("rescue"), saas());
    api::merge(&mut manifest["spec"], &json!({"exec": null, "backup": ns.store(None)}));
    manifest["spec"]["tablets"][0]["replicas"] = 1.into();
    ns.apply(&manifest);
    ns.ready(Kind::Cluster, "saas");
    sql(&ns, "saas --key acme --user web", "INSERT INTO notes VALUES ('acme', 'mine')");
    ns.expect("backup saas", 0, &["2 of 2 shards"]);
    let moment = jiff::Timestamp::now();
    sql(&ns, "saas --key acme --user web", "DROP TABLE notes");

    manifest["metadata"]["name"] = "rescue".into();
    manifest["spec"]["restoreFrom"] = manifest["spec"]["backup"].take();
    api::merge(&mut manifest["spec"], &json!({"backup": null, "restoreFrom": {"cluster": "saas", "time": moment}}));
    ns.apply(&manifest);
    ns.ready(Kind::Cluster, "rescue");
    let dump = ns.kubectl("exec rescue-db-80-x-0 -- pg_dump app --table=notes");
    assert_eq!(ns.plugin("connect saas-db-80-x --admin -- -v ON_ERROR_STOP=1", &dump).0, 0);
    assert_eq!(sql(&ns, "saas --key acme --user web", "SELECT body FROM notes"), "mine");
    ns.expect("destroy rescue --yes", 0, &["is destroyed"]);
    assert!(!ns.kubectl("get pvc,secrets,configmaps -o name").contains("rescue"));
    assert_eq!(sql(&ns, "saas --key acme", "SELECT 1"), "1");
}
