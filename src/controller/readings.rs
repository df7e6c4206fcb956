//! The gauges that a scrape reads off resources' statuses.
//!
//! A shard has a dozen series. They are written straight into the response, since a `Family` of them would take more
//! memory than the cache does.

use std::fmt;

use api::backup::BackupsStatus;
use api::{ConditionType, Kind, Object, State, keys};
use jiff::Timestamp;
use planner::observe;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use runtime::metrics::{Labels, labels};

#[derive(Debug)]
pub struct Readings(Vec<Reading>);

#[derive(Debug)]
struct Reading {
    namespace: String,
    kind: Kind,
    name: String,
    conditions: Vec<(ConditionType, bool)>,
    components: Vec<(String, State)>,
    expects_no_leader: bool,
    pending_units: Option<f64>,
    backup_age: Option<f64>,
    verification_failed: Option<bool>,
    certificate_expiry: Option<Timestamp>,
}

impl Reading {
    fn of(resource: &Object) -> Self {
        let backups = resource.parse::<BackupsStatus>("/status/backup");
        let last_backup = backups.as_ref().and_then(|backups| backups.last_backup_at.as_ref());
        Self {
            namespace: resource.namespace().into(),
            kind: resource.kind,
            name: resource.name().into(),
            conditions: conditions(resource),
            components: observe::components(resource).iter().map(|part| (part.name.clone(), part.state)).collect(),
            expects_no_leader: observe::expects_no_leader(resource),
            pending_units: resource.at("/status/placement/pending").as_f64(),
            backup_age: last_backup.map(|at| Timestamp::now().duration_since(at.0).as_secs_f64()),
            verification_failed: backups.map(|backups| backups.verification_failed),
            certificate_expiry: resource.time("/status/tls/expiresAt"),
        }
    }
}

fn conditions(resource: &Object) -> Vec<(ConditionType, bool)> {
    use ConditionType::{BackedUp, CertificateValid, Healthy, Ready, Stalled, Warning, Writable};
    let optional =
        [Writable, BackedUp, CertificateValid].into_iter().filter(|kind| observe::condition(resource, *kind).is_some());
    let is_true = |kind| observe::true_condition(resource, kind).is_some() && (kind != Ready || resource.observed());
    [Ready, Healthy, Stalled, Warning].into_iter().chain(optional).map(|kind| (kind, is_true(kind))).collect()
}

/// A resource's series of one gauge: the labels beyond those that name the resource, and the value.
type Series = Vec<(Labels, f64)>;

fn single(value: Option<f64>) -> Series {
    value.into_iter().map(|value| (Labels::new(), value)).collect()
}

impl Readings {
    /// Leaves out the Shards that verify backups.
    pub fn of(resources: impl Iterator<Item = Object>) -> Self {
        let reported = resources.filter(|resource| resource.annotation(keys::VERIFIES).is_none());
        Self(reported.map(|resource| Reading::of(&resource)).collect())
    }

    fn gauge(
        &self,
        encoder: &mut DescriptorEncoder,
        name: &str,
        help: &str,
        of: fn(&Reading) -> Series,
    ) -> fmt::Result {
        if self.0.iter().all(|reading| of(reading).is_empty()) {
            return Ok(());
        }
        let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        for reading in &self.0 {
            let resource = [("namespace", &*reading.namespace), ("kind", reading.kind.name()), ("name", &reading.name)];
            for (own, value) in of(reading) {
                gauge.encode_family(&[labels(resource), own].concat())?.encode_gauge(&value)?;
            }
        }
        Ok(())
    }
}

impl Collector for Readings {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut gauge = |name, help, of| self.gauge(&mut encoder, name, help, of);
        gauge("resource_condition", "Whether a condition is true.", |reading| {
            let conditions = reading.conditions.iter();
            conditions.map(|(kind, is_true)| (labels([("condition", kind.as_str())]), f64::from(*is_true))).collect()
        })?;
        gauge("component_state", "1 for the state that a component is in.", |reading| {
            let components = reading.components.iter();
            components
                .map(|(name, state)| (labels([("component", name), ("state", &format!("{state:?}"))]), 1.0))
                .collect()
        })?;
        gauge("resource_expects_no_leader", "Whether it is meant to have no leader of its own.", |reading| {
            single(Some(reading.expects_no_leader.into()))
        })?;
        gauge("pending_units", "Units of a Scheduler's Workloads that have no pod.", |reading| {
            single(reading.pending_units)
        })?;
        gauge("backup_age_seconds", "Since the newest good backup was finished.", |reading| {
            single(reading.backup_age)
        })?;
        gauge("backup_verification_failed", "Whether the last verified backup is useless.", |reading| {
            single(reading.verification_failed.map(f64::from))
        })?;
        gauge("certificate_expiry_timestamp_seconds", "When a shard's certificate ends.", |reading| {
            single(reading.certificate_expiry.map(|at| at.as_second() as f64))
        })
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::encoding::text::encode_registry;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_resource_has_series_only_for_what_its_status_has_and_is_not_ready_for_an_older_spec() {
        let status = json!({
            "observedGeneration": 1,
            "conditions": [{"type": "Ready", "status": "True"}, {"type": "Writable", "status": "True"}],
            "components": [{"name": "db-0", "state": "Failed", "healthy": false, "needsUpdate": false, "reason": ""}],
        });
        let body = json!({"metadata": {"namespace": "shop", "name": "db", "generation": 2}, "status": status});
        let (mut registry, mut page) = (runtime::metrics::registry(), String::new());
        registry.register_collector(Box::new(Readings::of([Object { kind: Kind::Shard, body }].into_iter())));
        encode_registry(&mut page, &registry).unwrap();

        let page = page.replace(r#"namespace="shop",kind="Shard",name="db""#, "db");
        assert_eq!(
            page.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>(),
            [
                r#"shardwright_resource_condition{db,condition="Ready"} 0.0"#,
                r#"shardwright_resource_condition{db,condition="Healthy"} 0.0"#,
                r#"shardwright_resource_condition{db,condition="Stalled"} 0.0"#,
                r#"shardwright_resource_condition{db,condition="Warning"} 0.0"#,
                r#"shardwright_resource_condition{db,condition="Writable"} 1.0"#,
                r#"shardwright_component_state{db,component="db-0",state="Failed"} 1.0"#,
                "shardwright_resource_expects_no_leader{db} 0.0",
            ]
        );
    }
}
