//! The real planners and the agents' real decisions, against a model of everything else, under seeded faults.
//!
//! `SHARDWRIGHT_SEEDS=FIRST..END` picks the schedules; a single number replays one and prints its trace.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod admission;
mod agent;
mod cluster;
mod commits;
mod control;
mod hashes;
mod pool;
mod shard;
mod snapshots;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use self::control::Trace;
use self::hashes::PlanHash;

/// Planners build many small JSON values, and the system's allocator would take a quarter of a run.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Each kind of schedule has its share of so many seeds.
const SEEDS_PER_ROUND: u64 = 2800;
const DEFAULT_SEEDS: Range<u64> = 0..SEEDS_PER_ROUND;
const SEEDS_PER_HASH: u64 = 100;

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("SHARDWRIGHT_SEEDS") else { return DEFAULT_SEEDS };
    match seeds.split("..").map(|seed| seed.parse().unwrap()).collect::<Vec<u64>>()[..] {
        [first, end] => first..end,
        [seed] => seed..seed + 1,
        _ => panic!("write SHARDWRIGHT_SEEDS as 7 or as 0..2000"),
    }
}

/// The hash of the schedule's plans, or nothing if it breaks a guarantee.
fn run(seed: u64, trace: Trace) -> Option<PlanHash> {
    let schedule = match seed % 10 {
        _ if seed % SEEDS_PER_ROUND >= 2400 => shard::transfers,
        _ if seed % SEEDS_PER_ROUND >= 2200 => shard::pooled,
        _ if seed % SEEDS_PER_ROUND >= 2000 => shard::split,
        0 => cluster::schedule,
        1..=3 => pool::schedule,
        _ => shard::schedule,
    };
    catch_unwind(AssertUnwindSafe(|| schedule(&mut fastrand::Rng::with_seed(seed), trace))).ok()
}

/// Runs seeds on every core, and stops early once one has failed.
fn run_all(seeds: Range<u64>, trace: Trace) -> BTreeMap<u64, Option<PlanHash>> {
    let next = AtomicU64::new(seeds.start);
    let failed = AtomicBool::new(false);
    let work = || {
        let mut results = Vec::new();
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end || failed.load(Ordering::Relaxed) {
                return results;
            }
            let hash = run(seed, trace);
            failed.fetch_or(hash.is_none(), Ordering::Relaxed);
            results.push((seed, hash));
        }
    };
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().unwrap().get();
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

#[test]
fn no_schedule_of_faults_breaks_a_guarantee_and_every_one_converges() {
    let seeds = seeds();
    let is_replay = seeds.end - seeds.start == 1;
    let mut batches = BTreeMap::<String, PlanHash>::new();
    for (seed, hash) in run_all(seeds.clone(), Trace(is_replay)) {
        let Some(hash) = hash else {
            assert!(is_replay || run(seed, Trace(true)).is_none(), "seed {seed} is not deterministic");
            panic!("seed {seed} fails as traced above; replay it with SHARDWRIGHT_SEEDS={seed}");
        };
        let first = seed - seed % SEEDS_PER_HASH;
        batches.entry(format!("{first:04}..{:04}", first + SEEDS_PER_HASH)).or_default().add(&hash);
    }
    if seeds == DEFAULT_SEEDS {
        assert_faults_in_every_phase();
        let hashes: String = batches.iter().map(|(seeds, hash)| format!("{hash} {seeds}\n")).collect();
        snapshots::assert_unchanged("seeds", &hashes);
    }
}

fn assert_faults_in_every_phase() {
    use protocol::Phase::*;
    use protocol::TransferKind::*;
    let struck = shard::STRUCK.lock().unwrap();
    // To a record, a Restore is a bootstrap from the store.
    for (kind, phases) in [
        (Bootstrap, &[Copy, CatchUp, Fence, Committed][..]),
        (Split, &[Validate, Copy, CatchUp, Fence, Finalize, Retire]),
        (Upgrade, &[Validate, Copy, Fence, Committed, Finalize]),
    ] {
        phases.iter().for_each(|phase| assert!(struck.contains(&(kind, *phase)), "no fault in {kind:?} {phase:?}"));
    }
}
