//! A Shard's status.

use std::collections::BTreeSet;

use api::engine::Feature;
use api::shard::{Impact, ShardStatus, TabletStatus};
use api::tablets::Durability;
use api::{Component, Condition, ConditionType, Explanation, Reason, State};
use protocol::{Capability, Lag, Role};

use super::credentials::{self, Credentials};
use super::rollout::verdict;
use super::tablets::Tablet;
use super::{Changes, ShardState, leadership, writable};
use crate::observe::{self, PodPhase, Shard, View};
use crate::plan::Pass;
use crate::plan::shard::pooler;
use crate::plan::status::{self, Stall, Summary, root_cause};
use crate::render::status::stamp;

pub fn summarise(
    shard: &ShardState,
    pass: &Pass,
    credentials: Credentials,
    leadership: Component,
    changes: &Changes,
) -> Summary {
    let status = status(shard, pass, &credentials, changes);
    let regular = shard.tablets.iter().filter(|tablet| tablet.is_desired() || tablet.is_orphan());
    let tablets = regular.map(|tablet| tablet_component(shard, tablet, &credentials.component, changes));
    let tablets: Vec<Component> = shard.upgrade_component().into_iter().chain(tablets).collect();
    let refusal = shard.write_refusal(&leadership);
    let is_updating = tablets.iter().chain(&changes.pooler).any(|component| component.needs_update);
    let mut conditions = vec![
        degraded(shard, &tablets),
        Condition::of(ConditionType::Updating, is_updating, Reason::Checked, ""),
        fault_tolerance(shard),
        writable::condition(refusal.as_ref()),
    ];
    conditions.extend(shard.backed_up());
    conditions.extend(shard.access_conditions());
    conditions.extend(features_off(shard));
    conditions.extend(shard.warning(changes));
    conditions.extend(shard.upgraded());
    conditions.extend(shard.splitting.clone().map(|why| Condition::explained(ConditionType::Splitting, true, why)));

    let others = changes.trim.iter().chain(&changes.pooler).cloned().collect();
    let components = [vec![credentials.component, leadership], tablets, others].concat();
    let refusal = refusal.filter(|refusal| !refusal.secondary || root_cause(&components).is_none());
    // A Cluster reports these itself, so that an unreachable store or one bad user keeps no other part from starting.
    let is_otherwise_ready = root_cause(&components).is_none();
    let stands_alone = shard.subject.owner().is_none() && is_otherwise_ready;
    let unprotected = shard.backup_problem().filter(|_| stands_alone);
    let stall = shard.access_failure().filter(|_| stands_alone).map(|why| Stall::of(why.reason, why.message));
    let access = shard.access_wait().filter(|_| is_otherwise_ready);
    let wait = wait(shard).or(refusal.map(|refusal| refusal.why)).or(access).or(unprotected);
    Summary { conditions, stall, ..Summary::new(components, &status) }.waiting_for(wait)
}

pub fn summarise_stop(shard: &ShardState, pass: &Pass, credentials: Credentials, why: Explanation) -> Summary {
    let status = status(shard, pass, &credentials, &Changes::default());
    let names = [leadership::NAME].into_iter().chain(shard.tablets.iter().map(|it| it.name.as_str()));
    let parts = names.map(|name| Component::explained(name, State::Pending, why.clone()));
    let components = [credentials.component].into_iter().chain(parts).collect();
    let mut conditions = vec![Condition::explained(ConditionType::Writable, false, why.clone())];
    let backed_up = observe::condition(shard.subject, ConditionType::BackedUp);
    conditions.extend(backed_up.map(|it| Condition::explained(ConditionType::BackedUp, it.is_true, it.explanation())));
    Summary { conditions, ..Summary::new(components, &status) }.waiting_for(Some(why))
}

fn status(shard: &ShardState, pass: &Pass, credentials: &Credentials, changes: &Changes) -> ShardStatus {
    let before = Shard::of(shard.subject).status;
    let tablets: Vec<TabletStatus> =
        shard.tablets.iter().map(|tablet| tablet_status(shard, tablet, &before.tablets)).collect();
    let desired = || shard.tablets.iter().filter(|tablet| tablet.is_desired());
    let zones: BTreeSet<&str> = shard.tablets.iter().filter_map(Tablet::zone).collect();
    // Pods keep reading the last connection Secret while something is wrong with the user's.
    let last_connection_secret = if credentials.component.is_ready() { None } else { before.connection_secret };
    ShardStatus {
        leader: shard.known_leader().map(|leader| leader.name.clone()),
        leader_since: shard.stored.leader.as_ref().map(|(_, since)| stamp(*since)),
        leader_chosen_by_user: shard.stored.chosen == Some(shard.record.term),
        last_move: shard.stored.moving.as_ref().map(|progress| progress.report.clone()),
        last_failover: shard.stored.failover.clone(),
        features_off: shard.engine.features_off.keys().map(|feature| format!("{feature:?}")).collect(),
        term: shard.record.term,
        data_set: shard.record.data_set().unwrap_or_default(),
        backup: shard.backups_status(),
        restored: shard.restored_status(),
        tls: shard.tls_status(),
        written: shard.stored.written,
        resize_restart: shard.wanted_resize_restart(),
        connection_secret: credentials.connection_secret.clone().or(last_connection_secret),
        durability: Some(shard.spec.tablets.durability(shard.engine)),
        sync_set: shard.record.quorums.last().map(|quorum| quorum.members.clone()).unwrap_or_default(),
        ready_tablets: format!("{}/{}", desired().filter(|tablet| tablet.healthy).count(), desired().count()),
        ready_poolers: pooler::ready_poolers(shard, pass),
        orphaned_tablets: changes.turndowns.orphans.clone(),
        zones: zones.into_iter().map(Into::into).collect(),
        lowest_pod_generation: tablets.iter().map(|tablet| tablet.generation).min().unwrap_or(0),
        tablets,
        ..ShardStatus::default()
    }
}

fn wait(shard: &ShardState) -> Option<Explanation> {
    if shard.spec.paused {
        return Some(status::paused());
    }
    if let Some(why) = shard.older_agent(Capability::BASELINE) {
        return Some(why);
    }
    // A delayed pod is also the best explanation of why there is no leader yet.
    let mut desired = shard.tablets.iter().filter(|tablet| tablet.is_desired());
    if let Some(delay) = desired.find_map(|tablet| Some(tablet.delay.as_ref()?.about(&tablet.name)))
        && (shard.record.is_bootstrapping() || shard.known_leader().is_some())
    {
        return Some(delay);
    }
    let is_changing = shard.record.quorums.len() > 1 && shard.tablets.iter().all(|tablet| tablet.healthy);
    is_changing
        .then(|| Reason::SyncSetChanging.because("waiting for the new sync set to hold every acknowledged write"))
}

fn degraded(shard: &ShardState, tablets: &[Component]) -> Condition {
    match tablets.iter().find(|tablet| !tablet.healthy) {
        Some(unhealthy) if !shard.record.is_bootstrapping() => {
            status::blaming(ConditionType::Degraded, true, unhealthy)
        }
        _ => Condition::of(ConditionType::Degraded, false, Reason::Checked, ""),
    }
}

fn features_off(shard: &ShardState) -> Option<Condition> {
    let off = shard.engine.features_off.iter().map(|(feature, field)| format!("{feature:?} (no {field})"));
    let off: Vec<String> = off.collect();
    (!off.is_empty()).then(|| Condition::of(ConditionType::FeaturesOff, true, Reason::LeftOutOfEngine, off.join(", ")))
}

fn fault_tolerance(shard: &ShardState) -> Condition {
    let votes = |tablet: &&Tablet| tablet.is_desired() && (shard.is_consensus() || tablet.member.may_lead());
    let why_not = match (shard.tablets.iter().filter(votes).count(), shard.spec.tablets.durability(shard.engine)) {
        (0 | 1, _) => Reason::SingleTablet.because("with one tablet, writes stop whenever it is down"),
        (2, Durability::Sync) => {
            Reason::TwoSyncTablets.because("with two synchronous tablets, writes stop while either is down; use three")
        }
        _ if !shard.engine.has(Feature::Failover) => {
            Reason::FeatureOff.because("the Engine has no failover; see FeaturesOff")
        }
        _ => return Condition::of(ConditionType::FaultTolerant, true, Reason::Replicated, ""),
    };
    Condition::explained(ConditionType::FaultTolerant, false, why_not)
}

fn tablet_status(shard: &ShardState, tablet: &Tablet, before: &[TabletStatus]) -> TabletStatus {
    let leads = shard.known_leader().is_some_and(|leader| leader.name == tablet.name);
    let follower = tablet.report.as_ref().filter(|report| !leads && report.role == Role::Follower);
    let pending = shard.pending(tablet);
    let earlier = before.iter().find(|before| before.name == tablet.name).map_or(0, |before| before.generation);
    TabletStatus {
        name: tablet.name.clone(),
        pool: tablet.member.pool.clone(),
        r#type: tablet.member.kind,
        eligible: tablet.is_eligible() && (leads || shard.engine.has(Feature::Switchover)),
        running: tablet.pod.is_some_and(|pod| pod.phase == PodPhase::Running),
        ready: tablet.is_ready(),
        available: tablet.available,
        volume_bound: tablet.claim.is_some_and(|claim| claim.is_bound),
        role: if leads { Some("leader".into()) } else { follower.map(|_| "follower".into()) },
        lag: follower.map(|report| {
            if shard.is_unreachable(tablet) {
                Lag::Detached
            } else {
                shard.lag_behind_server(tablet).unwrap_or(report.lag)
            }
        }),
        node: tablet.pod.and_then(|pod| pod.node).map(Into::into),
        zone: tablet.zone().map(Into::into),
        generation: if pending.is_none() && tablet.pod.is_some() { shard.stored.generation } else { earlier },
        pending,
    }
}

fn tablet_component(shard: &ShardState, tablet: &Tablet, credentials: &Component, changes: &Changes) -> Component {
    let name = &tablet.name;
    if let Some(orphan) = changes.turndowns.orphans.iter().find(|orphan| orphan.name == *name) {
        // The shard does not need an orphan, so an orphan's health does not count.
        return Component::of(name, State::Pending, Reason::TurningDown, &orphan.message).healthy(true);
    }
    let pending = shard.pending(tablet);
    let wait = changes.waits.get(name).map_or("taking in its settings", String::as_str);
    let component = if tablet.pod.is_none() && !credentials.is_ready() {
        Component::blocked(name, vec![credentials::NAME.into()])
    } else if let Some(delay) = &tablet.delay {
        Component::explained(name, State::Pending, delay.clone())
    } else if let Some(failure) = &tablet.failure {
        Component::explained(name, State::Failed, failure.clone())
    } else if let Some(rejection) = rejection(shard, tablet) {
        Component::of(name, State::Failed, Reason::SettingsRejected, rejection)
    } else if let Some(impact) = pending {
        let state = if tablet.healthy { State::NeedsUpdate } else { State::Updating };
        Component::of(name, state, pending_reason(impact), wait)
    } else if !tablet.healthy {
        Component::explained(name, State::Pending, why_unhealthy(shard, tablet))
    } else if tablet.is_draining() && !shard.is_drained(tablet) {
        Component::of(name, State::Ready, Reason::Draining, wait)
    } else {
        Component::ready(name, if shard.record.leader() == Some(name) { "leading" } else { "following" })
    };
    Component { needs_update: pending.is_some(), healthy: tablet.healthy, ..component }
}

/// Why the engine refused settings that it was given, or that it was asked to check.
fn rejection<'t>(shard: &ShardState, tablet: &'t Tablet) -> Option<&'t String> {
    let given = tablet.report.as_ref()?.rejected.as_ref();
    given.or_else(|| verdict(tablet, shard.record.config_check.as_ref()?)?.error.as_ref())
}

/// For a tablet with no known fault.
fn why_unhealthy(shard: &ShardState, tablet: &Tablet) -> Explanation {
    match (tablet.pod, &tablet.report) {
        (None, _) if tablet.claim.is_some_and(|claim| claim.terminating()) => {
            Reason::VolumeDeleting.because("waiting for its old volume claim to be gone")
        }
        (None, _) => Reason::NoPod.because("its pod is being created"),
        (Some(pod), _) if pod.terminating() => Reason::Terminating.because("its pod is shutting down"),
        (Some(pod), _) if pod.node.is_none() => Reason::Scheduling.because("waiting for a node and a volume"),
        _ if let Some(lost) = tablet.lost_node() => lost,
        (Some(_), None) => Reason::Starting.because("waiting for its pod to start"),
        (Some(_), Some(report)) => match (&report.activity, report.lag) {
            _ if shard.is_unreachable(tablet) => Reason::Unreachable.because("it does not answer the leader"),
            (Some(activity), _) if report.role == Role::Follower => Reason::CatchingUp.because(activity),
            (Some(activity), _) => Reason::Starting.because(activity),
            _ if shard.record.follows_server() => shard.describe_standby_tablet(tablet),
            _ if shard.known_leader().is_none() => Reason::NoLeader.because("waiting for a leader"),
            _ if !tablet.is_ready() => Reason::NotReady.because("its pod is not ready"),
            (None, Lag::Lagging) => Reason::Lagging.because("it is behind the leader"),
            (None, Lag::Detached | Lag::InSync) => Reason::Detached.because("it does not receive from the leader"),
        },
    }
}

fn pending_reason(impact: Impact) -> Reason {
    match impact {
        Impact::Live => Reason::LivePending,
        Impact::Restart => Reason::RestartPending,
        Impact::Recreate => Reason::RecreatePending,
    }
}
