//! Plans for a Scheduler: the token, then the process and its jobs in dependency order; and, beside them, placement.

pub(super) mod archive;

use std::collections::BTreeMap;

use api::cluster::Encoding;
use api::names::{self, ARCHIVE, SCHEDULER};
use api::parts::Retention;
use api::scheduler::{SchedulerSpec, SchedulerStatus};
use api::template::PodTemplate;
use api::{Component, Kind, Object, keys};
use k8s_openapi::ByteString;
use protocol::backup::RestoredJob;
use protocol::{RECORD_KEY, digest};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::jobs::{self, History};
use super::secrets::{self, SecretSource, Unavailable, WantedKey};
use super::status::{Stall, Summary};
use super::{Pass, placement, process};
use crate::observe::{self, ConfigMap, Secret, View};
use crate::render::connections::{Connections, TOKEN_KEY};
use crate::render::{self, Owner, pod};

pub const TOKEN: &str = "token";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SchedulerRecord {
    jobs: BTreeMap<String, History>,
    autoscaler: placement::Autoscaler,
    /// The Cluster's last note, for each job, of the run that the restored data includes.
    #[serde(skip_serializing_if = "protocol::is_default")]
    restored: BTreeMap<String, RestoredJob>,
}

impl SchedulerRecord {
    fn take_in(&mut self, restored: impl IntoIterator<Item = (String, RestoredJob)>) {
        for (job, seen) in restored {
            if self.restored.get(&job) != Some(&seen) {
                self.jobs.entry(job.clone()).or_default().restore(seen.completed.clone());
                self.restored.insert(job, seen);
            }
        }
    }
}

/// The inputs of a Scheduler job's last success, as they will be once the Scheduler has taken in `restored`.
pub(super) fn completion(
    pass: &mut Pass,
    scheduler: &str,
    job: &str,
    restored: Option<&RestoredJob>,
) -> Option<String> {
    let map = pass.get::<ConfigMap>(&names::record(Kind::Scheduler.name(), scheduler));
    let mut record: SchedulerRecord = map.and_then(|map| map.decode(RECORD_KEY).ok()?).unwrap_or_default();
    record.take_in(restored.map(|seen| (job.into(), seen.clone())));
    record.jobs.remove(job)?.completed
}

pub(super) fn plan<'w>(pass: &mut Pass<'w>, subject: &'w Object) -> Result<Summary, Stall> {
    let spec: SchedulerSpec = observe::spec(subject)?;
    let graph = spec.validate()?;
    if spec.paused {
        return Ok(Summary::paused(subject));
    }
    let (owner, parts) = (Owner::of(subject), &spec.scheduling);
    let mut record: SchedulerRecord = pass.recorded(RECORD_KEY)?.unwrap_or_default();
    record.take_in(observe::completed::<BTreeMap<_, _>>(subject).unwrap_or_default());
    let mut components = Vec::new();
    let mut conditions = Vec::new();

    let mut token_digest = None;
    if !graph.order().is_empty() {
        let token = ensure_token(pass, &owner, &spec);
        token_digest = token.as_ref().ok().and_then(Option::as_ref).map(digest);
        let location = format!("kept in Secret {}", names::token(owner.name()));
        components.push(secrets::component(TOKEN, token.map(|stored| stored.is_some()), location));
    }
    // Pods read the token once, at start.
    let request = (&token_digest, &spec.restart_token, subject.annotation(keys::RESTART));
    let restart = pass.restart_inputs(&parts.process.restart_on, Some(&request));
    let pods = process::Wanted {
        name: SCHEDULER,
        process: &parts.process,
        template: render_template(&owner, &spec, &parts.process.template.clone().unwrap_or_default()),
        restart: &restart,
        stopped: spec.stopped,
        release_count: subject.annotation(keys::RELEASE),
    };

    for name in graph.order() {
        let depends_on = [graph.dependencies(name), &[TOKEN.into()]].concat();
        let unready: Vec<&Component> =
            components.iter().filter(|other| depends_on.contains(&other.name) && !other.is_ready()).collect();
        let status = match parts.tasks().find(|(task, ..)| task == name) {
            None if unready.is_empty() => process::run(pass, &owner, &pods),
            None => process::wait(pass, &owner, &pods, &unready),
            Some((_, _, task)) => {
                let history = record.jobs.entry(name.clone()).or_default();
                let mut blocked_on: Vec<String> = unready.iter().map(|other| other.name.clone()).collect();
                // A job that the scheduler depends on does not run again beside old pods that have to stop.
                let is_rerun = history.completed.is_some();
                if is_rerun && graph.ancestors(SCHEDULER).contains(name.as_str()) && pods.must_stop(pass, &owner) {
                    blocked_on.push(SCHEDULER.into());
                }
                let template = &render_template(&owner, &spec, &task.template);
                if name == ARCHIVE {
                    let inputs = digest(&((template, &task.version), &spec.rerun_token));
                    let migration = jobs::Wanted { name, task, template, inputs, blocked_on };
                    let status;
                    (status, conditions) = archive::update(pass, subject, history, migration);
                    status
                } else {
                    let inputs = digest(&(&token_digest, &spec.rerun_token));
                    jobs::run(pass, subject, history, jobs::Wanted { name, task, template, inputs, blocked_on })
                }
            }
        };
        components.push(Component { depends_on, ..status.component });
    }
    if parts.process.template.is_none() {
        process::remove(pass, &owner, SCHEDULER);
    }

    let mut status = SchedulerStatus::default();
    match &parts.placement {
        Some(policy) => {
            let (component, totals) = placement::plan(pass, subject, policy, &mut record.autoscaler);
            status.placement = totals;
            components.push(component);
        }
        None => placement::orphan_workloads(pass, subject.name()),
    }

    jobs::clean_up_except(pass, |job| record.jobs.values().any(|history| history.running() == Some(job)));
    pass.commit(&owner, Retention::Retain, &[(RECORD_KEY, protocol::json(&record))]);
    Ok(Summary { conditions, ..Summary::new(components, &status) })
}

/// The token, once it is stored. Unlike a database's password it guards no data, so a lost one is simply replaced.
fn ensure_token(pass: &mut Pass, owner: &Owner, spec: &SchedulerSpec) -> Result<Option<ByteString>, Unavailable> {
    let name = names::token(owner.name());
    let users = spec.scheduling.token.as_ref().map(|token| &token.secret_name);
    let source = match users {
        Some(name) => SecretSource::User { field: "token.secretName", name },
        None => {
            let mut stored = pass.owned::<Secret>(&name).map(|secret| secret.data()).unwrap_or_default();
            stored.retain(|_, value| !value.0.is_empty());
            SecretSource::Generated(stored)
        }
    };
    let key = WantedKey { name: TOKEN_KEY, bytes: 32, encoding: Encoding::Base64Url, if_lost: None };
    let data = secrets::values(pass, source, &[key])?;
    let token = data.get(TOKEN_KEY).cloned();
    if users == Some(&name) {
        return Ok(token);
    }
    let stored = pass.create_or_patch(render::secret::secret(owner, &name, Retention::Retain, data));
    let stored = stored.and_then(|secret| Secret::of(secret).data().remove(TOKEN_KEY));
    Ok(if stored == token { token } else { None })
}

fn render_template(owner: &Owner, spec: &SchedulerSpec, template: &PodTemplate) -> Value {
    let mut template = template.0.clone();
    pod::inherit_image(&mut template, spec.scheduling.process.image());
    pod::apply_defaults(&mut template, &spec.pod_defaults);
    let mut connections = Connections::default();
    connections.token(owner.name(), true);
    connections.add_to(&mut template);
    template
}
