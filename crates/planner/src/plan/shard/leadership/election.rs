//! Chooses among the tablets that the [`Ballot`] finds safe, and promotes one.

use std::cmp::Reverse;

use jiff::{SignedDuration, Timestamp};
use protocol::{Fork, Leadership, Position, Quorum};

use super::ballot::{Ballot, FenceReply};
use crate::plan::Pass;
use crate::plan::shard::ShardState;
use crate::plan::shard::leadership::{failover, quorum, spend_override};
use crate::plan::shard::tablets::Tablet;

/// After this long, a planned handover that the old leader has not completed counts as a failure.
const HANDOVER_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

impl ShardState<'_, '_> {
    fn ballot<'s>(&'s self, previous: Option<&'s str>, lossless: bool) -> Ballot<'s> {
        let answers = self.reports().filter(|(_, report)| report.term == self.record.term);
        let answers = answers.filter_map(|(tablet, report)| {
            Some((tablet.name.as_str(), FenceReply { position: report.position?, waited: report.waited }))
        });
        Ballot { quorums: &self.record.quorums, answers: answers.collect(), previous, lossless }
    }

    /// A position that covers every acknowledged write, once no leader can add another.
    pub fn last_write(&self, previous: Option<&str>) -> Option<Position> {
        let ballot = self.ballot(previous, true);
        let safe = ballot.answers.iter().filter(|(name, answer)| answer.position.exact && ballot.is_safe(name));
        safe.map(|(_, answer)| answer.position).min()
    }

    /// How well a tablet suits leadership, its data aside; greater is better.
    pub fn fitness(&self, tablet: &Tablet) -> impl Ord + use<> {
        let preferred =
            self.spec.tablets.preferred_leader_zones.iter().any(|zone| Some(zone.as_str()) == tablet.zone());
        (!tablet.is_draining(), !tablet.is_cordoned(), !self.needs_new_pod(tablet), preferred)
    }
}

/// Starts a new term if a tablet has seen a later one than the record, as after a rebuild. Returns whether it did.
pub fn outbid_reported_terms(
    shard: &mut ShardState,
    pass: &mut Pass,
    previous: Option<&str>,
    planned: Option<Timestamp>,
) -> bool {
    if let Some(since) = planned {
        pass.wake_at(since + HANDOVER_TIMEOUT);
    }
    let is_behind = shard.highest_reported_term() > shard.record.term
        || (previous.is_none()
            && shard.reports().any(|(_, report)| report.term_history.last_term() >= shard.record.term));
    if is_behind {
        failover::fence(shard, previous.map(Into::into), "a tablet has seen a later term than the record".into());
    }
    is_behind
}

/// Returns what the election waits for. `preferred` is a Switchover's candidate.
pub fn elect(
    shard: &mut ShardState,
    previous: Option<&str>,
    planned: Option<Timestamp>,
    preferred: Option<String>,
) -> Option<String> {
    let lossless = planned.is_some_and(|since| shard.now.duration_since(since) < HANDOVER_TIMEOUT);
    let ballot = shard.ballot(previous, lossless);
    match choose(shard, &ballot, preferred.as_deref()) {
        Ok(leader) => promote(shard, &leader),
        Err(obstacle) => {
            let forced = shard
                .forced()
                .filter(|tablet| ballot.answers.get(tablet.name.as_str()).is_some_and(|answer| answer.waited));
            let Some(leader) = forced.map(|tablet| tablet.name.clone()) else { return Some(obstacle) };
            // What the old quorums guarded is given up. Followers count again as they catch up.
            let epoch = shard.record.quorums.last().map_or(0, |last| last.epoch);
            shard.record.0.quorums = vec![Quorum { epoch, ..Quorum::default() }];
            promote(shard, &leader);
            shard.record.0.quorums.remove(0);
        }
    }
    None
}

fn choose(shard: &ShardState, ballot: &Ballot, preferred: Option<&str>) -> Result<String, String> {
    let restricted = !shard.record.failover.enabled && preferred.is_none() && ballot.previous.is_some();
    let answer = |tablet: &Tablet| ballot.answers.get(tablet.name.as_str()).copied();
    let able = shard.reports().filter(|(tablet, report)| {
        tablet.member.may_lead() && !report.terminating && (!restricted || ballot.previous == Some(&tablet.name))
    });
    let safe = able.map(|(tablet, _)| tablet).filter(|tablet| ballot.is_safe(&tablet.name));
    // A tablet whose disk is full would only crash and cause another election.
    let (safe, faulty): (Vec<&Tablet>, Vec<&Tablet>) = safe.partition(|tablet| tablet.fault().is_none());
    if safe.is_empty()
        && let Some((tablet, fault)) = faulty.iter().find_map(|tablet| Some((tablet, tablet.fault()?)))
    {
        return Err(format!("{} cannot lead: {}", tablet.name, fault.message));
    }
    let sync = shard.record.quorums.iter().all(|quorum| quorum.sync);
    let best = safe.into_iter().max_by_key(|tablet| {
        let is_preferred = preferred == Some(&tablet.name);
        // Without synchronous commits, any write that a lesser position lacks may have been acknowledged.
        (
            is_preferred && sync,
            answer(tablet).map(|answer| answer.position),
            is_preferred,
            shard.fitness(tablet),
            Reverse(&tablet.name),
        )
    });
    let Some(best) = best else {
        return Err(match ballot.previous {
            Some(previous) if restricted => format!("failover is turned off; waiting for {previous}"),
            _ => ballot.obstacle(),
        });
    };
    let patient = !ballot.answers.values().any(|answer| answer.waited);
    match preferred {
        Some(preferred) if patient && !ballot.answers.contains_key(preferred) => {
            Err(format!("waiting for {preferred} to answer"))
        }
        Some(preferred) if patient && preferred != best.name && ballot.answers.len() < shard.tablets.len() => {
            Err(format!("waiting for the answers that let {preferred} lead"))
        }
        _ => Ok(best.name.clone()),
    }
}

fn promote(shard: &mut ShardState, leader: &str) {
    let Some(report) = shard.tablet(leader).and_then(|tablet| tablet.report.clone()) else { return };
    spend_override(shard);
    let offset = report.position.map_or(0, |position| position.offset);
    shard.record.0.term_history =
        report.term_history.extended(Fork { term: shard.record.term, leader: leader.into(), offset });
    shard.record.0.leadership = Leadership::Led { leader: leader.into(), incarnation: report.incarnation };
    if !shard.is_consensus() {
        quorum::add_quorum(shard, shard.wanted_quorum(leader));
    }
}

/// Promotes the bootstrap member.
pub fn promote_first(shard: &mut ShardState, leader: &str) {
    shard.record.0.term = shard.record.term.max(shard.highest_reported_term()) + u64::from(!shard.is_consensus());
    promote(shard, leader);
}
