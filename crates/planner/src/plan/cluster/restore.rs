//! The state machine for a Cluster's Restore: every shard checks, dependents stop, and only then does any shard begin.

use std::time::Duration;

use api::backup::requests::{RequestStatus, RestoreSpec};
use api::cluster::Part;
use api::{Explanation, Kind, Phase, Reason, keys};
use protocol::Time;
use protocol::router::Protocol;

use super::ClusterState;
use super::backups::{RequestPart, progress_of};
use crate::observe::{self, Activity, Request};
use crate::plan::cluster::{backups, stop};
use crate::plan::requests::{self, RequestProgress};
use crate::plan::{Pass, Step};
use crate::render::{self, patch};

enum RestoreState {
    /// Some shard has yet to say whether it can be restored.
    Checking(Explanation),
    /// These shards of a group with a router have to check again, for a moment that they share.
    Aligning(Vec<String>, Time),
    /// Some shard cannot be restored, and none has been touched.
    Impossible(Explanation),
    /// These parts depend on the data, and may still have pods.
    Stopping(Vec<String>),
    /// The shards may go ahead, or have.
    Restoring,
}

fn restore_state(cluster: &ClusterState, parts: &[RequestPart], groups: &[String]) -> RestoreState {
    let requests = || parts.iter().filter_map(|part| part.request);
    let has_begun = requests().any(|request| !request.is_held);
    let unchecked = parts.iter().find(|part| !part.request.is_some_and(|request| request.is_checked));
    if has_begun || parts.iter().all(|part| part.phase() == Phase::Succeeded) {
        RestoreState::Restoring
    } else if let Some(failed) = parts.iter().find(|part| part.phase() == Phase::Failed) {
        RestoreState::Impossible(failed.explanation())
    } else if let Some(unchecked) = unchecked {
        RestoreState::Checking(unchecked.explanation())
    } else if let Some(aligning) = groups.iter().find_map(|group| alignment(cluster, parts, group)) {
        aligning
    } else {
        let running = running_dependents(cluster, groups);
        if running.is_empty() { RestoreState::Restoring } else { RestoreState::Stopping(running) }
    }
}

/// Each shard's part of a backup ends at a moment of its own, which would tear transactions across shards.
fn alignment(cluster: &ClusterState, parts: &[RequestPart], group: &str) -> Option<RestoreState> {
    let shards: Vec<String> = cluster.shards.of_group(group).map(|shard| shard.name().into()).collect();
    let requests = || {
        parts
            .iter()
            .filter(|part| shards.contains(&part.shard))
            .filter_map(|part| part.request)
            .filter(Request::is_open)
    };
    let (chosen, ends) = (requests().find_map(|it| it.moment), || requests().filter_map(|it| it.time));
    let has_transactions = cluster.engine(group)?.protocol == Protocol::Postgres && cluster.leads_to_router(group);
    let last = ends().max().filter(|_| has_transactions)?;
    // It is after every end, so that a shard's status shows which of the two it has checked.
    let moment = chosen.unwrap_or(Time(last.0.checked_add(Duration::from_millis(1)).ok()?));
    ends().any(|end| end != chosen.unwrap_or(last)).then_some(RestoreState::Aligning(shards, moment))
}

/// Returns what the Cluster waits for, once a Restore has begun to stop parts.
pub fn serve_restores(cluster: &mut ClusterState, pass: &mut Pass) -> Option<Explanation> {
    let begun = cluster.record.restore.take();
    let queue = requests::queue(pass, Kind::Restore, begun.as_deref());
    let mut wait = None;
    if let Some((first, others)) = queue.split_first() {
        let progress = serve_restore(cluster, pass, first);
        // The shards give a Restore up once they are asked to undo it.
        let undo = others.iter().find(|other| other.undoes == Some(first.name()) && cluster.record.restore.is_some());
        for other in others {
            if undo.is_some_and(|undo| undo.uid() == other.uid()) {
                serve_restore(cluster, pass, other);
            } else {
                requests::publish(pass, other, &RequestProgress::behind(first), RequestStatus::default());
            }
        }
        let message = format!("Restore {}: {}", first.name(), progress.why.message);
        wait = cluster.record.restore.is_some().then(|| Reason::Restoring.because(message));
    }
    wait
}

fn serve_restore(cluster: &mut ClusterState, pass: &mut Pass, request: &Request) -> RequestProgress {
    let progress = advance_restore(cluster, pass, request).unwrap_or_else(|progress| progress);
    // The held per-shard Restores must be deleted first, or they would block every later Restore.
    let prerequisites = pass.deleted_keys(Kind::Restore);
    pass.after(prerequisites, |pass| requests::publish(pass, request, &progress, RequestStatus::default()));
    progress
}

/// An undo is for the group of the Restore that it undoes, while that exists.
fn group_of(pass: &Pass, spec: &RestoreSpec) -> Option<String> {
    let undone = pass.related_of_kind(Kind::Restore).find(|other| Some(other.name()) == spec.undo.as_deref());
    spec.group.clone().or_else(|| observe::spec::<RestoreSpec>(undone?).ok()?.group)
}

fn advance_restore(
    cluster: &mut ClusterState,
    pass: &mut Pass,
    request: &Request,
) -> Result<RequestProgress, RequestProgress> {
    let spec: RestoreSpec = observe::spec(request)?;
    let groups = backups::groups_of_request(cluster, pass, group_of(pass, &spec).as_deref())?;
    let parts = backups::parts_of(cluster, pass, request, &groups)?;
    let open = || parts.iter().filter_map(|part| part.request).filter(Request::is_open);
    Ok(match restore_state(cluster, &parts, &groups) {
        RestoreState::Checking(why) => {
            create_missing(pass, request, &spec, &parts);
            RequestProgress::running(why)
        }
        RestoreState::Aligning(shards, moment) => {
            let annotation = patch::annotation(keys::MOMENT, Some(&moment.0.to_string()));
            let requests = parts.iter().filter(|part| shards.contains(&part.shard)).filter_map(|part| part.request);
            requests.for_each(|part| pass.patch(&part, annotation.clone()));
            RequestProgress::running(
                Reason::Checking.because(format!("checking that the shards can restore {:.3}", moment.0)),
            )
        }
        RestoreState::Impossible(why) => {
            open().for_each(|part| pass.delete(&part));
            RequestProgress::failed(why.reason.because(format!("{}; nothing was changed", why.message)))
        }
        RestoreState::Stopping(running) => {
            cluster.record.restore = Some(request.uid().into());
            stop::halt(cluster, &running.iter().map(String::as_str).collect::<Vec<_>>());
            RequestProgress::running(Reason::Stopping.because(format!("stopping {}", running.join(", "))))
        }
        RestoreState::Restoring => {
            create_missing(pass, request, &spec, &parts);
            open().for_each(|part| pass.patch(&part, patch::without_annotations(&[keys::HELD])));
            let progress = progress_of(&parts, "restored");
            cluster.record.restore = (!progress.phase.is_finished()).then(|| request.uid().into());
            progress
        }
    })
}

fn create_missing(pass: &mut Pass, whole: &Request, spec: &RestoreSpec, parts: &[RequestPart]) {
    for part in parts.iter().filter(|part| part.request.is_none()) {
        let spec = RestoreSpec { cluster: None, group: None, shard: Some(part.shard.clone()), ..spec.clone() };
        let mut new = part.render(whole, &spec);
        render::annotate(&mut new, keys::HELD, Some("true"));
        pass.push(Step::Create(new));
    }
}

fn running_dependents(cluster: &ClusterState, groups: &[String]) -> Vec<String> {
    let depends = |name: &str| groups.iter().any(|group| cluster.parts.graph.ancestors(name).contains(group.as_str()));
    let is_down = |name: &str| cluster.record.halted.contains(name) && cluster.activity(name) == Activity::Stopped;
    let processes = cluster.parts.iter().filter(|(_, part)| matches!(part, Part::Exec(_) | Part::Scheduler(_)));
    let names = processes.map(|(name, _)| name);
    names.filter(|name| cluster.is_started(name) && depends(name) && !is_down(name)).map(Into::into).collect()
}
