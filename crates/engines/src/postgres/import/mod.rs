//! A shard's first data, taken from another server: by a [`dump`], or by a [`stream`] that follows the server.
//!
//! Either way every object keeps its owner and every role its rights, and [`obstacles`] names whatever prevents
//! that. [`cut_over`] then makes the copy the shard's own, and [`watch`] looks for writes that came too late.

mod cut_over;
mod database;
mod dump;
mod obstacles;
mod periodic;
pub mod receipt;
mod roles;
mod settings;
mod source;
mod stream;
#[cfg(test)]
pub(super) mod tests;
mod watch;

use protocol::Problem;

use self::dump::Failure;
use self::periodic::Periodic;
use self::stream::IdleSince;

/// What the driver keeps in memory of an import.
#[derive(Default)]
pub struct Import {
    failure: Option<Failure>,
    idle: Option<IdleSince>,
    /// A standby's obstacles, and how far it had replayed when it looked for them.
    obstacles: Periodic<(u64, Option<String>)>,
    /// A leader's warning about the old server.
    warning: Periodic<Option<Problem>>,
}
