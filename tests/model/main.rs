//! The planners against a model, for faults that the sandbox cannot stage: stale views, late reports, lost replies.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod api;
mod pool;
mod shard;

use std::time::Duration;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::json;
use shardwright::{
    api::{
        engine::Coordination,
        keys,
        object::Kind,
        protocol::{Fork, Leadership, Lineage, Member, Record},
    },
    plan::{
        Step,
        tablet::{Action, Answer, Contents, Disk, EngineMember, Identity, Mind, Observation},
    },
};

use self::shard::Shard;

#[derive(Clone, Debug)]
enum Fault {
    CrashEngine,
    CrashAgent,
    DeletePod,
    Freeze,
    Isolate([bool; 2]),
    Heal,
    Resize(u32),
    Switchover,
    Restart,
    /// An operator that was paused since the last fault carries out the plan that it had then.
    StaleOperator,
    OperatorDiesAfter(usize),
}

fn faults() -> impl Strategy<Value = Vec<(Fault, usize, u32)>> {
    let simple = vec![
        Fault::CrashEngine,
        Fault::CrashAgent,
        Fault::DeletePod,
        Fault::Freeze,
        Fault::Heal,
        Fault::Switchover,
        Fault::Restart,
        Fault::StaleOperator,
    ];
    let fault = prop_oneof![
        8 => prop::sample::select(simple),
        2 => any::<[bool; 2]>().prop_map(Fault::Isolate),
        2 => (1..=5u32).prop_map(Fault::Resize),
        1 => (0..4usize).prop_map(Fault::OperatorDiesAfter),
    ];
    prop::collection::vec((fault, 0..8usize, prop_oneof![1..5u32, 10..30u32]), 4..12)
}

proptest! {
    #![proptest_config(Config { cases: Config::default().cases / 8, rng_seed: RngSeed::Fixed(1), max_shrink_iters: 40, failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_schedule_of_faults_loses_a_write_or_makes_two_writers_and_every_one_heals(faults in faults()) {
        let (mut shard, subject) = (Shard::ready(3), Kind::Shard.key("db"));
        let mut stale = shard.api.plan(&subject);
        for (step, (fault, victim, ticks)) in faults.into_iter().enumerate() {
            // Half of all faults strike the leader.
            let names: Vec<String> = shard.agents.keys().cloned().collect();
            let Some(name) = names.get(victim / 2).filter(|_| victim % 2 == 0).or(names.iter().find(|name| **name == shard.leader())).cloned() else { continue };
            match fault {
                Fault::CrashEngine => shard.crash_engine(&name),
                Fault::CrashAgent => drop(shard.agents.remove(&name)),
                Fault::DeletePod => shard.api.delete(Kind::Pod.key(name)),
                Fault::Freeze => shard.agent(&name).frozen = true,
                Fault::Isolate(links) => shard.agent(&name).isolated = links,
                Fault::Heal => heal(&mut shard),
                Fault::Resize(replicas) => shard.change(json!({"replicas": replicas})),
                Fault::Switchover => shard.api.patch(Kind::Switchover.key(format!("move-{step}")), &json!({"spec": {"shard": "db", "timeout": "20s"}})),
                Fault::Restart => shard.change(json!({"restartToken": step.to_string()})),
                Fault::StaleOperator => shard.api.run(&stale, usize::MAX),
                Fault::OperatorDiesAfter(writes) => (0..8).for_each(|_| shard.tick(writes)),
            }
            shard.tick(usize::MAX);
            stale = shard.api.plan(&subject);
            (1..ticks).for_each(|_| shard.tick(usize::MAX));
        }
        heal(&mut shard);
        shard.settle();
    }
}

fn heal(shard: &mut Shard) {
    shard.agents.values_mut().for_each(|agent| (agent.frozen, agent.isolated) = (false, [false; 2]));
}

#[test]
fn a_late_report_of_an_earlier_term_or_pod_moves_no_role() {
    let mut shard = Shard::ready(3);
    let (old, reports) = (shard.leader(), Kind::ConfigMap.key("db.reports"));
    let claim = shard.api.objects[&reports].body["data"][&old].clone();
    for fault in [
        |shard: &mut Shard, name: &str| shard.agent(name).frozen = true,
        |shard: &mut Shard, name: &str| shard.api.delete(Kind::Pod.key(name)),
    ] {
        fault(&mut shard, &old);
        shard.pass(6);
        heal(&mut shard);
        shard.settle();
        let (leader, term) = (shard.leader(), shard.record().unwrap().term);
        assert_ne!(leader, old);

        shard.api.patch(reports.clone(), &json!({"data": {&old: claim}}));
        shard.api.run(&shard.api.plan(&Kind::Shard.key("db")), usize::MAX);
        let labelled = shard.api.of_kind(Kind::Pod).filter(|pod| pod.label(keys::ROLE) == Some("leader"));
        assert_eq!(labelled.map(|pod| pod.name()).collect::<Vec<_>>(), [&leader]);
        shard.settle();
        assert_eq!((shard.leader(), shard.record().unwrap().term), (leader, term));
    }
}

#[test]
fn an_operator_with_a_view_frozen_during_a_scale_in_destroys_nothing_after_it() {
    let (mut shard, subject) = (Shard::ready(2), Kind::Shard.key("db"));
    shard.change(json!({"replicas": 1}));
    let mut frozen = Vec::new();
    for _ in 0..40 {
        frozen.push(shard.api.plan(&subject));
        shard.tick(usize::MAX);
    }
    let destructive = |step: &Step| matches!(step, Step::Delete { .. } | Step::Evict { .. });
    assert!(
        frozen.iter().filter(|plan| plan.steps.iter().any(destructive)).count() >= 2,
        "the pod and the volume were removed"
    );
    shard.change(json!({"replicas": 2}));
    shard.settle();

    let before = shard.api.version;
    frozen.iter().for_each(|plan| shard.api.run(plan, usize::MAX));
    assert_eq!(shard.api.version, before);
}

#[test]
fn one_bad_link_does_not_unseat_the_leader() {
    let mut shard = Shard::ready(3);
    let (leader, term) = (shard.leader(), shard.record().unwrap().term);
    let follower = shard.agents.keys().find(|name| **name != leader).unwrap().clone();
    shard.agent(&follower).isolated = [true, false];
    shard.pass(20);
    assert_eq!(shard.record().unwrap().term, term);
    assert!(shard.object().holds("Degraded").is_some());
}

#[test]
fn a_leader_whose_engine_crashes_while_the_operator_is_down_carries_on() {
    let mut shard = Shard::ready(3);
    shard.operator_down = true;
    shard.crash_engine(&shard.leader());
    let before = shard.acknowledged.len();
    shard.pass(10);
    assert!(shard.acknowledged.len() > before);
    shard.operator_down = false;
    shard.settle();
}

#[test]
fn a_leader_that_hands_over_to_an_operator_that_has_died_carries_on() {
    let mut shard = Shard::ready(3);
    shard.api.patch(Kind::Switchover.key("move"), &json!({"spec": {"shard": "db", "timeout": "10s"}}));
    while shard.record().unwrap().hand_over_to.is_none() {
        shard.tick(usize::MAX);
    }
    shard.operator_down = true;
    shard.pass(10);
    let before = shard.acknowledged.len();
    shard.pass(10);
    assert_eq!(shard.acknowledged.len(), before + 40, "a write in every tick");
    shard.operator_down = false;
    shard.settle();
}

#[test]
fn a_volume_with_another_shards_data_is_left_alone() {
    let me = Identity {
        name: "a".into(),
        pod_uid: "u".into(),
        incarnation: "i".into(),
        address: "a".into(),
        coordination: Coordination::Replication,
        durable: true,
    };
    let mut mind = Mind::new(me, Disk { identity: "theirs".into(), ..Disk::default() }, true);
    let record = Record {
        identity: "ours".into(),
        leadership: Leadership::Founding { founder: Some("a".into()) },
        ..Record::default()
    };
    mind.hear_record(record, None, true, Duration::ZERO);
    assert_eq!(mind.next(Duration::ZERO), None);
    assert!(mind.report(Duration::ZERO).unwrap().problem.unwrap().contains("another shard"));
}

#[test]
fn a_join_whose_reply_is_lost_is_not_made_twice() {
    let at = Duration::from_secs;
    let lineage = Lineage(vec![Fork { term: 1, leader: "a".into(), offset: 0 }]);
    let me = Identity {
        name: "a".into(),
        pod_uid: "u".into(),
        incarnation: "i".into(),
        address: "a".into(),
        coordination: Coordination::Consensus,
        durable: true,
    };
    let disk = Disk {
        identity: "x".into(),
        contents: Contents::Whole,
        lineage: lineage.clone(),
        member_id: Some("a".into()),
        ..Disk::default()
    };
    let tablets = ["a", "b"].map(|name| (name.to_owned(), Member::default())).into();
    let mut mind = Mind::new(me, disk, true);
    mind.hear_record(
        Record {
            identity: "x".into(),
            lineage,
            tablets,
            leadership: Leadership::Led { leader: "a".into(), incarnation: "i".into() },
            ..Record::default()
        },
        None,
        true,
        at(0),
    );
    assert_eq!(mind.next(at(0)), Some(Action::Start { led: true }));
    mind.done(Ok(shardwright::plan::tablet::Outcome::Done), true, true, at(0));

    let mut next = |now, members: &[(&str, bool)], whole| {
        let members = members
            .iter()
            .map(|&(name, learner)| EngineMember { id: name.into(), tablet: name.into(), learner, started: !learner })
            .collect();
        mind.observe(Some(Observation { writable: true, members, ..Observation::default() }), now, now);
        mind.hear_peer(
            "b",
            Some(Answer { name: "b".into(), identity: "x".into(), whole, ..Answer::default() }),
            now,
            now,
        );
        let action = mind.next(now);
        mind.done(Err("the reply was lost".into()), true, true, now);
        action
    };
    assert_eq!(next(at(1), &[("a", false)], false), Some(Action::AddMember { tablet: "b".into() }));
    assert_eq!(next(at(2), &[("a", false), ("b", true)], false), None);
    assert_eq!(next(at(3), &[("a", false), ("b", true)], true), Some(Action::PromoteMember { id: "b".into() }));
    assert_eq!(next(at(4), &[("a", false), ("b", false)], true), None);
}
