//! PostgreSQL with streaming replication and quorum commit.

mod config;
mod setup;
mod sql;

use std::{collections::BTreeMap, fs, process::Command, time::Duration};

use tokio::time::{Instant, timeout};

use self::{
    config::{FLOORS, Role},
    sql::Session,
};
use super::{Context, Driver, promptly, write_run_file};
use crate::{
    agent::{During, Error, Result, process::Signal},
    api::{
        engine::Coordination,
        protocol::{Quorum, Settings},
    },
    plan::tablet::{Observation, Outcome},
};

/// A clean shutdown waits for every follower, dead ones too.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(3);
/// How long after running out of log a standby may take to open, before it never will.
const OPENING_PATIENCE: Duration = Duration::from_secs(5);
/// An open session still answers when the postmaster hangs; only a new one shows that.
const NEW_SESSION_EVERY: Duration = Duration::from_millis(900);
/// How long replay must stand still to be at its end, when the log ends in part of a record.
const REPLAY_STILL: Duration = Duration::from_millis(150);

const OBSERVE: &str = "SELECT (NOT pg_is_in_recovery())::int,
    (SELECT count(*) FROM pg_stat_wal_receiver WHERE status = 'streaming'),
    CASE WHEN pg_is_in_recovery() THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) ELSE pg_current_wal_flush_lsn() END - '0/0',
    CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END - '0/0'";

/// Whether no receiver is left and replay has run out of log, and how far both got.
const AT_REST: &str = "SELECT (current_setting('primary_conninfo') = '' AND NOT EXISTS (SELECT FROM pg_stat_wal_receiver)
        AND EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'startup' AND wait_event = 'RecoveryRetrieveRetryInterval'))::int,
    coalesce(pg_last_wal_receive_lsn() - '0/0', 0), pg_last_wal_replay_lsn() - '0/0'";

pub struct Postgres {
    context: Context,
    role: Role,
    /// Settings that this run has above the configured value, in order to replay its log.
    floors: BTreeMap<&'static str, u32>,
    session: Option<Session>,
    knocked: Instant,
}

impl Postgres {
    async fn session(&mut self) -> Result<&Session> {
        let session = match self.session.take().filter(|session| !session.is_closed()) {
            Some(session) => session,
            None => Session::open(None, &self.context.inputs.accounts.admin).await.map_err(sql::explain)?,
        };
        Ok(self.session.insert(session))
    }

    async fn execute(&mut self, sql: &str) -> Result {
        self.session().await?.row(sql).await.map(drop)
    }

    async fn guard_version(&self) -> Result {
        // The image cannot change under a running agent.
        if self.context.engine.is_some() {
            return Ok(());
        }
        self.context.guard_version("postgres", |[written, _], [own, _]| written == own).await
    }

    fn render(&self, role: &Role) -> String {
        let inputs = &self.context.inputs;
        config::render(
            &self.context.volume.data(),
            &self.context.tablet.name,
            &inputs.accounts.admin.username,
            role,
            &inputs.settings.config,
            &self.floors,
        )
    }

    fn write_files(&self) -> Result<std::path::PathBuf> {
        let admin = &self.context.inputs.accounts.admin;
        write_run_file("pgpass", &config::passfile(&admin.username, &admin.password))?;
        write_run_file("pg_hba.conf", config::HBA)?;
        // ALTER SYSTEM would win over the spec, and over replication's settings.
        let overrides = self.context.volume.data().join("postgresql.auto.conf");
        if fs::metadata(&overrides).is_ok_and(|file| file.len() > 0) {
            fs::write(overrides, "").during("clearing ALTER SYSTEM settings")?;
        }
        write_run_file("postgresql.conf", &self.render(&self.role))
    }

    fn signal_reload(&self) {
        self.context.engine.iter().for_each(|engine| engine.signal(Signal::HUP));
    }

    fn assume(&mut self, role: Role) -> Result {
        self.role = role;
        self.write_files()?;
        self.signal_reload();
        Ok(())
    }

    fn server(&self, config: &std::path::Path) -> Command {
        let mut command = Command::new("postgres");
        command.arg("-D").arg(self.context.volume.data()).arg(format!("--config-file={}", config.display()));
        command
    }

    async fn launch(&mut self, role: Role) -> Result {
        if self.try_launch(role).await? {
            Ok(())
        } else {
            Err(Error("it needs log that the leader no longer has".into()))
        }
    }

    /// Starts the server and waits until it takes connections. False if it never will, for want of more log.
    async fn try_launch(&mut self, role: Role) -> Result<bool> {
        let (data, standby) = (self.context.volume.data(), matches!(role, Role::Fenced | Role::Following { .. }));
        self.floors = if standby { self.read_floors().await? } else { BTreeMap::new() };
        (self.role, self.session) = (role, None);
        // Nothing else runs on this volume, and after a restart the recorded process id may well be another's.
        for stale in [
            data.join("postmaster.pid"),
            data.join("standby.signal"),
            format!("{}/.s.PGSQL.{}.lock", super::RUN_DIRECTORY, config::PORT).into(),
        ] {
            drop(fs::remove_file(stale));
        }
        if standby {
            fs::write(data.join("standby.signal"), "").during("writing standby.signal")?;
        }
        let mut server = self.server(&self.write_files()?);
        self.context.spawn(&mut server)?;
        // Asking the server instead would fill its log with refusals.
        let accepting = || {
            fs::read_to_string(data.join("postmaster.pid"))
                .is_ok_and(|file| file.lines().nth(7).is_some_and(|state| state.starts_with("ready")))
        };
        let hopeless = if matches!(self.role, Role::Fenced) {
            "waiting for WAL to become available"
        } else {
            "has already been removed"
        };
        let mut stuck_since = None;
        while !accepting() {
            if self.context.engine.as_ref().is_some_and(|engine| engine.has_said(hopeless))
                && stuck_since.get_or_insert_with(Instant::now).elapsed() > OPENING_PATIENCE
            {
                self.context.processes.kill_all().await;
                return Ok(false);
            }
            self.context.while_alive().await?;
        }
        Ok(true)
    }

    async fn read_floors(&self) -> Result<BTreeMap<&'static str, u32>> {
        let control = self
            .context
            .processes
            .run(Command::new("pg_controldata").arg(self.context.volume.data()).env("LC_ALL", "C"), false)
            .await?;
        let config = &self.context.inputs.settings.config;
        let floors = FLOORS.into_iter().filter_map(|(name, label, default)| {
            let logged: u32 = control
                .lines()
                .find_map(|line| line.strip_prefix(label)?.trim_start_matches([':', ' ']).parse().ok())?;
            (logged > config.get(name).map_or(Some(default), |value| value.parse().ok())?).then_some((name, logged))
        });
        Ok(floors.collect())
    }

    /// A history file that was fetched from a leader whose log never arrived would be taken for this server's own.
    fn unreached_histories(&self) -> Option<Vec<std::path::PathBuf>> {
        let files: Vec<_> = fs::read_dir(self.context.volume.data().join("pg_wal")).ok()?.flatten().collect();
        let timeline = |file: &fs::DirEntry| u32::from_str_radix(file.file_name().to_str()?.get(..8)?, 16).ok();
        let newest = files.iter().filter(|file| file.file_name().len() == 24).filter_map(timeline).max()?;
        let unreached = files.iter().filter(|file| {
            file.path().extension().is_some_and(|suffix| suffix == "history") && timeline(file) > Some(newest)
        });
        Some(unreached.map(fs::DirEntry::path).collect()).filter(|paths: &Vec<_>| !paths.is_empty())
    }

    async fn is_writable(&mut self) -> Result<bool> {
        Ok(self.session().await?.numbers("SELECT (NOT pg_is_in_recovery())::int").await? == [1])
    }

    async fn remote(&self, address: &str) -> Result<Session> {
        Session::open(Some(address), &self.context.inputs.accounts.admin)
            .await
            .map_err(sql::explain)
            .during("connecting to the leader")
    }
}

impl Driver for Postgres {
    fn new(context: Context) -> Self {
        Self { context, role: Role::Fenced, floors: BTreeMap::new(), session: None, knocked: Instant::now() }
    }

    fn context(&mut self) -> &mut Context {
        &mut self.context
    }

    fn coordination(&self) -> Coordination {
        Coordination::Replication
    }

    fn is_durable(&self) -> bool {
        true
    }

    async fn initialize(&mut self) -> Result {
        self.create_data().await
    }

    /// A standby stays shut while its log ends within a transaction of over 64 subtransactions.
    async fn start(&mut self, led: bool) -> Result<Outcome> {
        self.guard_version().await?;
        if self.try_launch(Role::Fenced).await? {
            return Ok(Outcome::Done);
        }
        if !led {
            return Ok(Outcome::Stranded);
        }
        // Crash recovery ends that transaction. It adds to the log, which only the log's own writer may do.
        self.launch(Role::Private).await?;
        self.stop().await?;
        self.launch(Role::Fenced).await.map(|()| Outcome::Done)
    }

    async fn start_following(&mut self, address: &str, term: u64) -> Result {
        self.guard_version().await?;
        self.launch(Role::Following { address: address.into(), term }).await
    }

    async fn stop(&mut self) -> Result {
        self.context.signal_and_wait(Signal::INT).await;
        Ok(())
    }

    async fn observe(&mut self) -> Result<Observation> {
        if self.knocked.elapsed() >= NEW_SESSION_EVERY {
            match Session::open(None, &self.context.inputs.accounts.admin).await {
                // Even "too many clients" is an answer.
                Err(error) if error.as_db_error().is_none() => return Err(sql::explain(error)),
                _ => self.knocked = Instant::now(),
            }
        }
        let [writable, receivers, flushed, applied] = self.session().await?.numbers(OBSERVE).await?;
        Ok(Observation {
            writable: writable == 1,
            streaming: receivers > 0,
            flushed,
            applied,
            ..Observation::default()
        })
    }

    async fn reload(&mut self, _: &Settings) -> Result {
        // A running server skips bad settings with a line in its log, and would then fail its next start.
        let draft = write_run_file("draft.conf", &self.render(&self.role))?;
        self.context
            .processes
            .run(Command::new("postgres").args(["-C", "port"]).args(self.server(&draft).get_args()), false)
            .await?;
        self.assume(self.role.clone())
    }

    async fn apply_accounts(&mut self, leading: bool) -> Result {
        self.write_files()?;
        if leading { self.set_accounts().await } else { Ok(()) }
    }

    async fn clone_from(&mut self, address: &str, term: u64) -> Result {
        self.guard_version().await?;
        self.context.volume.prepare()?;
        self.write_files()?;
        let mut backup = Command::new("pg_basebackup");
        backup.args(["--checkpoint=fast", "--wal-method=stream", "--no-password", "--no-manifest"]);
        backup
            .arg("--dbname")
            .arg(config::connection(address, &self.context.inputs.accounts.admin.username))
            .arg("--pgdata")
            .arg(self.context.volume.data());
        self.context.processes.run(&mut backup, true).await?;
        self.launch(Role::Following { address: address.into(), term }).await
    }

    async fn rewind(&mut self, address: &str, term: u64) -> Result {
        // With nothing left to flush, the shutdown records how far replay got, which is what pg_rewind goes by.
        self.execute("CHECKPOINT").await?;
        self.stop().await?;
        // Until the leader has checkpointed, its control file shows the old timeline.
        self.remote(address).await?.row("CHECKPOINT").await?;
        let source =
            format!("{} dbname=postgres", config::connection(address, &self.context.inputs.accounts.admin.username));
        let mut rewind = Command::new("pg_rewind");
        rewind
            .arg("--target-pgdata")
            .arg(self.context.volume.data())
            .arg("--source-server")
            .arg(source)
            .env("LC_ALL", "C");
        if self.context.processes.run(&mut rewind, true).await?.contains("no rewind required") {
            return Err(Error("pg_rewind sees no fork where the terms show one".into()));
        }
        self.launch(Role::Following { address: address.into(), term }).await
    }

    async fn follow(&mut self, address: &str, term: u64) -> Result {
        self.assume(Role::Following { address: address.into(), term })
    }

    async fn can_catch_up(&mut self, address: &str) -> Result<bool> {
        let applied = self.observe().await?.applied;
        // The first eight characters of a segment's name are its timeline.
        let sql = format!(
            "SELECT (min(substr(name, 9)) <= substr(pg_walfile_name('0/1'::pg_lsn + {applied}), 9))::int FROM pg_ls_waldir() WHERE length(name) = 24"
        );
        Ok(self.remote(address).await?.numbers(&sql).await? == [1])
    }

    async fn measure(&mut self) -> Result<Option<u64>> {
        self.assume(Role::Fenced)?;
        if promptly(self.is_writable()).await? {
            // A switchover Job, or somebody, has promoted it. It acknowledges nothing until the agent agrees.
            return Ok(Some(self.observe().await?.flushed));
        }
        promptly(self.execute("SELECT pg_wal_replay_resume()")).await?;
        let (began, mut resting) = (Instant::now(), None);
        loop {
            let [at_rest, received, replayed] =
                promptly(async { self.session().await?.numbers(AT_REST).await }).await?;
            resting = resting.filter(|(position, _)| at_rest == 1 && *position == replayed);
            match resting {
                // The receiver's position is no guide: it falls back in a restart, and may end within a record.
                Some((_, since)) if replayed >= received || Instant::now() >= since + REPLAY_STILL => {
                    return Ok(Some(replayed));
                }
                None if at_rest == 1 => resting = Some((replayed, Instant::now())),
                _ => {}
            }
            if at_rest == 1 && replayed < received {
                // Wakes replay, which may have gone to sleep with received log unread.
                self.signal_reload();
                tokio::time::sleep(REPLAY_STILL / 8).await;
            } else if at_rest == 0 && began.elapsed() > Duration::from_secs(1) {
                // A reader can hold replay up.
                let others = "backend_type = 'client backend' AND pid <> pg_backend_pid()";
                promptly(
                    self.execute(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")),
                )
                .await?;
            }
            self.context.while_alive().await?;
        }
    }

    async fn promote(&mut self, term: u64, quorum: &Quorum, resume: bool) -> Result {
        let leading = Role::Leading { term, quorum: quorum.clone() };
        if resume {
            return self.launch(leading).await;
        }
        if let Some(histories) = self.unreached_histories() {
            self.stop().await?;
            histories.iter().try_for_each(fs::remove_file).during("removing a timeline's history")?;
            self.launch(Role::Fenced).await?;
        }
        self.assume(leading.clone())?;
        if !self.is_writable().await? {
            self.execute("SELECT pg_promote(false)").await?;
        }
        while !self.is_writable().await? {
            self.context.while_alive().await?;
        }
        if !self.floors.is_empty() {
            // Only a leader can lower these, and it came up as a standby.
            self.demote().await?;
            self.launch(leading).await?;
        }
        Ok(())
    }

    async fn set_quorum(&mut self, term: u64, quorum: &Quorum) -> Result {
        self.assume(Role::Leading { term, quorum: quorum.clone() })
    }

    async fn prepare(&mut self) -> Result {
        // In a session of its own, which may be abandoned while it runs.
        Session::open(None, &self.context.inputs.accounts.admin)
            .await
            .map_err(sql::explain)?
            .row("CHECKPOINT")
            .await
            .map(drop)
    }

    /// Only a shutdown ends writes safely: a commit that is cancelled, or let off its wait, looks acknowledged.
    async fn demote(&mut self) -> Result {
        if timeout(SHUTDOWN_PATIENCE, self.stop()).await.is_err() {
            self.suspend().await?;
        }
        Ok(())
    }

    async fn suspend(&mut self) -> Result {
        self.context.signal_and_wait(Signal::QUIT).await;
        Ok(())
    }
}
