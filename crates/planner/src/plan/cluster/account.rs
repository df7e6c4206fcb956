//! The ServiceAccount that a Cluster's tablets share, so that a cloud has one name to grant the store to.

use api::{backup::workload_identity, names, object::Kind};

use super::Planner;
use crate::render::account::service_account;

impl Planner<'_, '_> {
    /// Once made, it lasts as long as the Cluster: pods go on running under it.
    pub(super) fn ensure_store_account(&mut self) {
        let name = names::store_account(self.owner.name());
        let annotations = workload_identity(self.spec.backup.as_deref(), self.spec.restore_from.as_deref());
        if annotations.is_some() || self.pass.related_of_kind(Kind::ServiceAccount).any(|it| it.name() == name) {
            self.pass.ensure(service_account(&self.owner, &name, annotations.unwrap_or_default()));
        }
    }
}
