//! Which resource has to be reconciled when an object changes, and how soon.

use api::{Key, Kind, Object, keys};
use protocol::Report;

use super::{Request, Switchover, View, reports};

/// The resources whose plans an object bears on, beyond those that looked it up by name.
pub fn subjects(object: &Object) -> Vec<Key> {
    let own = match object.kind {
        Kind::Cluster | Kind::Shard | Kind::Scheduler | Kind::Rebalance => Some(object.key()),
        Kind::Switchover => object.text("/spec/shard").map(|shard| Kind::Shard.key(shard)),
        Kind::Backup | Kind::Restore => Request::of(object).subject(),
        Kind::Workload => object.text("/spec/scheduler").map(|scheduler| Kind::Scheduler.key(scheduler)),
        Kind::EndpointSlice => object.label(keys::LEADER_OF).map(|shard| Kind::Shard.key(shard)),
        _ => None,
    };
    let is_planned = |owner: &Key| !matches!(owner.kind, Kind::Backup | Kind::Restore);
    let owner = object.owner().filter(|owner| Some(owner) != own.as_ref() && is_planned(owner));
    own.into_iter().chain(owner).collect()
}

/// Whether a shard may be without a leader until this object's subject is planned for.
pub fn is_urgent(object: &Object) -> bool {
    let calls_for_election = |report: &Report| {
        report.resigned.is_some() || report.suspects || (report.position.is_some() && report.term > 0)
    };
    match object.kind {
        Kind::Switchover => Switchover::of(object).is_open(),
        Kind::ConfigMap => reports(object).values().any(calls_for_election),
        _ => false,
    }
}
