//! What `pg_controldata` says of the data.

use agent::process::Processes;
use agent::volume::Volume;
use agent::{Error, Result};
use backup::wal::parse_lsn;

use super::upgrade;

pub struct Control(String);

impl Control {
    pub async fn read(processes: &Processes, volume: &Volume) -> Result<Self> {
        processes
            .run(upgrade::program(volume, "pg_controldata").arg(volume.data()).env("LC_ALL", "C"), false)
            .await
            .map(Self)
    }

    fn value<T>(&self, label: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        let value = self.0.lines().find_map(|line| parse(line.strip_prefix(label)?.trim_start_matches([':', ' '])));
        value.ok_or_else(|| Error::Failed(format!("pg_controldata does not show {label}")))
    }

    pub fn number(&self, label: &str) -> Result<u32> {
        self.value(label, |text| text.parse().ok())
    }

    /// Whether a server that took writes has stopped cleanly, so that the last checkpoint ends its log.
    pub fn is_shut_down(&self) -> bool {
        self.value("Database cluster state", |state| Some(state == "shut down")).unwrap_or(false)
    }

    pub fn last_checkpoint(&self) -> Result<u64> {
        self.value("Latest checkpoint location", parse_lsn)
    }
}
