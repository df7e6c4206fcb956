//! Any moment of a real member's history comes back.

use std::time::Duration;

use agent::backup::loopback::Shard;
use agent::loopback::in_pod;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use protocol::access::Access;
use protocol::backup::Target;
use serde_json::json;

use super::tests::Client;
use crate::etcd::Etcd;
use crate::etcd::gateway::number;

#[test]
fn a_seeded_history_of_writes_leases_and_compactions_restores_to_any_moment_with_its_revisions() {
    restores_a_history(&[]);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_later_version_restores_a_seeded_history() {
    restores_a_history(&["etcd=3.5"]);
}

fn restores_a_history(packages: &[&str]) {
    in_pod(packages, async |pod| {
        pod.mount("etcd", &[("election-timeout", "100"), ("heartbeat-interval", "10")], &Access::default());
        let (mut shard, mut rng, mut moments) = (Shard::<Etcd>::new(&pod).await, fastrand::Rng::with_seed(1), vec![]);
        shard.change(|record| record.backups.log_interval = Some(protocol::Duration(Duration::from_millis(5))));
        let (client, mut lease) = (Client::new().await, 1);
        client.call("lease/grant", json!({"ID": lease, "TTL": 3600 + lease})).await;
        client.put("leased", lease).await;
        shard.back_up("first").await.unwrap();
        for round in 0..60 {
            let key = format!("key/{}", rng.u8(..9));
            let put = |index| json!({"request_put": {"key": STANDARD.encode(format!("many/{round}/{index}"))}});
            let many = json!({"key": STANDARD.encode("many/"), "range_end": STANDARD.encode("many0")});
            match rng.u8(..8) {
                0 => drop(client.call("kv/deleterange", many).await),
                1 | 2 => drop(client.call("kv/txn", json!({"success": Vec::from_iter((0..100).map(put))})).await),
                3 => {
                    client.call("lease/revoke", json!({"ID": lease})).await;
                    lease += 1;
                    client.call("lease/grant", json!({"ID": lease, "TTL": 3600 + lease})).await;
                }
                _ => drop(client.put(&key, 0).await),
            }
            let revision = client.put(&key, lease).await;
            moments.push((shard.moment_after(revision).await, client.keys().await, lease));
            match round {
                10 => drop(client.call("kv/compaction", json!({"revision": revision})).await),
                30 => drop(shard.back_up("second").await.unwrap()),
                _ => {}
            }
        }
        for (moment, keys, lease) in [&moments[25], &moments[55]] {
            assert_eq!(shard.restore_branch_of(*moment).await.unwrap().time, *moment);
            let client = Client::new().await;
            assert_eq!(client.keys().await, *keys);
            assert_eq!(
                number(&client.call("lease/timetolive", json!({"ID": lease})).await["grantedTTL"]),
                3600 + lease
            );
            assert!(client.put("new", 0).await > 1_000_000_000);
        }
    });
}

#[test]
fn leases_that_are_shorter_than_a_replay_do_not_end_in_it() {
    in_pod(&[], async |pod| {
        pod.mount("etcd", &[("election-timeout", "100"), ("heartbeat-interval", "10")], &Access::default());
        let (mut shard, client) = (Shard::<Etcd>::new(&pod).await, Client::new().await);
        shard.back_up("first").await.unwrap();
        client.call("lease/grant", json!({"ID": 7, "TTL": 2})).await;
        let mut revision = client.put("lock", 7).await;
        while revision < 4000 {
            client.call("lease/keepalive", json!({"ID": 7})).await;
            let puts = futures::future::join_all((0..50).map(|_| client.put("counter", 0))).await;
            revision = puts.into_iter().max().unwrap();
        }
        client.put("lock", 0).await;
        shard.moment_after(revision + 1).await;
        let keys = client.keys().await;
        shard.restore(Target::Latest).await.unwrap();
        assert_eq!(Client::new().await.keys().await, keys);
    });
}

#[test]
fn a_history_of_more_than_the_quota_that_replaces_every_key_at_once_is_replayed() {
    in_pod(&[], async |pod| {
        let config = [("election-timeout", "100"), ("heartbeat-interval", "10"), ("quota-backend-bytes", "4000000")];
        pod.mount("etcd", &config, &Access::default());
        let (mut shard, client) = (Shard::<Etcd>::new(&pod).await, Client::new().await);
        shard.change(|record| record.backups.log_interval = Some(protocol::Duration(Duration::from_millis(5))));
        shard.back_up("first").await.unwrap();
        let put = json!({"key": STANDARD.encode("large"), "value": STANDARD.encode([7; 100_000])});
        for _ in 0..50 {
            let revision = number(&client.call("kv/put", put.clone()).await["header"]["revision"]);
            shard.moment_after(revision).await;
            client.call("kv/compaction", json!({"revision": revision, "physical": true})).await;
        }
        let everything = json!({"request_delete_range": {"key": "AA==", "range_end": "AA=="}});
        client.call("kv/txn", json!({"success": [everything, {"request_put": put}]})).await;
        shard.moment_after(client.put("last", 0).await).await;
        shard.restore(Target::Latest).await.unwrap();
        let client = Client::new().await;
        client.put("new", 0).await;
        assert_eq!(client.keys().await.len(), 3);
    });
}
