//! etcd, through its JSON gateway.

mod access;
mod accounts;
mod backup;
mod gateway;
pub mod metrics;
mod network;
mod rebuild;
mod revision;
mod space;
mod users;

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use agent::driver::access::{ConvergeTask, Progress};
use agent::driver::join::{self, Join};
use agent::driver::statistics::Statistics;
use agent::driver::version::{self, Rules};
use agent::driver::{Context, Driver};
use agent::inputs::Inputs;
use agent::process::Signal;
use agent::tablet::{Action, EngineMember, HealthCheck, Observation, Outcome};
use agent::{During, Error, Result};
use api::engine::Coordination;
use api::pod_settings::Settings;
use api::{items, text};
use protocol::access::Access;
use protocol::{AgentStatus, Cause, bytes};
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use self::accounts::LAST_PASSWORD;
use self::gateway::{LOCAL, Refusal, Session, number};
use self::metrics::Metrics;
use self::users::Users;

/// etcd upgrades one minor version at a time, and does not go back.
const RULES: Rules =
    Rules { program: "etcd", oldest: [3, 4], can_open: |[major, minor], own| own == [major, minor + 1] };
/// How long an observation waits for a login, before it makes do without.
const LOGIN_TIMEOUT: Duration = Duration::from_millis(500);
const RECLAIM_INTERVAL: Duration = Duration::from_secs(5);

pub struct Etcd {
    context: Context,
    session: Session,
    /// The TLS configuration that the running member has.
    access: Arc<Access>,
    /// Keeps users in line with the spec, while this member leads.
    users: Option<ConvergeTask<Users>>,
    /// A session token of the application's account, kept to notice a changed password.
    application: Option<String>,
    /// The member's status as last seen.
    status: Value,
    /// The last run of [`space::reclaim`], and when it began.
    reclaiming: Option<(JoinHandle<()>, Instant)>,
    compactions: Arc<space::Compactions>,
}

/// Member ids are hex everywhere but in the gateway.
fn member_id(value: &Value) -> String {
    format!("{:x}", number(value))
}

fn gateway_id(id: &str) -> Result<String> {
    u64::from_str_radix(id, 16).map(|id| id.to_string()).during("reading a member id")
}

fn flags(config: &BTreeMap<String, String>) -> impl Iterator<Item = String> {
    config.iter().map(|(name, value)| format!("--{name}={value}"))
}

impl Etcd {
    fn host(&self, tablet: &str) -> String {
        self.context.tablet.host(tablet)
    }

    fn peer_url(&self, tablet: &str) -> String {
        network::peer_url(&self.host(tablet), self.context.inputs.access.stage)
    }

    async fn call(&mut self, path: &str, body: Value) -> Result<Value> {
        self.session.call(path, &body, || accounts::superusers(&self.context)).await
    }

    /// `cluster` and `state` matter only to a member without data.
    async fn launch(&mut self, cluster: &[&str], state: &str) -> Result {
        self.launch_with(cluster, state, &[]).await
    }

    async fn launch_with(&mut self, cluster: &[&str], state: &str, last_flags: &[&str]) -> Result {
        self.context.guard_version(&RULES).await?;
        (self.access, self.users) = (self.context.inputs.access.clone(), None);
        let (tablet, stage) = (&self.context.tablet, self.access.stage);
        let peers: Vec<String> = cluster.iter().map(|member| format!("{member}={}", self.peer_url(member))).collect();
        let defaults = [
            ("election-timeout", "1500"),
            ("auto-compaction-retention", "1h"),
            ("logger", "zap"),
            ("log-level", "warn"),
        ];
        let ours = [
            ("name", tablet.name.clone()),
            ("data-dir", self.context.volume.data().to_string_lossy().into_owned()),
            ("advertise-client-urls", network::client_url(&self.host(&tablet.name), stage)),
            ("initial-advertise-peer-urls", self.peer_url(&tablet.name)),
            ("initial-cluster", peers.join(",")),
            ("initial-cluster-state", state.into()),
            ("initial-cluster-token", tablet.pod_uid.clone()),
            // A member that returns from a partition must not unseat the leader.
            ("pre-vote", "true".into()),
            // Learners cost no quorum and the operator gates removals; this check would only refuse repairs.
            ("strict-reconfig-check", "false".into()),
        ];
        let mut command = Command::new("etcd");
        command.args(defaults.map(|(name, value)| format!("--{name}={value}")));
        command.args(flags(&self.context.inputs.settings.config));
        let ours = ours.into_iter().chain(network::listening(tablet, stage, self.context.version));
        command.args(ours.map(|(name, value)| format!("--{name}={value}"))).args(last_flags);
        (self.session, self.application, self.status) = (Session::default(), None, Value::Null);
        self.context.spawn(&mut command)
    }

    async fn wait_until(&mut self, condition: impl Fn(&Observation) -> bool) -> Result {
        while !self.observe().await.is_ok_and(|seen| condition(&seen)) {
            self.context.while_alive().await?;
        }
        Ok(())
    }

    /// The data's format follows the cluster's version, which rises only once every member runs the new one.
    async fn note_cluster_version(&self) -> Result {
        let versions = LOCAL.request("/version", None, None).await?;
        match version::parse(text(&versions["etcdcluster"])).filter(|cluster| Some(*cluster) == self.context.version) {
            Some(version) => self.context.note_version(version).await,
            None => Ok(()),
        }
    }

    fn reclaim_space(&mut self, quota: u64) {
        if self
            .reclaiming
            .as_ref()
            .is_some_and(|(task, began)| !task.is_finished() || began.elapsed() < RECLAIM_INTERVAL)
        {
            return;
        }
        let followers = self
            .context
            .driver_inputs
            .peers
            .iter()
            .map(|peer| network::gateway_of(&self.host(peer), &self.context.tls))
            .collect();
        let reclaim =
            space::reclaim(followers, self.context.inputs.accounts.admin.clone(), quota, self.compactions.clone());
        let task = tokio::spawn(async {
            if let Err(error) = reclaim.await {
                tracing::warn!("cannot reclaim space yet: {error}");
            }
        });
        self.reclaiming = Some((task, Instant::now()));
    }
}

impl Driver for Etcd {
    fn new(context: Context) -> Self {
        Self {
            context,
            session: Session::default(),
            access: Arc::default(),
            users: None,
            application: None,
            status: Value::Null,
            reclaiming: None,
            compactions: Arc::default(),
        }
    }

    fn context(&mut self) -> &mut Context {
        &mut self.context
    }

    fn coordination(&self) -> Coordination {
        Coordination::Consensus
    }

    fn is_durable(&self) -> bool {
        true
    }

    async fn initialize(&mut self) -> Result {
        self.launch(&[&self.context.tablet.name.clone()], "new").await?;
        self.wait_until(|seen| seen.writable).await?;
        self.set_accounts().await?;
        self.context.volume.write(LAST_PASSWORD, self.context.inputs.accounts.admin.password.clone()).await
    }

    async fn start(&mut self, _: bool) -> Result<Outcome> {
        // With "new", a member that had lost its log would found a second cluster.
        self.launch(&[&self.context.tablet.name.clone()], "existing").await.map(|()| Outcome::Done)
    }

    async fn stop(&mut self) -> Result {
        // A leader passes its role on by itself.
        self.context.signal_and_wait(Signal::TERM).await;
        Ok(())
    }

    async fn observe(&mut self) -> Result<Observation> {
        let (path, body) = ("maintenance/status", json!({}));
        self.status = match self.session.post(path, &body).await {
            Err(error) if Refusal::of(&error) == Some(Refusal::LoginNeeded) => {
                let metrics = Metrics(LOCAL.text("/metrics").await?);
                let accounts = self.superusers()?;
                if !metrics.can_log_in()
                    || !matches!(timeout(LOGIN_TIMEOUT, self.session.log_in(accounts)).await, Ok(Ok(())))
                {
                    return metrics.observation(number(&self.status["raftTerm"])).ok_or(error);
                }
                self.session.post(path, &body).await?
            }
            status => status?,
        };
        let status = self.status.clone();
        let (own, leader) = (&status["header"]["member_id"], &status["leader"]);
        let writable = number(leader) != 0 && own == leader;
        let listed = if writable { self.call("cluster/member/list", json!({})).await? } else { Value::Null };
        let members = items(&listed["members"]).iter().map(|member| EngineMember {
            id: member_id(&member["ID"]),
            // A member has a name only once it has started, but its URL from the first.
            tablet: network::tablet_of(text(&member["peerURLs"][0])).into(),
            learner: member["isLearner"] == true,
            started: !text(&member["name"]).is_empty(),
        });
        Ok(Observation {
            writable,
            streaming: !writable && number(leader) != 0 && status["isLearner"] != true,
            flushed: number(&status["raftIndex"]),
            applied: number(&status["raftAppliedIndex"]),
            term: number(&status["raftTerm"]),
            member_id: Some(member_id(own)),
            members: members.collect(),
        })
    }

    async fn reload(&mut self, _: &Settings) -> Result {
        Err(Error::Failed("etcd takes new settings only in a restart".into()))
    }

    async fn check(&mut self, config: &BTreeMap<String, String>) -> Result {
        // etcd validates every flag before it prints its version.
        self.context.processes.run(Command::new("etcd").args(flags(config)).arg("--version"), false).await.map(drop)
    }

    async fn health_check(&mut self) -> Result<HealthCheck> {
        self.note_cluster_version().await?;
        if number(&self.status["leader"]) == 0 || self.status["leader"] != self.status["header"]["member_id"] {
            return Ok(HealthCheck::default());
        }
        let quota = space::quota(self.context.inputs.settings.config.get("quota-backend-bytes"));
        let has_alarm = |name: &str| items(&self.status["errors"]).iter().any(|error| text(error).contains(name));
        let (full, corrupt) = (has_alarm("NOSPACE"), has_alarm("CORRUPT"));
        if full || space::is_fragmented(&self.status, quota) {
            self.reclaim_space(quota);
        }
        let fix = "raise quota-backend-bytes, or delete keys and compact";
        let refusal = match (full, corrupt) {
            (_, true) => Some(
                Cause::EngineRefuses
                    .because("alarm CORRUPT is raised; replace the member that it names, and disarm it"),
            ),
            (true, _) => Some(Cause::QuotaExceeded.because(format!("alarm NOSPACE is raised; {fix}"))),
            _ => None,
        };
        let nearly_full = (!full && !space::has_room(&self.status, quota)).then(|| {
            Cause::DiskFilling.because(format!("the database is over 90% of its quota of {}; {fix}", bytes(quota)))
        });
        let written = Some(number(&self.status["header"]["revision"]) > 1);
        Ok(HealthCheck {
            status: AgentStatus {
                refusal,
                written,
                warnings: nearly_full.into_iter().collect(),
                ..AgentStatus::default()
            },
            accounts_drifted: self.accounts_drifted().await?,
            ..HealthCheck::default()
        })
    }

    fn lists_other_members(&self) -> Result<bool> {
        self.is_unlisted()
    }

    async fn apply_accounts(&mut self, leading: bool) -> Result {
        let admin = self.context.inputs.accounts.admin.clone();
        self.users = None;
        if leading {
            self.set_accounts().await?;
        }
        // Followers note the password too: one may lead at the next change, which needs the old password.
        if self.context.volume.read(LAST_PASSWORD)?.is_some_and(|last| last != admin.password) {
            gateway::log_in(&LOCAL, &admin).await?;
        }
        self.context.volume.note(LAST_PASSWORD, admin.password).await
    }

    async fn apply_access(&mut self, leading: bool) -> Result<Progress> {
        self.bring_access_in_line(leading).await
    }

    async fn read_statistics(_: &Inputs, _: Option<u64>, figures: &mut Statistics) -> Result {
        metrics::read(figures).await
    }

    async fn coordinate(&mut self, action: &Action) -> Result<Outcome> {
        join::perform(self, action).await
    }
}

impl Join for Etcd {
    async fn rebuild_alone(&mut self) -> Result {
        self.context.guard_version(&RULES).await?;
        self.rebuild(rebuild::Revision::Raised).await?;
        self.start_rebuilt().await
    }

    async fn join(&mut self, members: &[EngineMember]) -> Result {
        self.launch(&members.iter().map(|member| member.tablet.as_str()).collect::<Vec<_>>(), "existing").await?;
        self.wait_until(|_| true).await
    }

    async fn add_member(&mut self, tablet: &str) -> Result {
        self.call("cluster/member/add", json!({"peerURLs": [self.peer_url(tablet)], "isLearner": true})).await.map(drop)
    }

    async fn promote_member(&mut self, id: &str) -> Result {
        self.call("cluster/member/promote", json!({"ID": gateway_id(id)?})).await.map(drop)
    }

    async fn remove_member(&mut self, id: &str) -> Result {
        self.call("cluster/member/remove", json!({"ID": gateway_id(id)?})).await.map(drop)
    }

    async fn move_leader(&mut self, id: &str) -> Result {
        self.call("maintenance/transfer-leadership", json!({"targetID": gateway_id(id)?})).await.map(drop)
    }
}
