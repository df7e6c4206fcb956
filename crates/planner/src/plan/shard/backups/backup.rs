//! The Backup state machine: has one tablet take a backup, and a scratch Shard verify it.

use std::time::Duration;

use api::backup::requests::{BackupSpec, RequestStatus};
use api::backup::{BackupPolicy, RestoreFrom};
use api::{ConditionType, Explanation, Kind, Phase, Reason, keys, names};
use protocol::backup::BackupRequest;
use protocol::{Capability, Problem, backup_name, digest};
use serde::{Deserialize, Serialize};

use super::{ShardState, Tablet};
use crate::observe::{self, Request, Shard};
use crate::plan::Pass;
use crate::plan::requests::{self, RequestProgress};
use crate::plan::shard::backups::schedule;
use crate::plan::shard::growth;
use crate::render;

/// How many failed attempts end a Backup. An attempt whose tablet goes away does not count.
const TRIES: u32 = 3;
/// How long a scratch Shard may be stalled for a reason unrelated to the backup, such as a lack of nodes.
const SCRATCH_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    uid: String,
    /// The backup's name in the store.
    name: String,
    #[serde(rename = "orders")]
    requests: u32,
    failures: u32,
    /// What the agent said of the backup that it took.
    taken: Option<String>,
    /// Kept until the request's status has it.
    result: Option<Result<Explanation, Explanation>>,
}

enum BackupState {
    /// The shard has no leader, or no tablet that could take it.
    Waiting(Explanation),
    /// No tablet is taking the backup, and this one should.
    Due(String),
    Taking(BackupRequest, String),
    Taken(String),
    TryFailed(Problem),
    /// It is in the store, and a scratch Shard has yet to say whether it restores.
    Verifying(String),
    Ended(Result<Explanation, Explanation>),
}

fn backup_state(shard: &ShardState, progress: &Progress, order: Option<BackupRequest>) -> BackupState {
    if let Some(result) = &progress.result {
        return BackupState::Ended(result.clone());
    }
    if let Some(taken) = &progress.taken {
        return BackupState::Verifying(taken.clone());
    }
    if let Some(order) = order.filter(|order| order.backup == progress.name)
        && let Some(tablet) = shard.tablet(&order.tablet).filter(|it| it.takes_requests() && it.is_ready())
    {
        return match tablet.backup_report().and_then(|report| report.answer_to(&order)) {
            None => BackupState::Taking(order, tablet.progress("taking it")),
            Some(Ok(taken)) => BackupState::Taken(taken.clone()),
            Some(Err(failure)) => BackupState::TryFailed(failure.clone()),
        };
    }
    if let Some(why) = shard.older_agent(Capability::BASELINE) {
        return BackupState::Waiting(why);
    }
    let mut able: Vec<&Tablet> = shard.tablets.iter().filter(|it| it.takes_requests() && it.healthy).collect();
    able.sort_by_key(|tablet| shard.record.leader() == Some(&tablet.name));
    match able.iter().cycle().nth(progress.failures as usize) {
        Some(tablet) if !shard.is_stopping_for_restore() => BackupState::Due(tablet.name.clone()),
        _ => BackupState::Waiting(Reason::NoLeader.because("waiting for the shard to be up")),
    }
}

/// Returns how many Backups are open.
pub fn serve_backups(shard: &mut ShardState, pass: &mut Pass) -> usize {
    let (order, begun) = (shard.record.edit().backups.take.take(), shard.stored.backups.backup.take());
    shard.record.edit().backups.full_every = None;
    let queue = requests::queue(pass, Kind::Backup, begun.as_ref().map(|begun| begun.uid.as_str()));
    if let Some((first, others)) = queue.split_first() {
        let mut progress = begun.filter(|begun| begun.uid == first.uid()).unwrap_or_else(|| begin(first));
        let state = match observe::spec::<BackupSpec>(first) {
            Err(invalid) => invalid.into(),
            Ok(_) if shard.policy().is_none() => RequestProgress::failed(requests::not_configured(pass)),
            Ok(spec) => {
                let state = advance_backup(shard, pass, &spec, &mut progress, order);
                let may_build_on =
                    shard.record.backups.take.is_some() && !spec.full && !shard.stored.backups.verification_failed;
                shard.record.edit().backups.full_every =
                    shard.policy().filter(|_| may_build_on).map(BackupPolicy::full_every);
                state
            }
        };
        let backup = progress.taken.is_some().then(|| progress.name.clone());
        requests::publish(pass, first, &state, RequestStatus { backup, ..RequestStatus::default() });
        for other in others {
            requests::publish(pass, other, &RequestProgress::behind(first), RequestStatus::default());
        }
        shard.stored.backups.backup = Some(progress);
    }
    remove_unused_scratch_shards(shard, pass);
    queue.len()
}

fn advance_backup(
    shard: &mut ShardState,
    pass: &mut Pass,
    spec: &BackupSpec,
    progress: &mut Progress,
    order: Option<BackupRequest>,
) -> RequestProgress {
    let backing_up = |message: String| RequestProgress::running(Reason::BackingUp.because(message));
    match backup_state(shard, progress, order) {
        BackupState::Waiting(why) if progress.requests == 0 => RequestProgress::pending(why),
        BackupState::Waiting(why) => RequestProgress::running(why),
        BackupState::Due(tablet) => {
            progress.requests += 1;
            shard.stored.backups.began_at = Some(pass.now);
            let state = backing_up(format!("{tablet} is taking it"));
            shard.record.edit().backups.take =
                Some(BackupRequest { tablet, backup: progress.name.clone(), attempt: progress.requests });
            state
        }
        BackupState::Taking(order, message) => {
            shard.record.edit().backups.take = Some(order);
            backing_up(message)
        }
        BackupState::Taken(taken) => {
            progress.taken = Some(taken.clone());
            if !spec.verify {
                return end_backup(shard, progress, Ok(Reason::Stored.because(taken)));
            }
            shard.record.edit().backups.ended += 1;
            backing_up(taken)
        }
        BackupState::TryFailed(failure) => {
            progress.failures += 1;
            if progress.failures >= TRIES {
                return end_backup(shard, progress, Err(Explanation::from(&failure)));
            }
            backing_up(format!("trying again after: {failure}"))
        }
        BackupState::Verifying(taken) => match verify(shard, pass, &progress.name) {
            RequestProgress { phase: Phase::Succeeded, why } => {
                end_backup(shard, progress, Ok(why.reason.because(format!("{taken}; {}", why.message))))
            }
            RequestProgress { phase: Phase::Failed, why } => end_backup(shard, progress, Err(why)),
            unfinished => unfinished,
        },
        BackupState::Ended(result) => result.map_or_else(RequestProgress::failed, RequestProgress::succeeded),
    }
}

fn end_backup(
    shard: &mut ShardState,
    progress: &mut Progress,
    result: Result<Explanation, Explanation>,
) -> RequestProgress {
    shard.record.edit().backups.ended += 1;
    schedule::note_result(shard, result.as_ref().err());
    progress.result = Some(result.clone());
    result.map_or_else(RequestProgress::failed, RequestProgress::succeeded)
}

fn scratch_name(shard: &ShardState, backup: &str) -> String {
    names::run(shard.owner.name(), &format!("verify-{}", digest(&backup)))
}

fn verify(shard: &mut ShardState, pass: &mut Pass, backup: &str) -> RequestProgress {
    let (name, backup_config) = (scratch_name(shard, backup), &shard.record.backups);
    let source = RestoreFrom {
        shard: Some(shard.owner.name().into()),
        backup: Some(backup.into()),
        branches: backup_config.branch.iter().map(|branch| branch.name.clone()).collect(),
        location: backup_config.location.clone().unwrap_or_default(),
        ..RestoreFrom::default()
    };
    let mut original = shard.spec.clone();
    original.tablets.storage = growth::grown_storage(shard, pass, names::MAIN_POOL);
    let account = shard.shared_account().unwrap_or_else(|| names::agent_account(shard.owner.name()));
    pass.ensure(render::backup::scratch_shard(&shard.owner, &name, &account, &original, source));
    let verifying = |message: String| RequestProgress::running(Reason::Verifying.because(message));
    let scratch = pass.owned::<Shard>(&name);
    let Some((scratch, ready)) = scratch.and_then(|it| it.condition(ConditionType::Ready).map(|ready| (it, ready)))
    else {
        return verifying(format!("starting Shard {name}"));
    };
    if scratch.has_verified() {
        shard.stored.backups.verification_failed = false;
        return RequestProgress::succeeded(Reason::Verified.because("it restores"));
    }
    let why = ready.explanation();
    if matches!(why.reason, Reason::BackupDamaged | Reason::RestoreFailed) {
        shard.stored.backups.verification_failed = true;
        let message = format!("backup {backup} does not restore: {}", why.message);
        return RequestProgress::failed(Reason::VerificationFailed.because(message));
    }
    let stalled = observe::true_condition(&scratch, ConditionType::Stalled).and_then(|stalled| stalled.since);
    if stalled.is_some_and(|since| pass.elapsed(since, SCRATCH_TIMEOUT)) {
        return RequestProgress::failed(why.reason.because(format!("cannot verify backup {backup}: {}", why.message)));
    }
    verifying(why.about(&name).message)
}

fn remove_unused_scratch_shards(shard: &ShardState, pass: &mut Pass) {
    let verifying = shard.stored.backups.backup.as_ref().filter(|it| it.taken.is_some() && it.result.is_none());
    let in_use = verifying.map(|progress| scratch_name(shard, &progress.name));
    for scratch in pass.related_of_kind(Kind::Shard) {
        if scratch.annotation(keys::VERIFIES) == Some(shard.owner.name()) && in_use.as_deref() != Some(scratch.name()) {
            pass.delete(scratch);
        }
    }
}

fn begin(request: &Request) -> Progress {
    let given = request.annotation(keys::BACKUP_NAME).filter(|_| request.owner().is_some());
    let name = given.map_or_else(|| backup_name(request.created(), request.name()), Into::into);
    Progress { uid: request.uid().into(), name, requests: 0, failures: 0, taken: None, result: None }
}
