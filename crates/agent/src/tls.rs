//! TLS between a shard's tablets. Each side shows the shard's certificate, and accepts only one for this shard. Poolers
//! check it too, and show a token instead.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use api::access::certificate::{self, Parsed};
use bytes::Bytes;
use http_body_util::Full;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use protocol::access::{Access, Certificates, PoolerToken, TlsStage};
use protocol::pod_layout::RUN_DIRECTORY;
use rustls::pki_types::ServerName;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server};

use crate::volume::write_atomically;
use crate::{During, Error, Result};

pub struct Tls {
    pub stage: TlsStage,
    /// The leader Service's host. Tablets dial addresses, and check this name.
    pub name: String,
    pub client: Arc<ClientConfig>,
    /// Each `Tls` has its own connection pool, so no connection outlives the certificates that it was made with.
    pub(crate) https: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    server: Arc<ServerConfig>,
    certificates: Certificates,
}

#[derive(Debug, PartialEq)]
pub enum Caller {
    Tablet,
    Anonymous,
}

impl Tls {
    fn new(stage: TlsStage, name: &str, certificates: &Certificates) -> Result<Self> {
        let Parsed { chain, key, roots } = Parsed::of(certificates).map_err(Error::Failed)?;
        let (provider, roots, what) = (Arc::new(certificate::provider()), Arc::new(roots), "setting up TLS");
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
            .allow_unauthenticated()
            .build()
            .during(what)?;
        let client =
            ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions().during(what)?;
        let client =
            client.with_root_certificates(roots).with_client_auth_cert(chain.clone(), key.clone_key()).during(what)?;
        let server =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().during(what)?;
        let server = server.with_client_cert_verifier(verifier).with_single_cert(chain, key).during(what)?;
        Ok(Self {
            stage,
            name: name.into(),
            https: https_client(client.clone(), name)?,
            client: client.into(),
            server: server.into(),
            certificates: certificates.clone(),
        })
    }

    /// For a pooler, which presents no client certificate: its own is not a tablet's.
    pub fn anonymous(stage: TlsStage, name: &str, certificates: &Certificates) -> Result<Self> {
        let client = ClientConfig::builder_with_provider(certificate::provider().into());
        let client = client.with_safe_default_protocol_versions().during("setting up TLS")?;
        let client =
            client.with_root_certificates(Parsed::of(certificates).map_err(Error::Failed)?.roots).with_no_client_auth();
        Ok(Self {
            https: https_client(client.clone(), name)?,
            client: client.into(),
            ..Self::new(stage, name, certificates)?
        })
    }

    /// An authority may sign for others too, so the caller's name is checked as a server's would be.
    pub async fn accept(&self, stream: TcpStream) -> io::Result<(server::TlsStream<TcpStream>, Caller)> {
        let stream = TlsAcceptor::from(self.server.clone()).accept(stream).await?;
        match stream.get_ref().1.peer_certificates() {
            Some([own, ..]) if certificate::is_for(own, &self.name) => Ok((stream, Caller::Tablet)),
            None => Ok((stream, Caller::Anonymous)),
            _ => Err(io::Error::other("the certificate is another shard's")),
        }
    }
}

pub(crate) fn tcp_connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.enforce_http(false);
    connector
}

pub(crate) fn http_client<C: Connect + Clone>(connector: C) -> Client<C, Full<Bytes>> {
    Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector)
}

fn https_client(config: ClientConfig, name: &str) -> Result<Client<HttpsConnector<HttpConnector>, Full<Bytes>>> {
    let name = FixedServerNameResolver::new(ServerName::try_from(name.to_owned()).during("setting up TLS")?);
    let connector = HttpsConnectorBuilder::new().with_tls_config(config).https_only().with_server_name_resolver(name);
    Ok(http_client(connector.enable_http1().wrap_connector(tcp_connector())))
}

/// What is in force now, for all of the agent's tasks.
#[derive(Clone, Default)]
pub struct Current {
    tls: Arc<Mutex<Option<Arc<Tls>>>>,
    pooler_token: Arc<Mutex<Option<PoolerToken>>>,
}

impl Current {
    /// `None` while TLS is off.
    pub fn get(&self) -> Option<Arc<Tls>> {
        self.tls.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn pooler_token(&self) -> Option<PoolerToken> {
        self.pooler_token.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// `None` while tablets call each other without TLS.
    pub fn for_dialing(&self) -> Option<Arc<Tls>> {
        self.get().filter(|tls| tls.stage.dials_tls())
    }

    pub fn update(&self, access: &Access, name: &str) -> Result {
        *self.pooler_token.lock().unwrap_or_else(PoisonError::into_inner) = access.pooler_token.clone();
        let next = match (&access.certificates, self.get()) {
            (None, _) => None,
            (Some(new), Some(old)) if old.stage == access.stage && old.certificates == *new => return Ok(()),
            (Some(new), _) => Some(Arc::new(Tls::new(access.stage, name, new)?)),
        };
        *self.tls.lock().unwrap_or_else(PoisonError::into_inner) = next;
        Ok(())
    }
}

/// The paths of the engine's TLS files. They are copies, since some engines refuse a group-readable key.
pub struct Files {
    pub certificate: String,
    pub key: String,
    pub authorities: String,
}

impl Files {
    pub fn paths() -> Self {
        let path = |name: &str| format!("{RUN_DIRECTORY}/{name}");
        Self { certificate: path("tls.crt"), key: path("tls.key"), authorities: path("ca.crt") }
    }

    pub fn write(access: &Access) -> Result {
        access.certificates.iter().try_for_each(Self::write_certificates)
    }

    pub fn write_certificates(certificates: &Certificates) -> Result {
        let Self { certificate, key, authorities } = Self::paths();
        let files =
            [(authorities, &certificates.bundle()), (key, &certificates.key), (certificate, &certificates.chain)];
        files
            .into_iter()
            .try_for_each(|(path, content)| write_atomically(&PathBuf::from(&path), content, false).during(&path))
    }
}

#[cfg(test)]
mod tests {
    use planner::render::certificate::Authority;
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    /// What a tablet of `shard` has, which trusts `trusted` and takes others for its own if they are for `db`.
    fn tablet(shard: &str, issuer: &Authority, trusted: &Authority) -> Tls {
        let issued = issuer.issue(shard, vec![shard.into()], b"seed", jiff::Timestamp::now()).unwrap();
        Tls::new(TlsStage::Required, "db", &Certificates { authorities: vec![trusted.certificate.clone()], ..issued })
            .unwrap()
    }

    /// Whether the server accepts the client, and whether the client does the server.
    async fn meet(client: &Tls, server: &Tls) -> (bool, bool) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let call = async {
            let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let connector = tokio_rustls::TlsConnector::from(client.client.clone());
            let mut stream = connector.connect(client.name.clone().try_into().unwrap(), stream).await.ok()?;
            drop(stream.read_u8().await);
            Some(())
        };
        let answer = async { server.accept(listener.accept().await.unwrap().0).await.is_ok() };
        let (accepted, trusted) = tokio::join!(answer, call);
        (accepted, trusted.is_some())
    }

    #[tokio::test]
    async fn tablets_accept_their_own_shard_and_neither_another_shard_nor_another_cluster() {
        let [own, other] = [b"a", b"b"].map(|seed| Authority::new(seed, jiff::Timestamp::now()).unwrap());
        let ours = tablet("db", &own, &own);
        assert_eq!(meet(&ours, &ours).await, (true, true));
        for stranger in [tablet("neighbour", &own, &own), tablet("db", &other, &own)] {
            assert!(!meet(&stranger, &ours).await.0);
            assert!(!meet(&ours, &stranger).await.1);
        }
    }
}
