//! The leader looks after the store: it notes which jobs have run, removes what has expired, and takes inventory.

use std::time::Duration;

use backup::history::{self, Expired, History};
use backup::store::prune::prune;
use backup::store::{Result, Store, catalog};
use jiff::Timestamp;
use protocol::backup::{BackupConfig, Inventory};
use protocol::{Cause, Completions};
use tokio::time::Instant;

use super::{Destination, Worker};
use crate::tablet::AgentState;

/// Time between rounds while nothing changes. It is also how soon an idle shard notices a broken store.
const INTERVAL: Duration = Duration::from_secs(3600);
const RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// A round lists the whole archive, so a failed one is retried only after this multiple of its duration.
const REST: u32 = 10;

/// A change in any of these starts another round.
#[derive(PartialEq)]
struct UpkeepInputs {
    destination: Destination,
    backup_config: BackupConfig,
    term: u64,
    streams: u32,
}

impl UpkeepInputs {
    fn of(state: &AgentState) -> Option<Self> {
        let backup_config =
            BackupConfig { take: None, full_every: None, check: None, ..state.backup_config()?.clone() };
        Some(Self {
            destination: Destination::of(state)?,
            backup_config,
            term: state.leadership()?.0,
            streams: state.backups.streams,
        })
    }
}

pub async fn run(worker: Worker) {
    loop {
        let inputs = worker.until(UpkeepInputs::of).await;
        let rounds = async {
            loop {
                let began = Instant::now();
                let failure = round(&worker, &inputs).await.err();
                let pause =
                    if failure.is_some() { (began.elapsed() * REST).clamp(RETRY, LONGEST_RETRY) } else { INTERVAL };
                worker.report(|report| {
                    if let Some(failure) = failure.as_ref().filter(|new| Some(*new) != report.upkeep_failure.as_ref()) {
                        tracing::warn!("{failure}");
                    }
                    report.upkeep_failure = failure;
                });
                tokio::time::sleep(pause).await;
            }
        };
        tokio::select! {
            () = rounds => {}
            () = worker.until(|state| (UpkeepInputs::of(state).as_ref() != Some(&inputs)).then_some(())) => {}
        }
        if worker.state(|state| state.leadership().is_none()) {
            worker
                .report(|report| (report.inventory, report.upkeep_failure, report.prune_failure) = (None, None, None));
        }
    }
}

async fn round(worker: &Worker, UpkeepInputs { destination, backup_config, .. }: &UpkeepInputs) -> Result {
    let shard = worker.shard_store(&destination.location).await?;
    catalog::add_branch(&shard, &destination.branch).await?;
    // Job completions are not secret, and must stay readable when the key changes.
    let completions = shard.below(&destination.branch.name).below("completions").without_key();
    note_completions(&completions, &backup_config.completed).await?;

    let (all, now) = (catalog::histories(&shard).await?, Timestamp::now());
    let own = all.iter().find(|history| history.branch.name == destination.branch.name);
    let own =
        own.ok_or_else(|| Cause::StoreRefused.because(format!("{} does not list what was written", shard.url(""))))?;
    let expired = if backup_config.in_use {
        Expired::default()
    } else {
        history::expired(&all, own, backup_config.keep_days, now)
    };
    let mut kept: History = own.clone();
    kept.backups.retain(|backup| !expired.backups.contains(&backup.manifest));
    let inventory = kept.inventory(|backup| shard.codec.can_read(backup.stream.recipient.as_ref()));
    worker.report(|report| report.inventory = Some(Inventory { revision: backup_config.revision(), ..inventory }));
    if !backup_config.in_use {
        // A failure to prune is only reported: it just wastes space, and a bucket may forbid deletion on purpose.
        let pruned = prune(&shard, own, &expired, now).await;
        let pruned = pruned.and(super::ranges::prune_ancestors(worker, &destination.location, backup_config).await);
        let failure = pruned.err().map(|failure| {
            let fix = "allow deletion, or have the bucket expire objects by age";
            failure.cause.because(format!("expired backups stay in the store: {failure}; {fix}"))
        });
        failure.iter().for_each(|failure| tracing::warn!("{failure}"));
        worker.report(|report| report.prune_failure = failure);
    }
    Ok(())
}

async fn note_completions(directory: &Store, completed: &Completions) -> Result {
    match catalog::dated::<Completions>(directory, Timestamp::MAX).await {
        Ok(noted) if noted.as_ref().unwrap_or(&Completions::new()) == completed => Ok(()),
        Ok(_) => catalog::add_dated(directory, Timestamp::now(), completed).await,
        Err(error) if error.cause == Cause::BackupDamaged => {
            catalog::add_dated(directory, Timestamp::now(), completed).await
        }
        Err(error) => Err(error),
    }
}
