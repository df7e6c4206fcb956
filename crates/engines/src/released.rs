//! Real engines start from the backups that the release has stored, in `tests/release/snapshots`.

use std::fs;
use std::path::Path;
use std::process::Command;

use agent::backup::driver::BackUp;
use agent::backup::loopback::{Shard, source};
use agent::loopback::{PASSWORD, Pod, in_pod};
use backup::store::{Codec, Store};
use protocol::access::Access;
use protocol::backup::{Origin, RestorePoint, Restored, Target};

use crate::etcd::Etcd;
use crate::postgres::Postgres;
use crate::valkey::Valkey;

const SNAPSHOTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/release/snapshots/2");

async fn copy(directory: &Path, store: &Store) {
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            Box::pin(copy(&entry.path(), &store.below(&name))).await;
        } else {
            store.create(&name, fs::read(entry.path()).unwrap().into()).await.unwrap();
        }
    }
}

/// Restores a group's plain backup and then its encrypted one, and has `client` print what each holds.
async fn read_each<D: BackUp>(pod: &Pod, group: &str, client: &[&str]) -> Vec<String> {
    let (mut shard, mut printed) = (Shard::<D>::new(pod).await, Vec::new());
    copy(&Path::new(SNAPSHOTS).join("store/v1"), &shard.store).await;
    shard.store.codec = Codec::new(Some(&fs::read_to_string(format!("{SNAPSHOTS}/key.txt")).unwrap())).unwrap();
    for namespace in ["release-plain", "release-encrypted"] {
        let (namespace, name) = (namespace.into(), format!("shop-{group}"));
        let requested = Some(RestorePoint { namespace, shard: name, ..source(Target::Latest) });
        shard.bootstrap(Some(Origin { requested, ..Origin::default() })).await.unwrap();
        printed.push(pod.run(Command::new(client[0]).args(&client[1..])).await.unwrap());
    }
    printed
}

#[test]
fn postgres_restores_the_releases_backups_and_replays_their_log() {
    in_pod(&["postgresql=18"], async |pod| {
        pod.mount("postgres", &[], &Access::default());
        let client = ["psql", &format!("postgresql://app:{PASSWORD}@127.0.0.1/app"), "-Atc", "TABLE notes"];
        assert_eq!(read_each::<Postgres>(&pod, "db", &client).await, ["before\nafter"; 2]);
    });
}

#[test]
fn valkey_restores_the_releases_backups() {
    in_pod(&["valkey-server=9"], async |pod| {
        pod.mount("valkey", &[], &Access::default());
        let client = ["valkey-cli", "--no-auth-warning", "--user", "app", "--pass", PASSWORD, "GET", "note"];
        assert_eq!(read_each::<Valkey>(&pod, "cache", &client).await, ["before"; 2]);
    });
}

#[test]
fn etcd_restores_the_releases_backups() {
    in_pod(&[], async |pod| {
        pod.mount("etcd", &[("election-timeout", "100"), ("heartbeat-interval", "10")], &Access::default());
        let client = ["etcdctl", "--user", &format!("app:{PASSWORD}"), "get", "note", "--print-value-only"];
        assert_eq!(read_each::<Etcd>(&pod, "config", &client).await, ["before"; 2]);
    });
}

#[test]
fn the_releases_note_of_what_a_volume_was_restored_from_is_read_whole() {
    let volumes = fs::read(format!("{SNAPSHOTS}/restore-restoring.volumes.json")).unwrap();
    let volumes: serde_json::Value = serde_json::from_slice(&volumes).unwrap();
    let note = volumes["shop-cache-1"]["restored.json"].as_str().unwrap();
    assert_eq!(protocol::json(&serde_json::from_str::<Restored>(note).unwrap()).to_string(), note);
}
