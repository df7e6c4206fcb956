//! A whole system comes back from its manifest, in its own namespace or as a clone in another.

use crate::harness::*;

const SECRETS: [(&str, &str); 4] = [
    ("shop-signing", "key"),
    ("shop-scheduler-token", "token"),
    ("shop-db-x-80-credentials", "password"),
    ("shop-master-admin", "password"),
];

/// Starting takes longer than one wait allows.
fn bring_up(ns: &Namespace, manifest: &Value) {
    ns.apply(manifest);
    ns.ready(Kind::Shard, "shop-master");
    ns.ready(Kind::Shard, "shop-db-x-80");
    ns.ready(Kind::Cluster, "shop");
}

fn sql(ns: &Namespace, sql: &str) -> String {
    ns.psql("shop-scheduler-0", &ns.secret("shop-db-x-80-credentials", "uri"), sql).unwrap()
}

fn etcdctl(ns: &Namespace, words: &str) -> String {
    let (leader, password) = (ns.get(Kind::Shard, "shop-master"), ns.secret("shop-master-admin", "password"));
    let leader = text(leader.at("/status/leader"));
    ns.kubectl(&format!(
        "exec {leader} -- etcdctl {TIME_TO_LOG_IN} --command-timeout=20s --user=root:{password} {words}"
    ))
}

#[test]
fn a_cluster_of_all_three_engines_is_restored_to_one_moment() {
    let (ns, engines) = (Namespace::new("one-moment"), [Engine::Postgres, Engine::Valkey, Engine::Etcd]);
    let groups = engines.map(|engine| engine.group(&engine.name(), 1));
    ns.apply(&resource(Kind::Cluster, "shop", json!({"tablets": groups, "backup": ns.store(Some(&new_key()))})));
    ns.ready(Kind::Cluster, "shop");
    let start = |name: &str| {
        engines.map(|engine| {
            let (shard, name) = (format!("shop-{}", engine.name()), format!("{name}-{}", engine.name()));
            (Writer::start(&ns, &shard, engine, &name, None, &["--timeout-ms=5000"]), name)
        })
    };
    let before = start("before").map(|(_, name)| name);
    ns.kubectl(&format!("delete pod {} --grace-period=1", before.join(" ")));
    let moment = jiff::Timestamp::now();
    let after = start("after");
    let stored = || Vec::from_iter(after.iter().zip(&before).map(|((reader, _), name)| reader.stored(name)));
    let written = stored();
    ns.succeeds(Kind::Backup, "later", json!({"cluster": "shop"}));
    let first_keys = Vec::from_iter(after.iter().map(|(writer, _)| writer.acked()));

    ns.expect(&format!("restore shop --time {moment}"), 0, &["3 of 3 shards are restored"]);
    ns.ready(Kind::Cluster, "shop");
    assert!(!written.contains(&0) && stored() == written, "{written:?}");
    for ((engine, (writer, _)), acked) in engines.iter().zip(&after).zip(first_keys) {
        let shard = ns.get(Kind::Shard, &format!("shop-{}", engine.name()));
        assert_eq!(
            shard.parse::<jiff::Timestamp>("/status/restored/time").map(|it| it.as_second()),
            Some(moment.as_second())
        );
        assert!(writer.missing().len() as u64 >= acked, "{engine:?} has writes from after the moment");
    }
}

#[test]
#[ignore = "make test-all runs it"]
fn the_full_example_comes_back_with_data_secrets_and_completions_after_its_namespace_is_deleted() {
    let (ns, key, mut manifest) = (Namespace::new("recovery"), new_key(), example("full"));
    manifest["spec"]["backup"] = ns.store(Some(&key));
    bring_up(&ns, &manifest);
    etcdctl(&ns, "put colour teal");
    ns.expect("backup shop", 0, &["3 of 3 shards are backed up"]);
    // If the job `fixtures` ran again, it would put the rope back.
    sql(&ns, "DELETE FROM products WHERE name = 'rope'");
    let secrets = |ns: &Namespace| SECRETS.map(|(name, key)| ns.secret(name, key));
    let (before, jobs) = (secrets(&ns), ["shop-fixtures", "shop-init-user", "shop-archive"]);
    let log = ns.stored("/log/");
    until("the last write is stored", || ns.stored("/log/") != log);

    ns.delete_and_create_again();
    let variables = ["AWS_ACCESS_KEY_ID=sandbox", "AWS_SECRET_ACCESS_KEY=sandbox-secret"].join(" ");
    let url = text(&manifest["spec"]["backup"]["url"]).to_owned();
    let listed =
        sh(&format!("env {variables} KUBECONFIG=/dev/null shardwright backups --url {url} --endpoint {STORE}"));
    assert_eq!(listed.matches("(latest)").count(), 3, "{listed}");
    ns.store(Some(&key));
    bring_up(&ns, &manifest);
    assert_eq!(secrets(&ns), before);
    assert_eq!(
        (sql(&ns, "TABLE products"), etcdctl(&ns, "get colour --print-value-only")),
        ("anvil".into(), "teal".into())
    );
    assert_eq!(jobs.map(|job| ns.jobs_created(job)), [2, 1, 1]);

    let moment = jiff::Timestamp::now();
    sql(&ns, "DROP TABLE products");
    let worker = ns.get(Kind::Pod, "shop-workers-0");
    ns.expect(&format!("restore shop --time {moment}"), 0, &["stopping workers", "3 of 3 shards are restored"]);
    ns.ready(Kind::Cluster, "shop");
    assert_eq!(sql(&ns, "TABLE products"), "anvil");
    assert_ne!(ns.get(Kind::Pod, "shop-workers-0").uid(), worker.uid());
    assert_eq!(jobs.map(|job| ns.jobs_created(job)), [2, 1, 1]);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_clone_has_the_data_and_declared_secrets_of_its_original_but_not_its_passwords_and_comes_back_as_itself() {
    let (production, staging, key) = (Namespace::new("production"), Namespace::new("staging"), new_key());
    let mut spec = json!({
        "secrets": [{"name": "signing", "keys": [{"name": "key"}]}],
        "tablets": [Engine::Postgres.group("db", 1)],
        "jobs": [{"name": "seed", "template": script(None, "true")}],
        "backup": production.store(Some(&key)),
    });
    spec["tablets"][0]["storage"]["whenDeleted"] = "Delete".into();
    production.apply(&resource(Kind::Cluster, "shop", spec.clone()));
    production.ready(Kind::Cluster, "shop");
    production
        .psql("shop-db-0", "app", "CREATE TABLE notes AS SELECT 'real' AS note; GRANT ALL ON notes TO app")
        .unwrap();
    production.succeeds(Kind::Backup, "release", json!({"cluster": "shop"}));

    let url = spec["backup"]["url"].take();
    spec["backup"] = staging.store(Some(&key));
    spec["restoreFrom"] = spec["backup"].clone();
    let source = json!({"cluster": "shop", "namespace": production.name, "backup": "release", "url": url});
    api::merge(&mut spec["restoreFrom"], &source);
    let clone = resource(Kind::Cluster, "copy", spec);
    staging.apply(&clone);
    staging.ready(Kind::Cluster, "copy");
    let uri = staging.secret("copy-db-credentials", "uri");
    assert_eq!(
        staging.psql("copy-db-0", &uri, "INSERT INTO notes VALUES ('mine'); TABLE notes").unwrap(),
        "real\nmine"
    );
    assert_eq!(staging.secret("copy-signing", "key"), production.secret("shop-signing", "key"));
    assert_ne!(staging.secret("copy-db-credentials", "password"), production.secret("shop-db-credentials", "password"));

    staging.delete_and_create_again();
    staging.store(Some(&key));
    staging.apply(&clone);
    staging.ready(Kind::Cluster, "copy");
    assert_eq!(staging.psql("copy-db-0", &uri, "TABLE notes").unwrap(), "real\nmine");
    assert_eq!(staging.jobs_created("copy-seed"), 0);
}

#[test]
#[ignore = "make test-all runs it"]
fn one_shard_is_recovered_as_two_and_restored_by_a_name_from_before_the_split_once_that_is_confirmed() {
    let ns = Namespace::new("reranged");
    let mut spec = json!({"tablets": [Engine::Postgres.group("db", 1)], "backup": ns.store(None)});
    api::merge(&mut spec["tablets"][0], &json!({"replicas": 1, "sharding": {"column": "tenant"}}));
    ns.apply(&resource(Kind::Cluster, "shop", spec.clone()));
    ns.ready(Kind::Cluster, "shop");
    ns.psql("shop-db-0", "app", "CREATE TABLE notes AS SELECT generate_series(1, 100) AS tenant").unwrap();
    ns.succeeds(Kind::Backup, "before-split", json!({"cluster": "shop"}));

    ns.delete_and_create_again();
    ns.store(None);
    spec["tablets"][0]["shards"] = 2.into();
    ns.apply(&resource(Kind::Cluster, "shop", spec));
    until("the stored shard serves", || {
        ns.find(Kind::Shard, "shop-db").is_some_and(|it| it.text("/status/leader").is_some())
    });
    let on_halves = |sql: &str| {
        ns.ready(Kind::Cluster, "shop");
        ["shop-db-x-80", "shop-db-80-x"].map(|half| {
            let leader = ns.get(Kind::Shard, half);
            ns.psql(text(leader.at("/status/leader")), "app", sql).unwrap()
        })
    };
    let count = || on_halves("SELECT count(*) FROM notes").iter().map(|it| it.parse::<u32>().unwrap()).sum::<u32>();
    assert_eq!(count(), 100);
    ns.expect("backups shop", 0, &["shop-db, branch", "its keys have moved", "before-split"]);

    on_halves("DELETE FROM notes");
    // `script` gives the command a terminal.
    let command = format!("kubectl shardwright -n {} restore shop --group db --backup before-split", ns.name);
    let answer = |typed: &str| run("script", &["--quiet", "--command", &command, "/dev/null"], typed).unwrap();
    let said = answer("no\n");
    assert!(said.contains("shop-db-x-80 loses every write") && said.contains("nothing was changed"), "{said}");
    assert!(ns.list(Kind::Restore, "").is_empty());
    let said = answer("shop\n");
    assert!(said.contains("2 of 2 shards are restored"), "{said}");
    assert_eq!(count(), 100);
}
