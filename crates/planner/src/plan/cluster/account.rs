//! The ServiceAccount that a Cluster's tablets share, so that a cloud has one name to grant the store to.

use api::backup::workload_identity;
use api::{Kind, names};

use super::ClusterState;
use crate::plan::Pass;
use crate::render::account::service_account;

/// Once made, it lasts as long as the Cluster: pods go on running under it.
pub fn ensure_store_account(cluster: &ClusterState, pass: &mut Pass) {
    let name = names::store_account(cluster.owner.name());
    let annotations = workload_identity(cluster.spec.backup.as_deref(), cluster.spec.restore_from.as_deref());
    if annotations.is_some() || pass.related_of_kind(Kind::ServiceAccount).any(|it| it.name() == name) {
        pass.ensure(service_account(&cluster.owner, &name, annotations.unwrap_or_default()));
    }
}
