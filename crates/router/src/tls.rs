//! TLS towards clients and towards shards.

use std::sync::Arc;

use api::access::certificate::{self, Parsed};
use protocol::access::Certificates;
use protocol::router::{Protocol, RouterConfig};
use ring::digest;
use rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use x509_cert::der::Decode;

pub struct Tls {
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
    /// What SCRAM binds a login to.
    pub certificate_hash: Option<Vec<u8>>,
}

impl Tls {
    pub fn of(config: &RouterConfig) -> Result<Option<Self>, String> {
        config.certificates.as_ref().map(|certificates| Self::new(certificates, config.protocol)).transpose()
    }

    fn new(certificates: &Certificates, protocol: Protocol) -> Result<Self, String> {
        let Parsed { chain, key, roots } = Parsed::of(certificates)?;
        let certificate_hash = chain.first().and_then(|own| hash(own));
        let provider = Arc::new(certificate::provider());
        let configs = || {
            let server = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
            let client = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
            let server = server.with_no_client_auth().with_single_cert(chain, key)?;
            Ok((server, client.with_root_certificates(roots).with_no_client_auth()))
        };
        let (mut server, client) = configs().map_err(|error: rustls::Error| error.to_string())?;
        // A client of PostgreSQL that begins with TLS at once insists on this.
        server.alpn_protocols.extend((protocol == Protocol::Postgres).then(|| b"postgresql".into()));
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into(), certificate_hash })
    }
}

/// RFC 5929 hashes a certificate with the function that its signature uses.
fn hash(certificate: &[u8]) -> Option<Vec<u8>> {
    let signature = x509_cert::Certificate::from_der(certificate).ok()?.signature_algorithm.oid.to_string();
    // RSA, and ECDSA.
    let function = match signature.as_str() {
        "1.2.840.113549.1.1.11" | "1.2.840.10045.4.3.2" => &digest::SHA256,
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" => &digest::SHA384,
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(function, certificate).as_ref().into())
}
