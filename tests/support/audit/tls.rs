//! Follows the mounted connection Secret: once its `uri` asks for TLS, every new connection verifies the server.

use std::fs;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::Options;
use crate::session::Result;

pub struct Tls {
    pub port: u16,
    pub config: ClientConfig,
}

impl Tls {
    pub fn if_required() -> Result<Option<Self>> {
        let read = |key: &str| fs::read_to_string(format!("/connection/{key}"));
        if !read("tls-uri").is_ok_and(|tls| read("uri").is_ok_and(|uri| uri == tls)) {
            return Ok(None);
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(read("ca.crt")?.as_bytes()).flatten());
        #[expect(deprecated, reason = "the product uses ring too")]
        let config = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        Ok(Some(Self { port: read("tls-port")?.parse()?, config }))
    }
}

pub async fn connect(
    options: &Options,
    host: &str,
    plain_port: u16,
) -> Result<Either<TlsStream<TcpStream>, TcpStream>> {
    let tls = Tls::if_required()?;
    let stream = TcpStream::connect((host, tls.as_ref().map_or(plain_port, |tls| tls.port))).await?;
    stream.set_nodelay(true)?;
    let Some(tls) = tls else { return Ok(Either::Right(stream)) };
    let connector = TlsConnector::from(std::sync::Arc::new(tls.config));
    Ok(Either::Left(connector.connect(options.host.clone().try_into()?, stream).await?))
}
