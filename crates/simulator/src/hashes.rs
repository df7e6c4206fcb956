//! Hashes of every plan that the seeds and the examples lead to. A refactoring leaves them as they are; a change of
//! behaviour comes with new ones, from `make hashes`.

use std::collections::BTreeMap;
use std::{fmt, fs};

use api::object::{Key, Kind, Object, text};
use planner::plan::preview::{Store, preview_each_plan};
use planner::plan::{Plan, Step, World};
use protocol::digest;
use serde::Serialize;
use serde_json::{Value, json};

const EXAMPLES: [&str; 5] = ["minimal", "full", "airflow", "ytsaurus", "gitops/base/cluster"];

#[derive(Clone, Default, Serialize)]
pub struct PlanHash(String);

impl PlanHash {
    pub fn add(&mut self, more: &impl Serialize) {
        self.0 = digest(&(&self.0, more));
    }

    /// Takes in a plan's writes, its wake time, and the status and Events that it would publish.
    pub fn add_plan(&mut self, subject: &Key, world: &World, plan: &Plan) {
        self.add(&describe(subject, world, plan));
    }
}

impl fmt::Display for PlanHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn describe(subject: &Key, world: &World, plan: &Plan) -> Value {
    let status = match (plan.summary.clone(), world.objects.get(subject)) {
        (Some(summary), Some(Some(object))) => summary.publish(object, None, world.now),
        _ => Vec::new(),
    };
    let writes: Vec<Value> = plan.writes().chain(&status).map(describe_step).collect();
    json!({"commits": plan.commit.is_some(), "writes": writes, "wake": plan.wake})
}

fn describe_step(step: &Step) -> Value {
    let content = match step {
        Step::Create(object) | Step::Apply(object) | Step::SetStatus(object) => object.body.clone(),
        Step::Patch { patch, .. } => patch.clone(),
        Step::Delete { uid, version, force, .. } => json!([uid, version, force]),
        Step::Evict { uid, successor, .. } => json!([uid, successor.as_ref().map(|pod| &pod.body)]),
    };
    json!([step.verb(), step.key().to_string(), content])
}

pub fn assert_unchanged(name: &str, hashes: &BTreeMap<String, PlanHash>) {
    let path = format!("src/hashes/{name}.txt");
    let actual: String = hashes.iter().map(|(name, hash)| format!("{hash} {name}\n")).collect();
    if std::env::var_os("SHARDWRIGHT_REHASH").is_some() {
        fs::write(&path, &actual).unwrap();
    }
    let recorded = fs::read_to_string(&path).unwrap();
    let changed: Vec<&str> = actual.lines().filter(|line| !recorded.contains(line)).collect();
    assert!(actual == recorded, "plans differ from {path}: {changed:?}; if that is intended, run `make hashes`");
}

fn manifests(yaml: &str) -> Vec<Object> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml).unwrap();
    documents.into_iter().map(|body| Object { kind: Kind::named(text(&body["kind"])).unwrap(), body }).collect()
}

#[test]
fn the_examples_start_update_and_shrink_by_the_recorded_plans() {
    let mut hashes = BTreeMap::<String, PlanHash>::new();
    for example in EXAMPLES {
        let original = fs::read_to_string(format!("../../examples/{example}.yaml")).unwrap();
        let updated = original.replace("image: ", "image: mirror/");
        let shrunk = updated.replace("replicas: 3", "replicas: 1");
        let mut store = Store::new("test", Vec::new(), Default::default());
        for (stage, yaml) in [("starts", original), ("updates", updated), ("shrinks", shrunk)] {
            let hash = hashes.entry(format!("{example} {stage}")).or_default();
            let preview = preview_each_plan(&mut store, &manifests(&yaml), &mut |subject, world, plan| {
                hash.add_plan(subject, world, plan)
            });
            assert!(preview.waiting.is_empty(), "{example} {stage}: {:?}", preview.waiting);
            hash.add(&preview);
        }
    }
    assert_unchanged("examples", &hashes);
}
