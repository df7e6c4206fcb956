//! The Restore state machine: checks, stops the tablets, and has new ones bootstrap from the store.
//!
//! The old tablets' volumes and record are kept, and undoing a Restore changes back to them. Once the tablets are being
//! stopped there is no other way back: deleting the request stops nothing.

use api::backup::RestoredStatus;
use api::backup::requests::{RequestStatus, RestoreSpec};
use api::engine::Feature;
use api::{Explanation, Kind, Reason, State, keys};
use protocol::backup::{BackupConfig, RestoreCheck, RestorePoint, Target};
use protocol::{
    Admission, Branch, Capability, Cause, Leadership, Location, Phase, Problem, ShardRecord, Time, TransferKind, digest,
};
use serde::{Deserialize, Serialize};

use crate::observe::{self, PersistentVolumeClaim, Request};
use crate::plan::requests::{self, RequestProgress};
use crate::plan::shard::backups::{self, RESTORE_ENTRY};
use crate::plan::shard::leadership::{self, NewData};
use crate::plan::shard::tablets::Tablet;
use crate::plan::shard::transfer::spare;
use crate::plan::shard::{ShardState, observation};
use crate::plan::{Pass, status};
use crate::render::patch;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    uid: String,
    /// The Restore's name, as `spec.undo` gives it.
    name: String,
    /// Digest of the Restore's spec.
    inputs: String,
    /// `None` if this Restore undoes the one before it.
    source: Option<RestorePoint>,
    stage: RestoreStage,
    /// The record that an undo goes back to.
    replaced: Option<ShardRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum RestoreStage {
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
    Checking(RestoreCheck, String),
    /// The check has passed. Holds the tablet's message, the shard whose backups have the target, and the moment reached.
    Checked(String, String, Option<Time>),
    /// Its Cluster is checking other shards, or stopping dependents.
    Held(String),
    Due(Option<RestorePoint>),
    Begun(RestoreStage),
}

impl ShardState<'_, '_> {
    fn replacement(&self) -> Option<&Replacement> {
        self.stored.backups.replacement.as_deref()
    }

    /// The phase of the last Restore that went ahead.
    pub fn restore_phase(&self) -> Option<Phase> {
        self.replacement().map(|begun| match begun.stage {
            RestoreStage::Stopping => Phase::Fence,
            RestoreStage::Restoring => Phase::Copy,
            RestoreStage::Restored => Phase::Finalize,
        })
    }

    pub fn is_stopping_for_restore(&self) -> bool {
        self.restore_phase() == Some(Phase::Fence)
    }

    /// What the bootstrap member is to restore. The store's location follows the spec, so that it can be corrected.
    pub fn source_of_restore(&self) -> Option<RestorePoint> {
        let source = self.replacement().filter(|begun| begun.stage == RestoreStage::Restoring)?.source.clone()?;
        Some(RestorePoint {
            location: self.policy().map_or(source.location, |policy| policy.location.clone()),
            ..source
        })
    }
}

fn restore_state(
    shard: &ShardState,
    pass: &mut Pass,
    request: &Request,
    spec: &RestoreSpec,
    order: Option<RestoreCheck>,
) -> RestoreState {
    if let Some(begun) = shard.replacement().filter(|begun| begun.uid == request.uid()) {
        return RestoreState::Begun(begun.stage);
    }
    if shard.record.backups.completed.get(&format!("{RESTORE_ENTRY}{}", request.given_name())) == Some(&digest(spec)) {
        return RestoreState::AlreadyRestored;
    }
    match (shard.admission(TransferKind::Restore), shard.record.upgrade.is_some()) {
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
    if shard.spec.paused {
        return RestoreState::Waiting(status::paused());
    }
    if let Some(restore) = &spec.undo {
        return match obstacle_to_undoing(shard, pass, restore) {
            Some(why) => RestoreState::Impossible(Reason::CannotUndo.because(format!("spec.undo: {why}"))),
            None if request.is_held => RestoreState::Held("the volumes that were replaced are there".into()),
            None => RestoreState::Due(None),
        };
    }
    let Some(policy) = shard.policy() else { return RestoreState::Impossible(requests::not_configured(pass)) };
    let sources = sources_of(shard, &Target::of(request.moment.or(spec.time), spec.backup.as_ref()), &policy.location);
    let is_same_moment = request.moment.is_none_or(|moment| shard.stored.backups.checked_time == Some(moment));
    match shard.stored.backups.checked.clone().filter(|(uid, _)| uid == request.uid() && is_same_moment) {
        None => state_of_check(shard, request, &sources, order),
        Some((_, found)) if request.is_held => RestoreState::Held(found),
        Some(_) => {
            let checked = sources.iter().find(|it| shard.stored.backups.checked_in.as_ref() == Some(&it.shard));
            RestoreState::Due(checked.or(sources.first()).cloned())
        }
    }
}

/// The backups that may have `target`, in the order in which to try them. Never empty.
fn sources_of(shard: &ShardState, target: &Target, location: &Location) -> Vec<RestorePoint> {
    let own = (shard.owner.name(), shard.record.backups.branch.as_ref().map(|branch| &branch.name));
    let sources = shard.stored.split_history.holders_of(target).into_iter().map(|ancestor| {
        let (shard_name, branch) = ancestor.map_or(own, |it| (it.shard.as_str(), it.branch.as_ref()));
        let branches = branch.into_iter().cloned().collect();
        RestorePoint {
            branches,
            target: target.clone(),
            ..RestorePoint::latest(location, &shard.owner.namespace, shard_name)
        }
    });
    sources.collect()
}

/// `order` is the check that is under way.
fn state_of_check(
    shard: &ShardState,
    request: &Request,
    sources: &[RestorePoint],
    order: Option<RestoreCheck>,
) -> RestoreState {
    let order = order.filter(|order| order.request == request.uid());
    let is_at_it = |tablet: &Tablet| order.as_ref().is_some_and(|order| order.tablet == tablet.name);
    let able = shard.tablets.iter().filter(|it| it.takes_requests() && it.lost_node().is_none());
    let best = able.max_by_key(|it| (is_at_it(it), it.healthy, shard.record.leader() != Some(&it.name)));
    let Some(tablet) = shard.wanted_spare().or(best) else {
        let starting = || Reason::Starting.because("waiting for a tablet to start, which has to check the backup");
        return RestoreState::Waiting(shard.older_agent(Capability::BASELINE).unwrap_or_else(starting));
    };
    let tried = order.and_then(|order| sources.iter().position(|source| source.shard == order.source.shard));
    let mut refusal = Cause::NoBackup.because("the store has no backup");
    for source in sources.iter().skip(tried.unwrap_or(0)).cloned() {
        let order = RestoreCheck { tablet: tablet.name.clone(), request: request.uid().into(), source };
        match tablet.backup_report().and_then(|report| report.answer_to(&order)) {
            None => return RestoreState::Checking(order, tablet.progress("checking that it can succeed")),
            Some(Ok(found)) => {
                let reached = tablet.backup_report().and_then(|report| report.answer.as_ref()?.time);
                return RestoreState::Checked(found.clone(), order.source.shard, reached.map(Time));
            }
            Some(Err(failure)) => refusal = failure.clone(),
        }
        if refusal.cause != Cause::NoBackup {
            break;
        }
    }
    RestoreState::Impossible((&with_moments_across_splits(shard, refusal)).into())
}

/// Adds the ancestors' recoverable ranges to a refusal. An agent knows only the one shard that it has checked.
fn with_moments_across_splits(shard: &ShardState, refusal: Problem) -> Problem {
    let status = shard.backups_status().filter(|status| !status.before_split.is_empty());
    match status.filter(|_| matches!(refusal.cause, Cause::NoBackup | Cause::OutsideWindow)) {
        Some(status) => {
            let restorable = status.describe(shard.engine.has(Feature::PointInTime));
            refusal.cause.because(format!("{refusal}; across the shard's splits, {restorable}"))
        }
        None => refusal,
    }
}

/// Returns how many Restores are open.
pub fn serve_restores(shard: &mut ShardState, pass: &mut Pass) -> usize {
    let order = shard.record.edit().backups.check.take();
    let queue = requests::queue(pass, Kind::Restore, shard.replacement().map(|begun| begun.uid.as_str()));
    let Some((first, others)) = queue.split_first() else {
        let stored = &mut shard.stored.backups;
        (stored.checked, stored.checked_in, stored.checked_time) = (None, None, None);
        spare::dismiss(shard, pass);
        return 0;
    };
    spare::dismiss_if_unfit(shard, pass);
    let (progress, checked) = match observe::spec(first) {
        Ok(spec) => advance_restore(shard, pass, first, &spec, order),
        Err(invalid) => (invalid.into(), false),
    };
    let progress = match undo_among(shard, pass, others).filter(|_| checked && !progress.phase.is_finished()) {
        Some(undo) => RequestProgress::failed(
            Reason::RestoreFailed.because(format!("it was given up for {undo}, which undoes it")),
        ),
        None => progress,
    };
    let time = shard.stored.backups.checked_time.filter(|_| checked && first.undoes.is_none());
    requests::publish(pass, first, &progress, RequestStatus { checked, time, ..RequestStatus::default() });
    for other in others {
        requests::publish(pass, other, &RequestProgress::behind(first), RequestStatus::default());
    }
    queue.len()
}

/// The name of a request that undoes the last Restore. It need not wait for that Restore's new tablets.
fn undo_among(shard: &ShardState, pass: &mut Pass, requests: &[Request]) -> Option<String> {
    let begun = shard.replacement().filter(|begun| begun.stage != RestoreStage::Stopping)?.name.clone();
    let undo = requests.iter().find(|request| request.undoes == Some(&begun))?;
    obstacle_to_undoing(shard, pass, &begun).is_none().then(|| undo.given_name().into())
}

/// Also returns whether the request has passed its check.
fn advance_restore(
    shard: &mut ShardState,
    pass: &mut Pass,
    request: &Request,
    spec: &RestoreSpec,
    order: Option<RestoreCheck>,
) -> (RequestProgress, bool) {
    let checking = |message: String| RequestProgress::running(Reason::Checking.because(message));
    let is_new = order.as_ref().is_none_or(|order| order.request != request.uid());
    match restore_state(shard, pass, request, spec, order) {
        RestoreState::Impossible(why) => (RequestProgress::failed(why), false),
        RestoreState::AlreadyRestored => {
            let why = Reason::AlreadyRestored.because("it has run before; to run it again, give it another name");
            (RequestProgress::succeeded(why), true)
        }
        RestoreState::Waiting(why) => (RequestProgress::pending(why), false),
        RestoreState::Checking(order, _) if is_new && let Some(tablet) = spare::add(shard, pass) => {
            let message = format!("starting {tablet}, which is to check that it can succeed");
            shard.record.edit().backups.check = Some(RestoreCheck { tablet, ..order });
            (checking(message), false)
        }
        RestoreState::Checking(order, message) => {
            shard.record.edit().backups.check = Some(order);
            (checking(message), false)
        }
        RestoreState::Checked(found, shard_name, reached) => {
            shard.stored.backups.checked_time = request.moment.or(reached).filter(|_| spec.backup.is_some());
            shard.stored.backups.checked_in = Some(shard_name).filter(|shard_name| shard_name != shard.owner.name());
            shard.stored.backups.checked = Some((request.uid().into(), found.clone()));
            (checking(found), true)
        }
        RestoreState::Held(found) => (checking(found), true),
        RestoreState::Due(source) => {
            let replaced = shard.stored.backups.replacement.take().and_then(|last| last.replaced);
            let (uid, name, inputs) = (request.uid().into(), request.given_name().into(), digest(spec));
            let begun = Replacement { uid, name, inputs, source, stage: RestoreStage::Stopping, replaced };
            shard.stored.backups.replacement = Some(Box::new(begun));
            (progress_in(shard, pass, RestoreStage::Stopping), true)
        }
        RestoreState::Begun(stage) => (progress_in(shard, pass, stage), true),
    }
}

fn progress_in(shard: &ShardState, pass: &Pass, stage: RestoreStage) -> RequestProgress {
    let restoring = |message: &str| RequestProgress::running(Reason::Restoring.because(message));
    let lost = shard.tablets.iter().filter_map(|tablet| Some(tablet.lost_node()?.about(&tablet.name).message));
    let lost_nodes: String = lost.map(|lost| format!("; {lost}")).collect();
    match (stage, &shard.record.leadership) {
        (RestoreStage::Stopping, _) => restoring("stopping the tablets"),
        (RestoreStage::Restoring, Leadership::Bootstrapping { bootstrap_member: Some(bootstrap_member) }) => {
            match (shard.restore_failure(bootstrap_member), shard.describe_origin(bootstrap_member)) {
                (Some(failure), _) if !failure.cause.is_transient() => {
                    let message = format!("{failure}; the shard goes on trying, until this Restore is undone");
                    RequestProgress::failed(Explanation { message, ..Explanation::from(failure) })
                }
                (_, Some((_, why))) => RequestProgress::running(why.reason.because(why.message + &lost_nodes)),
                (_, None) => restoring(&format!("starting new tablets{lost_nodes}")),
            }
        }
        (RestoreStage::Restoring, _) => match shard.tablets.iter().find_map(|tablet| tablet.failure.as_ref()) {
            Some(failure) => RequestProgress::running(failure.clone()),
            None => restoring(&format!("starting new tablets{lost_nodes}")),
        },
        (RestoreStage::Restored, _) if !shard.known_leader().is_some_and(Tablet::is_ready) => {
            restoring("waiting for a leader")
        }
        (RestoreStage::Restored, _) if awaits_followers(shard, pass) => {
            restoring("waiting for the followers to have the data")
        }
        (RestoreStage::Restored, _) => {
            RequestProgress::succeeded(Reason::Restored.because(match &shard.stored.backups.restored {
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
fn awaits_followers(shard: &ShardState, pass: &Pass) -> bool {
    let is_on_its_way = |tablet: &Tablet| {
        tablet.is_desired() && !tablet.healthy && tablet.failure.is_none() && tablet.lost_node().is_none()
    };
    let is_settling = shard.tablets.iter().any(is_on_its_way) || shard.record.quorums.len() > 1;
    is_settling && requests::queue(pass, Kind::Restore, None).len() == 1
}

fn obstacle_to_undoing(shard: &ShardState, pass: &mut Pass, restore: &str) -> Option<String> {
    let Some(last) = shard.replacement() else { return Some("no Restore has changed this shard".into()) };
    if last.name != restore {
        return Some(format!("only the last Restore can be undone, which is {}", last.name));
    }
    let Some(replaced) = &last.replaced else { return Some(format!("{restore} left no volumes behind")) };
    let members = replaced.tablets.iter().filter(|(_, member)| member.belongs());
    let claims: Vec<String> = members.map(|(name, _)| name.clone()).collect();
    let is_gone = |name: &String| pass.owned::<PersistentVolumeClaim>(name).is_none_or(|it| it.terminating());
    claims.into_iter().find(is_gone).map(|claim| format!("volume claim {claim} is gone; restore a time instead"))
}

pub fn forget_replacement(shard: &mut ShardState) {
    shard.stored.backups.replacement = None;
}

/// While a Restore has tablets to stop, returns what status shows for the leadership component.
pub fn stop_for_restore<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) -> Option<(State, Explanation)> {
    if !shard.is_stopping_for_restore() {
        take_back_volumes(shard, pass);
        return None;
    }
    // No kubelet would confirm the end of a pod on a lost node. Its lease has run out, and its branch is abandoned.
    let is_lost = |tablet: &Tablet| tablet.pod.is_some_and(|pod| pod.terminating()) && tablet.lost_node().is_some();
    let running = shard.tablets.iter().filter(|tablet| tablet.pod.is_some() && !is_lost(tablet)).count();
    for (tablet, pod) in shard.tablets.iter().filter_map(|tablet| Some((tablet, tablet.pod?))) {
        // An undo rebuilds from this leader, so no write may be acknowledged without it.
        let goes_last = is_rebuilt_by_undo(shard) && shard.record.leader() == Some(&tablet.name);
        if !goes_last || running == 1 {
            pass.delete(&pod);
        }
    }
    if running > 0 {
        return Some((State::Pending, Reason::Restoring.because("stopping the tablets for a Restore")));
    }
    replace_record(shard, pass);
    None
}

fn replace_record<'w>(shard: &mut ShardState<'_, 'w>, pass: &mut Pass<'w>) {
    let Some(mut begun) = shard.stored.backups.replacement.take() else { return };
    let old = shard.record.clone();
    let earlier = begun.source.is_none().then(|| begun.replaced.take().unwrap_or_else(|| old.clone()));
    let BackupConfig { completed: jobs, branch: earlier_branch, .. } =
        earlier.clone().map(|it| *it.backups).unwrap_or_default();
    let data =
        earlier.map_or_else(|| NewData::Stored { identity: begun.uid.clone() }, |it| NewData::Retained(it.into()));
    shard.record.begin(data, pass.now);
    // After a Restore that failed, an undo still goes back to the data from before that Restore.
    if !old.is_bootstrapping() {
        begun.replaced = (!shard.spec.tablets.storage.ephemeral).then_some(old.clone());
    }
    (shard.stored.written, shard.stored.moving, shard.stored.chosen) = (None, None, None);
    leadership::spend_override(shard);
    if begun.source.is_some() {
        spare::enlist(shard);
    }
    shard.tablets.clear();
    observation::observe_tablets(shard, pass);

    let is_undo = begun.source.is_none();
    shard.stored.backups.replacement = Some(Box::new(Replacement { stage: RestoreStage::Restoring, ..*begun }));
    if is_undo {
        resume_old_data(shard, earlier_branch, old.backups.branch.as_ref());
        if is_rebuilt_by_undo(shard) && !old.is_bootstrapping() {
            rebuild_from_last_leader(shard);
        }
        backups::set_completed_jobs(shard, jobs.clone());
        shard.stored.backups.restored = Some(RestoredStatus { completed: jobs, ..RestoredStatus::default() });
        finish_replacement(shard);
    }
}

/// The old data goes on in a branch of its own, which takes the place of the Restore's.
fn resume_old_data(shard: &mut ShardState, earlier: Option<Branch>, undone: Option<&Branch>) {
    let Branch { name, served, .. } = earlier.unwrap_or_default();
    let supersedes = undone.map(|branch| branch.name.clone()).filter(|undone| *undone != name).into_iter().collect();
    let parent = Some(name).filter(|name| !name.is_empty());
    backups::begin_branch(shard, Branch { parent, supersedes, served, ..Branch::default() });
    if !shard.is_consensus() {
        leadership::fence(shard, shard.record.last_leader().map(Into::into), "a Restore was undone".into());
    }
}

/// etcd's clients have seen the revisions of the restored data, and only a rebuild raises the old data's above those.
fn is_rebuilt_by_undo(shard: &ShardState) -> bool {
    shard.engine.has(Feature::Revisions)
}

fn rebuild_from_last_leader(shard: &mut ShardState) {
    let able = shard.tablets.iter().filter(|it| it.member.may_lead() && it.lost_node().is_none());
    if let Some(tablet) = able.max_by_key(|tablet| shard.record.last_leader() == Some(&tablet.name)) {
        leadership::rebuild_from(shard, tablet.name.clone());
    }
}

pub fn finish_replacement(shard: &mut ShardState) {
    if let Some(begun) = &mut shard.stored.backups.replacement {
        begun.stage = RestoreStage::Restored;
        shard.record.edit().backups.completed.insert(format!("{RESTORE_ENTRY}{}", begun.name), begun.inputs.clone());
    }
}

fn take_back_volumes(shard: &ShardState, pass: &mut Pass) {
    if shard.replacement().is_none_or(|last| last.source.is_some()) {
        return;
    }
    for claim in shard.tablets.iter().filter(|tablet| tablet.member.belongs()).filter_map(|tablet| tablet.claim) {
        pass.patch(&claim, patch::without_annotations(&[keys::RETIRED]));
    }
}
