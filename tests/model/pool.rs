//! A Scheduler on a pool of three workers.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::json;
use shardwright::api::{keys, object::Kind, workload::Assignments};

use crate::api::Api;

fn pool() -> Api {
    let mut api = Api::default();
    api.patch(Kind::Node.key("node"), &json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    api.patch(Kind::StatefulSet.key("pool"), &json!({"spec": {"replicas": 3}, "status": {"observedGeneration": 1}}));
    for ordinal in 0..3 {
        let pod = json!({"metadata": {"ownerReferences": [{"name": "pool"}]}, "spec": {"nodeName": "node"}, "status": {"phase": "Running"}});
        api.patch(Kind::Pod.key(format!("pool-{ordinal}")), &pod);
    }
    api.patch(Kind::Scheduler.key("main"), &json!({"spec": {"placement": {"statefulSet": "pool", "capacity": 4}}}));
    api
}

fn want(api: &mut Api, workload: usize, replicas: u32) {
    api.patch(
        Kind::Workload.key(format!("w{workload}")),
        &json!({"spec": {"scheduler": "main", "replicas": replicas}}),
    );
}

/// The units in each pod's file.
fn files(api: &Api) -> Vec<Vec<(String, u32)>> {
    let files = api.of_kind(Kind::Pod).map(|pod| {
        pod.annotation(keys::ASSIGNMENTS)
            .map(|file| serde_json::from_str::<Assignments>(file).unwrap())
            .unwrap_or_default()
    });
    files
        .map(|file| {
            file.workloads.iter().flat_map(|entry| entry.units.iter().map(|unit| (entry.name.clone(), *unit))).collect()
        })
        .collect()
}

fn settle(api: &mut Api) {
    (0..5).for_each(|_| api.run(&api.plan(&Kind::Scheduler.key("main")), usize::MAX));
    assert_eq!(api.plan(&Kind::Scheduler.key("main")).writes().count(), 0);
}

#[test]
fn one_changed_workload_writes_only_itself_and_its_pods() {
    let mut api = pool();
    (0..3).for_each(|workload| want(&mut api, workload, 2));
    settle(&mut api);
    want(&mut api, 1, 3);
    let plan = api.plan(&Kind::Scheduler.key("main"));
    assert_eq!(
        plan.writes().map(|step| step.key().kind).collect::<Vec<_>>(),
        [Kind::Workload, Kind::Pod, Kind::Scheduler]
    );
}

#[test]
fn a_deleted_scheduler_takes_its_units_back() {
    let mut api = pool();
    want(&mut api, 0, 5);
    settle(&mut api);
    api.remove(&Kind::Scheduler.key("main"));
    settle(&mut api);
    assert_eq!((files(&api).concat(), api.get(Kind::Workload, "w0").unwrap().count("/status/pending")), (vec![], 5));
}

proptest! {
    #![proptest_config(Config { cases: Config::default().cases / 4, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// With `stale`, an operator also acts on old views, which may show a unit twice for a moment.
    #[test]
    fn no_file_is_ever_overfilled_and_a_unit_leaves_one_before_it_joins_another(
        stale in any::<bool>(),
        rounds in prop::collection::vec((0..4usize, 0..7u32, 0..6usize, 0..8usize, any::<prop::sample::Index>()), 1..12),
    ) {
        let (mut api, subject, mut views) = (pool(), Kind::Scheduler.key("main"), Vec::new());
        for (workload, replicas, shunned, writes, view) in rounds {
            want(&mut api, workload, replicas);
            (0..3).for_each(|pod| api.patch(Kind::Pod.key(format!("pool-{pod}")), &json!({"metadata": {"annotations": {keys::UNSCHEDULABLE: (pod == shunned).to_string()}}})));
            views.push(api.clone());
            let mut lagging = api.clone();
            lagging.objects.extend(view.get(&views).objects.clone().into_iter().filter(|(key, _)| stale && key.kind == [Kind::Pod, Kind::Workload][writes % 2]));
            // The operator dies after so many writes.
            api.run(&lagging.plan(&subject), writes);
            let mut units = files(&api).concat();
            units.sort();
            prop_assert!(files(&api).iter().all(|file| file.len() <= 4));
            prop_assert!(stale || units.windows(2).all(|pair| pair[0] != pair[1]));
        }
        settle(&mut api);
        let mut units = files(&api).concat();
        units.sort();
        prop_assert!(units.windows(2).all(|pair| pair[0] != pair[1]));
        prop_assert_eq!(units.len() as u32, api.of_kind(Kind::Workload).map(|workload| workload.count("/status/replicas")).sum::<u32>());
    }
}
