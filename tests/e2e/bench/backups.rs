//! Backups beside pgBackRest. Both run in one tablet's container, on one server and one store.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::harness::*;
use crate::shared::backups::TIMED_AUDIT;

const ENDPOINT: &str = "https://10.77.0.1:9443";
const RUNS: usize = 3;
/// About 250 bytes a row, which zstd brings to less than half.
const ROWS: &str = "SELECT number, md5(number::text) || md5((-number)::text) || md5((number + 0.5)::text) || md5((number + 0.25)::text),
    repeat('order ', 12), now() FROM generate_series(1, {}) number";

fn start() -> Shard {
    let policy = json!({"endpoint": ENDPOINT, "caSecret": "authority", "encryptionSecret": null});
    let spec =
        json!({"image": "localhost/backup-peers:15", "replicas": 1, "storage": {"size": "20Gi"}, "backup": policy});
    let shard = Shard::backed_up("bench", Engine::Postgres, spec);
    let authority = std::fs::read_to_string(format!("{}/ca.crt", sandbox_directory())).unwrap();
    shard.ns.create_secret("authority", json!({"ca.crt": authority}));
    shard.ready();
    shard
}

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// The greatest value that `sample` gives while `work` runs.
fn peak(sample: impl Fn() -> f64 + Sync, work: impl FnOnce()) -> f64 {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut peak = sample();
            while !is_done.load(Ordering::Relaxed) {
                std::thread::sleep(Duration::from_millis(100));
                peak = peak.max(sample());
            }
            peak
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_done.store(true, Ordering::Relaxed);
        outcome.map(|()| sampler.join().unwrap()).unwrap()
    })
}

fn archive_lag(pod: &Object) -> f64 {
    let metrics = sh(&format!("curl -sS --noproxy * http://{}:9191/metrics", text(pod.at("/status/podIP"))));
    let line = metrics.lines().find(|line| line.starts_with("shardwright_tablet_archive_lag_seconds")).unwrap();
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// Runs pgBackRest at its best in the tablet, and returns how long it took there.
fn backrest(shard: &Shard, arguments: &str) -> f64 {
    let script = format!(
        r#"export PGBACKREST_REPO1_S3_KEY=sandbox PGBACKREST_REPO1_S3_KEY_SECRET=sandbox-secret PGBACKREST_PROCESS_MAX=2
        export PGBACKREST_CMD=/pgbackrest/bin/pgbackrest
        source="--pg1-path=$(psql -Atc 'SHOW data_directory') --pg1-socket-path=$(psql -Atc 'SHOW unix_socket_directories')"
        target=/var/lib/postgresql/peer; rm -rf $target; sync; began=$(date +%s%N)
        pgbackrest --no-config --stanza=db --repo1-type=s3 --repo1-s3-bucket=backups --repo1-s3-endpoint=10.77.0.1 \
          --repo1-storage-port=9443 --repo1-s3-region=us-east-1 --repo1-s3-uri-style=path --no-repo1-storage-verify-tls \
          --repo1-path=/{}/pgbackrest --log-level-file=off --lock-path=/tmp {arguments} >&2
        echo $((($(date +%s%N) - began) / 1000000)); rm -rf $target"#,
        shard.ns.name
    );
    let milliseconds = shard.ns.try_kubectl(&["exec", &shard.leader(), "--", "bash", "-ec", &script], "").unwrap();
    milliseconds.parse::<f64>().unwrap() / 1000.0
}

/// Of the objects whose paths have one of `words`, in megabytes.
fn stored(ns: &Namespace, words: &[&str]) -> f64 {
    let (mut size, mut after) = (0.0, String::new());
    loop {
        let page =
            s3(&format!("backups?list-type=2&prefix={}&start-after={}", ns.name, after.replace('/', "%2F")), &[]);
        for object in page.split("<Key>").skip(1) {
            after = object.split('<').next().unwrap().into();
            let bytes: f64 = object.split("<Size>").nth(1).unwrap().split('<').next().unwrap().parse().unwrap();
            size += if words.iter().any(|word| after.contains(word)) { bytes / 1e6 } else { 0.0 };
        }
        if page.contains("<IsTruncated>false") {
            return size;
        }
    }
}

/// Between the first lines of a log that have these words.
fn between(log: &str, first: &str, last: &str) -> f64 {
    let at = |words: &str| -> Timestamp {
        log.lines().find(|line| line.contains(words)).unwrap().split(' ').next().unwrap().parse().unwrap()
    };
    at(last).duration_since(at(first)).as_secs_f64()
}

/// `change` writes 1% of the blocks, and others for each `{}`.
fn compare_with_pgbackrest(fill: &[String], change: &str) {
    let shard = start();
    let (ns, sql, pod) = (&shard.ns, |sql: &str| shard.sql(&shard.leader(), sql), shard.pod("db-0"));
    fill.iter().map(String::as_str).chain(["VACUUM FREEZE"]).for_each(|statement| _ = sql(statement));
    let (size, agent) = (sql("SELECT pg_size_pretty(pg_database_size('app'))"), processes(&pod).remove(0));
    backrest(&shard, "$source stanza-create");
    let options = "--start-fast --no-archive-check --compress-type=zst --compress-level=3 --repo1-bundle --repo1-block";
    let sizes = || [&["/data/", "/indexes/", "/changes/"][..], &["/pgbackrest/"]].map(|words| stored(ns, words));
    // Each one's seconds, and then its megabytes.
    let back_up = |name: &str, is_full: bool, before: [f64; 2]| {
        sql("CHECKPOINT");
        until("the archive has caught up", || archive_lag(&pod) < 3.0);
        sh("sync");
        let ours = seconds(|| ns.succeeds(Kind::Backup, name, json!({"shard": "db", "full": is_full})));
        let theirs =
            backrest(&shard, &format!("$source {options} --type={} backup", if is_full { "full" } else { "incr" }));
        let after = sizes();
        [[ours, theirs], [0, 1].map(|tool| after[tool] - before[tool])]
    };
    let restore_theirs = || backrest(&shard, "--pg1-path=$target restore");
    let mut full = Default::default();
    let memory = peak(|| agent.resident_mib(), || full = back_up("whole", true, sizes()));
    let of_full = restore_theirs();
    let increment = |round: usize| {
        let before = sizes();
        sql(&change.replace("{}", &round.to_string()));
        back_up(&format!("increment-{round}"), false, before)
    };
    let increments: Vec<_> = (1..=6).map(increment).collect();
    let of_increments = restore_theirs();
    // A clone reads from the store as it writes, as pgBackRest does.
    let restore = |backup: &str| {
        let mut spec = shard.get().at("/spec").clone();
        let policy = spec["backup"].take();
        let store = ["url", "endpoint", "credentialsSecret", "caSecret"].map(|field| (field, policy[field].clone()));
        spec["restoreFrom"] = store.into_iter().chain([("shard", "db".into()), ("backup", backup.into())]).collect();
        sh("sync");
        ns.apply(&resource(Kind::Shard, backup, spec));
        ns.ready(Kind::Shard, backup);
        between(&shard.log(&format!("{backup}-0")), "from backup", "restored the data")
    };
    let of_each = |what: usize| [0, 1].map(|tool| median(increments.iter().map(|it| it[what][tool]).collect()));
    let figures = [
        ("Full backup, s", full[0]),
        ("Incremental backup, s", of_each(0)),
        ("Incremental backup, MB", of_each(1)),
        ("Restore with six incrementals, s", [restore("increment-6"), of_increments]),
        ("Restore of the full backup, s", [restore("whole"), of_full]),
    ];
    for (name, [ours, theirs]) in figures {
        println!("| {size} | {name} | {ours:.2} | {theirs:.2} | {:.2} |", ours / theirs);
    }
    println!("| {size} | The agent's peak memory in the full backup | {memory:.0} MiB |");
}

fn one_table(rows: usize) {
    let fill =
        format!("CREATE TABLE large (a, b, c, d) WITH (fillfactor = 95) AS {}", ROWS.replace("{}", &rows.to_string()));
    let change = "UPDATE large SET d = now() WHERE ctid = ANY (ARRAY(
        SELECT format('(%s,1)', n)::tid FROM generate_series({}, pg_relation_size('large') / 8192, 100) n))";
    compare_with_pgbackrest(&[fill], change);
}

#[test]
fn half_a_gigabyte_beside_pgbackrest() {
    one_table(1_900_000);
}

#[test]
fn five_gigabytes_beside_pgbackrest() {
    one_table(19_000_000);
}

#[test]
fn twenty_thousand_tables_beside_pgbackrest() {
    let each = |numbers: &str, statement: &str| {
        format!("DO $$ BEGIN FOR n IN {numbers} LOOP EXECUTE format($f${statement}$f$, n); COMMIT; END LOOP; END $$")
    };
    let fill = each("1..20000", "CREATE TABLE t%s AS SELECT generate_series(1, 100) AS a");
    compare_with_pgbackrest(&[fill], &each("{}..20000 BY 100", "UPDATE t%s SET a = a + 1 WHERE a = 50"));
}

#[test]
fn what_losing_every_volume_costs_valkey_and_etcd() {
    for engine in [Engine::Valkey, Engine::Etcd] {
        let shard = Shard::backed_up("losses", engine, json!({}));
        shard.ready();
        let (writer, mut losses) = (Writer::on(&shard), Vec::new());
        for run in 0..RUNS {
            writer.progresses();
            let (missing, acked, time) = (writer.missing().len(), writer.acked(), 3.0 + 0.7 * run as f64);
            std::thread::sleep(Duration::from_secs_f64(time));
            let rate = (writer.acked() - acked) as f64 / time;
            shard.lose_every_volume();
            losses.push(format!("{:.1}", (writer.missing().len() - missing) as f64 / rate));
        }
        println!("Seconds of writes that {} lost with every volume: {}", engine.name(), losses.join(", "));
    }
}

#[test]
fn the_archive_under_load_and_what_losing_every_volume_costs() {
    let shard = start();
    let (pod, sql) = (shard.pod("db-0"), |sql: &str| shard.sql(&shard.leader(), sql));
    let agent = processes(&pod).remove(0);
    println!("The agent's memory when idle: {:.0} MiB", agent.resident_mib());
    sql(TIMED_AUDIT);
    let writer = Writer::on(&shard);
    let mut losses = Vec::new();
    for run in 0..RUNS {
        writer.progresses();
        // The log is stored at a steady pace, and the loss should fall at different points of it.
        std::thread::sleep(Duration::from_millis(3000 + 700 * run as u64));
        let lost_at = shard.lose_every_volume();
        losses.push(sql(&format!(
            "SELECT round(extract(epoch FROM '{lost_at}' - max(at)), 1) FROM audit WHERE at < '{lost_at}'"
        )));
    }
    println!("Seconds of writes lost with every volume: {}", losses.join(", "));

    // Each message is 1 MB of distinct rows, so that the log compresses as a table's does.
    let load = format!(
        "DO $$ DECLARE began timestamptz := clock_timestamp(); payload text[] := ARRAY(SELECT string_agg(rows::text, '')
            FROM ({}) rows (number, b, c, d) GROUP BY number % 20);
        BEGIN FOR count IN 1..1500 LOOP
            PERFORM pg_logical_emit_message(true, 'load', left(payload[1 + count % 20], 1000000)); COMMIT;
            PERFORM pg_sleep_until(began + count * interval '20 ms');
        END LOOP; END $$",
        ROWS.replace("{}", "90000")
    );
    let (pod, position) = (shard.pod("db-0"), || sql("SELECT pg_current_wal_lsn() - '0/0'").parse::<f64>().unwrap());
    let (agent, before, mut took, mut memory) = (processes(&pod).remove(0), position(), 0.0, 0.0);
    let lag =
        peak(|| archive_lag(&pod), || memory = peak(|| agent.resident_mib(), || took = seconds(|| _ = sql(&load))));
    let rate = (position() - before) / 1e6 / took;
    println!("At {rate:.0} MB of log a second for {took:.0} s: lag at most {lag:.1} s, memory at most {memory:.0} MiB");
}
