use crate::conformance;
use crate::harness::*;

/// Serves its own working directory.
fn web(name: &str, probe: Option<&str>) -> Value {
    let mut commands =
        json!({"start": {"run": ["sh", "-c", r#"trap exit TERM; httpd -f -p "$SHARDWRIGHT_PORT" & wait"#]}});
    if let Some(probe) = probe {
        commands["probe"] = json!({"run": ["sh", "-c", probe], "timeout": "1s"});
    }
    let files = json!({"page": r#"{"edition": 1, "greeting": {{ config.greeting | default("") | quote }}}"#});
    resource(Kind::Engine, name, json!({"commands": commands, "files": files}))
}

fn tablets(engine: &str) -> Value {
    json!({"engine": engine, "image": "busybox:1", "replicas": 1, "storage": {"size": "1Gi"}, "minReadySeconds": 0})
}

fn page(ns: &Namespace, pod: &str) -> Value {
    http(ns.get(Kind::Pod, pod).text("/status/podIP").unwrap_or_default(), 8080, "/page", None).unwrap_or_default()
}

fn edit(ns: &Namespace) {
    ns.patch(Kind::Engine, "web", json!({"spec": {"files": {"page": r#"{"edition": 2}"#}}}));
}

#[test]
#[ignore = "make test-all runs it"]
fn an_engine_with_only_start_runs_one_tablet_says_what_is_off_and_rolls_out_when_edited() {
    let (ns, greeting) = (Namespace::new("start"), r#"$(exit) {{ 1 + 1 }} "; \"#);
    let mut spec = tablets("web");
    spec["config"] = json!({"greeting": greeting});
    ns.apply(&resource(Kind::Shard, "db", spec));
    ns.stalled(Kind::Shard, "db", &["spec.engine", "add an Engine"]);
    ns.apply(&web("web", None));
    let shard = ns.ready(Kind::Shard, "db");
    assert_eq!(page(&ns, "db-0"), json!({"edition": 1, "greeting": greeting}));
    let off = text(&shard.true_condition("FeaturesOff").unwrap()["message"]);
    assert!(
        ["Replication (no commands.probe)", "LiveSettings (no commands.reload)"].iter().all(|part| off.contains(part)),
        "{off}"
    );

    edit(&ns);
    until("the edit has rolled out", || page(&ns, "db-0")["edition"] == 2);
    ns.ready(Kind::Shard, "db");
    let pod = ns.get(Kind::Pod, "db-0");
    ns.patch(Kind::Shard, "db", json!({"spec": {"replicas": 3}}));
    ns.stalled(Kind::Shard, "db", &["spec.replicas: Replication is off"]);
    ns.patch(Kind::Shard, "db", json!({"spec": {"replicas": 1}}));
    for (mistake, complaint) in
        [(json!({"port": 8081}), "spec.port is fixed"), (json!({"files": {"page": "{{"}}), "spec.files.page")]
    {
        ns.patch(Kind::Engine, "web", json!({"spec": mistake}));
        ns.stalled(Kind::Shard, "db", &["in Engine web", complaint]);
    }
    ns.delete(Kind::Engine, "web");
    ns.stalled(Kind::Shard, "db", &["there is no engine"]);
    assert_eq!(ns.get(Kind::Pod, "db-0").uid(), pod.uid());
    ns.delete(Kind::Pod, "db-0");
    until("it is repaired without its Engine", || {
        ns.get(Kind::Pod, "db-0").uid() != pod.uid() && page(&ns, "db-0")["edition"] == 2
    });
}

#[test]
fn an_edited_engine_waits_for_its_clusters_approval() {
    let (ns, mut group) = (Namespace::new("approve"), tablets("web"));
    group["name"] = "db".into();
    ns.apply(&web("web", None));
    ns.apply(&resource(Kind::Cluster, "shop", json!({"tablets": [group], "update": {"policy": "Manual"}})));
    ns.ready(Kind::Cluster, "shop");
    edit(&ns);
    let held =
        ns.when(Kind::Cluster, "shop", "is held", |cluster| cluster.text("/status/update/phase") == Some("Held"));
    throughout(2, "the old edition runs", || page(&ns, "shop-db-0")["edition"] == 1);
    ns.annotate(Kind::Cluster, "shop", keys::APPROVE, held.text("/status/revision"));
    until("the edit has rolled out", || page(&ns, "shop-db-0")["edition"] == 2);
    ns.ready(Kind::Cluster, "shop");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_probe_that_hangs_floods_or_prints_nonsense_is_named_and_gives_no_role() {
    let ns = Namespace::new("probes");
    let cases = [
        ("hangs", "sleep 600", "ran past its timeout of 1s"),
        ("floods", "yes", "printed over 64 KiB"),
        ("rants", "yes >&2", "printed over 1024 KiB"),
        ("babbles", "echo leader", r#"printed "leader", which is no state"#),
    ];
    for (name, probe, _) in cases {
        ns.apply(&web(name, Some(probe)));
        ns.apply(&resource(Kind::Shard, name, tablets(name)));
    }
    for (name, _, complaint) in cases {
        ns.stalled(Kind::Shard, name, &["commands.probe", complaint]);
        let shard = ns.get(Kind::Shard, name);
        assert_eq!((shard.text("/status/leader"), shard.text("/status/tablets/0/role")), (None, None));
        ns.patch(Kind::Engine, name, json!({"spec": {"commands": {"probe": null}}}));
    }
    cases.into_iter().for_each(|(name, ..)| drop(ns.ready(Kind::Shard, name)));
}

pub fn raft() -> Engine {
    sh("scripts/sandbox images localhost/etcd-with-shell:sandbox");
    Engine::from_profile("tests/conformance/raft.yaml")
}

#[test]
#[ignore = "make test-all runs it"]
fn a_consensus_engine_loses_nothing_to_switchovers_deleted_pods_kills_and_hangs() {
    conformance::leadership_moves_without_loss(raft());
}

#[test]
#[ignore = "make test-all runs it"]
fn members_join_and_leave_a_consensus_engine_without_loss() {
    conformance::scales_under_load(raft());
}

#[test]
#[ignore = "make test-all runs it"]
fn mariadb_keeps_a_large_statement_that_no_follower_had_applied_and_lets_nobody_write_on_a_follower() {
    let shard = Shard::start("large", Engine::from_profile("tests/conformance/mariadb.yaml"), json!({}));
    let password = format!("--password={}", shard.ns.secret("db-admin", "password"));
    let sql = |tablet: &str, sql: &str| {
        shard
            .ns
            .try_kubectl(&["exec", tablet, "--", "mariadb", "-Nh127.0.0.1", "-uroot", &password, "app", "-e", sql], "")
    };
    let (leader, followers) = (shard.leader(), shard.followers());
    sql(&leader, "CREATE TABLE large (id int PRIMARY KEY, text longtext)").unwrap();
    for follower in &followers {
        assert!(sql(follower, "CREATE TABLE stray (id int)").unwrap_err().contains("read-only"));
        sql(follower, "STOP SLAVE SQL_THREAD").unwrap();
    }
    sql(&leader, "INSERT INTO large SELECT seq, REPEAT('x', 10000) FROM seq_1_to_3000").unwrap();
    let _down = freeze(processes(&shard.pod(&leader)));
    // One finds the statement after a restart, the other without.
    engine_process(&shard.pod(&followers[0])).signal(Signal::KILL);
    assert_eq!(sql(&shard.new_leader(&leader), "SELECT COUNT(*) FROM large").unwrap(), "3000");
    for follower in &followers {
        until("it has every row", || sql(follower, "SELECT COUNT(*) FROM large").as_deref() == Ok("3000"));
    }
}
