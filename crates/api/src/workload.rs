//! The Workload resource, and the Scheduler's settings for placing it.

use kube::CustomResource;
use protocol::{Duration, OBJECT_NAME, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::status::Common;
use crate::validate::{Invalid, Path};

pub const MAX_UNITS: u32 = 10_000;
pub const ASSIGNMENTS_DIRECTORY: &str = "/etc/shardwright";
pub const ASSIGNMENTS_FILE: &str = "assignments.json";
pub const NO_ASSIGNMENTS: &str = r#"{"workloads":[]}"#;

pub const MAX_DATA: usize = 4096;

/// The units to place.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "shardwright.io", version = "v1alpha1", kind = "Workload", namespaced, status = "WorkloadStatus")]
#[kube(category = "shardwright", shortname = "swl")]
#[kube(doc = "A number of units of work, such as partitions or tenants, that a Scheduler places on pods.")]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(printcolumn(name = "Scheduler", type_ = "string", json_path = ".spec.scheduler"))]
#[kube(printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(name = "Pending", type_ = "integer", json_path = ".status.pending"))]
pub struct WorkloadSpec {
    /// The Scheduler, in this namespace. Immutable.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "scheduler is immutable; create another Workload"}]))]
    pub scheduler: String,
    /// How many units; they are numbered from 0.
    #[serde(default = "one")]
    #[schemars(range(min = 0, max = 10000))]
    pub replicas: u32,
    /// Passed to the workers as it is. At most 4 KiB as JSON, and less where `capacity` is above 40.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "opaque")]
    pub data: Value,
}

impl WorkloadSpec {
    pub fn check_data(&self, limit: usize) -> Result<(), Invalid> {
        let size = self.data.to_string().len();
        let fix =
            format!("is {size} bytes as JSON, and the workers' files leave room for {limit}; keep the rest elsewhere");
        Path::spec().field("data").require(size <= limit, fix)
    }
}

fn one() -> u32 {
    1
}

fn opaque(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// Where the units are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadStatus {
    #[serde(flatten)]
    pub common: Common,
    /// How many units are placed.
    #[serde(default)]
    pub replicas: u32,
    /// How many units have no pod.
    #[serde(default)]
    pub pending: u32,
    /// The units on each pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub placements: Vec<PodUnits>,
    /// For the HorizontalPodAutoscaler, which insists on one. It selects no pod, since Workloads share them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub selector: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodUnits {
    /// The worker.
    pub pod: String,
    /// How many units it has.
    pub replicas: u32,
    /// Which ones.
    pub units: Vec<u32>,
}

/// A worker's file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assignments {
    pub workloads: Vec<Assignment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub name: String,
    pub units: Vec<u32>,
    pub data: Value,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    /// In a Cluster: the exec pool whose pods take the units.
    pub exec: Option<String>,
    /// Or else any StatefulSet in this namespace.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub stateful_set: Option<String>,
    /// How many units a pod takes.
    #[schemars(range(min = 1, max = 500))]
    #[serde_with(skip_apply)]
    pub capacity: u32,
    /// `Spread` (the default) evens each Workload over zones, then nodes, then pods. `Pack` fills the lowest ordinals.
    pub strategy: Strategy,
    /// Which pods give units up when a Workload shrinks; the same as `strategy` if unset.
    pub shrink_strategy: Option<Strategy>,
    /// A unit stays pending rather than put its Workload further ahead in one place than this.
    pub max_skew: MaxSkew,
    /// How many pods one Workload may be on.
    #[schemars(range(min = 1))]
    pub max_pods_per_workload: Option<u32>,
    /// How long a pod may be unready and keep its units, or pending and be counted on; `1m` if unset.
    pub unready_after: Option<Duration>,
    /// Sizes the pool to fit the units.
    pub autoscale: Option<Autoscale>,
}

impl Placement {
    /// A pod's file is an annotation, and all of those may take 256 KiB; a name and a unit take under 300 bytes.
    pub fn data_limit(&self) -> usize {
        (200 * 1024 / self.capacity.max(1) as usize).saturating_sub(300).min(MAX_DATA)
    }

    /// `pools` are the exec pools that it may name.
    pub fn validate(&self, path: &Path, pools: &[&str]) -> Result<(), Invalid> {
        path.require(self.exec.is_some() != self.stateful_set.is_some(), "set either exec or statefulSet")?;
        let fix = if pools.is_empty() {
            "there are no exec pools here; set statefulSet instead".into()
        } else {
            format!("choose from {}", pools.join(", "))
        };
        path.field("exec").require(self.exec.as_deref().is_none_or(|exec| pools.contains(&exec)), fix)?;
        path.field("capacity").require(self.capacity > 0, "allow at least 1")?;
        path.field("autoscale.min")
            .require(self.autoscale.as_ref().is_none_or(|range| range.min <= range.max), "must not be above max")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Strategy {
    #[default]
    Spread,
    Pack,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MaxSkew {
    /// Between zones.
    #[schemars(range(min = 1))]
    pub zone: Option<u32>,
    /// Between nodes.
    #[schemars(range(min = 1))]
    pub node: Option<u32>,
    /// Between pods.
    #[schemars(range(min = 1))]
    pub pod: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Autoscale {
    /// The fewest pods.
    #[serde(default = "one")]
    #[schemars(range(min = 0, max = 10000))]
    pub min: u32,
    /// The most pods.
    #[schemars(range(min = 1, max = 10000))]
    pub max: u32,
    /// Sizes the pool in whole multiples of the number of zones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub zone_multiples: bool,
    /// How long the pool must be too large, with demand not rising, before it shrinks; `5m` if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    pub quiet_period: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    /// The size of the pool.
    pub pods: u32,
    /// Pods that may hold units.
    pub schedulable_pods: u32,
    /// The highest ordinal that is schedulable or holds units; -1 if none is.
    pub last_ordinal: i64,
    /// Room left on schedulable pods.
    pub free: i64,
    /// Units that Workloads ask for.
    pub expected: u32,
    /// Units that have a pod.
    pub placed: u32,
    /// Those of them that are not yet seen in their pod's file.
    pub reserved: u32,
    /// Units that have no pod.
    pub pending: u32,
}
