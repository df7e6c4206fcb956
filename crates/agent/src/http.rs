//! HTTP, to peers and to engines that speak it.

use std::{borrow::Cow, io, sync::Arc};

use futures::{Stream, TryStreamExt};
use http::{
    Response, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST},
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    body::{Bytes, Incoming},
    client::conn::http1,
};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_util::{either::Either, task::AbortOnDropHandle};

use crate::{
    During, Error, Result,
    tls::{self, Tls},
};

const BODY_LIMIT: usize = 8 << 20;

#[derive(Clone)]
pub struct Server {
    pub host: Cow<'static, str>,
    port: u16,
    tls: Option<Arc<Tls>>,
    /// Goes with each poll.
    token: Option<String>,
}

impl Server {
    /// In this pod, so without TLS.
    pub const fn local(port: u16) -> Self {
        Self { host: Cow::Borrowed("127.0.0.1"), port, tls: None, token: None }
    }

    /// A tablet's agent, as a pooler calls it.
    pub fn for_pooler(host: &str, port: u16, tls: Option<Arc<Tls>>, token: Option<String>) -> Self {
        Self { host: host.to_owned().into(), port, tls, token }
    }

    /// In another tablet.
    pub fn peer(host: &str, port: u16, tls: &tls::Current) -> Self {
        Self { host: host.to_owned().into(), port, tls: tls.for_dialing(), token: None }
    }

    /// Sends `body`, or a GET without one.
    pub async fn request(&self, path: &str, body: Option<&Value>, token: Option<&str>) -> Result<Value> {
        self.connect().await?.request(path, body, token).await
    }

    /// The same on the connection in `kept`, if that still leads here, or else on a new one, which is left there. A TLS
    /// handshake costs many times more than the question.
    pub async fn poll(&self, path: &str, body: Option<&Value>, kept: &mut Option<Connection>) -> Result<Value> {
        if let Some(mut connection) = kept.take().filter(|connection| connection.server == *self)
            && let Ok(answer) = connection.request(path, body, self.token.as_deref()).await
        {
            *kept = Some(connection);
            return Ok(answer);
        }
        let mut connection = self.connect().await?;
        let answer = connection.request(path, body, self.token.as_deref()).await?;
        *kept = Some(connection);
        Ok(answer)
    }

    pub async fn text(&self, path: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.connect().await?.exchange(path, None, None).await?.1).into_owned())
    }

    /// An answer of any size. If it breaks off, the last item is an error.
    pub async fn download(
        &self,
        path: &str,
        body: Option<&Value>,
        token: &str,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + use<>> {
        let mut connection = self.connect().await?;
        let response = connection.send(path, body, Some(token)).await?;
        let status = response.status();
        if !status.is_success() {
            let answer = Limited::new(response, BODY_LIMIT).collect().await.during(path)?.to_bytes();
            return Err(Error(format!("{path}: {status}: {}", String::from_utf8_lossy(&answer).trim())));
        }
        Ok(response.into_data_stream().map_err(move |error| {
            let _open = &connection;
            io::Error::other(error)
        }))
    }

    async fn connect(&self) -> Result<Connection> {
        let stream = TcpStream::connect((&*self.host, self.port)).await.during("connecting")?;
        stream.set_nodelay(true).during("connecting")?;
        let stream = match &self.tls {
            Some(tls) => Either::Left(tls.connect(stream).await.during("connecting")?),
            None => Either::Right(stream),
        };
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.during("connecting")?;
        Ok(Connection { server: self.clone(), sender, _task: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }
}

/// New certificates make it another server, so that no connection outlives the trust in which it was made.
impl PartialEq for Server {
    fn eq(&self, other: &Self) -> bool {
        let tls = |server: &Self| server.tls.as_ref().map(Arc::as_ptr);
        self.host == other.host && self.port == other.port && tls(self) == tls(other)
    }
}

/// Dropping it closes it.
pub struct Connection {
    server: Server,
    sender: http1::SendRequest<Full<Bytes>>,
    _task: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    async fn request(&mut self, path: &str, body: Option<&Value>, token: Option<&str>) -> Result<Value> {
        let (status, answer) = self.exchange(path, body, token).await?;
        let answer: Value = serde_json::from_slice(&answer).during(path)?;
        if status.is_success() {
            Ok(answer)
        } else {
            Err(Error(format!("{path}: {}", api::object::text(&answer["message"]))))
        }
    }

    async fn exchange(&mut self, path: &str, body: Option<&Value>, token: Option<&str>) -> Result<(StatusCode, Bytes)> {
        let response = self.send(path, body, token).await?;
        Ok((response.status(), Limited::new(response, BODY_LIMIT).collect().await.during(path)?.to_bytes()))
    }

    async fn send(&mut self, path: &str, body: Option<&Value>, token: Option<&str>) -> Result<Response<Incoming>> {
        let mut request = http::Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(path)
            .header(HOST, "localhost");
        if body.is_some() {
            request = request.header(CONTENT_TYPE, "application/json");
        }
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, token);
        }
        let request =
            request.body(Full::new(Bytes::from(body.map(Value::to_string).unwrap_or_default()))).during(path)?;
        self.sender.ready().await.during(path)?;
        self.sender.send_request(request).await.during(path)
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use axum::{Json, Router, extract::ConnectInfo, routing::get};
    use tokio::net::TcpListener;

    use super::*;

    /// A server that answers with its caller's port, and hangs up after `/last`.
    async fn server() -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Server::local(listener.local_addr().unwrap().port());
        let port = async |ConnectInfo(caller): ConnectInfo<SocketAddr>| Json(caller.port());
        let last = async || ([(http::header::CONNECTION, "close")], Json(0));
        let routes = Router::new().route("/port", get(port)).route("/last", get(last));
        tokio::spawn(axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>()).into_future());
        server
    }

    #[tokio::test]
    async fn polls_share_a_connection_until_it_is_closed_or_leads_elsewhere() {
        let (server, other, mut kept) = (server().await, server().await, None);
        let first = server.poll("/port", None, &mut kept).await.unwrap();
        assert_eq!(server.poll("/port", None, &mut kept).await.unwrap(), first);
        server.poll("/last", None, &mut kept).await.unwrap();
        assert!(server.poll("/port", None, &mut kept).await.is_ok());
        other.poll("/port", None, &mut kept).await.unwrap();
        assert!(kept.is_some_and(|connection| connection.server == other));
    }
}
