//! `shardwright backups`, which reads the store itself.

use std::path::PathBuf;

use api::backup::BackupPolicy;
use api::{Kind, Object, Path, keys};
use backup::history::{self, History, StoredBackup, Window};
use backup::store::{Access, Store, catalog};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use protocol::{KeyRange, Location, Time, bytes};
use runtime::client::Client;
use serde::Serialize;
use serde_json::json;

use super::Result;
use super::connection::Connection;
use super::output::{Format, plain, table};
use super::target::Target;

const SHARDS_AT_ONCE: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    /// A Cluster, or shard/NAME
    #[arg(value_name = "CLUSTER", required_unless_present = "url")]
    target: Option<Target>,
    #[command(flatten)]
    store: StoreFlags,
    /// Print data instead
    #[arg(short, long)]
    output: Option<Format>,
}

#[derive(clap::Args)]
pub struct StoreFlags {
    /// Read this store, with no need of Kubernetes; credentials come from the SDK's variables, such as AWS_ACCESS_KEY_ID
    #[arg(long)]
    url: Option<String>,
    /// The store's server, if not the cloud's own or the one in the spec
    #[arg(long)]
    endpoint: Option<String>,
    /// S3's region
    #[arg(long, requires = "url")]
    region: Option<String>,
    /// A PEM file with the server's authority
    #[arg(long, requires = "url")]
    ca_file: Option<PathBuf>,
}

pub fn read_file(file: &std::path::Path) -> Result<String> {
    Ok(std::fs::read_to_string(file).map_err(|error| format!("cannot read {}: {error}", file.display()))?)
}

impl StoreFlags {
    pub fn open(&self, identities: Option<String>) -> Result<(Location, Store)> {
        let (url, endpoint, region) =
            (self.url.clone().unwrap_or_default(), self.endpoint.clone(), self.region.clone());
        let location = Location { url, endpoint, region, ..Location::default() };
        api::backup::validate_location(&location, &Path::root("flags"))
            .map_err(|invalid| invalid.to_string().replacen("flags.", "--", 1))?;
        let authority = self.ca_file.as_deref().map(read_file).transpose()?;
        let store = Store::open(&location, &Access { authority, identities, ..Access::default() })?;
        Ok((location, store))
    }
}

/// A shard's directory in a store.
struct Place {
    store: Store,
    namespace: String,
    shard: String,
    is_retired: bool,
}

#[derive(Serialize)]
struct ShardReport {
    namespace: String,
    shard: String,
    /// Whether other shards have taken its keys over, as in a split.
    retired: bool,
    branches: Vec<BranchReport>,
}

#[derive(Serialize)]
struct BranchReport {
    name: String,
    /// Whether recovery would take it. Where several are, it stalls and asks.
    latest: bool,
    backups: Vec<BackupReport>,
    /// Without a log, only the moments of backups can be restored.
    windows: Vec<WindowReport>,
    damaged: Vec<String>,
    /// What can be restored, in words.
    #[serde(skip)]
    restores: Vec<String>,
    /// Set if the latest branch is of another major version: the image that a clone of this one needs.
    #[serde(rename = "needsImage", skip_serializing_if = "Option::is_none")]
    needs_image: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BackupReport {
    name: String,
    finished_at: Timestamp,
    size: u64,
    stored_size: u64,
    encrypted: bool,
    state: &'static str,
    /// The backup that an incremental one builds on.
    #[serde(skip_serializing_if = "Option::is_none")]
    base: Option<String>,
}

#[derive(Serialize)]
struct WindowReport {
    from: Timestamp,
    /// The last moment for which the store is sure to have every write.
    until: Timestamp,
}

/// Returns what to print.
pub async fn run(options: &Options, connection: &Connection) -> Result<String> {
    let places = match (&options.store.url, &options.target) {
        (None, Some(target)) => from_spec(target, options, connection).await?,
        _ => from_store(options, connection).await?,
    };
    let reports = stream::iter(places).map(read).buffered(SHARDS_AT_ONCE);
    let reports: Vec<ShardReport> = reports.try_collect().await?;
    match options.output {
        Some(format) => format.render(&json!({"items": reports})),
        None if reports.is_empty() => Ok("The store has no backups of that.\n".into()),
        None => Ok(reports.iter().map(describe).collect::<Vec<_>>().join("\n")),
    }
}

async fn from_spec(target: &Target, options: &Options, connection: &Connection) -> Result<Vec<Place>> {
    let (client, namespace) = connection.open().await?;
    let found = target.find(&client, &namespace).await;
    let object =
        found.map_err(|error| format!("{error}; to read a store without it, give --url").replace("?;", ";"))?.object;
    let key = &object.key();
    let policy: BackupPolicy = object.parse("/spec/backup").ok_or(format!(
        "{key} is not backed up; set spec.backup, or to read a store such as that of restoreFrom, give --url"
    ))?;
    let store = open_store(&client, &namespace, policy, options.store.endpoint.clone()).await?;

    let is_meant = |shard: &Object| shard.key() == *key || shard.owner().as_ref() == Some(key);
    let shards = client.list(&namespace, Kind::Shard, "").await?.into_iter();
    let shards: Vec<Object> = shards.filter(|shard| is_meant(shard) && !shard.at("/spec/backup").is_null()).collect();
    let is_live = |name: &str| shards.iter().any(|shard| shard.name() == name);
    let mut retired = store.below(&namespace).children().await?.0;
    retired.retain(|name| !is_live(name) && shards.iter().any(|shard| had_keys_of(name, shard)));
    let names = retired.into_iter().chain(shards.iter().map(|shard| shard.name().to_owned()));
    let place = |shard: String| Place {
        store: store.clone(),
        namespace: namespace.clone(),
        is_retired: !is_live(&shard),
        shard,
    };
    Ok(names.map(place).collect())
}

/// Whether `name` is that of a shard in the same group whose range overlaps.
fn had_keys_of(name: &str, shard: &Object) -> bool {
    let group = shard.label(keys::CLUSTER).zip(shard.label(keys::COMPONENT));
    let range = group.and_then(|(cluster, group)| api::names::range_of(name, cluster, group));
    range.is_some_and(|range| range.overlaps(&shard.parse::<KeyRange>("/spec/keyRange").unwrap_or_default()))
}

/// `endpoint` takes the place of the policy's. Nothing can be decrypted, so this takes no right to read the key.
pub async fn open_store(
    client: &Client,
    namespace: &str,
    policy: BackupPolicy,
    endpoint: Option<String>,
) -> Result<Store> {
    let endpoint = endpoint.or(policy.location.endpoint.clone());
    let location = Location { endpoint, encryption_secret: None, ..policy.location };
    Ok(Store::open(&location, &Access::read(client, namespace, &location).await??)?)
}

async fn from_store(options: &Options, connection: &Connection) -> Result<Vec<Place>> {
    let (_, store) = options.store.open(None)?;
    let is_meant = |shard: &String| match &options.target {
        Some(Target { key, .. }) if key.kind == Kind::Cluster => shard.starts_with(&format!("{}-", key.name)),
        Some(Target { key, .. }) => *shard == key.name,
        None => true,
    };
    let mut places = Vec::new();
    for namespace in store.children().await?.0 {
        if connection.given_namespace().is_none_or(|given| given == namespace) {
            // A name with a dot is that of a Cluster's Secrets.
            let shards = store.below(&namespace).children().await?.0.into_iter().filter(|name| !name.contains('.'));
            let place = |shard| Place { store: store.clone(), namespace: namespace.clone(), shard, is_retired: false };
            places.extend(shards.filter(is_meant).map(place));
        }
    }
    Ok(places)
}

async fn read(Place { store, namespace, shard, is_retired }: Place) -> Result<ShardReport> {
    let all = catalog::histories(&store.below(&namespace).below(&shard)).await?;
    let heads = history::heads(&all);
    let branches = all.iter().filter(|it| !it.backups.is_empty() || !it.unreadable.is_empty()).map(|history| {
        let windows = history.windows().into_iter();
        BranchReport {
            name: history.branch.name.clone(),
            latest: heads.iter().any(|head| head.branch.name == history.branch.name),
            backups: history.backups.iter().map(|backup| backup_report(history, backup)).collect(),
            windows: windows.map(|Window { from, until, .. }| WindowReport { from, until: until.max(from) }).collect(),
            damaged: history.unreadable.clone(),
            restores: history.describe_windows(),
            needs_image: heads.last().and_then(|latest| needed_image(history, latest)),
        }
    });
    Ok(ShardReport { branches: branches.collect(), namespace, shard, retired: is_retired })
}

/// PostgreSQL cannot restore the backups of another major version. The first release did not note versions.
fn needed_image(history: &History, latest: &History) -> Option<String> {
    let major = |history: &History| Some(history.backups.last()?.manifest.version?[0]);
    let is_before_upgrade = match (major(history), major(latest)) {
        (Some(major), Some(latest)) => major != latest,
        _ => latest.branch.starts_over && latest.branch.supersedes.contains(&history.branch.name),
    };
    let image = history.backups.last()?.manifest.image.clone();
    (is_before_upgrade && history.has_log()).then(|| image.unwrap_or_else(|| "the image of that time".into()))
}

fn backup_report(history: &History, backup: &StoredBackup) -> BackupReport {
    let state = match history.window(backup) {
        _ if backup.has_failed() => "FailedVerification",
        None if history.chain(backup).is_none_or(|chain| chain.into_iter().any(StoredBackup::has_failed)) => {
            "LacksBase"
        }
        None => "LacksLog",
        Some(_) if backup.is_verified() => "Verified",
        Some(_) => "Stored",
    };
    let manifest = &backup.manifest;
    BackupReport {
        name: manifest.name.clone(),
        finished_at: manifest.finished_at,
        size: manifest.size(),
        stored_size: manifest.stream.stored_size,
        encrypted: manifest.stream.recipient.is_some(),
        state,
        base: manifest.base.clone(),
    }
}

fn describe(ShardReport { namespace, shard, retired, branches }: &ShardReport) -> String {
    if branches.is_empty() {
        return plain(&format!("{namespace}/{shard} has no backups yet.")) + "\n";
    }
    let sections = branches.iter().map(|branch| {
        let standing = match (branch.latest, retired) {
            (true, false) => "latest",
            (true, true) => "its keys have moved to other shards",
            (false, _) => "replaced",
        };
        let mut rows = vec![["BACKUP", "FINISHED", "SIZE", "STORED", "STATE", "TYPE"].map(String::from)];
        rows.extend(branch.backups.iter().map(|it| {
            let (finished, kind) =
                (Time(it.finished_at).rounded_up(), if it.base.is_some() { "Incremental" } else { "Full" });
            [it.name.clone(), finished, bytes(it.size), bytes(it.stored_size), it.state.into(), kind.into()]
        }));
        rows.extend(branch.damaged.iter().map(|name| [name, "-", "-", "-", "Damaged", "-"].map(String::from)));
        let subject = match &branch.needs_image {
            Some(image) => format!("Only a clone with {image} restores"),
            None => "Restores".into(),
        };
        let windows = branch.restores.iter().map(|moments| plain(&format!("{subject} {moments}")) + "\n");
        let title = plain(&format!("{namespace}/{shard}, branch {} ({standing})", branch.name));
        format!("{title}\n{}{}", table(&rows, false), windows.collect::<String>())
    });
    sections.collect::<Vec<_>>().join("\n")
}
