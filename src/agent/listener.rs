//! The agent's port. The kubelet's probes and the poolers' calls are always plain, and peers may speak TLS on it.

use std::{io, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    http::StatusCode,
    middleware::{self, Next},
    response::{IntoResponse, Response},
    serve::Listener,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::mpsc,
    time::timeout,
};

use super::tls;

/// The first byte of a TLS connection, which no HTTP request has.
const HANDSHAKE: u8 = 0x16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(mut listener: TcpListener, tls: tls::Current, for_anybody: Router, for_peers: Router) {
    let guarded = for_peers.clone().layer(middleware::from_fn_with_state(tls.clone(), refuse_plain));
    let (plain, secure) = (hand_over_to(for_anybody.merge(guarded)), hand_over_to(for_peers));
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        let (plain, secure, tls) = (plain.clone(), secure.clone(), tls.get());
        tokio::spawn(timeout(HANDSHAKE_TIMEOUT, async move {
            let mut first = [0];
            stream.set_nodelay(true)?;
            // Peers keep their connections, and one whose node has died never closes its own.
            rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
            stream.peek(&mut first).await?;
            match tls.filter(|_| first == [HANDSHAKE]) {
                Some(tls) => drop(secure.send(tls.accept(stream).await?)),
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

/// Serves `routes` on each connection that is sent.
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
