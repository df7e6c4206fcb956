//! Valkey, or Redis, with asynchronous replication and an append-only file.

use std::{collections::BTreeMap, fmt::Write, process::Command, time::Duration};

use redis::aio::MultiplexedConnection;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{Context, Driver, promptly, write_run_file};
use crate::{
    agent::{During, Error, Result, inputs::Accounts, process::Signal},
    api::{
        engine::Coordination,
        protocol::{Quorum, RUN_DIRECTORY, Settings},
    },
    plan::tablet::{Observation, Outcome},
};

const PORT: &str = "6379";
/// A replica of a port where nobody listens is read-only, keeps its offset, and serves no replicas of its own.
const NOWHERE: [&str; 2] = ["127.0.0.1", "1"];
/// More replicas than any shard has.
const NEVER: &str = "1000";
const CATCH_UP: Duration = Duration::from_secs(2);
const DEFAULTS: [(&str, &str); 4] =
    [("save", ""), ("repl-diskless-sync-delay", "0"), ("repl-backlog-size", "16mb"), ("repl-timeout", "15")];
const APP_RIGHTS: [&str; 6] = ["~*", "&*", "+@all", "-@admin", "+client|list", "+config|get"];

pub struct Valkey {
    context: Context,
    connection: Option<MultiplexedConnection>,
    /// The accounts that the running server knows.
    accounts: Accounts,
    /// Whether its offset means anything. One that starts from its file has forgotten it.
    placed: bool,
}

type Info = BTreeMap<String, String>;

fn number(info: &Info, field: &str) -> u64 {
    info.get(field).and_then(|value| value.parse().ok()).unwrap_or(0)
}

fn is(info: &Info, field: &str, value: &str) -> bool {
    info.get(field).is_some_and(|own| own == value)
}

fn program() -> &'static str {
    let on_path = |name: &&str| {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|directory| directory.join(name).exists())
    };
    ["valkey-server", "redis-server"].into_iter().find(on_path).unwrap_or("valkey-server")
}

fn quote(word: &str) -> String {
    let escaped = word.bytes().map(|byte| {
        if byte.is_ascii_graphic() && !b"\"\\".contains(&byte) {
            char::from(byte).to_string()
        } else {
            format!("\\x{byte:02x}")
        }
    });
    format!("\"{}\"", escaped.collect::<String>())
}

/// A line of the configuration file. Only a few settings take several words.
fn line(name: &str, value: &str) -> String {
    let several = [
        "save",
        "client-output-buffer-limit",
        "oom-score-adj-values",
        "latency-tracking-info-percentiles",
        "loadmodule",
    ]
    .contains(&name)
        || name.starts_with("shutdown-on-");
    let words: Vec<String> =
        if several && !value.is_empty() { value.split_whitespace().map(quote).collect() } else { vec![quote(value)] };
    format!("{name} {}\n", words.join(" "))
}

fn hashed(password: &str) -> String {
    format!("#{}", hex::encode(Sha256::digest(password)))
}

impl Valkey {
    async fn query<T: redis::FromRedisValue>(&mut self, words: &[&str]) -> Result<T> {
        // Taken for the call, so that one which fails or is dropped leaves no stale connection behind.
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let client = redis::Client::open(format!("unix://{RUN_DIRECTORY}/valkey.sock")).during("connecting")?;
                let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
                let mut connection =
                    client.get_multiplexed_async_connection_with_config(&config).await.during("connecting")?;
                redis::cmd("AUTH")
                    .arg(&self.accounts.admin.password)
                    .exec_async(&mut connection)
                    .await
                    .during("AUTH")?;
                connection
            }
        };
        let answer = redis::Cmd::new().arg(words).query_async(&mut connection).await;
        self.connection = Some(connection).filter(|_| answer.as_ref().err().is_none_or(|error| error.code().is_some()));
        answer.during(&words[..words.len().min(2)].join(" "))
    }

    async fn command(&mut self, words: &[&str]) -> Result {
        self.query::<redis::Value>(words).await.map(drop)
    }

    async fn info(&mut self) -> Result<Info> {
        let text: String = self.query(&["INFO", "replication", "persistence"]).await?;
        Ok(text
            .lines()
            .filter_map(|line| line.split_once(':'))
            .map(|(field, value)| (field.into(), value.into()))
            .collect())
    }

    async fn wait_until(&mut self, condition: impl Fn(&Info) -> bool) -> Result {
        while !self.info().await.is_ok_and(|info| condition(&info)) {
            self.context.while_alive().await?;
        }
        Ok(())
    }

    fn render(&self) -> String {
        let (Accounts { admin, app }, data) = (&self.accounts, self.context.volume.data());
        let ours = [
            ("port", PORT),
            ("protected-mode", "no"),
            ("unixsocket", &format!("{RUN_DIRECTORY}/valkey.sock")),
            ("dir", &data.to_string_lossy()),
            ("appendonly", "yes"),
            ("masterauth", &admin.password),
            ("min-replicas-max-lag", "3"),
            ("min-replicas-to-write", NEVER),
        ];
        let users = self.context.inputs.settings.config.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut file: String =
            DEFAULTS.into_iter().chain(users).chain(ours).map(|(name, value)| line(name, value)).collect();
        let _ = writeln!(file, "replicaof {}", NOWHERE.join(" "));
        let _ = writeln!(file, "user default on {} ~* &* +@all", hashed(&admin.password));
        let _ = writeln!(file, "user {} on {} {}", quote(&app.username), hashed(&app.password), APP_RIGHTS.join(" "));
        file
    }

    async fn close_sessions(&mut self) -> Result {
        for kind in ["normal", "pubsub"] {
            self.command(&["CLIENT", "KILL", "TYPE", kind, "SKIPME", "yes"]).await?;
        }
        Ok(())
    }

    async fn detach(&mut self) -> Result {
        self.command(&["REPLICAOF", NOWHERE[0], NOWHERE[1]]).await
    }

    /// Follows, and waits until the leader's data is here and on disk. The engine itself drops what has diverged.
    async fn synchronise(&mut self, address: &str, term: u64) -> Result {
        self.follow(address, term).await?;
        self.wait_until(|info| {
            is(info, "master_link_status", "up")
                && number(info, "aof_rewrite_in_progress") + number(info, "aof_rewrite_scheduled") == 0
        })
        .await?;
        self.placed = true;
        Ok(())
    }
}

impl Driver for Valkey {
    fn new(context: Context) -> Self {
        Self { accounts: context.inputs.accounts.clone(), context, connection: None, placed: false }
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
        self.context.guard_version(program(), |[written, _], [own, _]| own >= written).await?;
        (self.accounts, self.connection, self.placed) = (self.context.inputs.accounts.clone(), None, false);
        let config = write_run_file("valkey.conf", &self.render())?;
        self.context.spawn(Command::new(program()).arg(config))?;
        self.wait_until(|info| is(info, "loading", "0")).await.map(|()| Outcome::Done)
    }

    async fn stop(&mut self) -> Result {
        self.context.signal_and_wait(Signal::TERM).await;
        Ok(())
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
        // The engine has no word for "back to the default", so a server without the setting is asked what that is.
        for dropped in before.config.keys().filter(|name| !self.context.inputs.settings.config.contains_key(*name)) {
            config.insert(dropped.clone(), self.default_of(dropped).await?);
        }
        let changed = config.iter().filter(|(name, value)| before.config.get(*name) != Some(value));
        let words: Vec<&str> = ["CONFIG", "SET"]
            .into_iter()
            .chain(changed.flat_map(|(name, value)| [name.as_str(), value.as_str()]))
            .collect();
        // One command takes all of them or none.
        if words.len() > 2 { self.command(&words).await } else { Ok(()) }
    }

    async fn apply_accounts(&mut self, _: bool) -> Result {
        let accounts = self.context.inputs.accounts.clone();
        if accounts == self.accounts {
            return Ok(());
        }
        let password = hashed(&accounts.app.password);
        self.command(
            &[&["ACL", "SETUSER", &accounts.app.username, "on", "resetpass", &password], &APP_RIGHTS[..]].concat(),
        )
        .await?;
        self.command(&["CONFIG", "SET", "masterauth", &accounts.admin.password]).await?;
        self.command(&["ACL", "SETUSER", "default", "resetpass", &hashed(&accounts.admin.password)]).await?;
        let before = std::mem::replace(&mut self.accounts, accounts);
        if before.app.username == self.accounts.app.username {
            Ok(())
        } else {
            self.command(&["ACL", "DELUSER", &before.app.username]).await
        }
    }

    async fn clone_from(&mut self, address: &str, term: u64) -> Result {
        self.start(false).await?;
        self.synchronise(address, term).await
    }

    async fn rewind(&mut self, address: &str, term: u64) -> Result {
        self.synchronise(address, term).await
    }

    async fn follow(&mut self, address: &str, _: u64) -> Result {
        self.command(&["REPLICAOF", address, PORT]).await
    }

    async fn measure(&mut self) -> Result<Option<u64>> {
        promptly(async {
            self.observe().await?;
            self.command(&["CONFIG", "SET", "min-replicas-to-write", NEVER]).await?;
            self.detach().await?;
            let offset = number(&self.info().await?, "master_repl_offset");
            Ok(self.placed.then_some(offset))
        })
        .await
    }

    async fn promote(&mut self, term: u64, quorum: &Quorum, _: bool) -> Result {
        self.command(&["REPLICAOF", "NO", "ONE"]).await?;
        self.placed = true;
        self.set_quorum(term, quorum).await
    }

    /// The engine's own guard backs the lease up, should the agent freeze. With one follower it would stop writes
    /// whenever that is down.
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
        let caught_up = |info: &Info| {
            info.iter()
                .filter(|(field, _)| field.strip_prefix("slave").is_some_and(|index| index.parse::<u32>().is_ok()))
                .all(|(_, replica)| has_all(replica))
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
        if let Some((_, value)) = DEFAULTS.iter().find(|(default, _)| *default == name) {
            return Ok(value.to_string());
        }
        let socket = format!("{RUN_DIRECTORY}/defaults.sock");
        let blank = self.context.processes.spawn(
            Command::new(program()).args([
                "--port",
                "0",
                "--save",
                "",
                "--dir",
                RUN_DIRECTORY,
                "--unixsocket",
                &socket,
            ]),
            false,
        )?;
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
                    return values.pop().ok_or_else(|| Error(format!("{name} has no default")));
                }
                tokio::time::sleep(super::POLL).await;
            }
            Err(blank.failure().await)
        };
        let _guard = blank.kill_on_drop();
        ask.await
    }
}
