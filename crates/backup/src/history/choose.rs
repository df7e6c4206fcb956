//! Which backup, and which log, a restore takes.

use api::backup::Period;
use jiff::Timestamp;
use protocol::backup::{RestorePoint, Target};
use protocol::{Branch, Cause, Problem, compact};

use super::journal::Replay;
use super::{History, RecoverableRange, StoredBackup, Window, branches, log};
use crate::format::Manifest;

#[derive(Clone, Debug)]
pub struct Choice {
    pub branch: Branch,
    pub backup: Manifest,
    /// A full backup, and then those that lead from it to `backup`, which is the last.
    pub chain: Vec<Manifest>,
    pub log: Option<RecoverableRange>,
    pub journal: Option<Replay>,
    /// Where replay has to stop, if before the end of `log`.
    pub stop_at: Option<Timestamp>,
    /// The moment that the data is brought to.
    pub time: Timestamp,
    /// The branch that counts as the latest, and the others that could.
    pub head: String,
    pub rivals: Vec<String>,
}

/// `None` if the store holds nothing of the shard.
pub fn choose(all: &[History], source: &RestorePoint, now: Timestamp) -> Result<Option<Choice>, Problem> {
    let Some(head) = branches::latest(all, &source.branches)? else { return Ok(None) };
    let (history, backup) = match &source.target {
        Target::Latest => (head, latest(head)?),
        Target::Time(time) => at(all, head, *time, now)?,
        Target::Backup(name) => named(all, head, name)?,
    };
    let manifest = &backup.manifest;
    let chain = history.chain(backup).ok_or_else(|| Cause::BackupDamaged.because(flaw(history, backup)))?;
    let mut log = log::recoverable_range(&history.streams, manifest);
    let journal = match source.target {
        Target::Latest => Replay::of(&history.journal, manifest, Timestamp::MAX),
        Target::Time(time) => Replay::of(&history.journal, manifest, time),
        Target::Backup(_) => None,
    };
    let (time, stop_at) = match (&source.target, &mut log, &manifest.log) {
        // A snapshot may lack whatever was written while it was being taken.
        (_, _, None) => (journal.as_ref().map_or(manifest.started_at, |replay| replay.until), None),
        (_, None, Some(_)) => return Err(lacks_log(manifest)),
        (Target::Latest, Some(reach), _) => (reach.until, None),
        (Target::Time(time), Some(reach), _) => {
            // Whatever had been committed by then lies before the end of a backup that began later.
            let is_later = |it: &&StoredBackup| it.manifest.started_at > *time && history.window(it).is_some();
            if let Some(later) = history.backups.iter().find(is_later).and_then(|it| it.manifest.log.as_ref()) {
                reach.range.end = reach.range.end.min(later.range.end);
            }
            (*time, Some(*time))
        }
        (Target::Backup(_), Some(reach), Some(needed)) => {
            reach.range.end = needed.range.end;
            (manifest.finished_at, None)
        }
    };
    let others = branches::heads(all).into_iter().filter(|other| other.branch.name != head.branch.name);
    Ok(Some(Choice {
        branch: history.branch.clone(),
        backup: manifest.clone(),
        chain: chain.into_iter().map(|it| it.manifest.clone()).collect(),
        log,
        journal,
        stop_at,
        time,
        head: head.branch.name.clone(),
        rivals: others.map(|other| other.branch.name.clone()).collect(),
    }))
}

/// The log in the store may end before the requested moment because nothing was written, or because the rest never got
/// there. Only a later partial segment, or a heartbeat, tells the two apart.
pub fn check_log_covers(all: &[History], choice: &Choice) -> Result<(), Problem> {
    // The names of partial segments have only millisecond precision.
    if choice.log.as_ref().is_none_or(|log| choice.time.as_millisecond() <= log.until.as_millisecond()) {
        return Ok(());
    }
    let head = all.iter().find(|history| history.branch.name == choice.branch.name);
    let restorable = describe(head.into_iter().flat_map(|head| branches::ancestry(all, head)));
    Err(Cause::OutsideWindow.because(format!("the log up to {} has not reached the store; {restorable}", choice.time)))
}

fn lacks_log(backup: &Manifest) -> Problem {
    Cause::BackupDamaged.because(format!("log that backup {} needs is missing from the store", backup.name))
}

/// The newest backup whose window passes `test`. If a newer snapshot is damaged, it fails instead of using an old one.
fn newest(
    history: &History,
    until: Timestamp,
    test: impl Fn(Window) -> bool,
) -> Result<Option<&StoredBackup>, Problem> {
    let found = history.backups.iter().rfind(|backup| history.window(backup).is_some_and(&test));
    if found.is_some_and(|backup| backup.manifest.log.is_some()) {
        return Ok(found);
    }
    let is_better = |name: &&String| found.is_none_or(|found| **name > found.manifest.name) && **name < compact(until);
    match history.unreadable.iter().find(is_better) {
        Some(name) => {
            Err(Cause::BackupDamaged.because(format!("backups/{name}.json is damaged; choose another backup")))
        }
        None => Ok(found),
    }
}

fn latest(history: &History) -> Result<&StoredBackup, Problem> {
    if let Some(backup) = newest(history, Timestamp::MAX, |window| window.is_open)? {
        return Ok(backup);
    }
    let (branch, fix) = (&history.branch.name, "choose a time or a backup in restoreFrom");
    Err(match history.backups.last() {
        None => Cause::NoBackup.because(format!("the latest branch, {branch}, was never backed up; {fix}")),
        Some(last) => Cause::BackupDamaged.because(format!(
            "the latest data cannot be restored, since {}, and {}; {fix}",
            flaw(history, last),
            describe([history])
        )),
    })
}

fn flaw(history: &History, backup: &StoredBackup) -> String {
    let name = &backup.manifest.name;
    match log::recoverable_range(&history.streams, &backup.manifest) {
        _ if backup.has_failed() => format!("backup {name} failed verification"),
        _ if history.chain(backup).is_none_or(|chain| chain.into_iter().any(StoredBackup::has_failed)) => {
            format!("a backup that {name} builds on is gone, or failed verification")
        }
        Some(reach) => format!("log segment {} is missing", reach.chain.layout().segment_name(reach.range.end)),
        None => lacks_log(&backup.manifest).message,
    }
}

fn at<'h>(
    all: &'h [History],
    head: &'h History,
    time: Timestamp,
    now: Timestamp,
) -> Result<(&'h History, &'h StoredBackup), Problem> {
    let outside = |why: String| {
        Cause::OutsideWindow.because(format!("{time} {why}; {}", describe(branches::ancestry(all, head))))
    };
    if time > now {
        return Err(outside("is in the future".into()));
    }
    let too_early = || outside("has no backup before it".into());
    let history = branches::written_at(all, head, time).ok_or_else(too_early)?;
    if let Some(backup) = newest(history, time, |it| it.from <= time && (it.is_open || time <= it.until))? {
        return Ok((history, backup));
    }
    let before = history.backups.iter().rfind(|backup| backup.manifest.finished_at <= time).ok_or_else(too_early)?;
    Err(outside(format!("cannot be reached, since {}", flaw(history, before))))
}

/// `name` is the backup's own, or that of the request which took it.
pub fn is_named(backup: &str, name: &str) -> bool {
    backup == name || backup.split_once('-').is_some_and(|(_, request)| request == name)
}

fn named<'h>(all: &'h [History], head: &'h History, name: &str) -> Result<(&'h History, &'h StoredBackup), Problem> {
    let matches = |backup: &str| is_named(backup, name);
    for history in branches::ancestry(all, head).chain(all.iter().rev()) {
        if let Some(backup) = history.backups.iter().rfind(|backup| matches(&backup.manifest.name)) {
            return Ok((history, backup));
        }
        if let Some(damaged) = history.unreadable.iter().find(|other| matches(other)) {
            return Err(
                Cause::BackupDamaged.because(format!("backups/{damaged}.json is damaged; choose another backup"))
            );
        }
    }
    let fix = "kubectl shardwright backups lists each shard's, and if it is another shard's, give its time";
    Err(Cause::NoBackup.because(format!("the store has no backup {name} of this shard; {fix}")))
}

fn describe<'h>(histories: impl IntoIterator<Item = &'h History>) -> String {
    let mut histories: Vec<&History> = histories.into_iter().collect();
    histories.sort_by_key(|history| history.branch.created_at);
    Period::list(histories.into_iter().flat_map(History::describe_windows))
}
