//! A backup's bytes. They pass through in parts, a few at a time, so memory does not grow with the data.

use bytes::Bytes;
use futures::future::{self, BoxFuture};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use protocol::Cause;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::task::AbortOnDropHandle;

use super::{Codec, Result, Store, buffer};
use crate::format;

pub(super) const PART_SIZE: usize = 4 << 20;
/// Leaves a later version room for larger parts.
const PART_LIMIT: usize = 64 << 20;
const IN_FLIGHT: usize = 6;

fn part_name(directory: &str, index: u64, is_encrypted: bool) -> String {
    format!("data/{directory}/{index:08}{}", Codec::suffix(is_encrypted))
}

/// Runs `work` from now on, whether or not the result is being waited for.
pub fn eagerly<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send {
    let task = AbortOnDropHandle::new(tokio::spawn(work));
    async { task.await.map_err(|error| Cause::BackupFailed.because(error.to_string()))? }
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Cause::BackupFailed.because(error.to_string()))?
}

impl Store {
    pub async fn encode(&self, plain: Vec<u8>) -> Result<Bytes> {
        let codec = self.codec.clone();
        blocking(move || {
            codec.encode(&plain).map_err(|error| Cause::BackupFailed.because(format!("compressing: {error}")))
        })
        .await
    }

    pub async fn decode(&self, name: &str, stored: Bytes, limit: usize) -> Result<Vec<u8>> {
        let (codec, url) = (self.codec.clone(), self.url(name));
        blocking(move || codec.decode(&url, stored, limit)).await
    }
}

/// Stores parts in a directory below `data/`.
pub struct Upload {
    store: Store,
    total: format::Stream,
    hash: Sha256,
}

impl Upload {
    pub fn new(store: &Store, directory: String) -> Self {
        let total = format::Stream { directory, recipient: store.codec.recipient(), ..Default::default() };
        Self { store: store.patient(), total, hash: Sha256::new() }
    }

    pub fn parts(&self) -> u64 {
        self.total.parts
    }

    /// Each item gives a part's bytes. `progress` is told how many each had.
    pub async fn add(
        &mut self,
        parts: impl Stream<Item = Result<BoxFuture<'static, Result<Vec<u8>>>>> + Send,
        mut progress: impl FnMut(u64) + Send,
    ) -> Result {
        let (store, format::Stream { directory, parts: first, recipient, .. }) = (&self.store, self.total.clone());
        let store_part = |(part, number): (Result<BoxFuture<'static, Result<Vec<u8>>>>, u64)| {
            let (part, store, name) = (part?, store.clone(), part_name(&directory, number, recipient.is_some()));
            Ok(eagerly(async move {
                let part = part.await?;
                let (size, stored) = (part.len() as u64, store.encode(part).await?);
                store.create(&name, stored.clone()).await.map(|()| (size, stored))
            }))
        };
        let mut stored_parts = parts.zip(stream::iter(first..)).map(store_part).try_buffered(IN_FLIGHT).boxed();
        while let Some((size, stored)) = stored_parts.try_next().await? {
            self.hash.update(&stored);
            self.total.parts += 1;
            self.total.size += size;
            self.total.stored_size += stored.len() as u64;
            progress(size);
        }
        Ok(())
    }

    pub fn finish(self) -> format::Stream {
        format::Stream { sha256: hex::encode(self.hash.finalize()), ..self.total }
    }
}

/// Stores all that `source` gives in a directory of `branch`. `progress` is told how many bytes each part had.
pub async fn upload(
    branch: &Store,
    directory: String,
    source: impl AsyncRead + Unpin + Send,
    progress: impl FnMut(u64) + Send,
) -> Result<format::Stream> {
    let parts = stream::try_unfold(source, |mut source| async move {
        let mut part = buffer(PART_SIZE);
        while part.len() < PART_SIZE {
            let room = (PART_SIZE - part.len()) as u64;
            match (&mut source).take(room).read_buf(&mut part).await {
                Ok(0) => break,
                Ok(_) => {}
                Err(error) => return Err(Cause::BackupFailed.because(format!("reading from the engine: {error}"))),
            }
        }
        Ok((!part.is_empty()).then(|| (future::ok(part).boxed(), source)))
    });
    let mut upload = Upload::new(branch, directory);
    upload.add(parts, progress).await?;
    Ok(upload.finish())
}

/// The bytes in order. If they are not exactly those that were stored, the last item is an error.
pub fn download(branch: &Store, described: &format::Stream) -> impl Stream<Item = Result<Bytes>> + Send + use<> {
    download_with(branch, described, |_, part| Ok(part.into()))
}

/// The same, with what `handle` makes of each part and its number. It may block, and runs for several at once.
pub fn download_with<T: Send + 'static, F: Fn(u64, Vec<u8>) -> Result<T> + Clone + Send + Sync + 'static>(
    branch: &Store,
    described: &format::Stream,
    handle: F,
) -> impl Stream<Item = Result<T>> + Send + use<T, F> {
    let mismatch =
        branch.damaged(&format!("data/{}", described.directory), "does not match the checksum in its manifest");
    let (branch, format::Stream { directory, parts, sha256, recipient, .. }) = (branch.clone(), described.clone());
    let fetch = move |index| {
        let (branch, name, handle) =
            (branch.patient(), part_name(&directory, index, recipient.is_some()), handle.clone());
        eagerly(async move {
            let stored = branch.get(&name).await?;
            blocking(move || {
                let plain = branch.codec.decode(&branch.url(&name), stored.clone(), PART_LIMIT)?;
                Ok((stored, handle(index, plain)?))
            })
            .await
        })
    };
    let fetched = stream::iter(0..parts).map(fetch).buffered(IN_FLIGHT).boxed();
    stream::try_unfold((fetched, Sha256::new()), move |(mut fetched, mut hash)| {
        let (expected, mismatch) = (sha256.clone(), mismatch.clone());
        async move {
            let Some((stored, handled)) = fetched.try_next().await? else {
                return if hex::encode(hash.finalize()) == expected { Ok(None) } else { Err(mismatch) };
            };
            hash.update(&stored);
            Ok(Some((handled, (fetched, hash))))
        }
    })
}
