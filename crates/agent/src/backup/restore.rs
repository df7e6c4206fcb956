//! The bootstrap member gets the shard's first data from a store.

use std::time::Duration;

use api::import::Method;
use backup::format::{HEARTBEAT_INTERVAL, Manifest, Verification};
use backup::history::{self, Choice, History};
use backup::store::{Result, Store, catalog};
use jiff::Timestamp;
use protocol::backup::{Origin, RestorePoint, Restored, Target};
use protocol::{Cause, Completions, Problem, bytes, transfer};

use super::driver::{BackUp, Source, engine_version};
use super::{Worker, ranges, redacted};
use crate::inputs::Inputs;
use crate::volume::Volume;
use crate::{Error, disk_monitor};

/// On the volume: what was restored, for an agent that restarts before the operator has heard of it.
const FILE: &str = "restored.json";
/// A try may read the whole backup before it fails.
const RETRY_AFTER_READING: Duration = Duration::from_secs(60);
/// How often to read the store while waiting for the archiver's next heartbeat.
const HEARTBEAT_POLL: Duration = Duration::from_secs(1);

pub fn read_restored(volume: &Volume) -> Option<Restored> {
    serde_json::from_str(&volume.read(FILE).ok()??).ok()?
}

/// Makes the shard's first data: from a backup if `origin` leads to one, and otherwise from `source`.
pub async fn initialize<D: BackUp>(
    driver: &mut D,
    worker: &Worker,
    origin: Option<&Origin>,
    source: &transfer::Source,
) -> crate::Result {
    let report = |failure: Problem| {
        let failure = redacted(failure);
        worker.report(|report| (report.restore_failure, report.progress) = (Some(failure.clone()), None));
        Error::Failed(failure.message)
    };
    let plan = match origin {
        Some(origin) => resolve::<D>(worker, origin).await.map_err(report)?,
        None => None,
    };
    let restored = match plan {
        Some(plan) => match restore(driver, worker, &plan).await {
            Ok(()) => {
                tracing::info!("restored the data");
                Some(plan.restored)
            }
            Err(failure) => {
                let is_brief = failure.cause.is_transient();
                let error = report(failure);
                worker.processes.kill_all().await;
                if !is_brief {
                    tokio::time::sleep(RETRY_AFTER_READING).await;
                }
                return Err(error);
            }
        },
        None => {
            let others = match origin {
                Some(origin) => ranges::other_shards(worker, origin).await,
                None => Vec::new(),
            };
            worker.report(|report| (report.restore_failure, report.other_shards) = (None, others));
            match source {
                transfer::Source::Dump => driver.import(Method::Dump).await?,
                transfer::Source::Stream => driver.import(Method::Stream).await?,
                _ => driver.initialize().await?,
            }
            None
        }
    };
    if restored != read_restored(&worker.volume) {
        worker.volume.write(FILE, protocol::json(&restored).to_string()).await?;
    }
    worker.report(|report| (report.restored, report.restore_failure) = (restored, None));
    Ok(())
}

struct Plan {
    choice: Choice,
    branch: Store,
    restored: Restored,
    verifies: bool,
    is_clone: bool,
}

async fn histories(worker: &Worker, source: &RestorePoint) -> Result<(Store, Vec<History>)> {
    let shard = worker.stores.open_to_restore(&source.location).await?.below(&source.namespace).below(&source.shard);
    let all = catalog::histories_for(&shard, &source.target).await?;
    Ok((shard, all))
}

fn no_backup(shard: &Store, fix: &str) -> Problem {
    Cause::NoBackup.because(format!("{} holds no backup; {fix}", shard.url("")))
}

/// Chooses what to restore, or fails if `source` has no backup. Also returns the chosen branch, and all branches.
async fn find(worker: &Worker, source: &RestorePoint) -> Result<(Choice, Store, Vec<History>)> {
    let (shard, all) = histories(worker, source).await?;
    let choice = history::choose(&all, source, Timestamp::now())?;
    let choice = choice.ok_or_else(|| no_backup(&shard, "check the store's url, the namespace and the name"))?;
    let branch = shard.branch(&choice.branch);
    Ok((choice, branch, all))
}

/// Like `find`, and refuses a moment for which the store may lack log. For a recent one, it awaits the next heartbeat.
pub(super) async fn find_covered(worker: &Worker, source: &RestorePoint) -> Result<(Choice, Store)> {
    loop {
        let (choice, branch, all) = find(worker, source).await?;
        let moment = if let Target::Time(time) = source.target { time } else { choice.time };
        let is_recent = Timestamp::now().duration_since(moment).unsigned_abs() < HEARTBEAT_INTERVAL * 3 / 2;
        let covered = history::check_log_covers(&all, &choice);
        let is_journal_behind = choice.time < moment && choice.journal.as_ref().is_some_and(|replay| replay.is_open);
        if !is_recent || covered.is_ok() && !is_journal_behind {
            return covered.map(|()| (choice, branch));
        }
        tokio::time::sleep(HEARTBEAT_POLL).await;
    }
}

/// `None` for a shard that is to start empty.
async fn resolve<D: BackUp>(worker: &Worker, origin: &Origin) -> Result<Option<Plan>> {
    let own = match &origin.recovery {
        Some(source) => Some((source, histories(worker, source).await?)),
        None => None,
    };
    let heads = own.as_ref().map(|(_, (_, all))| history::heads(all)).unwrap_or_default();
    let served = origin.requested.as_ref().map(RestorePoint::digest);
    let was_served =
        heads.iter().any(|head| head.branch.served == served) || ranges::was_served(worker, origin).await?;

    let (source, choice, branch) = match (origin.requested.as_ref().filter(|_| !was_served), &own) {
        (Some(requested), _) if origin.is_in_place => {
            let (choice, branch, _) = find(worker, requested).await?;
            (requested, choice, branch)
        }
        (Some(requested), _) => {
            ranges::check(worker, origin, requested).await?;
            let (choice, branch) = find_covered(worker, requested).await?;
            (requested, choice, branch)
        }
        (None, Some((source, (shard, all)))) => {
            ranges::check(worker, origin, source).await?;
            match history::choose(all, source, Timestamp::now())? {
                Some(choice) => (*source, choice.clone(), shard.branch(&choice.branch)),
                None if origin.may_start_empty => return Ok(None),
                None => return Err(no_backup(shard, "to start empty, set backup.recover to false")),
            }
        }
        (None, None) => return Ok(None),
    };
    let room = disk_monitor::space(worker.volume.root()).map(|space| space.free + worker.spool.size());
    check_fit::<D>(worker, &choice.backup, room).await?;

    let is_own = (&source.namespace, &source.shard) == (&worker.tablet.namespace, &worker.tablet.shard);
    let inherited = heads.iter().find(|head| head.branch.name == choice.head).and_then(|it| it.branch.served.clone());
    let restored = Restored {
        backup: choice.backup.name.clone(),
        time: choice.time,
        completed: completions(&choice, &branch, &source.target).await?,
        parent: is_own.then(|| choice.head.clone()),
        rivals: if is_own { choice.rivals.clone() } else { heads.iter().map(|it| it.branch.name.clone()).collect() },
        served: served.or(inherited),
    };
    let own_url = worker.state(|state| Some(state.backup_config()?.location.as_ref()?.url.clone()));
    let is_recovery = is_own && own_url.as_ref() == Some(&source.location.url);
    let is_clone = !origin.is_in_place && !is_recovery;
    Ok(Some(Plan { choice, branch, restored, verifies: origin.verifies, is_clone }))
}

/// The jobs that had completed at the moment to which the data is restored.
pub(super) async fn completions(choice: &Choice, branch: &Store, target: &Target) -> Result<Completions> {
    if matches!(target, Target::Backup(_)) || !choice.backup.is_continuous() {
        return Ok(choice.backup.completed.clone());
    }
    let time = if *target == Target::Latest && choice.log.is_some() { Timestamp::MAX } else { choice.time };
    // A parent's completions lack the trim of its child.
    let inherited = choice.branch.inherits.as_ref().filter(|_| choice.backup.started_at < choice.branch.created_at);
    let noted = catalog::dated(&branch.below("completions").without_inheritance(), time).await?;
    Ok(noted.unwrap_or_else(|| inherited.map_or(&choice.backup.completed, |it| &it.completed).clone()))
}

/// Checks that this engine can restore the backup, and that it fits into `room` bytes.
pub(super) async fn check_fit<D: BackUp>(worker: &Worker, backup: &Manifest, room: Option<u64>) -> Result {
    let engine = Inputs::read()?.settings.engine;
    if backup.engine != engine {
        let message = format!("backup {} is of engine {}, and this shard's is {engine}", backup.name, backup.engine);
        return Err(Cause::RestoreFailed.because(message));
    }
    check_version::<D>(worker, backup, backup.version).await?;
    match room.filter(|room| *room < backup.size()) {
        Some(room) => Err(Cause::VolumeTooSmall.because(format!(
            "backup {} takes {} and the volume has room for {}; raise storage.size",
            backup.name,
            bytes(backup.size()),
            bytes(room)
        ))),
        None => Ok(()),
    }
}

/// Whether this pod's image can read a backup that version `written` has taken.
pub(super) async fn check_version<D: BackUp>(worker: &Worker, backup: &Manifest, written: Option<[u32; 2]>) -> Result {
    let versions = written.zip(engine_version::<D>(worker).await?);
    let Some((written, own)) = versions.filter(|(written, own)| !D::can_restore(*written, *own)) else { return Ok(()) };
    let spell =
        |[major, minor]: [u32; 2]| if written[0] == own[0] { format!("{major}.{minor}") } else { major.to_string() };
    let (written, own) = (spell(written), spell(own));
    let image =
        backup.image.as_ref().map_or_else(|| format!("an image of version {written}"), |it| format!("image {it}"));
    Err(Cause::RestoreFailed.because(format!(
        "backup {} is of {} {written}, which {own} cannot read; restore it into a clone, with restoreFrom and {image}",
        backup.name, backup.engine
    )))
}

async fn restore<D: BackUp>(driver: &mut D, worker: &Worker, plan: &Plan) -> Result {
    let Plan { choice, branch, verifies, is_clone, .. } = plan;
    let backup = &choice.backup;
    tracing::info!("restoring {:.3} from backup {} in {}", choice.time, backup.name, branch.url(""));
    worker.report(|report| {
        report.restore_failure.take_if(|failure| failure.cause == Cause::StoreUnreachable);
        report.progress = Some(format!("reading backup {}", backup.name));
    });
    worker.volume.prepare()?;
    // From here on the spool only gives what the check has left in it.
    worker.spool.fill(0);
    let mut result = driver.restore(Source { worker, branch: &branch.clone().through(&worker.spool), choice }).await;
    worker.spool.clear().await;
    if *verifies && result.is_ok() {
        result = driver.verify().await;
    } else if *is_clone && result.is_ok() {
        result = driver.detach_clone().await.map_err(Problem::from);
    }
    let result = result.map_err(|failure| note_full_volume(failure, &worker.volume));

    // A backup that fails verification is never chosen again, so other errors, such as a bad image, are not stored.
    if *verifies && result.as_ref().err().is_none_or(|failure| failure.cause == Cause::BackupDamaged) {
        let error = result.clone().err().map(|failure| redacted(failure).message);
        let verification = Verification { at: Timestamp::now(), error };
        branch.create_json(&format!("verifications/{}.json", backup.name), &verification).await?;
    }
    result
}

/// Tells a full volume from other failures of the engine.
fn note_full_volume(failure: Problem, volume: &Volume) -> Problem {
    let is_full = disk_monitor::space(volume.root()).is_some_and(|space| space.is_full());
    match failure.cause {
        Cause::BackupFailed if is_full => {
            Cause::VolumeTooSmall.because("the volume filled up during the restore; raise storage.size")
        }
        Cause::BackupFailed => Cause::RestoreFailed.because(failure.message),
        _ => failure,
    }
}
