//! A shard's part in a split: as the [`parent`] that is given up, or as a [`child`] that takes a part of its keys.

mod child;
mod parent;

use protocol::SplitStage;

pub use self::child::{
    SplitHistory, advance_trim, comes_from_split, follow_parent, has_taken_over, trim_if_from_before,
};
pub use self::parent::advance_split;
use crate::plan::shard::ShardState;

impl ShardState<'_, '_> {
    /// The shards whose tablets call this one's. A child keeps its parent, so the cut-over changes no certificate.
    pub fn relatives(&self) -> Vec<String> {
        let split = self.record.split.iter().filter(|split| split.stage != SplitStage::Withdrawn);
        let parent = self.record.parent.as_ref().map(|parent| &parent.shard).or(self.stored.split_history.parent());
        split.flat_map(|split| split.order.children.keys()).chain(parent).cloned().collect()
    }
}
