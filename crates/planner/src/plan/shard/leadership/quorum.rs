//! Which followers a leader's commits wait for.

use api::tablets::Durability;
use protocol::{Lag, Quorum};

use crate::plan::shard::ShardState;
use crate::plan::shard::tablets::Tablet;

impl ShardState<'_, '_> {
    /// The quorum for `leader`: the tablets of the last quorum, and the followers that have caught up since.
    pub fn wanted_quorum(&self, leader: &str) -> Quorum {
        let last = self.record.quorums.last();
        let counted =
            |name: &String| last.is_some_and(|last| last.members.contains(name) || last.leader.as_ref() == Some(name));
        let caught_up = |tablet: &Tablet| {
            tablet.report.as_ref().is_some_and(|report| report.lag == Lag::InSync && report.term == self.record.term)
        };
        let members = self.tablets.iter().filter(|tablet| {
            tablet.name != leader && tablet.member.may_lead() && (counted(&tablet.name) || caught_up(tablet))
        });
        let members: Vec<String> = members.map(|tablet| tablet.name.clone()).collect();
        Quorum {
            epoch: last.map_or(0, |last| last.epoch),
            leader: Some(leader.into()),
            // With the leader, a majority. An engine that waits for fewer needs more answers in an election.
            acks: members.len().div_ceil(2).min(self.engine.max_acknowledgements.unwrap_or(usize::MAX)),
            members,
            sync: self.spec.tablets.durability(self.engine) == Durability::Sync,
        }
    }
}

pub fn add_quorum(shard: &mut ShardState, quorum: Quorum) {
    shard.record.0.quorums.retain(|old| Quorum { epoch: quorum.epoch, ..old.clone() } != quorum);
    shard.record.0.quorums.push(Quorum { epoch: quorum.epoch + 1, ..quorum });
}

/// A new quorum enters the record before the engine, and an old one leaves only when the leader says that the new
/// one holds all that the old one guarded.
pub fn adjust_quorum(shard: &mut ShardState, leader: &str) {
    let Some(confirmed) = shard.known_leader().and_then(|leader| leader.report.as_ref()).map(|report| report.quorum)
    else {
        return;
    };
    if shard.record.quorums.iter().any(|quorum| quorum.epoch == confirmed) {
        shard.record.0.quorums.retain(|quorum| quorum.epoch >= confirmed);
    }
    let wanted = shard.wanted_quorum(leader);
    if shard.record.quorums.last() != Some(&wanted) {
        add_quorum(shard, wanted);
    }
}
