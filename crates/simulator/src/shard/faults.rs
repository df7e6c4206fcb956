//! What a schedule does to a shard.

use std::sync::LazyLock;

use api::{Key, Kind, Object, keys};
use fastrand::Rng;
use protocol::Report;
use serde_json::json;

use super::agents::Engine;
use super::{API, REPORTS, Shard};
use crate::control::Trace;
use crate::hashes::PlanHash;

static READY: LazyLock<Vec<Shard>> = LazyLock::new(|| {
    let replicated =
        [(3, "Sync"), (3, "Sync"), (3, "Sync"), (2, "Sync"), (4, "Sync"), (3, "Async"), (3, "Async"), (2, "Async")];
    let with_pool = |engine, replicas, kind| json!({"engine": engine, "replicas": replicas, "pools": [{"name": "side", "type": kind, "replicas": 1}]});
    let others = [
        with_pool("postgres", 3, "ReadOnly"),
        with_pool("etcd", 2, "Voter"),
        json!({"engine": "etcd", "replicas": 3}),
        json!({"engine": "etcd", "replicas": 3}),
    ];
    let replicated = replicated.map(|(replicas, durability)| Shard::ready(replicas, durability));
    replicated.into_iter().chain(others.map(Shard::settled)).collect()
});

#[derive(Clone, Copy, Debug)]
enum Fault {
    CrashEngine,
    HangEngine,
    LoseReply,
    CrashAgent,
    /// The volume comes back empty. A shard survives one of these only, so it is a schedule's first fault or none.
    LoseDisk,
    LoseNode,
    Freeze,
    /// Some of a tablet's links are cut, each in one direction.
    Partition,
    /// Nobody reaches it and it reaches no API server, while it still reaches its peers.
    Shun,
    Heal,
    ReplayReport,
    Echo,
    Operator,
    ToggleOperator,
    DeletePod,
    /// Raises a pod's generation, as `kubectl debug` does.
    DebugPod,
    Switchover,
    Resize,
    Retire,
    Replace,
    /// Changes the image, or changes it back.
    Release,
    DeleteAndApplyAgain,
}

const FAULTS: &[Fault] = {
    use Fault::*;
    &[
        CrashEngine,
        HangEngine,
        LoseReply,
        CrashAgent,
        LoseNode,
        Freeze,
        Partition,
        Partition,
        Shun,
        Heal,
        ReplayReport,
        Echo,
        Operator,
        Operator,
        Operator,
        ToggleOperator,
        DeletePod,
        DebugPod,
        Switchover,
        Resize,
        Retire,
        Replace,
        Release,
        DeleteAndApplyAgain,
    ]
};

pub fn schedule(rng: &mut Rng, trace: Trace) -> PlanHash {
    let mut shard = rng.choice(&*READY).unwrap().clone();
    shard.control = shard.control.traced(trace);
    shard.control.note(|| format!("it begins with {}", shard.object().at("/spec")));
    for round in 0..rng.usize(3..7) {
        // Half of all faults strike the leader.
        let victim =
            rng.choice(shard.record().tablets.keys()).filter(|_| rng.bool()).cloned().unwrap_or_else(|| shard.leader());
        let loses_disk = round == 0 && shard.agents.len() > 2 && rng.u8(..10) == 0;
        shard.strike(if loses_disk { Fault::LoseDisk } else { *rng.choice(FAULTS).unwrap() }, &victim, rng);
        let ticks = if rng.bool() { rng.u8(1..6) } else { rng.u8(6..36) };
        (0..ticks).for_each(|_| shard.tick());
    }
    shard.settle();
    if rng.u8(..8) == 0 {
        shard.serves_without_the_control_plane();
    }
    shard.control.hash
}

impl Shard {
    pub(super) fn strike_at_random(&mut self, victim: &str, rng: &mut Rng) {
        self.strike(*rng.choice(FAULTS).unwrap(), victim, rng);
    }

    fn strike(&mut self, fault: Fault, victim: &str, rng: &mut Rng) {
        use Fault::*;
        self.control.note(|| format!("FAULT {fault:?} {victim}"));
        // With the operator away, a deleted leader cannot hand over, and that is a failover too.
        let unplanned = matches!(
            fault,
            CrashEngine
                | HangEngine
                | LoseReply
                | CrashAgent
                | LoseDisk
                | LoseNode
                | Freeze
                | Partition
                | Shun
                | ToggleOperator
                | DeleteAndApplyAgain
                | DeletePod
        );
        self.checker.may_lose |= unplanned && self.object().text("/spec/durability") == Some("Async");
        let (pod, others) = (Kind::Pod.key(victim), self.names().into_iter().filter(|name| name != victim));
        let store = &mut self.control.store;
        match fault {
            CrashEngine => self.crash_engine(victim),
            CrashAgent => drop(self.agents.remove(victim)),
            HangEngine => {
                self.agents.get_mut(victim).into_iter().for_each(|agent| agent.hung = agent.engine != Engine::Stopped)
            }
            LoseReply => self.agents.get_mut(victim).into_iter().for_each(|agent| agent.loses_reply = true),
            LoseDisk => self.lose_disk(victim),
            LoseNode => drop(self.lost.insert(victim.into())),
            Freeze => drop(self.frozen.insert(victim.into())),
            Partition => {
                let links = others
                    .chain([API.into()])
                    .flat_map(|other| [(victim.into(), other.clone()), (other, victim.into())]);
                self.blocked.extend(links.filter(|_| rng.u8(..3) > 0));
                self.control.note(|| format!("cut: {:?}", self.blocked));
            }
            Shun => {
                self.blocked.extend(others.map(|other| (other, victim.into())).chain([(victim.into(), API.into())]))
            }
            Heal => self.heal(),
            ReplayReport => self.replay(rng.choice(&self.sent).unwrap().clone()),
            Echo => self.echoing.extend([victim.into()].into_iter().chain(others.filter(|_| rng.bool()))),
            Operator => {
                let kinds =
                    [Kind::Shard, Kind::ConfigMap, Kind::Pod, Kind::PersistentVolumeClaim, Kind::Switchover, Kind::Job];
                self.control.misbehave(rng, &kinds, &mut |step, store| self.checker.wrote(step, store));
            }
            ToggleOperator => self.control.down ^= true,
            DeletePod => store.delete(pod),
            DebugPod => self.debug_pod(victim),
            Switchover => {
                let spec = json!({"shard": "db", "timeout": "20s", "candidate": rng.choice(others.collect::<Vec<_>>()).filter(|_| rng.bool())});
                store.patch(Kind::Switchover.key(format!("move-{}", store.version)), &json!({"spec": spec}));
            }
            Resize => self.change(json!({"replicas": rng.u8(1..=5)})),
            Retire => {
                self.change(json!({"replicas": self.object().count("/spec/replicas").max(2) - 1, "retire": [victim]}))
            }
            Replace if store.at(&pod).is_some() => {
                store.patch(pod, &json!({"metadata": {"annotations": {keys::REPLACE: "yes"}}}))
            }
            Replace => {}
            Release => {
                self.change(json!({"image": if self.object().text("/spec/image") == Some("a") { "b" } else { "a" }}))
            }
            DeleteAndApplyAgain => self.delete_and_apply_again(),
        }
    }

    pub(super) fn heal(&mut self) {
        self.blocked.clear();
        self.frozen.clear();
        self.lost.clear();
        self.starved.clear();
        self.promotions_fail = false;
        self.agents.values_mut().for_each(|agent| (agent.hung, agent.loses_reply) = (false, false));
    }

    pub(super) fn debug_pod(&mut self, name: &str) {
        if let Some(pod) = self.control.store.get(Kind::Pod, name) {
            self.control.store.patch(pod.key(), &json!({"metadata": {"generation": pod.generation() + 1}}));
        }
    }

    pub(super) fn lose_disk(&mut self, name: &str) {
        self.agents.remove(name);
        *self.volume(name) = Default::default();
    }

    /// The agent notices, and reports again if it can.
    pub(super) fn replay(&mut self, (name, report): (String, Report)) {
        self.control.note(|| format!("a report of {name} from term {} arrives again", report.term));
        if self.control.store.get(Kind::ConfigMap, REPORTS).is_some() {
            self.control
                .store
                .patch(Kind::ConfigMap.key(REPORTS), &json!({"data": {&name: json!(report).to_string()}}));
        }
        self.agents.get_mut(&name).into_iter().for_each(|agent| agent.published = None);
    }

    pub(super) fn echo(&mut self) {
        let Some(term) = self.record.as_ref().filter(|record| record.leader().is_none()).map(|record| record.term)
        else {
            return;
        };
        for name in std::mem::take(&mut self.echoing) {
            let is_answer = |(sender, report): &&(String, Report)| {
                *sender == name && report.position.is_some() && report.term < term
            };
            self.sent.iter().rfind(is_answer).cloned().into_iter().for_each(|answer| self.replay(answer));
        }
    }

    fn delete_and_apply_again(&mut self) {
        let (spec, store) = (self.object().at("/spec").clone(), &mut self.control.store);
        let owned = store
            .world
            .objects
            .values()
            .flatten()
            .filter(|object| object.kind == Kind::Shard || !object.list("/metadata/ownerReferences").is_empty());
        owned.map(Object::key).collect::<Vec<Key>>().into_iter().for_each(|key| store.delete(key));
        self.agents.values_mut().for_each(|agent| agent.published = None);
        self.change(spec);
    }

    pub(super) fn serves_without_the_control_plane(&mut self) {
        self.control.note(|| "the operator and the API server go away".into());
        self.control.down = true;
        self.blocked
            .extend(self.names().into_iter().chain(self.poolers.keys().cloned()).map(|name| (name, API.into())));
        let before = self.checker.acknowledged.len();
        self.pass(8);
        assert_eq!(self.checker.acknowledged.len(), before + 32, "guarantee 7: writes stopped");
    }
}
