//! Any moment of a real server's history comes back.

use std::time::Duration;

use agent::backup::loopback::Shard;
use agent::loopback::{PASSWORD, Pod, in_pod};
use backup::store::mock::{Mock, error};
use jiff::Timestamp;
use protocol::access::Access;
use protocol::backup::Target;
use redis::aio::MultiplexedConnection;
use tokio::time::sleep;

use super::tests::run;
use crate::valkey::{Valkey, connect, number, parse_info};

/// `#` stands for a small number.
const WRITES: [&str; 12] = [
    "SELECT #",
    "INCR count:#",
    "SET text:# # EX 9999",
    "RPUSH list a #; LTRIM list -9 -1",
    "SADD set # x#; SPOP set",
    "MULTI; DECRBY from #; INCRBY to #; EXEC",
    "EVAL redis.call('incrbyfloat',KEYS[1],math.random()) 1 float",
    "XADD stream * field #",
    "SETRANGE large 1#0000 x; APPEND large #",
    "PUBLISH channel #",
    "SWAPDB # 0",
    "DEL count:# text:# large",
];

async fn new_shard(pod: &Pod) -> Shard<Valkey> {
    pod.mount("valkey", &[("enable-debug-command", "yes"), ("repl-backlog-size", "1mb")], &Access::default());
    let mut shard = Shard::new(pod).await;
    shard.change(|record| record.backups.log_interval = Some(protocol::Duration(Duration::from_millis(5))));
    shard
}

async fn server() -> MultiplexedConnection {
    connect(PASSWORD).await.unwrap()
}

async fn ask(words: &str) -> String {
    redis::from_redis_value(run(&mut server().await, words).await).unwrap()
}

/// A moment after all that has been written.
async fn moment(shard: &Shard<Valkey>) -> Timestamp {
    shard.moment_after(number(&parse_info(&ask("INFO replication").await), "master_repl_offset")).await
}

#[test]
fn a_seeded_history_of_writes_backups_changes_of_leader_and_a_split_restores_to_any_moment() {
    restores_a_history("valkey-server=9");
}

#[test]
#[ignore = "make test-all runs it"]
fn redis_7_restores_a_seeded_history() {
    restores_a_history("redis-server=7");
}

fn restores_a_history(package: &str) {
    in_pod(&[package], async |pod| {
        let (mut shard, mut rng, mut moments) = (new_shard(&pod).await, fastrand::Rng::with_seed(1), Vec::new());
        shard.back_up("first").await.unwrap();
        let mut client = server().await;
        for round in 0..160 {
            for _ in 0..rng.usize(1..6) {
                for command in rng.choice(WRITES).unwrap().replace('#', &rng.u8(..10).to_string()).split(';') {
                    run(&mut client, command).await;
                }
            }
            moments.push((moment(&shard).await, ask("DEBUG DIGEST").await));
            match round {
                20 | 90 => drop(shard.back_up(&format!("at-{round}")).await.unwrap()),
                70 | 100 | 130 => {
                    if round == 130 {
                        shard.split()
                    } else {
                        shard.fence()
                    }
                    shard.promote().await;
                    client = server().await;
                }
                _ => {}
            }
        }
        let (_, latest) = moments.last().unwrap().clone();
        shard.restore(Target::Latest).await.unwrap();
        assert_eq!(ask("DEBUG DIGEST").await, latest);
        for (moment, digest) in moments.iter().skip(3).step_by(19) {
            assert_eq!(shard.restore_branch_of(*moment).await.unwrap().time, *moment);
            assert_eq!(ask("DEBUG DIGEST").await, *digest, "at {moment}");
        }
    });
}

#[test]
fn a_key_that_was_kept_before_it_expired_comes_back_and_the_journal_counts_as_no_follower() {
    in_pod(&["valkey-server=9"], async |pod| {
        let mut shard = new_shard(&pod).await;
        shard.back_up("first").await.unwrap();
        let mut client = server().await;
        for command in ["MULTI", "SET kept 1 PX 1", "INCR kept", "PERSIST kept", "EXEC"] {
            run(&mut client, command).await;
        }
        assert_eq!(run(&mut client, "WAIT 1 1200").await, redis::Value::Int(0));
        moment(&shard).await;
        ask("CONFIG SET min-replicas-to-write 1").await;
        while redis::cmd("PEXPIRE").arg("none").arg(1).exec_async(&mut client).await.is_ok() {
            sleep(Duration::from_millis(50)).await;
        }
        shard.restore(Target::Latest).await.unwrap();
        assert_eq!(ask("GET kept").await, "2");
    });
}

#[test]
fn moments_of_a_stores_outage_come_back_and_one_that_outlasts_the_buffers_calls_for_a_backup() {
    in_pod(&["valkey-server=9"], async |pod| {
        let ((mock, store), mut shard) = (Mock::start(None).await, new_shard(&pod).await);
        shard.store = store;
        shard.bootstrap(None).await.unwrap();
        shard.back_up("first").await.unwrap();
        let go_away = async |shard: &Shard<Valkey>| {
            mock.answer(|_| Some(error(403, "AccessDenied")));
            ask("SET away 1").await;
            shard.until(|report| report.status.backups.archive_failure.is_some()).await;
        };
        go_away(&shard).await;
        let during = Timestamp::now();
        sleep(Duration::from_millis(2)).await;
        ask("SET away 2").await;
        mock.answer(|_| None);
        moment(&shard).await;

        go_away(&shard).await;
        let limit = ["SET", "client-output-buffer-limit", "replica 2mb 0 0"];
        redis::cmd("CONFIG").arg(&limit).exec_async(&mut server().await).await.unwrap();
        let large = format!("SET large {}", "x".repeat(1 << 20));
        while number(&parse_info(&ask("INFO replication").await), "connected_slaves") > 0 {
            ask(&large).await;
        }
        mock.answer(|_| None);
        shard.until(|it| it.status.backups.inventory.as_ref().is_some_and(|inventory| inventory.last.is_none())).await;

        assert_eq!(shard.restore(Target::Time(during)).await.unwrap().time, during);
        assert_eq!(ask("GET away").await, "1");
    });
}
