//! A consensus engine that has lost the data of half its voters never elects again. The override rebuilds it from one.

use protocol::{leadership::Leadership, problem::Cause, record::Source, report::Capability};

use super::{Planner, tablets::Tablet};

impl Tablet<'_> {
    fn is_empty(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.empty)
    }

    fn has_lost_its_vote(&self) -> bool {
        self.is_empty() || self.fault().is_some_and(|fault| fault.cause == Cause::CopiedData)
    }
}

impl<'w> Planner<'_, 'w> {
    /// The voters that can never vote again, if they leave no majority.
    pub(super) fn lost_majority(&self) -> Option<Vec<&str>> {
        if !self.is_consensus()
            || self.record.is_bootstrapping()
            || self.known_leader().is_some()
            || self.rebuilding().is_some()
        {
            return None;
        }
        let voters = || self.tablets.iter().filter(|tablet| tablet.member.belongs());
        let lost: Vec<&str> =
            voters().filter(|tablet| tablet.has_lost_its_vote()).map(|tablet| tablet.name.as_str()).collect();
        (!lost.is_empty() && 2 * lost.len() >= voters().count()).then_some(lost)
    }

    pub(super) fn survivors(&self) -> impl Iterator<Item = &Tablet<'w>> {
        self.tablets.iter().filter(|tablet| tablet.report.is_some() && !tablet.is_empty())
    }

    /// The tablet that the engine is being rebuilt from.
    pub(super) fn rebuilding(&self) -> Option<&str> {
        let Leadership::Electing { previous: Some(previous), .. } = &self.record.leadership else { return None };
        self.record
            .source
            .as_ref()
            .filter(|source| self.is_consensus() && source.tablet == *previous)
            .map(|_| previous.as_str())
    }

    /// Why the engine cannot be rebuilt from a tablet, if it cannot.
    pub(super) fn obstacle_to_rebuilding(&self, tablet: &Tablet) -> Option<String> {
        if self.lost_majority().is_none() && self.rebuilding().is_none() {
            return Some("most voters may still have their data, so the engine elects by itself; delete the claims and pods of those that are lost".into());
        }
        if !self.survivors().any(|survivor| survivor.name == tablet.name) {
            return Some(format!("{} has no data, or does not report", tablet.name));
        }
        let older = self.survivors().find(|survivor| !survivor.can(Capability::Source))?;
        Some(format!("{} has an older agent; delete its pod first, which keeps its volume", older.name))
    }

    pub(super) fn rebuild_if_forced(&mut self) {
        let Some(tablet) = self.forced().filter(|tablet| self.obstacle_to_rebuilding(tablet).is_none()) else { return };
        self.rebuild_from(tablet.name.clone());
    }

    pub(super) fn rebuild_from(&mut self, name: String) {
        self.record.source = Some(Source { tablet: name.clone(), serial: self.record.serial + 1 });
        // The engine's terms begin anew.
        self.record.term = 0;
        self.record.leadership =
            Leadership::Electing { cause: format!("rebuilding from {name}"), previous: Some(name), planned: None };
        self.spend_override();
    }
}
