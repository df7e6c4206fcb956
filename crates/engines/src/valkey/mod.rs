//! Valkey, or Redis, with asynchronous replication and an append-only file.

mod access;
mod backup;
mod config;
mod health_check;
mod snapshot;
pub mod split;
pub mod statistics;
#[cfg(test)]
mod tests;
mod trim;

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use agent::driver::access::Progress;
use agent::driver::replicate::{self, Replicate};
use agent::driver::statistics::Statistics;
use agent::driver::version::Rules;
use agent::driver::work::{Percent, Work};
use agent::driver::{Context, Driver, POLL, is_on_path, write_run_file};
use agent::inputs::{Account, Accounts, Inputs};
use agent::process::Signal;
use agent::tablet::{Action, HealthCheck, Observation, Outcome};
use agent::volume::remove;
use agent::{During, Error, Result, memory};
use api::engine::Coordination;
use api::pod_settings::Settings;
use protocol::access::{Access, Login};
use protocol::pod_layout::RUN_DIRECTORY;
use protocol::{MaintenanceTask, Quorum};
use redis::RedisResult;
use redis::aio::MultiplexedConnection;
use tokio::time::{Instant, sleep, timeout};

use self::config::{NEVER, NOWHERE, PORT, REPLICATOR};
use self::trim::Tracking;

const CATCH_UP: Duration = Duration::from_secs(2);

pub struct Valkey {
    context: Context,
    connection: Option<MultiplexedConnection>,
    /// The accounts that the running server knows.
    accounts: Accounts,
    /// The TLS configuration that the running server has.
    access: Arc<Access>,
    /// Its named users, each with its line of `ACL LIST` once that has been seen.
    users: BTreeMap<String, (Login, String)>,
    /// The address that it follows.
    leader: Option<String>,
    /// Whether the server's offset may count in an election. After a start it does not, even from a snapshot: a
    /// follower that was down for hours would outrank a leader that has just crashed.
    placed: bool,
    /// Changed settings that need a restart.
    restart_for: Vec<String>,
    /// Its count of writes that were refused for want of memory, as last seen.
    refused: Option<String>,
    /// Whether a write to the append-only file has failed since the file was last rewritten.
    write_failed: bool,
    /// From the promotion of a split's child until its trim begins.
    tracking: Option<Tracking>,
}

type Info = BTreeMap<String, String>;

fn parse_info(text: &str) -> Info {
    text.lines().filter_map(|line| line.split_once(':')).map(|(field, value)| (field.into(), value.into())).collect()
}

fn number(info: &Info, field: &str) -> u64 {
    info.get(field).and_then(|value| value.parse().ok()).unwrap_or(0)
}

fn is(info: &Info, field: &str, value: &str) -> bool {
    info.get(field).is_some_and(|own| own == value)
}

fn is_on_disk(info: &Info) -> bool {
    number(info, "aof_rewrite_in_progress") + number(info, "aof_rewrite_scheduled") == 0
}

fn program() -> &'static str {
    ["valkey-server", "redis-server"].into_iter().find(|name| is_on_path(name)).unwrap_or("valkey-server")
}

/// Whether `CONFIG SET` has refused a setting that only a start applies. The server has one code for all its refusals.
fn needs_restart(refusal: &redis::RedisError) -> bool {
    refusal.detail().is_some_and(|why| why.ends_with("immutable config") || why.ends_with("protected config"))
}

async fn connect(password: &str) -> Result<MultiplexedConnection> {
    let client = redis::Client::open(format!("unix://{RUN_DIRECTORY}/valkey.sock")).during("connecting")?;
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    let mut connection = client.get_multiplexed_async_connection_with_config(&config).await.during("connecting")?;
    redis::cmd("AUTH").arg(password).exec_async(&mut connection).await.during("AUTH")?;
    Ok(connection)
}

impl Valkey {
    async fn query<T: redis::FromRedisValue>(&mut self, words: &[&str]) -> Result<T> {
        self.answer_to(words).await?.during(&words[..words.len().min(2)].join(" "))
    }

    /// Waits while a script runs or data loads. Whoever calls decides how long that may take.
    async fn answer_to<T: redis::FromRedisValue>(&mut self, words: &[&str]) -> Result<RedisResult<T>> {
        loop {
            match self.attempt(words).await? {
                Err(error) if matches!(error.code(), Some("BUSY" | "LOADING")) => sleep(20 * POLL).await,
                answer => return Ok(answer),
            }
        }
    }

    async fn attempt<T: redis::FromRedisValue>(&mut self, words: &[&str]) -> Result<RedisResult<T>> {
        // Taken for the call, so that one which fails or is dropped leaves no stale connection behind.
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => connect(&self.accounts.admin.password).await?,
        };
        let answer = redis::Cmd::new().arg(words).query_async(&mut connection).await;
        // An error without a code is the connection's, not the server's.
        let is_usable = answer.as_ref().err().is_none_or(|error| error.code().is_some());
        self.connection = is_usable.then_some(connection);
        Ok(answer)
    }

    async fn command(&mut self, words: &[&str]) -> Result {
        self.query::<redis::Value>(words).await.map(drop)
    }

    async fn info(&mut self) -> Result<Info> {
        self.info_on(&["replication", "persistence"]).await
    }

    async fn info_on(&mut self, sections: &[&str]) -> Result<Info> {
        let text: String = self.query(&[&["INFO"], sections].concat()).await?;
        Ok(parse_info(&text))
    }

    async fn wait_until(&mut self, condition: impl Fn(&Info) -> bool) -> Result {
        while !self.info().await.is_ok_and(|info| condition(&info)) {
            self.context.while_alive().await?;
        }
        Ok(())
    }

    /// Sets the user for replication. A leader with an older agent has no such user, so the admin is used.
    async fn set_login(&mut self) -> Result {
        let older = matches!(self.context.driver_inputs.leader, Some((_, None)));
        let Account { username, password } =
            if older { self.accounts.admin.clone() } else { self.accounts.derived(REPLICATOR) };
        self.command(&["CONFIG", "SET", "masteruser", &username, "masterauth", &password]).await
    }

    /// Whether the server has ended, and Valkey's own checker rejects a file that it was appending to. Given the whole
    /// manifest, the checker of version 9 rejects every base file.
    async fn has_damaged_file(&self) -> bool {
        if self.context.engine.as_ref().is_none_or(|engine| engine.is_running()) {
            return false;
        }
        let files = std::fs::read_dir(self.context.volume.data().join("appendonlydir")).into_iter().flatten().flatten();
        for file in files.filter(|file| file.file_name().as_encoded_bytes().ends_with(b".incr.aof")) {
            let mut check = Command::new(program().replace("server", "check-aof"));
            let Ok(checker) = self.context.processes.spawn(check.arg(file.path()), true) else { return false };
            let _guard = checker.kill_on_drop();
            if checker.wait().await == 1 {
                return true;
            }
        }
        false
    }

    async fn close_sessions(&mut self) -> Result {
        for kind in ["normal", "pubsub"] {
            self.command(&["CLIENT", "KILL", "TYPE", kind, "SKIPME", "yes"]).await?;
        }
        Ok(())
    }

    async fn detach(&mut self) -> Result {
        self.leader = None;
        self.command(&["REPLICAOF", NOWHERE[0], NOWHERE[1]]).await
    }

    /// Waits until the server has copied the one that it follows, or has not been receiving for a while.
    async fn await_copy(&mut self) -> Result {
        let mut receiving_at = Instant::now();
        while let info = self.info().await?
            && !is(&info, "master_link_status", "up")
            && receiving_at.elapsed() < CATCH_UP
        {
            if is(&info, "master_sync_in_progress", "1") {
                receiving_at = Instant::now();
            }
            self.context.while_alive().await?;
        }
        Ok(())
    }

    /// Follows, and waits until the leader's data is here and on disk. The engine itself drops what has diverged.
    async fn synchronise(&mut self, address: &str, term: u64) -> Result {
        self.follow(address, term).await?;
        self.wait_until(|info| is(info, "master_link_status", "up") && is_on_disk(info)).await?;
        self.placed = true;
        Ok(())
    }
}

impl Driver for Valkey {
    fn new(context: Context) -> Self {
        Self {
            accounts: context.inputs.accounts.clone(),
            access: Arc::default(),
            users: BTreeMap::new(),
            leader: None,
            context,
            connection: None,
            placed: false,
            restart_for: Vec::new(),
            refused: None,
            write_failed: false,
            tracking: None,
        }
    }

    fn context(&mut self) -> &mut Context {
        &mut self.context
    }

    fn coordination(&self) -> Coordination {
        Coordination::Replication
    }

    fn is_durable(&self) -> bool {
        false
    }

    async fn initialize(&mut self) -> Result {
        self.start(false).await?;
        self.placed = true;
        Ok(())
    }

    async fn start(&mut self, _: bool) -> Result<Outcome> {
        // A newer major version writes files that an older one cannot read.
        let rules = Rules { program: program(), oldest: [7, 0], can_open: |[written, _], [own, _]| own >= written };
        let version = self.context.guard_version(&rules).await?;
        (self.accounts, self.connection, self.placed) = (self.context.inputs.accounts.clone(), None, false);
        (self.restart_for, self.refused) = (Vec::new(), None);
        (self.access, self.leader) = (self.context.inputs.access.clone(), None);
        self.users = self.access.users.iter().map(|user| (user.name.clone(), (user.clone(), String::new()))).collect();
        let (data, settings) = (self.context.volume.data(), self.context.inputs.settings.config.clone());
        let from_snapshot = snapshot::take(&data)?;
        let file = config::render(&data, &self.accounts, &self.access, &settings, memory::limit(), from_snapshot);
        self.context.spawn(Command::new(program()).arg(write_run_file("valkey.conf", &file)?))?;
        if let Err(error) = self.wait_until(|info| is(info, "loading", "0")).await {
            // With nobody to copy from, the file stays where its owner can repair it.
            let can_copy = self.context.driver_inputs.leader.is_some();
            return if can_copy && self.has_damaged_file().await { Ok(Outcome::NeedsReclone) } else { Err(error) };
        }
        self.context.note_version(version).await?;
        if !settings.contains_key("save") {
            remove(&data.join(snapshot::FILE)).during("removing the snapshot")?;
        }
        if from_snapshot {
            // Until the new file is whole, a crash falls back on the old one, so nothing may be written before.
            self.command(&["CONFIG", "SET", "appendonly", "yes"]).await?;
            self.wait_until(is_on_disk).await?;
            if !is(&self.info().await?, "aof_last_bgrewrite_status", "ok") {
                return Err(Error::Failed("it could not write its append-only file".into()));
            }
        }
        Ok(Outcome::Done)
    }

    async fn stop(&mut self) -> Result {
        // The server would wait for the journal's connection, which never acknowledges an offset.
        let admin = self.accounts.admin.username.clone();
        drop(timeout(CATCH_UP, self.attempt::<u32>(&["CLIENT", "KILL", "TYPE", "replica", "USER", &admin])).await);
        // A lone tablet has no offset to keep, and one that is still loading has nothing to save.
        let has_offset = self.placed && !self.context.driver_inputs.peers.is_empty();
        // The server answers only if it cannot shut down.
        let saving = has_offset
            && matches!(self.attempt::<()>(&["SHUTDOWN", "SAVE"]).await, Ok(Err(error)) if error.code().is_none());
        match &self.context.engine {
            Some(engine) if saving && engine.wait().await == 0 => snapshot::mark(&self.context.volume.data()),
            _ => {
                self.context.signal_and_wait(Signal::TERM).await;
                Ok(())
            }
        }
    }

    async fn observe(&mut self) -> Result<Observation> {
        let info = self.info().await?;
        let (writable, streaming) = (is(&info, "role", "master"), is(&info, "master_link_status", "up"));
        self.placed |= streaming;
        let offset = number(&info, "master_repl_offset");
        Ok(Observation { writable, streaming, flushed: offset, applied: offset, ..Observation::default() })
    }

    async fn reload(&mut self, before: &Settings) -> Result {
        let mut config = self.context.inputs.settings.config.clone();
        // Valkey cannot reset a setting to its default, so a blank server is asked what the default is.
        for dropped in before.config.keys().filter(|name| !self.context.inputs.settings.config.contains_key(*name)) {
            config.insert(dropped.clone(), self.default_of(dropped).await?);
        }
        config.retain(|name, value| before.config.get(name) != Some(value));
        let pairs = config.iter().flat_map(|(name, value)| [name.as_str(), value.as_str()]);
        let words: Vec<&str> = ["CONFIG", "SET"].into_iter().chain(pairs).collect();
        // One command takes all of them or none.
        let result = if config.is_empty() { Ok(()) } else { self.answer_to(&words).await? };
        match result {
            Err(error) if needs_restart(&error) => {
                self.check(&self.context.inputs.settings.config.clone()).await?;
                self.restart_for = config.into_keys().collect();
                Ok(())
            }
            result => result.during("CONFIG SET"),
        }
    }

    async fn check(&mut self, config: &BTreeMap<String, String>) -> Result {
        self.ask_blank_server(config, "port").await.map(drop)
    }

    async fn health_check(&mut self) -> Result<HealthCheck> {
        self.check_health().await
    }

    async fn apply_accounts(&mut self, _: bool) -> Result {
        let accounts = self.context.inputs.accounts.clone();
        if self.accounts.app.username != accounts.app.username {
            self.command(&["ACL", "DELUSER", &self.accounts.app.username.clone()]).await?;
        }
        for (account, rights) in config::users(&accounts) {
            let password = config::hashed(&account.password);
            self.command(&[&["ACL", "SETUSER", &account.username, "on", "resetpass", &password], rights].concat())
                .await?;
        }
        self.accounts = accounts;
        self.set_login().await
    }

    async fn apply_access(&mut self, _: bool) -> Result<Progress> {
        self.bring_access_in_line().await
    }

    fn work_on(&mut self, maintenance: MaintenanceTask, percent: Percent) -> Work {
        Box::pin(split::work_on(self.accounts.admin.password.clone(), maintenance, self.tracking.take(), percent))
    }

    async fn read_statistics(inputs: &Inputs, lag: Option<u64>, figures: &mut Statistics) -> Result {
        figures.lag(lag);
        statistics::read(&inputs.accounts.admin.password, figures).await
    }

    async fn coordinate(&mut self, action: &Action) -> Result<Outcome> {
        replicate::perform(self, action).await
    }
}

impl Replicate for Valkey {
    async fn start_following(&mut self, address: &str, term: u64) -> Result<Outcome> {
        let outcome = self.start(false).await?;
        if outcome == Outcome::Done {
            self.follow(address, term).await?;
        }
        Ok(outcome)
    }

    async fn clone_from(&mut self, address: &str, term: u64) -> Result {
        self.start(false).await?;
        if let Some(follower) = self.context.follower_to_copy() {
            // The leader then sends only what was written since.
            self.follow(&follower, term).await?;
            self.await_copy().await?;
        }
        self.synchronise(address, term).await
    }

    async fn rewind(&mut self, address: &str, term: u64) -> Result {
        self.synchronise(address, term).await
    }

    async fn follow(&mut self, address: &str, _: u64) -> Result {
        self.set_login().await?;
        self.leader = Some(address.into());
        self.command(&["REPLICAOF", address, &config::peer_port(self.access.stage)]).await
    }

    async fn read_final_position(&mut self) -> Result<Option<u64>> {
        // The agent looks for a hung engine only between actions.
        self.context
            .meter()
            .while_working(Duration::from_secs(5), async {
                self.observe().await?;
                self.command(&["CONFIG", "SET", "min-replicas-to-write", NEVER]).await?;
                self.detach().await?;
                let offset = number(&self.info().await?, "master_repl_offset");
                Ok(self.placed.then_some(offset))
            })
            .await?
    }

    async fn promote(&mut self, term: u64, quorum: &Quorum, _: bool) -> Result {
        (self.leader, self.tracking) = (None, None);
        if let Some(order) = self.context.driver_inputs.trim.clone() {
            self.tracking = Some(Tracking::begin(&self.accounts.admin.password, order).await?);
        }
        self.command(&["REPLICAOF", "NO", "ONE"]).await?;
        self.placed = true;
        self.set_quorum(term, quorum).await
    }

    /// `min-replicas-to-write` backs the lease up, should the agent freeze. It is off with a single follower, since it
    /// would stop writes whenever that follower is down.
    async fn set_quorum(&mut self, _: u64, quorum: &Quorum) -> Result {
        let needed = if quorum.members.len() > 1 { quorum.acks } else { 0 };
        self.command(&["CONFIG", "SET", "min-replicas-to-write", &needed.to_string(), "repl-ping-replica-period", "5"])
            .await
    }

    async fn demote(&mut self) -> Result {
        // Pings and expiry would move the offset too.
        self.command(&["CONFIG", "SET", "repl-ping-replica-period", "3600"]).await?;
        self.command(&["CLIENT", "PAUSE", "10000", "WRITE"]).await?;
        let (end, deadline) = (number(&self.info().await?, "master_repl_offset"), Instant::now() + CATCH_UP);
        let has_all = |replica: &String| {
            replica
                .split(',')
                .filter_map(|field| field.strip_prefix("offset=")?.parse().ok())
                .all(|offset: u64| offset >= end)
        };
        let is_journal = |replica: &String| replica.contains(",port=0,");
        let caught_up = |info: &Info| {
            info.iter()
                .filter(|(field, _)| field.strip_prefix("slave").is_some_and(|index| index.parse::<u32>().is_ok()))
                .all(|(_, replica)| has_all(replica) || is_journal(replica))
        };
        self.wait_until(|info| caught_up(info) || Instant::now() >= deadline).await?;
        self.detach().await?;
        self.close_sessions().await?;
        self.command(&["CLIENT", "UNPAUSE"]).await
    }

    async fn suspend(&mut self) -> Result {
        self.command(&["CONFIG", "SET", "min-replicas-to-write", NEVER]).await?;
        self.close_sessions().await
    }
}

impl Valkey {
    /// The value that a setting has when the spec leaves it out.
    async fn default_of(&self, name: &str) -> Result<String> {
        match config::defaults(memory::limit()).remove(name) {
            Some(value) => Ok(value),
            None => self.ask_blank_server(&BTreeMap::new(), name).await,
        }
    }

    /// Starts a server without data or a port, under `config`, and asks it for a setting.
    async fn ask_blank_server(&self, config: &BTreeMap<String, String>, name: &str) -> Result<String> {
        let socket = format!("{RUN_DIRECTORY}/blank.sock");
        let file = format!("{}port 0\nsave \"\"\ndir {RUN_DIRECTORY}\nunixsocket {socket}\n", config::settings(config));
        let blank =
            self.context.processes.spawn(Command::new(program()).arg(write_run_file("blank.conf", &file)?), false)?;
        let ask = async {
            let client = redis::Client::open(format!("unix://{socket}")).during("connecting")?;
            while blank.is_running() {
                if let Ok(mut connection) = client.get_multiplexed_async_connection().await {
                    let mut values: Vec<String> = redis::cmd("CONFIG")
                        .arg("GET")
                        .arg(name)
                        .query_async(&mut connection)
                        .await
                        .during("CONFIG GET")?;
                    return values.pop().ok_or_else(|| Error::Failed(format!("{name} has no default")));
                }
                sleep(POLL).await;
            }
            Err(blank.failure().await)
        };
        let _guard = blank.kill_on_drop();
        ask.await
    }
}
