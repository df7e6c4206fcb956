//! What clients see when leaders change.

use std::time::Duration;

use agent::loopback::eventually;
use tokio::time::timeout;

use super::{Client, ROUTER, SHARDS, address, with_group};
use crate::topology::Quorum;

const FOLLOWER: u16 = 7410;

#[test]
fn workers_subscribers_and_scripts_outlive_a_switchover_and_a_split() {
    with_group(2, async |mut group| {
        let [mut worker, mut reader, mut subscriber, mut client] =
            futures::future::join_all([ROUTER; 4].map(Client::app)).await.try_into().ok().unwrap();
        let script = client.ask("SCRIPT LOAD \"return redis.call('PUBLISH', 'news', KEYS[1])\"").await;
        subscriber.expect("SUBSCRIBE news => [subscribe news 1]").await;
        let mut successor = group.start_follower(FOLLOWER, SHARDS).await;
        for (round, tag, port) in [(1, "{1}", SHARDS), (2, "{2}", SHARDS + 1)] {
            worker.send(&format!("BLPOP {tag}jobs 0")).await;
            reader.send(&format!("XREAD BLOCK 0 STREAMS {tag}events $")).await;
            let clients = async || Client::admin(port).await.ask("INFO clients").await;
            eventually(async || clients().await.contains("\nblocked_clients:2").then_some(())).await;
            client.ask(&format!("WATCH {tag}a")).await;
            let shard = group.shards()[round - 1].clone();
            if round == 1 {
                group.stop_leader(&shard, port, 1).await;
                successor.ask("REPLICAOF NO ONE\nXADD {1}events 1-1 a b").await;
                shard.gate.resume(address(FOLLOWER));
            } else {
                group.split(&shard, [("80-c0", 7411), ("c0-", 7412)]).await;
                client.ask("XADD {2}events 1-1 a b").await;
            }
            assert_eq!(client.ask(&format!("MULTI\nSET {tag}a 1\nEXEC")).await, "nil");
            client.ask(&format!("RPUSH {tag}jobs one")).await;
            assert_eq!(worker.read().await, format!("[{tag}jobs one]"));
            assert_eq!(reader.read().await, format!("[[{tag}events [[1-1 [a b]]]]]"));
            client.expect(&format!("EVALSHA {script} 1 {tag} => 1\nPUBLISH news plain => 1")).await;
            let mut messages = [subscriber.read().await, subscriber.read().await];
            messages.sort();
            assert_eq!(messages, ["[message news plain]".into(), format!("[message news {tag}]")]);
        }
    });
}

#[test]
fn a_write_is_acknowledged_only_once_a_member_of_the_quorum_has_it() {
    with_group(1, async |group| {
        let _outsider = group.start_follower(FOLLOWER + 1, SHARDS).await;
        let mut member = group.start_follower(FOLLOWER, SHARDS).await;
        member.ask("REPLICAOF NO ONE\nCONFIG SET replica-announce-ip 10.0.0.1").await;
        group.shards()[0].set_quorum(Quorum { acks: 1, members: vec![[10, 0, 0, 1].into()], outsiders: 1 });

        let (mut writer, mut reader) = (Client::app(ROUTER).await, Client::app(ROUTER).await);
        writer.send("SET a 1").await;
        eventually(async || (Client::app(SHARDS).await.ask("GET a").await == "1").then_some(())).await;
        reader.expect("EXISTS b => 0").await;
        timeout(Duration::from_millis(500), writer.next()).await.unwrap_err();
        member.ask(&format!("REPLICAOF 127.0.0.1 {SHARDS}")).await;
        assert_eq!(writer.read().await, "OK");
        for count in 2..50 {
            writer.ask("INCR a").await;
            assert_eq!(member.ask("GET a").await, count.to_string());
        }
    });
}

#[test]
fn a_command_that_may_have_run_is_not_repeated_and_other_shards_go_on() {
    with_group(2, async |group| {
        let (mut client, mut leader) = (Client::app(ROUTER).await, Client::admin(SHARDS).await);
        // No follower answers, so the reply is held when the leader's connections end.
        group.shards()[0].set_quorum(Quorum { acks: 1, ..Quorum::default() });
        client.send("INCR {1}n\nINCR {2}n").await;
        while leader.ask("GET {1}n").await != "1" {}
        leader.ask("CLIENT KILL TYPE normal").await;
        assert!(client.read().await.ends_with("may or may not have run"));
        assert_eq!(client.read().await, "1");
        client.expect("GET {1}n => 1").await;

        group.shards()[0].gate.pause();
        Client::app(ROUTER).await.expect("INCR {2}n => 2").await;
    });
}

#[test]
fn a_subscription_that_is_sent_during_a_change_precedes_what_is_published_afterwards() {
    with_group(2, async |group| {
        let (mut subscriber, mut publisher) = (Client::app(ROUTER).await, Client::app(ROUTER).await);
        let shards = group.shards();
        for shard in &shards {
            shard.gate.pause();
            shard.pool.outdate();
        }
        subscriber.send("SUBSCRIBE results").await;
        publisher.send("PUBLISH results done").await;
        shards[0].gate.resume(address(SHARDS));
        tokio::time::sleep(Duration::from_millis(200)).await;
        shards[1].gate.resume(address(SHARDS + 1));
        assert_eq!(publisher.read().await, "1");
    });
}
