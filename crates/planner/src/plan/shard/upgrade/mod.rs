//! The major upgrade state machine. Its states are [`Stage`].
//!
//! The understudy's converted volume is adopted, under a new identity. The old tablets take their own data for another
//! shard's from then on, and leave it alone.

mod version;

use std::time::Duration;

use api::{
    keys,
    names::MAIN_POOL,
    reason::{ConditionType, Reason},
    status::{Component, Condition, State},
};
use protocol::{
    digest,
    leadership::{Leadership, TermHistory},
    member::{Membership, PoolType},
    record::Source,
    split::Duty,
    upgrade::{Stage, Upgrade},
};

pub use self::version::{Target, Version, hold_image};
use super::{Planner, tablets::Tablet};

const NAME: &str = "upgrade";
/// How long the leader may take to write out its buffers, and then the understudy to answer the fence.
const STOPPING: Duration = Duration::from_secs(60);
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);
/// The old version serves for this long between two attempts to stop it.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// Writes wait for a conversion that has gone silent for this long, beyond three times what the rehearsal took.
const CONVERSION_MARGIN: Duration = Duration::from_secs(60);

impl Planner<'_, '_> {
    pub(super) fn advance_upgrade(&mut self) {
        let Some(mut upgrade) = self.record.upgrade.clone() else { return self.begin_upgrade() };
        let is_wanted = self.target.as_ref().is_some_and(|it| it.major == upgrade.major && it.image == upgrade.image);
        let next = match &upgrade.stage {
            Stage::Regrowing if self.has_regrown() => return self.finish_upgrade(&upgrade),
            Stage::Regrowing => None,
            _ if !is_wanted => return self.call_upgrade_off(&upgrade),
            Stage::Failed { retry, .. } if *retry != self.retry_annotation() => return self.call_upgrade_off(&upgrade),
            Stage::Failed { .. } => None,
            // The next pass begins again with another tablet.
            Stage::Copying | Stage::Rehearsing | Stage::CopyingAgain if self.has_lost_node(&upgrade) => {
                return self.call_upgrade_off(&upgrade);
            }
            Stage::Copying => self.is_following(&upgrade).then_some(Stage::Rehearsing),
            Stage::Rehearsing => match self.conversion(&upgrade) {
                Some(Ok(findings)) => {
                    upgrade.findings = findings;
                    self.stored.rehearsal = Some(self.pass.now.duration_since(upgrade.since).unsigned_abs());
                    Some(Stage::CopyingAgain)
                }
                Some(Err(why)) => Some(self.upgrade_failure(format!("the rehearsal failed: {why}"))),
                None => None,
            },
            Stage::CopyingAgain => {
                let is_free = self.record.turn.is_none() && !self.spec.paused;
                let is_due = self.is_following(&upgrade) && is_free && self.pass.elapsed(upgrade.since, RETRY_AFTER);
                is_due.then_some(Stage::Stopping)
            }
            Stage::Stopping => self.await_last_write(&upgrade),
            Stage::Converting { incarnation } => self.await_conversion(&upgrade, incarnation),
        };
        if let Some(stage) = next {
            self.enter_stage(upgrade, stage);
        }
    }

    fn begin_upgrade(&mut self) {
        let is_possible = self.known_leader().is_some() && self.record.trim.is_none() && !self.spec.paused;
        let Some(Target { major, image }) = self.target.clone().filter(|_| is_possible) else { return };
        let tablet = self.add_tablet(MAIN_POOL, PoolType::ReadOnly);
        let (stage, since) = (Stage::Copying, self.pass.now);
        self.record.upgrade = Some(Box::new(Upgrade { tablet, major, image, stage, since, findings: String::new() }));
    }

    fn enter_stage(&mut self, mut upgrade: Box<Upgrade>, stage: Stage) {
        if upgrade.stage == Stage::Stopping {
            self.record.hand_over_to = None;
        }
        match stage {
            Stage::Stopping => {
                self.record.roll_call += 1;
                self.record.hand_over_to = Some(upgrade.tablet.clone());
            }
            Stage::Regrowing => self.adopt_understudy(&upgrade),
            Stage::Failed { .. } => self.set_membership(&upgrade.tablet, Membership::Leaving),
            Stage::Copying | Stage::Rehearsing | Stage::CopyingAgain | Stage::Converting { .. } => {}
        }
        (upgrade.stage, upgrade.since) = (stage, self.pass.now);
        self.record.upgrade = Some(upgrade);
    }

    fn call_upgrade_off(&mut self, upgrade: &Upgrade) {
        if upgrade.stage == Stage::Stopping {
            self.record.hand_over_to = None;
        }
        self.set_membership(&upgrade.tablet, Membership::Leaving);
        self.record.upgrade = None;
    }

    /// The Shard's own, or its Cluster's.
    fn retry_annotation(&mut self) -> Option<String> {
        let cluster = self.cluster().and_then(|cluster| self.pass.look_up(&cluster));
        let both = [Some(self.subject), cluster].map(|object| object.and_then(|object| object.annotation(keys::RETRY)));
        both.iter().any(Option::is_some).then(|| digest(&both))
    }

    fn upgrade_failure(&mut self, why: String) -> Stage {
        Stage::Failed { why, retry: self.retry_annotation() }
    }

    fn is_following(&self, upgrade: &Upgrade) -> bool {
        self.tablet(&upgrade.tablet).is_some_and(|tablet| tablet.healthy)
    }

    fn has_lost_node(&self, upgrade: &Upgrade) -> bool {
        self.tablet(&upgrade.tablet).and_then(|tablet| tablet.node).is_some_and(|node| !node.is_ready)
    }

    /// The other tablets notice within the failover delay what Kubernetes takes most of a minute to.
    fn is_silent(&self, upgrade: &Upgrade) -> bool {
        let others = self.reports().filter(|(tablet, _)| tablet.name != upgrade.tablet);
        let (missing, rest): (Vec<_>, Vec<_>) = others
            .partition(|(_, report)| report.term == self.record.term && report.unreachable.contains(&upgrade.tablet));
        self.has_lost_node(upgrade) || (!missing.is_empty() && missing.len() >= rest.len())
    }

    fn conversion(&self, upgrade: &Upgrade) -> Option<Result<String, String>> {
        let conversion = self.tablet(&upgrade.tablet)?.vitals()?.conversion.as_ref()?;
        (conversion.term == self.record.term).then(|| conversion.result.clone())
    }

    fn await_last_write(&mut self, upgrade: &Upgrade) -> Option<Stage> {
        let (previous, stopped) = match self.record.leadership.clone() {
            Leadership::Led { .. }
                if self.record.hand_over_to.is_some() && !self.pass.elapsed(upgrade.since, STOPPING) =>
            {
                return None;
            }
            Leadership::Electing { previous, planned: Some(stopped), .. } => (previous, stopped),
            // The leader is too slow, or has failed.
            _ => return Some(Stage::CopyingAgain),
        };
        let report =
            self.tablet(&upgrade.tablet).and_then(|it| it.report.clone()).filter(|it| it.term == self.record.term);
        let answer = report.and_then(|report| Some((report.position?, report.incarnation)));
        match self.last_write(previous.as_deref()).zip(answer) {
            Some((last, (position, incarnation))) if position >= last => Some(Stage::Converting { incarnation }),
            Some(_) => Some(Stage::CopyingAgain),
            None => {
                (self.is_silent(upgrade) || self.pass.elapsed(stopped, ANSWER_PATIENCE)).then_some(Stage::CopyingAgain)
            }
        }
    }

    fn await_conversion(&mut self, upgrade: &Upgrade, incarnation: &str) -> Option<Stage> {
        let understudy = self.tablet(&upgrade.tablet).filter(|it| it.pod.is_some_and(|pod| !pod.terminating()));
        let is_at_it = understudy.and_then(|it| it.report.as_ref()).is_some_and(|it| it.incarnation == incarnation);
        let place = understudy.and_then(Tablet::node_name).map(|node| format!(" on node {node}")).unwrap_or_default();
        let patience = self.stored.rehearsal.unwrap_or_default().saturating_mul(3).saturating_add(CONVERSION_MARGIN);
        let why = match self.conversion(upgrade) {
            _ if !is_at_it => format!("{} stopped while it converted the data", upgrade.tablet),
            Some(Ok(_)) => return Some(Stage::Regrowing),
            Some(Err(why)) => format!("the conversion failed: {why}"),
            None if self.is_silent(upgrade) => {
                format!("{}{place} stopped answering while it converted the data", upgrade.tablet)
            }
            None if self.pass.elapsed(upgrade.since, patience) => {
                "the conversion took far longer than its rehearsal".into()
            }
            None => return None,
        };
        Some(self.upgrade_failure(why))
    }

    fn adopt_understudy(&mut self, upgrade: &Upgrade) {
        let record = &mut self.record;
        record.first_identity.get_or_insert_with(|| record.identity.clone());
        record.identity = format!("{}-{}", self.subject.uid(), record.serial);
        record.source = Some(Source { tablet: upgrade.tablet.clone(), serial: record.serial + 1 });
        (record.leadership, record.lineage, record.quorums) =
            (Leadership::default(), TermHistory::default(), Vec::new());
        for (name, member) in &mut record.tablets {
            if *name == upgrade.tablet {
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

    fn finish_upgrade(&mut self, upgrade: &Upgrade) {
        self.stored.upgraded =
            Some(format!("upgraded to PostgreSQL {}; in the rehearsal, {}", upgrade.major, upgrade.findings));
        self.record.upgrade = None;
    }

    /// Whether the old tablets' volumes have to stay, whatever `whenRetired` says.
    pub(super) fn is_regrowing(&self) -> bool {
        self.record.upgrade_stage() == Some(&Stage::Regrowing)
    }

    /// The old version's tablets, once they are about to be removed.
    pub(super) fn superseded_tablets(&self) -> Vec<String> {
        let leaving = self.record.tablets.iter().filter(|(_, member)| self.is_regrowing() && !member.belongs());
        leaving.map(|(name, _)| name.clone()).collect()
    }

    /// The image of the understudy, whose pod has the shard's other image beside it.
    pub(super) fn image_of_understudy(&self, tablet: &Tablet) -> Option<&str> {
        let upgrade = self.record.upgrade.as_ref().filter(|_| tablet.member.is_understudy())?;
        Some(&upgrade.image)
    }

    pub(super) fn upgraded(&self) -> Option<Condition> {
        Some(Condition::of(ConditionType::Upgraded, true, Reason::Upgraded, self.stored.upgraded.as_ref()?))
    }

    pub(super) fn upgrade_component(&self) -> Option<Component> {
        let pending = |reason, message: String| Component::of(NAME, State::Updating, reason, message);
        let component = match self.record.upgrade.as_deref() {
            None => pending(
                Reason::Queued,
                format!("PostgreSQL {} waits for a leader that is free", self.target.as_ref()?.major),
            ),
            Some(Upgrade { tablet, major, stage, findings, .. }) => {
                let understudy = self.tablet(tablet).filter(|it| it.member.is_understudy() && it.member.belongs());
                let activity = understudy.and_then(|it| it.report.as_ref()?.activity.as_ref());
                let progress = activity.map(|activity| format!(" ({activity})")).unwrap_or_default();
                match (stage, understudy.and_then(|it| it.failure.as_ref().filter(|_| it.delay.is_none()))) {
                    (Stage::Failed { why, .. }, _) => {
                        let message = format!("the old version serves on, since {why}");
                        Component::of(NAME, State::Failed, Reason::UpgradeFailed, message)
                    }
                    (_, Some(failure)) => Component::explained(NAME, State::Failed, failure.about(tablet)),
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
                        format!("PostgreSQL {major} serves, gathers statistics, and is cloned by new tablets"),
                    ),
                }
            }
        };
        Some(Component { needs_update: true, healthy: true, ..component })
    }
}
