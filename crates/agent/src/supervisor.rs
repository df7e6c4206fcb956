//! The loop that owns the engine: observe it, decide, act.

use std::sync::Arc;
use std::time::Duration;

use api::engine::Coordination;
use protocol::access::AccessReport;
use protocol::bytes;
use tokio::time::timeout;

use crate::activity::Meter;
use crate::backup::driver::BackUp;
use crate::backup::{Worker, restore};
use crate::driver::Driver;
use crate::driver::access::Progress;
use crate::inputs::{Accounts, Inputs};
use crate::tablet::{Action, Completion, HealthCheck, LONGEST_BUSY, Outcome};
use crate::volume::{HOST, Volume};
use crate::{Error, Result, Shared, disk_monitor, maintenance, memory, pause};

const OBSERVE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often the lease is checked, whatever else is going on.
const TICK: Duration = Duration::from_millis(50);
const INPUTS_INTERVAL: Duration = Duration::from_millis(500);
const INPUTS_RETRY: Duration = Duration::from_secs(3);
/// Leaves the last report time to go out.
const LAST_REPORT: Duration = Duration::from_millis(50);

const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// A clone that is likely to run out of room is tried only this often, since each try reads all of the leader's data.
const CRAMPED_CLONE_INTERVAL: Duration = Duration::from_secs(600);

/// How long work may take while the engine is idle, and how long in all.
#[derive(Clone, Copy)]
struct Limit {
    idle: Duration,
    total: Duration,
}

impl Limit {
    /// For actions that are quick, unless the engine is busy with a client's slow command.
    const COMMAND: Self = Self { idle: Duration::from_secs(5), total: LONGEST_BUSY };

    fn fixed(total: Duration) -> Self {
        Self { idle: Duration::MAX, total }
    }

    /// Copying, recovery and shutdown take longer with more data, so only their idle time is limited.
    fn of(action: &Action) -> Self {
        let while_working = |seconds| Self { idle: Duration::from_secs(seconds), total: Duration::MAX };
        match action {
            Action::Initialize { .. }
            | Action::Convert { .. }
            | Action::Link { .. }
            | Action::Clone { .. }
            | Action::Rewind { .. }
            | Action::Start { .. }
            | Action::StartFollowing { .. } => while_working(24 * 3600),
            Action::ReadFinalPosition | Action::SetAside | Action::Discard => while_working(3600),
            Action::Join { .. } | Action::Prepare | Action::Promote { resume: true, .. } => while_working(300),
            Action::Promote { .. } | Action::Rebuild => while_working(60),
            Action::Stop => while_working(20),
            Action::Demote => Self { total: Duration::from_secs(3600), ..Self::COMMAND },
            Action::Follow { .. } | Action::SetQuorum { .. } => Self::COMMAND,
            Action::Kill | Action::Save(_) => Self::fixed(Duration::from_secs(60)),
            Action::Suspend => Self::fixed(Duration::from_millis(400)),
            Action::Exit
            | Action::CheckUpstream { .. }
            | Action::AddMember { .. }
            | Action::PromoteMember { .. }
            | Action::RemoveMember { .. }
            | Action::MoveLeader { .. } => Self::fixed(Duration::from_secs(5)),
        }
    }

    fn unless_kept_by<D: Driver>(self) -> Self {
        if D::KEEPS_TIME { Self::fixed(Duration::MAX) } else { self }
    }
}

struct Supervisor<D> {
    driver: D,
    shared: Arc<Shared>,
    worker: Worker,
    /// Whether the engine runs, as far as the agent's state knows.
    running: bool,
    /// The accounts that this run of the engine has taken in, and whether it led at the time.
    accounts: Option<(Accounts, bool)>,
    /// Whether the last attempt to apply them failed.
    accounts_failed: bool,
    /// The state of TLS, users and databases in this run of the engine.
    access: AccessReport,
    /// Watches the engine while it does not answer.
    silent: Option<Meter>,
    /// How many OOM kills have already been reported.
    memory_kills: u64,
    /// When a clone last failed.
    clone_failed: Option<Duration>,
    maintenance: maintenance::Runner,
}

pub async fn run<D: BackUp>(driver: D, shared: Arc<Shared>, worker: Worker) {
    let mut news = shared.subscribe();
    let mut supervisor = Supervisor {
        driver,
        shared: shared.clone(),
        worker,
        running: false,
        accounts: None,
        accounts_failed: false,
        access: AccessReport::default(),
        silent: None,
        memory_kills: memory::kills(),
        clone_failed: None,
        maintenance: maintenance::Runner::default(),
    };
    let (mut observed, mut inputs_due, mut health_check_due) = (None, Duration::ZERO, Duration::ZERO);
    loop {
        supervisor.notice_exit().await;
        match shared.with(|state, now| state.next(now)) {
            Some(Action::Exit) => return tokio::time::sleep(LAST_REPORT).await,
            Some(action) => {
                supervisor.act(action).await;
                observed = None;
                continue;
            }
            None => {}
        }
        let (now, pace, is_calm) = shared.with(|state, now| (now, state.pace(now), state.is_calm(now)));
        if supervisor.running && observed.is_none_or(|at| now >= at + pace) {
            supervisor.observe(now).await;
            // A slow observation must leave time for the loop's other steps.
            observed = Some(if is_calm { shared.now() } else { now });
        } else if now >= inputs_due {
            inputs_due = now + if supervisor.take_inputs().await { INPUTS_INTERVAL } else { INPUTS_RETRY };
        } else if is_calm && now >= health_check_due {
            supervisor.health_check().await;
            health_check_due = shared.now() + HEALTH_CHECK_INTERVAL;
        } else {
            let engine = if supervisor.running { supervisor.driver.context().engine.clone() } else { None };
            tokio::select! {
                () = pause(&mut news, pace.min(TICK)) => {}
                Some(_) = async { Some(engine?.wait().await) } => {}
            }
        }
    }
}

/// Runs `work` until it ends, its time is up, or something more pressing comes up.
async fn unless_interrupted<T>(
    shared: &Shared,
    meter: Meter,
    limit: Limit,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let interrupted = async {
        let mut news = shared.subscribe();
        while !shared.with(|state, now| state.interrupts(now)) {
            pause(&mut news, TICK).await;
        }
    };
    tokio::select! {
        biased;
        result = timeout(limit.total, meter.while_working(limit.idle, work)) => {
            result.map_err(|_| Error::TimedOut(limit.total))??
        }
        () = interrupted => Err(Error::Interrupted),
    }
}

/// Reports how far an action has got, for as long as it is polled.
async fn report_progress<T>(shared: &Shared, action: &Action, volume: Volume, meter: Meter) -> T {
    let (copies, mut first) = (matches!(action, Action::Clone { .. } | Action::Join { .. }), None);
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL / 5).await;
        let before = *first.get_or_insert_with(|| meter.bytes());
        tokio::time::sleep(PROGRESS_INTERVAL * 4 / 5).await;
        let (amount, what) = if copies {
            (volume.size_of("data").await, "copied")
        } else {
            (meter.bytes().saturating_sub(before), "read and written")
        };
        let progress = (amount >= 1 << 20).then(|| format!("{} {what}", bytes(amount)));
        shared.update(|state, now| state.on_progress(progress, now));
    }
}

impl<D: BackUp> Supervisor<D> {
    async fn observe(&mut self, asked: Duration) {
        let (meter, limit) = (self.driver.context().meter(), Limit::fixed(OBSERVE_TIMEOUT).unless_kept_by::<D>());
        let observation = unless_interrupted(&self.shared, meter, limit, self.driver.observe()).await;
        let context = self.driver.context();
        let unanswered = observation.as_ref().err().map(|error| context.inputs.redact(&error.to_string()));
        if observation.is_ok() {
            self.silent = None;
        }
        let busy = observation.is_err() && self.silent.get_or_insert_with(|| context.meter()).is_working();
        self.shared.update(|state, now| {
            state.unanswered = unanswered;
            state.observe(observation.ok(), asked, now);
            if busy {
                state.on_busy(now);
            }
        });
    }

    /// Runs the driver's health check, and any config check that the operator has asked for.
    async fn health_check(&mut self) {
        let (driver_inputs, config_check) =
            self.shared.with(|state, now| (state.driver_inputs(), state.open_config_check(now)));
        self.driver.context().driver_inputs = driver_inputs;
        if let Some(config_check) = config_check {
            let (meter, limit) = (self.driver.context().meter(), Limit::fixed(Duration::from_secs(10)));
            // A check that does not finish says nothing against the settings, and is retried.
            let check = async { Ok(self.driver.check(&config_check.config).await) };
            if let Ok(verdict) = unless_interrupted(&self.shared, meter, limit, check).await {
                let error = verdict.err().map(|error| self.driver.context().inputs.redact(&error.to_string()));
                self.shared.update(|state, now| state.on_verdict(&config_check, error, now));
            }
        }
        let meter = self.driver.context().meter();
        match unless_interrupted(&self.shared, meter, Limit::fixed(HEALTH_CHECK_TIMEOUT), self.driver.health_check())
            .await
        {
            Ok(mut health_check) => {
                // A new leader has yet to apply its accounts, which is no drift.
                let leading = self.shared.with(|state, now| state.answer(now).leading);
                if health_check.accounts_drifted && self.accounts.take().is_some_and(|(_, led)| led == leading) {
                    tracing::warn!("an account was changed in the engine; putting it back");
                }
                self.apply_access(leading, &mut health_check).await;
                health_check.activity = health_check.activity.or(self.maintenance.poll(&mut self.driver, &self.shared));
                self.shared.with(|state, now| state.on_health_check(health_check, now));
            }
            Err(error) => {
                tracing::debug!("the health check failed: {}", self.driver.context().inputs.redact(&error.to_string()))
            }
        }
    }

    /// Applies TLS, users and databases, and adds the progress to `health_check`.
    async fn apply_access(&mut self, leading: bool, health_check: &mut HealthCheck) {
        let (meter, limit) =
            (self.driver.context().meter(), Limit::fixed(Duration::from_secs(5)).unless_kept_by::<D>());
        let progress = unless_interrupted(&self.shared, meter, limit, self.driver.apply_access(leading)).await;
        let inputs = &self.driver.context().inputs;
        self.access.obstacle = progress.as_ref().err().map(|error| inputs.redact(&error.to_string()));
        match progress {
            Ok(Progress::InForce(failures)) => {
                let (revision, failures) =
                    (inputs.access.revision.clone(), failures.iter().map(|it| inputs.redact(it)).collect());
                self.access = AccessReport { led: leading && !revision.is_empty(), revision, failures, obstacle: None };
            }
            Ok(Progress::NeedsRestart) => health_check.status.restart_for.push("tls".into()),
            Ok(Progress::Underway) | Err(_) => {}
        }
        // Once the revision is in force, a transient error while looking for drift is not worth reporting.
        self.access.obstacle.take_if(|_| self.access.revision == inputs.access.revision && self.access.led == leading);
        *health_check.status.access = self.access.clone();
    }

    /// Describes a failure for status. An OOM kill or a full disk comes first, since the engine may not know of it.
    fn explain(&mut self, error: &Error) -> String {
        let (kills, context) = (memory::kills(), self.driver.context());
        let message = context.inputs.redact(&error.to_string());
        if kills > std::mem::replace(&mut self.memory_kills, kills) {
            let limit = memory::limit().map_or("the node's".into(), |limit| format!("a limit of {}", bytes(limit)));
            return format!("out of memory, with {limit}; raise resources.limits.memory ({message})");
        }
        match disk_monitor::space(context.volume.root()).filter(|space| space.is_full()) {
            Some(space) => format!("{} ({message})", space.full().message),
            None => message,
        }
    }

    async fn notice_exit(&mut self) {
        let context = self.driver.context();
        let Some(engine) = context.engine.clone().filter(|engine| self.running && !engine.is_running()) else { return };
        let failure = engine.failure();
        // The engine's child processes could go on serving their sessions.
        let ((), failure) = tokio::join!(context.processes.kill_all(), failure);
        let why = self.explain(&failure);
        tracing::warn!("{why}");
        (self.running, self.accounts, self.access, self.silent) = Default::default();
        self.shared.update(|state, now| state.engine_exited(why, now));
    }

    /// After a clone has failed: what to free, if the data that was set aside leaves no room for another copy.
    async fn lack_of_room(&mut self, action: &Action) -> Option<Error> {
        let recent = self.clone_failed.is_some_and(|at| self.shared.now() < at + CRAMPED_CLONE_INTERVAL);
        if !recent || !matches!(action, Action::Clone { .. } | Action::Join { .. }) {
            return None;
        }
        let volume = &self.driver.context().volume;
        let kept = volume.size_of("set-aside").await;
        (disk_monitor::space(volume.root())?.free < kept).then(|| {
            Error::Failed(format!(
                "the disk has no room for a copy beside the {} of diverged data in {}/set-aside; delete that if you do \
                 not need it, or raise storage.size",
                bytes(kept),
                volume.root().display()
            ))
        })
    }

    async fn try_to(&mut self, action: &Action) -> Result<Outcome> {
        if let Some(error) = self.lack_of_room(action).await {
            return Err(error);
        }
        let context = self.driver.context();
        let progress = report_progress(&self.shared, action, context.volume.clone(), context.processes.meter());
        let (meter, limit) = (context.processes.meter(), Limit::of(action).unless_kept_by::<D>());
        let result = tokio::select! {
            result = unless_interrupted(&self.shared, meter, limit, perform(&mut self.driver, &self.worker, action)) => result,
            never = progress => never,
        };
        if matches!(action, Action::Initialize { .. }) {
            self.worker.report(|report| report.progress = None);
        }
        if matches!(action, Action::Clone { .. } | Action::Join { .. }) {
            self.clone_failed = result.is_err().then(|| self.shared.now());
        }
        result
    }

    async fn act(&mut self, action: Action) {
        self.shared.update(|_, _| ());
        let began = self.shared.now();
        if !matches!(action, Action::Save(_) | Action::SetQuorum { .. } | Action::Prepare) {
            self.maintenance.stop().await;
        }
        if !self.running {
            self.take_inputs().await;
        }
        self.driver.context().driver_inputs = self.shared.with(|state, _| state.driver_inputs());
        let result = self.try_to(&action).await.map_err(|error| self.explain(&error));
        let context = self.driver.context();
        let running = context.engine.as_ref().is_some_and(|engine| engine.is_running());
        let result = match result {
            // An exit that the action did not ask for is noticed, and reported, in the next round.
            Ok(outcome) if self.running && !running && !action.may_stop_engine() => {
                return self.shared.update(|state, now| {
                    state.on_completion(
                        Completion { result: Ok(outcome), running: true, has_data: context.volume.has_data() },
                        now,
                    )
                });
            }
            result => result,
        };
        match (&action, &result) {
            (Action::Save(_), Ok(_)) => {}
            (_, Ok(_)) => tracing::info!(took = ?(self.shared.now() - began), "{}: done", action.describe()),
            (_, Err(error)) => tracing::warn!("{} failed: {error}", action.describe()),
        }
        if !running {
            if self.running || result.is_err() {
                context.processes.kill_all().await;
            }
            (self.accounts, self.access, self.silent) = Default::default();
        }
        self.running = running;
        self.shared.update(|state, now| {
            state.on_version(context.version.map(|[major, _]| major));
            state.on_completion(Completion { result, running, has_data: context.volume.has_data() }, now)
        });
    }

    /// Takes in changed settings and passwords. Returns false if the engine refused them.
    async fn take_inputs(&mut self) -> bool {
        let Ok(inputs) = Inputs::read() else { return true };
        let (ready, leading) = self.shared.with(|state, now| (state.is_ready(), state.answer(now).leading));
        let context = self.driver.context();
        let mut result = context.tls.update(&inputs.access, &context.tablet.tls_name());
        if result.is_ok() {
            context.inputs.access = inputs.access.clone();
        }
        if !self.running {
            self.driver.context().inputs = inputs;
        } else if ready && self.silent.is_none() {
            let (driver, shared) = (&mut self.driver, &self.shared);
            let patience = Limit { total: Duration::from_secs(20), ..Limit::COMMAND }.unless_kept_by::<D>();
            driver.context().inputs.accounts = inputs.accounts.clone();
            if inputs.digest != driver.context().inputs.digest {
                let before = std::mem::replace(&mut driver.context().inputs, inputs.clone());
                result =
                    unless_interrupted(shared, driver.context().meter(), patience, driver.reload(&before.settings))
                        .await;
                match &result {
                    // Status must not call the settings applied before it knows which of them await a restart.
                    Ok(()) => {
                        let health_check =
                            unless_interrupted(shared, driver.context().meter(), patience, driver.health_check());
                        if let Ok(mut health_check) = health_check.await {
                            *health_check.status.access = self.access.clone();
                            shared.with(|state, now| state.on_health_check(health_check, now));
                        }
                    }
                    Err(_) => driver.context().inputs = before,
                }
            }
            let wanted = Some((inputs.accounts, leading));
            if self.accounts != wanted {
                let applied =
                    unless_interrupted(shared, driver.context().meter(), patience, driver.apply_accounts(leading))
                        .await;
                self.accounts = if applied.is_ok() { wanted } else { None };
                // One failure may only mean that the engine was slow or had just lost its leader.
                if std::mem::replace(&mut self.accounts_failed, applied.is_err()) {
                    result = result.and(applied);
                }
            }
            driver.context().driver_inputs = shared.with(|state, _| state.driver_inputs());
            result = result.and(
                unless_interrupted(shared, driver.context().meter(), patience, driver.apply_acknowledging()).await,
            );
        } else {
            return true;
        }
        let inputs = &self.driver.context().inputs;
        let rejected = result.err().map(|error| inputs.redact(&error.to_string()));
        let accepted = rejected.is_none();
        self.shared.with(|state, _| (state.settings, state.rejected) = (inputs.digest.clone(), rejected));
        accepted
    }
}

async fn perform<D: BackUp>(driver: &mut D, worker: &Worker, action: &Action) -> Result<Outcome> {
    let outcome = dispatch(driver, worker, action).await?;
    let starts =
        matches!(action, Action::Initialize { .. } | Action::Join { .. } | Action::Rebuild | Action::Start { .. });
    if starts && driver.coordination() == Coordination::Consensus {
        let context = driver.context();
        context.volume.note(HOST, context.tablet.host(&context.tablet.name)).await?;
    }
    Ok(outcome)
}

async fn dispatch<D: BackUp>(driver: &mut D, worker: &Worker, action: &Action) -> Result<Outcome> {
    let context = driver.context();
    match action {
        Action::Save(disk) => context.volume.save(disk).await?,
        Action::SetAside => context.volume.set_aside().await?,
        Action::Discard => context.volume.discard().await?,
        Action::Kill | Action::Exit => context.processes.kill_all().await,
        Action::Initialize { origin, source } => restore::initialize(driver, worker, origin.as_deref(), source).await?,
        Action::Stop => driver.stop().await?,
        Action::Start { led } => return driver.start(*led).await,
        _ => return driver.coordinate(action).await,
    }
    Ok(Outcome::Done)
}
