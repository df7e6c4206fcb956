//! The split state machine, on the shard that is split. Its states are [`SplitStage`].

use std::collections::BTreeMap;
use std::time::Duration;

use api::sharding::{lack_of_room, too_many_followers};
use api::{ConditionType, Explanation, Reason, names};
use jiff::Timestamp;
use protocol::{
    Admission, Capability, Lag, Report, ShardRecord, Split, SplitOrder, SplitStage, SplitStep, TargetTablet,
    TransferKind, digest,
};

use crate::observe::{self, ConfigMap, Node, Pod, Shard, View};
use crate::plan::Pass;
use crate::plan::shard::transfer::cut_over::{self, CutOver, Fence};
use crate::plan::shard::{ShardState, record_of};

const PREPARATION: Duration = Duration::from_secs(30);

/// The target tablets' reports.
type Reports = BTreeMap<String, Report>;

/// Returns the split's progress, while one is under way.
pub fn advance_split(shard: &mut ShardState, pass: &mut Pass) -> Option<Explanation> {
    let mut split = take_order(shard)?;
    let reports = observe_targets(shard, pass, &mut split);
    *shard.record.edit().split = Some(split.clone());

    split.stage = match split.stage.clone() {
        SplitStage::Checking | SplitStage::Held(_) => check_data(shard, pass, &split, &reports),
        SplitStage::Copying | SplitStage::CaughtUp => following(shard, &split, &reports),
        SplitStage::Stopping(since) => stopping(shard, pass, since, &split, &reports),
        stage @ (SplitStage::Done | SplitStage::Withdrawn) => stage,
    };
    let progress = describe_split(shard, &split, &reports);
    *shard.record.edit().split = Some(split);
    progress
}

/// The record's split, after any new order from the Cluster.
fn take_order(shard: &ShardState) -> Option<Box<Split>> {
    let known = shard.record.split.clone();
    if shard.record.was_split() {
        return known;
    }
    let is_new = |order: &SplitOrder| known.as_ref().is_none_or(|known| order.serial > known.order.serial);
    let mut split = match Shard::of(shard.subject).split_order().filter(is_new) {
        Some(order) => Box::new(after_order(known.as_deref(), order)),
        None => known?,
    };
    let is_excluded = shard.target.is_some() || shard.admission(TransferKind::Split) == Admission::Refused;
    let has_other_data = shard.record.data_set().as_ref() != Some(&split.order.data_set);
    if split.stage != SplitStage::Done && (is_excluded || has_other_data) {
        split.stage = SplitStage::Withdrawn;
    }
    Some(split)
}

fn observe_targets(shard: &ShardState, pass: &mut Pass, split: &mut Split) -> Reports {
    let mut reports = Reports::new();
    if split.stage == SplitStage::Done {
        return reports;
    }
    split.targets.clear();
    if split.stage == SplitStage::Withdrawn || split.order.step == SplitStep::Check {
        return reports;
    }
    for name_of_child in split.order.children.keys() {
        let Some(child) = record_of(pass, name_of_child) else { continue };
        if child.parent.as_ref().is_none_or(|parent| parent.identity != shard.record.identity) {
            continue;
        }
        let absent = absent_minority(pass, &child);
        for (name, member) in child.tablets {
            let may_lead = member.may_lead() && !absent.contains(&name);
            let identity = child.identity.clone();
            split.targets.insert(
                name,
                TargetTablet { shard: name_of_child.clone(), identity, address: member.address, may_lead },
            );
        }
        reports
            .extend(pass.get::<ConfigMap>(&names::reports(name_of_child)).iter().flat_map(|it| observe::reports(it)));
    }
    reports
}

/// A child's tablets on lost nodes, which the cut-over does not wait for if the others can take writes without them.
fn absent_minority(pass: &mut Pass, child: &ShardRecord) -> Vec<String> {
    let electable = || child.tablets.iter().filter(|(_, member)| member.may_lead()).map(|(name, _)| name);
    let is_absent = |name: &&String| {
        let node = pass.get::<Pod>(name).and_then(|pod| pass.get::<Node>(pod.node?));
        node.is_some_and(|node| !node.is_ready)
    };
    let absent: Vec<String> = electable().filter(is_absent).cloned().collect();
    if 2 * absent.len() < electable().count() { absent } else { Vec::new() }
}

fn check_data(shard: &ShardState, pass: &mut Pass, split: &Split, reports: &Reports) -> SplitStage {
    if let Some(why) = agent_too_old_to_split(shard, reports) {
        return SplitStage::Held(why);
    }
    let maintenance = shard
        .record
        .maintenance()
        .filter(|_| shard.admission(TransferKind::Split) == Admission::Granted)
        .map(|it| digest(&it));
    let report = shard.known_leader().and_then(|leader| leader.status()?.maintenance.as_ref());
    let result =
        report.filter(|report| Some(&report.maintenance) == maintenance.as_ref()).map(|report| report.result.clone());
    let in_data =
        result.clone().and_then(|result| result.map_or_else(Some, |size| lack_of_room(&shard.spec.tablets, size)));
    let blockers = too_many_followers(&shard.spec.tablets, split.order.children.len()).into_iter().chain(in_data);
    if let Some(why) = blockers.reduce(|all, next| format!("{all}.\n{next}")) {
        return SplitStage::Held(why);
    }
    if result.is_none() {
        return SplitStage::Checking;
    }
    let is_free = shard.may_cut_over() && is_cluster_attending(shard, pass);
    match following(shard, split, reports) {
        SplitStage::CaughtUp if split.order.step == SplitStep::CutOver && is_free => SplitStage::Stopping(pass.now),
        stage => stage,
    }
}

/// Whether the Cluster would publish a cut-over. Its spec may have gone wrong since it gave the order.
fn is_cluster_attending(shard: &ShardState, pass: &mut Pass) -> bool {
    let Some(cluster) = shard.cluster().and_then(|cluster| pass.look_up(&cluster)) else { return false };
    let stall = observe::true_condition(cluster, ConditionType::Stalled);
    let is_valid = stall.is_none_or(|stall| stall.explanation().reason != Reason::InvalidSpec);
    let part = names::split(shard.owner.name());
    cluster.observed() && is_valid && observe::components(cluster).iter().any(|other| other.name == part)
}

/// An older agent would approve data that a split damages, so it begins none. A split whose children have older agents
/// too was under way when the operator was upgraded, and goes on.
fn agent_too_old_to_split(shard: &ShardState, targets: &Reports) -> Option<String> {
    let is_under_way = targets.values().any(|it| !it.status.capabilities.contains(&Capability::SplitPreview));
    shard.older_agent(Capability::SplitPreview).filter(|_| !is_under_way).map(|why| why.message)
}

fn following(shard: &ShardState, split: &Split, reports: &Reports) -> SplitStage {
    let is_caught_up =
        has_every_child(split) && candidates(split).all(|(name, _)| is_in_sync(shard, reports.get(name)));
    if is_caught_up { SplitStage::CaughtUp } else { SplitStage::Copying }
}

fn is_in_sync(shard: &ShardState, report: Option<&Report>) -> bool {
    report.is_some_and(|report| report.term == shard.record.term && report.lag == Lag::InSync && !report.terminating)
}

fn stopping(shard: &ShardState, pass: &mut Pass, since: Timestamp, split: &Split, reports: &Reports) -> SplitStage {
    let answer = |name: &String| reports.get(name).filter(|report| report.term == shard.record.term)?.position;
    // `None` sorts first, so the result is `None` until every candidate has answered.
    let successors_position = candidates(split).map(|(name, _)| answer(name)).min().flatten();
    match cut_over::cut_over_state(shard, pass, &Fence { since, preparation: PREPARATION, successors_position }) {
        CutOver::Waiting => SplitStage::Stopping(since),
        CutOver::Complete if has_every_child(split) && is_cluster_attending(shard, pass) => SplitStage::Done,
        CutOver::Complete | CutOver::Aborted => SplitStage::Copying,
    }
}

fn describe_split(shard: &ShardState, split: &Split, reports: &Reports) -> Option<Explanation> {
    Some(match &split.stage {
        SplitStage::Checking if shard.record.trim.is_some() => {
            Reason::Checking.because("waiting until it has deleted the rows of its own siblings")
        }
        SplitStage::Checking => Reason::Checking.because("its leader checks that the data can be split"),
        SplitStage::Held(why) => Reason::SplitHeld.because(why),
        SplitStage::Copying => {
            let behind: Vec<&String> =
                candidates(split).map(|(name, _)| name).filter(|name| !is_in_sync(shard, reports.get(*name))).collect();
            let Some(first) = behind.first() else {
                return Some(Reason::Copying.because("creating the new shards"));
            };
            let doing = reports.get(*first).map_or("starting", |it| it.activity.as_deref().unwrap_or("catching up"));
            let all = candidates(split).count();
            Reason::Copying
                .because(format!("{} of {all} new tablets have caught up; {first} is {doing}", all - behind.len()))
        }
        SplitStage::CaughtUp => Reason::CaughtUp.because("every new tablet has caught up"),
        SplitStage::Stopping(_) => {
            Reason::CuttingOver.because("writes pause until the new shards have the last of them")
        }
        SplitStage::Done => Reason::CutOver.because("the new shards have taken over"),
        SplitStage::Withdrawn => return None,
    })
}

/// The target tablets that may come to lead.
fn candidates(split: &Split) -> impl Iterator<Item = (&String, &TargetTablet)> {
    split.targets.iter().filter(|(_, target)| target.may_lead)
}

fn has_every_child(split: &Split) -> bool {
    split.order.children.keys().all(|child| candidates(split).any(|(_, target)| target.shard == *child))
}

fn after_order(known: Option<&Split>, order: SplitOrder) -> Split {
    let passed = known.filter(|known| {
        let has_passed = matches!(known.stage, SplitStage::Copying | SplitStage::CaughtUp | SplitStage::Stopping(_));
        has_passed && known.order.sharding == order.sharding && known.order.children == order.children
    });
    let stage = match order.step {
        SplitStep::Follow if passed.is_some() => SplitStage::Copying,
        // The data may have changed during the copy, so it is checked again before the cut-over.
        SplitStep::Check | SplitStep::Follow | SplitStep::CutOver => SplitStage::Checking,
        // The Cluster orders this only after `Done`, so the shard's record must have been lost.
        SplitStep::Retire => SplitStage::Done,
        SplitStep::Withdraw => SplitStage::Withdrawn,
    };
    Split { stage, checked_for: order.serial, order, targets: BTreeMap::new() }
}
