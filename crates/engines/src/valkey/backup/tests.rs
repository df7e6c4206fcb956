//! Whatever a real server can hold comes through a backup, a copy to a follower, and a split.

use std::collections::BTreeMap;
use std::process::Command;

use agent::backup::loopback::{Shard, source};
use agent::driver::Driver;
use agent::driver::version::FILE;
use agent::driver::work::Percent;
use agent::loopback::{PASSWORD, eventually, in_pod};
use agent::tablet::Outcome;
use backup::format::Manifest;
use protocol::access::Access;
use protocol::backup::{Group, Origin, RestorePoint, Target};
use protocol::pod_layout::AGENT_DIRECTORY;
use protocol::shard_map::KeyFunction;
use protocol::{KeyRange, MaintenanceTask, Sharding, Trim};
use redis::Value;
use redis::aio::MultiplexedConnection;

use crate::valkey::{Valkey, connect, split};

const DATABASES: [u32; 2] = [0, 7];
const LIBRARY: &str = "#!lua name=library\nserver.register_function('answer', function() return 42 end)";
const FILL: &str = "SET text hello
    SET expiring 1 PXAT 9000000000000
    RPUSH list a b c
    SADD set a b c
    ZADD scores 1.5 a 2 b
    HSET hash kept 1 expiring 2
    HPEXPIREAT hash 9000000000000 FIELDS 1 expiring
    SETBIT bits 1000 1
    PFADD counted a b c
    GEOADD places 13.36 38.11 palermo
    XADD stream 1-1 a 1
    XADD stream 2-1 b 2
    XGROUP CREATE stream readers 0
    XREADGROUP GROUP readers first COUNT 1 STREAMS stream >";

pub(super) async fn run(server: &mut MultiplexedConnection, words: &str) -> Value {
    let answer = redis::Cmd::new().arg(words.split_whitespace().collect::<Vec<_>>()).query_async(server).await;
    answer.unwrap_or_else(|error| panic!("{words}: {error}"))
}

/// What a client sees of each key in each database, and of the functions.
async fn contents(server: &mut MultiplexedConnection) -> BTreeMap<(u32, String), Vec<Value>> {
    let mut contents = BTreeMap::new();
    for database in DATABASES {
        run(server, &format!("SELECT {database}")).await;
        let functions = run(server, "FUNCTION LIST WITHCODE").await;
        for key in redis::from_redis_value::<Vec<String>>(run(server, "KEYS *").await).unwrap() {
            let kind: String = redis::from_redis_value(run(server, &format!("TYPE {key}")).await).unwrap();
            let reads: &[&str] = match kind.as_str() {
                "string" => &["GET _"],
                "list" => &["LRANGE _ 0 -1"],
                "set" => &["SORT_RO _ ALPHA"],
                "zset" => &["ZRANGE _ 0 -1 WITHSCORES"],
                "hash" => &["HLEN _", "HMGET _ kept expiring", "HPEXPIRETIME _ FIELDS 2 kept expiring"],
                "stream" => &["XRANGE _ - +", "XINFO GROUPS _", "XPENDING _ readers"],
                other => panic!("{key} is a {other}"),
            };
            let mut seen = vec![functions.clone()];
            for read in reads.iter().chain(&["PEXPIRETIME _"]) {
                seen.push(run(server, &read.replace(" _", &format!(" {key}"))).await);
            }
            contents.insert((database, key), seen);
        }
    }
    contents
}

#[test]
fn every_type_with_its_expiries_groups_and_functions_is_backed_up_restored_cloned_and_split() {
    in_pod(&["valkey-server=9"], async |pod| {
        pod.mount("valkey", &[], &Access::default());
        let mut shard = Shard::<Valkey>::new(&pod).await;
        let mut leader = connect(PASSWORD).await.unwrap();
        redis::cmd("FUNCTION").arg("LOAD").arg(LIBRARY).exec_async(&mut leader).await.unwrap();
        for database in DATABASES {
            for command in [format!("SELECT {database}").as_str()].into_iter().chain(FILL.lines()) {
                run(&mut leader, command).await;
            }
        }
        let original = contents(&mut leader).await;
        assert_eq!(original.len(), 20);

        shard.back_up("all").await.unwrap();
        shard.restore(Target::Latest).await.unwrap();
        let mut leader = connect(PASSWORD).await.unwrap();
        assert_eq!(contents(&mut leader).await, original, "after a restore");

        let mut follower = Command::new("valkey-server");
        follower.args(["--port", "6390", "--dir", AGENT_DIRECTORY, "--primaryauth", PASSWORD]);
        pod.processes.spawn(follower.args(["--replicaof", "127.0.0.1", "6379"]), true).unwrap();
        let client = redis::Client::open("redis://127.0.0.1:6390").unwrap();
        let mut follower = eventually(async || {
            let mut follower = client.get_multiplexed_async_connection().await.ok()?;
            let info: String = redis::cmd("INFO").query_async(&mut follower).await.ok()?;
            info.contains("master_link_status:up").then_some(follower)
        })
        .await;
        assert_eq!(contents(&mut follower).await, original, "on a clone");

        let keep: KeyRange = "-80".parse().unwrap();
        let mut half = original.clone();
        half.retain(|(_, key), _| keep.contains(KeyFunction::Sha256HashTag.id(key.as_bytes()).as_str()));
        assert!((1..original.len()).contains(&half.len()));
        let trim = Trim { sharding: Sharding::default(), keep, within: KeyRange::default() };
        split::work_on(PASSWORD.into(), MaintenanceTask::Trim(trim), None, Percent::default()).await.unwrap();
        assert_eq!(contents(&mut leader).await, half, "after a split");
    });
}

#[test]
fn a_new_shard_does_not_start_empty_while_the_store_has_its_keys_under_another_range() {
    in_pod(&["valkey-server=9"], async |pod| {
        pod.mount("valkey", &[], &Access::default());
        let mut shard = Shard::<Valkey>::new(&pod).await;
        shard.store.create_json("test/shop-cache/1/backups/first.json", &Manifest::default()).await.unwrap();
        let origin = |group: &str| {
            let recovery = Some(RestorePoint { shard: format!("shop-{group}-x-80"), ..source(Target::Latest) });
            let group = Some(Group { cluster: "shop".into(), name: group.into(), range: "-80".parse().unwrap() });
            Some(Origin { recovery, group, may_start_empty: true, ..Origin::default() })
        };
        let refusal = shard.bootstrap(origin("cache")).await.unwrap_err();
        assert!(refusal.message.contains("in shop-cache"), "{refusal}");
        assert_eq!(shard.bootstrapped.stored_ranges, [KeyRange::default()]);

        assert_eq!(shard.bootstrap(origin("renamed")).await, Ok(None));
        assert!(shard.bootstrapped.other_shards.contains(&"test/shop-cache".into()));
    });
}

#[test]
fn a_follower_with_a_damaged_file_is_copied_anew_although_the_server_logs_nothing() {
    in_pod(&["valkey-server=9"], async |pod| {
        pod.mount("valkey", &[("loglevel", "nothing")], &Access::default());
        let mut tablet: Valkey = pod.driver().await;
        tablet.initialize().await.unwrap();
        tablet.stop().await.unwrap();
        tablet.context.driver_inputs.leader = Some(("db-1".into(), None));
        let log = tablet.context.volume.data().join("appendonlydir/appendonly.aof.1.incr.aof");
        std::fs::write(log, "*1\r\nnoise\r\n*1\r\n$4\r\nPING\r\n").unwrap();
        assert_eq!(tablet.start(false).await.unwrap(), Outcome::NeedsReclone);
    });
}

#[test]
fn valkey_takes_over_the_data_of_redis_7_2_and_refuses_that_of_7_4_before_it_starts() {
    in_pod(&["valkey-server=9"], async |pod| {
        pod.mount("valkey", &[], &Access::default());
        let mut tablet: Valkey = pod.driver().await;
        let volume = tablet.context().volume.clone();
        volume.prepare().unwrap();
        std::fs::write(volume.data().join("file"), "").unwrap();

        volume.write(FILE, "Redis 7.4.1".into()).await.unwrap();
        assert!(tablet.start(false).await.unwrap_err().to_string().contains("keep Redis 7.4.1"));
        volume.write(FILE, "Redis 7.2.5".into()).await.unwrap();
        tablet.start(false).await.unwrap();
        assert!(volume.read(FILE).unwrap().unwrap().starts_with("Valkey 9."));
    });
}
