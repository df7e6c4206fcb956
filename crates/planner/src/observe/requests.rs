//! What users ask of our resources: Switchovers, Rebalances, Backups, Restores and Workloads.

use api::rebalance::RebalanceStatus;
use api::workload::PodUnits;
use api::{Explanation, Key, Kind, Object, Phase, Reason, keys};
use jiff::Timestamp;
use protocol::Time;

use super::view;

/// The final phase in a Switchover's or a Rebalance's annotation. A copy under another name is a new request.
pub fn ended_before(request: &Object) -> Option<Phase> {
    let (phase, _) = request.annotation(keys::SERVED)?.split_once('/').filter(|(_, name)| *name == request.name())?;
    serde_json::from_value(phase.into()).ok().filter(|phase: &Phase| phase.is_finished())
}

#[derive(Clone, Copy)]
pub struct Switchover<'w> {
    pub object: &'w Object,
    pub phase: Phase,
    pub candidate: Option<&'w str>,
    /// Whether the API server would refuse its Job.
    pub is_refused: bool,
    /// For passing on in another status.
    pub message: Option<&'w str>,
    pub finished_at: Option<Timestamp>,
}

view!(Switchover);

impl<'w> Switchover<'w> {
    fn read(object: &'w Object) -> Self {
        Self {
            object,
            phase: object.parse("/status/phase").unwrap_or_default(),
            candidate: object.text("/spec/candidate"),
            is_refused: object.text("/status/reason") == Some(Reason::Refused.as_str()),
            message: object.text("/status/message"),
            finished_at: object.time("/status/finishedAt"),
        }
    }

    pub fn is_open(&self) -> bool {
        !self.phase.is_finished() && !self.terminating() && ended_before(self).is_none()
    }
}

#[derive(Clone, Copy)]
pub struct Rebalance<'w> {
    pub object: &'w Object,
    pub phase: Phase,
    pub cluster: Option<&'w str>,
    pub is_dry_run: bool,
    pub finished_at: Option<Timestamp>,
}

view!(Rebalance);

impl<'w> Rebalance<'w> {
    fn read(object: &'w Object) -> Self {
        Self {
            object,
            phase: object.parse("/status/phase").unwrap_or_default(),
            cluster: object.text("/spec/cluster"),
            is_dry_run: object.at("/spec/dryRun") == true,
            finished_at: object.time("/status/finishedAt"),
        }
    }

    pub fn is_open(&self) -> bool {
        !self.phase.is_finished() && !self.terminating() && ended_before(self).is_none()
    }

    pub fn status(&self) -> RebalanceStatus {
        self.object.parse("/status").unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub struct Workload<'w> {
    pub object: &'w Object,
    pub replicas: u32,
}

view!(Workload);

impl<'w> Workload<'w> {
    fn read(object: &'w Object) -> Self {
        Self { object, replicas: object.count("/spec/replicas") }
    }

    /// Where its status says that its units are meant to be.
    pub fn placements(&self) -> Vec<PodUnits> {
        self.object.parse("/status/placements").unwrap_or_default()
    }

    /// The pods of `placements`, without parsing their units.
    pub fn pods(&self) -> impl Iterator<Item = &'w str> + use<'w> {
        self.object.list("/status/placements").iter().filter_map(|entry| entry["pod"].as_str())
    }
}

/// A Backup or a Restore.
#[derive(Clone, Copy)]
pub struct Request<'w> {
    pub object: &'w Object,
    pub phase: Phase,
    /// Whether a shard has found a Restore to be possible.
    pub is_checked: bool,
    pub is_held: bool,
    /// The moment that a shard has found a Restore of a backup to reach.
    pub time: Option<Time>,
    /// The moment that the shard is to go to instead.
    pub moment: Option<Time>,
    /// The name of the Restore that it undoes.
    pub undoes: Option<&'w str>,
}

impl<'w> Request<'w> {
    pub fn of(object: &'w Object) -> Self {
        Self {
            object,
            phase: object.parse("/status/phase").unwrap_or_default(),
            is_checked: object.at("/status/checked") == true,
            is_held: object.annotation(keys::HELD).is_some(),
            time: object.parse("/status/time"),
            moment: object.annotation(keys::MOMENT).and_then(|moment| Some(Time(moment.parse().ok()?))),
            undoes: object.text("/spec/undo"),
        }
    }

    /// The Cluster or the Shard that it is for.
    pub fn subject(&self) -> Option<Key> {
        let cluster = self.object.text("/spec/cluster").map(|name| Kind::Cluster.key(name));
        cluster.or_else(|| self.object.text("/spec/shard").map(|name| Kind::Shard.key(name)))
    }

    pub fn is_open(&self) -> bool {
        !self.phase.is_finished() && !self.terminating()
    }

    /// The request's name or, for one shard's part of a Cluster's request, the name of the whole.
    pub fn given_name(&self) -> &'w str {
        self.object.annotation(keys::PART_OF).unwrap_or(self.object.name())
    }

    /// For passing on in another status.
    pub fn explanation(&self) -> Option<Explanation> {
        Some(Reason::named(self.object.text("/status/reason")?).because(self.object.text("/status/message")?))
    }
}

impl std::ops::Deref for Request<'_> {
    type Target = Object;

    fn deref(&self) -> &Object {
        self.object
    }
}
