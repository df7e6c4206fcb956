//! The time of a whole pass over a Scheduler after one Workload has changed: parsing the cached objects, and planning.

mod timing;

use api::{Kind, Object};
use planner::plan::preview::{Store, ideal};
use planner::plan::{World, plan};
use serde_json::json;

use self::timing::milliseconds;

/// Workloads of ten units each, on a tenth as many pods, all placed.
fn settled(workloads: usize) -> Store {
    let mut store = Store::new("bench", Vec::new(), Default::default());
    store.patch(Kind::Node.key("node"), &json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    let size = workloads / 10;
    store.patch(
        Kind::StatefulSet.key("pool"),
        &json!({"spec": {"replicas": size}, "status": {"observedGeneration": 1}}),
    );
    for index in 0..size {
        let (metadata, status) = (json!({"ownerReferences": [{"name": "pool"}]}), ideal::running(store.world.now));
        let pod = json!({"metadata": metadata, "spec": {"nodeName": "node"}, "status": status});
        store.patch(Kind::Pod.key(format!("pool-{index}")), &pod);
    }
    store.patch(Kind::Scheduler.key("main"), &json!({"spec": {"placement": {"statefulSet": "pool", "capacity": 110}}}));
    for index in 0..workloads {
        store.patch(Kind::Workload.key(format!("w{index}")), &json!({"spec": {"scheduler": "main", "replicas": 10}}));
    }
    for _ in 0..3 {
        store.plan(&Kind::Scheduler.key("main")).writes().for_each(|step| _ = store.execute(step));
    }
    store
}

fn main() {
    println!("| Workloads | Parsing | Planning |\n|---|---|---|");
    let [small, large] = [1000, 10_000].map(|count| {
        let mut store = settled(count);
        store.patch(Kind::Workload.key("w7"), &json!({"spec": {"replicas": 12}}));
        let (subject, objects) = (Kind::Scheduler.key("main"), store.world.objects.values().flatten());
        assert!((2..8).contains(&plan(&subject, &store.world).steps.len()), "only one Workload and its pods change");

        let cached: Vec<_> = objects.map(|object| (object.key(), object.body.to_string())).collect();
        let parsing = milliseconds(|| {
            let parse = |kind, json| Some(Object { kind, body: serde_json::from_str(json).ok()? });
            let objects = cached.iter().map(|(key, json)| (key.clone(), parse(key.kind, json))).collect();
            World::new(store.world.now, objects)
        });
        let planning = milliseconds(|| plan(&subject, &store.world));
        println!("| {count} | {parsing:.0} ms | {planning:.0} ms |");
        parsing + planning
    });
    println!("Ten times the Workloads take {:.1} times the time", large / small);
}
