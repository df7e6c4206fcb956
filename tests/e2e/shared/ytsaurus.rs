//! The example with mock programs, since YTsaurus itself cannot be had here.

use sha2::{Digest, Sha256};

use crate::harness::*;

const MOCK: &str = "localhost/ytsaurus-mock:sandbox";

#[test]
#[ignore = "make test-all runs it"]
fn the_ytsaurus_example_starts_in_order_and_updates_in_safe_mode() {
    sh(&format!("scripts/sandbox images {MOCK}"));
    let ns = Namespace::new("yt");
    let ports = [
        ("master", 9010),
        ("scheduler", 9011),
        ("data-node", 9012),
        ("rpc-proxy", 9013),
        ("controller-agent", 9014),
        ("http-proxy", 9016),
        ("discovery", 9020),
        ("tablet-node", 9022),
        ("exec-node", 9029),
    ];
    let mut files = json!({"client.yson": "{}"});
    ports.iter().for_each(|(server, port)| files[format!("ytserver-{server}.yson")] = port.to_string().into());
    ns.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "yt-config"}, "data": files}));
    examples("ytsaurus", &[("ytsaurus/ytsaurus:stable", MOCK)]).iter().for_each(|manifest| ns.apply(manifest));
    ns.ready(Kind::Cluster, "yt");

    let position = |resource: &str, stem: &str| {
        let is_it = |entry: &Value| {
            entry["objectRef"]["resource"] == resource && text(&entry["objectRef"]["name"]).starts_with(stem)
        };
        ns.writes().iter().position(is_it).unwrap_or_else(|| panic!("no {resource} {stem}"))
    };
    let (archive, scheduler) = (position("jobs", "yt-archive"), position("statefulsets", "yt-scheduler"));
    let order = [
        position("pods", "yt-master-0"),
        position("statefulsets", "yt-exec-nodes"),
        position("secrets", "yt-scheduler-token"),
        scheduler,
        position("jobs", "yt-init-user"),
        archive,
    ];
    assert!(order.is_sorted() && (order[0]..archive).contains(&position("pods", "yt-tnd")), "{order:?}");

    let commands = |job: &str| ns.kubectl(&format!("logs job/{}", ns.of_part(Kind::Job, job)[0].name()));
    let token =
        format!("//sys/cypress_tokens/{}", hex::encode(Sha256::digest(ns.secret("yt-scheduler-token", "token"))));
    let registration = [
        r#"yt create user --attributes {name="operation_archivarius"} --ignore-existing"#,
        &format!("yt create map_node {token} --ignore-existing"),
        &format!("yt set {token}/@user operation_archivarius"),
        "yt add-member operation_archivarius superusers",
    ];
    assert_eq!(commands("init-user"), registration.join("\n"));
    let migration = commands("archive");
    let older_tool = format!("init_operation_archive --force --latest --proxy yt-http.{}.svc\n", ns.name);
    assert!(migration.starts_with(&older_tool) && migration.ends_with("enable_job_reporter %true"), "{migration}");

    let old = ns.get(Kind::Pod, "yt-master-0");
    ns.patch(Kind::ConfigMap, "yt-config", json!({"data": {"client.yson": "{ }"}}));
    until("safe mode is left", || ns.jobs_created("yt-leave-safe-mode") == 1);
    ns.ready(Kind::Cluster, "yt");
    let [enter, leave] = ["enter-safe-mode", "leave-safe-mode"].map(|job| ns.of_part(Kind::Job, job).remove(0));
    let update = enter.time("/status/completionTime").unwrap()..=leave.created();
    let servers = ns.list(Kind::Pod, "!job-name");
    assert!(servers.len() == 13 && servers.iter().all(|pod| pod.uid() != old.uid() && update.contains(&pod.created())));
    assert_eq!(commands("enter-safe-mode"), "yt set //sys/@enable_safe_mode %true");
    assert_eq!(commands("leave-safe-mode"), "yt set //sys/@enable_safe_mode %false");
}
