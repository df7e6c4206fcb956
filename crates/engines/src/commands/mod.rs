//! Any engine, through the commands of its Engine. A role counts only once the probe has shown it.

mod backup;
mod environment;
mod probe;
mod trim;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use agent::backup::peers;
use agent::driver::access::Progress;
use agent::driver::join::{self, Join};
use agent::driver::replicate::{self, Replicate};
use agent::driver::work::{Percent, Work};
use agent::driver::{Context, Driver};
use agent::inputs::Accounts;
use agent::process::Signal;
use agent::tablet::{Action, EngineMember, HealthCheck, Observation, Outcome};
use agent::{During, Error, Result};
use api::engine::{Coordination, EngineSpec, Verb};
use api::pod_settings::Settings;
use protocol::access::{Access, TlsStage};
use protocol::pod_layout::RUN_DIRECTORY;
use protocol::{MaintenanceTask, Quorum};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use self::environment::Extra;
use self::probe::Probe;

/// Every probe starts a process, so this driver polls more slowly than the others.
const POLL: Duration = Duration::from_millis(100);
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
/// How often a starting engine's probe may hang before that is the probe's fault.
const HANGS: u32 = 5;
/// On the volume: the application's username as `accounts` last set it.
const USERNAME: &str = "username";
const CHECK_TIMEOUT: Duration = Duration::from_secs(8);

/// What the engine was last told to be.
#[derive(Clone)]
enum AssignedRole {
    Idle,
    Following { address: String, term: u64, acknowledges: bool },
    Leading { term: u64, quorum: Quorum },
}

/// Why a command gave no result.
enum Miss {
    /// It exited with an error, as a probe will while the engine starts.
    Failed(Error),
    Hung(Error),
    /// It cannot be run, or what it prints is of no use.
    Broken(Error),
}

impl From<Miss> for Error {
    fn from((Miss::Failed(error) | Miss::Hung(error) | Miss::Broken(error)): Miss) -> Self {
        error
    }
}

pub struct Commands {
    context: Context,
    engine: EngineSpec,
    role: AssignedRole,
    /// The accounts that the running engine has, and whether it led when it took them.
    accounts: Option<(Accounts, bool)>,
    /// The TLS configuration that the running engine has.
    access: Arc<Access>,
    /// What the last probe had to say beyond the role.
    health_check: HealthCheck,
}

impl Commands {
    fn is_consensus(&self) -> bool {
        self.engine.coordination == Coordination::Consensus
    }

    fn has(&self, verb: Verb) -> bool {
        self.engine.commands.get(verb).is_some()
    }

    /// Whether a command's timeout counts only idle time. A `timeout` that the Engine sets is strict. So is that of a
    /// change of role: clients wait for it, and their reads would look like progress.
    fn follows_progress(&self, verb: Verb) -> bool {
        matches!(verb, Verb::Start | Verb::Initialize | Verb::Clone)
            && self.engine.commands.get(verb).is_some_and(|command| command.timeout.is_none())
    }

    /// Runs a command, if the Engine has it.
    async fn execute(&self, verb: Verb, extra: Extra<'_>) -> std::result::Result<Vec<u8>, Miss> {
        let Some(declared) = self.engine.commands.get(verb) else { return Ok(Vec::new()) };
        let mut command = environment::command(&self.context, &self.engine, declared, extra);
        let (patience, name) = (self.engine.commands.timeout(verb), verb.to_string());
        let run = self.context.processes.run_guarded(&mut command, verb == Verb::Probe);
        let ran = if self.follows_progress(verb) {
            self.context.processes.meter().while_working(patience.0, run).await.ok()
        } else {
            timeout(patience.0, run).await.ok()
        };
        match ran {
            Some(ran) => ran.during(&name).map_err(Miss::Broken)?.during(&name).map_err(Miss::Failed),
            None => {
                Err(Miss::Hung(Error::Failed(format!("{name}: it ran past its timeout of {patience} and was stopped"))))
            }
        }
    }

    async fn run(&self, verb: Verb, extra: Extra<'_>) -> Result {
        Ok(self.execute(verb, extra).await.map(drop)?)
    }

    async fn probe(&self) -> std::result::Result<Probe, Miss> {
        if !self.has(Verb::Probe) {
            // An Engine without a probe has one tablet, so there is no role to mistake.
            let connect = TcpStream::connect((self.context.tablet.address.as_str(), self.engine.port()));
            let open =
                timeout(self.engine.commands.timeout(Verb::Probe).0, connect).await.is_ok_and(|tried| tried.is_ok());
            let closed = || Miss::Failed(Error::Failed(format!("port {} is closed", self.engine.port())));
            return open.then(|| Probe::writable(matches!(self.role, AssignedRole::Leading { .. }))).ok_or_else(closed);
        }
        let output = self.execute(Verb::Probe, &[]).await?;
        Probe::parse(&output, self.is_consensus()).during(&Verb::Probe.to_string()).map_err(Miss::Broken)
    }

    /// Runs a command that changes the role, and checks that it did.
    async fn change_role(&mut self, verb: Verb, extra: Extra<'_>, role: AssignedRole) -> Result<Probe> {
        self.run(verb, extra).await?;
        let wanted = matches!(role, AssignedRole::Leading { .. });
        self.role = role;
        let probe = self.probe().await?;
        // Without `promote` there is one tablet, which is writable from its start.
        if probe.writable != wanted && (wanted || self.has(Verb::Promote)) {
            return Err(Error::Failed(format!(
                "after {verb}, {} says that writable is {}",
                Verb::Probe,
                probe.writable
            )));
        }
        Ok(probe)
    }

    /// Starts the engine, and waits for a probe that passes `test`.
    async fn launch(&mut self, extra: Extra<'_>, test: fn(&Probe) -> bool) -> Result<Probe> {
        self.spawn(extra)?;
        let (patience, mut began, mut hangs) = (self.engine.commands.timeout(Verb::Start), Instant::now(), 0);
        let mut meter = self.context.meter();
        loop {
            // Recovery takes as long as there is to recover.
            if self.follows_progress(Verb::Start) && meter.is_working() {
                (began, hangs) = (Instant::now(), 0);
            }
            let why: Error = match self.probe().await {
                Ok(probe) if test(&probe) => return Ok(probe),
                Ok(_) => Error::Failed("it does not lead".into()),
                Err(miss @ Miss::Failed(_)) => miss.into(),
                Err(miss @ Miss::Hung(_)) if hangs + 1 < HANGS => {
                    hangs += 1;
                    miss.into()
                }
                Err(miss) => return Err(miss.into()),
            };
            if began.elapsed() >= patience.0 {
                return Err(Error::Failed(format!("{}: not up within {patience}: {why}", Verb::Start)));
            }
            sleep(POLL).await;
            self.context.while_alive().await.during(&Verb::Start.to_string())?;
        }
    }

    fn spawn(&mut self, extra: Extra<'_>) -> Result {
        environment::write_files(&self.context, &self.engine)?;
        (self.role, self.accounts, self.access) = (AssignedRole::Idle, None, self.context.inputs.access.clone());
        let mut command = environment::command(&self.context, &self.engine, &self.engine.commands.start, extra);
        self.context.spawn(&mut command).during(&Verb::Start.to_string())
    }

    fn membership(&self, bootstrapping: bool, tablets: &[&str]) -> [(&'static str, String); 2] {
        let members = tablets.iter().map(|tablet| format!("{tablet}={}", self.context.tablet.host(tablet)));
        [("FOUNDING", bootstrapping.to_string()), ("MEMBERS", members.collect::<Vec<_>>().join(" "))]
    }

    /// Runs `initialize` or `clone` on the empty data directory.
    async fn fill(&mut self, verb: Verb, extra: Extra<'_>) -> Result {
        self.context.volume.prepare()?;
        environment::write_files(&self.context, &self.engine)?;
        self.run(verb, extra).await?;
        // A temporary server that the command started must not outlive it.
        self.context.processes.kill_all().await;
        Ok(())
    }

    /// Makes the existing data the shard's first. A consensus engine is started on it as the only member.
    async fn found(&mut self) -> Result {
        if self.is_consensus() {
            self.launch(&self.membership(true, &[&self.context.tablet.name]), |probe| probe.writable).await?;
            self.set_accounts(true).await?;
        }
        self.mark_data()
    }

    /// An empty directory would be taken for lost data.
    fn mark_data(&self) -> Result {
        if self.context.volume.has_data() {
            return Ok(());
        }
        std::fs::write(self.context.volume.data().join(".shardwright"), "").during("marking the data")
    }

    async fn set_accounts(&mut self, leading: bool) -> Result {
        let username = self.context.inputs.accounts.app.username.clone();
        let former = self.context.volume.read(USERNAME)?.filter(|former| *former != username).unwrap_or_default();
        self.run(Verb::Accounts, &[("LEADING", leading.to_string()), ("FORMER_USERNAME", former)]).await?;
        self.context.volume.note(USERNAME, username).await?;
        self.accounts = Some((self.context.inputs.accounts.clone(), leading));
        Ok(())
    }

    /// Tells the engine its role again, after a change of the credentials or settings that the role uses.
    async fn repeat_role(&mut self) -> Result {
        match self.role.clone() {
            AssignedRole::Idle => Ok(()),
            AssignedRole::Following { address, term, .. } => self.follow(&address, term).await,
            AssignedRole::Leading { term, quorum } => self.set_quorum(term, &quorum).await,
        }
    }
}

impl Driver for Commands {
    const KEEPS_TIME: bool = true;

    fn new(context: Context) -> Self {
        // An edit of the Engine comes with a new pod.
        let engine = *context.inputs.settings.definition.clone().unwrap_or_default();
        Self {
            context,
            engine,
            role: AssignedRole::Idle,
            accounts: None,
            access: Arc::default(),
            health_check: HealthCheck::default(),
        }
    }

    fn context(&mut self) -> &mut Context {
        &mut self.context
    }

    fn coordination(&self) -> Coordination {
        self.engine.coordination
    }

    fn is_durable(&self) -> bool {
        true
    }

    async fn initialize(&mut self) -> Result {
        self.fill(Verb::Initialize, &[]).await?;
        self.found().await
    }

    async fn start(&mut self, _: bool) -> Result<Outcome> {
        if self.is_consensus() {
            // A consensus engine may answer no probe until it has seen a quorum.
            return self.spawn(&self.membership(false, &[&self.context.tablet.name])).map(|()| Outcome::Done);
        }
        if self.launch(&[], |_| true).await?.writable && self.has(Verb::Promote) {
            return Err(Error::Failed(format!("{} left the engine writable; only {} may", Verb::Start, Verb::Promote)));
        }
        self.set_accounts(false).await.map(|()| Outcome::Done)
    }

    async fn stop(&mut self) -> Result {
        // A shutdown may acknowledge commits that still wait for followers.
        if matches!(&self.role, AssignedRole::Leading { quorum, .. } if quorum.sync && quorum.acks > 0) {
            self.demote().await?;
        }
        self.context
            .meter()
            .while_working(STOP_TIMEOUT, self.context.signal_and_wait(Signal::TERM))
            .await
            .during("waiting for it to exit")
    }

    async fn observe(&mut self) -> Result<Observation> {
        let probe = self.probe().await?;
        self.health_check = probe.health_check();
        Ok(probe.into())
    }

    async fn check(&mut self, config: &BTreeMap<String, String>) -> Result {
        let directory = Path::new(RUN_DIRECTORY).join("check");
        environment::write_files_to(&directory, &self.context, &self.engine, config)?;
        let Some(declared) = &self.engine.commands.check else { return Ok(()) };
        let mut command = environment::command(&self.context, &self.engine, declared, &[]);
        let patience = declared.timeout.map_or(CHECK_TIMEOUT, |timeout| timeout.0.min(CHECK_TIMEOUT));
        let ran = timeout(patience, self.context.processes.run_guarded(command.current_dir(directory), false)).await;
        ran.during("commands.check")?.flatten().during("commands.check").map(drop)
    }

    async fn health_check(&mut self) -> Result<HealthCheck> {
        if self.health_check.accounts_drifted {
            self.accounts = None;
        }
        Ok(self.health_check.clone())
    }

    async fn reload(&mut self, before: &Settings) -> Result {
        environment::write_files(&self.context, &self.engine)?;
        let result = self.run(Verb::Reload, &[]).await;
        if result.is_err() {
            self.context.inputs.settings = before.clone();
            environment::write_files(&self.context, &self.engine)?;
        }
        result
    }

    async fn apply_accounts(&mut self, leading: bool) -> Result {
        let accounts = self.context.inputs.accounts.clone();
        if self.accounts == Some((accounts.clone(), leading)) {
            return Ok(());
        }
        // Replication logs in as the superuser.
        if self.accounts.as_ref().is_some_and(|(before, _)| before.admin != accounts.admin) {
            self.repeat_role().await?;
        }
        environment::write_files(&self.context, &self.engine)?;
        self.set_accounts(leading).await
    }

    async fn apply_access(&mut self, _: bool) -> Result<Progress> {
        let (running, wanted) = (self.access.clone(), self.context.inputs.access.clone());
        if (running.stage, &running.certificates) != (wanted.stage, &wanted.certificates) {
            // Only a restart is sure to change what it listens on, and to end plain sessions.
            let listening = |stage: TlsStage| (stage.accepts_tls(), stage.accepts_plain_clients());
            if listening(running.stage) != listening(wanted.stage) || !self.has(Verb::Reload) {
                return Ok(Progress::NeedsRestart);
            }
            environment::write_files(&self.context, &self.engine)?;
            self.run(Verb::Reload, &[]).await?;
            if running.stage.dials_tls() != wanted.stage.dials_tls()
                && matches!(self.role, AssignedRole::Following { .. })
            {
                self.repeat_role().await?;
            }
        }
        self.access = wanted;
        Ok(Progress::InForce(Vec::new()))
    }

    async fn apply_acknowledging(&mut self) -> Result {
        match self.role {
            AssignedRole::Following { acknowledges, .. } if acknowledges != self.context.driver_inputs.acknowledges => {
                self.repeat_role().await
            }
            _ => Ok(()),
        }
    }

    fn work_on(&mut self, maintenance: MaintenanceTask, _: Percent) -> Work {
        self.trim(maintenance)
    }

    async fn coordinate(&mut self, action: &Action) -> Result<Outcome> {
        match self.coordination() {
            Coordination::Replication => replicate::perform(self, action).await,
            Coordination::Consensus => join::perform(self, action).await,
        }
    }
}

impl Replicate for Commands {
    async fn clone_from(&mut self, address: &str, term: u64) -> Result {
        if self.engine.commands.clones_by_backup() {
            let data = peers::fetch(address, &self.context.inputs.accounts, &self.context.tls).await?;
            self.fill_from(data).await.map_err(|failure| Error::Failed(failure.message))?;
        } else {
            self.fill(Verb::Clone, &[("LEADER_IP", address.into()), ("TERM", term.to_string())]).await?;
        }
        self.mark_data()
    }

    async fn rewind(&mut self, _: &str, _: u64) -> Result {
        Err(Error::Failed("an Engine has no rewind, so the data is set aside and cloned afresh".into()))
    }

    async fn follow(&mut self, address: &str, term: u64) -> Result {
        let acknowledges = self.context.driver_inputs.acknowledges;
        let extra =
            [("LEADER_IP", address.into()), ("TERM", term.to_string()), ("ACKNOWLEDGES", acknowledges.to_string())];
        self.change_role(Verb::Follow, &extra, AssignedRole::Following { address: address.into(), term, acknowledges })
            .await
            .map(drop)
    }

    async fn can_catch_up(&mut self, _: &str) -> Result<bool> {
        Ok(!self.probe().await?.stranded)
    }

    async fn read_final_position(&mut self) -> Result<Option<u64>> {
        if !self.has(Verb::StopFollowing) && matches!(self.role, AssignedRole::Following { .. }) {
            // A restart stops following, since the engine always starts without a leader.
            self.stop().await?;
            self.start(false).await?;
        }
        let seen = Observation::from(self.change_role(Verb::StopFollowing, &[], AssignedRole::Idle).await?);
        if seen.streaming {
            return Err(Error::Failed(format!("after {}, {} says that it streams", Verb::StopFollowing, Verb::Probe)));
        }
        Ok(Some(seen.flushed))
    }

    async fn promote(&mut self, term: u64, quorum: &Quorum, _: bool) -> Result {
        if self.context.engine.as_ref().is_none_or(|engine| !engine.is_running()) {
            self.start(true).await?;
        }
        self.set_quorum(term, quorum).await
    }

    async fn set_quorum(&mut self, term: u64, quorum: &Quorum) -> Result {
        let (members, acks) = if quorum.sync { (quorum.members.join(" "), quorum.acks) } else { Default::default() };
        let extra = [("TERM", term.to_string()), ("SYNC_SET", members), ("ACKNOWLEDGEMENTS", acks.to_string())];
        self.change_role(Verb::Promote, &extra, AssignedRole::Leading { term, quorum: quorum.clone() }).await.map(drop)
    }

    async fn demote(&mut self) -> Result {
        if !self.has(Verb::Demote) {
            return self.suspend().await;
        }
        self.change_role(Verb::Demote, &[], AssignedRole::Idle).await.map(drop)
    }

    /// A lease that has run out leaves no time for a command.
    async fn suspend(&mut self) -> Result {
        self.role = AssignedRole::Idle;
        self.context.processes.kill_all().await;
        Ok(())
    }
}

impl Join for Commands {
    async fn rebuild_alone(&mut self) -> Result {
        let alone = self.membership(false, &[&self.context.tablet.name]);
        let extra = [&alone[..], &[("REBUILDING", "true".into())]].concat();
        self.launch(&extra, |probe| probe.writable).await.map(drop)
    }

    async fn join(&mut self, members: &[EngineMember]) -> Result {
        let tablets: Vec<&str> = members.iter().map(|member| member.tablet.as_str()).collect();
        self.launch(&self.membership(false, &tablets), |_| true).await?;
        self.mark_data()
    }

    async fn add_member(&mut self, tablet: &str) -> Result {
        let extra = [("MEMBER_NAME", tablet.into()), ("MEMBER_FQDN", self.context.tablet.host(tablet))];
        self.run(Verb::Join, &extra).await
    }

    async fn promote_member(&mut self, id: &str) -> Result {
        self.run(Verb::Promote, &[("MEMBER_ID", id.into())]).await
    }

    async fn remove_member(&mut self, id: &str) -> Result {
        self.run(Verb::Leave, &[("MEMBER_ID", id.into())]).await
    }

    /// An Engine has no command for this, which is why it can have no `Voter` pools.
    async fn move_leader(&mut self, _: &str) -> Result {
        Err(Error::Unsupported)
    }
}
