//! A consensus engine elects its own leader. Once half its voters have lost their data it never can again, and
//! `force-leader` rebuilds it from one survivor.

use protocol::{Capability, Cause, Fork, Leadership, Role, TermHistory};

use super::NewData;
use crate::plan::shard::ShardState;
use crate::plan::shard::leadership::spend_override;
use crate::plan::shard::tablets::Tablet;

impl Tablet<'_> {
    fn is_empty(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.empty)
    }

    fn has_lost_its_vote(&self) -> bool {
        self.is_empty() || self.fault().is_some_and(|fault| fault.cause == Cause::CopiedData)
    }
}

impl<'w> ShardState<'_, 'w> {
    /// The voters that can never vote again, if they leave no majority.
    pub fn lost_majority(&self) -> Option<Vec<&str>> {
        if !self.is_consensus()
            || self.record.is_bootstrapping()
            || self.known_leader().is_some()
            || self.rebuilding().is_some()
        {
            return None;
        }
        let voters = || self.tablets.iter().filter(|tablet| tablet.member.belongs());
        let lost: Vec<&str> =
            voters().filter(|tablet| tablet.has_lost_its_vote()).map(|tablet| tablet.name.as_str()).collect();
        (!lost.is_empty() && 2 * lost.len() >= voters().count()).then_some(lost)
    }

    pub fn survivors(&self) -> impl Iterator<Item = &Tablet<'w>> {
        self.tablets.iter().filter(|tablet| tablet.report.is_some() && !tablet.is_empty())
    }

    /// The tablet that the engine is being rebuilt from.
    pub fn rebuilding(&self) -> Option<&str> {
        let Leadership::Electing { previous: Some(previous), .. } = &self.record.leadership else { return None };
        self.record
            .source
            .as_ref()
            .filter(|source| self.is_consensus() && source.tablet == *previous)
            .map(|_| previous.as_str())
    }

    /// Why the engine cannot be rebuilt from a tablet, if it cannot.
    pub fn obstacle_to_rebuilding(&self, tablet: &Tablet) -> Option<String> {
        if self.lost_majority().is_none() && self.rebuilding().is_none() {
            return Some("most voters may still have their data, so the engine elects by itself; delete the claims and pods of those that are lost".into());
        }
        if !self.survivors().any(|survivor| survivor.name == tablet.name) {
            return Some(format!("{} has no data, or does not report", tablet.name));
        }
        self.older_agent(Capability::BASELINE).map(|why| why.message)
    }
}

pub fn follow_engine(shard: &mut ShardState) -> Option<String> {
    let lowest = true_term(shard).unwrap_or(shard.record.term);
    let claims = shard.reports().filter(|(_, report)| report.role == Role::Leader && report.term >= lowest);
    let (tablet, report) = claims.max_by_key(|(_, report)| report.term)?;
    let (leadership, term) =
        (Leadership::Led { leader: tablet.name.clone(), incarnation: report.incarnation.clone() }, report.term);
    if shard.record.term_history.is_empty() {
        shard.record.0.term_history = TermHistory(vec![Fork { term, leader: tablet.name.clone(), offset: 0 }]);
    }
    (shard.record.0.leadership, shard.record.0.term) = (leadership, term);
    shard.record.0.quorums.clear();
    None
}

/// Terms never fall. So if every tablet, the leader too, reports an earlier term, the record's came from a bad report.
fn true_term(shard: &ShardState) -> Option<u64> {
    let term = shard.tablet(shard.record.leader()?)?.report.as_ref()?.term;
    let all_agree = shard.tablets.iter().all(|tablet| tablet.report.as_ref().is_some_and(|report| report.term == term));
    (all_agree && (1..shard.record.term).contains(&term)).then_some(term)
}

pub fn rebuild_if_forced(shard: &mut ShardState) {
    let Some(tablet) = shard.forced().filter(|tablet| shard.obstacle_to_rebuilding(tablet).is_none()) else { return };
    rebuild_from(shard, tablet.name.clone());
}

pub fn rebuild_from(shard: &mut ShardState, name: String) {
    shard.record.begin(NewData::Survivor(name), shard.now);
    spend_override(shard);
}
