//! The HTTP client beneath `object_store`. It checks that each response really is a store's before passing it on.
//!
//! The library takes any XML for an empty listing and any 404 for a missing object, although a proxy may have sent
//! either. Here such an answer becomes a [`Failure`], as every error does.

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Method, StatusCode, Uri};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};

/// S3's codes for a request that was damaged or delayed on its way. They come with status 400.
const GARBLED: [&str; 4] = ["RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"];

/// An answer that is not the success that was asked for.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", code.as_deref().unwrap_or(status.as_str()))]
    Error { status: StatusCode, code: Option<String> },
    #[error("an answer with status {0} is not a store's")]
    Foreign(StatusCode),
    #[error("a listing is incomplete")]
    Incomplete,
}

impl Failure {
    /// Whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        let Self::Error { status, code } = self else { return true };
        match status.as_u16() {
            200..300 | 408 | 429 => true,
            400 => code.as_deref().is_some_and(|code| GARBLED.contains(&code)),
            // Azure's conflicts are final, and S3's are with a request that is still under way.
            409 => !code.as_deref().is_some_and(|code| code.starts_with("Blob")),
            500.. => !self.is_not_implemented(),
            _ => false,
        }
    }

    /// Whether a write may have been refused because the object exists.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Error { status, .. } if matches!(status.as_u16(), 304 | 409 | 412))
    }

    pub fn is_not_implemented(&self) -> bool {
        matches!(self, Self::Error { status, code } if *status == 501 || code.as_deref() == Some("NotImplemented"))
    }
}

#[derive(Debug)]
pub struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Transport(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Transport(HttpClient);

impl HttpService for Transport {
    fn call<'a: 'f, 'f>(&'a self, request: HttpRequest) -> BoxFuture<'f, Result<HttpResponse, HttpError>> {
        self.exchange(request).boxed()
    }
}

impl Transport {
    /// Every request of ours can be repeated, and the library repeats those that fail with the kind `Request`.
    async fn exchange(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let broken = |error| HttpError::new(HttpErrorKind::Request, error);
        let (head, body) = self.0.execute(request).await.map_err(broken)?.into_parts();
        let body: Bytes = body.bytes().await.map_err(broken)?;
        match check(&method, &uri, head.status, &body) {
            Ok(()) => Ok(HttpResponse::from_parts(head, body.into())),
            Err(failure) if failure.is_transient() => Err(HttpError::new(HttpErrorKind::Request, failure)),
            Err(failure) => Err(HttpError::new(HttpErrorKind::Unknown, failure)),
        }
    }
}

fn check(method: &Method, uri: &Uri, status: StatusCode, body: &[u8]) -> Result<(), Failure> {
    let markup = Markup::of(body);
    let code = markup.and_then(|markup| markup.text_of("Code")).map(|code| code.chars().take(100).collect::<String>());
    let is_listing = uri.query().unwrap_or_default().split('&').any(|pair| matches!(pair, "list-type=2" | "comp=list"));
    match (status.as_u16(), markup) {
        (404, _) if matches!(code.as_deref(), Some("NoSuchKey" | "BlobNotFound")) && !is_listing => Ok(()),
        (404, _) if code.is_none() => Err(Failure::Foreign(status)),
        (..200 | 300.., _) => Err(Failure::Error { status, code }),
        // Logins and Azure's batches of deletions, whose answers the library does check.
        _ if method == Method::POST => Ok(()),
        (_, Some(markup)) if is_listing && markup.is_listing() => markup.check_pages(),
        (_, Some(_)) if code.is_some() => Err(Failure::Error { status, code }),
        // None of our objects begins with `<`, so a body that is not markup is an object.
        (_, None) if !is_listing => Ok(()),
        _ => Err(Failure::Foreign(status)),
    }
}

/// A body that is XML or HTML. Names of objects are escaped in it, so they cannot pass for tags.
#[derive(Clone, Copy)]
struct Markup<'b>(&'b str);

impl<'b> Markup<'b> {
    fn of(body: &'b [u8]) -> Option<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
        body.starts_with(b"<").then(|| Self(str::from_utf8(body).unwrap_or_default()))
    }

    fn text_of(self, element: &str) -> Option<&'b str> {
        self.0.split_once(&format!("<{element}>"))?.1.split('<').next().filter(|text| !text.is_empty())
    }

    fn is_listing(self) -> bool {
        ["</ListBucketResult>", "</EnumerationResults>"].iter().any(|end| self.0.ends_with(end))
    }

    /// The library stops at a page that names no next one.
    fn check_pages(self) -> Result<(), Failure> {
        let is_cut = self.text_of("IsTruncated") == Some("true") && self.text_of("NextContinuationToken").is_none();
        if is_cut { Err(Failure::Incomplete) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn azures_and_googles_answers_pass() {
        let declaration = "\u{feff}<?xml version=\"1.0\" encoding=\"utf-8\"?>";
        for (uri, status, body) in [
            ("/c?restype=container&comp=list", 200, "<EnumerationResults><Blobs/><NextMarker/></EnumerationResults>"),
            ("/c/name", 404, "<Error><Code>BlobNotFound</Code></Error>"),
            (
                "/b?list-type=2",
                200,
                "<ListBucketResult xmlns='a'><IsTruncated>false</IsTruncated></ListBucketResult>\n",
            ),
        ] {
            let (status, body) = (StatusCode::from_u16(status).unwrap(), format!("{declaration}{body}"));
            check(&Method::GET, &uri.parse().unwrap(), status, body.as_bytes()).unwrap();
        }
    }
}
