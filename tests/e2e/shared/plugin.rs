use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::harness::*;

fn cause(ns: &Namespace, reason: &str) -> Value {
    eventually(&format!("the cause is {reason}"), || {
        let cause = yaml(&ns.plugin("status shop -o json", "").1)["items"][0]["cause"].take();
        (cause["reason"] == reason).then_some(cause)
    })
}

/// The steps that `diff` foresees, as `action object`.
fn foreseen(ns: &Namespace, manifest: &Value) -> Vec<String> {
    let (code, output) = ns.plugin("diff -f - -o json", &manifest.to_string());
    let preview = yaml(&output)[&ns.name].take();
    assert_eq!((code, &preview["waiting"]), (1, &json!({})));
    preview["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|step| format!("{} {}", text(&step["action"]), text(&step["object"])))
        .collect()
}

#[test]
#[ignore = "make test-all runs it"]
fn a_new_user_finds_a_wrong_image_and_a_failed_job_fixes_them_previews_an_upgrade_and_moves_a_leader() {
    let ns = Namespace::new("plugin");
    ns.expect("status shop", 1, &["there is no Cluster/shop in namespace"]);
    let job = json!({"name": "seed", "retries": 0, "template": script(Some("busybox:1"), "test -e /gate/open || { echo not yet; exit 3; }")});
    let spec = json!({"tablets": [Engine::Valkey.group("db", 3)], "jobs": [job], "update": {"policy": "Automatic"}});
    let mut manifest = resource(Kind::Cluster, "shop", spec);
    let pod = &mut manifest["spec"]["jobs"][0]["template"]["spec"];
    pod["volumes"] = json!([{"name": "gate", "configMap": {"name": "gate", "optional": true}}]);
    pod["containers"][0]["volumeMounts"] = json!([{"name": "gate", "mountPath": "/gate"}]);
    let right = std::mem::replace(&mut manifest["spec"]["tablets"][0]["image"], "localhost/valkie:9".into());
    ns.apply(&manifest);
    assert_eq!(cause(&ns, "ImagePullFailed")["path"][1], "shop-db");
    ns.expect("status", 0, &["is Stalled", "└─ seed", "cannot pull localhost/valkie:9", "correct the image"]);
    ns.expect("retry shop", 1, &["has no failed job"]);

    manifest["spec"]["tablets"][0]["image"] = right;
    ns.apply(&manifest);
    let failed = cause(&ns, "JobFailed");
    assert!(text(&failed["message"]).contains("exit code 3: not yet") && text(&failed["next"]).contains("retry shop"));
    ns.expect("retry shop", 1, &["exit code 3"]);
    ns.kubectl("create configmap gate --from-literal=open=");
    ns.expect("retry shop", 0, &["Cluster/shop is ready"]);
    assert_eq!(ns.plugin("diff -f -", &manifest.to_string()).0, 0);

    manifest["spec"]["update"]["policy"] = "Manual".into();
    manifest["spec"]["tablets"][0]["image"] = "docker.io/valkey/valkey:9".into();
    let (steps, before) = (foreseen(&ns, &manifest), ns.writes().len());
    ns.apply(&manifest);
    cause(&ns, "UpdateHeld");
    ns.expect("approve shop --revision other", 1, &["the revision that waits is"]);
    ns.expect("approve shop", 0, &["Cluster/shop is ready"]);
    let writes = ns.writes();
    let taken =
        writes[before..].iter().filter(|write| write["responseStatus"]["code"] == 201).filter_map(
            |write| match &write["objectRef"] {
                pod if pod["subresource"] == "eviction" => Some(format!("restart tablet {}", text(&pod["name"]))),
                request => (request["resource"] == "switchovers").then(|| "switch over shop-db".into()),
            },
        );
    let mut taken: Vec<String> = taken.collect();
    taken.dedup();
    assert_eq!((steps[0].as_str(), &steps[1..], taken.len()), ("wait for approval shop", &taken[..], 4));

    let leader = ns.get(Kind::Shard, "shop-db").text("/status/leader").unwrap().to_owned();
    ns.expect("switchover shop", 1, &["choose from shop-db"]);
    ns.expect("switchover shop-db --to nobody", 1, &["nobody is not a tablet"]);
    ns.expect("switchover shop-db", 0, &[&format!("leads in place of {leader}")]);
    let mut shrunk = manifest.clone();
    shrunk["spec"]["tablets"][0]["storage"]["size"] = "1Mi".into();
    let (code, refusal) = ns.plugin("diff -f -", &shrunk.to_string());
    assert!(code == 2 && refusal.contains("cannot shrink"), "{refusal}");
    manifest["spec"]["tablets"][0]["engine"] = "postgres".into();
    let (code, refusal) = ns.plugin("diff -f -", &manifest.to_string());
    assert!(code == 2 && refusal.contains("engine is immutable"));

    let cluster = yaml(&ns.kubectl("get cluster shop -o json --show-managed-fields"));
    let writers =
        cluster["metadata"]["managedFields"].as_array().unwrap().iter().filter(|entry| entry["subresource"].is_null());
    assert!(
        writers.map(|entry| text(&entry["manager"])).all(|manager| manager.starts_with("kubectl")),
        "the operator wrote to a user's resource"
    );
}

#[test]
#[ignore = "make test-all runs it"]
fn every_other_verb_is_followed_to_its_result() {
    let shard = Shard::start("verbs", Engine::Valkey, json!({}));
    let (ns, leader, pods) = (&shard.ns, shard.leader(), shard.pod_uids());
    ns.expect(&format!("drain {leader}"), 0, &["is drained"]);
    assert_ne!(shard.leader(), leader);
    ns.expect(&format!("drain {leader} --undo"), 0, &["is back in service"]);
    ns.expect(&format!("replace {leader}"), 0, &[&format!("db-3 has taken the place of {leader}")]);
    ns.expect("pause shard/db", 0, &["is paused"]);
    ns.expect("status -A", 0, &[&format!("resume shard/db -n {}", ns.name)]);
    ns.expect("restart shard/db", 1, &["is paused"]);
    assert_eq!(ns.plugin("diff -f -", &resource(Kind::Shard, Shard::NAME, shard.engine.spec()).to_string()).0, 0);
    ns.expect("resume shard/db -o yaml", 0, &["goes on", "kind: Shard"]);
    ns.expect("restart shard/db", 0, &["Shard/db is ready"]);
    assert!(shard.pod_uids().iter().all(|uid| !pods.contains(uid)));
    ns.expect("rebalance --dry-run", 0, &["it would take"]);

    let mut watch = Command::new("timeout");
    watch.args(["60", "kubectl", "shardwright", "status", "--watch", "-n", &ns.name]).stdout(Stdio::piped());
    let mut watch = watch.spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let _stop = Fault::until_dropped(move || {
        rustix::process::kill_process(rustix::process::Pid::from_child(&watch), Signal::TERM).ok();
        watch.wait().ok();
    });
    assert!(lines.any(|line| line.ends_with("is Ready")));
    ns.expect("pause shard/db --wait=false", 0, &["set spec.paused"]);
    assert!(lines.any(|line| line.contains("Paused")));
    assert_eq!(run("kubectl", &["__complete", "shardwright", "sw"], "").unwrap(), "switchover\n:4");
}
