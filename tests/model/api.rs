//! An API server in memory, with the preconditions that the planners rely on.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};
use shardwright::{
    api::object::{Key, Kind, Object, merge},
    plan::{self, Plan, Step, World},
};

#[derive(Clone, Default)]
pub struct Api {
    pub objects: BTreeMap<Key, Object>,
    /// Rises with every write that changes something.
    pub version: u64,
    pub now: Timestamp,
}

impl Api {
    pub fn get(&self, kind: Kind, name: &str) -> Option<&Object> {
        self.objects.get(&kind.key(name))
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.objects.values().filter(move |object| object.kind == kind)
    }

    /// Creates the object if need be.
    pub fn patch(&mut self, key: Key, patch: &Value) {
        let metadata = json!({"name": key.name, "namespace": "test", "uid": format!("uid-{}", self.version), "creationTimestamp": self.now});
        let old = self
            .objects
            .get(&key)
            .cloned()
            .unwrap_or_else(|| Object { kind: key.kind, body: json!({"metadata": metadata}) });
        let mut new = old.clone();
        merge(&mut new.body, patch);
        if new != old {
            self.version += 1;
            let generation = old.generation()
                + i64::from(new.at("/spec") != old.at("/spec") && (key.kind != Kind::Pod || old.generation() == 0));
            merge(
                &mut new.body["metadata"],
                &json!({"resourceVersion": self.version.to_string(), "generation": generation}),
            );
            self.objects.insert(key, new);
        }
    }

    pub fn remove(&mut self, key: &Key) {
        self.objects.remove(key);
        self.version += 1;
    }

    /// The plan for `subject`, as an operator whose cache shows this state would make it.
    pub fn plan(&self, subject: &Key) -> Plan {
        let objects = self.objects.iter().map(|(key, object)| (key.clone(), Some(object.clone()))).collect();
        let mut plan = plan::plan(
            subject,
            &World { now: self.now, agent_image: "agent".into(), random: |bytes| Some(vec![7; bytes]), objects },
        );
        let status = plan
            .summary
            .take()
            .zip(self.objects.get(subject))
            .map(|(summary, object)| summary.publish(object, None, self.now));
        plan.steps.extend(status.into_iter().flatten().filter(|step| step.key().kind != Kind::Event));
        plan
    }

    /// Carries out a plan's first `limit` writes, as an operator that then dies would.
    pub fn run(&mut self, plan: &Plan, limit: usize) {
        if limit > 0 && plan.commit.iter().all(|commit| self.execute(commit)) {
            for step in plan.steps.iter().take(limit - 1) {
                self.execute(step);
            }
        }
    }

    fn execute(&mut self, step: &Step) -> bool {
        let (key, old) = (step.key(), self.objects.get(&step.key()));
        let holds = |conditions: &Value| {
            ["uid", "resourceVersion"].iter().all(|field| {
                conditions[field].is_null() || old.is_some_and(|old| old.at("/metadata")[field] == conditions[field])
            })
        };
        match step {
            Step::Create(new) if old.is_none() => self.patch(key, &new.body),
            Step::Apply(new) if holds(new.at("/metadata")) => self.patch(key, &new.body),
            Step::Patch { patch, .. } if old.is_some() && holds(&patch["metadata"]) => self.patch(key, patch),
            Step::SetStatus(new) if holds(new.at("/metadata")) => {
                self.patch(key.clone(), &json!({"status": null}));
                self.patch(key, &json!({"status": new.at("/status")}));
            }
            Step::Delete { uid, version, .. } if holds(&json!({"uid": uid, "resourceVersion": version})) => {
                self.delete(key)
            }
            Step::Evict { uid, .. } if holds(&json!({"uid": uid})) => self.delete(key),
            _ => return false,
        }
        true
    }

    /// A pod stays until its agent has exited.
    pub fn delete(&mut self, key: Key) {
        match self.objects.get(&key) {
            Some(pod) if pod.kind == Kind::Pod => {
                self.patch(key, &json!({"metadata": {"deletionTimestamp": self.now}}))
            }
            _ => self.remove(&key),
        }
    }
}
