//! The gate before a tablet is restarted, drained or turned down.

use api::engine::Feature;
use api::shard::OrphanReason;
use protocol::LockHolder;

use super::ShardState;
use super::lock::{Ticket, Wait};
use super::tablets::Tablet;
use crate::plan::Pass;
use crate::plan::shard::{lock, switchover};

/// The checks that every voluntary disruption of a tablet passes: it is known not to lead, the others are
/// available, and it has the lock. If it leads, this asks for a Switchover named after `cause`.
pub fn permit_disruption(
    shard: &mut ShardState,
    pass: &mut Pass,
    tablet: &Tablet,
    holder: LockHolder,
    cause: &str,
) -> Result<Ticket, Wait> {
    let Some(leader) = shard.known_leader() else {
        return Err(Wait::new(OrphanReason::LeaderUnknown, "waiting until it is known who leads"));
    };
    let is_alone = shard.tablets.iter().all(|other| other.name == tablet.name || !other.member.may_lead());
    let restarts_in_place = tablet.is_desired() && (is_alone || !shard.engine.has(Feature::Switchover));
    let unavailable = shard.first_unavailable(&tablet.name);
    if leader.name == tablet.name && !restarts_in_place {
        let wait = unavailable.unwrap_or_else(|| switchover::ask_for_switchover(shard, pass, cause));
        return Err(Wait::new(OrphanReason::Leader, wait));
    }
    if let Some(wait) = unavailable {
        return Err(Wait::new(OrphanReason::ShardNotHealthy, wait));
    }
    // A leaving etcd voter gives up the lock only so that an unhealthy member can be removed first.
    let still_votes = |other: &&Tablet| leader.report.iter().any(|report| report.members.contains(&other.name));
    if !tablet.is_unhealthy_orphan()
        && let Some(leaving) = shard.tablets.iter().filter(|other| !other.member.belongs()).find(still_votes)
    {
        return Err(Wait::draining(format!("waiting for the turndown of {} to end", leaving.name), None));
    }
    let others = shard.tablets.iter().filter(|other| other.name != tablet.name && other.is_desired());
    let others: Vec<String> = others.map(|other| other.name.clone()).collect();
    lock::acquire_lock(shard, holder, &others)
}
