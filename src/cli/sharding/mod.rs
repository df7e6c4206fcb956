//! `shardwright sharding`. Each shard's leader looks at its own data, and the answers are put together here.

mod copies;
mod report;

use std::path::{Path, PathBuf};

use api::cluster::{Group, MAX_SHARDS};
use api::names::{self, ENGINE_CONTAINER};
use api::{Kind, Object, Path as FieldPath, parse};
use futures::{StreamExt, TryStreamExt, stream};
use planner::observe::{ConfigMap, Shard, View};
use planner::render::shard::MAP_KEY;
use protocol::pod_layout::RUN_DIRECTORY;
use protocol::shard_map::ShardMap;
use protocol::split_preview::{Blocker, Proposal, SplitPreview};
use protocol::{Capability, KeyRange};
use runtime::client::Client;

use self::copies::Checksums;
use self::report::Report;
use super::connection::Connection;
use super::output::Format;
use super::target::Target;
use super::{Result, act, connect, manifests, validate};

/// Each leader reads all of its rows, and several may share a node.
const SHARDS_AT_ONCE: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    /// The Cluster
    cluster: Target,
    /// One of its tablet groups [default: its only one, or the only one with sharding]
    group: Option<String>,
    /// Ask about this many equal shards [default: the ranges in the Cluster's spec]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SHARDS)))]
    shards: Option<u32>,
    /// Ask about the sharding and the ranges in this manifest, or - for standard input
    #[arg(short = 'f', long = "filename", conflicts_with = "shards")]
    file: Option<PathBuf>,
    /// Print data instead
    #[arg(short, long)]
    output: Option<Format>,
}

/// Returns what to print.
pub async fn run(options: &Options, connection: &Connection) -> Result<String> {
    let (client, namespace) = connection.open().await?;
    let cluster = options.cluster.find_resource(&client, &namespace).await?;
    if cluster.kind != Kind::Cluster {
        return Err("only a Cluster's tablet groups are split; name the Cluster".into());
    }
    let groups = match &options.file {
        Some(file) => groups_in(file, cluster.name())?,
        None => cluster.parse("/spec/tablets").unwrap_or_default(),
    };
    let mut group = choose_group(groups, options.group.as_deref(), cluster.name())?;
    if let Some(shards) = options.shards {
        (group.shards, group.key_ranges) = (Some(shards), Vec::new());
    }
    let wanted = group.ranges();
    KeyRange::check_partition(&wanted).map_err(|fix| format!("keyRanges: {fix}"))?;

    let asker = Asker { client: &client, connection, cluster: &cluster, group: &group };
    let previews = asker.ask_all(&wanted).await?;
    let (checksums, shards) = (Checksums::of(&previews), previews.len());
    let mut differences = checksums.differences(&checksums, shards);
    if !differences.is_empty() {
        differences = Checksums::of(&asker.ask_all(&wanted).await?).differences(&checksums, shards);
    }
    let report = Report::new(&group.name, previews, (shards > 1 && !checksums.is_empty()).then_some(differences));
    options.output.map_or_else(|| Ok(report.text()), |format| format.render(&report))
}

fn groups_in(file: &Path, cluster: &str) -> Result<Vec<Group>> {
    let mut documents = manifests::read(file)?.into_iter().filter(validate::is_ours);
    let found = documents.find(|it| it["kind"] == Kind::Cluster.name() && it["metadata"]["name"] == cluster);
    let mut document = found.ok_or_else(|| format!("{}: it has no Cluster {cluster}", file.display()))?;
    let groups = validate::check_schema(&mut document)
        .and_then(|_| parse::<Option<Vec<Group>>>(&document["spec"]["tablets"], &FieldPath::spec().field("tablets")));
    Ok(groups.map_err(|error| format!("{}: {error}", file.display()))?.unwrap_or_default())
}

fn choose_group(mut groups: Vec<Group>, name: Option<&str>, cluster: &str) -> Result<Group> {
    let names = groups.iter().map(|group| group.name.as_str()).collect::<Vec<_>>().join(", ");
    match name {
        _ if groups.is_empty() => return Err(format!("{cluster} has no tablet group").into()),
        Some(name) => groups.retain(|group| group.name == name),
        None if groups.len() > 1 => groups.retain(|group| group.sharding.is_some()),
        None => {}
    }
    let [group] = groups.try_into().map_err(|_| format!("name one of its groups after {cluster}: {names}"))?;
    Ok(group)
}

struct Asker<'a> {
    client: &'a Client,
    connection: &'a Connection,
    cluster: &'a Object,
    group: &'a Group,
}

impl Asker<'_> {
    async fn get(&self, kind: Kind, name: &str) -> Result<Option<Object>> {
        Ok(self.client.get(self.cluster.namespace(), &kind.key(name)).await?)
    }

    fn shard_name(&self, range: &KeyRange) -> String {
        names::shard(self.cluster.name(), &self.group.name, range)
    }

    fn not_running(&self, what: &str) -> String {
        format!("{what} has no leader to ask; see kubectl shardwright status {}", self.cluster.name())
    }

    async fn serving_ranges(&self) -> Result<Vec<KeyRange>> {
        let stored = self.get(Kind::ConfigMap, &names::shard_map(self.cluster.name(), &self.group.name)).await?;
        let map: Option<ShardMap> = stored.and_then(|stored| ConfigMap::of(&stored).decode(MAP_KEY).ok()?);
        let entries = map.ok_or_else(|| self.not_running(&self.group.name))?.shards;
        Ok(entries.into_iter().filter(|entry| entry.serving).map(|entry| entry.key_range).collect())
    }

    async fn ask_all(&self, wanted: &[KeyRange]) -> Result<Vec<(String, SplitPreview)>> {
        let previews = stream::iter(self.serving_ranges().await?).map(|range| self.ask(range, wanted));
        previews.buffered(SHARDS_AT_ONCE).try_collect().await
    }

    /// What would become of one shard, by its name.
    async fn ask(&self, range: KeyRange, wanted: &[KeyRange]) -> Result<(String, SplitPreview)> {
        let (name, tablets) = (self.shard_name(&range), &self.group.tablets);
        let children = range.subdivision_in(wanted);
        let ranges = children.clone().unwrap_or_else(|| vec![range.clone()]);
        let proposal = Proposal::new(self.group.sharding.clone().unwrap_or_default(), range.clone(), ranges);
        let mut preview = self.ask_leader(&name, &proposal).await?;

        let mut holds = Vec::new();
        if self.group.sharding.is_none() {
            holds.push(
                "the group has no sharding, so it is not split; add that to a manifest, and give it with -f".into(),
            );
        }
        match children {
            Some(children) => {
                holds.extend(api::sharding::too_many_followers(tablets, children.len()));
                holds.extend(api::sharding::lack_of_room(tablets, preview.bytes));
                holds.extend(self.names_in_use(&name, &children).await?);
            }
            None if wanted.contains(&range) => {}
            None => holds.push(api::sharding::unreachable(&range)),
        }
        preview.blockers.splice(..0, holds.into_iter().map(Blocker::new));
        Ok((name, preview))
    }

    async fn names_in_use(&self, parent: &str, children: &[KeyRange]) -> Result<Vec<String>> {
        let mut holds = Vec::new();
        for child in children {
            let name = self.shard_name(child);
            let shard = self.get(Kind::Shard, &name).await?;
            let is_copying = shard.is_some_and(|shard| shard.annotation(api::keys::PARENT) == Some(parent));
            if !is_copying && self.get(Kind::ConfigMap, &names::record(Kind::Shard.name(), &name)).await?.is_some() {
                holds.push(api::sharding::name_in_use(&name, child));
            }
        }
        Ok(holds)
    }

    async fn ask_leader(&self, name: &str, proposal: &Proposal) -> Result<SplitPreview> {
        let shard = self.get(Kind::Shard, name).await?.ok_or_else(|| self.not_running(name))?;
        act::running(&shard)?;
        let leader = Shard::of(&shard).status.leader.ok_or_else(|| self.not_running(name))?;
        connect::check_agent(self.client, &shard, &leader, Capability::SplitPreview).await?;

        let mut kubectl = self.connection.kubectl(self.cluster.namespace());
        kubectl.args(["exec", "--container", ENGINE_CONTAINER, &leader, "--", &format!("{RUN_DIRECTORY}/shardwright")]);
        kubectl.args(["preview-split", &protocol::json(proposal).to_string()]);
        let output = tokio::process::Command::from(kubectl).kill_on_drop(true).output().await;
        let output = output.map_err(|error| format!("cannot run kubectl: {error}"))?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let first = said.lines().next().unwrap_or_default();
            return Err(format!("{leader}: {}", super::output::plain(first.trim_start_matches("error: "))).into());
        }
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}
