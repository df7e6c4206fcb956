//! A shard without data: one tablet creates, restores, copies or opens the first data, and the others clone it.

use protocol::Capability;

use crate::plan::Pass;
use crate::plan::shard::ShardState;
use crate::plan::shard::leadership::{self, NewData};
use crate::plan::shard::tablets::Tablet;
use crate::plan::shard::transfer::origin;

/// Whether every copy of the data is gone and the shard may begin again. Ephemeral data is expected to vanish; empty
/// volumes may yet be restored, so for them it takes a backup or `force-leader`.
fn has_lost_everything(shard: &ShardState) -> bool {
    let consented = shard.spec.tablets.storage.ephemeral || shard.forced().is_some() || shard.recovers_by_itself();
    let settled = shard.is_consensus() || shard.record.leader().is_none();
    let is_empty = |tablet: &Tablet| {
        tablet
            .report
            .as_ref()
            .is_some_and(|report| report.empty && (shard.is_consensus() || report.term == shard.record.term))
    };
    // A voter that may not lead still has every write, and carries a consensus engine on.
    let written_off = |tablet: &Tablet| tablet.report.is_none() && shard.forced().is_some();
    let counts = |tablet: &&Tablet| {
        tablet.member.may_lead() || (shard.is_consensus() && tablet.member.belongs() && !written_off(tablet))
    };
    consented && settled && !shard.record.is_bootstrapping() && shard.tablets.iter().filter(counts).all(is_empty)
}

pub fn begin_again_if_all_is_lost(shard: &mut ShardState) {
    if has_lost_everything(shard) && !shard.record.was_split() {
        shard.record.begin(NewData::Lost { is_consensus: shard.is_consensus() }, shard.now);
        shard.stored.written = None;
    }
}

/// The first tablet to report becomes the bootstrap member, so one that cannot be scheduled holds nobody up. If its
/// node dies, another takes over. An older agent would make empty data where it should restore.
fn bootstrap_member(shard: &ShardState, chosen: Option<String>) -> Option<String> {
    let is_able = |name: &String| {
        shard.tablet(name).is_some_and(|tablet| {
            let is_staying = tablet.report.as_ref().is_some_and(|report| !report.terminating);
            is_staying && tablet.member.may_lead() && tablet.lost_node().is_none() && tablet.can(Capability::BASELINE)
        })
    };
    match shard.record.adopted() {
        Some(adopted) => Some(adopted.to_owned()),
        None => chosen.filter(is_able).or_else(|| shard.record.tablets.keys().find(|name| is_able(name)).cloned()),
    }
}

pub fn advance_bootstrap(shard: &mut ShardState, pass: &mut Pass, chosen: Option<String>) {
    let chosen = bootstrap_member(shard, chosen);
    shard.record.bootstrap_by(chosen.clone());
    let has_data = |name: &String| shard.tablet(name).and_then(|it| it.report.as_ref()?.position).is_some();
    let Some(member) = chosen.filter(has_data) else { return };
    if shard.record.standby.is_some() && !shard.has_restored(&member) {
        shard.record.follow_server(shard.record.term.max(shard.highest_reported_term()) + 1);
    } else if !shard.is_scratch() {
        *shard.record.edit().standby = None;
        origin::take_up_data_of(shard, pass, &member);
        leadership::promote_first(shard, &member);
    }
}
