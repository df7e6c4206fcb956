//! The public interface: resource types, their validation, and the names of everything Shardwright makes.
#![allow(clippy::duplicated_attributes, reason = "it takes two printer columns of one type for a duplicate")]

pub mod access;
pub mod backup;
pub mod cluster;
pub mod crds;
pub mod engine;
pub mod graph;
pub mod import;
pub mod keys;
pub mod names;
mod object;
pub mod parts;
pub mod pod_settings;
pub mod pooler;
pub mod quantity;
mod reason;
pub mod rebalance;
pub mod router;
pub mod scheduler;
pub mod shard;
pub mod sharding;
mod status;
pub mod switchover;
pub mod tablets;
pub mod template;
pub mod validate;
pub mod workload;

pub use self::object::*;
pub use self::reason::*;
pub use self::status::*;
pub use self::validate::*;
