//! One agent's judgement of a slow engine, a hung volume and a follower that receives nothing.

use std::time::Duration;

use protocol::{Cause, Fork, Lag, Member, Quorum, Upgrade, UpgradeStage};

use super::*;

const fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A tablet of a shard that `a` leads, once it has done all that the record asks.
fn tablet(name: &str) -> AgentState {
    let term_history = TermHistory(vec![Fork { term: 1, leader: "a".into(), offset: 0 }]);
    let member = Member { address: Some("address".into()), ..Member::default() };
    let record = ShardRecord {
        identity: "x".into(),
        term: 1,
        leadership: Leadership::Led { leader: "a".into(), incarnation: "first".into() },
        term_history: term_history.clone(),
        quorums: vec![Quorum { epoch: 1, leader: Some("a".into()), members: vec!["b".into()], acks: 1, sync: true }],
        tablets: ["a", "b"].map(|name| (name.into(), member.clone())).into(),
        ..ShardRecord::default()
    };
    let me = Identity {
        name: name.into(),
        pod_uid: "uid".into(),
        incarnation: "first".into(),
        address: "address".into(),
        coordination: Coordination::Replication,
        durable: true,
    };
    let mut state = AgentState::new(
        me,
        Disk { identity: "x".into(), term: 1, contents: Contents::Consistent, term_history, ..Disk::default() },
        true,
    );
    state.note_pod(at(30), false);
    state.on_record(record, None, true, at(0));
    (state.running, state.final_position) = (name == "a", Some((1, Some(0))));
    probe_peer(&mut state, 0, 0);
    while state.next(at(0)).is_some() {
        state.on_completion(Completion { result: Ok(Outcome::Done), running: true, has_data: true }, at(0));
    }
    state
}

fn probe_peer(state: &mut AgentState, second: u64, flushed: u64) {
    let (name, leading) = if state.me.name == "a" { ("b", false) } else { ("a", true) };
    let answer = PeerStatus {
        name: name.into(),
        identity: "x".into(),
        term: 1,
        healthy: leading,
        leading,
        flushed,
        ..PeerStatus::default()
    };
    state.on_peer_answer(name, Some(answer), at(second), at(second));
}

fn observe(state: &mut AgentState, second: u64, position: u64, streaming: bool) {
    let seen = Observation {
        writable: state.me.name == "a",
        streaming,
        flushed: position,
        applied: position,
        ..Observation::default()
    };
    state.observe(Some(seen), at(second), at(second));
}

/// The second in which a leader's silent engine is killed, if it works for the first `busy` of them.
fn killed_after(busy: u64) -> u64 {
    let mut state = tablet("a");
    observe(&mut state, 0, 0, false);
    let is_killed = |second: &u64| {
        probe_peer(&mut state, *second, 0);
        state.observe(None, at(*second), at(*second));
        if *second <= busy {
            state.on_busy(at(*second));
        }
        let refusal = state.report(at(*second)).unwrap().status.refusal.map(|refusal| refusal.cause);
        assert_eq!(refusal, (*second > 10).then_some(Cause::Busy));
        state.next(at(*second)) == Some(Action::Kill)
    };
    (1..).find(is_killed).unwrap()
}

#[test]
fn a_busy_engine_is_reported_and_left_to_finish_unless_it_never_does() {
    assert_eq!([0, 60, u64::MAX].map(killed_after), [4, 63, 604]);
}

#[test]
fn a_leader_stops_vouching_for_itself_on_a_hung_volume_and_not_on_a_saturated_one() {
    for (growth, vouches) in [(0, false), (1, true)] {
        let mut state = tablet("a");
        (0..=20).for_each(|second| observe(&mut state, second, second * growth, false));
        state.on_volume(None, at(20));
        assert_eq!(state.answer(at(20)).healthy, vouches);
        assert_eq!(state.report(at(20)).unwrap().status.fault.is_none(), vouches);
    }
}

#[test]
fn a_follower_is_in_sync_only_once_it_has_received() {
    for (streaming, lag) in [(false, Lag::Detached), (true, Lag::InSync)] {
        let mut state = tablet("b");
        observe(&mut state, 0, 0, streaming);
        assert_eq!(state.report(at(0)).unwrap().lag, lag);
    }
}

#[test]
fn a_follower_that_replays_a_long_log_says_how_far_it_has_got() {
    let mut state = tablet("b");
    for second in 0..=20 {
        probe_peer(&mut state, second, 1000);
        observe(&mut state, second, second * 20, true);
    }
    assert_eq!(state.report(at(20)).unwrap().activity.unwrap(), "catching up with the leader: 40%");
}

#[test]
fn a_leader_that_shuts_down_writes_its_buffers_out_first_and_stays_for_the_election_however_long_it_took() {
    let mut state = tablet("a");
    state.terminate(at(0));
    assert_eq!(state.next(at(0)), None, "kube-proxy is taking in the deletion");
    probe_peer(&mut state, 2, 0);
    assert_eq!(state.next(at(2)), Some(Action::Prepare));
    for (second, interrupted) in [(14, false), (15, true)] {
        probe_peer(&mut state, second, 0);
        assert_eq!(state.interrupts(at(second)), interrupted, "it has half of the grace period");
    }
    state.on_completion(Completion { result: Err("interrupted".into()), running: true, has_data: true }, at(15));
    assert_eq!(state.next(at(15)), Some(Action::Demote));
    probe_peer(&mut state, 25, 0);
    state.on_completion(Completion { result: Ok(Outcome::Done), running: false, has_data: true }, at(25));
    assert_eq!(state.next(at(25)), None);
}

/// How many milliseconds after handing over a leader starts its engine again. `ready` has an entry for each follower.
fn rest(ready: &[bool], next: &Leadership) -> u64 {
    let (mut state, followers) = (tablet("a"), ["b", "c"].map(String::from));
    let mut record = state.record.clone().unwrap();
    record.quorums[0].members = followers[..ready.len()].into();
    state.on_record(record.clone(), None, false, at(5));
    for (name, is_ready) in followers.iter().zip(ready) {
        let (identity, unready) = ("x".into(), !is_ready);
        let answer = PeerStatus { name: name.clone(), identity, term: 1, history: 1, unready, ..PeerStatus::default() };
        state.on_peer_answer(name, Some(answer), at(5), at(5));
    }
    let stopped = || Completion { result: Ok(Outcome::Done), running: false, has_data: true };
    state.doing = Some(Action::Demote);
    state.on_completion(stopped(), at(5));

    let term_history = record.term_history.extended(Fork { term: 2, leader: "b".into(), offset: 0 });
    state.on_record(ShardRecord { term: 2, leadership: next.clone(), term_history, ..record }, None, false, at(5));
    assert!(matches!(state.next(at(5)), Some(Action::Save(_))));
    state.on_completion(stopped(), at(5));
    (0..2000).find(|ms| state.next(at(5) + Duration::from_millis(*ms)) == Some(Action::Start { led: true })).unwrap()
}

#[test]
fn a_leader_that_has_handed_over_leaves_the_cpu_to_its_successor_unless_it_may_be_waited_for() {
    let led = Leadership::Led { leader: "b".into(), incarnation: "first".into() };
    let electing = Leadership::Electing { previous: Some("a".into()), cause: String::new(), planned: None };
    assert_eq!(rest(&[true, true], &led), 1000);
    assert_eq!(rest(&[true, true], &electing), 400);
    assert_eq!(rest(&[true, false], &electing), 0, "the election needs its answer");
    assert_eq!(rest(&[true], &led), 0, "commits need it");
}

#[test]
fn a_finished_copy_outlives_an_election_during_its_replay() {
    let mut state = tablet("b");
    (state.disk.contents, state.running, state.has_data, state.following) = (Contents::Disposable, false, false, None);
    assert!(matches!(state.next(at(0)), Some(Action::Clone { .. })));
    state.on_completion(Completion { result: Ok(Outcome::Done), running: false, has_data: true }, at(0));
    assert!(matches!(state.next(at(0)), Some(Action::Save(_))));
    state.on_completion(Completion { result: Ok(Outcome::Done), running: false, has_data: true }, at(0));
    assert!(matches!(state.next(at(0)), Some(Action::StartFollowing { .. })));

    let leadership = Leadership::Electing { previous: Some("a".into()), cause: String::new(), planned: None };
    state.on_record(ShardRecord { term: 2, leadership, ..state.record.clone().unwrap() }, None, false, at(1));
    assert!(state.interrupts(at(1)));
    state.on_completion(Completion { result: Err("interrupted".into()), running: false, has_data: true }, at(1));
    assert!(matches!(state.next(at(1)), Some(Action::Save(disk)) if disk.contents == Contents::Consistent));
}

#[test]
fn an_overdue_answer_counts_against_the_leader_only_if_the_api_server_answered_before_it_was_asked_for() {
    let mut state = tablet("b");
    state.watch.reach_api(at(2));
    for (asked, suspects) in [(1, false), (2, true)] {
        state.on_overdue_answer("a", at(asked), at(3));
        assert_eq!(state.report(at(3)).unwrap().suspects, suspects);
    }
    probe_peer(&mut state, 3, 0);
    assert!(!state.report(at(3)).unwrap().suspects);
}

/// The record of `state`'s shard while the tablet `new` converts the data.
fn converting(state: &AgentState, followers: &[&str]) -> ShardRecord {
    let mut record = state.record.clone().unwrap();
    record.tablets.insert("new".into(), record.tablets["a"].clone());
    record.leadership = Leadership::Electing { previous: Some("a".into()), cause: String::new(), planned: None };
    record.upgrade = Some(Box::new(Upgrade {
        followers: followers.iter().map(ToString::to_string).collect(),
        is_converted: true,
        tablet: "new".into(),
        major: 18,
        image: "postgres:18".into(),
        stage: UpgradeStage::Converting { incarnation: "first".into() },
        since: jiff::Timestamp::UNIX_EPOCH,
        findings: String::new(),
    }));
    record
}

#[test]
fn a_follower_that_restarts_while_it_takes_the_new_catalog_fails_the_conversion_at_once() {
    let mut state = tablet("b");
    let record = converting(&state, &["b"]);
    state.on_record(record, None, false, at(1));
    assert_eq!(state.conversion(), None);
    // As the next process finds the volume.
    state.disk.contents = Contents::Disposable;
    assert!(state.conversion().is_some_and(|conversion| conversion.result.is_err()));
}

#[test]
fn a_tablet_that_waits_for_a_conversion_misses_the_converting_one_as_soon_as_it_would_a_leader() {
    let mut state = tablet("b");
    let record = converting(&state, &[]);
    let delay = record.failover.delay.0;
    state.on_record(record, None, false, at(1));
    assert_eq!(state.peers(), [("new".into(), "address".into())]);
    let answer = PeerStatus { name: "new".into(), identity: "x".into(), ..PeerStatus::default() };
    state.on_peer_answer("new", Some(answer), at(5), at(5));
    assert!(state.report(at(5) + delay / 2).unwrap().unreachable.is_empty());
    assert_eq!(state.report(at(5) + delay).unwrap().unreachable, ["new"]);
}
