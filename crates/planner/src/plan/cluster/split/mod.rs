//! The split state machine, on the Cluster: which shards are split, and how far each may go.
//!
//! The parent's record decides the cut-over; see [`protocol::split`]. Until it has, the children are in no range of
//! the group, so that no job, backup or shard map knows of them.

mod objects;
mod ranges;

use std::time::Duration;

use api::cluster::{UpdatePhase, UpdateStatus};
use api::parts::Policy;
use api::sharding::name_in_use;
use api::{Component, ConditionType, Explanation, Kind, Reason, State, names};
use protocol::{SplitOrder, SplitStage, SplitStep};

pub use self::objects::discard_shard;
pub use self::ranges::take_in_cut_overs;
use super::ClusterState;
use super::approval::window_opens_at;
use super::record::Split;
use crate::observe;
use crate::plan::Pass;
use crate::plan::shard::record_of;

/// The parent serves for this long between two attempts to cut over.
const RETRY_AFTER: Duration = Duration::from_secs(10);

enum SplitState {
    /// The next order is due.
    Order(SplitStep),
    /// The parent, the children or the rest of the Cluster are at work.
    Waiting(Explanation),
    /// It goes no further until somebody acts.
    Stuck(Explanation),
    AwaitingApproval,
    /// The cut-over was aborted, and the parent still serves.
    CutOverFailed,
    /// The parent will not cut over, so the children can go.
    Withdrawn,
    /// The children serve, so the parent can go.
    CutOver,
}

fn split_state(cluster: &ClusterState, pass: &mut Pass, parent: &str, split: &Split) -> SplitState {
    use SplitState::*;
    let order = &split.order;
    let taken = record_of(pass, parent).and_then(|record| record.split);
    let stage = taken.filter(|taken| taken.order.serial >= order.serial).map(|taken| taken.stage);
    match (order.step, stage) {
        (SplitStep::Retire, _) => CutOver,
        (SplitStep::Withdraw, Some(SplitStage::Withdrawn)) => Withdrawn,
        (SplitStep::Withdraw, _) => Waiting(Reason::Withdrawing.because("calling the split off")),
        (_, Some(SplitStage::Withdrawn)) => Order(SplitStep::Withdraw),
        _ if !cluster.is_wanted(split) => Order(SplitStep::Withdraw),
        (step, _) if cluster.spec.sharding(&split.group) != Some(&order.sharding) => {
            Order(if step == SplitStep::Check { SplitStep::Check } else { SplitStep::Follow })
        }
        (SplitStep::CutOver, Some(SplitStage::Held(_) | SplitStage::Copying | SplitStage::CaughtUp)) => CutOverFailed,
        (_, Some(SplitStage::Held(why))) => Stuck(Reason::SplitHeld.because(why)),
        (SplitStep::Check, Some(SplitStage::Copying)) => state_before_copying(cluster, pass, split),
        (SplitStep::Follow, Some(SplitStage::CaughtUp)) => state_before_cut_over(cluster, pass, split),
        _ => failure_of_child(cluster, order).map_or_else(|| Waiting(progress_of(cluster, parent)), Stuck),
    }
}

fn state_before_copying(cluster: &ClusterState, pass: &mut Pass, split: &Split) -> SplitState {
    for (child, range) in &split.order.children {
        let record = names::record(Kind::Shard.name(), child);
        if pass.exists(Kind::Shard, child) || pass.exists(Kind::ConfigMap, &record) {
            return SplitState::Stuck(Reason::SplitHeld.because(name_in_use(child, range)));
        }
    }
    // A child's tablets are not updated while they follow the parent, so a pending update goes first.
    if cluster.is_changed(&split.group) && cluster.is_in_scope(&split.group) {
        return SplitState::Waiting(Reason::Queued.because(format!("waiting for the update of {}", split.group)));
    }
    SplitState::Order(SplitStep::Follow)
}

fn state_before_cut_over(cluster: &ClusterState, pass: &mut Pass, split: &Split) -> SplitState {
    let wait = |what: &str| SplitState::Waiting(Reason::CaughtUp.because(format!("the cut-over waits {what}")));
    let job = cluster.running_job();
    if cluster.record.update.is_some() {
        wait("for the update to end")
    } else if cluster.record.restore.is_some() {
        wait("for the Restore to end")
    } else if let Some(job) = job {
        wait(&format!("for job {job} to end"))
    } else if cluster.spec.update.policy == Policy::Manual && !cluster.is_approved_by_name() {
        SplitState::AwaitingApproval
    } else if let Some(time) = window_opens_at(cluster, pass) {
        let message = format!("the cut-over waits until update.window opens, at {time}");
        SplitState::Waiting(Reason::WaitingForWindow.because(message))
    } else if split.failed_at.is_some_and(|at| !pass.elapsed(at, RETRY_AFTER)) {
        wait("a moment, since the last attempt came to nothing")
    } else {
        SplitState::Order(SplitStep::CutOver)
    }
}

fn progress_of(cluster: &ClusterState, parent: &str) -> Explanation {
    let condition = cluster.shards.owned_named(parent).and_then(|shard| shard.condition(ConditionType::Splitting));
    condition.map_or_else(|| Reason::Checking.because("about to begin"), observe::Condition::explanation)
}

fn failure_of_child(cluster: &ClusterState, order: &SplitOrder) -> Option<Explanation> {
    let mut children = order.children.keys().filter_map(|name| cluster.shards.owned_named(name));
    children.find_map(|it| Some(observe::true_condition(it, ConditionType::Stalled)?.explanation().about(it.name())))
}

/// Adds a component for each split. Returns what to say of the update, if a cut-over waits for approval.
pub fn advance_splits(cluster: &mut ClusterState, pass: &mut Pass) -> Option<UpdateStatus> {
    let queued = begin_splits(cluster, pass);
    let mut unapproved = None;
    for (parent, mut split) in active_splits(cluster) {
        let mut state = State::Pending;
        let why = match split_state(cluster, pass, &parent, &split) {
            SplitState::Order(step) => Some(give_order(cluster, &parent, &mut split, step)),
            SplitState::Waiting(why) => Some(why),
            SplitState::Stuck(why) => {
                state = State::Failed;
                Some(why)
            }
            SplitState::AwaitingApproval => {
                let how = format!("to go ahead, set spec.update.approvedRevision to {}", cluster.approval().revision);
                let message = format!("{parent} is ready to cut over; {how}");
                let parts = vec![split.group.clone()];
                unapproved = Some(UpdateStatus {
                    phase: UpdatePhase::Held,
                    parts,
                    message: message.clone(),
                    awaits_approval: true,
                });
                Some(Reason::UpdateHeld.because(message))
            }
            SplitState::CutOverFailed => {
                split.failed_at = Some(pass.now);
                Some(give_order(cluster, &parent, &mut split, SplitStep::Follow))
            }
            SplitState::Withdrawn => objects::remove_children(cluster, pass, &parent, &split),
            SplitState::CutOver => objects::remove_parent(cluster, pass, &parent, &split),
        };
        let Some(why) = why else {
            cluster.record.splits.remove(&parent);
            continue;
        };
        if matches!(split.order.step, SplitStep::Follow | SplitStep::CutOver) {
            objects::ensure_children(cluster, pass, &parent, &split);
        }
        cluster.components.push(Component::explained(&names::split(&parent), state, why).healthy(true));
        cluster.record.splits.insert(parent, split);
    }
    if let Some(parent) = queued {
        let name = names::split(&parent);
        cluster.components.push(Component::of(&name, State::Pending, Reason::Queued, "waiting its turn").healthy(true));
    }
    unapproved
}

/// The shards of a group that has left the spec stay as they are, and their split goes on if it comes back.
fn active_splits(cluster: &ClusterState) -> Vec<(String, Split)> {
    let active = cluster.record.splits.iter().filter(|(_, split)| cluster.is_started(&split.group));
    active.map(|(parent, split)| (parent.clone(), split.clone())).collect()
}

fn give_order(cluster: &ClusterState, parent: &str, split: &mut Split, step: SplitStep) -> Explanation {
    split.order.serial += 1;
    split.order.step = step;
    if let Some(sharding) = cluster.spec.sharding(&split.group) {
        split.order.sharding = sharding.clone();
    }
    progress_of(cluster, parent)
}

/// Records the splits that may begin. Returns the first shard that has to wait.
fn begin_splits(cluster: &mut ClusterState, pass: &mut Pass) -> Option<String> {
    let mut queued = None;
    for (group, range, children) in cluster.wanted_splits() {
        let parent = cluster.shard_name(group, &range);
        if cluster.record.splits.contains_key(&parent) || cluster.refused_ranges.contains_key(group) {
            continue;
        }
        // Wait for any update: a major upgrade would call the split off again.
        let is_settled = cluster.is_started(group) && cluster.record.update.is_none();
        let has_room = active_splits(cluster).len() < cluster.spec.update.max_shards() && is_settled;
        let record = if has_room { record_of(pass, &parent) } else { None };
        let (Some(data_set), Some(sharding)) =
            (record.as_ref().and_then(|it| it.data_set()), cluster.spec.sharding(group))
        else {
            queued.get_or_insert(parent);
            continue;
        };
        let order = SplitOrder {
            serial: record.and_then(|record| record.split).map_or(0, |last| last.order.serial) + 1,
            step: SplitStep::Check,
            data_set,
            sharding: sharding.clone(),
            range,
            children: children.into_iter().map(|child| (cluster.shard_name(group, &child), child)).collect(),
        };
        cluster.record.splits.insert(parent, Split { group: group.into(), order, failed_at: None });
    }
    queued
}
