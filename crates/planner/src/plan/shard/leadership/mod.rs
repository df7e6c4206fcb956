//! Suspect, fence, promote: the operator's half of leadership. For a consensus engine it only records who leads.

mod ballot;
mod consensus;
mod election;
mod failover;
mod quorum;
mod record;
mod status;

use api::keys;
use protocol::{Report, values};

pub use self::consensus::{follow_engine, rebuild_from, rebuild_if_forced};
pub use self::election::{elect, outbid_reported_terms, promote_first};
pub use self::failover::{fence, start_again, watch_leader};
pub use self::record::{NewData, Record};
pub use self::status::{NAME, describe_leadership};
use super::ShardState;
use super::tablets::Tablet;

impl<'w> ShardState<'_, 'w> {
    pub fn reports(&self) -> impl Iterator<Item = (&Tablet<'w>, &Report)> {
        self.tablets.iter().filter_map(|tablet| Some((tablet, tablet.report.as_ref()?)))
    }

    pub fn highest_reported_term(&self) -> u64 {
        self.reports().map(|(_, report)| report.term).max().unwrap_or(0)
    }

    pub fn forced(&self) -> Option<&Tablet<'w>> {
        let (name, _) = self.stored.forced.as_ref().filter(|(_, term)| *term == self.record.term)?;
        self.tablet(name).filter(|tablet| tablet.member.may_lead())
    }
}

/// Binds the `force-leader` annotation to the term in which it first appears.
pub fn note_override(shard: &mut ShardState) {
    let named = shard.subject.annotation(keys::FORCE_LEADER);
    if shard.stored.forced.as_ref().map(|(tablet, _)| tablet.as_str()) != named {
        shard.stored.forced = named.map(|tablet| (tablet.into(), shard.record.term));
    }
}

pub fn spend_override(shard: &mut ShardState) {
    if let Some((_, good_for)) = &mut shard.stored.forced {
        *good_for = u64::MAX;
    }
}

/// Records since when the leader has led, whether data was written, and how long a failover took.
pub fn note_leader(shard: &mut ShardState) {
    let is_new = |leader: &&str| shard.stored.leader.as_ref().is_none_or(|(known, _)| known != leader);
    if let Some(leader) = shard.record.leader().filter(is_new) {
        shard.stored.leader = Some((leader.into(), shard.now));
    }
    let Some(written) = shard.known_leader().map(|leader| leader.status().and_then(|status| status.written)) else {
        return;
    };
    if shard.stored.written != Some(true) {
        shard.stored.written = written;
    }
    if let Some(failure) = shard.stored.failover.as_mut().filter(|failure| failure.duration.is_none()) {
        let began = failure.at.parse().unwrap_or(shard.now);
        failure.duration = Some(values::Duration(shard.now.duration_since(began).unsigned_abs()));
    }
}
