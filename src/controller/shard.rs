//! The Shard controllers, which also serve Switchovers. `plan::shard` decides.
//!
//! There are two, so that no backlog delays an election: the second is triggered only by Switchovers and by reports
//! that call for a new leader. A lock for each shard keeps them from working on the same one at once.

use std::sync::Arc;

use api::Kind;
use api::shard::Shard;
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
    store: &Store<PartialObjectMeta<Shard>>,
    shutdown: &Shutdown,
) -> impl Future<Output = ()> + use<> {
    Controller::for_stream(context.triggers.subscribe(Kind::Shard, Lane::Normal, store), store.clone())
        .with_config(context.config())
        .graceful_shutdown_on(shutdown.clone())
        .run(reconcile, error_policy, context.clone())
        .for_each(async |_| ())
}

/// Its concurrency limit is `Context::urgent_slots`, taken only once a reconcile has the shard's lock. With the
/// Controller's own limit, waiting for a few busy shards would keep all others from their elections.
pub fn urgent_controller(
    context: &Arc<Context>,
    store: &Store<PartialObjectMeta<Shard>>,
    shutdown: &Shutdown,
) -> impl Future<Output = ()> + use<> {
    Controller::for_stream(context.triggers.subscribe(Kind::Shard, Lane::Urgent, store), store.clone())
        .graceful_shutdown_on(shutdown.clone())
        .run(reconcile_urgently, error_policy, context.clone())
        .for_each(async |_| ())
}

async fn reconcile(shard: Arc<PartialObjectMeta<Shard>>, context: Arc<Context>) -> Result<Action, Retry> {
    context.reconcile(&Address::of(Kind::Shard, &*shard), Lane::Normal).await
}

/// Timers and repeated failures are left to the other controller, so that this one stays free.
async fn reconcile_urgently(shard: Arc<PartialObjectMeta<Shard>>, context: Arc<Context>) -> Result<Action, Retry> {
    let shard = Address::of(Kind::Shard, &*shard);
    match context.reconcile(&shard, Lane::Urgent).await {
        Err(retry) if retry.is_first() => return Err(retry),
        Ok(action) if action == Action::await_change() => {}
        Ok(_) | Err(_) => context.trigger([(shard, Lane::Normal)]),
    }
    Ok(Action::await_change())
}

fn error_policy(_: Arc<PartialObjectMeta<Shard>>, retry: &Retry, _: Arc<Context>) -> Action {
    Action::requeue(retry.backoff())
}
