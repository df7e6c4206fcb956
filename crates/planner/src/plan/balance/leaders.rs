//! The best assignment of leaders, as a min-cost flow.
//!
//! Costs are compared in order: the sum of squared leader counts, the number of switchovers, and the candidates on
//! the leaders' nodes. The present assignment has the fewest switchovers for its counts, and passing leadership along
//! shortest paths keeps that so. Each round finds those paths and uses those that gain most. When none does, the
//! residual graph has no negative cycle, so the assignment is optimal.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::{Layout, Shard, Shift};

/// The sum of squared leader counts, the number of switchovers, and the candidates on the leaders' nodes.
type Cost = [i64; 3];

const EXACT: (usize, usize) = (0, usize::MAX);

/// The nodes that may lead each shard. Packed like this, those of 10,000 shards fit in the processor's cache.
#[derive(Default)]
struct Options {
    nodes: Vec<u32>,
    spans: Vec<Range<u32>>,
}

impl Options {
    fn push(&mut self, nodes: &[usize]) {
        let start = self.nodes.len() as u32;
        self.nodes.extend(nodes.iter().map(|node| *node as u32));
        self.spans.push(start..self.nodes.len() as u32);
    }

    fn of(&self, shard: usize) -> impl Iterator<Item = usize> {
        let Range { start, end } = self.spans[shard];
        self.nodes[start as usize..end as usize].iter().map(|node| *node as usize)
    }
}

struct Flow {
    options: Options,
    original: Vec<usize>,
    /// The shards that each node leads.
    led: Vec<Vec<usize>>,
    candidates: Vec<i64>,
    /// Leader counts are clamped to this range when costs are computed.
    band: (usize, usize),
}

/// The switchovers that lead to the best assignment, in order of shard.
pub fn plan_leaders(layout: &Layout) -> Vec<Shift> {
    let nodes = layout.nodes.len();
    let mut flow = Flow {
        options: Options::default(),
        original: Vec::new(),
        led: vec![Vec::new(); nodes],
        candidates: vec![0; nodes],
        band: EXACT,
    };
    for (index, shard) in layout.shards.iter().enumerate() {
        shard.tablets.iter().filter(|tablet| tablet.eligible).for_each(|tablet| flow.candidates[tablet.node] += 1);
        let leader = shard.leader.map(|leader| shard.tablets[leader].node);
        let options = leader.map(|leader| options(layout, shard, leader)).unwrap_or_default();
        // A leader that has to go costs one switchover wherever it goes, so any start is as good as another.
        if let Some(start) = options.iter().find(|node| Some(**node) == leader).or(options.first()) {
            flow.led[*start].push(index);
        }
        flow.original.push(leader.unwrap_or_default());
        flow.options.push(&options);
    }
    // The last tie-break leaves few paths equally good. It is off at first, so that each round can use many paths.
    let candidates = std::mem::replace(&mut flow.candidates, vec![0; nodes]);
    // With exact costs each round levels only the fullest nodes, so at first all above the mean count alike.
    let leaders: usize = flow.led.iter().map(Vec::len).sum();
    let able = candidates.iter().filter(|count| **count > 0).count().max(1);
    flow.band = (leaders / able, leaders.div_ceil(able) + 1);
    while flow.improve() {}
    flow.band = EXACT;
    while flow.improve() {}
    flow.candidates = candidates;
    while flow.improve() {}

    let assigned = flow.led.iter().enumerate().flat_map(|(to, shards)| shards.iter().map(move |shard| (*shard, to)));
    let changed = assigned.filter(|(shard, to)| flow.original[*shard] != *to);
    let mut shifts: Vec<Shift> = changed
        .filter_map(|(shard, to)| {
            let tablet = layout.shards[shard].tablets.iter().position(|tablet| tablet.eligible && tablet.node == to)?;
            Some(Shift { shard, tablet, from: flow.original[shard], to })
        })
        .collect();
    shifts.sort_by_key(|shift| shift.shard);
    shifts
}

fn options(layout: &Layout, shard: &Shard, leader: usize) -> Vec<usize> {
    let movable = !shard.fixed && !layout.nodes[leader].excluded;
    let able = shard.tablets.iter().filter(|tablet| movable && tablet.eligible && layout.nodes[tablet.node].is_open());
    let able: Vec<usize> = able.map(|tablet| tablet.node).collect();
    let is_preferred =
        |node: &usize| layout.nodes[*node].zone.as_ref().is_some_and(|zone| shard.preferred_zones.contains(zone));
    let preferred = able.iter().copied().filter(is_preferred).collect();
    [preferred, able].into_iter().find(|nodes| !nodes.is_empty()).unwrap_or_else(|| vec![leader])
}

fn sum(a: Cost, b: Cost) -> Cost {
    [a[0] + b[0], a[1] + b[1], a[2] + b[2]]
}

impl Flow {
    /// What a node's `count`th leader adds to the sum of squares.
    fn marginal(&self, count: usize) -> i64 {
        2 * count.clamp(self.band.0, self.band.1) as i64 - 1
    }

    /// The cost of a node's leading one shard fewer.
    fn giving(&self, node: usize) -> Cost {
        [-self.marginal(self.led[node].len()), 0, -self.candidates[node]]
    }

    /// The cost of a node's leading one shard more.
    fn taking(&self, node: usize) -> Cost {
        [self.marginal(self.led[node].len() + 1), 0, self.candidates[node]]
    }

    /// Each way to pass a leadership on from a node: the shard, the next node, and the switchovers that this adds.
    fn edges(&self, from: usize) -> impl Iterator<Item = (usize, usize, Cost)> {
        self.led[from].iter().flat_map(move |&shard| {
            let moved = move |node: usize| i64::from(node != self.original[shard]);
            self.options
                .of(shard)
                .filter(move |to| *to != from)
                .map(move |to| (shard, to, [0, moved(to) - moved(from), 0]))
        })
    }

    /// The least cost at which a leadership can be brought to each node. Undoing a switchover costs less than
    /// nothing, so a node may be settled more than once.
    fn distances(&self) -> Vec<Cost> {
        let mut distances: Vec<Cost> = (0..self.led.len()).map(|node| self.giving(node)).collect();
        let mut open: BinaryHeap<_> =
            distances.iter().enumerate().map(|(node, distance)| Reverse((*distance, node))).collect();
        while let Some(Reverse((distance, from))) = open.pop() {
            if distance > distances[from] {
                continue;
            }
            for (_, to, cost) in self.edges(from) {
                if sum(distance, cost) < distances[to] {
                    distances[to] = sum(distance, cost);
                    open.push(Reverse((distances[to], to)));
                }
            }
        }
        distances
    }

    /// One round. Returns whether anything got better.
    fn improve(&mut self) -> bool {
        let distances = self.distances();

        // Settling for less than the best gain would have to be undone later, one path a round.
        let best = (0..distances.len()).map(|node| sum(distances[node], self.taking(node))).min().unwrap_or_default();
        let enough = [best[0], best[1], i64::MAX].min([0, 0, -1]);
        let (mut spent, mut improved) = (vec![false; self.led.len()], false);
        for source in 0..self.led.len() {
            while let Some(path) = self.path(source, &distances, enough, &mut spent) {
                for (shard, from, to) in path {
                    self.led[from].retain(|other| *other != shard);
                    self.led[to].push(shard);
                }
                improved = true;
            }
        }
        improved
    }

    /// A shortest path along which passing one leadership gains `enough`. Nodes that offer none stay `spent` for the
    /// round, which can only put an improvement off until the next.
    fn path(
        &self,
        source: usize,
        distances: &[Cost],
        enough: Cost,
        spent: &mut [bool],
    ) -> Option<Vec<(usize, usize, usize)>> {
        if distances[source] != self.giving(source) || std::mem::replace(&mut spent[source], true) {
            return None;
        }
        let shortest =
            |from: usize| self.edges(from).filter(move |(_, to, cost)| sum(distances[from], *cost) == distances[*to]);
        let gains = |to: usize| {
            let switchovers = [0, distances[to][1] - distances[source][1], 0];
            sum(sum(self.giving(source), switchovers), self.taking(to)) <= enough
        };
        // Depth first, so that a dead end is searched once in a round. Looking one step ahead keeps the paths short.
        let (mut path, mut untried, mut from) = (Vec::new(), Vec::new(), source);
        loop {
            if let Some((shard, to, _)) = shortest(from).find(|(_, to, _)| !spent[*to] && gains(*to)) {
                path.push((shard, from, to));
                path.iter().for_each(|(_, node, _)| spent[*node] = false);
                return Some(path);
            }
            untried.push((from, shortest(from)));
            from = loop {
                let (node, edges) = untried.last_mut()?;
                if let Some((shard, to, _)) = edges.find(|(_, to, _)| !spent[*to]) {
                    path.push((shard, *node, to));
                    break to;
                }
                untried.pop();
                path.pop();
            };
            spent[from] = true;
        }
    }
}
