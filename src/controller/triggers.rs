//! Tells the controllers which resources to reconcile, and keeps the little that a resource needs between reconciles.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use api::Kind;
use futures::channel::mpsc::{self, UnboundedSender};
use futures::future::ready;
use futures::{Stream, StreamExt};
use kube::Resource;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher;
use tokio::time::Instant;

use super::{Address, Context};

/// Which of a kind's controllers is meant. Only Shards have an urgent one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    Normal,
    Urgent,
}

/// How a resource's last reconciles went. Whoever reconciles it holds the lock around this.
#[derive(Default)]
pub struct Attempts {
    pub failures: u32,
    /// From the API server's `Retry-After`.
    pub not_before: Option<Instant>,
}

#[derive(Default)]
struct Slot {
    /// The lane of a pending trigger. It is cleared when a reconcile starts.
    waiting: Option<Lane>,
    attempts: Arc<tokio::sync::Mutex<Attempts>>,
}

#[derive(Default)]
struct Inner {
    controllers: HashMap<(Kind, Lane), UnboundedSender<Address>>,
    slots: HashMap<Address, Slot>,
}

#[derive(Default)]
pub struct Triggers(Mutex<Inner>);

impl Context {
    pub(super) fn trigger(&self, subjects: impl IntoIterator<Item = (Address, Lane)>) {
        for (subject, lane) in subjects {
            match self.cache.target_for(&subject) {
                Some(target) => self.triggers.send(subject, target, lane),
                None => {
                    self.cache.forget(&subject);
                    self.triggers.lock().slots.remove(&subject);
                }
            }
        }
    }
}

impl Triggers {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The objects that a controller should reconcile from now on.
    pub fn subscribe<K>(
        &self,
        kind: Kind,
        lane: Lane,
        store: &Store<K>,
    ) -> impl Stream<Item = watcher::Result<K>> + use<K>
    where
        K: Resource<DynamicType = ()> + Clone + 'static,
    {
        let (sender, receiver) = mpsc::unbounded();
        self.lock().controllers.insert((kind, lane), sender);
        let store = store.clone();
        receiver.filter_map(move |target: Address| {
            let found = store.get(&ObjectRef::new(&target.key.name).within(&target.namespace));
            ready(found.map(|object| Ok(K::clone(&object))))
        })
    }

    /// A standby drops all but urgent triggers. It reconciles everything when it takes over.
    fn send(&self, subject: Address, target: Address, lane: Lane) {
        let kind = target.key.kind;
        let lane = if kind == Kind::Shard { lane } else { Lane::Normal };
        let mut inner = self.lock();
        if inner.controllers.get(&(kind, lane)).is_some_and(|controller| controller.unbounded_send(target).is_ok()) {
            let slot = inner.slots.entry(subject).or_default();
            slot.waiting = slot.waiting.max(Some(lane));
        }
    }

    pub fn attempts(&self, subject: &Address) -> Arc<tokio::sync::Mutex<Attempts>> {
        self.lock().slots.entry(subject.clone()).or_default().attempts.clone()
    }

    pub fn begin_reconcile(&self, subject: &Address) {
        if let Some(slot) = self.lock().slots.get_mut(subject) {
            slot.waiting = None;
        }
    }

    pub fn has_urgent_trigger(&self, subject: &Address) -> bool {
        self.lock().slots.get(subject).is_some_and(|slot| slot.waiting == Some(Lane::Urgent))
    }

    pub fn waiting_in(&self, lane: Lane) -> usize {
        self.lock().slots.values().filter(|slot| slot.waiting == Some(lane)).count()
    }
}
