//! The balance planners, against known optima and brute force.
#![allow(clippy::unwrap_used)]

use api::{Path, parse};
use planner::plan::balance::{Layout, LayoutFile, Node, Shard, Tablet, plan_leaders, plan_replicas};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

/// The sum of squared leader counts, the switchovers from `before`, and the candidates on the leaders' nodes.
fn cost(before: &Layout, after: &Layout) -> (u32, usize, usize) {
    let node = |shard: &Shard| shard.tablets[shard.leader.unwrap()].node;
    let candidates = |at: usize| {
        before
            .shards
            .iter()
            .flat_map(|shard| &shard.tablets)
            .filter(|tablet| tablet.eligible && tablet.node == at)
            .count()
    };
    (
        after.counts().values().map(|counts| counts.leaders.pow(2)).sum(),
        before.shards.iter().zip(&after.shards).filter(|(a, b)| node(a) != node(b)).count(),
        after.shards.iter().map(|shard| candidates(node(shard))).sum(),
    )
}

fn balanced(layout: &Layout) -> Layout {
    let mut after = layout.clone();
    after.switch(&plan_leaders(layout));
    after
}

#[test]
fn every_known_case_is_solved_optimally() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("cases.json")).unwrap();
    assert_eq!(cases.len(), 9);
    for case in cases {
        let root = Path::root("layout");
        let layout = parse::<LayoutFile>(&case["layout"], &root).unwrap().resolve(&root).unwrap();
        let after = balanced(&layout);
        let (squares, switchovers, _) = cost(&layout, &after);
        assert_eq!(
            serde_json::json!({"sumOfSquares": squares, "switchovers": switchovers}),
            case["optimal"],
            "{}",
            case["name"]
        );
        assert_eq!(plan_leaders(&after), []);
    }
}

/// With `constrained`, layouts have zones, cordons, preferences, barred nodes and shards that may not change.
fn layouts(constrained: bool, shards: usize) -> impl Strategy<Value = Layout> {
    let sometimes = move |chance: f64| prop::bool::weighted(if constrained { chance } else { 0.0 });
    (2..=6usize).prop_flat_map(move |count| {
        let nodes = prop::collection::vec((0..if constrained { 3 } else { 1 }, sometimes(0.15)), count);
        let places = Just((0..count).collect::<Vec<_>>()).prop_shuffle();
        let kinds =
            prop::collection::vec((prop::bool::weighted(0.2), sometimes(0.15), sometimes(0.3)), 1..=count.min(3));
        (nodes, prop::collection::vec((places, kinds, sometimes(0.1), sometimes(0.2), any::<bool>()), 1..=shards))
            .prop_map(|(nodes, shards)| {
                let nodes = nodes.into_iter().enumerate().map(|(index, (zone, cordoned))| Node {
                    name: format!("n{index}"),
                    zone: Some(format!("z{zone}")),
                    cordoned,
                    excluded: false,
                });
                let shards = shards.into_iter().map(|(mut places, kinds, fixed, prefers, piled)| {
                    // Half of all shards crowd onto the first nodes.
                    if piled {
                        places.sort();
                    }
                    let tablets =
                        kinds.into_iter().zip(&places).enumerate().map(|(index, ((voter, lagging, barred), &node))| {
                            let barred = places.last().copied().into_iter().filter(|_| barred).collect();
                            Tablet {
                                node,
                                voter: voter && index > 0,
                                eligible: index == 0 || !(voter || lagging),
                                barred,
                                ..Tablet::default()
                            }
                        });
                    Shard {
                        tablets: tablets.collect(),
                        leader: Some(0),
                        fixed,
                        preferred_zones: prefers.then(|| "z0".into()).into_iter().collect(),
                        ..Shard::default()
                    }
                });
                Layout { nodes: nodes.collect(), shards: shards.collect() }
            })
    })
}

fn allowed_leaders(layout: &Layout, shard: &Shard) -> Vec<usize> {
    let node = |tablet: usize| &layout.nodes[shard.tablets[tablet].node];
    let able: Vec<usize> =
        (0..shard.tablets.len()).filter(|tablet| shard.tablets[*tablet].eligible && !node(*tablet).cordoned).collect();
    let preferred: Vec<usize> = able
        .iter()
        .copied()
        .filter(|tablet| shard.preferred_zones.contains(node(*tablet).zone.as_ref().unwrap()))
        .collect();
    match () {
        () if shard.fixed || able.is_empty() => vec![0],
        () if preferred.is_empty() => able,
        () => preferred,
    }
}

fn brute_force(before: &Layout, after: &mut Layout, shard: usize) -> (u32, usize, usize) {
    let Some(next) = before.shards.get(shard) else { return cost(before, after) };
    let try_leader = |tablet| {
        after.shards[shard].leader = Some(tablet);
        brute_force(before, after, shard + 1)
    };
    allowed_leaders(before, next).into_iter().map(try_leader).min().unwrap()
}

fn spread(layout: &Layout, count: impl Fn(u32, u32) -> u32) -> u32 {
    let counts: Vec<u32> = layout.counts().values().map(|counts| count(counts.replicas, counts.voters)).collect();
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

proptest! {
    #![proptest_config(Config { cases: Config::default().cases * 4, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn leaders_match_brute_force_and_replanning_is_empty(layout in prop_oneof![layouts(true, 8), layouts(false, 8)]) {
        let after = balanced(&layout);
        prop_assert!(layout.shards.iter().zip(&after.shards).all(|(old, new)| allowed_leaders(&layout, old).contains(&new.leader.unwrap())));
        prop_assert_eq!(cost(&layout, &after), brute_force(&layout, &mut layout.clone(), 0));
        prop_assert_eq!(plan_leaders(&after), []);
    }

    #[test]
    fn moves_keep_every_constraint_and_never_make_things_less_even(layout in layouts(true, 14)) {
        let (moves, mut after) = (plan_replicas(&layout), layout.clone());
        for shift in &moves {
            let shard = &layout.shards[shift.shard];
            prop_assert!(!shard.fixed && !layout.nodes[shift.to].cordoned && !shard.tablets[shift.tablet].barred.contains(&shift.to));
            prop_assert!(shard.tablets.iter().chain(&after.shards[shift.shard].tablets).all(|tablet| tablet.node != shift.to));
            after.relocate(&[*shift]);
        }
        let crowding = |shard: &Shard| shard.tablets.iter().flat_map(|a| shard.tablets.iter().filter(|b| layout.nodes[a.node].zone == layout.nodes[b.node].zone)).count();
        prop_assert!(layout.shards.iter().zip(&after.shards).all(|(old, new)| crowding(new) <= crowding(old)));
        prop_assert!(spread(&after, |replicas, _| replicas) <= spread(&layout, |replicas, _| replicas));
    }

    #[test]
    fn without_other_constraints_replicas_end_within_one(mut layout in layouts(false, 14), empty in 0..3usize) {
        layout.nodes.extend((0..empty).map(|index| Node { name: format!("new{index}"), zone: Some("z0".into()), ..Node::default() }));
        layout.shards.iter_mut().for_each(|shard| shard.tablets.retain(|tablet| !tablet.voter));
        layout.relocate(&plan_replicas(&layout));
        prop_assert!(spread(&layout, |replicas, _| replicas) <= 1);
        prop_assert_eq!(plan_replicas(&layout), []);
    }
}

#[test]
fn an_empty_node_gets_its_share_of_replicas_voters_and_totals_in_the_fewest_moves() {
    let nodes = (0..4).map(|index| Node { name: format!("n{index}"), ..Node::default() }).collect();
    let tablets: Vec<Tablet> = (0..3).map(|node| Tablet { node, voter: node == 2, ..Tablet::default() }).collect();
    let mut layout = Layout { nodes, shards: vec![Shard { tablets: tablets[..2].to_vec(), ..Shard::default() }; 4] };
    layout.shards.extend(vec![Shard { tablets: tablets[2..].to_vec(), ..Shard::default() }; 6]);
    let moves = plan_replicas(&layout);
    layout.relocate(&moves);
    assert_eq!(
        (spread(&layout, |replicas, _| replicas), spread(&layout, |_, voters| voters), spread(&layout, |a, b| a + b)),
        (0, 1, 1)
    );
    assert_eq!(moves.len(), 8);
}
