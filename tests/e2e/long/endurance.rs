use std::time::{Duration, Instant};

use crate::harness::*;

fn every_engine(purpose: &str) -> Vec<(Shard, Writer, u32)> {
    let start = |engine| {
        let shard = Shard::start(purpose, engine, json!({}));
        let (writer, term) = (Writer::on(&shard), shard.term());
        (shard, writer, term)
    };
    [Engine::Postgres, Engine::Valkey, Engine::Etcd].map(start).into()
}

fn undisturbed(shards: &[(Shard, Writer, u32)]) {
    for (shard, writer, term) in shards {
        shard.ready();
        assert_eq!(shard.term(), *term, "{} held an election", shard.engine.name());
        writer.lost_nothing();
    }
}

fn saturate_every_core(seconds: u64) {
    let end = Instant::now() + Duration::from_secs(seconds);
    std::thread::scope(|scope| {
        for _ in 0..2 * std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| while std::hint::black_box(Instant::now()) < end {});
        }
    });
}

#[test]
fn ten_minutes_with_every_core_saturated_cause_no_failover() {
    let shards = every_engine("busy");
    saturate_every_core(600);
    undisturbed(&shards);
}

#[test]
fn the_shortest_failover_delay_causes_no_election_while_every_core_is_saturated() {
    let shard = Shard::pooled("hasty", json!({"failover": {"delay": "1s"}}));
    let (writer, term) = (Writer::on(&shard), shard.term());
    saturate_every_core(200);
    undisturbed(&[(shard, writer, term)]);
}

#[test]
fn five_minutes_of_a_flapping_api_server_stop_no_writes() {
    let shards = every_engine("flap");
    let end = Instant::now() + Duration::from_secs(300);
    for seconds in [2, 12, 5, 20].into_iter().cycle().take_while(|_| Instant::now() < end) {
        let frozen = freeze_api();
        std::thread::sleep(Duration::from_secs(seconds));
        shards.iter().for_each(|(_, writer, _)| writer.progresses());
        drop(frozen);
        std::thread::sleep(Duration::from_secs(3));
    }
    undisturbed(&shards);
}
