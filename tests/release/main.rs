//! What users of each release have, today's code must read and leave alone.
//!
//! `snapshots/1` is of 668d433 and `snapshots/2` of 3116617; `scripts/release` made them. The library's own tests
//! restore from `snapshots/2/store`.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::time::Duration;

use agent::tablet::{Disk, PeerStatus};
use api::pod_settings::Settings;
use api::{Kind, Object, entries, keys, text};
use planner::plan::preview::{Store, preview};
use protocol::{RECORD_KEY, Report, ShardRecord};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const EXAMPLES: [&str; 6] = ["minimal", "full", "airflow", "ytsaurus", "gitops", "unusual"];
/// These were taken in the sandbox, each as of one write to a record.
const MID_OPERATION: [&str; 9] = [
    "2/split-copying",
    "2/split-stopping",
    "2/split-trimming",
    "2/upgrade-rehearsing",
    "2/upgrade-converting",
    "2/upgrade-regrowing",
    "2/restore-checking",
    "2/restore-restoring",
    "2/standby",
];
const SERVING: &str = "2/serving";

fn at_rest() -> impl Iterator<Item = String> {
    let examples = [1, 2].into_iter().flat_map(|format| EXAMPLES.map(|name| format!("{format}/{name}")));
    examples.chain([SERVING.into()])
}

fn read(name: &str) -> String {
    fs::read_to_string(format!("tests/release/snapshots/{name}")).unwrap()
}

fn released(name: &str) -> Vec<Object> {
    let object = |line| {
        let (kind, body): (String, Value) = serde_json::from_str(line).unwrap();
        Object { kind: Kind::named(&kind).unwrap(), body }
    };
    read(&format!("{name}.jsonl")).lines().map(object).collect()
}

/// The namespace when the snapshot was taken, and its Clusters.
fn take_over(objects: &[Object]) -> (Store, Vec<Object>) {
    let now = objects.iter().map(Object::created).max().unwrap();
    let store = Store::new(objects[0].namespace(), objects.to_vec(), now);
    let clusters = store.of_kind(Kind::Cluster).cloned().collect();
    (store, clusters)
}

#[track_caller]
fn assert_read_whole<T: Serialize + DeserializeOwned>(stored: &str) {
    let parsed: T = serde_json::from_str(stored).unwrap();
    assert_eq!(protocol::json(&parsed), serde_json::from_str::<Value>(stored).unwrap());
}

#[test]
fn an_upgraded_operator_restarts_no_pod_reruns_no_job_and_changes_no_secret_or_revision() {
    for name in at_rest() {
        let before = released(&name);
        let (mut store, clusters) = take_over(&before);
        store.world.now += Duration::from_secs(600);
        store.world.agent_image = "shardwright:newer".into();
        let upgrade = preview(&mut store, &clusters);
        assert!(upgrade.steps.is_empty() && upgrade.waiting.is_empty(), "{name}: {upgrade:#?}");

        for old in &before {
            let new = store.at(&old.key()).unwrap();
            assert_eq!((new.uid(), new.terminating()), (old.uid(), false), "{name}: {old:?}");
            let mut spec = new.at("/spec").clone();
            if name.starts_with("1/") && old.kind == Kind::NetworkPolicy && old.list("/spec/ingress").len() > 1 {
                // The last rule repeats ports one by one, for network plugins that ignore ranges.
                spec["ingress"].as_array_mut().unwrap().pop();
            }
            assert_eq!(&spec, old.at("/spec"), "{name}: {old:?}");
            assert_eq!(new.at("/status/revision"), old.at("/status/revision"), "{name}: {old:?}");
            assert_eq!(new.annotation(keys::SETTINGS), old.annotation(keys::SETTINGS), "{name}: {old:?}");
            for (key, value) in entries(old.at("/data")).filter(|_| old.kind == Kind::Secret) {
                assert_eq!(&new.body["data"][key], value, "{name}: {key} of {old:?}");
            }
        }
    }
}

#[test]
fn an_upgraded_operator_finishes_what_the_release_began_on_the_same_data() {
    for name in MID_OPERATION {
        let before = released(name);
        let (mut store, clusters) = take_over(&before);
        store.world.agent_image = "shardwright:newer".into();
        for pod in before.iter().filter(|object| object.kind == Kind::Pod && object.true_condition("Ready").is_none()) {
            // The preview's kubelet starts only the pods that have no status.
            store.edit(pod.key(), |pod| pod["status"] = Value::Null);
        }
        let rest = preview(&mut store, &clusters);
        // A standby waits for its cut-over.
        assert!(!rest.is_refused && (rest.waiting.is_empty() || name == "2/standby"), "{name}: {rest:#?}");
        assert!(rest.steps.iter().all(|step| step.action != "restart tablet"), "{name}: {rest:#?}");
        for claim in before.iter().filter(|object| object.kind == Kind::PersistentVolumeClaim) {
            assert_eq!(store.at(&claim.key()).map(Object::uid), Some(claim.uid()), "{name}: {claim:?}");
        }
    }
}

#[test]
fn records_reports_and_settings_are_read_whole() {
    let mut read = [0; 3];
    for object in at_rest().chain(MID_OPERATION.map(Into::into)).flat_map(|name| released(&name)) {
        if object.name().ends_with(".shard-record") {
            assert_read_whole::<ShardRecord>(text(&object.body["data"][RECORD_KEY]));
            read[0] += 1;
        }
        for (_, report) in entries(object.at("/data")).filter(|_| object.name().ends_with(".reports")) {
            assert_read_whole::<Report>(text(report));
            read[1] += 1;
        }
        if let Some(settings) = object.annotation(keys::SETTINGS) {
            assert_read_whole::<Settings>(settings);
            read[2] += 1;
        }
    }
    assert!(read.iter().all(|count| *count >= at_rest().count()), "{read:?}");
}

#[test]
fn what_a_released_agent_stores_and_says_is_read_whole() {
    for format in [1, 2] {
        let agent: Value = serde_json::from_str(&read(&format!("{format}/agent.json"))).unwrap();
        assert_read_whole::<Disk>(&agent["tablet.json"].to_string());
        assert_read_whole::<Report>(&agent["report"].to_string());
        assert_read_whole::<PeerStatus>(&agent["answer"].to_string());
    }
}

#[test]
fn the_files_on_volumes_are_read_whole() {
    for name in MID_OPERATION.into_iter().chain([SERVING]) {
        let volumes: Value = serde_json::from_str(&read(&format!("{name}.volumes.json"))).unwrap();
        let with_state: Vec<&Value> = entries(&volumes).filter_map(|(_, files)| files.get("tablet.json")).collect();
        assert!(!with_state.is_empty(), "{name}");
        for state in with_state {
            let mut disk: Value = serde_json::from_str(text(state)).unwrap();
            disk.as_object_mut().unwrap().remove("podUid");
            assert_read_whole::<Disk>(&disk.to_string());
        }
    }
}
