//! A replication engine, as a log that followers copy from whomever their agent names.

use agent::tablet::{Action, Observation, Outcome};

use super::Shard;
use super::agents::{Engine, Entry, NEW_MAJOR, OLD_MAJOR};
use super::outside::SERVER;

impl Shard {
    /// The log that `follower` gets from an address, and its major version.
    fn offered_log(&self, follower: &str, address: &str) -> Option<(&[Entry], u32)> {
        if address == SERVER {
            return self.is_open(follower, SERVER).then_some((&self.outside.server, OLD_MAJOR));
        }
        let answers = self.reaches(follower, address) && self.engine_runs(address);
        answers.then(|| (self.log(address), self.volumes[address].major))
    }

    /// An upgrade replica has the old version's programs too.
    fn can_open(&self, name: &str, major: u32) -> bool {
        let agent = &self.agents[name];
        agent.major == major || agent.state.driver_inputs().is_upgrade_replica
    }

    /// What a follower has yet to receive, unless it cannot, or its log has diverged.
    fn upstream(&self, name: &str) -> Option<&[Entry]> {
        let Engine::Following(leader, _) = &self.agents.get(name)?.engine else { return None };
        let (own, (log, major)) = (self.log(name), self.offered_log(name, leader)?);
        let is_prefix = major == self.volumes[name].major && log.get(own.len() - 1) == own.last();
        (self.engine_runs(name) && is_prefix).then(|| &log[own.len()..])
    }

    fn receive(&mut self, name: &str) -> bool {
        if self.starved.contains(name) {
            return false;
        }
        let Some(rest) = self.upstream(name).map(<[Entry]>::to_vec) else {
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
            Action::Start { .. } | Action::StartFollowing { .. } if !self.can_open(name, self.volumes[name].major) => {
                return None;
            }
            Action::Promote { .. } if self.promotions_fail => return None,
            Action::Start { .. } => Engine::Fenced,
            Action::Convert { major } => {
                (self.volume(name).major, outcome) = (major, Outcome::Converted("all was well".into()));
                Engine::Stopped
            }
            Action::Link { address, .. } => {
                let converted = self.volumes.get(&address).filter(|_| self.reaches(name, &address))?;
                assert!(converted.log == self.volumes[name].log, "guarantee 1: {name} links tables that differ");
                self.volume(name).major = Some(converted.major).filter(|major| *major == NEW_MAJOR)?;
                Engine::Stopped
            }
            Action::ReadFinalPosition => {
                outcome = Outcome::EndOfLog(Some(self.log(name).len() as u64));
                Engine::Fenced
            }
            Action::Demote => {
                self.names().iter().for_each(|follower| _ = self.receive(follower));
                Engine::Stopped
            }
            Action::Clone { address, term, .. } | Action::Rewind { address, term, .. } => {
                let (log, major) = self.offered_log(name, &address).filter(|(_, major)| self.can_open(name, *major))?;
                (self.volume(name).log, self.volume(name).major) = (Some(log.to_vec()), major);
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
