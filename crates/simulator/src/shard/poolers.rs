//! A shard with poolers: their real decisions around a model of PgBouncer, under faults that crowd around a handover.

use std::sync::LazyLock;
use std::time::Duration;

use agent::pooler::state::{Action, PoolerState};
use api::{Kind, Object, keys};
use fastrand::Rng;
use planner::plan::preview::ideal;
use serde_json::json;

use super::agents::Engine;
use super::{API, Shard, TICK};
use crate::control::Trace;
use crate::hashes::PlanHash;

pub const GRACE_PERIOD: Duration = Duration::from_secs(30);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// A drain, and a few ticks on either side.
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Pooler {
    state: PoolerState,
    born: Duration,
    pod_uid: String,
    /// Where PgBouncer sends new queries, unless it is paused.
    serving: Option<String>,
    paused_at: Duration,
    /// The tablet on which a client keeps a transaction open, and until when.
    open: Option<(String, Duration)>,
    /// The tablet that has answered every call and taken writes, and since when.
    in_touch: Option<(String, Duration)>,
}

impl Pooler {
    fn new(pod: &Object, born: Duration) -> Self {
        let (state, pod_uid) = (PoolerState::new(pod.name(), GRACE_PERIOD), pod.uid().into());
        Self { state, born, pod_uid, serving: None, paused_at: born, open: None, in_touch: None }
    }

    fn has_been_in_touch(&self, tablet: &str, long: Duration, now: Duration) -> bool {
        self.in_touch.as_ref().is_some_and(|(other, since)| other == tablet && now >= *since + long)
    }
}

static READY: LazyLock<Vec<Shard>> = LazyLock::new(|| {
    let ready = |(replicas, durability)| {
        let (tls, pooler) = (json!({"mode": "Off"}), json!({"image": "p"}));
        Shard::settled(
            json!({"engine": "postgres", "replicas": replicas, "durability": durability, "tls": tls, "pooler": pooler}),
        )
    };
    [(3, "Sync"), (3, "Sync"), (2, "Async"), (1, "Async")].map(ready).into()
});

pub fn schedule(rng: &mut Rng, trace: Trace) -> PlanHash {
    let mut shard = rng.choice(&*READY).unwrap().clone();
    shard.control = shard.control.traced(trace);
    for _ in 0..rng.usize(1..4) {
        if rng.bool() {
            shard.open_transaction(rng);
        }
        shard.plan_a_change(rng);
        (0..rng.u8(..12)).for_each(|_| shard.tick());
        shard.disturb(rng);
        (0..rng.u8(..48)).for_each(|_| shard.tick());
    }
    shard.settle();
    shard.serves_without_the_control_plane();
    let leader = Some(shard.leader());
    assert_eq!(shard.poolers.len(), 2, "guarantee 6: a pooler is left over or missing");
    assert!(shard.poolers.values().all(|pooler| pooler.serving == leader), "guarantee 12: a pooler ends up paused");
    shard.control.hash
}

impl Shard {
    fn open_transaction(&mut self, rng: &mut Rng) {
        let until = self.elapsed + TICK * rng.u32(1..40);
        if let Some(pooler) = self.poolers.values_mut().next() {
            pooler.open = pooler.serving.clone().map(|tablet| (tablet, until));
        }
    }

    fn plan_a_change(&mut self, rng: &mut Rng) {
        let (leader, version) = (Kind::Pod.key(self.leader()), self.control.store.version);
        match rng.u8(..4) {
            0 => {
                self.checker.may_lose |= self.object().text("/spec/durability") == Some("Async");
                self.control.store.delete(leader);
            }
            1 => self.change(json!({"restartToken": version.to_string()})),
            _ => {
                let spec = json!({"spec": {"shard": "db", "timeout": "20s"}});
                self.control.store.patch(Kind::Switchover.key(format!("move-{version}")), &spec);
            }
        }
    }

    fn disturb(&mut self, rng: &mut Rng) {
        let Some(pooler) = rng.choice(self.poolers.keys()).cloned() else { return };
        let fault = rng.u8(..12);
        self.control.note(|| format!("FAULT {fault} of a pooler's schedule, on {pooler}"));
        match fault {
            0 => _ = self.frozen.insert(pooler),
            1 => _ = self.poolers.remove(&pooler),
            2 => self.control.store.delete(Kind::Pod.key(pooler)),
            3 => self.blocked.push((pooler, self.leader())),
            4 => self.blocked.push((pooler, API.into())),
            5 => self.change(json!({"pooler": {"image": self.control.store.version.to_string()}})),
            6 | 7 => {
                self.checker.may_lose |= self.object().text("/spec/durability") == Some("Async");
                self.control.down = true;
                let everybody = self.names().into_iter().chain(self.poolers.keys().cloned());
                self.blocked.extend(everybody.filter(|_| fault == 7).map(|name| (name, API.into())));
            }
            _ => self.strike_at_random(&self.leader(), rng),
        }
    }

    pub(super) fn run_poolers(&mut self) {
        let store = &mut self.control.store;
        self.poolers.retain(|name, pooler| store.get(Kind::Pod, name).is_some_and(|pod| pod.uid() == pooler.pod_uid));
        let pods: Vec<Object> =
            store.of_kind(Kind::Pod).filter(|pod| pod.label(keys::POOLER).is_some()).cloned().collect();
        for pod in pods {
            let mut pooler = self.poolers.remove(pod.name()).unwrap_or_else(|| Pooler::new(&pod, self.elapsed));
            if self.frozen.contains(pod.name()) {
                pooler.in_touch = None;
            } else if !self.run_pooler(&pod, &mut pooler) {
                self.control.store.remove(&pod.key());
                continue;
            }
            let status = if pooler.state.is_ready() { "True" } else { "False" };
            self.control
                .store
                .patch(pod.key(), &json!({"status": {"conditions": [{"type": "Ready", "status": status}]}}));
            self.poolers.insert(pod.name().into(), pooler);
        }
        ideal::run_poolers(&mut self.control.store, "db");
    }

    /// Returns false once it has exited.
    fn run_pooler(&mut self, pod: &Object, pooler: &mut Pooler) -> bool {
        let (name, now) = (pod.name(), self.elapsed - pooler.born);
        if pod.terminating() {
            pooler.state.terminate(now);
        }
        if let Some(record) = self.record.clone().filter(|_| self.is_open(name, API)) {
            pooler.state.on_record(record, false);
        }
        self.call_tablets(name, pooler);
        pooler.open.take_if(|(tablet, until)| self.elapsed >= *until || !self.engine_leads(tablet));
        for _ in 0..3 {
            if pooler.state.wants_count(now) {
                pooler.state.on_count(pooler.open.iter().map(|(tablet, _)| tablet.clone()).collect());
            }
            let Some(action) = pooler.state.next(now) else { break };
            self.control.note(|| format!("{name}: {action:?}"));
            match &action {
                Action::Start | Action::Pause => (pooler.serving, pooler.paused_at) = (None, self.elapsed),
                Action::Resume(address) => pooler.serving = Some(address.clone()),
                Action::CutOff(_) => pooler.open = None,
                Action::TurnAway => {}
                Action::Exit => return false,
            }
            pooler.state.on_done(action, now);
        }
        if let Some((tablet, _)) = pooler.in_touch.as_ref().filter(|_| !pod.terminating()) {
            let is_stuck = pooler.serving.is_none() && self.elapsed > pooler.paused_at + LONGEST_PAUSE;
            let is_needless = is_stuck && pooler.has_been_in_touch(tablet, LONGEST_PAUSE, self.elapsed);
            assert!(!is_needless, "guarantee 12: {name} stays paused while {tablet} takes writes");
        }
        true
    }

    fn call_tablets(&mut self, name: &str, pooler: &mut Pooler) {
        let mut writer = None;
        for (tablet, address) in pooler.state.tablets() {
            let is_reached = self.is_open(name, &address) && !self.frozen.contains(&address);
            let leader_status = self.agents.get_mut(&address).filter(|_| is_reached).map(|agent| {
                agent.state.on_pooler_call(pooler.state.call(&tablet), self.elapsed - agent.born);
                agent.state.leader_status(self.elapsed - agent.born)
            });
            if leader_status.is_some() && self.engine_leads(&address) {
                writer = Some(address.clone());
            }
            pooler.state.on_leader_status(&tablet, &address, leader_status, self.elapsed - pooler.born);
        }
        let since =
            pooler.in_touch.take().filter(|(tablet, _)| Some(tablet) == writer.as_ref()).map(|(_, since)| since);
        pooler.in_touch = writer.map(|tablet| (tablet, since.unwrap_or(self.elapsed)));
    }

    fn engine_leads(&self, tablet: &str) -> bool {
        self.agents.get(tablet).is_some_and(|agent| matches!(agent.engine, Engine::Leading(..)))
    }

    /// A leader stops of its own accord only once the poolers that it hears from have paused, and have had time to drain.
    pub(super) fn check_poolers_have_drained(&self, tablet: &str) {
        let heard = self.poolers.iter().filter(|(_, it)| it.has_been_in_touch(tablet, LONGEST_PAUSE, self.elapsed));
        for (name, pooler) in heard {
            assert!(pooler.serving.is_none(), "guarantee 12: {tablet} stops while {name} sends it queries");
            let has_had_time = self.elapsed + TICK >= pooler.paused_at + DRAIN_TIMEOUT;
            assert!(pooler.open.is_none() || has_had_time, "guarantee 12: {tablet} cuts a transaction of {name} short");
        }
    }
}
