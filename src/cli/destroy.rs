//! `shardwright destroy`, which deletes what deleting a resource keeps.

use std::collections::BTreeSet;
use std::time::Duration;

use api::backup::BackupPolicy;
use api::{Key, Kind, Object, entries, items, keys};
use backup::store::Store;
use futures::TryStreamExt;
use planner::plan::shard::OPERATOR_KEY;
use protocol::{self, bytes};
use runtime::client::Client;
use serde_json::Value;
use tokio::time::Instant;

use super::Result;
use super::act::REMINDER;
use super::backups::open_store;
use super::connection::Connection;
use super::leftovers::{self, maker};
use super::output::{confirms, plain, print};
use super::target::{self, Target};

const INTERVAL: Duration = Duration::from_millis(500);
/// These outlive their resource. Kubernetes deletes the rest with it.
const KEPT: [Kind; 3] = [Kind::PersistentVolumeClaim, Kind::Secret, Kind::ConfigMap];
const REQUESTS: [Kind; 4] = [Kind::Switchover, Kind::Rebalance, Kind::Backup, Kind::Restore];

#[derive(clap::Args)]
pub struct Options {
    /// A Cluster, or a Shard or Scheduler outside any; it may have been deleted already
    #[arg(value_name = "CLUSTER")]
    target: Target,
    /// Delete its backups from the store too
    #[arg(long)]
    backups: bool,
    /// The store's server, if this machine reaches it by another address than the spec's
    #[arg(long, requires = "backups")]
    endpoint: Option<String>,
    /// Only list what would be deleted
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for objects to go
    #[arg(long, default_value = "10m", value_parser = |text: &str| protocol::Duration::try_from(text.to_owned()))]
    timeout: protocol::Duration,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

struct Doomed<'a> {
    client: &'a Client,
    namespace: &'a str,
    key: Key,
    /// Unless it was deleted before.
    resource: Option<Object>,
    /// Its own spec, and those that its shards' records remember.
    specs: Vec<Value>,
}

pub async fn run(options: &Options, connection: &Connection) -> Result {
    let (client, namespace) = connection.open().await?;
    let doomed = Doomed::find(&client, &namespace, &options.target).await?;
    let objects = doomed.objects().await?;
    let requests = doomed.requests(&objects).await?;
    let directories = if options.backups { doomed.directories(&objects, options).await? } else { Vec::new() };
    print(&doomed.describe(&[&objects[..], &requests].concat(), &directories))?;
    if options.dry_run {
        return Ok(());
    }
    if !options.yes {
        confirm(&doomed.key.name)?;
    }

    for object in doomed.resource.iter().chain(&requests) {
        doomed.delete(object).await?;
    }
    // A Shard would make its claims again, and an agent writes to the store until it ends.
    doomed
        .wait_until_gone(&[Kind::Shard, Kind::Scheduler, Kind::StatefulSet, Kind::Job, Kind::Pod], options.timeout.0)
        .await?;
    for directory in &directories {
        directory.remove_where(|_| true).await?;
    }
    for object in &doomed.objects().await? {
        doomed.delete(object).await?;
    }
    doomed.wait_until_gone(&KEPT, options.timeout.0).await?;
    print(&format!("{} is destroyed\n", doomed.key))
}

fn confirm(name: &str) -> Result {
    eprint!("This cannot be undone. ");
    if confirms(name)? { Ok(()) } else { Err("nothing was deleted; in a script, give --yes".into()) }
}

impl<'a> Doomed<'a> {
    async fn find(client: &'a Client, namespace: &'a str, target: &Target) -> Result<Self> {
        let all = target::list(client, namespace).await?;
        let (key, resource) = match target.among(&all).pop().map(|found| (found.object, found.tablet)) {
            Some((object, None)) if object.owner().is_none() => (object.key(), Some(object)),
            Some((object, _)) => {
                let whole = maker(&object).unwrap_or_else(|| object.key());
                return Err(format!("{} is a part of {whole}; only the whole can be destroyed", target.key.name).into());
            }
            None => {
                let left = leftovers::find(client, namespace, &all).await?;
                let mut keys = left.iter().filter_map(|left| Some(Kind::named(left.kind)?.key(&left.name)));
                let key = keys.find(|key| target.may_name(key));
                (key.ok_or_else(|| target.missing(&all, &format!("namespace {namespace}")))?, None)
            }
        };
        let specs = Vec::from_iter(resource.as_ref().map(|resource| resource.at("/spec").clone()));
        let mut doomed = Self { client, namespace, key, resource, specs };
        let records = doomed.list(&[Kind::ConfigMap]).await?;
        doomed.specs.extend(records.iter().filter_map(remembered_spec));
        Ok(doomed)
    }

    async fn list(&self, kinds: &[Kind]) -> Result<Vec<Object>> {
        let lists = kinds.iter().map(|kind| self.client.list(self.namespace, *kind, keys::MANAGED));
        let mut objects = futures::future::try_join_all(lists).await?.concat();
        let mut users = BTreeSet::new();
        self.specs.iter().for_each(|spec| find_secret_names(spec, &mut users));
        // 0.1.0 put its labels on a user's Secret that had the name of one of ours.
        objects.retain(|it| {
            maker(it).as_ref() == Some(&self.key) && !(it.kind == Kind::Secret && users.contains(it.name()))
        });
        Ok(objects)
    }

    async fn objects(&self) -> Result<Vec<Object>> {
        self.list(&KEPT).await
    }

    async fn requests(&self, objects: &[Object]) -> Result<Vec<Object>> {
        let shards = shards_of(objects);
        let is_about_it = |request: &Object| {
            request.text("/spec/cluster").is_some_and(|name| Kind::Cluster.key(name) == self.key)
                || request.text("/spec/shard").is_some_and(|name| shards.contains(name))
        };
        let lists = REQUESTS.map(async |kind| match self.client.list(self.namespace, kind, "").await {
            Err(error) if kind.is_optional() && error.code() == Some(404) => Ok(Vec::new()),
            list => list,
        });
        Ok(futures::future::try_join_all(lists).await?.concat().into_iter().filter(is_about_it).collect())
    }

    fn policy(&self) -> Option<BackupPolicy> {
        self.specs.iter().find_map(|spec| serde_json::from_value(spec["backup"].clone()).ok())
    }

    /// Those in the store that have anything. A shard that was split has its own, and has left its record.
    async fn directories(&self, objects: &[Object], options: &Options) -> Result<Vec<Store>> {
        let policy = self.policy().ok_or("--backups: no spec.backup names a store; leave the flag out")?;
        let store =
            open_store(self.client, self.namespace, policy, options.endpoint.clone()).await?.below(self.namespace);
        let secrets = (self.key.kind == Kind::Cluster).then(|| format!("{}.cluster", self.key.name));
        let mut directories = Vec::new();
        for name in shards_of(objects).into_iter().chain(secrets.as_deref()) {
            let directory = store.below(name);
            if std::pin::pin!(directory.list()).try_next().await?.is_some() {
                directories.push(directory);
            }
        }
        Ok(directories)
    }

    fn describe(&self, objects: &[Object], directories: &[Store]) -> String {
        let mut lines = vec![format!("In namespace {}, this deletes for good:", self.namespace)];
        lines.extend(self.resource.iter().map(|_| format!("  {}, with its pods and Services", self.key)));
        lines.extend(objects.iter().map(|object| match object.kind {
            Kind::PersistentVolumeClaim => {
                format!("  {} ({}), WITH ITS DATA", object.key(), bytes(leftovers::size(object)))
            }
            _ => format!("  {}", object.key()),
        }));
        lines.extend(directories.iter().map(|directory| format!("  every backup in {}", directory.url(""))));
        if let Some(policy) = self.policy().filter(|_| directories.is_empty()) {
            let url = &policy.location.url;
            lines.push(format!(
                "Any backups in {url} stay, and the same manifest would restore them; --backups deletes them."
            ));
        }
        lines.push("A volume whose reclaim policy is Retain outlives its claim; see kubectl get pv.".into());
        lines.push("What you made yourself stays: your Secrets, Engines and Workloads.".into());
        lines.iter().map(|line| plain(line) + "\n").collect()
    }

    async fn delete(&self, object: &Object) -> Result {
        match self.client.delete(self.namespace, &object.key(), object.uid(), None, false).await {
            Err(error) if error.code() == Some(404) => Ok(()),
            result => Ok(result?),
        }
    }

    async fn wait_until_gone(&self, kinds: &[Kind], timeout: Duration) -> Result {
        let (began, mut remind_at) = (Instant::now(), Instant::now());
        loop {
            let left = self.list(kinds).await?;
            if self.client.get(self.namespace, &self.key).await?.is_some_and(|it| !it.terminating()) {
                return Err(
                    format!("something has made {} again; remove it from your repository first", self.key).into()
                );
            }
            let Some(first) = left.first() else { return Ok(()) };
            if began.elapsed() >= timeout {
                let finalizers: String =
                    first.list("/metadata/finalizers").iter().map(|name| format!(", held by {name}")).collect();
                return Err(
                    format!("{} does not go{finalizers}; once that is mended, run this again", first.key()).into()
                );
            }
            if Instant::now() >= remind_at {
                print(&format!("waiting for {} objects to go, such as {}\n", left.len(), first.key()))?;
                remind_at += REMINDER;
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }
}

fn remembered_spec(record: &Object) -> Option<Value> {
    let state: Value = serde_json::from_str(record.body["data"][OPERATOR_KEY].as_str()?).ok()?;
    state.get("spec").cloned()
}

fn shards_of(objects: &[Object]) -> BTreeSet<&str> {
    objects.iter().filter_map(|object| object.label(keys::SHARD)).collect()
}

fn find_secret_names<'v>(value: &'v Value, names: &mut BTreeSet<&'v str>) {
    names.extend(["credentials", "token"].iter().filter_map(|field| value[field]["secretName"].as_str()));
    entries(value).map(|(_, inner)| inner).chain(items(value)).for_each(|inner| find_secret_names(inner, names));
}
