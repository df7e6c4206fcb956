//! Where tablets and leaders are. Nodes, shards and tablets are known by their index.

use std::collections::BTreeMap;

use api::rebalance::NodeCounts;
use api::{Invalid, Path};
use serde::Deserialize;

#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub nodes: Vec<Node>,
    pub shards: Vec<Shard>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Node {
    pub name: String,
    /// Nodes without a zone share one.
    #[serde(default)]
    pub zone: Option<String>,
    /// The node receives no leaders and no tablets.
    #[serde(default)]
    pub cordoned: bool,
    /// Nothing moves to or from the node.
    #[serde(skip)]
    pub excluded: bool,
}

impl Node {
    pub fn is_open(&self) -> bool {
        !self.cordoned && !self.excluded
    }
}

#[derive(Clone, Debug, Default)]
pub struct Shard {
    pub name: String,
    pub tablets: Vec<Tablet>,
    /// The leading tablet.
    pub leader: Option<usize>,
    pub preferred_zones: Vec<String>,
    /// The shard's tablets and leader count toward their nodes' totals, but do not move.
    pub fixed: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Tablet {
    pub name: String,
    pub node: usize,
    pub voter: bool,
    pub read_only: bool,
    /// Whether it could take over now.
    pub eligible: bool,
    /// The nodes that its pod does not fit.
    pub barred: Vec<usize>,
}

/// A tablet going to another node, or leadership going to a tablet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shift {
    pub shard: usize,
    pub tablet: usize,
    pub from: usize,
    pub to: usize,
}

impl Layout {
    pub fn counts(&self) -> BTreeMap<String, NodeCounts> {
        let mut counts = vec![NodeCounts::default(); self.nodes.len()];
        for shard in &self.shards {
            for (index, tablet) in shard.tablets.iter().enumerate() {
                let node = &mut counts[tablet.node];
                node.leaders += u32::from(shard.leader == Some(index));
                *if tablet.voter { &mut node.voters } else { &mut node.replicas } += 1;
            }
        }
        self.nodes.iter().map(|node| node.name.clone()).zip(counts).collect()
    }

    pub fn switch(&mut self, switchovers: &[Shift]) {
        switchovers.iter().for_each(|shift| self.shards[shift.shard].leader = Some(shift.tablet));
    }

    pub fn relocate(&mut self, moves: &[Shift]) {
        moves.iter().for_each(|shift| self.shards[shift.shard].tablets[shift.tablet].node = shift.to);
    }
}

/// A layout as people write it, with nodes by name.
#[derive(Debug, Deserialize)]
pub struct LayoutFile {
    nodes: Vec<Node>,
    shards: Vec<ShardEntry>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ShardEntry {
    name: String,
    leader: String,
    replicas: Vec<String>,
    #[serde(default)]
    voters: Option<Vec<String>>,
    #[serde(default)]
    read_only: Option<Vec<String>>,
    #[serde(default)]
    preferred_leader_zones: Option<Vec<String>>,
}

impl LayoutFile {
    pub fn resolve(self, root: &Path) -> Result<Layout, Invalid> {
        root.field("nodes").require_unique(self.nodes.iter().map(|node| node.name.as_str()))?;
        root.field("shards").require_unique(self.shards.iter().map(|shard| shard.name.as_str()))?;
        let nodes: BTreeMap<&str, usize> =
            self.nodes.iter().enumerate().map(|(index, node)| (node.name.as_str(), index)).collect();
        let shards = self
            .shards
            .into_iter()
            .enumerate()
            .map(|(index, entry)| entry.resolve(&nodes, &root.field("shards").index(index)));
        Ok(Layout { shards: shards.collect::<Result<_, _>>()?, nodes: self.nodes })
    }
}

impl ShardEntry {
    fn resolve(self, nodes: &BTreeMap<&str, usize>, path: &Path) -> Result<Shard, Invalid> {
        let (shard, mut tablets) = (self.name, Vec::<Tablet>::new());
        for (field, names) in [("replicas", Some(self.replicas)), ("voters", self.voters), ("readOnly", self.read_only)]
        {
            for (index, name) in names.into_iter().flatten().enumerate() {
                let invalid =
                    |fix: &str| path.field(field).index(index).invalid(format!("shard {shard} names node {name}{fix}"));
                let node = *nodes.get(name.as_str()).ok_or_else(|| invalid(", which is not in nodes; add it there"))?;
                if tablets.iter().any(|other| other.node == node) {
                    return Err(invalid(" twice; a node holds one tablet of a shard"));
                }
                tablets.push(Tablet {
                    name,
                    node,
                    voter: field == "voters",
                    read_only: field == "readOnly",
                    eligible: field == "replicas",
                    barred: Vec::new(),
                });
            }
        }
        let leader = tablets.iter().position(|tablet| tablet.eligible && tablet.name == self.leader);
        path.field("leader").require(
            leader.is_some(),
            format!("shard {shard} is led from {}, which is not one of its replicas; add it there", self.leader),
        )?;
        Ok(Shard {
            name: shard,
            tablets,
            leader,
            preferred_zones: self.preferred_leader_zones.unwrap_or_default(),
            fixed: false,
        })
    }
}
