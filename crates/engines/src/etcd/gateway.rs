//! Requests to etcd's JSON gateway, and logging in for them.

use std::io;
use std::time::Duration;

use agent::http::Server;
use agent::inputs::Account;
use agent::{During, Error, Result};
use api::text;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::io::StreamReader;

pub const CLIENT_PORT: u16 = 2379;
pub static LOCAL: Server = Server::local(CLIENT_PORT);
/// A login takes a quorum, and waits for one.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);

/// The gateway writes 64-bit numbers as strings and leaves zeros out.
pub fn number(value: &Value) -> u64 {
    text(value).parse().unwrap_or(0)
}

pub async fn post(member: &Server, path: &str, body: &Value, token: Option<&str>) -> Result<Value> {
    member.request(&format!("/v3/{path}"), Some(body), token).await
}

/// The results of a call to the local member that answers with a stream.
pub async fn answers(path: &str, body: &Value, token: &str) -> Result<BoxStream<'static, io::Result<Value>>> {
    let lines = StreamReader::new(LOCAL.download(&format!("/v3/{path}"), Some(body), token).await?).lines();
    let results = stream::try_unfold(lines, |mut lines| async move {
        let Some(line) = lines.next_line().await? else { return Ok(None) };
        match serde_json::from_str::<Value>(&line)? {
            mut answer if answer["error"].is_null() && answer.is_object() => Ok(Some((answer["result"].take(), lines))),
            answer => Err(io::Error::other(text(&answer["error"]["message"]).to_owned())),
        }
    });
    Ok(results.boxed())
}

pub async fn log_in(member: &Server, account: &Account) -> Result<String> {
    let login = json!({"name": account.username, "password": account.password});
    let answer =
        timeout(LOGIN_TIMEOUT, post(member, "auth/authenticate", &login, None)).await.during("logging in")??;
    Ok(text(&answer["token"]).into())
}

/// The refusals that the agent acts on.
#[derive(Clone, Copy, PartialEq)]
pub enum Refusal {
    LoginNeeded,
    WrongPassword,
    AuthenticationOff,
}

impl Refusal {
    /// etcd gives these no codes of their own, and its client tells them apart by their messages too.
    pub fn of(error: &Error) -> Option<Self> {
        let Error::Refused { answer, .. } = error else { return None };
        let known = [
            ("auth token", Self::LoginNeeded),
            ("user name is empty", Self::LoginNeeded),
            ("permission denied", Self::LoginNeeded),
            ("auth store", Self::LoginNeeded),
            ("user name not found", Self::LoginNeeded),
            ("authentication failed", Self::WrongPassword),
            ("not enabled", Self::AuthenticationOff),
        ];
        known.into_iter().find_map(|(words, refusal)| answer.contains(words).then_some(refusal))
    }
}

/// The agent's session with its own member.
#[derive(Default)]
pub struct Session {
    pub token: Option<String>,
    /// Whether the first account that it tried was refused.
    pub fell_back: bool,
    /// Hashing a password can take a busy node longer than a caller waits, so a login outlives its caller.
    login: Option<JoinHandle<Result<(String, bool)>>>,
}

impl Session {
    pub fn with(token: String) -> Self {
        Self { token: Some(token), ..Self::default() }
    }

    /// Logs in with the first of the accounts that works.
    pub async fn log_in(&mut self, accounts: Vec<Account>) -> Result {
        let attempts = async move {
            let mut refusal = Error::Failed("there is no account".into());
            for (index, account) in accounts.iter().enumerate() {
                match log_in(&LOCAL, account).await {
                    Ok(token) => return Ok((token, index > 0)),
                    Err(error) if index == 0 => refusal = error,
                    Err(_) => {}
                }
            }
            Err(refusal)
        };
        let outcome = self.login.get_or_insert_with(|| tokio::spawn(attempts)).await;
        self.login = None;
        let (token, fell_back) = outcome.during("logging in")??;
        (self.token, self.fell_back) = (Some(token), fell_back);
        Ok(())
    }

    /// Logs in only when etcd demands it, since a login needs a quorum and a learner cannot serve one.
    pub async fn call(
        &mut self,
        path: &str,
        body: &Value,
        accounts: impl FnOnce() -> Result<Vec<Account>>,
    ) -> Result<Value> {
        match self.post(path, body).await {
            Err(error) if Refusal::of(&error) == Some(Refusal::LoginNeeded) => {
                self.log_in(accounts()?).await?;
                self.post(path, body).await
            }
            result => result,
        }
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<Value> {
        post(&LOCAL, path, body, self.token.as_deref()).await
    }
}
