//! Takes a backup, or checks that a restore could succeed, when the record says so.

use std::time::Duration;

use backup::format::{INCREMENTAL, Manifest};
use backup::history::{self, Choice};
use backup::store::{Result, catalog, journal, log, stream};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use protocol::backup::{BackupConfig, BackupRequest, RequestResult, RestoreCheck};
use protocol::{Cause, bytes, digest};
use tokio::time::timeout;

use super::driver::{Archive, BackUp, Copied, Order, engine_version};
use super::{Destination, Worker, redacted, restore};
use crate::disk_monitor;
use crate::inputs::Inputs;
use crate::tablet::BackupTask;

const CATCH_UP: Duration = Duration::from_secs(120);
/// A leader whose agent is older never begins a journal.
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(5);
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn serve<D: BackUp>(worker: Worker) {
    worker.spool.clear().await;
    loop {
        let order = worker.until(|state| state.backup_task()).await;
        let withdrawn = || worker.until(|state| (state.backup_task().as_ref() != Some(&order)).then_some(()));
        let work = async {
            match &order {
                BackupTask::Take(order) => (digest(order), take::<D>(&worker, order).await.map(|done| (done, None))),
                BackupTask::Check(order) => (digest(order), check::<D>(&worker, order).await),
            }
        };
        tokio::select! {
            (order, result) = work => {
                let time = result.as_ref().ok().and_then(|(_, time)| *time);
                let result = result.map(|(done, _)| done).map_err(redacted);
                match &result {
                    Ok(done) => tracing::info!("{done}"),
                    Err(failure) => tracing::warn!("{failure}"),
                }
                worker.report(|report| (report.answer, report.progress) = (Some(RequestResult { order, result, time }), None));
                withdrawn().await;
            }
            () = withdrawn() => {}
        }
        worker.report(|report| (report.answer, report.progress) = (None, None));
    }
}

async fn take<D: BackUp>(worker: &Worker, order: &BackupRequest) -> Result<String> {
    if D::ARCHIVE == Archive::Journal {
        // Otherwise the journal might begin after the snapshot.
        drop(timeout(JOURNAL_TIMEOUT, worker.until(|state| state.archived())).await);
    }
    let (started_at, ordered) = (Timestamp::now(), worker.shared.now());
    let found = worker.state(|state| Destination::of(state).zip(state.backup_config().cloned()));
    let (destination, BackupConfig { completed, image, dataset, full_every, .. }) =
        found.ok_or_else(|| Cause::BackupFailed.because("the shard has no store"))?;
    let shard = worker.shard_store(&destination.location).await?;
    catalog::add_branch(&shard, &destination.branch).await?;
    let (branch, path) = (shard.below(&destination.branch.name).patient(), format!("backups/{}.json", order.backup));
    for store in [branch.clone(), branch.below(INCREMENTAL)] {
        if store.find(&path).await?.is_some() {
            // The agent had finished, and was restarted before it could say so.
            return Ok(describe(&store.get_json(&path).await?));
        }
    }
    timeout(CATCH_UP, worker.until(|state| state.is_current_as_of(ordered).then_some(())))
        .await
        .map_err(|_| Cause::BackupFailed.because(format!("{} does not catch up", worker.tablet.name)))?;

    // An earlier try may have left parts, and nothing is ever overwritten.
    let directory = format!("{}-{}", order.backup, started_at.as_millisecond());
    let full_every = full_every.map_or(Duration::ZERO, |every| every.0);
    let Copied { stream, finished_at, log, journal, base, size_of_files } =
        D::copy(worker, Order { branch: &branch, directory, full_every }).await?;
    let manifest = Manifest {
        name: order.backup.clone(),
        engine: Inputs::read()?.settings.engine,
        version: engine_version::<D>(worker).await?,
        image,
        dataset,
        tablet: worker.tablet.name.clone(),
        started_at,
        finished_at,
        stream,
        log,
        journal,
        completed,
        base,
        size_of_files,
    };
    if manifest.log.is_some() && history::recoverable_range(&catalog::streams(&branch).await?, &manifest).is_none() {
        return Err(Cause::BackupFailed.because("some of the log that the backup needs did not reach the store"));
    }
    manifest.store(&branch).create_json(&path, &manifest).await?;
    Ok(describe(&manifest))
}

fn describe(backup: &Manifest) -> String {
    let (size, stored) = (bytes(backup.size()), bytes(backup.stream.stored_size));
    let what = backup.base.as_ref().map(|base| format!("with the changes since {base} ")).unwrap_or_default();
    format!("took backup {} on {}: {size}, {what}stored as {stored}", backup.name, backup.tablet)
}

/// Also returns the moment that the restore would reach.
async fn check<D: BackUp>(worker: &Worker, order: &RestoreCheck) -> Result<(String, Option<Timestamp>)> {
    if D::ARCHIVE == Archive::Log {
        await_archive(worker).await;
    }
    let (choice, branch) = restore::find_covered(worker, &order.source).await?;
    worker.spool.clear().await;
    let space = disk_monitor::space(worker.volume.root());
    restore::check_fit::<D>(worker, &choice.backup, space.map(|it| it.capacity)).await?;
    restore::completions(&choice, &branch, &order.source.target).await?;
    let Choice { backup, chain, log, journal, time, .. } = choice;
    if let Some((space, full)) = space.zip(chain.first()).filter(|_| worker.state(|state| state.is_spare())) {
        // The parts of the full backup make way as they are restored. The rest has to fit beside the data.
        worker
            .spool
            .fill(full.stream.stored_size.min(space.free / 10 * 9) + space.free.saturating_sub(backup.size()) / 4);
    }
    let branch = branch.through(&worker.spool);

    let of_log = log.as_ref().map_or(0, |reach| reach.range.end - reach.range.start);
    let mut progress = worker.progress("checked", Some(chain.iter().map(|it| it.stream.size).sum::<u64>() + of_log));
    for backup in &chain {
        let data = stream::download(&backup.store(&branch), &backup.stream);
        let data = data.inspect_ok(|part| progress(part.len() as u64)).boxed();
        if backup.size_of_files.is_some() {
            catalog::index(&branch, backup).await?;
            data.try_for_each(async |_| Ok(())).await?;
        } else {
            let version = D::inspect(data).await?;
            restore::check_version::<D>(worker, backup, version).await?;
        }
    }
    if let Some(replay) = journal {
        journal::entries(&branch, &replay).try_for_each(async |_| Ok(())).await?;
    }
    if let Some(reach) = log {
        let starts = reach.range.clone().step_by(reach.chain.layout().segment_size as usize);
        let mut reader = log::Reader::new(branch, reach);
        for start in starts {
            progress(reader.segment(start).await?.len() as u64);
        }
    }
    Ok((format!("backup {} can restore {time:.0}", backup.name), Some(time)))
}

/// Gives the leader, if there is one, time to store the log that it has written by now.
async fn await_archive(worker: &Worker) {
    // The leader's position, as last probed, is up to a second old.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let Some(end) = worker.shared.with(|state, now| state.end_of_leaders_log(now)) else { return };
    drop(timeout(ARCHIVE_TIMEOUT, worker.until(|state| state.archived().filter(|archived| *archived >= end))).await);
}
