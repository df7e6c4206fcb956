//! What a part runs, and what it would run if the spec were applied.

use std::collections::BTreeMap;

use api::{
    cluster::{ClusterSpec, Part, Parts, Run},
    engine::Description,
    keys,
    names::{self, ARCHIVE, INIT_USER, MASTER, SCHEDULER},
    parts::PodDefaults,
    shard::{Impact, ShardSpec},
    tablets::Tablets,
    template::PodTemplate,
};
use protocol::{access::TlsMode, digest, values::Time};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Planner;
use crate::{
    plan::diff,
    render::{
        self,
        connections::{Access, Connections},
        pod,
        tablet::Blueprint,
    },
};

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

#[derive(Clone, Copy, PartialEq)]
enum Files {
    Basic,
    WithGroupCredentials,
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

impl Planner<'_, '_> {
    /// Works out each part's target, and passes on to its release whatever disrupts nothing.
    pub(super) fn find_targets(&mut self) {
        if let Some(request) = self.subject.annotation(keys::RESTART) {
            self.record.restart = Some(request.into());
        }
        for (name, part) in self.parts.iter() {
            let restart = self.pass.restart_inputs(part.restart_on(), self.record.restart.as_ref());
            let content = match part {
                Part::Skipped => continue,
                Part::Shards { tablets, engine, .. } => Content::Shards(Box::new(ShardSpec {
                    tablets: Tablets { restart_on: Vec::new(), ..(*tablets).clone() },
                    pod_defaults: self.spec.pod_defaults.clone(),
                    engine_definition: engine.definition.clone(),
                    backup: self.spec.backup_of(name),
                    resize_restart: self.resize_restart(name),
                    ..ShardSpec::default()
                })),
                Part::Exec(process) | Part::Scheduler(process) => {
                    self.render_process(name, part, &process.template.clone().unwrap_or_default(), &restart)
                }
                Part::SchedulerJob(task) | Part::Job(_, task) => self.render(name, part, &task.template, Files::Basic),
            };
            let target = match part {
                Part::SchedulerJob(task) | Part::Job(_, task) => {
                    let per_shard = self.spec.per_shard(name).map(Into::into);
                    Release { content, restart: String::new(), version: task.version.clone(), per_shard }
                }
                _ => Release { content, restart, version: None, per_shard: None },
            };
            if let Some(release) = self.record.released.remove(name) {
                self.record.released.insert(name.into(), release.following(&target, name, part));
            }
            self.targets.insert(name, target);
        }
    }

    /// It stays once it is released, since taking it back would be another update.
    fn resize_restart(&self, group: &str) -> Option<Time> {
        let released = self.record.released.get(group).and_then(|release| match &release.content {
            Content::Shards(spec) => spec.resize_restart,
            Content::Pods(_) => None,
        });
        self.shards.of_group(group).filter_map(|shard| shard.status.resize_restart).chain(released).max()
    }

    /// Whether a job runs on each shard. A change of that waits for its update, as the template's does.
    pub(super) fn is_per_shard(&self, job: &str) -> bool {
        self.record.released.get(job).or(self.targets.get(job)).is_some_and(|release| release.per_shard.is_some())
    }

    /// Digest of everything disruptive in the targets, outside inputs included.
    pub(super) fn target_inputs(&self) -> String {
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

    /// Pods that run without the group's credentials get them with their next update, and cause none for it.
    fn render_process(&self, name: &str, part: &Part, template: &PodTemplate, restart: &str) -> Content {
        let basic = self.render(name, part, template, Files::Basic);
        let unchanged = self
            .record
            .released
            .get(name)
            .is_some_and(|release| release.content == basic && release.restart == restart);
        if unchanged { basic } else { self.render(name, part, template, Files::WithGroupCredentials) }
    }

    fn render(&self, name: &str, part: &Part, template: &PodTemplate, files: Files) -> Content {
        let mut template = template.0.clone();
        let is_job = matches!(part, Part::Job(..) | Part::SchedulerJob(_));
        if is_job && let Some((source, desired)) = self.parts.image_source(name) {
            // A job that is no part of an update runs the version that is running.
            let running = self.record.released.get(source).and_then(Release::image);
            let image = if follows_updates(name, part) { desired } else { running.unwrap_or(desired) };
            pod::inherit_image(&mut template, Some(image));
        }
        pod::apply_defaults(&mut template, &self.spec.pod_defaults);
        self.connections(name, part, if is_job { Access::Admin } else { Access::Application }, files)
            .add_to(&mut template);
        Content::Pods(template)
    }

    fn connections(&self, name: &str, part: &Part, access: Access, files: Files) -> Connections {
        let (cluster, mut connections) = (self.owner.name(), Connections::default());
        let ancestors = self.parts.graph.ancestors(name);
        for &other in ancestors.iter().filter(|other| !part.is_hook() || self.is_started(other)) {
            match self.parts.get(other) {
                Some(Part::Shards { tablets, .. }) => {
                    connections.extend(self.group_connections(name, other, tablets, access, files))
                }
                Some(Part::Exec(process) | Part::Scheduler(process)) => {
                    let port =
                        render::process::service_ports(process).first().and_then(|port| port.port.try_into().ok());
                    connections.process(cluster, &self.owner.namespace, other, port);
                }
                _ => {}
            }
        }
        for shard in self.shards.owned() {
            if let Some(secret) = &shard.status.connection_secret {
                connections.redirect(&names::credentials(shard.name()), secret);
            }
        }
        let follows_token = self.follows_token(name);
        // The Scheduler gives its own pods the token.
        if !self.has_token(name) && (follows_token || (matches!(part, Part::Job(..)) && self.spec.scheduler.is_some()))
        {
            connections.token(cluster, follows_token);
        }
        connections
    }

    fn group_connections(
        &self,
        name: &str,
        group: &str,
        tablets: &Tablets,
        access: Access,
        files: Files,
    ) -> Connections {
        let (cluster, mut connections) = (self.owner.name(), Connections::default());
        let user = self.spec.connect_as(name).and_then(|users| users.get(group));
        if self.spec.per_shard(name) == Some(group) {
            connections.each_shard(cluster, group, user.is_some());
        } else if let Some(user) = user {
            connections.user(cluster, group, user);
        } else {
            let first = self.serving_ranges(group).into_iter().min().unwrap_or_default();
            connections.shards(cluster, group, &first, self.ranges(group), access);
            if files == Files::WithGroupCredentials && group != MASTER {
                connections.group_credentials(cluster, group);
            }
        }
        // A job that runs before an update meets the group as it was.
        let verifies = match self.parts.get(name) {
            Some(Part::Job(Run::BeforeUpdate, _)) => self.group_tls(group) != TlsMode::Off,
            _ => true,
        };
        if verifies && tablets.stated_tls() != TlsMode::Off {
            connections.verify(cluster, group);
        }
        connections
    }

    fn has_token(&self, name: &str) -> bool {
        [SCHEDULER, INIT_USER, ARCHIVE].contains(&name)
            && self.parts.get(name).is_some_and(|part| !matches!(part, Part::Skipped))
    }

    /// Whether the token is sure to exist by the time that a part starts.
    pub(super) fn follows_token(&self, name: &str) -> bool {
        self.parts.graph.ancestors(name).iter().any(|other| self.has_token(other))
    }
}
