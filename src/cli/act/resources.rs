//! `restart`, `approve`, `retry`, `pause`, `resume`, `stop` and `start`.

use std::cell::Cell;
use std::time::{Duration, Instant};

use api::{Kind, Object, Reason, keys, text};
use planner::observe::{awaits_approval, awaits_retry, awaits_window, is_stopped};
use serde_json::json;

use super::{Named, Progress, Session, now, unpaused};
use crate::cli::Result;
use crate::cli::status::Report;
use crate::cli::target::spell;

/// A fix takes a moment to clear the stall that it is for.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const SET_BACK: &str = "something set it back; commit the change instead";

#[derive(clap::Args)]
pub struct Approve {
    #[command(flatten)]
    cluster: Named,
    /// Refuse unless this is the revision that waits, as `diff` or `status` printed it
    #[arg(long)]
    revision: Option<String>,
}

fn ready<'o>(object: &'o Object, field: &str) -> &'o str {
    object.condition("Ready").map_or("", |ready| text(&ready[field]))
}

/// Follows a resource from `written` until it is ready, or waits for somebody anew.
async fn settle(session: &Session, written: &Object) -> Result {
    let (last_unstalled, had_news) = (Cell::new(Instant::now()), Cell::new(false));
    let judge = async |object: &Object| {
        // A status write names the version that it was planned from, so any later one has seen the annotation.
        let news = object.version() != written.version() && object.observed();
        let (message, next) = (ready(object, "message"), Report::new(object, &[]).cause.map(|cause| cause.next));
        if had_news.replace(news) != news || object.true_condition("Stalled").is_none() {
            last_unstalled.set(Instant::now());
        }
        // A stall from before the write may only mean that the operator is slow.
        let patience = if news { STALL_TIMEOUT } else { STALL_TIMEOUT * 3 };
        let held = match object.text("/status/revision") {
            revision if awaits_approval(object) => revision != written.annotation(keys::APPROVE),
            _ => ready(object, "reason") == Reason::UpdateHeld.as_str(),
        };
        Ok(match next {
            None if news => Progress::Done(format!("{} is ready", object.key())),
            Some(_) if last_unstalled.get().elapsed() >= patience => Progress::Failed(message.into()),
            Some(next) if news && held && ready(object, "reason") == Reason::UpdateHeld.as_str() => {
                Progress::Done(next)
            }
            Some(_) if news && awaits_window(object) => Progress::Done(message.into()),
            _ if news => Progress::Waiting(message.into()),
            _ => Progress::Waiting("waiting for the operator".into()),
        })
    };
    session.follow(&written.key(), judge).await
}

pub async fn restart(session: &Session, named: &Named) -> Result {
    let object = session.find_active(&named.target).await?;
    let key = object.key();
    if key.kind == Kind::Scheduler && object.at("/spec/template").is_null() {
        return Err(format!("{key} has no pods of its own to restart").into());
    }
    settle(session, &session.annotate(&key, keys::RESTART, Some(&now())).await?).await
}

pub async fn approve(session: &Session, options: &Approve) -> Result {
    let cluster = session.find_active(&options.cluster.target).await?;
    let (key, revision) = (cluster.key(), text(cluster.at("/status/revision")));
    if !cluster.observed() {
        return Err(format!("the operator has yet to take in the spec of {key}; try again in a moment").into());
    }
    if !awaits_approval(&cluster) {
        return Err(format!("no update of {key} waits for approval").into());
    }
    if let Some(expected) = options.revision.as_ref().filter(|expected| *expected != revision) {
        return Err(format!("the revision that waits is {revision}, not {expected}").into());
    }
    settle(session, &session.annotate(&key, keys::APPROVE, Some(revision)).await?).await
}

pub async fn retry(session: &Session, named: &Named) -> Result {
    let object = session.find_active(&named.target).await?;
    if !awaits_retry(&object) {
        return Err(
            format!("{} has no failed job; see kubectl shardwright status {}", object.key(), spell(&object)).into()
        );
    }
    settle(session, &session.annotate(&object.key(), keys::RETRY, Some(&now())).await?).await
}

pub async fn pause(session: &Session, named: &Named) -> Result {
    set_paused(session, named, true).await
}

pub async fn resume(session: &Session, named: &Named) -> Result {
    set_paused(session, named, false).await
}

pub async fn stop(session: &Session, named: &Named) -> Result {
    let key = set_stopped(session, named, true).await?.key();
    let judge = async |object: &Object| {
        Ok(match object.observed() {
            true if object.at("/spec/stopped") != true => Progress::Failed(SET_BACK.into()),
            true if is_stopped(object) => Progress::Done(format!("{key} is stopped; its volumes are kept")),
            true if ready(object, "reason") == Reason::InvalidSpec.as_str() => {
                Progress::Failed(format!("nothing stops while the spec is refused: {}", ready(object, "message")))
            }
            true => Progress::Waiting(ready(object, "message").into()),
            false => Progress::Waiting("waiting for the operator".into()),
        })
    };
    session.follow(&key, judge).await
}

pub async fn start(session: &Session, named: &Named) -> Result {
    let mut written = set_stopped(session, named, false).await?;
    // It may have been running, and then its status has no news to wait for.
    written.body["metadata"]["resourceVersion"] = "".into();
    settle(session, &written).await
}

async fn set_stopped(session: &Session, named: &Named, stopped: bool) -> Result<Object> {
    let object = session.find(&named.target).await?;
    if object.kind == Kind::Scheduler {
        return Err("only a Cluster or a Shard can be stopped and started".into());
    }
    set_flag(session, unpaused(&object)?, "stopped", stopped).await
}

async fn set_flag(session: &Session, object: &Object, field: &str, value: bool) -> Result<Object> {
    let key = object.key();
    if let Some(owner) = object.owner() {
        return Err(format!("{key} belongs to {owner}, which would undo this; name that instead").into());
    }
    let what = format!("{} spec.{field}", if value { "set" } else { "removed" });
    session.patch(&key, &json!({"spec": {field: value.then_some(true)}}), &what).await
}

async fn set_paused(session: &Session, named: &Named, paused: bool) -> Result {
    let key = &set_flag(session, &session.find(&named.target).await?, "paused", paused).await?.key();
    let judge = async |object: &Object| {
        Ok(match object.observed() {
            true if (object.at("/spec/paused") == true) != paused => Progress::Failed(SET_BACK.into()),
            true => Progress::Done(format!("{key} {}", if paused { "is paused" } else { "goes on" })),
            false => Progress::Waiting("waiting for the operator".into()),
        })
    };
    session.follow(key, judge).await
}
