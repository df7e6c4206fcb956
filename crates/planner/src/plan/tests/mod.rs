//! The planners on an API server in memory, for promises that need no engine.

mod access;
mod backups;
mod data;
mod day_two;
mod identity;
mod import;
mod logins;
mod network;
mod per_shard;
mod platforms;
mod pooler;
mod reports;
mod split;
mod status;
mod stranded;
mod upgrade;
mod volumes;

use api::{Kind, Object, merge, text};
use protocol::{RECORD_KEY, Report, ShardRecord};
use serde_json::{Value, json};

use super::preview::{Store, ideal};

const SHARD: &str = "shop-db";

/// Cluster `shop`, with a group `db`.
struct Shop {
    store: Store,
}

impl Shop {
    fn empty() -> Self {
        Self { store: Store::new("test", Vec::new(), Default::default()) }
    }

    fn new(group: Value, rest: Value) -> Self {
        let mut shop = Self::empty();
        shop.apply(group, rest);
        shop
    }

    fn manifest(group: Value, mut spec: Value) -> Object {
        let mut db = json!({"name": "db", "engine": "postgres", "image": "a", "replicas": 3, "storage": {"size": "1Gi"}, "minReadySeconds": 0});
        merge(&mut db, &group);
        spec["tablets"] = json!([db]);
        Object { kind: Kind::Cluster, body: json!({"metadata": {"name": "shop"}, "spec": spec}) }
    }

    fn apply(&mut self, group: Value, rest: Value) {
        let manifest = Self::manifest(group, rest);
        self.store.edit(manifest.key(), |body| body["spec"] = manifest.at("/spec").clone());
        self.settle();
    }

    /// The operator alone: agents and kubelets do nothing.
    fn plan(&mut self) {
        for _ in 0..4 {
            let subjects: Vec<_> = [Kind::Cluster, Kind::Scheduler, Kind::Shard]
                .iter()
                .flat_map(|kind| self.store.of_kind(*kind))
                .map(Object::key)
                .collect();
            for subject in subjects {
                self.store.plan(&subject).writes().for_each(|step| _ = self.store.execute(step));
            }
        }
    }

    fn settle(&mut self) {
        for _ in 0..100 {
            let before = self.store.version;
            self.plan();
            ideal::respond(&mut self.store);
            if self.store.version == before {
                return;
            }
        }
        unreachable!("it does not settle");
    }

    fn see_through(&mut self) {
        for _ in 0..4 {
            self.settle();
            self.wait(20);
        }
    }

    fn wait(&mut self, seconds: u64) {
        self.store.world.now += std::time::Duration::from_secs(seconds);
        self.plan();
    }

    #[track_caller]
    fn get(&self, kind: Kind, name: &str) -> &Object {
        self.store.get(kind, name).unwrap()
    }

    fn annotate(&mut self, kind: Kind, name: &str, key: &str, value: &str) {
        self.store.patch(kind.key(name), &json!({"metadata": {"annotations": {key: value}}}));
    }

    fn record(&self) -> ShardRecord {
        serde_json::from_str(text(&self.get(Kind::ConfigMap, "shop-db.shard-record").body["data"][RECORD_KEY])).unwrap()
    }

    fn report(&mut self, tablet: &str, change: impl FnOnce(&mut Report)) {
        let name = format!("{}.reports", tablet.rsplit_once('-').unwrap().0);
        let last = crate::observe::reports(self.get(Kind::ConfigMap, &name)).remove(tablet);
        let first = || Report { pod_uid: self.get(Kind::Pod, tablet).uid().into(), ..Report::default() };
        let mut report = last.unwrap_or_else(first);
        change(&mut report);
        self.store.patch(Kind::ConfigMap.key(name), &json!({"data": {tablet: protocol::json(&report).to_string()}}));
        self.plan();
    }

    /// A condition of the Cluster as `status reason: message`, or nothing.
    fn condition(&self, kind: &str) -> String {
        let condition = self.get(Kind::Cluster, "shop").condition(kind);
        condition
            .map(|it| format!("{} {}: {}", text(&it["status"]), text(&it["reason"]), text(&it["message"])))
            .unwrap_or_default()
    }

    #[track_caller]
    fn says(&self, kind: &str, words: &[&str]) {
        let condition = self.condition(kind);
        assert!(words.iter().all(|word| condition.contains(word)), "{kind} is {condition}");
    }
}

fn pod() -> Value {
    json!({"spec": {"containers": [{"name": "main", "image": "a"}]}})
}
