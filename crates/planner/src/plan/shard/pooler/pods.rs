//! The state machine of a pooler's pods. They hold no data, so a new one starts before an old one goes.

use api::pooler::Pooler;
use api::{Kind, keys, names};
use protocol::pooler::PoolerConfig;

use crate::observe::{Node, Pod};
use crate::plan::shard::ShardState;
use crate::plan::shard::reports::pooler_pods;
use crate::plan::{Pass, Step};
use crate::render::pooler::Blueprint;
use crate::render::{self, Owner, patch};

enum PodState {
    /// It has ended, or its node is lost.
    Gone,
    /// Made from an earlier spec. It serves until a successor is ready, so a bad image or template causes no outage.
    Outdated,
    Current,
}

impl<'a> ShardState<'a, '_> {
    pub fn pooler_blueprint(&self, pooler: &'a Pooler, stored: &PoolerConfig) -> Blueprint<'a> {
        Blueprint { pooler, defaults: &self.spec.pod_defaults, requires_tls: !stored.stage.accepts_plain_clients() }
    }
}

fn pooler_pod_state(pass: &mut Pass, pod: &Pod, revision: &str) -> PodState {
    let node = pod.node.and_then(|name| pass.get::<Node>(name));
    if pod.is_finished() || node.is_some_and(|node| !node.is_ready && !pod.is_ready) {
        PodState::Gone
    } else if pod.annotation(keys::REVISION) != Some(revision) {
        PodState::Outdated
    } else {
        PodState::Current
    }
}

pub fn ensure_pooler_pods<'a>(
    shard: &ShardState<'a, '_>,
    pass: &mut Pass,
    owner: &Owner,
    pooler: &'a Pooler,
    stored: &PoolerConfig,
) {
    let config_revision = stored.revision.as_str();
    let pods: Vec<Pod> = pooler_pods(shard, pass).into_iter().filter(|pod| !pod.terminating()).collect();
    for pod in &pods {
        // Changing an annotation makes the kubelet refresh the mounted Secret at once.
        pass.patch(pod, patch::annotation(keys::ACCESS, Some(config_revision)));
    }
    if shard.spec.paused {
        return;
    }
    let (blueprint, replicas) = (shard.pooler_blueprint(pooler, stored), pooler.replicas() as usize);
    let (mut current, mut outdated, revision) = (Vec::new(), Vec::new(), blueprint.revision());
    for pod in pods {
        match pooler_pod_state(pass, &pod, &revision) {
            PodState::Outdated if pod.is_ready => outdated.push(pod),
            PodState::Gone | PodState::Outdated => pass.delete(&pod),
            PodState::Current => current.push(pod),
        }
    }
    current.sort_by_key(|pod| !pod.is_ready);
    let ready = current.iter().filter(|pod| pod.is_ready).count();
    for pod in current.iter().skip(replicas).chain(outdated.iter().skip(replicas.saturating_sub(ready))) {
        pass.delete(pod);
    }

    // During a rollout there is one pod more than asked for.
    let room = (replicas + 1).saturating_sub(current.len() + outdated.len());
    let mut names = (0..).map(|ordinal| names::pooler_pod(owner.name(), ordinal));
    for _ in 0..replicas.saturating_sub(current.len()).min(room) {
        let name = names.find(|name| !pass.exists(Kind::Pod, name)).unwrap_or_default();
        let mut pod = blueprint.pod(pass.platform(), owner, &name, &pass.world.agent_image);
        render::annotate(&mut pod, keys::ACCESS, Some(config_revision));
        pass.after(vec![Kind::ServiceAccount.key(names::pooler(owner.name()))], |pass| pass.push(Step::Create(pod)));
    }
}
