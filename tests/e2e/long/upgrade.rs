use crate::harness::*;

#[test]
fn the_full_example_migrates_exactly_once_though_the_operator_is_killed_in_every_phase() {
    let ns = Namespace::new("phases");
    let mut manifest = example("full");
    let spec = &mut manifest["spec"];
    let hook = |name: &str, run: &str| json!({"name": name, "run": run, "dependsOn": ["db"], "template": script(None, "sleep 2")});
    spec["jobs"].as_array_mut().unwrap().extend([hook("enter", "BeforeUpdate"), hook("leave", "AfterUpdate")]);
    (spec["scheduler"]["updateStrategy"], spec["update"]["policy"], spec["tablets"][0]["minReadySeconds"]) =
        ("Recreate".into(), "Manual".into(), 0.into());
    // Slow to stop, so that the phase can be caught.
    spec["scheduler"]["template"]["spec"]["containers"][0]["command"] = json!(["sleep", "infinity"]);
    spec["scheduler"]["template"]["spec"]["terminationGracePeriodSeconds"] = 3.into();
    ns.apply(&manifest);
    ns.ready(Kind::Cluster, "shop");
    let writer = Writer::start(&ns, "shop-db-x-80", Engine::Postgres, "writer", None, &["--timeout-ms=1500"]);

    let spec = &mut manifest["spec"];
    spec["scheduler"]["template"]["spec"]["containers"][0]["image"] = "docker.io/library/postgres:18".into();
    spec["tablets"][0]["config"]["max_connections"] = "250".into();
    // It would fail if it ran twice.
    let script = &mut spec["scheduler"]["archive"]["template"]["spec"]["containers"][0]["args"][0];
    *script =
        text(script).replace("NOT NULL);", "NOT NULL);\nALTER TABLE archive.operations ADD COLUMN owner text;").into();
    ns.apply(&manifest);

    let mut operator = active_operator();
    let mut kill_in = |phase: &str, also: &dyn Fn(&Object) -> bool| {
        let cluster = ns.when(Kind::Cluster, "shop", &format!("is in {phase}"), |cluster| {
            cluster.text("/status/update/phase") == Some(phase) && also(cluster)
        });
        kill_operator(&operator);
        operator = active_operator();
        cluster
    };
    let held = kill_in("Held", &|_| true);
    let follower = ns.list(Kind::Pod, &format!("{}=reports", keys::POOL)).remove(0);
    let unhealthy = freeze(processes(&follower));
    ns.when(Kind::Cluster, "shop", "is unhealthy", |cluster| cluster.true_condition("Healthy").is_none());
    ns.annotate(Kind::Cluster, "shop", keys::APPROVE, held.text("/status/revision"));
    kill_in("Checking", &|cluster| cluster.text("/status/update/message").unwrap().contains("db to be healthy"));
    drop(unhealthy);
    kill_in("BeforeUpdate", &|_| true);
    kill_in("Stopping", &|_| true);
    kill_in("Applying", &|cluster| component(cluster, "db")["state"] == "Updating");
    kill_in("Applying", &|cluster| component(cluster, "archive")["reason"] == "JobRunning");
    kill_in("AfterUpdate", &|_| true);
    ns.ready(Kind::Cluster, "shop");

    assert_eq!(
        ["enter", "archive", "leave", "init-user", "fixtures"].map(|job| ns.jobs_created(&format!("shop-{job}"))),
        [1, 2, 1, 1, 2]
    );
    assert_eq!(ns.psql("shop-db-x-80-0", "app", "SELECT count(owner) FROM archive.operations").unwrap(), "0");
    for pod in ["shop-db-x-80-0", "shop-db-80-x-0"] {
        assert_eq!(ns.psql(pod, "app", "SHOW max_connections").unwrap(), "250");
    }
    writer.lost_nothing();
}
