//! Files in `snapshots/` that say what the planners do. `make snapshots` writes them anew.

use std::fmt::Write;
use std::fs;

use api::{Key, Kind, Object, text};
use planner::plan::preview::{Store, preview_each_plan};
use planner::plan::{Plan, World};
use serde_json::Value;

use crate::hashes::PlanHash;

const EXAMPLES: [&str; 5] = ["minimal", "full", "airflow", "ytsaurus", "gitops/base/cluster"];

pub fn assert_unchanged(name: &str, actual: &str) {
    let path = format!("snapshots/{name}.txt");
    if std::env::var_os("SHARDWRIGHT_RECORD").is_some() {
        fs::write(&path, actual).unwrap();
    }
    let recorded = fs::read_to_string(&path).unwrap();
    let changed = actual.lines().zip(recorded.lines()).find(|(actual, recorded)| actual != recorded);
    assert!(actual == recorded, "plans differ from {path}: {changed:#?}; if that is intended, run `make snapshots`");
}

fn manifests(yaml: &str) -> Vec<Object> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml).unwrap();
    documents.into_iter().map(|body| Object { kind: Kind::named(text(&body["kind"])).unwrap(), body }).collect()
}

/// The steps as `kubectl shardwright diff` would list them, and a hash of all that they write.
fn describe(store: &mut Store, yaml: &str) -> String {
    let mut hash = PlanHash::default();
    let observe = &mut |subject: &Key, world: &World, plan: &Plan| hash.add_plan(subject, world, plan);
    let preview = preview_each_plan(store, &manifests(yaml), observe);
    assert!(preview.waiting.is_empty(), "{:?}", preview.waiting);
    let mut lines = String::new();
    for step in preview.steps {
        writeln!(lines, "{}", format!("{:<20} {:<36} {}", step.action, step.object, step.detail).trim_end()).unwrap();
    }
    format!("{lines}(all writes: {hash})\n")
}

#[test]
fn the_examples_start_update_and_shrink_by_the_recorded_plans() {
    for example in EXAMPLES {
        let original = fs::read_to_string(format!("../../examples/{example}.yaml")).unwrap();
        let updated = original.replace("image: ", "image: mirror/");
        let shrunk = updated.replace("replicas: 3", "replicas: 1");
        let mut store = Store::new("test", Vec::new(), Default::default());
        let stages = [("It starts", original), ("Every image changes", updated), ("3 replicas become 1", shrunk)];
        let plans = stages.map(|(title, yaml)| format!("# {title}\n{}", describe(&mut store, &yaml)));
        assert_unchanged(example.split('/').next().unwrap(), &plans.join("\n"));
    }
}
