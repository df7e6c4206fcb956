//! `shardwright plan`: what a Rebalance would do, to a live cluster or to a layout in a file.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use api::rebalance::{NodeCounts, RebalanceSpec};
use api::{Kind, Object, Path, keys, parse};
use clap::ValueEnum;
use planner::plan::balance::{Layout, LayoutFile, Shift, plan_leaders, plan_replicas, survey};
use serde_json::{Value, json};

use super::connection::Connection;
use super::output::Format;
use super::{Result, manifests};

const BAR_WIDTH: u32 = 24;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Subject {
    /// The fewest switchovers that spread leaders as evenly as can be
    Leaders,
    /// The moves that even out tablets
    Replicas,
}

#[derive(clap::Args)]
pub struct Options {
    subject: Subject,
    /// Plan for this JSON or YAML layout, or - for standard input, instead of the live cluster
    #[arg(short = 'f', long = "filename", conflicts_with_all = ["cluster", "selector"])]
    file: Option<PathBuf>,
    /// Only this Cluster's shards [default: every Shard in the namespace]
    #[arg(long)]
    cluster: Option<String>,
    /// Only nodes with these labels, as key=value,...
    #[arg(short = 'l', long, value_delimiter = ',', value_parser = label)]
    selector: Vec<(String, String)>,

    /// Print data instead of a chart
    #[arg(short, long)]
    output: Option<Format>,
}

fn label(text: &str) -> std::result::Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write it as key=value")
}

/// Returns what to print.
pub async fn run(options: &Options, connection: &Connection) -> Result<String> {
    let before = match &options.file {
        Some(file) => read(file).map_err(|error| format!("{}: {error}", file.display()))?,
        None => observe(options, connection).await?,
    };
    let mut after = before.clone();
    let (noun, shifts) = match options.subject {
        Subject::Leaders => ("switchover", plan_leaders(&before)),
        Subject::Replicas => ("move", plan_replicas(&before)),
    };
    if options.subject == Subject::Leaders {
        after.switch(&shifts)
    } else {
        after.relocate(&shifts)
    }

    let name = |shift: &Shift| {
        [&before.shards[shift.shard].name, &before.nodes[shift.from].name, &before.nodes[shift.to].name]
    };
    let data = json!({format!("{noun}s"): shifts.iter().map(name).map(|[shard, from, to]| json!({"shard": shard, "from": from, "to": to})).collect::<Value>()});
    let mut text = match (options.output, shifts.len()) {
        (Some(format), _) => return format.render(&data),
        (None, 0) => "Nothing to do: this is as even as it can be.\n".to_owned(),
        (None, count) => format!("{count} {noun}{}:\n", if count == 1 { "" } else { "s" }),
    };
    let width = shifts.iter().map(|shift| name(shift)[0].chars().count()).max().unwrap_or(0);
    for [shard, from, to] in shifts.iter().map(name) {
        writeln!(text, "  {shard:width$}  {from} -> {to}")?;
    }
    Ok(text + &chart(options.subject, &before, &after))
}

fn read(file: &std::path::Path) -> Result<Layout> {
    let root = Path::root("layout");
    match &manifests::documents(file)?[..] {
        [document] => Ok(parse::<LayoutFile>(document, &root)?.resolve(&root)?),
        documents => Err(format!("expected one document with nodes and shards, and found {}", documents.len()).into()),
    }
}

async fn observe(options: &Options, connection: &Connection) -> Result<Layout> {
    let (client, namespace) = connection.open().await?;
    let spec = RebalanceSpec {
        cluster: options.cluster.clone(),
        move_replicas: options.subject == Subject::Replicas,
        node_selector: options.selector.iter().cloned().collect(),
        ..RebalanceSpec::default()
    };
    let (shards, nodes) = (client.list(&namespace, Kind::Shard, "").await?, client.list("", Kind::Node, "").await?);
    let pods = if spec.move_replicas { client.list(&namespace, Kind::Pod, keys::TABLET).await? } else { Vec::new() };
    let pods: BTreeMap<&str, &Object> = pods.iter().map(|pod| (pod.name(), pod)).collect();
    let found = survey(
        &spec,
        &shards.iter().collect::<Vec<_>>(),
        &nodes.iter().collect::<Vec<_>>(),
        |name| pods.get(name).copied(),
        jiff::Timestamp::now(),
    );
    if found.layout.shards.is_empty() {
        return Err(format!(
            "namespace {namespace} has no Shards{}",
            spec.cluster.map(|cluster| format!(" of Cluster {cluster}")).unwrap_or_default()
        )
        .into());
    }
    found.skipped.iter().for_each(|(shard, why)| eprintln!("skipping {shard}: {why}"));
    Ok(found.layout)
}

/// A pair of bars for each node. Voters are the lighter part of a bar.
fn chart(subject: Subject, before: &Layout, after: &Layout) -> String {
    let parts = |counts: &NodeCounts| {
        if subject == Subject::Leaders { (counts.leaders, 0) } else { (counts.replicas, counts.voters) }
    };
    let counts = [before.counts(), after.counts()];
    let most =
        counts.iter().flat_map(BTreeMap::values).map(parts).map(|(solid, light)| solid + light).max().unwrap_or(0);
    let scale = |count: u32| (count * BAR_WIDTH).div_ceil(most.max(BAR_WIDTH)) as usize;
    let bar = |counts: &NodeCounts| {
        let (solid, light) = parts(counts);
        format!("{:>4} {}{}", solid + light, "█".repeat(scale(solid)), "░".repeat(scale(solid + light) - scale(solid)))
    };
    let (names, bars) =
        (before.nodes.iter().map(|node| node.name.chars().count()).fold(4, usize::max), scale(most).max(3) + 5);
    let rows =
        before.nodes.iter().map(|node| [node.name.clone(), bar(&counts[0][&node.name]), bar(&counts[1][&node.name])]);
    let rows = [["NODE", "BEFORE", "AFTER"].map(String::from)].into_iter().chain(rows);
    rows.fold("\n".to_owned(), |text, [node, before, after]| {
        text + format!("{node:names$}  {before:bars$}  {after}").trim_end() + "\n"
    })
}
