use crate::harness::*;

#[test]
fn killing_the_operator_during_bring_up_runs_no_job_twice() {
    let ns = Namespace::new("kill");
    let task = json!({"template": script(None, "sleep 1")});
    let scheduler = json!({"template": idle("1"), "initUser": task, "archive": task});
    let jobs = json!([{"name": "seed", "dependsOn": ["archive"], "template": script(None, "sleep 1")}]);
    let mut operator = active_operator();
    ns.apply(&resource(
        Kind::Cluster,
        "shop",
        json!({"tablets": [Engine::Valkey.group("db", 1)], "scheduler": scheduler, "jobs": jobs}),
    ));
    for job in ["init-user", "archive", "seed"] {
        let running = eventually(&format!("{job} starts"), || ns.of_part(Kind::Job, job).pop());
        kill_operator(&operator);
        // Even a clean-up that comes before anybody has seen the outcome.
        until("it has ended", || ns.find(Kind::Job, running.name()).unwrap().true_condition("Complete").is_some());
        ns.delete(Kind::Job, running.name());
        operator = active_operator();
    }
    ns.ready(Kind::Cluster, "shop");
    assert_eq!(["init-user", "archive", "seed"].map(|job| ns.jobs_created(&format!("shop-{job}"))), [1, 1, 1]);
}

#[test]
fn without_the_control_plane_a_shard_serves_and_after_it_an_unreadable_neighbour_harms_nobody() {
    let shard = Shard::start("outage", Engine::Postgres, json!({}));
    let (ns, writer, term) = (&shard.ns, Writer::on(&shard), shard.term());
    let stopped = stop_operator();
    let mut unreadable = Engine::Valkey.spec();
    unreadable["keyRange"] = "80-40".into();
    ns.apply(&resource(Kind::Shard, "bad", unreadable));
    shard.change(json!({"config": {"work_mem": "5MB"}}));
    assert_eq!(ns.get(Kind::Shard, "bad").at("/status/observedGeneration"), -1);
    assert!(
        ns.try_kubectl(&["wait", "--for=condition=Ready", "shard/db", "--timeout=1s"], "").is_err(),
        "ready for a spec that nobody has seen"
    );

    let frozen = freeze_api();
    for _ in 0..4 {
        writer.progresses();
        std::thread::sleep(std::time::Duration::from_millis(1500));
    }
    drop((frozen, stopped));
    ns.stalled(Kind::Shard, "bad", &["spec.keyRange", "its start must come before its end"]);
    shard.ready();
    assert_eq!((shard.term(), writer.report()["stretches"].as_array().unwrap().len()), (term, 1));
    writer.lost_nothing();
}

#[test]
#[ignore = "make test-all runs it"]
fn upgrading_the_operator_restarts_and_rewrites_nothing() {
    let ns = Namespace::new("upgrade");
    ns.apply(&resource(
        Kind::Cluster,
        "shop",
        json!({"tablets": [Engine::Valkey.group("db", 2)], "scheduler": {"template": idle("1")}}),
    ));
    ns.ready(Kind::Cluster, "shop");
    let pods = || {
        ns.list(Kind::Pod, "")
            .iter()
            .map(|pod| (pod.uid().to_owned(), pod.count("/status/containerStatuses/0/restartCount")))
            .collect::<Vec<_>>()
    };
    let agent = || ns.get(Kind::Pod, "shop-db-0").text("/spec/initContainers/0/image").unwrap().to_owned();
    let (before, old_agent) = (pods(), agent());

    let upgrade = |tag: &str| {
        format!("helm upgrade shardwright charts/shardwright -n {OPERATOR} --reuse-values --set image.tag={tag} --wait")
    };
    let back = upgrade(old_agent.rsplit(':').next().unwrap());
    let _restore = Fault::until_dropped(move || drop(sh(&back)));
    let writes = ns.writes().len();
    sh(&upgrade("next"));
    active_operator();
    throughout(3, "no pod restarts", || pods() == before);
    assert_eq!((agent(), &ns.writes()[writes..]), (old_agent, &[][..]));

    ns.annotate(Kind::Cluster, "shop", keys::RESTART, Some("for the new agent"));
    until("the new agent has arrived", || agent().ends_with(":next"));
}

#[test]
#[ignore = "make test-all runs it"]
fn large_unrelated_objects_never_reach_the_operator() {
    let ns = Namespace::new("bulk");
    let operator = processes(&active_operator()).remove(0);
    let received = || {
        let devices = std::fs::read_to_string(format!("/proc/{}/net/dev", operator.pid.as_raw_nonzero())).unwrap();
        devices
            .lines()
            .find_map(|line| line.trim().strip_prefix("eth0:")?.split_whitespace().next()?.parse::<usize>().ok())
            .unwrap()
    };
    let (before, bulk) = (received(), hex::encode(runtime::random(400_000).unwrap()));
    for index in 0..20 {
        ns.create_secret(&format!("bulk-{index}"), json!({"bulk": bulk}));
        ns.create(Kind::ConfigMap, json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("bulk-{index}")}, "data": {"bulk": bulk}}));
    }
    ns.apply(&resource(Kind::Cluster, "after", json!({"secrets": [{"name": "a", "keys": [{"name": "a"}]}]})));
    ns.ready(Kind::Cluster, "after");
    assert!(received() - before < 40 * bulk.len() / 10, "the operator received {} bytes", received() - before);
}

#[test]
fn a_replica_that_lost_the_lease_stands_by_and_can_take_it_again() {
    let first = active_operator();
    let paused = freeze(processes(&first));
    let second =
        eventually("the standby takes over", || Some(active_operator()).filter(|pod| pod.uid() != first.uid()));
    drop(paused);
    let _paused = freeze(processes(&second));
    let again = eventually("the first takes over", || Some(active_operator()).filter(|pod| pod.uid() == first.uid()));
    let restarts = |pod: &Object| pod.count("/status/containerStatuses/0/restartCount");
    assert_eq!(restarts(&again), restarts(&first));
}
