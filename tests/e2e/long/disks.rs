//! Volumes that fill, freeze and saturate.

use std::time::{Duration, Instant};

use crate::conformance::described;
use crate::harness::*;

#[test]
fn every_engine_fails_over_from_a_frozen_volume_even_amid_a_switchover() {
    for engine in [Engine::Postgres, Engine::Valkey, Engine::Etcd, described()] {
        let shard = Shard::start("frozen", engine, json!({"storage": sized("600Mi")}));
        let (writer, leader) = (Writer::on(&shard), shard.leader());
        let (frozen, began) = (shard.volume(&leader).freeze(), Instant::now());
        let request = shard.request(json!({}));
        shard.new_leader(&leader);
        writer.progresses();
        println!("{}: writes resumed after {:.1?}", engine.name(), began.elapsed());
        shard.says("Stalled", "True", &["DiskHung", &leader]);
        drop(frozen);
        shard.outcome(&request);
        shard.ready();
        writer.lost_nothing_promised(engine, 1);
    }
}

#[test]
fn a_saturated_volume_causes_no_failover() {
    let shard = Shard::start("saturated", Engine::Postgres, json!({"storage": sized("2Gi")}));
    let (writer, term, volume) = (Writer::on(&shard), shard.term(), shard.volume(&shard.leader()));
    let end = Instant::now() + Duration::from_secs(40);
    std::thread::scope(|scope| {
        for index in 0..4 {
            let line =
                format!("dd if=/dev/zero of={}/noise{index} bs=8M count=32 conv=fsync,notrunc", volume.path.display());
            scope.spawn(move || {
                while Instant::now() < end {
                    sh(&line);
                }
            });
        }
    });
    writer.lost_nothing();
    assert_eq!(shard.term(), term);
}

#[test]
fn volumes_that_fill_are_announced_and_named_cause_no_storm_and_recover_once_they_grow() {
    let shard = Shard::start("full", Engine::Postgres, json!({"storage": sized("400Mi")}));
    let (writer, leader, term) = (Writer::on(&shard), shard.leader(), shard.term());
    let filler = shard.volume(&leader).fill(46);
    shard.says("Warning", "True", &["DiskFilling", &leader]);
    drop(filler);

    // One statement runs on into the full disk, past the point where sessions turn read-only.
    shard.ns.psql(&leader, "app", "CREATE TABLE large AS SELECT repeat('x', 1000) FROM generate_series(1, 200000) a, generate_series(1, 10) b").unwrap_err();
    until("inserts fail", || {
        // The followers may fill first, and a commit would then wait for them for good.
        let insert = "SET synchronous_commit = local; CREATE TABLE IF NOT EXISTS rows (a text);
            INSERT INTO rows SELECT repeat('x', 1000) FROM generate_series(1, 10000)";
        shard.get().text("/status/leader").map(|leader| shard.ns.psql(leader, "app", insert));
        shard.get().condition("Ready").is_some_and(|ready| ready["reason"] == "DiskFull")
            && writer.report()["silentMs"].as_u64() > Some(20_000)
    });
    shard.ns.expect("status shard/db", 0, &["disk", "raise storage.size"]);
    assert!(shard.term() <= term + 4, "an election storm: term {}", shard.term());
    shard.change(json!({"storage": {"size": "1Gi"}}));
    shard.ready();
    writer.lost_nothing();
}

#[test]
fn the_other_engines_name_a_full_disk_and_recover_once_there_is_room() {
    for engine in [Engine::Valkey, Engine::Etcd, described()] {
        let shard = Shard::start("full", engine, json!({"replicas": 1, "storage": sized("600Mi")}));
        let (writer, filler) = (Writer::on(&shard), shard.volume("db-0").fill(0));
        shard.says("Stalled", "True", &["DiskFull"]);
        shard.says("Writable", "False", &[]);
        drop(filler);
        shard.ready();
        writer.lost_nothing();
    }
}

#[test]
fn a_valkey_follower_with_a_damaged_file_sets_it_aside_and_copies_the_leader() {
    let shard = Shard::start("damaged", Engine::Valkey, json!({}));
    let (writer, follower) = (Writer::on(&shard), shard.followers().remove(0));
    let (volume, engine) = (shard.volume(&follower), engine_process(&shard.pod(&follower)));
    engine.signal(Signal::STOP);
    for file in std::fs::read_dir(volume.path.join("data/appendonlydir")).unwrap().map(|entry| entry.unwrap().path()) {
        if file.to_string_lossy().ends_with(".incr.aof") {
            std::fs::write(file, "half a command\r\n*1\r\n$4\r\nPING\r\n").unwrap();
        }
    }
    engine.signal(Signal::KILL);
    until("the file is set aside", || volume.has("set-aside/appendonlydir"));
    shard.ready();
    writer.lost_nothing();
}
