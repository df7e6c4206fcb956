//! Separates a shard's tablets that share a node. Then evens out data replicas, then voters, then totals, so that
//! nodes differ by at most one where the constraints allow.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::{Layout, Shift};

#[derive(Clone, Copy, PartialEq)]
enum SearchStage {
    Replicas,
    Voters,
    Totals,
}

/// A shard's index and a tablet's.
type TabletIndex = (usize, usize);

struct Search<'a> {
    original: &'a Layout,
    now: Layout,
    /// What each node holds: its replicas, and its voters.
    held: Vec<[Vec<TabletIndex>; 2]>,
}

/// Each tablet moves at most once, and never to a node that another tablet of its shard is on, or was. So the moves
/// can be made in any order.
pub fn plan_replicas(layout: &Layout) -> Vec<Shift> {
    let mut search =
        Search { original: layout, now: layout.clone(), held: vec![Default::default(); layout.nodes.len()] };
    for tablet_index in tablet_indexes(layout) {
        let tablet = &layout.shards[tablet_index.0].tablets[tablet_index.1];
        search.held[tablet.node][usize::from(tablet.voter)].push(tablet_index);
    }
    search.spread_shards();
    // A later stage can open a way for an earlier one, and never undoes it.
    while [SearchStage::Replicas, SearchStage::Voters, SearchStage::Totals]
        .map(|stage| search.even_out(stage))
        .contains(&true)
    {}
    let shifts = tablet_indexes(layout).map(|(shard, tablet)| Shift {
        shard,
        tablet,
        from: layout.shards[shard].tablets[tablet].node,
        to: search.now.shards[shard].tablets[tablet].node,
    });
    shifts.filter(|shift| shift.from != shift.to).collect()
}

fn tablet_indexes(layout: &Layout) -> impl Iterator<Item = TabletIndex> {
    layout
        .shards
        .iter()
        .enumerate()
        .flat_map(|(index, shard)| (0..shard.tablets.len()).map(move |tablet| (index, tablet)))
}

impl Search<'_> {
    fn count(&self, stage: SearchStage, node: usize) -> usize {
        let [replicas, voters] = self.held[node].each_ref().map(Vec::len);
        match stage {
            SearchStage::Replicas => replicas,
            SearchStage::Voters => voters,
            SearchStage::Totals => replicas + voters,
        }
    }

    fn relocate(&mut self, (shard, index): TabletIndex, to: usize) {
        let tablet = &mut self.now.shards[shard].tablets[index];
        let (from, class) = (std::mem::replace(&mut tablet.node, to), usize::from(tablet.voter));
        self.held[from][class].retain(|it| *it != (shard, index));
        self.held[to][class].push((shard, index));
    }

    /// Moves each follower that shares its node with another tablet of its shard to the emptiest node that takes it.
    fn spread_shards(&mut self) {
        for tablet_index in tablet_indexes(self.original) {
            let (shard, is_open) = (&self.now.shards[tablet_index.0], |node: usize| self.now.nodes[node].is_open());
            let from = shard.tablets[tablet_index.1].node;
            let is_shared = shard.tablets.iter().filter(|tablet| tablet.node == from).count() > 1;
            if !is_shared || shard.leader == Some(tablet_index.1) || !is_open(from) {
                continue;
            }
            let free = (0..self.held.len()).filter(|to| is_open(*to) && self.may_move(tablet_index, *to));
            if let Some(to) = free.min_by_key(|to| self.count(SearchStage::Totals, *to)) {
                self.relocate(tablet_index, to);
            }
        }
    }

    /// Returns whether anything moved.
    fn even_out(&mut self, stage: SearchStage) -> bool {
        let mut open: Vec<usize> = (0..self.held.len()).filter(|node| self.now.nodes[*node].is_open()).collect();
        let (mut stuck, mut moved) = (vec![false; self.held.len()], false);
        loop {
            open.sort_by_key(|node| (self.count(stage, *node), self.count(SearchStage::Totals, *node), *node));
            let Some(&source) = open.iter().rev().find(|node| !stuck[**node]) else { return moved };
            let chain = self.chain(stage, source, &open);
            stuck[source] = chain.is_empty();
            moved |= !chain.is_empty();
            chain.into_iter().for_each(|(tablet_index, to)| self.relocate(tablet_index, to));
        }
    }

    /// The fewest moves that take one tablet off `source` and leave one more on a node that has at least two fewer.
    /// `open` is emptiest first.
    fn chain(&self, stage: SearchStage, source: usize, open: &[usize]) -> Vec<(TabletIndex, usize)> {
        let is_goal = |node: usize| self.count(stage, node) + 2 <= self.count(stage, source);
        let mut unreached: Vec<usize> = open.iter().copied().filter(|node| *node != source).collect();
        let mut chains = VecDeque::from([(source, Vec::new())]);
        let has_goal = open.first().is_some_and(|emptiest| is_goal(*emptiest));
        while has_goal && let Some((from, chain)) = chains.pop_front() {
            for to in std::mem::take(&mut unreached) {
                match self.best_to_move(stage, from, to, &chain).map(|it| [&chain[..], &[(it, to)]].concat()) {
                    Some(longer) if is_goal(to) => return longer,
                    Some(longer) => chains.push_back((to, longer)),
                    None => unreached.push(to),
                }
            }
        }
        Vec::new()
    }

    /// The cheapest tablet to move: one that moves anyway, then a voter, then a follower, which needs no switchover.
    fn best_to_move(
        &self,
        stage: SearchStage,
        from: usize,
        to: usize,
        chain: &[(TabletIndex, usize)],
    ) -> Option<TabletIndex> {
        let classes = [SearchStage::Replicas, SearchStage::Voters].into_iter().enumerate();
        let classes = classes.filter(|(_, class)| {
            *class == stage || (stage == SearchStage::Totals && self.count(*class, from) > self.count(*class, to))
        });
        let tablet_indexes = classes.flat_map(|(class, _)| &self.held[from][class]).copied();
        let free = tablet_indexes.filter(|tablet_index| {
            chain.iter().all(|(other, _)| other.0 != tablet_index.0) && self.may_move(*tablet_index, to)
        });
        free.max_by_key(|&(shard, index)| {
            let (before, tablet) = (&self.original.shards[shard], &self.original.shards[shard].tablets[index]);
            (tablet.node != from, tablet.voter, before.leader != Some(index), Reverse(shard))
        })
    }

    fn may_move(&self, (shard, index): TabletIndex, to: usize) -> bool {
        let (now, before) = (&self.now.shards[shard], &self.original.shards[shard]);
        let taken = now
            .tablets
            .iter()
            .zip(&before.tablets)
            .enumerate()
            .any(|(other, (now, before))| other != index && (now.node == to || before.node == to));
        let zone = |node: usize| &self.now.nodes[node].zone;
        let (mover, from) = (&now.tablets[index], now.tablets[index].node);
        // Read-only tablets must not make up for a quorum that sits in one zone.
        let spreads = [true, false].into_iter().all(|all| {
            let peers = || now.tablets.iter().filter(|tablet| all || tablet.read_only == mover.read_only);
            let in_zone = |node: usize| peers().filter(|tablet| zone(tablet.node) == zone(node)).count();
            zone(from) == zone(to) || in_zone(to) < in_zone(from)
        });
        !now.fixed && !taken && !mover.barred.contains(&to) && spreads
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::balance::{Node, Shard, Tablet};

    #[test]
    fn tablets_of_a_shard_on_one_node_are_parted_although_the_nodes_are_even() {
        let shard = |nodes: [usize; 2]| Shard {
            tablets: nodes.map(|node| Tablet { node, ..Tablet::default() }).into(),
            leader: Some(0),
            ..Shard::default()
        };
        let nodes = ["a", "b", "c"].map(|name| Node { name: name.into(), ..Node::default() }).into();
        let mut layout = Layout { nodes, shards: [[0, 0], [1, 1], [2, 2]].map(shard).into() };
        let moves = plan_replicas(&layout);
        assert!(moves.iter().all(|shift| shift.tablet == 1), "a leader needs a switchover: {moves:?}");
        layout.relocate(&moves);
        assert!(layout.shards.iter().all(|shard| shard.tablets[0].node != shard.tablets[1].node));
        assert!(layout.counts().values().all(|counts| counts.replicas == 2));
        assert_eq!(plan_replicas(&layout), []);
    }
}
