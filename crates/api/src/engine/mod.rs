//! What the operator knows about a database. Beyond this and the agent's drivers, no code knows an engine by name.

mod built_in;
pub mod files;
pub mod release;
mod resource;
pub mod settings;
pub mod tls;

use std::collections::{BTreeMap, BTreeSet};

use protocol::router::Protocol;
use protocol::shard_map::KeyFunction;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::built_in::{BUILT_IN_NAMES, built_in, find_built_in};
pub use self::resource::{Command, Commands, Engine, EngineSpec, Verb};
use self::settings::Dialect;
use self::tls::Tls;
use crate::parts::{SwitchoverJobs, Variable};
use crate::validate::{Invalid, Path, parse};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Coordination {
    #[default]
    Replication,
    Consensus,
}

/// What an engine declares that it can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    Initialization,
    Probing,
    Accounts,
    LiveSettings,
    Replication,
    Failover,
    Switchover,
    InitScripts,
    Users,
    Roles,
    /// Databases of their own, where other engines have prefixes of keys.
    Databases,
    Extensions,
    HostRules,
    Locale,
    /// It takes a password that looks like a hash for one.
    PasswordHashes,
    Pooler,
    Router,
    /// Members that never lead. One that wins an election has to pass it on, which no Engine has a command for.
    Voters,
    Import,
    MajorUpgrade,
    /// Its backups come with a log or a journal, which restores the moments between them.
    PointInTime,
    /// Clients keep its revisions, which must rise when older data takes over.
    Revisions,
    SplitByColumn,
    SplitByKey,
}

impl Feature {
    /// The built-in engines have all of these. Status names those that an Engine leaves out.
    pub const BASIC: [Self; 7] = [
        Self::Initialization,
        Self::Probing,
        Self::Accounts,
        Self::LiveSettings,
        Self::Replication,
        Self::Failover,
        Self::Switchover,
    ];
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Description {
    pub coordination: Coordination,
    /// Whether commits can wait for followers.
    pub synchronous: bool,
    pub max_acknowledgements: Option<usize>,
    pub features: BTreeSet<Feature>,
    pub port: u16,
    pub peer_port: Option<u16>,
    pub data_path: String,
    /// The image's numeric user and group.
    pub user: i64,
    /// The name that this user has to have in `/etc/passwd`, if the programs look.
    pub user_name: Option<&'static str>,
    pub admin_user: String,
    /// A connection URI with `{username}`, `{password}`, `{host}`, `{port}` and `{database}` to fill in.
    pub uri: String,
    /// If only some clients take `uri` with its parameters: further templates, by their key in the Secret.
    pub further_uris: &'static [(&'static str, &'static str)],
    pub env: Vec<Variable>,
    pub tls: Tls,
    pub key_function: KeyFunction,
    /// What its router speaks, if it has one.
    pub protocol: Protocol,
    pub dialect: Dialect,
    /// Settings that `config` may not touch.
    pub reserved: Vec<String>,
    /// Settings that only a restart applies.
    pub restart: Vec<String>,
    /// The exceptions among those.
    pub live: Vec<String>,
    pub switchover: SwitchoverJobs,
    /// The basic features that it lacks, each with the field whose absence turns it off.
    pub features_off: BTreeMap<Feature, String>,
    /// What the `commands` driver needs; a built-in engine has none.
    pub definition: Option<Box<EngineSpec>>,
}

/// The engine that the field at `path` names: one that is built in, or else the Engine whose spec `look_up` finds.
pub fn find<'a>(name: &str, path: &Path, look_up: impl FnOnce() -> Option<&'a Value>) -> Result<Description, Invalid> {
    find_built_in(name, path).or_else(|unknown| {
        let spec = parse(look_up().ok_or(unknown)?, &Path::spec());
        let valid = spec.and_then(|spec: EngineSpec| spec.validate().map(|()| spec.describe()));
        valid.map_err(|invalid| path.invalid(format!("in Engine {name}, {invalid}")))
    })
}

/// A trailing `*` in a pattern matches any ending.
pub(super) fn listed(patterns: &[impl AsRef<str>], setting: &str) -> bool {
    let plain = |name: &str| name.to_lowercase().replace('-', "_");
    let setting = plain(setting);
    patterns
        .iter()
        .map(|pattern| plain(pattern.as_ref()))
        .any(|pattern| pattern.strip_suffix('*').map_or(pattern == setting, |stem| setting.starts_with(stem)))
}

impl Description {
    pub fn needs_restart(&self, setting: &str) -> bool {
        listed(&self.restart, setting) && !listed(&self.live, setting)
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// Why a feature is off, if it is.
    pub fn lacks(&self, feature: Feature) -> Option<String> {
        self.features_off.get(&feature).map(|field| format!("{feature:?} is off, since the Engine has no {field}"))
    }

    /// The first field that tablets of `earlier` and of this could not disagree on and still work together.
    pub fn breaks_with(&self, earlier: &Self) -> Option<&'static str> {
        let fields = [
            ("coordination", self.coordination == earlier.coordination),
            // The record would count on more than a leader with the old commands does.
            ("synchronous", self.synchronous == earlier.synchronous),
            ("maxAcknowledgements", self.max_acknowledgements == earlier.max_acknowledgements),
            ("port", self.port == earlier.port),
            ("peerPort", self.peer_port == earlier.peer_port),
            ("adminUser", self.admin_user == earlier.admin_user),
        ];
        fields.into_iter().find_map(|(field, same)| (!same).then_some(field))
    }
}
