//! Whether a pod's node selector, node affinity and tolerations admit a node. Whatever else keeps it off, such as a
//! lack of room, the scheduler finds out, and the move is undone.

use serde_json::Value;

use crate::api::object::{Object, entries, items, text};

pub fn admits(pod: &Object, node: &Object) -> bool {
    let selected = entries(pod.at("/spec/nodeSelector")).all(|(key, value)| node.label(key) == value.as_str());
    // `matchFields` is left out: it is how an earlier move pinned the pod.
    let terms =
        pod.list("/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms");
    let affine = terms.is_empty()
        || terms.iter().any(|term| items(&term["matchExpressions"]).iter().all(|requirement| meets(node, requirement)));
    let mut taints = node.list("/spec/taints").iter().filter(|taint| taint["effect"] != "PreferNoSchedule");
    selected
        && affine
        && taints.all(|taint| pod.list("/spec/tolerations").iter().any(|toleration| tolerates(toleration, taint)))
}

fn meets(node: &Object, requirement: &Value) -> bool {
    let label = node.label(text(&requirement["key"]));
    let listed = label.is_some_and(|label| items(&requirement["values"]).iter().any(|value| value == label));
    let numbers =
        label.and_then(|label| label.parse::<i64>().ok()).zip(text(&requirement["values"][0]).parse::<i64>().ok());
    match text(&requirement["operator"]) {
        "In" => listed,
        "NotIn" => !listed,
        "Exists" => label.is_some(),
        "DoesNotExist" => label.is_none(),
        "Gt" => numbers.is_some_and(|(own, bound)| own > bound),
        "Lt" => numbers.is_some_and(|(own, bound)| own < bound),
        _ => false,
    }
}

fn tolerates(toleration: &Value, taint: &Value) -> bool {
    let covers = |field: &str| text(&toleration[field]).is_empty() || toleration[field] == taint[field];
    covers("key")
        && covers("effect")
        && (toleration["operator"] == "Exists" || text(&toleration["value"]) == text(&taint["value"]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::object::Kind;

    #[test]
    fn selectors_affinity_and_taints_each_keep_a_pod_off() {
        let taint = json!({"key": "gpu", "effect": "NoSchedule"});
        let node = Object {
            kind: Kind::Node,
            body: json!({"metadata": {"labels": {"disk": "ssd"}}, "spec": {"taints": [taint]}}),
        };
        let affinity = |operator: &str| {
            let term = json!({"matchExpressions": [{"key": "disk", "operator": operator, "values": ["ssd"]}]});
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}})
        };
        let tolerant = json!([{"key": "gpu", "operator": "Exists"}]);
        for (spec, admitted) in [
            (json!({"tolerations": tolerant, "nodeSelector": {"disk": "ssd"}, "affinity": affinity("In")}), true),
            (json!({"tolerations": [{"key": "other", "operator": "Exists"}]}), false),
            (json!({"tolerations": tolerant, "nodeSelector": {"disk": "hdd"}}), false),
            (json!({"tolerations": tolerant, "affinity": affinity("NotIn")}), false),
        ] {
            assert_eq!(admits(&Object { kind: Kind::Pod, body: json!({"spec": spec}) }, &node), admitted, "{spec}");
        }
    }
}
