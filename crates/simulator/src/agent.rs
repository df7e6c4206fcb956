//! One agent's decisions, where the schedules do not reach.

use std::time::Duration;

use agent::tablet::{Action, AgentState, Completion, Contents, Disk, EngineMember, Identity, Observation, PeerStatus};
use api::engine::Coordination;
use protocol::{Fork, Leadership, Member, ShardRecord, TermHistory};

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
    let mut state = AgentState::new(me, Disk { identity: "theirs".into(), ..Disk::default() }, true);
    let record = ShardRecord {
        identity: "ours".into(),
        leadership: Leadership::Bootstrapping { bootstrap_member: Some("a".into()) },
        ..ShardRecord::default()
    };
    state.on_record(record, None, true, Duration::ZERO);
    assert_eq!(state.next(Duration::ZERO), None);
    assert!(state.report(Duration::ZERO).unwrap().problem.unwrap().contains("another shard"));
}

/// A consensus leader whose record wants a second member. Every action that it takes fails.
fn leader_of_one() -> AgentState {
    let at = Duration::from_secs;
    let term_history = TermHistory(vec![Fork { term: 1, leader: "a".into(), offset: 0 }]);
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
        contents: Contents::Consistent,
        term_history: term_history.clone(),
        member_id: Some("a".into()),
        ..Disk::default()
    };
    let tablets = ["a", "b"].map(|name| (name.to_owned(), Member::default())).into();
    let mut state = AgentState::new(me, disk, true);
    state.on_record(
        ShardRecord {
            identity: "x".into(),
            term_history,
            tablets,
            leadership: Leadership::Led { leader: "a".into(), incarnation: "i".into() },
            ..ShardRecord::default()
        },
        None,
        true,
        at(0),
    );
    assert_eq!(state.next(at(0)), Some(Action::Start { led: true }));
    state.on_completion(Completion { result: Ok(agent::tablet::Outcome::Done), running: true, has_data: true }, at(0));

    state
}

fn next(state: &mut AgentState, second: u64, members: &[(&str, bool)], whole: bool) -> Option<Action> {
    let now = Duration::from_secs(second);
    let members = members
        .iter()
        .map(|&(name, learner)| EngineMember { id: name.into(), tablet: name.into(), learner, started: !learner })
        .collect();
    state.observe(Some(Observation { writable: true, members, ..Observation::default() }), now, now);
    state.on_peer_answer(
        "b",
        Some(PeerStatus { name: "b".into(), identity: "x".into(), whole, ..PeerStatus::default() }),
        now,
        now,
    );
    let action = state.next(now);
    state.on_completion(Completion { result: Err("the reply was lost".into()), running: true, has_data: true }, now);
    action
}

#[test]
fn a_join_whose_reply_is_lost_is_not_made_twice() {
    let state = &mut leader_of_one();
    assert_eq!(next(state, 1, &[("a", false)], false), Some(Action::AddMember { tablet: "b".into() }));
    assert_eq!(next(state, 2, &[("a", false), ("b", true)], false), None);
    assert_eq!(next(state, 3, &[("a", false), ("b", true)], true), Some(Action::PromoteMember { id: "b".into() }));
    assert_eq!(next(state, 4, &[("a", false), ("b", false)], true), None);
}

#[test]
fn a_join_that_keeps_failing_is_reported_until_it_is_no_longer_needed() {
    let state = &mut leader_of_one();
    let mut problem = |second, members: &[_]| {
        next(state, second, members, false);
        state.report(Duration::from_secs(second)).unwrap().problem
    };
    assert_eq!(problem(1, &[("a", false)]), None);
    assert_eq!(problem(200, &[("a", false)]).unwrap(), "adding a learner keeps failing: the reply was lost");
    assert_eq!(problem(201, &[("a", false), ("b", false)]), None);
}
