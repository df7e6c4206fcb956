//! Kubelets, Kubernetes' controllers and agents that do at once whatever is asked of them. What is broken already
//! stays broken until it is replaced.

use api::engine::Coordination;
use api::engine::release::major_in_tag;
use api::shard::ShardSpec;
use api::{Kind, Object, keys, merge, names, text};
use protocol::access::AccessReport;
use protocol::backup::{BackupReport, Inventory, Origin, RequestResult, Restored, SecretsRequest, SecretsTask};
use protocol::pooler::PoolerReport;
use protocol::{
    AgentStatus, Capability, Conversion, Lag, Leadership, LockHolder, MaintenanceReport, Position, RECORD_KEY,
    ReplicationStatus, Report, Role, ShardRecord, Standby, UpgradeStage, Verdict,
};
use serde_json::{Value, json};

use super::Store;
use crate::observe::{Pod, View, reports};
use crate::render;

pub fn respond(store: &mut Store) {
    picked(store, Kind::Pod, Object::terminating).iter().for_each(|pod| store.remove(&pod.key()));
    picked(store, Kind::StatefulSet, |set| set.owner().is_some()).iter().for_each(|set| run_set(store, set));
    for pod in picked(store, Kind::Pod, |pod| pod.at("/status").is_null()) {
        store.patch(pod.key(), &json!({"status": running(store.world.now)}));
    }
    for claim in picked(store, Kind::PersistentVolumeClaim, |claim| claim.at("/status").is_null()) {
        store.patch(claim.key(), &json!({"spec": {"volumeName": claim.name()}, "status": {"phase": "Bound"}}));
    }
    finish_jobs(store);
    let shards: Vec<Object> =
        store.of_kind(Kind::Shard).filter(|shard| store.touched.contains(&shard.key())).cloned().collect();
    shards.iter().for_each(|shard| _ = run_shard(store, shard));
}

fn picked(store: &Store, kind: Kind, test: fn(&Object) -> bool) -> Vec<Object> {
    store.of_kind(kind).filter(|object| test(object)).cloned().collect()
}

pub fn finish_jobs(store: &mut Store) {
    for job in picked(store, Kind::Job, |job| job.true_condition("Complete").or(job.true_condition("Failed")).is_none())
    {
        fetch_no_secrets(store, &job);
        store.patch(job.key(), &json!({"status": {"conditions": [{"type": "Complete", "status": "True"}]}}));
    }
}

/// A preview does not read the store.
fn fetch_no_secrets(store: &mut Store, job: &Object) {
    let order = serde_json::from_str::<SecretsRequest>(text(job.at("/spec/template/spec/containers/0/args/1")));
    if let Some(order) = order.ok().filter(|order| matches!(order.task, SecretsTask::Fetch(_))) {
        let answer = json!({"data": {order.answer_key(): render::secret::data("{}")}});
        store.patch(Kind::Secret.key(order.exchange), &answer);
    }
}

/// The status of a pod that is up.
pub fn running(since: jiff::Timestamp) -> Value {
    json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": format!("{since:.0}")}]})
}

fn run_set(store: &mut Store, set: &Object) {
    let (size, metadata) = (set.count("/spec/replicas"), set.at("/spec/template/metadata"));
    for ordinal in 0..size.max(set.count("/status/replicas")) {
        let key = Kind::Pod.key(format!("{}-{ordinal}", set.name()));
        let current = store
            .at(&key)
            .is_some_and(|pod| pod.annotation(keys::REVISION) == metadata["annotations"][keys::REVISION].as_str());
        if ordinal >= size || !current {
            store.remove(&key);
        }
        if ordinal < size && !current {
            let mut pod = json!({"metadata": metadata});
            merge(&mut pod, &json!({"metadata": {"ownerReferences": [{"name": set.name()}]}}));
            store.patch(key, &pod);
        }
    }
    store.patch(
        set.key(),
        &json!({"status": {"observedGeneration": set.generation(), "replicas": size, "readyReplicas": size}}),
    );
}

fn run_shard(store: &mut Store, shard: &Object) -> Option<()> {
    let stored = store.get(Kind::ConfigMap, &names::record(Kind::Shard.name(), shard.name()))?;
    let record: ShardRecord = serde_json::from_str(text(&stored.body["data"][RECORD_KEY])).ok()?;
    let operator: Value = serde_json::from_str(text(&stored.body["data"][crate::plan::shard::OPERATOR_KEY])).ok()?;
    let coordination = serde_json::from_value::<ShardSpec>(operator["spec"].clone()).ok()?.engine().ok()?.coordination;
    let key = Kind::ConfigMap.key(names::reports(shard.name()));
    let before = reports(store.at(&key)?);
    let spare = operator["backups"]["spare"]["name"].as_str();
    for name in record.tablets.keys().map(String::as_str).chain(spare) {
        let Some(pod) = store.get(Kind::Pod, name).filter(|pod| Pod::of(pod).is_ready) else { continue };
        let report = report(&record, coordination, pod, before.get(name));
        store.patch(key.clone(), &json!({"data": {name: protocol::json(&report).to_string()}}));
    }
    run_poolers(store, shard.name());
    let mut slices = store.world.related(&shard.key(), Kind::EndpointSlice).into_iter();
    let slice = slices.find(|slice| slice.label(keys::LEADER_OF) == Some(shard.name()));
    let slice = slice.map_or_else(|| Kind::EndpointSlice.key(shard.name()), Object::key);
    let endpoints = json!([{"targetRef": {"name": record.last_leader()?}}]);
    store.patch(slice, &json!({"metadata": {"labels": {keys::LEADER_OF: shard.name()}}, "endpoints": endpoints}));
    Some(())
}

pub fn run_poolers(store: &mut Store, shard: &str) {
    let key = Kind::ConfigMap.key(names::pooler_reports(shard));
    if store.at(&key).is_none() {
        return;
    }
    let pods = store.world.related(&Kind::Shard.key(shard), Kind::Pod).into_iter();
    let pods = pods.filter(|pod| pod.label(keys::POOLER) == Some(shard) && Pod::of(pod).is_ready);
    let report = |pod: &Object| {
        let revision = pod.annotation(keys::ACCESS).unwrap_or_default().into();
        let report = PoolerReport { pod_uid: pod.uid().into(), revision, has_token: true, ..PoolerReport::default() };
        (pod.name().to_owned(), protocol::json(&report).to_string())
    };
    let data: Value = pods.map(report).collect();
    store.patch(key, &json!({"data": data}));
}

/// What the agent in `pod` reports once it has done all that the record asks.
pub fn report(record: &ShardRecord, coordination: Coordination, pod: &Object, before: Option<&Report>) -> Report {
    let record = &record.clone().through_parent();
    let (me, consensus) = (Some(pod.name()), coordination == Coordination::Consensus);
    let bootstraps = matches!(&record.leadership, Leadership::Bootstrapping { bootstrap_member } if bootstrap_member.as_deref() == me);
    let (leader, term) = match record.lock.as_ref().filter(|lock| consensus && lock.begun).map(|lock| &lock.purpose) {
        Some(LockHolder::Switchover(transfer)) => (Some(transfer.to.as_str()), record.term.max(transfer.term + 1)),
        // A consensus engine that is rebuilt is led by the tablet that it is rebuilt from.
        _ if consensus && record.source.is_some() => (record.last_leader(), record.term),
        _ => (record.leader(), record.term),
    };
    let (leads, resigns) = (leader == me, leader == me && record.hand_over_to.is_some());
    let follows = leader.is_some() && !leads;
    let members = record.tablets.iter().filter(|(_, member)| consensus && leads && member.belongs());
    let converts = record.upgrade.as_ref().is_some_and(|upgrade| {
        let is_due = upgrade.tablet == pod.name()
            || (upgrade.is_converted && upgrade.followers.iter().any(|it| it == pod.name()));
        is_due && matches!(upgrade.stage, UpgradeStage::Rehearsing | UpgradeStage::Converting { .. })
    });
    let maintenance = record.maintenance().filter(|_| leads);
    let before = before.filter(|before| before.pod_uid == pod.uid());
    // The operator changes a shard's Secrets once its agents have these capabilities, so only a new pod gains them.
    let is_unlocked = |it: &Capability| {
        ![Capability::PoolerToken, Capability::BackupKeys].contains(it)
            || before.is_none_or(|before| before.status.capabilities.contains(it))
    };
    Report {
        pod_uid: pod.uid().into(),
        incarnation: before.map_or(pod.uid(), |before| &before.incarnation).into(),
        address: before.map(|before| before.address.clone()).unwrap_or_default(),
        term,
        freshness_check: record.freshness_check,
        role: if follows {
            Role::Follower
        } else if leads && !resigns {
            Role::Leader
        } else {
            Role::None
        },
        lag: if follows { Lag::InSync } else { Lag::Detached },
        settings: protocol::digest(&pod.annotation(keys::SETTINGS)),
        resigned: resigns.then(|| "it was asked to hand over".into()),
        position: (bootstraps || matches!(record.leadership, Leadership::Electing { .. })).then_some(Position {
            exact: true,
            term: 0,
            offset: 0,
        }),
        quorum: if leads { record.quorums.last().map_or(0, |quorum| quorum.epoch) } else { 0 },
        members: members.map(|(name, _)| name.clone()).collect(),
        status: AgentStatus {
            written: before.and_then(|before| before.status.written),
            access: Box::new(AccessReport {
                revision: pod.annotation(keys::ACCESS).unwrap_or_default().into(),
                led: leads && pod.annotation(keys::ACCESS).is_some(),
                ..AccessReport::default()
            }),
            capabilities: Capability::all().into_iter().filter(is_unlocked).collect(),
            major: before.and_then(|before| before.status.major).or_else(|| major_in_tag(Pod::of(pod).engine_image()?)),
            verdict: record
                .config_check
                .as_ref()
                .map(|config_check| Verdict { config_check: protocol::digest(config_check), error: None }),
            conversion: converts.then(|| Box::new(Conversion { term, result: Ok("nothing was run".into()) })),
            replication_status: record.standby.map(|it| {
                if it == Standby::CuttingOver { ReplicationStatus::Complete } else { ReplicationStatus::CaughtUp }
            }),
            maintenance: maintenance.map(|maintenance| {
                Box::new(MaintenanceReport { maintenance: protocol::digest(&maintenance), result: Ok(0) })
            }),
            ..status(record, pod.name(), bootstraps)
        },
        ..Report::default()
    }
}

fn status(record: &ShardRecord, tablet: &str, bootstraps: bool) -> AgentStatus {
    let config = &record.backups;
    if config.location.is_none() && config.origin.is_none() {
        return AgentStatus::default();
    }
    let take = config.take.iter().filter(|take| take.tablet == tablet).map(protocol::digest);
    let mut ordered = config.check.iter().filter(|check| check.tablet == tablet).map(protocol::digest).chain(take);
    let last = config.branch.as_ref().filter(|_| config.ended > 0).map(|it| (it.name.clone(), it.created_at));
    let restorable_from = last.as_ref().map(|(_, finished_at)| *finished_at);
    let restores = bootstraps && config.origin.as_ref().is_some_and(Origin::must_have_data);
    let backups = BackupReport {
        inventory: Some(Inventory { revision: config.revision(), restorable_from, last, ..Inventory::default() }),
        answer: ordered.next().map(|order| RequestResult { order, result: Ok(String::new()), time: None }),
        restored: restores.then(|| Restored { completed: config.completed.clone(), ..Restored::default() }),
        ..BackupReport::default()
    };
    AgentStatus { backups: Box::new(backups), ..AgentStatus::default() }
}
