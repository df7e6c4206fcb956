//! The major upgrade state machine. Its states are [`Stage`].
//!
//! The converted volumes are adopted under a new identity. The old tablets take their own data for another shard's from
//! then on, and leave it alone.

mod version;

use std::time::Duration;

use api::{
    keys,
    names::MAIN_POOL,
    reason::{ConditionType, Reason},
    status::{Component, Condition, State},
    tablets::Durability,
};
use protocol::{
    digest,
    leadership::{Position, Quorum},
    member::{Member, Membership, PoolType},
    split::Duty,
    transfer::{Admission, TransferKind},
    upgrade::{Stage, Upgrade},
};

pub use self::version::{Target, Version, hold_image};
use crate::plan::shard::{
    Planner,
    leadership::NewData,
    tablets::Tablet,
    transfer::cut_over::{CutOver, Fence},
};

const NAME: &str = "upgrade";
/// The upgrade replicas may have much to replay.
const PREPARATION: Duration = Duration::from_secs(60);
/// The old version serves for this long between two attempts to stop it.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// Writes wait for a conversion that has gone silent for this long, beyond three times what the rehearsal took.
const CONVERSION_MARGIN: Duration = Duration::from_secs(60);

enum Step {
    Wait,
    Enter(Stage),
    /// With what the rehearsal has found.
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

impl Planner<'_, '_> {
    fn upgrade_step(&mut self, upgrade: &Upgrade) -> Step {
        let is_wanted = self.target.as_ref().is_some_and(|it| it.major == upgrade.major && it.image == upgrade.image);
        let is_healthy = |name: &String| self.tablet(name).is_some_and(|tablet| tablet.healthy);
        let (is_first_healthy, are_all_healthy) = (is_healthy(&upgrade.tablet), upgrade.replicas().all(is_healthy));
        match &upgrade.stage {
            Stage::Regrowing if self.has_regrown() => Step::Finish,
            Stage::Regrowing => {
                let is_lost =
                    |name: &String| self.tablet(name).is_none_or(|it| it.lost_node().is_some() || it.failure.is_some());
                let is_needed = self.record.is_bootstrapping() && is_lost(&upgrade.tablet);
                upgrade
                    .followers
                    .iter()
                    .position(|name| is_needed && !is_lost(name))
                    .map_or(Step::Wait, Step::StartFrom)
            }
            _ if !is_wanted => Step::CallOff,
            Stage::Failed { retry, .. } if *retry != self.retry_annotation() => Step::CallOff,
            // The next pass begins again with other tablets.
            Stage::Copying | Stage::Rehearsing | Stage::CopyingAgain if self.has_lost_node(upgrade) => Step::CallOff,
            Stage::Copying if is_first_healthy => Step::Enter(Stage::Rehearsing),
            Stage::Rehearsing => match self.conversion(&upgrade.tablet) {
                Some(Ok(findings)) => Step::EndRehearsal(findings),
                Some(Err(why)) => Step::Fail(format!("the rehearsal failed: {why}")),
                None => Step::Wait,
            },
            Stage::CopyingAgain
                if are_all_healthy && self.may_cut_over() && self.pass.elapsed(upgrade.since, RETRY_AFTER) =>
            {
                Step::Enter(Stage::Stopping)
            }
            Stage::Stopping => self.await_last_write(upgrade),
            Stage::Converting { incarnation } => self.await_conversion(upgrade, incarnation),
            Stage::Copying | Stage::CopyingAgain | Stage::Failed { .. } => Step::Wait,
        }
    }

    pub fn advance_upgrade(&mut self) {
        let Some(mut upgrade) = self.record.upgrade.clone() else { return self.begin_upgrade() };
        let before = upgrade.stage.clone();
        match self.upgrade_step(&upgrade) {
            Step::Wait => {}
            Step::Enter(stage) => upgrade.stage = stage,
            Step::EndRehearsal(findings) => {
                self.stored.rehearsal = Some(self.pass.now.duration_since(upgrade.since).unsigned_abs());
                (upgrade.findings, upgrade.stage) = (findings, Stage::CopyingAgain);
            }
            Step::ShareCatalog => upgrade.is_converted = true,
            Step::Commit => {
                self.adopt_converted_data(&upgrade);
                upgrade.stage = Stage::Regrowing;
            }
            Step::StartFrom(index) => {
                std::mem::swap(&mut upgrade.tablet, &mut upgrade.followers[index]);
                self.begin_from_converted_data(self.record.identity.clone(), &upgrade);
            }
            Step::Fail(why) => {
                self.dismiss_replicas(&upgrade);
                upgrade.stage = Stage::Failed { why, retry: self.retry_annotation() };
            }
            Step::CallOff => {
                self.dismiss_replicas(&upgrade);
                return *self.record.edit().upgrade = None;
            }
            Step::Finish => {
                let message =
                    format!("upgraded to PostgreSQL {}; in the rehearsal, {}", upgrade.major, upgrade.findings);
                self.stored.upgraded = Some(message);
                return *self.record.edit().upgrade = None;
            }
        }
        if upgrade.stage != before {
            upgrade.since = self.pass.now;
        }
        *self.record.edit().upgrade = Some(upgrade);
    }

    fn begin_upgrade(&mut self) {
        let is_admitted = self.admission(TransferKind::Upgrade) == Admission::Granted;
        let is_possible = is_admitted && self.known_leader().is_some() && !self.spec.paused;
        let Some(Target { major, image }) = self.target.clone().filter(|_| is_possible) else { return };
        let tablet = self.add_tablet(MAIN_POOL, PoolType::ReadOnly);
        let followers = (0..self.needed_followers()).map(|_| self.add_tablet(MAIN_POOL, PoolType::ReadOnly)).collect();
        let (stage, since, findings) = (Stage::Copying, self.pass.now, String::new());
        *self.record.edit().upgrade =
            Some(Box::new(Upgrade { tablet, followers, is_converted: false, major, image, stage, since, findings }));
    }

    /// The fewest followers with which commits wait for as many as they do now.
    fn needed_followers(&self) -> u32 {
        let acks = self.spec.tablets.candidates() / 2;
        if self.spec.tablets.durability(self.engine) == Durability::Sync { (2 * acks).saturating_sub(1) } else { 0 }
    }

    fn dismiss_replicas(&mut self, upgrade: &Upgrade) {
        for name in upgrade.replicas() {
            self.set_membership(name, Membership::Leaving);
        }
    }

    /// The Shard's own, or its Cluster's.
    fn retry_annotation(&mut self) -> Option<String> {
        let cluster = self.cluster().and_then(|cluster| self.pass.look_up(&cluster));
        let both = [Some(self.subject), cluster].map(|object| object.and_then(|object| object.annotation(keys::RETRY)));
        both.iter().any(Option::is_some).then(|| digest(&both))
    }

    fn has_lost_node(&self, upgrade: &Upgrade) -> bool {
        upgrade.replicas().filter_map(|name| self.tablet(name)).any(|tablet| tablet.lost_node().is_some())
    }

    /// An upgrade replica that the old tablets miss. They notice within the failover delay what Kubernetes takes most of a
    /// minute to.
    fn silent_replica(&self, upgrade: &Upgrade) -> Option<&Tablet<'_>> {
        let old = || self.reports().filter(|(tablet, _)| !tablet.member.is_understudy()).map(|(_, report)| report);
        upgrade.replicas().filter_map(|name| self.tablet(name)).find(|replica| {
            let missing =
                old().filter(|it| it.term == self.record.term && it.unreachable.contains(&replica.name)).count();
            replica.lost_node().is_some() || (missing > 0 && 2 * missing >= old().count())
        })
    }

    fn conversion(&self, tablet: &str) -> Option<Result<String, String>> {
        let conversion = self.tablet(tablet)?.vitals()?.conversion.as_ref()?;
        (conversion.term == self.record.term).then(|| conversion.result.clone())
    }

    fn await_last_write(&mut self, upgrade: &Upgrade) -> Step {
        let report = |name: &String| self.tablet(name)?.report.as_ref().filter(|it| it.term == self.record.term);
        let positions: Vec<Option<Position>> = upgrade.replicas().map(|name| report(name)?.position).collect();
        let incarnation = report(&upgrade.tablet).map(|it| it.incarnation.clone()).unwrap_or_default();
        let successors_position = positions.iter().copied().min().flatten();
        match self.cut_over_state(&Fence { since: upgrade.since, preparation: PREPARATION, successors_position }) {
            // The followers keep their own copies of the tables, so they must be at the very same position.
            CutOver::Complete if positions.iter().all(|it| *it == successors_position) => {
                Step::Enter(Stage::Converting { incarnation })
            }
            CutOver::Waiting if self.record.leader().is_some() || self.silent_replica(upgrade).is_none() => Step::Wait,
            _ => Step::Enter(Stage::CopyingAgain),
        }
    }

    fn await_conversion(&mut self, upgrade: &Upgrade, incarnation: &str) -> Step {
        let has_stopped = |name: &&String| {
            let tablet = self.tablet(name).filter(|it| it.pod.is_some_and(|pod| !pod.terminating()));
            let report = tablet.and_then(|it| it.report.as_ref());
            report.is_none_or(|report| **name == upgrade.tablet && report.incarnation != incarnation)
        };
        if let Some(name) = upgrade.replicas().find(has_stopped) {
            return Step::Fail(format!("{name} stopped while the data was converted"));
        }
        let results: Vec<_> = upgrade.replicas().map(|name| self.conversion(name)).collect();
        if let Some(why) = results.iter().flatten().find_map(|result| result.as_ref().err()) {
            return Step::Fail(format!("the conversion failed: {why}"));
        }
        if results.iter().all(Option::is_some) {
            return Step::Commit;
        }
        if let Some(tablet) = self.silent_replica(upgrade) {
            let place = tablet.node_name().map(|node| format!(" on node {node}")).unwrap_or_default();
            return Step::Fail(format!("{}{place} stopped answering while the data was converted", tablet.name));
        }
        let patience = self.stored.rehearsal.unwrap_or_default().saturating_mul(3).saturating_add(CONVERSION_MARGIN);
        if self.pass.elapsed(upgrade.since, patience) {
            return Step::Fail("the conversion took far longer than its rehearsal".into());
        }
        if self.conversion(&upgrade.tablet).is_some() { Step::ShareCatalog } else { Step::Wait }
    }

    fn begin_from_converted_data(&mut self, identity: String, upgrade: &Upgrade) {
        let (members, acks) = (upgrade.followers.clone(), upgrade.followers.len().div_ceil(2));
        let followers = (acks > 0).then_some(Quorum { epoch: 1, leader: None, members, acks, sync: true });
        self.record.begin(NewData::Converted { identity, tablet: upgrade.tablet.clone(), followers }, self.pass.now);
    }

    fn adopt_converted_data(&mut self, upgrade: &Upgrade) {
        let identity = format!("{}-{}", self.subject.uid(), self.record.serial);
        self.begin_from_converted_data(identity, upgrade);
        for (name, member) in self.record.edit().tablets {
            if upgrade.replicas().any(|replica| replica == name) {
                member.kind = PoolType::Replica;
            } else {
                member.standing = Membership::Leaving;
            }
        }
        self.stored.version = Some(Version { major: Some(upgrade.major), image: upgrade.image.clone() });
        // The new version could open neither an ancestor's backups nor the volumes that a Restore has replaced.
        self.stored.heritage = Default::default();
        self.forget_replacement();
        self.tablets.clear();
        self.observe_tablets();
        // These are positions in the old version's log. On one of them, this pass would name a leader under the old image.
        self.tablets.iter_mut().filter_map(|tablet| tablet.report.as_mut()).for_each(|report| report.position = None);
    }

    fn has_regrown(&self) -> bool {
        let duty = self.known_leader().and_then(|leader| leader.vitals()?.duty.as_ref());
        let mut desired = self.tablets.iter().filter(|tablet| tablet.is_desired());
        // Statistics that could not be made are no reason to keep the old volumes waiting.
        duty.is_some_and(|it| it.duty == digest(&Duty::Analyze)) && desired.all(|tablet| tablet.healthy)
    }

    /// Whether the old tablets' volumes have to stay, whatever `whenRetired` says.
    pub fn is_regrowing(&self) -> bool {
        self.record.upgrade_stage() == Some(&Stage::Regrowing)
    }

    /// The old version's tablets, which the new version's are to be spread without regard to.
    pub fn superseded_tablets(&self, new: &Tablet) -> Vec<String> {
        // The first replica is kept apart from them, since its rehearsal would slow a tablet on the same node.
        let is_follower = self.record.upgrade.as_ref().is_some_and(|upgrade| upgrade.followers.contains(&new.name));
        let is_old = |member: &Member| {
            if self.is_regrowing() { !member.belongs() } else { is_follower && !member.is_understudy() }
        };
        self.record.tablets.iter().filter(|(_, member)| is_old(member)).map(|(name, _)| name.clone()).collect()
    }

    /// The image of the understudy, whose pod has the shard's other image beside it.
    pub fn image_of_understudy(&self, tablet: &Tablet) -> Option<&str> {
        let upgrade = self.record.upgrade.as_ref().filter(|_| tablet.member.is_understudy())?;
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
                format!("PostgreSQL {} waits for a leader that is free", self.target.as_ref()?.major),
            ),
            Some(Upgrade { tablet, major, stage, findings, .. }) => {
                let replicas = || self.tablets.iter().filter(|it| it.member.is_understudy() && it.member.belongs());
                let activity = replicas().find_map(|it| it.report.as_ref()?.activity.as_ref());
                let progress = activity.map(|activity| format!(" ({activity})")).unwrap_or_default();
                let failure = |it: &Tablet| Some(it.failure.as_ref().filter(|_| it.delay.is_none())?.about(&it.name));
                match (stage, replicas().find_map(failure)) {
                    (Stage::Failed { why, .. }, _) => {
                        let message = format!("the old version serves on, since {why}");
                        Component::of(NAME, State::Failed, Reason::UpgradeFailed, message)
                    }
                    (_, Some(failure)) => Component::explained(NAME, State::Failed, failure),
                    (Stage::Copying, _) => {
                        pending(Reason::Copying, format!("{tablet} takes a copy to rehearse on{progress}"))
                    }
                    (Stage::Rehearsing, _) => {
                        pending(Reason::Rehearsing, format!("{tablet} converts its copy to PostgreSQL {major}"))
                    }
                    (Stage::CopyingAgain, _) => pending(
                        Reason::Copying,
                        format!("in the rehearsal, {findings}; {tablet} takes a fresh copy{progress}"),
                    ),
                    (Stage::Stopping | Stage::Converting { .. }, _) => pending(
                        Reason::Upgrading,
                        format!("writes pause while {tablet} converts the data; in the rehearsal, {findings}"),
                    ),
                    (Stage::Regrowing, _) => pending(
                        Reason::Upgrading,
                        format!("PostgreSQL {major} serves, gathers statistics, and is cloned by further tablets"),
                    ),
                }
            }
        };
        Some(Component { needs_update: true, healthy: true, ..component })
    }
}
