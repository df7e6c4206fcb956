//! The turndown state machine: takes a tablet that is no longer desired out of its shard for good. Status calls such
//! a tablet an orphan.

use api::keys;
use api::parts::Retention;
use api::shard::Orphan;
use protocol::{LockHolder, Membership};

use super::ShardState;
use super::lock::{Ticket, Wait};
use super::tablets::Tablet;
use crate::observe::{PersistentVolumeClaim, Pod};
use crate::plan::shard::{disruption, members};
use crate::plan::{Pass, Step};
use crate::render::patch;
use crate::render::status::stamp;

const LEAVING: &str = "leaving the engine's membership";

enum TurndownState<'w> {
    /// It still counts as a member, and the spec may yet take it back.
    Member,
    /// The record says that it leaves, which is final. The engine or a quorum still counts on it.
    Leaving,
    RemovingPod(Pod<'w>),
    ReleasingVolume(PersistentVolumeClaim<'w>),
    Gone,
}

#[derive(Default)]
pub struct Turndowns {
    pub orphans: Vec<Orphan>,
    /// Leaving voters that get a new pod if they lose theirs: the majority that removes them may need their vote.
    pub still_voting: Vec<String>,
}

fn turndown_state<'w>(shard: &ShardState<'_, 'w>, tablet: &Tablet<'w>) -> TurndownState<'w> {
    if tablet.member.belongs() {
        TurndownState::Member
    } else if !has_left(shard, &tablet.name) {
        TurndownState::Leaving
    } else if let Some(pod) = tablet.pod {
        TurndownState::RemovingPod(pod)
    } else if let Some(claim) = tablet.claim.filter(is_in_use) {
        TurndownState::ReleasingVolume(claim)
    } else {
        TurndownState::Gone
    }
}

pub fn turn_down(shard: &mut ShardState, pass: &mut Pass) -> (Option<Ticket>, Turndowns) {
    let mut orphans: Vec<Tablet> = shard.tablets.iter().filter(|tablet| tablet.is_orphan()).cloned().collect();
    // Tablets that are leaving already go first, and then the unhealthy, which only weaken the quorum.
    orphans.sort_by_key(|tablet| (tablet.member.belongs(), tablet.healthy));
    let (mut ticket, mut turndowns) = (None, Turndowns::default());
    for tablet in orphans {
        let wait = match turndown_state(shard, &tablet) {
            TurndownState::Member => begin_leaving(shard, pass, &tablet),
            TurndownState::Leaving => {
                if shard.is_consensus() && tablet.claim.as_ref().is_some_and(is_in_use) {
                    turndowns.still_voting.push(tablet.name.clone());
                }
                await_removal(shard, &tablet)
            }
            TurndownState::RemovingPod(pod) => {
                remove_pod(pass, &tablet, &pod);
                Wait::draining("waiting for its pod to be gone", None)
            }
            TurndownState::ReleasingVolume(_) if shard.is_recloning() => {
                Wait::draining("keeping its data until the new version is healthy", None)
            }
            TurndownState::ReleasingVolume(claim) => {
                release_volume(shard, pass, &tablet, &claim);
                Wait::draining("releasing its volume", None)
            }
            TurndownState::Gone => {
                shard.record.edit().tablets.remove(&tablet.name);
                shard.tablets.retain(|other| other.name != tablet.name);
                continue;
            }
        };
        ticket = ticket.or(wait.ticket);
        turndowns.orphans.push(Orphan { name: tablet.name, reason: wait.reason, message: wait.message });
    }
    turndowns.orphans.sort_by(|a, b| a.name.cmp(&b.name));
    (ticket, turndowns)
}

fn begin_leaving(shard: &mut ShardState, pass: &mut Pass, tablet: &Tablet) -> Wait {
    let mut ticket = None;
    // Before there is any data, there is nothing to guard.
    if !shard.record.is_bootstrapping() {
        match disruption::permit_disruption(
            shard,
            pass,
            tablet,
            LockHolder::Retire { tablet: tablet.name.clone() },
            "turndown",
        ) {
            Ok(granted) => ticket = Some(granted),
            Err(wait) => return wait,
        }
    }
    members::set_membership(shard, &tablet.name, Membership::Leaving);
    if shard.is_consensus() {
        // The leader's last list of members may be older than this tablet's joining, so ask for a fresh one.
        *shard.record.edit().freshness_check += 1;
    }
    Wait::draining(LEAVING, ticket)
}

fn await_removal(shard: &ShardState, tablet: &Tablet) -> Wait {
    let holder = LockHolder::Retire { tablet: tablet.name.clone() };
    let ticket = shard.keep_lock(|lock| lock.purpose == holder);
    if !shard.is_consensus() {
        return Wait::draining(LEAVING, ticket);
    }
    let message = match shard.first_unavailable(&tablet.name) {
        Some(wait) => format!("{LEAVING}, if the majority can spare it; {wait}"),
        None => LEAVING.into(),
    };
    // The majority may need this voter until an unhealthy one has been removed, so that one gets the lock.
    let gives_way = shard.tablets.iter().any(Tablet::is_unhealthy_orphan);
    Wait::draining(message, if gives_way { None } else { ticket })
}

fn has_left(shard: &ShardState, name: &String) -> bool {
    if shard.record.is_bootstrapping() {
        return true;
    }
    let leader = shard.known_leader().filter(|leader| leader.name != *name);
    let Some(leader) = leader.and_then(|leader| leader.report.as_ref()) else { return false };
    let mut quorums = shard.record.quorums.iter();
    let is_counted = quorums.any(|quorum| quorum.members.contains(name) || quorum.leader.as_ref() == Some(name));
    // An empty list of members means that the leader's agent has not read it yet.
    let is_unsure =
        shard.is_consensus() && (leader.members.is_empty() || leader.freshness_check != shard.record.freshness_check);
    !(is_counted || is_unsure || leader.members.contains(name))
}

fn remove_pod(pass: &mut Pass, tablet: &Tablet, pod: &Pod) {
    let node_is_lost = tablet.node.is_none_or(|node| !node.is_ready);
    if pod.is_ready {
        pass.push(Step::Evict { pod: pod.name().into(), uid: pod.uid().into(), successor: None });
    } else if !pod.terminating() {
        pass.delete(pod);
    } else if node_is_lost && pod.annotation(keys::REPLACE).is_some() {
        // No kubelet is there to confirm, and by asking for a replacement the user has written the node off.
        pass.push(Step::Delete { key: pod.key(), uid: pod.uid().into(), version: None, force: true });
    }
}

fn release_volume(shard: &ShardState, pass: &mut Pass, tablet: &Tablet, claim: &PersistentVolumeClaim) {
    let pool = shard.blueprint(&tablet.member.pool).pool;
    // A pool that has left the spec no longer says what it wanted, so its volumes are kept.
    let is_unwanted = pool.name == tablet.member.pool && pool.storage.when_retired == Retention::Delete;
    if is_unwanted || tablet.member.is_upgrade_replica() {
        pass.delete(claim);
    } else {
        pass.patch(claim, patch::annotation(keys::RETIRED, Some(&stamp(pass.now))));
    }
}

fn is_in_use(claim: &PersistentVolumeClaim) -> bool {
    !claim.terminating() && !claim.is_retired
}
