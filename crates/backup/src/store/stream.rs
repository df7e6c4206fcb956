//! A backup's bytes. They pass through in parts, a few at a time, so memory does not grow with the data.

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use protocol::Cause;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::task::AbortOnDropHandle;

use super::{Codec, Result, Store, buffer};
use crate::format;

const PART_SIZE: usize = 4 << 20;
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

/// Stores all that `source` gives in a directory of `branch`. `progress` is told how much that is so far.
pub async fn upload(
    branch: &Store,
    directory: String,
    source: impl AsyncRead + Unpin + Send,
    mut progress: impl FnMut(u64) + Send,
) -> Result<format::Stream> {
    let parts = stream::try_unfold((source, 0), |(mut source, index)| async move {
        let mut part = buffer(PART_SIZE);
        while part.len() < PART_SIZE {
            let room = (PART_SIZE - part.len()) as u64;
            match (&mut source).take(room).read_buf(&mut part).await {
                Ok(0) => break,
                Ok(_) => {}
                Err(error) => return Err(Cause::BackupFailed.because(format!("reading from the engine: {error}"))),
            }
        }
        Ok((!part.is_empty()).then(|| ((index, part), (source, index + 1))))
    });
    let recipient = branch.codec.recipient();
    let store_part = |(index, part): (u64, Vec<u8>)| {
        let (branch, name) = (branch.patient(), part_name(&directory, index, recipient.is_some()));
        eagerly(async move {
            let size = part.len() as u64;
            let stored = branch.encode(part).await?;
            branch.create(&name, stored.clone()).await.map(|()| (size, stored))
        })
    };
    let (mut total, mut hash) = (format::Stream::default(), Sha256::new());
    let mut stored_parts = parts.map_ok(store_part).try_buffered(IN_FLIGHT).boxed();
    while let Some((size, stored)) = stored_parts.try_next().await? {
        hash.update(&stored);
        total.parts += 1;
        total.size += size;
        total.stored_size += stored.len() as u64;
        progress(total.size);
    }
    drop(stored_parts);
    Ok(format::Stream { directory, recipient, sha256: hex::encode(hash.finalize()), ..total })
}

/// The bytes in order. If they are not exactly those that were stored, the last item is an error.
pub fn download(branch: &Store, described: &format::Stream) -> impl Stream<Item = Result<Bytes>> + Send + use<> {
    let mismatch =
        branch.damaged(&format!("data/{}", described.directory), "does not match the checksum in its manifest");
    let (branch, format::Stream { directory, parts, sha256, recipient, .. }) = (branch.clone(), described.clone());
    let fetch = move |index| {
        let (branch, name) = (branch.patient(), part_name(&directory, index, recipient.is_some()));
        eagerly(async move {
            let stored = branch.get(&name).await?;
            Ok((stored.clone(), branch.decode(&name, stored, PART_LIMIT).await?))
        })
    };
    let fetched = stream::iter(0..parts).map(fetch).buffered(IN_FLIGHT).boxed();
    stream::try_unfold((fetched, Sha256::new()), move |(mut fetched, mut hash)| {
        let (expected, mismatch) = (sha256.clone(), mismatch.clone());
        async move {
            let Some((stored, plain)) = fetched.try_next().await? else {
                return if hex::encode(hash.finalize()) == expected { Ok(None) } else { Err(mismatch) };
            };
            hash.update(&stored);
            Ok(Some((Bytes::from(plain), (fetched, hash))))
        }
    })
}
