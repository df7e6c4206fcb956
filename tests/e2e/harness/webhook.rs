//! A real admission webhook for one namespace. The API server calls it over TLS.

use std::sync::Arc;
use std::{fs, io};

use axum::serve::Listener;
use axum::{Json, Router};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::*;

/// The address that the API server's own certificate is for, which the webhook borrows.
const HUB: &str = "10.77.0.1";

pub struct Webhook {
    name: String,
    server: tokio::task::JoinHandle<io::Result<()>>,
}

impl Webhook {
    /// `admit` may change each pod, Job, StatefulSet and claim that is created, or refuse it.
    pub fn start(
        ns: &Namespace,
        admit: impl Fn(&mut Value) -> Result<(), String> + Clone + Send + Sync + 'static,
    ) -> Self {
        let review = async move |Json(review): Json<Value>| {
            let (request, mut object) = (&review["request"], review["request"]["object"].clone());
            let mut response = match admit(&mut object) {
                Ok(()) => {
                    let patch = json!([{"op": "replace", "path": "/spec", "value": object["spec"]}]);
                    json!({"allowed": true, "patchType": "JSONPatch", "patch": STANDARD.encode(patch.to_string())})
                }
                Err(message) => json!({"allowed": false, "status": {"code": 403, "message": message}}),
            };
            response["uid"] = request["uid"].clone();
            Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
        };
        let listener = RUNTIME.block_on(TcpListener::bind((HUB, 0))).unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap());
        let server =
            RUNTIME.spawn(axum::serve(Secure(listener, acceptor()), Router::new().fallback(review)).into_future());

        let rule = |operations: &[&str], resources: &[&str]| json!({"operations": operations, "apiGroups": ["*"], "apiVersions": ["*"], "resources": resources});
        let authority = STANDARD.encode(fs::read(format!("{}/ca.crt", sandbox_directory())).unwrap());
        let webhook = json!({
            "name": "test.shardwright.io", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"url": url, "caBundle": authority},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}},
            "rules": [rule(&["CREATE"], &["pods", "jobs", "persistentvolumeclaims"]), rule(&["CREATE", "UPDATE"], &["statefulsets"])],
        });
        let kind = "MutatingWebhookConfiguration";
        ns.apply(&json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": ns.name}, "webhooks": [webhook]}));
        Self { name: ns.name.clone(), server }
    }
}

impl Drop for Webhook {
    fn drop(&mut self) {
        run("kubectl", &["delete", "mutatingwebhookconfiguration", &self.name], "").ok();
        self.server.abort();
    }
}

fn acceptor() -> TlsAcceptor {
    let file = |name: &str| format!("{}/api.{name}", sandbox_directory());
    let (chain, key) =
        (vec![CertificateDer::from_pem_file(file("crt")).unwrap()], PrivateKeyDer::from_pem_file(file("key")).unwrap());
    #[expect(deprecated, reason = "the product uses ring too")]
    let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    Arc::new(
        config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap(),
    )
    .into()
}

struct Secure(TcpListener, TlsAcceptor);

impl Listener for Secure {
    type Io = TlsStream<TcpStream>;
    type Addr = ();

    async fn accept(&mut self) -> (Self::Io, ()) {
        loop {
            if let Ok(stream) = self.1.accept(Listener::accept(&mut self.0).await.0).await {
                return (stream, ());
            }
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}
