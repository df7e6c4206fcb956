//! The StatefulSet and Services of an exec pool or a scheduler process.

use api::parts::{Process, Storage};
use api::workload::{ASSIGNMENTS_DIRECTORY, ASSIGNMENTS_FILE, NO_ASSIGNMENTS};
use api::{Kind, Object, keys, merge, names};
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetPersistentVolumeClaimRetentionPolicy, StatefulSetSpec};
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaimSpec, Service, ServicePort, ServiceSpec, VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use protocol::digest;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Owner, pod, sources, string_map};

pub const DATA_VOLUME: &str = "data";

/// `restart` stands for outside inputs that should restart the pods when they change.
pub fn revision(template: &Value, restart: &str) -> String {
    digest(&(template, restart))
}

/// The finished pod template. Any change to what this adds would restart users' pods on an operator upgrade.
pub fn template(owner: &Owner, set: &str, process: &Process, mut template: Value, restart: &str) -> Value {
    let mut metadata = ObjectMeta {
        labels: Some(string_map([(keys::SET, set)])),
        annotations: Some(string_map([(keys::REVISION, &revision(&template, restart))])),
        ..ObjectMeta::default()
    };
    if let Some(storage) = &process.storage {
        let ephemeral = storage.ephemeral.then(|| protocol::json(&sources::ephemeral(storage)));
        pod::mount_everywhere(&mut template, DATA_VOLUME, "/data", ephemeral);
    }
    // In every exec pool, so that turning placement on restarts nothing.
    if owner.key.kind == Kind::Cluster {
        let volume = sources::downward(vec![sources::annotation_file(keys::ASSIGNMENTS, ASSIGNMENTS_FILE)], None);
        pod::mount_everywhere(
            &mut template,
            "shardwright-assignments",
            ASSIGNMENTS_DIRECTORY,
            Some(protocol::json(&volume)),
        );
        metadata.annotations.get_or_insert_default().insert(keys::ASSIGNMENTS.into(), NO_ASSIGNMENTS.into());
    }
    pod::restrict(&mut template, pod::DEFAULT_USER);
    merge(&mut template["metadata"], &protocol::json(&metadata));
    merge(&mut template["metadata"], &owner.metadata());
    template
}

pub fn volume_claim_spec(storage: &Storage) -> PersistentVolumeClaimSpec {
    let requests = storage.size.iter().map(|size| ("storage".into(), Quantity(size.as_str().into())));
    PersistentVolumeClaimSpec {
        access_modes: Some(vec!["ReadWriteOnce".into()]),
        resources: Some(VolumeResourceRequirements { requests: Some(requests.collect()), limits: None }),
        storage_class_name: storage.class_name.clone(),
        ..PersistentVolumeClaimSpec::default()
    }
}

pub fn stateful_set(owner: &Owner, set: &str, process: &Process, template: Value, replicas: u32) -> Object {
    let storage = process.storage.as_ref().filter(|storage| !storage.ephemeral);
    let retention = storage.map(|storage| StatefulSetPersistentVolumeClaimRetentionPolicy {
        when_scaled: Some(format!("{:?}", storage.when_retired)),
        when_deleted: Some(format!("{:?}", storage.when_deleted)),
    });
    let spec = StatefulSetSpec {
        replicas: Some(replicas.try_into().unwrap_or(i32::MAX)),
        service_name: Some(names::set_pods(set)),
        pod_management_policy: Some("Parallel".into()),
        selector: LabelSelector { match_labels: Some(string_map([(keys::SET, set)])), match_expressions: None },
        persistent_volume_claim_retention_policy: retention,
        ..StatefulSetSpec::default()
    };
    let mut object = owner.own(Kind::StatefulSet, set, &StatefulSet { spec: Some(spec), ..StatefulSet::default() });
    object.body["spec"]["template"] = template;
    if let Some(storage) = storage {
        let mut metadata = ObjectMeta { name: Some(DATA_VOLUME.into()), ..owner.object_meta() };
        let requested = storage.size.iter().map(|size| (keys::REQUESTED_SIZE.into(), size.as_str().into()));
        let class = storage.class_name.iter().map(|class| (keys::REQUESTED_CLASS.into(), class.clone()));
        metadata.annotations.get_or_insert_default().extend(requested.chain(class));
        set_claim_template(&mut object, &json!({"metadata": metadata, "spec": volume_claim_spec(storage)}));
    }
    object
}

/// Takes only the metadata and spec of `claim`, which may be what the API server has stored.
pub fn set_claim_template(set: &mut Object, claim: &Value) {
    set.body["spec"]["volumeClaimTemplates"] = json!([{"metadata": claim["metadata"], "spec": claim["spec"]}]);
}

/// The declared ports, or else the first container's.
pub fn service_ports(process: &Process) -> Vec<ServicePort> {
    let port = |name: Option<String>, port: i32, target: Option<IntOrString>, protocol: Option<String>| ServicePort {
        name: name.or_else(|| Some(format!("port-{port}"))),
        port,
        target_port: target.or(Some(IntOrString::Int(port))),
        protocol: protocol.or_else(|| Some("TCP".into())),
        ..ServicePort::default()
    };
    if !process.service.ports.is_empty() {
        let declared = process.service.ports.iter().cloned();
        return declared
            .map(|own| port(own.name, own.port.into(), IntOrString::deserialize(own.target_port).ok(), own.protocol))
            .collect();
    }
    let container = process.template.as_ref().and_then(|template| template.typed().spec?.containers.into_iter().next());
    let ports = container.and_then(|container| container.ports).unwrap_or_default();
    ports.into_iter().map(|own| port(own.name, own.container_port, None, own.protocol)).collect()
}

pub fn services(owner: &Owner, set: &str, process: &Process) -> [Object; 2] {
    let ports = service_ports(process);
    let front = ServiceSpec {
        // Only a headless Service may have no ports.
        cluster_ip: ports.is_empty().then(|| "None".into()),
        selector: Some(string_map([(keys::SET, set)])),
        ports: Some(ports),
        ..ServiceSpec::default()
    };
    let pods =
        ServiceSpec { cluster_ip: Some("None".into()), publish_not_ready_addresses: Some(true), ..front.clone() };
    [(set.into(), front), (names::set_pods(set), pods)]
        .map(|(name, spec)| owner.own(Kind::Service, &name, &Service { spec: Some(spec), ..Service::default() }))
}
