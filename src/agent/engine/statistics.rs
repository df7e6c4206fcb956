//! A built-in engine's own figures, asked for at each scrape over a connection of their own.

use prometheus_client::registry::Registry;

use super::{etcd, postgres, valkey};
use crate::{
    agent::{Result, inputs::Inputs},
    metrics::{self, Labels},
};

pub struct Statistics {
    pub registry: Registry,
    /// On every series.
    own: Labels,
}

impl Statistics {
    pub fn new(own: Labels) -> Self {
        Self { registry: metrics::registry(), own }
    }

    pub async fn read(&mut self, inputs: &Inputs) -> Result {
        let admin = &inputs.accounts.admin;
        match inputs.settings.engine.as_str() {
            "postgres" => postgres::statistics::read(admin, self).await,
            "valkey" => valkey::statistics::read(&admin.password, self).await,
            "etcd" => etcd::metrics::read(self).await,
            _ => Ok(()),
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
