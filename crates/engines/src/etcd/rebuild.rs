//! Makes a new cluster of one out of a member's data.

use std::fs::{self, File};
use std::io::Read;
use std::process::Command;

use agent::driver::{Driver, is_on_path};
use agent::volume::remove;
use agent::{During, Result};

use super::Etcd;

pub const DATABASE: &str = "snap/db";

#[derive(PartialEq)]
pub enum Revision {
    Kept,
    Raised,
}

pub fn snapshot_tool() -> Command {
    let mut command = Command::new(if is_on_path("etcdutl") { "etcdutl" } else { "etcdctl" });
    command.arg("snapshot");
    command
}

impl Etcd {
    /// Restoring its database as a snapshot gives a new cluster id, so it never talks to a member of the old cluster,
    /// as it would under `--force-new-cluster`.
    pub(super) async fn rebuild(&mut self, revision: Revision) -> Result {
        let data = self.context.volume.data();
        let (member, former, draft) = (data.join("member"), data.join("member.former"), data.join("rebuilt"));
        // A try that was interrupted may have got this far, or further.
        if member.exists() {
            remove(&former).and_then(|()| fs::rename(&member, &former)).during("moving the data")?;
        }
        remove(&draft).during("removing a draft")?;
        let tablet = &self.context.tablet;
        let address = self.peer_url(&tablet.name);
        let mut restore = snapshot_tool();
        restore.args(["restore", "--skip-hash-check"]).arg(former.join(DATABASE)).arg("--data-dir").arg(&draft);
        restore.args(["--name", &tablet.name, "--initial-advertise-peer-urls", &address]);
        restore.args(["--initial-cluster", &format!("{}={address}", tablet.name)]);
        // The cluster's and the member's id come from this, so it must differ from any that was used before.
        restore.args(["--initial-cluster-token", &jiff::Timestamp::now().to_string()]);
        if revision == Revision::Raised {
            restore.args(self.flags_to_raise_revision(&former.join(DATABASE)).await?);
        }
        self.context.processes.run(&mut restore, true).await?;
        fs::rename(draft.join("member"), member)
            .and_then(|()| File::open(&data)?.sync_all())
            .during("moving the data")?;
        remove(&former).and_then(|()| remove(&draft)).during("removing the former data")
    }

    /// Starts the data that [`Self::rebuild`] has made, and waits until it takes writes.
    pub(super) async fn start_rebuilt(&mut self) -> Result {
        self.start(true).await?;
        self.wait_until(|seen| seen.writable).await?;
        if !self.has_flags_to_raise_revision().await? {
            self.stop_and_raise_revision().await?;
            self.start(true).await?;
            self.wait_until(|seen| seen.writable).await?;
        }
        Ok(())
    }

    /// Whether the database lists members, and none at this tablet's address.
    pub(super) fn is_unlisted(&self) -> Result<bool> {
        let Ok(mut file) = File::open(self.context.volume.data().join("member").join(DATABASE)) else {
            return Ok(false);
        };
        let tablet = &self.context.tablet;
        // With either scheme, and either of the two peer ports.
        let (own, any) = (format!("://{}:238", tablet.host(&tablet.name)), ".svc:238");
        let (mut window, mut lists_any) = (Vec::new(), false);
        while file.by_ref().take(1 << 20).read_to_end(&mut window).during("reading the database")? > 0 {
            let text = String::from_utf8_lossy(&window);
            if text.contains(&own) {
                return Ok(false);
            }
            lists_any |= text.contains(any);
            // An address may straddle two reads.
            window.drain(..window.len().saturating_sub(own.len()));
        }
        Ok(lists_any)
    }
}
