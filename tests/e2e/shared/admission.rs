//! A cluster that changes what it is given, and refuses things.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::harness::*;

const MIRROR: &str = "mirror.test/";

fn quota(ns: &Namespace, hard: Value) {
    ns.apply(
        &json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": hard}}),
    );
    until("the quota is in force", || yaml(&ns.kubectl("get quota team -o json"))["status"]["hard"] == hard);
}

fn pod_spec(object: &mut Value) -> Option<&mut Value> {
    let pointer = if object["kind"] == "Pod" { "/spec" } else { "/spec/template/spec" };
    object.pointer_mut(pointer)
}

/// Points the examples' images at a mirror, whose names the nodes have been given.
fn mirror(ns: &Namespace) -> Webhook {
    for image in ["docker.io/library/postgres:18", "docker.io/library/busybox:1", "quay.io/coreos/etcd:v3.4.23"] {
        let short = image.trim_start_matches("docker.io/library/");
        for node in 1..=3 {
            sh(&format!(
                "ctr -a {}/node{node}/containerd.sock -n k8s.io images tag --force {image} {MIRROR}{short}",
                sandbox_directory()
            ));
        }
    }
    Webhook::start(ns, |object| {
        for container in pod_spec(object).and_then(|spec| spec["containers"].as_array_mut()).into_iter().flatten() {
            if !text(&container["image"]).starts_with(MIRROR) {
                container["image"] = format!("{MIRROR}{}", text(&container["image"])).into();
            }
        }
        Ok(())
    })
}

#[test]
#[ignore = "make test-all runs it"]
fn the_full_example_comes_up_and_rolls_out_under_a_quota_and_a_webhook_that_rewrites_images() {
    let ns = Namespace::new("strict");
    let _webhook = mirror(&ns);
    quota(&ns, json!({"requests.cpu": "1", "requests.memory": "2Gi"}));
    let mut shop = example("full");
    (shop["spec"]["master"]["minReadySeconds"], shop["spec"]["tablets"][0]["minReadySeconds"]) = (0.into(), 0.into());
    ns.apply(&shop);
    ns.ready(Kind::Cluster, "shop");
    let running = || ns.list(Kind::Pod, "shardwright.io/managed,!batch.kubernetes.io/job-name");
    let before = running();
    assert!(before.iter().all(|pod| text(pod.at("/spec/containers/0/image")).starts_with(MIRROR)));

    ns.annotate(Kind::Cluster, "shop", keys::RESTART, Some("1"));
    for pod in &before {
        until(&format!("{} is new", pod.name()), || {
            ns.find(Kind::Pod, pod.name()).is_some_and(|new| new.uid() != pod.uid())
        });
    }
    ns.ready(Kind::Cluster, "shop");
    assert!(ns.list(Kind::Switchover, "").iter().all(|request| request.at("/status/phase") != "Failed"));
    let uids = || running().iter().map(|pod| pod.uid().to_owned()).collect::<Vec<_>>();
    let after = uids();
    throughout(5, "nothing is made again", || uids() == after);
}

#[test]
#[ignore = "make test-all runs it"]
fn refused_pods_are_quoted_and_a_sidecar_keeps_no_job_from_ending() {
    let (ns, refuses) = (Namespace::new("policy"), Arc::new(AtomicBool::new(true)));
    let policy = refuses.clone();
    let _webhook = Webhook::start(&ns, move |object| {
        let (name, spec) = match text(&object["kind"]) {
            "Job" => ("logger", &mut object["spec"]["template"]["spec"]),
            "Pod" if object["metadata"]["ownerReferences"].is_null() => return Err("no bare pods".into()),
            "Pod" if policy.load(Ordering::Relaxed) => return Err("the team label is missing".into()),
            "Pod" => ("proxy", &mut object["spec"]),
            _ => return Ok(()),
        };
        let mut sidecar = spec["containers"][0].clone();
        (sidecar["name"], sidecar["command"]) = (name.into(), json!(["sleep", "inf"]));
        spec["containers"].as_array_mut().unwrap().push(sidecar);
        Ok(())
    });
    until("the webhook is called", || {
        ns.try_kubectl(&["run", "a", "--image=a", "--dry-run=server"], "").is_err_and(|error| error.contains("bare"))
    });
    let job = |name, line| json!({"name": name, "retries": 0, "template": script(Some("busybox:1"), line)});
    let spec = json!({"exec": [{"name": "workers", "template": idle("1")}], "jobs": [job("good", "true"), job("bad", "echo broken; exit 3")]});
    ns.apply(&resource(Kind::Cluster, "shop", spec));
    let says = |part: &str, words: &str| {
        ns.when(Kind::Cluster, "shop", &format!("says {words} of {part}"), |shop| {
            text(&component(shop, part)["message"]).contains(words)
        })
    };
    for part in ["workers", "good"] {
        assert_eq!(component(&says(part, "the team label is missing"), part)["state"], "Failed");
    }
    refuses.store(false, Ordering::Relaxed);
    says("workers", "1 of 1 pods are ready");
    says("good", "completed");
    says("bad", "exit code 3: broken");
    assert_eq!(ns.jobs_created("shop-good"), 1);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_switchover_job_that_the_quota_has_no_room_for_stops_no_write_and_runs_once_it_has() {
    let ns_quota = |shard: &Shard, pods: &str| quota(&shard.ns, json!({"pods": pods}));
    let shard = Shard::start("quota", crate::conformance::described(), json!({}));
    let (writer, term) = (Writer::on(&shard), shard.term());
    ns_quota(&shard, "4");
    let request = shard.request(json!({}));
    shard.ns.when(Kind::Switchover, &request, "quotes the quota", |it| {
        text(it.at("/status/message")).contains("exceeded quota")
    });
    writer.progresses();
    assert_eq!(shard.term(), term);
    ns_quota(&shard, "5");
    assert_eq!(shard.outcome(&request)["phase"], "Succeeded");
    writer.lost_nothing();
}

#[test]
#[ignore = "make test-all runs it"]
fn a_class_that_does_not_exist_is_named_and_can_be_corrected() {
    let ns = Namespace::new("class");
    let shop = |class: Option<&str>| {
        let (mut group, storage) = (Engine::Valkey.group("db", 2), json!({"size": "1Gi", "className": class}));
        group["storage"] = storage.clone();
        resource(
            Kind::Cluster,
            "shop",
            json!({"tablets": [group], "exec": [{"name": "workers", "storage": storage, "template": idle("1")}]}),
        )
    };
    ns.apply(&shop(Some("gp3")));
    ns.when(Kind::Cluster, "shop", "names the class twice", |shop| {
        ["db", "workers"]
            .iter()
            .all(|part| text(&component(shop, part)["message"]).contains("StorageClass gp3 does not exist"))
    });
    ns.expect("status shop", 0, &["VolumeUnbound", "kubectl get storageclass"]);
    ns.apply(&shop(Some("local")));
    ns.ready(Kind::Cluster, "shop");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_misspelt_mount_is_named_and_its_correction_goes_through_despite_a_job_before_updates() {
    let ns = Namespace::new("mount");
    ns.kubectl("create configmap settings");
    let shop = |map: &str| {
        let mount = json!({"name": "engine", "volumeMounts": [{"name": "extra", "mountPath": "/extra"}]});
        let mut group = Engine::Valkey.group("db", 2);
        group["template"] =
            json!({"spec": {"containers": [mount], "volumes": [{"name": "extra", "configMap": {"name": map}}]}});
        let snapshot = json!({"name": "snapshot", "run": "BeforeUpdate", "template": script(None, "true")});
        resource(Kind::Cluster, "shop", json!({"tablets": [group], "jobs": [snapshot]}))
    };
    // At the first start, and in an update.
    for _ in 0..2 {
        ns.apply(&shop("setings"));
        ns.stalled(Kind::Cluster, "shop", &["mounts ConfigMap/setings, which does not exist"]);
        ns.apply(&shop("settings"));
        ns.ready(Kind::Cluster, "shop");
    }
}

#[test]
fn a_namespaces_editor_can_use_the_plugin_and_diff_lists_no_secrets() {
    let ns = Namespace::new("roles");
    let shop = |replicas| resource(Kind::Cluster, "shop", json!({"tablets": [Engine::Valkey.group("db", replicas)]}));
    let can = |role: &str, verb: &str| {
        ns.try_kubectl(&["auth", "can-i", verb, "clusters.shardwright.io", "--as", role], "").is_ok()
    };
    for role in ["admin", "edit", "view"] {
        ns.kubectl(&format!("create rolebinding {role} --clusterrole={role} --user=an-{role}"));
        until(&format!("{role} can list"), || can(&format!("an-{role}"), "list"));
        assert_eq!(can(&format!("an-{role}"), "create"), role != "view");
    }
    ns.apply(&shop(1));
    ns.ready(Kind::Cluster, "shop");

    ns.kubectl("create role secrets --verb=get --resource=secrets");
    ns.kubectl("create rolebinding secrets --role=secrets --user=an-view");
    let mut config = yaml(&sh("kubectl config view --raw --flatten -o json"));
    config["users"][0]["user"]["as"] = "an-view".into();
    let file = format!("{}/{}.kubeconfig", sandbox_directory(), ns.name);
    std::fs::write(&file, config.to_string()).unwrap();
    ns.expect(&format!("--kubeconfig {file} status shop"), 0, &["is Ready"]);
    let (code, output) = ns.plugin(&format!("--kubeconfig {file} diff -f -"), &shop(2).to_string());
    assert!(
        code == 1 && output.contains("add tablet") && !output.contains("secret") && !output.contains("not be ready")
    );
}
