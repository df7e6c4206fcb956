//! The Scheduler that a Cluster makes. Its parts enter its spec one by one, as they are released.

use api::names::{self, ARCHIVE, INIT_USER, SCHEDULER};
use api::parts::{Process, Task};
use api::scheduler::{SchedulerSpec, Scheduling};
use api::template::PodTemplate;
use api::workload::Placement;
use api::{Component, ConditionType, Explanation, Kind, Object, Reason, State, keys};

use super::ClusterState;
use super::release::Content;
use crate::observe::{self, Scheduler};
use crate::plan::{Pass, placement};
use crate::render;

/// What the Scheduler's status says of its parts.
#[derive(Default)]
pub struct SchedulerReport {
    components: Vec<Component>,
    /// Whether the status describes the spec that the Scheduler should have.
    is_current: bool,
    /// Why the Scheduler refuses that spec.
    refusal: Option<Explanation>,
}

impl SchedulerReport {
    pub fn component(&self, name: &str) -> Component {
        let last = self.components.iter().find(|component| component.name == name);
        let component = match (last, &self.refusal) {
            (_, Some(refusal)) if self.is_current => Component::explained(name, State::Failed, refusal.clone()),
            (Some(last), _) if self.is_current => last.clone(),
            _ => Component::of(name, State::Pending, Reason::NotObserved, "the Scheduler has yet to take in its spec"),
        };
        component.healthy(last.is_some_and(|last| last.healthy))
    }

    /// The components that are no part of the Cluster's graph.
    pub fn own_components(&self) -> impl Iterator<Item = Component> {
        let own = self.components.iter().filter(|part| ![SCHEDULER, INIT_USER, ARCHIVE].contains(&part.name.as_str()));
        own.map(|part| Component { name: format!("{SCHEDULER}/{}", part.name), ..self.component(&part.name) })
    }
}

pub fn ensure_scheduler(cluster: &ClusterState, pass: &mut Pass) -> SchedulerReport {
    let Some(declared) = &cluster.spec.scheduler else {
        pass.related_of_kind(Kind::Scheduler).for_each(|scheduler| pass.delete(scheduler));
        return SchedulerReport::default();
    };
    let Some(spec) = scheduler_spec(cluster, declared) else { return SchedulerReport::default() };
    let mut desired = render::resources::scheduler(&cluster.owner, &spec);
    render::annotate(&mut desired, keys::RETRY, cluster.subject.annotation(keys::RETRY));
    render::annotate(&mut desired, keys::RELEASE, cluster.record.release_count(&[SCHEDULER, ARCHIVE]).as_deref());
    if !cluster.record.restored_jobs.is_empty() {
        render::annotate(
            &mut desired,
            keys::COMPLETED,
            Some(&protocol::json(&cluster.record.restored_jobs).to_string()),
        );
    }
    let is_current = pass.ensure(desired).is_some_and(Object::observed);

    let Some(scheduler) = pass.owned::<Scheduler>(cluster.owner.name()) else {
        return SchedulerReport::default();
    };
    let components = observe::components(&scheduler);
    // If a failed component explains the stall, only that component is reported as failed.
    let refusal = match observe::true_condition(&scheduler, ConditionType::Stalled) {
        Some(stalled) if components.iter().all(|component| component.state != State::Failed) => {
            Some(stalled.explanation().about(&format!("Scheduler {}", scheduler.name())))
        }
        _ => None,
    };
    SchedulerReport { components, is_current, refusal }
}

fn scheduler_spec(cluster: &ClusterState, declared: &Scheduling) -> Option<SchedulerSpec> {
    let template = |name: &str| match &cluster.record.released.get(name)?.content {
        Content::Pods(template) => Some(PodTemplate(template.clone())),
        Content::Shards(_) => None,
    };
    // The Cluster has seen to every other dependency; these also order reruns after a change of token.
    let within = |name: &str| {
        let ancestors = cluster.parts.graph.ancestors(name).into_iter();
        Some(
            ancestors
                .filter(|other| [SCHEDULER, INIT_USER, ARCHIVE].contains(other) && template(other).is_some())
                .map(Into::into)
                .collect(),
        )
    };
    let task = |name: &str, task: &Option<Task>| {
        let version = cluster.record.released.get(name)?.version.clone();
        Some(Task { template: template(name)?, depends_on: within(name), version, ..task.clone()? })
    };
    let process = template(SCHEDULER).map(|template| Process {
        template: Some(template),
        restart_on: Vec::new(),
        ..declared.process.clone()
    });
    let scheduling = Scheduling {
        depends_on: process.as_ref().and_then(|_| within(SCHEDULER)),
        process: process.unwrap_or_default(),
        init_user: task(INIT_USER, &declared.init_user),
        archive: task(ARCHIVE, &declared.archive),
        token: None,
        placement: declared.placement.clone().and_then(|placement| resolve_pool(cluster, placement)),
    };
    (scheduling != Scheduling::default()).then(|| SchedulerSpec {
        scheduling: Scheduling { token: declared.token.clone(), ..scheduling },
        restart_token: cluster
            .record
            .released
            .get(SCHEDULER)
            .map(|release| release.restart.clone() + &cluster.login_changes(SCHEDULER))
            .unwrap_or_default(),
        rerun_token: match cluster.record.data_losses {
            0 => String::new(),
            losses => losses.to_string(),
        },
        stopped: cluster.record.is_stopped(SCHEDULER),
        ..SchedulerSpec::default()
    })
}

/// Keeps the Cluster from looking ready before its Scheduler has reported on the placement.
pub fn expect_placement(cluster: &mut ClusterState) {
    let Some(policy) = cluster.spec.scheduler.as_ref().and_then(|scheduler| scheduler.placement.as_ref()) else {
        return;
    };
    let name = format!("{SCHEDULER}/{}", placement::NAME);
    if cluster.component(&name).is_none() {
        let awaited = policy.exec.clone().unwrap_or_else(|| SCHEDULER.into());
        cluster.components.push(Component::blocked(&name, vec![awaited]));
    }
}

/// A Scheduler knows only StatefulSets, and gets one once its pool has started.
fn resolve_pool(cluster: &ClusterState, placement: Placement) -> Option<Placement> {
    let Some(pool) = &placement.exec else { return Some(placement) };
    let stateful_set = Some(names::set(cluster.owner.name(), pool));
    cluster.record.released.contains_key(pool).then(|| Placement { exec: None, stateful_set, ..placement.clone() })
}
