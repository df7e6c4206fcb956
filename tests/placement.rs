//! Placement and autoscaling. Capacity is 10 unless a test says otherwise, and pod i is in zone i mod 3.
#![allow(clippy::unwrap_used)]

use api::workload::{Autoscale, MaxSkew, Placement, Strategy};
use planner::plan::placement::{Demand, Shortage, State, Worker, compacted, place, pods_needed};
use proptest::prelude::{Strategy as _, *};
use proptest::test_runner::{Config, RngSeed};

/// Each Workload is what it wants, and what it has on each pod.
fn pool(pods: usize, workloads: &[(u32, &[u32])]) -> State {
    let names = |count: usize| (0..count).map(|index| index.to_string()).collect();
    let demand = |(wanted, counts): &(u32, &[u32])| {
        let places = counts.iter().enumerate().flat_map(|(pod, count)| std::iter::repeat_n(pod, *count as usize));
        Demand { wanted: *wanted, units: (0..).zip(places).collect(), ..Demand::default() }
    };
    let workers =
        (0..pods).map(|pod| Worker { name: pod.to_string(), node: pod % 6, zone: pod % 3, ..Worker::default() });
    State {
        capacity: 10,
        pods: workers.collect(),
        nodes: names(6),
        zones: names(3),
        workloads: workloads.iter().map(demand).collect(),
    }
}

fn policy(strategy: Strategy) -> Placement {
    Placement { strategy, ..Placement::default() }
}

fn placed(state: &State, policy: &Placement, limit: usize) -> State {
    let mut after = state.clone();
    place(state, policy, limit).into_iter().for_each(|change| after.workloads[change.workload].units = change.units);
    after
}

fn counts(state: &State) -> Vec<Vec<usize>> {
    let per_pod = |workload: &Demand| {
        (0..state.pods.len()).map(|pod| workload.units.iter().filter(|(_, at)| *at == pod).count()).collect()
    };
    state.workloads.iter().map(per_pod).collect()
}

fn outcome(policy: &Placement, pods: usize, workloads: &[(u32, &[u32])]) -> Vec<Vec<usize>> {
    counts(&placed(&pool(pods, workloads), policy, pods))
}

#[test]
fn free_capacity_counts_schedulable_pods_and_reservations() {
    let mut state = pool(3, &[(1, &[1, 0, 5]), (1, &[0, 2, 0]), (1, &[1, 3, 0])]);
    assert_eq!((state.free(), state.totals().free, state.totals().pending), (vec![8, 5, 5], 18, 0));
    state.pods[0].unschedulable = Some("its node is missing");
    assert_eq!((state.free(), state.totals().free, state.totals().pending), (vec![8, 5, 5], 10, 0));

    let mut state = pool(4, &[(1, &[2, 0, 5]), (1, &[]), (1, &[]), (5, &[5])]);
    (state.workloads[0].reserved, state.workloads[3].reserved) = (vec![1], (0..5).collect());
    let (totals, snapshot) = (state.totals(), state.to_json());
    assert_eq!((state.free(), totals.free, totals.reserved, totals.last_ordinal), (vec![3, 10, 5, 10], 28, 6, 3));
    assert_eq!([0, 1, 2].map(|index| snapshot["workloads"][index]["pending"].as_u64().unwrap()), [0, 1, 1]);
}

#[test]
fn pack_fills_the_lowest_ordinals_trims_and_shrinks_from_the_highest() {
    let pack = policy(Strategy::Pack);
    assert_eq!(outcome(&pack, 1, &[(15, &[])]), [[10]]);
    assert_eq!(place(&pool(1, &[(15, &[])]), &pack, 1)[0].shortage, Some(Shortage::NoCapacity));
    assert_eq!(outcome(&pack, 2, &[(15, &[])]), [[10, 5]]);
    assert_eq!(outcome(&pack, 2, &[(12, &[12])]), [[10, 2]]);
    assert_eq!(outcome(&pack, 4, &[(7, &[4, 3, 4, 3])]), [[4, 3, 0, 0]]);
}

#[test]
fn spread_evens_zones_then_nodes_then_pods_and_shrinks_alike() {
    let spread = policy(Strategy::Spread);
    assert_eq!(outcome(&spread, 2, &[(15, &[])]), [[8, 7]]);
    assert_eq!(
        outcome(
            &Placement { max_skew: MaxSkew { pod: Some(2), ..MaxSkew::default() }, ..spread.clone() },
            3,
            &[(20, &[])]
        ),
        [[7, 7, 6]]
    );
    assert_eq!(outcome(&spread, 4, &[(7, &[4, 3, 4, 3])]), [[2, 2, 2, 1]]);
    // Pods 0 and 6 share a node; pod 3 has that zone's other.
    assert_eq!(outcome(&spread, 7, &[(12, &[])]), [[1, 2, 2, 2, 2, 2, 1]]);
    assert_eq!(
        outcome(&Placement { shrink_strategy: Some(Strategy::Pack), ..spread }, 4, &[(7, &[4, 3, 4, 3])]),
        [[4, 3, 0, 0]]
    );
}

#[test]
fn hard_limits_leave_units_pending_and_say_which() {
    let skewed = Placement { max_skew: MaxSkew { zone: Some(1), ..MaxSkew::default() }, ..policy(Strategy::Spread) };
    let narrow = Placement { max_pods_per_workload: Some(1), ..policy(Strategy::Spread) };
    for (policy, placed, shortage) in [(skewed, 2, Shortage::MaxSkew), (narrow, 10, Shortage::MaxPods)] {
        let change = place(&pool(3, &[(10, &[10]), (15, &[])]), &policy, 3).remove(0);
        assert_eq!((change.units.len(), change.shortage), (placed, Some(shortage)));
    }
}

#[test]
fn a_workload_limited_to_one_pod_takes_one_that_it_fits_on() {
    let narrow = Placement { max_pods_per_workload: Some(1), ..policy(Strategy::Pack) };
    assert_eq!(outcome(&narrow, 3, &[(6, &[]), (6, &[]), (4, &[])]), [[6, 0, 0], [0, 6, 0], [4, 0, 0]]);
}

#[test]
fn scarce_room_goes_to_whoever_has_least() {
    let totals = |workloads: &[(u32, &[u32])]| {
        outcome(&policy(Strategy::Pack), 2, workloads).iter().map(|counts| counts.iter().sum()).collect::<Vec<usize>>()
    };
    assert_eq!(totals(&[(10, &[]), (10, &[]), (10, &[])]), [7, 7, 6]);
    assert_eq!(totals(&[(100, &[9]), (2, &[]), (100, &[])]), [9, 2, 9]);
}

#[test]
fn the_pool_is_sized_to_its_demand_and_compacted_only_if_everything_fits() {
    let (pack, range) = (policy(Strategy::Pack), Autoscale { min: 1, max: 20, ..Autoscale::default() });
    let needed = |state: &State, range: &Autoscale| pods_needed(state, &pack, range, 3);
    assert_eq!(needed(&pool(3, &[(45, &[])]), &range), 5);
    assert_eq!(needed(&pool(2, &[(18, &[8, 7])]), &range), 2);
    assert_eq!(needed(&pool(2, &[(18, &[8, 7])]), &Autoscale { zone_multiples: true, ..range.clone() }), 3);
    assert_eq!([0, 9000].map(|wanted| needed(&pool(2, &[(wanted, &[])]), &range)), [1, 20]);
    let mut damaged = pool(2, &[(18, &[8, 7])]);
    damaged.pods[0].lost = true;
    assert_eq!(needed(&damaged, &range), 3);

    let compact = |state: &State| compacted(state, &pack, &range, 3, [needed(state, &range), state.pods.len()]);
    assert_eq!(compact(&pool(5, &[(15, &[8, 7])])), 2);
    assert_eq!(
        (compact(&pool(2, &[(10, &[8, 2])])), counts(&placed(&pool(2, &[(10, &[8, 2])]), &pack, 1))),
        (1, vec![vec![10, 0]])
    );
    assert_eq!(compact(&pool(2, &[(11, &[8, 3])])), 2);
    assert_eq!(compacted(&pool(3, &[(25, &[9, 8, 8])]), &pack, &range, 3, [1, 3]), 3, "a lowered max evicts nothing");
}

fn policies() -> impl proptest::strategy::Strategy<Value = Placement> {
    let (strategy, limit) =
        (|| prop_oneof![Just(Strategy::Spread), Just(Strategy::Pack)], || prop::option::weighted(0.2, 1..4u32));
    (strategy(), prop::option::of(strategy()), [limit(), limit(), limit(), limit()]).prop_map(
        |(strategy, shrink_strategy, [zone, node, pod, most])| Placement {
            shrink_strategy,
            max_skew: MaxSkew { zone, node, pod },
            max_pods_per_workload: most,
            ..policy(strategy)
        },
    )
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// Each round changes the capacity, what one Workload wants, and which pods are schedulable.
    #[test]
    fn no_pod_is_overfilled_no_unit_is_lost_and_nothing_moves_without_need(
        policy in policies(),
        pods in 1..9usize,
        rounds in prop::collection::vec((prop_oneof![4 => Just(6), 1 => 1..9u32], 0..5usize, 0..25u32, any::<[u8; 2]>()), 1..15),
    ) {
        let mut state = pool(pods, &[(0, &[] as &[u32]); 5]);
        for (capacity, changed, wanted, [a, b]) in rounds {
            (state.capacity, state.workloads[changed].wanted) = (capacity, wanted);
            state.pods.iter_mut().enumerate().for_each(|(index, pod)| pod.unschedulable = (((a & b) >> index) & 1 == 1).then_some("annotated"));
            let (free, after) = (state.free(), placed(&state, &policy, pods));

            prop_assert!(after.free().iter().all(|free| *free >= 0));
            let totals = after.totals();
            prop_assert_eq!(totals.placed + totals.pending, totals.expected);
            let unlimited = policy.max_skew == MaxSkew::default() && policy.max_pods_per_workload.is_none();
            prop_assert!(!unlimited || totals.pending == 0 || totals.free == 0);
            for ((old, new), counts) in state.workloads.iter().zip(&after.workloads).zip(counts(&after)) {
                prop_assert!(new.units.is_sorted_by(|a, b| a.0 < b.0) && new.units.iter().all(|(unit, pod)| *unit < new.wanted && after.pods[*pod].unschedulable.is_none()));
                prop_assert!(counts.iter().filter(|count| **count > 0).count() <= policy.max_pods_per_workload.unwrap_or(u32::MAX) as usize);
                let shrinks = old.units.len() > old.wanted as usize;
                let may_stay = |(unit, pod): &&(u32, usize)| !shrinks && *unit < old.wanted && state.pods[*pod].unschedulable.is_none() && free[*pod] >= 0;
                prop_assert!(old.units.iter().filter(may_stay).all(|unit| new.units.contains(unit)), "{:?} became {:?}", old, new);
            }
            prop_assert_eq!(counts(&placed(&after, &policy, pods)), counts(&after));
            state = after;
        }
    }
}
