//! One connection to each engine.

use std::collections::BTreeSet;
use std::process::Stdio;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::FutureExt;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use redis::aio::MultiplexedConnection;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::{Duration, Instant};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::Options;
use crate::tls::{self, Tls};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub enum Session {
    Postgres(tokio_postgres::Client),
    Valkey(MultiplexedConnection, String),
    Etcd(Gateway),
    Scripts(Scripts),
}

pub struct Scripts {
    host: String,
    write: String,
    read: String,
}

impl Scripts {
    async fn run(&self, script: &str, writer: &str, key: u64) -> Result<String> {
        let mut shell = tokio::process::Command::new("sh");
        shell.args(["-ec", script]).envs([("host", self.host.as_str()), ("writer", writer), ("key", &key.to_string())]);
        let shell = shell.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn()?;
        let _group = Group(shell.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
        let output = shell.wait_with_output().await?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr).into()) }
    }
}

/// Ends a client whose time is up, along with its shell.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
    }
}

/// Kept across connections, as by etcd's own client. Each login hashes the password, and a client that logged in at
/// every retry would keep a busy member from finishing any.
static ETCD_TOKEN: Mutex<Option<Token>> = Mutex::const_new(None);
/// A token names a position in the log. After a restore to an earlier one, etcd does not refuse it but waits.
const DOUBT_TOKEN_AFTER: Duration = Duration::from_secs(10);

struct Token {
    text: String,
    /// When it last worked, or a new one was last asked for.
    checked: Instant,
}

async fn kept_token() -> Option<String> {
    let mut kept = ETCD_TOKEN.lock().await;
    let token = kept.as_mut()?;
    if token.checked.elapsed() < DOUBT_TOKEN_AFTER {
        return Some(token.text.clone());
    }
    token.checked = Instant::now();
    None
}

pub struct Gateway {
    sender: http1::SendRequest<Full<Bytes>>,
    token: String,
}

impl Gateway {
    async fn post(&mut self, path: &str, body: Value) -> Result<Value> {
        let mut request = http::Request::post(format!("/v3/{path}")).header("host", "etcd");
        if !self.token.is_empty() {
            request = request.header("authorization", &self.token);
        }
        self.sender.ready().await?;
        let (head, body) = self.sender.send_request(request.body(body.to_string().into())?).await?.into_parts();
        let answer: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        if head.status.is_success() {
            if let Some(kept) = ETCD_TOKEN.lock().await.as_mut().filter(|kept| kept.text == self.token) {
                kept.checked = Instant::now();
            }
            return Ok(answer);
        }
        let message = answer["message"].to_string();
        if message.contains("auth") || message.contains("permission") || message.contains("user") {
            *ETCD_TOKEN.lock().await = None;
        }
        Err(message.into())
    }
}

impl Session {
    pub async fn open(options: &Options, host: &str) -> Result<Self> {
        let Options { username, password, .. } = options;
        if let Some((write, read)) = options.write.clone().zip(options.read.clone()) {
            return Ok(Self::Scripts(Scripts { host: host.into(), write, read }));
        }
        match options.engine.as_str() {
            "postgres" => {
                let mut config = tokio_postgres::Config::new();
                config.user(username).password(password).dbname(&options.database);
                let (client, connection) = match Tls::if_required()? {
                    Some(tls) => {
                        let address = tokio::net::lookup_host((host, tls.port)).await?.next().ok_or("no address")?;
                        config.host(&options.host).hostaddr(address.ip()).ssl_mode(SslMode::Require);
                        let (client, connection) = config.connect(MakeRustlsConnect::new(tls.config)).await?;
                        (client, connection.boxed())
                    }
                    None => {
                        let (client, connection) = config.host(host).connect(tokio_postgres::NoTls).await?;
                        (client, connection.boxed())
                    }
                };
                tokio::spawn(connection);
                Ok(Self::Postgres(client))
            }
            "valkey" => {
                let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
                let stream = tls::connect(options, host, 6379).await?;
                let (mut connection, driver) =
                    MultiplexedConnection::new_with_config(&Default::default(), stream, config).await?;
                tokio::spawn(driver);
                redis::cmd("AUTH").arg(username).arg(password).exec_async(&mut connection).await?;
                let info: redis::InfoDict = redis::cmd("INFO").arg("server").query_async(&mut connection).await?;
                Ok(Self::Valkey(connection, info.get("run_id").ok_or("no run_id")?))
            }
            _ => {
                let (sender, connection) =
                    http1::handshake(hyper_util::rt::TokioIo::new(tls::connect(options, host, 2379).await?)).await?;
                tokio::spawn(connection);
                let mut gateway = Gateway { sender, token: kept_token().await.unwrap_or_default() };
                if gateway.token.is_empty() {
                    let login =
                        gateway.post("auth/authenticate", json!({"name": username, "password": password})).await?;
                    gateway.token = login["token"].as_str().ok_or("no token")?.into();
                    *ETCD_TOKEN.lock().await = Some(Token { text: gateway.token.clone(), checked: Instant::now() });
                }
                Ok(Self::Etcd(gateway))
            }
        }
    }

    /// Returns what identifies the server that acknowledged the write.
    pub async fn write(&mut self, writer: &str, key: u64) -> Result<String> {
        match self {
            Self::Postgres(client) => {
                let sql = format!("INSERT INTO audit VALUES ('{writer}', {key}) RETURNING host(inet_server_addr())");
                let result = client.simple_query(&sql).await;
                if result
                    .as_ref()
                    .is_err_and(|error| error.code() == Some(&tokio_postgres::error::SqlState::UNDEFINED_TABLE))
                {
                    client.batch_execute("CREATE TABLE IF NOT EXISTS audit (writer text, key bigint)").await?;
                }
                Ok(column(result?).next().ok_or("no row")?)
            }
            Self::Scripts(scripts) => scripts.run(&scripts.write, writer, key).await,
            Self::Valkey(connection, server) => {
                Ok(redis::cmd("SADD").arg(writer).arg(key).exec_async(connection).await.map(|()| server.clone())?)
            }
            Self::Etcd(gateway) => Ok(gateway
                .post("kv/put", json!({"key": STANDARD.encode(format!("{writer}/{key}"))}))
                .await?["header"]["member_id"]
                .to_string()),
        }
    }

    /// Overwrites one of a few large values, or in PostgreSQL a stretch of rows.
    pub async fn overwrite(&mut self, round: u64, kib: u64) -> Result<()> {
        let (key, value) = (format!("heavy/{}", round % 16), || vec![round as u8; kib as usize * 1024]);
        match self {
            Self::Postgres(client) => {
                let first = round % 16 * kib;
                let sql = format!(
                    "CREATE TABLE IF NOT EXISTS heavy (id int PRIMARY KEY, filler text);
                     INSERT INTO heavy SELECT id, repeat('{}', 1024) FROM generate_series({first}, {first} + {kib} - 1) id
                     ON CONFLICT (id) DO UPDATE SET filler = excluded.filler",
                    round % 10
                );
                Ok(client.batch_execute(&sql).await?)
            }
            Self::Valkey(connection, _) => Ok(redis::cmd("SET").arg(key).arg(value()).exec_async(connection).await?),
            Self::Etcd(gateway) => gateway
                .post("kv/put", json!({"key": STANDARD.encode(key), "value": STANDARD.encode(value())}))
                .await
                .map(drop),
            Self::Scripts(_) => Err("an Engine's profile has no heavy writes".into()),
        }
    }

    pub async fn read(&mut self, writer: &str) -> Result<BTreeSet<u64>> {
        match self {
            Self::Postgres(client) => {
                let rows = client.simple_query(&format!("SELECT key FROM audit WHERE writer = '{writer}'")).await?;
                Ok(column(rows).filter_map(|key| key.parse().ok()).collect())
            }
            Self::Scripts(scripts) => {
                let keys = scripts.run(&scripts.read, writer, 0).await?;
                Ok(keys.split_whitespace().map(str::parse).collect::<std::result::Result<_, _>>()?)
            }
            Self::Valkey(connection, _) => Ok(redis::cmd("SMEMBERS").arg(writer).query_async(connection).await?),
            Self::Etcd(gateway) => {
                let range = json!({"key": STANDARD.encode(format!("{writer}/")), "range_end": STANDARD.encode(format!("{writer}0")), "keys_only": true});
                let key = |entry: &Value| {
                    String::from_utf8(STANDARD.decode(entry["key"].as_str()?).ok()?)
                        .ok()?
                        .rsplit('/')
                        .next()?
                        .parse()
                        .ok()
                };
                Ok(gateway.post("kv/range", range).await?["kvs"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(key)
                    .collect())
            }
        }
    }
}

fn column(messages: Vec<tokio_postgres::SimpleQueryMessage>) -> impl Iterator<Item = String> {
    messages.into_iter().filter_map(|message| match message {
        tokio_postgres::SimpleQueryMessage::Row(row) => row.get(0).map(Into::into),
        _ => None,
    })
}
