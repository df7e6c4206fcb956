//! The agent's loop around the real [`AgentState`], and what every engine has: a log on a volume.

use std::time::Duration;

use agent::tablet::{Action, AgentState, Completion, Disk, Identity, Outcome};
use api::engine::Coordination;
use api::{Kind, Object, keys, names};
use protocol::{Quorum, Report};
use serde_json::json;

use super::consensus::Seat;
use super::{API, Shard};

/// Every other image has [`OLD_MAJOR`].
pub const NEW_IMAGE: &str = "next";
pub const OLD_MAJOR: u32 = 17;
pub const NEW_MAJOR: u32 = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub term: u64,
    /// No other entry has it.
    pub serial: u64,
}

impl Entry {
    pub fn is_in(&self, log: &[Entry]) -> bool {
        log.binary_search_by_key(&self.serial, |entry| entry.serial).is_ok_and(|index| log[index] == *self)
    }
}

#[derive(Clone, Default)]
pub struct Volume {
    /// The UID of its claim.
    pub claim: Option<String>,
    disk: Disk,
    pub log: Option<Vec<Entry>>,
    pub major: u32,
    pub seat: Seat,
}

#[derive(Clone, Default, PartialEq)]
pub enum Engine {
    #[default]
    Stopped,
    Fenced,
    Following(String, u64),
    Leading(u64, Quorum),
    /// Of a consensus engine. A leader hears itself while a majority follows it.
    Member {
        leads: bool,
        last_contact: Option<Duration>,
    },
}

#[derive(Clone)]
pub struct Agent {
    pub state: AgentState,
    pub born: Duration,
    pub pod_uid: String,
    pub shard: String,
    /// That of its image.
    pub major: u32,
    pub engine: Engine,
    /// Its engine does nothing until it is killed.
    pub hung: bool,
    /// Its next action takes effect, and is reported as failed.
    pub loses_reply: bool,
    /// The serial of the record that it last took in.
    record_serial: Option<u64>,
    pub published: Option<Report>,
}

impl Agent {
    pub fn new(pod: &Object, volume: &Volume, coordination: Coordination, born: Duration) -> Self {
        let (name, pod_uid) = (pod.name().to_owned(), pod.uid().to_owned());
        let me = Identity {
            address: name.clone(),
            name,
            pod_uid: pod_uid.clone(),
            incarnation: format!("{born:?}"),
            coordination,
            durable: true,
        };
        let mut state = AgentState::new(me, volume.disk.clone(), volume.log.is_some());
        state.settings = protocol::digest(&pod.annotation(keys::SETTINGS));
        let is_new_major = pod.text("/spec/containers/0/image").is_some_and(|image| image.ends_with(NEW_IMAGE));
        Self {
            state,
            born,
            pod_uid,
            shard: pod.label(keys::SHARD).unwrap().into(),
            major: if is_new_major { NEW_MAJOR } else { OLD_MAJOR },
            engine: Engine::Stopped,
            hung: false,
            loses_reply: false,
            record_serial: None,
            published: None,
        }
    }
}

impl Shard {
    pub(super) fn agent(&mut self, name: &str) -> &mut Agent {
        self.agents.get_mut(name).unwrap()
    }

    pub(super) fn volume(&mut self, name: &str) -> &mut Volume {
        self.volumes.get_mut(name).unwrap()
    }

    pub(super) fn log(&self, name: &str) -> &[Entry] {
        self.volumes[name].log.as_ref().unwrap()
    }

    pub(super) fn append(&mut self, name: &str, term: u64) {
        self.serial += 1;
        self.volumes.get_mut(name).unwrap().log.as_mut().unwrap().push(Entry { term, serial: self.serial });
    }

    /// Whether `from` can open a connection to `to`.
    pub(super) fn reaches(&self, from: &str, to: &str) -> bool {
        let runs = |name: &str| name == API || (self.agents.contains_key(name) && !self.frozen.contains(name));
        runs(from) && runs(to) && self.is_open(from, to)
    }

    pub(super) fn is_open(&self, from: &str, to: &str) -> bool {
        !self.blocked.iter().any(|(a, b)| a == from && b == to)
    }

    pub(super) fn engine_runs(&self, name: &str) -> bool {
        self.agents.get(name).is_some_and(|agent| agent.engine != Engine::Stopped && !agent.hung)
    }

    /// One client's write, wherever an engine would take it. Clients reach every tablet, whatever is cut.
    pub(super) fn write(&mut self, name: &str) {
        if self.engine_runs(name) && if self.is_consensus() { self.propose(name) } else { self.replicate(name) } {
            self.checker.acknowledge(name, self.volumes[name].log.as_ref().unwrap());
        }
    }

    pub(super) fn run_agent(&mut self, name: &str) {
        let (now, online) = (self.elapsed - self.agents[name].born, self.reaches(name, API));
        if self.is_consensus() && self.engine_runs(name) {
            self.run_member(name);
        }
        self.listen(name, now, online);
        // Few actions a tick, so that faults fall between any two.
        for _ in 0..2 {
            let Some(action) = self.agent(name).state.next(now) else { break };
            self.control.note(|| format!("{name}: {}", action.describe()));
            if action == Action::Exit {
                self.agents.remove(name);
                return self.control.store.remove(&Kind::Pod.key(name));
            }
            let mut result = self.perform(name, action);
            if result.is_some() && std::mem::take(&mut self.agent(name).loses_reply) {
                result = None;
            }
            let result = result.ok_or_else(|| "refused, or no reply".to_owned());
            let (running, has_data) = (self.agents[name].engine != Engine::Stopped, self.volumes[name].log.is_some());
            self.agent(name).state.on_completion(Completion { result, running, has_data }, now);
        }
        let report = self.agents[name].state.report(now);
        let reports = Kind::ConfigMap.key(names::reports(&self.agents[name].shard));
        if online && report != self.agents[name].published && self.control.store.at(&reports).is_some() {
            let json = protocol::json(&report).to_string();
            self.control.note(|| format!("{name} reports {json}"));
            self.control.store.patch(reports, &json!({"data": {name: json}}));
            self.sent.extend(report.clone().map(|report| (name.into(), report)));
            self.agent(name).published = report;
        }
    }

    /// Takes in the record, the peers' answers and the engine's.
    fn listen(&mut self, name: &str, now: Duration, online: bool) {
        let agent = self.agents.get_mut(name).unwrap();
        let record = if online { self.others.get(&agent.shard).or(self.record.as_ref()) } else { None };
        match (record, agent.state.needs_uncached_read(now)) {
            (Some(record), uncached) if uncached || agent.record_serial != Some(record.serial) => {
                agent.record_serial = Some(record.serial);
                agent.state.on_record(record.clone(), uncached.then_some(now), false, now);
            }
            (Some(_), _) => {}
            (None, _) => agent.state.on_record_unavailable(),
        }
        for (peer, address) in self.agents[name].state.peers() {
            let other = if self.reaches(name, &address) { self.agents.get(&address) } else { None };
            let answer = other.map(|other| other.state.answer(self.elapsed - other.born));
            self.agent(name).state.on_peer_answer(&peer, answer, now, now);
        }
        if self.agents[name].hung {
            self.agent(name).state.observe(None, now, now);
        } else if self.engine_runs(name) {
            let seen = if self.is_consensus() { self.observe_member(name) } else { self.observe_replica(name) };
            self.agent(name).state.observe(Some(seen), now, now);
        }
    }

    fn perform(&mut self, name: &str, action: Action) -> Option<Outcome> {
        if let Action::Initialize { origin, source } = &action {
            self.checker.initializes(name);
            self.make_data(name, origin.as_deref(), source)?;
        }
        if matches!(action, Action::Demote | Action::Stop) {
            self.check_poolers_have_drained(name);
        }
        match action {
            Action::Save(disk) => self.volume(name).disk = *disk,
            Action::Kill | Action::Suspend => (self.agent(name).engine, self.agent(name).hung) = Default::default(),
            Action::SetAside | Action::Discard => {
                self.checker.wipes(name, self.is_voter(name));
                (self.volume(name).log, self.volume(name).seat) = Default::default()
            }
            _ if self.agents[name].hung => return None,
            _ if self.is_consensus() => return self.drive_member(name, action),
            _ => return self.drive_replica(name, action),
        }
        Some(Outcome::Done)
    }

    pub fn crash_engine(&mut self, name: &str) {
        let Some(agent) = self.agents.get_mut(name) else { return };
        agent.hung = false;
        if std::mem::take(&mut agent.engine) != Engine::Stopped {
            agent.state.engine_exited("killed".into(), self.elapsed - agent.born);
        }
    }
}
