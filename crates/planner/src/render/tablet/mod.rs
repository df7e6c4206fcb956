//! A tablet's pod and volume claim.

mod base;
pub(super) mod scheduling;
mod upgrade;
mod user;

use std::collections::BTreeMap;

use api::engine::Description;
use api::names::ENGINE_CONTAINER;
use api::parts::PodDefaults;
use api::pod_settings::Settings;
use api::tablets::{PoolSettings, Tablets};
use api::template::PodTemplate;
use api::{Kind, Object, keys};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use protocol::access::TlsMode;
use protocol::digest;
use serde_json::Value;

pub(super) use self::base::{agent_env, probe};
pub use self::scheduling::{disregard_tablets, pin_to_node};
pub use self::upgrade::with_old_programs;
use super::platform::Platform;
use super::{Owner, pod, process, string_map};

pub(super) const AGENT_CONTAINER: &str = "shardwright-agent";
pub(super) const RUN_VOLUME: &str = "shardwright-run";

/// Everything that a pool's pods are made from.
pub struct Blueprint<'a> {
    pub tablets: &'a Tablets,
    pub pool: PoolSettings<'a>,
    pub defaults: &'a PodDefaults,
    pub engine: &'a Description,
    /// Stands for outside inputs that should restart the engine when they change.
    pub restart: &'a str,
}

impl Blueprint<'_> {
    /// Digest of the inputs that take a new pod. The agent's image and our own rendering are left out on purpose:
    /// upgrading the operator must restart nothing.
    pub fn revision(&self) -> String {
        let overlays: Vec<&Value> =
            self.pool.templates.iter().map(|template| &template.0["spec"]).filter(|spec| !spec.is_null()).collect();
        let defaults = PodDefaults { labels: BTreeMap::new(), annotations: BTreeMap::new(), ..self.defaults.clone() };
        let pod = digest(&(
            &self.tablets.image,
            self.pool.resources,
            self.pool.zones,
            self.tablets.zone_spread,
            overlays,
            defaults,
        ));
        self.engine.definition.iter().fold(pod, |pod, definition| digest(&(pod, definition)))
    }

    /// Digest of the inputs that take a restart of the engine.
    pub fn restart_revision(&self) -> String {
        let mut config = self.config();
        config.retain(|setting, _| self.engine.needs_restart(setting));
        let revision = digest(&(config, self.restart));
        match self.tablets.stated_tls() {
            mode if mode != TlsMode::Off && self.engine.restarts_for_tls() => digest(&(revision, mode)),
            _ => revision,
        }
    }

    /// The user's settings, less those that only repeat ours.
    pub fn config(&self) -> BTreeMap<String, String> {
        let mut config = self.pool.config.clone();
        config.retain(|setting, _| !self.engine.is_reserved(setting));
        config
    }

    pub fn settings(&self) -> String {
        let settings = Settings {
            engine: self.tablets.engine.clone(),
            data_path: self.engine.data_path.clone(),
            database: self.tablets.database.clone(),
            config: self.config(),
            definition: self.engine.definition.clone(),
        };
        protocol::json(&settings).to_string()
    }

    /// The labels and annotations that users ask for, which change live.
    pub fn user_labels_and_annotations(&self) -> (BTreeMap<String, String>, BTreeMap<String, String>) {
        let (mut labels, mut annotations) = (self.defaults.labels.clone(), self.defaults.annotations.clone());
        for metadata in self.pool.templates.iter().filter_map(|template| template.typed().metadata) {
            labels.extend(metadata.labels.unwrap_or_default());
            annotations.extend(metadata.annotations.unwrap_or_default());
        }
        (labels, annotations)
    }

    pub fn pod(&self, owner: &Owner, name: &str, agent_image: &str) -> Object {
        self.pod_on(&Platform::default(), owner, name, agent_image)
    }

    pub fn pod_on(&self, platform: &Platform, owner: &Owner, name: &str, agent_image: &str) -> Object {
        let base =
            protocol::json(&PodTemplateSpec { spec: Some(self.base_spec(owner, name, agent_image)), metadata: None });
        let mut template = self.pool.templates.iter().fold(base, |base, overlay| pod::overlay(&base, overlay));
        pod::apply_defaults(&mut template, self.defaults);
        pod::restrict(&mut template, self.engine.user);
        platform.leave_users(&mut template, self.engine.user);
        platform.add_pull_secrets(&mut template);

        let mut spec = PodTemplate(template).typed().spec.unwrap_or_default();
        scheduling::confine_to_zones(&mut spec, self.pool.zones);
        self.fit_to_user(&mut spec);

        let (mut labels, mut annotations) = self.user_labels_and_annotations();
        labels.extend(self.own_labels(name));
        annotations.extend(string_map([
            (keys::REVISION, &self.revision()),
            (keys::RESTART_REVISION, &self.restart_revision()),
            (keys::SETTINGS, &self.settings()),
            (keys::DRAIN_SUPPORTED, "true"),
            ("kubectl.kubernetes.io/default-container", ENGINE_CONTAINER),
        ]));
        let metadata = ObjectMeta { labels: Some(labels), annotations: Some(annotations), ..ObjectMeta::default() };
        owner.own(Kind::Pod, name, &Pod { metadata, spec: Some(spec), status: None })
    }

    pub fn claim(&self, owner: &Owner, name: &str, identity: &str) -> Object {
        let claim = PersistentVolumeClaim {
            metadata: ObjectMeta {
                labels: Some(self.own_labels(name)),
                annotations: Some(string_map([(keys::IDENTITY, identity)])),
                ..ObjectMeta::default()
            },
            spec: Some(process::volume_claim_spec(self.pool.storage)),
            status: None,
        };
        owner.object_with_retention(
            Kind::PersistentVolumeClaim,
            name,
            self.pool.storage.when_deleted,
            protocol::json(&claim),
        )
    }

    fn own_labels(&self, tablet: &str) -> BTreeMap<String, String> {
        string_map([(keys::POOL, self.pool.name), (keys::TABLET, tablet)])
    }
}
