//! Keeps a shard's pods, claims, budget and permissions in place.

use api::{
    keys, names,
    object::{Kind, Object},
    quantity::{Quantity, amount},
    tablets::Tablets,
};
use protocol::lock::LockHolder;

use super::{Planner, tablets::Tablet};
use crate::{
    observe::PersistentVolumeClaim,
    plan::{Step, status::Stall, volumes},
    render::{
        self,
        account::StoreAccess,
        patch,
        status::stamp,
        tablet::{Blueprint, disregard_tablets, pin_to_node, with_old_programs},
    },
};

impl Planner<'_, '_> {
    pub fn ensure_supporting_objects(&mut self) {
        let members = self.record.tablets.values().filter(|member| member.belongs()).count();
        let is_switching =
            self.record.turn.as_ref().is_some_and(|lock| matches!(lock.purpose, LockHolder::Switchover(_)));
        let budget = render::shard::budget(&self.owner, if is_switching { members } else { members.saturating_sub(1) });
        let (policy, source) = (self.spec.backup.as_deref(), self.spec.restore_from.as_deref());
        let mut store = StoreAccess::new(policy, source, self.record.backups.origin.as_ref());
        store.shared_account = self.shared_account();
        let store = if self.hands_over_backup_keys() { store.without_keys() } else { store };
        let permissions = render::shard::permissions_with_store(&self.owner, &self.spec.tablets, &store);
        self.pass.ensure(budget);
        self.ensure_other_services();
        for object in permissions {
            self.pass.ensure(object);
        }
        self.ensure_network_policy();
        // A new shard makes no pod while somebody else's object has the name.
        let is_ours = self.tablets.iter().any(|tablet| tablet.pod.is_some());
        let tablets: Vec<String> = self.record.tablets.keys().cloned().collect();
        self.ensure_reports(render::resources::reports(&self.owner), &tablets, is_ours);
    }

    /// Returns a stall if a volume cannot have its size.
    pub fn ensure_tablets(&mut self, has_credentials: bool, still_voting: &[String]) -> Option<Stall> {
        let may_start = has_credentials && !self.spec.paused;
        let mut stall = None;
        for tablet in self.tablets.clone() {
            let is_member = tablet.member.belongs();
            let mut has_volume = self.blueprint(&tablet.member.pool).pool.storage.ephemeral;
            if is_member && !has_volume && !self.spec.paused && (may_start || tablet.claim.is_some()) {
                if self.replace_unused_claim(&tablet) {
                    continue;
                }
                stall = stall.or(self.ensure_claim(&tablet).err());
                // An old claim that is being deleted has to be gone before a new pod may name it.
                has_volume = tablet.claim.is_none_or(|claim| !claim.terminating());
            }
            match tablet.pod {
                Some(pod) if pod.is_finished() && !self.spec.paused => self.pass.delete(&pod),
                Some(pod) if !pod.terminating() => {
                    self.pass.patch(&pod, self.live_metadata(&tablet, Some(&pod)).with_ownership(&self.owner, &pod));
                }
                None if may_start && ((is_member && has_volume) || still_voting.contains(&tablet.name)) => {
                    let (pod, claim) = (self.new_pod(&tablet), Kind::PersistentVolumeClaim.key(&tablet.name));
                    // A claim that exists is good enough, even if it cannot be grown.
                    let new_claim = tablet.claim.is_none().then_some(claim);
                    self.pass.after(new_claim.into_iter().collect(), |pass| pass.push(Step::Create(pod)));
                }
                _ => {}
            }
        }
        self.keep_retired_claims();
        stall
    }

    fn ensure_claim(&mut self, tablet: &Tablet) -> Result<(), Stall> {
        let (storage, mut blueprint) = (self.grown_storage(&tablet.member.pool), self.blueprint(&tablet.member.pool));
        blueprint.pool.storage = &storage;
        let mut desired = blueprint.claim(&self.owner, &tablet.name, &self.record.identity);
        let Some(claim) = tablet.claim else {
            render::annotate(&mut desired, keys::REQUESTED_CLASS, blueprint.pool.storage.class_name.as_deref());
            render::annotate(&mut desired, keys::CREATED_FOR, Some(&self.owner.uid));
            render::annotate(
                &mut desired,
                keys::REQUESTED_SIZE,
                blueprint.pool.storage.size.as_ref().map(Quantity::as_str),
            );
            self.pass.create_or_patch(desired);
            return Ok(());
        };
        if !claim.terminating() && blueprint.pool.name == tablet.member.pool {
            self.pass.create_or_patch(desired);
        }
        if !tablet.is_desired() {
            return Ok(());
        }
        volumes::grow(self.pass, &claim, blueprint.pool.storage)
            .map_err(|why| Stall::of(why.reason, format!("spec.storage.size: {}", why.message)))
    }

    /// An unbound claim cannot be edited, and its size or class may be why it is not bound. So if the spec has another and it
    /// is sure to hold nothing, it is deleted with its pod. A restore tool's claim is unbound too, while it is filled.
    fn replace_unused_claim(&mut self, tablet: &Tablet) -> bool {
        let Some(claim) = tablet.claim else { return false };
        let has_never_run =
            tablet.member.address.is_none() && claim.annotation(keys::CREATED_FOR) == Some(&self.owner.uid);
        let storage = self.blueprint(&tablet.member.pool).pool.storage;
        let (size, least) = (claim.requested_size.and_then(amount), storage.size.as_ref().map(Quantity::amount));
        let has_size = (least..=storage.grow_to.as_ref().map(Quantity::amount).or(least)).contains(&size);
        let class = storage.class_name.as_deref();
        let has_class = claim.class == class || claim.annotation(keys::REQUESTED_CLASS) == class;
        if !has_never_run || claim.names_data || (has_size && has_class) {
            return false;
        }
        self.pass.delete(&claim);
        if let Some(pod) = tablet.pod {
            self.pass.after(vec![claim.key()], |pass| pass.delete(&pod));
        }
        true
    }

    /// Claims that no tablet uses are annotated as retired, and follow `whenDeleted` like the others.
    fn keep_retired_claims(&mut self) {
        for claim in self.pass.related::<PersistentVolumeClaim>() {
            if self.record.tablets.contains_key(claim.name()) || claim.terminating() {
                continue;
            }
            let blueprint = self.blueprint(claim.label(keys::POOL).unwrap_or_default());
            if !claim.is_retired {
                self.pass.patch(&claim, patch::annotation(keys::RETIRED, Some(&stamp(self.pass.now))));
            } else if Some(blueprint.pool.name) == claim.label(keys::POOL) {
                self.pass
                    .patch(&claim, patch::owner_references(&blueprint.claim(&self.owner, claim.name(), ""), &claim));
            }
        }
    }

    /// The Cluster's ServiceAccount, if new pods run under that.
    pub fn shared_account(&self) -> Option<String> {
        self.subject.label(keys::CLUSTER).filter(|_| self.stored.shares_account).map(names::store_account)
    }

    pub fn new_pod(&self, tablet: &Tablet) -> Object {
        let blueprint = self.blueprint(&tablet.member.pool);
        let render =
            |it: &Blueprint| it.pod_on(self.pass.platform(), &self.owner, &tablet.name, &self.pass.world.agent_image);
        let mut pod = match self.image_of_understudy(tablet) {
            Some(image) => {
                let tablets = &Tablets { image: image.into(), ..self.spec.tablets.clone() };
                with_old_programs(render(&Blueprint { tablets, ..blueprint }), &self.spec.tablets.image)
            }
            None => render(&blueprint),
        };
        self.live_metadata(tablet, None).apply_to(&mut pod);
        if let Some(account) = self.shared_account() {
            render::account::share(&mut pod, &names::agent_account(self.owner.name()), &account);
        }
        disregard_tablets(&mut pod, &self.superseded_tablets(tablet));
        if let Some(node) = self.destination(&tablet.name) {
            pin_to_node(&mut pod, node);
        }
        pod
    }
}
