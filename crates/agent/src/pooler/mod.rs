//! Process 1 of a pooler's pod. It supervises PgBouncer and carries out what [`PoolerState`] decides.

mod bouncer;
pub mod calls;
mod config;
mod console;
mod links;
mod metrics;
mod sharing;
pub mod state;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use protocol::pod_layout::CREDENTIALS_DIRECTORY;
use protocol::pooler::{POOLER_CONFIG_KEY, PoolerConfig, PoolerReport, Verifiers};
use runtime::client::Client;
use tokio::time::timeout;

use self::bouncer::Bouncer;
use self::calls::Caller;
use self::sharing::Share;
use self::state::{Action, PoolerState};
use crate::process::Processes;
use crate::tls::Tls;
use crate::{API_TIMEOUT, During, Error, Options, Result, Shared, on_shutdown, pause};

const TICK: Duration = Duration::from_millis(100);
/// Every client waits while transactions are counted, so the last one's end has to be seen soon.
const COUNT_INTERVAL: Duration = Duration::from_millis(2);
/// While pools are too large to all fill at once, new load must be noticed before it exhausts the server's connections.
const SHARING_INTERVAL: Duration = Duration::from_millis(20);
const POOLER_CONFIG_INTERVAL: Duration = Duration::from_millis(500);
/// A PgBouncer that takes longer to obey is hung, and is replaced.
const TIMEOUT: Duration = Duration::from_secs(10);

/// What the agent's tasks share.
struct SharedState {
    caller: Caller,
    report: PoolerReport,
    /// Whether the record in `caller` is the API server's, and not one that an earlier container left.
    has_fresh_record: bool,
    /// The password verifiers that the leader last sent.
    verifiers: Verifiers,
}

struct Supervisor {
    shared: Arc<Shared<SharedState>>,
    bouncer: Bouncer,
    /// The revision that was last put in force or rejected.
    tried: Option<String>,
    /// The name in the tablets' certificate.
    tablets_name: String,
    /// The pool sizing that PgBouncer was last given. `None` if a later command may have undone it.
    share: Option<Share>,
}

pub async fn run(pod: Options) -> Result {
    let mut state = PoolerState::new(&pod.name, Duration::from_secs(pod.grace_period.into()));
    if let Some(record) = links::saved_record() {
        state.on_record(record, true);
    }
    let supervisor = Supervisor::new(&pod, state, Processes::start()?);
    let shared = supervisor.shared.clone();
    on_shutdown(&shared, |shared, now| shared.caller.state.terminate(now))?;
    let client = Client::infer(API_TIMEOUT).await.during("connecting to the API server")?;
    links::spawn(&shared, client, &pod).await?;
    supervisor.run().await;
    Ok(())
}

fn read_pooler_config() -> Result<PoolerConfig> {
    let text = fs::read_to_string(Path::new(CREDENTIALS_DIRECTORY).join(POOLER_CONFIG_KEY))
        .during("reading its configuration")?;
    // The error could quote a password.
    serde_json::from_str(&text).map_err(|_| Error::Failed(format!("{POOLER_CONFIG_KEY} is damaged")))
}

async fn patiently<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(TIMEOUT, work).await.during("waiting for PgBouncer")?
}

impl Supervisor {
    fn new(pod: &Options, state: PoolerState, processes: Processes) -> Self {
        let report = PoolerReport { pod_uid: pod.pod_uid.clone(), ..Default::default() };
        let shared =
            SharedState { caller: Caller::new(state), report, has_fresh_record: false, verifiers: Verifiers::new() };
        let bouncer = Bouncer::new(processes, &pod.name);
        Self { shared: Shared::new(shared), bouncer, tried: None, tablets_name: pod.tls_name(), share: None }
    }

    async fn run(mut self) {
        let (mut news, mut pooler_config_due) = (self.shared.subscribe(), Duration::ZERO);
        loop {
            let (action, wants_count, now) =
                self.shared.with(|it, now| (it.caller.state.next(now), it.caller.state.wants_count(now), now));
            let result = match action {
                Some(Action::Exit) => return,
                Some(action) => self.act(action).await,
                None if wants_count => self.count().await,
                None if now >= pooler_config_due && self.shared.with(|it, _| it.caller.state.is_running()) => {
                    pooler_config_due = now + POOLER_CONFIG_INTERVAL;
                    patiently(self.keep_up()).await
                }
                None => match patiently(self.share_connections()).await {
                    Ok(pace) => tokio::select! {
                        () = pause(&mut news, pace) => Ok(()),
                        failure = self.bouncer.ended() => Err(failure),
                    },
                    Err(error) => Err(error),
                },
            };
            if let Err(error) = result {
                self.fail(error).await;
            }
        }
    }

    async fn act(&mut self, action: Action) -> Result {
        let began = self.shared.now();
        self.share = None;
        patiently(self.perform(&action)).await?;
        tracing::info!(took = ?(self.shared.now() - began), "{}", describe(&action));
        self.shared.update(|it, now| {
            it.report.problem = None;
            it.caller.state.on_done(action, now);
        });
        Ok(())
    }

    async fn perform(&mut self, action: &Action) -> Result {
        match action {
            Action::Start => {
                self.take_pooler_config().await?;
                self.bouncer.start().await
            }
            Action::Pause => self.bouncer.pause().await,
            Action::Resume(address) => self.bouncer.resume(address).await,
            Action::CutOff(age) => self.bouncer.cut_off(*age).await,
            Action::TurnAway => self.bouncer.turn_away().await,
            Action::Exit => Ok(()),
        }
    }

    async fn count(&mut self) -> Result {
        let busy = patiently(self.bouncer.busy_connections()).await?;
        self.shared.update(|it, _| it.caller.state.on_count(busy));
        tokio::time::sleep(COUNT_INTERVAL).await;
        Ok(())
    }

    /// Returns how soon to look again.
    async fn share_connections(&mut self) -> Result<Duration> {
        let is_serving = self.shared.with(|it, _| it.caller.state.leader().is_some());
        let Some((connections, resting_size)) = self.bouncer.budget().filter(|_| is_serving) else { return Ok(TICK) };
        let share = sharing::share(connections, resting_size, &self.bouncer.pools().await?);
        if self.share.replace(share) != Some(share) {
            self.bouncer.resize(share).await?;
        }
        Ok(if share.pool_size > resting_size { SHARING_INTERVAL } else { TICK })
    }

    /// Takes in a new configuration and logins, and makes sure that PgBouncer still answers.
    async fn keep_up(&mut self) -> Result {
        self.take_pooler_config().await?;
        if self.bouncer.take_verifiers(self.shared.with(|it, _| it.verifiers.clone())).await? {
            self.share = None;
        }
        self.bouncer.ping().await
    }

    /// If PgBouncer rejects the new settings, the rest is applied with the old ones, so that a password still changes.
    async fn take_pooler_config(&mut self) -> Result {
        let pooler_config = read_pooler_config()?;
        if self.tried.as_ref() == Some(&pooler_config.revision) {
            return Ok(());
        }
        self.share = None;
        self.take_credentials(&pooler_config)?;
        let (revision, rejected) = (pooler_config.revision.clone(), self.bouncer.objection_to(&pooler_config).await?);
        match (&rejected, self.bouncer.settings().or_else(|| pooler_config.fallback.clone())) {
            (None, _) => self.bouncer.take(pooler_config).await?,
            (Some(_), Some(config)) => self.bouncer.take(PoolerConfig { config, ..pooler_config }).await?,
            (Some(_), None) => {}
        }
        self.tried = Some(revision.clone());
        self.shared.update(|it, _| {
            if rejected.is_none() {
                it.report.revision = revision;
            }
            it.report.rejected = rejected;
            it.report.forwards_cancels = Some(self.bouncer.forwards_cancels());
        });
        Ok(())
    }

    /// Tablets that know the token also accept TLS. The agent uses it to verify their name, which PgBouncer cannot.
    fn take_credentials(&self, pooler_config: &PoolerConfig) -> Result {
        let certificates = pooler_config
            .certificates
            .as_ref()
            .filter(|_| pooler_config.token.is_some() && pooler_config.stage.dials_tls());
        let tls = certificates.map(|it| Tls::anonymous(pooler_config.stage, &self.tablets_name, it)).transpose()?;
        self.shared.update(|it, _| {
            (it.caller.tls, it.caller.token) = (tls.map(Arc::new), pooler_config.token.clone());
            it.report.has_token = it.caller.token.is_some();
        });
        Ok(())
    }

    /// Kills PgBouncer: after an error its state is unknown, and it must not stay paused.
    async fn fail(&mut self, error: Error) {
        self.bouncer.kill().await;
        self.shared.update(|it, now| {
            if it.report.problem.as_ref() != Some(&error.to_string()) {
                tracing::warn!("{error}");
            }
            it.report.problem = Some(error.to_string());
            it.caller.state.on_exit(now);
        });
    }
}

fn describe(action: &Action) -> String {
    match action {
        Action::Start => "started PgBouncer".into(),
        Action::Pause => "paused".into(),
        Action::Resume(address) => format!("resumed, with the leader at {address}"),
        Action::CutOff(_) => "cut off the queries that an earlier leader never answered".into(),
        Action::TurnAway => "sending waiting clients away".into(),
        Action::Exit => "exiting".into(),
    }
}
