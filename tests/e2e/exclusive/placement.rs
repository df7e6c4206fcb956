use crate::harness::*;

/// Logs its file whenever that changes, as a real worker would take it in.
fn worker() -> Value {
    let watch = r#"while :; do now=$(cat /etc/shardwright/assignments.json); [ "$now" = "$last" ] || echo "$now"; last=$now; sleep 0.3; done"#;
    script(Some("busybox:1"), watch)
}

/// Every version of its file that a worker has read, as the units of each Workload.
fn readings(ns: &Namespace, pod: &str) -> Vec<Vec<(String, u64)>> {
    let units = |entry: &Value| {
        entry["units"]
            .as_array()
            .unwrap()
            .iter()
            .map(|unit| (text(&entry["name"]).to_owned(), unit.as_u64().unwrap()))
            .collect::<Vec<_>>()
    };
    let log = ns.try_kubectl(&["logs", pod, "--request-timeout=5s"], "").unwrap_or_default();
    log.lines().map(|line| yaml(line)["workloads"].as_array().unwrap().iter().flat_map(units).collect()).collect()
}

/// Waits until the workers that a Workload's status names have read each of its units once.
fn delivered(ns: &Namespace, name: &str, replicas: u64) -> Vec<String> {
    eventually(&format!("workers have read {replicas} units"), || {
        let workload = ns.get(Kind::Workload, name);
        let pods: Vec<String> =
            workload.list("/status/placements").iter().map(|entry| text(&entry["pod"]).into()).collect();
        let mut units: Vec<u64> = pods
            .iter()
            .filter_map(|pod| readings(ns, pod).pop())
            .flatten()
            .filter(|(own, _)| own == name)
            .map(|(_, unit)| unit)
            .collect();
        units.sort();
        (workload.observed() && units == (0..replicas).collect::<Vec<_>>()).then_some(pods)
    })
}

#[test]
#[ignore = "make test-all runs it"]
fn workers_read_their_units_while_the_pool_grows_loses_a_node_and_compacts() {
    let ns = Namespace::new("place");
    let placement = json!({"exec": "workers", "capacity": 4, "autoscale": {"min": 1, "max": 8, "quietPeriod": "3s"}});
    ns.apply(&resource(Kind::Cluster, "shop", json!({"exec": [{"name": "workers", "replicas": 1, "template": worker()}], "scheduler": {"placement": placement}})));
    ns.apply(&resource(
        Kind::Workload,
        "clicks",
        json!({"scheduler": "shop", "replicas": 2, "data": {"topic": "it's \"quoted\""}}),
    ));
    let size = || ns.get(Kind::StatefulSet, "shop-workers").count("/spec/replicas");
    delivered(&ns, "clicks", 2);
    assert_eq!(
        yaml(&ns.kubectl("exec shop-workers-0 -- cat /etc/shardwright/assignments.json"))["workloads"][0]["data"]["topic"],
        "it's \"quoted\""
    );

    ns.kubectl("scale workload clicks --replicas=11");
    let pods = delivered(&ns, "clicks", 11);
    assert_eq!((pods.len(), size()), (3, 3));
    ns.ready(Kind::Cluster, "shop");

    let node = |pod: &String| ns.get(Kind::Pod, pod).text("/spec/nodeName").unwrap().to_owned();
    let operator = active_operator();
    let lost = pods.iter().map(node).find(|node| operator.text("/spec/nodeName") != Some(node)).unwrap();
    let off = power_off(&lost);
    ns.when(Kind::Workload, "clicks", "has left the node", |workload| {
        workload.list("/status/placements").iter().all(|entry| node(&text(&entry["pod"]).into()) != lost)
    });
    delivered(&ns, "clicks", 11);
    assert!(size() > 3);
    let snapshot = yaml(&sh(&format!("shardwright snapshot shop -n {}", ns.name)));
    assert!(
        snapshot["pods"].as_array().unwrap().iter().any(|pod| pod["unschedulable"] == "its node is unreachable"),
        "{snapshot}"
    );
    drop(off);

    ns.kubectl("scale workload clicks --replicas=3");
    until("the pool has shrunk", || size() == 1);
    assert_eq!(delivered(&ns, "clicks", 3), ["shop-workers-0"]);
    ns.ready(Kind::Cluster, "shop");
}

#[test]
fn three_tenants_at_once_overfill_no_worker_though_the_operator_is_killed() {
    let ns = Namespace::new("tenants");
    let manual = std::fs::read_to_string("docs/placement.md").unwrap();
    let snippet =
        manual.split("```yaml\n").find(|block| block.starts_with("spec:")).unwrap().split("```").next().unwrap();
    let mut template = planner::render::pod::overlay(
        &worker(),
        &api::template::PodTemplate(yaml(&snippet.replace("name: worker", "name: main"))),
    );
    template["metadata"]["labels"] = json!({"app": "mine"});
    planner::render::pod::restrict(&mut template, 65532);
    ns.apply(&resource(
        Kind::StatefulSet,
        "mine",
        json!({"replicas": 2, "selector": {"matchLabels": {"app": "mine"}}, "template": template}),
    ));
    ns.apply(&resource(
        Kind::Scheduler,
        "solo",
        json!({"placement": {"statefulSet": "mine", "capacity": 10, "strategy": "Pack"}}),
    ));
    let totals = |what: &str, expected: [u32; 3]| {
        ns.when(Kind::Scheduler, "solo", what, |scheduler| {
            ["schedulablePods", "placed", "pending"].map(|total| scheduler.count(&format!("/status/placement/{total}")))
                == expected
        })
    };
    totals("has its pods", [2, 0, 0]);

    let operator = active_operator();
    ["a", "b", "c"].into_iter().for_each(|name| {
        ns.create(Kind::Workload, resource(Kind::Workload, name, json!({"scheduler": "solo", "replicas": 10})))
    });
    kill_operator(&operator);
    totals("shows the excess", [2, 20, 10]);
    ns.when(Kind::Workload, "c", "says why", |workload| workload.condition("Ready").unwrap()["reason"] == "NoCapacity");
    until("both workers are full", || {
        ["mine-0", "mine-1"].iter().all(|pod| readings(&ns, pod).last().is_some_and(|units| units.len() == 10))
    });
    assert!(["mine-0", "mine-1"].iter().flat_map(|pod| readings(&ns, pod)).all(|units| units.len() <= 10));

    ns.patch(Kind::Scheduler, "solo", json!({"spec": {"placement": {"capacity": 6}}}));
    totals("has trimmed", [2, 12, 18]);
    ns.annotate(Kind::Pod, "mine-1", keys::UNSCHEDULABLE, Some("true"));
    totals("has emptied the annotated pod", [1, 6, 24]);
    ns.annotate(Kind::Pod, "mine-1", keys::UNSCHEDULABLE, None);

    ns.patch(Kind::Scheduler, "solo", json!({"spec": {"placement": {"autoscale": {"max": 3}}}}));
    totals("has grown", [3, 18, 12]);
    ns.kubectl("scale statefulset mine --replicas=2");
    ns.stalled(Kind::Scheduler, "solo", &["something else sets the replicas"]);
    assert_eq!(ns.get(Kind::StatefulSet, "mine").count("/spec/replicas"), 2);

    ns.apply(&resource(Kind::Workload, "big", json!({"scheduler": "solo", "data": {"a": "x".repeat(5000)}})));
    ns.stalled(Kind::Workload, "big", &["spec.data", "4096"]);
    ns.kubectl("autoscale workload a --min=12 --max=20");
    until("the HPA has scaled it", || ns.get(Kind::Workload, "a").count("/spec/replicas") == 12);
}
