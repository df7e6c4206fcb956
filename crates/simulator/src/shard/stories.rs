//! Particular sequences, with outcomes beyond the guarantees.

use api::{Kind, keys};
use planner::plan::Step;
use protocol::Member;
use serde_json::json;

use super::{API, RECORD, REPORTS, Shard};

impl Shard {
    fn three_voters_shrinking_to(replicas: u32) -> Self {
        let mut shard = Self::settled(json!({"engine": "etcd", "replicas": 3}));
        shard.change(json!({"replicas": replicas}));
        shard.until_one_leaves();
        shard
    }

    /// Stops between the operator's decision and the leader's hearing of it.
    fn until_one_leaves(&mut self) {
        let decided = (0..100).any(|_| {
            self.tick_tablets();
            self.tick_operator();
            !self.record().tablets.values().all(Member::belongs)
        });
        assert!(decided);
    }

    fn staying_follower(&self) -> String {
        let mut tablets = self.record().tablets.iter();
        tablets.find(|(name, member)| member.belongs() && **name != self.leader()).unwrap().0.clone()
    }

    fn takes_writes(&mut self) -> bool {
        let before = self.checker.acknowledged.len();
        self.pass(1);
        self.checker.acknowledged.len() > before
    }
}

#[test]
fn a_late_report_of_an_earlier_term_or_pod_moves_no_role() {
    let mut shard = Shard::ready(3, "Sync");
    let old = shard.leader();
    let claim = shard.control.store.get(Kind::ConfigMap, REPORTS).unwrap().body["data"][&old].clone();
    for fault in [
        |shard: &mut Shard, name: &str| shard.frozen.extend([name.into()]),
        |shard: &mut Shard, name: &str| shard.control.store.delete(Kind::Pod.key(name)),
    ] {
        fault(&mut shard, &old);
        shard.pass(6);
        shard.settle();
        let (leader, term) = (shard.leader(), shard.record().term);
        assert_ne!(leader, old);
        shard.control.store.patch(Kind::ConfigMap.key(REPORTS), &json!({"data": {&old: claim}}));
        shard.control.reconcile(&mut |_, _| ());
        let labelled = shard.control.store.of_kind(Kind::Pod).filter(|pod| pod.label(keys::ROLE) == Some("leader"));
        assert_eq!(labelled.map(|pod| pod.name()).collect::<Vec<_>>(), [&leader]);
        shard.agents.get_mut(&old).unwrap().published = None;
        shard.settle();
        assert_eq!((shard.leader(), shard.record().term), (leader, term));
    }
}

#[test]
fn an_operator_with_a_view_frozen_during_a_scale_in_destroys_nothing_after_it() {
    let mut shard = Shard::ready(2, "Sync");
    shard.change(json!({"replicas": 1}));
    let mut frozen = Vec::new();
    for _ in 0..40 {
        let subject = Kind::Shard.key("db");
        frozen.push((shard.control.store.plan(&subject), shard.control.begin(&subject).0));
        shard.tick();
    }
    let destructive = |step: &Step| matches!(step, Step::Delete { .. } | Step::Evict { .. });
    assert!(
        frozen.iter().filter(|(plan, _)| plan.steps.iter().any(destructive)).count() >= 2,
        "the pod and the volume were removed"
    );
    shard.change(json!({"replicas": 2}));
    shard.settle();
    let before = shard.control.store.version;
    for (_, execution) in frozen {
        shard.control.run(execution, usize::MAX, &mut |_, _| ());
    }
    assert_eq!(shard.control.store.version, before);
}

#[test]
fn a_report_from_before_a_voter_joined_does_not_pass_for_its_leaving() {
    let alone = Shard::settled(json!({"engine": "etcd", "replicas": 1}));
    let leader = alone.leader();
    for ticks in 1..12 {
        let mut shard = alone.clone();
        shard.change(json!({"replicas": 2}));
        (0..ticks).for_each(|_| shard.tick());
        shard.change(json!({"replicas": 1}));
        shard.until_one_leaves();
        shard.blocked.push((leader.clone(), API.into()));
        let before = shard.sent.iter().rfind(|(name, report)| *name == leader && report.members.len() == 1);
        shard.replay(before.unwrap().clone());
        shard.pass(10);
        shard.settle();
    }
}

#[test]
fn a_voter_that_dies_during_a_scale_in_goes_before_one_that_lives() {
    let mut shard = Shard::three_voters_shrinking_to(1);
    shard.lost.insert(shard.staying_follower());
    shard.pass(30);
    assert!(shard.takes_writes());
    assert_eq!(shard.members.len(), 1, "although the node never came back");
    shard.settle();
}

#[test]
fn a_voter_stays_while_the_majority_needs_it() {
    let mut shard = Shard::three_voters_shrinking_to(2);
    shard.lost.insert(shard.staying_follower());
    shard.pass(30);
    assert!(shard.takes_writes());
    let message = shard.object().text("/status/orphanedTablets/0/message").unwrap();
    assert!(message.ends_with(&format!("waiting until {} is healthy", shard.staying_follower())), "{message}");
    shard.settle();
}

#[test]
fn a_voter_that_has_left_gets_no_new_pod() {
    let mut shard = Shard::settled(json!({"engine": "etcd", "replicas": 5}));
    shard.change(json!({"replicas": 1}));
    for _ in 0..100 {
        shard.control.reconcile(&mut |step, store| {
            assert!(!matches!(step, Step::Create(pod) if pod.kind == Kind::Pod), "{} is made", step.key());
            shard.checker.wrote(step, store)
        });
        shard.tick();
    }
    assert_eq!(shard.members.len(), 1);
}

#[test]
fn a_leaving_voter_gets_its_pod_back_until_it_has_left() {
    let mut shard = Shard::settled(json!({"engine": "etcd", "replicas": 2}));
    let follower = shard.staying_follower();
    shard.change(json!({"replicas": 1}));
    shard.until_one_leaves();
    shard.control.store.remove(&Kind::Pod.key(follower));
    shard.settle();
}

#[test]
fn a_disk_that_is_lost_during_a_scale_in_costs_no_majority() {
    let mut shard = Shard::three_voters_shrinking_to(2);
    shard.lose_disk(&shard.staying_follower());
    shard.settle();
}

#[test]
fn an_ephemeral_shard_does_not_begin_again_while_its_voters_have_the_data() {
    let voters = json!([{"name": "side", "type": "Voter", "replicas": 2}]);
    let storage = json!({"ephemeral": true});
    let mut shard = Shard::settled(json!({"engine": "etcd", "replicas": 1, "pools": voters, "storage": storage}));
    shard.lose_disk(&shard.leader());
    shard.settle();
    assert_eq!(shard.record().refounded, 0);
}

#[test]
fn one_bad_link_does_not_unseat_the_leader() {
    let mut shard = Shard::ready(3, "Sync");
    let (leader, term) = (shard.leader(), shard.record().term);
    let follower = shard.names().into_iter().find(|name| *name != leader).unwrap();
    shard.blocked = vec![(follower.clone(), leader.clone()), (leader, follower)];
    shard.pass(20);
    assert_eq!(shard.record().term, term);
    assert!(shard.object().true_condition("Degraded").is_some());
}

#[test]
fn a_leader_whose_engine_crashes_while_the_operator_is_down_carries_on() {
    let mut shard = Shard::ready(3, "Sync");
    shard.control.down = true;
    shard.crash_engine(&shard.leader());
    let before = shard.checker.acknowledged.len();
    shard.pass(10);
    assert!(shard.checker.acknowledged.len() > before);
    shard.settle();
}

#[test]
fn a_leader_that_hands_over_to_an_operator_that_has_died_carries_on() {
    let mut shard = Shard::ready(3, "Sync");
    shard.control.store.patch(Kind::Switchover.key("move"), &json!({"spec": {"shard": "db", "timeout": "10s"}}));
    while shard.record().hand_over_to.is_none() {
        shard.tick();
    }
    shard.control.down = true;
    shard.pass(10);
    let before = shard.checker.acknowledged.len();
    shard.pass(10);
    assert_eq!(shard.checker.acknowledged.len(), before + 40, "a write in every tick");
    shard.settle();
}

#[test]
fn an_asynchronous_leader_whose_pod_is_deleted_hands_every_write_over() {
    let mut shard = Shard::ready(3, "Async");
    let old = shard.leader();
    shard.tick();
    shard.control.store.delete(Kind::Pod.key(&old));
    shard.settle();
    assert_ne!(shard.leader(), old);
    let log = shard.log(&shard.leader());
    let lost: Vec<_> = shard.checker.acknowledged.iter().filter(|write| !log.contains(write)).collect();
    assert!(lost.is_empty(), "{lost:?}");
}

#[test]
fn an_operator_that_still_sees_a_deleted_shard_leaves_its_successor_alone() {
    let mut shard = Shard::ready(1, "Sync");
    let (key, spec) = (Kind::Shard.key("db"), shard.object().at("/spec").clone());
    shard.change(json!({"storage": {"whenDeleted": "Delete"}}));
    let old = shard.object().clone();
    shard.control.store.remove(&key);
    shard.change(spec);
    shard.settle();
    shard.control.store.world.objects.insert(key.clone(), Some(old));
    assert_eq!(shard.control.store.plan(&key).writes().next(), None);
}

#[test]
fn a_switchover_of_a_shard_with_a_damaged_record_fails_and_says_why() {
    let mut shard = Shard::ready(2, "Sync");
    shard.control.store.patch(Kind::ConfigMap.key(RECORD), &json!({"data": {"record": "{"}}));
    shard.control.store.patch(Kind::Switchover.key("move"), &json!({"spec": {"shard": "db"}}));
    shard.control.reconcile(&mut |_, _| ());
    let request = shard.control.store.get(Kind::Switchover, "move").unwrap();
    assert_eq!(request.text("/status/phase"), Some("Failed"));
    assert!(request.text("/status/message").unwrap().contains("is damaged"));
}

#[test]
fn an_old_leader_that_is_slow_to_rejoin_after_a_rollouts_switchover_is_evicted_like_the_others() {
    let mut shard = Shard::ready(3, "Sync");
    let (old, mut evictions) = (shard.leader(), Vec::new());
    shard.change(json!({"image": "b"}));
    for _ in 0..200 {
        shard.control.reconcile(&mut |step, store| {
            if matches!(step, Step::Delete { .. } | Step::Evict { .. }) && step.key() == Kind::Pod.key(&old) {
                evictions.push(matches!(step, Step::Evict { .. }));
            }
            shard.checker.wrote(step, store)
        });
        shard.tick();
        if shard.leader() != old && evictions.is_empty() {
            shard.frozen.insert(old.clone());
        }
    }
    assert_eq!(evictions, [true], "one eviction and no deletion");
    shard.settle();
}

#[test]
fn an_outdated_leader_that_is_lost_holds_up_no_other_disruption() {
    let mut shard = Shard::ready(3, "Sync");
    let old = shard.leader();
    shard.change(json!({"image": "b"}));
    let image = |shard: &Shard, name: &String| {
        let pod = shard.control.store.get(Kind::Pod, name).filter(|pod| pod.true_condition("Ready").is_some());
        pod.and_then(|pod| pod.text("/spec/containers/0/image").map(String::from))
    };
    assert!((0..400).any(|_| {
        shard.tick_tablets();
        shard.tick_operator();
        shard.record().tablets.keys().all(|name| *name == old || image(&shard, name).as_deref() == Some("b"))
    }));
    shard.lost.insert(old.clone());
    shard.pass(20);
    assert_ne!(shard.leader(), old);
    assert_eq!(shard.record().lock, None);
    shard.settle();
}

#[test]
fn replacing_a_dead_voter_frees_the_one_that_waits_for_it() {
    let mut shard = Shard::three_voters_shrinking_to(2);
    let dead = shard.staying_follower();
    shard.lost.insert(dead.clone());
    shard.pass(30);
    assert_eq!(shard.members.len(), 3);
    shard.control.store.patch(Kind::Pod.key(&dead), &json!({"metadata": {"annotations": {keys::REPLACE: "true"}}}));
    shard.pass(60);
    assert!(shard.takes_writes());
    assert!(
        shard.members.len() == 2 && shard.members.iter().all(|member| member.tablet != dead),
        "{:?}",
        shard.members
    );
    shard.settle();
}

#[test]
fn a_promotion_that_fails_on_every_tablet_is_named_and_loses_nothing() {
    for (replicas, durability) in [(3, "Sync"), (2, "Sync"), (1, "Async")] {
        let mut shard = Shard::ready(replicas, durability);
        shard.promotions_fail = true;
        shard.crash_engine(&shard.leader());
        let term = shard.record().term;
        shard.pass(120);
        let ready = shard.object().condition("Ready").unwrap();
        assert!(ready["status"] == "False" && ready.to_string().contains("taking up writes"), "{ready}");
        assert!(shard.record().term < term + 60, "elections storm: {} terms", shard.record().term - term);
        shard.settle();
    }
}
