//! Which files of a data directory a backup has, and how much of each.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use backup::format::Index;
use backup::store::pack::{Check, Content};
use backup::wal::changes::{Changes, RelationFile};
use backup::wal::pages;

pub const CONTROL: &str = "global/pg_control";
/// A server makes their content anew.
const LEFT_EMPTY: [&str; 8] =
    ["pg_dynshmem", "pg_notify", "pg_replslot", "pg_serial", "pg_snapshots", "pg_stat_tmp", "pg_subtrans", "pg_wal"];
/// How the names of files begin that are of one run of a server, or of an earlier backup.
const LEFT_OUT: [&str; 9] = [
    "backup_label",
    "backup_manifest",
    "current_logfiles.tmp",
    "pg_internal.init",
    "pgsql_tmp",
    "postgresql.auto.conf.tmp",
    "postmaster.",
    "standby.signal",
    "tablespace_map",
];
const DEFAULT_TABLESPACE: u32 = 1663;
const GLOBAL_TABLESPACE: u32 = 1664;

pub struct Selection {
    pub block_size: u64,
    pub blocks_per_file: u32,
    /// Where the backup begins in the log, if pages have checksums.
    pub checked_before: Option<u64>,
    /// The files of the backup that this one builds on, and what has changed since.
    pub base: Option<(Index, Changes)>,
}

/// The tablespace and the database whose relations a directory has.
fn database_of(directory: &str) -> Option<[u32; 2]> {
    Some(match directory.split('/').collect::<Vec<_>>()[..] {
        ["global"] => [GLOBAL_TABLESPACE, 0],
        ["base", database] => [DEFAULT_TABLESPACE, database.parse().ok()?],
        ["pg_tblspc", tablespace, _, database] => [tablespace.parse().ok()?, database.parse().ok()?],
        _ => return None,
    })
}

/// A name such as `16384_vm.1`: the relation's file number, its fork, and which of that fork's files it is.
fn relation_file(name: &str) -> Option<(u32, &str, u32)> {
    let (name, segment) = name.split_once('.').unwrap_or((name, "0"));
    let (number, fork) = name.split_once('_').unwrap_or((name, ""));
    Some((number.parse().ok()?, fork, segment.parse().ok()?))
}

/// `None` for what has been removed meanwhile.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

impl Selection {
    /// All but [`CONTROL`], which has to be read last.
    pub fn list(&self, root: &Path) -> io::Result<Vec<(String, Content)>> {
        let mut found = Vec::new();
        self.walk(root, "", &mut found)?;
        // A tablespace that lies within the data directory has been listed twice.
        let inside = found.iter().filter_map(|(_, content)| match content {
            Content::Link(target) => Path::new(target).strip_prefix(root).ok().map(Path::to_owned),
            _ => None,
        });
        let inside = Vec::from_iter(inside);
        found.retain(|(path, _)| !inside.iter().any(|it| Path::new(path).starts_with(it)));
        Ok(found)
    }

    fn walk(&self, root: &Path, directory: &str, found: &mut Vec<(String, Content)>) -> io::Result<()> {
        let entries = unless_gone(fs::read_dir(root.join(directory)))?.into_iter().flatten();
        let name = |entry: fs::DirEntry| {
            entry
                .file_name()
                .into_string()
                .map_err(|name| io::Error::other(format!("rename {name:?}, which is not UTF-8")))
        };
        let names = entries.map(|entry| name(entry?)).collect::<io::Result<BTreeSet<String>>>()?;
        let database = database_of(directory);
        for name in names.iter().filter(|name| !LEFT_OUT.iter().any(|it| name.starts_with(it)) && *name != "lost+found")
        {
            let path = [directory, name].join("/").trim_start_matches('/').to_owned();
            let Some(metadata) = unless_gone(fs::symlink_metadata(root.join(&path)))? else { continue };
            let content = match database.zip(relation_file(name)) {
                _ if LEFT_EMPTY.contains(&path.as_str()) => {
                    found.push((path, Content::Directory));
                    continue;
                }
                _ if metadata.is_dir() => Content::Directory,
                _ if metadata.is_symlink() && directory == "pg_tblspc" => {
                    Content::Link(fs::read_link(root.join(&path))?.to_string_lossy().into())
                }
                _ if !metadata.is_file() || path == CONTROL => continue,
                // Recovery empties an unlogged table, and drops a temporary one.
                Some((_, (number, fork, _))) if fork != "init" && names.contains(&format!("{number}_init")) => continue,
                None if database.is_some() && name.strip_prefix('t').and_then(relation_file).is_some() => continue,
                Some(([tablespace, database], (number, fork, segment))) => {
                    let (relation, first_block) =
                        ([tablespace, database, number], segment.saturating_mul(self.blocks_per_file));
                    self.blocks(
                        &path,
                        &RelationFile { relation, is_main_fork: fork.is_empty(), first_block },
                        metadata.len(),
                    )
                }
                None => Content::Whole,
            };
            let has_files = matches!(content, Content::Directory | Content::Link(_));
            found.push((path.clone(), content));
            if has_files {
                self.walk(root, &path, found)?;
            }
        }
        Ok(())
    }

    fn blocks(&self, path: &str, file: &RelationFile, size: u64) -> Content {
        // A block that is being added is in the log.
        let (block, count) = (self.block_size, (size / self.block_size) as u32);
        let blocks = match &self.base {
            Some((before, changes)) => {
                changes.blocks_to_copy(file, before.get(path).map_or(0, |it| it.size() / block) as u32, count)
            }
            None => Vec::from_iter(Some(0..count)),
        };
        let bytes = |blocks: Range<u32>| u64::from(blocks.start) * block..u64::from(blocks.end) * block;
        let check = self.checked_before.map(|since| page_check(block, file.first_block, since));
        Content::Ranges { size: u64::from(count) * block, ranges: blocks.into_iter().map(bytes).collect(), check }
    }
}

fn page_check(block_size: u64, first_block: u32, since: u64) -> Check {
    Arc::new(move |offset, bytes| {
        let mut pages = (first_block + (offset / block_size) as u32..).zip(bytes.chunks(block_size as usize));
        match pages.find(|(block, page)| !pages::is_sound(page, *block, since)) {
            Some((block, _)) => Err(format!("block {block} has a wrong checksum; replace this tablet")),
            None => Ok(()),
        }
    })
}
