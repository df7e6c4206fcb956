//! Volumes that exist before their shard does. Data is never mounted by name alone, nor passed over without a word.

use api::{
    keys,
    names::{self, MAIN_POOL},
    reason::Reason,
};
use protocol::member::Member;

use crate::{
    observe::PersistentVolumeClaim,
    plan::{
        shard::{Planner, leadership::NewData},
        status::Stall,
    },
    render::patch,
};

impl<'w> Planner<'_, 'w> {
    /// Fails while a new shard must not make its tablets.
    pub fn adopt_volume(&mut self) -> Result<(), Stall> {
        if !self.record.is_bootstrapping() || !self.record.tablets.is_empty() || self.spec.tablets.storage.ephemeral {
            self.finish_adoption();
            return Ok(());
        }
        let claims = self.earlier_claims();
        if let Some(claim) = claims.iter().find(|claim| claim.is_offered) {
            return self.start_from(claim);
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
    fn earlier_claims(&mut self) -> Vec<PersistentVolumeClaim<'w>> {
        let first = self.record.ordinals.get(MAIN_POOL).copied().unwrap_or(0);
        let names = (first..first.saturating_add(self.spec.tablets.replicas))
            .map(|ordinal| names::tablet(self.owner.name(), MAIN_POOL, ordinal));
        let unowned: Vec<_> = names
            .filter_map(|name| self.pass.get::<PersistentVolumeClaim>(&name))
            .filter(|claim| claim.owner().is_none())
            .collect();
        unowned.into_iter().chain(self.pass.related()).filter(|claim| !claim.terminating()).collect()
    }

    fn start_from(&mut self, claim: &PersistentVolumeClaim) -> Result<(), Stall> {
        if claim.owner().is_none() {
            self.pass.patch(claim, patch::adoption(&self.owner));
            return Err(Stall::of(Reason::UnadoptedVolume, format!("adopting volume claim {}", claim.name())));
        }
        self.record.begin(NewData::Adopted(claim.name().into()), self.pass.now);
        self.stored.written = Some(true);
        self.insert_tablet(claim.name(), Member { pool: MAIN_POOL.into(), ..Member::default() });
        Ok(())
    }

    /// Removes the `retired` annotations from what is in use again, and last the request, so that it is good only once.
    fn finish_adoption(&mut self) {
        let claims: Vec<_> =
            self.tablets.iter().filter_map(|tablet| tablet.claim).filter(|claim| claim.is_offered).collect();
        if claims.is_empty() {
            return;
        }
        match self.pass.record_map().filter(|map| map.annotation(keys::RETIRED) == Some(&self.record.identity)) {
            Some(map) => self.pass.patch(&map, patch::without_annotations(&[keys::RETIRED])),
            None => {
                for claim in claims {
                    self.pass.patch(&claim, patch::without_annotations(&[keys::RETIRED, keys::ADOPT]));
                }
            }
        }
    }
}
