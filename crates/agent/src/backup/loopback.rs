//! Test support: a whole agent in [a pod on loopback](crate::loopback), with a store in memory. The test
//! plays the operator.
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "only tests call this")]

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use backup::store::{Result, Store, catalog};
use jiff::Timestamp;
use protocol::backup::{BackupReport, BackupRequest, Origin, RestoreCheck, RestorePoint, Restored, Target};
use protocol::pod_layout::VOLUME_DIRECTORY;
use protocol::{
    Branch, Fork, Inheritance, Leadership, Location, Member, Quorum, Report, Role, ShardRecord, backup_name, compact,
};
use runtime::client::Client;
use tokio_util::sync::CancellationToken;

use super::driver::BackUp;
use super::{Stores, Worker};
use crate::loopback::{Pod, eventually};
use crate::tablet::{AgentState, Identity};
use crate::volume::remove;
use crate::{Shared, supervisor};

const TABLET: &str = "db-0";

fn location() -> Location {
    Location { url: "s3://backups".into(), ..Location::default() }
}

/// The backups of the tablet's own shard.
pub fn source(target: Target) -> RestorePoint {
    RestorePoint { target, ..RestorePoint::latest(&location(), "test", "db") }
}

/// A shard of one tablet, whose engine `D` drives.
pub struct Shard<D> {
    name: &'static str,
    pod: Pod,
    pub store: Store,
    /// What the tablet reported when it had made its first data, or failed to.
    pub bootstrapped: BackupReport,
    record: ShardRecord,
    agent: Option<Agent>,
    driver: std::marker::PhantomData<D>,
}

struct Agent {
    shared: Arc<Shared>,
    killed: CancellationToken,
    thread: thread::JoinHandle<()>,
}

impl<D: BackUp> Shard<D> {
    /// A new shard whose tablet leads, using the files that are mounted in `pod`.
    pub async fn new(pod: &Pod) -> Self {
        let mut shard = Self::without_data(pod);
        shard.bootstrap(None).await.unwrap();
        shard
    }

    /// A new shard that begins with a copy of an engine's data directory.
    pub async fn adopting(pod: &Pod, data: &Path) -> Self {
        let mut shard = Self::new(pod).await;
        shard.stop().await;
        let own = Path::new(VOLUME_DIRECTORY).join("data");
        remove(&own).unwrap();
        pod.run(Command::new("cp").arg("-aT").args([data, &own])).await.unwrap();
        shard.store = Store::in_memory();
        shard.fence();
        shard.start_agent().await;
        shard.promote().await;
        shard
    }

    fn without_data(pod: &Pod) -> Self {
        Self {
            name: "db",
            pod: pod.clone(),
            store: Store::in_memory(),
            bootstrapped: BackupReport::default(),
            record: ShardRecord::default(),
            agent: None,
            driver: Default::default(),
        }
    }

    /// The directory of its present branch.
    pub fn branch(&self) -> Store {
        self.store.below("test/db").below(&self.record.backups.branch.as_ref().unwrap().name)
    }

    /// Loses the tablet with its volume, and has a new one start from the store.
    pub async fn restore(&mut self, target: Target) -> Result<Restored> {
        let origin = Origin { requested: Some(source(target)), ..Origin::default() };
        Ok(self.bootstrap(Some(origin)).await?.unwrap())
    }

    /// A Restore in place: a spare tablet checks, `meanwhile` runs, and then that tablet restores.
    pub async fn restore_on_spare(&mut self, target: Target, meanwhile: impl FnOnce()) -> Result<Option<Restored>> {
        self.lose_volume().await;
        self.record.tablets.clear();
        self.fence();
        self.start_agent().await;
        self.check(target.clone()).await?;
        meanwhile();
        self.begin(Some(Origin { requested: Some(source(target)), is_in_place: true, ..Origin::default() })).await
    }

    /// Like `restore`, from the branch that was written at `moment`, whatever has been restored since.
    pub async fn restore_branch_of(&mut self, moment: Timestamp) -> Result<Restored> {
        let all = catalog::histories(&self.store.below("test/db")).await?;
        let begun = all.into_iter().map(|history| history.branch).filter(|branch| branch.created_at <= moment);
        let branches = Vec::from_iter(begun.max_by_key(|branch| branch.created_at).map(|branch| branch.name));
        let requested = Some(RestorePoint { branches, ..source(Target::Time(moment)) });
        Ok(self.bootstrap(Some(Origin { requested, ..Origin::default() })).await?.unwrap())
    }

    /// A moment by which the store had the journal up to `position`. No later write shares its millisecond.
    pub async fn moment_after(&self, position: u64) -> Timestamp {
        eventually(async || self.shared().with(|state, _| state.archived()).filter(|end| *end >= position)).await;
        let moment = Timestamp::now();
        tokio::time::sleep(Duration::from_millis(2)).await;
        moment
    }

    /// Ends the term, and goes on in a branch that inherits the present one, as a split's child does.
    pub fn split(&mut self) {
        self.fence();
        let parent = self.record.backups.branch.clone().unwrap();
        let completed = [("split/trim".into(), "pending".into())].into();
        let inherits = Some(Box::new(Inheritance { shard: "db".into(), branch: parent.name, completed }));
        let branch = Branch { inherits, starts_over: true, ..self.new_branch() };
        self.change(|record| record.backups.branch = Some(branch));
    }

    fn new_branch(&self) -> Branch {
        let created_at = Timestamp::now();
        let name = format!("{}-{}", compact(created_at), created_at.as_millisecond());
        Branch { name, created_at, identity: self.record.identity.clone(), ..Branch::default() }
    }

    /// Starts a shard of another name from the latest data, in place of this one.
    pub async fn clone_as(&mut self, name: &'static str) -> Result<Restored> {
        self.name = name;
        self.restore(Target::Latest).await
    }

    pub async fn bootstrap(&mut self, origin: Option<Origin>) -> Result<Option<Restored>> {
        self.lose_volume().await;
        self.begin(origin).await
    }

    async fn lose_volume(&mut self) {
        self.kill().await;
        fs::read_dir(VOLUME_DIRECTORY).unwrap().for_each(|entry| remove(&entry.unwrap().path()).unwrap());
    }

    async fn begin(&mut self, origin: Option<Origin>) -> Result<Option<Restored>> {
        let earlier = self.record.backups.branch.take();
        self.record = ShardRecord {
            identity: Timestamp::now().to_string(),
            serial: self.record.serial,
            leadership: Leadership::Bootstrapping { bootstrap_member: Some(TABLET.into()) },
            tablets: [(TABLET.into(), Member::default())].into(),
            ..ShardRecord::default()
        };
        let backup_config = &mut self.record.backups;
        (backup_config.location, backup_config.origin, backup_config.branch, backup_config.keep_days) =
            (Some(location()), origin, earlier, 1);
        match self.agent {
            Some(_) => self.change(|_| ()),
            None => self.start_agent().await,
        }
        let report = self.until(|it| it.position.is_some() || it.status.backups.restore_failure.is_some()).await;
        self.bootstrapped = *report.status.backups.clone();
        if let Some(failure) = report.status.backups.restore_failure {
            return Err(failure);
        }
        let restored = report.status.backups.restored;
        let parent = restored.as_ref().and_then(|restored| restored.parent.clone());
        self.record.backups.branch = Some(Branch { parent, ..self.new_branch() });
        (self.record.backups.origin, self.record.term) = (None, 1);
        self.promote().await;
        Ok(restored)
    }

    /// The agent has a runtime of its own, so that all of its tasks end with it.
    pub async fn start_agent(&mut self) {
        let (pod, store) = (self.pod.clone(), self.store.clone());
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let killed = CancellationToken::new();
        let (token, name) = (killed.clone(), self.name);
        let run = async move || {
            let mut driver: D = pod.driver().await;
            driver.context().tablet.shard = name.into();
            let me = Identity {
                name: TABLET.into(),
                pod_uid: "uid".into(),
                incarnation: Timestamp::now().to_string(),
                address: "127.0.0.1".into(),
                coordination: driver.coordination(),
                durable: driver.is_durable(),
            };
            let volume = &driver.context().volume;
            let mut state = AgentState::new(me, volume.load().unwrap(), volume.has_data());
            state.note_pod(Duration::from_secs(30), false);
            let shared = Shared::new(state);
            // This client is never used, since the store's location names no Secret.
            let client = Client::new(kube::Config::new("http://127.0.0.1".parse().unwrap()), Duration::ZERO).unwrap();
            let stores = Arc::new(Stores::new(&client, "test").with(location(), store));
            let worker = Worker { stores, ..Worker::new(driver.context(), &shared, &client) };
            let archiver = worker.spawn::<D>();
            assert!(sender.send(shared.clone()).is_ok());
            Box::pin(supervisor::run(driver, shared, worker.clone())).await;
            worker.finish(archiver).await;
        };
        let thread = thread::Builder::new().stack_size(16 << 20).spawn(move || {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap()
                .block_on(token.run_until_cancelled(run()));
        });
        self.agent = Some(Agent { shared: receiver.await.unwrap(), killed, thread: thread.unwrap() });
        self.change(|_| ());
    }

    /// Deletes the pod.
    pub async fn stop(&mut self) {
        self.shared().update(AgentState::terminate);
        self.join().await;
    }

    /// Cuts the power.
    pub async fn kill(&mut self) {
        self.agent.iter().for_each(|agent| agent.killed.cancel());
        self.join().await;
    }

    async fn join(&mut self) {
        if let Some(Agent { thread, .. }) = self.agent.take() {
            tokio::task::spawn_blocking(|| thread.join().unwrap()).await.unwrap();
        }
        self.pod.processes.kill_all().await;
    }

    fn shared(&self) -> &Shared {
        &self.agent.as_ref().unwrap().shared
    }

    /// Changes the record, and hands it to the agent if one runs.
    pub fn change(&mut self, change: impl FnOnce(&mut ShardRecord)) {
        change(&mut self.record);
        self.record.serial += 1;
        if let Some(agent) = &self.agent {
            agent.shared.update(|state, now| state.on_record(self.record.clone(), Some(now), false, now));
        }
    }

    pub async fn until(&self, holds: impl Fn(&Report) -> bool) -> Report {
        eventually(async || self.shared().with(|state, now| state.report(now)).filter(&holds)).await
    }

    /// Ends the term, as a handover does.
    pub fn fence(&mut self) {
        let (previous, planned) = (Some(TABLET.into()), Some(Timestamp::now()));
        self.change(|record| {
            record.term += 1;
            record.leadership = Leadership::Electing { previous, cause: String::new(), planned };
        });
    }

    /// Has the tablet win the election that is under way.
    pub async fn promote(&mut self) {
        let report = self.until(|report| report.position.is_some()).await;
        let fork = Fork { term: self.record.term, leader: TABLET.into(), offset: report.position.unwrap().offset };
        self.change(|record| {
            record.term_history = report.term_history.extended(fork);
            record.leadership = Leadership::Led { leader: TABLET.into(), incarnation: report.incarnation };
            record.quorums = vec![Quorum { epoch: record.term, leader: Some(TABLET.into()), ..Quorum::default() }];
        });
        self.until(|report| report.role == Role::Leader).await;
    }

    /// It is an incremental one where that is possible, unless its name begins with `full`.
    pub async fn back_up(&mut self, name: &str) -> Result<String> {
        self.record.backups.full_every = (!name.starts_with("full")).then(|| protocol::Duration::seconds(3600));
        let order = BackupRequest { tablet: TABLET.into(), backup: backup_name(Timestamp::now(), name), attempt: 1 };
        self.change(|record| record.backups.take = Some(order.clone()));
        self.answer_to(&order).await
    }

    /// Runs the check that an in-place Restore makes before it stops any tablet.
    pub async fn check(&mut self, target: Target) -> Result<String> {
        let order =
            RestoreCheck { tablet: TABLET.into(), request: Timestamp::now().to_string(), source: source(target) };
        self.change(|record| record.backups.check = Some(order.clone()));
        self.answer_to(&order).await
    }

    async fn answer_to(&mut self, order: &impl serde::Serialize) -> Result<String> {
        let report = self.until(|report| report.status.backups.answer_to(order).is_some()).await;
        self.change(|record| (record.backups.take, record.backups.check) = (None, None));
        report.status.backups.answer.unwrap().result
    }
}
