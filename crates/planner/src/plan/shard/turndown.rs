//! The turndown state machine: takes a tablet that is no longer desired out of its shard for good. Status calls such
//! a tablet an orphan.

use api::{keys, parts::Retention, shard::Orphan};
use protocol::{lock::LockHolder, member::Membership};

use super::{
    Planner,
    lock::{Ticket, Wait},
    tablets::Tablet,
};
use crate::{
    observe::{PersistentVolumeClaim, Pod},
    plan::Step,
    render::{patch, status::stamp},
};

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

impl<'w> Planner<'_, 'w> {
    fn turndown_state(&self, tablet: &Tablet<'w>) -> TurndownState<'w> {
        if tablet.member.belongs() {
            TurndownState::Member
        } else if !self.has_left(&tablet.name) {
            TurndownState::Leaving
        } else if let Some(pod) = tablet.pod {
            TurndownState::RemovingPod(pod)
        } else if let Some(claim) = tablet.claim.filter(is_in_use) {
            TurndownState::ReleasingVolume(claim)
        } else {
            TurndownState::Gone
        }
    }

    pub fn turn_down(&mut self) -> (Option<Ticket>, Turndowns) {
        let mut orphans: Vec<Tablet> = self.tablets.iter().filter(|tablet| tablet.is_orphan()).cloned().collect();
        // Those that are leaving already go first, and then the unhealthy, which only weaken the quorum.
        orphans.sort_by_key(|tablet| (tablet.member.belongs(), tablet.healthy));
        let (mut ticket, mut turndowns) = (None, Turndowns::default());
        for tablet in orphans {
            let wait = match self.turndown_state(&tablet) {
                TurndownState::Member => self.begin_leaving(&tablet),
                TurndownState::Leaving => {
                    if self.is_consensus() && tablet.claim.as_ref().is_some_and(is_in_use) {
                        turndowns.still_voting.push(tablet.name.clone());
                    }
                    self.await_removal(&tablet)
                }
                TurndownState::RemovingPod(pod) => {
                    self.remove_pod(&tablet, &pod);
                    Wait::draining("waiting for its pod to be gone", None)
                }
                TurndownState::ReleasingVolume(_) if self.is_regrowing() => {
                    Wait::draining("keeping its data until the new version is healthy", None)
                }
                TurndownState::ReleasingVolume(claim) => {
                    self.release_volume(&tablet, &claim);
                    Wait::draining("releasing its volume", None)
                }
                TurndownState::Gone => {
                    self.record.edit().tablets.remove(&tablet.name);
                    self.tablets.retain(|other| other.name != tablet.name);
                    continue;
                }
            };
            ticket = ticket.or(wait.ticket);
            turndowns.orphans.push(Orphan { name: tablet.name, reason: wait.reason, message: wait.message });
        }
        turndowns.orphans.sort_by(|a, b| a.name.cmp(&b.name));
        (ticket, turndowns)
    }

    fn begin_leaving(&mut self, tablet: &Tablet) -> Wait {
        let mut ticket = None;
        // Before there is any data, there is nothing to guard.
        if !self.record.is_bootstrapping() {
            match self.permit_disruption(tablet, LockHolder::Retire { tablet: tablet.name.clone() }, "turndown") {
                Ok(granted) => ticket = Some(granted),
                Err(wait) => return wait,
            }
        }
        self.set_membership(&tablet.name, Membership::Leaving);
        if self.is_consensus() {
            // The leader's last list of members may be older than this tablet's joining, so ask for a fresh one.
            *self.record.edit().roll_call += 1;
        }
        Wait::draining(LEAVING, ticket)
    }

    fn await_removal(&self, tablet: &Tablet) -> Wait {
        let holder = LockHolder::Retire { tablet: tablet.name.clone() };
        let ticket = self.keep_lock(|lock| lock.purpose == holder);
        if !self.is_consensus() {
            return Wait::draining(LEAVING, ticket);
        }
        let message = match self.first_unavailable(&tablet.name) {
            Some(wait) => format!("{LEAVING}, if the majority can spare it; {wait}"),
            None => LEAVING.into(),
        };
        // The majority may need this voter until an unhealthy one has been removed, so that one gets the lock.
        let gives_way = self.tablets.iter().any(Tablet::is_unhealthy_orphan);
        Wait::draining(message, if gives_way { None } else { ticket })
    }

    fn has_left(&self, name: &String) -> bool {
        if self.record.is_bootstrapping() {
            return true;
        }
        let leader = self.known_leader().filter(|leader| leader.name != *name);
        let Some(leader) = leader.and_then(|leader| leader.report.as_ref()) else { return false };
        let mut quorums = self.record.quorums.iter();
        let is_counted = quorums.any(|quorum| quorum.members.contains(name) || quorum.leader.as_ref() == Some(name));
        // An empty list of members means that the leader's agent has not read it yet.
        let is_unsure = self.is_consensus() && (leader.members.is_empty() || leader.roll_call != self.record.roll_call);
        !(is_counted || is_unsure || leader.members.contains(name))
    }

    fn remove_pod(&mut self, tablet: &Tablet, pod: &Pod) {
        let node_is_lost = tablet.node.is_none_or(|node| !node.is_ready);
        if pod.is_ready {
            self.pass.push(Step::Evict { pod: pod.name().into(), uid: pod.uid().into(), successor: None });
        } else if !pod.terminating() {
            self.pass.delete(pod);
        } else if node_is_lost && pod.annotation(keys::REPLACE).is_some() {
            // No kubelet is there to confirm, and by asking for a replacement the user has written the node off.
            self.pass.push(Step::Delete { key: pod.key(), uid: pod.uid().into(), version: None, force: true });
        }
    }

    fn release_volume(&mut self, tablet: &Tablet, claim: &PersistentVolumeClaim) {
        let pool = self.blueprint(&tablet.member.pool).pool;
        // A pool that has left the spec no longer says what it wanted, so its volumes are kept.
        let is_unwanted = pool.name == tablet.member.pool && pool.storage.when_retired == Retention::Delete;
        if is_unwanted || tablet.member.is_understudy() {
            self.pass.delete(claim);
        } else {
            self.pass.patch(claim, patch::annotation(keys::RETIRED, Some(&stamp(self.pass.now))));
        }
    }
}

fn is_in_use(claim: &PersistentVolumeClaim) -> bool {
    !claim.terminating() && !claim.is_retired
}
