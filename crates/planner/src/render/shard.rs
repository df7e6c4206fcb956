//! A shard's supporting objects: Services, disruption budget, network policy, agents' permissions and the shard map.

use std::collections::BTreeSet;

use api::access::{Exposure, ServiceType};
use api::engine::Description;
use api::tablets::{NetworkPolicy, Tablets};
use api::{Kind, Object, keys, names};
use k8s_openapi::api::core::v1::{ConfigMap, Service, ServicePort, ServiceSpec};
use k8s_openapi::api::networking::v1::{
    self as networking, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use protocol::KeyRange;
use protocol::pod_layout::{AGENT_PORT, METRICS_PORT};
use protocol::shard_map::{Entry, KeyFunction, ShardMap};

use super::account::{self, StoreAccess};
use super::{Owner, string_map};

pub const MAP_KEY: &str = "shards.json";
/// Selects no pod: tablet names end in a number.
pub const NOBODY: &str = "none";

pub(super) fn port(name: &str, port: u16) -> ServicePort {
    ServicePort {
        name: Some(name.into()),
        port: port.into(),
        target_port: Some(IntOrString::Int(port.into())),
        protocol: Some("TCP".into()),
        ..ServicePort::default()
    }
}

pub fn leader_service(owner: &Owner, engine: &Description, leader: &str) -> Object {
    let service = Service {
        metadata: ObjectMeta { labels: Some(string_map([(keys::LEADER_OF, owner.name())])), ..ObjectMeta::default() },
        spec: Some(ServiceSpec {
            selector: Some(string_map([(keys::TABLET, leader)])),
            ports: Some(vec![port("client", engine.port)]),
            // The agents decide who leads; waiting for the kubelet's next probe would only add delay.
            publish_not_ready_addresses: Some(true),
            ..ServiceSpec::default()
        }),
        status: None,
    };
    owner.own(Kind::Service, &names::leader_service(owner.name()), &service)
}

pub fn other_services(owner: &Owner, engine: &Description) -> [Object; 2] {
    let shard = owner.name();
    let client = port("client", engine.port);
    let replicas = ServiceSpec {
        selector: Some(string_map([(keys::SHARD, shard), (keys::SERVING, "true")])),
        ports: Some(vec![client.clone()]),
        ..ServiceSpec::default()
    };
    let peers = ServiceSpec {
        selector: Some(string_map([(keys::SHARD, shard)])),
        ports: Some([client].into_iter().chain(engine.peer_port.map(|peer| port("peer", peer))).collect()),
        cluster_ip: Some("None".into()),
        publish_not_ready_addresses: Some(true),
        ..ServiceSpec::default()
    };
    [(names::replicas_service(shard), replicas), (shard.into(), peers)]
        .map(|(name, spec)| owner.own(Kind::Service, &name, &Service { spec: Some(spec), ..Service::default() }))
}

/// Adds the port for TLS to one of a shard's Services, where that is another than the plain one.
pub fn add_tls_port(service: &mut Object, engine: &Description) {
    let number = engine.tls_port();
    if number != engine.port {
        super::pod::append(&mut service.body["spec"]["ports"], [protocol::json(&port("tls", number))]);
    }
}

pub fn expose(service: &mut Object, exposure: &Exposure) {
    let name = service.name().to_owned();
    for (key, value) in &exposure.annotations {
        super::annotate(service, key, Some(&value.replace("{service}", &name)));
    }
    if exposure.r#type != ServiceType::ClusterIP {
        service.body["spec"]["type"] = protocol::json(&exposure.r#type);
    }
    if !exposure.load_balancer_source_ranges.is_empty() {
        service.body["spec"]["loadBalancerSourceRanges"] = protocol::json(&exposure.load_balancer_source_ranges);
    }
}

/// Selects a shard's tablets and its Jobs.
pub(super) fn pod_selector(shard: &str) -> LabelSelector {
    LabelSelector { match_labels: Some(string_map([(keys::SHARD, shard)])), match_expressions: None }
}

/// Selects a shard's tablets, and not its Jobs.
pub fn tablet_selector(owner: &Owner) -> LabelSelector {
    let is_tablet = LabelSelectorRequirement { key: keys::TABLET.into(), operator: "Exists".into(), values: None };
    LabelSelector { match_expressions: Some(vec![is_tablet]), ..pod_selector(owner.name()) }
}

pub fn network_policy(owner: &Owner, engine: &Description, mode: NetworkPolicy) -> Object {
    network_policy_for(owner, mode, [engine.port], engine.peer_port, &[])
}

/// The pods of the shards in `relatives` count as the shard's own.
pub fn network_policy_for(
    owner: &Owner,
    mode: NetworkPolicy,
    clients: impl IntoIterator<Item = u16>,
    peers: impl IntoIterator<Item = u16>,
    relatives: &[String],
) -> Object {
    let shards = [owner.name()].into_iter().chain(relatives.iter().map(String::as_str));
    let own_pods =
        shards.map(|shard| NetworkPolicyPeer { pod_selector: Some(pod_selector(shard)), ..Default::default() });
    let mut ingress = vec![NetworkPolicyIngressRule { from: Some(own_pods.collect()), ports: None }];
    if mode == NetworkPolicy::Open {
        let private = peers.into_iter().chain([AGENT_PORT]).map(i32::from).collect();
        ingress.push(NetworkPolicyIngressRule { from: None, ports: Some(all_ports_but(private)) });
        // Some network plugins ignore ranges.
        let known: BTreeSet<u16> = clients.into_iter().chain([METRICS_PORT]).collect();
        ingress.push(NetworkPolicyIngressRule { from: None, ports: Some(known.into_iter().map(tcp_port).collect()) });
    }
    let spec = NetworkPolicySpec {
        pod_selector: Some(tablet_selector(owner)),
        policy_types: Some(vec!["Ingress".into()]),
        ingress: Some(ingress),
        egress: None,
    };
    owner.own(Kind::NetworkPolicy, owner.name(), &networking::NetworkPolicy { spec: Some(spec), ..Default::default() })
}

pub(super) fn tcp_port(port: u16) -> NetworkPolicyPort {
    NetworkPolicyPort { protocol: Some("TCP".into()), port: Some(IntOrString::Int(port.into())), end_port: None }
}

/// A policy can only allow, so keeping some TCP ports private means naming all the others, sidecars' included.
fn all_ports_but(private: BTreeSet<i32>) -> Vec<NetworkPolicyPort> {
    let bounds: Vec<i32> = [0].into_iter().chain(private).chain([1 << 16]).collect();
    let gaps = bounds.windows(2).filter(|pair| pair[0] + 1 < pair[1]);
    let tcp = gaps.map(|pair| NetworkPolicyPort {
        protocol: Some("TCP".into()),
        port: Some(IntOrString::Int(pair[0] + 1)),
        end_port: Some(pair[1] - 1),
    });
    let others = ["UDP", "SCTP"].map(|name| NetworkPolicyPort { protocol: Some(name.into()), ..Default::default() });
    tcp.chain(others).collect()
}

pub fn budget(owner: &Owner, min_available: usize) -> Object {
    let spec = PodDisruptionBudgetSpec {
        min_available: Some(IntOrString::Int(min_available.try_into().unwrap_or(i32::MAX))),
        selector: Some(tablet_selector(owner)),
        unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
        max_unavailable: None,
    };
    owner.own(Kind::PodDisruptionBudget, owner.name(), &PodDisruptionBudget { spec: Some(spec), ..Default::default() })
}

/// Agents may read their shard's record and write its reports, and nothing else.
pub fn permissions(owner: &Owner, tablets: &Tablets) -> [Object; 3] {
    permissions_with_store(owner, tablets, &StoreAccess::default())
}

/// [`permissions`], plus what it takes to reach the shard's stores.
pub fn permissions_with_store(owner: &Owner, tablets: &Tablets, store: &StoreAccess) -> [Object; 3] {
    let rules = vec![
        account::rule(Kind::ConfigMap, [names::record(Kind::Shard.name(), owner.name())], &["get", "list", "watch"]),
        account::rule(Kind::ConfigMap, [names::reports(owner.name())], &["get", "list", "watch", "patch"]),
    ];
    let templates = tablets.all_pools().into_iter().flat_map(|pool| pool.templates);
    let others = templates.filter_map(|template| template.0["spec"]["serviceAccountName"].as_str()).collect();
    account::with_role(owner, &names::agent_account(owner.name()), others, rules, store)
}

/// `shards` pairs each range with whether clients should use it.
pub fn map(owner: &Owner, group: &str, port: u16, shards: &[(KeyRange, bool)]) -> Object {
    map_with(owner, group, port, shards, None, false)
}

pub fn map_with(
    owner: &Owner,
    group: &str,
    port: u16,
    shards: &[(KeyRange, bool)],
    key_function: Option<KeyFunction>,
    has_pooler: bool,
) -> Object {
    let entries = shards.iter().map(|(key_range, serving)| {
        let shard = names::shard(owner.name(), group, key_range);
        Entry {
            key_range: key_range.clone(),
            serving: *serving,
            leader: names::host(&names::leader_service(&shard), &owner.namespace),
            replicas: names::host(&names::replicas_service(&shard), &owner.namespace),
            pooler: has_pooler.then(|| names::host(&names::pooler(&shard), &owner.namespace)),
            port,
            credentials: names::credentials(&shard),
            shard,
        }
    });
    let text = protocol::json(&ShardMap { key_function, shards: entries.collect() }).to_string();
    let map = ConfigMap { data: Some(string_map([(MAP_KEY, &text)])), ..ConfigMap::default() };
    owner.own(Kind::ConfigMap, &names::shard_map(owner.name(), group), &map)
}
