//! When a leader counts as failed, and the fence that ends its term.

use api::shard::Failure;
use protocol::{leadership::Leadership, report::Report};

use crate::plan::shard::{Planner, tablets::Tablet};

enum LeaderState {
    /// It leads on. This says why, if some followers miss it.
    Trusted(Option<String>),
    Failed {
        cause: String,
        is_forced: bool,
    },
}

impl<'w> Planner<'_, 'w> {
    fn leader_state(&self, leader: &str, incarnation: &str) -> LeaderState {
        let term = self.record.term;
        let report = self.tablet(leader).and_then(|tablet| tablet.report.as_ref());
        let suspects = |name: &str| {
            self.tablet(name)
                .and_then(|tablet| tablet.report.as_ref())
                .is_some_and(|report| report.suspects && report.term == term)
        };
        let electable = self
            .record
            .quorums
            .iter()
            .all(|quorum| quorum.is_met_by(suspects) || quorum.leader.as_deref().is_some_and(suspects));
        let forced = self.forced().is_some_and(|tablet| suspects(&tablet.name));
        let cause = match report {
            Some(report) if report.incarnation != incarnation => {
                let killed =
                    self.tablet(leader).and_then(|tablet| tablet.pod).is_some_and(|pod| pod.ran_out_of_memory());
                format!("{leader} restarted{}", if killed { " after running out of memory" } else { "" })
            }
            Some(Report { resigned: Some(why), term: resigned_in, .. }) if *resigned_in == term => {
                format!("{leader} resigned: {why}")
            }
            _ if self.highest_reported_term() > term => "a tablet has seen a later term than the record".into(),
            _ if forced || (electable && self.record.failover.enabled) => {
                match self.tablet(leader).and_then(Tablet::fault) {
                    Some(fault) => format!("{leader}: {}", fault.message),
                    None => format!("{leader} stopped answering"),
                }
            }
            _ => {
                let doubters = self.tablets.iter().filter(|tablet| tablet.is_ready() && suspects(&tablet.name));
                let doubters: Vec<&str> = doubters.map(|tablet| tablet.name.as_str()).collect();
                let why =
                    if self.record.failover.enabled { "too few for a safe election" } else { "failover is turned off" };
                let obstacle =
                    (!doubters.is_empty()).then(|| format!("{leader} does not answer {}: {why}", doubters.join(", ")));
                return LeaderState::Trusted(obstacle);
            }
        };
        LeaderState::Failed { cause, is_forced: forced }
    }

    /// Returns why a leader that some followers miss is not replaced.
    pub fn watch_leader(&mut self, leader: &str, incarnation: &str) -> Option<String> {
        let (cause, is_forced) = match self.leader_state(leader, incarnation) {
            LeaderState::Failed { cause, is_forced } => (cause, is_forced),
            LeaderState::Trusted(obstacle) => {
                self.adjust_quorum(leader);
                return obstacle;
            }
        };
        let report = self.tablet(leader).and_then(|tablet| tablet.report.as_ref());
        let asked_for = self.record.hand_over_to.is_some() && report.is_some_and(|report| report.resigned.is_some());
        if !asked_for && self.stored.failover.as_ref().is_none_or(|last| last.duration.is_some()) {
            self.stored.failover =
                Some(Failure { at: format!("{:.3}", self.pass.now), cause: cause.clone(), duration: None });
        }
        self.fence(Some(leader.into()), cause);
        if is_forced && let Some((_, good_for)) = &mut self.stored.forced {
            *good_for = self.record.term;
        }
        None
    }

    pub fn fence(&mut self, previous: Option<String>, cause: String) {
        let report = previous.as_ref().and_then(|name| self.tablet(name)?.report.as_ref());
        let willing = report.is_some_and(|report| {
            report.resigned.is_some() && (report.terminating || self.record.hand_over_to.is_some())
        });
        if let Some(count) = report.and_then(|report| report.vitals.cut) {
            self.stored.cut = Some((self.record.term, count));
        }
        self.record.0.term = self.record.term.max(self.highest_reported_term()) + 1;
        self.record.0.leadership = Leadership::Electing { previous, cause, planned: willing.then_some(self.pass.now) };
        self.record.0.hand_over_to = None;
    }

    /// A planned election follows a stop, so that it waits for whoever has the last write.
    pub fn start_again(&mut self) {
        let has_own_leader = !self.record.is_bootstrapping() && self.record.parent.is_none() && !self.is_consensus();
        if std::mem::take(&mut self.stored.was_stopped) && has_own_leader && !self.record.was_split() {
            let (previous, cause) = (self.record.last_leader().map(Into::into), "it starts after a stop".into());
            self.record.0.term += 1;
            self.record.0.leadership = Leadership::Electing { previous, cause, planned: Some(self.pass.now) };
        }
    }
}
