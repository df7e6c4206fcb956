//! The state machines that give a shard its data, or replace it. Each is a [`Transfer`]: they share one rule of exclusion,
//! one [`cut_over`], and one way to [begin a data set](super::leadership::Record::begin).

mod adoption;
mod bootstrap;
mod cut_over;
mod import;
mod origin;
mod restore;
mod split;
mod standby;
mod upgrade;

use api::reason::Explanation;
use protocol::transfer::{Admission, Phase, Source, Transfer, TransferKind};

pub use self::{
    origin::stored_ranges,
    restore::Replacement,
    split::{Heritage, comes_from_split, has_taken_over},
    upgrade::{Target, Version, hold_image},
};
use super::Planner;

impl<'w> Planner<'_, 'w> {
    pub fn current_transfer(&self) -> Option<Transfer> {
        match self.restore_phase() {
            Some(phase @ (Phase::Fence | Phase::Copy)) => {
                Some(Transfer::new(TransferKind::Restore, Source::Backup, phase))
            }
            _ => self.record.transfer(),
        }
    }

    pub fn admission(&self, kind: TransferKind) -> Admission {
        self.current_transfer().map_or(Admission::Granted, |current| current.admits(kind))
    }

    /// All that comes before the election in a pass. Returns how the shard's own split stands.
    pub fn advance_transfers(&mut self) -> Option<Explanation> {
        self.follow_parent();
        self.begin_again_if_all_is_lost();
        let was_stopping = self.record.is_stopping_for_cut_over();
        let splitting = self.advance_split();
        self.advance_upgrade();
        self.update_handover(was_stopping);
        self.order_import();
        if self.record.follows_server() {
            self.advance_standby();
        }
        splitting
    }
}
