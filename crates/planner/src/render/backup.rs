//! The objects that backups take besides tablets: requests, scratch Shards, and the Job that carries Secrets.

use std::collections::BTreeSet;

use api::access::{Exposure, Tls};
use api::backup::RestoreFrom;
use api::parts::{PodDefaults, Retention, Storage};
use api::shard::ShardSpec;
use api::tablets::{NetworkPolicy, Tablets};
use api::template::PodTemplate;
use api::{Kind, Object, keys, names};
use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use protocol::Duration;
use protocol::access::TlsMode;
use protocol::backup::SecretsRequest;
use serde::Serialize;
use serde_json::json;

use super::account::{self, StoreAccess};
use super::{Owner, annotate, pod, resources};

const SECRETS_TIMEOUT: Duration = Duration(std::time::Duration::from_secs(600));

/// A Backup or a Restore.
pub fn request(owner: &Owner, kind: Kind, name: &str, spec: &impl Serialize) -> Object {
    owner.object(kind, name, json!({"spec": spec}))
}

/// One tablet like the owner's, which restores a backup and is then thrown away.
pub fn scratch_shard(owner: &Owner, name: &str, account: &str, of: &ShardSpec, source: RestoreFrom) -> Object {
    // Workload identity is granted to a ServiceAccount by its name.
    let mut template = json!({"spec": {"serviceAccountName": account}});
    if let Some(own) = &of.tablets.template {
        api::merge(&mut template, &own.0);
    }
    let tablets = Tablets {
        replicas: 1,
        storage: Storage { when_deleted: Retention::Delete, ..of.tablets.storage.clone() },
        template: Some(PodTemplate(template)),
        pools: Vec::new(),
        retire: Vec::new(),
        restart_on: Vec::new(),
        durability: None,
        init_script_secret: None,
        import_from: None,
        tls: Some(Tls { mode: TlsMode::Off, ..Tls::default() }),
        users: Vec::new(),
        databases: Vec::new(),
        hba: Vec::new(),
        service: Exposure::default(),
        pooler: None,
        // The scratch Shard holds the data without the original's host rules, and has no clients.
        network_policy: if of.tablets.network_policy == NetworkPolicy::None {
            NetworkPolicy::None
        } else {
            NetworkPolicy::Closed
        },
        ..of.tablets.clone()
    };
    let spec = ShardSpec { tablets, backup: None, restore_from: Some(Box::new(source)), ..of.clone() };
    // With the Cluster's labels it would be mistaken for one of the Cluster's shards.
    let mut owner = owner.clone();
    owner.labels.retain(|key, _| key == keys::MANAGED);
    let mut shard = resources::shard(&owner, name, &spec);
    annotate(&mut shard, keys::VERIFIES, Some(owner.name()));
    shard
}

pub fn secrets_permissions(owner: &Owner, store: &StoreAccess) -> [Object; 3] {
    let name = names::secret_backup(owner.name());
    let rules = vec![account::rule(Kind::Secret, [name.clone()], &["get", "patch"])];
    account::with_role(owner, &name, BTreeSet::new(), rules, store)
}

pub fn secrets_job(owner: &Owner, name: &str, image: &str, order: &SecretsRequest, defaults: &PodDefaults) -> Object {
    let amounts = |cpu: &str, memory: &str| {
        Some([("cpu".into(), Quantity(cpu.into())), ("memory".into(), Quantity(memory.into()))].into())
    };
    let resources =
        ResourceRequirements { requests: amounts("50m", "64Mi"), limits: amounts("500m", "256Mi"), claims: None };
    let container = Container {
        resources: Some(resources),
        name: "secrets".into(),
        image: Some(image.into()),
        image_pull_policy: Some("IfNotPresent".into()),
        // The kubelet would expand `$(NAME)`.
        args: Some(vec!["carry-secrets".into(), protocol::json(order).to_string().replace('$', "$$")]),
        ..Container::default()
    };
    let spec = PodSpec {
        containers: vec![container],
        service_account_name: Some(names::secret_backup(owner.name())),
        ..PodSpec::default()
    };
    let mut template = protocol::json(&PodTemplateSpec { spec: Some(spec), metadata: None });
    pod::apply_defaults(&mut template, defaults);
    super::job::job(owner, name, &template, SECRETS_TIMEOUT, 0)
}
