use crate::bench::patroni::Patroni;
use crate::harness::*;

fn streaming(cut_over: bool) -> Value {
    json!({"importFrom": {"secretName": "old", "method": "Stream", "cutOver": cut_over}, "replicas": 2})
}

#[test]
fn a_patroni_cluster_is_followed_through_its_switchover_and_imported_with_nothing_lost() {
    let patroni = Patroni::start("patroni", json!({}));
    let writer = Writer::start(&patroni.ns, "db", Engine::Postgres, "writer", None, &["--timeout-ms=3000"]);
    let new = Shard::apply("standby", Engine::Postgres, streaming(false));
    new.ns.create_secret("old", json!({"uri": format!("postgresql://standby:bench@db.{}.svc/app", patroni.ns.name)}));
    new.says("Ready", "False", &["CaughtUp"]);
    let as_old_user = |sql: &str| new.ns.psql("db-0", "postgresql://app:bench@db-replicas/app", sql);
    until("it serves reads", || as_old_user("SELECT count(*) > 0 FROM audit").is_ok_and(|any| any == "t"));
    assert!(as_old_user("DELETE FROM audit").unwrap_err().contains("read-only"));

    let leader = eventually("Patroni is healthy", || patroni.healthy_leader());
    patroni.switch(&leader, if leader == "db-0" { "db-1" } else { "db-0" });
    eventually("Patroni has switched", || patroni.healthy_leader().filter(|new| *new != leader));
    writer.progresses();
    let replaced = new.pod("db-1");
    new.ns.delete(Kind::Pod, "db-1");
    new.ns
        .when(Kind::Pod, "db-1", "is back", |pod| pod.uid() != replaced.uid() && pod.true_condition("Ready").is_some());
    new.says("Ready", "False", &["CaughtUp"]);

    new.change(streaming(true));
    new.says("Ready", "False", &["stop its writers"]);
    throughout(12, "it takes no writes while the server does", || new.get().text("/status/leader").is_none());
    let leader = eventually("Patroni is healthy", || patroni.healthy_leader());
    let stop =
        "ALTER ROLE app NOLOGIN; COMMIT; SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'";
    patroni.ns.psql(&leader, "host=/tmp user=postgres", stop).unwrap();
    new.ready();

    let rows = "SELECT count(*), sum(key) FROM audit";
    let imported = new.ns.psql("db-0", &new.ns.secret("db-credentials", "uri"), rows).unwrap();
    assert_eq!(imported, patroni.ns.psql(&leader, "host=/tmp user=postgres dbname=app", rows).unwrap());
    assert!(imported.split('|').next().unwrap().parse::<u64>().unwrap() >= writer.acked());
    let own = Writer::on(&new);
    new.switch_to(&new.followers()[0]);
    own.lost_nothing();
}

#[test]
fn a_standby_of_a_shard_that_is_lost_takes_over_only_by_force() {
    let old = Shard::start("lost", Engine::Postgres, json!({"replicas": 1}));
    old.sql("db-0", "CREATE TABLE t AS SELECT 7");
    let mut spec = streaming(false);
    spec["image"] = "postgres:17".into();
    let new = Shard::apply("standby", Engine::Postgres, spec);
    let uri =
        format!("postgresql://postgres:{}@db-leader.{}.svc/app", old.ns.secret("db-admin", "password"), old.ns.name);
    new.ns.create_secret("old", json!({"uri": uri, "ca.crt": old.ns.secret("db-credentials", "ca.crt")}));
    new.ns.stalled(Kind::Shard, Shard::NAME, &["the server runs PostgreSQL 18 and the image has 17"]);
    new.change(json!({"image": "postgres:18"}));
    new.says("Ready", "False", &["CaughtUp"]);

    old.ns.delete(Kind::Shard, Shard::NAME);
    new.says("Ready", "False", &["does not receive"]);
    new.change(streaming(true));
    new.says("Ready", "False", &["force-leader"]);
    new.ns.annotate(Kind::Shard, Shard::NAME, keys::FORCE_LEADER, Some("db-0"));
    new.ready();
    assert_eq!(new.sql(&new.followers()[0], "TABLE t"), "7");
}
