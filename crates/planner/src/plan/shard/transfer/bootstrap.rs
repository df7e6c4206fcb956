//! A shard without data: one tablet makes, restores, copies or opens the first, and the others clone it.

use protocol::report::Capability;

use crate::plan::shard::{Planner, leadership::NewData, tablets::Tablet};

impl<'w> Planner<'_, 'w> {
    /// Whether every copy of the data is gone and the shard may begin again. Ephemeral data is expected to vanish; empty
    /// volumes may yet be restored, so for them it takes a backup or `force-leader`.
    fn has_lost_everything(&self) -> bool {
        let consented = self.spec.tablets.storage.ephemeral || self.forced().is_some() || self.recovers_by_itself();
        let settled = self.is_consensus() || self.record.leader().is_none();
        let is_empty = |tablet: &Tablet| {
            tablet
                .report
                .as_ref()
                .is_some_and(|report| report.empty && (self.is_consensus() || report.term == self.record.term))
        };
        // A voter that may not lead still has every write, and carries a consensus engine on.
        let written_off = |tablet: &Tablet| tablet.report.is_none() && self.forced().is_some();
        let counts = |tablet: &&Tablet| {
            tablet.member.may_lead() || (self.is_consensus() && tablet.member.belongs() && !written_off(tablet))
        };
        consented && settled && !self.record.is_bootstrapping() && self.tablets.iter().filter(counts).all(is_empty)
    }

    pub fn begin_again_if_all_is_lost(&mut self) {
        if self.has_lost_everything() && !self.record.was_split() {
            self.record.begin(NewData::Lost { is_consensus: self.is_consensus() }, self.pass.now);
            self.stored.written = None;
        }
    }

    /// The first tablet to report becomes the bootstrap member, so one that cannot be scheduled holds nobody up. If its
    /// node dies, another takes over. An older agent would make empty data where it should restore.
    fn bootstrap_member(&self, chosen: Option<String>) -> Option<String> {
        let is_able = |name: &String| {
            self.tablet(name).is_some_and(|tablet| {
                let is_staying = tablet.report.as_ref().is_some_and(|report| !report.terminating);
                is_staying
                    && tablet.member.may_lead()
                    && tablet.lost_node().is_none()
                    && tablet.can(Capability::BASELINE)
            })
        };
        match self.record.adopted() {
            Some(adopted) => Some(adopted.to_owned()),
            None => chosen.filter(is_able).or_else(|| self.record.tablets.keys().find(|name| is_able(name)).cloned()),
        }
    }

    pub fn advance_bootstrap(&mut self, chosen: Option<String>) {
        let chosen = self.bootstrap_member(chosen);
        self.record.bootstrap_by(chosen.clone());
        let has_data = |name: &String| self.tablet(name).and_then(|it| it.report.as_ref()?.position).is_some();
        let Some(member) = chosen.filter(has_data) else { return };
        if self.record.standby.is_some() && !self.has_restored(&member) {
            self.record.follow_server(self.record.term.max(self.highest_reported_term()) + 1);
        } else if !self.is_scratch() {
            *self.record.edit().standby = None;
            self.take_up_data_of(&member);
            self.promote_first(&member);
        }
    }
}
