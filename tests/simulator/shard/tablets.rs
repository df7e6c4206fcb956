//! A replicating engine as a log, and the agent's loop around the real [`Mind`].

use std::time::Duration;

use serde_json::json;
use shardwright::{
    api::{
        self,
        engine::Coordination,
        keys,
        object::{Kind, Object},
        protocol::{Quorum, Report},
    },
    plan::tablet::{Action, Disk, Identity, Mind, Observation, Outcome},
};

use super::{API, REPORTS, Shard};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub term: u64,
    /// No other entry has it.
    serial: u64,
}

#[derive(Clone, Default)]
pub struct Volume {
    disk: Disk,
    pub log: Option<Vec<Entry>>,
}

#[derive(Clone, Default, PartialEq)]
enum Engine {
    #[default]
    Stopped,
    Fenced,
    Following(String, u64),
    Leading(u64, Quorum),
}

#[derive(Clone)]
pub struct Agent {
    pub mind: Mind,
    pub born: Duration,
    pub pod_uid: String,
    engine: Engine,
    /// The serial of the record that it last heard.
    heard: Option<u64>,
    pub published: Option<Report>,
}

impl Agent {
    pub fn new(pod: &Object, volume: &Volume, born: Duration) -> Self {
        let (name, pod_uid) = (pod.name().to_owned(), pod.uid().to_owned());
        let me = Identity {
            address: name.clone(),
            name,
            pod_uid: pod_uid.clone(),
            incarnation: format!("{born:?}"),
            coordination: Coordination::Replication,
            durable: true,
        };
        let mut mind = Mind::new(me, volume.disk.clone(), volume.log.is_some());
        mind.settings = api::digest(&pod.annotation(keys::SETTINGS));
        Self { mind, born, pod_uid, engine: Engine::Stopped, heard: None, published: None }
    }
}

impl Shard {
    fn agent(&mut self, name: &str) -> &mut Agent {
        self.agents.get_mut(name).unwrap()
    }

    fn log(&self, name: &str) -> &[Entry] {
        self.volumes[name].log.as_ref().unwrap()
    }

    fn append(&mut self, name: &str, term: u64) {
        self.serial += 1;
        self.volumes.get_mut(name).unwrap().log.as_mut().unwrap().push(Entry { term, serial: self.serial });
    }

    /// Whether `from` can open a connection to `to`.
    fn reaches(&self, from: &str, to: &str) -> bool {
        let runs = |name: &str| name == API || (self.agents.contains_key(name) && !self.frozen.contains(name));
        runs(from) && runs(to) && !self.blocked.iter().any(|(a, b)| a == from && b == to)
    }

    fn can_copy(&self, follower: &str, leader: &str) -> bool {
        self.reaches(follower, leader) && self.agents[leader].engine != Engine::Stopped
    }

    /// The tablet that a follower receives from, unless its log has diverged.
    fn upstream(&self, name: &str) -> Option<&String> {
        let Engine::Following(leader, _) = &self.agents.get(name)?.engine else { return None };
        let own = self.log(name);
        Some(leader).filter(|_| self.can_copy(name, leader) && self.log(leader).get(own.len() - 1) == own.last())
    }

    fn receive(&mut self, name: &str) -> bool {
        let Some(rest) = self.upstream(name).map(|leader| self.log(leader)[self.log(name).len()..].to_vec()) else {
            return false;
        };
        self.volumes.get_mut(name).unwrap().log.as_mut().unwrap().extend(rest);
        true
    }

    /// One client's write, wherever an engine would take it. Clients reach every tablet, whatever is cut.
    pub(super) fn write(&mut self, name: &str) {
        let Some(Engine::Leading(term, quorum)) = self.agents.get(name).map(|agent| agent.engine.clone()) else {
            return;
        };
        self.append(name, term);
        let follows = |member: &&String| {
            self.agents.get(*member).is_some_and(
                |agent| matches!(&agent.engine, Engine::Following(leader, since) if leader == name && *since == term),
            )
        };
        let followers: Vec<&String> = quorum.members.iter().filter(follows).collect();
        // As few as the quorum allows, and not always the same.
        let turn =
            followers.iter().cycle().skip(self.serial as usize / 3 % followers.len().max(1)).take(followers.len());
        if !quorum.sync || turn.filter(|member| self.receive(member)).take(quorum.acks).count() == quorum.acks {
            self.checker.acknowledge(name, self.volumes[name].log.as_ref().unwrap());
        }
    }

    pub(super) fn run_agent(&mut self, name: &str) {
        let (now, online) = (self.elapsed - self.agents[name].born, self.reaches(name, API));
        self.listen(name, now, online);
        // Few actions a tick, so that faults fall between any two.
        for _ in 0..2 {
            let Some(action) = self.agent(name).mind.next(now) else { break };
            self.control.note(|| format!("{name}: {}", action.describe()));
            if action == Action::Exit {
                self.agents.remove(name);
                return self.control.store.remove(&Kind::Pod.key(name));
            }
            let result = self.perform(name, action).ok_or_else(|| "the leader is out of reach".to_owned());
            let (running, has_data) = (self.agents[name].engine != Engine::Stopped, self.volumes[name].log.is_some());
            self.agent(name).mind.done(result, running, has_data, now);
        }
        let report = self.agents[name].mind.report(now);
        if online && report != self.agents[name].published && self.control.store.get(Kind::ConfigMap, REPORTS).is_some()
        {
            let json = api::json(&report).to_string();
            self.control.note(|| format!("{name} reports {json}"));
            self.control.store.patch(Kind::ConfigMap.key(REPORTS), &json!({"data": {name: json}}));
            self.sent.extend(report.clone().map(|report| (name.into(), report)));
            self.agent(name).published = report;
        }
    }

    /// Takes in the record, the peers' answers and the engine's.
    fn listen(&mut self, name: &str, now: Duration, online: bool) {
        let agent = self.agents.get_mut(name).unwrap();
        match (self.record.as_ref().filter(|_| online), agent.mind.is_uneasy(now)) {
            (Some(record), uneasy) if uneasy || agent.heard != Some(record.serial) => {
                agent.heard = Some(record.serial);
                agent.mind.hear_record(record.clone(), uneasy.then_some(now), false, now);
            }
            (Some(_), _) => {}
            (None, _) => agent.mind.miss_record(),
        }
        for (peer, address) in self.agents[name].mind.peers() {
            let other = self.agents.get(&address).filter(|_| self.reaches(name, &address));
            let answer = other.map(|other| other.mind.answer(self.elapsed - other.born));
            self.agent(name).mind.hear_peer(&peer, answer, now, now);
        }
        // Followers that no commit needed catch up now and then, so that logs differ when the leader fails.
        let streaming =
            if self.elapsed.subsec_millis() == 0 { self.receive(name) } else { self.upstream(name).is_some() };
        if self.agents[name].engine != Engine::Stopped {
            let (end, writable) =
                (self.log(name).len() as u64, matches!(self.agents[name].engine, Engine::Leading(..)));
            self.agent(name).mind.observe(
                Some(Observation { writable, streaming, flushed: end, applied: end, ..Observation::default() }),
                now,
                now,
            );
        }
    }

    fn perform(&mut self, name: &str, action: Action) -> Option<Outcome> {
        let mut outcome = Outcome::Done;
        let engine = match action {
            Action::Save(disk) => return Some(outcome).inspect(|_| self.volumes.get_mut(name).unwrap().disk = *disk),
            Action::Prepare | Action::CheckUpstream { .. } => return Some(outcome),
            Action::Initialize => {
                self.checker.initializes(name);
                self.volumes.get_mut(name).unwrap().log = Some(Vec::new());
                self.append(name, 0);
                Engine::Stopped
            }
            Action::SetAside | Action::Discard => {
                self.volumes.get_mut(name).unwrap().log = None;
                Engine::Stopped
            }
            Action::Start { .. } => Engine::Fenced,
            Action::Measure => {
                outcome = Outcome::EndOfLog(Some(self.log(name).len() as u64));
                Engine::Fenced
            }
            Action::Demote => {
                self.names().iter().for_each(|follower| _ = self.receive(follower));
                Engine::Stopped
            }
            Action::Kill | Action::Stop | Action::Suspend => Engine::Stopped,
            Action::Clone { address, term, .. } | Action::Rewind { address, term, .. } => {
                let copy = self.can_copy(name, &address).then(|| self.log(&address).to_vec())?;
                self.volumes.get_mut(name).unwrap().log = Some(copy);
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

    pub fn crash_engine(&mut self, name: &str) {
        let Some(agent) = self.agents.get_mut(name) else { return };
        if std::mem::take(&mut agent.engine) != Engine::Stopped {
            agent.mind.engine_exited("killed".into(), self.elapsed - agent.born);
        }
    }
}
