//! PostgreSQL's log, and restoring to a moment.

use std::fs;

use crate::harness::*;

/// The writer's table, with the time of each row.
pub const TIMED_AUDIT: &str =
    "SET ROLE app; CREATE TABLE audit (writer text, key bigint, at timestamptz DEFAULT clock_timestamp())";

fn single(purpose: &str, mut overrides: Value) -> Shard {
    overrides["replicas"] = 1.into();
    let shard = Shard::backed_up(purpose, Engine::Postgres, overrides);
    shard.ready();
    shard
}

/// Its name says that it ends where it starts.
fn is_heartbeat(path: &str) -> bool {
    let mut numbers = path.rsplit('/').next().unwrap().split('-');
    numbers.next() == numbers.next()
}

#[test]
fn a_table_dropped_under_load_comes_back_to_the_moment_across_two_failovers() {
    let shard = Shard::backed_up("moment", Engine::Postgres, json!({}));
    let (ns, sql) = (&shard.ns, |sql: &str| shard.sql(&shard.leader(), sql));
    shard.ready();
    sql(TIMED_AUDIT);
    let writer = Writer::on(&shard);
    for _ in 0..2 {
        // With no time to archive, so that its successor has to store what it had only received.
        let (leader, term) = (shard.leader(), shard.term());
        let _frozen = freeze(processes(&shard.pod(&leader)));
        shard.new_leader(&leader);
        writer.progresses();
        drop(_frozen);
        shard.when("has healed", |shard| shard.count("/status/term") > term && shard.true_condition("Ready").is_some());
    }
    let keys = "SELECT count(*), sum(key), max(key) FROM audit";
    let (committed, moment) = (sql(keys), sql("SELECT clock_timestamp()"));
    writer.progresses();
    sql("DROP TABLE audit");
    writer.progresses();
    ns.kubectl("delete pod writer --grace-period=1");
    assert_eq!(ns.stored("/backups/").len(), 1, "the only backup is from before the failovers");

    ns.expect("backup shard/db --verify", 0, &["with the changes since", "it restores"]);
    ns.expect("backups shard/db", 0, &["(latest)", "-initial", "Incremental", "Restores any moment from"]);
    ns.expect(&format!("restore shard/db --time {}", moment.replace(' ', "T")), 0, &["restored 20", "To undo it"]);
    shard.ready();
    let last = committed.rsplit('|').next().unwrap();
    assert_eq!(sql(&format!("{keys} WHERE key <= {last}")), committed);
    assert_eq!(sql(&format!("SELECT count(*) FROM audit WHERE at > '{moment}'")), "0");
    ns.expect("status shard/db", 0, &["restores any moment since", "restored to 20"]);
}

#[test]
#[ignore = "make test-all runs it"]
fn an_idle_shard_stores_no_log_and_its_last_write_and_any_later_moment_come_back() {
    let config = json!({"archive_mode": "on", "archive_command": "touch /tmp/%f.mine"});
    let shard = single("idle", json!({"storage": {"whenDeleted": "Delete"}, "config": config}));
    let (ns, sql) = (&shard.ns, |sql: &str| shard.sql(&shard.leader(), sql));
    sql("CREATE TABLE notes AS SELECT 'first' AS note; SELECT pg_switch_wal()");
    until("the user's own command has run", || sql("SELECT archived_count > 0 FROM pg_stat_archiver") == "t");
    // After a write, PostgreSQL logs the running transactions once more within 15 s.
    let partials = || ns.stored("/log/").into_iter().filter(|path| !is_heartbeat(path)).collect::<Vec<_>>();
    let mut quiet_since = (partials(), std::time::Instant::now());
    until("no log has been stored for 20 s", || {
        let log = partials();
        if log != quiet_since.0 {
            quiet_since = (log, std::time::Instant::now());
        }
        quiet_since.1.elapsed().as_secs() >= 20
    });

    ns.succeeds(Kind::Restore, "after-the-last-commit", json!({"shard": "db", "time": jiff::Timestamp::now()}));
    let spec = shard.ready().at("/spec").clone();
    sql("INSERT INTO notes VALUES ('last')");
    ns.delete(Kind::Shard, "db");
    until("all is gone", || ns.kubectl("get pods,pvc,configmaps -l shardwright.io/managed -o name").is_empty());
    ns.apply(&resource(Kind::Shard, "db", spec));
    shard.ready();
    assert_eq!(sql("SELECT string_agg(note, ' ') FROM notes"), "first last");
    let again = ns.get(Kind::Restore, "after-the-last-commit").at("/spec").clone();
    ns.delete(Kind::Restore, "after-the-last-commit");
    assert_eq!(ns.request(Kind::Restore, "after-the-last-commit", again)["reason"], "AlreadyRestored");
}

#[test]
#[ignore = "make test-all runs it"]
fn a_schedule_takes_and_verifies_backups_and_retention_leaves_one_that_restores() {
    let shard =
        single("schedule", json!({"backup": {"schedule": "* * * * *", "keepDays": 0, "fullEvery": 0, "verify": true}}));
    let (ns, sql) = (&shard.ns, |sql: &str| shard.sql(&shard.leader(), sql));
    sql("CREATE TABLE notes AS SELECT 'kept' AS note");
    let first_segment = ns.stored("/log/").into_iter().find(|path| path.ends_with(".age")).unwrap();
    until("the first backup and its log have expired", || {
        ns.stored("-initial").is_empty() && !ns.stored("/log/").contains(&first_segment)
    });
    shard.change(json!({"backup": {"schedule": "0 0 29 2 *"}}));
    shard.when("has a verified backup", |shard| shard.text("/status/backup/lastVerifiedAt").is_some());
    until("no scratch Shard is left", || ns.list(Kind::Shard, "").len() == 1);
    shard.lose_every_volume();
    assert_eq!(sql("TABLE notes"), "kept");
}

#[test]
#[ignore = "make test-all runs it"]
fn the_manuals_steps_restore_with_stock_tools_and_with_unpack_across_a_change_of_leader() {
    let shard = Shard::backed_up("stock", Engine::Postgres, json!({"replicas": 2}));
    let (ns, sql) = (&shard.ns, |sql: &str| shard.sql(&shard.leader(), sql));
    shard.ready();
    ns.succeeds(Kind::Backup, "from-a-follower", json!({"shard": "db", "full": true}));
    sql("CREATE TABLE numbers AS SELECT generate_series(1, 500000) AS number");
    shard.switch_to(&shard.followers().remove(0));
    ns.succeeds(Kind::Backup, "incremental", json!({"shard": "db"}));
    sql("INSERT INTO numbers VALUES (0)");
    let (branch, key) = (text(shard.get().at("/status/backup/branch")).to_owned(), ns.secret("backup-key", "key"));
    ns.delete(Kind::Shard, "db");
    until("the tablets have stopped", || ns.list(Kind::Pod, "").is_empty());

    let directory = format!("{}/{}", sandbox_directory(), ns.name);
    for path in ns.stored(&format!("/{branch}/")) {
        let file = format!("{directory}/branch/{}", path.split_once(&format!("/{branch}/")).unwrap().1);
        s3(&path, &["--create-dirs", "--output", &file]);
    }
    fs::write(format!("{directory}/key.txt"), key).unwrap();
    let page = fs::read_to_string("docs/backup-format.md").unwrap();
    let steps: Vec<&str> = page.split("```bash\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    run("bash", &["-euo", "pipefail", "-c", &format!("cd {directory}\n{}", steps[0])], "").unwrap();

    let (name, login) = (&ns.name, "AWS_ACCESS_KEY_ID=sandbox AWS_SECRET_ACCESS_KEY=sandbox-secret");
    let store = format!("--url s3://backups/{name} --endpoint {STORE} --key-file {directory}/key.txt");
    let said = sh(&format!("env {login} shardwright unpack {name}/db {directory}/unpacked {store}"));
    assert!(said.contains("-incremental. Start it with"), "{said}");
    sh(&format!("chown -R 999:999 {directory}"));

    for (name, directory) in [("stock", directory.clone()), ("unpacked", format!("{directory}/unpacked"))] {
        let mut pod = script(Some("postgres:18"), "exec sleep inf");
        pod["spec"]["containers"][0]["workingDir"] = "/tmp".into();
        planner::render::pod::restrict(&mut pod, 999);
        ns.create(Kind::Pod, resource(Kind::Pod, name, pod["spec"].clone()));
        ns.kubectl(&format!("wait --for=condition=Ready pod/{name} --timeout=3m"));
        // The image has no tar, so the files go in through the process's view of its root.
        let root = format!("/proc/{}/root/tmp", processes(&ns.get(Kind::Pod, name))[0].pid.as_raw_nonzero());
        sh(&format!("cp -a {directory}/data {directory}/wal {root}"));
        let started = ns.try_kubectl(&["exec", name, "--", "bash", "-ec", steps[1]], "");
        assert!(started.is_ok(), "{started:?}: {:?}", fs::read_to_string(format!("{root}/server.log")));
        let count = || ns.psql(name, "host=/tmp dbname=app", "SELECT count(*), pg_is_in_recovery() FROM numbers");
        until("it has every row", || count().as_deref() == Ok("500001|f"));
    }
}

#[test]
#[ignore = "make test-all runs it"]
fn a_store_with_a_private_authority_is_trusted_once_that_is_named() {
    let shard = Shard::backed_up(
        "tls",
        Engine::Postgres,
        json!({"replicas": 1, "backup": {"endpoint": "https://10.77.0.1:9443"}}),
    );
    shard.says("Stalled", "True", &["StoreUnreachable", "certificate", "caSecret"]);
    let authority = fs::read_to_string(format!("{}/ca.crt", sandbox_directory())).unwrap();
    shard.ns.create_secret("authority", json!({"ca.crt": authority}));
    shard.change(json!({"backup": {"caSecret": "authority"}}));
    shard.ready();
}
