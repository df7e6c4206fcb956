use crate::harness::*;

fn reason(outcome: &Value) -> (&str, &str) {
    (text(&outcome["phase"]), text(&outcome["reason"]))
}

#[test]
#[ignore = "make test-all runs it"]
fn an_unfit_candidate_is_refused_before_the_leader_is_touched() {
    let shard = Shard::start(
        "refuse",
        Engine::Postgres,
        json!({"pools": [{"name": "reports", "type": "ReadOnly", "replicas": 1}]}),
    );
    let (leader, followers, term) = (shard.leader(), shard.followers(), shard.term());
    let writer = Writer::on(&shard);
    shard.ns.annotate(Kind::Pod, &followers[0], keys::DRAIN, Some("test"));
    until("the drain is seen", || shard.pod(&followers[0]).annotation(keys::DRAIN_STATE).is_some());
    for (spec, expected) in [
        (json!({"candidate": leader}), ("Succeeded", "AlreadyLeader")),
        (json!({"candidate": "other-0"}), ("Failed", "UnknownCandidate")),
        (json!({"candidate": "db-reports-0"}), ("Failed", "IneligibleCandidate")),
        (json!({"candidate": followers[0]}), ("Failed", "CandidateDraining")),
        (json!({"shard": "nowhere"}), ("Failed", "UnknownShard")),
    ] {
        assert_eq!(reason(&shard.outcome(&shard.request(spec))), expected);
    }
    shard.ns.annotate(Kind::Pod, &followers[0], keys::DRAIN, None);

    // Followers that receive and acknowledge but do not apply look well for a few seconds more.
    followers.iter().for_each(|follower| drop(shard.sql(follower, "SELECT pg_wal_replay_pause()")));
    shard.sql(&leader, "CREATE TABLE unapplied ()");
    assert_eq!(reason(&shard.outcome(&shard.request(json!({"timeout": "4s"})))), ("Failed", "TimedOut"));
    writer.progresses();
    shard.when("reports the lag", |shard| {
        shard.true_condition("Degraded").is_some() && component(shard, &followers[0])["reason"] == "Lagging"
    });
    until("the leader serves reads in place of the laggards", || {
        shard.ns.list(Kind::Pod, keys::SERVING).iter().map(Object::name).eq([leader.as_str()])
    });
    let held = shard.request(json!({"candidate": followers[0]}));
    shard
        .ns
        .when(Kind::Switchover, &held, "is held", |request| request.text("/status/reason") == Some("CandidateLagging"));
    assert_eq!((shard.leader(), shard.term()), (leader, term));

    followers.iter().for_each(|follower| drop(shard.sql(follower, "SELECT pg_wal_replay_resume()")));
    assert_eq!(reason(&shard.outcome(&held)), ("Succeeded", "Switched"));
    writer.lost_nothing();
}

#[test]
#[ignore = "make test-all runs it"]
fn a_switchover_job_runs_once_in_the_leaders_environment_and_its_failure_rolls_back() {
    let engine = json!({"name": "engine", "env": [{"name": "A", "value": "leader"}, {"name": "B", "value": "leader"}], "volumeMounts": [{"name": "scripts", "mountPath": "/scripts"}]});
    let volumes = json!([{"name": "scripts", "configMap": {"name": "scripts", "optional": true}}]);
    let template = json!({"spec": {"containers": [engine], "volumes": volumes, "tolerations": [{"key": "mine", "operator": "Exists"}]}});
    let job = json!({"command": ["sh", "/scripts/switch"], "env": [{"name": "B", "value": "action"}], "scriptVolumes": ["scripts"]});
    let shard =
        Shard::start("job", Engine::Postgres, json!({"template": template, "switchover": {"withCandidate": job}}));
    let (leader, candidate, writer) = (shard.leader(), shard.followers().remove(0), Writer::on(&shard));
    let scripts = |script: &str| {
        shard.ns.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "scripts"}, "data": {"switch": script}}))
    };

    scripts("echo not today; exit 3");
    let outcome = shard.outcome(&shard.request(json!({"candidate": candidate})));
    assert_eq!(reason(&outcome), ("Failed", "JobFailed"));
    assert!(text(&outcome["message"]).contains("exit code 3: not today"), "{outcome}");
    writer.lost_nothing();
    shard.ready();
    assert_eq!(shard.leader(), leader);

    scripts(
        r#"echo "$A $B $SHARDWRIGHT_LEADER_NAME $SHARDWRIGHT_CANDIDATE_NAME"
        for host in "$SHARDWRIGHT_LEADER_IP" "$SHARDWRIGHT_CANDIDATE_FQDN"; do
          PGPASSWORD=$SHARDWRIGHT_ADMIN_PASSWORD psql -h "$host" -Atc 'SELECT pg_is_in_recovery()'
        done"#,
    );
    shard.switch_to(&candidate);
    let job = shard.ns.list(Kind::Job, "").into_iter().find(|job| job.name().starts_with("request-1")).unwrap();
    assert_eq!(
        shard.ns.kubectl(&format!("logs job/{}", job.name())),
        format!("leader action {leader} {candidate}\nt\nt")
    );
    assert_eq!((job.text("/spec/template/spec/tolerations/0/key"), job.count("/spec/backoffLimit")), (Some("mine"), 0));
    assert!(job.count("/spec/ttlSecondsAfterFinished") > 0 && shard.ns.jobs_created("request") == 2);

    shard.change(json!({"switchover": {"withCandidate": null, "withoutCandidate": {"command": ["sh", "-c", r#"test -z "$SHARDWRIGHT_CANDIDATE_NAME""#]}}}));
    shard.ready();
    assert_eq!(
        reason(&shard.outcome(&shard.request(json!({"candidate": leader})))),
        ("Failed", "CandidateNotSupported")
    );
    assert_eq!(reason(&shard.outcome(&shard.request(json!({})))), ("Succeeded", "Switched"));
    writer.lost_nothing();
}

#[test]
#[ignore = "make test-all runs it"]
fn an_etcd_voter_votes_and_never_keeps_the_lead() {
    let shard = Shard::start(
        "voter",
        Engine::Etcd,
        json!({"replicas": 2, "pools": [{"name": "tie", "type": "Voter", "replicas": 1}]}),
    );
    let (writer, leader) = (Writer::on(&shard), shard.leader());
    assert_eq!(
        reason(&shard.outcome(&shard.request(json!({"candidate": "db-tie-0"})))),
        ("Failed", "IneligibleCandidate")
    );
    let etcdctl = |line: &str| {
        shard.ns.kubectl(&format!(
            "exec {leader} -- etcdctl {TIME_TO_LOG_IN} --user=root:{} {line}",
            shard.ns.secret("db-admin", "password")
        ))
    };
    let voter = etcdctl("member list")
        .lines()
        .find(|line| line.contains("db-tie-0"))
        .unwrap()
        .split(',')
        .next()
        .unwrap()
        .to_owned();
    let term = shard.term();
    etcdctl(&format!("move-leader {voter}"));
    shard.when("is led by a replica again", |shard| {
        shard.count("/status/term") > term + 1
            && shard.text("/status/leader").is_some_and(|leader| leader != "db-tie-0")
    });
    writer.lost_nothing();
}
