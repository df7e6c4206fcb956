//! Tablets whose volume ties them to a place where they cannot or should not run. A clone is the only way to move one.

use api::{engine::Feature, reason::Reason};
use protocol::{member::Membership, values::Deadline};

use super::{Planner, tablets::Tablet};
use crate::{observe::Node, plan::pods::Trouble};

/// Where a tablet last ran.
enum Home<'w> {
    Unknown,
    Gone(String),
    Node(Node<'w>),
}

impl<'w> Planner<'_, 'w> {
    pub fn note_homes(&mut self) {
        self.stored.homes.retain(|name, _| self.record.tablets.contains_key(name));
        for tablet in self.tablets.iter().filter(|tablet| tablet.claim.is_some()) {
            if let Some(node) = tablet.node_name() {
                self.stored.homes.insert(tablet.name.clone(), node.into());
            }
        }
    }

    fn home(&mut self, tablet: &str) -> Home<'w> {
        let Some(name) = self.stored.homes.get(tablet).cloned() else { return Home::Unknown };
        self.pass.get(&name).map_or(Home::Gone(name), Home::Node)
    }

    /// For a pod that fits no node, a better explanation than the scheduler's, if its last node has one.
    pub fn blame_home(&mut self, tablet: &str, trouble: Trouble) -> Trouble {
        if trouble.why.reason != Reason::Unschedulable {
            return trouble;
        }
        let why = match self.home(tablet) {
            Home::Gone(node) => {
                let next = match self.spec.tablets.failover.replace_after() {
                    Deadline::After(wait) => format!("a clone replaces it after {wait}, while the shard has a leader"),
                    Deadline::Never => "bring the node back, or replace the tablet".into(),
                };
                Reason::NodeGone.because(format!("its node {node} is gone, and no other takes it; {next}"))
            }
            Home::Node(node) if node.is_cordoned => Reason::NodeDrained.because(format!(
                "its node {} is cordoned, and no other takes it; uncordon that, or replace the tablet",
                node.name()
            )),
            Home::Node(_) | Home::Unknown => return trouble,
        };
        Trouble { why, ..trouble }
    }

    pub fn replace_stranded_tablets(&mut self) {
        if self.record.is_bootstrapping() {
            return self.replace_lost_bootstrap_member();
        }
        if !self.engine.has(Feature::Replication) {
            return;
        }
        for tablet in self.tablets.clone().iter().filter(|tablet| tablet.is_desired()) {
            if self.is_outside_zones(tablet) || self.has_lost_its_node(tablet) {
                self.set_membership(&tablet.name, Membership::Replaced);
            }
        }
    }

    /// If every tablet that could make the first data is on a dead node, a new one does. No volume has any data yet.
    fn replace_lost_bootstrap_member(&mut self) {
        let record = &self.record;
        let has_data = record.adopted().is_some() || record.follows_server() || record.parent.is_some();
        let candidates = || self.tablets.iter().filter(|tablet| tablet.is_desired() && tablet.member.may_lead());
        if let Some(lost) = candidates().next().map(|tablet| tablet.name.clone())
            && !has_data
            && candidates().all(|tablet| tablet.lost_node().is_some())
        {
            self.set_membership(&lost, Membership::Replaced);
        }
    }

    fn is_outside_zones(&mut self, tablet: &Tablet) -> bool {
        let zones = self.blueprint(&tablet.member.pool).pool.zones;
        // A pod that was made for these zones is where it may be, whatever its node's label says by now.
        if zones.is_empty() || (tablet.node.is_some() && !self.needs_new_pod(tablet)) {
            return false;
        }
        let Home::Node(Node { zone: Some(zone), .. }) = self.home(&tablet.name) else { return false };
        !zones.iter().any(|allowed| allowed == zone)
    }

    /// Without a leader there is nobody to clone, and its volume may be the one that an election needs.
    fn has_lost_its_node(&mut self, tablet: &Tablet) -> bool {
        let Some((since, _)) = tablet.pod.and_then(|pod| pod.unschedulable()) else { return false };
        let Deadline::After(wait) = self.spec.tablets.failover.replace_after() else { return false };
        matches!(self.home(&tablet.name), Home::Gone(_))
            && self.pass.elapsed(since, wait.0)
            && self.known_leader().is_some_and(|leader| leader.name != tablet.name)
    }
}
