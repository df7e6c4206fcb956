//! What status says of a shard's pooler.

use api::{
    access::ServiceType,
    keys,
    names::{self, POOLER},
    pooler::{Pooler, rules},
    reason::{Explanation, Reason},
    status::{Component, State},
};
use protocol::pooler::PoolerReport;

use super::Delivery;
use crate::{
    observe::{ConfigMap, Pod},
    plan::{
        pods,
        shard::{Planner, credentials},
    },
};

impl<'a, 'w> Planner<'a, 'w> {
    pub fn ready_poolers(&self) -> String {
        let Some(pooler) = &self.spec.tablets.pooler else { return String::new() };
        format!("{}/{}", self.pooler_pods().iter().filter(|pod| pod.is_ready).count(), pooler.replicas())
    }

    /// Each pod that is not shutting down, with an empty report if it has made none.
    pub fn pooler_reports(&mut self) -> Vec<(Pod<'w>, PoolerReport)> {
        let stored = self.pass.get::<ConfigMap>(&names::pooler_reports(self.owner.name()));
        let with_report = |pod: Pod<'w>| {
            let report: Option<PoolerReport> = stored.and_then(|map| map.decode(pod.name()).ok()?);
            let report = report.filter(|report| report.pod_uid == pod.uid()).unwrap_or_default();
            (pod, report)
        };
        self.pooler_pods().into_iter().filter(|pod| !pod.terminating()).map(with_report).collect()
    }

    pub fn pooler_component(&mut self, pooler: &'a Pooler, delivery: Option<&Delivery>) -> Component {
        let Some(Delivery { stored, next }) = delivery else {
            return Component::blocked(POOLER, vec![credentials::NAME.into()]);
        };
        let (pods, reports): (Vec<Pod>, Vec<PoolerReport>) = self.pooler_reports().into_iter().unzip();
        let failure = pods.iter().zip(&reports).find_map(|(pod, report)| self.pooler_failure(pooler, pod, report));
        let rejection = reports.iter().find_map(|report| report.rejected.as_ref());
        if let Some(why) = rejection.filter(|_| failure.is_none()) {
            let message = format!("pooler.config: {why}; the settings from before stay in force");
            self.access.refuse(Reason::SettingsRejected.because(message));
        }

        let revision = self.pooler_blueprint(pooler, stored).revision();
        let outdated = pods.iter().filter(|pod| pod.annotation(keys::REVISION) != Some(&revision)).count();
        let (ready, replicas) = (pods.iter().filter(|pod| pod.is_ready).count(), pooler.replicas() as usize);
        let progress = format!("{ready} of {replicas} pods are ready");
        let component = if let Some(failure) = failure {
            Component::explained(POOLER, State::Failed, failure)
        } else if let Some(trouble) = pods::worst_trouble(self.pass, &pods) {
            Component::explained(POOLER, trouble.state(), trouble.why)
        } else if outdated > 0 {
            Component::of(
                POOLER,
                State::Updating,
                Reason::RollingOut,
                format!("{outdated} pods are outdated; {progress}"),
            )
        } else if ready != replicas {
            Component::of(POOLER, State::Pending, Reason::PodsNotReady, progress)
        } else if rejection.is_none() && reports.iter().any(|report| report.revision != *next) {
            Component::of(POOLER, State::Pending, Reason::LivePending, "taking in its settings, users and certificates")
        } else {
            Component::ready(POOLER, format!("{progress}, behind Service {}", names::pooler(self.owner.name())))
        };
        Component { needs_update: outdated > 0, ..component }
    }

    fn pooler_failure(&self, pooler: &Pooler, pod: &Pod, report: &PoolerReport) -> Option<Explanation> {
        let is_serving = pod.is_ready;
        let (pod, address) = (pod.name(), pod.address.filter(|_| self.has_accepted_rules()));
        if let Some(address) = address.filter(|address| !rules::admit_anybody_from(&self.spec.tablets.hba, address)) {
            let message = format!("no rule in hba admits {pod} from {address}; add one for the pods' network");
            return Some(Reason::PoolerFailing.because(message));
        }
        if let Some(why) = report.rejected.as_ref().filter(|_| !is_serving) {
            return Some(Reason::SettingsRejected.because(format!("pooler.config: {why}")));
        }
        if let Some(why) = &report.problem {
            return Some(Reason::PoolerFailing.because(format!("{pod}: {why}")));
        }
        // Each node has its own memory of which client goes to which pod, and outside clients come through any node.
        if report.forwards_cancels == Some(false)
            && pooler.replicas() > 1
            && pooler.service.r#type != ServiceType::ClusterIP
        {
            let message = "pooler.service: before 1.19, PgBouncer loses outside clients' requests to cancel; use a \
                           later image, or one replica";
            return Some(Reason::PoolerFailing.because(message));
        }
        // A leader that is down is not the pooler's fault.
        let leader =
            self.known_leader().filter(|leader| leader.healthy && Some(&leader.name) == report.misses.as_ref())?;
        let message =
            format!("{pod} does not reach the agent of {}, so its clients wait; check the network", leader.name);
        Some(Reason::PoolerFailing.because(message))
    }
}
