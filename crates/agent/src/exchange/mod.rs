//! An agent's two ConfigMaps: it reads the shard's record from one, and writes its report to the other.

mod lenient;

use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use api::{Key, Kind, Object, names};
use futures::{Stream, StreamExt};
use kube::runtime::watcher;
use protocol::{ORIGIN_KEY, RECORD_KEY, ShardRecord};
use runtime::client::{Change, Client, version};
use serde::Serialize;
use serde_json::json;

use crate::{Options, Shared, pause};

const API_POLL: Duration = Duration::from_millis(400);
/// How often to poll for deadlines, which send no notification.
pub const TICK: Duration = Duration::from_millis(100);

/// The side of an agent's state that takes in records.
pub trait RecordConsumer: Send + 'static {
    /// `read` is when an uncached read was sent. `rebuilt` means that the record was recreated, with new serials.
    fn take_record(&mut self, record: ShardRecord, read: Option<Duration>, rebuilt: bool, now: Duration);
    fn miss_record(&mut self) {}
    fn doubts_watch(&self, now: Duration) -> bool;
}

pub trait Reporter: RecordConsumer {
    fn own_report(&self, pod: &Options, unread: Option<&Unread>, now: Duration) -> Option<impl Serialize>;
}

/// What an agent cannot read of the latest record.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unread {
    #[error("its agent does not know {} in the shard's record; restart the tablets", .0.join(", "))]
    Parts(Vec<String>),
    /// The agent keeps using the previous record, and so misses elections.
    #[error("its agent cannot read the shard's record ({0}); delete the pod to give it the operator's version")]
    All(String),
}

impl Unread {
    pub fn problem(&self) -> Option<String> {
        matches!(self, Self::All(_)).then(|| self.to_string())
    }
}

struct Exchange<S> {
    shared: Arc<Shared<S>>,
    client: Client,
    pod: Options,
    /// The UID and version of the record's ConfigMap as last seen.
    record: Mutex<(String, u64)>,
    unread: Mutex<Option<Unread>>,
}

pub fn spawn<S: Reporter>(shared: &Arc<Shared<S>>, client: Client, pod: &Options, reports: String) {
    let exchange = Exchange::new(shared, client, pod);
    tokio::spawn(exchange.clone().watch_record());
    tokio::spawn(exchange.clone().poll_record());
    tokio::spawn(exchange.publish(Kind::ConfigMap.key(reports)));
}

/// For a reader that makes no report.
pub async fn follow_record<S: RecordConsumer>(shared: &Arc<Shared<S>>, client: Client, pod: &Options) {
    let exchange = Exchange::new(shared, client, pod);
    tokio::join!(exchange.clone().watch_record(), exchange.poll_record());
}

impl<S: RecordConsumer> Exchange<S> {
    fn new(shared: &Arc<Shared<S>>, client: Client, pod: &Options) -> Arc<Self> {
        Arc::new(Self {
            shared: shared.clone(),
            client,
            pod: pod.clone(),
            record: Mutex::default(),
            unread: Mutex::default(),
        })
    }

    fn record_key(&self) -> Key {
        Kind::ConfigMap.key(names::record(Kind::Shard.name(), &self.pod.shard))
    }

    fn watch(&self, key: &Key) -> impl Stream<Item = Object> + use<S> {
        let config = watcher::Config::default().fields(&format!("metadata.name={}", key.name));
        self.client.watch(&self.pod.namespace, key.kind, config).filter_map(async |change| match change {
            Change::Applied(object) => Some(object),
            _ => None,
        })
    }

    fn on_record(&self, object: &Object, read: Option<Duration>) {
        let mut last = self.record.lock().unwrap_or_else(PoisonError::into_inner);
        let (rebuilt, is_latest) = (last.0 != object.uid(), version(object) > last.1);
        // The watch and the polls race, so a ConfigMap that has since been recreated may still arrive. Ignore it.
        if rebuilt && !is_latest {
            return;
        }
        let data = &object.body["data"];
        let (record, unread) = match lenient::read_record(api::text(&data[RECORD_KEY])) {
            Ok((record, unknown)) => (Some(record), (!unknown.is_empty()).then_some(Unread::Parts(unknown))),
            Err(why) => (None, Some(Unread::All(why))),
        };
        if is_latest {
            self.note(unread);
        }
        let Some(mut record) = record else { return };
        if data[ORIGIN_KEY].as_str().is_some_and(|origin| origin.trim_matches('"') != object.uid()) {
            record.forget_addresses();
        }
        *last = (object.uid().into(), version(object).max(last.1));
        self.shared.update(|state, now| state.take_record(record, read, rebuilt, now));
    }

    fn note(&self, unread: Option<Unread>) {
        let mut noted = self.unread.lock().unwrap_or_else(PoisonError::into_inner);
        if *noted != unread {
            unread.iter().for_each(|unread| tracing::warn!("{}: {unread}", self.pod.name));
            *noted = unread;
        }
    }

    async fn watch_record(self: Arc<Self>) {
        self.watch(&self.record_key()).for_each(async |object| self.on_record(&object, None)).await;
    }

    async fn poll_record(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            if self.shared.with(|state, now| state.doubts_watch(now)) {
                let (exchange, sent) = (self.clone(), self.shared.now());
                // Not awaited: one request that hangs must not hold up the next.
                tokio::spawn(async move {
                    match exchange.client.get(&exchange.pod.namespace, &exchange.record_key()).await {
                        Ok(Some(object)) => exchange.on_record(&object, Some(sent)),
                        Ok(None) | Err(_) => exchange.shared.update(|state, _| state.miss_record()),
                    }
                });
                tokio::time::sleep(API_POLL - TICK).await;
            }
        }
    }

    /// Writes the report when it changes, or when the stored one turns out to differ.
    async fn publish(self: Arc<Self>, key: Key)
    where
        S: Reporter,
    {
        let name = &self.pod.name;
        let (mut news, mut stored) = (self.shared.subscribe(), pin!(self.watch(&key)));
        let (mut published, mut as_of, mut failing) = (None, 0, false);
        loop {
            let unread = self.unread.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let report = self.shared.with(|state, now| {
                state.own_report(&self.pod, unread.as_ref(), now).map(|report| protocol::json(&report).to_string())
            });
            if report.is_some() && report != published {
                match self.client.patch(&self.pod.namespace, &key, &json!({"data": {name: report}})).await {
                    Ok(object) => (published, as_of, failing) = (report, version(&object), false),
                    Err(error) => {
                        if !std::mem::replace(&mut failing, true) {
                            tracing::warn!(%error, "cannot report; retrying");
                        }
                        published = None;
                        tokio::time::sleep(API_POLL).await;
                    }
                }
                continue;
            }
            tokio::select! {
                () = pause(&mut news, TICK) => {}
                Some(object) = stored.next() => if version(&object) > as_of {
                    published = object.body["data"][name].as_str().map(Into::into);
                },
            }
        }
    }
}
