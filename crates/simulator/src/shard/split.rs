//! A Cluster's one shard is split in two under faults, while clients write to every tablet that lets them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use api::names;
use api::object::{Key, Kind, Object, text};
use api::reason::Reason;
use fastrand::Rng;
use protocol::key_range::KeyRange;
use protocol::record::{RECORD_KEY, ShardRecord};
use protocol::split::SplitStage;
use serde_json::json;

use super::agents::{Engine, Entry};
use super::{API, Shard, TICK};
use crate::control::Trace;
use crate::hashes::PlanHash;

const PARENT: &str = "shop-db";
/// The ids of a key in each half.
const KEYS: [&str; 2] = ["3f00000000000000000", "c100000000000000000"];

#[derive(Clone, Default)]
struct Group {
    sim: Shard,
    keys: BTreeMap<&'static str, KeyHistory>,
    /// Set once an asynchronous shard has met a fault that nobody planned.
    may_lose: bool,
}

/// What clients have seen of one key.
#[derive(Clone, Default)]
struct KeyHistory {
    /// Those that have acknowledged a write of it, in order.
    shards: Vec<String>,
    last: Option<Entry>,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    CrashEngine,
    CrashAgent,
    HangEngine,
    Freeze,
    Partition,
    /// Its agent hears of the others, and its engine receives nothing.
    Starve,
    DeletePod,
    ToggleOperator,
    Operator,
}

const FAULTS: [Fault; 10] = {
    use Fault::*;
    [CrashEngine, CrashAgent, HangEngine, Freeze, Partition, Starve, Starve, DeletePod, ToggleOperator, Operator]
};

static READY: LazyLock<Vec<Group>> =
    LazyLock::new(|| [(3, "Sync"), (2, "Sync"), (2, "Async"), (1, "Async")].map(Group::ready).into());

pub fn schedule(rng: &mut Rng, trace: Trace) -> PlanHash {
    let mut group = rng.choice(&*READY).unwrap().clone();
    group.sim.control = group.sim.control.traced(trace);
    group.set_shards(2);
    // Most of what can go wrong does so around the cut-over, which is over in a few ticks.
    if rng.u8(..4) > 0 {
        group.run_until(|group| group.sim.others[PARENT].is_stopping_for_split());
    }
    if rng.u8(..4) == 0 {
        group.starve_a_child(rng);
    }
    let mut is_reverted = false;
    for _ in 0..rng.usize(1..5) {
        let ticks = if rng.u8(..4) > 0 { rng.u8(..4) } else { rng.u8(4..40) };
        (0..ticks).for_each(|_| group.tick());
        if rng.u8(..12) == 0 {
            is_reverted ^= true;
            group.set_shards(if is_reverted { 1 } else { 2 });
        } else {
            group.strike(rng);
        }
    }
    (0..rng.u8(..60)).for_each(|_| group.tick());
    group.settle();
    let was_split = group.keys.values().all(|key| key.shards.len() == 2);
    assert!(was_split || is_reverted, "guarantee 9: the split never happens");
    group.sim.control.hash
}

impl Group {
    fn ready((replicas, durability): (u32, &str)) -> Self {
        let db = json!({"name": "db", "engine": "postgres", "image": "a", "replicas": replicas, "durability": durability,
            "storage": {"size": "1Gi"}, "minReadySeconds": 0, "tls": {"mode": "Off"}, "sharding": {"column": "tenant"}});
        let mut group = Self::default();
        group.sim.control.store.patch(Kind::Cluster.key("shop"), &json!({"spec": {"tablets": [db]}}));
        group.settle();
        group
    }

    fn set_shards(&mut self, count: u32) {
        self.sim.control.note(|| format!("the spec asks for {count} shards"));
        self.sim
            .control
            .store
            .edit(Kind::Cluster.key("shop"), |body| body["spec"]["tablets"][0]["shards"] = count.into());
    }

    fn is_sync(&self) -> bool {
        self.sim.control.store.get(Kind::Cluster, "shop").unwrap().at("/spec/tablets/0/durability") == "Sync"
    }

    #[track_caller]
    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        for _ in 0..1200 {
            self.tick();
            self.follow_advice();
            if is_done(self) {
                return;
            }
        }
        self.sim.control.assert_converged();
        panic!("guarantee 9: it is ready, but not where it should be");
    }

    /// A revert that came after the cut-over stalls the Cluster until the ranges are put back.
    fn follow_advice(&mut self) {
        let cluster = self.sim.control.store.get(Kind::Cluster, "shop").unwrap();
        let stall = cluster.true_condition("Stalled").filter(|_| cluster.observed());
        if stall.is_some_and(|stall| stall["reason"] == Reason::RangesUnreachable.as_str()) {
            self.set_shards(2);
        }
    }

    /// Ends every fault, and runs until the shard map leads each key to the shard that takes its writes.
    fn settle(&mut self) {
        self.sim.control.note(|| "every fault ends".into());
        self.sim.heal();
        self.sim.control.heal(&mut |_, _| ());
        let before = self.sim.serial;
        self.run_until(|group| {
            let is_routed = |key: &&str| {
                let history =
                    group.keys.get(key).filter(|history| history.last.is_some_and(|last| last.serial > before));
                history.is_some_and(|history| history.shards.last() == group.serving(key).as_ref())
            };
            KEYS.iter().all(is_routed) && group.sim.control.is_converged()
        });
    }

    fn serving(&self, key: &str) -> Option<String> {
        let map = self.sim.control.store.get(Kind::ConfigMap, "shop-db-shards")?;
        let map: serde_json::Value = serde_json::from_str(text(&map.body["data"]["shards.json"])).ok()?;
        let holds = |entry: &&serde_json::Value| text(&entry["keyRange"]).parse::<KeyRange>().unwrap().contains(key);
        let entry = map["shards"].as_array()?.iter().filter(holds).find(|entry| entry["serving"] == true)?;
        Some(text(&entry["shard"]).into())
    }

    fn tick(&mut self) {
        let sim = &mut self.sim;
        sim.elapsed += TICK;
        sim.control.store.world.now += TICK;
        sim.control.reconcile(&mut |_, _| ());
        self.collect_garbage();
        self.read_records();
        self.sim.run_kubelet();
        self.sim.agents.values_mut().for_each(|agent| agent.state.introduce(TICK, false));
        for name in self.sim.names().iter().filter(|name| !self.sim.frozen.contains(*name)).collect::<Vec<_>>() {
            self.sim.run_agent(name);
            let elapsed = self.sim.elapsed;
            let Some(agent) = self.sim.agents.get_mut(name) else { continue };
            let now = elapsed - agent.born;
            if let Some(maintenance) = agent.state.maintenance(now) {
                agent.state.on_maintenance(maintenance, Ok(0), now, now);
            }
            self.write(name);
        }
    }

    fn collect_garbage(&mut self) {
        let store = &mut self.sim.control.store;
        let is_orphan = |object: &&Object| {
            let owner = object.list("/metadata/ownerReferences").first().filter(|owner| owner["kind"] == "Shard");
            owner.is_some_and(|owner| {
                store.get(Kind::Shard, text(&owner["name"])).is_none_or(|it| owner["uid"] != it.uid())
            })
        };
        let orphans: Vec<Key> = store.world.objects.values().flatten().filter(is_orphan).map(Object::key).collect();
        orphans.into_iter().for_each(|key| store.delete(key));
    }

    fn read_records(&mut self) {
        let store = &mut self.sim.control.store;
        for key in std::mem::take(&mut store.touched).iter().filter(|key| key.kind == Kind::ConfigMap) {
            if let Some((shard, map)) = key.name.strip_suffix(&names::record("Shard", "")).zip(store.at(key)) {
                let record: ShardRecord = serde_json::from_str(text(&map.body["data"][RECORD_KEY])).unwrap();
                let before = self.sim.others.insert(shard.into(), record.clone());
                let is_taken_back =
                    before.is_some_and(|before| before.identity == record.identity && before.was_split());
                assert!(
                    !is_taken_back || record.split_stage() == Some(&SplitStage::Done),
                    "guarantee 11: a cut-over is taken back"
                );
            }
        }
    }

    /// Each key has at most one writable shard: it moves on once, with every write, and never back.
    fn write(&mut self, tablet: &str) {
        let shard = self.sim.agents[tablet].shard.clone();
        let object = self.sim.control.store.get(Kind::Shard, &shard);
        let range: KeyRange = object.and_then(|shard| shard.parse("/spec/keyRange")).unwrap_or_default();
        if !self.sim.engine_runs(tablet) || !self.sim.replicate(tablet) {
            return;
        }
        let log = self.sim.log(tablet);
        for key in KEYS.into_iter().filter(|key| range.contains(key)) {
            let history = self.keys.entry(key).or_default();
            if history.shards.last() != Some(&shard) {
                let earlier = &history.shards;
                assert!(!earlier.contains(&shard), "guarantee 11: {tablet} takes writes of {key} after {earlier:?}");
                history.shards.push(shard.clone());
            }
            let lost = history.last.filter(|last| log.binary_search(last).is_err());
            assert!(
                self.may_lose || lost.is_none(),
                "guarantee 1: {tablet} leads without the acknowledged write {lost:?}"
            );
            history.last = log.last().copied();
        }
    }

    /// Its tablets have shown that they keep up, and then miss the parent's last writes.
    fn starve_a_child(&mut self, rng: &mut Rng) {
        (0..rng.u8(..6)).for_each(|_| self.tick());
        let child = self.sim.agents.iter().filter(|(_, agent)| agent.shard == "shop-db-x-80");
        self.sim.starved.extend(child.map(|(name, _)| name.clone()));
        self.sim.control.note(|| "FAULT a whole child is starved".into());
    }

    fn strike(&mut self, rng: &mut Rng) {
        use Fault::*;
        let names = self.sim.names();
        let leader = self.sim.others[PARENT].last_leader().filter(|_| rng.u8(..3) == 0).map(String::from);
        let Some(victim) = leader.or_else(|| rng.choice(&names).cloned()) else { return };
        let fault = *rng.choice(&FAULTS).unwrap();
        // A child that has yet to serve has no writes to lose.
        let has_writes = victim
            .rsplit_once('-')
            .and_then(|(shard, _)| self.sim.others.get(shard))
            .is_some_and(|it| it.parent.is_none());
        self.may_lose |=
            !self.is_sync() && !matches!(fault, Operator) && (has_writes || self.sim.others[PARENT].was_split());
        let sim = &mut self.sim;
        sim.control.note(|| format!("FAULT {fault:?} {victim}"));
        match fault {
            CrashEngine => sim.crash_engine(&victim),
            CrashAgent => drop(sim.agents.remove(&victim)),
            HangEngine => {
                sim.agents.get_mut(&victim).into_iter().for_each(|agent| agent.hung = agent.engine != Engine::Stopped)
            }
            Freeze => drop(sim.frozen.insert(victim)),
            Partition => {
                let links = names
                    .into_iter()
                    .chain([API.into()])
                    .flat_map(|it| [(victim.clone(), it.clone()), (it, victim.clone())]);
                sim.blocked.extend(links.filter(|_| rng.u8(..3) > 0));
            }
            Starve => drop(sim.starved.insert(victim)),
            DeletePod => sim.control.store.delete(Kind::Pod.key(victim)),
            ToggleOperator => sim.control.down ^= true,
            Operator => sim.control.misbehave(rng, &[Kind::Shard, Kind::ConfigMap, Kind::Pod], &mut |_, _| ()),
        }
    }
}
