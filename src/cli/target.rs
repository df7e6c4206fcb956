//! A resource as the command line names it.

use std::str::FromStr;

use api::{Key, Kind, Object};
use planner::observe::{Shard, View};
use runtime::client::Client;

use super::Result;

const KINDS: [Kind; 3] = [Kind::Cluster, Kind::Shard, Kind::Scheduler];
/// From here on, one name is likely to be a slip for another.
const ALIKE: f64 = 0.6;

/// `KIND/NAME`, or a bare name, which is a Cluster's unless only something else has it.
#[derive(Clone)]
pub struct Target {
    pub key: Key,
    is_bare: bool,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let text = text.strip_prefix("pod/").unwrap_or(text);
        let (kind, name) = text.split_once('/').unwrap_or(("cluster", text));
        // `kubectl get -o name` adds the group.
        let kind = kind.trim_end_matches(".shardwright.io");
        let spelt = |other: &Kind| [other.name(), other.plural()].iter().any(|word| word.eq_ignore_ascii_case(kind));
        match KINDS.into_iter().find(spelt) {
            Some(kind) if !name.is_empty() => Ok(Self { key: kind.key(name), is_bare: !text.contains('/') }),
            _ => Err("name a Cluster, or write shard/NAME or scheduler/NAME"),
        }
    }
}

/// What a [`Target`] turns out to name.
#[derive(Clone)]
pub struct Found {
    pub object: Object,
    /// Set if the name is that of one of this Shard's tablets.
    pub tablet: Option<String>,
}

/// Every Cluster, Shard and Scheduler. An empty namespace means all of them.
pub async fn list(client: &Client, namespace: &str) -> Result<Vec<Object>> {
    match futures::future::try_join_all(KINDS.map(|kind| client.list(namespace, kind, ""))).await {
        Err(error) if error.code() == Some(404) => {
            Err("this cluster has no Shardwright; install the chart first".into())
        }
        lists => Ok(lists?.concat()),
    }
}

impl Target {
    pub fn may_name(&self, key: &Key) -> bool {
        key.name == self.key.name && (self.is_bare || key.kind == self.key.kind)
    }

    /// There is one for each namespace that has the name.
    pub fn among(&self, all: &[Object]) -> Vec<Found> {
        let name = &self.key.name;
        for kind in KINDS.into_iter().filter(|kind| self.may_name(&kind.key(name))) {
            let named = all.iter().filter(|object| object.key() == kind.key(name));
            let named: Vec<Found> = named.map(|object| Found { object: object.clone(), tablet: None }).collect();
            if !named.is_empty() {
                return named;
            }
        }
        let shards = all.iter().filter(|object| self.is_bare && tablets(object).contains(name));
        shards.map(|shard| Found { object: shard.clone(), tablet: Some(name.clone()) }).collect()
    }

    /// Takes only the right to get the resource, if that is of the kind first tried.
    pub async fn find(&self, client: &Client, namespace: &str) -> Result<Found> {
        if let Some(object) = client.get(namespace, &self.key).await? {
            return Ok(Found { object, tablet: None });
        }
        let all = list(client, namespace).await?;
        Ok(self.among(&all).pop().ok_or_else(|| self.missing(&all, &format!("namespace {namespace}")))?)
    }

    /// The same, for a command that would do more to the Shard than was meant for the tablet.
    pub async fn find_resource(&self, client: &Client, namespace: &str) -> Result<Object> {
        match self.find(client, namespace).await? {
            Found { object, tablet: None } => Ok(object),
            Found { object, tablet: Some(tablet) } => {
                Err(format!("{tablet} is a tablet, and this acts on a whole shard; name {}", object.name()).into())
            }
        }
    }

    /// Says that there is no such thing in `place`, and what may have been meant.
    pub fn missing(&self, all: &[Object], place: &str) -> String {
        let names = all.iter().flat_map(|object| tablets(object).into_iter().chain([spell(object)]));
        let hint = match near_misses(&self.key.name, names) {
            names if names.is_empty() => String::new(),
            names => format!("; did you mean {}?", names.join(" or ")),
        };
        format!("there is no {} in {place}{hint}", self.key)
    }
}

fn tablets(object: &Object) -> Vec<String> {
    if object.kind != Kind::Shard {
        return Vec::new();
    }
    Shard::of(object).status.tablets.into_iter().map(|tablet| tablet.name).collect()
}

/// The most alike of `names`, each of which may begin with its kind.
fn near_misses(typed: &str, names: impl Iterator<Item = String>) -> Vec<String> {
    let likeness = |name: &str| {
        let name = name.rsplit('/').next().unwrap_or(name);
        strsim::normalized_damerau_levenshtein(&typed.to_lowercase(), name)
    };
    let mut alike: Vec<(f64, String)> = names.map(|name| (likeness(&name), name)).collect();
    let best = alike.iter().map(|(likeness, _)| *likeness).fold(ALIKE, f64::max);
    alike.retain(|(likeness, _)| *likeness >= best);
    alike.into_iter().map(|(_, name)| name).take(3).collect()
}

pub fn spell(object: &Object) -> String {
    match object.kind {
        Kind::Cluster => object.name().into(),
        kind => format!("{}/{}", kind.name().to_lowercase(), object.name()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn all() -> Vec<Object> {
        let status = json!({"tablets": [{"name": "shop-db-0", "pool": "main", "running": true, "ready": true, "available": true, "volumeBound": true}]});
        [(Kind::Scheduler, "shop"), (Kind::Cluster, "shop"), (Kind::Shard, "shop-db")]
            .map(|(kind, name)| Object { kind, body: json!({"metadata": {"name": name}, "status": status}) })
            .into()
    }

    #[test]
    fn a_bare_name_is_a_cluster_or_else_a_shard_or_a_tablet() {
        let found = |text: &str| text.parse::<Target>().unwrap().among(&all()).pop().map(|found| spell(&found.object));
        assert_eq!(found("shop").unwrap(), "shop");
        assert_eq!(found("scheduler/shop").unwrap(), "scheduler/shop");
        for text in ["shop-db", "shop-db-0", "pod/shop-db-0"] {
            assert_eq!(found(text).unwrap(), "shard/shop-db");
        }
        assert_eq!(found("cluster/shop-db"), None);
    }

    #[test]
    fn a_slip_is_answered_with_what_was_meant() {
        let hint = |text: &str| text.parse::<Target>().unwrap().missing(&all(), "here");
        assert!(hint("shopdb").ends_with("did you mean shard/shop-db?"));
        assert!(hint("cluster/shop-db").ends_with("did you mean shard/shop-db?"));
        assert!(hint("orders").ends_with("in here"));
    }
}
