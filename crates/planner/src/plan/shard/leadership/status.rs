//! What status says of leadership. Advice that gives up writes appears only once waiting will not help.

use std::time::Duration;

use api::{Component, Reason, State, keys};
use protocol::{Cause, Leadership, Standby};

use crate::observe::components;
use crate::plan::Pass;
use crate::plan::shard::ShardState;
use crate::plan::shard::tablets::Tablet;

pub const NAME: &str = "leadership";
/// An ordinary failover is over well within this.
const TIMEOUT: Duration = Duration::from_secs(10);

impl ShardState<'_, '_> {
    /// Why the `force-leader` annotation has no effect, if it is set and has none.
    pub fn idle_override(&self) -> Option<String> {
        if self.rebuilding().is_some() || self.record.standby == Some(Standby::CuttingOver) {
            return None;
        }
        let (name, _) = self.stored.forced.as_ref()?;
        let why = match (self.tablet(name), self.forced()) {
            (None, _) => "there is no such tablet".into(),
            (Some(tablet), _) if !tablet.member.may_lead() => "that tablet may not lead".into(),
            (_, None) => "it was good for one election, which is over; remove it".into(),
            (_, Some(tablet)) => match self.known_leader() {
                Some(leader) => format!("{} leads; remove it, and ask for a Switchover", leader.name),
                None if self.is_consensus() => self.obstacle_to_rebuilding(tablet)?,
                None if tablet.report.as_ref().is_some_and(|report| report.position.is_some()) => return None,
                None => "that tablet has not answered the election with its data".into(),
            },
        };
        Some(format!("{}={name} does nothing: {why}", keys::FORCE_LEADER))
    }
}

pub fn describe_leadership(shard: &ShardState, pass: &mut Pass, obstacle: Option<String>) -> Component {
    let force_leader_advice =
        format!("to give up writes that may be missing, annotate the Shard with {}=<pod>", keys::FORCE_LEADER);
    let pending = |reason, message| Component::of(NAME, State::Pending, reason, message);
    if shard.record.follows_server() {
        return shard.describe_standby();
    }
    if let Some(parent) = &shard.record.parent {
        return pending(Reason::Copying, format!("its tablets follow {} until the cut-over", parent.shard));
    }
    if let Some(why) = shard.splitting.clone().filter(|why| why.reason == Reason::CutOver) {
        return Component::explained(NAME, State::Pending, why);
    }
    let is_waiting = obstacle.is_some() || shard.lost_majority().is_some();
    let hopeless =
        is_waiting && has_waited(shard, pass) && !shard.tablets.iter().any(|tablet| is_on_its_way(shard, tablet));
    if hopeless && let Some(lost) = shard.lost_majority() {
        return Component::of(NAME, State::Failed, Reason::MajorityLost, describe_loss(shard, &lost));
    }
    let fenced_long_enough = shard.reports().any(|(_, report)| report.waited);
    match (&shard.record.leadership, shard.known_leader(), obstacle) {
        (Leadership::Bootstrapping { bootstrap_member: None }, ..) => {
            Component::blocked(NAME, shard.record.tablets.keys().cloned().collect())
        }
        (Leadership::Bootstrapping { bootstrap_member: Some(bootstrap_member) }, ..)
            if shard.record.adopted().is_some() =>
        {
            let how = if shard.is_recloning() { "converted" } else { "adopted" };
            pending(Reason::Founding, format!("{bootstrap_member} is opening the {how} data"))
        }
        (Leadership::Bootstrapping { bootstrap_member: Some(bootstrap_member) }, ..) => {
            match shard.describe_origin(bootstrap_member) {
                Some((state, why)) => Component::explained(NAME, state, why),
                None if shard.is_importing() => {
                    pending(Reason::Importing, format!("{bootstrap_member} is importing the data"))
                }
                None => pending(Reason::Founding, format!("{bootstrap_member} is creating the data")),
            }
        }
        (Leadership::Led { .. }, leader, Some(obstacle)) => {
            let component = if hopeless {
                Component::of(
                    NAME,
                    State::Blocked,
                    Reason::LeaderSuspected,
                    format!("{obstacle}; {force_leader_advice}"),
                )
            } else {
                pending(Reason::LeaderSilent, obstacle)
            };
            component.healthy(leader.is_some_and(Tablet::is_ready))
        }
        (Leadership::Led { .. }, Some(leader), None) if leader.is_ready() => {
            Component::ready(NAME, format!("{} leads in term {}", leader.name, shard.record.term))
        }
        (Leadership::Electing { cause, .. }, ..) if shard.rebuilding().is_some() => {
            pending(Reason::Rebuilding, cause.clone())
        }
        (Leadership::Electing { .. }, ..) | (Leadership::Led { .. }, None, None) if shard.is_consensus() => pending(
            Reason::LeaderUnknown,
            "waiting for the engine to elect a leader, which takes a majority of its members".into(),
        ),
        (Leadership::Led { leader, .. }, ..) => {
            pending(Reason::LeaderNotReady, format!("waiting for {leader} to take writes and be ready"))
        }
        (Leadership::Electing { cause, .. }, _, Some(obstacle))
            if hopeless && fenced_long_enough && shard.record.lock.is_none() =>
        {
            Component::of(
                NAME,
                State::Blocked,
                Reason::NoSafeLeader,
                format!("{cause}; {obstacle}; {force_leader_advice}"),
            )
        }
        (Leadership::Electing { cause, .. }, _, obstacle) => {
            pending(Reason::Electing, obstacle.map_or_else(|| cause.clone(), |obstacle| format!("{cause}; {obstacle}")))
        }
    }
}

fn has_waited(shard: &ShardState, pass: &mut Pass) -> bool {
    let before = components(shard.subject).into_iter().find(|component| component.name == NAME);
    before.is_some_and(|before| match before.state {
        State::Pending => before.changed_at().is_some_and(|since| pass.elapsed(since, TIMEOUT)),
        state => matches!(state, State::Blocked | State::Failed),
    })
}

/// Whether a tablet is about to answer the election, or will once its volume has grown.
fn is_on_its_way(shard: &ShardState, tablet: &Tablet) -> bool {
    if tablet.fault().is_some_and(|fault| fault.cause == Cause::DiskFull) {
        return true;
    }
    let node_is_up = tablet.node.is_some_and(|node| node.is_ready);
    let opening = match &tablet.report {
        None => tablet.pod.is_some_and(|pod| !pod.terminating()),
        Some(report) => {
            !shard.is_consensus()
                && report.term == shard.record.term
                && report.position.is_none()
                && report.activity.is_some()
        }
    };
    tablet.member.may_lead() && tablet.failure.is_none() && node_is_up && opening
}

fn describe_loss(shard: &ShardState, lost: &[&str]) -> String {
    let survivors: Vec<&str> =
        shard.survivors().filter(|tablet| tablet.member.may_lead()).map(|tablet| tablet.name.as_str()).collect();
    let way_out = match &survivors[..] {
        [] => format!("to begin again empty, annotate the Shard with {}=<pod>", keys::FORCE_LEADER),
        names => format!(
            "to rebuild from one tablet, and give up writes that it lacks, annotate the Shard with {}={}",
            keys::FORCE_LEADER,
            names.join(" or ")
        ),
    };
    format!("the volumes of {} are empty or copies, so the engine has no majority; {way_out}", lost.join(", "))
}
