//! A pooler's or a router's pods, and the objects around them.

use std::collections::{BTreeMap, BTreeSet};

use api::engine::Description;
use api::names::{self, POOLER, ROUTER};
use api::parts::{PodDefaults, Resources};
use api::tablets::ZoneSpread;
use api::template::PodTemplate;
use api::{Kind, Object, keys};
use k8s_openapi::api::core::v1::{
    ClientIPConfig, ConfigMap, Container, ContainerPort, EmptyDirVolumeSource, Pod, PodSpec, PodTemplateSpec, Probe,
    Service, ServicePort, ServiceSpec, SessionAffinityConfig, Volume,
};
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicySpec};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use protocol::pod_layout::{AGENT_PORT, CREDENTIALS_DIRECTORY, METRICS_PORT, RUN_DIRECTORY};
use protocol::pooler::{POOLER_CONFIG_KEY, PORT};
use protocol::router::{FOLLOWERS_PORT, Protocol, ROUTER_CONFIG_KEY};
use protocol::{digest, is_default};

use super::account::{self, StoreAccess};
use super::platform::Platform;
use super::tablet::{self, AGENT_CONTAINER, RUN_VOLUME, scheduling};
use super::{Owner, pod, shard, sources, string_map};

const CONFIG_VOLUME: &str = "shardwright-credentials";
/// The most that Kubernetes allows, in seconds.
const LONGEST_AFFINITY: i32 = 86400;

#[derive(Clone, Copy)]
pub enum Proxy<'a> {
    /// Of this shard.
    Pooler(&'a str),
    /// Of this group, which is named `<cluster>-<group>`.
    Router(&'a str, &'a Description),
}

/// Everything that the pods are made from.
pub struct Blueprint<'a> {
    pub proxy: Proxy<'a>,
    /// A router runs the operator's.
    pub image: Option<&'a str>,
    pub replicas: u32,
    pub resources: &'a Resources,
    pub template: Option<&'a PodTemplate>,
    pub defaults: &'a PodDefaults,
    pub requires_tls: bool,
}

impl Blueprint<'_> {
    /// Digest of the inputs that take a new pod. The operator's image is left out. Requiring TLS is included, since no
    /// reload closes the plain connections that clients have.
    pub fn revision(&self) -> String {
        let defaults = PodDefaults { labels: BTreeMap::new(), annotations: BTreeMap::new(), ..self.defaults.clone() };
        match self.image {
            Some(image) => digest(&(image, self.template, defaults, self.requires_tls)),
            None => digest(&(self.resources, self.template, defaults, self.requires_tls)),
        }
    }

    pub fn pod(&self, platform: &Platform, owner: &Owner, name: &str, agent_image: &str) -> Object {
        let base = protocol::json(&PodTemplateSpec { spec: Some(self.base_spec(agent_image)), metadata: None });
        let mut template = self.template.iter().fold(base, |base, overlay| pod::overlay(&base, overlay));
        pod::apply_defaults(&mut template, self.defaults);
        pod::restrict(&mut template, pod::DEFAULT_USER);
        platform.leave_users(&mut template, pod::DEFAULT_USER);
        platform.add_pull_secrets(&mut template);

        let PodTemplateSpec { metadata, spec } = PodTemplate(template).typed();
        let (ObjectMeta { labels, annotations, .. }, mut spec) =
            (metadata.unwrap_or_default(), spec.unwrap_or_default());
        fit_to_main_container(&mut spec, self.proxy.container());
        let mut annotations = annotations.unwrap_or_default();
        annotations.extend(string_map([
            (keys::REVISION, &self.revision()),
            ("kubectl.kubernetes.io/default-container", self.proxy.container()),
        ]));
        let metadata = ObjectMeta { labels, annotations: Some(annotations), ..ObjectMeta::default() };
        owner.own(Kind::Pod, name, &Pod { metadata, spec: Some(spec), status: None })
    }

    fn base_spec(&self, agent_image: &str) -> PodSpec {
        let (Proxy::Pooler(of) | Proxy::Router(of, _)) = self.proxy;
        let port = |(name, number): (&str, u16)| ContainerPort {
            name: Some(name.into()),
            container_port: number.into(),
            ..ContainerPort::default()
        };
        let own = Container {
            image: Some(agent_image.into()),
            image_pull_policy: Some("IfNotPresent".into()),
            ..Container::default()
        };
        let (secret, key) = match self.proxy {
            Proxy::Pooler(shard) => (names::pooler_config(shard), POOLER_CONFIG_KEY),
            Proxy::Router(group, _) => (names::router_config(group), ROUTER_CONFIG_KEY),
        };
        let config = sources::projected(vec![sources::secret_files(secret, [sources::key_file(key, key.into())])]);
        let mut main = Container {
            name: self.proxy.container().into(),
            args: Some(vec![ROUTER.into()]),
            env: Some(tablet::agent_env(of)),
            ports: Some(
                [("client", self.proxy.port()), ("agent", AGENT_PORT), ("agent-metrics", METRICS_PORT)]
                    .map(port)
                    .into(),
            ),
            resources: (!is_default(self.resources)).then(|| sources::resources(self.resources)),
            volume_mounts: Some(vec![sources::mount(CONFIG_VOLUME, CREDENTIALS_DIRECTORY)]),
            readiness_probe: Some(tablet::probe("/ready", 1)),
            // A process that hangs may have left clients paused.
            liveness_probe: Some(Probe { initial_delay_seconds: Some(5), ..tablet::probe("/live", 2) }),
            ..own.clone()
        };
        let (mut volumes, mut init_containers) = (vec![Volume { name: CONFIG_VOLUME.into(), ..config }], None);
        if let Some(image) = self.image {
            // The agent is copied into the user's image.
            let (agent, run) = (format!("{RUN_DIRECTORY}/shardwright"), sources::mount(RUN_VOLUME, RUN_DIRECTORY));
            let (args, volume_mounts) = (Some(vec!["install-agent".into(), agent.clone()]), Some(vec![run.clone()]));
            init_containers = Some(vec![Container { name: AGENT_CONTAINER.into(), args, volume_mounts, ..own }]);
            volumes
                .insert(0, Volume { name: RUN_VOLUME.into(), ..sources::empty_dir(EmptyDirVolumeSource::default()) });
            main.volume_mounts.get_or_insert_default().insert(0, run);
            let command = Some(vec![agent, POOLER.into()]);
            main = Container { image: Some(image.into()), image_pull_policy: None, command, args: None, ..main };
        }
        PodSpec {
            service_account_name: Some(self.proxy.name()),
            volumes: Some(volumes),
            init_containers,
            containers: vec![main],
            affinity: Some(scheduling::apart_from(self.proxy.selector())),
            topology_spread_constraints: Some(scheduling::spread(&self.proxy.selector(), ZoneSpread::Preferred)),
            ..PodSpec::default()
        }
    }
}

/// A quota wants resources on the init container too, and the agent needs to know the grace period.
fn fit_to_main_container(spec: &mut PodSpec, main: &str) {
    let Some(main) = spec.containers.iter_mut().find(|container| container.name == main) else { return };
    let grace_period = spec.termination_grace_period_seconds;
    main.env.get_or_insert_default().extend(grace_period.map(|it| sources::literal("SHARDWRIGHT_GRACE_PERIOD", it)));
    for installer in spec.init_containers.iter_mut().flatten().filter(|container| container.name == AGENT_CONTAINER) {
        installer.resources = main.resources.clone();
    }
}

impl Proxy<'_> {
    /// The name of its Service, and of its budget, network policy and account.
    pub fn name(self) -> String {
        match self {
            Self::Pooler(shard) => names::pooler(shard),
            Self::Router(group, _) => names::router(group),
        }
    }

    fn container(self) -> &'static str {
        if let Self::Pooler(_) = self { POOLER } else { ROUTER }
    }

    fn port(self) -> u16 {
        if let Self::Router(_, engine) = self { engine.port } else { PORT }
    }

    pub fn pod_name(self, ordinal: u32) -> String {
        let (Self::Pooler(of) | Self::Router(of, _)) = self;
        names::tablet(of, self.container(), ordinal)
    }

    /// The label that its objects have.
    pub fn label(self) -> (&'static str, String) {
        if let Self::Pooler(shard) = self { (keys::POOLER, shard.into()) } else { (keys::ROUTER, self.name()) }
    }

    /// A shard or a Cluster, as the owner of its objects.
    pub fn owner(self, owner: &Owner) -> Owner {
        let (mut owner, (key, value)) = (owner.clone(), self.label());
        owner.labels.remove(keys::SHARD);
        owner.labels.insert(key.into(), value);
        owner
    }

    fn selector(self) -> LabelSelector {
        selector(self.label())
    }

    /// `pins_clients` sends all of a client's connections to one pod, so that its cancel requests find its queries.
    pub fn service(self, owner: &Owner, pins_clients: bool) -> Object {
        self.service_to(owner, &self.name(), shard::port("client", self.port()), pins_clients)
    }

    /// The Service that takes over the name of a shard's own, for its leader or for its followers.
    pub fn service_instead_of(self, owner: &Owner, name: &str, is_leader: bool) -> Object {
        let reads_followers = !is_leader && matches!(self, Self::Router(_, it) if it.protocol == Protocol::Postgres);
        let target_port = Some(IntOrString::Int(if reads_followers { FOLLOWERS_PORT } else { self.port() }.into()));
        self.service_to(owner, name, ServicePort { target_port, ..shard::port("client", self.port()) }, false)
    }

    fn service_to(self, owner: &Owner, name: &str, port: ServicePort, pins_clients: bool) -> Object {
        let client_ip = Some(ClientIPConfig { timeout_seconds: Some(LONGEST_AFFINITY) });
        let spec = ServiceSpec {
            session_affinity: pins_clients.then(|| "ClientIP".into()),
            session_affinity_config: pins_clients.then_some(SessionAffinityConfig { client_ip }),
            selector: self.selector().match_labels,
            ports: Some(vec![port]),
            ..ServiceSpec::default()
        };
        owner.own(Kind::Service, name, &Service { spec: Some(spec), ..Service::default() })
    }

    pub fn budget(self, owner: &Owner, replicas: u32) -> Object {
        let spec = PodDisruptionBudgetSpec {
            min_available: Some(IntOrString::Int(replicas.saturating_sub(1).try_into().unwrap_or(i32::MAX))),
            selector: Some(self.selector()),
            unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
            max_unavailable: None,
        };
        owner.own(
            Kind::PodDisruptionBudget,
            &self.name(),
            &PodDisruptionBudget { spec: Some(spec), ..Default::default() },
        )
    }

    /// Its network policy when the tablets' is `Closed`, so that clients cannot get in through it.
    pub fn closed_policy<'s>(self, owner: &Owner, shards: impl Iterator<Item = &'s str>, has_peers: bool) -> Object {
        let selectors = shards.map(shard::pod_selector).chain(has_peers.then(|| self.selector()));
        let own_pods =
            selectors.map(|pods| NetworkPolicyPeer { pod_selector: Some(pods), ..Default::default() }).collect();
        let spec = NetworkPolicySpec {
            pod_selector: Some(self.selector()),
            policy_types: Some(vec!["Ingress".into()]),
            ingress: Some(vec![NetworkPolicyIngressRule { from: Some(own_pods), ports: None }]),
            egress: None,
        };
        owner.own(Kind::NetworkPolicy, &self.name(), &NetworkPolicy { spec: Some(spec), ..Default::default() })
    }

    /// It may read its shards' records. A pooler may write its own reports, but not the tablets', which decide elections.
    pub fn permissions(
        self,
        owner: &Owner,
        shards: impl Iterator<Item = String>,
        template: Option<&PodTemplate>,
    ) -> [Object; 3] {
        let records: BTreeSet<String> = shards.map(|shard| names::record(Kind::Shard.name(), &shard)).collect();
        let mut rules = vec![account::rule(Kind::ConfigMap, records, &["get", "list", "watch"])];
        if let Self::Pooler(shard) = self {
            rules.push(account::rule(
                Kind::ConfigMap,
                [names::pooler_reports(shard)],
                &["get", "list", "watch", "patch"],
            ));
        }
        let other = template.and_then(|template| template.0["spec"]["serviceAccountName"].as_str());
        account::with_role(owner, &self.name(), other.into_iter().collect(), rules, &StoreAccess::default())
    }
}

fn selector((key, value): (&str, String)) -> LabelSelector {
    LabelSelector { match_labels: Some(string_map([(key, &value)])), match_expressions: None }
}

/// Adds to the tablets' policy that the pods with this label reach the engine and the agent.
pub fn admit(tablets_policy: &mut Object, label: (&str, String), engine: &Description) {
    let mut ports = vec![engine.port, engine.tls_port(), AGENT_PORT];
    ports.dedup();
    let rule = NetworkPolicyIngressRule {
        from: Some(vec![NetworkPolicyPeer { pod_selector: Some(selector(label)), ..Default::default() }]),
        ports: Some(ports.into_iter().map(shard::tcp_port).collect()),
    };
    pod::append(&mut tablets_policy.body["spec"]["ingress"], [protocol::json(&rule)]);
}

pub fn pooler_reports(owner: &Owner) -> Object {
    owner.own(Kind::ConfigMap, &names::pooler_reports(owner.name()), &ConfigMap::default())
}
