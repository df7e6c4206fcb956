//! Whether a pod's node selector, node affinity and tolerations admit a node. Other obstacles, such as a lack of
//! room, are left for the scheduler to find; the move is then undone.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration};

use crate::observe::Node;

pub fn admits(pod: &PodSpec, node: &Node) -> bool {
    let is_selected = pod.node_selector.iter().flatten().all(|(key, value)| node.label(key) == Some(value));
    // `matchFields` is left out: it is how an earlier move pinned the pod.
    let matches = |term: &NodeSelectorTerm| term.match_expressions.iter().flatten().all(|wanted| meets(node, wanted));
    let terms = required_terms(pod).unwrap_or_default();
    let is_tolerated = |taint: &Taint| {
        taint.effect == "PreferNoSchedule" || pod.tolerations.iter().flatten().any(|own| tolerates(own, taint))
    };
    is_selected && (terms.is_empty() || terms.iter().any(matches)) && node.taints().iter().all(is_tolerated)
}

fn required_terms(pod: &PodSpec) -> Option<&[NodeSelectorTerm]> {
    let affinity = pod.affinity.as_ref()?.node_affinity.as_ref()?;
    Some(&affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms)
}

fn meets(node: &Node, requirement: &NodeSelectorRequirement) -> bool {
    let (label, values) = (node.label(&requirement.key), requirement.values.as_deref().unwrap_or_default());
    let is_listed = label.is_some_and(|label| values.iter().any(|value| value == label));
    let numbers = || Some((label?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => label.is_some(),
        "DoesNotExist" => label.is_none(),
        "Gt" => numbers().is_some_and(|(own, bound)| own > bound),
        "Lt" => numbers().is_some_and(|(own, bound)| own < bound),
        _ => false,
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers = |own: &Option<String>, taints: &str| own.as_deref().is_none_or(|own| own.is_empty() || own == taints);
    let has_value = toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    covers(&toleration.key, &taint.key)
        && covers(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || has_value)
}

#[cfg(test)]
mod tests {
    use api::{Kind, Object};
    use serde_json::json;

    use super::*;
    use crate::observe::View;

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
            assert_eq!(admits(&serde_json::from_value(spec.clone()).unwrap(), &Node::of(&node)), admitted, "{spec}");
        }
    }
}
