//! The major upgrade state machine. Its states are [`UpgradeStage`].
//!
//! The converted volumes are adopted under a new identity. The old tablets then treat their own data as another
//! shard's, and leave it alone.

mod version;

use std::time::Duration;

use api::names::MAIN_POOL;
use api::tablets::Durability;
use api::{Component, Condition, ConditionType, Reason, State, keys};
use protocol::{
    Admission, MaintenanceTask, Member, Membership, PoolType, Position, Quorum, TransferKind, Upgrade, UpgradeStage,
    digest,
};

pub use self::version::{Target, Version, hold_image, note_version};
use crate::plan::Pass;
use crate::plan::shard::leadership::NewData;
use crate::plan::shard::tablets::Tablet;
use crate::plan::shard::transfer::cut_over::{self, CutOver, Fence};
use crate::plan::shard::transfer::restore;
use crate::plan::shard::{ShardState, members, observation};

const NAME: &str = "upgrade";
/// How long the leader may take to stop. The upgrade replicas may have much log to replay.
const PREPARATION: Duration = Duration::from_secs(60);
/// The old version serves for this long between two attempts to stop it.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// A conversion fails once it has taken three times as long as the rehearsal, plus this margin.
const CONVERSION_MARGIN: Duration = Duration::from_secs(60);

enum UpgradeStep {
    Wait,
    Enter(UpgradeStage),
    /// Holds the rehearsal's findings.
    EndRehearsal(String),
    /// The data is converted, and the followers may take its catalog.
    ShareCatalog,
    Commit,
    /// The converter is lost before it could lead. This follower has the same data.
    StartFrom(usize),
    Fail(String),
    CallOff,
    Finish,
}

impl ShardState<'_, '_> {
    /// An upgrade replica that the old tablets cannot reach. They notice within the failover delay, while Kubernetes
    /// takes most of a minute.
    fn silent_replica(&self, upgrade: &Upgrade) -> Option<&Tablet<'_>> {
        let old = || self.reports().filter(|(tablet, _)| !tablet.member.is_upgrade_replica()).map(|(_, report)| report);
        upgrade.replicas().filter_map(|name| self.tablet(name)).find(|replica| {
            let missing =
                old().filter(|it| it.term == self.record.term && it.unreachable.contains(&replica.name)).count();
            replica.lost_node().is_some() || (missing > 0 && 2 * missing >= old().count())
        })
    }

    /// While this is true, the old tablets' volumes have to stay, whatever `whenRetired` says.
    pub fn is_recloning(&self) -> bool {
        self.record.upgrade_stage() == Some(&UpgradeStage::Recloning)
    }

    /// The old version's tablets, which the scheduler should ignore when it spreads the pod of `new`.
    pub fn superseded_tablets(&self, new: &Tablet) -> Vec<String> {
        // The first replica is kept apart from them, since its rehearsal would slow a tablet on the same node.
        let is_follower = self.record.upgrade.as_ref().is_some_and(|upgrade| upgrade.followers.contains(&new.name));
        let is_old = |member: &Member| {
            if self.is_recloning() { !member.belongs() } else { is_follower && !member.is_upgrade_replica() }
        };
        self.record.tablets.iter().filter(|(_, member)| is_old(member)).map(|(name, _)| name.clone()).collect()
    }

    /// The image of the upgrade replica, whose pod has the shard's other image beside it.
    pub fn image_of_upgrade_replica(&self, tablet: &Tablet) -> Option<&str> {
        let upgrade = self.record.upgrade.as_ref().filter(|_| tablet.member.is_upgrade_replica())?;
        Some(&upgrade.image)
    }

    pub fn upgraded(&self) -> Option<Condition> {
        Some(Condition::of(ConditionType::Upgraded, true, Reason::Upgraded, self.stored.upgraded.as_ref()?))
    }

    pub fn upgrade_component(&self) -> Option<Component> {
        let pending = |reason, message: String| Component::of(NAME, State::Updating, reason, message);
        let component = match self.record.upgrade.as_deref() {
            None => pending(
                Reason::Queued,
                format!(
                    "PostgreSQL {} waits for a leader, and for any Restore or trim to end",
                    self.target.as_ref()?.major
                ),
            ),
            Some(Upgrade { tablet, major, stage, findings, .. }) => {
                let replicas =
                    || self.tablets.iter().filter(|it| it.member.is_upgrade_replica() && it.member.belongs());
                let activity = replicas().find_map(|it| it.report.as_ref()?.activity.as_ref());
                let progress = activity.map(|activity| format!(" ({activity})")).unwrap_or_default();
                let failure = |it: &Tablet| Some(it.failure.as_ref().filter(|_| it.delay.is_none())?.about(&it.name));
                match (stage, replicas().find_map(failure)) {
                    (UpgradeStage::Failed { why, .. }, _) => {
                        let message = format!("the old version serves on, since {why}");
                        Component::of(NAME, State::Failed, Reason::UpgradeFailed, message)
                    }
                    (_, Some(failure)) => Component::explained(NAME, State::Failed, failure),
                    (UpgradeStage::Copying, _) => {
                        pending(Reason::Copying, format!("{tablet} takes a copy to rehearse on{progress}"))
                    }
                    (UpgradeStage::Rehearsing, _) => {
                        pending(Reason::Rehearsing, format!("{tablet} converts its copy to PostgreSQL {major}"))
                    }
                    (UpgradeStage::CopyingAgain, _) => pending(
                        Reason::Copying,
                        format!("in the rehearsal, {findings}; {tablet} takes a fresh copy{progress}"),
                    ),
                    (UpgradeStage::Stopping | UpgradeStage::Converting { .. }, _) => pending(
                        Reason::Upgrading,
                        format!("writes pause while {tablet} converts the data; in the rehearsal, {findings}"),
                    ),
                    (UpgradeStage::Recloning, _) => pending(
                        Reason::Upgrading,
                        format!("PostgreSQL {major} serves, gathers statistics, and is cloned by further tablets"),
                    ),
                }
            }
        };
        Some(Component { needs_update: true, healthy: true, ..component })
    }
}

fn upgrade_step(shard: &ShardState, pass: &mut Pass, upgrade: &Upgrade) -> UpgradeStep {
    let is_wanted = shard.target.as_ref().is_some_and(|it| it.major == upgrade.major && it.image == upgrade.image);
    let is_healthy = |name: &String| shard.tablet(name).is_some_and(|tablet| tablet.healthy);
    let (is_first_healthy, are_all_healthy) = (is_healthy(&upgrade.tablet), upgrade.replicas().all(is_healthy));
    match &upgrade.stage {
        UpgradeStage::Recloning if has_recloned(shard) => UpgradeStep::Finish,
        UpgradeStage::Recloning => {
            let is_lost =
                |name: &String| shard.tablet(name).is_none_or(|it| it.lost_node().is_some() || it.failure.is_some());
            let is_needed = shard.record.is_bootstrapping() && is_lost(&upgrade.tablet);
            upgrade
                .followers
                .iter()
                .position(|name| is_needed && !is_lost(name))
                .map_or(UpgradeStep::Wait, UpgradeStep::StartFrom)
        }
        _ if !is_wanted => UpgradeStep::CallOff,
        UpgradeStage::Failed { retry, .. } if *retry != retry_annotation(shard, pass) => UpgradeStep::CallOff,
        // The next pass begins again with other tablets.
        UpgradeStage::Copying | UpgradeStage::Rehearsing | UpgradeStage::CopyingAgain
            if has_lost_node(shard, upgrade) =>
        {
            UpgradeStep::CallOff
        }
        UpgradeStage::Copying if is_first_healthy => UpgradeStep::Enter(UpgradeStage::Rehearsing),
        UpgradeStage::Rehearsing => match conversion(shard, &upgrade.tablet) {
            Some(Ok(findings)) => UpgradeStep::EndRehearsal(findings),
            Some(Err(why)) => UpgradeStep::Fail(format!("the rehearsal failed: {why}")),
            None => UpgradeStep::Wait,
        },
        UpgradeStage::CopyingAgain
            if are_all_healthy && shard.may_cut_over() && pass.elapsed(upgrade.since, RETRY_AFTER) =>
        {
            UpgradeStep::Enter(UpgradeStage::Stopping)
        }
        UpgradeStage::Stopping => await_last_write(shard, pass, upgrade),
        UpgradeStage::Converting { incarnation } => await_conversion(shard, pass, upgrade, incarnation),
        UpgradeStage::Copying | UpgradeStage::CopyingAgain | UpgradeStage::Failed { .. } => UpgradeStep::Wait,
    }
}

pub fn advance_upgrade<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) {
    let Some(mut upgrade) = shard.record.upgrade.clone() else { return begin_upgrade(shard, pass) };
    let before = upgrade.stage.clone();
    match upgrade_step(shard, pass, &upgrade) {
        UpgradeStep::Wait => {}
        UpgradeStep::Enter(stage) => upgrade.stage = stage,
        UpgradeStep::EndRehearsal(findings) => {
            shard.stored.rehearsal = Some(pass.now.duration_since(upgrade.since).unsigned_abs());
            (upgrade.findings, upgrade.stage) = (findings, UpgradeStage::CopyingAgain);
        }
        UpgradeStep::ShareCatalog => upgrade.is_converted = true,
        UpgradeStep::Commit => {
            adopt_converted_data(shard, pass, &upgrade);
            upgrade.stage = UpgradeStage::Recloning;
        }
        UpgradeStep::StartFrom(index) => {
            std::mem::swap(&mut upgrade.tablet, &mut upgrade.followers[index]);
            begin_from_converted_data(shard, shard.record.identity.clone(), &upgrade);
        }
        UpgradeStep::Fail(why) => {
            dismiss_replicas(shard, &upgrade);
            upgrade.stage = UpgradeStage::Failed { why, retry: retry_annotation(shard, pass) };
        }
        UpgradeStep::CallOff => {
            dismiss_replicas(shard, &upgrade);
            return *shard.record.edit().upgrade = None;
        }
        UpgradeStep::Finish => {
            let message = format!("upgraded to PostgreSQL {}; in the rehearsal, {}", upgrade.major, upgrade.findings);
            shard.stored.upgraded = Some(message);
            return *shard.record.edit().upgrade = None;
        }
    }
    if upgrade.stage != before {
        upgrade.since = pass.now;
    }
    *shard.record.edit().upgrade = Some(upgrade);
}

fn begin_upgrade<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) {
    let is_admitted = shard.admission(TransferKind::Upgrade) == Admission::Granted;
    let is_possible = is_admitted && shard.known_leader().is_some() && !shard.spec.paused;
    let Some(Target { major, image }) = shard.target.clone().filter(|_| is_possible) else { return };
    let tablet = members::add_tablet(shard, pass, MAIN_POOL, PoolType::ReadOnly);
    let followers =
        (0..needed_followers(shard)).map(|_| members::add_tablet(shard, pass, MAIN_POOL, PoolType::ReadOnly)).collect();
    let (stage, since, findings) = (UpgradeStage::Copying, pass.now, String::new());
    *shard.record.edit().upgrade =
        Some(Box::new(Upgrade { tablet, followers, is_converted: false, major, image, stage, since, findings }));
}

/// The fewest followers with which commits wait for as many acknowledgements as they do now.
fn needed_followers(shard: &ShardState) -> u32 {
    let acks = shard.spec.tablets.candidates() / 2;
    if shard.spec.tablets.durability(shard.engine) == Durability::Sync { (2 * acks).saturating_sub(1) } else { 0 }
}

fn dismiss_replicas(shard: &mut ShardState, upgrade: &Upgrade) {
    for name in upgrade.replicas() {
        members::set_membership(shard, name, Membership::Leaving);
    }
}

/// A digest of the `retry` annotations of the Shard and its Cluster.
fn retry_annotation(shard: &ShardState, pass: &mut Pass) -> Option<String> {
    let cluster = shard.cluster().and_then(|cluster| pass.look_up(&cluster));
    let both = [Some(shard.subject), cluster].map(|object| object.and_then(|object| object.annotation(keys::RETRY)));
    both.iter().any(Option::is_some).then(|| digest(&both))
}

fn has_lost_node(shard: &ShardState, upgrade: &Upgrade) -> bool {
    upgrade.replicas().filter_map(|name| shard.tablet(name)).any(|tablet| tablet.lost_node().is_some())
}

fn conversion(shard: &ShardState, tablet: &str) -> Option<Result<String, String>> {
    let conversion = shard.tablet(tablet)?.status()?.conversion.as_ref()?;
    (conversion.term == shard.record.term).then(|| conversion.result.clone())
}

fn await_last_write(shard: &ShardState, pass: &mut Pass, upgrade: &Upgrade) -> UpgradeStep {
    let report = |name: &String| shard.tablet(name)?.report.as_ref().filter(|it| it.term == shard.record.term);
    let positions: Vec<Option<Position>> = upgrade.replicas().map(|name| report(name)?.position).collect();
    let incarnation = report(&upgrade.tablet).map(|it| it.incarnation.clone()).unwrap_or_default();
    let successors_position = positions.iter().copied().min().flatten();
    match cut_over::cut_over_state(
        shard,
        pass,
        &Fence { since: upgrade.since, preparation: PREPARATION, successors_position },
    ) {
        // The followers keep their own copies of the tables, so they must be at the very same position.
        CutOver::Complete if positions.iter().all(|it| *it == successors_position) => {
            UpgradeStep::Enter(UpgradeStage::Converting { incarnation })
        }
        CutOver::Waiting if shard.record.leader().is_some() || shard.silent_replica(upgrade).is_none() => {
            UpgradeStep::Wait
        }
        _ => UpgradeStep::Enter(UpgradeStage::CopyingAgain),
    }
}

fn await_conversion(shard: &ShardState, pass: &mut Pass, upgrade: &Upgrade, incarnation: &str) -> UpgradeStep {
    let has_stopped = |name: &&String| {
        let tablet = shard.tablet(name).filter(|it| it.pod.is_some_and(|pod| !pod.terminating()));
        let report = tablet.and_then(|it| it.report.as_ref());
        report.is_none_or(|report| **name == upgrade.tablet && report.incarnation != incarnation)
    };
    if let Some(name) = upgrade.replicas().find(has_stopped) {
        return UpgradeStep::Fail(format!("{name} stopped while the data was converted"));
    }
    let results: Vec<_> = upgrade.replicas().map(|name| conversion(shard, name)).collect();
    if let Some(why) = results.iter().flatten().find_map(|result| result.as_ref().err()) {
        return UpgradeStep::Fail(format!("the conversion failed: {why}"));
    }
    if results.iter().all(Option::is_some) {
        return UpgradeStep::Commit;
    }
    if let Some(tablet) = shard.silent_replica(upgrade) {
        let place = tablet.node_name().map(|node| format!(" on node {node}")).unwrap_or_default();
        return UpgradeStep::Fail(format!("{}{place} stopped answering while the data was converted", tablet.name));
    }
    let patience = shard.stored.rehearsal.unwrap_or_default().saturating_mul(3).saturating_add(CONVERSION_MARGIN);
    if pass.elapsed(upgrade.since, patience) {
        return UpgradeStep::Fail("the conversion took far longer than its rehearsal".into());
    }
    if conversion(shard, &upgrade.tablet).is_some() { UpgradeStep::ShareCatalog } else { UpgradeStep::Wait }
}

fn begin_from_converted_data(shard: &mut ShardState, identity: String, upgrade: &Upgrade) {
    let (members, acks) = (upgrade.followers.clone(), upgrade.followers.len().div_ceil(2));
    let followers = (acks > 0).then_some(Quorum { epoch: 1, leader: None, members, acks, sync: true });
    shard.record.begin(NewData::Converted { identity, tablet: upgrade.tablet.clone(), followers }, shard.now);
}

fn adopt_converted_data<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>, upgrade: &Upgrade) {
    let identity = format!("{}-{}", shard.subject.uid(), shard.record.serial);
    begin_from_converted_data(shard, identity, upgrade);
    for (name, member) in shard.record.edit().tablets {
        if upgrade.replicas().any(|replica| replica == name) {
            member.kind = PoolType::Replica;
        } else {
            member.membership = Membership::Leaving;
        }
    }
    shard.stored.version = Some(Version { major: Some(upgrade.major), image: upgrade.image.clone() });
    // The new version could open neither an ancestor's backups nor the volumes that a Restore has replaced.
    shard.stored.split_history = Default::default();
    restore::forget_replacement(shard);
    shard.tablets.clear();
    observation::observe_tablets(shard, pass);
    // These are positions in the old version's log. Given one, this pass would promote a leader under the old image.
    shard.tablets.iter_mut().filter_map(|tablet| tablet.report.as_mut()).for_each(|report| report.position = None);
}

fn has_recloned(shard: &ShardState) -> bool {
    let maintenance = shard.known_leader().and_then(|leader| leader.status()?.maintenance.as_ref());
    let mut desired = shard.tablets.iter().filter(|tablet| tablet.is_desired());
    // Even a failed `Analyze` counts: missing statistics are no reason to keep the old volumes.
    maintenance.is_some_and(|it| it.maintenance == digest(&MaintenanceTask::Analyze))
        && desired.all(|tablet| tablet.healthy)
}
