//! PgBouncer's process, and the commands that steer it. It decides nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::process::Command;
use std::time::Duration;

use futures::future::select;
use protocol::pooler::{POOL_SIZE, PORT, PoolerConfig, Verifiers};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::time::{Instant, sleep};

use super::config;
use super::console::{Console, Row};
use super::sharing::{Pool, Share};
use crate::driver::{is_on_path, write_run_file};
use crate::process::{Child, Processes};
use crate::tls::Files;
use crate::{During, Error, Result};

const PROGRAM: &str = "pgbouncer";
/// The first version that loads new certificates without a restart.
const OLDEST: [u32; 2] = [1, 17];
/// The PgBouncer that checks a config listens on no address; this port only gives its Unix socket another name.
const CONFIG_CHECK_PORT: u16 = PORT + 1;
const POLL: Duration = Duration::from_millis(5);
/// A server login that takes longer than this is assumed to be to a lost leader.
const LOGIN: Duration = Duration::from_millis(250);
/// Time for waiting clients to get connections to the new leader.
const CATCH_UP: Duration = Duration::from_millis(300);
/// PgBouncer looks for timeouts three times a second.
const CUTTING: Duration = Duration::from_secs(1);
/// How long a connection lasts while other pools are short of them.
const RECLAIM_SECONDS: &str = "1";

pub struct Bouncer {
    processes: Processes,
    pod: String,
    version: [u32; 2],
    /// The last configuration that PgBouncer accepted.
    pooler_config: Option<PoolerConfig>,
    verifiers: Verifiers,
    leader: Option<String>,
    running: Option<(Child, Console)>,
}

impl Bouncer {
    pub fn new(processes: Processes, pod: &str) -> Self {
        // Each client takes a file, and some runtimes start a container with room for only 1,024.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let (pod, verifiers) = (pod.into(), Verifiers::new());
        Self { processes, pod, version: OLDEST, pooler_config: None, verifiers, leader: None, running: None }
    }

    pub fn settings(&self) -> Option<BTreeMap<String, String>> {
        self.pooler_config.as_ref().map(|it| it.config.clone())
    }

    /// A reload would apply the settings up to a bad one and say so only in the log, so a second PgBouncer tries them.
    pub async fn objection_to(&mut self, pooler_config: &PoolerConfig) -> Result<Option<String>> {
        self.read_version().await?;
        pooler_config.certificates.iter().try_for_each(Files::write_certificates)?;
        let draft = write_run_file("trial.ini", &config::config_check(pooler_config, self.version, CONFIG_CHECK_PORT))?;
        let child = self.processes.spawn(Command::new(PROGRAM).arg(draft), false)?;
        let _guard = child.kill_on_drop();
        match await_console(&child, CONFIG_CHECK_PORT).await {
            Some(_) => Ok(None),
            None => Ok(Some(complaint(&child).await)),
        }
    }

    async fn read_version(&mut self) -> Result {
        if !is_on_path(PROGRAM) {
            return Err(Error::Failed(format!("the image has no {PROGRAM} on its PATH; correct pooler.image")));
        }
        let output = self.processes.run(Command::new(PROGRAM).arg("--version"), false).await?;
        let number = output.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        let parts: Vec<u32> = number.unwrap_or_default().split('.').map_while(|part| part.parse().ok()).collect();
        match parts[..] {
            [major, minor, ..] if [major, minor] >= OLDEST => self.version = [major, minor],
            _ => {
                return Err(Error::Failed(format!(
                    "PgBouncer is older than {}.{}; correct pooler.image",
                    OLDEST[0], OLDEST[1]
                )));
            }
        }
        Ok(())
    }

    pub fn forwards_cancels(&self) -> bool {
        self.version >= config::FORWARDS_CANCELS_SINCE
    }

    pub async fn take(&mut self, pooler_config: PoolerConfig) -> Result {
        self.pooler_config = Some(pooler_config);
        self.load_files().await
    }

    /// Returns whether PgBouncer had to reload.
    pub async fn take_verifiers(&mut self, verifiers: Verifiers) -> Result<bool> {
        let before = std::mem::replace(&mut self.verifiers, verifiers);
        let differ = |pooler_config: &PoolerConfig| {
            config::users(pooler_config, &before) != config::users(pooler_config, &self.verifiers)
        };
        if !self.pooler_config.as_ref().is_some_and(differ) {
            return Ok(false);
        }
        self.load_files().await.map(|()| true)
    }

    async fn load_files(&self) -> Result {
        let Some(pooler_config) = &self.pooler_config else { return Ok(()) };
        write_run_file(config::USERS_FILE, &config::users(pooler_config, &self.verifiers))?;
        write_run_file(config::RULES_FILE, &config::rules(pooler_config, &self.verifiers))?;
        if self.running.is_none() {
            return Ok(());
        }
        self.hold_logins().await?;
        self.reload().await
    }

    /// `PAUSE` and `RELOAD` close a connection that is logging in. PgBouncer takes that for a failed login, and refuses
    /// new queries until the next one succeeds. So this first stops pools from growing.
    async fn hold_logins(&self) -> Result {
        self.set(POOL_SIZE, "1").await?;
        let began = Instant::now();
        let is_logging_in = |pool: &Row| pool.get("sv_login").is_some_and(|count| count != "0");
        while began.elapsed() < LOGIN && self.console()?.show("POOLS").await?.iter().any(is_logging_in) {
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn set(&self, setting: &str, value: &str) -> Result {
        self.command(&format!("SET {setting} = '{}'", value.replace('\'', "''"))).await
    }

    fn setting(&self, name: &str) -> Option<&str> {
        config::settings(self.pooler_config.as_ref()?, self.version).get(name).copied()
    }

    /// Undoes a temporary `SET`. Every setting that we change this way is in our file, or defaults to 0.
    async fn restore(&self, setting: &str) -> Result {
        self.set(setting, self.setting(setting).unwrap_or("0")).await
    }

    fn write_settings(&self) -> Result<PathBuf> {
        let pooler_config = self
            .pooler_config
            .as_ref()
            .ok_or_else(|| Error::Failed("it has no settings that PgBouncer takes".into()))?;
        write_run_file(
            "pgbouncer.ini",
            &config::serving(pooler_config, self.version, &self.pod, self.leader.as_deref()),
        )
    }

    async fn reload(&self) -> Result {
        self.write_settings()?;
        self.command("RELOAD").await
    }

    fn console(&self) -> Result<&Console> {
        self.running.as_ref().map(|(_, console)| console).ok_or_else(|| Error::Failed("PgBouncer does not run".into()))
    }

    async fn command(&self, command: &str) -> Result {
        self.console()?.run(command).await.map(drop)
    }

    pub async fn ping(&self) -> Result {
        self.command("SHOW VERSION").await
    }

    pub async fn start(&mut self) -> Result {
        let child = self.processes.spawn(Command::new(PROGRAM).arg(self.write_settings()?), true)?;
        let Some(console) = await_console(&child, PORT).await else {
            return Err(Error::Failed(complaint(&child).await));
        };
        self.running = Some((child, console));
        self.pause().await
    }

    /// Waits until PgBouncer exits, or for ever if it is not running.
    pub async fn ended(&self) -> Error {
        match &self.running {
            Some((child, _)) => child.failure().await,
            None => std::future::pending().await,
        }
    }

    pub async fn kill(&mut self) {
        self.running = None;
        self.processes.kill_all().await;
    }

    /// `PAUSE` answers only once every transaction has ended, and has no timeout. So this sends two: the second is
    /// refused at once, which shows that the first is in force. Closing the connection does not undo a pause.
    pub async fn pause(&self) -> Result {
        let (one, other) = tokio::try_join!(Console::open(PORT), Console::open(PORT))?;
        self.hold_logins().await?;
        let (one, other) = (pin!(one.pause()), pin!(other.pause()));
        let (was_first, later) = select(one, other).await.into_inner();
        // Otherwise the second `PAUSE` could arrive after the next `RESUME`.
        if was_first? {
            later.await?;
        }
        self.restore(POOL_SIZE).await
    }

    pub async fn turn_away(&self) -> Result {
        self.set("query_wait_timeout", "0.001").await
    }

    pub async fn resume(&mut self, leader: &str) -> Result {
        // The address comes from the record and goes into a config file, so it has to be validated.
        leader.parse::<IpAddr>().during("reading the leader's address")?;
        if self.leader.as_deref() != Some(leader) {
            self.leader = Some(leader.into());
            self.reload().await?;
        }
        self.command("RESUME").await
    }

    /// The connections to share out and the size of an idle pool. `None` if the user has sized the pools.
    pub fn budget(&self) -> Option<(u64, u64)> {
        self.pooler_config.as_ref()?.connections.zip(self.setting(POOL_SIZE)?.parse().ok())
    }

    pub async fn pools(&self) -> Result<Vec<Pool>> {
        let pool = |row: &Row| {
            let sum = |columns: &[&str]| columns.iter().filter_map(|name| row.get(*name)?.parse::<u64>().ok()).sum();
            let open = sum(&["sv_active", "sv_being_canceled", "sv_idle", "sv_used", "sv_tested", "sv_login"]);
            Pool { open, wanted: sum(&["sv_active", "cl_waiting"]) }
        };
        Ok(self.console()?.show("POOLS").await?.iter().map(pool).collect())
    }

    /// A smaller size alone closes no connection that goes from one waiting client straight to the next.
    pub async fn resize(&self, share: Share) -> Result {
        self.set(POOL_SIZE, &share.pool_size.to_string()).await?;
        for setting in ["server_idle_timeout", "server_lifetime"] {
            let uses_each_once = setting == "server_lifetime" && self.setting(setting) == Some("0");
            if share.reclaims && !uses_each_once {
                self.set(setting, RECLAIM_SECONDS).await?;
            } else {
                self.restore(setting).await?;
            }
        }
        Ok(())
    }

    /// The server address of each connection that a client is using.
    pub async fn busy_connections(&self) -> Result<Vec<String>> {
        let servers = self.console()?.show("SERVERS").await?.into_iter();
        let active = servers.filter(|server| server.get("state").is_some_and(|state| state == "active"));
        Ok(active.filter_map(|mut server| server.remove("addr")).collect())
    }

    /// Ends the queries that are stranded on an earlier leader with a brief `query_timeout`, since `KILL` would drop
    /// every client. That timeout also hits queued clients, so the pool first grows to let them through.
    pub async fn cut_off(&self, age: Duration) -> Result {
        let called = Instant::now();
        if let Some(size) = self.setting(POOL_SIZE).and_then(|size| size.parse::<usize>().ok()) {
            self.set(POOL_SIZE, &(size + self.stranded().await?.min(size)).to_string()).await?;
            sleep(CATCH_UP).await;
        }
        // This closes the idle connections of `Session` mode.
        self.set("server_fast_close", "1").await?;
        let began = Instant::now();
        while began.elapsed() < CUTTING && self.stranded().await? > 0 {
            // The timeout stays at the time since the pause, so only queries from before the pause reach it.
            self.set("query_timeout", &format!("{:.3}", (age + called.elapsed()).as_secs_f64())).await?;
            sleep(POLL).await;
        }
        for setting in ["query_timeout", "server_fast_close", POOL_SIZE] {
            self.restore(setting).await?;
        }
        Ok(())
    }

    async fn stranded(&self) -> Result<usize> {
        Ok(self.busy_connections().await?.iter().filter(|address| Some(*address) != self.leader.as_ref()).count())
    }
}

/// `None` if PgBouncer exits before its console opens.
async fn await_console(child: &Child, port: u16) -> Option<Console> {
    while child.is_running() {
        match Console::open(port).await {
            Ok(console) => return Some(console),
            Err(_) => sleep(POLL).await,
        }
    }
    None
}

/// The first error names the setting, and later ones only the file. Lines begin with a time and a process id.
async fn complaint(child: &Child) -> String {
    let lines = child.last_lines().await;
    let first = lines.iter().find_map(|line| line.split_once("] ERROR ").or(line.split_once("] FATAL ")));
    match first {
        Some((_, message)) => format!("PgBouncer says: {}", message.replace("pgbouncer/", "")),
        None => child.failure().await.to_string(),
    }
}
