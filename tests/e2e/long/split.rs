//! Splits with much data, and under kills. They print what they measure, and assert nothing about it.

use std::collections::BTreeMap;
use std::time::Instant;

use jiff::Timestamp;

use crate::harness::*;

const HALVES: [&str; 2] = ["shop-db-80-x", "shop-db-x-80"];
const THIRDS: [&str; 3] = ["shop-db-80-c0", "shop-db-c0-x", "shop-db-x-80"];

/// How far the split of `parent` has got, as its record and a child's show.
fn phase(group: &Group, parent: &str, child: &str) -> Option<&'static str> {
    let (parent, child) = (group.record(parent), group.record(child));
    let stage = &parent["split"]["stage"];
    let has_pods = child["tablets"].as_object().is_some_and(|all| all.values().any(|it| it["address"].is_string()));
    Some(match stage.as_str() {
        Some("Checking") => "checking",
        Some("Copying" | "CaughtUp") if has_pods => "copying",
        Some("Done") if child["leadership"]["state"] == "Led" && child["trim"].is_object() => "trimming",
        Some("Done") => "cut over",
        _ if stage["Stopping"].is_null() => return None,
        _ if parent["leadership"]["state"] == "Led" => "stopping",
        _ => "fenced",
    })
}

/// The first of `shards` is a child. Returns when each phase was first seen.
fn split(
    group: &Group,
    parent: &str,
    shards: &[&str],
    mut on_entering: impl FnMut(&str),
) -> BTreeMap<&'static str, Timestamp> {
    let (child, mut seen) = (shards[0], BTreeMap::new());
    group.becomes(shards, || {
        if let Some(phase) = phase(group, parent, child).filter(|phase| !seen.contains_key(phase)) {
            seen.insert(phase, Timestamp::now());
            on_entering(phase);
        }
    });
    seen
}

fn bare_copy(group: &Group) -> f64 {
    let follower = ["shop-db-0", "shop-db-1"].into_iter().find(|pod| *pod != group.leader(Group::PARENT)).unwrap();
    let script = r#"pg_basebackup --checkpoint=fast --no-manifest --dbname="$1" --pgdata=/.shardwright/volume/bare"#;
    let (uri, began) = (group.ns.secret("shop-db-admin", "uri"), Instant::now());
    group.ns.try_kubectl(&["exec", follower, "--", "sh", "-c", script, "sh", &uri], "").unwrap();
    let took = began.elapsed().as_secs_f64();
    group.ns.kubectl(&format!("exec {follower} -- rm -r /.shardwright/volume/bare"));
    took
}

fn report(group: &Group, what: &str, seen: &BTreeMap<&str, Timestamp>) {
    let cut_over = *seen.get("cut over").or(seen.get("trimming")).unwrap();
    let map_delay = group.writer.report()["mapSince"].as_i64().unwrap() - cut_over.as_millisecond();
    let pause = group.writer.pause_around(cut_over);
    println!("| {what} | writes pause for {pause:.2?} | the worker has the map {map_delay} ms after the decision |");
}

fn split_in_two(megabytes: u32) -> Group {
    let mut group = Group::start("big", Engine::Postgres, json!({"storage": {"size": "4Gi"}}), |_| json!({}));
    group.load(megabytes);
    let bare = bare_copy(&group);
    group.change(json!({"shards": 2}));
    let seen = split(&group, Group::PARENT, &HALVES, |_| ());
    report(&group, &format!("{megabytes} MB in two"), &seen);
    let each = seen["stopping"].duration_since(seen["copying"]).as_secs_f64() / 6.0;
    println!("| The copy, for each of 6 tablets / bare | {each:.1} s / {bare:.1} s: {:.2} times |", each / bare);
    group.has_each_write_on_its_own_shard();
    group.has_its_schema_intact(megabytes);
    group
}

#[test]
fn fifty_megabytes_become_two_shards() {
    split_in_two(50);
}

#[test]
fn five_hundred_megabytes_become_two_shards_and_then_three() {
    let mut group = split_in_two(500);
    group.change(json!({"shards": null, "keyRanges": ["-80", "80-c0", "c0-"]}));
    let seen = split(&group, HALVES[0], &THIRDS, |_| ());
    report(&group, "Half of it in two again", &seen);
    group.has_each_write_on_its_own_shard();
    group.has_its_schema_intact(500);
}

fn kill(group: &Group, pod: &str) {
    let pod = group.ns.find(Kind::Pod, pod);
    pod.iter().flat_map(processes).for_each(|process| process.signal(Signal::KILL));
}

fn survives(purpose: &str, strike: impl Fn(&Group)) {
    let mut group = Group::start(purpose, Engine::Postgres, json!({"replicas": 2}), |_| json!({}));
    group.load(20);
    group.change(json!({"shards": 2}));
    let seen = split(&group, Group::PARENT, &HALVES, |phase| {
        println!("killing in the phase: {phase}");
        strike(&group);
    });
    // The others can be over between two looks.
    assert!(["copying", "stopping", "trimming"].iter().all(|phase| seen.contains_key(phase)), "{seen:?}");
    group.has_each_write_on_its_own_shard();
    group.has_its_schema_intact(20);
}

#[test]
fn a_split_survives_the_operators_death_in_each_phase() {
    survives("operator", |_| {
        let lease = api(async |client| client.get(OPERATOR, &Kind::Lease.key("shardwright")).await).unwrap().unwrap();
        let active = operator_pods().into_iter().find(|pod| lease.text("/spec/holderIdentity") == Some(pod.name()));
        active.iter().for_each(kill_operator);
    });
    active_operator();
}

#[test]
fn a_split_survives_the_death_of_the_parents_leader_in_each_phase() {
    survives("parent", |group| {
        let leadership = &group.record(Group::PARENT)["leadership"];
        kill(group, leadership["leader"].as_str().or(leadership["previous"].as_str()).unwrap());
    });
}

#[test]
fn a_split_survives_a_childs_death_in_each_phase() {
    survives("child", |group| kill(group, "shop-db-80-x-0"));
}
