//! A tablet's pod before the user's templates are laid over it.

use api::keys;
use api::names::{self, ENGINE_CONTAINER};
use k8s_openapi::api::core::v1::{
    Container, ContainerPort, EmptyDirVolumeSource, EnvVar, HTTPGetAction, PersistentVolumeClaimVolumeSource,
    PodSecurityContext, PodSpec, Probe, SecretVolumeSource, Volume,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use protocol::access::ACCESS_KEY;
use protocol::pod_layout::{
    AGENT_PORT, CREDENTIALS_DIRECTORY, INIT_SCRIPTS_DIRECTORY, METRICS_PORT, RUN_DIRECTORY, SETTINGS_DIRECTORY,
    VOLUME_DIRECTORY,
};

use super::{AGENT_CONTAINER, Blueprint, RUN_VOLUME, scheduling};
use crate::render::shard::tablet_selector;
use crate::render::{Owner, sources};

const DATA_VOLUME: &str = "shardwright-data";

impl Blueprint<'_> {
    pub(super) fn base_spec(&self, owner: &Owner, name: &str, agent_image: &str) -> PodSpec {
        let shard = owner.name();
        let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
        for (volume, path, source) in self.volumes(shard, name) {
            volumes.push(Volume { name: volume.into(), ..source });
            mounts.push(sources::mount(volume, path));
        }
        let whole_volume = sources::mount(DATA_VOLUME, VOLUME_DIRECTORY);
        mounts.push(whole_volume.clone());

        let agent = format!("{RUN_DIRECTORY}/shardwright");
        let installer = Container {
            name: AGENT_CONTAINER.into(),
            image: Some(agent_image.into()),
            image_pull_policy: Some("IfNotPresent".into()),
            args: Some(vec!["install-agent".into(), agent.clone(), "--data".into()]),
            resources: Some(sources::resources(self.pool.resources)),
            volume_mounts: Some(vec![sources::mount(RUN_VOLUME, RUN_DIRECTORY), whole_volume]),
            ..Container::default()
        };
        let engine = Container {
            name: ENGINE_CONTAINER.into(),
            image: Some(self.tablets.image.clone()),
            command: Some(vec![agent, "agent".into()]),
            env: Some(agent_env(shard).into_iter().chain(self.engine.env.iter().map(sources::expanding)).collect()),
            ports: Some(self.ports()),
            resources: Some(sources::resources(self.pool.resources)),
            volume_mounts: Some(mounts),
            readiness_probe: Some(probe("/ready", 1)),
            liveness_probe: Some(probe("/live", 10)),
            ..Container::default()
        };
        PodSpec {
            hostname: Some(name.into()),
            subdomain: Some(shard.into()),
            service_account_name: Some(names::agent_account(shard)),
            security_context: Some(PodSecurityContext {
                run_as_non_root: Some(true),
                run_as_user: Some(self.engine.user),
                run_as_group: Some(self.engine.user),
                ..PodSecurityContext::default()
            }),
            volumes: Some(volumes),
            init_containers: Some(vec![installer]),
            containers: vec![engine],
            affinity: Some(scheduling::apart_from(tablet_selector(owner))),
            topology_spread_constraints: Some(scheduling::spread(&tablet_selector(owner), self.tablets.zone_spread)),
            ..PodSpec::default()
        }
    }

    /// Each volume's name, the path where the engine's container mounts it, and its source.
    fn volumes(&self, shard: &str, tablet: &str) -> Vec<(&'static str, &str, Volume)> {
        let data = if self.pool.storage.ephemeral {
            sources::ephemeral(self.pool.storage)
        } else {
            let claim = PersistentVolumeClaimVolumeSource { claim_name: tablet.into(), read_only: None };
            Volume { persistent_volume_claim: Some(claim), ..Volume::default() }
        };
        let account = |secret: String, directory: &str| {
            let files = ["username", "password"].map(|key| sources::key_file(key, format!("{directory}/{key}")));
            sources::secret_files(secret, files)
        };
        // Not optional: were the Secret deleted, the kubelet would take the file away, and TLS with it.
        let access = sources::secret_files(names::access(shard), [sources::key_file(ACCESS_KEY, ACCESS_KEY.into())]);
        let accounts = vec![account(names::admin(shard), "admin"), account(names::credentials(shard), "app"), access];
        let settings = sources::annotation_file(keys::SETTINGS, "settings.json");
        let in_memory = EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: None };
        let mut volumes = vec![
            (DATA_VOLUME, self.engine.data_path.as_str(), data),
            (RUN_VOLUME, RUN_DIRECTORY, sources::empty_dir(EmptyDirVolumeSource::default())),
            ("shardwright-settings", SETTINGS_DIRECTORY, sources::downward(vec![settings], None)),
            ("shardwright-credentials", CREDENTIALS_DIRECTORY, sources::projected(accounts)),
            ("shardwright-shm", "/dev/shm", sources::empty_dir(in_memory)),
        ];
        if let Some(name) = &self.tablets.init_script_secret {
            // Optional, so that deleting the script once it has run strands no pod.
            let secret =
                SecretVolumeSource { secret_name: Some(name.clone()), optional: Some(true), ..Default::default() };
            volumes.push((
                "shardwright-init",
                INIT_SCRIPTS_DIRECTORY,
                Volume { secret: Some(secret), ..Volume::default() },
            ));
        }
        volumes
    }

    fn ports(&self) -> Vec<ContainerPort> {
        let ports = [
            ("client", Some(self.engine.port)),
            ("peer", self.engine.peer_port),
            ("agent", Some(AGENT_PORT)),
            ("agent-metrics", Some(METRICS_PORT)),
        ];
        let port = |(name, number): (&str, Option<u16>)| {
            Some(ContainerPort { name: Some(name.into()), container_port: number?.into(), ..ContainerPort::default() })
        };
        ports.into_iter().filter_map(port).collect()
    }
}

pub fn agent_env(shard: &str) -> Vec<EnvVar> {
    vec![
        sources::from_field("SHARDWRIGHT_POD_NAME", "metadata.name"),
        sources::from_field("SHARDWRIGHT_POD_UID", "metadata.uid"),
        sources::from_field("SHARDWRIGHT_POD_IP", "status.podIP"),
        sources::from_field("SHARDWRIGHT_NAMESPACE", "metadata.namespace"),
        sources::literal("SHARDWRIGHT_SHARD", shard),
    ]
}

pub fn probe(path: &str, period_seconds: i32) -> Probe {
    let port = IntOrString::String("agent".into());
    Probe {
        http_get: Some(HTTPGetAction { path: Some(path.into()), port, ..HTTPGetAction::default() }),
        period_seconds: Some(period_seconds),
        timeout_seconds: Some(3),
        failure_threshold: Some(4),
        ..Probe::default()
    }
}
