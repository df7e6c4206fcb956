//! Object stores, and the backups in them. Agents and the plugin use this; the operator never does.

pub mod catalog;
mod codec;
pub mod commits;
mod connect;
#[cfg(test)]
mod faults;
pub mod journal;
pub mod log;
#[cfg(any(test, feature = "mock"))]
pub mod mock;
pub mod pack;
pub mod prune;
pub mod resume;
mod spool;
pub mod stream;
#[cfg(test)]
mod tests;
mod transport;
pub mod unpack;

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryFutureExt, TryStreamExt};
use jiff::Timestamp;
use object_store::client::HttpError;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use protocol::{Branch, Cause, Problem};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

pub use self::codec::{Codec, buffer};
pub use self::connect::Access;
pub use self::spool::Spool;
use self::transport::Failure;

pub type Result<T = ()> = std::result::Result<T, Problem>;

/// How long a backup or restore waits for an unreachable store, before it fails and has to start over.
const TIMEOUT: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(1);

/// A directory in a store.
#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    /// Such as `s3://backups`.
    bucket: String,
    directory: Path,
    /// A second directory, which is only read: it adds to listings, and has the objects that the first lacks.
    inherited: Option<Path>,
    spool: Option<Arc<Spool>>,
    pub codec: Codec,
    /// How long a request is repeated, beyond the client's own few tries.
    patience: Duration,
    lacks_conditional_writes: Arc<AtomicBool>,
}

/// An object in a listing.
pub struct Entry {
    /// Below the directory that was listed.
    pub name: String,
    pub modified: Timestamp,
}

impl Store {
    fn new(objects: Arc<dyn ObjectStore>, bucket: String, directory: Path, codec: Codec) -> Self {
        let (inherited, spool, patience, lacks_conditional_writes) = Default::default();
        Self { objects, bucket, directory, inherited, spool, codec, patience, lacks_conditional_writes }
    }

    /// For long work, such as a backup or a restore: each read and write outlasts an outage of some minutes.
    pub fn patient(&self) -> Self {
        Self { patience: TIMEOUT, ..self.clone() }
    }

    pub fn below(&self, name: &str) -> Self {
        let inherited = self.inherited.as_ref().map(|directory| join(directory, name));
        Self { directory: self.path(name), inherited, ..self.clone() }
    }

    /// A branch of this shard, with what it has inherited in a split.
    pub fn branch(&self, branch: &Branch) -> Self {
        let namespace = self.directory.parent().unwrap_or_default();
        let inherited = branch.inherits.as_ref().map(|it| join(&join(&namespace, &it.shard), &it.branch));
        Self { inherited, ..self.below(&branch.name) }
    }

    pub fn through(self, spool: &Arc<Spool>) -> Self {
        Self { spool: Some(spool.clone()), ..self }
    }

    pub fn without_inheritance(self) -> Self {
        Self { inherited: None, ..self }
    }

    fn directories(&self) -> impl Iterator<Item = &Path> {
        [&self.directory].into_iter().chain(&self.inherited)
    }

    pub fn without_key(self) -> Self {
        Self { codec: Codec::default(), ..self }
    }

    fn path(&self, name: &str) -> Path {
        join(&self.directory, name)
    }

    pub fn url(&self, name: &str) -> String {
        format!("{}/{}", self.bucket, self.path(name))
    }

    async fn persist<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let deadline = Instant::now() + self.patience;
        loop {
            match attempt().await {
                Err(failure) if failure.cause.is_transient() && Instant::now() < deadline => {
                    tracing::warn!("{failure}; trying again");
                    tokio::time::sleep(RETRY).await;
                }
                result => return result,
            }
        }
    }

    /// Never overwrites. Every name has one writer, so an object that exists stems from an earlier try of this write.
    pub async fn create(&self, name: &str, content: Bytes) -> Result {
        self.persist(|| self.try_create(name, content.clone())).await
    }

    async fn try_create(&self, name: &str, content: Bytes) -> Result {
        let Err(error) = self.put(&self.path(name), content).await else { return Ok(()) };
        let failure = self.explain("write to", &error);
        if !matches!(error, object_store::Error::AlreadyExists { .. })
            && !answer(&error).is_some_and(Failure::is_conflict)
        {
            return Err(failure);
        }
        // The conflict may have been with another request, or with a write that then failed.
        let unproven = || format!("{} refuses {name} for a conflict, and does not have it", self.url(""));
        self.try_find(name).await?.map(drop).ok_or_else(|| Cause::StoreUnreachable.because(unproven()))
    }

    async fn put(&self, path: &Path, content: Bytes) -> object_store::Result<()> {
        if !self.lacks_conditional_writes.load(Ordering::Relaxed) {
            match self.objects.put_opts(path, content.clone().into(), PutMode::Create.into()).await {
                Err(object_store::Error::NotImplemented { .. }) => {}
                Err(error) if answer(&error).is_some_and(Failure::is_not_implemented) => {}
                result => return result.map(drop),
            }
        }
        self.objects.put(path, content.into()).await?;
        self.lacks_conditional_writes.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub async fn create_json(&self, name: &str, value: &impl Serialize) -> Result {
        self.create(name, format!("{:#}\n", protocol::json(value)).into()).await
    }

    pub async fn find(&self, name: &str) -> Result<Option<Bytes>> {
        let Some(spool) = &self.spool else { return self.persist(|| self.try_find(name)).await };
        if let Some(content) = spool.take(&self.path(name)).await {
            return Ok(Some(content));
        }
        let found = self.persist(|| self.try_find(name)).await?;
        if let Some(content) = &found {
            spool.keep(&self.path(name), content).await;
        }
        Ok(found)
    }

    async fn try_find(&self, name: &str) -> Result<Option<Bytes>> {
        for directory in self.directories() {
            match async { self.objects.get(&join(directory, name)).await?.bytes().await }.await {
                Err(object_store::Error::NotFound { .. }) => {}
                result => return result.map(Some).map_err(|error| self.explain("read", &error)),
            }
        }
        Ok(None)
    }

    pub async fn get(&self, name: &str) -> Result<Bytes> {
        self.find(name).await?.ok_or_else(|| self.damaged(name, "is missing"))
    }

    pub async fn get_json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_slice(&self.get(name).await?)
            .map_err(|error| self.damaged(name, &format!("is damaged: {error}")))
    }

    /// Everything below the directory, at any depth.
    pub fn list(&self) -> impl Stream<Item = Result<Entry>> + Send + use<> {
        let (store, depth) = (self.clone(), self.directory.parts().count());
        let entry = move |object: ObjectMeta| Entry {
            name: object.location.parts().skip(depth).collect::<Path>().into(),
            modified: Timestamp::from_second(object.last_modified.timestamp()).unwrap_or_default(),
        };
        let listings = Vec::from_iter(self.directories().map(|directory| self.objects.list(Some(directory))));
        futures::stream::iter(listings).flatten().map_ok(entry).map_err(move |error| store.explain("list", &error))
    }

    /// The names of the subdirectories and of the objects directly in this directory, sorted.
    pub async fn children(&self) -> Result<(Vec<String>, Vec<String>)> {
        let (mut directories, mut files) = (BTreeSet::new(), BTreeSet::new());
        for directory in self.directories() {
            let list = || self.objects.list_with_delimiter(Some(directory));
            let listed = self.persist(|| list().map_err(|error| self.explain("list", &error))).await?;
            directories.extend(listed.common_prefixes.iter().filter_map(Path::filename).map(String::from));
            files.extend(listed.objects.iter().filter_map(|object| object.location.filename()).map(String::from));
        }
        Ok((Vec::from_iter(directories), Vec::from_iter(files)))
    }

    pub async fn remove(&self, names: Vec<String>) -> Result {
        let paths: Vec<_> = names.iter().map(|name| Ok(self.path(name))).collect();
        let mut results = self.objects.delete_stream(futures::stream::iter(paths).boxed());
        while let Some(result) = results.next().await {
            match result {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(self.explain("delete from", &error)),
            }
        }
        Ok(())
    }

    pub async fn remove_where(&self, test: impl Fn(&Entry) -> bool) -> Result {
        let mut pages = std::pin::pin!(self.list().try_chunks(1000));
        while let Some(page) = pages.try_next().await.map_err(|error| error.1)? {
            self.remove(page.into_iter().filter(&test).map(|entry| entry.name).collect()).await?;
        }
        Ok(())
    }

    fn damaged(&self, name: &str, how: &str) -> Problem {
        Cause::BackupDamaged.because(format!("{} {how}", self.url(name)))
    }

    /// Leaves out times and request ids, which would make every failure look new.
    fn explain(&self, verb: &str, error: &object_store::Error) -> Problem {
        let bucket = &self.bucket;
        let root = causes(error).last().map(ToString::to_string).unwrap_or_default();
        if answer(error).map_or_else(|| causes(error).any(|cause| cause.is::<HttpError>()), Failure::is_transient) {
            let message =
                format!("cannot reach the store for {bucket}: {root}; check endpoint, caSecret and the network");
            return Cause::StoreUnreachable.because(message);
        }
        let why: String = root.chars().take(200).collect();
        let fix = "check url, region and the login, which credentialsSecret has";
        Cause::StoreRefused.because(format!("cannot {verb} {bucket}: {why}; {fix}"))
    }
}

/// `Path` escapes each component, so no name leads out of the directory.
fn join(directory: &Path, name: &str) -> Path {
    directory.parts().chain(Path::from(name).parts()).collect()
}

fn causes<'e>(error: &'e (dyn Error + 'static)) -> impl Iterator<Item = &'e (dyn Error + 'static)> {
    std::iter::successors(Some(error), |cause| (*cause).source())
}

/// What the server answered, if it did.
fn answer(error: &object_store::Error) -> Option<&Failure> {
    causes(error).find_map(<dyn Error>::downcast_ref)
}
