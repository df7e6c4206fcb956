//! A PostgreSQL shard's connection pooler.

pub mod rules;

use std::collections::BTreeMap;

use protocol::pooler::PoolMode;
use protocol::{Duration, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::access::Exposure;
use crate::template::PodTemplate;
use crate::validate::{Invalid, Path};

/// PgBouncer's own default.
pub const USUAL_POOL_SIZE: u64 = 20;
pub const USUAL_DRAIN: Duration = Duration::seconds(2);

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pooler {
    /// Any image with `pgbouncer` on its `PATH`.
    #[schemars(length(min = 1))]
    #[serde_with(skip_apply)]
    pub image: String,
    /// How many pods each shard has; 2 if unset.
    #[schemars(range(min = 1, max = 16))]
    pub replicas: Option<u32>,
    /// How long a client keeps a server's connection: for a `Transaction` (the default) or a `Session`.
    pub mode: PoolMode,
    /// How long a planned change of leader waits for open transactions; `2s` if unset, and at most `10s`.
    pub drain_timeout: Option<Duration>,
    /// PgBouncer's own settings. They change without a restart.
    #[schemars(schema_with = "crate::parts::config_schema")]
    pub config: BTreeMap<String, String>,
    /// A pod template, strategic-merged over the generated pod, whose main container is `pooler`.
    pub template: Option<PodTemplate>,
    /// How the pooler's Service is exposed.
    pub service: Exposure,
}

impl Pooler {
    pub fn replicas(&self) -> u32 {
        self.replicas.unwrap_or(2)
    }

    /// Nothing where a pause could not drain, since sessions keep their connections.
    pub fn drain_timeout(&self) -> Option<Duration> {
        (self.mode == PoolMode::Transaction).then(|| self.drain_timeout.unwrap_or(USUAL_DRAIN))
    }

    pub fn sizes_its_pools(&self) -> bool {
        [protocol::pooler::POOL_SIZE, "reserve_pool_size"].iter().all(|setting| !self.config.contains_key(*setting))
    }

    pub fn count(&self, setting: &str, path: &Path) -> Result<Option<u64>, Invalid> {
        let count = self.config.get(setting).map(|value| value.trim().parse::<u32>().map(u64::from));
        count.transpose().map_err(|_| path.field("config").field(setting).invalid("write a whole number"))
    }
}
