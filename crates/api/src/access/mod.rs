//! Who may reach a shard, and how: TLS, users, databases, host rules and the Services' type.

pub mod certificate;
pub mod host_rule;

use std::collections::BTreeMap;
use std::net::IpAddr;

use protocol::access::{NAME, Rights, TlsMode};
use protocol::{OBJECT_NAME, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::template::check_keys;
use crate::validate::{Invalid, Path};

/// Unless `credentials` names another.
pub const APPLICATION_USER: &str = "app";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tls {
    /// `Off`, `Optional` (clients choose) or `Required` (the default).
    #[serde(default, deserialize_with = "mode")]
    #[schemars(schema_with = "mode_schema")]
    pub mode: TlsMode,
    /// A Secret with `tls.crt`, `tls.key` and `ca.crt`, as cert-manager makes; generated if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub secret_name: Option<String>,
    /// Further names, or addresses, that the certificate has to be for.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 32))]
    pub dns_names: Vec<String>,
}

/// YAML makes `false` of a bare `Off` before we see it.
pub fn mode<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<TlsMode, D::Error> {
    match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::Bool(false) => Ok(TlsMode::Off),
        word => TlsMode::deserialize(word).map_err(|_| serde::de::Error::custom("use Off, Optional or Required")),
    }
}

fn mode_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct User {
    /// The name to log in with.
    #[schemars(length(max = 63), regex(pattern = NAME))]
    #[serde_with(skip_apply)]
    pub name: String,
    /// `ReadWrite` (the default) or `ReadOnly`.
    pub access: Rights,
    /// The databases that it reaches, beside those that it owns. `[]` is none. One that has never had any reaches the application's.
    #[schemars(length(max = 64), inner(length(max = 63), regex(pattern = NAME)))]
    pub databases: Option<Vec<String>>,
    /// Roles of PostgreSQL or etcd to make it a member of. They have to exist.
    #[schemars(length(max = 32), inner(length(max = 63), regex(pattern = NAME)))]
    pub in_roles: Vec<String>,
    /// A Secret with its `password`; generated if unset.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub secret_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Exposure {
    /// `ClusterIP` (the default), `NodePort` or `LoadBalancer`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub r#type: ServiceType,
    /// Annotations. In a value, `{service}` stands for the Service's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    /// The networks that a load balancer admits, such as `10.0.0.0/8`.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub load_balancer_source_ranges: Vec<String>,
    /// Leaves the replicas Service as it is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub leader_only: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TlsStatus {
    /// The mode that the connection Secrets are for.
    pub mode: TlsMode,
    /// When the tablets' certificate ends.
    pub expires_at: String,
}

/// Whether PostgreSQL would take a password for its hash. Clients' URIs and the pooler need the password itself.
pub fn is_password_hash(password: &str) -> bool {
    let is_md5 = |digits: &str| digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    password.starts_with("SCRAM-SHA-256$") || password.strip_prefix("md5").is_some_and(is_md5)
}

impl Exposure {
    pub fn validate(&self, path: &Path) -> Result<(), Invalid> {
        check_keys(self.annotations.keys(), &path.field("annotations"))?;
        let path = path.field("loadBalancerSourceRanges");
        let ranges = &self.load_balancer_source_ranges;
        path.require(
            ranges.is_empty() || self.r#type == ServiceType::LoadBalancer,
            "set type: LoadBalancer, or remove this field",
        )?;
        ranges.iter().enumerate().try_for_each(|(index, range)| {
            path.index(index).require(is_network(range), "write a network, such as 10.0.0.0/8")
        })
    }
}

fn is_network(range: &str) -> bool {
    let Some((address, bits)) = range.trim().split_once('/') else { return false };
    match (address.parse::<IpAddr>(), bits.parse::<u8>()) {
        (Ok(address), Ok(bits)) => bits <= if address.is_ipv4() { 32 } else { 128 },
        _ => false,
    }
}
