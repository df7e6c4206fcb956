//! Moves a tablet to another node: a clone joins there, and only then is the old one turned down.

use std::time::Duration;

use api::engine::Feature;
use api::shard::Move;
use api::{Explanation, Phase, Reason, keys};
use protocol::Membership;
use serde::{Deserialize, Serialize};

use super::ShardState;
use super::tablets::Tablet;
use crate::observe::Node;
use crate::plan::Pass;
use crate::plan::balance::admits;
use crate::plan::shard::members;

/// A move is undone after this long if its clone neither gets in sync nor fails.
const DEADLINE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub report: Move,
    /// The tablet that is to take the old one's place.
    clone: Option<String>,
    since: jiff::Timestamp,
}

impl ShardState<'_, '_> {
    /// The node that a tablet's pod has to start on.
    pub fn destination(&self, tablet: &str) -> Option<&str> {
        let progress = self.stored.moving.as_ref().filter(|progress| progress.clone.as_deref() == Some(tablet))?;
        (!progress.report.phase.is_finished()).then_some(&progress.report.to)
    }
}

/// A warning, if two tablets are on one node although a move could separate them.
pub fn shared_node(shard: &ShardState, pass: &mut Pass) -> Option<Explanation> {
    let placed: Vec<&Tablet> = shard.tablets.iter().filter(|it| it.is_desired() && it.node.is_some()).collect();
    let (first, second) = placed.iter().enumerate().find_map(|(index, tablet)| {
        Some((placed[..index].iter().find(|other| other.node_name() == tablet.node_name())?, tablet))
    })?;
    let pod = second.pod.filter(|_| shard.engine.has(Feature::Replication))?.spec();
    let in_zone = |zone: Option<&str>| placed.iter().filter(|tablet| tablet.zone() == zone).count();
    let is_free = |node: &Node| {
        let keeps_spread = node.zone == second.zone() || in_zone(node.zone) < in_zone(second.zone());
        let is_taken = shard.tablets.iter().any(|tablet| tablet.node_name() == Some(node.object.name()));
        node.is_ready && !node.is_cordoned && !is_taken && keeps_spread && admits(&pod, node)
    };
    let message = format!(
        "{} and {} are on node {}, although another could take one; run kubectl shardwright rebalance --move-replicas",
        first.name,
        second.name,
        second.node_name()?
    );
    pass.all::<Node>().iter().any(is_free).then(|| Reason::SharedNode.because(message))
}

pub fn serve_move<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) {
    let asked = shard.subject.annotation(keys::MOVE);
    shard.stored.moving = match shard.stored.moving.take() {
        Some(progress) if !progress.report.phase.is_finished() => Some(follow_move(shard, pass, progress, asked)),
        Some(progress) if asked.is_none_or(|asked| asked == progress.report.request) => Some(progress),
        _ => asked.map(|asked| begin_move(shard, pass, asked)),
    };
}

fn begin_move<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>, request: &str) -> Progress {
    let mut words = request.split('/').map(String::from);
    let (tablet, to) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let mut report = Move { request: request.into(), tablet, to, phase: Phase::Failed, ..Move::default() };
    let occupied = shard.tablets.iter().any(|other| other.node_name() == Some(&report.to));
    let mut clone = None;
    match shard.tablet(&report.tablet).filter(|old| old.is_desired()).cloned() {
        None => report.message = format!("{} is not a desired tablet of this shard", report.tablet),
        Some(_) if let Some(why) = shard.engine.lacks(Feature::Replication) => report.message = why,
        Some(_) if occupied || report.to.is_empty() => {
            report.message = format!("{:?} is not a node without a tablet of this shard", report.to)
        }
        Some(old) => {
            report.phase = Phase::Running;
            report.from = old.node_name().unwrap_or_default().into();
            members::set_membership(shard, &old.name, Membership::Replaced);
            clone = Some(members::add_tablet(shard, pass, &old.member.pool, old.member.kind));
        }
    }
    Progress { report, clone, since: pass.now }
}

fn follow_move(shard: &mut ShardState, pass: &mut Pass, mut progress: Progress, asked: Option<&str>) -> Progress {
    let membership = shard.tablet(&progress.report.tablet).map(|old| old.member.membership);
    let clone = progress.clone.as_ref().and_then(|name| shard.tablet(name)).cloned();
    let report = &mut progress.report;
    match membership {
        None => report.phase = Phase::Succeeded,
        // The move is being undone, and fails once the clone is gone.
        Some(_) if !report.message.is_empty() => {
            report.phase = if clone.is_some() { Phase::Running } else { Phase::Failed }
        }
        Some(Membership::Leaving) => {}
        Some(_) => {
            let fault = match &clone {
                _ if asked != Some(&report.request) => Some("the request was withdrawn".into()),
                Some(clone) if clone.is_desired() => {
                    let overdue =
                        pass.elapsed(progress.since, DEADLINE).then(|| format!("{} never got in sync", clone.name));
                    clone.failure.clone().map(|failure| failure.message).or(overdue)
                }
                _ => Some("the pool was scaled in".into()),
            };
            if let Some(fault) = fault {
                report.message = format!("undone: {fault}");
                members::set_membership(shard, &report.tablet, Membership::Desired);
                if let Some(clone) = clone.filter(|clone| clone.member.belongs()) {
                    members::set_membership(shard, &clone.name, Membership::Replaced);
                }
            }
        }
    }
    progress
}
