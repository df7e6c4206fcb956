use crate::harness::*;

#[test]
fn django_pgbench_and_three_drivers_live_through_two_splits_a_switchover_a_rollout_and_a_migration() {
    let group = Routed::start("django", json!({"sharding": {"tables": {"tenants": "id"}}}), |_| json!({}));
    let ns = &group.ns;
    let login = [
        ("PGHOST", group.routers()[0].text("/status/podIP").unwrap().into()),
        ("PGDATABASE", "app".into()),
        ("PGUSER", ns.secret(Routed::SECRET, "username")),
        ("PGPASSWORD", ns.secret(Routed::SECRET, "password")),
    ];
    let django =
        |script: &str| Application::start("python", &["-B", "tests/databases/django/serve.py", script], &login);
    django("migrate").goes_on();
    let sharding = group.changed(json!({"shards": 2})).to_string();
    let found = yaml(&ns.plugin("sharding shop -f - -o json", &sharding).1);
    for statement in found["blockers"].as_array().unwrap().iter().flat_map(|it| it["statements"].as_array().unwrap()) {
        let connect =
            ["shardwright", "-n", &ns.name, "connect", "shop", "--admin", "--", "-d", "app", "-c", text(statement)];
        run("kubectl", &connect, "").unwrap();
    }
    let drivers = [("python", "asyncpg_client.py"), ("node", "node.js"), ("java", "Jdbc.java")]
        .map(|(program, script)| Application::start(program, &[&format!("tests/clients/{script}")], &login));
    let applications: Vec<_> = drivers.into_iter().chain([django("requests")]).collect();
    let (pgbench, routers) = (group.transfers("--rate=30", false), group.routers());
    let all_go_on = || {
        pgbench.goes_on();
        applications.iter().for_each(Application::goes_on);
    };
    all_go_on();

    group.change(json!({"shards": 2}));
    ns.has_only_shards(&Routed::HALVES, || ());
    all_go_on();
    let quarters = ["shop-db-40-80", "shop-db-80-c0", "shop-db-c0-x", "shop-db-x-40"];
    group.change(json!({"shards": 4}));
    ns.has_only_shards(&quarters, || ());
    all_go_on();
    ns.expect("switchover shop-db-x-40", 0, &[]);
    all_go_on();
    // A transfer that is open on one shard may then wait for the other.
    for _ in 0..3 {
        ns.has_only_shards(&quarters, || ());
        std::thread::scope(|scope| {
            for shard in quarters {
                scope.spawn(move || ns.expect(&format!("switchover {shard}"), 0, &[]));
            }
        });
        all_go_on();
    }
    group.change(json!({"resources": {"requests": {"memory": "33Mi"}}}));
    ns.has_only_shards(&quarters, || ());
    all_go_on();
    django("alter").goes_on();
    all_go_on();

    group.has_whole_transfers();
    django("check").goes_on();
    // Copies are compared only while nobody writes them.
    drop(applications);
    assert!(group.routers().iter().map(Object::uid).eq(routers.iter().map(Object::uid)));
    ns.expect("sharding shop", 0, &["The copies of the whole tables agree"]);
    group.sql("INSERT INTO auth_group (name) VALUES ('staff')");
    ns.expect("connect shop-db-c0-x -- -c TRUNCATE/**/auth_group/**/CASCADE", 0, &[]);
    ns.expect("sharding shop", 0, &["The copies of public.auth_group in database app differ", "shop-db-c0-x"]);
}

#[test]
fn transfers_stay_whole_while_routers_leaders_nodes_and_the_operator_are_killed_and_through_an_upgrade() {
    let db = json!({"shards": 2, "replicas": 3, "image": "postgres:17", "majorVersion": 17});
    let group = Routed::start("transfers", db, |_| json!({}));
    let (ns, mut random) = (&group.ns, fastrand::Rng::with_seed(1));
    let (_pgbench, mut made) = (group.transfers("--rate=200", true), 0);
    let mut go_on = || {
        let before = std::mem::replace(&mut made, group.has_whole_transfers());
        until("more transfers are made", || group.has_whole_transfers() > before.max(made));
    };
    for step in 0..8 {
        let leader = ns
            .get(Kind::Shard, Routed::HALVES[random.usize(..2)])
            .text("/status/leader")
            .map(|it| ns.get(Kind::Pod, it));
        match step % 4 {
            0 | 1 => processes(&group.routers()[step % 2]).iter().for_each(|it| it.signal(Signal::KILL)),
            2 => leader.iter().for_each(|pod| engine_process(pod).signal(Signal::KILL)),
            _ => {
                kill_operator(&active_operator());
                leader.iter().flat_map(processes).for_each(|it| it.signal(Signal::KILL));
            }
        }
        go_on();
        ns.ready(Kind::Cluster, "shop");
    }
    for node in ["node1", "node2"] {
        let fault = power_off(node);
        go_on();
        drop(fault);
        ns.ready(Kind::Cluster, "shop");
    }

    group.change(json!({"image": "postgres:18", "majorVersion": 18}));
    until("both shards are upgraded", || {
        Routed::HALVES.iter().all(|shard| {
            ns.plugin(&format!("connect {shard} -- -Atc SELECT(version())"), "").1.contains("PostgreSQL 18")
        })
    });
    ns.ready(Kind::Cluster, "shop");
    go_on();
}

#[test]
fn a_restore_to_any_moment_tears_no_transfer_and_leaves_nothing_prepared() {
    let group = Routed::start("moments", json!({"shards": 2, "replicas": 1}), |ns| json!({"backup": ns.store(None)}));
    let ns = &group.ns;
    ns.when(Kind::Cluster, "shop", "is backed up", |cluster| cluster.true_condition("BackedUp").is_some());
    let pgbench = group.transfers("", false);
    let moments = [(); 3].map(|()| {
        pgbench.goes_on();
        jiff::Timestamp::now()
    });
    pgbench.goes_on();
    ns.kubectl("delete pod pgbench --grace-period=1");
    let mut later = group.has_whole_transfers();
    for (number, moment) in moments.iter().enumerate().rev() {
        ns.succeeds(Kind::Restore, &format!("back-{number}"), json!({"cluster": "shop", "time": moment}));
        ns.ready(Kind::Cluster, "shop");
        let transfers = group.has_whole_transfers();
        assert!((1..std::mem::replace(&mut later, transfers)).contains(&transfers));
        for shard in Routed::HALVES {
            ns.expect(&format!("connect {shard} -- -c SELECT/**/FROM/**/pg_prepared_xacts"), 0, &["(0 rows)"]);
        }
    }
}
