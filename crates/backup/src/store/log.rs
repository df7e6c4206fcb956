//! Reads an archived log, a segment at a time.

use std::collections::BTreeMap;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use protocol::Cause;

use super::stream::eagerly;
use super::{Result, Store};
use crate::format::PartialSegment;
use crate::history::RecoverableRange;

const READ_AHEAD: u64 = 2;
const PARTIALS_AT_ONCE: usize = 4;

pub struct Reader {
    branch: Store,
    reach: RecoverableRange,
    ahead: BTreeMap<u64, BoxFuture<'static, Result<Vec<u8>>>>,
}

impl Reader {
    pub fn new(branch: Store, reach: RecoverableRange) -> Self {
        Self { branch: branch.patient(), reach, ahead: BTreeMap::new() }
    }

    /// A segment or a history file by PostgreSQL's name for it. `None` if it is no part of this history.
    pub async fn file(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        let layout = self.reach.layout();
        match layout.position_of(name) {
            Some(start) if self.reach.range.contains(&start) && layout.segment_name(start) == name => {
                self.segment(start).await.map(Some)
            }
            Some(_) => Ok(None),
            // History files of later timelines are served too, so that the restored server picks a higher number.
            None => Ok(self.reach.chain.layout().history_file(name).map(String::into_bytes)),
        }
    }

    /// The end of the latest whole segment that was last written to before `time`.
    pub async fn written_before(&self, time: Timestamp) -> Result<u64> {
        let size = self.reach.chain.layout().segment_size;
        let mut doubtful = self.reach.range.start / size..self.reach.range.end / size;
        while !doubtful.is_empty() {
            let middle = doubtful.start.midpoint(doubtful.end);
            let (_, files) = self.directory(middle * size).children().await?;
            let partials =
                files.iter().filter_map(|file| PartialSegment::parse("", file)).filter(|it| !it.bytes.is_empty());
            match partials.map(|partial| partial.written_at).max() {
                Some(written_at) if written_at < time => doubtful.start = middle + 1,
                _ => doubtful.end = middle,
            }
        }
        Ok(doubtful.start * size)
    }

    /// The segment that begins at `start`, padded with zeros from where the log ends.
    pub async fn segment(&mut self, start: u64) -> Result<Vec<u8>> {
        let size = self.reach.chain.layout().segment_size;
        let wanted = self.ahead.remove(&start).unwrap_or_else(|| self.fetch(start));
        let next = (1..=READ_AHEAD).map(|count| start + count * size).filter(|next| *next < self.reach.range.end);
        let mut ahead = BTreeMap::new();
        for next in next {
            ahead.insert(next, self.ahead.remove(&next).unwrap_or_else(|| self.fetch(next)));
        }
        self.ahead = ahead;
        wanted.await
    }

    /// The directory that holds a segment's partial segments.
    fn directory(&self, start: u64) -> Store {
        let name = self
            .reach
            .chain
            .stream_at(start)
            .map(|stream| format!("{}/{}", stream.name, stream.header.layout.segment_name(start)));
        self.branch.below(&format!("log/{}", name.unwrap_or_default()))
    }

    fn fetch(&self, start: u64) -> BoxFuture<'static, Result<Vec<u8>>> {
        let (size, directory) = (self.reach.chain.layout().segment_size, self.directory(start));
        let length = size.min(self.reach.range.end - start);
        let segment = async move {
            match assemble(&directory, length, size).await {
                // The leader may have merged partial segments since they were listed.
                Err(error) if error.cause == Cause::BackupDamaged => assemble(&directory, length, size).await,
                result => result,
            }
        };
        eagerly(segment).boxed()
    }
}

/// The first `length` bytes of a segment from its partial segments, and then zeros up to `size`.
async fn assemble(directory: &Store, length: u64, size: u64) -> Result<Vec<u8>> {
    let (_, files) = directory.children().await?;
    let partials: Vec<_> =
        files.into_iter().filter_map(|file| Some((PartialSegment::parse("", &file)?.bytes, file))).collect();
    let (mut needed, mut covered) = (Vec::new(), 0);
    while covered < length {
        let holding = partials.iter().filter(|(bytes, _)| bytes.contains(&covered) && bytes.end <= size);
        let missing = || directory.damaged("", &format!("lacks the partial segment that begins at byte {covered}"));
        let (bytes, file) = holding.max_by_key(|(bytes, _)| bytes.end).ok_or_else(missing)?;
        needed.push((bytes.start as usize..bytes.end as usize, file.clone()));
        covered = bytes.end;
    }
    let fetch = |(bytes, file): (std::ops::Range<usize>, String)| async move {
        let plain = directory.decode(&file, directory.get(&file).await?, bytes.len()).await?;
        if plain.len() != bytes.len() {
            return Err(directory.damaged(&file, "is shorter than its name says"));
        }
        Ok((bytes.start, plain))
    };
    let (mut fetched, mut segment) = (stream::iter(needed).map(fetch).buffered(PARTIALS_AT_ONCE), Vec::new());
    while let Some((start, plain)) = fetched.try_next().await? {
        if start == 0 {
            segment = plain;
        } else {
            segment.truncate(start);
            segment.extend(plain);
        }
    }
    segment.truncate(length as usize);
    segment.resize(size as usize, 0);
    Ok(segment)
}
