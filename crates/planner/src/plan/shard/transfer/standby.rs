//! The standby state machine: a shard follows an external server, read-only, until `importFrom.cutOver`.

use api::import::Method;
use api::{Component, Explanation, Reason, State, keys};
use protocol::{Lag, ReplicationStatus, Standby, bytes};

use crate::plan::shard::ShardState;
use crate::plan::shard::leadership::{NAME, NewData};
use crate::plan::shard::tablets::Tablet;

enum StandbyState {
    /// `importFrom` was taken away, and the copy may lack writes.
    Abandoned,
    /// The tablet that is furthest behind the server, and its status.
    Following(String, ReplicationStatus),
    /// The cut-over is asked for, and no tablet can tell that it has every write.
    AwaitingQuiet(ReplicationStatus),
    /// These tablets have every write.
    Complete(Vec<String>),
    /// A user has set `force-leader`, and so accepts losing writes that none of these tablets has.
    Forced(Vec<String>),
}

fn replication_status(tablet: &Tablet) -> ReplicationStatus {
    tablet.status().and_then(|status| status.replication_status).unwrap_or(ReplicationStatus::Detached)
}

/// The worst lag, as the end of a status message. Empty if no agent reports one.
fn how_far<'t>(tablets: impl IntoIterator<Item = &'t Tablet<'t>>) -> String {
    let worst = tablets.into_iter().filter_map(|tablet| tablet.status()?.lag_under).max();
    worst.map(|lag| format!(", less than {} behind", bytes(lag))).unwrap_or_default()
}

impl ShardState<'_, '_> {
    /// A standby's tablets have no leader of their own, so their lag is measured against the server.
    pub fn lag_behind_server(&self, tablet: &Tablet) -> Option<Lag> {
        self.record.follows_server().then(|| match replication_status(tablet) {
            ReplicationStatus::Detached => Lag::Detached,
            ReplicationStatus::Behind => Lag::Lagging,
            ReplicationStatus::CaughtUp | ReplicationStatus::Complete => Lag::InSync,
        })
    }

    pub fn describe_standby_tablet(&self, tablet: &Tablet) -> Explanation {
        match replication_status(tablet) {
            ReplicationStatus::Detached => Reason::Detached.because("it does not receive from the server"),
            _ => Reason::Standby.because(format!("it follows the server{}", how_far([tablet]))),
        }
    }

    pub fn describe_standby(&self) -> Component {
        let pending = |reason, message: String| Component::of(NAME, State::Pending, reason, message);
        let held = self.tablets.iter().find_map(|tablet| tablet.status()?.import_held.as_ref());
        match standby_state(self) {
            StandbyState::Following(..) | StandbyState::AwaitingQuiet(_) if let Some(obstacles) = held => {
                Component::of(
                    NAME,
                    State::Failed,
                    Reason::ImportHeld,
                    format!("importFrom: the cut-over is held: {obstacles}"),
                )
            }
            StandbyState::Abandoned => Component::of(
                NAME,
                State::Failed,
                Reason::ImportAbandoned,
                "importFrom: the shard is a standby that was never cut over; put the field back with method Stream",
            ),
            StandbyState::Following(tablet, ReplicationStatus::Detached) => {
                let activity = self.tablet(&tablet).and_then(|tablet| tablet.report.as_ref()?.activity.clone());
                let doing =
                    activity.map_or("does not receive from the server".into(), |activity| format!("is {activity}"));
                pending(Reason::Copying, format!("{tablet} {doing}"))
            }
            StandbyState::Following(tablet, ReplicationStatus::Behind) => pending(
                Reason::Copying,
                format!("{tablet} is catching up with the server{}", how_far(self.tablet(&tablet))),
            ),
            StandbyState::Following(..) => pending(
                Reason::CaughtUp,
                format!(
                    "a read-only standby that has caught up{}; stop the server's writers, and set importFrom.cutOver",
                    how_far(&self.tablets)
                ),
            ),
            StandbyState::AwaitingQuiet(ReplicationStatus::Detached) => pending(
                Reason::CuttingOver,
                format!(
                    "no tablet receives from the server; bring that back, or to give up writes that may be missing, \
                     annotate the Shard with {}=<pod>",
                    keys::FORCE_LEADER
                ),
            ),
            StandbyState::AwaitingQuiet(_) | StandbyState::Complete(_) | StandbyState::Forced(_) => {
                pending(Reason::CuttingOver, "waiting until the server writes nothing; stop its writers".into())
            }
        }
    }
}

fn standby_state(shard: &ShardState) -> StandbyState {
    let Some(from) = shard.spec.tablets.import_from.as_ref().filter(|from| from.method == Method::Stream) else {
        return StandbyState::Abandoned;
    };
    let candidates = || shard.tablets.iter().filter(|tablet| tablet.member.may_lead());
    if !from.cut_over {
        let last = candidates().min_by_key(|tablet| replication_status(tablet));
        let (name, replication_status) =
            last.map_or(("", ReplicationStatus::Detached), |last| (&last.name, replication_status(last)));
        return StandbyState::Following(name.into(), replication_status);
    }
    let has_answered = |tablet: &&Tablet| {
        shard.record.standby == Some(Standby::CuttingOver)
            && tablet.report.as_ref().is_some_and(|report| report.freshness_check == shard.record.freshness_check)
    };
    let names = |test: &dyn Fn(&Tablet) -> bool| -> Vec<String> {
        candidates().filter(has_answered).filter(|tablet| test(tablet)).map(|tablet| tablet.name.clone()).collect()
    };
    let complete = names(&|tablet| replication_status(tablet) == ReplicationStatus::Complete);
    let with_data = names(&|tablet| tablet.status().is_some_and(|status| status.replication_status.is_some()));
    if !complete.is_empty() {
        StandbyState::Complete(complete)
    } else if shard.forced().is_some_and(|forced| with_data.contains(&forced.name)) {
        StandbyState::Forced(with_data)
    } else {
        StandbyState::AwaitingQuiet(candidates().map(replication_status).max().unwrap_or(ReplicationStatus::Detached))
    }
}

pub fn advance_standby(shard: &mut ShardState) {
    let (acks, holders) = match standby_state(shard) {
        StandbyState::Abandoned | StandbyState::Following(..) => {
            return *shard.record.edit().standby = Some(Standby::Following);
        }
        StandbyState::AwaitingQuiet(_) => {
            if shard.record.edit().standby.replace(Standby::CuttingOver) != Some(Standby::CuttingOver) {
                *shard.record.edit().freshness_check += 1;
            }
            return;
        }
        StandbyState::Complete(holders) => (holders.len(), holders),
        StandbyState::Forced(holders) => (1, holders),
    };
    shard.record.begin(NewData::Replicated { holders, acks, cause: "the import is cut over".into() }, shard.now);
}
