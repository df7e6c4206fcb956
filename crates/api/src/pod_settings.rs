//! The file in which a tablet's pod tells its agent of the engine.

use std::collections::BTreeMap;

use protocol::is_default;
use serde::{Deserialize, Serialize};

use crate::engine::EngineSpec;

/// What a tablet's pod tells its agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Settings {
    pub engine: String,
    pub data_path: String,
    pub database: String,
    pub config: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub definition: Option<Box<EngineSpec>>,
}
