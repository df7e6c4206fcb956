//! Test support: a small S3 server on loopback, whose answers a test can replace.
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "only tests call this")]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, Uri};
use protocol::Location;

use super::{Access, Store};

const PAGE: usize = 1000;
const MODIFIED: &str = "2026-01-01T00:00:00Z";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: Method,
    /// Empty in a listing.
    pub key: String,
    pub headers: HeaderMap,
    query: BTreeMap<String, String>,
}

impl Request {
    pub fn is_listing(&self) -> bool {
        self.query.contains_key("list-type")
    }
}

type Override = Box<dyn FnMut(&Request) -> Option<Response> + Send>;

#[derive(Default)]
pub struct Bucket {
    pub objects: BTreeMap<String, Bytes>,
    pub requests: Vec<Request>,
    answer: Option<Override>,
}

#[derive(Clone, Default)]
pub struct Mock(Arc<Mutex<Bucket>>);

impl Mock {
    /// The store's directory is `v1`.
    pub async fn start(identities: Option<String>) -> (Self, Store) {
        let (mock, listener) = (Self::default(), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
        let endpoint = Some(format!("http://{}", listener.local_addr().unwrap()));
        let router = axum::Router::new().fallback(serve).layer(DefaultBodyLimit::disable()).with_state(mock.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
        let login = ["aws_access_key_id", "aws_secret_access_key"].map(|name| (name.to_owned(), "test".to_owned()));
        let access = Access { credentials: Some(login.into()), identities, ..Access::default() };
        (mock, Store::open(&Location { url: "s3://bucket".into(), endpoint, ..Location::default() }, &access).unwrap())
    }

    pub fn bucket(&self) -> MutexGuard<'_, Bucket> {
        self.0.lock().unwrap()
    }

    /// A request to which `answer` has none is served as usual.
    pub fn answer(&self, answer: impl FnMut(&Request) -> Option<Response> + Send + 'static) {
        self.bucket().answer = Some(Box::new(answer));
    }

    pub fn count(&self, test: impl Fn(&Request) -> bool) -> usize {
        self.bucket().requests.iter().filter(|request| test(request)).count()
    }
}

pub fn page(status: u16, body: impl Into<Body>) -> Response {
    (StatusCode::from_u16(status).unwrap(), [("etag", "\"tag\"")], body.into()).into_response()
}

pub fn error(status: u16, code: &str) -> Response {
    page(status, format!("<?xml version=\"1.0\"?>\n<Error><Code>{code}</Code></Error>"))
}

/// An answer whose connection breaks after its head.
pub fn broken() -> Response {
    let reset = async {
        tokio::task::yield_now().await;
        Err::<Bytes, _>(std::io::Error::from(std::io::ErrorKind::ConnectionReset))
    };
    ([("content-length", "100")], page(200, Body::from_stream(futures::stream::once(reset)))).into_response()
}

async fn serve(State(mock): State<Mock>, method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let url = reqwest::Url::parse(&format!("http://mock{uri}")).unwrap();
    let key = url.path().trim_start_matches("/bucket").trim_start_matches('/').to_owned();
    let request = Request { method, key, headers, query: url.query_pairs().into_owned().collect() };
    let mut bucket = mock.bucket();
    bucket.requests.push(request.clone());
    bucket.answer.as_mut().and_then(|answer| answer(&request)).unwrap_or_else(|| bucket.serve(request, body))
}

impl Bucket {
    fn serve(&mut self, request: Request, body: Bytes) -> Response {
        match (&request.method, self.objects.get(&request.key)) {
            (&Method::GET, _) if request.is_listing() => page(200, self.list(&request.query)),
            (&Method::GET, Some(content)) => page(200, content.clone()),
            (&Method::GET, None) => error(404, "NoSuchKey"),
            (&Method::PUT, Some(_)) if request.headers.contains_key("if-none-match") => {
                error(412, "PreconditionFailed")
            }
            (&Method::PUT, _) => {
                self.objects.insert(request.key, body);
                page(200, "")
            }
            (&Method::DELETE, _) => {
                self.objects.remove(&request.key);
                page(204, "")
            }
            _ => error(405, "MethodNotAllowed"),
        }
    }

    fn list(&self, query: &BTreeMap<String, String>) -> String {
        let field = |name| query.get(name).cloned().unwrap_or_default();
        let (prefix, after) = (field("prefix"), field("continuation-token"));
        let keys = self.objects.range(prefix.clone()..).map(|(key, _)| key).take_while(|key| key.starts_with(&prefix));
        let names = keys.map(|key| match key[prefix.len()..].find('/').filter(|_| query.contains_key("delimiter")) {
            Some(slash) => &key[..=prefix.len() + slash],
            None => key.as_str(),
        });
        let names: Vec<&str> = names.filter(|name| **name > *after).collect::<BTreeSet<_>>().into_iter().collect();
        let entry = |name: &&str| match self.objects.get(*name).map(Bytes::len) {
            Some(size) => format!(
                "<Contents><Key>{name}</Key><Size>{size}</Size><LastModified>{MODIFIED}</LastModified></Contents>"
            ),
            None => format!("<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"),
        };
        let entries: String = names.iter().take(PAGE).map(entry).collect();
        let more = names.get(PAGE).map(|_| {
            format!("<IsTruncated>true</IsTruncated><NextContinuationToken>{}</NextContinuationToken>", names[PAGE - 1])
        });
        format!("<ListBucketResult>{}{entries}</ListBucketResult>", more.unwrap_or_default())
    }
}

impl Store {
    /// For tests in which the store itself does nothing wrong.
    pub fn in_memory() -> Self {
        let objects = Arc::new(object_store::memory::InMemory::new());
        Self::new(objects, "s3://backups".into(), Default::default(), Default::default())
    }
}
