//! Evens leaders and tablets out over nodes.

mod automatic;
mod layout;
mod leaders;
mod rebalance;
mod replicas;
mod schedulable;
mod steps;
pub mod survey;

pub(super) use self::{automatic::request_if_uneven, rebalance::plan, schedulable::admits};
pub use self::{
    layout::{Layout, LayoutFile, Node, Shard, Shift, Tablet},
    leaders::plan_leaders,
    replicas::plan_replicas,
    survey::{Survey, survey},
};
