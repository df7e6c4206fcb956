//! What a part runs, and what it would run if the spec were applied.

use std::collections::BTreeMap;

use api::cluster::{ClusterSpec, Part, Parts, Run};
use api::engine::Description;
use api::keys;
use api::names::{self, ARCHIVE, INIT_USER, MASTER, SCHEDULER};
use api::parts::PodDefaults;
use api::router::RoutedBy;
use api::shard::{Impact, ShardSpec};
use api::tablets::Tablets;
use api::template::PodTemplate;
use protocol::access::TlsMode;
use protocol::{Time, digest};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ClusterState;
use crate::plan::{Pass, diff};
use crate::render::connections::{Access, Connections};
use crate::render::tablet::Blueprint;
use crate::render::{self, pod};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub content: Content,
    /// Digest of the `restartOn` sources and the last `restart` annotation.
    pub restart: String,
    /// A job's `version`.
    pub version: Option<String>,
    /// A job's `perShard`, which its template is made for.
    #[serde(default, rename = "perShard", skip_serializing_if = "Option::is_none")]
    pub per_shard: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Shards(Box<ShardSpec>),
    /// A pod template with defaults and connections added.
    Pods(Value),
}

/// What pods get beyond the variables of each group's first shard.
#[derive(Clone, Copy)]
struct Extras {
    group_credentials: bool,
    /// Whether the application's variables name the router of a group that has several shards.
    router: bool,
}

impl Release {
    pub fn suits(&self, part: &Part) -> bool {
        !matches!(part, Part::Skipped)
            && matches!(self.content, Content::Shards(_)) == matches!(part, Part::Shards { .. })
    }

    fn image(&self) -> Option<&str> {
        match &self.content {
            Content::Shards(spec) => Some(&spec.tablets.image),
            Content::Pods(template) => pod::first_image(template),
        }
    }

    /// As much of `target` as can be had without disrupting what runs.
    fn following(self, target: &Self, name: &str, part: &Part) -> Self {
        match (part, &self.content, &target.content) {
            (Part::Shards { engine, .. }, Content::Shards(running), Content::Shards(desired)) => {
                let mut next = diff::up_to(Impact::Live, desired, running, engine);
                // Pods that connect have to change with the mode.
                if next.tablets.stated_tls() != running.tablets.stated_tls() {
                    next.tablets.tls = running.tablets.tls.clone();
                }
                Self { content: Content::Shards(Box::new(next)), ..self }
            }
            _ if follows_updates(name, part) => self,
            _ => target.clone(),
        }
    }
}

/// Whether a change to the part is an update. Other jobs simply use the spec when they next run.
fn follows_updates(name: &str, part: &Part) -> bool {
    !part.is_hook() && !matches!(part, Part::Job(Run::Once, _) | Part::Skipped) && name != INIT_USER
}

fn shard_revisions(tablets: &Tablets, defaults: &PodDefaults, engine: &Description) -> Value {
    let blueprints =
        tablets.all_pools().into_iter().map(|pool| Blueprint { tablets, pool, defaults, engine, restart: "" });
    let mode = Some(tablets.stated_tls()).filter(|mode| *mode != TlsMode::Off).map(|mode| protocol::json(&mode));
    let pooler = tablets.pooler.as_ref().map(|pooler| protocol::json(&(&pooler.image, &pooler.template)));
    let pods = blueprints.map(|blueprint| protocol::json(&(blueprint.revision(), blueprint.restart_revision())));
    pods.chain(mode).chain(pooler).collect()
}

/// The digest that approval names. It covers what is disruptive to change and needs only the manifest.
pub fn revision(spec: &ClusterSpec, parts: &Parts) -> String {
    let disruptive = parts.iter().filter(|(name, part)| follows_updates(name, part)).map(|(name, part)| match part {
        Part::Shards { tablets, engine, ranges, .. } if spec.sharding(name).is_some() => {
            (name, protocol::json(&(shard_revisions(tablets, &spec.pod_defaults, engine), ranges)))
        }
        Part::Shards { tablets, engine, .. } => (name, shard_revisions(tablets, &spec.pod_defaults, engine)),
        Part::Exec(process) | Part::Scheduler(process) => {
            (name, diff::disruptive_in_process(process, &spec.pod_defaults))
        }
        Part::SchedulerJob(task) | Part::Job(_, task) => (name, diff::disruptive_in_task(task, &spec.pod_defaults)),
        Part::Skipped => (name, Value::Null),
    });
    let disruptive = disruptive.map(|(name, inputs)| match spec.per_shard(name) {
        Some(group) => (name, protocol::json(&(inputs, group))),
        None => (name, inputs),
    });
    let with_users = disruptive.map(|(name, inputs)| match spec.connect_as(name) {
        Some(users) => (name, protocol::json(&(inputs, users))),
        None => (name, inputs),
    });
    digest(&with_users.collect::<BTreeMap<_, _>>())
}

impl ClusterState<'_, '_> {
    /// Whether a job runs on each shard. Like the template, `perShard` changes only with an update.
    pub fn is_per_shard(&self, job: &str) -> bool {
        self.record.released.get(job).or(self.targets.get(job)).is_some_and(|release| release.per_shard.is_some())
    }

    /// Digest of everything disruptive in the targets, outside inputs included.
    pub fn target_inputs(&self) -> String {
        let updated = self.parts.iter().filter(|(name, part)| follows_updates(name, part));
        let inputs = updated.filter_map(|(name, _)| self.targets.get(name)).map(|target| match &target.content {
            Content::Shards(spec) if spec.resize_restart.is_some() => {
                protocol::json(&(&target.restart, spec.resize_restart))
            }
            Content::Shards(_) => protocol::json(&target.restart),
            Content::Pods(template) => protocol::json(&(&target.restart, template)),
        });
        digest(&inputs.collect::<Value>())
    }

    /// Whether the token is sure to exist by the time that a part starts.
    pub fn follows_token(&self, name: &str) -> bool {
        self.parts.graph.ancestors(name).iter().any(|other| has_token(self, other))
    }
}

/// Works out each part's target, and passes on to its release whatever disrupts nothing.
pub fn find_targets(cluster: &mut ClusterState, pass: &mut Pass) {
    if let Some(request) = cluster.subject.annotation(keys::RESTART) {
        cluster.record.restart = Some(request.into());
    }
    for (name, part) in cluster.parts.iter() {
        let restart = pass.restart_inputs(part.restart_on(), cluster.record.restart.as_ref());
        let content = match part {
            Part::Skipped => continue,
            Part::Shards { tablets, engine, .. } => Content::Shards(Box::new(ShardSpec {
                tablets: Tablets { restart_on: Vec::new(), ..(*tablets).clone() },
                pod_defaults: cluster.spec.pod_defaults.clone(),
                engine_definition: engine.definition.clone(),
                backup: cluster.spec.backup_of(name),
                resize_restart: resize_restart(cluster, name),
                routed_by: cluster.spec.router(name).map(|router| RoutedBy {
                    name: names::router(&cluster.stem(name)),
                    drain_timeout: router.drain_timeout(),
                }),
                ..ShardSpec::default()
            })),
            Part::Exec(process) | Part::Scheduler(process) => {
                render_without_update(cluster, name, part, &process.template.clone().unwrap_or_default(), &restart)
            }
            Part::SchedulerJob(task) | Part::Job(_, task) => {
                render_without_update(cluster, name, part, &task.template, "")
            }
        };
        let target = match part {
            Part::SchedulerJob(task) | Part::Job(_, task) => {
                let per_shard = cluster.spec.per_shard(name).map(Into::into);
                Release { content, restart: String::new(), version: task.version.clone(), per_shard }
            }
            _ => Release { content, restart, version: None, per_shard: None },
        };
        if let Some(release) = cluster.record.released.remove(name) {
            cluster.record.released.insert(name.into(), release.following(&target, name, part));
        }
        cluster.targets.insert(name, target);
    }
}

/// The group's `resizeRestart`. It stays set once released, since clearing it would be another update.
fn resize_restart(cluster: &ClusterState, group: &str) -> Option<Time> {
    let released = cluster.record.released.get(group).and_then(|release| match &release.content {
        Content::Shards(spec) => spec.resize_restart,
        Content::Pods(_) => None,
    });
    cluster.shards.of_group(group).filter_map(|shard| shard.status.resize_restart).chain(released).max()
}

/// A part that lacks some of the extras gets them with its next update; their absence causes none.
fn render_without_update(
    cluster: &ClusterState,
    name: &str,
    part: &Part,
    template: &PodTemplate,
    restart: &str,
) -> Content {
    let is_process = matches!(part, Part::Exec(_) | Part::Scheduler(_));
    let with = |group_credentials, router| render(cluster, name, part, template, Extras { group_credentials, router });
    let all = with(is_process, true);
    let running =
        cluster.record.released.get(name).filter(|release| release.restart == restart && release.content != all);
    let mut fewer = [(false, false), (true, false)]
        .into_iter()
        .map(|(credentials, router)| with(credentials && is_process, router));
    running
        .filter(|_| follows_updates(name, part))
        .and_then(|release| fewer.find(|it| *it == release.content))
        .unwrap_or(all)
}

fn render(cluster: &ClusterState, name: &str, part: &Part, template: &PodTemplate, extras: Extras) -> Content {
    let mut template = template.0.clone();
    let is_job = matches!(part, Part::Job(..) | Part::SchedulerJob(_));
    if is_job && let Some((source, desired)) = cluster.parts.image_source(name) {
        // A job that is no part of an update runs the version that is running.
        let running = cluster.record.released.get(source).and_then(Release::image);
        let image = if follows_updates(name, part) { desired } else { running.unwrap_or(desired) };
        pod::inherit_image(&mut template, Some(image));
    }
    pod::apply_defaults(&mut template, &cluster.spec.pod_defaults);
    connections(cluster, name, part, if is_job { Access::Admin } else { Access::Application }, extras)
        .add_to(&mut template);
    Content::Pods(template)
}

fn connections(cluster: &ClusterState, name: &str, part: &Part, access: Access, extras: Extras) -> Connections {
    let (cluster_name, mut connections) = (cluster.owner.name(), Connections::default());
    let ancestors = cluster.parts.graph.ancestors(name);
    for &other in ancestors.iter().filter(|other| !part.is_hook() || cluster.is_started(other)) {
        match cluster.parts.get(other) {
            Some(Part::Shards { tablets, .. }) => {
                connections.extend(group_connections(cluster, name, other, tablets, access, extras))
            }
            Some(Part::Exec(process) | Part::Scheduler(process)) => {
                let port = render::process::service_ports(process).first().and_then(|port| port.port.try_into().ok());
                connections.process(cluster_name, &cluster.owner.namespace, other, port);
            }
            _ => {}
        }
    }
    for shard in cluster.shards.owned() {
        if let Some(secret) = &shard.status.connection_secret {
            connections.redirect(&names::credentials(shard.name()), secret);
        }
    }
    let follows_token = cluster.follows_token(name);
    // The Scheduler gives its own pods the token.
    if !has_token(cluster, name)
        && (follows_token || (matches!(part, Part::Job(..)) && cluster.spec.scheduler.is_some()))
    {
        connections.token(cluster_name, follows_token);
    }
    connections
}

fn group_connections(
    cluster: &ClusterState,
    name: &str,
    group: &str,
    tablets: &Tablets,
    access: Access,
    extras: Extras,
) -> Connections {
    let (cluster_name, mut connections) = (cluster.owner.name(), Connections::default());
    let user = cluster.spec.connect_as(name).and_then(|users| users.get(group));
    if cluster.spec.per_shard(name) == Some(group) {
        connections.each_shard(cluster_name, group, user.is_some());
    } else if let Some(user) = user {
        connections.user(cluster_name, group, user);
    } else {
        let first = cluster.serving_ranges(group).into_iter().min().unwrap_or_default();
        connections.shards(cluster_name, group, &first, cluster.ranges(group), access);
        if extras.router && cluster.leads_to_router(group) {
            connections.redirect_variables(
                &names::credentials(&cluster.shard_name(group, &first)),
                &cluster.group_secret(group),
            );
        }
        if extras.group_credentials && group != MASTER {
            connections.group_credentials(cluster_name, group);
        }
    }
    // A `BeforeUpdate` job connects with the group's present TLS mode, not the spec's.
    let verifies = match cluster.parts.get(name) {
        Some(Part::Job(Run::BeforeUpdate, _)) => cluster.group_tls(group) != TlsMode::Off,
        _ => true,
    };
    if verifies && tablets.stated_tls() != TlsMode::Off {
        connections.verify(cluster_name, group);
    }
    connections
}

fn has_token(cluster: &ClusterState, name: &str) -> bool {
    [SCHEDULER, INIT_USER, ARCHIVE].contains(&name)
        && cluster.parts.get(name).is_some_and(|part| !matches!(part, Part::Skipped))
}

/// Makes a part's target its release, which it runs from the next pass on.
pub fn release(cluster: &mut ClusterState, name: &str) {
    let Some(target) = cluster.targets.get(name) else { return };
    let was_started = cluster.record.released.insert(name.into(), target.clone()).is_some();
    cluster.record.stopped.remove(name);
    cluster.record.starting.remove(name);
    if was_started {
        cluster.record.count_release(name);
        if let Some(update) = &mut cluster.record.update {
            update.touched.insert(name.into());
        }
    }
}
