use std::fs;
use std::process::{Command, Stdio};

use crate::harness::*;

fn query(expression: &str) -> Option<Vec<Value>> {
    let encoded = percent_encoding::utf8_percent_encode(expression, percent_encoding::NON_ALPHANUMERIC);
    http("127.0.0.1", 9090, &format!("/api/v1/query?query={encoded}"), None)?["data"]["result"].as_array().cloned()
}

/// Scrapes the ports that the chart's PodMonitors name. Debian's build cannot discover pods by itself.
fn prometheus(ns: &Namespace) -> Fault {
    let directory = format!("{}/prometheus-{}", sandbox_directory(), ns.name);
    let job = |pods: Vec<Object>, name: &str| {
        let target = |pod: &Object| {
            let port = pod.list("/spec/containers/0/ports").iter().find(|port| port["name"] == name).unwrap();
            let address = format!("{}:{}", pod.text("/status/podIP").unwrap(), port["containerPort"]);
            json!({"targets": [address], "labels": {"namespace": pod.namespace()}})
        };
        json!({"job_name": name, "honor_labels": true, "static_configs": pods.iter().map(target).collect::<Value>()})
    };
    let jobs = [
        job(operator_pods(), "http"),
        job(
            [keys::TABLET, keys::POOLER, keys::ROUTER].map(|label| ns.list(Kind::Pod, label)).concat(),
            "agent-metrics",
        ),
    ];
    let config = json!({"global": {"scrape_interval": "2s"}, "scrape_configs": jobs});
    fs::write(format!("{directory}.yaml"), config.to_string()).unwrap();
    let flags = [
        format!("--config.file={directory}.yaml"),
        format!("--storage.tsdb.path={directory}"),
        "--web.listen-address=127.0.0.1:9090".into(),
    ];
    let mut server = Command::new("prometheus").args(flags).stderr(Stdio::null()).spawn().unwrap();
    Fault::until_dropped(move || drop(server.kill().and_then(|()| server.wait())))
}

#[test]
fn prometheus_scrapes_operator_and_agents_and_every_panel_and_alert_has_its_data() {
    let shard =
        Shard::backed_up("metrics", Engine::Postgres, json!({"pooler": {"image": "pgbouncer:1", "replicas": 1}}));
    for engine in [Engine::Valkey, Engine::Etcd] {
        let mut spec = engine.spec();
        spec["replicas"] = 1.into();
        shard.ns.apply(&resource(Kind::Shard, &engine.name(), spec));
    }
    let mut routed = Engine::Postgres.group("db", 1);
    routed["router"] = json!({"replicas": 1});
    shard.ns.apply(&resource(Kind::Cluster, "routed", json!({"tablets": [routed]})));
    shard.ready();
    shard.ns.ready(Kind::Cluster, "routed");
    ["valkey", "etcd"].iter().for_each(|name| drop(shard.ns.ready(Kind::Shard, name)));
    let (ns, _prometheus) = (&shard.ns, prometheus(&shard.ns));
    let spec = json!({"exec": [{"name": "workers", "template": idle("1")}], "scheduler": {"placement": {"exec": "workers", "capacity": 2}}});
    ns.apply(&resource(Kind::Cluster, "shop", spec));
    ns.apply(&resource(Kind::Workload, "clicks", json!({"scheduler": "shop", "replicas": 5})));
    shard.switch_to(&shard.followers().remove(0));
    engine_process(&shard.pod(&shard.leader())).signal(Signal::KILL);
    shard.when("has failed over", |shard| {
        shard.text("/status/lastFailover/duration").is_some() && shard.true_condition("Ready").is_some()
    });

    ns.expect("connect valkey -- GET nothing", 0, &[]);

    let has_data = |expression: &str| until(expression, || query(expression).is_some_and(|series| !series.is_empty()));
    let own = format!("namespace=\"{}\"", ns.name);
    for expression in [
        "count(up == 1) == 10 and sum(shardwright_operator_active) == 1".into(),
        format!("shardwright_tablet_role{{role=\"leader\", tablet=\"{}\"}} == 1", shard.leader()),
        "count(shardwright_tablet_lag_seconds < 10) == 2".into(),
        format!("count(shardwright_component_state{{{own}, name=\"db\", state=\"Ready\"}}) == 6"),
        format!("shardwright_pending_units{{{own}}} == 3"),
        "shardwright_switchover_duration_seconds_sum{phase=\"Succeeded\"} > 0".into(),
        "shardwright_failover_duration_seconds_sum > 0".into(),
        format!("shardwright_backup_age_seconds{{{own}}} < 3600"),
        "count(shardwright_tablet_archive_lag_seconds < 10) == 1".into(),
        "count(shardwright_postgres_size_bytes > 2e7) == 4 and count(shardwright_tablet_lag_bytes) == 2".into(),
        "count(shardwright_postgres_slot_active == 1) == 2".into(),
        "shardwright_valkey_misses_total == 1".into(),
        "shardwright_etcd_size_bytes > 0 and shardwright_etcd_quota_bytes == 2 ^ 31".into(),
    ] {
        has_data(&expression);
    }
    ns.expect("status shop", 0, &["3 pending", "NoCapacity in workload/clicks", "snapshot shop"]);
    let [dashboard, alerts] = ["dashboard.json", "alerts.yaml"]
        .map(|file| fs::read_to_string(format!("charts/shardwright/monitoring/{file}")).unwrap());
    for panel in yaml(&dashboard)["panels"].as_array().unwrap() {
        has_data(&text(&panel["targets"][0]["expr"]).replace("$namespace", &ns.name));
    }
    alerts
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("shardwright_"))
        .for_each(has_data);
}
