//! The objects that make pods for us: Jobs and StatefulSets.

use api::parts::Storage;
use api::quantity::{Quantity, amount};
use api::{Object, entries, items, keys};
use serde_json::Value;

use super::{condition_named, view};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobEnd {
    Succeeded,
    Failed,
    TimedOut,
}

#[derive(Clone, Copy)]
pub struct Job<'w> {
    pub object: &'w Object,
    pub end: Option<JobEnd>,
    pub timeout_seconds: u32,
}

view!(Job);

impl<'w> Job<'w> {
    fn read(object: &'w Object) -> Self {
        let when_true = |name| condition_named(object, name).filter(|condition| condition.is_true);
        let end = match (when_true("Complete"), when_true("Failed")) {
            (Some(_), _) => Some(JobEnd::Succeeded),
            (None, Some(failed)) if failed.reason == "DeadlineExceeded" => Some(JobEnd::TimedOut),
            (None, Some(_)) => Some(JobEnd::Failed),
            (None, None) => None,
        };
        Self { object, end, timeout_seconds: object.count("/spec/activeDeadlineSeconds") }
    }

    pub fn finalizers(&self) -> Vec<String> {
        self.object.parse("/metadata/finalizers").unwrap_or_default()
    }

    /// The Job's own containers, as opposed to those that a webhook adds to it or to its pods.
    pub fn containers(&self) -> Vec<&'w str> {
        if let Some(names) = self.object.annotation(keys::CONTAINERS) {
            return names.split(',').collect();
        }
        self.object
            .list("/spec/template/spec/containers")
            .iter()
            .filter_map(|container| container["name"].as_str())
            .collect()
    }

    /// Every Secret that its pods are given, in whatever way.
    pub fn secrets(&self) -> Vec<&'w str> {
        let mut names = Vec::new();
        find_secrets(self.object.at("/spec/template/spec"), &mut names);
        names
    }
}

fn find_secrets<'a>(value: &'a Value, names: &mut Vec<&'a str>) {
    for (field, value) in entries(value) {
        match field.as_str() {
            "secretKeyRef" | "secretRef" | "secret" => {
                names.extend(value["name"].as_str().or(value["secretName"].as_str()))
            }
            _ => find_secrets(value, names),
        }
    }
    for item in items(value) {
        find_secrets(item, names);
    }
}

#[derive(Clone, Copy)]
pub struct StatefulSet<'w> {
    pub object: &'w Object,
    /// The desired count, from the spec.
    pub replicas: u32,
    pub first_ordinal: u32,
    /// The pods that exist, and those of them that are ready.
    pub pods: u32,
    pub ready_pods: u32,
    /// The revision of its pod template.
    pub revision: Option<&'w str>,
    /// While an update has it stopped, the size to go back to.
    pub resume_replicas: Option<u32>,
    pub claim_template: Option<&'w Value>,
}

view!(StatefulSet);

impl<'w> StatefulSet<'w> {
    fn read(object: &'w Object) -> Self {
        Self {
            object,
            replicas: object.count("/spec/replicas"),
            first_ordinal: object.count("/spec/ordinals/start"),
            pods: object.count("/status/replicas"),
            ready_pods: object.count("/status/readyReplicas"),
            revision: object.at("/spec/template/metadata/annotations")[keys::REVISION].as_str(),
            resume_replicas: object.annotation(keys::RESUME_REPLICAS).and_then(|size| size.parse().ok()),
            claim_template: object.list("/spec/volumeClaimTemplates").first(),
        }
    }
}

impl StatefulSet<'_> {
    /// Whether its claim template has the class in `storage`, or had it before a webhook changed that.
    pub fn has_class_of(&self, storage: &Storage) -> bool {
        let wanted = storage.class_name.as_deref();
        self.claim_template.is_none_or(|claim| {
            claim["spec"]["storageClassName"].as_str() == wanted
                || claim["metadata"]["annotations"][keys::REQUESTED_CLASS].as_str() == wanted
        })
    }

    /// Whether its new claims would have the class and the size in `storage`.
    pub fn claims_as(&self, storage: &Storage) -> bool {
        self.claim_template.is_none_or(|claim| {
            let size = claim["metadata"]["annotations"][keys::REQUESTED_SIZE].as_str();
            let size = size.or(claim["spec"]["resources"]["requests"]["storage"].as_str());
            self.has_class_of(storage) && size.and_then(amount) == storage.size.as_ref().map(Quantity::amount)
        })
    }
}
