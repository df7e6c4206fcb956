//! Edits that every generated pod gets. They work on raw templates, and leave what users wrote as it is spelt.

use api::parts::PodDefaults;
use api::template::PodTemplate;
use api::{items, merge};
use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::{Value, json};

/// The user of pods whose template names none; images that would run as root need one.
pub const DEFAULT_USER: i64 = 65532;

/// Merges `overlay` over `base` as `kubectl patch` would: lists of containers, volumes and variables by name.
pub fn overlay(base: &Value, overlay: &PodTemplate) -> Value {
    let mut merged: PodTemplateSpec = PodTemplate(base.clone()).typed();
    merged.merge_from(overlay.typed());
    protocol::json(&merged)
}

/// Sets in `target` whatever it leaves unset.
fn fill(target: &mut Value, mut defaults: Value) {
    if !target.is_null() {
        merge(&mut defaults, target);
    }
    *target = defaults;
}

pub fn append(list: &mut Value, more: impl IntoIterator<Item = Value>) {
    let all: Vec<Value> = items(list).iter().cloned().chain(more).collect();
    if !all.is_empty() {
        *list = all.into();
    }
}

/// Every container of a template, init containers included.
pub fn containers(template: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = template["spec"].as_object_mut().into_iter().flatten();
    let lists = fields.filter(|(name, _)| matches!(name.as_str(), "containers" | "initContainers"));
    lists.filter_map(|(_, list)| list.as_array_mut()).flatten()
}

pub fn apply_defaults(template: &mut Value, defaults: &PodDefaults) {
    for (field, values) in [("labels", &defaults.labels), ("annotations", &defaults.annotations)] {
        if !values.is_empty() {
            fill(&mut template["metadata"][field], json!(values));
        }
    }
    let spec = &mut template["spec"];
    if !defaults.node_selector.is_empty() {
        fill(&mut spec["nodeSelector"], json!(defaults.node_selector));
    }
    for (field, values) in
        [("tolerations", json!(defaults.tolerations)), ("imagePullSecrets", json!(defaults.image_pull_secrets))]
    {
        let missing: Vec<Value> =
            items(&values).iter().filter(|value| !items(&spec[field]).contains(value)).cloned().collect();
        if !missing.is_empty() {
            append(&mut spec[field], missing);
        }
    }
}

/// Brings whatever the template leaves unsaid up to the `restricted` Pod Security level.
pub fn restrict(template: &mut Value, user: i64) {
    let is_root = |context: &Value| context["runAsUser"] == 0;
    let context = &mut template["spec"]["securityContext"];
    let mut defaults =
        json!({"seccompProfile": {"type": "RuntimeDefault"}, "fsGroup": user, "fsGroupChangePolicy": "OnRootMismatch"});
    // A template that sets `runAsNonRoot` has an opinion on the image's own user.
    if context["runAsNonRoot"].is_null() && !is_root(context) {
        merge(&mut defaults, &json!({"runAsNonRoot": true, "runAsUser": user}));
    }
    fill(context, defaults);
    for container in containers(template) {
        fill(container, json!({"terminationMessagePolicy": "FallbackToLogsOnError"}));
        let context = &mut container["securityContext"];
        if is_root(context) {
            fill(context, json!({"runAsNonRoot": false}));
        } else if context["privileged"] != true {
            fill(context, json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}));
        }
    }
    // Service links would add variables for every shard in the namespace.
    fill(&mut template["spec"], json!({"enableServiceLinks": false}));
}

/// Puts `variables` ahead of each container's own, which may refer to them and win over them.
pub fn prepend_env(template: &mut Value, variables: &[Value]) {
    if variables.is_empty() {
        return;
    }
    for container in containers(template) {
        let own = items(&container["env"]).to_vec();
        let kept = variables.iter().filter(|variable| own.iter().all(|other| other["name"] != variable["name"]));
        container["env"] = kept.cloned().chain(own.iter().cloned()).collect();
    }
}

/// Adds a volume, and mounts it in each container that uses neither it nor the path.
pub fn mount_everywhere(template: &mut Value, name: &str, path: &str, source: Option<Value>) {
    let has_volume = items(&template["spec"]["volumes"]).iter().any(|volume| volume["name"] == name);
    if !has_volume && let Some(mut source) = source {
        source["name"] = name.into();
        append(&mut template["spec"]["volumes"], [source]);
    }
    for container in containers(template) {
        if items(&container["volumeMounts"]).iter().all(|mount| mount["name"] != name && mount["mountPath"] != path) {
            append(&mut container["volumeMounts"], [protocol::json(&super::sources::mount(name, path))]);
        }
    }
}

pub fn inherit_image(template: &mut Value, image: Option<&str>) {
    for container in containers(template).filter(|container| container["image"].as_str().is_none_or(str::is_empty)) {
        container["image"] = json!(image);
    }
}

/// The image of a template's first container.
pub fn first_image(template: &Value) -> Option<&str> {
    template["spec"]["containers"][0]["image"].as_str()
}

/// `template`, with the pod spec of `other`.
pub fn with_spec_of(template: Option<&PodTemplate>, other: Option<&PodTemplate>) -> Option<PodTemplate> {
    let part = |template: Option<&PodTemplate>, field: &str| template.map_or(Value::Null, |it| it.0[field].clone());
    if part(template, "spec") == part(other, "spec") {
        return template.cloned();
    }
    let mut mixed = json!({});
    merge(&mut mixed, &json!({"metadata": part(template, "metadata"), "spec": part(other, "spec")}));
    Some(PodTemplate(mixed))
}
