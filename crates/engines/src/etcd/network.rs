//! Where a member listens and is called, at each stage of TLS.

use agent::Options;
use agent::driver::version::Version;
use agent::http::Server;
use agent::tls::{self, Files};
use api::engine::tls::{ETCD_CLIENT_PORT, ETCD_PEER_PORT};
use protocol::access::TlsStage;

use super::gateway::{CLIENT_PORT, LOCAL};

const PLAIN_PEER_PORT: u16 = 2380;

fn url(scheme: &str, host: &str, port: u16) -> String {
    if host.contains(':') { format!("{scheme}://[{host}]:{port}") } else { format!("{scheme}://{host}:{port}") }
}

/// A member's URL in the membership.
pub fn peer_url(host: &str, stage: TlsStage) -> String {
    if stage.dials_tls() { url("https", host, ETCD_PEER_PORT) } else { url("http", host, PLAIN_PEER_PORT) }
}

pub fn tablet_of(peer_url: &str) -> &str {
    peer_url.split(['/', '.']).nth(2).unwrap_or_default()
}

/// The flags that only a restart changes. etcd reads its own certificate anew for each connection.
pub fn listening(tablet: &Options, stage: TlsStage, version: Option<Version>) -> Vec<(&'static str, String)> {
    let any = if tablet.address.contains(':') { "::" } else { "0.0.0.0" };
    let (plain_clients, plain_peers) = (url("http", any, CLIENT_PORT), url("http", any, PLAIN_PEER_PORT));
    if !stage.accepts_tls() {
        return vec![("listen-client-urls", plain_clients), ("listen-peer-urls", plain_peers)];
    }
    let mut clients = vec![url("https", any, ETCD_CLIENT_PORT)];
    if stage.accepts_plain_clients() {
        clients.push(plain_clients);
    } else {
        // The agent, and whoever has a shell in the pod, need no certificate. To others the usual port now speaks TLS.
        clients.extend([url("http", &LOCAL.host, CLIENT_PORT), url("https", &tablet.address, CLIENT_PORT)]);
    }
    let peers =
        [url("https", any, ETCD_PEER_PORT)].into_iter().chain(stage.accepts_plain_peers().then_some(plain_peers));
    // etcd would look a caller's address up in DNS, which lags. The certificate's name is checked instead.
    let skip_dns = if version >= Some([3, 6]) {
        "peer-skip-client-san-verification"
    } else {
        "experimental-peer-skip-client-san-verification"
    };
    let Files { certificate, key, authorities } = Files::paths();
    vec![
        ("listen-client-urls", clients.join(",")),
        ("listen-peer-urls", peers.collect::<Vec<_>>().join(",")),
        ("cert-file", certificate.clone()),
        ("key-file", key.clone()),
        ("peer-cert-file", certificate),
        ("peer-key-file", key),
        ("peer-trusted-ca-file", authorities),
        ("peer-client-cert-auth", "true".into()),
        ("peer-cert-allowed-hostname", tablet.tls_name()),
        (skip_dns, "true".into()),
    ]
}

/// The advertised URL follows what the member listens on, so that it too changes only with a restart.
pub fn client_url(host: &str, stage: TlsStage) -> String {
    url(if stage.accepts_plain_clients() { "http" } else { "https" }, host, CLIENT_PORT)
}

/// Another member's gateway.
pub fn gateway_of(host: &str, tls: &tls::Current) -> Server {
    Server::peer(host, if tls.for_dialing().is_some() { ETCD_CLIENT_PORT } else { CLIENT_PORT }, tls)
}
