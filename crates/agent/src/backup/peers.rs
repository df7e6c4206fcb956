//! A leader's dump, for a follower whose Engine clones by `backup` and `restore`.

use std::io;

use axum::Router;
use axum::body::Body;
use axum::http::StatusCode;
use axum::routing::get;
use futures::{StreamExt, TryFutureExt, stream};
use protocol::pod_layout::AGENT_PORT;
use tokio_util::io::ReaderStream;

use super::Worker;
use super::driver::{BackUp, Data};
use crate::http::Server;
use crate::inputs::{Accounts, Inputs};
use crate::{Result, tls};

const PATH: &str = "/copy";
const CHUNK: usize = 256 << 10;

pub async fn fetch(leader: &str, accounts: &Accounts, tls: &tls::Current) -> Result<Data> {
    Ok(super::driver::received(
        Server::peer(leader, AGENT_PORT, tls).download(PATH, None, &accounts.peer_token()).await?,
    ))
}

pub fn routes<D: BackUp>(worker: Worker) -> Router {
    Router::new().route(PATH, get(move || send::<D>(worker)))
}

async fn send<D: BackUp>(worker: Worker) -> std::result::Result<Body, (StatusCode, String)> {
    let inputs = Inputs::read().map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?;
    let can_dump = inputs.settings.definition.as_ref().is_some_and(|engine| engine.commands.backup.is_some());
    if !can_dump || worker.state(|state| state.leadership().is_none()) {
        return Err((StatusCode::CONFLICT, "it does not lead, or its Engine has no commands.backup".into()));
    }
    let dump = D::dump(&worker)
        .await
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, inputs.redact(&error.to_string())))?;
    // An error aborts the response, so the follower sees that the copy is incomplete.
    let end = dump.end.map_ok(|()| bytes::Bytes::new()).map_err(move |error| {
        tracing::warn!("a follower's copy failed: {}", inputs.redact(&error.to_string()));
        io::Error::other("the dump failed")
    });
    Ok(Body::from_stream(ReaderStream::with_capacity(dump.bytes, CHUNK).chain(stream::once(end))))
}
