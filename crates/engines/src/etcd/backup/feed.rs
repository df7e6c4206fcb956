//! Reads every revision from a watch of all keys.

use std::collections::BTreeMap;
use std::time::Duration;

use agent::backup::journal::{Changes, Feed, Tail};
use agent::inputs::Inputs;
use agent::{During, Error, Result};
use api::items;
use backup::format::journal::Position;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::etcd::accounts::AGENT;
use crate::etcd::gateway::{self, Session, number};
use crate::etcd::member_id;

/// In base64, the lowest key, which as the end of a range means that it has none.
const ANY_KEY: &str = "AA==";
/// For a lease that has ended before its time to live could be asked for.
const UNKNOWN_TTL: u64 = 60;
/// A lease's id may be used again.
const TTLS_KEPT_FOR: Duration = Duration::from_secs(10);

/// The content of a journal's entry.
#[derive(Serialize, Deserialize)]
pub struct Revision {
    /// As the gateway gives them.
    pub events: Vec<Value>,
    /// The time to live of each lease that they name, since granting one makes no event.
    pub leases: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct Watcher {
    session: Session,
}

impl Watcher {
    async fn call(&mut self, path: &str, body: Value) -> Result<Value> {
        let accounts = || Inputs::read().map(|inputs| vec![inputs.accounts.derived(AGENT), inputs.accounts.admin]);
        self.session.call(path, &body, accounts).await
    }
}

impl Feed for Watcher {
    async fn connect() -> Result<Self> {
        Ok(Self::default())
    }

    async fn tail(&mut self) -> Result<Tail> {
        let header = &self.call("kv/range", json!({"key": ANY_KEY, "count_only": true})).await?["header"];
        let end = Position { history: member_id(&header["cluster_id"]), offset: number(&header["revision"]) };
        Ok(Tail { end, fork: None })
    }

    async fn changes(&mut self, tail: &Tail, from: u64) -> Result<Option<Changes>> {
        // A watch from the very revision of a compaction would miss its deletions, so this one begins before.
        let is_behind = from < tail.end.offset;
        let watch = json!({"key": ANY_KEY, "range_end": ANY_KEY, "start_revision": from + u64::from(!is_behind)});
        let token = self.session.token.clone().unwrap_or_default();
        let mut answers = gateway::answers("watch", &json!({"create_request": watch}), &token).await?;
        let mut first = Vec::new();
        while is_behind && let Some(answer) = answers.try_next().await.during("watching")? {
            if number(&answer["compact_revision"]) > 0 {
                return Ok(None);
            }
            if answer["created"] != true || answer["canceled"] == true {
                first.push(Ok(answer));
                break;
            }
        }
        let watch = Watch {
            answers: stream::iter(first).chain(answers).boxed(),
            watcher: Self { session: Session::with(token) },
            position: from,
            ttls: (BTreeMap::new(), Instant::now()),
        };
        let batches =
            stream::try_unfold(watch, async |mut watch| Result::Ok(watch.next().await?.map(|it| (it, watch))));
        Ok(Some(batches.map_ok(|batch| stream::iter(batch).map(Ok)).try_flatten().boxed()))
    }
}

struct Watch {
    answers: BoxStream<'static, std::io::Result<Value>>,
    watcher: Watcher,
    position: u64,
    ttls: (BTreeMap<String, u64>, Instant),
}

impl Watch {
    /// The revisions in the next answer. etcd never divides one between two answers.
    async fn next(&mut self) -> Result<Option<Vec<(u64, Bytes)>>> {
        let answer = self.answers.try_next().await.during("watching")?;
        let Some(answer) = answer.filter(|answer| answer["canceled"] != true) else { return Ok(None) };
        let (revision_of, mut revisions) = (|event: &Value| number(&event["kv"]["mod_revision"]), Vec::new());
        for events in items(&answer["events"]).chunk_by(|one, next| revision_of(one) == revision_of(next)) {
            match events.first().map_or(0, revision_of) {
                revision if revision <= self.position => continue,
                revision if revision == self.position + 1 => self.position = revision,
                revision => return Err(Error::Failed(format!("the watch has skipped to revision {revision}"))),
            }
            let mut leases = BTreeMap::new();
            for lease in events.iter().filter_map(|event| event["kv"]["lease"].as_str()) {
                leases.insert(lease.to_owned(), self.ttl(lease).await?);
            }
            let content = serde_json::to_vec(&Revision { events: events.to_vec(), leases }).during("watching")?;
            revisions.push((self.position, content.into()));
        }
        Ok(Some(revisions))
    }

    async fn ttl(&mut self, lease: &str) -> Result<u64> {
        if self.ttls.1.elapsed() > TTLS_KEPT_FOR {
            self.ttls = (BTreeMap::new(), Instant::now());
        }
        if let Some(ttl) = self.ttls.0.get(lease) {
            return Ok(*ttl);
        }
        let answer = self.watcher.call("lease/timetolive", json!({"ID": lease})).await?;
        let ttl = Some(number(&answer["grantedTTL"])).filter(|ttl| *ttl > 0).unwrap_or(UNKNOWN_TTL);
        Ok(*self.ttls.0.entry(lease.into()).or_insert(ttl))
    }
}
