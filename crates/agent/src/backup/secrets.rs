//! The Job that carries generated Secrets to an encrypted store and back, since the operator never talks to one.

use std::collections::BTreeMap;
use std::time::Duration;

use api::Kind;
use api::backup::Secrets;
use backup::store::{Result, Store, catalog};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use protocol::Cause;
use protocol::backup::{CURRENT_KEY, Origin, RestorePoint, SecretsRequest, SecretsTask, Target};
use runtime::client::Client;
use serde_json::json;

use super::stores::Stores;
use crate::{During, Error};

const API_TIMEOUT: Duration = Duration::from_secs(10);
/// Separate directories, so that a clone's credentials can be denied access to the original's passwords.
const DECLARED: &str = "secrets";
const LOGINS: &str = "logins";

/// A failure is written, as JSON, to the container's termination message.
pub async fn run(order: &str) -> crate::Result {
    let Err(failure) = carry_out(order).await else { return Ok(()) };
    std::fs::write("/dev/termination-log", protocol::json(&failure).to_string()).during(&failure.message)?;
    Err(Error::Failed(failure.message))
}

async fn carry_out(order: &str) -> Result {
    let order: SecretsRequest = serde_json::from_str(order).during("reading the order")?;
    let (answer_key, SecretsRequest { namespace, exchange, task }) = (order.answer_key(), order);
    let client = Client::infer(API_TIMEOUT).await.during("connecting to the API server")?;
    let (stores, key) = (Stores::new(&client, &namespace), Kind::Secret.key(exchange));
    match task {
        SecretsTask::Store(destination) => {
            let directory = directory(&stores, &destination).await?;
            let secret = client.get(&namespace, &key).await.during("reading the Secrets")?;
            let current = secret.and_then(|secret| serde_json::from_str::<Secrets>(&secret.secret(CURRENT_KEY)?).ok());
            let current = current.ok_or_else(|| Cause::BackupFailed.because(format!("{key} has nothing to store")))?;
            store(&directory, Timestamp::now(), current).await
        }
        SecretsTask::Fetch(origin) => {
            let recovered = protocol::json(&fetch(&stores, &origin).await?).to_string();
            let patch = json!({"data": {answer_key: STANDARD.encode(recovered)}});
            Ok(client.patch(&namespace, &key, &patch).await.map(drop).during("handing the Secrets over")?)
        }
    }
}

async fn directory(stores: &Stores, source: &RestorePoint) -> Result<Store> {
    Ok(stores.open(&source.location).await?.below(&source.namespace).below(&source.shard))
}

async fn store(cluster: &Store, now: Timestamp, mut current: Secrets) -> Result {
    catalog::add_dated(&cluster.below(LOGINS), now, &std::mem::take(&mut current.logins)).await?;
    catalog::add_dated(&cluster.below(DECLARED), now, &current).await?;
    // The store may forbid deleting, and the Secrets are stored all the same.
    if let Err(failure) = prune(cluster).await {
        tracing::warn!("cannot remove old passwords: {failure}");
    }
    Ok(())
}

/// Only the latest logins are ever restored. Every version of the declared secrets stays, for point-in-time restores.
async fn prune(cluster: &Store) -> Result {
    let (_, mut files) = cluster.below(LOGINS).children().await?;
    files.pop();
    cluster.below(LOGINS).remove(files).await?;

    let directory = &cluster.below(DECLARED);
    let (_, mut files) = directory.children().await?;
    files.pop();
    let mut before = None;
    for file in files {
        let since = file.split('.').next().and_then(|digits| digits.parse::<i64>().ok());
        let times = since.map(|since| [since - 1, since].map(Timestamp::from_millisecond));
        let Some([Ok(just_before), Ok(since)]) = times else { continue };
        let secrets = match catalog::dated::<Secrets>(directory, since).await {
            Err(failure) if failure.cause == Cause::WrongKey => None,
            read => read?,
        };
        let earlier = std::mem::replace(&mut before, secrets.as_ref().map(|it| it.declared.clone()));
        let Some(secrets) = secrets else { continue };
        if earlier != before {
            if secrets.logins.is_empty() {
                continue;
            }
            // Version 0.1.0 stored logins here too, and no object is ever overwritten.
            catalog::add_dated(directory, just_before, &Secrets { logins: BTreeMap::new(), ..secrets }).await?;
        }
        directory.remove(vec![file]).await?;
    }
    Ok(())
}

/// As with data, `restoreFrom` is applied only once. A clone gets none of the original's passwords.
async fn fetch(stores: &Stores, origin: &Origin) -> Result<Secrets> {
    let own = match &origin.recovery {
        Some(source) => read_with_logins(&directory(stores, source).await?, &source.target).await?,
        None => Secrets::default(),
    };
    match origin.requested.as_ref().filter(|requested| own.served != Some(requested.digest())) {
        Some(requested) => {
            let declared = read(&directory(stores, requested).await?, &requested.target).await?.declared;
            Ok(Secrets { declared, logins: own.logins, served: Some(requested.digest()) })
        }
        None => Ok(own),
    }
}

async fn read_with_logins(cluster: &Store, target: &Target) -> Result<Secrets> {
    let (secrets, logins) =
        (read(cluster, target).await?, catalog::dated(&cluster.below(LOGINS), Timestamp::MAX).await?);
    Ok(Secrets { logins: logins.unwrap_or(secrets.logins), ..secrets })
}

async fn read(cluster: &Store, target: &Target) -> Result<Secrets> {
    let directory = cluster.below(DECLARED);
    let mut latest = catalog::dated::<Secrets>(&directory, Timestamp::MAX).await?.unwrap_or_default();
    if let Target::Time(time) = *target {
        // Data restored to a past moment needs the secrets' values from that moment.
        latest.declared.extend(catalog::dated::<Secrets>(&directory, time).await?.unwrap_or_default().declared);
    }
    Ok(latest)
}

#[cfg(test)]
mod tests {
    use backup::store::mock::Mock;
    use k8s_openapi::ByteString;

    use super::*;

    #[tokio::test]
    async fn old_passwords_leave_the_store_and_declared_secrets_of_every_moment_stay() {
        let (_server, cluster) = Mock::start(None).await;
        let values = |value: &str| BTreeMap::from([("a".into(), [("key".into(), ByteString(value.into()))].into())]);
        let secrets =
            |declared, password| Secrets { declared: values(declared), logins: values(password), served: None };
        let at = |second| Timestamp::from_second(second).unwrap();
        // As the release stored them.
        for (second, password) in [(1, "oldest"), (2, "older")] {
            catalog::add_dated(&cluster.below(DECLARED), at(second), &secrets("first", password)).await.unwrap();
        }
        assert!(read_with_logins(&cluster, &Target::Latest).await.unwrap() == secrets("first", "older"));

        for (second, password) in [(3, "old"), (4, "new")] {
            store(&cluster, at(second), secrets("second", password)).await.unwrap();
        }
        for (second, declared) in [(1, "first"), (2, "first"), (3, "second"), (4, "second")] {
            assert!(read_with_logins(&cluster, &Target::Time(at(second))).await.unwrap() == secrets(declared, "new"));
            let for_clones: Secrets = catalog::dated(&cluster.below(DECLARED), at(second)).await.unwrap().unwrap();
            assert!(for_clones.logins.is_empty());
        }
        assert_eq!(cluster.below(LOGINS).children().await.unwrap().1.len(), 1);
    }
}
