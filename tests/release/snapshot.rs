//! Writes down what the library that it is built with renders, digests and stores. Run it in the release's checkout.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;
use std::time::Duration;

use agent::tablet::{AgentState, Contents, Disk, EngineMember, Identity, PeerStatus};
use api::engine::Coordination;
use api::{Kind, Object, text};
use planner::plan::preview::{Store, preview};
use protocol::{Lag, Position, RECORD_KEY, Report, Role, ShardRecord};
use serde_json::{Value, json};

/// What no example has: numbers for quantities, a Secret of ours in `restartOn`, a user's Secret under the name of
/// ours, and an Engine in use.
const UNUSUAL: &str = r#"
kind: Secret
metadata: {name: odd-own-credentials}
data: {username: bWU=, password: c2VjcmV0}
---
kind: Cluster
metadata: {name: odd}
spec:
  tablets:
    - name: db
      engine: postgres
      image: postgres:18
      replicas: 1
      storage: {size: 1073741824}
      resources: {requests: {cpu: 1}, limits: {cpu: "1.5"}}
      config: {shared_buffers: 64MB, huge_pages: "off"}
      template: {spec: {containers: [{name: sidecar, image: a, resources: {limits: {cpu: 2}}}]}}
    - {name: own, engine: valkey, image: "valkey/valkey:9", replicas: 1, storage: {size: 1Gi}, credentials: {secretName: odd-own-credentials}}
    - {name: maria, engine: mariadb, image: "mariadb:10.11", replicas: 2, storage: {size: 1Gi}}
  exec:
    - name: workers
      dependsOn: [db, own, maria]
      restartOn: [{kind: Secret, name: odd-db-credentials}]
      template: &pod {spec: {containers: [{name: a, image: a, resources: {requests: {cpu: 1, memory: 1048576}}}]}}
  jobs:
    - {name: migrate, run: OnChange, template: *pod}
  update: {policy: Manual}
"#;

fn settle(yaml: &str) -> Store {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml).unwrap();
    let manifests: Vec<Object> =
        documents.into_iter().map(|body| Object { kind: Kind::named(text(&body["kind"])).unwrap(), body }).collect();
    let mut store = Store::new("test", Vec::new(), Default::default());
    let waiting = preview(&mut store, &manifests).waiting;
    assert!(waiting.is_empty(), "{waiting:?}");
    store
}

/// One object to a line.
fn objects(store: &Store) -> String {
    let objects = store.world.objects.values().flatten();
    objects.map(|object| format!("{}\n", json!([object.kind.name(), object.body]))).collect()
}

/// What an agent stores and says, with every field set.
fn agent(record: ShardRecord) -> Value {
    let name = record.leader().unwrap().to_owned();
    let disk = Disk {
        identity: record.identity.clone(),
        term: record.term,
        contents: Contents::Consistent,
        term_history: record.term_history.clone(),
        member_id: Some("8e9e05c52164694d".into()),
        record: Some(record.clone()),
        ..Disk::default()
    };
    let me = Identity {
        name: name.clone(),
        pod_uid: "uid".into(),
        incarnation: "first".into(),
        address: "10.0.0.1".into(),
        coordination: Coordination::Replication,
        durable: true,
    };
    let state = AgentState::new(me, disk.clone(), true);
    let report = Report {
        role: Role::Follower,
        lag: Lag::Lagging,
        empty: true,
        resigned: Some("its engine exited".into()),
        terminating: true,
        suspects: true,
        position: Some(Position { exact: true, term: 1, offset: 7 }),
        term_history: record.term_history,
        waited: true,
        quorum: 2,
        unreachable: vec![name.clone()],
        members: vec![name.clone()],
        activity: Some("cloning the leader".into()),
        problem: Some("a problem".into()),
        rejected: Some("a setting".into()),
        ..state.report(Duration::ZERO).unwrap()
    };
    let member = EngineMember { id: "a".into(), tablet: name, learner: true, started: true };
    let answer = PeerStatus { members: vec![member], lost_member: Some("a".into()), ..state.answer(Duration::ZERO) };
    json!({"tablet.json": protocol::json(&disk), "report": report, "answer": answer})
}

fn main() {
    let directory = std::env::args().nth(1).unwrap();
    let write = |name: &str, content: String| fs::write(Path::new(&directory).join(name), content).unwrap();
    let example = |name: &str| fs::read_to_string(format!("examples/{name}.yaml")).unwrap();
    for name in ["minimal", "full", "airflow", "ytsaurus"] {
        write(&format!("{name}.jsonl"), objects(&settle(&example(name))));
    }
    write("gitops.jsonl", objects(&settle(&example("gitops/base/cluster"))));
    write("unusual.jsonl", objects(&settle(&format!("{}---{UNUSUAL}", example("engines/mariadb")))));

    let store = settle(&example("minimal"));
    let record = &store.get(Kind::ConfigMap, "orders-db.shard-record").unwrap().body["data"][RECORD_KEY];
    write("agent.json", format!("{:#}\n", agent(serde_json::from_str(text(record)).unwrap())));
}
