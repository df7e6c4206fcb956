//! Moments between transfers that are too brief for random schedules to meet.

use api::{Kind, keys};
use protocol::{ShardRecord, UpgradeStage};
use serde_json::json;

use super::group::{Group, PARENT};
use super::transfers::{BACKED_UP, Operation};

/// Three synchronous tablets with a backup, once `operation` has brought some shard's record to `is_there`.
fn amid(operation: Operation, is_there: impl Fn(&ShardRecord) -> bool) -> Group {
    let mut group = BACKED_UP[0].clone();
    group.ask_for(operation, "request-0");
    group.run_until(|group| group.sim.others.values().any(&is_there));
    group
}

#[test]
fn no_cut_over_goes_ahead_without_the_leaders_last_write() {
    for operation in [Operation::Split, Operation::Upgrade] {
        let mut group = amid(operation, ShardRecord::is_stopping_for_cut_over);
        let record = group.sim.others[PARENT].clone();
        group.run_until(|group| !group.sim.engine_runs(record.leader().unwrap()));
        // The write was acknowledged while the leader shut down, after the successors had shown that they keep up.
        for successor in record.successors() {
            group.sim.volume(successor).log.as_mut().unwrap().pop();
            group.sim.starved.insert(successor.clone());
        }
        group.pass(10);
        group.settle();
        group.assert_done(&[operation]);
    }
}

#[test]
fn a_restore_of_a_parent_that_has_just_been_split_is_refused() {
    let mut group = amid(Operation::Split, ShardRecord::was_split);
    group.ask_for(Operation::RestoreShard, "request-1");
    group.settle();
    let message = group.sim.control.store.get(Kind::Restore, "request-1").unwrap().at("/status/message").to_string();
    assert!(message.contains("has been split"), "guarantee 11: a split shard's Restore ends with {message}");
}

#[test]
fn an_upgrade_waits_for_a_trim_however_long_that_takes() {
    let mut group = amid(Operation::Split, ShardRecord::was_split);
    group.are_trims_stalled = true;
    group.ask_for(Operation::Upgrade, "request-1");
    group.pass(60);
    group.are_trims_stalled = false;
    group.settle();
    group.assert_done(&[Operation::Split, Operation::Upgrade]);
}

#[test]
fn a_late_order_to_split_is_refused_until_an_upgraded_shard_has_all_its_tablets() {
    let splitting = amid(Operation::Split, |record| record.split_stage().is_some());
    let order = splitting.sim.control.store.get(Kind::Shard, PARENT).unwrap().annotation(keys::SPLIT);
    let is_recloning = |it: &ShardRecord| it.upgrade_stage() == Some(&UpgradeStage::Recloning) && it.leader().is_some();
    let mut group = amid(Operation::Upgrade, is_recloning);
    let control = &mut group.sim.control;
    control.store.patch(Kind::Shard.key(PARENT), &json!({"metadata": {"annotations": {keys::SPLIT: order.unwrap()}}}));
    // The Shard's planner sees the order before the Cluster's takes it back.
    let (execution, _) = control.begin(&Kind::Shard.key(PARENT));
    control.run(execution, usize::MAX, &mut |_, _| ());
    group.read_records();
    group.ask_for(Operation::Split, "request-1");
    group.settle();
    group.assert_done(&[Operation::Upgrade, Operation::Split]);
}
