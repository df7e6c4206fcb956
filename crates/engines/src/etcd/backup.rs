//! A backup is a snapshot of a member's database, and the journal has each later revision.

mod feed;
#[cfg(test)]
mod journal_tests;
mod leases;
mod replay;
#[cfg(test)]
mod tests;

use std::io;

use agent::backup::Worker;
use agent::backup::driver::{Archive, BackUp, Dump, Source};
use agent::backup::journal::{self, Feed};
use agent::driver::{Driver, write_run_file};
use agent::inputs::Inputs;
use agent::{During, Error, Result};
use api::text;
use backup::store;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use ring::hmac;
use serde_json::json;
use tokio_util::io::StreamReader;

use self::feed::Watcher;
use super::accounts::LAST_PASSWORD;
use super::gateway::{self, LOCAL};
use super::rebuild::{DATABASE, Revision};
use super::{Etcd, RULES};

impl BackUp for Etcd {
    const ARCHIVE: Archive = Archive::Journal;

    fn server() -> Option<&'static str> {
        Some(RULES.program)
    }

    async fn dump(_: &Worker) -> Result<Dump> {
        let journal = Some(Watcher::default().tail().await?.end);
        let token = gateway::log_in(&LOCAL, &Inputs::read()?.accounts.admin).await?;
        let blobs = gateway::answers("maintenance/snapshot", &json!({}), &token).await?;
        let blobs =
            blobs.map(|answer| STANDARD.decode(text(&answer?["blob"])).map(Bytes::from).map_err(io::Error::other));
        Ok(Dump { bytes: Box::pin(StreamReader::new(blobs)), end: async { Ok(()) }.boxed(), journal })
    }

    async fn archive(worker: Worker) {
        journal::archive::<Watcher>(worker).await
    }

    async fn restore(&mut self, source: Source<'_>) -> store::Result {
        self.context.guard_version(&RULES).await?;
        let database = self.context.volume.data().join("member").join(DATABASE);
        database.parent().into_iter().try_for_each(std::fs::create_dir_all).during("making a directory")?;
        agent::backup::driver::save(source.data(), &database).await?;
        if let Some((_, entries)) = source.journal() {
            self.rebuild(Revision::Kept).await?;
            self.launch_with_own_token(&replay::FLAGS).await?;
            replay::replay(&self.session, entries).await?;
            self.stop().await?;
        }
        self.rebuild(Revision::Raised).await?;
        self.launch_with_own_token(&[]).await?;
        self.set_accounts().await?;
        self.context.volume.write(LAST_PASSWORD, self.context.inputs.accounts.admin.password.clone()).await?;
        self.stop().await?;
        Ok(self.start_rebuilt().await?)
    }
}

impl Etcd {
    /// The data's passwords may be lost or another shard's. So for one run, etcd accepts tokens that the agent signs.
    async fn launch_with_own_token(&mut self, flags: &[&str]) -> Result {
        let key = hex::encode(runtime::random(32).ok_or_else(|| Error::Failed("the random source failed".into()))?);
        let flag =
            format!("--auth-token=jwt,sign-method=HS256,priv-key={}", write_run_file("token.key", &key)?.display());
        self.launch_with(&[&self.context.tablet.name.clone()], "existing", &[flags, &[&flag]].concat()).await?;
        self.session.token = Some(signed_token(&self.context.inputs.accounts.admin.username, &key));
        self.wait_until(|seen| seen.writable).await
    }
}

fn signed_token(username: &str, key: &str) -> String {
    // etcd refuses a token from before the last change to an account.
    let claims = json!({"username": username, "revision": 1u64 << 50});
    let parts = [json!({"alg": "HS256", "typ": "JWT"}), claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), parts.join(".").as_bytes());
    format!("{}.{}", parts.join("."), URL_SAFE_NO_PAD.encode(signature))
}
