//! The Restore state machine: checks, stops the tablets, and has new ones bootstrap from the store.
//!
//! The old tablets' volumes and record are kept, and undoing a Restore changes back to them. Once the tablets are being
//! stopped there is no other way back: deleting the request stops nothing.

use api::{
    backup::{
        RestoredStatus,
        requests::{RequestStatus, RestoreSpec},
    },
    engine::Feature,
    keys,
    object::Kind,
    reason::{Explanation, Reason},
    status::State,
};
use protocol::{
    backup::{Check, Orders, Source, Target},
    branch::Branch,
    digest,
    leadership::Leadership,
    location::Location,
    problem::{Cause, Finding},
    record::ShardRecord,
    report::Capability,
    transfer::{Admission, Phase, TransferKind},
};
use serde::{Deserialize, Serialize};

use crate::{
    observe::{self, PersistentVolumeClaim, Request},
    plan::{
        requests::{self, Standing},
        shard::{Planner, backups::RESTORE_ENTRY, leadership::NewData, tablets::Tablet},
        status,
    },
    render::patch,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    uid: String,
    /// As `undo` names it.
    name: String,
    /// Digest of its spec.
    inputs: String,
    /// `None` undoes the Restore before it.
    source: Option<Source>,
    stage: Stage,
    /// What undoing it goes back to.
    replaced: Option<ShardRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Stage {
    Stopping,
    Restoring,
    Restored,
}

enum RestoreState {
    /// Nothing has been touched.
    Impossible(Explanation),
    /// A request with this name and spec has run before.
    AlreadyRestored,
    /// The shard is paused, has no data yet, or has no tablet that could check.
    Waiting(Explanation),
    /// A tablet reads all that the restore would.
    Checking(Check, String),
    /// With what the tablet has found, and the shard in whose backups.
    Checked(String, String),
    /// Its Cluster is checking other shards, or stopping dependents.
    Held(String),
    Due(Option<Source>),
    Begun(Stage),
}

impl Planner<'_, '_> {
    fn restore_state(&mut self, request: &Request, spec: &RestoreSpec, order: Option<Check>) -> RestoreState {
        if let Some(begun) = self.replacement().filter(|begun| begun.uid == request.uid()) {
            return RestoreState::Begun(begun.stage);
        }
        if self.record.backups.completed.get(&format!("{RESTORE_ENTRY}{}", request.given_name())) == Some(&digest(spec))
        {
            return RestoreState::AlreadyRestored;
        }
        match (self.admission(TransferKind::Restore), self.record.upgrade.is_some()) {
            (Admission::Granted, _) => {}
            (Admission::Refused, _) => {
                let why = "the shard has been split; restore its Cluster, or the shards that have taken its place";
                return RestoreState::Impossible(Reason::CutOver.because(why));
            }
            (Admission::Postponed, true) => {
                let why = "waiting for the major upgrade to end, or to be taken out of the spec";
                return RestoreState::Waiting(Reason::Upgrading.because(why));
            }
            (Admission::Postponed, false) => {
                return RestoreState::Waiting(Reason::Founding.because("waiting for the shard to have its data"));
            }
        }
        if self.spec.paused {
            return RestoreState::Waiting(status::paused());
        }
        if let Some(restore) = &spec.undo {
            return match self.obstacle_to_undoing(restore) {
                Some(why) => RestoreState::Impossible(Reason::CannotUndo.because(format!("spec.undo: {why}"))),
                None if request.is_held => RestoreState::Held("the volumes that were replaced are there".into()),
                None => RestoreState::Due(None),
            };
        }
        let Some(policy) = self.policy() else { return RestoreState::Impossible(requests::not_configured(self.pass)) };
        let sources = self.sources_of(&Target::of(spec.time, spec.backup.as_ref()), &policy.location);
        match self.stored.backups.checked.clone().filter(|(uid, _)| uid == request.uid()) {
            None => self.state_of_check(request, &sources, order),
            Some((_, found)) if request.is_held => RestoreState::Held(found),
            Some(_) => {
                let checked = sources.iter().find(|it| self.stored.backups.checked_in.as_ref() == Some(&it.shard));
                RestoreState::Due(checked.or(sources.first()).cloned())
            }
        }
    }

    /// Where `target` may be, in the order in which to look. There is at least one.
    fn sources_of(&self, target: &Target, location: &Location) -> Vec<Source> {
        let own = (self.owner.name(), self.record.backups.branch.as_ref().map(|branch| &branch.name));
        let sources = self.stored.heritage.holders_of(target).into_iter().map(|ancestor| {
            let (shard, branch) = ancestor.map_or(own, |it| (it.shard.as_str(), it.branch.as_ref()));
            let branches = branch.into_iter().cloned().collect();
            Source { branches, target: target.clone(), ..Source::latest(location, &self.owner.namespace, shard) }
        });
        sources.collect()
    }

    /// `order` is the check that is under way.
    fn state_of_check(&self, request: &Request, sources: &[Source], order: Option<Check>) -> RestoreState {
        let order = order.filter(|order| order.request == request.uid());
        let is_at_it = |tablet: &Tablet| order.as_ref().is_some_and(|order| order.tablet == tablet.name);
        let able = self.tablets.iter().filter(|it| it.takes_orders() && it.lost_node().is_none());
        let Some(tablet) = able.max_by_key(|it| (is_at_it(it), it.healthy, self.record.leader() != Some(&it.name)))
        else {
            let starting = || Reason::Starting.because("waiting for a tablet to start, which has to check the backup");
            return RestoreState::Waiting(self.older_agent(Capability::BASELINE).unwrap_or_else(starting));
        };
        let tried = order.and_then(|order| sources.iter().position(|source| source.shard == order.source.shard));
        let mut refusal = Cause::NoBackup.because("the store has no backup");
        for source in sources.iter().skip(tried.unwrap_or(0)).cloned() {
            let order = Check { tablet: tablet.name.clone(), request: request.uid().into(), source };
            match tablet.backup_report().and_then(|report| report.answer_to(&order)) {
                None => return RestoreState::Checking(order, tablet.progress("checking that it can succeed")),
                Some(Ok(found)) => return RestoreState::Checked(found.clone(), order.source.shard),
                Some(Err(failure)) => refusal = failure.clone(),
            }
            if refusal.cause != Cause::NoBackup {
                break;
            }
        }
        RestoreState::Impossible((&self.with_moments_across_splits(refusal)).into())
    }

    /// An agent knows only the one shard in the store that it has checked.
    fn with_moments_across_splits(&self, refusal: Finding) -> Finding {
        let status = self.backups_status().filter(|status| !status.before_split.is_empty());
        match status.filter(|_| matches!(refusal.cause, Cause::NoBackup | Cause::OutsideWindow)) {
            Some(status) => {
                let restorable = status.describe(self.engine.has(Feature::PointInTime));
                refusal.cause.because(format!("{refusal}; across the shard's splits, {restorable}"))
            }
            None => refusal,
        }
    }

    /// Returns how many are open.
    pub fn serve_restores(&mut self) -> usize {
        let order = self.record.edit().backups.check.take();
        let queue = requests::queue(self.pass, Kind::Restore, self.replacement().map(|begun| begun.uid.as_str()));
        let Some((first, others)) = queue.split_first() else {
            (self.stored.backups.checked, self.stored.backups.checked_in) = (None, None);
            return 0;
        };
        let (standing, checked) = match observe::spec(first) {
            Ok(spec) => self.advance_restore(first, &spec, order),
            Err(invalid) => (invalid.into(), false),
        };
        let standing = match self.undo_among(others).filter(|_| checked && !standing.phase.is_finished()) {
            Some(undo) => {
                Standing::failed(Reason::RestoreFailed.because(format!("it was given up for {undo}, which undoes it")))
            }
            None => standing,
        };
        requests::publish(self.pass, first, &standing, RequestStatus { checked, ..RequestStatus::default() });
        for other in others {
            requests::publish(self.pass, other, &Standing::behind(first), RequestStatus::default());
        }
        queue.len()
    }

    /// The request that would undo the Restore whose new tablets are at work. It need not wait for them.
    fn undo_among(&mut self, requests: &[Request]) -> Option<String> {
        let begun = self.replacement().filter(|begun| begun.stage != Stage::Stopping)?.name.clone();
        let undo = requests.iter().find(|request| request.undoes == Some(&begun))?;
        self.obstacle_to_undoing(&begun).is_none().then(|| undo.given_name().into())
    }

    /// Also returns whether the request has passed its check.
    fn advance_restore(&mut self, request: &Request, spec: &RestoreSpec, order: Option<Check>) -> (Standing, bool) {
        let checking = |message: String| Standing::running(Reason::Checking.because(message));
        match self.restore_state(request, spec, order) {
            RestoreState::Impossible(why) => (Standing::failed(why), false),
            RestoreState::AlreadyRestored => {
                let why = Reason::AlreadyRestored.because("it has run before; to run it again, give it another name");
                (Standing::succeeded(why), true)
            }
            RestoreState::Waiting(why) => (Standing::pending(why), false),
            RestoreState::Checking(order, message) => {
                self.record.edit().backups.check = Some(order);
                (checking(message), false)
            }
            RestoreState::Checked(found, shard) => {
                self.stored.backups.checked_in = Some(shard).filter(|shard| shard != self.owner.name());
                self.stored.backups.checked = Some((request.uid().into(), found.clone()));
                (checking(found), true)
            }
            RestoreState::Held(found) => (checking(found), true),
            RestoreState::Due(source) => {
                let replaced = self.stored.backups.replacement.take().and_then(|last| last.replaced);
                let (uid, name, inputs) = (request.uid().into(), request.given_name().into(), digest(spec));
                let begun = Replacement { uid, name, inputs, source, stage: Stage::Stopping, replaced };
                self.stored.backups.replacement = Some(Box::new(begun));
                (self.standing_in(Stage::Stopping), true)
            }
            RestoreState::Begun(stage) => (self.standing_in(stage), true),
        }
    }

    fn standing_in(&self, stage: Stage) -> Standing {
        let restoring = |message: &str| Standing::running(Reason::Restoring.because(message));
        let lost = self.tablets.iter().filter_map(|tablet| Some(tablet.lost_node()?.about(&tablet.name).message));
        let lost_nodes: String = lost.map(|lost| format!("; {lost}")).collect();
        match (stage, &self.record.leadership) {
            (Stage::Stopping, _) => restoring("stopping the tablets"),
            (Stage::Restoring, Leadership::Founding { founder: Some(founder) }) => {
                match (self.restore_failure(founder), self.describe_origin(founder)) {
                    (Some(failure), _) if !failure.cause.may_pass() => {
                        let message = format!("{failure}; the shard goes on trying, until this Restore is undone");
                        Standing::failed(Explanation { message, ..Explanation::from(failure) })
                    }
                    (_, Some((_, why))) => Standing::running(why.reason.because(why.message + &lost_nodes)),
                    (_, None) => restoring(&format!("starting new tablets{lost_nodes}")),
                }
            }
            (Stage::Restoring, _) => match self.tablets.iter().find_map(|tablet| tablet.failure.as_ref()) {
                Some(failure) => Standing::running(failure.clone()),
                None => restoring(&format!("starting new tablets{lost_nodes}")),
            },
            (Stage::Restored, _) if !self.known_leader().is_some_and(Tablet::is_ready) => {
                restoring("waiting for a leader")
            }
            (Stage::Restored, _) if self.awaits_followers() => restoring("waiting for the followers to have the data"),
            (Stage::Restored, _) => {
                Standing::succeeded(Reason::Restored.because(match &self.stored.backups.restored {
                    Some(RestoredStatus { backup: Some(backup), time: Some(time), .. }) => {
                        format!("restored {:.3} from backup {backup}", time.0)
                    }
                    _ => "the tablets run on the volumes that had been replaced".into(),
                }))
            }
        }
    }

    /// Until the followers have caught up, the leader commits alone. A follower that has failed or lost its node is
    /// not waited for, and none is while another Restore is queued.
    fn awaits_followers(&self) -> bool {
        let is_on_its_way = |tablet: &Tablet| {
            tablet.is_desired() && !tablet.healthy && tablet.failure.is_none() && tablet.lost_node().is_none()
        };
        let is_settling = self.tablets.iter().any(is_on_its_way) || self.record.quorums.len() > 1;
        is_settling && requests::queue(self.pass, Kind::Restore, None).len() == 1
    }

    fn obstacle_to_undoing(&mut self, restore: &str) -> Option<String> {
        let Some(last) = self.replacement() else { return Some("no Restore has changed this shard".into()) };
        if last.name != restore {
            return Some(format!("only the last Restore can be undone, which is {}", last.name));
        }
        let Some(replaced) = &last.replaced else { return Some(format!("{restore} left no volumes behind")) };
        let members = replaced.tablets.iter().filter(|(_, member)| member.belongs());
        let claims: Vec<String> = members.map(|(name, _)| name.clone()).collect();
        let is_gone = |name: &String| self.pass.owned::<PersistentVolumeClaim>(name).is_none_or(|it| it.terminating());
        claims.into_iter().find(is_gone).map(|claim| format!("volume claim {claim} is gone; restore a time instead"))
    }
}

/// Replacing the data.
impl Planner<'_, '_> {
    fn replacement(&self) -> Option<&Replacement> {
        self.stored.backups.replacement.as_deref()
    }

    pub fn forget_replacement(&mut self) {
        self.stored.backups.replacement = None;
    }

    /// That of the last Restore that went ahead.
    pub fn restore_phase(&self) -> Option<Phase> {
        self.replacement().map(|begun| match begun.stage {
            Stage::Stopping => Phase::Fence,
            Stage::Restoring => Phase::Copy,
            Stage::Restored => Phase::Finalize,
        })
    }

    pub fn is_stopping_for_restore(&self) -> bool {
        self.restore_phase() == Some(Phase::Fence)
    }

    /// What the bootstrap member is to restore. The way to the store follows the spec, so that it can be corrected.
    pub fn source_of_restore(&self) -> Option<Source> {
        let source = self.replacement().filter(|begun| begun.stage == Stage::Restoring)?.source.clone()?;
        Some(Source { location: self.policy().map_or(source.location, |policy| policy.location.clone()), ..source })
    }

    /// While a Restore has tablets to stop, returns what to say in place of leadership.
    pub fn stop_for_restore(&mut self) -> Option<(State, Explanation)> {
        if !self.is_stopping_for_restore() {
            self.take_back_volumes();
            return None;
        }
        // No kubelet would confirm its end. Its lease has run out, and its branch is left behind.
        let is_lost = |tablet: &Tablet| tablet.pod.is_some_and(|pod| pod.terminating()) && tablet.lost_node().is_some();
        let running = self.tablets.iter().filter(|tablet| tablet.pod.is_some() && !is_lost(tablet)).count();
        for (tablet, pod) in self.tablets.iter().filter_map(|tablet| Some((tablet, tablet.pod?))) {
            // An undo rebuilds from this leader, so no write may be acknowledged without it.
            let goes_last = self.is_rebuilt_by_undo() && self.record.leader() == Some(&tablet.name);
            if !goes_last || running == 1 {
                self.pass.delete(&pod);
            }
        }
        if running > 0 {
            return Some((State::Pending, Reason::Restoring.because("stopping the tablets for a Restore")));
        }
        self.replace_record();
        None
    }

    fn replace_record(&mut self) {
        let Some(mut begun) = self.stored.backups.replacement.take() else { return };
        let old = self.record.clone();
        let earlier = begun.source.is_none().then(|| begun.replaced.take().unwrap_or_else(|| old.clone()));
        let Orders { completed: jobs, branch: earlier_branch, .. } =
            earlier.clone().map(|it| *it.backups).unwrap_or_default();
        let data =
            earlier.map_or_else(|| NewData::Stored { identity: begun.uid.clone() }, |it| NewData::Retained(it.into()));
        self.record.begin(data, self.pass.now);
        // After a Restore that failed, what there is to go back to stays the same.
        if !old.is_bootstrapping() {
            begun.replaced = (!self.spec.tablets.storage.ephemeral).then_some(old.clone());
        }
        (self.stored.written, self.stored.moving, self.stored.chosen) = (None, None, None);
        self.spend_override();
        self.tablets.clear();
        self.observe_tablets();

        let is_undo = begun.source.is_none();
        self.stored.backups.replacement = Some(Box::new(Replacement { stage: Stage::Restoring, ..*begun }));
        if is_undo {
            self.resume_old_data(earlier_branch, old.backups.branch.as_ref());
            if self.is_rebuilt_by_undo() && !old.is_bootstrapping() {
                self.rebuild_from_last_leader();
            }
            self.set_completed_jobs(jobs.clone());
            self.stored.backups.restored = Some(RestoredStatus { completed: jobs, ..RestoredStatus::default() });
            self.finish_replacement();
        }
    }

    /// The old data goes on in a branch of its own, which takes the place of the Restore's.
    fn resume_old_data(&mut self, earlier: Option<Branch>, undone: Option<&Branch>) {
        let Branch { name, served, .. } = earlier.unwrap_or_default();
        let supersedes =
            undone.map(|branch| branch.name.clone()).filter(|undone| *undone != name).into_iter().collect();
        let parent = Some(name).filter(|name| !name.is_empty());
        self.begin_branch(Branch { parent, supersedes, served, ..Branch::default() });
        if !self.is_consensus() {
            self.fence(self.record.last_leader().map(Into::into), "a Restore was undone".into());
        }
    }

    /// etcd's clients have seen the revisions of the restored data, and only a rebuild raises the old data's above those.
    fn is_rebuilt_by_undo(&self) -> bool {
        self.engine.has(Feature::Revisions)
    }

    fn rebuild_from_last_leader(&mut self) {
        let able = self.tablets.iter().filter(|it| it.member.may_lead() && it.lost_node().is_none());
        if let Some(tablet) = able.max_by_key(|tablet| self.record.last_leader() == Some(&tablet.name)) {
            self.rebuild_from(tablet.name.clone());
        }
    }

    pub fn finish_replacement(&mut self) {
        if let Some(begun) = &mut self.stored.backups.replacement {
            begun.stage = Stage::Restored;
            self.record.edit().backups.completed.insert(format!("{RESTORE_ENTRY}{}", begun.name), begun.inputs.clone());
        }
    }

    fn take_back_volumes(&mut self) {
        if self.replacement().is_none_or(|last| last.source.is_some()) {
            return;
        }
        for claim in self.tablets.iter().filter(|tablet| tablet.member.belongs()).filter_map(|tablet| tablet.claim) {
            self.pass.patch(&claim, patch::without_annotations(&[keys::RETIRED]));
        }
    }
}
