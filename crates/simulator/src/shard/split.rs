//! A Cluster's one shard is split in two under faults, most of them around the cut-over.

use std::sync::LazyLock;

use fastrand::Rng;

use super::group::{Group, PARENT, SIZES};
use crate::control::Trace;
use crate::hashes::PlanHash;

static READY: LazyLock<Vec<Group>> = LazyLock::new(|| {
    let mut groups = SIZES.map(Group::new);
    groups.iter_mut().for_each(Group::settle);
    groups.into()
});

pub fn schedule(rng: &mut Rng, trace: Trace) -> PlanHash {
    let mut group = rng.choice(&*READY).unwrap().clone().traced(trace);
    group.set_shards(2);
    // Most of what can go wrong does so around the cut-over, which is over in a few ticks.
    if rng.u8(..4) > 0 {
        group.run_until(|group| group.sim.others[PARENT].is_stopping_for_split());
    }
    if rng.u8(..4) == 0 {
        group.starve_a_child(rng);
    }
    let mut is_reverted = false;
    for _ in 0..rng.usize(1..5) {
        let ticks = if rng.u8(..4) > 0 { rng.u8(..4) } else { rng.u8(4..40) };
        (0..ticks).for_each(|_| group.tick());
        if rng.u8(..12) == 0 {
            is_reverted ^= true;
            group.set_shards(if is_reverted { 1 } else { 2 });
        } else {
            group.strike(rng);
        }
    }
    (0..rng.u8(..60)).for_each(|_| group.tick());
    group.settle();
    let was_split = group.keys.values().all(|key| key.shards.len() == 2);
    assert!(was_split || is_reverted, "guarantee 9: the split never happens");
    group.sim.control.hash
}

impl Group {
    /// Its tablets have shown that they keep up, and then miss the parent's last writes.
    fn starve_a_child(&mut self, rng: &mut Rng) {
        (0..rng.u8(..6)).for_each(|_| self.tick());
        let child = self.sim.agents.iter().filter(|(_, agent)| agent.shard == "shop-db-x-80");
        self.sim.starved.extend(child.map(|(name, _)| name.clone()));
        self.sim.control.note(|| "FAULT a whole child is starved".into());
    }
}
