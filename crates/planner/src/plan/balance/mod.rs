//! Evens leaders and tablets out over nodes.

mod automatic;
mod layout;
mod leaders;
mod rebalance;
mod replicas;
mod schedulable;
mod steps;
pub mod survey;

pub(super) use self::automatic::request_if_uneven;
pub use self::layout::{Layout, LayoutFile, Node, Shard, Shift, Tablet};
pub use self::leaders::plan_leaders;
pub(super) use self::rebalance::plan;
pub use self::replicas::plan_replicas;
pub(super) use self::schedulable::admits;
pub use self::survey::{Survey, survey};
