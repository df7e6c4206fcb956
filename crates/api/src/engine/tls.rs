//! What the operator has to know of each engine's TLS.

use super::{Coordination, Description};

/// Valkey cannot take both kinds of connection on one port, and neither can etcd's peers.
pub const VALKEY_PORT: u16 = 6380;
pub const ETCD_PEER_PORT: u16 = 2383;
/// Given both on one port, etcd before 3.4.25 and 3.5.8 may start up deaf to its plain clients.
pub const ETCD_CLIENT_PORT: u16 = 2382;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    /// These are set where TLS has a port of its own.
    pub client_port: Option<u16>,
    pub peer_port: Option<u16>,
    /// The settings that the agent makes while TLS is on.
    pub settings: &'static [&'static str],
    pub verification: Option<Verification>,
}

/// How a URI tells clients to verify the server. `{caFile}` stands for the path of `ca.crt`.
#[derive(Clone, Debug, PartialEq)]
pub enum Verification {
    Parameters(&'static str),
    /// The scheme gains an `s`.
    Scheme,
    /// This takes the URI's place.
    Uri(String),
}

impl Description {
    pub fn tls_port(&self) -> u16 {
        self.tls.client_port.unwrap_or(self.port)
    }

    /// A URI's template, changed so that clients verify the server if they can.
    pub fn verifying(&self, uri: &str) -> String {
        match &self.tls.verification {
            Some(Verification::Parameters(more)) => format!("{uri}{}{more}", if uri.contains('?') { '&' } else { '?' }),
            Some(Verification::Scheme) => uri.replacen("://", "s://", 1),
            Some(Verification::Uri(other)) => other.clone(),
            None => uri.into(),
        }
    }

    pub fn restarts_for_tls(&self) -> bool {
        self.coordination == Coordination::Consensus || self.definition.is_some()
    }
}
