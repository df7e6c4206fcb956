//! Where the gap of a switchover goes, from the agents' logs and the request's status.

use jiff::Timestamp;

use crate::harness::*;

pub const STEPS: [&str; 6] = [
    "The old leader shuts down",
    "The operator fences the term",
    "Tablets measure their logs, and the operator elects",
    "The new leader is promoted",
    "The other follower turns to it",
    "The first commit, through the Service",
];

/// When a tablet last finished an action.
fn done_at(shard: &Shard, tablet: &str, action: &str) -> i64 {
    let log = shard.log(tablet);
    let line = log.lines().rfind(|line| line.contains(&format!("{action}: done"))).unwrap();
    line.split_whitespace().next().unwrap().parse::<Timestamp>().unwrap().as_millisecond()
}

/// The seconds that each step of the last Switchover took, within a gap from `start` to `end`.
pub fn of_last_switchover(shard: &Shard, (start, end): (i64, i64)) -> Vec<f64> {
    let request = shard.ns.list(Kind::Switchover, "").into_iter().max_by_key(Object::created).unwrap();
    let [old, new] = ["oldLeader", "newLeader"].map(|field| text(&request.at("/status")[field]));
    let other = shard.tablets().into_iter().find(|tablet| tablet != old && tablet != new).unwrap();
    let moments = [
        start,
        done_at(shard, old, "handing over"),
        request.time("/status/demotedAt").unwrap().as_millisecond(),
        request.time("/status/promotedAt").unwrap().as_millisecond(),
        done_at(shard, new, "taking up writes"),
        done_at(shard, &other, "following the leader"),
        end,
    ];
    moments.windows(2).map(|pair| (pair[1] - pair[0]) as f64 / 1000.0).collect()
}
