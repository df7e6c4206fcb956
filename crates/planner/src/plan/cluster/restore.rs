//! The state machine for a Cluster's Restore: every shard checks, dependents stop, and only then does any shard begin.

use api::{
    backup::requests::{RequestStatus, RestoreSpec},
    cluster::Part,
    keys,
    object::Kind,
    reason::{Explanation, Reason},
    status::Phase,
};

use super::{
    Planner,
    backups::{RequestPart, standing_of},
};
use crate::{
    observe::{self, Activity, Request},
    plan::{
        Step,
        requests::{self, Standing},
    },
    render::{self, patch},
};

enum RestoreState {
    /// Some shard has yet to say whether it can be restored.
    Checking(Explanation),
    /// One cannot, and none has been touched.
    Impossible(Explanation),
    /// These parts depend on the data, and may still have pods.
    Stopping(Vec<String>),
    /// The shards may go ahead, or have.
    Restoring,
}

impl Planner<'_, '_> {
    fn restore_state(&self, parts: &[RequestPart], groups: &[String]) -> RestoreState {
        let requests = || parts.iter().filter_map(|part| part.request);
        let has_begun = requests().any(|request| !request.is_held);
        let unchecked = parts.iter().find(|part| !part.request.is_some_and(|request| request.is_checked));
        if has_begun || parts.iter().all(|part| part.phase() == Phase::Succeeded) {
            RestoreState::Restoring
        } else if let Some(failed) = parts.iter().find(|part| part.phase() == Phase::Failed) {
            RestoreState::Impossible(failed.explanation())
        } else if let Some(unchecked) = unchecked {
            RestoreState::Checking(unchecked.explanation())
        } else {
            let running = self.running_dependents(groups);
            if running.is_empty() { RestoreState::Restoring } else { RestoreState::Stopping(running) }
        }
    }

    /// Returns what the Cluster waits for, once a Restore has begun to stop things.
    pub(super) fn serve_restores(&mut self) -> Option<Explanation> {
        let begun = self.record.restore.take();
        let queue = requests::queue(self.pass, Kind::Restore, begun.as_deref());
        let mut wait = None;
        if let Some((first, others)) = queue.split_first() {
            let standing = self.serve_restore(first);
            // The shards give a Restore up once they are asked to undo it.
            let undo = others.iter().find(|other| other.undoes == Some(first.name()) && self.record.restore.is_some());
            for other in others {
                if undo.is_some_and(|undo| undo.uid() == other.uid()) {
                    self.serve_restore(other);
                } else {
                    requests::publish(self.pass, other, &Standing::behind(first), RequestStatus::default());
                }
            }
            let message = format!("Restore {}: {}", first.name(), standing.why.message);
            wait = self.record.restore.is_some().then(|| Reason::Restoring.because(message));
        }
        wait
    }

    fn serve_restore(&mut self, request: &Request) -> Standing {
        let standing = self.advance_restore(request).unwrap_or_else(|standing| standing);
        // A part that is still held would keep its shard from serving any other Restore.
        let prerequisites = self.pass.deleted_keys(Kind::Restore);
        self.pass.after(prerequisites, |pass| requests::publish(pass, request, &standing, RequestStatus::default()));
        standing
    }

    /// An undo is for the group of the Restore that it undoes, while that exists.
    fn group_of(&self, spec: &RestoreSpec) -> Option<String> {
        let undone = self.pass.related_of_kind(Kind::Restore).find(|other| Some(other.name()) == spec.undo.as_deref());
        spec.group.clone().or_else(|| observe::spec::<RestoreSpec>(undone?).ok()?.group)
    }

    fn advance_restore(&mut self, request: &Request) -> Result<Standing, Standing> {
        let spec: RestoreSpec = observe::spec(request)?;
        let groups = self.groups_of_request(self.group_of(&spec).as_deref())?;
        let parts = self.parts_of(request, &groups)?;
        let open = || parts.iter().filter_map(|part| part.request).filter(Request::is_open);
        Ok(match self.restore_state(&parts, &groups) {
            RestoreState::Checking(why) => {
                self.create_missing(request, &spec, &parts);
                Standing::running(why)
            }
            RestoreState::Impossible(why) => {
                open().for_each(|part| self.pass.delete(&part));
                Standing::failed(why.reason.because(format!("{}; nothing was changed", why.message)))
            }
            RestoreState::Stopping(running) => {
                self.record.restore = Some(request.uid().into());
                self.halt(&running.iter().map(String::as_str).collect::<Vec<_>>());
                Standing::running(Reason::Stopping.because(format!("stopping {}", running.join(", "))))
            }
            RestoreState::Restoring => {
                self.create_missing(request, &spec, &parts);
                open().for_each(|part| self.pass.patch(&part, patch::without_annotations(&[keys::HELD])));
                let standing = standing_of(&parts, "restored");
                self.record.restore = (!standing.phase.is_finished()).then(|| request.uid().into());
                standing
            }
        })
    }

    fn create_missing(&mut self, whole: &Request, spec: &RestoreSpec, parts: &[RequestPart]) {
        for part in parts.iter().filter(|part| part.request.is_none()) {
            let spec = RestoreSpec { cluster: None, group: None, shard: Some(part.shard.clone()), ..spec.clone() };
            let mut new = part.render(whole, &spec);
            render::annotate(&mut new, keys::HELD, Some("true"));
            self.pass.push(Step::Create(new));
        }
    }

    fn running_dependents(&self, groups: &[String]) -> Vec<String> {
        let depends = |name: &str| groups.iter().any(|group| self.parts.graph.ancestors(name).contains(group.as_str()));
        let is_down = |name: &str| self.record.halted.contains(name) && self.activity(name) == Activity::Stopped;
        let processes = self.parts.iter().filter(|(_, part)| matches!(part, Part::Exec(_) | Part::Scheduler(_)));
        let names = processes.map(|(name, _)| name);
        names.filter(|name| self.is_started(name) && depends(name) && !is_down(name)).map(Into::into).collect()
    }
}
