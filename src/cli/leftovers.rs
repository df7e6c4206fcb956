//! What deleted Clusters, Shards and Schedulers have left behind, on purpose, so that applying them again finds it.

use std::collections::{BTreeMap, BTreeSet};

use api::quantity::amount;
use api::{Key, Kind, Object, keys};
use protocol::bytes;
use runtime::client::Client;
use serde::Serialize;

use super::Result;

#[derive(Serialize)]
pub struct Leftover {
    pub namespace: String,
    pub kind: &'static str,
    pub name: String,
    pub volumes: Vec<String>,
    /// The size of all of those.
    pub bytes: u64,
}

/// The Cluster that an object was made for, or else the Shard or Scheduler that stands alone.
pub fn maker(object: &Object) -> Option<Key> {
    object.label(keys::CLUSTER).map(|cluster| Kind::Cluster.key(cluster)).or_else(|| object.owner())
}

/// `existing` has every Cluster, Shard and Scheduler. Secrets are not listed, since whoever may only view cannot.
pub async fn find(client: &Client, namespace: &str, existing: &[Object]) -> Result<Vec<Leftover>> {
    // A shard's record lasts only as long as its volumes should.
    let records = format!("{},!{}", keys::MANAGED, keys::SHARD);
    let lists = [(Kind::PersistentVolumeClaim, keys::MANAGED), (Kind::ConfigMap, &records)];
    let lists = lists.map(async |(kind, labels)| match client.list(namespace, kind, labels).await {
        Err(error) if error.code() == Some(403) => Ok(Vec::new()),
        list => list,
    });
    let objects = futures::future::try_join_all(lists).await?.concat();
    let existing: BTreeSet<(&str, Key)> = existing.iter().map(|object| (object.namespace(), object.key())).collect();

    let mut by_maker = BTreeMap::<(&str, Key), Vec<&Object>>::new();
    for object in objects.iter().filter(|object| !object.terminating()) {
        if let Some(maker) = maker(object).map(|key| (object.namespace(), key)).filter(|it| !existing.contains(it)) {
            by_maker.entry(maker).or_default().extend(Some(object).filter(|it| it.kind == Kind::PersistentVolumeClaim));
        }
    }
    let leftover = |((namespace, key), claims): ((&str, Key), Vec<&Object>)| Leftover {
        namespace: namespace.into(),
        kind: key.kind.name(),
        name: key.name,
        volumes: claims.iter().map(|claim| claim.name().into()).collect(),
        bytes: claims.into_iter().map(size).sum(),
    };
    Ok(by_maker.into_iter().map(leftover).collect())
}

pub fn size(claim: &Object) -> u64 {
    claim.text("/spec/resources/requests/storage").and_then(amount).unwrap_or_default() as u64
}

impl Leftover {
    pub fn describe(&self) -> String {
        let Self { namespace, kind, name, volumes, .. } = self;
        let volumes = match volumes.len() {
            0 => String::new(),
            count => format!("{count} volumes of {} in all, and ", bytes(self.bytes)),
        };
        format!(
            "{kind} {namespace}/{name} was deleted, and has left {volumes}its Secrets and records. Applying its manifest \
             takes them back; to delete them: kubectl shardwright destroy {}/{name} -n {namespace}",
            kind.to_lowercase()
        )
    }
}
