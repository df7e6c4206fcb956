//! A consensus engine, as Raft with pre-votes and learners. A change of membership that a majority has stored is in
//! force everywhere at once.

use std::time::Duration;

use agent::tablet::{Action, EngineMember, Observation, Outcome};
use api::{Kind, Object, text};
use serde_json::json;

use super::Shard;
use super::agents::Engine;

const ELECTION_TIMEOUT: Duration = Duration::from_millis(1500);

/// What a member keeps beside its log.
#[derive(Clone, Default)]
pub struct Seat {
    id: String,
    term: u64,
    /// The membership as it last last_contact of it.
    members: Vec<EngineMember>,
}

impl Shard {
    fn seat(&self, name: &str) -> &Seat {
        &self.volumes[name].seat
    }

    /// The entry of the membership that a tablet's data belongs to.
    fn member(&self, name: &str) -> Option<&EngineMember> {
        self.members.iter().find(|member| self.volumes.get(name).is_some_and(|volume| volume.seat.id == member.id))
    }

    pub(super) fn is_voter(&self, name: &str) -> bool {
        self.member(name).is_some_and(|member| !member.learner)
    }

    /// A hung engine counts: for a while nobody can tell it from a slow one.
    fn member_is_up(&self, id: &str) -> bool {
        self.agents.iter().any(|(name, agent)| {
            agent.engine != Engine::Stopped && !self.frozen.contains(name) && self.seat(name).id == id
        })
    }

    fn leads(&self, name: &str) -> bool {
        self.agents.get(name).is_some_and(|agent| matches!(agent.engine, Engine::Member { leads: true, .. }))
    }

    fn reaches_a_leader(&self, name: &str) -> bool {
        matches!(self.agents[name].engine, Engine::Member { last_contact: Some(at), .. } if self.elapsed < at + ELECTION_TIMEOUT)
    }

    fn take_role(&mut self, name: &str, leads: bool, has_contact: bool) {
        self.agent(name).engine = Engine::Member { leads, last_contact: has_contact.then_some(self.elapsed) };
    }

    /// The running members that `name` talks with both ways, itself included.
    fn linked(&self, name: &str) -> Vec<String> {
        let talks = |other: &&String| {
            self.reaches(name, other)
                && self.reaches(other, name)
                && self.engine_runs(other)
                && self.member(other).is_some()
        };
        self.agents.keys().filter(talks).cloned().collect()
    }

    /// As few of `tablets` as make a majority, `first` among them, and not always the same.
    fn majority(&self, first: &str, mut tablets: Vec<String>) -> Option<Vec<String>> {
        let needed = self.members.iter().filter(|member| !member.learner).count() / 2 + 1;
        tablets.retain(|tablet| self.is_voter(tablet));
        let offset = self.serial as usize / 3 % tablets.len().max(1);
        tablets.rotate_left(offset);
        tablets.sort_by_key(|tablet| tablet != first);
        tablets.truncate(needed);
        Some(tablets).filter(|tablets| tablets.len() == needed)
    }

    fn followers(&self, leader: &str) -> Vec<String> {
        let mut linked = self.linked(leader);
        linked.retain(|other| self.seat(other).term <= self.seat(leader).term);
        linked
    }

    fn copy(&mut self, leader: &str, follower: &str) {
        let (log, Seat { term, members, .. }) = (self.log(leader).to_vec(), self.seat(leader).clone());
        let volume = self.volume(follower);
        (volume.log, volume.seat.term, volume.seat.members) = (Some(log), term, members);
        self.take_role(follower, false, true);
    }

    /// Whether a majority stores a new entry of this tablet's.
    pub(super) fn propose(&mut self, name: &str) -> bool {
        if !self.leads(name) {
            return false;
        }
        self.append(name, self.seat(name).term);
        let Some(majority) = self.majority(name, self.followers(name)) else { return false };
        majority.iter().filter(|other| *other != name).for_each(|follower| self.copy(name, follower));
        true
    }

    /// Heartbeats and elections.
    pub(super) fn run_member(&mut self, name: &str) {
        let linked = self.linked(name);
        if self.member(name).is_none() {
            // It exits once a member tells it that it was removed.
            if !linked.is_empty() {
                self.crash_engine(name);
            }
            return;
        }
        if !self.leads(name) {
            let silent: Vec<String> = linked.into_iter().filter(|other| !self.reaches_a_leader(other)).collect();
            if silent.iter().any(|other| other == name) {
                self.campaign(name, silent);
            }
            return;
        }
        if self.followers(name) != linked || !self.reaches_a_leader(name) {
            return self.take_role(name, false, false);
        }
        for follower in linked.iter().filter(|other| *other != name) {
            self.volume(follower).seat.term = self.seat(name).term;
            self.take_role(follower, false, true);
            // Followers that no commit needed catch up now and then, so that logs differ when the leader fails.
            if self.elapsed.subsec_millis() == 0 {
                self.copy(name, follower);
            }
        }
        if self.majority(name, linked).is_some() {
            self.take_role(name, true, true);
        }
    }

    fn campaign(&mut self, name: &str, mut voters: Vec<String>) -> bool {
        voters.retain(|voter| self.log(voter).last() <= self.log(name).last());
        let Some(voters) = self.majority(name, voters) else { return false };
        if !self.is_voter(name) {
            return false;
        }
        let term = voters.iter().map(|voter| self.seat(voter).term).max().unwrap() + 1;
        for voter in voters {
            self.volume(&voter).seat.term = term;
            self.take_role(&voter, voter == name, true);
        }
        self.volume(name).seat.members = self.members.clone();
        self.control.note(|| format!("the engine elects {name} in term {term}"));
        self.propose(name)
    }

    fn move_leader(&mut self, from: &str, id: &str) -> Option<()> {
        let followers = (self.leads(from) && self.engine_runs(from)).then(|| self.followers(from))?;
        let to = followers.into_iter().find(|other| self.seat(other).id == id && other != from)?;
        self.copy(from, &to);
        self.campaign(&to, self.linked(&to)).then_some(())
    }

    fn reconfigure(&mut self, leader: &str, change: impl FnOnce(&mut Vec<EngineMember>)) -> Option<()> {
        self.propose(leader).then(|| change(&mut self.members))?;
        self.volume(leader).seat.members = self.members.clone();
        Some(())
    }

    pub(super) fn observe_member(&self, name: &str) -> Observation {
        let (writable, end, seat) = (self.leads(name), self.log(name).len() as u64, self.seat(name));
        Observation {
            writable,
            streaming: !writable && self.reaches_a_leader(name) && self.is_voter(name),
            flushed: end,
            applied: end,
            term: seat.term,
            member_id: Some(seat.id.clone()),
            members: if writable { seat.members.clone() } else { Vec::new() },
        }
    }

    pub(super) fn drive_member(&mut self, name: &str, action: Action) -> Option<Outcome> {
        let entry = |tablet: &str, learner| EngineMember {
            id: format!("{tablet}#{}", self.serial),
            tablet: tablet.into(),
            learner,
            started: !learner,
        };
        match action {
            Action::Initialize { .. } => {
                self.members = vec![entry(name, false)];
                self.volume(name).seat.id = self.members[0].id.clone();
                self.campaign(name, vec![name.into()]);
            }
            Action::Start { .. } => self.take_role(name, false, false),
            Action::Stop => {
                self.members.clone().iter().find_map(|successor| self.move_leader(name, &successor.id));
                self.agent(name).engine = Engine::Stopped;
            }
            Action::Join { id, .. } => {
                // The engine refuses an id that has been used.
                let index = self.members.iter().position(|member| member.id == id && !member.started)?;
                let leader = self.names().into_iter().find(|other| {
                    self.leads(other)
                        && self.engine_runs(other)
                        && self.reaches(name, other)
                        && self.reaches(other, name)
                })?;
                self.reconfigure(&leader, |members| members[index].started = true)?;
                self.copy(&leader, name);
                self.volume(name).seat.id = id;
            }
            Action::AddMember { tablet } => {
                let learner = entry(&tablet, true);
                self.members.iter().all(|member| !member.learner && member.tablet != tablet).then_some(())?;
                self.reconfigure(name, |members| members.push(learner))?;
            }
            Action::PromoteMember { id } => {
                let index = self.members.iter().position(|member| member.id == id && member.learner)?;
                self.followers(name).iter().find(|follower| self.seat(follower).id == id)?;
                self.reconfigure(name, |members| members[index].learner = false)?;
            }
            Action::RemoveMember { id } => {
                let was_up = self.member_is_up(&id);
                let gone = self.members.iter().find(|member| member.id == id)?.clone();
                self.reconfigure(name, |members| members.retain(|member| member.id != id))?;
                if was_up && !gone.learner {
                    let voters = self.members.iter().filter(|member| !member.learner);
                    let up = voters.clone().filter(|member| self.member_is_up(&member.id)).count();
                    self.checker.removes(&gone, up, voters.count());
                }
            }
            Action::MoveLeader { id } => self.move_leader(name, &id)?,
            other => panic!("{other:?} is not for a consensus engine"),
        }
        Some(Outcome::Done)
    }

    /// Switchover Jobs start with the next second.
    pub(super) fn run_jobs(&mut self) {
        let is_due = |job: &&Object| job.at("/status").is_null() && self.elapsed.subsec_millis() == 0;
        for job in self.control.store.of_kind(Kind::Job).filter(is_due).cloned().collect::<Vec<_>>() {
            let env = job.list("/spec/template/spec/containers/0/env");
            let given = |name: &str| text(&env.iter().find(|variable| variable["name"] == name).unwrap()["value"]);
            let moved = self.move_leader(given("SHARDWRIGHT_LEADER_NAME"), given("SHARDWRIGHT_CANDIDATE_MEMBER_ID"));
            let end = json!({"type": if moved.is_some() { "Complete" } else { "Failed" }, "status": "True"});
            self.control.store.patch(job.key(), &json!({"status": {"conditions": [end]}}));
        }
    }
}
