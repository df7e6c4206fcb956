//! A tablet's network tasks: for the API server, its peers, the poolers and the kubelet's probes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use api::names;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use protocol::pod_layout::AGENT_PORT;
use protocol::pooler::{CALL_PATH, CALL_WAIT, Call, LeaderStatus, VERIFIERS_PATH};
use protocol::{Cause, Report, ShardRecord};
use runtime::client::Client;
use serde::Serialize;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::driver::Driver;
use crate::exchange::{self, RecordConsumer, Reporter, TICK, Unread};
use crate::http::Server;
use crate::tablet::AgentState;
use crate::{API_TIMEOUT, During, Options, Result, Shared, listener, pause, tls};

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const CALL_LIMIT: usize = 4096;

impl RecordConsumer for AgentState {
    fn take_record(&mut self, record: ShardRecord, read: Option<Duration>, rebuilt: bool, now: Duration) {
        self.on_record(record, read, rebuilt, now);
    }

    fn miss_record(&mut self) {
        self.on_record_unavailable();
    }

    fn doubts_watch(&self, now: Duration) -> bool {
        self.needs_uncached_read(now)
    }
}

impl Reporter for AgentState {
    fn own_report(&self, pod: &Options, unread: Option<&Unread>, now: Duration) -> Option<impl Serialize> {
        let bare = || Report { pod_uid: pod.pod_uid.clone(), address: pod.address.clone(), ..Report::default() };
        let mut report = self.report(now).or_else(|| unread.map(|_| bare()))?;
        report.problem = unread.and_then(Unread::problem).or(report.problem);
        report.status.warnings.extend(unread.map(|unread| Cause::RecordUnreadable.because(unread.to_string())));
        Some(report)
    }
}

struct Links {
    shared: Arc<Shared>,
    tls: tls::Current,
}

/// Starts the links on a thread of their own, which nothing else may use: a tablet that is late in answering its peers
/// loses its lease. Whatever reads a file or asks the engine stays on the caller's runtime, as `data_routes` do.
pub async fn spawn<D: Driver>(shared: &Arc<Shared>, tablet: Options, tls: tls::Current, data_routes: Router) -> Result {
    tokio::spawn(super::metrics::serve::<D>(shared.clone(), tablet.clone(), tablet.any_address()));
    let elsewhere = middleware::from_fn_with_state(Handle::current(), listener::run_on);
    let data_routes = data_routes.layer(middleware::from_fn(listener::check_peer_token)).layer(elsewhere.clone());
    let verifiers = async || D::verifiers().await.map(Json).map_err(|_| StatusCode::SERVICE_UNAVAILABLE);
    let verifiers = Router::new().route(VERIFIERS_PATH, get(verifiers)).layer(elsewhere);

    let own = Builder::new_current_thread().enable_all().build().during("starting a runtime")?;
    let started = own.spawn(start(shared.clone(), tablet, tls, data_routes, verifiers));
    std::thread::spawn(move || own.block_on(std::future::pending::<()>()));
    started.await.during("starting the links")?
}

async fn start(
    shared: Arc<Shared>,
    tablet: Options,
    tls: tls::Current,
    data_routes: Router,
    verifiers: Router,
) -> Result {
    let client = Client::infer(API_TIMEOUT).await.during("connecting to the API server")?;
    let any = tablet.any_address();
    let listener = tokio::net::TcpListener::bind((any, AGENT_PORT)).await.during("listening for peers")?;
    let ready = async |State(shared): State<Arc<Shared>>| {
        if shared.with(|state, now| state.is_ready() && !state.is_volume_hung(now)) {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    let answer = async |State(shared): State<Arc<Shared>>| Json(shared.with(|state, now| state.answer(now)));
    let call = post(answer_pooler).layer(DefaultBodyLimit::max(CALL_LIMIT));
    let routes = listener::Routes {
        for_anybody: Router::new()
            .route("/live", get(async || ()))
            .route("/ready", get(ready))
            .with_state(shared.clone()),
        for_any_pooler: Router::new().route(CALL_PATH, call).with_state(shared.clone()),
        for_known_poolers: verifiers,
        for_peers: Router::new().route("/answer", get(answer)).with_state(shared.clone()).merge(data_routes),
    };
    tokio::spawn(listener::serve(listener, tls.clone(), routes));

    exchange::spawn(&shared, client, &tablet, names::reports(&tablet.shard));
    tokio::spawn(Arc::new(Links { shared, tls }).probe_peers());
    Ok(())
}

async fn answer_pooler(State(shared): State<Arc<Shared>>, Json(call): Json<Call>) -> Json<LeaderStatus> {
    let (mut news, seen, due) = (shared.subscribe(), call.seen.clone(), shared.now() + CALL_WAIT);
    if shared.with(|state, now| state.on_pooler_call(call, now)) {
        shared.changed.send_replace(());
    }
    loop {
        let (leader_status, now) = shared.with(|state, now| (state.leader_status(now), now));
        if seen.as_ref() != Some(&leader_status) || now >= due {
            return Json(leader_status);
        }
        pause(&mut news, TICK).await;
    }
}

impl Links {
    async fn probe_peers(self: Arc<Self>) {
        let mut news = self.shared.subscribe();
        let mut last: HashMap<String, (Instant, JoinHandle<()>)> = HashMap::new();
        loop {
            let (peers, pace) = self.shared.with(|state, now| (state.peers(), state.pace(now)));
            last.retain(|name, _| peers.iter().any(|(peer, _)| peer == name));
            for (name, address) in peers {
                // A silent peer is asked again without waiting for the timeout.
                let due = last.get(&name).is_none_or(|(sent, probe)| {
                    sent.elapsed() >= if probe.is_finished() { pace } else { self.patience() / 2 }
                });
                if due {
                    last.insert(name.clone(), (Instant::now(), tokio::spawn(self.clone().probe(name, address))));
                }
            }
            pause(&mut news, pace.min(TICK)).await;
        }
    }

    fn patience(&self) -> Duration {
        self.shared.with(|state, _| state.answer_patience()).unwrap_or(PROBE_TIMEOUT).min(PROBE_TIMEOUT)
    }

    async fn probe(self: Arc<Self>, name: String, address: String) {
        let asked = self.shared.now();
        let peer = Server::peer(&address, AGENT_PORT, &self.tls);
        let overdue = async {
            tokio::time::sleep(self.patience()).await;
            self.shared.update(|state, now| state.on_overdue_answer(&name, asked, now));
            std::future::pending().await
        };
        let reply = tokio::select! {
            biased;
            reply = tokio::time::timeout(PROBE_TIMEOUT, peer.request("/answer", None, None)) => reply,
            never = overdue => never,
        };
        let answer = reply.ok().and_then(Result::ok).and_then(|body| serde_json::from_value(body).ok());
        self.shared.update(|state, now| state.on_peer_answer(&name, answer, asked, now));
    }
}
