//! What a shard's data can come from besides its own tablets: a server to import, and the backup store.

use agent::tablet::{BackupTask, HealthCheck};
use jiff::Timestamp;
use protocol::backup::{Inventory, Origin, RequestResult, RestorePoint, Restored, Target};
use protocol::{Cause, Problem, ReplicationStatus, Source, Standby, digest};

use super::Shard;
use super::agents::{Engine, Entry, OLD_MAJOR};

/// The address that agents give for the server that they import.
pub const SERVER: &str = "";

#[derive(Clone, Default)]
pub struct Outside {
    /// The log of the server to import.
    pub server: Vec<Entry>,
    pub server_has_writers: bool,
    /// All that the store can restore.
    pub backup: Option<Backup>,
    /// The entries with which restored logs go on.
    pub restores: Vec<Entry>,
}

#[derive(Clone)]
pub struct Backup {
    pub shard: String,
    pub time: Timestamp,
    pub log: Vec<Entry>,
}

impl Outside {
    /// The last restore that a log has come through.
    pub fn restore_in(&self, log: &[Entry]) -> Option<Entry> {
        self.restores.iter().copied().rfind(|restore| restore.is_in(log))
    }

    fn find(&self, point: &RestorePoint, major: u32) -> Result<&Backup, Problem> {
        let has = |backup: &&Backup| backup.shard == point.shard && point.target == Target::Time(backup.time);
        match self.backup.as_ref().filter(has) {
            None => Err(Cause::NoBackup.because("the store has no such backup")),
            Some(_) if major != OLD_MAJOR => Err(Cause::RestoreFailed.because("the backup is of an older version")),
            Some(backup) => Ok(backup),
        }
    }
}

impl Shard {
    pub(super) fn write_to_server(&mut self) -> Entry {
        self.serial += 1;
        let entry = Entry { term: 0, serial: self.serial };
        self.outside.server.push(entry);
        entry
    }

    /// What a driver makes of `Action::Initialize`.
    pub(super) fn make_data(&mut self, name: &str, origin: Option<&Origin>, source: &Source) -> Option<()> {
        let major = self.agents[name].major;
        let requested = origin.and_then(|origin| origin.requested.as_ref());
        let backup = requested.map(|point| match self.outside.find(point, major) {
            Ok(backup) => backup.clone(),
            Err(why) => panic!("guarantee 10: the tablets were stopped for a Restore that cannot succeed: {why}"),
        });
        let log = match (&backup, source) {
            (Some(backup), _) => backup.log.clone(),
            (None, Source::Dump | Source::Stream) => self.is_open(name, SERVER).then(|| self.outside.server.clone())?,
            (None, Source::Empty) => Vec::new(),
            (None, other) => panic!("guarantee 5: {name} creates new data where {other:?} has some"),
        };
        (self.volume(name).log, self.volume(name).major) = (Some(log), major);
        // A standby's log is the server's to the byte.
        if backup.is_some() || *source != Source::Stream {
            self.append(name, 0);
        }
        if let Some(Backup { time, .. }) = backup {
            self.outside.restores.extend(self.log(name).last().copied());
            self.agent(name).state.backups.report.restored = Some(Restored { time, ..Restored::default() });
        }
        Some(())
    }

    /// Does at once what an agent's backup tasks do beside its supervisor.
    pub(super) fn serve_backups(&mut self, name: &str) {
        let agent = self.agents.get_mut(name).unwrap();
        let Some(config) = agent.state.backup_config().filter(|config| config.location.is_some()) else { return };
        let last = config.branch.as_ref().filter(|_| config.ended > 0).map(|it| (it.name.clone(), it.created_at));
        let restorable_from = last.as_ref().map(|(_, finished_at)| *finished_at);
        let inventory = Inventory { revision: config.revision(), last, restorable_from, ..Inventory::default() };
        let answer = agent.state.backup_task().map(|task| match task {
            BackupTask::Take(request) => {
                RequestResult { order: digest(&request), result: Ok("taken".into()), time: None }
            }
            BackupTask::Check(check) => {
                let result = self.outside.find(&check.source, agent.major).map(|_| "found".into());
                RequestResult { order: digest(&check), result, time: None }
            }
        });
        let report = &mut agent.state.backups.report;
        (report.inventory, report.answer) = (Some(inventory), answer);
    }

    /// A driver's health check, as far as it concerns the server that a standby follows.
    pub(super) fn watch_server(&mut self, name: &str) {
        let agent = &self.agents[name];
        let follows = matches!(&agent.engine, Engine::Following(address, _) if address == SERVER);
        let status = agent.state.driver_inputs().standby.filter(|_| follows).map(|standby| {
            let missing = self.outside.server.len() - self.log(name).len();
            match missing {
                _ if !self.is_open(name, SERVER) => ReplicationStatus::Detached,
                0 if standby == Standby::CuttingOver && !self.outside.server_has_writers => ReplicationStatus::Complete,
                0..8 => ReplicationStatus::CaughtUp,
                _ => ReplicationStatus::Behind,
            }
        });
        let (mut check, now) = (HealthCheck::default(), self.elapsed - agent.born);
        check.status.replication_status = status;
        self.agent(name).state.on_health_check(check, now);
    }
}
