//! Suspect, fence, promote: the operator's half of leadership. A consensus engine is only followed.

mod ballot;
mod consensus;
mod election;
mod failover;
mod quorum;
mod record;
mod status;

use api::keys;
use protocol::{report::Report, values};

pub use self::{
    record::{NewData, Record},
    status::NAME,
};
use super::{Planner, tablets::Tablet};

impl<'w> Planner<'_, 'w> {
    pub fn reports(&self) -> impl Iterator<Item = (&Tablet<'w>, &Report)> {
        self.tablets.iter().filter_map(|tablet| Some((tablet, tablet.report.as_ref()?)))
    }

    pub fn highest_reported_term(&self) -> u64 {
        self.reports().map(|(_, report)| report.term).max().unwrap_or(0)
    }

    /// Binds the `force-leader` annotation to the term in which it first appears.
    pub fn note_override(&mut self) {
        let named = self.subject.annotation(keys::FORCE_LEADER);
        if self.stored.forced.as_ref().map(|(tablet, _)| tablet.as_str()) != named {
            self.stored.forced = named.map(|tablet| (tablet.into(), self.record.term));
        }
    }

    pub fn spend_override(&mut self) {
        if let Some((_, good_for)) = &mut self.stored.forced {
            *good_for = u64::MAX;
        }
    }

    pub fn forced(&self) -> Option<&Tablet<'w>> {
        let (name, _) = self.stored.forced.as_ref().filter(|(_, term)| *term == self.record.term)?;
        self.tablet(name).filter(|tablet| tablet.member.may_lead())
    }

    /// Notes what the leader has to say, and how long a failover has taken.
    pub fn note_leader(&mut self) {
        let is_new = |leader: &&str| self.stored.leader.as_ref().is_none_or(|(known, _)| known != leader);
        if let Some(leader) = self.record.leader().filter(is_new) {
            self.stored.leader = Some((leader.into(), self.pass.now));
        }
        let Some(written) = self.known_leader().map(|leader| leader.vitals().and_then(|vitals| vitals.written)) else {
            return;
        };
        if self.stored.written != Some(true) {
            self.stored.written = written;
        }
        if let Some(failure) = self.stored.failover.as_mut().filter(|failure| failure.duration.is_none()) {
            let began = failure.at.parse().unwrap_or(self.pass.now);
            failure.duration = Some(values::Duration(self.pass.now.duration_since(began).unsigned_abs()));
        }
    }
}
