//! Rebuilt data lacks revisions that clients have seen. So its revision is raised above all of those, and the ones
//! below count as compacted, which tells a client that resumes a watch to list again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use agent::driver::Driver;
use agent::{During, Error, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::gateway::number;
use super::rebuild::{DATABASE, snapshot_tool};
use super::{Etcd, RULES};

/// The least that the revision is raised by, in case the clock is behind or imported revisions are ahead of it.
const LEAST_STEP: u64 = 1_000_000_000;
const CHUNK: usize = 1 << 20;

/// The time in microseconds. A fixed step would not do, since a snapshot can be restored twice. No etcd takes a million
/// writes a second, so this is above the revisions of every earlier history, and stays below 2^53 for centuries.
fn raised(revision: u64) -> u64 {
    Timestamp::now().as_microsecond().unsigned_abs().max(revision.saturating_add(LEAST_STEP))
}

/// `version` is what `etcd --version` prints.
fn has_flags(version: &str) -> bool {
    let numbers = version.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse::<u32>().ok());
    !matches!(numbers.take(3).collect::<Vec<_>>()[..], [3, 4, ..27] | [3, 5, ..10])
}

impl Etcd {
    pub(super) async fn has_flags_to_raise_revision(&self) -> Result<bool> {
        Ok(has_flags(&self.context.processes.run(Command::new(RULES.program).arg("--version"), false).await?))
    }

    /// The flags for `snapshot restore`, if this version has them.
    pub(super) async fn flags_to_raise_revision(&self, snapshot: &Path) -> Result<Vec<String>> {
        if !self.has_flags_to_raise_revision().await? {
            return Ok(Vec::new());
        }
        let revision = self.revision_of(snapshot).await?;
        Ok(vec![format!("--bump-revision={}", raised(revision) - revision), "--mark-compacted".into()])
    }

    async fn revision_of(&self, snapshot: &Path) -> Result<u64> {
        let printed = self
            .context
            .processes
            .run(snapshot_tool().args(["status", "--write-out=json"]).arg(snapshot), false)
            .await?;
        // Warnings may precede the JSON line.
        let revision = printed.lines().find_map(|line| serde_json::from_str::<Value>(line).ok()?["revision"].as_u64());
        revision.ok_or_else(|| Error::Failed("snapshot status shows no revision".into()))
    }

    /// For versions without the flags. etcd never starts below the revision of its last compaction, so this compacts,
    /// and then raises that revision in the database file.
    pub(super) async fn stop_and_raise_revision(&mut self) -> Result {
        let revision = number(&self.status["header"]["revision"]);
        // etcd refuses if it has compacted this revision before, which is just as good.
        let compacted = self.call("kv/compaction", json!({"revision": revision, "physical": true})).await;
        self.stop().await?;
        let database = self.context.volume.data().join("member").join(DATABASE);
        let (old, new) = (compaction_entry(revision), compaction_entry(raised(revision)));
        let replaced = tokio::task::spawn_blocking(move || replace_in_file(&database, &old, &new)).await;
        if replaced.during("raising the revision")?.during("raising the revision")? == 0 {
            compacted.during("compacting")?;
            return Err(Error::Failed("raising the revision: the database notes no compaction".into()));
        }
        Ok(())
    }
}

/// A key and its value as they lie in a page of the database, which has no checksum.
fn compaction_entry(revision: u64) -> Vec<u8> {
    [b"finishedCompactRev".as_slice(), &revision.to_be_bytes(), b"_"].concat()
}

/// `old` and `new` must have the same length. Returns the number of matches, since free pages may hold copies.
fn replace_in_file(path: &Path, old: &[u8], new: &[u8]) -> io::Result<usize> {
    let file = File::options().read(true).write(true).open(path)?;
    let (length, mut count) = (file.metadata()?.len(), 0);
    for start in (0..length).step_by(CHUNK) {
        // An entry may straddle two chunks.
        let mut chunk = vec![0; (length - start).min((CHUNK + old.len() - 1) as u64) as usize];
        file.read_exact_at(&mut chunk, start)?;
        for (offset, _) in (start..).zip(chunk.windows(old.len())).filter(|(_, bytes)| *bytes == old) {
            file.write_all_at(new, offset)?;
            count += 1;
        }
    }
    file.sync_all().map(|()| count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_used_from_the_versions_that_brought_them() {
        let versions = ["3.4.26", "3.4.27", "3.5.9", "3.5.10", "3.6.0-rc.1"];
        let has = versions.map(|version| has_flags(&format!("etcd Version: {version}\nGit SHA: 1a2b3c")));
        assert_eq!(has, [false, true, false, true, true]);
    }
}
