//! The real planners and the agents' real minds, against a model of everything else, under seeded faults.
//!
//! `SHARDWRIGHT_SEEDS=FIRST..END` picks the schedules; a single number replays one and prints its trace.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod cluster;
mod control;
mod minds;
mod pool;
mod shard;

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

use self::control::Trace;

/// Planners build many small JSON values, and the system's allocator would take a quarter of a run.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn seeds() -> Range<u64> {
    let seeds = std::env::var("SHARDWRIGHT_SEEDS").unwrap_or_else(|_| "0..2000".into());
    match seeds.split("..").map(|seed| seed.parse().unwrap()).collect::<Vec<u64>>()[..] {
        [first, end] => first..end,
        [seed] => seed..seed + 1,
        _ => panic!("write SHARDWRIGHT_SEEDS as 7 or as 0..2000"),
    }
}

fn survives(seed: u64, trace: Trace) -> bool {
    let schedule = match seed % 10 {
        0 => cluster::schedule,
        1..=3 => pool::schedule,
        _ => shard::schedule,
    };
    catch_unwind(AssertUnwindSafe(|| schedule(&mut fastrand::Rng::with_seed(seed), trace))).is_ok()
}

#[test]
fn no_schedule_of_faults_breaks_a_guarantee_and_every_one_converges() {
    let seeds = seeds();
    let (next, failed) = (AtomicU64::new(seeds.start), AtomicBool::new(false));
    let work = || {
        let mine = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let mut mine = mine.take_while(|seed| *seed < seeds.end && !failed.load(Ordering::Relaxed));
        mine.find(|seed| !survives(*seed, Trace(seeds.end - seeds.start == 1)))
            .inspect(|_| failed.store(true, Ordering::Relaxed))
    };
    let first_failure = std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)).collect();
        workers.into_iter().filter_map(|worker| worker.join().unwrap()).min()
    });
    if let Some(seed) = first_failure {
        assert!(seeds.end - seeds.start == 1 || !survives(seed, Trace(true)), "seed {seed} is not deterministic");
        panic!("seed {seed} fails as traced above; replay it with SHARDWRIGHT_SEEDS={seed}");
    }
}
