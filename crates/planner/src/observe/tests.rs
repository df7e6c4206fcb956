//! The objects here are built from k8s-openapi's structs, so a view that misspells a field fails.

use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::batch::v1 as batch;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::*;

fn object(kind: Kind, typed: &impl serde::Serialize) -> Object {
    let mut body = protocol::json(typed);
    body["metadata"]["name"] = "it".into();
    Object { kind, body }
}

fn pod_with(container: core::ContainerStatus) -> Object {
    let status = core::PodStatus { container_statuses: Some(vec![container]), ..Default::default() };
    object(Kind::Pod, &core::Pod { status: Some(status), ..Default::default() })
}

fn ended(reason: &str) -> Option<core::ContainerState> {
    let exit = core::ContainerStateTerminated { exit_code: 137, reason: Some(reason.into()), ..Default::default() };
    Some(core::ContainerState { terminated: Some(exit), ..Default::default() })
}

#[test]
fn a_crash_and_its_back_off_read_the_same() {
    let waiting = core::ContainerStateWaiting { reason: Some("CrashLoopBackOff".into()), message: None };
    let backing_off = pod_with(core::ContainerStatus {
        state: Some(core::ContainerState { waiting: Some(waiting), ..Default::default() }),
        last_state: ended("OOMKilled"),
        ..Default::default()
    });
    let crashed = pod_with(core::ContainerStatus { state: ended("OOMKilled"), restart_count: 2, ..Default::default() });
    let failure = Pod::of(&crashed).container_failure().unwrap();
    assert!(failure.reason == Reason::CrashLooping && failure.message.contains("out of memory"));
    assert_eq!(Pod::of(&backing_off).container_failure(), Some(failure));
}

#[test]
fn one_crash_is_no_loop() {
    let pod = pod_with(core::ContainerStatus { state: ended("Error"), restart_count: 1, ..Default::default() });
    assert_eq!(Pod::of(&pod).container_failure(), None);
    assert_eq!(Pod::of(&pod).failed_containers()[0].code, 137);
}

#[test]
fn a_terminating_pod_is_not_ready() {
    let ready = core::PodCondition { type_: "Ready".into(), status: "True".into(), ..Default::default() };
    let status = core::PodStatus { conditions: Some(vec![ready]), ..Default::default() };
    let mut pod = core::Pod { status: Some(status), ..Default::default() };
    assert!(Pod::of(&object(Kind::Pod, &pod)).is_ready);
    pod.metadata.deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
    assert!(!Pod::of(&object(Kind::Pod, &pod)).is_ready);
}

#[test]
fn a_claim_that_is_being_restored_may_have_data_before_it_is_bound() {
    let requests = Some([("storage".into(), Quantity("1Gi".into()))].into());
    let spec = core::PersistentVolumeClaimSpec {
        data_source_ref: Some(Default::default()),
        resources: Some(core::VolumeResourceRequirements { requests, limits: None }),
        ..Default::default()
    };
    let claim =
        object(Kind::PersistentVolumeClaim, &core::PersistentVolumeClaim { spec: Some(spec), ..Default::default() });
    let claim = PersistentVolumeClaim::of(&claim);
    assert!(claim.names_data && !claim.is_bound && claim.size == Some("1Gi"));
}

#[test]
fn a_job_past_its_deadline_has_timed_out() {
    let failed = batch::JobCondition {
        type_: "Failed".into(),
        status: "True".into(),
        reason: Some("DeadlineExceeded".into()),
        ..Default::default()
    };
    let job = batch::Job {
        spec: Some(batch::JobSpec { active_deadline_seconds: Some(7), ..Default::default() }),
        status: Some(batch::JobStatus { conditions: Some(vec![failed]), ..Default::default() }),
        ..Default::default()
    };
    let job = object(Kind::Job, &job);
    assert_eq!((Job::of(&job).end, Job::of(&job).timeout_seconds), (Some(JobEnd::TimedOut), 7));
}

#[test]
fn a_stateful_set_tells_what_is_wanted_from_what_exists() {
    let ordinals = Some(apps::StatefulSetOrdinals { start: Some(4) });
    let set = apps::StatefulSet {
        spec: Some(apps::StatefulSetSpec { replicas: Some(3), ordinals, ..Default::default() }),
        status: Some(apps::StatefulSetStatus { replicas: 2, ready_replicas: Some(1), ..Default::default() }),
        ..Default::default()
    };
    let set = object(Kind::StatefulSet, &set);
    let set = StatefulSet::of(&set);
    assert_eq!([set.first_ordinal, set.replicas, set.pods, set.ready_pods], [4, 3, 2, 1]);
}

#[test]
fn what_is_malformed_reads_as_unknown() {
    let body = serde_json::json!({"spec": 7, "status": {"phase": [], "conditions": "x", "containerStatuses": {}}});
    let broken = Object { kind: Kind::Pod, body };
    let pod = Pod::of(&broken);
    assert!(pod.phase == PodPhase::Unknown && !pod.is_ready && pod.container_failure().is_none());
    assert!(!Node::of(&broken).is_ready && !Shard::of(&broken).is_healthy);
}
