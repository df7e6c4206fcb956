//! What is known of each tablet, from its pod, claim, node and agent.

use api::{Explanation, Reason, keys};
use protocol::{AgentStatus, Capability, Leadership, Member, Membership, Problem, Report, Role};

use super::ShardState;
use crate::observe::{Node, PersistentVolumeClaim, Pod};

#[derive(Clone)]
pub struct Tablet<'w> {
    pub name: String,
    pub member: Member,
    pub pod: Option<Pod<'w>>,
    pub claim: Option<PersistentVolumeClaim<'w>>,
    pub node: Option<Node<'w>>,
    /// The report of the present pod's agent.
    pub report: Option<Report>,
    /// A fault that keeps the tablet from running.
    pub failure: Option<Explanation>,
    /// A problem with the pod that may yet pass by itself, such as a slow start.
    pub delay: Option<Explanation>,
    /// Ready, and either leading or following closely.
    pub healthy: bool,
    /// Ready for `minReadySeconds`.
    pub available: bool,
}

impl Tablet<'_> {
    pub fn is_desired(&self) -> bool {
        self.member.membership == Membership::Desired && !self.member.is_upgrade_replica()
    }

    /// Whether it is to be turned down.
    pub fn is_orphan(&self) -> bool {
        self.member.membership != Membership::Desired
    }

    pub fn is_ready(&self) -> bool {
        self.pod.is_some_and(|pod| pod.is_ready)
    }

    pub fn zone(&self) -> Option<&str> {
        self.node?.zone
    }

    pub fn node_name(&self) -> Option<&str> {
        Some(self.node?.object.name())
    }

    /// An explanation, if the tablet's node is not ready. The tablet's last report still counts, however stale.
    pub fn lost_node(&self) -> Option<Explanation> {
        let node = self.node.filter(|node| !node.is_ready)?;
        Some(Reason::Unreachable.because(format!("its node {} is not ready", node.name())))
    }

    pub fn is_cordoned(&self) -> bool {
        self.node.is_some_and(|node| node.is_cordoned)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.pod?.object.annotation(key)
    }

    pub fn status(&self) -> Option<&AgentStatus> {
        self.report.as_ref().map(|report| &report.status)
    }

    pub fn can(&self, capability: Capability) -> bool {
        self.status().is_some_and(|status| status.capabilities.contains(&capability))
    }

    /// What is wrong with its volume.
    pub fn fault(&self) -> Option<&Problem> {
        self.status()?.fault.as_ref()
    }

    /// Why it should not be handed leadership, even if it is in sync.
    pub fn unfitness(&self) -> Option<&String> {
        self.fault().map(|fault| &fault.message).or(self.status()?.unfit.as_ref())
    }

    /// Whether leadership could be handed to it now.
    pub fn is_eligible(&self) -> bool {
        self.member.may_lead() && self.healthy && !self.is_draining() && self.unfitness().is_none()
    }

    pub fn is_unhealthy_orphan(&self) -> bool {
        self.is_orphan() && self.member.belongs() && !self.healthy
    }

    /// Whether it is on its way out, for good or for a drain.
    pub fn is_draining(&self) -> bool {
        self.is_orphan() || self.annotation(keys::DRAIN).is_some()
    }
}

impl<'w> ShardState<'_, 'w> {
    /// Whether the leader says that the tablet does not answer it.
    pub fn is_unreachable(&self, tablet: &Tablet) -> bool {
        let leader = self.known_leader().and_then(|leader| leader.report.as_ref());
        leader.is_some_and(|leader| leader.unreachable.contains(&tablet.name))
    }

    pub fn tablet(&self, name: &str) -> Option<&Tablet<'w>> {
        self.tablets.iter().find(|tablet| tablet.name == name)
    }

    /// Upgrading the operator restarts no pod, so an agent may lack what the spec now asks of it.
    pub fn older_agent(&self, needed: Capability) -> Option<Explanation> {
        let older = self.tablets.iter().find(|it| it.member.belongs() && it.report.is_some() && !it.can(needed))?;
        Some(Reason::OlderAgent.because(format!("{} has an older agent; restart the tablets", older.name)))
    }

    /// The recorded leader, if its own agent agrees and nobody has seen a later term.
    pub fn known_leader(&self) -> Option<&Tablet<'w>> {
        let Leadership::Led { leader, incarnation } = &self.record.leadership else { return None };
        let tablet = self.tablet(leader)?;
        let report = tablet.report.as_ref()?;
        let superseded =
            self.tablets.iter().filter_map(|other| other.report.as_ref()).any(|other| other.term > self.record.term);
        (report.role == Role::Leader
            && report.term == self.record.term
            && report.incarnation == *incarnation
            && !superseded)
            .then_some(tablet)
    }

    /// The first desired tablet other than `except` that is not both healthy and available.
    pub fn first_unavailable(&self, except: &str) -> Option<String> {
        let tablet = self
            .tablets
            .iter()
            .find(|tablet| tablet.name != except && tablet.is_desired() && !(tablet.healthy && tablet.available))?;
        let want = if tablet.healthy { "has been ready for minReadySeconds" } else { "is healthy" };
        Some(format!("waiting until {} {want}", tablet.name))
    }
}
