//! The objects that Kubernetes' controllers would make for a Job or a StatefulSet, to try as a dry run.

use api::{Kind, Object};
use serde_json::{Value, json};

use super::pod;

/// A pod, and a claim for each claim template.
pub fn children(workload: &Object) -> Vec<Object> {
    let child = |kind: Kind, template: &Value| {
        let mut body = json!({"apiVersion": kind.api_version(), "kind": kind.name(), "spec": template["spec"]});
        body["metadata"] = json!({
            "name": format!("{}-trial", workload.name()),
            "namespace": workload.namespace(),
            "labels": template["metadata"]["labels"],
            "annotations": template["metadata"]["annotations"],
        });
        Object { kind, body }
    };
    let claims = workload.list("/spec/volumeClaimTemplates");
    let mut pod = child(Kind::Pod, workload.at("/spec/template"));
    // A policy may refuse pods that no controller owns. A Job that is itself only a dry run has no UID yet.
    let uid = if workload.uid().is_empty() { "trial" } else { workload.uid() };
    pod.body["metadata"]["ownerReferences"] = json!([{
        "apiVersion": workload.kind.api_version(),
        "kind": workload.kind.name(),
        "name": workload.name(),
        "uid": uid,
        "controller": true,
    }]);
    for name in claims.iter().map(|claim| &claim["metadata"]["name"]) {
        let volume = json!({"name": name, "persistentVolumeClaim": {"claimName": pod.name()}});
        pod::append(&mut pod.body["spec"]["volumes"], [volume]);
    }
    [pod].into_iter().chain(claims.iter().map(|claim| child(Kind::PersistentVolumeClaim, claim))).collect()
}
