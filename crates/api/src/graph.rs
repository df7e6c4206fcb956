//! The dependency graph of parts and jobs.

use std::collections::{BTreeMap, BTreeSet};

use crate::validate::{Invalid, Path};

/// An acyclic graph in which every dependency exists.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    order: Vec<String>,
    edges: BTreeMap<String, Vec<String>>,
}

#[derive(Default)]
pub struct Builder(Vec<Node>);

struct Node {
    name: String,
    path: Path,
    explicit: bool,
    dependencies: Vec<String>,
}

impl Builder {
    /// Adds a node. Defaults that name an absent part drop out; explicit dependencies must exist.
    pub fn add<'a>(
        &mut self,
        name: &str,
        path: &Path,
        explicit: Option<&[String]>,
        defaults: impl IntoIterator<Item = &'a str>,
    ) {
        let dependencies = explicit.map_or_else(|| defaults.into_iter().map(Into::into).collect(), <[_]>::to_vec);
        self.0.push(Node { name: name.into(), path: path.clone(), explicit: explicit.is_some(), dependencies });
    }

    pub fn build(self) -> Result<Graph, Invalid> {
        let mut graph = Graph::default();
        let names: Vec<&str> = self.0.iter().map(|node| node.name.as_str()).collect();
        for node in &self.0 {
            let (known, unknown): (Vec<_>, Vec<_>) =
                node.dependencies.iter().cloned().partition(|name| names.contains(&name.as_str()));
            if node.explicit
                && let Some(name) = unknown.first()
            {
                let fix = format!("there is no part or job named {name:?}; choose from {}", names.join(", "));
                return Err(node.path.field("dependsOn").invalid(fix));
            }
            let fresh = graph.edges.insert(node.name.clone(), known).is_none();
            node.path
                .field("name")
                .require(fresh, format!("{} is taken; parts and jobs share one set of names", node.name))?;
        }
        for name in &names {
            graph.visit(name, &mut Vec::new()).map_err(|cycle| {
                let culprit = self.0.iter().find(|node| node.explicit && cycle.contains(&node.name));
                let path = culprit.map_or_else(Path::spec, |node| node.path.field("dependsOn"));
                path.invalid(format!(
                    "dependency cycle {}; set dependsOn on one of these to break it",
                    cycle.join(" -> ")
                ))
            })?;
        }
        Ok(graph)
    }
}

impl Graph {
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Every node, dependencies first.
    pub fn order(&self) -> &[String] {
        &self.order
    }

    pub fn dependencies(&self, name: &str) -> &[String] {
        self.edges.get(name).map_or(&[], Vec::as_slice)
    }

    /// Everything that `name` depends on, directly or not.
    pub fn ancestors(&self, name: &str) -> BTreeSet<&str> {
        let (mut found, mut open) = (BTreeSet::new(), self.dependencies(name).iter().collect::<Vec<_>>());
        while let Some(name) = open.pop() {
            if found.insert(name.as_str()) {
                open.extend(self.dependencies(name));
            }
        }
        found
    }

    fn visit(&mut self, name: &str, trail: &mut Vec<String>) -> Result<(), Vec<String>> {
        if self.order.iter().any(|done| done == name) {
            return Ok(());
        }
        let revisited = trail.iter().position(|open| open == name);
        trail.push(name.into());
        if let Some(start) = revisited {
            return Err(trail.split_off(start));
        }
        for dependency in self.dependencies(name).to_vec() {
            self.visit(&dependency, trail)?;
        }
        self.order.extend(trail.pop());
        Ok(())
    }
}
