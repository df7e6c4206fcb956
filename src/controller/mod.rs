//! The operator: watch, observe, call the planner, apply its steps.

mod cache;
mod lease;
mod metrics;
mod queue;
mod reconcile;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use axum::{Router, extract::State, http::StatusCode, routing::get};
use futures::StreamExt;
use kube::runtime::watcher;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};

use self::{
    cache::Cache,
    lease::Lease,
    queue::{Lane, Queue},
};
use crate::{
    api::{
        keys,
        object::{Key, Kind},
    },
    client::{self, Change, Client},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(10);
/// Workers that take only shards in need of a leader, so that no backlog delays an election.
const URGENT_WORKERS: usize = 2;

#[derive(clap::Args, Debug)]
pub struct Options {
    /// The image from which tablet pods copy the agent
    #[arg(long, env = "SHARDWRIGHT_AGENT_IMAGE")]
    agent_image: String,
    /// Manage this namespace only [default: all]
    #[arg(long, env = "SHARDWRIGHT_WATCH_NAMESPACE", default_value = "", hide_default_value = true)]
    watch_namespace: String,
    /// The Lease by which replicas choose the active one, in the operator's own namespace
    #[arg(long, default_value = "shardwright")]
    lease: String,
    /// This replica's name in the Lease
    #[arg(long, env = "HOSTNAME")]
    identity: String,
    /// How many resources are reconciled at once
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    concurrency: u16,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, default_value = "0.0.0.0:8080")]
    listen: SocketAddr,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Client(#[from] client::Error),
    #[error("cannot listen for probes or signals: {0}")]
    Listen(#[from] std::io::Error),
    #[error("a task ended unexpectedly")]
    TaskEnded,
}

/// A resource to reconcile.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Subject {
    namespace: String,
    key: Key,
}

struct Operator {
    client: Client,
    cache: Cache,
    queue: Queue,
    metrics: metrics::Metrics,
    agent_image: String,
    /// Watches that have yet to finish their first listing.
    unlisted: AtomicUsize,
}

pub async fn run(options: Options) -> Result<(), Error> {
    let client = Client::infer(REQUEST_TIMEOUT).await?;
    let kinds: Vec<Kind> =
        Kind::ALL.iter().copied().filter(|kind| !matches!(kind, Kind::Event | Kind::Lease)).collect();
    let unlisted = AtomicUsize::new(kinds.len());
    let operator = Arc::new(Operator {
        client,
        cache: Cache::default(),
        queue: Queue::default(),
        metrics: Default::default(),
        agent_image: options.agent_image.clone(),
        unlisted,
    });

    // A standby watches too, so that it can act the moment that it takes over.
    let mut services = JoinSet::new();
    for kind in kinds {
        services.spawn(operator.clone().watch(options.watch_namespace.clone(), kind));
    }
    let listener = tokio::net::TcpListener::bind(options.listen).await?;
    let ready = async |State(operator): State<Arc<Operator>>| {
        if operator.is_warm() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    let scrape = async |State(operator): State<Arc<Operator>>| operator.scrape();
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || ()))
        .route("/readyz", get(ready))
        .with_state(operator.clone());
    services.spawn(async { drop(axum::serve(listener, routes).await) });

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut workers = JoinSet::new();
    let lanes = std::iter::repeat_n(Lane::Urgent, URGENT_WORKERS)
        .chain(std::iter::repeat_n(Lane::Normal, options.concurrency.into()));
    lanes.for_each(|lane| _ = workers.spawn(operator.clone().work(lane)));

    let mut lease = Lease::new(&operator.client, &options.lease, &options.identity);
    tokio::select! {
        () = operator.take_turns(&mut lease) => {}
        _ = services.join_next() => return Err(Error::TaskEnded),
        _ = workers.join_next() => return Err(Error::TaskEnded),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    };
    operator.queue.close();
    if tokio::time::timeout(SHUTDOWN_DEADLINE, workers.join_all()).await.is_err() {
        tracing::warn!("stopping with work unfinished");
    }
    lease.release().await;
    Ok(())
}

impl Operator {
    fn is_warm(&self) -> bool {
        self.unlisted.load(Ordering::Relaxed) == 0
    }

    /// A replica that loses the Lease stands by again. If it exited, the kubelet's back-off would leave no standby.
    async fn take_turns(&self, lease: &mut Lease) {
        while !self.is_warm() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let mut was_active = None;
        loop {
            let active = lease.tend().await;
            if was_active.replace(active) != Some(active) {
                tracing::info!("{}", if active { "active" } else { "standing by" });
                self.queue.set_active(active);
            }
            tokio::time::sleep(lease::POLL).await;
        }
    }

    async fn work(self: Arc<Self>, lane: Lane) {
        while let Some(subject) = self.queue.take(lane).await {
            let began = tokio::time::Instant::now();
            let next = self.reconcile(&subject).await;
            self.metrics.reconciled(subject.key.kind, &next, began.elapsed());
            self.queue.finish(subject, next);
        }
    }

    async fn watch(self: Arc<Self>, namespace: String, kind: Kind) {
        // Memory follows what Shardwright manages, not what else the cluster holds.
        let selector = match kind {
            Kind::EndpointSlice => keys::LEADER_OF,
            _ if kind.is_ours() || kind == Kind::Node => "",
            _ => keys::MANAGED,
        };
        let config =
            watcher::Config { label_selector: (!selector.is_empty()).then(|| selector.into()), ..Default::default() };
        let mut changes = std::pin::pin!(self.client.watch(&namespace, kind, config.page_size(100)));
        let mut first = true;
        while let Some(change) = changes.next().await {
            if matches!(change, Change::Listed) && std::mem::take(&mut first) {
                self.unlisted.fetch_sub(1, Ordering::Relaxed);
            }
            let urgent = matches!(&change, Change::Applied(object) if crate::plan::is_urgent(object));
            for subject in self.cache.take_in(kind, change) {
                self.queue.add(subject, if urgent { Lane::Urgent } else { Lane::Normal });
            }
        }
    }
}
