//! The state machines that give a shard its data, or replace it. Each is a [`Transfer`]: they share one rule of
//! exclusion, one [`cut_over`], and one way to [begin a data set](super::leadership::Record::begin).

mod adoption;
mod bootstrap;
mod cut_over;
mod import;
mod origin;
mod restore;
mod spare;
mod split;
mod standby;
mod upgrade;

use api::Explanation;
use protocol::{Admission, Phase, Source, Transfer, TransferKind};

pub use self::adoption::adopt_volume;
pub use self::bootstrap::advance_bootstrap;
pub use self::import::upstream;
pub use self::origin::{note_other_shards, stored_ranges};
pub use self::restore::{Replacement, serve_restores, stop_for_restore};
pub use self::spare::{Spare, dismiss as dismiss_spare};
pub use self::split::{SplitHistory, advance_trim, comes_from_split, has_taken_over};
pub use self::upgrade::{Target, Version, hold_image, note_version};
use super::ShardState;
use crate::plan::Pass;

impl ShardState<'_, '_> {
    fn current_transfer(&self) -> Option<Transfer> {
        match self.restore_phase() {
            Some(phase @ (Phase::Fence | Phase::Copy)) => {
                Some(Transfer::new(TransferKind::Restore, Source::Backup, phase))
            }
            _ => self.record.transfer(),
        }
    }

    pub fn admission(&self, kind: TransferKind) -> Admission {
        let checked = self.stored.backups.checked.as_ref();
        let waiting = checked.map(|_| Transfer::new(TransferKind::Restore, Source::Backup, Phase::Validate));
        let transfers = self.current_transfer().into_iter().chain(waiting);
        transfers.map(|transfer| transfer.admits(kind)).max().unwrap_or(Admission::Granted)
    }
}

/// Runs the transfers that come before the election in a pass. Returns the progress of this shard's split.
pub fn advance_transfers<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) -> Option<Explanation> {
    split::follow_parent(shard, pass);
    bootstrap::begin_again_if_all_is_lost(shard);
    let was_stopping = shard.record.is_stopping_for_cut_over();
    let splitting = split::advance_split(shard, pass);
    upgrade::advance_upgrade(shard, pass);
    cut_over::update_handover(shard, was_stopping);
    import::order_import(shard);
    if shard.record.follows_server() {
        standby::advance_standby(shard);
    }
    splitting
}
