//! `shardwright locate`.

use api::cluster::Group;
use api::engine::built_in;
use api::{Kind, names};
use planner::observe::{ConfigMap, View};
use planner::render::shard::MAP_KEY;
use protocol::shard_map::ShardMap;
use serde_json::json;

use super::Result;
use super::connection::Connection;
use super::output::{Format, table};

#[derive(clap::Args)]
pub struct Options {
    /// The Cluster
    cluster: String,
    /// One of its tablet groups
    group: String,
    /// The key, as text
    #[arg(allow_negative_numbers = true)]
    key: String,
    /// Print data instead
    #[arg(short, long)]
    output: Option<Format>,
}

/// Returns what to print.
pub async fn run(options: &Options, connection: &Connection) -> Result<String> {
    let (engine, map) = read_group(options, connection).await?;
    let id = built_in(&engine).key_function.id(options.key.as_bytes());
    let shards = map.locate(&id);
    if let Some(format) = options.output {
        return format.render(&json!({"id": id, "shards": shards}));
    }
    let mut rows = vec![["SHARD", "RANGE", "SERVING", "LEADER", "SECRET"].map(String::from)];
    for entry in shards {
        rows.push([
            entry.shard.clone(),
            entry.key_range.to_string(),
            entry.serving.to_string(),
            format!("{}:{}", entry.leader, entry.port),
            entry.credentials.clone(),
        ]);
    }
    Ok(format!("The key's id is {}\n\n{}", id.as_str(), table(&rows, false)))
}

/// The group's engine, and the map that its clients see.
async fn read_group(options: &Options, connection: &Connection) -> Result<(String, ShardMap)> {
    let (client, namespace) = connection.open().await?;
    let key = Kind::Cluster.key(&options.cluster);
    let cluster = client.get(&namespace, &key).await?;
    let cluster = cluster.ok_or_else(|| format!("there is no {key} in namespace {namespace}"))?;
    let groups: Vec<Group> = cluster.parse("/spec/tablets").unwrap_or_default();
    let Some(group) = groups.iter().find(|group| group.name == options.group) else {
        let names: Vec<&str> = groups.iter().map(|group| group.name.as_str()).collect();
        let others = if names.is_empty() { "none".into() } else { names.join(", ") };
        return Err(format!("{key} has no tablet group {}; it has {others}", options.group).into());
    };

    let name = names::shard_map(&options.cluster, &group.name);
    let stored = client.get(&namespace, &Kind::ConfigMap.key(&name)).await?;
    let map = stored.and_then(|stored| ConfigMap::of(&stored).decode(MAP_KEY).ok()?);
    let map = map.ok_or_else(|| {
        let status = format!("kubectl shardwright status {} -n {namespace}", options.cluster);
        format!("ConfigMap {name} holds no shard map yet; {status} says what the group waits for")
    })?;
    Ok((group.tablets.engine.clone(), map))
}
