//! One kind's reflector, with the results of our own writes laid over it until its watch has caught up.

use std::collections::HashMap;
use std::sync::Arc;

use api::{Kind, Object};
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::Event;
use runtime::client::{Change, version};

use super::stored::{Stored, reference};
use crate::controller::Address;

/// How an object looks before and after a change.
pub struct Transition {
    pub address: Address,
    pub old: Option<Arc<Stored>>,
    pub new: Option<Arc<Stored>>,
    /// Whether the watch has delivered it for the first time.
    pub is_new_to_watch: bool,
}

pub struct Reflector {
    writer: Writer<Stored>,
    store: Store<Stored>,
    is_listing: bool,
    /// How many listings have begun, and the newest version that the watch has delivered.
    listings: u64,
    version: u64,
    /// Objects that are newer than the store's, each with the value of `listings` when it was seen.
    ahead: HashMap<Address, (Arc<Stored>, u64)>,
}

impl Reflector {
    pub fn new(kind: Kind) -> Self {
        let writer = Writer::new(kind);
        Self { store: writer.as_reader(), writer, is_listing: false, listings: 0, version: 0, ahead: HashMap::new() }
    }

    pub fn get(&self, address: &Address) -> Option<Arc<Stored>> {
        self.ahead.get(address).map(|(own, _)| own.clone()).or_else(|| self.watched(address))
    }

    /// The object as the watch delivered it, without our own later writes.
    pub fn watched(&self, address: &Address) -> Option<Arc<Stored>> {
        self.store.get(&reference(address))
    }

    pub fn all(&self) -> impl Iterator<Item = Arc<Stored>> {
        let watched = self.store.state().into_iter().filter(|stored| !self.ahead.contains_key(&stored.address));
        watched.chain(self.ahead.values().map(|(own, _)| own.clone()))
    }

    /// A version that is known already, from our own write or an earlier listing, is not compressed or held twice.
    fn stored(&self, object: &Object) -> Stored {
        match self.get(&Address::new(object.namespace(), object.key())) {
            Some(known) if known.version == version(object) => Stored::clone(&known),
            _ => Stored::new(object),
        }
    }

    pub fn apply(&mut self, change: &Change) -> Vec<Transition> {
        let event = watcher_event(change, self.is_listing, |object| self.stored(object));
        self.is_listing = continues_listing(&event);
        match &event {
            Event::Init => {
                self.listings += 1;
                self.writer.apply_watcher_event(&event);
                Vec::new()
            }
            Event::InitApply(stored) => {
                self.writer.apply_watcher_event(&event);
                // The store takes a listing in only at its end, and an election should not wait for that.
                if self.listings > 1 { self.overlay(stored.clone()).into_iter().collect() } else { Vec::new() }
            }
            Event::InitDone => self.finish_listing(),
            Event::Apply(stored) | Event::Delete(stored) => {
                let address = stored.address.clone();
                let (old, is_new_to_watch) = (self.get(&address), self.watched(&address).is_none());
                self.writer.apply_watcher_event(&event);
                self.version = self.version.max(stored.version);
                if self.ahead.get(&address).is_some_and(|(own, _)| own.version <= stored.version) {
                    self.ahead.remove(&address);
                }
                vec![Transition { new: self.get(&address), address, old, is_new_to_watch }]
            }
        }
    }

    fn finish_listing(&mut self) -> Vec<Transition> {
        let mut before: HashMap<Address, (Arc<Stored>, bool)> = HashMap::new();
        for old in self.all() {
            before.insert(old.address.clone(), (old.clone(), self.watched(&old.address).is_some()));
        }
        self.writer.apply_watcher_event(&Event::InitDone);
        self.version = self.store.state().iter().map(|stored| stored.version).fold(self.version, u64::max);
        // Only what was learnt during this listing can be newer than it.
        self.ahead.retain(|address, (own, listings)| {
            *listings == self.listings
                && self.store.get(&reference(address)).is_none_or(|listed| listed.version < own.version)
        });

        let mut transitions = Vec::new();
        for new in self.all() {
            let (old, was_watched) = before.remove(&new.address).unzip();
            let is_new_to_watch = was_watched != Some(true);
            transitions.push(Transition { address: new.address.clone(), old, new: Some(new), is_new_to_watch });
        }
        let gone = before.into_iter();
        transitions.extend(gone.map(|(address, (old, _))| Transition {
            address,
            old: Some(old),
            new: None,
            is_new_to_watch: false,
        }));
        transitions
    }

    pub fn note_own_write(&mut self, written: Stored) -> Option<Transition> {
        // If the watch is past this version it has delivered it, and perhaps its deletion.
        if written.version <= self.version { None } else { self.overlay(written) }
    }

    fn overlay(&mut self, new: Stored) -> Option<Transition> {
        let (address, new) = (new.address.clone(), Arc::new(new));
        let old = self.get(&address);
        if old.as_ref().is_some_and(|old| old.version >= new.version) {
            return None;
        }
        self.ahead.insert(address.clone(), (new.clone(), self.listings));
        Some(Transition { address, old, new: Some(new), is_new_to_watch: false })
    }
}

/// A change as a reflector takes it.
pub fn watcher_event<T>(change: &Change, is_listing: bool, convert: impl FnOnce(&Object) -> T) -> Event<T> {
    match change {
        Change::Listing => Event::Init,
        Change::Listed => Event::InitDone,
        Change::Applied(object) if is_listing => Event::InitApply(convert(object)),
        Change::Applied(object) => Event::Apply(convert(object)),
        Change::Deleted(object) => Event::Delete(convert(object)),
    }
}

pub fn continues_listing<T>(event: &Event<T>) -> bool {
    matches!(event, Event::Init | Event::InitApply(_))
}
