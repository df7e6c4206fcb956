//! A Cluster with one group, whose clients write two keys to every tablet that lets them.

use std::collections::BTreeMap;

use api::{Key, Kind, Object, Reason, keys, merge, names, text};
use fastrand::Rng;
use planner::plan::preview;
use protocol::{KeyRange, MaintenanceTask, RECORD_KEY, ShardRecord, SplitStage};
use serde_json::{Value, json};

use super::agents::{Engine, Entry, NEW_MAJOR};
use super::outside::SERVER;
use super::{API, Shard, TICK};
use crate::control::Trace;

pub const PARENT: &str = "shop-db";
/// Replicas and durability.
pub const SIZES: [(u32, &str); 4] = [(3, "Sync"), (2, "Sync"), (2, "Async"), (1, "Async")];
/// The ids of a key in each half.
const KEYS: [&str; 2] = ["3f00000000000000000", "c100000000000000000"];

#[derive(Clone, Default)]
pub struct Group {
    pub sim: Shard,
    pub keys: BTreeMap<&'static str, KeyHistory>,
    /// Set once an asynchronous shard has met a fault that nobody planned.
    may_lose: bool,
    /// The entries that trims have written, with the shard of each.
    trims: Vec<(String, Entry)>,
    pub are_trims_stalled: bool,
}

/// What clients have seen of one key.
#[derive(Clone, Default)]
pub struct KeyHistory {
    /// Those that have acknowledged a write of it, in order.
    pub shards: Vec<String>,
    last: Option<Entry>,
    /// The last restore that its data has come through.
    pub restore: Option<Entry>,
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
    /// Its next action takes effect, and is reported as failed.
    LoseReply,
    /// On every tablet.
    FailPromotions,
    ToggleOperator,
    Operator,
}

const FAULTS: [Fault; 12] = {
    use Fault::*;
    [
        CrashEngine,
        CrashAgent,
        HangEngine,
        Freeze,
        Partition,
        Starve,
        Starve,
        DeletePod,
        LoseReply,
        FailPromotions,
        ToggleOperator,
        Operator,
    ]
};

impl Group {
    pub fn new((replicas, durability): (u32, &str)) -> Self {
        let db = json!({"name": "db", "engine": "postgres", "image": "a", "replicas": replicas, "durability": durability,
            "storage": {"size": "1Gi"}, "minReadySeconds": 0, "tls": {"mode": "Off"}, "sharding": {"column": "tenant"}});
        let mut group = Self::default();
        group.sim.control.store.patch(Kind::Cluster.key("shop"), &json!({"spec": {"tablets": [db]}}));
        group
    }

    pub fn traced(mut self, trace: Trace) -> Self {
        self.sim.control = self.sim.control.traced(trace);
        self
    }

    pub fn change(&mut self, db: Value) {
        self.sim.control.note(|| format!("the spec asks for {db}"));
        self.sim.control.store.edit(Kind::Cluster.key("shop"), |body| merge(&mut body["spec"]["tablets"][0], &db));
    }

    pub fn set_shards(&mut self, count: u32) {
        self.change(json!({"shards": count}));
    }

    pub fn pass(&mut self, seconds: u32) {
        (0..seconds * 4).for_each(|_| self.tick());
    }

    fn is_sync(&self) -> bool {
        self.sim.control.store.get(Kind::Cluster, "shop").unwrap().at("/spec/tablets/0/durability") == "Sync"
    }

    #[track_caller]
    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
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

    fn follow_advice(&mut self) {
        let store = &mut self.sim.control.store;
        let cluster = store.get(Kind::Cluster, "shop").unwrap();
        let stall = cluster.true_condition("Stalled").filter(|_| cluster.observed());
        match stall.and_then(|stall| text(&stall["reason"]).parse().ok()) {
            // A revert has come after the cut-over.
            Some(Reason::RangesUnreachable) => self.set_shards(2),
            Some(Reason::UpgradeFailed) => {
                let attempt = (self.sim.elapsed.as_secs() / 5).to_string();
                store.patch(Kind::Cluster.key("shop"), &json!({"metadata": {"annotations": {keys::RETRY: attempt}}}));
            }
            _ => {}
        }
    }

    /// Ends every fault, and runs until the shard map leads each key to the shard that takes its writes.
    pub fn settle(&mut self) {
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
            let has_ended = |restore: &Object| restore.text("/status/finishedAt").is_some();
            let control = &group.sim.control;
            KEYS.iter().all(is_routed) && control.store.of_kind(Kind::Restore).all(has_ended) && control.is_converged()
        });
        self.assert_trimmed();
    }

    /// A child's data has been through a trim since it was last restored.
    fn assert_trimmed(&self) {
        for shard in KEYS.iter().filter_map(|key| self.serving(key)).filter(|shard| shard != PARENT) {
            let log = self.sim.log(self.sim.others[&shard].leader().unwrap());
            let since = self.sim.outside.restore_in(log).map_or(0, |restore| restore.serial);
            let is_trimmed = self.trims.iter().any(|(of, trim)| *of == shard && trim.serial > since && trim.is_in(log));
            assert!(self.may_lose || is_trimmed, "guarantee 11: {shard} keeps its sibling's rows");
        }
    }

    fn serving(&self, key: &str) -> Option<String> {
        let map = self.sim.control.store.get(Kind::ConfigMap, "shop-db-shards")?;
        let map: serde_json::Value = serde_json::from_str(text(&map.body["data"]["shards.json"])).ok()?;
        let holds = |entry: &&serde_json::Value| text(&entry["keyRange"]).parse::<KeyRange>().unwrap().contains(key);
        let entry = map["shards"].as_array()?.iter().filter(holds).find(|entry| entry["serving"] == true)?;
        Some(text(&entry["shard"]).into())
    }

    pub fn tick(&mut self) {
        let sim = &mut self.sim;
        sim.elapsed += TICK;
        sim.control.store.world.now += TICK;
        sim.control.reconcile(&mut |_, _| ());
        self.answer_orphans();
        self.collect_garbage();
        self.read_records();
        self.sim.run_kubelet();
        self.sim.run_routers();
        preview::ideal::finish_jobs(&mut self.sim.control.store);
        if self.sim.outside.server_has_writers {
            self.write_to_server();
        }
        self.sim.agents.values_mut().for_each(|agent| agent.state.note_pod(TICK, false));
        for name in self.sim.names().iter().filter(|name| !self.sim.frozen.contains(*name)).collect::<Vec<_>>() {
            let major = self.sim.volumes[name].log.as_ref().map(|_| self.sim.volumes[name].major);
            self.sim.agent(name).state.on_version(major);
            self.sim.serve_backups(name);
            self.sim.watch_server(name);
            self.sim.run_agent(name);
            if self.sim.agents.contains_key(name) {
                self.maintain(name);
                self.write(name);
            }
        }
    }

    fn maintain(&mut self, tablet: &str) {
        let agent = &self.sim.agents[tablet];
        let now = self.sim.elapsed - agent.born;
        let Some(task) = agent.state.maintenance(now) else { return };
        if matches!(task, MaintenanceTask::Trim(_)) {
            // It takes a while, so that other transfers are asked for meanwhile.
            let (shard, is_due) = (agent.shard.clone(), self.sim.elapsed.as_millis().is_multiple_of(5000));
            if !is_due || self.are_trims_stalled || !self.sim.engine_runs(tablet) || !self.sim.replicate(tablet) {
                return;
            }
            self.trims.push((shard, *self.sim.log(tablet).last().unwrap()));
        }
        self.sim.agent(tablet).state.on_maintenance(task, Ok(0), now, now);
    }

    /// The server that is to be imported acknowledges a write of each key.
    pub fn write_to_server(&mut self) {
        let entry = self.sim.write_to_server();
        KEYS.into_iter().for_each(|key| self.keys.entry(key).or_default().last = Some(entry));
    }

    /// The operator also plans for a Shard that is gone, if a request names it.
    fn answer_orphans(&mut self) {
        let control = &mut self.sim.control;
        let is_named = control.store.of_kind(Kind::Restore).any(|it| it.text("/spec/shard") == Some(PARENT));
        if is_named && !control.down && control.store.get(Kind::Shard, PARENT).is_none() {
            let (execution, _) = control.begin(&Kind::Shard.key(PARENT));
            control.run(execution, usize::MAX, &mut |_, _| ());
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

    pub fn read_records(&mut self) {
        let store = &mut self.sim.control.store;
        for key in std::mem::take(&mut store.touched).iter().filter(|key| key.kind == Kind::ConfigMap) {
            if let Some((shard, map)) = key.name.strip_suffix(&names::record("Shard", "")).zip(store.at(key)) {
                let record: ShardRecord = serde_json::from_str(text(&map.body["data"][RECORD_KEY])).unwrap();
                if let Some(before) = self.sim.others.insert(shard.into(), record.clone()) {
                    assert_one_transfer_at_a_time(&before, &record);
                }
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
        if self.sim.volumes[tablet].major == NEW_MAJOR && self.is_sync() {
            let logs = self.sim.volumes.values().filter_map(|volume| volume.log.as_ref());
            let copies = logs.filter(|other| log.last().unwrap().is_in(other)).count();
            assert!(copies > 1, "guarantee 1: after an upgrade, {tablet} acknowledges a write that only it has");
        }
        for key in KEYS.into_iter().filter(|key| range.contains(key)) {
            let history = self.keys.entry(key).or_default();
            if history.shards.last() != Some(&shard) {
                let earlier = &history.shards;
                assert!(!earlier.contains(&shard), "guarantee 11: {tablet} takes writes of {key} after {earlier:?}");
                history.shards.push(shard.clone());
            }
            let restore = self.sim.outside.restore_in(log);
            if restore != history.restore {
                let is_later = restore.map(|it| it.serial) > history.restore.map(|it| it.serial);
                assert!(is_later, "guarantee 10: {tablet} takes writes on data that a Restore has replaced");
                (history.restore, history.last) = (restore, None);
            }
            let lost = history.last.filter(|last| !last.is_in(log));
            assert!(
                self.may_lose || lost.is_none(),
                "guarantee 1: {tablet} leads without the acknowledged write {lost:?}"
            );
            history.last = log.last().copied();
        }
    }

    pub fn strike(&mut self, rng: &mut Rng) {
        use Fault::*;
        let names = self.sim.names();
        let leader = self
            .sim
            .others
            .get(PARENT)
            .and_then(ShardRecord::last_leader)
            .filter(|_| rng.u8(..3) == 0)
            .map(String::from);
        let Some(victim) = leader.or_else(|| rng.choice(&names).cloned()) else { return };
        let fault = *rng.choice(&FAULTS).unwrap();
        // A child that has yet to serve has no writes to lose.
        let has_writes = victim
            .rsplit_once('-')
            .and_then(|(shard, _)| self.sim.others.get(shard))
            .is_some_and(|it| it.parent.is_none());
        self.may_lose |= !self.is_sync()
            && !matches!(fault, Operator)
            && (has_writes || self.sim.others.get(PARENT).is_some_and(ShardRecord::was_split));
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
                    .chain([API.into(), SERVER.into()])
                    .flat_map(|it| [(victim.clone(), it.clone()), (it, victim.clone())]);
                sim.blocked.extend(links.filter(|_| rng.u8(..3) > 0));
            }
            Starve => drop(sim.starved.insert(victim)),
            DeletePod => sim.control.store.delete(Kind::Pod.key(victim)),
            LoseReply => sim.agents.get_mut(&victim).into_iter().for_each(|agent| agent.loses_reply = true),
            FailPromotions => sim.promotions_fail = true,
            ToggleOperator => sim.control.down ^= true,
            Operator => sim.control.misbehave(rng, &[Kind::Shard, Kind::ConfigMap, Kind::Pod], &mut |_, _| ()),
        }
    }
}

fn assert_one_transfer_at_a_time(before: &ShardRecord, record: &ShardRecord) {
    let is_same_shard = record.serial > before.serial;
    let has_other_data = is_same_shard && before.identity != record.identity;
    assert!(
        !(is_same_shard && before.was_split()) || (record.was_split() && !has_other_data),
        "guarantee 11: a shard that has been split is changed"
    );
    let is_splitting = record.split_stage().is_some_and(|stage| *stage != SplitStage::Withdrawn);
    assert!(!(is_splitting && record.upgrade.is_some()), "guarantee 4: a shard is split during its upgrade");
    assert!(record.trim.is_none() || record.upgrade.is_none(), "guarantee 4: a shard is upgraded during its trim");
    let is_restored = has_other_data && record.upgrade.is_none();
    assert!(!(is_restored && before.upgrade.is_some()), "guarantee 4: a shard is restored during its upgrade");
}
