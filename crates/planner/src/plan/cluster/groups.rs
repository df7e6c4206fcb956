//! The Shards of a master or a tablet group.

use std::collections::BTreeMap;

use api::cluster::Part;
use api::engine::Description;
use api::names::MASTER;
use api::shard::{Impact, ShardSpec};
use api::{Component, ConditionType, Key, Kind, Object, Reason, State, keys};
use protocol::access::TlsMode;

use super::ClusterState;
use super::ranges::with_serving;
use crate::observe::{self, Shard, View};
use crate::plan::cluster::{access, logins, router};
use crate::plan::status::root_cause;
use crate::plan::{Pass, diff};
use crate::render::{self, patch};

/// Every Shard that a pass can see, parsed once: a Cluster may have thousands.
pub struct Shards<'w> {
    cluster: Key,
    by_name: BTreeMap<&'w str, Shard<'w>>,
}

impl<'w> Shards<'w> {
    pub fn of(pass: &Pass<'w>) -> Self {
        let shards = pass.world.of_kind(Kind::Shard).map(|shard| (shard.name(), Shard::of(shard)));
        Self { cluster: pass.subject.clone(), by_name: shards.collect() }
    }

    /// Finds a Shard, whoever owns it. Unlike the other methods, this fetches one that the cache lacks.
    pub fn get(&self, pass: &mut Pass, name: &str) -> Option<&Shard<'w>> {
        self.by_name.get(pass.look_up(&Kind::Shard.key(name))?.name())
    }

    fn is_owned(&self, shard: &Shard) -> bool {
        shard.owner().as_ref() == Some(&self.cluster)
    }

    pub fn owned(&self) -> impl Iterator<Item = &Shard<'w>> {
        self.by_name.values().filter(|shard| self.is_owned(shard))
    }

    pub fn owned_named(&self, name: &str) -> Option<&Shard<'w>> {
        self.by_name.get(name).filter(|shard| self.is_owned(shard))
    }

    pub fn of_group(&self, group: &str) -> impl Iterator<Item = &Shard<'w>> {
        self.owned().filter(move |shard| shard.group == Some(group))
    }
}

impl ClusterState<'_, '_> {
    /// A shard that follows its parent is not updated until the cut-over, which waits for the update.
    fn updatable_shards(&self, group: &str) -> impl Iterator<Item = &Shard<'_>> {
        self.shards.of_group(group).filter(|shard| shard.annotation(keys::PARENT).is_none())
    }
}

pub fn run_group(
    cluster: &mut ClusterState,
    pass: &mut Pass,
    group: &str,
    engine: &Description,
    spec: &ShardSpec,
    restart: &str,
) -> Component {
    let owner = cluster.owner.part(group);
    let ranges = cluster.ranges(group).to_vec();
    let problems = access::ensure_users(cluster, pass, group, engine, &spec.tablets);
    cluster.user_problems.extend(problems);
    let mut rolling = cluster.updatable_shards(group).filter(|shard| is_rolling(shard)).count();
    let is_resting = cluster.is_resting(group);
    let mut components = Vec::new();
    let mut entries = with_serving(&ranges);
    for (range, is_serving) in &entries {
        let name = cluster.shard_name(group, range);
        let observed = cluster.shards.owned_named(&name);
        let wanted = ShardSpec {
            key_range: range.clone(),
            restart_token: restart.into(),
            restore_from: cluster.restore_from(group, range),
            stopped: cluster.record.halted.contains(group),
            ..spec.clone()
        };
        let mut queued = None;
        if is_resting {
            // The group is stopped or just starting, so status does not show which shards are rolling. Admit no more.
            queued = observed.and_then(|shard| without_rollout(shard, &wanted, engine));
        } else if let Some(live_part) =
            observed.filter(|shard| can_wait(shard)).and_then(|shard| without_rollout(shard, &wanted, engine))
        {
            rolling += 1;
            // A major upgrade takes twice the room, and has no way back.
            let is_major = live_part.tablets.major_version != wanted.tablets.major_version;
            let update = &cluster.spec.update;
            let at_once = if is_major && update.max_shards.is_none() { 1 } else { update.max_shards() };
            queued = (rolling > at_once).then_some(live_part);
        }

        let mut desired = render::resources::shard(&owner, &name, queued.as_ref().unwrap_or(&wanted));
        render::annotate(&mut desired, keys::RELEASE, cluster.record.release_count(&[group]).as_deref());
        render::annotate(&mut desired, keys::STARTS_EMPTY, (spec.backup.is_some() && !is_serving).then_some("true"));
        cluster.add_split_order(&mut desired);
        let is_current = pass.ensure(desired).is_some_and(Object::observed);
        components.push(match (queued, observed) {
            (Some(_), Some(shard)) if shard.is_healthy => {
                let message = "waiting for other shards to finish their rollouts";
                Component::of(&name, State::NeedsUpdate, Reason::Queued, message)
            }
            (_, Some(shard)) => shard_component(shard, is_current),
            (_, None) => Component::of(&name, State::Pending, Reason::Creating, "being created"),
        });
    }
    logins::ensure_group_credentials(cluster, pass, group, &ranges, spec.tablets.stated_tls());

    entries.sort();
    let is_required = cluster.group_tls(group) == TlsMode::Required;
    let port = if is_required { engine.tls_port() } else { engine.port };
    let key_function = cluster.spec.sharding(group).map(|_| engine.key_function);
    let has_pooler = spec.tablets.pooler.is_some();
    if group != MASTER
        && let Some(map) = pass.ensure(render::shard::map_with(&owner, group, port, &entries, key_function, has_pooler))
    {
        cluster.published.insert(group.into(), map.version().into());
    }
    let has_map = group == MASTER || cluster.published.contains_key(group);
    let summary = summarise(group, &components, rollout_progress(cluster, group));
    if summary.is_ready() && !has_map {
        return Component::of(group, State::Pending, Reason::Publishing, "writing the shard map").healthy(true);
    }
    if summary.is_ready()
        && cluster.leads_to_router(group)
        && !is_resting
        && !router::has_ready_pod(cluster, pass, group)
    {
        return Component::of(group, State::Pending, Reason::PodsNotReady, "waiting for its router").healthy(true);
    }
    summary
}

/// A progress message, so that users can tell a routine rollout from an outage.
fn rollout_progress(cluster: &ClusterState, group: &str) -> Option<String> {
    let shards = || cluster.updatable_shards(group);
    let updating = shards().filter(|shard| shard.is_updating).count();
    let serving = shards().filter(|shard| observe::true_condition(shard, ConditionType::Writable).is_some());
    let left = shards().flat_map(|shard| &shard.status.tablets).filter(|tablet| tablet.pending.is_some());
    (updating > 0).then(|| {
        let (serving, all, left) = (serving.count(), shards().count(), left.count());
        format!("{serving} of {all} shards serving, {updating} updating; tablets to go: {left}")
    })
}

/// Shards stay when their group leaves the spec: a slip in a manifest must not take a database down.
pub fn keep_shards_without_group(cluster: &ClusterState, pass: &mut Pass) -> Vec<String> {
    let mut kept = Vec::new();
    for shard in cluster.shards.owned() {
        if !matches!(shard.group.and_then(|group| cluster.parts.get(group)), Some(Part::Shards { .. })) {
            // Each patch names the version that was seen, so there can be only one.
            let patch = if shard.is_paused { patch::paused(false) } else { patch::stopped(cluster.spec.stopped) };
            pass.patch(shard, patch);
            kept.push(shard.name().into());
        }
    }
    kept
}

fn is_rolling(shard: &Shard) -> bool {
    !shard.observed() || shard.is_updating
}

/// A shard that is unhealthy or rolling already takes a change at once, since it may be the fix.
fn can_wait(shard: &Shard) -> bool {
    shard.is_healthy && !is_rolling(shard)
}

/// The live changes in `wanted`, if it also has changes that would begin a rollout.
fn without_rollout(shard: &Shard, wanted: &ShardSpec, engine: &Description) -> Option<ShardSpec> {
    Some(diff::up_to(Impact::Live, wanted, &shard.spec()?, engine)).filter(|live_part| live_part != wanted)
}

fn shard_component(shard: &Shard, is_current: bool) -> Component {
    let name = shard.name();
    let component = match shard.condition(ConditionType::Ready) {
        Some(ready) if is_current => {
            if observe::true_condition(shard, ConditionType::Stalled).is_some() {
                Component::explained(name, State::Failed, ready.explanation())
            } else if ready.is_true {
                Component::ready(name, "")
            } else if shard.is_updating {
                Component::explained(name, State::Updating, ready.explanation())
            } else {
                Component::explained(name, State::Pending, ready.explanation())
            }
        }
        _ => Component::of(name, State::Pending, Reason::NotObserved, "the Shard has yet to take in its spec"),
    };
    Component { needs_update: shard.is_updating, healthy: shard.is_healthy, ..component }
}

fn summarise(group: &str, shards: &[Component], rollout: Option<String>) -> Component {
    let ready = shards.iter().filter(|shard| shard.is_ready()).count();
    let count = format!("{ready} of {} shards are ready", shards.len());
    let Some(cause) = root_cause(shards) else { return Component::ready(group, count) };
    Component {
        name: group.into(),
        message: format!("{}; {}: {}", rollout.unwrap_or(count), cause.name, cause.message),
        healthy: shards.iter().all(|shard| shard.healthy),
        needs_update: shards.iter().any(|shard| shard.needs_update),
        ..cause.clone()
    }
}
