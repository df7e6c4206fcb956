//! What the watches have seen, indexed by the resources that it matters to.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use serde_json::json;

use super::Subject;
use crate::{
    api::object::{Key, Kind, Object},
    client::{Change, version},
    plan,
};

/// An object's address has the same form as a subject's. Nodes have an empty namespace.
type Address = Subject;

fn address(namespace: &str, key: &Key) -> Address {
    Address { namespace: if key.kind == Kind::Node { String::new() } else { namespace.into() }, key: key.clone() }
}

struct Entry {
    version: u64,
    /// Text takes a fraction of the memory that a parsed tree does.
    json: Arc<str>,
    subjects: Vec<Key>,
    /// The listing that last mentioned it.
    listing: u64,
}

#[derive(Default)]
struct Progress {
    /// The newest version that the watch has delivered.
    version: u64,
    listing: u64,
}

#[derive(Default)]
struct Inner {
    entries: HashMap<Address, Entry>,
    progress: HashMap<Kind, Progress>,
    /// The objects that name each subject.
    related: HashMap<Subject, BTreeSet<Key>>,
    /// What else each subject's last plan looked up, and the reverse.
    reads: HashMap<Subject, BTreeSet<Key>>,
    readers: HashMap<Address, BTreeSet<Subject>>,
}

#[derive(Default)]
pub struct Cache(Mutex<Inner>);

impl Cache {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the subjects that the change bears on.
    pub fn take_in(&self, kind: Kind, change: Change) -> BTreeSet<Subject> {
        let mut inner = self.lock();
        let progress = inner.progress.entry(kind).or_default();
        if let Change::Applied(object) | Change::Deleted(object) = &change {
            progress.version = progress.version.max(version(object));
        }
        progress.listing += u64::from(matches!(change, Change::Listing));
        let listing = progress.listing;
        match change {
            Change::Listing => BTreeSet::new(),
            Change::Applied(object) => inner.insert(object, listing),
            Change::Deleted(object) => {
                let address = address(object.namespace(), &object.key());
                // Our own write may already have put a successor there.
                let superseded = inner.entries.get(&address).is_some_and(|entry| entry.version > version(&object));
                if superseded { BTreeSet::new() } else { inner.remove(&address) }
            }
            Change::Listed => {
                let gone =
                    inner.entries.iter().filter(|(address, entry)| address.key.kind == kind && entry.listing < listing);
                let gone: Vec<Address> = gone.map(|(address, _)| address.clone()).collect();
                gone.iter().flat_map(|address| inner.remove(address)).collect()
            }
        }
    }

    /// Takes in the result of our own write ahead of the watch, so that the next plan sees it.
    pub fn write_through(&self, object: Object) -> BTreeSet<Subject> {
        let watched = object.kind.is_ours() || object.label(crate::api::keys::MANAGED).is_some();
        let mut inner = self.lock();
        match inner.progress.get(&object.kind) {
            // If the watch is past this version it has delivered it, and perhaps its deletion.
            Some(&Progress { version: seen, listing }) if watched && version(&object) > seen => {
                inner.insert(object, listing)
            }
            _ => BTreeSet::new(),
        }
    }

    /// The objects that name `subject`, and those that its last plan looked up.
    pub fn snapshot(&self, subject: &Subject) -> BTreeMap<Key, Option<Object>> {
        let inner = self.lock();
        let keys = inner.related.get(subject).into_iter().chain(inner.reads.get(subject)).flatten();
        let texts: Vec<_> = keys
            .filter_map(|key| Some((key.clone(), inner.entries.get(&address(&subject.namespace, key))?.json.clone())))
            .collect();
        drop(inner);
        texts.into_iter().filter_map(|(key, json)| Some((key.clone(), Some(parse(key.kind, &json)?)))).collect()
    }

    /// Looks an object up, and has `subject` told of its changes from now on.
    pub fn read(&self, subject: &Subject, key: &Key) -> Option<Object> {
        let (address, mut inner) = (address(&subject.namespace, key), self.lock());
        inner.reads.entry(subject.clone()).or_default().insert(key.clone());
        inner.readers.entry(address.clone()).or_default().insert(subject.clone());
        parse(key.kind, &inner.entries.get(&address)?.json)
    }

    /// Every object of a kind. `subject` is told of all their changes from now on.
    pub fn read_all(&self, subject: &Subject, kind: Kind) -> Vec<Object> {
        self.read(subject, &kind.every());
        let (scope, inner) = (address(&subject.namespace, &kind.every()).namespace, self.lock());
        let entries =
            inner.entries.iter().filter(|(address, _)| address.key.kind == kind && address.namespace == scope);
        let texts: Vec<_> = entries.map(|(_, entry)| entry.json.clone()).collect();
        drop(inner);
        texts.iter().filter_map(|json| parse(kind, json)).collect()
    }

    /// Every object of a kind in every namespace, parsed one at a time.
    pub fn everywhere(&self, kind: Kind) -> impl Iterator<Item = Object> + use<> {
        let inner = self.lock();
        let entries = inner.entries.iter().filter(|(address, _)| address.key.kind == kind);
        let texts: Vec<_> = entries.map(|(_, entry)| entry.json.clone()).collect();
        texts.into_iter().filter_map(move |json| parse(kind, &json))
    }

    /// Forgets the look-ups that `subject` no longer makes, or that its own objects cover.
    pub fn keep_reads(&self, subject: &Subject, wanted: &BTreeSet<Key>) {
        let inner = &mut *self.lock();
        let related = inner.related.get(subject);
        let reads = inner.reads.remove(subject).unwrap_or_default();
        let (kept, dropped): (BTreeSet<Key>, _) = reads
            .into_iter()
            .partition(|key| wanted.contains(key) && related.is_none_or(|related| !related.contains(key)));
        for key in dropped {
            unlink(&mut inner.readers, &address(&subject.namespace, &key), subject);
        }
        if !kept.is_empty() {
            inner.reads.insert(subject.clone(), kept);
        }
    }
}

impl Inner {
    fn insert(&mut self, mut object: Object, listing: u64) -> BTreeSet<Subject> {
        let (address, version) = (address(object.namespace(), &object.key()), version(&object));
        trim(&mut object);
        let json: Arc<str> = object.body.to_string().into();
        if let Some(known) =
            self.entries.get_mut(&address).filter(|known| known.version >= version || known.json == json)
        {
            known.listing = listing;
            return BTreeSet::new();
        }
        let mut affected = self.remove(&address);
        let subjects = plan::subjects(&object);
        for key in &subjects {
            let subject = Subject { namespace: address.namespace.clone(), key: key.clone() };
            self.related.entry(subject.clone()).or_default().insert(address.key.clone());
            affected.insert(subject);
        }
        self.entries.insert(address, Entry { version, json, subjects, listing });
        affected
    }

    fn remove(&mut self, address: &Address) -> BTreeSet<Subject> {
        let every = Address { namespace: address.namespace.clone(), key: address.key.kind.every() };
        let mut affected: BTreeSet<Subject> =
            [address, &every].into_iter().filter_map(|read| self.readers.get(read)).flatten().cloned().collect();
        for key in self.entries.remove(address).into_iter().flat_map(|entry| entry.subjects) {
            let subject = Subject { namespace: address.namespace.clone(), key };
            unlink(&mut self.related, &subject, &address.key);
            affected.insert(subject);
        }
        affected
    }
}

fn unlink<V: Ord>(index: &mut HashMap<Subject, BTreeSet<V>>, from: &Subject, value: &V) {
    if index.get_mut(from).is_some_and(|values| values.remove(value) && values.is_empty()) {
        index.remove(from);
    }
}

fn parse(kind: Kind, json: &str) -> Option<Object> {
    Some(Object { kind, body: serde_json::from_str(json).ok()? })
}

/// A node's heartbeats and images are large, change often and decide nothing.
fn trim(object: &mut Object) {
    if object.kind == Kind::Node {
        let ready = object.condition("Ready").map(|ready| json!({"type": "Ready", "status": ready["status"]}));
        let metadata = json!({"name": object.name(), "labels": object.at("/metadata/labels")});
        object.body = json!({"metadata": metadata, "spec": object.at("/spec"), "status": {"conditions": [ready]}});
    }
}
