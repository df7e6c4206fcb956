use crate::harness::*;

#[test]
fn pgbench_lives_through_a_split_and_a_switchover_and_the_old_names_lead_to_the_router() {
    let db = json!({"tls": {"mode": "Required"}, "users": [{"name": "analyst", "access": "ReadOnly"}]});
    let group =
        Routed::start("router", db, |_| json!({"exec": [{"name": "web", "dependsOn": ["db"], "template": idle("1")}]}));
    let (ns, pgbench) = (&group.ns, group.transfers("--protocol=prepared --rate=50", false));
    let (web, address) =
        (ns.get(Kind::Pod, "shop-web-0"), ns.get(Kind::Service, "shop-db-leader").at("/spec/clusterIP").clone());
    pgbench.goes_on();

    group.change(json!({"shards": 2}));
    ns.has_only_shards(&Routed::HALVES, || ());
    pgbench.goes_on();
    ns.expect("switchover shop-db-80-x", 0, &[]);
    pgbench.goes_on();
    group.has_whole_transfers();

    // The pod has the URI from before the split, which verifies the host's name.
    assert_eq!(pgbench.sh(r#"psql "$URI" -Atc 'SELECT FROM accounts' -c '\echo :ROW_COUNT'"#).unwrap().trim(), "200");
    let analyst = ns.secret("shop-db-user-analyst", "uri");
    assert!(analyst.contains("@shop-db-router."), "{analyst}");
    assert_eq!(
        pgbench.sh(&format!("psql '{analyst}&channel_binding=require' -Atc 'TABLE accounts' | wc -l")).unwrap(),
        "200"
    );
    let count = "SELECT count(*), bool_and(followed) FROM (SELECT pg_is_in_recovery() AS followed FROM accounts) a";
    let replicas = ns.secret(Routed::SECRET, "replicas-uri");
    until("followers answer", || pgbench.sh(&format!("psql '{replicas}' -Atc '{count}'")).unwrap() == "200|t");
    // Each shard's agent salts the administrator's password in its own way.
    ns.expect("connect shop --admin -- -c SELECT(count(*))FROM(TABLE/**/accounts)a", 0, &["200"]);
    assert_eq!(ns.get(Kind::Service, "shop-db-leader").at("/spec/clusterIP"), &address);
    assert_eq!(ns.get(Kind::Pod, "shop-web-0").uid(), web.uid());
    ns.expect("status shop", 0, &["router/db", "behind Service shop-db-router"]);
}

#[test]
fn a_valkey_client_lives_through_a_split_and_a_switchover_and_loses_nothing_to_a_failover() {
    let group = Routed::valkey("cache", json!({"tls": {"mode": "Required"}, "router": {"replicas": 1}}));
    // Its one key is on the second shard.
    let (ns, writer) = (&group.ns, group.writer("2", &["--pace-ms=10"]));
    ns.expect("connect shop --router -- MSET {1}a first {2}a second", 0, &["OK"]);

    group.change(json!({"shards": 2}));
    ns.has_only_shards(&Routed::HALVES, || ());
    ns.expect("switchover shop-db-80-x", 0, &[]);
    writer.lost_nothing();
    assert_eq!(ns.kubectl("logs 2").trim(), "", "the writer has had errors");
    ns.expect("connect shop -- MGET {1}a {2}a", 0, &["first", "second"]);
    assert!(ns.secret(Routed::SECRET, "uri").ends_with(&format!("@shop-db-router.{}.svc:6380/0", ns.name)));

    let leader = ns.get(Kind::Pod, ns.ready(Kind::Shard, "shop-db-80-x").text("/status/leader").unwrap());
    engine_process(&leader).signal(Signal::KILL);
    writer.lost_nothing();
}

#[test]
#[ignore = "make test-all runs it"]
fn a_group_that_begins_with_two_shards_is_migrated_by_one_job_and_can_do_without_its_router() {
    let sql =
        "CREATE TABLE plans (id serial PRIMARY KEY, since timestamptz DEFAULT now()); INSERT INTO plans DEFAULT VALUES";
    let job = json!({"name": "migrate", "template": script(None, &format!("psql \"$SHARDWRIGHT_DB_URI\" -c '{sql}'"))});
    let group = Routed::start("born", json!({"shards": 2, "replicas": 1}), |_| json!({"jobs": [job]}));
    let ns = &group.ns;
    let on = |shard: &str| {
        ns.psql(&format!("{shard}-0"), &ns.secret(&format!("{shard}-credentials"), "uri"), "TABLE plans").unwrap()
    };
    assert_eq!(Routed::HALVES.map(on), [(); 2].map(|()| group.sql("TABLE plans")));
    assert_eq!(group.sql("INSERT INTO history (tenant_id) VALUES (1), (2) RETURNING id > 2 ^ 40"), "f\nt");

    let without = group.changed(json!({"router": {"replicas": 0}}));
    let (_, steps) = ns.plugin("diff -f -", &without.to_string());
    assert!(steps.contains("stop router") && steps.contains("remove router") && !steps.contains("restart tablet"));
    ns.apply(&without);
    until("nothing of it is left", || {
        let left = ns.kubectl("get pods,services,secrets,roles,poddisruptionbudgets -o name");
        !["router", "/shop-db-leader", Routed::SECRET].iter().any(|name| left.contains(name))
    });
    ns.ready(Kind::Cluster, "shop");
}
