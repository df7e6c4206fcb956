//! Jobs: those that users declare, and those that take part in a switchover.

use std::collections::BTreeMap;

use api::names::{self, ENGINE_CONTAINER};
use api::parts::{PodDefaults, SwitchoverJob};
use api::quantity::amount;
use api::{Kind, Object, items, keys, merge, text};
use k8s_openapi::api::batch::v1::{Job, JobSpec};
use k8s_openapi::api::core::v1::{Container, EnvVar, HostAlias, PodSpec, PodTemplateSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use protocol::Duration;
use protocol::pod_layout::ENGINE_DIRECTORY;
use serde::Deserialize;
use serde_json::Value;

use super::connections::{Access, Connections, account_env, ca_file};
use super::{Owner, pod, sources, to_json};

/// Long enough to read the logs of a finished Job.
const TTL_SECONDS: i32 = 3600;
/// What a switchover Job requests at most.
const SMALL_REQUESTS: [(&str, &str); 3] = [("cpu", "100m"), ("memory", "128Mi"), ("ephemeral-storage", "64Mi")];

pub fn job(owner: &Owner, name: &str, template: &Value, timeout: Duration, retries: u32) -> Object {
    // The Job carries its pod's labels and annotations too.
    let ObjectMeta { labels, annotations, .. } = ObjectMeta::deserialize(&template["metadata"]).unwrap_or_default();
    let finalizers = Some(vec![keys::RECORD_OUTCOME.into()]);
    let job = Job {
        metadata: ObjectMeta { labels, annotations, finalizers, ..ObjectMeta::default() },
        spec: Some(JobSpec {
            backoff_limit: Some(retries.try_into().unwrap_or(i32::MAX)),
            active_deadline_seconds: Some(timeout.0.as_secs().max(1).try_into().unwrap_or(i64::MAX)),
            ttl_seconds_after_finished: Some(TTL_SECONDS),
            pod_replacement_policy: Some("Failed".into()),
            ..JobSpec::default()
        }),
        status: None,
    };
    let mut template = template.clone();
    pod::restrict(&mut template, pod::DEFAULT_USER);
    merge(&mut template["metadata"], &owner.metadata());
    // Restarting in place would delete the failed pod, and its exit code with it.
    template["spec"]["restartPolicy"] = "Never".into();
    let mut object = owner.own(Kind::Job, name, &job);
    let names: Vec<&str> =
        items(&template["spec"]["containers"]).iter().map(|container| text(&container["name"])).collect();
    super::annotate(&mut object, keys::CONTAINERS, Some(&names.join(",")));
    object.body["spec"]["template"] = template;
    object
}

/// A tablet as a switchover Job sees it.
pub struct JobTablet<'a> {
    pub pod: &'a Object,
    pub address: &'a str,
    pub member_id: &'a str,
}

impl JobTablet<'_> {
    fn host(&self, owner: &Owner) -> String {
        names::tablet_host(self.pod.name(), owner.name(), &owner.namespace)
    }

    /// DNS may still have the address of an earlier pod.
    fn alias(&self, owner: &Owner) -> Option<HostAlias> {
        (!self.address.is_empty())
            .then(|| HostAlias { ip: self.address.into(), hostnames: Some(vec![self.host(owner)]) })
    }

    fn variables(&self, owner: &Owner, role: &str) -> [EnvVar; 4] {
        let host = self.host(owner);
        [("NAME", self.pod.name()), ("FQDN", &host), ("IP", self.address), ("MEMBER_ID", self.member_id)]
            .map(|(fact, value)| sources::literal(&format!("SHARDWRIGHT_{role}_{fact}"), value))
    }
}

/// The pod of a switchover Job: the action, with the leader's image, variables and scheduling rules.
pub fn switchover(
    owner: &Owner,
    action: &SwitchoverJob,
    leader: &JobTablet,
    candidate: Option<&JobTablet>,
    defaults: &PodDefaults,
) -> Value {
    let login = Login { secret: &names::credentials(owner.name()), tls: None };
    switchover_with_login(owner, action, leader, candidate, defaults, &login)
}

/// How a switchover Job reaches the tablets.
pub struct Login<'a> {
    /// The Secret with the application's account.
    pub secret: &'a str,
    pub tls: Option<TlsLogin<'a>>,
}

pub struct TlsLogin<'a> {
    /// The Secret's URIs name this group's path for `ca.crt`.
    pub group: &'a str,
    pub port: u16,
}

pub fn switchover_with_login(
    owner: &Owner,
    action: &SwitchoverJob,
    leader: &JobTablet,
    candidate: Option<&JobTablet>,
    defaults: &PodDefaults,
    login: &Login,
) -> Value {
    let leaders: PodSpec = leader.pod.parse("/spec").unwrap_or_default();
    let engine =
        leaders.containers.into_iter().find(|container| container.name == ENGINE_CONTAINER).unwrap_or_default();
    let mut variables = account_env("SHARDWRIGHT", owner.name(), login.secret, Access::Admin);
    let plain_port = engine.ports.iter().flatten().next().map_or(0, |client| client.container_port);
    let (scheme, port, authorities) = match &login.tls {
        Some(tls) => ("https", tls.port.into(), ca_file(tls.group)),
        None => ("http", plain_port, String::new()),
    };
    variables.push(sources::literal("SHARDWRIGHT_SCHEME", scheme));
    variables.push(sources::literal("SHARDWRIGHT_LEADER_PORT", port.to_string()));
    variables.push(sources::literal("SHARDWRIGHT_TLS_CA", authorities));
    variables.extend(leader.variables(owner, "LEADER"));
    variables.extend(candidate.into_iter().flat_map(|candidate| candidate.variables(owner, "CANDIDATE")));
    variables.extend(engine.env.unwrap_or_default());

    let is_shared = |volume: &String| action.script_volumes.contains(volume);
    let mounts = engine.volume_mounts.into_iter().flatten().filter(|mount| is_shared(&mount.name));
    let container = Container {
        name: "switchover".into(),
        image: action.image.clone().or(engine.image),
        command: Some(action.command.clone()),
        args: Some(action.args.clone()),
        env: Some(action.env.iter().map(sources::expanding).collect()),
        env_from: engine.env_from,
        resources: Some(action.resources.as_ref().map_or_else(|| scaled_down(engine.resources), sources::resources)),
        volume_mounts: Some(mounts.collect()),
        ..Container::default()
    };
    let spec = PodSpec {
        containers: vec![container],
        volumes: Some(leaders.volumes.into_iter().flatten().filter(|volume| is_shared(&volume.name)).collect()),
        automount_service_account_token: Some(false),
        host_aliases: Some([leader].into_iter().chain(candidate).filter_map(|it| it.alias(owner)).collect()),
        tolerations: leaders.tolerations,
        image_pull_secrets: leaders.image_pull_secrets,
        security_context: leaders.security_context,
        node_selector: leaders.node_selector,
        ..PodSpec::default()
    };
    let mut template = protocol::json(&PodTemplateSpec { spec: Some(spec), metadata: None });
    pod::prepend_env(&mut template, &to_json(variables));
    if let Some(TlsLogin { group, .. }) = login.tls {
        let mut files = Connections::default();
        files.authority(&names::admin(owner.name()), group);
        files.add_to(&mut template);
    }
    pod::apply_defaults(&mut template, defaults);
    template
}

/// Names the same resources as the engine's container does, which a quota may insist on, and asks for little of them.
fn scaled_down(engine: Option<ResourceRequirements>) -> ResourceRequirements {
    let ResourceRequirements { requests, limits, .. } = engine.unwrap_or_default();
    let (requests, mut limits) = (requests.unwrap_or_default(), limits.unwrap_or_default());
    limits.retain(|name, _| SMALL_REQUESTS.iter().any(|(kept, _)| kept == name));
    let request = |(name, small): (&str, &str)| {
        let own = requests.get(name).or(limits.get(name))?;
        Some((name.to_owned(), if amount(&own.0) < amount(small) { own.clone() } else { Quantity(small.into()) }))
    };
    let requests = SMALL_REQUESTS.into_iter().filter_map(request).collect();
    ResourceRequirements { requests: Some(requests), limits: Some(limits), claims: None }
}

/// Gives a switchover Job an Engine's scripts, as its tablets have them. They travel in the pod's own annotations.
pub fn add_scripts(template: &mut Value, scripts: &BTreeMap<String, String>) {
    let mut files = Vec::new();
    for (name, script) in scripts {
        let key = format!("{}script-{name}", keys::PREFIX);
        files.push(sources::annotation_file(&key, name));
        template["metadata"]["annotations"][key] = script.as_str().into();
    }
    let volume = sources::downward(files, Some(0o555));
    pod::mount_everywhere(template, "shardwright-scripts", ENGINE_DIRECTORY, Some(protocol::json(&volume)));
    template["spec"]["containers"][0]["workingDir"] = ENGINE_DIRECTORY.into();
}
