//! How the engine and its volume are doing: busy or hung, filling or full, and whether writes go through.

use std::time::Duration;

use protocol::{
    AgentStatus, Capability, Cause, ConfigCheck, Problem, ReplicationInfo, ShardRecord, Standby, Trim, Verdict, bytes,
    digest,
};

use super::{Action, AgentState};

/// A volume that has taken no write for this long hangs.
const VOLUME_HUNG: Duration = Duration::from_secs(15);
/// An engine that works for this long without answering is assumed to be in an endless loop.
pub const LONGEST_BUSY: Duration = Duration::from_secs(600);
/// A leader that is busy for less than this only delays clients, and is not reported.
const BUSY_REPORTED: Duration = Duration::from_secs(10);
/// Every new leader refuses writes for a moment, until a follower has found it.
const REFUSAL_REPORTED: Duration = Duration::from_secs(3);
/// Each report is a write to the API server.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// How often settings that failed their check are checked again, since the cause may have been transient.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);
const MIB: u64 = 1 << 20;

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    pub capacity: u64,
    pub free: u64,
}

impl Space {
    fn is_outgrown(self) -> bool {
        self.free < self.capacity / 5
    }

    pub fn is_filling(self) -> bool {
        self.free < self.capacity / 100 * 15
    }

    /// The room below which an engine that would crash on a full volume should stop taking writes.
    pub fn reserve(self) -> u64 {
        (self.capacity / 8).min(64 * MIB)
    }

    /// Too full for one more segment of a log.
    pub fn is_full(self) -> bool {
        self.free < (self.capacity / 10).min(20 * MIB)
    }

    pub fn full(self) -> Problem {
        Cause::DiskFull.because(format!("the disk of {} is full; raise storage.size", bytes(self.capacity)))
    }
}

/// What a driver needs to know of the shard around it.
#[derive(Clone, Debug, Default)]
pub struct DriverInputs {
    /// Whether a commit may wait for this tablet.
    pub acknowledges: bool,
    pub may_lead: bool,
    /// Whether no other tablet may lead.
    pub alone: bool,
    /// The other tablets, and those of the shard's children.
    pub peers: Vec<String>,
    /// The leader and its replication info as last heard, if another tablet leads.
    pub leader: Option<(String, Option<ReplicationInfo>)>,
    pub space: Option<Space>,
    /// While the log is archived: the position from which the store may lack it, or 0 if that is unknown.
    pub unarchived_from: Option<u64>,
    /// The locale that the spec chooses for the first data.
    pub locale: Option<String>,
    /// The record's name for the data set.
    pub identity: String,
    /// Whether this is a split's child that still follows its parent, and so must admit no clients.
    pub follows_parent: bool,
    pub trim: Option<Trim>,
    /// Whether a router may prepare transactions here.
    pub prepares: bool,
    pub standby: Option<Standby>,
    /// Whether the image is of a later major version than the data, which this tablet is to convert.
    pub is_upgrade_replica: bool,
    /// Whether writes have stopped for an upgrade or a split. A conversion is then no rehearsal.
    pub is_cutting_over: bool,
    /// The address of the tablet that leads, or led last.
    pub last_leader: Option<String>,
    /// Whether the data is a copy of what another server or shard serves, which must not act on the outside.
    pub is_copy: bool,
}

/// The result of [`Driver::health_check`](crate::driver::Driver::health_check).
#[derive(Clone, Debug, Default)]
pub struct HealthCheck {
    pub status: AgentStatus,
    pub replication_info: ReplicationInfo,
    /// Slow work that the engine does by itself, with its progress.
    pub activity: Option<String>,
    /// Whether somebody has changed or removed an account.
    pub accounts_drifted: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Health {
    /// The pod's grace period.
    grace_period: Option<Duration>,
    health_check: HealthCheck,
    refusing_since: Option<Duration>,
    space: Option<Space>,
    /// How long the volume has shown no sign of taking writes.
    volume_silence: Duration,
    /// When the end of the engine's durable log last moved.
    pub flushed_at: Duration,
    /// When the silent engine was last seen to work.
    pub busy_at: Option<Duration>,
    /// When the present action began.
    pub acting_since: Duration,
    /// How far the present action or the engine's own activity has got, and when that was noted.
    pub progress: Option<(String, Duration)>,
    /// Whether the data was copied from another shard, and still lists that shard's members.
    pub copied: bool,
    major: Option<u32>,
    /// The result of the last config check, and when it finished.
    verdict: Option<(Verdict, Duration)>,
}

impl AgentState {
    pub fn note_pod(&mut self, grace_period: Duration, copied: bool) {
        (self.health.grace_period, self.health.copied) = (Some(grace_period), copied);
    }

    /// The time, from the request to shut down, in which a leader may write out its buffers while it still serves.
    pub(super) fn time_to_prepare(&self) -> Duration {
        self.health.grace_period.unwrap_or_default() / 2
    }

    /// Whether a pod that is shutting down needs the rest of its grace period to hand over.
    pub(super) fn is_short_of_grace(&self, now: Duration) -> bool {
        self.terminating.zip(self.health.grace_period).is_some_and(|(since, grace)| now >= since + grace * 2 / 3)
    }

    pub fn on_volume(&mut self, space: Option<Space>, silence: Duration) {
        (self.health.space, self.health.volume_silence) = (space, silence);
    }

    pub fn on_version(&mut self, major: Option<u32>) {
        self.health.major = major;
    }

    pub fn on_busy(&mut self, now: Duration) {
        self.health.busy_at = Some(now);
    }

    pub fn on_progress(&mut self, progress: Option<String>, now: Duration) {
        let recent = self.health.progress.as_ref().is_some_and(|(_, at)| now < *at + PROGRESS_INTERVAL);
        if progress.is_none() || !recent {
            self.health.progress = progress.map(|progress| (progress, now));
        }
    }

    pub fn on_health_check(&mut self, health_check: HealthCheck, now: Duration) {
        self.health.refusing_since = health_check.status.refusal.as_ref().and(self.health.refusing_since.or(Some(now)));
        self.on_progress(health_check.activity.clone(), now);
        self.health.health_check = health_check;
    }

    /// The status from the engine's last run does not hold for the next. The replication info does, and is kept.
    pub(super) fn forget_health_check(&mut self) {
        (self.health.health_check.status, self.health.refusing_since) = (AgentStatus::default(), None);
    }

    /// The settings that the operator wants checked, unless they have been.
    pub fn open_config_check(&self, now: Duration) -> Option<ConfigCheck> {
        let config_check = self.record.as_ref()?.config_check.as_ref().filter(|it| it.tablet == self.me.name)?;
        let stands = |(verdict, at): &(Verdict, Duration)| {
            verdict.config_check == digest(config_check) && (verdict.error.is_none() || now < *at + RECHECK_INTERVAL)
        };
        (!self.health.verdict.as_ref().is_some_and(stands)).then(|| config_check.clone())
    }

    pub fn on_verdict(&mut self, config_check: &ConfigCheck, error: Option<String>, now: Duration) {
        self.health.verdict = Some((Verdict { config_check: digest(config_check), error }, now));
    }

    pub fn driver_inputs(&self) -> DriverInputs {
        let Some(record) = &self.record else { return DriverInputs::default() };
        let parent = record.parent.as_ref().and_then(|parent| parent.leader.as_ref());
        let others = || record.tablets.iter().filter(|(name, _)| **name != self.me.name && Some(*name) != parent);
        let leader = record.leader().filter(|leader| *leader != self.me.name);
        DriverInputs {
            acknowledges: self.acknowledges(),
            may_lead: record.tablets.get(&self.me.name).is_some_and(|member| member.may_lead()),
            alone: others().all(|(_, member)| !member.may_lead()),
            peers: others().map(|(name, _)| name).chain(record.targets().map(|(name, _)| name)).cloned().collect(),
            leader: leader
                .and_then(|leader| Some((leader.into(), self.probes.get(leader)?.answer.replication_info.clone()))),
            space: self.health.space,
            unarchived_from: record.backups.destination().map(|_| self.archived().unwrap_or(0)),
            locale: record.locale.clone(),
            prepares: record.prepares,
            identity: record.identity.clone(),
            follows_parent: record.parent.is_some(),
            trim: record.trim.as_deref().cloned(),
            standby: record.standby,
            is_upgrade_replica: self.own_upgrade(record).is_some(),
            is_cutting_over: record.is_cutting_over(),
            last_leader: record.last_leader().and_then(|name| record.tablets.get(name)?.address.clone()),
            is_copy: record.standby.is_some()
                || record.parent.is_some()
                || self.own_upgrade(record).is_some()
                || record.backups.origin.as_ref().is_some_and(|origin| origin.verifies),
        }
    }

    pub(super) fn replication_info(&self, now: Duration) -> Option<ReplicationInfo> {
        let (archived, followers) = (self.backups.archived, self.followers_to_copy(now).unwrap_or_default());
        Some(ReplicationInfo { archived, followers, ..self.health.health_check.replication_info.clone() })
    }

    fn followers_to_copy(&self, now: Duration) -> Option<Vec<String>> {
        let record = self.record.as_ref().filter(|_| self.is_writable())?;
        let address = |(name, member): (&String, &protocol::Member)| {
            let answer = self.fresh_answer(name, now).filter(|_| member.may_lead())?;
            let is_fit = answer.in_sync && answer.history == record.term && !answer.unready && !answer.terminating;
            member.address.clone().filter(|_| is_fit)
        };
        Some(record.tablets.iter().filter_map(address).collect())
    }

    /// A saturated disk can starve the agent's small write, but the engine's log still grows on it.
    pub fn is_volume_hung(&self, now: Duration) -> bool {
        let log_grows = self.me.durable && now < self.health.flushed_at + VOLUME_HUNG;
        self.health.volume_silence >= VOLUME_HUNG && !log_grows
    }

    /// Whether the engine is silent because it is at work.
    pub(super) fn is_busy(&self) -> bool {
        self.silence.zip(self.health.busy_at).is_some_and(|((since, _), busy_at)| busy_at >= since)
    }

    pub(super) fn fault(&self, now: Duration) -> Option<Problem> {
        if self.is_volume_hung(now) {
            return Some(Cause::DiskHung.because("its disk has stopped taking writes; check the volume and its node"));
        }
        if self.health.copied {
            return Some(Cause::CopiedData.because("its data lists the members of the shard that it was copied from"));
        }
        self.health.space.filter(|space| space.is_full()).map(Space::full)
    }

    fn refusal(&self, record: &ShardRecord, now: Duration) -> Option<Problem> {
        if !self.is_leading() {
            let leaderless = self.is_consensus() && self.is_ready() && now >= self.watch.flowing + BUSY_REPORTED;
            let is_silent = record.leader().is_none_or(|leader| self.fresh_answer(leader, now).is_none());
            return (leaderless && is_silent).then(|| Cause::NoQuorum.because("the engine has no leader"));
        }
        if let Some(fault) = self.fault(now) {
            return Some(fault);
        }
        if self.silence.is_some_and(|(since, _)| now >= since + BUSY_REPORTED) {
            return Some(
                Cause::Busy.because("the engine is busy and answers nobody; look for a slow command or script"),
            );
        }
        let is_slow = |action: &&Action| **action != Action::Prepare && now >= self.health.acting_since + BUSY_REPORTED;
        if let Some(action) = self.doing.as_ref().filter(is_slow) {
            return Some(Cause::Busy.because(format!("it is still {}", action.describe())));
        }
        let lasting = self.health.refusing_since.is_some_and(|since| now >= since + REFUSAL_REPORTED);
        if lasting { self.health.health_check.status.refusal.clone() } else { None }
    }

    pub(super) fn status(&self, record: &ShardRecord, now: Duration) -> AgentStatus {
        let found = self.health.health_check.status.clone();
        let filling = self.health.space.filter(|space| space.is_filling()).map(|space| {
            let capacity = bytes(space.capacity);
            Cause::DiskFilling.because(format!("its disk of {capacity} is over 85% full; raise storage.size"))
        });
        AgentStatus {
            capabilities: Capability::all(),
            cut: self.poolers.cut.filter(|_| !self.is_writable()),
            outgrown: self.health.space.filter(|space| space.is_outgrown()).map(|space| space.capacity),
            major: self.health.major,
            conversion: self.conversion().map(Box::new),
            maintenance: self.maintenance_report(record).map(Box::new),
            backups: Box::new(self.backup_report(record)),
            refusal: self.refusal(record, now),
            fault: self.fault(now),
            warnings: filling.into_iter().chain(found.warnings).collect(),
            verdict: record.config_check.as_ref().and(self.health.verdict.as_ref()).map(|(verdict, _)| verdict.clone()),
            ..found
        }
    }

    /// Slow work under way, with how far it has got.
    pub(super) fn activity(&self, now: Duration) -> Option<String> {
        let progress = self.health.progress.as_ref().map(|(progress, _)| progress);
        match (&self.doing, progress) {
            (Some(action), Some(progress)) => Some(format!("{}: {progress}", action.describe())),
            (Some(action), None) if action.is_slow() => Some(action.describe().into()),
            (None, Some(progress)) => Some(progress.clone()),
            _ => self.catching_up(now).map(|percent| format!("catching up with the leader: {percent}%")),
        }
    }
}
