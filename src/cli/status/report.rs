//! What there is to say of a Cluster, or of a Shard or Scheduler that stands alone.

use api::backup::{BackupsStatus, RestoredStatus};
use api::shard::{Failure, TabletStatus};
use api::workload::Totals;
use api::{Component, Kind, Object, Reason, State, keys, text};
use planner::observe::{awaits_approval, components, expects_no_leader, is_stopped};
use planner::plan::status::root_cause;
use serde::Serialize;

use super::advice::next_step;
use crate::cli::target;

#[derive(Serialize)]
pub struct Report {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    /// `Ready`, `Reconciling`, `Stalled` or `Stopped`, or `Stale` while no operator runs.
    pub state: &'static str,
    pub service: Service,
    pub update: Option<String>,
    pub parts: Vec<Component>,
    pub shards: Vec<ShardReport>,
    pub placement: Option<Totals>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupsStatus>,
    /// What deserves a look although nothing waits for it.
    pub notes: Vec<String>,
    pub cause: Option<Cause>,
}

/// How the shards that should take writes are doing.
#[derive(Serialize)]
pub struct Service {
    pub shards: usize,
    pub updating: usize,
    /// Those that take none.
    pub down: Vec<String>,
}

#[derive(Serialize)]
pub struct ShardReport {
    pub name: String,
    pub state: &'static str,
    pub tablets: Vec<TabletReport>,
    /// Its pooler's ready pods, such as `2/2`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub poolers: Option<String>,
}

#[derive(Serialize)]
pub struct TabletReport {
    #[serde(flatten)]
    pub status: TabletStatus,
    pub state: State,
}

#[derive(Serialize)]
pub struct Cause {
    /// The part, and below it the shard and tablet.
    pub path: Vec<String>,
    pub reason: String,
    pub message: String,
    pub next: String,
}

fn state(object: &Object) -> &'static str {
    if is_stopped(object) {
        return "Stopped";
    }
    ["Ready", "Stalled"]
        .into_iter()
        .find(|state| object.observed() && object.true_condition(state).is_some())
        .unwrap_or("Reconciling")
}

impl Report {
    /// `all` has the Shards, Schedulers and Workloads that may be `top`'s.
    pub fn new(top: &Object, all: &[Object]) -> Self {
        let is_child = |other: &&Object| other.namespace() == top.namespace() && other.owner() == Some(top.key());
        let family: Vec<&Object> = [top].into_iter().chain(all.iter().filter(is_child)).collect();
        let shards: Vec<&Object> = family.iter().copied().filter(|object| object.kind == Kind::Shard).collect();
        let update = top
            .text("/status/update/phase")
            .map(|phase| format!("{phase}: {}", text(top.at("/status/update/message"))));
        let is_tablet = |name: &str| top.list("/status/tablets").iter().any(|tablet| tablet["name"] == name);
        Self {
            kind: top.kind.name(),
            namespace: top.namespace().into(),
            name: top.name().into(),
            state: state(top),
            service: Service::of(&shards),
            update,
            parts: components(top).into_iter().filter(|part| !is_tablet(&part.name)).collect(),
            shards: shards.iter().map(|shard| ShardReport::new(shard)).collect(),
            placement: family.iter().find_map(|object| object.parse("/status/placement")),
            backup: top.parse("/status/backup"),
            notes: warnings(top).chain(family.iter().flat_map(|object| notes(object))).collect(),
            cause: (state(top) != "Ready").then(|| Cause::new(top, &shards)).or_else(|| Cause::of_workloads(top, all)),
        }
    }

    pub fn stale(self, lease: &str) -> Self {
        let reason = "OperatorDown";
        let message = format!("no operator holds Lease {lease}, so this status is stale, and no leader is replaced");
        let next = next_step(reason, "", &[], &self.namespace);
        Self { state: "Stale", cause: Some(Cause { path: Vec::new(), reason: reason.into(), message, next }), ..self }
    }
}

impl Service {
    fn of(shards: &[&Object]) -> Self {
        let shards = || shards.iter().filter(|shard| !expects_no_leader(shard));
        let down = shards().filter(|shard| shard.true_condition("Writable").is_none());
        Self {
            shards: shards().count(),
            updating: shards().filter(|shard| shard.true_condition("Updating").is_some()).count(),
            down: down.map(|shard| shard.name().into()).collect(),
        }
    }
}

impl ShardReport {
    fn new(shard: &Object) -> Self {
        let (parts, statuses) =
            (components(shard), shard.parse::<Vec<TabletStatus>>("/status/tablets").unwrap_or_default());
        let state_of =
            |name: &str| parts.iter().find(|part| part.name == name).map(|part| part.state).unwrap_or_default();
        let tablets = statuses.into_iter().map(|status| TabletReport { state: state_of(&status.name), status });
        let poolers = shard.text("/status/readyPoolers").map(Into::into);
        Self { name: shard.name().into(), state: state(shard), tablets: tablets.collect(), poolers }
    }
}

/// A Cluster's include those of its shards.
fn warnings(top: &Object) -> impl Iterator<Item = String> {
    let unwritable =
        top.condition("Writable").filter(|writable| writable["status"] == "False" && top.at("/spec/stopped") != true);
    let unwritable = unwritable.map(|writable| format!("writes fail: {}", text(&writable["message"])));
    let unprotected = top.condition("BackedUp").filter(|backed_up| backed_up["status"] == "False");
    let unprotected = unprotected.map(|backed_up| format!("not backed up: {}", text(&backed_up["message"])));
    let certificate =
        top.condition("CertificateValid").filter(|valid| valid["reason"] == Reason::CertificateExpiring.as_str());
    unwritable
        .into_iter()
        .chain(unprotected)
        .chain(certificate.map(|valid| text(&valid["message"]).into()))
        .chain(top.true_condition("Warning").map(|warning| text(&warning["message"]).into()))
}

fn notes(object: &Object) -> Vec<String> {
    let fragile = object.condition("FaultTolerant").filter(|condition| condition["status"] == "False");
    let conditions =
        [object.true_condition("ShardsRetained"), object.true_condition("FeaturesOff"), fragile].into_iter().flatten();
    let conditions = conditions.map(|condition| match text(&condition["type"]) {
        "FeaturesOff" => format!("these are off: {}", text(&condition["message"])),
        _ => text(&condition["message"]).to_owned(),
    });
    let failover = object
        .parse::<Failure>("/status/lastFailover")
        .map(|last| format!("last failover at {}: {}", last.at, last.cause));
    let restored = object
        .parse::<RestoredStatus>("/status/restored")
        .and_then(|restored| Some(format!("restored to {:.0} from backup {}", restored.time?.0, restored.backup?)));
    conditions.chain(failover).chain(restored).map(|note| format!("{}: {note}", object.name())).collect()
}

impl Cause {
    fn new(top: &Object, shards: &[&Object]) -> Self {
        let mut cause = Self::within(top);
        let of_part = shards.iter().filter(|shard| {
            top.kind == Kind::Cluster && shard.label(keys::COMPONENT) == cause.path.first().map(String::as_str)
        });
        let worst = of_part
            .filter(|shard| state(shard) != "Ready")
            .min_by_key(|shard| (state(shard) != "Stalled", shard.true_condition("Healthy").is_some()));
        if !cause.path.is_empty()
            && let Some(shard) = worst
        {
            let inner = Self::within(shard);
            cause = Self { path: [cause.path, vec![shard.name().into()], inner.path].concat(), ..inner };
        }
        // A fix gets nowhere while these stand in its way.
        let first = if !top.observed() {
            &cause.reason
        } else if top.at("/spec/paused") == true {
            Reason::Paused.as_str()
        } else if awaits_approval(top) && cause.reason != Reason::InvalidSpec.as_str() {
            Reason::UpdateHeld.as_str()
        } else {
            &cause.reason
        };
        Self { next: next_step(first, &target::spell(top), &cause.path, top.namespace()), ..cause }
    }

    /// Units that wait leave their Scheduler ready.
    fn of_workloads(top: &Object, all: &[Object]) -> Option<Self> {
        let is_served = |other: &&Object| {
            (other.kind, other.namespace(), other.text("/spec/scheduler"))
                == (Kind::Workload, top.namespace(), Some(top.name()))
        };
        let waiting =
            all.iter().filter(is_served).find(|workload| top.kind != Kind::Shard && state(workload) != "Ready")?;
        let cause = Self::within(waiting);
        let next = next_step(&cause.reason, &target::spell(top), &[top.name().into()], top.namespace());
        Some(Self { path: vec![target::spell(waiting)], next, ..cause })
    }

    /// The cause as one resource tells it.
    fn within(object: &Object) -> Self {
        let cause = |path, reason: &str, message: &str| Self {
            path,
            reason: reason.into(),
            message: message.into(),
            next: String::new(),
        };
        let (true, Some(ready)) = (object.observed(), object.condition("Ready")) else {
            return cause(Vec::new(), Reason::NotObserved.as_str(), "the operator has yet to take in this spec");
        };
        let (reason, parts) = (text(&ready["reason"]), components(object));
        // An update only passes on what its parts wait for.
        let is_theirs = |part: &&Component| {
            part.reason == reason || matches!(Reason::named(reason), Reason::Updating | Reason::UpdateNotPossible)
        };
        let unhealthy = parts.iter().find(|part| reason == Reason::UpdateNotPossible.as_str() && !part.healthy);
        match unhealthy.or(root_cause(&parts)).filter(is_theirs) {
            _ if is_stopped(object) => cause(Vec::new(), reason, text(&ready["message"])),
            Some(part) => cause(vec![part.name.clone()], &part.reason, &part.message),
            None if reason == Reason::UpdateHeld.as_str() && !awaits_approval(object) => {
                cause(Vec::new(), "LeftOut", text(&ready["message"]))
            }
            None => cause(Vec::new(), reason, text(&ready["message"])),
        }
    }
}
