//! A Shard's status.

use std::collections::BTreeSet;

use api::{
    engine::Feature,
    reason::{ConditionType, Explanation, Reason},
    shard::{Impact, ShardStatus, TabletStatus},
    status::{Component, Condition, State},
    tablets::Durability,
};
use protocol::report::{Capability, Lag, Role};

use super::{
    Changes, Planner,
    credentials::{self, Credentials},
    leadership,
    rollout::verdict,
    tablets::Tablet,
    writable,
};
use crate::{
    observe::{self, PodPhase, Shard, View},
    plan::status::{self, Stall, Summary, root_cause},
    render::status::stamp,
};

impl Planner<'_, '_> {
    pub fn summarise(&self, credentials: Credentials, leadership: Component, changes: &Changes) -> Summary {
        let status = self.status(&credentials, changes);
        let regular = self.tablets.iter().filter(|tablet| tablet.is_desired() || tablet.is_orphan());
        let tablets = regular.map(|tablet| self.tablet_component(tablet, &credentials.component, changes));
        let tablets: Vec<Component> = self.upgrade_component().into_iter().chain(tablets).collect();
        let refusal = self.write_refusal(&leadership);
        let is_updating = tablets.iter().chain(&changes.pooler).any(|component| component.needs_update);
        let mut conditions = vec![
            self.degraded(&tablets),
            Condition::of(ConditionType::Updating, is_updating, Reason::Checked, ""),
            self.fault_tolerance(),
            writable::condition(refusal.as_ref()),
        ];
        conditions.extend(self.backed_up());
        conditions.extend(self.access_conditions());
        conditions.extend(self.features_off());
        conditions.extend(self.warning(changes));
        conditions.extend(self.upgraded());
        conditions.extend(self.splitting.clone().map(|why| Condition::explained(ConditionType::Splitting, true, why)));

        let others = changes.trim.iter().chain(&changes.pooler).cloned().collect();
        let components = [vec![credentials.component, leadership], tablets, others].concat();
        let refusal = refusal.filter(|refusal| !refusal.secondary || root_cause(&components).is_none());
        // A Cluster reports these itself, so that a store which is away or one bad user keeps no other part from starting.
        let is_otherwise_ready = root_cause(&components).is_none();
        let stands_alone = self.subject.owner().is_none() && is_otherwise_ready;
        let unprotected = self.backup_trouble().filter(|_| stands_alone);
        let stall = self.access_failure().filter(|_| stands_alone).map(|why| Stall::of(why.reason, why.message));
        let access = self.access_wait().filter(|_| is_otherwise_ready);
        let wait = self.wait().or(refusal.map(|refusal| refusal.why)).or(access).or(unprotected);
        Summary { conditions, stall, ..Summary::new(components, &status) }.waiting_for(wait)
    }

    pub fn summarise_stop(&self, credentials: Credentials, why: Explanation) -> Summary {
        let status = self.status(&credentials, &Changes::default());
        let names = [leadership::NAME].into_iter().chain(self.tablets.iter().map(|it| it.name.as_str()));
        let parts = names.map(|name| Component::explained(name, State::Pending, why.clone()));
        let components = [credentials.component].into_iter().chain(parts).collect();
        let mut conditions = vec![Condition::explained(ConditionType::Writable, false, why.clone())];
        let backed_up = observe::condition(self.subject, ConditionType::BackedUp);
        conditions
            .extend(backed_up.map(|it| Condition::explained(ConditionType::BackedUp, it.is_true, it.explanation())));
        Summary { conditions, ..Summary::new(components, &status) }.waiting_for(Some(why))
    }

    fn status(&self, credentials: &Credentials, changes: &Changes) -> ShardStatus {
        let before = Shard::of(self.subject).status;
        let tablets: Vec<TabletStatus> =
            self.tablets.iter().map(|tablet| self.tablet_status(tablet, &before.tablets)).collect();
        let desired = || self.tablets.iter().filter(|tablet| tablet.is_desired());
        let zones: BTreeSet<&str> = self.tablets.iter().filter_map(Tablet::zone).collect();
        // Pods go on reading that Secret while something is wrong with the user's.
        let last_connection_secret = if credentials.component.is_ready() { None } else { before.connection_secret };
        ShardStatus {
            leader: self.known_leader().map(|leader| leader.name.clone()),
            leader_since: self.stored.leader.as_ref().map(|(_, since)| stamp(*since)),
            leader_chosen_by_user: self.stored.chosen == Some(self.record.term),
            last_move: self.stored.moving.as_ref().map(|progress| progress.report.clone()),
            last_failover: self.stored.failover.clone(),
            features_off: self.engine.features_off.keys().map(|feature| format!("{feature:?}")).collect(),
            term: self.record.term,
            data_set: self.record.data_set().unwrap_or_default(),
            backup: self.backups_status(),
            restored: self.restored_status(),
            tls: self.tls_status(),
            written: self.stored.written,
            resize_restart: self.wanted_resize_restart(),
            connection_secret: credentials.connection_secret.clone().or(last_connection_secret),
            durability: Some(self.spec.tablets.durability(self.engine)),
            sync_set: self.record.quorums.last().map(|quorum| quorum.members.clone()).unwrap_or_default(),
            ready_tablets: format!("{}/{}", desired().filter(|tablet| tablet.healthy).count(), desired().count()),
            ready_poolers: self.ready_poolers(),
            orphaned_tablets: changes.turndowns.orphans.clone(),
            zones: zones.into_iter().map(Into::into).collect(),
            lowest_pod_generation: tablets.iter().map(|tablet| tablet.generation).min().unwrap_or(0),
            tablets,
            ..ShardStatus::default()
        }
    }

    fn wait(&self) -> Option<Explanation> {
        if self.spec.paused {
            return Some(status::paused());
        }
        if let Some(why) = self.older_agent(Capability::BASELINE) {
            return Some(why);
        }
        // It explains best why there is no leader yet, too.
        let mut desired = self.tablets.iter().filter(|tablet| tablet.is_desired());
        if let Some(delay) = desired.find_map(|tablet| Some(tablet.delay.as_ref()?.about(&tablet.name)))
            && (self.record.is_bootstrapping() || self.known_leader().is_some())
        {
            return Some(delay);
        }
        let is_changing = self.record.quorums.len() > 1 && self.tablets.iter().all(|tablet| tablet.healthy);
        is_changing
            .then(|| Reason::SyncSetChanging.because("waiting for the new sync set to hold every acknowledged write"))
    }

    fn degraded(&self, tablets: &[Component]) -> Condition {
        match tablets.iter().find(|tablet| !tablet.healthy) {
            Some(unhealthy) if !self.record.is_bootstrapping() => {
                status::blaming(ConditionType::Degraded, true, unhealthy)
            }
            _ => Condition::of(ConditionType::Degraded, false, Reason::Checked, ""),
        }
    }

    fn features_off(&self) -> Option<Condition> {
        let off = self.engine.features_off.iter().map(|(feature, field)| format!("{feature:?} (no {field})"));
        let off: Vec<String> = off.collect();
        (!off.is_empty())
            .then(|| Condition::of(ConditionType::FeaturesOff, true, Reason::LeftOutOfEngine, off.join(", ")))
    }

    fn fault_tolerance(&self) -> Condition {
        let votes = |tablet: &&Tablet| tablet.is_desired() && (self.is_consensus() || tablet.member.may_lead());
        let why_not = match (self.tablets.iter().filter(votes).count(), self.spec.tablets.durability(self.engine)) {
            (0 | 1, _) => Reason::SingleTablet.because("with one tablet, writes stop whenever it is down"),
            (2, Durability::Sync) => Reason::TwoSyncTablets
                .because("with two synchronous tablets, writes stop while either is down; use three"),
            _ if !self.engine.has(Feature::Failover) => {
                Reason::FeatureOff.because("the Engine has no failover; see FeaturesOff")
            }
            _ => return Condition::of(ConditionType::FaultTolerant, true, Reason::Replicated, ""),
        };
        Condition::explained(ConditionType::FaultTolerant, false, why_not)
    }

    fn tablet_status(&self, tablet: &Tablet, before: &[TabletStatus]) -> TabletStatus {
        let leads = self.known_leader().is_some_and(|leader| leader.name == tablet.name);
        let follower = tablet.report.as_ref().filter(|report| !leads && report.role == Role::Follower);
        let pending = self.pending(tablet);
        let earlier = before.iter().find(|before| before.name == tablet.name).map_or(0, |before| before.generation);
        TabletStatus {
            name: tablet.name.clone(),
            pool: tablet.member.pool.clone(),
            r#type: tablet.member.kind,
            eligible: tablet.is_eligible() && (leads || self.engine.has(Feature::Switchover)),
            running: tablet.pod.is_some_and(|pod| pod.phase == PodPhase::Running),
            ready: tablet.is_ready(),
            available: tablet.available,
            volume_bound: tablet.claim.is_some_and(|claim| claim.is_bound),
            role: if leads { Some("leader".into()) } else { follower.map(|_| "follower".into()) },
            lag: follower.map(|report| {
                if self.is_unreachable(tablet) {
                    Lag::Detached
                } else {
                    self.lag_behind_server(tablet).unwrap_or(report.lag)
                }
            }),
            node: tablet.pod.and_then(|pod| pod.node).map(Into::into),
            zone: tablet.zone().map(Into::into),
            generation: if pending.is_none() && tablet.pod.is_some() { self.stored.generation } else { earlier },
            pending,
        }
    }

    fn tablet_component(&self, tablet: &Tablet, credentials: &Component, changes: &Changes) -> Component {
        let name = &tablet.name;
        if let Some(orphan) = changes.turndowns.orphans.iter().find(|orphan| orphan.name == *name) {
            // The shard does not need it, so its health is not the shard's.
            return Component::of(name, State::Pending, Reason::TurningDown, &orphan.message).healthy(true);
        }
        let pending = self.pending(tablet);
        let wait = changes.waits.get(name).map_or("taking in its settings", String::as_str);
        let component = if tablet.pod.is_none() && !credentials.is_ready() {
            Component::blocked(name, vec![credentials::NAME.into()])
        } else if let Some(delay) = &tablet.delay {
            Component::explained(name, State::Pending, delay.clone())
        } else if let Some(failure) = &tablet.failure {
            Component::explained(name, State::Failed, failure.clone())
        } else if let Some(rejection) = self.rejection(tablet) {
            Component::of(name, State::Failed, Reason::SettingsRejected, rejection)
        } else if let Some(impact) = pending {
            let state = if tablet.healthy { State::NeedsUpdate } else { State::Updating };
            Component::of(name, state, pending_reason(impact), wait)
        } else if !tablet.healthy {
            Component::explained(name, State::Pending, self.why_unhealthy(tablet))
        } else if tablet.is_draining() && !self.is_drained(tablet) {
            Component::of(name, State::Ready, Reason::Draining, wait)
        } else {
            Component::ready(name, if self.record.leader() == Some(name) { "leading" } else { "following" })
        };
        Component { needs_update: pending.is_some(), healthy: tablet.healthy, ..component }
    }

    /// Why the engine refused settings that it was given, or that it was asked to check.
    fn rejection<'t>(&self, tablet: &'t Tablet) -> Option<&'t String> {
        let given = tablet.report.as_ref()?.rejected.as_ref();
        given.or_else(|| verdict(tablet, self.record.trial.as_ref()?)?.error.as_ref())
    }

    /// For a tablet with no known fault.
    fn why_unhealthy(&self, tablet: &Tablet) -> Explanation {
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
                _ if self.is_unreachable(tablet) => Reason::Unreachable.because("it does not answer the leader"),
                (Some(activity), _) if report.role == Role::Follower => Reason::CatchingUp.because(activity),
                (Some(activity), _) => Reason::Starting.because(activity),
                _ if self.record.follows_server() => self.describe_standby_tablet(tablet),
                _ if self.known_leader().is_none() => Reason::NoLeader.because("waiting for a leader"),
                _ if !tablet.is_ready() => Reason::NotReady.because("its pod is not ready"),
                (None, Lag::Lagging) => Reason::Lagging.because("it is behind the leader"),
                (None, Lag::Detached | Lag::InSync) => Reason::Detached.because("it does not receive from the leader"),
            },
        }
    }
}

fn pending_reason(impact: Impact) -> Reason {
    match impact {
        Impact::Live => Reason::LivePending,
        Impact::Restart => Reason::RestartPending,
        Impact::Recreate => Reason::RecreatePending,
    }
}
