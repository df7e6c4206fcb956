//! What the operator has to know of each engine's TLS.

use super::{Coordination, Description};

/// Valkey cannot take both kinds of connection on one port, and neither can etcd's peers.
pub const VALKEY_PORT: u16 = 6380;
pub const ETCD_PEER_PORT: u16 = 2383;
/// Given both on one port, etcd before 3.4.25 and 3.5.8 may start up deaf to its plain clients.
pub const ETCD_CLIENT_PORT: u16 = 2382;

pub fn client_port(engine: &str, description: &Description) -> u16 {
    match engine {
        "valkey" => VALKEY_PORT,
        "etcd" => ETCD_CLIENT_PORT,
        _ => description.port,
    }
}

pub fn peer_port(engine: &str) -> Option<u16> {
    (engine == "etcd").then_some(ETCD_PEER_PORT)
}

/// Whether a setting is one that the agent makes while TLS is on.
pub fn is_setting(engine: &str, setting: &str) -> bool {
    let ours: &[&str] = match engine {
        "postgres" => &["ssl", "ssl_cert_file", "ssl_key_file"],
        "valkey" => {
            &["tls-port", "tls-cert-file", "tls-key-file", "tls-ca-cert-file", "tls-replication", "tls-auth-clients"]
        }
        "etcd" => {
            &["cert-file", "key-file", "trusted-ca-file", "peer-cert-file", "peer-key-file", "peer-trusted-ca-file"]
        }
        _ => &[],
    };
    ours.iter().any(|name| name.eq_ignore_ascii_case(setting))
}

/// A URI's template, changed so that clients verify the server. `{caFile}` stands for the path of `ca.crt`.
pub fn verifying(engine: &str, description: &Description, uri: &str) -> Option<String> {
    let separator = if uri.contains('?') { '&' } else { '?' };
    match engine {
        "postgres" => Some(format!("{uri}{separator}sslmode=verify-full&sslrootcert={{caFile}}")),
        "valkey" | "etcd" => Some(uri.replacen("://", "s://", 1)),
        _ => description.definition.as_ref()?.tls_uri.clone(),
    }
}

impl Description {
    pub fn restarts_for_tls(&self) -> bool {
        self.coordination == Coordination::Consensus || self.definition.is_some()
    }
}
