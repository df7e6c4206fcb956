//! A pooler's network tasks: for the API server, the tablets and the kubelet's probes.

use std::sync::Arc;
use std::time::Duration;

use api::names;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use protocol::ShardRecord;
use protocol::pod_layout::{AGENT_PORT, RUN_DIRECTORY};
use protocol::pooler::{CALL_TIMEOUT, PoolerReport, VERIFIERS_PATH};
use runtime::client::Client;
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::calls::{Caller, call_tablets};
use super::{SharedState, metrics};
use crate::driver::write_run_file;
use crate::exchange::{self, RecordConsumer, Reporter, TICK, Unread};
use crate::{During, Options, Result, Shared};

/// A copy of the record, so that a restarted container finds the tablets while the API server is down.
const RECORD_FILE: &str = "record.json";
/// How long a login that is created, changed or dropped in the server takes to reach the pooler.
const VERIFIERS_INTERVAL: Duration = Duration::from_secs(2);

pub fn saved_record() -> Option<ShardRecord> {
    serde_json::from_slice(&std::fs::read(format!("{RUN_DIRECTORY}/{RECORD_FILE}")).ok()?).ok()
}

impl AsMut<Caller> for SharedState {
    fn as_mut(&mut self) -> &mut Caller {
        &mut self.caller
    }
}

impl RecordConsumer for SharedState {
    fn take_record(&mut self, record: ShardRecord, _: Option<Duration>, rebuilt: bool, _: Duration) {
        if let Err(error) = write_run_file(RECORD_FILE, &protocol::json(&record).to_string()) {
            tracing::warn!("{error}");
        }
        self.caller.state.on_record(record, rebuilt || !self.has_fresh_record);
        self.has_fresh_record = true;
    }

    fn doubts_watch(&self, now: Duration) -> bool {
        self.caller.state.needs_uncached_read(now)
    }
}

impl Reporter for SharedState {
    fn own_report(&self, _: &Options, unread: Option<&Unread>, now: Duration) -> Option<impl Serialize> {
        let (misses, problem) =
            (self.caller.state.missed_leader(now).map(Into::into), unread.and_then(Unread::problem));
        Some(PoolerReport { misses, problem: problem.or(self.report.problem.clone()), ..self.report.clone() })
    }
}

pub async fn spawn(shared: &Arc<Shared<SharedState>>, client: Client, pod: &Options) -> Result {
    let listener = TcpListener::bind((pod.any_address(), AGENT_PORT)).await.during("listening for probes")?;
    let ready = async |State(shared): State<Arc<Shared<SharedState>>>| {
        if shared.with(|it, _| it.caller.state.is_ready()) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    let probes = Router::new().route("/live", get(async || ())).route("/ready", get(ready)).with_state(shared.clone());
    tokio::spawn(axum::serve(listener, probes).into_future());
    tokio::spawn(metrics::serve(shared.clone(), pod.clone()));
    tokio::spawn(call_tablets(shared.clone()));
    tokio::spawn(follow_verifiers(shared.clone()));
    exchange::spawn(shared, client, pod, names::pooler_reports(&pod.shard));
    Ok(())
}

/// While the leader does not answer, its last verifiers stay in force.
async fn follow_verifiers(shared: Arc<Shared<SharedState>>) {
    loop {
        let Some((leader, Some(token))) = shared.with(|it, _| Some(it.caller.agent_at(it.caller.state.leader()?)))
        else {
            tokio::time::sleep(TICK).await;
            continue;
        };
        if let Ok(Ok(answer)) = timeout(CALL_TIMEOUT, leader.request(VERIFIERS_PATH, None, Some(&token))).await
            && let Ok(verifiers) = serde_json::from_value(answer)
        {
            shared.with(|it, _| it.verifiers = verifiers);
        }
        tokio::time::sleep(VERIFIERS_INTERVAL).await;
    }
}
