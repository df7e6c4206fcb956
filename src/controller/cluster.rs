//! The Cluster controller. It is triggered by a Cluster, by what that owns, and by what its last plan read.
//! `plan::cluster` decides.

use std::sync::Arc;

use api::Kind;
use api::cluster::Cluster;
use futures::StreamExt;
use kube::core::PartialObjectMeta;
use kube::runtime::Controller;
use kube::runtime::controller::Action;
use kube::runtime::reflector::Store;

use super::reconcile::Retry;
use super::triggers::Lane;
use super::{Address, Context, Shutdown};

pub fn controller(
    context: &Arc<Context>,
    store: &Store<PartialObjectMeta<Cluster>>,
    shutdown: &Shutdown,
) -> impl Future<Output = ()> + use<> {
    Controller::for_stream(context.triggers.subscribe(Kind::Cluster, Lane::Normal, store), store.clone())
        .with_config(context.config())
        .graceful_shutdown_on(shutdown.clone())
        .run(reconcile, error_policy, context.clone())
        .for_each(async |_| ())
}

async fn reconcile(cluster: Arc<PartialObjectMeta<Cluster>>, context: Arc<Context>) -> Result<Action, Retry> {
    context.reconcile(&Address::of(Kind::Cluster, &*cluster), Lane::Normal).await
}

fn error_policy(_: Arc<PartialObjectMeta<Cluster>>, retry: &Retry, _: Arc<Context>) -> Action {
    Action::requeue(retry.backoff())
}
