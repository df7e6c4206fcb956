//! What the operator hands a shard's agents in the Secret `<shard>.access`, and what they report back.
//!
//! Agents outlive operator upgrades, so fields may be added but never changed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::import::Upstream;
use crate::is_default;

pub const ACCESS_KEY: &str = "access.json";

#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Access {
    /// Changes whenever another field does. Empty while all the others have their defaults.
    pub revision: String,
    pub stage: TlsStage,
    /// The last stage that every tablet had reached.
    pub settled: TlsStage,
    /// Unset while the stage is `Off`.
    pub certificates: Option<Certificates>,
    pub users: Vec<Login>,
    /// Kept out of `users`, where an older agent would give them the application's database. These cannot log in.
    pub users_without_databases: Vec<Login>,
    pub databases: Vec<Database>,
    pub hba: Vec<String>,
    pub import_from: Option<Upstream>,
    /// Unset while any tablet's agent is too old to support tokens.
    pub pooler_token: Option<PoolerToken>,
    /// For each `encryptionSecret`, by name: its keys, or what is wrong with it. The private keys also decrypt other
    /// shards' backups and passwords, so tablets get only the public keys unless they are restoring.
    pub backup_keys: BTreeMap<String, Result<String, String>>,
}

/// The token with which a shard's poolers authenticate to its tablets' agents.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PoolerToken {
    pub secret: String,
    /// False until every pooler has it.
    pub is_required: bool,
}

impl Access {
    pub fn all_users(&self) -> impl Iterator<Item = &Login> {
        self.users.iter().chain(&self.users_without_databases)
    }
}

/// The steps from one mode to another. Tablets at neighbouring stages can reach each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TlsStage {
    #[default]
    Off,
    /// Tablets accept TLS, and still call each other without it.
    Accepting,
    /// They call each other with TLS, and still accept calls without it.
    Dialing,
    /// Tablets require TLS of each other, but not of clients.
    Optional,
    Required,
}

impl From<TlsMode> for TlsStage {
    fn from(mode: TlsMode) -> Self {
        match mode {
            TlsMode::Off => Self::Off,
            TlsMode::Optional => Self::Optional,
            TlsMode::Required => Self::Required,
        }
    }
}

impl TlsStage {
    pub fn towards(self, mode: TlsMode) -> Self {
        match (self, mode) {
            (Self::Off | Self::Accepting, TlsMode::Off) => Self::Off,
            (Self::Dialing, TlsMode::Off) | (Self::Off, _) => Self::Accepting,
            (Self::Optional | Self::Required, TlsMode::Off) | (Self::Accepting, _) => Self::Dialing,
            (Self::Dialing | Self::Optional | Self::Required, mode) => mode.into(),
        }
    }

    pub fn accepts_tls(self) -> bool {
        self >= Self::Accepting
    }

    pub fn dials_tls(self) -> bool {
        self >= Self::Dialing
    }

    pub fn accepts_plain_peers(self) -> bool {
        self <= Self::Dialing
    }

    pub fn accepts_plain_clients(self) -> bool {
        self <= Self::Optional
    }
}

/// All in PEM. A shard's tablets share one certificate, which serves them as servers and as clients.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Certificates {
    pub chain: String,
    pub key: String,
    pub authorities: Vec<String>,
    /// Digest of what the certificate was made or taken from.
    pub source: String,
    pub starts_at: Timestamp,
    pub expires_at: Timestamp,
    /// When an authority was added, until tablets and clients have had time to learn of it.
    #[serde(skip_serializing_if = "is_default")]
    pub introduced_at: Option<Timestamp>,
}

impl Certificates {
    /// The content of `ca.crt`.
    pub fn bundle(&self) -> String {
        self.authorities.concat()
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Login {
    pub name: String,
    pub password: String,
    pub rights: Rights,
    /// In [`Access::users`], an empty list means the same databases as the application's account.
    pub databases: Vec<String>,
    pub roles: Vec<String>,
}

/// Part of a tablet's status.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AccessReport {
    /// The revision in force.
    pub revision: String,
    /// Whether the tablet applied it as the leader. Only the leader creates users and databases.
    pub led: bool,
    /// The users, databases and rules of that revision that the engine refused. Each message starts with the field.
    pub failures: Vec<String>,
    /// What keeps a later revision from being put in force.
    pub obstacle: Option<String>,
}

impl AccessReport {
    pub fn refuses_host_rules(&self) -> bool {
        self.failures.iter().any(|failure| failure.starts_with("hba["))
    }
}

/// Names of users, roles, databases and extensions. None can be a pattern in a host rule or an ACL.
pub const NAME: &str = "^[a-zA-Z0-9_][-_.a-zA-Z0-9]*$";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum TlsMode {
    Off,
    Optional,
    #[default]
    Required,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Rights {
    #[default]
    ReadWrite,
    ReadOnly,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Database {
    /// Its name. In Valkey and etcd, a database is the keys that start with it.
    #[schemars(length(max = 63), regex(pattern = NAME))]
    pub name: String,
    /// One of `users`. If unset, a new database is the application's.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 63))]
    pub owner: Option<String>,
    /// PostgreSQL extensions to create in it. The image has to have them.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64), inner(length(max = 63), regex(pattern = NAME)))]
    pub extensions: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::TlsStage::*;
    use super::*;

    #[test]
    fn every_step_between_modes_keeps_tablets_in_reach_of_each_other() {
        let reaches =
            |from: TlsStage, to: TlsStage| if from.dials_tls() { to.accepts_tls() } else { to.accepts_plain_peers() };
        for start in [Off, Accepting, Dialing, Optional, Required] {
            for mode in [TlsMode::Off, TlsMode::Optional, TlsMode::Required] {
                let path: Vec<TlsStage> =
                    std::iter::successors(Some(start), |stage| Some(stage.towards(mode))).take(4).collect();
                assert_eq!(path[3], mode.into());
                assert!(path.windows(2).all(|step| reaches(step[0], step[1]) && reaches(step[1], step[0])), "{path:?}");
            }
        }
    }
}
