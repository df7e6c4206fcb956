//! Process 1 of a router's pod. It takes in the configuration, follows each shard, and answers the kubelet's probes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use agent::tls::Tls;
use agent::{API_TIMEOUT, During, Error, Options, Result, Shared};
use axum::http::StatusCode;
use axum::routing::get;
use protocol::pod_layout::{AGENT_PORT, CREDENTIALS_DIRECTORY};
use protocol::pooler::PORT;
use protocol::router::{Protocol, ROUTER_CONFIG_KEY, RouterConfig};
use runtime::client::Client;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::link::{self, Link};
use crate::{Routing, postgres, valkey};

const CONFIG_INTERVAL: Duration = Duration::from_millis(250);
/// Time for Services and load balancers to stop sending new clients to a pod that is shutting down.
const LEAVING: Duration = Duration::from_secs(5);

struct Supervisor<R> {
    router: Arc<R>,
    /// Its `shard` is the group's full name.
    pod: Options,
    client: Client,
    config: RouterConfig,
    links: BTreeMap<String, (Arc<Shared<Link>>, AbortOnDropHandle<()>)>,
    /// The shards whose children have taken over.
    split: BTreeSet<String>,
    cut_over: Arc<Notify>,
}

pub async fn run(pod: Options) -> Result {
    let address = SocketAddr::new(pod.address.parse().during("reading the pod's address")?, PORT);
    match read_config()?.protocol {
        Protocol::Postgres => supervise(postgres::Router::new(address), pod).await,
        Protocol::Valkey => supervise(Arc::<valkey::Router>::default(), pod).await,
    }
}

async fn supervise(router: Arc<impl Routing>, pod: Options) -> Result {
    let mut terminate = signal(SignalKind::terminate()).during("listening for signals")?;
    let is_ready = Arc::new(AtomicBool::new(false));
    listen(&router, &pod, is_ready.clone()).await?;
    let (grace_period, client) = (Duration::from_secs(pod.grace_period.into()), Client::infer(API_TIMEOUT).await);
    let (config, links, split, cut_over) = Default::default();
    let client = client.during("connecting to the API server")?;
    let mut supervisor = Supervisor { router: router.clone(), pod, client, config, links, split, cut_over };
    let supervise = async {
        loop {
            if let Err(error) = supervisor.keep_up() {
                tracing::warn!("{error}");
            }
            is_ready.fetch_or(supervisor.has_found_every_leader(), Relaxed);
            drop(timeout(CONFIG_INTERVAL, supervisor.cut_over.notified()).await);
        }
    };
    let shut_down = async {
        terminate.recv().await;
        tracing::info!("asked to shut down");
        sleep(LEAVING.min(grace_period / 2)).await;
        router.stop();
        while router.clients().0 > 0 {
            sleep(CONFIG_INTERVAL / 10).await;
        }
    };
    tokio::select! {
        () = supervise => Ok(()),
        () = shut_down => Ok(()),
    }
}

async fn listen<R: Routing>(router: &Arc<R>, pod: &Options, is_ready: Arc<AtomicBool>) -> Result {
    // Each client takes a file descriptor.
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let all_files = rustix::process::Rlimit { current: files.maximum, ..files };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, all_files)
        .during("raising the limit of open files")?;
    let bind =
        async |port| TcpListener::bind((pod.any_address(), port)).await.during(&format!("listening on port {port}"));
    tokio::spawn(router.clone().serve([bind(R::PORTS[0]).await?, bind(R::PORTS[1]).await?]));
    let ready = async move || if is_ready.load(Relaxed) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let probes = axum::Router::new().route("/live", get(async || ())).route("/ready", get(ready));
    tokio::spawn(axum::serve(bind(AGENT_PORT).await?, probes).into_future());
    let (router, own) = (router.clone(), runtime::metrics::labels([("group", &pod.shard), ("router", &pod.name)]));
    let scrape = async move || runtime::metrics::respond(&[&crate::metrics::read(&*router, own).registry]);
    tokio::spawn(agent::metrics::listen(pod.any_address(), axum::Router::new().route("/metrics", get(scrape))));
    Ok(())
}

fn read_config() -> Result<RouterConfig> {
    let text =
        std::fs::read(Path::new(CREDENTIALS_DIRECTORY).join(ROUTER_CONFIG_KEY)).during("reading its configuration")?;
    // The error could quote a password.
    serde_json::from_slice(&text).map_err(|_| Error::Failed(format!("{ROUTER_CONFIG_KEY} is damaged")))
}

impl<R: Routing> Supervisor<R> {
    fn keep_up(&mut self) -> Result {
        let (config, mut split) = (read_config()?, self.split.clone());
        for shard in &config.shards {
            let Some((link, _)) = self.links.get(&shard.name) else { continue };
            // A child takes writes only once its parent never will again.
            link.with(|link, _| split.extend(shard.parent.clone().filter(|_| link.has_led)));
            link.with(|link, _| split.extend(link.was_split.then(|| shard.name.clone())));
        }
        if (&config.revision, &split) == (&self.config.revision, &self.split) {
            return Ok(());
        }
        self.router.configure(config.clone(), &split).map_err(Error::Failed)?;
        let known = self.router.topology().known();
        self.links.retain(|name, _| known.iter().any(|shard| shard.name == *name));
        for (shard, access) in
            known.into_iter().filter_map(|it| Some((it.clone(), config.shards.iter().find(|of| of.name == it.name)?)))
        {
            let (link, _) = self.links.entry(shard.name.clone()).or_insert_with(|| {
                let (link, pod) =
                    (Link::new(&self.pod, R::PORTS[0]), Options { shard: shard.name.clone(), ..self.pod.clone() });
                let task =
                    tokio::spawn(link::follow(link.clone(), shard, self.client.clone(), pod, self.cut_over.clone()));
                (link, AbortOnDropHandle::new(task))
            });
            // Tablets that know the token also accept TLS from a caller without a certificate.
            let tls = access.tls_name.as_ref().zip(config.certificates.as_ref()).filter(|_| access.token.is_some());
            let tls = tls.map(|(name, certificates)| Tls::anonymous(config.stage, name, certificates)).transpose()?;
            link.update(|link, _| (link.caller.tls, link.caller.token) = (tls.map(Arc::new), access.token.clone()));
        }
        (self.config, self.split) = (config, split);
        Ok(())
    }

    /// A shard that has no leader counts as found, so that its clients wait and the others are served.
    fn has_found_every_leader(&self) -> bool {
        let is_found =
            |name: &String| self.links.get(name).is_some_and(|(link, _)| link.with(|it, _| it.caller.state.is_ready()));
        self.router.topology().layout().is_some_and(|layout| layout.shards.iter().all(|shard| is_found(&shard.name)))
    }
}
