//! Controllers for requests, Workloads and Jobs whose Shard, Scheduler or Cluster does not exist.
//!
//! A controller reconciles only objects that exist, so nothing else would fail such a request, or take our finalizer
//! off such a Job. While their resource exists, its controller sees to them, and these are not triggered.

use std::fmt::Debug;
use std::sync::Arc;

use api::Kind;
use futures::StreamExt;
use kube::Resource;
use kube::core::PartialObjectMeta;
use kube::runtime::Controller;
use kube::runtime::controller::Action;
use kube::runtime::reflector::Store;

use super::reconcile::Retry;
use super::triggers::Lane;
use super::{Address, Context, Shutdown};

pub fn controller<K>(
    context: &Arc<Context>,
    kind: Kind,
    store: &Store<PartialObjectMeta<K>>,
    shutdown: &Shutdown,
) -> impl Future<Output = ()> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + Send + Sync + 'static,
{
    Controller::for_stream(context.triggers.subscribe(kind, Lane::Normal, store), store.clone())
        .with_config(context.config())
        .graceful_shutdown_on(shutdown.clone())
        .run(
            move |orphan, context| reconcile(Address::of(kind, &*orphan), context),
            |_, retry, _| Action::requeue(retry.backoff()),
            context.clone(),
        )
        .for_each(async |_| ())
}

/// Plans for the missing resource, which answers all of its orphans at once.
async fn reconcile(orphan: Address, context: Arc<Context>) -> Result<Action, Retry> {
    let mut next = Action::await_change();
    for subject in context.cache.missing_subjects(&orphan) {
        let action = context.reconcile(&subject, Lane::Normal).await?;
        if action != Action::await_change() {
            next = action;
        }
    }
    Ok(next)
}
