//! Evens leaders and tablets out over nodes.

mod layout;
mod leaders;
mod replicas;
mod request;
mod schedulable;
mod survey;

pub(super) use self::request::{ask_if_uneven, plan};
pub use self::{
    layout::{Layout, LayoutFile, Node, Shard, Shift, Tablet},
    leaders::plan_leaders,
    replicas::plan_replicas,
    survey::{Survey, survey},
};
