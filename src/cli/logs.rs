//! `shardwright logs`. Unlike `kubectl logs`, it goes on with pods that come later.

use std::collections::BTreeMap;
use std::time::Duration;

use api::names::{POOLER, ROUTER};
use api::{Kind, Object, keys, text};
use futures::stream::FuturesUnordered;
use futures::{AsyncBufReadExt, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::LogParams;
use runtime::client::Client;

use super::Result;
use super::connection::Connection;
use super::output::{plain, print};
use super::target::{Found, Target};

const INTERVAL: Duration = Duration::from_secs(2);
/// Each is a connection through the API server to a kubelet.
const MOST_CONTAINERS: usize = 200;

#[derive(clap::Args)]
pub struct Options {
    /// A Cluster, a shard, a tablet or scheduler/NAME
    #[arg(value_name = "NAME")]
    target: Target,
    /// Only this part of the Cluster: a group, a pool or a job
    part: Option<String>,
    /// Go on until interrupted
    #[arg(short, long, default_value_t = true, action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    follow: bool,
    /// How many earlier lines to show of each container
    #[arg(long, default_value_t = 10)]
    tail: u32,
}

/// One run of a container.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ContainerRun {
    pod: String,
    container: String,
    id: String,
    /// What its lines begin with.
    prefix: String,
}

enum Progress {
    Reading,
    /// The stream has ended at this line's time. If the container still runs, the connection broke.
    Ended(Option<Timestamp>),
}

pub async fn run(options: &Options, connection: &Connection) -> Result {
    let (client, namespace) = connection.open().await?;
    let found = options.target.find(&client, &namespace).await?;
    let pods = Api::<Pod>::namespaced(client.kube(), &namespace);
    let (mut known, mut readers) = (BTreeMap::new(), FuturesUnordered::new());
    let (mut ticks, mut tail) = (tokio::time::interval(INTERVAL), Some(i64::from(options.tail)));
    loop {
        tokio::select! {
            Some(ended) = readers.next() => {
                let (source, last): (ContainerRun, _) = ended?;
                known.insert(source, Progress::Ended(last));
                continue;
            }
            _ = ticks.tick() => {}
        }
        let sources = match sources(&client, &found, options.part.as_deref()).await {
            Ok(sources) => sources,
            // An outage is when logs are wanted most.
            Err(_) if tail.is_none() => continue,
            Err(error) => return Err(error),
        };
        if sources.is_empty() && tail.is_some() {
            eprintln!("No pod of that has started yet.");
        }
        known.retain(|source, _| sources.contains_key(source));
        for (source, is_running) in sources {
            let since = match known.get(&source) {
                None => None,
                Some(Progress::Ended(last)) if is_running => *last,
                Some(_) => continue,
            };
            known.insert(source.clone(), Progress::Reading);
            readers.push(read(
                &pods,
                source,
                LogParams { follow: options.follow, tail_lines: tail, ..LogParams::default() },
                since,
            ));
        }
        if !options.follow {
            while readers.next().await.transpose()?.is_some() {}
            return Ok(());
        }
        // A container that starts from now on is shown from its first line.
        tail = None;
    }
}

/// The containers that have started, and whether each still runs.
async fn sources(
    client: &Client,
    Found { object, tablet }: &Found,
    part: Option<&str>,
) -> Result<BTreeMap<ContainerRun, bool>> {
    let own = match (tablet, object.kind) {
        (Some(tablet), _) => format!("{}={tablet}", keys::TABLET),
        (None, Kind::Cluster) => format!("{}={}", keys::CLUSTER, object.name()),
        (None, _) => keys::MANAGED.into(),
    };
    let mut pods = client.list(object.namespace(), Kind::Pod, &own).await?;
    pods.retain(|pod| object.kind == Kind::Cluster || pod.owner() == Some(object.key()));
    if let Some(part) = part {
        let mut parts: Vec<String> = planner::observe::components(object).into_iter().map(|part| part.name).collect();
        if object.kind == Kind::Cluster && pods.iter().any(|pod| pod.label(keys::POOLER).is_some()) {
            parts.push(POOLER.into());
        }
        parts.extend(pods.iter().any(|pod| pod.label(keys::ROUTER).is_some()).then(|| ROUTER.into()));
        if !parts.iter().any(|other| other == part) {
            return Err(format!("{} has no part {part}; choose from {}", object.key(), parts.join(", ")).into());
        }
        pods.retain(|pod| {
            pod.label(keys::COMPONENT) == Some(part)
                || (part == POOLER && pod.label(keys::POOLER).is_some())
                || (part == ROUTER && pod.label(keys::ROUTER).is_some())
        });
    }
    let sources: BTreeMap<ContainerRun, bool> = pods.iter().flat_map(containers).collect();
    if sources.len() > MOST_CONTAINERS {
        return Err(format!(
            "that is {} containers; name a part or a shard, for at most {MOST_CONTAINERS}",
            sources.len()
        )
        .into());
    }
    Ok(sources)
}

fn containers(pod: &Object) -> impl Iterator<Item = (ContainerRun, bool)> {
    let all = pod.list("/status/containerStatuses");
    all.iter().filter_map(move |status| {
        let container = text(&status["name"]);
        let prefix = if all.len() == 1 { pod.name().into() } else { format!("{}/{container}", pod.name()) };
        let id = status["containerID"].as_str()?.into();
        Some((
            ContainerRun { pod: pod.name().into(), container: container.into(), id, prefix },
            status["state"]["running"].is_object(),
        ))
    })
}

/// Prints the lines after `since`, and returns the time of the last. It fails only if nobody reads them.
async fn read(
    pods: &Api<Pod>,
    source: ContainerRun,
    parameters: LogParams,
    since: Option<Timestamp>,
) -> Result<(ContainerRun, Option<Timestamp>)> {
    let parameters =
        LogParams { container: Some(source.container.clone()), timestamps: true, since_time: since, ..parameters };
    let mut last = since;
    let mut stream = match pods.log_stream(&source.pod, &parameters).await {
        Ok(stream) => stream,
        Err(kube::Error::Api(status)) if status.code == 403 => return Err(status.message.into()),
        Err(error) => {
            eprintln!("{}: {}", source.prefix, plain(&error.to_string()));
            return Ok((source, last));
        }
    };
    let mut bytes = Vec::new();
    while stream.read_until(b'\n', &mut bytes).await.is_ok_and(|count| count > 0) {
        let line = String::from_utf8_lossy(&bytes).into_owned();
        let (time, text) = line.split_once(' ').unwrap_or(("", &line));
        let time = time.parse::<Timestamp>().ok();
        // The server counts `since` in whole seconds.
        if since.is_none() || time > since {
            print(&format!("[{}] {}\n", source.prefix, plain(text.trim_end())))?;
        }
        last = last.max(time);
        bytes.clear();
    }
    Ok((source, last))
}
