//! Suspect, fence, promote: the operator's half of leadership. A consensus engine is only followed.

use std::{cmp::Reverse, time::Duration};

use api::{keys, shard::Failure, status::Component, tablets::Durability};
use protocol::{
    leadership::{Fork, Leadership, Position, Quorum, TermHistory},
    report::{Lag, Report, Role},
    values,
};

use super::{
    Planner,
    election::{Answer, Ballot},
    tablets::Tablet,
};

/// After this long, a planned handover that the old leader has not seen through counts as a failure.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(60);

impl<'w> Planner<'_, 'w> {
    pub(super) fn lead(&mut self) -> Component {
        self.note_override();
        self.follow_parent();
        if self.has_lost_everything() && !self.record.was_split() {
            self.begin_again_empty();
        }
        self.splitting = self.advance_split();
        self.advance_upgrade();
        self.order_import();
        if self.is_consensus() {
            self.rebuild_if_forced();
        }
        if self.record.follows_server() {
            self.follow_server();
        }
        let obstacle = match self.record.leadership.clone() {
            _ if self.record.follows_server() => None,
            _ if self.record.parent.is_some() || self.record.was_split() => None,
            Leadership::Electing { .. } if self.record.is_cutting_over() => None,
            Leadership::Founding { founder } => self.bootstrap(founder),
            _ if self.is_consensus() => self.follow_engine(),
            Leadership::Led { leader, incarnation } => self.watch(&leader, &incarnation),
            Leadership::Electing { previous, planned, .. } => {
                let lossless = planned.is_some_and(|since| !self.pass.elapsed(since, HANDOVER_PATIENCE));
                self.elect(previous.as_deref(), lossless)
            }
        };
        if let Some(leader) =
            self.record.leader().filter(|leader| self.stored.leader.as_ref().is_none_or(|(known, _)| known != leader))
        {
            self.stored.leader = Some((leader.into(), self.pass.now));
        }
        if self.stored.written != Some(true)
            && let Some(leader) = self.known_leader()
        {
            self.stored.written = leader.vitals().and_then(|vitals| vitals.written);
        }
        self.note_version();
        self.time_failover();
        self.assess_health();
        self.describe_leadership(obstacle)
    }

    fn begin_again_empty(&mut self) {
        self.record.leadership = Leadership::default();
        self.record.lineage = TermHistory::default();
        self.record.quorums.clear();
        self.record.source = None;
        self.record.refounded += 1;
        self.stored.written = None;
        if self.is_consensus() {
            // The engine's terms begin anew.
            self.record.term = 0;
        }
    }

    fn time_failover(&mut self) {
        let (led, now) = (self.known_leader().is_some(), self.pass.now);
        if let Some(failure) = self.stored.failover.as_mut().filter(|failure| led && failure.duration.is_none()) {
            let began = failure.at.parse().unwrap_or(now);
            failure.duration = Some(values::Duration(now.duration_since(began).unsigned_abs()));
        }
    }

    pub(super) fn reports(&self) -> impl Iterator<Item = (&Tablet<'w>, &Report)> {
        self.tablets.iter().filter_map(|tablet| Some((tablet, tablet.report.as_ref()?)))
    }

    pub(super) fn highest_reported_term(&self) -> u64 {
        self.reports().map(|(_, report)| report.term).max().unwrap_or(0)
    }

    /// Binds the `force-leader` annotation to the term in which it first appears.
    fn note_override(&mut self) {
        let named = self.subject.annotation(keys::FORCE_LEADER);
        if self.stored.forced.as_ref().map(|(tablet, _)| tablet.as_str()) != named {
            self.stored.forced = named.map(|tablet| (tablet.into(), self.record.term));
        }
    }

    pub(super) fn spend_override(&mut self) {
        if let Some((_, good_for)) = &mut self.stored.forced {
            *good_for = u64::MAX;
        }
    }

    pub(super) fn forced(&self) -> Option<&Tablet<'w>> {
        let (name, _) = self.stored.forced.as_ref().filter(|(_, term)| *term == self.record.term)?;
        self.tablet(name).filter(|tablet| tablet.member.may_lead())
    }

    /// Whether every copy of the data is gone and the shard may begin again. Ephemeral data is expected to vanish; empty
    /// volumes may yet be restored, so for them it takes a backup or `force-leader`.
    fn has_lost_everything(&self) -> bool {
        let consented = self.spec.tablets.storage.ephemeral || self.forced().is_some() || self.recovers_by_itself();
        let settled = self.is_consensus() || self.record.leader().is_none();
        let is_empty = |tablet: &Tablet| {
            tablet
                .report
                .as_ref()
                .is_some_and(|report| report.empty && (self.is_consensus() || report.term == self.record.term))
        };
        // A voter that may not lead still has every write, and carries a consensus engine on.
        let written_off = |tablet: &Tablet| tablet.report.is_none() && self.forced().is_some();
        let counts = |tablet: &&Tablet| {
            tablet.member.may_lead() || (self.is_consensus() && tablet.member.belongs() && !written_off(tablet))
        };
        consented && settled && !self.record.is_bootstrapping() && self.tablets.iter().filter(counts).all(is_empty)
    }

    /// The first tablet to report becomes the bootstrap member, so one that cannot be scheduled holds nobody up. If its
    /// node dies, another takes over.
    fn bootstrap(&mut self, chosen: Option<String>) -> Option<String> {
        let report = |name: &String| self.tablet(name).and_then(|tablet| tablet.report.as_ref());
        let is_able = |name: &String| {
            self.tablet(name).is_some_and(|tablet| {
                tablet.member.may_lead() && tablet.lost_node().is_none() && self.may_bootstrap(tablet)
            }) && report(name).is_some_and(|report| !report.terminating)
        };
        let chosen = match self.record.adopted() {
            Some(adopted) => Some(adopted.to_owned()),
            None => chosen.filter(is_able).or_else(|| self.record.tablets.keys().find(|name| is_able(name)).cloned()),
        };
        let has_data = chosen.as_ref().and_then(report).is_some_and(|report| report.position.is_some());
        match chosen {
            Some(member) if has_data && self.record.standby.is_some() && !self.has_restored(&member) => {
                self.record.leadership = Leadership::Founding { founder: Some(member) };
                self.begin_following_server();
            }
            Some(member) if has_data && !self.is_scratch() => {
                self.record.standby = None;
                self.take_up_data_of(&member);
                self.record.term = self.record.term.max(self.highest_reported_term()) + u64::from(!self.is_consensus());
                self.promote(&member);
            }
            founder => self.record.leadership = Leadership::Founding { founder },
        }
        None
    }

    fn follow_engine(&mut self) -> Option<String> {
        let lowest = self.true_term().unwrap_or(self.record.term);
        let claims = self.reports().filter(|(_, report)| report.role == Role::Leader && report.term >= lowest);
        let (tablet, report) = claims.max_by_key(|(_, report)| report.term)?;
        let (leadership, term) =
            (Leadership::Led { leader: tablet.name.clone(), incarnation: report.incarnation.clone() }, report.term);
        if self.record.lineage.is_empty() {
            self.record.lineage = TermHistory(vec![Fork { term, leader: tablet.name.clone(), offset: 0 }]);
        }
        (self.record.leadership, self.record.term) = (leadership, term);
        self.record.quorums.clear();
        None
    }

    /// An engine's terms never fall. So if all agree on an earlier one, the recorded leader too, the record's was forged.
    fn true_term(&self) -> Option<u64> {
        let term = self.tablet(self.record.leader()?)?.report.as_ref()?.term;
        let all_agree =
            self.tablets.iter().all(|tablet| tablet.report.as_ref().is_some_and(|report| report.term == term));
        (all_agree && (1..self.record.term).contains(&term)).then_some(term)
    }

    fn watch(&mut self, leader: &str, incarnation: &str) -> Option<String> {
        let term = self.record.term;
        let report = self.tablet(leader).and_then(|tablet| tablet.report.as_ref());
        let suspects = |name: &str| {
            self.tablet(name)
                .and_then(|tablet| tablet.report.as_ref())
                .is_some_and(|report| report.suspects && report.term == term)
        };
        let electable = self
            .record
            .quorums
            .iter()
            .all(|quorum| quorum.is_met_by(suspects) || quorum.leader.as_deref().is_some_and(suspects));
        let forced = self.forced().is_some_and(|tablet| suspects(&tablet.name));
        let cause = match report {
            Some(report) if report.incarnation != incarnation => {
                let killed =
                    self.tablet(leader).and_then(|tablet| tablet.pod).is_some_and(|pod| pod.ran_out_of_memory());
                format!("{leader} restarted{}", if killed { " after running out of memory" } else { "" })
            }
            Some(Report { resigned: Some(why), term: resigned_in, .. }) if *resigned_in == term => {
                format!("{leader} resigned: {why}")
            }
            _ if self.highest_reported_term() > term => "a tablet has seen a later term than the record".into(),
            _ if forced || (electable && self.record.failover.enabled) => {
                match self.tablet(leader).and_then(Tablet::fault) {
                    Some(fault) => format!("{leader}: {}", fault.message),
                    None => format!("{leader} stopped answering"),
                }
            }
            _ => {
                let doubters = self.tablets.iter().filter(|tablet| tablet.is_ready() && suspects(&tablet.name));
                let doubters: Vec<&str> = doubters.map(|tablet| tablet.name.as_str()).collect();
                let why =
                    if self.record.failover.enabled { "too few for a safe election" } else { "failover is turned off" };
                let obstacle =
                    (!doubters.is_empty()).then(|| format!("{leader} does not answer {}: {why}", doubters.join(", ")));
                self.adjust_quorum(leader);
                return obstacle;
            }
        };
        let asked_for = self.record.hand_over_to.is_some() && report.is_some_and(|report| report.resigned.is_some());
        if !asked_for && self.stored.failover.as_ref().is_none_or(|last| last.duration.is_some()) {
            self.stored.failover =
                Some(Failure { at: format!("{:.3}", self.pass.now), cause: cause.clone(), duration: None });
        }
        self.fence(Some(leader.into()), cause);
        if forced && let Some((_, good_for)) = &mut self.stored.forced {
            *good_for = self.record.term;
        }
        None
    }

    pub(super) fn fence(&mut self, previous: Option<String>, cause: String) {
        let report = previous.as_ref().and_then(|name| self.tablet(name)?.report.as_ref());
        let willing = report.is_some_and(|report| {
            report.resigned.is_some() && (report.terminating || self.record.hand_over_to.is_some())
        });
        if let Some(count) = report.and_then(|report| report.vitals.cut) {
            self.stored.cut = Some((self.record.term, count));
        }
        self.record.term = self.record.term.max(self.highest_reported_term()) + 1;
        self.record.leadership = Leadership::Electing { previous, cause, planned: willing.then_some(self.pass.now) };
        self.record.hand_over_to = None;
    }

    fn elect(&mut self, previous: Option<&str>, lossless: bool) -> Option<String> {
        // A rebuilt record must get above every term that was ever used.
        if self.highest_reported_term() > self.record.term
            || (previous.is_none() && self.reports().any(|(_, report)| report.lineage.last_term() >= self.record.term))
        {
            self.fence(previous.map(Into::into), "a tablet has seen a later term than the record".into());
            return None;
        }
        let preferred = match self.preferred_candidate() {
            Ok(preferred) => preferred,
            Err(wait) => return Some(wait),
        };
        let ballot = self.ballot(previous, lossless);
        match self.choose(&ballot, preferred.as_deref()) {
            Ok(leader) => self.promote(&leader),
            Err(obstacle) => {
                let forced = self
                    .forced()
                    .filter(|tablet| ballot.answers.get(tablet.name.as_str()).is_some_and(|answer| answer.waited));
                let Some(leader) = forced.map(|tablet| tablet.name.clone()) else { return Some(obstacle) };
                // What the old quorums guarded is given up. Followers count again as they catch up.
                let epoch = self.record.quorums.last().map_or(0, |last| last.epoch);
                self.record.quorums = vec![Quorum { epoch, ..Quorum::default() }];
                self.promote(&leader);
                self.record.quorums.remove(0);
            }
        }
        None
    }

    fn ballot<'s>(&'s self, previous: Option<&'s str>, lossless: bool) -> Ballot<'s> {
        let answers = self.reports().filter(|(_, report)| report.term == self.record.term);
        let answers = answers.filter_map(|(tablet, report)| {
            Some((tablet.name.as_str(), Answer { position: report.position?, waited: report.waited }))
        });
        Ballot { quorums: &self.record.quorums, answers: answers.collect(), previous, lossless }
    }

    /// A position that covers every acknowledged write, once no leader can add another.
    pub(super) fn last_write(&self, previous: Option<&str>) -> Option<Position> {
        let ballot = self.ballot(previous, true);
        let safe = ballot.answers.iter().filter(|(name, answer)| answer.position.exact && ballot.is_safe(name));
        safe.map(|(_, answer)| answer.position).min()
    }

    fn choose(&self, ballot: &Ballot, preferred: Option<&str>) -> Result<String, String> {
        let restricted = !self.record.failover.enabled && preferred.is_none() && ballot.previous.is_some();
        let answer = |tablet: &Tablet| ballot.answers.get(tablet.name.as_str()).copied();
        let able = self.reports().filter(|(tablet, report)| {
            tablet.member.may_lead() && !report.terminating && (!restricted || ballot.previous == Some(&tablet.name))
        });
        let safe = able.map(|(tablet, _)| tablet).filter(|tablet| ballot.is_safe(&tablet.name));
        // One whose disk is full would only crash and bring on the next election.
        let (safe, faulty): (Vec<&Tablet>, Vec<&Tablet>) = safe.partition(|tablet| tablet.fault().is_none());
        if safe.is_empty()
            && let Some((tablet, fault)) = faulty.iter().find_map(|tablet| Some((tablet, tablet.fault()?)))
        {
            return Err(format!("{} cannot lead: {}", tablet.name, fault.message));
        }
        let sync = self.record.quorums.iter().all(|quorum| quorum.sync);
        let best = safe.into_iter().max_by_key(|tablet| {
            let is_preferred = preferred == Some(&tablet.name);
            // Without synchronous commits, any write that a lesser position lacks may have been acknowledged.
            (
                is_preferred && sync,
                answer(tablet).map(|answer| answer.position),
                is_preferred,
                self.fitness(tablet),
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
            Some(preferred) if patient && preferred != best.name && ballot.answers.len() < self.tablets.len() => {
                Err(format!("waiting for the answers that let {preferred} lead"))
            }
            _ => Ok(best.name.clone()),
        }
    }

    /// How well a tablet suits leadership, its data aside; greater is better.
    pub(super) fn fitness(&self, tablet: &Tablet) -> impl Ord + use<> {
        let preferred =
            self.spec.tablets.preferred_leader_zones.iter().any(|zone| Some(zone.as_str()) == tablet.zone());
        (!tablet.is_draining(), !tablet.is_cordoned(), !self.needs_new_pod(tablet), preferred)
    }

    fn promote(&mut self, leader: &str) {
        let Some(report) = self.tablet(leader).and_then(|tablet| tablet.report.clone()) else { return };
        self.spend_override();
        let offset = report.position.map_or(0, |position| position.offset);
        self.record.lineage = report.lineage.extended(Fork { term: self.record.term, leader: leader.into(), offset });
        self.record.leadership = Leadership::Led { leader: leader.into(), incarnation: report.incarnation };
        if !self.is_consensus() {
            self.add_quorum(self.wanted_quorum(leader));
        }
    }

    /// The followers that counted before, and those that have caught up since.
    fn wanted_quorum(&self, leader: &str) -> Quorum {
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

    fn add_quorum(&mut self, quorum: Quorum) {
        self.record.quorums.retain(|old| Quorum { epoch: quorum.epoch, ..old.clone() } != quorum);
        self.record.quorums.push(Quorum { epoch: quorum.epoch + 1, ..quorum });
    }

    /// A new quorum enters the record before the engine, and an old one leaves only when the leader says that the new
    /// one holds all that the old one guarded.
    fn adjust_quorum(&mut self, leader: &str) {
        let Some(confirmed) = self.known_leader().and_then(|leader| leader.report.as_ref()).map(|report| report.quorum)
        else {
            return;
        };
        if self.record.quorums.iter().any(|quorum| quorum.epoch == confirmed) {
            self.record.quorums.retain(|quorum| quorum.epoch >= confirmed);
        }
        let wanted = self.wanted_quorum(leader);
        if self.record.quorums.last() != Some(&wanted) {
            self.add_quorum(wanted);
        }
    }
}
