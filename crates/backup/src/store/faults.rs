//! Tests against a store that answers wrongly, fails, or is set up strictly.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::TryStreamExt;
use http::Method;
use protocol::Cause;

use super::mock::{Mock, Request, broken, error, page};
use super::{Result, Store, stream};

/// More than the client's own retries.
const OUTAGE: usize = 8;
const LOGIN_PAGE: &str = "<!DOCTYPE html>\n<html><body>Please log in</body></html>";

/// Gives `answer` to the first requests that pass `test`.
fn spoil(mock: &Mock, mut times: usize, test: fn(&Request) -> bool, answer: fn() -> Response) {
    mock.answer(move |request| {
        times = times.checked_sub(1).filter(|_| test(request))?;
        Some(answer())
    });
}

/// Runs a case for each answer, all at once.
async fn with_each(answers: &[fn() -> Response], case: impl AsyncFn(Mock, Store, fn() -> Response)) {
    let cases = answers.iter().map(async |answer| {
        let (mock, store) = Mock::start(None).await;
        case(mock, store, *answer).await;
    });
    futures::future::join_all(cases).await;
}

fn is_put(request: &Request) -> bool {
    request.method == Method::PUT
}

#[tokio::test]
async fn a_write_counts_only_once_the_object_is_there() {
    let answers: [fn() -> Response; 5] = [
        || error(409, "ConditionalRequestConflict"),
        || error(409, "OperationAborted"),
        || error(412, "PreconditionFailed"),
        || error(200, "InternalError"),
        || page(200, LOGIN_PAGE),
    ];
    with_each(&answers, async |mock, store, answer| {
        spoil(&mock, 1, is_put, answer);
        let described = stream::upload(&store, "first".into(), &b"data"[..], |_| ()).await.unwrap();
        assert_eq!(stream::download(&store, &described).try_collect::<Vec<_>>().await.unwrap(), ["data"]);
    })
    .await;
}

#[tokio::test]
async fn a_write_whose_first_answer_was_lost_counts() {
    let (mock, store) = Mock::start(None).await;
    mock.bucket().objects.insert("v1/name".into(), "content".into());
    store.create("name", "content".into()).await.unwrap();
}

#[tokio::test]
async fn only_a_whole_listing_says_what_a_directory_holds() {
    let answers: [fn() -> Response; 5] = [
        || error(200, "InternalError"),
        || page(200, LOGIN_PAGE),
        || page(200, "<ListAllMyBucketsResult><Buckets/></ListAllMyBucketsResult>"),
        || page(200, "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"),
        || page(200, ""),
    ];
    with_each(&answers, async |mock, store, answer| {
        mock.bucket().objects.insert("v1/name".into(), "content".into());
        spoil(&mock, 1, Request::is_listing, answer);
        assert_eq!(store.children().await.unwrap().1, ["name"]);
    })
    .await;
}

#[tokio::test]
async fn only_the_store_says_that_an_object_is_missing_or_what_it_holds() {
    let answers: [fn() -> Response; 4] = [
        || page(404, "default backend - 404"),
        || error(404, "NoSuchBucket"),
        || error(200, "InternalError"),
        || page(200, LOGIN_PAGE),
    ];
    with_each(&answers, async |mock, store, answer| {
        mock.bucket().objects.insert("v1/name".into(), "content".into());
        spoil(&mock, 1, |_| true, answer);
        match store.find("name").await {
            Ok(found) => assert_eq!(found.unwrap(), "content"),
            Err(failure) => assert!(failure.cause == Cause::StoreRefused && failure.message.contains("NoSuchBucket")),
        }
        assert_eq!(store.find("other").await, Ok(None));
    })
    .await;
}

fn three_parts() -> Vec<u8> {
    (0..9u32 << 20).map(|index| (index >> 16) as u8).collect()
}

async fn round_trip(store: &Store, data: &[u8]) -> Result<Vec<u8>> {
    let described = stream::upload(store, "first".into(), data, |_| ()).await?;
    Ok(stream::download(store, &described).try_collect::<Vec<_>>().await?.concat())
}

#[tokio::test]
async fn a_part_is_tried_again_through_an_outage_and_the_others_are_sent_once() {
    let outages = [Method::PUT, Method::GET].into_iter().flat_map(|method| {
        [broken, || error(503, "SlowDown")].map(|answer: fn() -> Response| (method.clone(), answer))
    });
    let cases = outages.map(async |(method, answer)| {
        let ((mock, store), mut left) = (Mock::start(None).await, 0..OUTAGE);
        mock.answer(move |request| {
            (request.method == method && request.key.contains("00000001") && left.next().is_some()).then(answer)
        });
        assert!(round_trip(&store, &three_parts()).await.unwrap() == three_parts());
        assert_eq!(mock.count(|request| request.key.contains("00000000")), 2);
    });
    futures::future::join_all(cases).await;
}

#[tokio::test]
#[ignore = "it waits for the client's timeout"]
async fn a_read_that_stalls_is_tried_again() {
    let (mock, store) = Mock::start(None).await;
    let stalled = || {
        let body = Body::from_stream(futures::stream::pending::<std::io::Result<Bytes>>());
        ([("content-length", "100")], page(200, body)).into_response()
    };
    spoil(&mock, 1, |request| request.method == Method::GET, stalled);
    assert_eq!(round_trip(&store, b"data").await.unwrap(), b"data");
}

#[tokio::test]
async fn a_refusal_is_reported_after_one_try() {
    let (mock, store) = Mock::start(None).await;
    mock.answer(|_| Some(error(403, "AccessDenied")));
    let failure = round_trip(&store, b"data").await.unwrap_err();
    assert!(failure.cause == Cause::StoreRefused && failure.message.contains("AccessDenied"), "{failure}");
    assert_eq!(mock.count(|_| true), 1);
}

#[tokio::test]
async fn every_write_has_the_checksum_that_object_lock_requires() {
    let (mock, store) = Mock::start(None).await;
    mock.answer(|request| {
        let has_checksum = ["content-md5", "x-amz-checksum-sha256"].iter().any(|it| request.headers.contains_key(*it));
        (is_put(request) && !has_checksum).then(|| error(400, "InvalidRequest"))
    });
    assert_eq!(round_trip(&store, b"data").await.unwrap(), b"data");
}

#[tokio::test]
async fn a_store_without_conditional_writes_is_asked_for_one_only_once() {
    let (mock, store) = Mock::start(None).await;
    mock.answer(|request| request.headers.contains_key("if-none-match").then(|| error(501, "NotImplemented")));
    for name in ["a", "b", "c"] {
        store.below(name).create("name", "content".into()).await.unwrap();
    }
    assert_eq!(mock.count(is_put), 4);
    assert_eq!(mock.bucket().objects.len(), 3);
}
