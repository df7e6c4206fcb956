//! Stores a directory's files, or ranges of them. Several parts are read, compressed and stored at once.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{FutureExt, StreamExt, stream};
use protocol::Cause;
use tokio::sync::mpsc;

use super::stream::{PART_SIZE, Upload, blocking};
use super::{Result, Store, buffer, catalog};
use crate::format::{self, Extent, Index, Item};

/// A range is cut only at multiples of this, so that no page of an engine's is.
const GRAIN: u64 = 32 << 10;
const TAR_BLOCK: u64 = 512;

/// Whether the bytes that were read from a file at an offset are sound. The error says what is not.
pub type Check = Arc<dyn Fn(u64, &[u8]) -> std::result::Result<(), String> + Send + Sync>;

pub enum Content {
    Directory,
    /// To a directory elsewhere. What that has follows, below the link's path.
    Link(String),
    Bytes(Vec<u8>),
    /// A file as it is when its turn comes. If it is gone by then, it is left out.
    Whole,
    /// Parts of a file of this size. Zeros stand for what it has lost since, which replaying the log removes again.
    Ranges {
        size: u64,
        ranges: Vec<Range<u64>>,
        check: Option<Check>,
    },
}

impl Content {
    /// As far as it is known beforehand.
    pub fn size_to_read(&self) -> u64 {
        if let Self::Ranges { ranges, .. } = self {
            ranges.iter().map(|range| range.end - range.start).sum()
        } else {
            0
        }
    }
}

/// Its ranges are read when it is about to be stored.
#[derive(Default)]
struct Part {
    bytes: Vec<u8>,
    reads: Vec<Reading>,
}

/// A file, with the offsets in it and the places in the part that they go to.
struct Reading {
    path: PathBuf,
    check: Option<Check>,
    places: Vec<(u64, Range<usize>)>,
}

fn failed(path: &Path, why: impl std::fmt::Display) -> protocol::Problem {
    Cause::BackupFailed.because(format!("reading {}: {why}", path.display()))
}

fn open(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}

impl Reading {
    fn run(&self, part: &mut [u8]) -> io::Result<()> {
        let Some(file) = open(&self.path)? else { return Ok(()) };
        for (offset, place) in &self.places {
            let bytes = &mut part[place.clone()];
            let mut attempts = 0..3;
            loop {
                match file.read_exact_at(bytes, *offset) {
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                    read => read?,
                }
                // A page may be read while it is being written.
                match self.check.as_ref().map_or(Ok(()), |check| check(*offset, bytes)) {
                    Ok(()) => break,
                    Err(why) => attempts.next().map(drop).ok_or_else(|| io::Error::other(why))?,
                }
            }
        }
        Ok(())
    }
}

/// Lays files out in parts, on a thread of its own.
struct Packer {
    root: PathBuf,
    is_tar: bool,
    part: Part,
    number: u64,
    full: mpsc::Sender<Part>,
}

impl Packer {
    fn send(&mut self) -> io::Result<()> {
        self.number += 1;
        self.full.blocking_send(std::mem::take(&mut self.part)).map_err(|_| ErrorKind::BrokenPipe.into())
    }

    /// Makes room for the beginning of a range, which may be all of it.
    fn reserve(&mut self, range: Range<u64>) -> io::Result<(Extent, Range<usize>)> {
        if self.part.bytes.len() >= PART_SIZE {
            self.send()?;
        }
        if self.part.bytes.is_empty() {
            self.part.bytes = buffer(PART_SIZE);
        }
        let at = self.part.bytes.len();
        let length = ((PART_SIZE - at) as u64).next_multiple_of(GRAIN).min(range.end - range.start);
        self.part.bytes.resize(at + length as usize, 0);
        Ok((Extent(range.start, length, self.number, at as u64), at..at + length as usize))
    }

    fn copy(&mut self, mut source: impl Read, size: u64) -> io::Result<Vec<Extent>> {
        let (mut extents, mut offset) = (Vec::new(), 0);
        while offset < size {
            let (extent, place) = self.reserve(offset..size)?;
            io::copy(&mut source.by_ref().take(extent.1), &mut &mut self.part.bytes[place])?;
            offset += extents.push_mut(extent).1;
        }
        Ok(extents)
    }

    fn copy_later(&mut self, path: &Path, ranges: Vec<Range<u64>>, check: Option<Check>) -> io::Result<Vec<Extent>> {
        let mut extents = Vec::new();
        for mut range in ranges {
            while !range.is_empty() {
                let (extent, place) = self.reserve(range.clone())?;
                let reading = match self.part.reads.pop_if(|last| last.path == path) {
                    Some(last) => last,
                    None => Reading { path: path.into(), check: check.clone(), places: Vec::new() },
                };
                self.part.reads.push_mut(reading).places.push((range.start, place));
                range.start += extents.push_mut(extent).1;
            }
        }
        Ok(extents)
    }

    /// `size` is `None` for a directory.
    fn put_header(&mut self, path: &str, size: Option<u64>) -> io::Result<()> {
        if !self.is_tar {
            return Ok(());
        }
        let (mut header, mut archive) = (tar::Header::new_gnu(), tar::Builder::new(Vec::new()));
        header.set_entry_type(if size.is_some() { tar::EntryType::Regular } else { tar::EntryType::Directory });
        header.set_mode(if size.is_some() { 0o600 } else { 0o700 });
        header.set_size(size.unwrap_or(0));
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, path, io::empty())?;
        let bytes = archive.get_ref();
        self.copy(&bytes[..], bytes.len() as u64).map(drop)
    }

    fn add(&mut self, name: &str, content: Content) -> io::Result<Option<Item>> {
        let path = self.root.join(name);
        let file = if let Content::Whole = content { open(&path)? } else { None };
        let size = match (&content, &file) {
            (Content::Directory | Content::Link(_), _) => None,
            (Content::Bytes(bytes), _) => Some(bytes.len() as u64),
            (Content::Ranges { size, .. }, _) => Some(*size),
            (Content::Whole, Some(file)) => Some(file.metadata()?.len()),
            (Content::Whole, None) => return Ok(None),
        };
        self.put_header(name, size)?;
        let size = size.unwrap_or(0);
        let extents = match (content, file) {
            (Content::Link(target), _) => return Ok(Some(Item::Link(target))),
            (Content::Bytes(bytes), _) => self.copy(&bytes[..], size)?,
            (Content::Ranges { ranges, check, .. }, _) => self.copy_later(&path, ranges, check)?,
            (_, Some(file)) => self.copy(file, size)?,
            (_, None) => return Ok(Some(Item::Directory)),
        };
        self.copy(io::empty(), if self.is_tar { size.next_multiple_of(TAR_BLOCK) - size } else { 0 })?;
        Ok(Some(Item::File { size, extents }))
    }
}

pub struct Packing {
    root: PathBuf,
    is_tar: bool,
    upload: Upload,
    index: Index,
}

impl Packing {
    /// With `is_tar` the bytes are a tar, so every file has to be given whole.
    pub fn new(store: &Store, directory: String, root: PathBuf, is_tar: bool) -> Self {
        Self { root, is_tar, upload: Upload::new(store, directory), index: Index::new() }
    }

    /// Returns once all of these are read and stored. Paths are below the root, and a directory precedes its files.
    pub async fn add(&mut self, files: Vec<(String, Content)>, progress: impl FnMut(u64) + Send) -> Result {
        let (full, mut parts) = mpsc::channel(1);
        let (root, is_tar, number) = (self.root.clone(), self.is_tar, self.upload.parts());
        let mut packer = Packer { root, is_tar, part: Part::default(), number, full };
        let pack = blocking(move || {
            let mut index = Index::new();
            for (name, content) in files {
                let item = packer.add(&name, content).map_err(|error| failed(name.as_ref(), error))?;
                index.extend(item.map(|item| (name, item)));
            }
            if !packer.part.bytes.is_empty() {
                packer.send().map_err(|error| failed(&packer.root, error))?;
            }
            Ok(index)
        });
        let read = |Part { mut bytes, reads }| {
            let read = move || {
                reads.iter().try_for_each(|it| it.run(&mut bytes).map_err(|error| failed(&it.path, error)))?;
                Ok(bytes)
            };
            Ok(blocking(read).boxed())
        };
        let parts = stream::poll_fn(move |context| parts.poll_recv(context)).map(read);
        let (stored, packed) = tokio::join!(self.upload.add(parts, progress), pack);
        self.index.extend(stored.and(packed)?);
        Ok(())
    }

    /// Stores the index. Returns the size of the files too.
    pub async fn finish(self, branch: &Store) -> Result<(format::Stream, u64)> {
        let (size, stream) = (self.index.values().map(Item::size).sum(), self.upload.finish());
        catalog::add_index(branch, &stream.directory, self.index).await?;
        Ok((stream, size))
    }
}
