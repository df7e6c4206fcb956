use api::entries;

use crate::harness::*;

fn lua(value: &Value) -> String {
    match value {
        Value::Null => "nil".into(),
        Value::String(text) => format!("[====[{text}]====]"),
        Value::Array(items) => format!("{{{}}}", items.iter().map(lua).collect::<Vec<_>>().join(", ")),
        Value::Object(_) => format!(
            "{{{}}}",
            entries(value).map(|(key, value)| format!("[{key:?}] = {}", lua(value))).collect::<Vec<_>>().join(", ")
        ),
        other => other.to_string(),
    }
}

/// What Argo CD would show. It runs Lua 5.1, and gives a script little more than `obj`.
fn health(object: &Object) -> String {
    let check = r#"setfenv(assert(loadfile("examples/gitops/argocd/health.lua")), {obj = obj, ipairs = ipairs})"#;
    run("lua5.1", &["-"], &format!("local obj = {} print({check}().status)", lua(&object.body))).unwrap()
}

#[test]
fn the_kustomize_example_merges_by_name_and_argo_cd_sees_each_state_for_what_it_is() {
    let mut manifest = yaml(&sh("kubectl kustomize examples/gitops/production"));
    let spec = &manifest["spec"];
    let groups: Vec<_> = spec["tablets"]
        .as_array()
        .unwrap()
        .iter()
        .map(|group| (text(&group["image"]), group["replicas"].as_u64()))
        .collect();
    assert_eq!(groups, [("postgres:18", Some(3)), ("valkey/valkey:9", Some(1))]);
    let worker = &spec["exec"][0]["template"]["spec"]["containers"][0];
    assert_eq!(
        (text(&worker["image"]), &worker["env"]),
        ("busybox:1", &json!([{"name": "LOG", "value": "warning"}, {"name": "QUEUE", "value": "orders"}]))
    );

    let ns = Namespace::new("gitops");
    ns.apply(&manifest);
    let shows = |wanted: &str| until(&format!("it is {wanted}"), || health(&ns.get(Kind::Cluster, "orders")) == wanted);
    shows("Progressing");
    shows("Healthy");
    ns.try_kubectl(&["diff", "-f", "-"], &manifest.to_string()).expect("there is drift");
    let mut unseen = ns.get(Kind::Cluster, "orders");
    unseen.body["metadata"]["generation"] = 99.into();
    assert_eq!(health(&unseen), "Progressing");

    manifest["spec"]["tablets"][1]["image"] = "docker.io/valkey/valkey:9".into();
    ns.apply(&manifest);
    shows("Suspended");
    manifest["spec"]["exec"][0]["dependsOn"] = json!(["nothing"]);
    ns.apply(&manifest);
    shows("Degraded");
}
