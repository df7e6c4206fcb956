//! HTTP, to peers and to engines that speak it.

use std::borrow::Cow;
use std::io;
use std::sync::{Arc, LazyLock};

use futures::{Stream, TryStreamExt};
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::Value;

use crate::tls::{self, Tls};
use crate::{During, Error, Result};

const BODY_LIMIT: usize = 8 << 20;

static PLAIN: LazyLock<Client<HttpConnector, Full<Bytes>>> = LazyLock::new(|| tls::http_client(tls::tcp_connector()));

#[derive(Clone)]
pub struct Server {
    pub host: Cow<'static, str>,
    port: u16,
    tls: Option<Arc<Tls>>,
    body_limit: usize,
}

impl Server {
    pub fn new(host: &str, port: u16, tls: Option<Arc<Tls>>) -> Self {
        Self { host: host.to_owned().into(), port, tls, body_limit: BODY_LIMIT }
    }

    /// A server in this pod, which needs no TLS.
    pub const fn local(port: u16) -> Self {
        Self { host: Cow::Borrowed("127.0.0.1"), port, tls: None, body_limit: usize::MAX }
    }

    /// A server in another tablet's pod.
    pub fn peer(host: &str, port: u16, tls: &tls::Current) -> Self {
        Self::new(host, port, tls.for_dialing())
    }

    /// Posts `body`, or sends a GET without one.
    pub async fn request(&self, path: &str, body: Option<&Value>, token: Option<&str>) -> Result<Value> {
        serde_json::from_slice(&self.read(self.send(path, body, token, "keep-alive").await?).await?).during(path)
    }

    pub async fn text(&self, path: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.read(self.send(path, None, None, "keep-alive").await?).await?).into_owned())
    }

    /// Streams a response of any size. If it is cut short, the last item is an error.
    pub async fn download(
        &self,
        path: &str,
        body: Option<&Value>,
        token: &str,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + Unpin + use<>> {
        // Not pooled: a connection is served by the thread that opened it, so a probe must not reuse this one.
        Ok(self.send(path, body, Some(token), "close").await?.into_data_stream().map_err(io::Error::other))
    }

    async fn send(
        &self,
        path: &str,
        body: Option<&Value>,
        token: Option<&str>,
        connection: &str,
    ) -> Result<Response<Incoming>> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let host = if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.to_string() };
        let uri = format!("{scheme}://{host}:{}{path}", self.port);
        let request = if body.is_some() {
            Request::post(uri).header(CONTENT_TYPE, "application/json")
        } else {
            Request::get(uri)
        };
        let request = token.into_iter().fold(request, |request, token| request.header(AUTHORIZATION, token));
        let request =
            request.header(CONNECTION, connection).body(body.map(Value::to_string).unwrap_or_default().into());
        let response = match &self.tls {
            Some(tls) => tls.https.request(request.during(path)?),
            None => PLAIN.request(request.during(path)?),
        };
        let response = response.await.map_err(Error::Unreachable)?;
        if response.status().is_success() {
            return Ok(response);
        }
        let answer = self.read(response).await?;
        let message =
            serde_json::from_slice::<Value>(&answer).ok().and_then(|it| Some(it["message"].as_str()?.to_owned()));
        Err(Error::Refused {
            request: path.into(),
            answer: message.unwrap_or_else(|| String::from_utf8_lossy(&answer).into()),
        })
    }

    async fn read(&self, response: Response<Incoming>) -> Result<Bytes> {
        Ok(Limited::new(response, self.body_limit).collect().await.during("reading the answer")?.to_bytes())
    }
}
