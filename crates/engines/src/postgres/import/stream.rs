//! A physical copy of another server, which goes on following it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use agent::driver::write_run_file;
use agent::{During, Error, Result};
use protocol::pod_layout::RUN_DIRECTORY;
use protocol::{AgentStatus, ReplicationStatus, Standby};

use super::obstacles::{self, Obstacles};
use super::receipt::{Mark, Receipt};
use super::settings::{self, ServerSettings};
use super::source::OldServer;
use crate::postgres::config::{self, ServerRole};
use crate::postgres::{Postgres, RULES, slots};

const PASSFILE: &str = "import-pgpass";
/// A file in a physical copy's data directory, with the identity of the shard that made the copy.
const STREAMED_BY: &str = "data/shardwright.streamed-by";
/// A tablet that has this little left to apply has caught up.
const NEAR: u64 = 16 << 20;
/// A smaller lag is reported as this, or a busy server would cause a report every second.
const LEAST_LAG: u64 = 1 << 20;
/// Longer than the old server can delay sending an asynchronous commit.
const QUIET_MILLISECONDS: u64 = 2000;
const OBSTACLES_INTERVAL: Duration = Duration::from_secs(10);

/// Every message from the old server says where its log ends, and the receiver pings it every five seconds.
const REPLICATION_STATUS: &str = "SELECT latest_end_lsn - '0/0', pg_last_wal_replay_lsn() - '0/0',
    (1000 * extract(epoch FROM last_msg_receipt_time))::int8, (1000 * extract(epoch FROM clock_timestamp()))::int8
    FROM pg_stat_wal_receiver WHERE status = 'streaming' AND latest_end_lsn IS NOT NULL";

/// Where the old server's log ends, and since when it has not grown.
#[derive(Clone, Copy)]
pub struct IdleSince {
    end: u64,
    since: u64,
}

/// Some operators make their files among the data read-only, which would fail a later `pg_rewind`.
fn make_writable(data: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(data)? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            fs::set_permissions(entry.path(), fs::Permissions::from_mode(0o600))?;
        }
    }
    Ok(())
}

impl Postgres {
    pub(in crate::postgres) async fn copy_physically(&mut self) -> Result {
        let [own, _] = self.context.guard_version(&RULES).await?;
        self.context.volume.prepare()?;
        let source = OldServer::of(&self.context)?;
        self.copy_files(&source, own).await.during("importFrom")
    }

    async fn copy_files(&mut self, source: &OldServer, own_major: u32) -> Result {
        let version = source.with("replication", "true").version().await?;
        let major = version / 10_000;
        if major != own_major {
            return Err(Error::Failed(format!(
                "the server runs PostgreSQL {major} and the image has {own_major}; use an image of {major}, or method Dump"
            )));
        }
        let (settings, mut obstacles) = (ServerSettings::seen_in_replication(source).await?, Obstacles::default());
        self.check_settings(&settings, &[], &mut obstacles).await;
        obstacles.hold()?;

        let (mut backup, data) =
            (source.with_our_settings(version).client("pg_basebackup")?, self.context.volume.data());
        backup.args(["--checkpoint=fast", "--wal-method=stream", "--no-manifest", "--pgdata"]).arg(&data);
        self.context.processes.run(&mut backup, true).await?;
        make_writable(&data).during("making the copy writable")?;
        let custom_lines = settings::custom_lines(&data);
        // These name the old server's files, archive and standbys.
        fs::write(data.join("postgresql.auto.conf"), "").during("clearing the server's settings")?;
        fs::write(data.join("postgresql.conf"), "lc_messages = 'C.UTF-8'\n")
            .during("clearing the server's settings")?;
        self.keep_settings(&settings, &custom_lines)?;
        self.context.volume.write(STREAMED_BY, self.context.driver_inputs.identity.clone()).await
    }

    /// Empty while the old server's URI has not reached this pod.
    pub(in crate::postgres) fn connection_to_server(&self) -> String {
        let name = slots::name(&self.context.tablet.name);
        // Require a primary: a standby that has fallen behind would seem to have stopped writing.
        let with_login = |source: OldServer| {
            format!(
                "{}&passfile={RUN_DIRECTORY}/{PASSFILE}&application_name={name}&target_session_attrs=primary",
                source.uri()
            )
        };
        OldServer::of(&self.context).map(with_login).unwrap_or_default()
    }

    pub(in crate::postgres) fn write_login_to_server(&self) -> Result {
        let Ok(source) = OldServer::of(&self.context) else { return Ok(()) };
        source.write_authority()?;
        write_run_file(PASSFILE, &config::passfile_line("*", &source.upstream.password)).map(drop)
    }

    /// This standby's replication status, its lag behind the old server, and what blocks its cut-over.
    pub(in crate::postgres) async fn standby_status(&mut self) -> Result<AgentStatus> {
        let last = self.import.idle.take();
        let Ok([end, replayed, heard_at, now]) = self.upkeep().await?.numbers(REPLICATION_STATUS).await else {
            return Ok(AgentStatus { replication_status: Some(ReplicationStatus::Detached), ..AgentStatus::default() });
        };
        if self.context.driver_inputs.standby == Some(Standby::CuttingOver) {
            self.import.idle = Some(last.filter(|idle| idle.end == end).unwrap_or(IdleSince { end, since: now }));
        }
        let is_quiet = self.import.idle.is_some_and(|idle| heard_at >= idle.since + QUIET_MILLISECONDS);

        let inputs = self.context.inputs.clone();
        let search =
            async move { (replayed, obstacles::of_stream(&inputs).await.err().map(|found| found.to_string())) };
        let pace = if self.import.idle.is_some() { Duration::ZERO } else { OBSTACLES_INTERVAL };
        let found = self.import.obstacles.poll(pace, search).await;
        let is_clear = found.is_some_and(|(searched_at, obstacles)| *searched_at >= end && obstacles.is_none());
        let lag = end.saturating_sub(replayed);
        let replication_status = match lag {
            0 if is_quiet && is_clear => ReplicationStatus::Complete,
            ..=NEAR if found.is_some() => ReplicationStatus::CaughtUp,
            _ => ReplicationStatus::Behind,
        };
        Ok(AgentStatus {
            replication_status: Some(replication_status),
            lag_under: lag.saturating_add(1).max(LEAST_LAG).checked_next_power_of_two(),
            import_held: found.and_then(|(_, obstacles)| obstacles.clone()),
            ..AgentStatus::default()
        })
    }

    /// Before a promotion: the receipt to write, if the data is a physical copy that no leader has made our own yet.
    pub(in crate::postgres) async fn pending_cut_over(&mut self) -> Result<Option<Receipt>> {
        let Some(shard) = self.context.volume.read(STREAMED_BY)? else { return Ok(None) };
        let session = self.upkeep().await?;
        if Receipt::read(session).await?.is_some_and(|receipt| receipt.streamed_by.as_ref() == Some(&shard)) {
            return Ok(None);
        }
        Ok(Some(Receipt::new(Some(shard), Mark::of_copy(session).await?)))
    }

    /// Promotes a physical copy. Open sessions have the old server's settings, and might commit without a quorum.
    pub(in crate::postgres) async fn cut_over(&mut self, leading: ServerRole, receipt: &Receipt) -> Result {
        self.shut_clients_out().await?;
        self.take_writes(leading, false).await?;
        self.make_copy_our_own(receipt).await.during("importFrom")?;
        self.is_unguarded = false;
        self.reload_and_wait().await
    }
}
