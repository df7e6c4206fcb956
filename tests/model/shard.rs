//! A shard of a synchronous engine: the real planner and the real agents' minds, around a model of the log.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};
use shardwright::{
    api::{
        self,
        engine::Coordination,
        keys, names,
        object::{Kind, Object, text},
        protocol::{Quorum, RECORD_KEY, Record},
    },
    plan::tablet::{Action, Disk, Identity, Mind, Observation, Outcome},
};

use crate::api::Api;

pub const TICK: Duration = Duration::from_millis(250);

/// An entry is the term of the leader that wrote it, and a number that no other has.
type Log = Vec<(u64, u64)>;

#[derive(Clone, Default)]
pub struct Volume {
    disk: Disk,
    pub log: Option<Log>,
}

#[derive(Clone, Default, PartialEq)]
enum Engine {
    #[default]
    Stopped,
    Fenced,
    Following(String, u64),
    Leading(u64, Quorum),
}

pub struct Agent {
    mind: Mind,
    born: Duration,
    pod_uid: String,
    engine: Engine,
    /// Cut off from its peers, and from the API server.
    pub isolated: [bool; 2],
    /// Runs nothing, neither agent nor engine.
    pub frozen: bool,
}

#[derive(Default)]
pub struct Shard {
    pub api: Api,
    pub agents: BTreeMap<String, Agent>,
    pub volumes: BTreeMap<String, Volume>,
    pub acknowledged: Log,
    pub operator_down: bool,
    elapsed: Duration,
    serial: u64,
    /// The state for which the operator last planned, and when time alone would have it plan again.
    planned: (u64, Option<jiff::Timestamp>),
}

impl Shard {
    pub fn ready(replicas: u32) -> Self {
        let mut shard = Self::default();
        shard.change(json!({"engine": "postgres", "image": "postgres", "replicas": replicas, "storage": {"size": "1Gi", "whenRetired": "Delete"}, "minReadySeconds": 0}));
        shard.settle();
        shard
    }

    pub fn change(&mut self, spec: Value) {
        self.api.patch(Kind::Shard.key("db"), &json!({"spec": spec}));
    }

    pub fn object(&self) -> &Object {
        self.api.get(Kind::Shard, "db").unwrap()
    }

    pub fn record(&self) -> Option<Record> {
        serde_json::from_str(text(
            &self.api.get(Kind::ConfigMap, &names::record("Shard", "db"))?.body["data"][RECORD_KEY],
        ))
        .ok()
    }

    pub fn leader(&self) -> String {
        self.record().unwrap().last_leader().unwrap().into()
    }

    pub fn agent(&mut self, name: &str) -> &mut Agent {
        self.agents.get_mut(name).unwrap()
    }

    pub fn pass(&mut self, seconds: u32) {
        (0..seconds * 4).for_each(|_| self.tick(usize::MAX));
    }

    /// Runs until the shard is ready, takes writes and plans nothing.
    #[track_caller]
    pub fn settle(&mut self) {
        for _ in 0..120 {
            let before = (self.api.version, self.acknowledged.len());
            self.pass(1);
            if self.api.version == before.0
                && self.acknowledged.len() > before.1
                && self.object().holds("Ready").is_some()
            {
                assert_eq!(self.api.plan(&Kind::Shard.key("db")).writes().count(), 0, "converged means silent");
                return;
            }
        }
        panic!(
            "it does not heal: {}\n{:?}\n{:?}",
            self.object().at("/status"),
            self.record(),
            self.api.get(Kind::ConfigMap, "db.reports").map(|reports| reports.at("/data"))
        );
    }

    /// The operator gets through `writes` of its plan.
    pub fn tick(&mut self, writes: usize) {
        self.elapsed += TICK;
        self.api.now += TICK;
        if !self.operator_down
            && (self.planned.0 != self.api.version || self.planned.1.is_some_and(|wake| wake <= self.api.now))
        {
            let plan = self.api.plan(&Kind::Shard.key("db"));
            self.planned = (if writes == usize::MAX { self.api.version } else { 0 }, plan.wake);
            self.api.run(&plan, writes);
        }
        self.run_kubelet();
        for name in self.agents.keys().cloned().collect::<Vec<_>>() {
            // Clients get their chance before the agent does, as after a thaw.
            self.write(&name);
            self.run_agent(&name);
        }
    }

    fn run_kubelet(&mut self) {
        let pods: Vec<Object> = self.api.of_kind(Kind::Pod).cloned().collect();
        self.agents.retain(|name, agent| pods.iter().any(|pod| pod.name() == name && pod.uid() == agent.pod_uid));
        self.volumes.retain(|name, _| {
            self.api.get(Kind::PersistentVolumeClaim, name).is_some() || self.agents.contains_key(name)
        });
        for pod in pods {
            let volume = self.volumes.entry(pod.name().into()).or_default();
            let agent = self.agents.entry(pod.name().into()).or_insert_with(|| {
                let (name, pod_uid) = (pod.name().to_owned(), pod.uid().to_owned());
                let incarnation = format!("{:?}", self.elapsed);
                let me = Identity {
                    address: name.clone(),
                    name,
                    pod_uid: pod_uid.clone(),
                    incarnation,
                    coordination: Coordination::Replication,
                    durable: true,
                };
                let mind = Mind::new(me, volume.disk.clone(), volume.log.is_some());
                Agent {
                    mind,
                    born: self.elapsed,
                    pod_uid,
                    engine: Engine::Stopped,
                    isolated: [false; 2],
                    frozen: false,
                }
            });
            if pod.terminating() {
                agent.mind.terminate(self.elapsed - agent.born);
            }
            let status = if agent.mind.is_ready() { "True" } else { "False" };
            if pod.condition("Ready").is_none_or(|ready| ready["status"] != status) {
                self.api.patch(pod.key(), &json!({"status": {"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": self.api.now}]}}));
            }
        }
        let leader =
            self.api.get(Kind::Service, "db-leader").map(|service| service.at("/spec/selector")[keys::TABLET].clone());
        let slice =
            json!({"metadata": {"labels": {keys::LEADER_OF: "db"}}, "endpoints": [{"targetRef": {"name": leader}}]});
        self.api.patch(Kind::EndpointSlice.key("db-leader"), &slice);
    }

    fn linked(&self, a: &str, b: &str) -> bool {
        [a, b].iter().all(|name| self.agents.get(*name).is_some_and(|agent| !agent.isolated[0] && !agent.frozen))
    }

    fn leaders_log(&self, follower: &str, leader: &str) -> Option<Log> {
        self.volumes
            .get(leader)?
            .log
            .clone()
            .filter(|_| self.linked(follower, leader) && self.agents[leader].engine != Engine::Stopped)
    }

    /// Lets a follower receive, unless its log has diverged. Returns whether it streams.
    fn receive(&mut self, name: &str) -> bool {
        let Engine::Following(leader, _) = &self.agents[name].engine else { return false };
        let own = self.volumes[name].log.as_ref().unwrap();
        let Some(log) = self.leaders_log(name, leader).filter(|log| log.starts_with(own)) else { return false };
        self.volumes.get_mut(name).unwrap().log = Some(log);
        true
    }

    /// One client write, wherever an engine would take it; and the check of guarantees 1 and 2.
    fn write(&mut self, name: &str) {
        let Some(Engine::Leading(term, quorum)) =
            self.agents.get(name).filter(|agent| !agent.frozen).map(|agent| agent.engine.clone())
        else {
            return;
        };
        self.serial += 1;
        self.volumes.get_mut(name).unwrap().log.as_mut().unwrap().push((term, self.serial));
        let follows = |member: &&String| {
            self.agents.get(*member).is_some_and(|agent| agent.engine == Engine::Following(name.into(), term))
        };
        let followers: Vec<&String> = quorum.members.iter().filter(follows).collect();
        // As few as the quorum allows, and not always the same.
        let turn = followers.iter().cycle().skip(self.serial as usize).take(followers.len());
        if turn.filter(|member| self.receive(member)).take(quorum.acks).count() == quorum.acks {
            let log = self.volumes[name].log.as_ref().unwrap();
            assert!(
                self.acknowledged.last().is_none_or(|(last, _)| *last <= term),
                "{name} acknowledged a write of term {term} after its successor"
            );
            assert!(
                self.acknowledged.iter().all(|entry| log.binary_search(entry).is_ok()),
                "{name} leads without an acknowledged write"
            );
            self.acknowledged.push((term, self.serial));
        }
    }

    fn run_agent(&mut self, name: &str) {
        let Some(agent) = self.agents.get(name).filter(|agent| !agent.frozen) else { return };
        let (now, online) = (self.elapsed - agent.born, !agent.isolated[1]);
        match self.record().filter(|_| online) {
            Some(record) => {
                let mind = &mut self.agent(name).mind;
                mind.hear_record(record, mind.is_uneasy(now).then_some(now), false, now);
            }
            None => self.agent(name).mind.miss_record(),
        }
        for (peer, address) in self.agents[name].mind.peers() {
            let answer = self
                .agents
                .get(&address)
                .filter(|_| self.linked(name, &address))
                .map(|other| other.mind.answer(self.elapsed - other.born));
            self.agent(name).mind.hear_peer(&peer, answer, now, now);
        }
        // Followers that no commit needed catch up now and then, so that logs differ when the leader fails.
        let streaming = match self.agents[name].engine.clone() {
            _ if self.elapsed.as_millis().is_multiple_of(1000) => self.receive(name),
            Engine::Following(leader, _) => self
                .leaders_log(name, &leader)
                .is_some_and(|log| log.starts_with(self.volumes[name].log.as_ref().unwrap())),
            _ => false,
        };
        if self.agents[name].engine != Engine::Stopped {
            let (end, writable) = (
                self.volumes[name].log.as_ref().unwrap().len() as u64,
                matches!(self.agents[name].engine, Engine::Leading(..)),
            );
            self.agent(name).mind.observe(
                Some(Observation { writable, streaming, flushed: end, applied: end, ..Observation::default() }),
                now,
                now,
            );
        }
        // Few actions a tick, so that faults fall between any two.
        for _ in 0..2 {
            let Some(action) = self.agent(name).mind.next(now) else { break };
            if action == Action::Exit {
                return self.api.remove(&Kind::Pod.key(name));
            }
            let result = self.perform(name, action).ok_or_else(|| "the leader is out of reach".to_owned());
            let (running, has_data) = (self.agents[name].engine != Engine::Stopped, self.volumes[name].log.is_some());
            self.agent(name).mind.done(result, running, has_data, now);
        }
        if let Some(report) = self.agents[name]
            .mind
            .report(now)
            .filter(|_| online && self.api.get(Kind::ConfigMap, "db.reports").is_some())
        {
            self.api.patch(Kind::ConfigMap.key("db.reports"), &json!({"data": {name: api::json(&report).to_string()}}));
        }
    }

    fn perform(&mut self, name: &str, action: Action) -> Option<Outcome> {
        let (mut volume, mut engine, mut outcome) =
            (self.volumes[name].clone(), self.agents[name].engine.clone(), Outcome::Done);
        match action {
            Action::Save(disk) => volume.disk = *disk,
            Action::Initialize => volume.log = Some(vec![(0, 0)]),
            Action::SetAside | Action::Discard => volume.log = None,
            Action::Start { .. } => engine = Engine::Fenced,
            Action::Measure => {
                (engine, outcome) = (Engine::Fenced, Outcome::EndOfLog(Some(volume.log.as_ref().unwrap().len() as u64)))
            }
            Action::Demote => {
                self.agents.keys().cloned().collect::<Vec<_>>().iter().for_each(|follower| _ = self.receive(follower));
                engine = Engine::Stopped;
            }
            Action::Kill | Action::Stop | Action::Suspend => engine = Engine::Stopped,
            Action::Clone { address, term, .. } | Action::Rewind { address, term, .. } => {
                (volume.log, engine) = (Some(self.leaders_log(name, &address)?), Engine::Following(address, term));
            }
            Action::Follow { address, term } | Action::StartFollowing { address, term } => {
                engine = Engine::Following(address, term)
            }
            Action::Promote { term, quorum, .. } | Action::SetQuorum { term, quorum } => {
                self.serial += 1;
                volume.log.as_mut().unwrap().push((term, self.serial));
                engine = Engine::Leading(term, quorum);
            }
            Action::Prepare | Action::CheckUpstream { .. } => {}
            other => panic!("{other:?} is not for a replication engine"),
        }
        self.volumes.insert(name.into(), volume);
        self.agent(name).engine = engine;
        Some(outcome)
    }

    pub fn crash_engine(&mut self, name: &str) {
        let now = self.elapsed - self.agents[name].born;
        let agent = self.agent(name);
        if std::mem::take(&mut agent.engine) != Engine::Stopped {
            agent.mind.engine_exited("killed".into(), now);
        }
    }
}
