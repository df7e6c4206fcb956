//! The group's shards, and which of them has each key.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use protocol::KeyRange;
use protocol::router::ShardAccess;

use crate::gate::Gate;
use crate::lock;

/// The first eight bytes of a key's id. No range has a longer bound.
pub type KeyId = u64;

pub fn key_id(text: &[u8]) -> KeyId {
    let digest = ring::digest::digest(&ring::digest::SHA256, text);
    digest.as_ref().first_chunk().map_or(0, |start| KeyId::from_be_bytes(*start))
}

/// The followers of which `acks` must have a write, if every election is to find it.
#[derive(Clone, Default, PartialEq)]
pub struct Quorum {
    pub acks: usize,
    pub members: Vec<IpAddr>,
    /// How many other servers may follow the leader.
    pub outsiders: usize,
}

#[derive(Clone)]
pub struct Tablet {
    /// As its leader's engine knows it.
    pub name: String,
    pub address: SocketAddr,
}

/// A shard's leader, or one of its followers. `P` is the engine's pool of connections.
pub struct Shard<P> {
    pub id: u64,
    pub name: String,
    pub range: KeyRange,
    pub start: KeyId,
    pub gate: Arc<Gate>,
    pub pool: P,
    /// Only a follower has one.
    pub leader: Option<Arc<Self>>,
    /// As the record lists them.
    followers: Mutex<Vec<Tablet>>,
    quorum: Mutex<Arc<Quorum>>,
    /// Whether it may still hold copies of its siblings' rows.
    is_trimming: AtomicBool,
}

impl<P> Shard<P> {
    fn new(name: &str, range: &KeyRange, pool: P) -> Self {
        Self {
            id: crate::next_id(),
            name: name.into(),
            range: range.clone(),
            start: KeyId::try_from(range.ids().start).unwrap_or(KeyId::MAX),
            gate: Arc::default(),
            pool,
            leader: None,
            followers: Mutex::default(),
            quorum: Mutex::default(),
            is_trimming: AtomicBool::new(true),
        }
    }

    pub fn follower(self: &Arc<Self>, address: SocketAddr, pool: P) -> Arc<Self> {
        let follower = Self { leader: Some(self.clone()), ..Self::new(&self.name, &self.range, pool) };
        follower.gate.resume(address);
        follower.into()
    }

    pub fn follows(&self, leader: &Self) -> bool {
        self.leader.as_ref().is_some_and(|own| own.id == leader.id)
    }

    pub fn followers(&self) -> Vec<Tablet> {
        lock(&self.followers).clone()
    }

    pub fn set_followers(&self, tablets: &[Tablet]) {
        tablets.clone_into(&mut lock(&self.followers));
    }

    pub fn quorum(&self) -> Arc<Quorum> {
        lock(&self.quorum).clone()
    }

    pub fn set_quorum(&self, quorum: Quorum) {
        *lock(&self.quorum) = quorum.into();
    }

    pub fn is_trimming(&self) -> bool {
        self.is_trimming.load(Relaxed)
    }

    pub fn set_trimming(&self, is_trimming: bool) {
        self.is_trimming.store(is_trimming, Relaxed);
    }
}

/// The shards that serve, in the order of their ranges. There is at least one.
pub struct Layout<P> {
    pub shards: Vec<Arc<Shard<P>>>,
    is_outdated: AtomicBool,
}

impl<P> Layout<P> {
    pub fn new(shards: Vec<Arc<Shard<P>>>) -> Arc<Self> {
        Arc::new(Self { shards, is_outdated: AtomicBool::new(false) })
    }

    pub fn outdate(&self) {
        self.is_outdated.store(true, Relaxed);
    }

    pub fn first(&self) -> &Arc<Shard<P>> {
        &self.shards[0]
    }

    pub fn is_sharded(&self) -> bool {
        self.shards.len() > 1
    }

    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    /// The place in `shards` of the one that has a key.
    pub fn place_of(&self, key: KeyId) -> usize {
        self.shards.partition_point(|shard| shard.start <= key).saturating_sub(1)
    }

    pub fn shard_of(&self, key: KeyId) -> &Arc<Shard<P>> {
        &self.shards[self.place_of(key)]
    }

    /// A shard that takes queries now, if there is one. `preference` spreads callers over them.
    pub fn any(&self, preference: u64) -> &Arc<Shard<P>> {
        let (before, after) = self.shards.split_at((preference % self.shards.len() as u64) as usize);
        after.iter().chain(before).find(|shard| shard.gate.is_open()).unwrap_or(&after[0])
    }
}

pub struct Topology<P>(Mutex<State<P>>);

struct State<P> {
    known: Vec<Arc<Shard<P>>>,
    layout: Option<Arc<Layout<P>>>,
}

impl<P> Default for Topology<P> {
    fn default() -> Self {
        Self(Mutex::new(State { known: Vec::new(), layout: None }))
    }
}

impl<P> Topology<P> {
    /// `None` until the shards cover every key.
    pub fn layout(&self) -> Option<Arc<Layout<P>>> {
        lock(&self.0).layout.clone()
    }

    /// Those that serve, and a split's children before they do.
    pub fn known(&self) -> Vec<Arc<Shard<P>>> {
        lock(&self.0).known.clone()
    }

    /// `split` names the shards whose children have taken over.
    pub fn update(&self, shards: &[ShardAccess], split: &BTreeSet<String>, pool: impl Fn(&ShardAccess) -> P) {
        let mut state = lock(&self.0);
        let keep = |access: &ShardAccess| state.known.iter().find(|shard| shard.name == access.name).cloned();
        let known: Vec<_> = shards
            .iter()
            .map(|it| keep(it).unwrap_or_else(|| Shard::new(&it.name, &it.range, pool(it)).into()))
            .collect();
        let serves = serving(shards, split);
        let mut serving: Vec<_> = known.iter().filter(|shard| serves.contains(shard.name.as_str())).cloned().collect();
        serving.sort_by_key(|shard| shard.start);
        let before = state.layout.as_ref().map_or(&[][..], |layout| &layout.shards);
        let is_same = before.iter().map(Arc::as_ptr).eq(serving.iter().map(Arc::as_ptr));
        if KeyRange::check_partition(serving.iter().map(|shard| &shard.range)).is_err() {
            return;
        }
        state.known = known;
        if is_same {
            return;
        }
        if let Some(before) = state.layout.replace(Layout::new(serving)) {
            before.outdate();
            before.shards.iter().filter(|it| !serves.contains(it.name.as_str())).for_each(|it| it.gate.retire());
        }
    }
}

/// A split's children serve from its cut-over on, which a router sees before the operator can tell it.
fn serving<'a>(shards: &'a [ShardAccess], split: &BTreeSet<String>) -> BTreeSet<&'a str> {
    let has_children = |name: &String| shards.iter().any(|shard| shard.parent.as_ref() == Some(name));
    let serves = |shard: &&ShardAccess| match &shard.parent {
        Some(parent) => split.contains(parent),
        None => !(split.contains(&shard.name) && has_children(&shard.name)),
    };
    shards.iter().filter(serves).map(|shard| shard.name.as_str()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gate::Priority;

    #[test]
    fn children_take_their_parents_keys_together_and_only_at_the_cut_over() {
        let shard = |range: &str, parent: Option<&str>| ShardAccess {
            name: range.into(),
            range: range.parse().unwrap(),
            parent: parent.map(Into::into),
            ..ShardAccess::default()
        };
        let shards = [shard("80-", None), shard("-80", None), shard("-40", Some("-80")), shard("40-80", Some("-80"))];
        let topology = Topology::default();
        topology.update(&shards, &BTreeSet::new(), |_| ());
        let before = topology.layout().unwrap();
        assert_eq!(before.shard_of(0x40 << 56).name, "-80");

        topology.update(&shards, &["-80".into()].into(), |_| ());
        let after = topology.layout().unwrap();
        let owners = [0, (0x40 << 56) - 1, 0x40 << 56, u64::MAX].map(|key| after.shard_of(key).name.as_str());
        assert_eq!(owners, ["-40", "-40", "40-80", "80-"]);
        assert!(before.is_outdated() && before.first().gate.try_enter(Priority::New).is_err());
        assert!(Arc::ptr_eq(&before.shards[1], &after.shards[2]));
    }
}
