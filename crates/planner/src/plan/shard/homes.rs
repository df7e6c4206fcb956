//! The node on which each tablet last ran, which a local volume ties it to.

use api::Reason;
use protocol::Deadline;

use super::ShardState;
use crate::observe::Node;
use crate::plan::Pass;
use crate::plan::pods::PodProblem;

pub enum Home<'w> {
    Unknown,
    Gone(String),
    Node(Node<'w>),
}

pub fn note_homes(shard: &mut ShardState) {
    shard.stored.homes.retain(|name, _| shard.record.tablets.contains_key(name));
    for tablet in shard.tablets.iter().filter(|tablet| tablet.claim.is_some()) {
        if let Some(node) = tablet.node_name() {
            shard.stored.homes.insert(tablet.name.clone(), node.into());
        }
    }
}

pub fn home<'w>(shard: &ShardState, pass: &mut Pass<'w>, tablet: &str) -> Home<'w> {
    let Some(name) = shard.stored.homes.get(tablet).cloned() else { return Home::Unknown };
    pass.get(&name).map_or(Home::Gone(name), Home::Node)
}

/// For a pod that fits no node, a better explanation than the scheduler's, if its last node has one.
pub fn blame_home(shard: &ShardState, pass: &mut Pass, tablet: &str, problem: PodProblem) -> PodProblem {
    if problem.why.reason != Reason::Unschedulable {
        return problem;
    }
    let why = match home(shard, pass, tablet) {
        Home::Gone(node) => {
            let next = match shard.spec.tablets.failover.replace_after() {
                Deadline::After(wait) => format!("a clone replaces it after {wait}, while the shard has a leader"),
                Deadline::Never => "bring the node back, or replace the tablet".into(),
            };
            Reason::NodeGone.because(format!("its node {node} is gone, and no other takes it; {next}"))
        }
        Home::Node(node) if node.is_cordoned => Reason::NodeDrained.because(format!(
            "its node {} is cordoned, and no other takes it; uncordon that, or replace the tablet",
            node.name()
        )),
        Home::Node(_) | Home::Unknown => return problem,
    };
    PodProblem { why, ..problem }
}
