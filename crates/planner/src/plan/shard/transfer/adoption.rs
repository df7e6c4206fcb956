//! Volumes that exist before their shard does. They are never mounted by name alone, nor silently ignored.

use api::names::{self, MAIN_POOL};
use api::{Reason, keys};
use protocol::Member;

use crate::observe::PersistentVolumeClaim;
use crate::plan::Pass;
use crate::plan::shard::leadership::NewData;
use crate::plan::shard::{ShardState, members};
use crate::plan::status::Stall;
use crate::render::patch;

/// Fails while a new shard must not make its tablets.
pub fn adopt_volume<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) -> Result<(), Stall> {
    if !shard.record.is_bootstrapping() || !shard.record.tablets.is_empty() || shard.spec.tablets.storage.ephemeral {
        finish_adoption(shard, pass);
        return Ok(());
    }
    let claims = earlier_claims(shard, pass);
    if let Some(claim) = claims.iter().find(|claim| claim.is_offered) {
        return start_from(shard, pass, claim);
    }
    let unowned = claims.iter().filter(|claim| claim.owner().is_none() && !claim.is_retired);
    let unowned: Vec<&str> = unowned.map(|claim| claim.name()).collect();
    if unowned.is_empty() {
        return Ok(());
    }
    let message = format!(
        "volume claims that may hold data have this shard's names: {}; to start from one, annotate it with {}=true; \
         to start empty and leave them alone, annotate each with {}=true",
        unowned.join(", "),
        keys::ADOPT,
        keys::RETIRED
    );
    Err(Stall::of(Reason::UnadoptedVolume, message))
}

/// The claims that have the names of the first tablets, and those that an earlier shard of this name has left.
fn earlier_claims<'w>(shard: &ShardState, pass: &mut Pass<'w>) -> Vec<PersistentVolumeClaim<'w>> {
    let first = shard.record.ordinals.get(MAIN_POOL).copied().unwrap_or(0);
    let names = (first..first.saturating_add(shard.spec.tablets.replicas))
        .map(|ordinal| names::tablet(shard.owner.name(), MAIN_POOL, ordinal));
    let unowned: Vec<_> = names
        .filter_map(|name| pass.get::<PersistentVolumeClaim>(&name))
        .filter(|claim| claim.owner().is_none())
        .collect();
    unowned.into_iter().chain(pass.related()).filter(|claim| !claim.terminating()).collect()
}

fn start_from<'w>(
    shard: &mut ShardState<'_, 'w>,
    pass: &mut Pass<'w>,
    claim: &PersistentVolumeClaim,
) -> Result<(), Stall> {
    if claim.owner().is_none() {
        pass.patch(claim, patch::adoption(&shard.owner));
        return Err(Stall::of(Reason::UnadoptedVolume, format!("adopting volume claim {}", claim.name())));
    }
    shard.record.begin(NewData::Adopted(claim.name().into()), pass.now);
    shard.stored.written = Some(true);
    members::insert_tablet(shard, pass, claim.name(), Member { pool: MAIN_POOL.into(), ..Member::default() });
    Ok(())
}

/// Removes the `retired` annotations from what is in use again, and `adopt` last, so that it takes effect only once.
fn finish_adoption(shard: &ShardState, pass: &mut Pass) {
    let claims: Vec<_> =
        shard.tablets.iter().filter_map(|tablet| tablet.claim).filter(|claim| claim.is_offered).collect();
    if claims.is_empty() {
        return;
    }
    match pass.record_map().filter(|map| map.annotation(keys::RETIRED) == Some(&shard.record.identity)) {
        Some(map) => pass.patch(&map, patch::without_annotations(&[keys::RETIRED])),
        None => {
            for claim in claims {
                pass.patch(&claim, patch::without_annotations(&[keys::RETIRED, keys::ADOPT]));
            }
        }
    }
}
