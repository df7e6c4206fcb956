//! Takes a backup by reading the data directory: all of it, or the blocks that the log names since the last backup.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use agent::During;
use agent::backup::Worker;
use agent::backup::driver::{Copied, Order};
use agent::inputs::Inputs;
use backup::format::{INCREMENTAL, Index, NeededLog};
use backup::history::{Chain, recoverable_range};
use backup::store::pack::{Content, Packing};
use backup::store::stream::blocking;
use backup::store::{Result, Store, catalog};
use backup::wal::changes::Changes;
use jiff::Timestamp;
use protocol::{Branch, Cause};
use tokio::time::timeout;

use super::files::{CONTROL, Selection};
use crate::postgres::sql::{self, Session};
use crate::postgres::{archive, options};

/// How long the archive may stand still while a backup waits for it.
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(60);
const END: &str =
    "SELECT CASE WHEN pg_is_in_recovery() THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())
    ELSE pg_current_wal_flush_lsn() END - '0/0'";
const DATABASES: &str = "SELECT json_agg(ARRAY[dattablespace, oid]::int8[]) FROM pg_database";

pub async fn copy(worker: &Worker, order: Order<'_>) -> Result<Copied> {
    // Otherwise the archive might begin after the backup does.
    await_archive(worker, 0).await?;
    let (data, term) = (worker.volume.data(), worker.state(|state| state.recorded_term()));
    let [start, stop] = match options::data_major() {
        ..15 => ["pg_start_backup('shardwright', true, false)", "pg_stop_backup(false, false)"],
        _ => ["pg_backup_start('shardwright', true)", "pg_backup_stop(false)"],
    };
    // The backup lasts as long as the session does.
    let session = Session::open(&Inputs::read()?.accounts.admin).await.map_err(sql::explain)?;
    let databases: BTreeSet<[u32; 2]> = session.json(DATABASES).await?;
    let sizes = "database_block_size, blocks_per_segment, data_page_checksum_version FROM pg_control_init()";
    let [start, block_size, blocks_per_file, checksums] =
        session.numbers(&format!("SELECT {start} - '0/0', {sizes}")).await?;
    let found = match find_base(worker, &order, start, term).await {
        Err(doubt) if !doubt.cause.is_transient() => {
            tracing::info!("taking a full backup: {doubt}");
            None
        }
        found => found?,
    };
    let (base, changes) = found.unzip();
    let (blocks_per_file, checked_before) = (blocks_per_file as u32, (checksums > 0).then_some(start));
    let (selection, root) = (Selection { block_size, blocks_per_file, checked_before, base: changes }, data.clone());
    let files = blocking(move || Ok(selection.list(&root).during("listing the data directory")?)).await?;

    let store = if base.is_some() { order.branch.below(INCREMENTAL) } else { order.branch.clone() };
    let mut packing = Packing::new(&store, order.directory, data.clone(), base.is_none());
    let total = files.iter().map(|(_, content)| content.size_to_read()).sum();
    packing.add(files, worker.progress("copied", Some(total))).await?;
    // On a follower, this says how far the log has to be replayed.
    let control = read_control(&data).await.during("reading the control file")?;
    let label = session.row(&format!("SELECT labelfile FROM {stop}")).await?.concat();
    let (finished_at, [end]) = (Timestamp::now(), session.numbers(END).await?);
    let gone = &databases - &session.json(DATABASES).await?;
    let last = [(CONTROL, control), ("backup_label", label.into_bytes())];
    packing.add(last.map(|(name, bytes)| (name.into(), Content::Bytes(bytes))).into(), drop).await?;
    let (stream, size) = packing.finish(order.branch).await?;

    await_archive(worker, end).await?;
    let streams = catalog::streams(order.branch).await?;
    // After a failover, the files may have what only the old leader wrote.
    let is_same_term = worker.state(|state| state.recorded_term()) == term;
    let mut own = streams.iter().filter(|stream| is_same_term && stream.header.term == term);
    let own = own.rfind(|stream| stream.extent().is_some_and(|it| it.end >= end));
    let own =
        own.ok_or_else(|| Cause::BackupFailed.because("the leader changed before the backup's log was stored"))?;
    // Replay would copy a directory that this backup has only a part of.
    let chain = Chain::ending_in(own, &streams);
    if !gone.is_empty() && !changes_in(worker, order.branch, &chain, start..end).await?.copied.is_disjoint(&gone) {
        return Err(Cause::BackupFailed.because("a database was moved, or copied and dropped, during the backup"));
    }
    Ok(Copied {
        stream,
        finished_at,
        log: Some(NeededLog { stream: own.name.clone(), range: start..end }),
        journal: None,
        base,
        size_of_files: Some(size),
    })
}

/// The backup to build on, with its files and what has changed up to `start`. An error is a reason to take a full one.
async fn find_base(
    worker: &Worker,
    order: &Order<'_>,
    start: u64,
    term: u64,
) -> Result<Option<(String, (Index, Changes))>> {
    let (branch, doubt): (&Store, _) = (order.branch, |why: &str| Cause::BackupFailed.because(why));
    if order.full_every.is_zero() {
        return Ok(None);
    }
    await_archive(worker, start + 1).await?;
    let history = catalog::history(branch, Branch::default()).await?;
    let bases =
        history.bases(branch.codec.recipient().as_ref(), order.full_every, Timestamp::now()).unwrap_or_default();
    let Some(base) = bases.last().map(|base| &base.manifest) else { return Ok(None) };
    for backup in &bases {
        if !catalog::has_parts(branch, &backup.manifest).await? {
            return Err(doubt(&format!("backup {} has lost a part", backup.manifest.name)));
        }
    }
    let log = recoverable_range(&history.streams, base).filter(|log| {
        let is_own = log.chain.stream_at(start).is_some_and(|stream| stream.header.term <= term);
        is_own && log.range.contains(&start) && base.log.as_ref().is_some_and(|needed| needed.range.start <= start)
    });
    let is_current = history.streams.last().is_some_and(|stream| stream.header.term == term);
    let log = log
        .filter(|_| is_current)
        .ok_or_else(|| doubt("the stored log does not lead from the last backup to this one"))?;
    let changes = changes_in(worker, branch, &log.chain, log.range.start..start).await?;
    Ok(Some((base.name.clone(), (catalog::index(branch, base).await?, changes))))
}

/// From the beginning of the segment in which `range` begins.
async fn changes_in(worker: &Worker, branch: &Store, chain: &Chain, range: Range<u64>) -> Result<Changes> {
    // The last segment may not be whole yet, and the store may have it only encrypted.
    let (layout, directory) = (chain.layout(), worker.volume.data().join("pg_wal"));
    let [first, last] = [range.start, range.end - 1].map(|position| layout.segment_start(position));
    let latest = archive::read_changes(directory, layout, last..range.end, range.end).await?;
    let mut changes = catalog::changes(branch, chain, first..last).await?;
    changes.add(latest.ok_or_else(|| Cause::BackupFailed.because("the log cannot be read"))?);
    Ok(changes)
}

/// The server writes this file in place, so one reading may be torn.
async fn read_control(data: &Path) -> std::io::Result<Vec<u8>> {
    loop {
        let first = tokio::fs::read(data.join(CONTROL)).await?;
        if first == fs::read(data.join(CONTROL))? {
            return Ok(first);
        }
    }
}

/// Waits until the leader has stored the log up to `end`, for as long as it gets closer.
async fn await_archive(worker: &Worker, end: u64) -> Result {
    let mut archived = None;
    while archived < Some(end) {
        let moved = worker.until(|state| state.archived().filter(|now| Some(*now) != archived));
        let stalled =
            |_| Cause::BackupFailed.because("the leader does not archive its log; see the condition BackedUp");
        archived = Some(timeout(ARCHIVE_TIMEOUT, moved).await.map_err(stalled)?);
    }
    Ok(())
}
