//! The agent's metrics, and its engine's.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::registry::Registry;
use protocol::Role;
use protocol::pod_layout::METRICS_PORT;
use runtime::metrics::{self, Labels, gauge, labels};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::driver::Driver;
use crate::driver::statistics::Statistics;
use crate::inputs::Inputs;
use crate::{During, Options, Shared};

/// Half of the time that Prometheus allows by default.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(5);
/// Anybody can scrape, so the engine is asked no more often than this.
const ENGINE_INTERVAL: Duration = Duration::from_secs(1);

struct Exporter {
    shared: Arc<Shared>,
    own: Labels,
    /// The engine's cached metrics, and when they expire.
    engine: Mutex<(Registry, Duration)>,
}

pub async fn serve<D: Driver>(shared: Arc<Shared>, tablet: Options, any: IpAddr) {
    let own = labels([("shard", &tablet.shard), ("tablet", &tablet.name)]);
    let exporter = Arc::new(Exporter { shared, own, engine: Mutex::default() });
    listen(any, Router::new().route("/metrics", get(scrape::<D>)).with_state(exporter)).await;
}

/// Only warns if the port is taken: a sidecar that uses it must not take the database down.
pub async fn listen(any: IpAddr, routes: Router) {
    match tokio::net::TcpListener::bind((any, METRICS_PORT)).await {
        Ok(listener) => drop(axum::serve(listener, routes).await),
        Err(error) => tracing::warn!(%error, "cannot serve metrics on port {METRICS_PORT}"),
    }
}

async fn scrape<D: Driver>(State(exporter): State<Arc<Exporter>>) -> impl IntoResponse {
    let mut engine = exporter.engine.lock().await;
    if exporter.shared.now() >= engine.1 {
        *engine = (exporter.of_engine::<D>().await, exporter.shared.now() + ENGINE_INTERVAL);
    }
    metrics::respond(&[&exporter.of_tablet(), &engine.0])
}

impl Exporter {
    /// Figures that the engine does not give in time are left out.
    async fn of_engine<D: Driver>(&self) -> Registry {
        let mut statistics = Statistics::new(self.own.clone());
        let (is_ready, lag) = self.shared.with(|state, _| (state.is_ready(), state.distance_to_leader()));
        if let Some(inputs) = Inputs::read().ok().filter(|_| is_ready) {
            let read = timeout(ENGINE_TIMEOUT, D::read_statistics(&inputs, lag, &mut statistics)).await;
            if let Err(error) = read.during("waiting").flatten() {
                tracing::debug!("no figures from the engine: {}", inputs.redact(&error.to_string()));
            }
        }
        statistics.registry
    }

    fn of_tablet(&self) -> Registry {
        let (report, ready, lag) = self
            .shared
            .with(|state, now| (state.report(now).unwrap_or_default(), state.is_ready(), state.staleness(now)));
        let (archived_at, space) =
            self.shared.with(|state, _| (state.backups.caught_up_at, state.driver_inputs().space));
        let archive_lag = archived_at.map(|at| at.duration_until(jiff::Timestamp::now()));
        let mut registry = metrics::registry();
        let roles = [("leader", Role::Leader), ("follower", Role::Follower)];
        let roles = roles.map(|(name, role)| {
            ([self.own.clone(), labels([("role", name)])].concat(), u8::from(report.role == role).into())
        });
        gauge(&mut registry, "tablet_role", "1 for the role that the tablet has", roles);
        for (name, help, value) in [
            ("tablet_ready", "Whether the engine answers and has the data", Some(u8::from(ready).into())),
            ("tablet_term", "The term that the tablet is in", Some(report.term as f64)),
            (
                "tablet_lag_seconds",
                "The age of the leader's newest position that a follower has applied",
                lag.map(|lag| lag.as_secs_f64()),
            ),
            (
                "tablet_archive_lag_seconds",
                "How long ago the backup store last had all of the leader's log",
                archive_lag.map(|lag| lag.as_secs_f64()),
            ),
            ("tablet_disk_bytes", "The size of its volume's file system", space.map(|space| space.capacity as f64)),
            ("tablet_disk_free_bytes", "The room that is left there", space.map(|space| space.free as f64)),
        ] {
            gauge(&mut registry, name, help, value.map(|value| (self.own.clone(), value)));
        }
        registry
    }
}
