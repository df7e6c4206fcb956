use crate::harness::*;

#[test]
#[ignore = "make test-all runs it"]
fn jobs_rerun_for_their_own_inputs_and_never_for_a_clean_up() {
    let ns = Namespace::new("jobs");
    let task = |name: &str, run: &str| json!({"name": name, "run": run, "dependsOn": ["scheduler"], "template": script(None, r#"test -n "$SHARDWRIGHT_TOKEN""#)});
    let uses_token = json!({"dependsOn": ["scheduler"], "template": script(None, r#"test -n "$SHARDWRIGHT_TOKEN""#)});
    let scheduler = json!({"template": idle("1"), "initUser": uses_token, "archive": uses_token});
    let mut manifest = resource(
        Kind::Cluster,
        "shop",
        json!({"scheduler": scheduler, "jobs": [task("once", "Once"), task("each", "OnChange")]}),
    );
    let runs_after = |manifest: &Value| {
        ns.apply(manifest);
        ns.ready(Kind::Cluster, "shop");
        ["init-user", "archive", "once", "each"].map(|job| ns.jobs_created(&format!("shop-{job}")))
    };
    assert_eq!(runs_after(&manifest), [1, 1, 1, 1]);

    ns.kubectl("delete jobs --all");
    for job in 0..2 {
        manifest["spec"]["jobs"][job]["template"]["spec"]["containers"][0]["env"] =
            json!([{"name": "A", "value": "1"}]);
    }
    assert_eq!(runs_after(&manifest), [1, 1, 1, 2]);

    manifest["spec"]["scheduler"]["template"]["spec"]["containers"][0]["image"] = "valkey/valkey:9".into();
    assert_eq!(runs_after(&manifest), [1, 2, 1, 3]);
    assert_eq!(
        ns.of_part(Kind::Job, "archive")[0].text("/spec/template/spec/containers/0/image"),
        Some("valkey/valkey:9")
    );

    let lost = ns.secret("shop-scheduler-token", "token");
    ns.delete(Kind::Secret, "shop-scheduler-token");
    until("the new token is registered", || ns.jobs_created("shop-init-user") == 2);
    assert_eq!(runs_after(&manifest), [2, 2, 1, 3]);
    let token = ns.secret("shop-scheduler-token", "token");
    assert_ne!(token, lost);
    assert_eq!(ns.kubectl("exec shop-scheduler-0 -- printenv SHARDWRIGHT_TOKEN"), token);
}

#[test]
fn a_failed_or_overdue_job_says_why_and_can_be_retried() {
    let ns = Namespace::new("failing");
    let mut failing = script(Some("busybox:1"), r#"test -n "$GO" || { echo "no table for $KEY"; exit 7; }"#);
    failing["spec"]["containers"][0]["env"] = json!([
        {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "shop-signing", "key": "key"}}},
        {"name": "GO", "valueFrom": {"secretKeyRef": {"name": "go", "key": "go", "optional": true}}},
    ]);
    let jobs = json!([{"name": "load", "retries": 0, "template": failing}, {"name": "slow", "dependsOn": ["load"], "timeout": "3s", "template": idle("1")}]);
    let secrets = json!([{"name": "signing", "keys": [{"name": "key", "bytes": 8, "encoding": "Hex"}]}]);
    let skipped = json!({"template": idle("1"), "initUser": {"template": idle("1")}});
    let mut manifest = resource(Kind::Cluster, "shop", json!({"secrets": secrets, "jobs": jobs, "scheduler": skipped}));
    ns.apply(&manifest);
    ns.stalled(Kind::Cluster, "shop", &["load", "exit code 7", "no table for [redacted]"]);
    assert_eq!(ns.secret("shop-signing", "key").len(), 16);

    ns.create_secret("go", json!({"go": "yes"}));
    ns.annotate(Kind::Cluster, "shop", keys::RETRY, Some("1"));
    ns.stalled(Kind::Cluster, "shop", &["slow", "timeout of 3s"]);
    (manifest["spec"]["jobs"][1]["template"], manifest["spec"]["jobs"][1]["timeout"]) =
        (script(Some("busybox:1"), "true"), "5m".into());
    ns.apply(&manifest);
    assert!(ns.ready(Kind::Cluster, "shop").true_condition("InitJobsSkipped").is_some());
    assert_eq!(["load", "slow", "init-user"].map(|job| ns.jobs_created(&format!("shop-{job}"))), [2, 2, 0]);

    ns.delete(Kind::Secret, "shop-signing");
    ns.stalled(Kind::Cluster, "shop", &["shop-signing", "restore it"]);
    ns.annotate(Kind::Cluster, "shop", keys::RETRY, Some("2"));
    ns.ready(Kind::Cluster, "shop");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_scheduler_alone_stops_a_recreate_process_before_its_migration() {
    let ns = Namespace::new("alone");
    ns.create_secret("mine", json!({"token": "sesame"}));
    let archive = json!({"dependsOn": [], "template": script(None, r#"test "$SHARDWRIGHT_TOKEN" = sesame"#)});
    let spec = json!({"template": idle("1"), "updateStrategy": "Recreate", "dependsOn": ["archive"], "archive": archive, "token": {"secretName": "mine"}});
    let mut manifest = resource(Kind::Scheduler, "solo", spec);
    ns.apply(&manifest);
    ns.ready(Kind::Scheduler, "solo");
    let old = ns.get(Kind::Pod, "solo-scheduler-0");

    manifest["spec"]["template"]["spec"]["containers"][0]["image"] = "valkey/valkey:9".into();
    ns.apply(&manifest);
    until("the migration starts", || ns.of_part(Kind::Job, "archive").len() == 2);
    assert!(ns.find(Kind::Pod, old.name()).is_none_or(|pod| pod.uid() != old.uid()));
    ns.ready(Kind::Scheduler, "solo");
    let migrated =
        ns.of_part(Kind::Job, "archive").iter().filter_map(|job| job.time("/status/completionTime")).max().unwrap();
    assert!(ns.get(Kind::Pod, old.name()).created() >= migrated);
}
