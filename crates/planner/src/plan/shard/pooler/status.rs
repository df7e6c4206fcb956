//! What status says of a shard's pooler.

use api::access::ServiceType;
use api::names::POOLER;
use api::pooler::{Pooler, rules};
use api::{Component, Explanation, Reason, State};
use protocol::pooler::PoolerReport;

use super::Delivery;
use crate::observe::Pod;
use crate::plan::shard::reports::{pooler_pods, pooler_reports};
use crate::plan::shard::{ShardState, credentials};
use crate::plan::{Pass, proxy};

pub fn ready_poolers(shard: &ShardState, pass: &Pass) -> String {
    let Some(pooler) = &shard.spec.tablets.pooler else { return String::new() };
    format!("{}/{}", pooler_pods(shard, pass).iter().filter(|pod| pod.is_ready).count(), pooler.replicas())
}

pub fn pooler_component<'a>(
    shard: &mut ShardState<'a, '_>,
    pass: &mut Pass,
    pooler: &'a Pooler,
    delivery: Option<&Delivery>,
) -> Component {
    let Some(Delivery { stored, next }) = delivery else {
        return Component::blocked(POOLER, vec![credentials::NAME.into()]);
    };
    let (pods, reports): (Vec<Pod>, Vec<PoolerReport>) = pooler_reports(shard, pass).into_iter().unzip();
    let failure = pods.iter().zip(&reports).find_map(|(pod, report)| pooler_failure(shard, pooler, pod, report));
    let rejection = reports.iter().find_map(|report| report.rejected.as_ref());
    if let Some(why) = rejection.filter(|_| failure.is_none()) {
        let message = format!("pooler.config: {why}; the settings from before stay in force");
        shard.access.refuse(Reason::SettingsRejected.because(message));
    }

    let component = proxy::component(pass, POOLER, &shard.pooler_blueprint(pooler, stored), &pods);
    if let Some(failure) = failure {
        Component { needs_update: component.needs_update, ..Component::explained(POOLER, State::Failed, failure) }
    } else if component.is_ready() && rejection.is_none() && reports.iter().any(|report| report.revision != *next) {
        Component::of(POOLER, State::Pending, Reason::LivePending, "taking in its settings, users and certificates")
    } else {
        component
    }
}

fn pooler_failure(shard: &ShardState, pooler: &Pooler, pod: &Pod, report: &PoolerReport) -> Option<Explanation> {
    let is_serving = pod.is_ready;
    let (pod, address) = (pod.name(), pod.address.filter(|_| shard.has_accepted_rules()));
    if let Some(address) = address.filter(|address| !rules::admit_anybody_from(&shard.spec.tablets.hba, address)) {
        let message = format!("no rule in hba admits {pod} from {address}; add one for the pods' network");
        return Some(Reason::PoolerFailing.because(message));
    }
    if let Some(why) = report.rejected.as_ref().filter(|_| !is_serving) {
        return Some(Reason::SettingsRejected.because(format!("pooler.config: {why}")));
    }
    if let Some(why) = &report.problem {
        return Some(Reason::PoolerFailing.because(format!("{pod}: {why}")));
    }
    // Session affinity is kept per node, and external clients come through any node.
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
        shard.known_leader().filter(|leader| leader.healthy && Some(&leader.name) == report.misses.as_ref())?;
    let message = format!("{pod} does not reach the agent of {}, so its clients wait; check the network", leader.name);
    Some(Reason::PoolerFailing.because(message))
}
