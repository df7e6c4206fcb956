//! A tablet of a consensus engine. The engine elects; the leader's agent keeps its membership in line with the record.

use std::time::Duration;

use protocol::{Member, ShardRecord};

use super::{Action, AgentState, Contents, Disk, EngineMember, FRESH, PeerStatus};

/// A learner that has been silent this long gives its place to the next.
const LEARNER_TIMEOUT: Duration = Duration::from_secs(30);

impl AgentState {
    fn leaders_answer(&self, record: &ShardRecord, now: Duration) -> Option<&PeerStatus> {
        self.fresh_answer(record.leader()?, now).filter(|answer| answer.leading && !answer.members.is_empty())
    }

    fn own_entry(&self, record: &ShardRecord, now: Duration) -> Option<&EngineMember> {
        self.leaders_answer(record, now)?.members.iter().find(|member| member.tablet == self.me.name)
    }

    /// A member that has lost its log must not vote again under its old id.
    pub(super) fn lost_member(&self, record: &ShardRecord, now: Duration) -> Option<String> {
        let idle = !self.is_consistent() && self.doing.is_none() && self.to_save.is_none();
        self.own_entry(record, now).filter(|entry| entry.started && idle).map(|entry| entry.id.clone())
    }

    /// The engine's members that the record does not want.
    pub(super) fn unexpected_members<'a>(&'a self, record: &'a ShardRecord) -> impl Iterator<Item = &'a EngineMember> {
        let members = self.seen.iter().flat_map(|(seen, _)| &seen.members);
        members.filter(|member| !record.tablets.get(&member.tablet).is_some_and(Member::belongs))
    }

    pub(super) fn decide_consensus(&self, record: &ShardRecord, now: Duration) -> Option<Action> {
        let belongs = record.tablets.get(&self.me.name).is_some_and(Member::belongs);
        if !self.is_consistent() {
            if self.is_bootstrap_member(record) {
                return self.make_room().or(Some(Action::initialize(record)));
            }
            if !belongs {
                return None;
            }
            let members = self.leaders_answer(record, now)?.members.clone();
            let id = self.own_entry(record, now).filter(|entry| !entry.started).map(|entry| entry.id.clone());
            return self.make_room().or(id.map(|id| Action::Join {
                id,
                members,
                term_history: record.term_history.clone(),
            }));
        }
        let suspect = || self.save(Disk { contents: Contents::Suspect, ..self.disk.clone() });
        let source = record.source.as_ref().filter(|source| source.serial != self.disk.source);
        if source.is_some_and(|source| source.tablet == self.me.name) {
            return Some(if self.running { Action::Stop } else { Action::Rebuild });
        }
        if source.is_some() || self.health.copied {
            // Its data belongs to another membership. It is kept until there is a leader to join afresh.
            return self.leaders_answer(record, now).and_then(|_| suspect());
        }
        if self.disk.term_history.is_empty()
            && let Some(first) = record.term_history.0.first()
        {
            // If the operator gave up on this tablet and had another bootstrap, its data is of a separate membership.
            return if first.leader == self.me.name {
                self.save(Disk { term_history: record.term_history.clone(), ..self.disk.clone() })
            } else {
                suspect()
            };
        }
        let seen = self.seen.as_ref().map(|(seen, _)| seen);
        if self.disk.member_id.is_none()
            && let Some(id) = seen.and_then(|seen| seen.member_id.clone())
        {
            return self.save(Disk { member_id: Some(id), ..self.disk.clone() });
        }
        if !self.running {
            let removed = |answer: &PeerStatus| {
                self.disk.member_id.as_ref().is_some_and(|id| answer.members.iter().all(|member| member.id != *id))
            };
            return match self.leaders_answer(record, now).is_some_and(removed) {
                true if belongs => suspect(),
                true => None,
                false => Some(self.start()),
            };
        }
        self.manage(record, &seen.filter(|seen| seen.writable && !seen.members.is_empty())?.members, now)
    }

    /// Whether most of the other voters are known to be up. The engine would let a removal leave it without a majority.
    fn can_spare(&self, leaving: &EngineMember, members: &[EngineMember], now: Duration) -> bool {
        let is_up = |tablet: &str| {
            let current =
                self.probes.get(tablet).is_some_and(|probe| !probe.missed && probe.asked >= self.last_changed);
            current
                && self
                    .fresh_answer(tablet, now)
                    .is_some_and(|answer| answer.whole && !answer.unready && !answer.terminating)
        };
        let staying = members.iter().filter(|member| !member.learner && member.id != leaving.id);
        let up = |member: &&EngineMember| member.tablet == self.me.name || is_up(&member.tablet);
        leaving.learner || staying.clone().filter(up).count() * 2 > staying.count()
    }

    fn manage(&self, record: &ShardRecord, members: &[EngineMember], now: Duration) -> Option<Action> {
        let answer = |tablet: &str| self.fresh_answer(tablet, now);
        let may_lead = |tablet: &str| record.tablets.get(tablet).is_some_and(Member::may_lead);
        let successor = members.iter().find(|member| {
            !member.learner
                && may_lead(&member.tablet)
                && answer(&member.tablet).is_some_and(|answer| answer.applied > 0)
        });
        if !may_lead(&self.me.name)
            && let Some(successor) = successor
        {
            return Some(Action::MoveLeader { id: successor.id.clone() });
        }
        // A stale record would not know the newest members.
        let current = self.api_read.is_some_and(|read| now < read + FRESH);
        let unexpected = self
            .unexpected_members(record)
            .find(|member| current && member.tablet != self.me.name && self.can_spare(member, members, now));
        let without_data = members.iter().find(|member| {
            answer(&member.tablet).is_some_and(|answer| answer.lost_member.as_ref() == Some(&member.id))
        });
        if let Some(member) = without_data.or(unexpected) {
            return Some(Action::RemoveMember { id: member.id.clone() });
        }
        let outside = |tablet: &String| {
            members.iter().all(|member| member.tablet != *tablet) && answer(tablet).is_some_and(|answer| !answer.whole)
        };
        let waiting = record.tablets.iter().find(|(tablet, member)| member.belongs() && outside(tablet));
        match members.iter().find(|member| member.learner) {
            Some(learner) if answer(&learner.tablet).is_some_and(|answer| answer.whole) => {
                Some(Action::PromoteMember { id: learner.id.clone() })
            }
            Some(learner) => {
                let last_answer = self.probes.get(&learner.tablet).map_or(self.started, |probe| probe.asked);
                (waiting.is_some() && now >= last_answer + LEARNER_TIMEOUT)
                    .then(|| Action::RemoveMember { id: learner.id.clone() })
            }
            None => waiting.map(|(tablet, _)| Action::AddMember { tablet: tablet.clone() }),
        }
    }
}
