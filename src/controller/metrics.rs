//! The operator's metrics: what it has done, and the state of what it manages.

use std::{sync::atomic::Ordering, time::Duration};

use axum::response::IntoResponse;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};

use super::{Operator, triggers::Lane};
use crate::{
    api::{
        backup::BackupsStatus,
        keys,
        object::{Kind, Object, text},
        reason::ConditionType,
        shard::Failure,
        values,
    },
    client,
    metrics::{self, Labels, gauge, labels},
    observe,
    plan::Step,
};

type Timings = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Registry,
    reconciles: Family<Labels, Counter>,
    reconcile_times: Timings,
    writes: Family<Labels, Counter>,
    switchovers: Timings,
    failovers: Timings,
}

impl Default for Metrics {
    fn default() -> Self {
        let timings = || {
            Timings::new_with_constructor(|| {
                Histogram::new([0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0])
            })
        };
        let (reconciles, writes) = (Family::default(), Family::default());
        let (mut registry, [reconcile_times, switchovers, failovers]) =
            (metrics::registry(), [timings(), timings(), timings()]);
        registry.register("reconciles", "Passes over a resource", reconciles.clone());
        registry.register("reconcile_duration_seconds", "The time that a pass takes", reconcile_times.clone());
        registry.register("api_writes", "Writes to the API server, the Lease aside", writes.clone());
        registry.register(
            "switchover_duration_seconds",
            "From when a Switchover has the lock to its end",
            switchovers.clone(),
        );
        registry.register(
            "failover_duration_seconds",
            "From the fence to a leader that takes writes",
            failovers.clone(),
        );
        // A series that appears with its first event hides that event from increase().
        ["Succeeded", "Failed"]
            .into_iter()
            .for_each(|phase| drop(switchovers.get_or_create(&labels([("phase", phase)]))));
        drop(failovers.get_or_create(&Labels::new()));
        Self { registry, reconciles, reconcile_times, writes, switchovers, failovers }
    }
}

impl Metrics {
    pub fn reconciled(&self, kind: Kind, is_done: bool, took: Duration) {
        let result = if is_done { "done" } else { "retry" };
        self.reconciles.get_or_create(&labels([("kind", kind.name()), ("result", result)])).inc();
        self.reconcile_times.get_or_create(&labels([("kind", kind.name())])).observe(took.as_secs_f64());
    }

    pub fn wrote<T>(&self, step: &Step, result: &client::Result<T>) {
        let outcome = match result {
            Ok(_) => "done",
            Err(error) if error.is_overtaken() => "overtaken",
            Err(_) => "failed",
        };
        self.writes.get_or_create(&labels([("kind", step.key().kind.name()), ("result", outcome)])).inc();
        if let (Step::SetStatus(request), Ok(_)) = (step, result)
            && let Some(took) = request.parse::<values::Duration>("/status/duration")
        {
            self.switchovers
                .get_or_create(&labels([("phase", text(request.at("/status/phase")))]))
                .observe(took.0.as_secs_f64());
        }
    }

    /// Takes in a write of `subject`'s status.
    pub fn published(&self, subject: &Object, step: &Step) {
        let failover = |object: &Object| object.parse::<Failure>("/status/lastFailover");
        if let Step::SetStatus(new) = step
            && let Some(took) =
                failover(new).filter(|new| Some(new) != failover(subject).as_ref()).and_then(|new| new.duration)
        {
            self.failovers.get_or_create(&Labels::new()).observe(took.0.as_secs_f64());
        }
    }
}

type Series = Vec<(Labels, f64)>;

impl Operator {
    pub(super) fn scrape(&self) -> impl IntoResponse + use<> {
        let is_active = self.is_active.load(Ordering::Relaxed);
        let (mut depths, mut conditions, mut states, mut pending) =
            (Series::new(), Series::new(), Series::new(), Series::new());
        let (mut backup_ages, mut failed_verifications, mut certificate_ends, mut leaderless) =
            (Series::new(), Series::new(), Series::new(), Series::new());
        // The standby would only report everything twice.
        if is_active {
            for (name, lane) in [("urgent", Lane::Urgent), ("normal", Lane::Normal)] {
                let waiting: usize = self.contexts().map(|context| context.triggers.waiting_in(lane)).sum();
                depths.push((labels([("lane", name)]), waiting as f64));
            }
            let all_of = |kind| self.contexts().flat_map(move |context| context.cache.everywhere(kind));
            for resource in [Kind::Cluster, Kind::Shard, Kind::Scheduler].into_iter().flat_map(all_of) {
                if resource.annotation(keys::VERIFIES).is_some() {
                    continue;
                }
                if let Some(backups) = resource.parse::<BackupsStatus>("/status/backup") {
                    let age =
                        backups.last_backup_at.map(|at| jiff::Timestamp::now().duration_since(at.0).as_secs_f64());
                    backup_ages.extend(age.map(|age| (identity(&resource), age)));
                    failed_verifications.push((identity(&resource), u8::from(backups.verification_failed).into()));
                }
                let expires_at = resource.time("/status/tls/expiresAt");
                certificate_ends.extend(expires_at.map(|at| (identity(&resource), at.as_second() as f64)));
                leaderless.push((identity(&resource), u8::from(observe::expects_no_leader(&resource)).into()));
                conditions.extend(condition_series(&resource));
                states.extend(state_series(&resource));
                pending.extend(
                    resource.at("/status/placement/pending").as_f64().map(|units| (identity(&resource), units)),
                );
            }
        }
        let mut now = metrics::registry();
        gauge(
            &mut now,
            "operator_active",
            "Whether this replica holds the Lease",
            [(Labels::new(), u8::from(is_active).into())],
        );
        gauge(&mut now, "queue_depth", "Resources that wait for a pass", depths);
        gauge(&mut now, "resource_condition", "Whether a condition is true", conditions);
        gauge(&mut now, "component_state", "1 for the state that a component is in", states);
        gauge(&mut now, "resource_expects_no_leader", "Whether it is meant to have no leader of its own", leaderless);
        gauge(&mut now, "pending_units", "Units of a Scheduler's Workloads that have no pod", pending);
        gauge(&mut now, "backup_age_seconds", "Since the newest good backup was finished", backup_ages);
        gauge(
            &mut now,
            "backup_verification_failed",
            "Whether the last verified backup is useless",
            failed_verifications,
        );
        gauge(&mut now, "certificate_expiry_timestamp_seconds", "When a shard's certificate ends", certificate_ends);
        metrics::respond(&[&self.metrics.registry, &now])
    }
}

fn identity(resource: &Object) -> Labels {
    labels([("namespace", resource.namespace()), ("kind", resource.kind.name()), ("name", resource.name())])
}

fn condition_series(resource: &Object) -> Series {
    use ConditionType::{BackedUp, CertificateValid, Healthy, Ready, Stalled, Warning, Writable};
    let optional =
        [Writable, BackedUp, CertificateValid].into_iter().filter(|kind| observe::condition(resource, *kind).is_some());
    let series = |kind: ConditionType| {
        let is_true = observe::true_condition(resource, kind).is_some() && (kind != Ready || resource.observed());
        ([identity(resource), labels([("condition", kind.as_str())])].concat(), u8::from(is_true).into())
    };
    [Ready, Healthy, Stalled, Warning].into_iter().chain(optional).map(series).collect()
}

fn state_series(resource: &Object) -> Series {
    let parts = observe::components(resource).into_iter();
    let own = parts.map(|part| labels([("component", &part.name), ("state", &format!("{:?}", part.state))]));
    own.map(|own| ([identity(resource), own].concat(), 1.0)).collect()
}
