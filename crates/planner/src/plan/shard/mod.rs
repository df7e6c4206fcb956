//! Plans for a Shard: leadership first, then credentials, voluntary disruptions, backups, and supporting objects.

mod access;
mod backups;
mod credentials;
mod disruption;
mod drain;
mod growth;
mod homes;
mod leadership;
mod lock;
mod members;
mod moves;
mod objects;
mod observation;
mod pod_metadata;
mod pooler;
mod reconcile;
mod reload;
mod reports;
mod resize;
mod rollout;
mod services;
mod status;
mod stop;
mod stored;
mod stranded;
mod switchover;
mod tablets;
mod transfer;
mod turndown;
mod writable;

use std::collections::BTreeMap;

use api::engine::{Coordination, Description};
use api::parts::Retention;
use api::shard::ShardSpec;
use api::{Component, Explanation, Object};

pub use self::access::is_any_isolated;
pub(super) use self::backups::wait_for_last_log;
use self::leadership::Record;
use self::lock::Ticket;
pub(super) use self::reconcile::plan;
pub use self::stored::OPERATOR_KEY;
use self::stored::{OperatorState, state_of};
pub(super) use self::stored::{mark_retired, record_of};
pub(super) use self::switchover::fail_requests;
use self::tablets::Tablet;
use self::transfer::Replacement;
pub(super) use self::transfer::{comes_from_split, has_taken_over, stored_ranges};
use self::turndown::Turndowns;
use super::status::Stall;
use crate::render::Owner;
use crate::render::tablet::Blueprint;

/// What one pass knows of a shard. A function that takes `&mut` may change the record, except for the term and the
/// leader, which [`Record`] keeps for the `leadership` module. [`reconcile`] has the order of the state machines.
pub struct ShardState<'a, 'w> {
    now: jiff::Timestamp,
    subject: &'w Object,
    owner: Owner,
    /// The last spec that was valid.
    spec: &'a ShardSpec,
    engine: &'a Description,
    /// Digest of the outside inputs that restart the engine.
    restart: &'a str,
    record: Record,
    stored: OperatorState,
    tablets: Vec<Tablet<'w>>,
    /// Started ahead of a Restore, and not among `tablets`.
    spare: Option<Tablet<'w>>,
    access: access::Delivery,
    /// The progress of the split of this shard, if one is under way.
    splitting: Option<Explanation>,
    /// The major upgrade that the Shard asks for. `spec` keeps the old image until the upgrade is committed.
    target: Option<transfer::Target>,
}

/// What each tablet's pending change or drain waits for.
type Waits = BTreeMap<String, String>;

/// The progress of the changes that the spec and annotations ask for.
#[derive(Default)]
pub struct Changes {
    ticket: Option<Ticket>,
    waits: Waits,
    turndowns: Turndowns,
    trim: Option<Component>,
    pooler: Option<Component>,
    shared_node: Option<Explanation>,
    stall: Option<Stall>,
}

impl<'a> ShardState<'a, '_> {
    pub fn is_consensus(&self) -> bool {
        self.engine.coordination == Coordination::Consensus
    }

    /// Credentials and the record last as long as any volume does.
    pub fn retention(&self) -> Retention {
        let retained = self.spec.tablets.all_pools().iter().any(|pool| pool.storage.when_deleted == Retention::Retain);
        if retained { Retention::Retain } else { Retention::Delete }
    }

    /// A pool that has left the spec falls back on the main pool's settings while its tablets are turned down.
    pub fn blueprint(&self, pool: &'_ str) -> Blueprint<'a> {
        let tablets = &self.spec.tablets;
        let pool =
            tablets.all_pools().into_iter().find(|other| other.name == pool).unwrap_or_else(|| tablets.main_pool());
        Blueprint { tablets, pool, defaults: &self.spec.pod_defaults, engine: self.engine, restart: self.restart }
    }
}
