//! What the operator knows about a database. Beyond this and the agent's drivers, no code knows an engine by name.

mod built_in;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::built_in::find_built_in;
use super::{
    tablets::{SwitchoverJobs, Variable},
    validate::{Invalid, Path},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Coordination {
    #[default]
    Replication,
    Consensus,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Description {
    pub coordination: Coordination,
    /// Whether commits can wait for followers.
    pub synchronous: bool,
    pub init_scripts: bool,
    pub port: u16,
    pub peer_port: Option<u16>,
    pub data_path: String,
    /// The image's numeric user and group.
    pub user: i64,
    pub admin_user: String,
    /// A connection URI with `{username}`, `{password}`, `{host}`, `{port}` and `{database}` to fill in.
    pub uri: String,
    pub env: Vec<Variable>,
    /// Settings that `config` may not touch.
    pub reserved: Vec<String>,
    /// Settings that only a restart applies.
    pub restart: Vec<String>,
    pub switchover: SwitchoverJobs,
}

/// A trailing `*` in a pattern matches any ending.
fn listed(patterns: &[String], setting: &str) -> bool {
    let setting = setting.to_lowercase();
    patterns
        .iter()
        .any(|pattern| pattern.strip_suffix('*').map_or(*pattern == setting, |stem| setting.starts_with(stem)))
}

impl Description {
    pub fn needs_restart(&self, setting: &str) -> bool {
        listed(&self.restart, setting)
    }

    pub fn validate_config(&self, config: &BTreeMap<String, String>, path: &Path) -> Result<(), Invalid> {
        for (setting, value) in config {
            let path = path.field(setting);
            let plain = setting.starts_with(|c: char| c.is_ascii_alphabetic())
                && setting.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
            path.require(plain, "a setting's name has only letters, digits, '_', '.' and '-'")?;
            path.require(!listed(&self.reserved, setting), "Shardwright manages this setting; remove it")?;
            path.require(!value.contains(char::is_control), "write the value on one line, without control characters")?;
        }
        Ok(())
    }
}
