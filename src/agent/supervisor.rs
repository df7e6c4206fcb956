//! The loop that owns the engine: observe it, ask the mind, act.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{
    Error, Result, Shared,
    engine::Driver,
    inputs::{Accounts, Inputs},
    pause,
};
use crate::plan::tablet::{Action, Outcome};

const OBSERVE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often the lease is checked, whatever else is going on.
const TICK: Duration = Duration::from_millis(50);
const INPUTS_PACE: Duration = Duration::from_millis(500);
const INPUTS_RETRY: Duration = Duration::from_secs(3);
/// Leaves the last report time to go out.
const LAST_WORDS: Duration = Duration::from_millis(50);

/// Copying and recovery take as long as the data is large; all else has to be quick.
fn deadline(action: &Action) -> Duration {
    Duration::from_secs(match action {
        Action::Clone { .. } | Action::Rewind { .. } | Action::Start { .. } | Action::StartFollowing { .. } => {
            24 * 3600
        }
        Action::Initialize
        | Action::Measure
        | Action::SetAside
        | Action::Discard
        | Action::Promote { resume: true, .. } => 3600,
        Action::Join { .. } | Action::Prepare => 300,
        Action::Promote { .. } | Action::Kill | Action::Save(_) => 60,
        Action::Stop => 20,
        Action::Suspend => return Duration::from_millis(400),
        _ => 5,
    })
}

fn limit<D: Driver>(usual: Duration) -> Duration {
    if D::KEEPS_TIME { Duration::MAX } else { usual }
}

struct Supervisor<D> {
    driver: D,
    shared: Arc<Shared>,
    /// Whether the mind has been told that the engine runs.
    running: bool,
    /// The accounts that this run of the engine has taken in, and whether it led at the time.
    accounts: Option<(Accounts, bool)>,
}

pub async fn run<D: Driver>(driver: D, shared: Arc<Shared>) {
    let mut news = shared.changed.subscribe();
    let mut supervisor = Supervisor { driver, shared: shared.clone(), running: false, accounts: None };
    let (mut observed, mut inputs_due) = (None, Duration::ZERO);
    loop {
        supervisor.notice_exit().await;
        match shared.ask(|mind, now| mind.next(now)) {
            Some(Action::Exit) => return tokio::time::sleep(LAST_WORDS).await,
            Some(action) => {
                supervisor.act(action).await;
                observed = None;
                continue;
            }
            None => {}
        }
        let (now, pace) = shared.ask(|mind, now| (now, mind.pace(now)));
        if supervisor.running && observed.is_none_or(|at| now >= at + pace) {
            observed = Some(now);
            let observation =
                unless_interrupted(&shared, limit::<D>(OBSERVE_TIMEOUT), supervisor.driver.observe()).await;
            let unanswered =
                observation.as_ref().err().map(|error| supervisor.driver.context().inputs.redact(&error.0));
            shared.tell(|mind, later| {
                mind.unanswered = unanswered;
                mind.observe(observation.ok(), now, later);
            });
        } else if now >= inputs_due {
            inputs_due = now + if supervisor.take_inputs().await { INPUTS_PACE } else { INPUTS_RETRY };
        } else {
            let engine = supervisor.driver.context().engine.clone().filter(|_| supervisor.running);
            tokio::select! {
                () = pause(&mut news, pace.min(TICK)) => {}
                Some(_) = async { Some(engine?.wait().await) } => {}
            }
        }
    }
}

/// Runs `work` until it ends, its time is up, or the mind has something more pressing.
async fn unless_interrupted<T>(shared: &Shared, limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let interrupted = async {
        let mut news = shared.changed.subscribe();
        while !shared.ask(|mind, now| mind.interrupts(now)) {
            pause(&mut news, TICK).await;
        }
    };
    tokio::select! {
        biased;
        result = timeout(limit, work) => result.unwrap_or_else(|_| Err(Error(format!("no result within {limit:?}")))),
        () = interrupted => Err(Error("interrupted".into())),
    }
}

impl<D: Driver> Supervisor<D> {
    async fn notice_exit(&mut self) {
        let context = self.driver.context();
        let Some(engine) = context.engine.clone().filter(|engine| self.running && !engine.is_running()) else { return };
        // Its children could go on serving their sessions.
        context.processes.kill_all().await;
        let why = context.inputs.redact(&engine.failure().await.0);
        tracing::warn!("{why}");
        (self.running, self.accounts) = (false, None);
        self.shared.tell(|mind, now| mind.engine_exited(why, now));
    }

    async fn act(&mut self, action: Action) {
        self.shared.tell(|_, _| ());
        let began = self.shared.now();
        if !self.running {
            self.take_inputs().await;
        }
        self.driver.context().acknowledges = self.shared.ask(|mind, _| mind.acknowledges());
        let result =
            unless_interrupted(&self.shared, limit::<D>(deadline(&action)), perform(&mut self.driver, &action)).await;
        let context = self.driver.context();
        let running = context.engine.as_ref().is_some_and(|engine| engine.is_running());
        let result = match result {
            // An exit that the action did not ask for is noticed, and reported, in the next round.
            Ok(outcome) if self.running && !running && !action.may_stop_engine() => {
                return self.shared.tell(|mind, now| mind.done(Ok(outcome), true, context.volume.has_data(), now));
            }
            result => result.map_err(|error| context.inputs.redact(&error.0)),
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
            self.accounts = None;
        }
        self.running = running;
        self.shared.tell(|mind, now| mind.done(result, running, context.volume.has_data(), now));
    }

    /// Takes in changed settings and passwords. Returns false if the engine refused them.
    async fn take_inputs(&mut self) -> bool {
        let Ok(inputs) = Inputs::read() else { return true };
        let (ready, leading) = self.shared.ask(|mind, now| (mind.is_ready(), mind.answer(now).leading));
        let mut result = Ok(());
        if !self.running {
            self.driver.context().inputs = inputs;
        } else if ready {
            let (driver, shared, patience) = (&mut self.driver, &self.shared, limit::<D>(Duration::from_secs(5)));
            driver.context().inputs.accounts = inputs.accounts.clone();
            if inputs.digest != driver.context().inputs.digest {
                let before = std::mem::replace(&mut driver.context().inputs, inputs.clone());
                result = unless_interrupted(shared, patience, driver.reload(&before.settings)).await;
                if result.is_err() {
                    driver.context().inputs = before;
                }
            }
            let wanted = Some((inputs.accounts, leading));
            if self.accounts != wanted {
                let applied = unless_interrupted(shared, patience, driver.apply_accounts(leading)).await;
                self.accounts = wanted.filter(|_| applied.is_ok());
                result = result.and(applied);
            }
            driver.context().acknowledges = shared.ask(|mind, _| mind.acknowledges());
            result = result.and(unless_interrupted(shared, patience, driver.apply_acknowledging()).await);
        } else {
            return true;
        }
        let inputs = &self.driver.context().inputs;
        let rejected = result.err().map(|error| inputs.redact(&error.0));
        let accepted = rejected.is_none();
        self.shared.ask(|mind, _| (mind.settings, mind.rejected) = (inputs.digest.clone(), rejected));
        accepted
    }
}

async fn perform<D: Driver>(driver: &mut D, action: &Action) -> Result<Outcome> {
    let context = driver.context();
    match action {
        Action::Save(disk) => context.volume.save(disk).await,
        Action::SetAside => context.volume.set_aside().await,
        Action::Discard => context.volume.discard().await,
        Action::Kill | Action::Exit => {
            context.processes.kill_all().await;
            Ok(())
        }
        Action::Initialize => driver.initialize().await,
        Action::Start { led } => return driver.start(*led).await,
        Action::StartFollowing { address, term } => driver.start_following(address, *term).await,
        Action::Stop => driver.stop().await,
        Action::Clone { address, term, .. } => driver.clone_from(address, *term).await,
        Action::Rewind { address, term, .. } => driver.rewind(address, *term).await,
        Action::Follow { address, term } => driver.follow(address, *term).await,
        Action::CheckUpstream { address } => {
            return Ok(if driver.can_catch_up(address).await? { Outcome::Done } else { Outcome::Stranded });
        }
        Action::Measure => return driver.measure().await.map(Outcome::EndOfLog),
        Action::Promote { term, quorum, resume } => driver.promote(*term, quorum, *resume).await,
        Action::SetQuorum { term, quorum } => driver.set_quorum(*term, quorum).await,
        Action::Prepare => driver.prepare().await,
        Action::Demote => driver.demote().await,
        Action::Suspend => driver.suspend().await,
        Action::Join { members, .. } => driver.join(members).await,
        Action::AddMember { tablet } => driver.add_member(tablet).await,
        Action::PromoteMember { id } => driver.promote_member(id).await,
        Action::RemoveMember { id } => driver.remove_member(id).await,
        Action::MoveLeader { id } => driver.move_leader(id).await,
    }
    .map(|()| Outcome::Done)
}
