//! Where a tablet's or a pooler's pod may run.

use api::tablets::ZoneSpread;
use api::{Object, keys};
use k8s_openapi::api::core::v1::{
    Affinity, NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm, PodAntiAffinity, PodSpec,
    TopologySpreadConstraint, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

const PREFERRED: &str = "ScheduleAnyway";
const REQUIRED: &str = "DoNotSchedule";

pub fn apart_from(peers: LabelSelector) -> Affinity {
    let pod_affinity_term = PodAffinityTerm {
        label_selector: Some(peers),
        topology_key: keys::HOSTNAME.into(),
        ..PodAffinityTerm::default()
    };
    let preferred = vec![WeightedPodAffinityTerm { weight: 100, pod_affinity_term }];
    let apart =
        PodAntiAffinity { preferred_during_scheduling_ignored_during_execution: Some(preferred), ..Default::default() };
    Affinity { pod_anti_affinity: Some(apart), ..Affinity::default() }
}

pub fn spread(peers: &LabelSelector, zones: ZoneSpread) -> Vec<TopologySpreadConstraint> {
    let over = |topology: &str, strictness: &str| TopologySpreadConstraint {
        max_skew: 1,
        topology_key: topology.into(),
        when_unsatisfiable: strictness.into(),
        label_selector: Some(peers.clone()),
        ..TopologySpreadConstraint::default()
    };
    let strictness = match zones {
        ZoneSpread::Preferred => PREFERRED,
        ZoneSpread::Required => REQUIRED,
    };
    vec![over(keys::ZONE, strictness), over(keys::HOSTNAME, PREFERRED)]
}

pub fn confine_to_zones(spec: &mut PodSpec, zones: &[String]) {
    if zones.is_empty() {
        return;
    }
    for term in node_terms(spec) {
        term.match_expressions.get_or_insert_default().push(one_of(keys::ZONE, zones.to_vec()));
    }
}

/// Uses affinity rather than `nodeName`, because a volume is made only once the scheduler has picked the node.
pub fn pin_to_node(pod: &mut Object, node: &str) {
    let mut spec: PodSpec = pod.parse("/spec").unwrap_or_default();
    for term in node_terms(&mut spec) {
        term.match_fields.get_or_insert_default().push(one_of("metadata.name", vec![node.into()]));
    }
    // The scheduler still counts the tablet that this one replaces, so a required spread could rule the node out.
    for constraint in spec.topology_spread_constraints.iter_mut().flatten() {
        if constraint.topology_key == keys::ZONE {
            constraint.when_unsatisfiable = PREFERRED.into();
        }
    }
    pod.body["spec"] = protocol::json(&spec);
}

/// Has the scheduler spread the pod as if these tablets, which are about to go, were gone.
pub fn disregard_tablets(pod: &mut Object, tablets: &[String]) {
    if tablets.is_empty() {
        return;
    }
    let mut spec: PodSpec = pod.parse("/spec").unwrap_or_default();
    let apart = spec.affinity.as_mut().and_then(|affinity| affinity.pod_anti_affinity.as_mut());
    let terms = apart.and_then(|apart| apart.preferred_during_scheduling_ignored_during_execution.as_mut());
    let terms = terms.into_iter().flatten().map(|term| &mut term.pod_affinity_term.label_selector);
    let spreads = spec.topology_spread_constraints.iter_mut().flatten().map(|spread| &mut spread.label_selector);
    for selector in terms.chain(spreads).flatten() {
        selector.match_expressions.get_or_insert_default().push(LabelSelectorRequirement {
            key: keys::TABLET.into(),
            operator: "NotIn".into(),
            values: Some(tablets.to_vec()),
        });
    }
    pod.body["spec"] = protocol::json(&spec);
}

fn one_of(key: &str, values: Vec<String>) -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: key.into(), operator: "In".into(), values: Some(values) }
}

/// At least one term. They are alternatives, so a requirement has to go into each.
fn node_terms(spec: &mut PodSpec) -> &mut [NodeSelectorTerm] {
    let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let required = affinity.required_during_scheduling_ignored_during_execution.get_or_insert_default();
    if required.node_selector_terms.is_empty() {
        required.node_selector_terms.push(NodeSelectorTerm::default());
    }
    &mut required.node_selector_terms
}
