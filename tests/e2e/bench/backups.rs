//! Backups beside pgBackRest and barman-cloud. All three run in one tablet's container, on one server and one store.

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

/// Runs a peer's command in the tablet, and returns how long it took there.
fn peer(shard: &Shard, command: &str) -> f64 {
    let script = format!(
        r#"export AWS_ACCESS_KEY_ID=sandbox AWS_SECRET_ACCESS_KEY=sandbox-secret AWS_CA_BUNDLE=/run/secrets/kubernetes.io/serviceaccount/ca.crt
        AWS_CA_BUNDLE=/var$AWS_CA_BUNDLE data=$(psql -Atc 'SHOW data_directory') target=/var/lib/postgresql/peer
        socket=$(psql -Atc 'SHOW unix_socket_directories')
        backrest() {{
          PGBACKREST_REPO1_S3_KEY=sandbox PGBACKREST_REPO1_S3_KEY_SECRET=sandbox-secret pgbackrest --no-config --stanza=db \
            --repo1-type=s3 --repo1-s3-bucket=backups --repo1-s3-endpoint=10.77.0.1 --repo1-storage-port=9443 --repo1-s3-region=us-east-1 \
            --repo1-s3-uri-style=path --no-repo1-storage-verify-tls --repo1-path=/{0}-pgbackrest --log-level-file=off --lock-path=/tmp "$@"
        }}
        barman() {{ "barman-cloud-$1" --endpoint-url {ENDPOINT} s3://backups/{0}-barman db "${{@:2}}"; }}
        rm -rf $target; sync; began=$(date +%s%N)
        {command} >&2
        echo $((($(date +%s%N) - began) / 1000000)); rm -rf $target"#,
        shard.ns.name
    );
    shard.ns.try_kubectl(&["exec", &shard.leader(), "--", "bash", "-ec", &script], "").unwrap().parse::<f64>().unwrap()
        / 1000.0
}

/// Between the first lines of a log that have these words.
fn between(log: &str, first: &str, last: &str) -> f64 {
    let at = |words: &str| -> Timestamp {
        log.lines().find(|line| line.contains(words)).unwrap().split(' ').next().unwrap().parse().unwrap()
    };
    at(last).duration_since(at(first)).as_secs_f64()
}

#[test]
fn backups_beside_pgbackrest_and_barman() {
    let shard = start();
    let (ns, sql) = (&shard.ns, |sql: &str| shard.sql(&shard.leader(), sql));
    let (pod, mut backups) = (shard.pod("db-0"), 0);
    let agent = processes(&pod).remove(0);
    let mut back_up = || {
        backups += 1;
        until("the archive has caught up", || archive_lag(&pod) < 3.0);
        sh("sync");
        seconds(|| ns.succeeds(Kind::Backup, &format!("backup-{backups}"), json!({"shard": "db"})))
    };
    let mut memory = Vec::new();
    for (table, rows) in [("small", "750000"), ("large", "7500000")] {
        sql(&format!("CREATE TABLE {table} (a, b, c, d) AS {}; ", ROWS.replace("{}", rows)));
        sql(&format!("VACUUM FREEZE {table}"));
        sql("CHECKPOINT");
        let size = sql("SELECT pg_size_pretty(pg_database_size('app'))");
        memory.push(format!("{:.0} MiB at {size}", peak(|| agent.resident_mib(), || _ = back_up())));
    }

    let source = "--pg1-path=$data --pg1-socket-path=$socket";
    peer(&shard, &format!("backrest {source} stanza-create"));
    let backrest = format!(
        "backrest {source} --type=full --start-fast --no-archive-check --process-max=2 --compress-type=zst \
         --compress-level=3 --repo1-bundle --repo1-retention-full=9 backup"
    );
    let barman = "barman backup --zstd --immediate-checkpoint --jobs 2 --host $socket --user postgres";
    let rounds: Vec<[f64; 3]> = (0..RUNS).map(|_| [back_up(), peer(&shard, &backrest), peer(&shard, barman)]).collect();
    let backup_times = [0, 1, 2].map(|tool| median(rounds.iter().map(|round| round[tool]).collect()));

    println!("Backups took {rounds:.1?} s");

    let restore = |run: usize| {
        let peers = [
            peer(&shard, "backrest --pg1-path=$target --process-max=2 restore"),
            peer(&shard, "{ barman restore latest $target; sync -f $target; }"),
        ];
        ns.succeeds(Kind::Restore, &format!("restore-{run}"), json!({"shard": "db", "backup": "backup-3"}));
        shard.ready();
        [between(&shard.log(&shard.leader()), "from backup", "restored the data"), peers[0], peers[1]]
    };
    let rounds: Vec<[f64; 3]> = (0..RUNS).map(restore).collect();
    let restore_times = [0, 1, 2].map(|tool| median(rounds.iter().map(|round| round[tool]).collect()));

    println!("Restores took {rounds:.1?} s");
    println!("| Median of {RUNS} | Shardwright | pgBackRest | barman-cloud |");
    for (name, [ours, backrest, barman]) in [("Backup", backup_times), ("Restore", restore_times)] {
        println!(
            "| {name} | {ours:.1} s | {backrest:.1} s, ratio {:.2} | {barman:.1} s, ratio {:.2} |",
            ours / backrest,
            ours / barman
        );
    }
    println!("The agent's peak memory during a backup: {}", memory.join(", "));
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
