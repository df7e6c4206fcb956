//! `shardwright status`.

mod advice;
mod operator;
mod report;
mod text;

use std::error::Error;
use std::io::IsTerminal;
use std::time::Duration;

use api::{Kind, Object};
use runtime::client::Client;
use serde_json::json;

pub use self::report::Report;
use super::connection::Connection;
use super::output::{Format, print, wants_colour};
use super::target::{self, Target};
use super::{Result, leftovers};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// A Cluster, a shard, a tablet or a Scheduler [default: all of them]
    #[arg(value_name = "NAME")]
    target: Option<Target>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Print it again whenever it changes
    #[arg(short, long)]
    watch: bool,
    /// Print data instead
    #[arg(short, long)]
    output: Option<Format>,
}

pub async fn run(options: &Options, connection: &Connection) -> Result {
    let (client, namespace) = connection.open().await?;
    let namespace = if options.all_namespaces { "" } else { &namespace };
    let mut shown = look(&client, namespace, options).await?;
    print(&shown)?;
    if !options.watch {
        return Ok(());
    }
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        // An outage is when a watch is wanted most, so it goes on.
        let text = look(&client, namespace, options).await.unwrap_or_else(|error| format!("error: {error}\n"));
        if text == shown {
            continue;
        }
        match options.output {
            Some(_) if text.starts_with("error: ") => eprint!("{text}"),
            Some(Format::Json) => print(&text)?,
            None if std::io::stdout().is_terminal() => print(&format!("\x1b[2J\x1b[H{text}"))?,
            Some(Format::Yaml) | None => print(&format!("---\n{text}"))?,
        }
        shown = text;
    }
}

async fn look(client: &Client, namespace: &str, options: &Options) -> Result<String> {
    let resources = target::list(client, namespace).await?;
    let place = if namespace.is_empty() { "any namespace".into() } else { format!("namespace {namespace}") };
    let (wanted, left): (Vec<Object>, _) = match &options.target {
        Some(target) => match target.among(&resources) {
            found if found.is_empty() => return Err(why_missing(client, namespace, target, &resources, &place).await),
            found => (found.into_iter().map(|found| found.object).collect(), Vec::new()),
        },
        None => {
            let tops = resources.iter().filter(|object| object.owner().is_none()).cloned().collect();
            (tops, leftovers::find(client, namespace, &resources).await?)
        }
    };
    let all = [resources, client.list(namespace, Kind::Workload, "").await?].concat();
    let idle = operator::idle_leases(client, &all).await;
    let report = |top: &Object| match operator::lease_of(top).filter(|lease| idle.contains(lease)) {
        Some(lease) => Report::new(top, &all).stale(lease),
        None => Report::new(top, &all),
    };
    let reports: Vec<Report> = wanted.iter().map(report).collect();
    if let Some(format) = options.output {
        return format.render(&json!({"items": reports, "leftovers": left}));
    }
    let mut sections: Vec<String> = reports.iter().map(|report| text::render(report, wants_colour())).collect();
    if sections.is_empty() {
        sections.push(format!("No Clusters, Shards or Schedulers in {place}.\n"));
    }
    sections.extend(left.iter().map(|left| left.describe() + "\n"));
    Ok(sections.join("\n"))
}

async fn why_missing(client: &Client, namespace: &str, target: &Target, all: &[Object], place: &str) -> Box<dyn Error> {
    let left = leftovers::find(client, namespace, all).await.unwrap_or_default();
    match left.iter().find(|left| left.name == target.key.name) {
        Some(left) => format!("there is no {} in {place}. {}", target.key, left.describe()).into(),
        None => target.missing(all, place).into(),
    }
}
