//! What the operator and the agents tell each other, and what both store.
//!
//! Agents outlive upgrades of the operator, and records outlive both. So a field may be added here, but no serialised
//! name ever changes, and no enum that an agent reads gains a variant.

pub mod access;
pub mod backup;
mod branch;
mod dataset;
mod import;
mod key_range;
mod leadership;
mod location;
mod lock;
mod member;
pub mod packing;
pub mod pod_layout;
pub mod pooler;
mod problem;
mod record;
mod report;
pub mod router;
pub mod shard_map;
mod split;
pub mod split_preview;
pub mod transfer;
mod upgrade;
pub mod values;

use serde::Serialize;
use sha2::{Digest, Sha256};

pub use self::branch::*;
pub use self::dataset::*;
pub use self::import::*;
pub use self::key_range::*;
pub use self::leadership::*;
pub use self::location::*;
pub use self::lock::*;
pub use self::member::*;
pub use self::problem::*;
pub use self::record::*;
pub use self::report::*;
pub use self::split::*;
pub use self::transfer::*;
pub use self::upgrade::*;
pub use self::values::*;

/// A short digest that is the same for equal JSON, whatever the order of its fields.
pub fn digest(value: &impl Serialize) -> String {
    digest_json(&json(value))
}

/// [`digest`] without a copy. It relies on serde_json sorting fields, which a test with a pinned revision checks.
pub fn digest_json(value: &serde_json::Value) -> String {
    hex::encode(&Sha256::digest(serde_json::to_vec(value).unwrap_or_default())[..5])
}

/// Serialises one of our own types, which never fails.
pub fn json(value: &impl Serialize) -> serde_json::Value {
    serde_json::to_value(value).unwrap_or_default()
}

/// Defaults stay out of serialised specs, so that a field added later changes no digest.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
