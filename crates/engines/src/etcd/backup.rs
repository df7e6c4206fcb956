//! A backup is a snapshot of a member's database.

#[cfg(test)]
mod tests;

use std::io;

use agent::backup::Worker;
use agent::backup::driver::{BackUp, Dump, Source};
use agent::driver::{Driver, write_run_file};
use agent::inputs::Inputs;
use agent::{During, Error, Result};
use api::text;
use backup::store;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use bytes::Bytes;
use futures::{FutureExt, stream};
use ring::hmac;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::accounts::LAST_PASSWORD;
use super::gateway::{self, LOCAL};
use super::rebuild::DATABASE;
use super::{Etcd, RULES};

impl BackUp for Etcd {
    fn server() -> Option<&'static str> {
        Some(RULES.program)
    }

    async fn dump(_: &Worker) -> Result<Dump> {
        let token = gateway::log_in(&LOCAL, &Inputs::read()?.accounts.admin).await?;
        let answer = LOCAL.download("/v3/maintenance/snapshot", Some(&json!({})), &token).await?;
        let lines = StreamReader::new(Box::pin(answer)).lines();
        let blobs = stream::try_unfold(lines, |mut lines| async move {
            let Some(line) = lines.next_line().await? else { return io::Result::Ok(None) };
            Ok(Some((blob(&serde_json::from_str(&line)?)?, lines)))
        });
        Ok(Dump { bytes: Box::pin(StreamReader::new(blobs)), end: async { Ok(()) }.boxed() })
    }

    async fn restore(&mut self, source: Source<'_>) -> store::Result {
        self.context.guard_version(&RULES).await?;
        let database = self.context.volume.data().join("member").join(DATABASE);
        database.parent().into_iter().try_for_each(std::fs::create_dir_all).during("making a directory")?;
        agent::backup::driver::save(source.data(), &database).await?;
        self.rebuild().await?;
        self.take_over_accounts().await?;
        Ok(self.start_rebuilt().await?)
    }
}

fn blob(message: &Value) -> io::Result<Bytes> {
    if !message["error"].is_null() {
        return Err(io::Error::other(text(&message["error"]["message"]).to_owned()));
    }
    STANDARD.decode(text(&message["result"]["blob"])).map(Bytes::from).map_err(io::Error::other)
}

impl Etcd {
    /// The data's passwords may be lost or another shard's. So for one run, etcd accepts tokens that the agent signs.
    async fn take_over_accounts(&mut self) -> Result {
        let key = hex::encode(runtime::random(32).ok_or_else(|| Error::Failed("the random source failed".into()))?);
        let flag =
            format!("--auth-token=jwt,sign-method=HS256,priv-key={}", write_run_file("token.key", &key)?.display());
        self.launch_with(&[&self.context.tablet.name.clone()], "existing", Some(flag)).await?;
        let admin = self.context.inputs.accounts.admin.clone();
        self.session.token = Some(signed_token(&admin.username, &key));
        self.wait_until(|seen| seen.writable).await?;
        self.set_accounts().await?;
        self.context.volume.write(LAST_PASSWORD, admin.password).await?;
        self.stop().await
    }
}

fn signed_token(username: &str, key: &str) -> String {
    // etcd refuses a token from before the last change to an account.
    let claims = json!({"username": username, "revision": 1u64 << 50});
    let parts = [json!({"alg": "HS256", "typ": "JWT"}), claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), parts.join(".").as_bytes());
    format!("{}.{}", parts.join("."), URL_SAFE_NO_PAD.encode(signature))
}
