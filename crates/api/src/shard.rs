//! The Shard resource.

use kube::CustomResource;
use protocol::{Duration, KeyRange, Lag, PoolType, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::access::TlsStatus;
use crate::backup::{self, BackupPolicy, BackupsStatus, RestoreFrom, RestoredStatus};
use crate::engine::{Description, EngineSpec, find_built_in};
use crate::parts::PodDefaults;
use crate::status::{Common, Component, Phase};
use crate::tablets::{Durability, Tablets};
use crate::validate::{Invalid, Path};

/// The tablets that make up the shard.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "shardwright.io", version = "v1alpha1", kind = "Shard", namespaced, status = "ShardStatus")]
#[kube(category = "shardwright", shortname = "swshard")]
#[kube(doc = "One replicated group of tablets and the key range that it serves.")]
#[kube(printcolumn(name = "Engine", type_ = "string", json_path = ".spec.engine"))]
#[kube(printcolumn(name = "Tablets", type_ = "string", json_path = ".status.readyTablets"))]
#[kube(printcolumn(name = "Leader", type_ = "string", json_path = ".status.leader"))]
#[kube(printcolumn(name = "Term", type_ = "integer", json_path = ".status.term", priority = "1"))]
#[serde(rename_all = "camelCase")]
pub struct ShardSpec {
    #[serde(flatten, deserialize_with = "crate::tablets::typed::tablets")]
    #[serde_with(skip_apply)]
    pub tablets: Tablets,
    /// The keys that this shard serves, such as `40-80`; all of them by default. Immutable.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "keyRange is immutable; create another Shard"}]))]
    #[serde_with(skip_apply)]
    pub key_range: KeyRange,
    /// Settings for every pod and Job.
    pub pod_defaults: PodDefaults,
    /// Any text; changing it restarts the tablets. A Cluster derives it from `restartOn` and its `restart` annotation.
    pub restart_token: String,
    /// From a Cluster's update: tablets restart for volumes that have waited for a new pod since this time or before.
    pub resize_restart: Option<protocol::Time>,
    /// Stands in for the Engine. A Cluster copies it here, so that an edit waits for the Cluster's update.
    pub engine_definition: Option<Box<EngineSpec>>,
    /// Where and when to back up the data.
    pub backup: Option<Box<BackupPolicy>>,
    /// Backups to start from, in place of empty data. Read only at the first start.
    pub restore_from: Option<Box<RestoreFrom>>,
    /// From a Cluster: the router of the shard's group.
    pub routed_by: Option<crate::router::RoutedBy>,
    /// Stops all changes but failover and requested switchovers.
    pub paused: bool,
    /// Stops every tablet, and keeps the volumes. Clearing it starts them again.
    pub stopped: bool,
}

impl ShardSpec {
    /// The engine, if it is built in or the spec holds its definition.
    pub fn engine(&self) -> Result<Description, Invalid> {
        find_built_in(&self.tablets.engine, &Path::spec().field("engine")).or_else(|unknown| {
            let definition = self.engine_definition.as_ref().ok_or(unknown)?;
            definition
                .validate()
                .map_err(|invalid| Path::spec().field("engineDefinition").invalid(invalid.to_string()))?;
            Ok(definition.describe())
        })
    }

    pub fn validate(&self, engine: &Description) -> Result<(), Invalid> {
        self.pod_defaults.validate(&Path::spec().field("podDefaults"))?;
        self.tablets.validate(&Path::spec(), engine)?;
        self.tablets.validate_import(&Path::spec(), std::slice::from_ref(&self.key_range))?;
        self.backup.iter().try_for_each(|policy| policy.validate(&[]))?;
        self.restore_from.iter().try_for_each(|source| source.validate(self.backup.as_deref(), None))?;
        match backup::missing_command(engine) {
            Some(command) if self.backup.is_some() || self.restore_from.is_some() => {
                let fix = format!("the Engine has no {command}; add that, or remove backup and restoreFrom");
                Err(Path::spec().field("engine").invalid(fix))
            }
            _ => Ok(()),
        }
    }
}

/// What the operator last saw.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ShardStatus {
    #[serde(flatten)]
    #[serde_with(skip_apply)]
    pub common: Common,
    /// The state machine: credentials, leadership and each tablet.
    pub components: Vec<Component>,
    /// The leading pod, while one is known to lead.
    pub leader: Option<String>,
    /// When the present leader was first seen to lead.
    pub leader_since: Option<String>,
    /// Whether a user's Switchover chose the present leader, which automatic balancing then leaves alone.
    pub leader_chosen_by_user: bool,
    /// The move to another node that is under way, or else the last.
    pub last_move: Option<Move>,
    /// The last time that a leader failed and was replaced. A consensus engine's own elections are not noted.
    pub last_failover: Option<Failure>,
    /// The features that the Engine leaves out.
    pub features_off: Vec<String>,
    /// Rises with every election.
    pub term: u64,
    /// Names the data. It changes only if the shard begins again empty.
    pub data_set: String,
    /// Whether anybody has stored anything; unset where the engine cannot tell.
    pub written: Option<bool>,
    /// Set while volumes need new pods in order to grow: since when the last of them has waited.
    pub resize_restart: Option<protocol::Time>,
    /// The Secret with the connection details, where `<shard>-credentials` is your own.
    pub connection_secret: Option<String>,
    /// The encryption that clients can use.
    pub tls: Option<TlsStatus>,
    /// The durability in force.
    pub durability: Option<Durability>,
    /// The followers whose acknowledgements and answers count.
    pub sync_set: Vec<String>,
    /// Healthy tablets out of those desired, such as `2/3`.
    pub ready_tablets: String,
    /// The pooler's ready pods out of those desired, such as `2/2`.
    pub ready_poolers: String,
    /// Every tablet, orphans included.
    pub tablets: Vec<TabletStatus>,
    /// Tablets that are no longer desired, and what keeps each.
    pub orphaned_tablets: Vec<Orphan>,
    /// The zones in use, orphans included.
    pub zones: Vec<String>,
    /// The lowest generation of the spec that any tablet has fully taken on.
    pub lowest_pod_generation: i64,
    /// What the store holds.
    pub backup: Option<BackupsStatus>,
    /// Where the data came from, if it was restored.
    pub restored: Option<RestoredStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TabletStatus {
    /// The name of the pod and of its volume claim.
    pub name: String,
    /// The pool that it belongs to.
    pub pool: String,
    /// Its pool's type.
    #[serde(default, skip_serializing_if = "is_default")]
    pub r#type: PoolType,
    /// Whether it could lead now: of type `Replica`, healthy and not draining.
    #[serde(default, skip_serializing_if = "is_default")]
    pub eligible: bool,
    /// Whether the pod runs.
    pub running: bool,
    /// Whether the engine answers.
    pub ready: bool,
    /// Whether it has been ready for `minReadySeconds` and is not terminating.
    pub available: bool,
    /// Whether its volume is bound.
    pub volume_bound: bool,
    /// `leader` or `follower`, once known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Option<String>,
    /// A follower's lag class: `InSync`, `Lagging` or `Detached`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lag: Option<Lag>,
    /// The pod's node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: Option<String>,
    /// The node's zone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub zone: Option<String>,
    /// The costliest change that it has yet to take on: `Live`, `Restart` or `Recreate`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pending: Option<Impact>,
    /// The last generation of the spec that it took on fully.
    #[serde(default, skip_serializing_if = "is_default")]
    pub generation: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Move {
    /// The annotation that asked for it.
    pub request: String,
    /// The tablet that a clone is to replace.
    pub tablet: String,
    /// Its node.
    pub from: String,
    /// The clone's node.
    pub to: String,
    /// `Running`, `Succeeded` or `Failed`.
    pub phase: Phase,
    /// Why it failed, or is being undone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    /// When the election began, which for a silent leader is `failover.delay` after the fault.
    pub at: String,
    /// Why it began.
    pub cause: String,
    /// The time from then until a leader took writes; unset while none does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub duration: Option<Duration>,
}

/// How much a change disrupts; the costliest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Impact {
    Live,
    Restart,
    Recreate,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Orphan {
    /// The tablet.
    pub name: String,
    /// `Draining`, `Leader`, `LeaderUnknown` or `ShardNotHealthy`.
    pub reason: OrphanReason,
    /// What it waits for.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OrphanReason {
    Draining,
    Leader,
    LeaderUnknown,
    ShardNotHealthy,
}
