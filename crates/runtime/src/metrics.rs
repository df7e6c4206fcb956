//! What the operator's and the agent's Prometheus endpoints have in common.

use std::sync::atomic::AtomicU64;

use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

/// Values are Kubernetes names or words of our own, none of which needs escaping.
pub type Labels = Vec<(&'static str, String)>;

pub fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_owned())).into()
}

pub fn registry() -> Registry {
    Registry::with_prefix("shardwright")
}

/// Adds a gauge that was read for this scrape alone.
pub fn gauge(registry: &mut Registry, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    values.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
    registry.register(name, help, family);
}

/// The same for a count that an engine keeps. Its name gains `_total`.
pub fn counter(registry: &mut Registry, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
    let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
    values.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
    registry.register(name, help, family);
}

pub fn respond(registries: &[&Registry]) -> impl IntoResponse + use<> {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = registries
        .iter()
        .try_for_each(|registry| encode_registry(&mut text, registry))
        .and_then(|()| encode_eof(&mut text));
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
