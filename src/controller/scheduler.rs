//! The Scheduler controller. It is also triggered by Workloads, by the pods of the pool, and by nodes.
//! `plan::scheduler` decides.

use std::sync::Arc;

use api::Kind;
use api::scheduler::Scheduler;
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
    store: &Store<PartialObjectMeta<Scheduler>>,
    shutdown: &Shutdown,
) -> impl Future<Output = ()> + use<> {
    Controller::for_stream(context.triggers.subscribe(Kind::Scheduler, Lane::Normal, store), store.clone())
        .with_config(context.config())
        .graceful_shutdown_on(shutdown.clone())
        .run(reconcile, error_policy, context.clone())
        .for_each(async |_| ())
}

async fn reconcile(scheduler: Arc<PartialObjectMeta<Scheduler>>, context: Arc<Context>) -> Result<Action, Retry> {
    context.reconcile(&Address::of(Kind::Scheduler, &*scheduler), Lane::Normal).await
}

fn error_policy(_: Arc<PartialObjectMeta<Scheduler>>, retry: &Retry, _: Arc<Context>) -> Action {
    Action::requeue(retry.backoff())
}
