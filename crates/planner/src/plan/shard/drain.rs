//! An outside tool's request to take a tablet's pod away, through the `drain` annotation.

use api::keys;
use protocol::{DisruptionLock, LockHolder, Membership};

use super::lock::Ticket;
use super::tablets::Tablet;
use super::{ShardState, Waits};
use crate::plan::Pass;
use crate::plan::shard::disruption;

impl ShardState<'_, '_> {
    /// Whether the tablet's pod may be removed now.
    pub fn is_drained(&self, tablet: &Tablet) -> bool {
        tablet.member.membership == Membership::Leaving
            || self.record.lock.as_ref().is_some_and(|lock| grants_drain(lock, tablet))
    }
}

pub fn serve_drains(shard: &mut ShardState, pass: &mut Pass) -> (Option<Ticket>, Waits) {
    let (mut ticket, mut waits) = (None, Waits::new());
    for tablet in shard.tablets.clone() {
        let Some(pod) = tablet.pod.filter(|pod| !pod.terminating()) else { continue };
        if !tablet.is_desired() || pod.annotation(keys::DRAIN).is_none() {
            continue;
        }
        // The tool may be acting on a granted drain already, so it is not taken back if the shard becomes unhealthy.
        let granted = shard.keep_lock(|lock| grants_drain(lock, &tablet));
        let holder = LockHolder::Drain { tablet: tablet.name.clone(), pod_uid: pod.uid().into() };
        match granted.map_or_else(|| disruption::permit_disruption(shard, pass, &tablet, holder, "drain"), Ok) {
            Ok(granted) => ticket = Some(granted),
            Err(wait) => {
                ticket = ticket.or(wait.ticket);
                waits.insert(tablet.name, wait.message);
            }
        }
    }
    (ticket, waits)
}

fn grants_drain(lock: &DisruptionLock, tablet: &Tablet) -> bool {
    let LockHolder::Drain { pod_uid, .. } = &lock.purpose else { return false };
    lock.begun && tablet.pod.is_some_and(|pod| pod.uid() == pod_uid)
}
