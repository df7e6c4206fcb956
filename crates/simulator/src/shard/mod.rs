//! A shard: the real planner and the agents' real decisions, around models of the kubelet and the engine.

mod agents;
mod checker;
mod consensus;
mod faults;
mod group;
mod outside;
mod poolers;
mod races;
mod refusals;
mod replication;
mod split;
mod stories;
mod transfers;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use agent::tablet::EngineMember;
use api::engine::Coordination;
use api::{Kind, Object, keys, text};
use planner::plan::preview::Store;
use planner::plan::preview::ideal;
use protocol::{RECORD_KEY, Report, ShardRecord};
use serde_json::{Value, json};

use self::agents::{Agent, Volume};
use self::checker::Checker;
pub use self::faults::schedule;
pub use self::poolers::schedule as pooled;
pub use self::split::schedule as split;
pub use self::transfers::{STRUCK, schedule as transfers};
use crate::control::Control;

const TICK: Duration = Duration::from_millis(250);
/// Stands for the API server at one end of a link.
const API: &str = "api";
const RECORD: &str = "db.shard-record";
const REPORTS: &str = "db.reports";

#[derive(Clone, Default)]
pub struct Shard {
    control: Control,
    checker: Checker,
    coordination: Coordination,
    /// A consensus engine's own membership.
    members: Vec<EngineMember>,
    agents: BTreeMap<String, Agent>,
    volumes: BTreeMap<String, Volume>,
    poolers: BTreeMap<String, poolers::Pooler>,
    /// The record as last stored.
    record: Option<ShardRecord>,
    /// In a Cluster, every shard's record in its place.
    others: BTreeMap<String, ShardRecord>,
    /// Links that are cut, from the end that would open them.
    blocked: Vec<(String, String)>,
    /// Tablets that run nothing for now, neither agent nor engine.
    frozen: BTreeSet<String>,
    /// Tablets whose engine receives no log, although it seems connected.
    starved: BTreeSet<String>,
    /// Tablets whose node is off.
    lost: BTreeSet<String>,
    /// Every report so far, any of which may arrive again.
    sent: Vec<(String, Report)>,
    /// Tablets whose answer to an earlier election will arrive again in the next.
    echoing: BTreeSet<String>,
    promotions_fail: bool,
    outside: outside::Outside,
    elapsed: Duration,
    serial: u64,
}

fn read_record(store: &Store) -> Option<ShardRecord> {
    serde_json::from_str(text(&store.get(Kind::ConfigMap, RECORD)?.body["data"][RECORD_KEY])).ok()
}

impl Shard {
    fn ready(replicas: u32, durability: &str) -> Self {
        Self::settled(json!({"engine": "postgres", "replicas": replicas, "durability": durability}))
    }

    fn settled(spec: Value) -> Self {
        let coordination = if spec["engine"] == "etcd" { Coordination::Consensus } else { Coordination::Replication };
        let mut shard = Self { coordination, checker: Checker::new(coordination), ..Self::default() };
        let storage = json!({"size": "1Gi", "whenRetired": "Delete"});
        shard.change(json!({"image": "a", "storage": storage, "minReadySeconds": 0, "durability": "Sync"}));
        shard.change(spec);
        shard.settle();
        shard
    }

    fn is_consensus(&self) -> bool {
        self.coordination == Coordination::Consensus
    }

    fn has_pooler(&self) -> bool {
        self.control.store.get(Kind::Shard, "db").is_some_and(|shard| shard.at("/spec/pooler").is_object())
    }

    fn change(&mut self, spec: Value) {
        self.control.store.patch(Kind::Shard.key("db"), &json!({"spec": spec}));
    }

    fn object(&self) -> &Object {
        self.control.store.get(Kind::Shard, "db").unwrap()
    }

    fn record(&self) -> &ShardRecord {
        self.record.as_ref().unwrap()
    }

    fn leader(&self) -> String {
        self.record().last_leader().unwrap().into()
    }

    fn names(&self) -> Vec<String> {
        self.agents.keys().cloned().collect()
    }

    fn pass(&mut self, seconds: u32) {
        (0..seconds * 4).for_each(|_| self.tick());
    }

    /// Ends every fault, and runs until the shard is ready, takes writes and plans nothing.
    #[track_caller]
    fn settle(&mut self) {
        self.control.note(|| "every fault ends".into());
        self.heal();
        self.control.heal(&mut |step, store| self.checker.wrote(step, store));
        for _ in 0..400 {
            let before = (self.control.store.version, self.checker.acknowledged.len());
            self.pass(1);
            let is_open = |request: &Object| request.text("/status/finishedAt").is_none();
            let quiet =
                self.control.store.version == before.0 && !self.control.store.of_kind(Kind::Switchover).any(is_open);
            if quiet && self.checker.acknowledged.len() == before.1 + 4 && self.control.is_converged() {
                let replicas = self.object().count("/spec/replicas") + self.object().count("/spec/pools/0/replicas");
                return self.checker.at_rest(&self.control.store, replicas as usize, &self.members);
            }
        }
        self.control.assert_converged();
        panic!("guarantee 9: it is ready, but takes no writes or does not fall silent");
    }

    fn tick(&mut self) {
        self.tick_operator();
        self.tick_tablets();
    }

    fn tick_operator(&mut self) {
        self.elapsed += TICK;
        self.control.store.world.now += TICK;
        self.control.reconcile(&mut |step, store| self.checker.wrote(step, store));
        if std::mem::take(&mut self.control.store.touched).contains(&Kind::ConfigMap.key(RECORD)) {
            self.record = read_record(&self.control.store);
        }
    }

    fn tick_tablets(&mut self) {
        self.run_kubelet();
        self.run_jobs();
        self.checker.pods(&self.control.store);
        let is_sync = self.object().text("/spec/durability") == Some("Sync");
        for name in self.names().iter().filter(|name| !self.frozen.contains(*name)).collect::<Vec<_>>() {
            // After a thaw, clients may get their chance before the agent does. Asynchronous shards assume otherwise.
            if is_sync {
                self.write(name);
            }
            self.run_agent(name);
            if !is_sync {
                self.write(name);
            }
        }
        if self.has_pooler() {
            self.run_poolers();
        }
        self.echo();
        self.checker.volumes(&self.volumes, &self.members);
    }

    /// Routers only start and stop here. `commits.rs` models what they do.
    fn run_routers(&mut self) {
        let store = &mut self.control.store;
        for pod in Vec::from_iter(store.of_kind(Kind::Pod).filter(|pod| pod.label(keys::ROUTER).is_some()).cloned()) {
            if pod.terminating() {
                store.remove(&pod.key());
            } else if pod.true_condition("Ready").is_none() {
                store.patch(pod.key(), &json!({"status": ideal::running(store.world.now)}));
            }
        }
    }

    fn run_kubelet(&mut self) {
        let has_pooler = self.has_pooler();
        let store = &mut self.control.store;
        self.agents.retain(|name, agent| {
            !self.lost.contains(name) && store.get(Kind::Pod, name).is_some_and(|pod| pod.uid() == agent.pod_uid)
        });
        self.volumes
            .retain(|name, _| store.get(Kind::PersistentVolumeClaim, name).is_some() || self.agents.contains_key(name));
        let mut changes = Vec::new();
        for pod in
            store.of_kind(Kind::Pod).filter(|pod| pod.label(keys::TABLET).is_some() && !self.lost.contains(pod.name()))
        {
            if !self.agents.contains_key(pod.name()) {
                let volume = self.volumes.entry(pod.name().into()).or_default();
                let claim = store.get(Kind::PersistentVolumeClaim, pod.name()).map(|claim| claim.uid().to_owned());
                if volume.claim.is_some() && claim.is_some() && volume.claim != claim {
                    *volume = Volume::default();
                }
                volume.claim = claim;
                let mut agent = Agent::new(pod, volume, self.coordination, self.elapsed);
                if has_pooler {
                    agent.state.note_pod(poolers::GRACE_PERIOD, false);
                }
                self.agents.insert(pod.name().into(), agent);
            }
            let agent = self.agents.get_mut(pod.name()).unwrap();
            if pod.terminating() {
                agent.state.terminate(self.elapsed - agent.born);
            }
            let status = if agent.state.is_ready() { "True" } else { "False" };
            if pod.condition("Ready").is_none_or(|ready| ready["status"] != status) {
                changes.push((pod.key(), json!({"status": {"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": store.world.now}]}})));
            }
        }
        let leader = store.get(Kind::Service, "db-leader").map(|service| &service.at("/spec/selector")[keys::TABLET]);
        if leader != store.get(Kind::EndpointSlice, "db").map(|slice| slice.at("/endpoints/0/targetRef/name"))
            && leader.is_some()
        {
            changes.push((Kind::EndpointSlice.key("db"), json!({"metadata": {"labels": {keys::LEADER_OF: "db"}}, "endpoints": [{"targetRef": {"name": leader}}]})));
        }
        changes.into_iter().for_each(|(key, patch)| store.patch(key, &patch));
    }
}
