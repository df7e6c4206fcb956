//! Whether the leader takes writes now, and what may soon keep it from doing so.

use api::{Component, Condition, ConditionType, Explanation, Path, Reason};
use protocol::{Cause, Lag, Role};

use super::tablets::Tablet;
use super::{Changes, ShardState};
use crate::plan::status;

pub struct Refusal {
    pub why: Explanation,
    /// Whether the refusal stems from the state of other tablets, whose components then explain it better.
    pub secondary: bool,
}

impl Refusal {
    fn secondary(reason: Reason, message: String) -> Option<Self> {
        Some(Self { why: reason.because(message), secondary: true })
    }
}

pub fn condition(refusal: Option<&Refusal>) -> Condition {
    match refusal {
        Some(refusal) => Condition::explained(ConditionType::Writable, false, refusal.why.clone()),
        None => Condition::of(ConditionType::Writable, true, Reason::Leading, ""),
    }
}

impl ShardState<'_, '_> {
    pub fn write_refusal(&self, leadership: &Component) -> Option<Refusal> {
        let Some(leader) = self.known_leader() else {
            return Refusal::secondary(Reason::NoLeader, leadership.message.clone());
        };
        if let Some(problem) = leader.status().and_then(|status| status.refusal.as_ref()) {
            let why = Explanation::from(problem).about(&leader.name);
            return Some(Refusal { why, secondary: problem.cause == Cause::NoQuorum });
        }
        if !leader.is_ready() {
            return Refusal::secondary(Reason::LeaderNotReady, format!("{} is not ready", leader.name));
        }
        // A leader that has died leaves its last report behind, so a follower that suspects it is believed. If the
        // leader were alive, it would list that follower as unreachable.
        if let Some(witness) =
            self.tablets.iter().find(|tablet| tablet.name != leader.name && self.misses_the_leader(tablet))
        {
            return Refusal::secondary(
                Reason::LeaderSilent,
                format!("{} does not answer {}", leader.name, witness.name),
            );
        }
        let quorum = self.record.quorums.last().filter(|quorum| quorum.sync)?;
        let receives = |tablet: &&Tablet| {
            !self.is_unreachable(tablet)
                && tablet
                    .report
                    .as_ref()
                    .is_some_and(|report| report.role == Role::Follower && report.lag != Lag::Detached)
        };
        if quorum.members.iter().filter_map(|name| self.tablet(name)).filter(receives).count() < quorum.acks {
            let members = quorum.members.join(", ");
            return Refusal::secondary(
                Reason::NoQuorum,
                format!("commits wait for {} of {members}, and too few receive", quorum.acks),
            );
        }
        None
    }

    fn misses_the_leader(&self, tablet: &Tablet) -> bool {
        let misses = tablet.report.as_ref().is_some_and(|report| {
            report.term == self.record.term && (report.suspects || report.status.refusal.is_some())
        });
        misses && tablet.is_ready() && !self.is_unreachable(tablet)
    }

    pub fn warning(&self, changes: &Changes) -> Option<Condition> {
        let mut warnings: Vec<Explanation> =
            self.idle_override().map(|why| Reason::OverrideIgnored.because(why)).into_iter().collect();
        warnings.extend(self.idle_import());
        warnings.extend(changes.shared_node.clone());
        warnings.extend(self.warning_of_empty_start());
        for tablet in self.tablets.iter().filter(|tablet| tablet.is_desired()) {
            let findings = tablet
                .status()
                .into_iter()
                .flat_map(|status| status.warnings.iter().chain(&status.backups.prune_failure));
            warnings.extend(findings.map(|problem| Explanation::from(problem).about(&tablet.name)));
        }
        // A Cluster gives these warnings itself, with the paths of its own manifest.
        if self.subject.owner().is_none() {
            warnings.extend(
                self.spec
                    .tablets
                    .doubts(&Path::spec())
                    .iter()
                    .map(|doubt| Reason::DoubtfulSpec.because(doubt.to_string())),
            );
        }
        status::warning(warnings)
    }
}
