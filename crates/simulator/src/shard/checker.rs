//! The guarantees, held against what clients, volumes and the API server show. It shares no logic with the planners.

use std::collections::{BTreeMap, BTreeSet};

use agent::tablet::EngineMember;
use api::engine::Coordination;
use api::{Kind, Object, keys};
use planner::plan::Step;
use planner::plan::preview::Store;
use protocol::{LockHolder, Membership, PoolType, ShardRecord};

use super::agents::{Entry, Volume};
use super::read_record;

#[derive(Clone, Default)]
pub struct Checker {
    pub acknowledged: Vec<Entry>,
    /// Set once an asynchronous shard has met a fault that nobody planned.
    pub may_lose: bool,
    coordination: Coordination,
    record: ShardRecord,
    bootstrapped: bool,
    /// The password in each Secret.
    passwords: BTreeMap<String, Option<String>>,
    retired: BTreeSet<String>,
    /// The pod that was last evicted for a restart, until its successor is ready.
    evicted: Option<(String, String)>,
}

impl Checker {
    pub fn new(coordination: Coordination) -> Self {
        Self { coordination, ..Self::default() }
    }

    pub fn acknowledge(&mut self, leader: &str, log: &[Entry]) {
        let (entry, last) = (*log.last().unwrap(), self.acknowledged.last().map_or(0, |last| last.term));
        assert!(
            entry.term >= last,
            "guarantee 2: {leader} acknowledged a write of term {} after one of term {last}",
            entry.term
        );
        // Within a term a log only grows, so its newest write vouches for the rest.
        let mut recent = self.acknowledged.iter().rev().take(if entry.term == last { 1 } else { usize::MAX });
        let lost = recent.find(|entry| log.binary_search(entry).is_err());
        assert!(self.may_lose || lost.is_none(), "guarantee 1: {leader} leads without the acknowledged write {lost:?}");
        self.acknowledged.push(entry);
    }

    pub fn initializes(&self, tablet: &str) {
        assert!(!self.bootstrapped, "guarantee 5: {tablet} creates new data in a shard that has some");
    }

    pub fn removes(&self, member: &EngineMember, up: usize, voters: usize) {
        assert!(up * 2 > voters, "guarantee 3: without {member:?}, only {up} of {voters} voters are up");
    }

    pub fn wipes(&self, tablet: &str, votes: bool) {
        assert!(!votes, "guarantee 3: {tablet} gives up its data while it votes");
    }

    pub fn volumes(&self, volumes: &BTreeMap<String, Volume>, members: &[EngineMember]) {
        let robbed = members.iter().find(|member| !member.learner && !volumes.contains_key(&member.tablet));
        assert!(robbed.is_none(), "guarantee 3: the volume of {robbed:?}, which still votes, is gone");
        let Some(last) = self.acknowledged.last() else { return };
        let kept = volumes.values().filter_map(|volume| volume.log.as_ref()).any(|log| log.binary_search(last).is_ok());
        assert!(self.may_lose || kept, "guarantee 3: no volume has the acknowledged write {last:?} any more");
    }

    pub fn pods(&mut self, store: &Store) {
        let is_back = |pod: &Object, old: &str| pod.uid() != old && pod.true_condition("Ready").is_some();
        self.evicted.take_if(|(name, old)| store.get(Kind::Pod, name).is_some_and(|pod| is_back(pod, old)));
    }

    pub fn wrote(&mut self, step: &Step, store: &Store) {
        let key = step.key();
        match (key.kind, step) {
            (Kind::ConfigMap, _) if key.name.ends_with("record") => self.recorded(read_record(store).unwrap()),
            (Kind::Secret, _) if ["db-admin", "db-credentials"].contains(&key.name.as_str()) => {
                let password = store.at(&key).and_then(|secret| secret.secret("password"));
                let first = self.passwords.entry(key.name.clone()).or_insert(password.clone());
                assert!(password.is_some() && password == *first, "guarantee 5: the password in {key} is made twice");
            }
            (Kind::PersistentVolumeClaim, Step::Delete { .. }) => {
                let in_use =
                    self.record.tablets.get(&key.name).is_some_and(|member| member.membership != Membership::Leaving);
                assert!(!in_use, "guarantee 3: the volume of {}, which is a member, is deleted", key.name);
            }
            (Kind::Pod, Step::Evict { pod, uid, successor: Some(_) }) => {
                let other = self.away().filter(|name| *name != pod).or(self.record.hand_over_to.as_ref());
                assert!(other.is_none(), "guarantee 4: {pod} is evicted while {other:?} is being disrupted");
                self.evicted = Some((pod.clone(), uid.clone()));
            }
            _ => {}
        }
    }

    /// The desired tablet that has yet to return from a restart.
    fn away(&self) -> Option<&String> {
        let (name, _) = self.evicted.as_ref()?;
        (self.record.tablets.get(name)?.membership == Membership::Desired).then_some(name)
    }

    fn recorded(&mut self, record: ShardRecord) {
        let before = std::mem::replace(&mut self.record, record);
        let record = &self.record;
        self.bootstrapped |= !record.is_bootstrapping();
        assert!(record.term >= before.term, "guarantee 2: the term falls");
        let changed = record.leader().zip(before.leader()).is_some_and(|(new, old)| new != old);
        assert!(!changed || record.term > before.term, "guarantee 2: one term has two leaders");
        let away = self.away();
        for (name, member) in record.tablets.iter().filter(|(_, member)| member.membership == Membership::Leaving) {
            let begins = before.tablets.get(name).is_some_and(|old| old.membership != member.membership);
            assert!(!begins || away.is_none(), "guarantee 4: {name} is turned down while {away:?} restarts");
        }
        if let Some(leader) = record.leader() {
            assert!(record.tablets.contains_key(leader), "guarantee 3: the leader is no member");
            let leaves = |record: &ShardRecord| {
                record.tablets.get(leader).is_some_and(|member| member.membership == Membership::Leaving)
            };
            // A consensus engine may elect a member that is on its way out.
            let excused = self.coordination == Coordination::Consensus && leaves(&before);
            assert!(!leaves(record) || excused, "guarantee 3: the leader is turned down");
            let begins = record.lock.as_ref().filter(|lock| lock.begun && before.lock.as_ref() != Some(lock));
            let restarts = begins
                .is_some_and(|lock| matches!(&lock.purpose, LockHolder::Restart { tablet, .. } if tablet == leader));
            let has_successor = record.tablets.iter().any(|(name, member)| {
                name != leader && member.membership != Membership::Leaving && member.kind == PoolType::Replica
            });
            assert!(!(restarts && has_successor), "guarantee 4: the leader is restarted without a switchover");
        }
        self.retired.extend(before.tablets.keys().filter(|name| !record.tablets.contains_key(*name)).cloned());
        assert!(
            record.tablets.keys().all(|name| !self.retired.contains(name)),
            "guarantee 5: a retired name is used again"
        );
    }

    /// Once converged, what exists is what the spec asks for.
    pub fn at_rest(&self, store: &Store, replicas: usize, voters: &[EngineMember]) {
        let members: Vec<&str> = self.record.tablets.keys().map(String::as_str).collect();
        assert_eq!(members.len(), replicas, "guarantee 6: it ends with {members:?}");
        if self.coordination == Coordination::Consensus {
            let voting: BTreeSet<&str> =
                voters.iter().filter(|voter| !voter.learner).map(|voter| &*voter.tablet).collect();
            assert!(
                voters.len() == replicas && voting.iter().eq(&members),
                "guarantee 6: the engine ends with {voters:?}"
            );
        }
        let durable = store.get(Kind::Shard, "db").unwrap().at("/spec/storage/ephemeral") != true;
        for kind in [Kind::Pod].into_iter().chain(durable.then_some(Kind::PersistentVolumeClaim)) {
            let in_use = store.of_kind(kind).filter(|object| object.annotation(keys::RETIRED).is_none());
            let in_use = in_use.filter(|object| object.label(keys::POOLER).is_none());
            assert_eq!(
                in_use.map(Object::name).collect::<Vec<_>>(),
                members,
                "guarantee 6: a {kind:?} is left over or missing"
            );
        }
        let selected = store.get(Kind::Service, "db-leader").unwrap().at("/spec/selector")[keys::TABLET].as_str();
        assert_eq!(selected, self.record.leader(), "guarantee 6: the Service points elsewhere");
        let open = store.of_kind(Kind::Switchover).find(|request| request.text("/status/finishedAt").is_none());
        assert!(open.is_none(), "guarantee 8: {open:?} never ends");
    }
}
