//! Volumes that grow by themselves, under `storage.growTo`.
//!
//! Nothing is recorded: the claims show how far a pool has grown. So growth that the StorageClass refuses is forgotten
//! as soon as it is no longer asked for.

use api::keys;
use api::parts::Storage;
use api::quantity::{Quantity, amount};

use super::{ShardState, record_of};
use crate::observe::PersistentVolumeClaim;
use crate::plan::Pass;

/// A pool's storage, with the size that its volumes should have now.
pub fn grown_storage(shard: &ShardState, pass: &mut Pass, pool: &str) -> Storage {
    let storage = shard.blueprint(pool).pool.storage;
    let Some(limit) = &storage.grow_to else { return storage.clone() };
    // Start from the file system's size, not the claim's, so that a stale report cannot grow the volume twice.
    let outgrown = shard.tablets.iter().filter(|it| it.member.pool == pool).filter_map(|it| it.status()?.outgrown);
    let larger = outgrown.max().map(|bytes| Quantity::at_least(bytes.saturating_add(bytes / 2)));
    let larger = larger.map(|size| if size.amount() < limit.amount() { size } else { limit.clone() });

    let claims = claims_of_pool(shard, pass, pool);
    // A request beyond the limit that the driver has not met is one that the spec has taken back.
    let reached = claims.iter().filter_map(|claim| {
        let is_met = |size: &Quantity| claim.capacity.and_then(amount).is_none_or(|has| has >= size.amount());
        Quantity::parse(claim.requested_size?).filter(|size| size.amount() <= limit.amount() || is_met(size))
    });
    let sizes = reached.chain(larger).chain(storage.size.clone());
    Storage { size: sizes.max_by(|a, b| a.amount().total_cmp(&b.amount())), ..storage.clone() }
}

/// The pool's claims and, in a split's child, the parent's too: a child begins with all of the parent's data.
fn claims_of_pool<'w>(shard: &ShardState, pass: &mut Pass<'w>, pool: &str) -> Vec<PersistentVolumeClaim<'w>> {
    let mut claims: Vec<PersistentVolumeClaim> = pass.related_with_label(keys::POOL, pool);
    let parent = shard.record.parent.as_ref().and_then(|parent| record_of(pass, &parent.shard));
    for (name, _) in parent.iter().flat_map(|parent| &parent.tablets).filter(|(_, member)| member.pool == pool) {
        claims.extend(pass.get::<PersistentVolumeClaim>(name));
    }
    claims
}
