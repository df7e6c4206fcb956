//! How the time to plan leaders grows with the number of shards and nodes.

mod timing;

use planner::plan::balance::{Layout, Node, Shard, Tablet, plan_leaders};

/// How many rounds one layout takes is partly luck.
const LAYOUTS: u64 = 10;

/// Three replicas a shard on pseudo-random nodes. If `piled`, each is led from the lowest of its nodes.
fn layout(shards: usize, nodes: usize, piled: bool, seed: u64) -> Layout {
    let mut state = seed;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % nodes
    };
    let shard = |_| {
        let mut places = Vec::new();
        while places.len() < 3 {
            places.extend(Some(random()).filter(|node| !places.contains(node)));
        }
        if piled {
            places.sort();
        }
        Shard {
            tablets: places.into_iter().map(|node| Tablet { node, eligible: true, ..Tablet::default() }).collect(),
            leader: Some(0),
            ..Shard::default()
        }
    };
    Layout { shards: (0..shards).map(shard).collect(), nodes: vec![Node::default(); nodes] }
}

fn main() {
    println!("| Leaders | 1,000 shards on 100 nodes | 10,000 on 1,000 | Growth |\n|---|---|---|---|");
    for (name, piled) in [("Random", false), ("Piled up", true)] {
        let [small, large] = [1, 10].map(|scale| {
            let layouts: Vec<_> = (1..=LAYOUTS).map(|seed| layout(1000 * scale, 100 * scale, piled, seed)).collect();
            timing::milliseconds(|| layouts.iter().map(plan_leaders).collect::<Vec<_>>()) / LAYOUTS as f64
        });
        println!("| {name} | {small:.2} ms | {large:.1} ms | {:.1} times |", large / small);
    }
}
