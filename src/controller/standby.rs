//! What a standby does without the Lease: elections that the active operator leaves undone.
//!
//! The active operator may have gone down with the leader's node, and its Lease takes seconds to run out. Two operators
//! at once do no harm, since each write names the version that it was planned from.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use api::shard::Shard;
use api::{Kind, names};
use futures::StreamExt;
use kube::core::PartialObjectMeta;
use kube::runtime::reflector::Store;
use planner::observe;
use tokio::time::Instant;

use super::triggers::Lane;
use super::{Address, Context};

/// An active operator has usually fenced a suspected leader by then.
const TIMEOUT: Duration = Duration::from_millis(250);
/// For this long after stepping in, the standby sees the election through without waiting again.
const ELECTION: Duration = Duration::from_secs(6);

pub async fn stand_by(context: &Context, store: &Store<PartialObjectMeta<Shard>>) {
    context.cache.warm().await;
    attend_elections(context, store).await;
}

pub async fn attend_elections(context: &Context, store: &Store<PartialObjectMeta<Shard>>) {
    let stepped_in = Mutex::new(HashMap::<Address, Instant>::new());
    let lock = || stepped_in.lock().unwrap_or_else(PoisonError::into_inner);
    let shards = context.triggers.subscribe(Kind::Shard, Lane::Urgent, store);
    let attend = async |shard: Address| {
        context.triggers.begin_reconcile(&shard);
        lock().retain(|_, since| since.elapsed() < ELECTION);
        if !lock().contains_key(&shard) {
            if !is_suspected(context, &shard) {
                return;
            }
            tokio::time::sleep(TIMEOUT).await;
            // A suspicion can last, as it does with failover off.
            if !is_suspected(context, &shard) || !context.has_decision_due(&shard).await {
                return;
            }
            lock().insert(shard.clone(), Instant::now());
        }
        // A write that loses to a newer report is tried once more, as the urgent controller does.
        if context.reconcile(&shard, Lane::Urgent).await.is_err() {
            drop(context.reconcile(&shard, Lane::Urgent).await);
        }
    };
    let addresses = shards.filter_map(async |shard| Some(Address::of(Kind::Shard, &shard.ok()?)));
    addresses.for_each_concurrent(None, attend).await;
}

fn is_suspected(context: &Context, shard: &Address) -> bool {
    let reports = context.cache.peek(&shard.sibling(&Kind::ConfigMap.key(names::reports(&shard.key.name))));
    reports.is_some_and(|reports| observe::reports(&reports).values().any(|report| report.suspects))
}
