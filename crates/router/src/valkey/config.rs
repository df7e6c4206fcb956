//! The configuration that is in force.

use std::sync::{Arc, Mutex};

use protocol::router::{RouterConfig, ShardAccess};

use crate::lock;
use crate::tls::Tls;

#[derive(Default)]
pub struct Config(Mutex<Arc<Revision>>);

#[derive(Default)]
pub struct Revision {
    pub given: RouterConfig,
    pub tls: Option<Tls>,
}

impl Config {
    pub fn current(&self) -> Arc<Revision> {
        lock(&self.0).clone()
    }

    pub fn replace(&self, given: RouterConfig) -> Result<(), String> {
        *lock(&self.0) = Revision { tls: Tls::of(&given)?, given }.into();
        Ok(())
    }
}

impl Revision {
    pub fn access(&self, shard: &str) -> Option<&ShardAccess> {
        self.given.shards.iter().find(|access| access.name == shard)
    }
}
