//! A physical copy of another server, which goes on following it.

use std::fs;

use super::{client, uri};
use crate::{
    agent::{
        During, Error, Result,
        engine::{
            postgres::{Postgres, RULES, config, slots},
            write_run_file,
        },
    },
    api::{
        import::{Reception, Standby, Upstream},
        pod_layout::RUN_DIRECTORY,
    },
};

const PASSFILE: &str = "import-pgpass";
/// A tablet that has this little left to apply has caught up.
const NEAR: u64 = 16 << 20;
/// Longer than a server that commits asynchronously keeps a write to itself.
const QUIET_MILLISECONDS: u64 = 2000;

/// Every message of the server says where its log ends, and it answers a question every five seconds.
const RECEPTION: &str = "SELECT latest_end_lsn - '0/0', pg_last_wal_replay_lsn() - '0/0',
    (1000 * extract(epoch FROM last_msg_receipt_time))::int8, (1000 * extract(epoch FROM clock_timestamp()))::int8
    FROM pg_stat_wal_receiver WHERE status = 'streaming' AND latest_end_lsn IS NOT NULL";

/// Where the server's log has ended, and since when.
#[derive(Clone, Copy)]
pub struct Lull {
    end: u64,
    since: u64,
}

impl Postgres {
    fn server_outside(&self) -> Result<&Upstream> {
        let upstream = self.context.inputs.access.import_from.as_ref();
        upstream.ok_or_else(|| Error("importFrom: its Secret has not reached this pod".into()))
    }

    pub(in crate::agent::engine::postgres) async fn copy_physically(&mut self) -> Result {
        let [own, _] = self.context.guard_version(&RULES).await?;
        self.context.volume.prepare()?;
        let upstream = self.server_outside()?;
        let replication = Upstream { uri: format!("{}&replication=true", upstream.uri), ..upstream.clone() };
        let major =
            self.ask_upstream::<u32>(&replication, "SHOW server_version_num").await.during("importFrom")? / 10000;
        if major != own {
            return Err(Error(format!(
                "importFrom: the server runs PostgreSQL {major} and the image has {own}; use an image of {major}, or method Dump"
            )));
        }
        let (mut backup, data) = (client("pg_basebackup", upstream)?, self.context.volume.data());
        backup.args(["--checkpoint=fast", "--wal-method=stream", "--no-manifest", "--pgdata"]).arg(&data);
        self.context.processes.run(&mut backup, true).await.during("importFrom")?;
        // It names that server's files, archive and standbys.
        fs::write(data.join("postgresql.conf"), "").during("clearing the server's settings")
    }

    /// Nothing, while the server is unknown.
    pub(in crate::agent::engine::postgres) fn connection_to_server(&self) -> String {
        let name = slots::name(&self.context.tablet.name);
        // A standby that has fallen behind would seem to have stopped writing. Version 13 cannot ask for a primary.
        let can_ask = self.context.version.is_some_and(|[major, _]| major >= 14);
        let primary = if can_ask { "&target_session_attrs=primary" } else { "" };
        let with_login = |upstream| {
            format!("{}&passfile={RUN_DIRECTORY}/{PASSFILE}&application_name={name}{primary}", uri(upstream))
        };
        self.server_outside().map(with_login).unwrap_or_default()
    }

    pub(in crate::agent::engine::postgres) fn write_login_to_server(&self) -> Result {
        let Some(upstream) = &self.context.inputs.access.import_from else { return Ok(()) };
        super::write_authority(upstream)?;
        write_run_file(PASSFILE, &config::passfile_line("*", &upstream.password)).map(drop)
    }

    pub(in crate::agent::engine::postgres) async fn reception(&mut self) -> Result<Reception> {
        let last = self.lull.take();
        let Ok([end, replayed, heard_at, now]) = self.upkeep().await?.numbers(RECEPTION).await else {
            return Ok(Reception::Detached);
        };
        if self.context.situation.standby == Some(Standby::CuttingOver) {
            self.lull = Some(last.filter(|lull| lull.end == end).unwrap_or(Lull { end, since: now }));
        }
        let is_quiet = self.lull.is_some_and(|lull| heard_at >= lull.since + QUIET_MILLISECONDS);
        Ok(match end.saturating_sub(replayed) {
            0 if is_quiet => Reception::Complete,
            ..=NEAR => Reception::CaughtUp,
            _ => Reception::Behind,
        })
    }
}
