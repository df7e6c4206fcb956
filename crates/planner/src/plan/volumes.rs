//! The size of volumes.

use std::time::Duration;

use api::parts::Storage;
use api::quantity::{Quantity, amount};
use api::{Explanation, Reason, keys};

use super::Pass;
use crate::observe::PersistentVolumeClaim;
use crate::render::patch;

/// Some drivers give their errors only in Events, so a resize that takes this long counts as failed.
const RESIZE_TIMEOUT: Duration = Duration::from_secs(1800);

/// Brings a claim's request to the size in `storage`, or says why its volume will not have that.
pub fn grow(pass: &mut Pass, claim: &PersistentVolumeClaim, storage: &Storage) -> Result<(), Explanation> {
    let (Some(wanted), Some(size)) = (&storage.size, claim.size) else { return Ok(()) };
    let (name, has) = (claim.name(), claim.capacity.unwrap_or(size));
    let [size, requested, capacity] =
        [Some(size), claim.requested_size, Some(has)].map(|text| text.and_then(amount).unwrap_or_default());
    if wanted.amount() < requested.min(capacity) && !has_smaller_sibling(pass, claim, wanted.amount()) {
        let message = format!("volume {name} has {has} and cannot shrink to {}; set it back", wanted.as_str());
        return Err(Reason::CannotShrink.because(message));
    }
    let is_taken_back = (capacity..requested).contains(&wanted.amount());
    if wanted.amount() > size && claim.is_bound {
        pass.patch(claim, patch::volume_size(wanted, wanted));
    } else if is_taken_back && claim.may_request_less {
        // A driver that refuses for a quota may agree later. Kubernetes lowers a request only to above the capacity.
        let least = Quantity::mebibytes((capacity as u64 >> 20) + 1);
        pass.patch(claim, patch::volume_size(wanted, if wanted.amount() > capacity { wanted } else { &least }));
    } else if wanted.amount() > capacity
        && let Some(why) = resize_failure(pass, claim)
    {
        let fix = format!("mend that, or set it back to {has}");
        return Err(
            Reason::CannotGrow.because(format!("volume {name} does not grow to {}: {why}; {fix}", wanted.as_str()))
        );
    }
    Ok(())
}

fn resize_failure(pass: &mut Pass, claim: &PersistentVolumeClaim) -> Option<String> {
    claim.resize_error.map(Into::into).or_else(|| {
        let is_stuck = pass.elapsed(claim.resizing?, RESIZE_TIMEOUT);
        is_stuck.then(|| format!("kubectl describe pvc {} has its driver's words", claim.name()))
    })
}

/// If only some of a pool's volumes could be grown, the spec may go back to the old size. The grown ones stay large.
fn has_smaller_sibling(pass: &mut Pass, claim: &PersistentVolumeClaim, size: f64) -> bool {
    let group = if claim.label(keys::CLUSTER).is_some() { keys::CLUSTER } else { keys::SHARD };
    let is_sibling = |other: &&PersistentVolumeClaim| {
        [group, keys::COMPONENT, keys::POOL, keys::SET].iter().all(|key| other.label(key) == claim.label(key))
    };
    let all = pass.all::<PersistentVolumeClaim>();
    all.iter().filter(is_sibling).any(|other| !other.is_retired && other.requested_size.and_then(amount) <= Some(size))
}
