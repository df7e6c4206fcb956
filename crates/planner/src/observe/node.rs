//! Nodes.

use api::{Object, keys, text};
use k8s_openapi::api::core::v1::Taint;

use super::{condition_named, view};

/// Karpenter and the Cluster Autoscaler set these on a node that they are about to remove, in place of a cordon.
const LEAVING_TAINTS: [&str; 3] =
    ["karpenter.sh/disrupted", "karpenter.sh/disruption", "ToBeDeletedByClusterAutoscaler"];

#[derive(Clone, Copy)]
pub struct Node<'w> {
    pub object: &'w Object,
    pub zone: Option<&'w str>,
    pub is_cordoned: bool,
    pub is_ready: bool,
}

view!(Node);

impl<'w> Node<'w> {
    fn read(object: &'w Object) -> Self {
        let is_leaving = object.list("/spec/taints").iter().any(|taint| LEAVING_TAINTS.contains(&text(&taint["key"])));
        Self {
            object,
            zone: object.label(keys::ZONE),
            is_cordoned: object.at("/spec/unschedulable") == true || is_leaving,
            is_ready: condition_named(object, "Ready").is_some_and(|ready| ready.is_true),
        }
    }

    pub fn taints(&self) -> Vec<Taint> {
        self.object.parse("/spec/taints").unwrap_or_default()
    }
}
