//! The agent's port, which takes both plain connections and TLS, and what each caller may ask there.

use std::io;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::inputs::Inputs;
use crate::tls::{self, Caller};

/// The first byte of a TLS connection, which no HTTP request has.
const HANDSHAKE: u8 = 0x16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Routes {
    pub for_anybody: Router,
    /// These routes require the poolers' token only once every pooler has it.
    pub for_any_pooler: Router,
    /// These routes always require that token, and TLS whenever peers do.
    pub for_known_poolers: Router,
    pub for_peers: Router,
}

pub async fn serve(mut listener: TcpListener, tls: tls::Current, routes: Routes) {
    let asking_token =
        |routes: Router, always| routes.layer(middleware::from_fn_with_state((tls.clone(), always), check_token));
    let (for_any_pooler, for_known_poolers) =
        (asking_token(routes.for_any_pooler, false), asking_token(routes.for_known_poolers, true));
    let confidential = routes.for_peers.clone().merge(for_known_poolers.clone());
    let confidential = confidential.layer(middleware::from_fn_with_state(tls.clone(), refuse_plain));
    let plain = hand_over_to(routes.for_anybody.merge(for_any_pooler.clone()).merge(confidential));
    let (poolers, peers) = (hand_over_to(for_any_pooler.merge(for_known_poolers)), hand_over_to(routes.for_peers));
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        let (plain, poolers, peers, tls) = (plain.clone(), poolers.clone(), peers.clone(), tls.get());
        tokio::spawn(timeout(HANDSHAKE_TIMEOUT, async move {
            let mut first = [0];
            stream.set_nodelay(true)?;
            // Peers keep their connections, and one whose node has died never closes its own.
            rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
            stream.peek(&mut first).await?;
            match tls.filter(|_| first == [HANDSHAKE]) {
                Some(tls) => match tls.accept(stream).await? {
                    (stream, Caller::Tablet) => drop(peers.send(stream)),
                    (stream, Caller::Anonymous) => drop(poolers.send(stream)),
                },
                None => drop(plain.send(stream)),
            }
            io::Result::Ok(())
        }));
    }
}

async fn refuse_plain(State(tls): State<tls::Current>, request: Request, next: Next) -> Response {
    if tls.get().is_some_and(|tls| !tls.stage.accepts_plain_peers()) {
        return (StatusCode::FORBIDDEN, "this takes TLS, with the shard's certificate").into_response();
    }
    next.run(request).await
}

async fn check_token(State((tls, always)): State<(tls::Current, bool)>, request: Request, next: Next) -> Response {
    let token = tls.pooler_token();
    let is_shown = token.as_ref().is_some_and(|token| shows(&request, &token.secret));
    if !is_shown && (always || token.is_some_and(|token| token.is_required)) {
        return (StatusCode::FORBIDDEN, "this takes the token of the shard's poolers").into_response();
    }
    next.run(request).await
}

pub async fn check_peer_token(request: Request, next: Next) -> Response {
    if !Inputs::read().is_ok_and(|inputs| shows(&request, &inputs.accounts.peer_token())) {
        return (StatusCode::UNAUTHORIZED, "the superuser's password differs").into_response();
    }
    next.run(request).await
}

/// Compares digests, so that timing reveals nothing of the token.
fn shows(request: &Request, token: &str) -> bool {
    request.headers().get(AUTHORIZATION).map(Sha256::digest) == Some(Sha256::digest(token))
}

/// Has a request handled on another runtime.
pub async fn run_on(State(runtime): State<Handle>, request: Request, next: Next) -> Response {
    let response = AbortOnDropHandle::new(runtime.spawn(next.run(request))).await;
    response.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

/// Serves `routes` on each connection that is sent to the returned channel.
fn hand_over_to<Io: AsyncRead + AsyncWrite + Unpin + Send + 'static>(routes: Router) -> mpsc::UnboundedSender<Io> {
    let (sender, receiver) = mpsc::unbounded_channel();
    tokio::spawn(axum::serve(Accepted(receiver), routes).into_future());
    sender
}

struct Accepted<Io>(mpsc::UnboundedReceiver<Io>);

impl<Io: AsyncRead + AsyncWrite + Unpin + Send + 'static> Listener for Accepted<Io> {
    type Io = Io;
    type Addr = ();

    async fn accept(&mut self) -> (Io, ()) {
        match self.0.recv().await {
            Some(connection) => (connection, ()),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::Json;
    use axum::routing::get;
    use planner::render::certificate::Authority;
    use protocol::access::{Access, Certificates, PoolerToken, TlsStage};

    use super::*;
    use crate::http::Server;
    use crate::tls::Tls;

    /// The paths that answer.
    async fn reach((caller, token): (Server, Option<&str>)) -> String {
        let mut paths = Vec::new();
        for path in ["/probe", "/call", "/verifiers", "/answer"] {
            paths.extend(caller.request(path, None, token).await.ok().map(|_| path));
        }
        paths.concat()
    }

    #[tokio::test]
    async fn only_a_pooler_with_the_token_is_heard_and_it_passes_for_no_tablet() {
        let now = jiff::Timestamp::now();
        let authority = Authority::new(b"own", now).unwrap();
        let issued = authority.issue("db", vec!["db".into()], b"seed", now).unwrap();
        let certificates = Certificates { authorities: vec![authority.certificate], ..issued };
        let (current, listener) = (tls::Current::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let demand_token = |is_required| {
            let pooler_token = Some(PoolerToken { secret: "token".into(), is_required });
            let certificates = Some(certificates.clone());
            current
                .update(&Access { stage: TlsStage::Optional, certificates, pooler_token, ..Access::default() }, "db")
                .unwrap();
        };
        let (port, route) = (listener.local_addr().unwrap().port(), |path| Router::new().route(path, get(Json(0))));
        let routes = Routes {
            for_anybody: route("/probe"),
            for_any_pooler: route("/call"),
            for_known_poolers: route("/verifiers"),
            for_peers: route("/answer"),
        };
        tokio::spawn(serve(listener, current.clone(), routes));
        let pooler = |expected_name: Option<&str>, token: Option<&'static str>| {
            let tls =
                expected_name.map(|name| Arc::new(Tls::anonymous(TlsStage::Optional, name, &certificates).unwrap()));
            (Server::new("127.0.0.1", port, tls), token)
        };

        demand_token(false);
        assert_eq!(reach(pooler(None, None)).await, "/probe/call");
        demand_token(true);
        assert_eq!(reach(pooler(None, None)).await, "/probe");
        assert_eq!(reach(pooler(Some("db"), Some("wrong"))).await, "");
        assert_eq!(reach(pooler(Some("db"), Some("token"))).await, "/call/verifiers");
        assert_eq!(reach(pooler(Some("another-shard"), Some("token"))).await, "");
        assert_eq!(reach((Server::peer("127.0.0.1", port, &current), None)).await, "/answer");
    }
}
