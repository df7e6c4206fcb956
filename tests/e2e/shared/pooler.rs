use crate::harness::*;

fn uids(pods: &[Object]) -> Vec<&str> {
    pods.iter().map(Object::uid).collect()
}

#[test]
fn pgbench_survives_a_switchover_and_a_deleted_leader_and_an_open_transaction_costs_only_itself() {
    // Beside other tests, pgbench's own transactions can take seconds.
    let shard = Shard::pooled("pooler", json!({"pooler": {"drainTimeout": "8s"}}));
    let pgbench = ClientPod::pgbench(&shard.ns, "--rate=20");
    let end_transaction = pgbench.open_transaction();
    let outcome = shard.outcome(&shard.request(json!({})));
    assert_eq!((text(&outcome["phase"]), outcome["cutTransactions"].as_u64()), ("Succeeded", Some(1)), "{outcome}");
    assert!(!end_transaction().contains("COMMIT"));
    pgbench.goes_on();

    shard.ready();
    shard.delete_pod(&shard.leader());
    pgbench.goes_on();
    shard.ns.expect("connect db --pooler -- -Atc SELECT(6*7)", 0, &["42"]);
    shard.ns.expect(&format!("connect {} --pooler", shard.leader()), 1, &["name the shard"]);
    shard.ns.expect("status db", 0, &["Service db-pooler, 2/2 pods ready"]);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_bad_setting_or_image_is_named_while_the_running_pooler_serves_on() {
    let shard = Shard::pooled("bouncer", json!({"replicas": 1}));
    let (ns, pods) = (&shard.ns, shard.poolers());
    let pgbench = ClientPod::pgbench(ns, "--rate=20");
    for (pooler, words) in [
        (json!({"config": {"server_idle_timeot": 5}}), ["pooler.config", "server_idle_timeot"]),
        (json!({"config": {"server_idle_timeot": null, "min_pool_size": "few"}}), ["pooler.config", "min_pool_size"]),
        (json!({"config": null, "image": "busybox:1"}), ["has no pgbouncer", "pooler.image"]),
    ] {
        shard.change(json!({"pooler": pooler}));
        ns.stalled(Kind::Shard, "db", &words);
        ns.expect("status db", 0, &words);
        pgbench.goes_on();
    }
    shard.change(json!({"pooler": {"image": "pgbouncer:1", "config": {"max_client_conn": 77}}}));
    shard.ready();
    assert_eq!(uids(&shard.poolers()), uids(&pods));
    let mut valkey = Engine::Valkey.spec();
    valkey["pooler"] = json!({"image": "pgbouncer:1"});
    ns.apply(&resource(Kind::Shard, "cache", valkey));
    ns.stalled(Kind::Shard, "cache", &["spec.pooler: only postgres"]);

    // A lone tablet has no successor, so its clients wait for it.
    shard.roll(json!({"restartToken": "again"}));
    pgbench.goes_on();
    let sum = |name| shard.poolers().iter().map(|pod| pooler_metric(pod, name).unwrap()).sum::<f64>();
    assert_eq!((sum("clients"), sum("paused"), sum("ready"), sum("pool_size")), (4.0, 0.0, 2.0, 40.0));
    assert!(sum("transactions_total") > 100.0);
}

#[test]
#[ignore = "make test-all runs it"]
fn every_user_works_through_the_pooler_and_nobody_whom_the_shard_refuses() {
    let users = json!([{"name": "web"}, {"name": "Till", "secretName": "till"}]);
    let spec = json!({"replicas": 1, "users": [users[0]], "databases": [{"name": "books"}], "tls": null});
    let shard = Shard::pooled("logins", spec);
    let (ns, client) = (&shard.ns, ClientPod::idle(&shard.ns));
    let login = |user: &str, password: &str, rest: &str| {
        let place =
            format!("host=db-pooler.{}.svc sslrootcert=/var/run/shardwright/db/ca.crt user={user} {rest}", ns.name);
        client.sh(&format!("PGPASSWORD='{password}' psql '{place}' -Atc 'SELECT current_user' 2>&1 || true")).unwrap()
    };
    // These are PgBouncer's words, and not the server's.
    let refuses = |answer: String| {
        let words = ["login rejected", "SASL authentication failed", "not allowed", "SSL required"];
        assert!(words.iter().any(|words| answer.contains(words)), "{answer}");
    };
    let (app, web) = (ns.secret("db-credentials", "password"), ns.secret("db-user-web", "password"));
    assert_eq!(client.sh(&format!("psql '{}' -Atc 'SELECT 1'", ns.secret("db-user-web", "pooler-uri"))).unwrap(), "1");
    assert_eq!(login("app", &app, "dbname=books sslmode=disable"), "app");
    assert_eq!(login("web", &web, "dbname=app sslmode=verify-full"), "web");
    refuses(login("web", &web, "dbname=books"));
    refuses(login("web", &app, "dbname=app"));
    refuses(login("postgres", &ns.secret("db-admin", "password"), "dbname=app"));
    refuses(login("app", &app, "dbname=pgbouncer"));

    let odd = r#"a "b" ;c\ é"#;
    ns.create_secret("till", json!({"password": odd}));
    let rules = [format!("host all web {}/32 reject", client.address()), "host all all all scram-sha-256".into()];
    shard.change(json!({"users": users, "hba": rules, "tls": {"mode": "Required"}}));
    shard.ready();
    until("the old poolers have gone", || ns.list(Kind::Pod, "shardwright.io/pooler").len() == 2);
    assert_eq!(login("Till", odd, "dbname=app sslmode=verify-full"), "Till");
    refuses(login("app", &app, "dbname=app sslmode=disable"));
    refuses(login("web", &web, "dbname=app"));
    ns.expect("connect db --pooler --user web -- -Atc SELECT(current_user)", 0, &["web"]);

    ns.patch(Kind::Secret, "till", json!({"stringData": {"password": "next"}}));
    until("the new password works", || login("Till", "next", "dbname=app") == "Till");
    refuses(login("Till", odd, "dbname=app"));

    shard.change(json!({"hba": ["host all all all scram-sha256"]}));
    until("the server has rejected the rule", || ns.plugin("status db", "").1.contains("hba[0]"));
    assert_eq!(login("Till", "next", "dbname=app"), "Till");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_stopping_pooler_lets_its_transactions_end_and_sessions_are_not_drained() {
    let shard = Shard::pooled("leaving", json!({"replicas": 2, "backup": null}));
    let (ns, pgbench) = (&shard.ns, ClientPod::pgbench(&shard.ns, "--rate=5 --connect"));
    let (old, end_transaction) = (shard.poolers(), pgbench.open_transaction());
    shard.change(json!({"pooler": {"template": {"metadata": {"labels": {"round": "2"}}}}}));
    shard.ready();
    until("the pooler that has the transaction has paused", || {
        old.iter().any(|pod| pooler_metric(pod, "paused") == Some(1.0) && pooler_metric(pod, "servers") == Some(1.0))
    });
    assert!(end_transaction().contains("COMMIT"));
    until("the old poolers have gone", || ns.list(Kind::Pod, "shardwright.io/pooler").len() == 2);
    pgbench.goes_on();

    shard.change(json!({"pooler": {"mode": "Session"}}));
    shard.ready();
    let (client, writer) = (ClientPod::idle(ns), Writer::through_pooler(ns, "writer", &[]));
    let end_transaction = client.open_transaction();
    let outcome = shard.outcome(&shard.request(json!({})));
    assert!(outcome["phase"] == "Succeeded" && outcome["cutTransactions"].is_null(), "{outcome}");
    assert!(!end_transaction().contains("COMMIT"));
    writer.lost_nothing();
}
