//! `shardwright connect`. The client runs in the tablet's pod, so nothing has to be installed or forwarded.

use std::io::{IsTerminal, stdin, stdout};
use std::process::ExitCode;

use api::engine::built_in;
use api::names::{self, ENGINE_CONTAINER, MASTER};
use api::{Kind, Object, keys};
use planner::observe::{self, ConfigMap, Shard, View};
use planner::render::shard::MAP_KEY;
use protocol::pod_layout::RUN_DIRECTORY;
use protocol::router::Protocol;
use protocol::shard_map::ShardMap;
use protocol::{Capability, Lag};
use runtime::client::Client;

use super::connection::Connection;
use super::target::{Found, Target};
use super::{Result, act};

const LISTED: usize = 16;

#[derive(clap::Args)]
pub struct Options {
    /// A Cluster, a shard or a tablet
    #[arg(value_name = "NAME")]
    target: Target,
    /// The Cluster's tablet group, or master [default: its only group]
    group: Option<String>,
    /// Choose the shard that has this key
    #[arg(long, allow_negative_numbers = true)]
    key: Option<String>,
    /// Connect to a follower that is in sync, which only reads
    #[arg(long, visible_alias = "follower")]
    replica: bool,
    /// One of the group's users [default: the application's account]
    #[arg(short, long, short_alias = 'U')]
    user: Option<String>,
    /// Log in as the superuser
    #[arg(long, conflicts_with = "user")]
    admin: bool,
    /// Go through the shard's pooler, so that the session outlasts a switchover
    #[arg(long, conflicts_with_all = ["replica", "admin"])]
    pooler: bool,
    /// Go through the group's router [default: if the group has several shards, and none is chosen]
    #[arg(long, conflicts_with_all = ["replica", "key", "pooler"])]
    router: bool,
    /// For the client, such as: -- -c 'SELECT 1'
    #[arg(last = true)]
    arguments: Vec<String>,
}

/// Returns the client's exit code.
pub async fn run(options: &Options, connection: &Connection) -> Result<ExitCode> {
    let (client, namespace) = connection.open().await?;
    let Found { object, tablet } = options.target.find(&client, &namespace).await?;
    let (shard, uses_router) = match object.kind {
        Kind::Cluster => choose_shard(&client, &object, options).await?,
        Kind::Shard if options.router => return Err("--router leads to a whole group; name the Cluster".into()),
        Kind::Shard if options.group.is_none() && options.key.is_none() => (object, false),
        Kind::Shard => return Err("a group and --key choose among a Cluster's shards; name the Cluster".into()),
        _ => return Err("a Scheduler has no data; name a Cluster, a shard or a tablet".into()),
    };
    act::running(&shard)?;
    if options.pooler && !Shard::of(&shard).has_pooler {
        return Err(format!("--pooler: {} has none; add pooler to its spec, or leave the flag out", shard.key()).into());
    }
    if options.pooler && tablet.is_some() {
        return Err(format!("--pooler goes to whichever tablet leads; name the shard, {}", shard.name()).into());
    }
    let tablet = tablet.map_or_else(|| choose_tablet(&Shard::of(&shard), options.replica), Ok)?;
    let router = shard.text("/spec/routedBy/name").filter(|_| uses_router).map(String::from);
    let needed = match built_in(shard.text("/spec/engine").unwrap_or_default()).protocol {
        Protocol::Valkey if router.is_some() => Capability::ValkeyRouter,
        _ if router.is_some() || options.pooler => Capability::Pooler,
        _ => Capability::Client,
    };
    check_agent(&client, &shard, &tablet, needed).await?;
    let proxy = router.or_else(|| options.pooler.then(|| names::pooler(shard.name())));

    let mut kubectl = connection.kubectl(&namespace);
    kubectl.args(["exec", "--stdin", "--container", ENGINE_CONTAINER, &tablet]);
    if stdin().is_terminal() && stdout().is_terminal() {
        kubectl.arg("--tty");
        eprintln!("Connecting to {}", proxy.as_ref().unwrap_or(&tablet));
    }
    kubectl.args(["--", &format!("{RUN_DIRECTORY}/shardwright"), "client"]);
    kubectl.args(options.user.iter().map(|user| format!("--user={user}"))).args(options.admin.then_some("--admin"));
    kubectl.args(proxy.map(|proxy| format!("--pooler={}", names::host(&proxy, &namespace))));
    let status = kubectl.arg("--").args(&options.arguments).status();
    let status = status.map_err(|error| format!("cannot run kubectl: {error}"))?;
    Ok(status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// With the shard comes whether its client is to go through the router.
async fn choose_shard(client: &Client, cluster: &Object, options: &Options) -> Result<(Object, bool)> {
    let (namespace, name) = (cluster.namespace(), cluster.name());
    let mut shards = client.list(namespace, Kind::Shard, "").await?;
    shards.retain(|shard| shard.owner() == Some(cluster.key()) && shard.annotation(keys::PARENT).is_none());
    let mut groups: Vec<&str> = shards.iter().filter_map(|shard| shard.label(keys::COMPONENT)).collect();
    groups.sort_by_key(|group| (*group == MASTER, *group));
    groups.dedup();
    let group = match (options.group.as_deref(), &groups[..]) {
        (_, []) => {
            return Err(format!("{} has no shards yet; see kubectl shardwright status {name}", cluster.key()).into());
        }
        (Some(group), _) if groups.contains(&group) => group.to_owned(),
        (None, [only] | [only, MASTER]) => only.to_string(),
        _ => return Err(format!("name one of its groups after {name}: {}", groups.join(", ")).into()),
    };
    shards.retain(|shard| shard.label(keys::COMPONENT) == Some(&group));

    let is_for_one_shard = options.key.is_some() || options.replica || options.pooler;
    if options.router || (shards.len() > 1 && !is_for_one_shard) {
        // The application's password for the group is that of its first shard.
        let routed = shards.iter().filter(|shard| !shard.at("/spec/routedBy").is_null());
        match routed.min_by_key(|shard| Shard::of(shard).key_range()) {
            Some(first) => return Ok((first.clone(), true)),
            None if options.router => return Err(format!("--router: {group} has none; add router to the group").into()),
            None => {}
        }
    }
    if let (Some(key), [first, _, ..]) = (&options.key, &shards[..]) {
        let stored = client.get(namespace, &Kind::ConfigMap.key(names::shard_map(name, &group))).await?;
        let map: Option<ShardMap> = stored.and_then(|stored| ConfigMap::of(&stored).decode(MAP_KEY).ok()?);
        let id = built_in(first.text("/spec/engine").unwrap_or_default()).key_function.id(key.as_bytes());
        let entry = map.as_ref().and_then(|map| map.locate(&id).into_iter().find(|entry| entry.serving));
        let entry = entry.ok_or_else(|| format!("no shard of {group} serves that key yet"))?;
        shards.retain(|shard| shard.name() == entry.shard);
    }
    if let [only] = &shards[..] {
        return Ok((only.clone(), false));
    }
    let names: Vec<&str> = shards.iter().map(Object::name).take(LISTED).collect();
    Err(format!("{group} has {} shards; give --key, or name one: {}", shards.len(), names.join(", ")).into())
}

fn choose_tablet(shard: &Shard, wants_follower: bool) -> Result<String> {
    let (name, mut tablets) = (shard.name(), shard.status.tablets.iter());
    let (tablet, lack) = if observe::expects_no_leader(shard) {
        (tablets.next().map(|tablet| tablet.name.clone()), "no tablets yet")
    } else if wants_follower {
        let follower = tablets.find(|tablet| tablet.ready && tablet.lag == Some(Lag::InSync));
        (follower.map(|tablet| tablet.name.clone()), "no follower that is in sync")
    } else {
        (shard.status.leader.clone(), "no leader now")
    };
    Ok(tablet.ok_or_else(|| format!("{name} has {lack}; name a tablet, or see kubectl shardwright status {name}"))?)
}

pub async fn check_agent(client: &Client, shard: &Object, tablet: &str, needed: Capability) -> Result {
    let reports = client.get(shard.namespace(), &Kind::ConfigMap.key(names::reports(shard.name()))).await?;
    let report = reports.and_then(|reports| observe::reports(&reports).remove(tablet));
    if report.is_some_and(|report| !report.status.capabilities.contains(&needed)) {
        let owner = shard.owner().unwrap_or_else(|| shard.key());
        return Err(format!(
            "{tablet} has an agent that is too old for this; run kubectl shardwright restart {}",
            owner.name
        )
        .into());
    }
    Ok(())
}
