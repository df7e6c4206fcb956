//! The Rebalance controller. While a request is open, every Shard and node triggers it. `plan::balance` decides.

use std::sync::Arc;

use api::Kind;
use api::rebalance::Rebalance;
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
    store: &Store<PartialObjectMeta<Rebalance>>,
    shutdown: &Shutdown,
) -> impl Future<Output = ()> + use<> {
    Controller::for_stream(context.triggers.subscribe(Kind::Rebalance, Lane::Normal, store), store.clone())
        .with_config(context.config())
        .graceful_shutdown_on(shutdown.clone())
        .run(reconcile, error_policy, context.clone())
        .for_each(async |_| ())
}

async fn reconcile(rebalance: Arc<PartialObjectMeta<Rebalance>>, context: Arc<Context>) -> Result<Action, Retry> {
    context.reconcile(&Address::of(Kind::Rebalance, &*rebalance), Lane::Normal).await
}

fn error_policy(_: Arc<PartialObjectMeta<Rebalance>>, retry: &Retry, _: Arc<Context>) -> Action {
    Action::requeue(retry.backoff())
}
