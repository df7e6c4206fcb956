//! Hashes of every plan that the seeds lead to. A refactoring leaves them as they are; a change of behaviour comes with
//! new ones, from `make snapshots`.

use std::fmt;

use api::Key;
use planner::plan::{Plan, Step, World};
use protocol::digest;
use serde::Serialize;
use serde_json::{Value, json};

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
