//! A clean stop leaves a snapshot, which alone holds the replication offset. Starting from it spares a full copy.

use std::fs;
use std::path::Path;

use agent::volume::{remove, write_atomically};
use agent::{During, Result};

/// Says that the snapshot holds all that the append-only file does, as that file stood then.
const MARK: &str = "stopped-cleanly";
pub const FILE: &str = "dump.rdb";

/// A fingerprint of the append-only files. It changes with any write, even under an agent that knows no mark.
fn state_of_log(data: &Path) -> String {
    let files = fs::read_dir(data.join("appendonlydir")).into_iter().flatten().flatten();
    let mut lines: Vec<String> = files
        .filter_map(|file| Some(format!("{} {}\n", file.file_name().display(), file.metadata().ok()?.len())))
        .collect();
    lines.sort();
    lines.concat()
}

pub fn mark(data: &Path) -> Result {
    write_atomically(&data.join(MARK), &state_of_log(data), true).during("marking the snapshot")
}

/// Whether to start from the snapshot. It is good for one start only.
pub fn take(data: &Path) -> Result<bool> {
    let current = fs::read_to_string(data.join(MARK)).is_ok_and(|state| state == state_of_log(data));
    remove(&data.join(MARK)).during("removing the snapshot's mark")?;
    Ok(current && data.join(FILE).is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_is_used_once_and_never_after_a_later_write() {
        let data = std::env::temp_dir().join(format!("snapshot-{}", std::process::id()));
        fs::create_dir_all(data.join("appendonlydir")).unwrap();
        let append = |log: &str| fs::write(data.join("appendonlydir/log"), log).unwrap();
        fs::write(data.join(FILE), "").unwrap();
        append("a");
        mark(&data).unwrap();
        assert_eq!([take(&data).unwrap(), take(&data).unwrap()], [true, false]);
        mark(&data).unwrap();
        append("ab");
        assert!(!take(&data).unwrap());
        fs::remove_dir_all(data).unwrap();
    }
}
