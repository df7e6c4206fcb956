//! The `Retry-After` header, which kube leaves out of its errors.

use std::cell::Cell;
use std::time::Duration;

use http::Response;
use http::header::RETRY_AFTER;

tokio::task_local! {
    static NOTED: Cell<Option<Duration>>;
}

/// Sees every response, in the task that awaits it.
pub(super) fn note<B>(response: Response<B>) -> Response<B> {
    let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    _ = NOTED.try_with(|noted| noted.set(seconds.map(Duration::from_secs)));
    response
}

/// The result of `requests`, and the wait that the last response asked for.
pub async fn around<T>(requests: impl Future<Output = T>) -> (T, Option<Duration>) {
    NOTED.scope(Cell::new(None), async { (requests.await, NOTED.with(Cell::get)) }).await
}
