//! A replication engine, as a log that followers copy from whomever their agent names.

use agent::tablet::{Action, Observation, Outcome};

use super::Shard;
use super::agents::Engine;

impl Shard {
    fn can_copy(&self, follower: &str, leader: &str) -> bool {
        self.reaches(follower, leader) && self.engine_runs(leader)
    }

    /// The tablet that a follower receives from, unless its log has diverged.
    fn upstream(&self, name: &str) -> Option<&String> {
        let Engine::Following(leader, _) = &self.agents.get(name)?.engine else { return None };
        let own = self.log(name);
        let is_prefix = || self.log(leader).get(own.len() - 1) == own.last();
        (self.engine_runs(name) && self.can_copy(name, leader) && is_prefix()).then_some(leader)
    }

    fn receive(&mut self, name: &str) -> bool {
        if self.starved.contains(name) {
            return false;
        }
        let Some(rest) = self.upstream(name).map(|leader| self.log(leader)[self.log(name).len()..].to_vec()) else {
            return false;
        };
        self.volume(name).log.as_mut().unwrap().extend(rest);
        true
    }

    /// Whether a write to this tablet is acknowledged.
    pub(super) fn replicate(&mut self, name: &str) -> bool {
        let Engine::Leading(term, quorum) = self.agents[name].engine.clone() else { return false };
        self.append(name, term);
        let follows = |member: &&String| {
            self.agents.get(*member).is_some_and(
                |agent| matches!(&agent.engine, Engine::Following(leader, since) if leader == name && *since == term),
            )
        };
        let followers: Vec<&String> = quorum.members.iter().filter(follows).collect();
        // As few as the quorum allows, and not always the same.
        let rotated =
            followers.iter().cycle().skip(self.serial as usize / 3 % followers.len().max(1)).take(followers.len());
        !quorum.sync || rotated.filter(|member| self.receive(member)).take(quorum.acks).count() == quorum.acks
    }

    pub(super) fn observe_replica(&mut self, name: &str) -> Observation {
        // Followers that no commit needed catch up now and then, so that logs differ when the leader fails.
        let streaming =
            if self.elapsed.subsec_millis() == 0 { self.receive(name) } else { self.upstream(name).is_some() };
        let (end, writable) = (self.log(name).len() as u64, matches!(self.agents[name].engine, Engine::Leading(..)));
        Observation { writable, streaming, flushed: end, applied: end, ..Observation::default() }
    }

    pub(super) fn drive_replica(&mut self, name: &str, action: Action) -> Option<Outcome> {
        let mut outcome = Outcome::Done;
        let engine = match action {
            Action::Prepare | Action::CheckUpstream { .. } => return Some(outcome),
            Action::Initialize { .. } | Action::Stop => Engine::Stopped,
            Action::Start { .. } => Engine::Fenced,
            Action::ReadFinalPosition => {
                outcome = Outcome::EndOfLog(Some(self.log(name).len() as u64));
                Engine::Fenced
            }
            Action::Demote => {
                self.names().iter().for_each(|follower| _ = self.receive(follower));
                Engine::Stopped
            }
            Action::Clone { address, term, .. } | Action::Rewind { address, term, .. } => {
                self.volume(name).log = Some(self.can_copy(name, &address).then(|| self.log(&address).to_vec())?);
                Engine::Following(address, term)
            }
            Action::Follow { address, term } | Action::StartFollowing { address, term } => {
                Engine::Following(address, term)
            }
            Action::Promote { term, quorum, .. } | Action::SetQuorum { term, quorum } => Engine::Leading(term, quorum),
            other => panic!("{other:?} is not for a replication engine"),
        };
        self.agent(name).engine = engine;
        Some(outcome)
    }
}
