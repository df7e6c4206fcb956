//! The queues of Backups and Restores, and their status. Also what all requests share.

use api::backup::requests::RequestStatus;
use api::{Explanation, Invalid, Kind, Object, Phase, Reason, keys};

use super::{Pass, status};
use crate::observe::{self, Request};
use crate::render::patch;

/// How a request stands.
#[derive(Clone)]
pub struct RequestProgress {
    pub phase: Phase,
    pub why: Explanation,
}

impl RequestProgress {
    pub fn pending(why: Explanation) -> Self {
        Self { phase: Phase::Pending, why }
    }

    pub fn running(why: Explanation) -> Self {
        Self { phase: Phase::Running, why }
    }

    pub fn succeeded(why: Explanation) -> Self {
        Self { phase: Phase::Succeeded, why }
    }

    pub fn failed(why: Explanation) -> Self {
        Self { phase: Phase::Failed, why }
    }

    pub fn behind(other: &Request) -> Self {
        Self::pending(Reason::Queued.because(format!("waiting for {}", other.key())))
    }
}

impl From<Invalid> for RequestProgress {
    fn from(invalid: Invalid) -> Self {
        Self::failed(Reason::InvalidSpec.because(invalid.to_string()))
    }
}

pub fn not_configured(pass: &Pass) -> Explanation {
    Reason::NotConfigured.because(format!("{} is not backed up; set spec.backup", pass.subject))
}

/// The subject's requests of one kind, oldest first.
pub fn all<'w>(pass: &Pass<'w>, kind: Kind) -> Vec<Request<'w>> {
    let mut all: Vec<Request> = pass.related_of_kind(kind).map(Request::of).collect();
    all.sort_by_key(|request| request.created());
    all
}

/// The open requests, in the order in which they are served. `begun` is the UID of one that goes first.
pub fn queue<'w>(pass: &Pass<'w>, kind: Kind, begun: Option<&str>) -> Vec<Request<'w>> {
    let mut open: Vec<Request> = all(pass, kind).into_iter().filter(Request::is_open).collect();
    open.sort_by_key(|request| Some(request.uid()) != begun);
    open
}

/// Gives every open Backup and Restore the same status, for a subject that cannot serve them.
pub fn answer_all(pass: &mut Pass, progress: &RequestProgress) {
    for request in [Kind::Backup, Kind::Restore].map(|kind| queue(pass, kind, None)).concat() {
        publish(pass, &request, progress, RequestStatus::default());
    }
}

pub fn publish(
    pass: &mut Pass,
    request: &Request,
    RequestProgress { phase, why }: &RequestProgress,
    status: RequestStatus,
) {
    let status = RequestStatus {
        phase: *phase,
        reason: why.reason.as_str().into(),
        message: why.message.clone(),
        finished_at: phase.is_finished().then(|| crate::render::status::stamp(pass.now)),
        ..status
    };
    status::publish_request(pass, request, *phase, why, &status);
}

/// Restore tools drop status and keep annotations. So a Switchover's or a Rebalance's final phase is kept in an
/// annotation, and a request that is restored with it gets its old phase instead of running again.
pub fn remember_end(pass: &mut Pass, request: &Object, phase: Phase) {
    #[derive(serde::Serialize)]
    struct Ended<'a> {
        phase: Phase,
        message: &'a str,
    }
    if phase.is_finished() {
        pass.patch(request, patch::annotation(keys::SERVED, Some(&format!("{phase:?}/{}", request.name()))));
    } else if let Some(phase) = observe::ended_before(request) {
        let why = Reason::AlreadyServed.because(format!(
            "it had ended before; to run it again, create it without the annotation {}",
            keys::SERVED
        ));
        status::publish_request(pass, request, phase, &why, &Ended { phase, message: &why.message });
    }
}
