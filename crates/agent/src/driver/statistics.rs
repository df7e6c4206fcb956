//! A built-in engine's metrics, read at each scrape over a separate connection.

use prometheus_client::registry::Registry;
use runtime::metrics::{self, Labels};

pub struct Statistics {
    pub registry: Registry,
    /// The labels that every series gets.
    own: Labels,
}

impl Statistics {
    pub fn new(own: Labels) -> Self {
        Self { registry: metrics::registry(), own }
    }

    /// For an engine whose positions count bytes.
    pub fn lag(&mut self, bytes: Option<u64>) {
        if let Some(bytes) = bytes {
            self.gauge("tablet_lag_bytes", "The leader's log that a follower has yet to apply", bytes);
        }
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: u64) {
        metrics::gauge(&mut self.registry, name, help, [(self.own.clone(), value as f64)]);
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        metrics::counter(&mut self.registry, name, help, [(self.own.clone(), value as f64)]);
    }

    /// A series for each value of `label`.
    pub fn gauges<'a>(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (&'a str, u64)>,
    ) {
        let series = |(key, value)| ([self.own.clone(), metrics::labels([(label, key)])].concat(), value as f64);
        metrics::gauge(&mut self.registry, name, help, values.into_iter().map(series));
    }
}
