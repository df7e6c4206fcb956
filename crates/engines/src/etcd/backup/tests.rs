//! Leases and revisions through a restore of a real member.

use agent::backup::loopback::Shard;
use agent::inputs::Inputs;
use agent::loopback::in_pod;
use api::items;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use protocol::SourceTablet;
use protocol::access::Access;
use protocol::backup::Target;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use crate::etcd::Etcd;
use crate::etcd::gateway::{self, LOCAL, number};

/// The application's client.
pub(super) struct Client(String);

impl Client {
    pub(super) async fn new() -> Self {
        Self(gateway::log_in(&LOCAL, &Inputs::read().unwrap().accounts.app).await.unwrap())
    }

    pub(super) async fn call(&self, path: &str, body: Value) -> Value {
        gateway::post(&LOCAL, path, &body, Some(&self.0)).await.unwrap()
    }

    /// Returns the revision of the write.
    pub(super) async fn put(&self, key: &str, lease: u64) -> u64 {
        let put = json!({"key": STANDARD.encode(key), "value": STANDARD.encode(key), "lease": lease});
        number(&self.call("kv/put", put).await["header"]["revision"])
    }

    /// Each with its value, lease, version and revisions.
    pub(super) async fn keys(&self) -> Vec<Value> {
        items(&self.call("kv/range", json!({"key": "AA==", "range_end": "AA=="})).await["kvs"]).to_vec()
    }

    /// The first answer to a watch of every key that goes on after `revision`.
    async fn resume_watch(&self, revision: u64) -> Value {
        let watch = json!({"create_request": {"key": "AA==", "range_end": "AA==", "start_revision": revision + 1}});
        let answers = LOCAL.download("/v3/watch", Some(&watch), &self.0).await.unwrap();
        let mut lines = StreamReader::new(Box::pin(answers)).lines();
        loop {
            let answer: Value = serde_json::from_str(&lines.next_line().await.unwrap().unwrap()).unwrap();
            if answer["result"]["created"] != true {
                return answer["result"].clone();
            }
        }
    }
}

#[test]
fn keys_and_leases_are_restored_while_revisions_never_go_back_and_old_watches_are_told() {
    restores_twice_and_rebuilds(&[]);
}

#[test]
#[ignore = "make test-all runs it"]
fn a_version_with_flags_to_raise_the_revision_does_the_same() {
    restores_twice_and_rebuilds(&["etcd=3.5"]);
}

fn restores_twice_and_rebuilds(packages: &[&str]) {
    in_pod(packages, async |pod| {
        pod.mount("etcd", &[("election-timeout", "100"), ("heartbeat-interval", "10")], &Access::default());
        let mut shard = Shard::<Etcd>::new(&pod).await;
        let client = Client::new().await;
        client.call("lease/grant", json!({"ID": 7, "TTL": 3600})).await;
        for (key, lease) in [("plain", 0), ("plain", 0), ("leased", 7)] {
            client.put(key, lease).await;
        }
        let original = client.keys().await;
        shard.back_up("first").await.unwrap();
        client.put("lost", 0).await;
        let mut seen = client.put("lost", 0).await;

        // The second time, the same snapshot has to outdo the revisions of the first.
        for _ in 0..2 {
            shard.restore(Target::Backup("first".into())).await.unwrap();
            let client = Client::new().await;
            assert_eq!(client.keys().await, original);
            assert_eq!(number(&client.call("lease/timetolive", json!({"ID": 7})).await["grantedTTL"]), 3600);
            client.call("lease/revoke", json!({"ID": 7})).await;
            assert_eq!(client.keys().await.len(), 1);
            let revision = client.put("new", 0).await;
            assert!(revision > seen, "revision {revision} came after {seen}");
            assert!(number(&client.resume_watch(seen).await["compact_revision"]) > seen);
            seen = revision;
        }

        // An undo, and the loss of a majority, go on from the data of one member.
        let before = Client::new().await.keys().await;
        shard.change(|record| record.source = Some(SourceTablet { tablet: "db-0".into(), serial: 99 }));
        let member = shard.until(|_| true).await.member_id;
        shard.until(|report| report.member_id.is_some() && report.member_id != member).await;
        let client = Client::new().await;
        assert_eq!(client.keys().await, before);
        client.put("newer", 0).await;
        assert!(number(&client.resume_watch(seen).await["compact_revision"]) > seen);
    });
}
