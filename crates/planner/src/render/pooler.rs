//! A pooler's pods, and the objects around them.

use std::collections::BTreeMap;

use api::names::{self, POOLER};
use api::parts::PodDefaults;
use api::pooler::Pooler;
use api::tablets::ZoneSpread;
use api::template::PodTemplate;
use api::{Kind, Object, keys};
use k8s_openapi::api::core::v1::{
    ClientIPConfig, ConfigMap, Container, ContainerPort, EmptyDirVolumeSource, Pod, PodSpec, PodTemplateSpec, Probe,
    Service, ServiceSpec, SessionAffinityConfig, Volume,
};
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicySpec};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use protocol::digest;
use protocol::pod_layout::{AGENT_PORT, CREDENTIALS_DIRECTORY, METRICS_PORT, RUN_DIRECTORY};
use protocol::pooler::{POOLER_CONFIG_KEY, PORT};

use super::account::{self, StoreAccess};
use super::platform::Platform;
use super::tablet::{self, AGENT_CONTAINER, RUN_VOLUME, scheduling};
use super::{Owner, pod, shard, sources, string_map};

const POOLER_CONFIG_VOLUME: &str = "shardwright-credentials";
/// The most that Kubernetes allows, in seconds.
const LONGEST_AFFINITY: i32 = 86400;

/// The shard, as the owner of its pooler's objects.
pub fn owner(shard: &Owner) -> Owner {
    let mut owner = shard.clone();
    owner.labels.remove(keys::SHARD);
    owner.labels.insert(keys::POOLER.into(), shard.name().into());
    owner
}

pub fn selector(shard: &str) -> LabelSelector {
    LabelSelector { match_labels: Some(string_map([(keys::POOLER, shard)])), match_expressions: None }
}

/// Everything that a pooler's pods are made from.
pub struct Blueprint<'a> {
    pub pooler: &'a Pooler,
    pub defaults: &'a PodDefaults,
    pub requires_tls: bool,
}

impl Blueprint<'_> {
    /// Digest of the inputs that take a new pod. The agent's image is left out. Requiring TLS is included, since no
    /// reload closes the plain connections that clients have.
    pub fn revision(&self) -> String {
        let defaults = PodDefaults { labels: BTreeMap::new(), annotations: BTreeMap::new(), ..self.defaults.clone() };
        digest(&(&self.pooler.image, &self.pooler.template, defaults, self.requires_tls))
    }

    pub fn pod(&self, platform: &Platform, owner: &Owner, name: &str, agent_image: &str) -> Object {
        let base =
            protocol::json(&PodTemplateSpec { spec: Some(self.base_spec(owner.name(), agent_image)), metadata: None });
        let mut template = self.pooler.template.iter().fold(base, |base, overlay| pod::overlay(&base, overlay));
        pod::apply_defaults(&mut template, self.defaults);
        pod::restrict(&mut template, pod::DEFAULT_USER);
        platform.leave_users(&mut template, pod::DEFAULT_USER);
        platform.add_pull_secrets(&mut template);

        let PodTemplateSpec { metadata, spec } = PodTemplate(template).typed();
        let (ObjectMeta { labels, annotations, .. }, mut spec) =
            (metadata.unwrap_or_default(), spec.unwrap_or_default());
        fit_to_main_container(&mut spec);
        let mut annotations = annotations.unwrap_or_default();
        annotations.extend(string_map([
            (keys::REVISION, &self.revision()),
            ("kubectl.kubernetes.io/default-container", POOLER),
        ]));
        let metadata = ObjectMeta { labels, annotations: Some(annotations), ..ObjectMeta::default() };
        owner.own(Kind::Pod, name, &Pod { metadata, spec: Some(spec), status: None })
    }

    fn base_spec(&self, shard: &str, agent_image: &str) -> PodSpec {
        let agent = format!("{RUN_DIRECTORY}/shardwright");
        let run = sources::mount(RUN_VOLUME, RUN_DIRECTORY);
        let installer = Container {
            name: AGENT_CONTAINER.into(),
            image: Some(agent_image.into()),
            image_pull_policy: Some("IfNotPresent".into()),
            args: Some(vec!["install-agent".into(), agent.clone()]),
            volume_mounts: Some(vec![run.clone()]),
            ..Container::default()
        };
        let port = |(name, number): (&str, u16)| ContainerPort {
            name: Some(name.into()),
            container_port: number.into(),
            ..ContainerPort::default()
        };
        let main = Container {
            name: POOLER.into(),
            image: Some(self.pooler.image.clone()),
            command: Some(vec![agent, "pooler".into()]),
            env: Some(tablet::agent_env(shard)),
            ports: Some([("client", PORT), ("agent", AGENT_PORT), ("agent-metrics", METRICS_PORT)].map(port).into()),
            volume_mounts: Some(vec![run, sources::mount(POOLER_CONFIG_VOLUME, CREDENTIALS_DIRECTORY)]),
            readiness_probe: Some(tablet::probe("/ready", 1)),
            // An agent that hangs may have left PgBouncer paused.
            liveness_probe: Some(Probe { initial_delay_seconds: Some(5), ..tablet::probe("/live", 2) }),
            ..Container::default()
        };
        let pooler_config = sources::secret_files(
            names::pooler_config(shard),
            [sources::key_file(POOLER_CONFIG_KEY, POOLER_CONFIG_KEY.into())],
        );
        PodSpec {
            service_account_name: Some(names::pooler(shard)),
            volumes: Some(vec![
                Volume { name: RUN_VOLUME.into(), ..sources::empty_dir(EmptyDirVolumeSource::default()) },
                Volume { name: POOLER_CONFIG_VOLUME.into(), ..sources::projected(vec![pooler_config]) },
            ]),
            init_containers: Some(vec![installer]),
            containers: vec![main],
            affinity: Some(scheduling::apart_from(selector(shard))),
            topology_spread_constraints: Some(scheduling::spread(&selector(shard), ZoneSpread::Preferred)),
            ..PodSpec::default()
        }
    }
}

/// A quota wants resources on the init container too, and the agent needs to know the grace period.
fn fit_to_main_container(spec: &mut PodSpec) {
    let Some(main) = spec.containers.iter_mut().find(|container| container.name == POOLER) else { return };
    let grace_period = spec.termination_grace_period_seconds;
    main.env.get_or_insert_default().extend(grace_period.map(|it| sources::literal("SHARDWRIGHT_GRACE_PERIOD", it)));
    for installer in spec.init_containers.iter_mut().flatten().filter(|container| container.name == AGENT_CONTAINER) {
        installer.resources = main.resources.clone();
    }
}

/// `pins_clients` sends all of a client's connections to one pod, so that its cancel requests find its queries.
pub fn service(owner: &Owner, pins_clients: bool) -> Object {
    let client_ip = Some(ClientIPConfig { timeout_seconds: Some(LONGEST_AFFINITY) });
    let spec = ServiceSpec {
        session_affinity: pins_clients.then(|| "ClientIP".into()),
        session_affinity_config: pins_clients.then_some(SessionAffinityConfig { client_ip }),
        selector: selector(owner.name()).match_labels,
        ports: Some(vec![shard::port("client", PORT)]),
        ..ServiceSpec::default()
    };
    owner.own(Kind::Service, &names::pooler(owner.name()), &Service { spec: Some(spec), ..Service::default() })
}

pub fn budget(owner: &Owner, replicas: u32) -> Object {
    let spec = PodDisruptionBudgetSpec {
        min_available: Some(IntOrString::Int(replicas.saturating_sub(1).try_into().unwrap_or(i32::MAX))),
        selector: Some(selector(owner.name())),
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
        max_unavailable: None,
    };
    let budget = PodDisruptionBudget { spec: Some(spec), ..Default::default() };
    owner.own(Kind::PodDisruptionBudget, &names::pooler(owner.name()), &budget)
}

/// The poolers' network policy when the tablets' is `Closed`, so that clients cannot get in through the pooler.
pub fn closed_policy(owner: &Owner, has_peers: bool) -> Object {
    let selectors = [shard::pod_selector(owner.name())].into_iter().chain(has_peers.then(|| selector(owner.name())));
    let own_pods = selectors.map(|pods| NetworkPolicyPeer { pod_selector: Some(pods), ..Default::default() }).collect();
    let spec = NetworkPolicySpec {
        pod_selector: Some(selector(owner.name())),
        policy_types: Some(vec!["Ingress".into()]),
        ingress: Some(vec![NetworkPolicyIngressRule { from: Some(own_pods), ports: None }]),
        egress: None,
    };
    let policy = NetworkPolicy { spec: Some(spec), ..Default::default() };
    owner.own(Kind::NetworkPolicy, &names::pooler(owner.name()), &policy)
}

/// Adds to the tablets' policy that poolers reach the engine and the agent.
pub fn admit(tablets_policy: &mut Object, shard: &str) {
    let rule = NetworkPolicyIngressRule {
        from: Some(vec![NetworkPolicyPeer { pod_selector: Some(selector(shard)), ..Default::default() }]),
        ports: Some([PORT, AGENT_PORT].map(shard::tcp_port).into()),
    };
    pod::append(&mut tablets_policy.body["spec"]["ingress"], [protocol::json(&rule)]);
}

/// Poolers may read the shard's record and write their own reports, but not the tablets', which decide elections.
pub fn permissions(owner: &Owner, pooler: &Pooler) -> [Object; 3] {
    let rules = vec![
        account::rule(Kind::ConfigMap, [names::record(Kind::Shard.name(), owner.name())], &["get", "list", "watch"]),
        account::rule(Kind::ConfigMap, [names::pooler_reports(owner.name())], &["get", "list", "watch", "patch"]),
    ];
    let other = pooler.template.as_ref().and_then(|template| template.0["spec"]["serviceAccountName"].as_str());
    let name = names::pooler(owner.name());
    account::with_role(owner, &name, other.into_iter().collect(), rules, &StoreAccess::default())
}

pub fn reports(owner: &Owner) -> Object {
    owner.own(Kind::ConfigMap, &names::pooler_reports(owner.name()), &ConfigMap::default())
}
