//! Opens stores. Their Secrets are read through the API, so that adding or changing one restarts no pod.

use std::time::Duration;

use backup::store::{Access, Result, Store};
use protocol::{Cause, Location};
use runtime::client::{self, Client};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::inputs::Inputs;

const API_TIMEOUT: Duration = Duration::from_secs(10);
/// The Role that allows a read is written just after the record that calls for it.
const TRIES: u32 = 20;
const RETRY: Duration = Duration::from_millis(500);
/// A kubelet takes up to a minute and a half to update a mounted Secret.
const KEY_TIMEOUT: Duration = Duration::from_secs(120);
/// How many stores stay open: the shard's own, and one to restore from.
const KEPT: usize = 2;

pub struct Stores {
    client: Client,
    namespace: String,
    opened: Mutex<Vec<(Location, Access, Store)>>,
}

impl Stores {
    pub fn new(client: &Client, namespace: &str) -> Self {
        Self { client: client.with_timeout(API_TIMEOUT), namespace: namespace.into(), opened: Mutex::default() }
    }

    /// Uses `store` in place of the real one at `location`.
    #[cfg(any(test, feature = "loopback"))]
    pub fn with(self, location: Location, store: Store) -> Self {
        Self { opened: Mutex::new(vec![(location, Access::default(), store)]), ..self }
    }

    /// Waits for the decryption keys, which the operator provides only for a restore or the check before one.
    pub async fn open_to_restore(&self, location: &Location) -> Result<Store> {
        let (deadline, mut store) = (Instant::now() + KEY_TIMEOUT, self.open(location).await?);
        while store.codec.is_write_only() {
            if Instant::now() > deadline {
                return Err(Cause::SecretUnusable.because("encryptionSecret: the kubelet has not mounted its keys"));
            }
            tokio::time::sleep(RETRY).await;
            store = self.open(location).await?;
        }
        Ok(store)
    }

    /// A tablet finds its keys in a mounted file. The Secrets Job has no such file, and reads them through the API.
    async fn read_access(&self, location: &Location) -> client::Result<Result<Access>> {
        let handed = |name| Inputs::read().ok()?.access.backup_keys.get(name).cloned();
        let Some(keys) = location.encryption_secret.as_ref().and_then(handed) else {
            return Access::read(&self.client, &self.namespace, location).await;
        };
        let rest = Location { encryption_secret: None, ..location.clone() };
        let access = Access::read(&self.client, &self.namespace, &rest).await?;
        let keys = keys.map_err(|why| Cause::SecretUnusable.because(why));
        Ok(keys.and_then(|keys| Ok(Access { identities: Some(keys), ..access? })))
    }

    /// While the API server is away, the Secrets count as unchanged.
    pub async fn open(&self, location: &Location) -> Result<Store> {
        let last = self.opened.lock().await.iter().find(|(other, ..)| other == location).cloned();
        let mut tries = 1;
        let access = loop {
            match (self.read_access(location).await, &last) {
                (Ok(access), _) => break access?,
                (Err(_), Some((.., store))) => return Ok(store.clone()),
                (Err(error), None) if tries == TRIES => {
                    return Err(Cause::SecretUnusable.because(format!("cannot read the store's Secrets: {error}")));
                }
                (Err(_), None) => tokio::time::sleep(RETRY).await,
            }
            tries += 1;
        };
        if let Some((.., store)) = last.filter(|(_, before, _)| *before == access) {
            return Ok(store);
        }
        let (store, mut opened) = (Store::open(location, &access)?, self.opened.lock().await);
        opened.retain(|(other, ..)| other != location);
        opened.insert(0, (location.clone(), access, store.clone()));
        opened.truncate(KEPT);
        Ok(store)
    }
}
